"""Prototypical networks."""

from dataclasses import dataclass

from ..estimators.params import fixed
from ..fitting.plan import Plan
from ..learners.prototype import PrototypeLearner
from .base import UncertifiedBaseline


@dataclass(eq=False, repr=False, kw_only=True)
class PrototypicalClassifier(UncertifiedBaseline):
    """Learn features in which a row is nearest to its class's mean (Snell, Swersky and Zemel 2017).

    Distances are in units of the support's spread, times a learned factor. The parameters are
    those of `PACBUSMetaClassifier` with the same names.
    """

    label_space: str = "per_task"
    adapt_params: str | list[str] = fixed("head")
    head_init: str = fixed("prototype")
    inner_steps: int = fixed(0)
    inner_lr: float | str = fixed("auto")

    def _plan(self) -> Plan:
        return self._plan_with(learner=PrototypeLearner())
