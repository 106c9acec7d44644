"""What the baselines share."""

from dataclasses import dataclass
from typing import Any

from ..estimators.base import BaseMetaEstimator, fitted_of
from ..estimators.params import fixed
from ..estimators.task_models import TaskClassifier
from ..evidence.evidence import Refusal, required
from ..fitting.plan import Plan


def published_terms(estimator: BaseMetaEstimator, empirical: float | None) -> dict[str, Any]:
    """Return the arguments of the authors' bound, as they were measured at fit."""
    measured = fitted_of(estimator).measured
    required(measured.evidence)
    if measured.published_terms is None:
        raise ValueError("The published bound is about tasks, but fit got rows. Fit on tasks.")
    return measured.published_terms | ({} if empirical is None else {"empirical": empirical})


@dataclass(eq=False, repr=False, kw_only=True)
class UncertifiedBaseline(TaskClassifier):
    """Trains one set of weights on all the tasks, so none is left for a bound."""

    prior_size: float | str = fixed(1.0)
    prior_std: float | str = fixed(0.0)

    def _plan_with(self, **particulars: Any) -> Plan:
        name = type(self).__name__
        refusal = Refusal(f"{name} trains on every task. Pass held-out ones to skmeta.certify.")
        return super()._plan_with(refusal=refusal, **particulars)
