"""The metadata that an estimator has asked scikit-learn to route to its methods."""

from typing import Any

from sklearn import config_context

from ..fitting.document import Document

_METHODS = ("fit", "partial_fit", "predict", "predict_proba", "score")


def requests_document(estimator: Any) -> Document:
    if "_metadata_request" not in vars(estimator):
        return {}
    routing = estimator.get_metadata_routing()
    return {name: dict(asked) for name in _METHODS if (asked := getattr(routing, name).requests)}


def with_requests(estimator: Any, stored: Document) -> Any:
    with config_context(enable_metadata_routing=True):
        for name in _METHODS:
            if name in stored:
                getattr(estimator, f"set_{name}_request")(**stored[name])
    return estimator
