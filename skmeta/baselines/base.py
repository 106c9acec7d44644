"""What the baselines share."""

from dataclasses import dataclass
from typing import Any

from sklearn.utils.validation import check_is_fitted

from ..bounds.evidence import Refusal
from ..estimators.base import BaseMetaEstimator
from ..estimators.classifier import TaskClassifier
from ..estimators.params import fixed
from ..fitting.plan import Plan


def published_terms(estimator: BaseMetaEstimator, empirical: float | None) -> dict[str, Any]:
    """The arguments of the authors' bound, as they were measured at fit."""
    check_is_fitted(estimator)
    evidence = estimator._fitted.evidence
    if isinstance(evidence, Refusal):
        raise ValueError(evidence.reason)
    if evidence.published is None:
        raise ValueError("The published bound is about tasks, but fit got rows. Fit on tasks.")
    return evidence.published | ({} if empirical is None else {"empirical": empirical})


@dataclass(eq=False, repr=False, kw_only=True)
class UncertifiedBaseline(TaskClassifier):
    """Trains one set of weights on all the tasks, so none is left for a bound."""

    prior_size: float | str = fixed(1.0)
    prior_std: float | str = fixed(0.0)

    def _plan_with(self, **particulars: Any) -> Plan:
        name = type(self).__name__
        refusal = Refusal(f"{name} trains on every task. Pass held-out ones to skmeta.certify.")
        return super()._plan_with(refusal=refusal, **particulars)
