"""What a file keeps of scikit-learn's own bookkeeping: fitted attributes and metadata requests."""

from typing import Any

from sklearn import config_context

ATTRIBUTES = ("classes_", "n_features_in_", "feature_names_in_")
_ROUTED_METHODS = ("fit", "partial_fit", "predict", "predict_proba", "score")


def requests_of(estimator: Any) -> dict[str, Any]:
    """Return the metadata that an estimator has asked scikit-learn to route to each method."""
    if "_metadata_request" not in vars(estimator):
        return {}
    routing = estimator.get_metadata_routing()
    requests = {name: dict(getattr(routing, name).requests) for name in _ROUTED_METHODS}
    return {name: asked for name, asked in requests.items() if asked}


def with_requests(estimator: Any, requests: dict[str, Any]) -> Any:
    """Make the estimator ask for this metadata again, and return it."""
    with config_context(enable_metadata_routing=True):
        for name in _ROUTED_METHODS:
            if name in requests:
                getattr(estimator, f"set_{name}_request")(**requests[name])
    return estimator
