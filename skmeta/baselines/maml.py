"""Model-agnostic meta-learning."""

from dataclasses import dataclass
from typing import ClassVar

from ..estimators.params import COMMON_RULES, FLAG, POSITIVE, Rule, fixed
from ..fitting.plan import Plan
from ..learners.gd import GradientLearner
from .base import UncertifiedBaseline


@dataclass(eq=False, repr=False, kw_only=True)
class MAMLClassifier(UncertifiedBaseline):
    """Learn weights from which a few gradient steps solve a task (Finn, Abbeel and Levine 2017).

    The parameters are those of `PACBUSMetaClassifier` with the same names. By default the whole
    network adapts, with steps of 0.1. With labels per task, the head starts at zero.
    """

    adapt_params: str | list[str] = "all"
    inner_lr: float | str = 0.1
    head_init: str = fixed("learned")
    first_order: bool = False

    _rules: ClassVar[dict[str, Rule]] = COMMON_RULES | {"inner_lr": POSITIVE, "first_order": FLAG}

    def _plan(self) -> Plan:
        learner = GradientLearner(self.inner_steps, float(self.inner_lr), self.first_order)
        return self._plan_with(learner=learner)
