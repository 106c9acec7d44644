"""Looking through scikit-learn's pipelines and searches to the estimator inside."""

from dataclasses import dataclass
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from .base import CertifiedEstimator


@dataclass(frozen=True)
class Unwrapped:
    """A model taken apart: the estimator at its end, and what is wrapped around that."""

    steps: list[Any]  # The transformers in front, in order.
    searches: list[Any]  # From the outermost inward.
    estimator: Any

    def transform(self, X: Any) -> Any:
        """Return tasks or rows as they reach the estimator."""
        for step in self.steps:
            X = step.transform(X)
        return X


def unwrap(model: Any) -> Unwrapped:
    """Take apart pipelines, fitted searches and frozen estimators, nested in any way."""
    steps = []
    searches = []
    while True:
        if isinstance(model, FrozenEstimator):
            model = model.estimator
        elif isinstance(model, Pipeline):
            steps += _flattened([step for _, step in model.steps[:-1]])
            model = model.steps[-1][1]
        elif hasattr(model, "best_estimator_"):
            searches.append(model)
            model = model.best_estimator_
        else:
            return Unwrapped(steps, searches, model)


def is_search(model: Any) -> bool:
    """Return whether the model is a search over parameters, fitted or not."""
    is_ours = isinstance(model, CertifiedEstimator)  # Whose refit is a method.
    return hasattr(model, "refit") and hasattr(model, "estimator") and not is_ours


def is_ours(model: Any) -> bool:
    """Return whether the model is, or ends in, one of skmeta's estimators."""
    last = unwrap(model).estimator
    if is_search(last):  # Unfitted, or not refitted.
        return is_ours(last.estimator)
    return isinstance(last, CertifiedEstimator)


def unwrap_fitted(model: Any, caller: str) -> Unwrapped:
    """Take a model apart, and raise unless it ends in a fitted estimator of skmeta."""
    parts = unwrap(model)
    if is_search(parts.estimator):
        check_is_fitted(parts.estimator)
        raise ValueError(f"{caller} needs the search's final fit. Run it with refit=True.")
    if not isinstance(parts.estimator, CertifiedEstimator):
        raise TypeError(
            f"{caller} needs a fitted skmeta estimator, or a pipeline or search that ends in one; "
            f"got {type(parts.estimator).__name__}."
        )
    check_is_fitted(parts.estimator)
    return parts


def _flattened(steps: list[Any]) -> list[Any]:
    flat = []
    for step in steps:
        if isinstance(step, Pipeline):
            flat += _flattened([inner for _, inner in step.steps])
        elif step is not None and not isinstance(step, str):
            flat.append(step)
    return flat
