"""What the baselines share."""

from dataclasses import dataclass, field
from typing import Any

from sklearn.utils.validation import check_is_fitted

from ..estimators.base import BaseMetaClassifier
from ..training.losses import TaskLoss


def fixed(value: Any) -> Any:
    """Turns an inherited parameter into a constant of the method."""
    return field(default=value, init=False)


def published_terms(estimator: BaseMetaClassifier, empirical: float | None) -> dict[str, Any]:
    """The arguments of the authors' bound, as they were measured at fit."""
    check_is_fitted(estimator)
    evidence = estimator._fitted.evidence
    if isinstance(evidence, str):
        raise ValueError(evidence)
    if evidence.published is None:
        raise ValueError("The published bound is about tasks, but fit got rows. Fit on tasks.")
    return evidence.published | ({} if empirical is None else {"empirical": empirical})


@dataclass(eq=False, repr=False, kw_only=True)
class UncertifiedBaseline(BaseMetaClassifier):
    """Trains one set of weights on all the tasks, so none is left for a bound."""

    prior_size: float | str = fixed(1.0)
    prior_std: float | str = fixed(0.0)

    def _posterior_objective(self, task_loss: TaskLoss, n_samples: int, pays: bool) -> None:
        return None

    def _refusal(self) -> str:
        return f"{type(self).__name__} trains on every task. Pass held-out ones to skmeta.certify."
