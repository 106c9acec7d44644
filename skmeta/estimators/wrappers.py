"""Looking through scikit-learn's pipelines and searches to the estimator inside."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ..bounds.claim import Claim
from ..evidence.evidence import CertifiedSamples
from ..evidence.fixed_threshold import Threshold
from ..tasks.steps import flattened, is_skipped
from .base import CertifiedEstimator

Samples = TypeVar("Samples", bound=CertifiedSamples)


@dataclass(frozen=True)
class Unwrapped:
    """A model taken apart: the estimator at its end, and what is wrapped around that."""

    slots: list[Any]  # The transformers in front, in order, and any "passthrough" among them.
    searches: list[Any]  # From the outermost inward.
    estimator: Any

    @property
    def steps(self) -> list[Any]:
        """The transformers in front, in order."""
        return [step for step in self.slots if not is_skipped(step)]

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
            steps += flattened([step for _, step in model.steps[:-1]])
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
    check_fitted_and_ours(parts, caller)
    return parts


def check_fitted_and_ours(parts: Unwrapped, caller: str) -> None:
    """Raise unless these parts end in a fitted estimator of skmeta."""
    if is_search(parts.estimator):
        check_is_fitted(parts.estimator)
        raise ValueError(f"{caller} needs the search's final fit. Run it with refit=True.")
    if isinstance(parts.estimator, TransformedTargetRegressor):
        raise TypeError(
            f"{caller} cannot speak of a TransformedTargetRegressor's answers, only of those of "
            "its regressor_, in the transformed units. Fit the skmeta estimator on the plain "
            "targets, which it scales by itself."
        )
    if not isinstance(parts.estimator, CertifiedEstimator):
        raise TypeError(
            f"{caller} needs a fitted skmeta estimator of tasks or of a table, or a pipeline or "
            f"search that ends in one; got {type(parts.estimator).__name__}."
        )
    check_is_fitted(parts.estimator)


def split_off_threshold(model: Any) -> tuple[Unwrapped, Threshold | None]:
    """Take a model apart as `unwrap` does, and also past a ``FixedThresholdClassifier``."""
    outer = unwrap(model)
    wrapper = outer.estimator
    if isinstance(wrapper, TunedThresholdClassifierCV) and is_ours(wrapper.estimator):
        raise ValueError(
            "TunedThresholdClassifierCV chose its threshold on the certified data too. Choose one "
            "on other data, and pass it to FixedThresholdClassifier."
        )
    if not (isinstance(wrapper, FixedThresholdClassifier) and is_ours(wrapper.estimator)):
        return outer, None
    fitted = getattr(wrapper, "estimator_", wrapper.estimator)
    inner = unwrap_fitted(fitted, "A FixedThresholdClassifier's certificate")
    classes = getattr(inner.estimator, "classes_", np.zeros(0)).tolist()
    if len(classes) != 2 or wrapper.response_method == "decision_function":
        raise ValueError("A threshold is certified only on predict_proba, and for two classes.")
    if wrapper.pos_label is not None and wrapper.pos_label not in classes:
        raise ValueError(f"The threshold's pos_label must be one of {classes}.")
    level = 0.5 if wrapper.threshold == "auto" else float(wrapper.threshold)
    is_of_second = wrapper.pos_label is None or wrapper.pos_label == classes[1]
    parts = Unwrapped(outer.slots + inner.slots, outer.searches + inner.searches, inner.estimator)
    return parts, Threshold(level, classes, is_of_second)


def behind(steps: list[Any], samples: Samples, unseen: str | None = None) -> Samples:
    """Return the samples with all that their claim assumes of these steps in front of the model."""
    return replace(samples, claim=claim_behind(steps, samples.claim, unseen))


def claim_behind(steps: list[Any], claim: Claim, unseen: str | None = None) -> Claim:
    """Return the claim with all that it assumes of these steps in front of the model.

    ``unseen`` names them, if it is not known what they learned from.
    """
    claim = claim.with_proviso(unseen or frozen_steps(steps))
    return claim.with_condition("steps are fixed") if steps else claim


def frozen_steps(steps: list[Any]) -> str | None:
    """Name the steps for a claim's proviso, if any was fitted elsewhere."""
    return "the frozen steps" if any(map(frozen_estimators_in, steps)) else None


def frozen_estimators_in(model: Any) -> list[FrozenEstimator]:
    """Return the frozen parts of a model, which may be one itself."""
    return [part for part in (model, *parts_of(model)) if isinstance(part, FrozenEstimator)]


def parts_of(model: Any) -> list[Any]:
    """Return the values of a model's parameters, at any depth. A plain function has none."""
    return list(model.get_params().values()) if hasattr(model, "get_params") else []
