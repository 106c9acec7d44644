"""What an adapted model's file holds besides the estimator that it was adapted from."""

from typing import Any

from sklearn.base import is_classifier

from ..estimators.few_shot import BaseFewShot, FewShotClassifier, FewShotRegressor
from ..estimators.wrappers import unwrap_fitted
from ..fitting.document import Document, as_arrays, as_tensors, evidence_document, read_evidence
from ..steps.pipeline import row_step

_ATTRIBUTES = ("classes_", "n_features_in_", "feature_names_in_", "adaptation_")


def adapted_document(adapted: BaseFewShot) -> Document:
    return {
        "weights": as_arrays(adapted._weights),
        "outputs": adapted._outputs,
        "evidence": evidence_document(adapted._evidence),
        "attributes": {n: getattr(adapted, n) for n in _ATTRIBUTES if hasattr(adapted, n)},
        "deployment": adapted._deployment() if isinstance(adapted, FewShotClassifier) else {},
    }


def read_adapted(saved: Document, source: Any) -> BaseFewShot:
    found = unwrap_fitted(source, "load")
    estimator = found.estimator
    adapted = (FewShotClassifier if is_classifier(estimator) else FewShotRegressor)(source)
    adapted._record = estimator._record
    adapted._device = estimator.device
    adapted._steps = [row_step(step) for step in found.steps]
    adapted._weights = as_tensors(saved["weights"])
    adapted._outputs = saved["outputs"]
    adapted._evidence = read_evidence(saved["evidence"])
    adapted.__dict__.update({n: v for n, v in saved["attributes"].items() if n in _ATTRIBUTES})
    if isinstance(adapted, FewShotClassifier):
        adapted._read_deployment(saved.get("deployment", {}))
    return adapted
