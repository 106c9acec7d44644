"""MAML, FLI, prototypical networks and variational inference, and what the baselines share."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from ..estimators.base import BaseMetaEstimator, fitted_of
from ..estimators.meta_adapt import MetaAdaptClassifier
from ..estimators.params import COMMON_RULES, FLAG, POSITIVE, Rule, fixed
from ..estimators.task_models import TaskClassifier
from ..evidence.evidence import Refusal, required
from ..fitting.objectives import TaskLoss, TaskLossResult, loss_and_error
from ..fitting.plan import Plan
from ..learners.closed_form import PrototypeLearner
from ..learners.gd import GradientLearner
from ..learners.model import MetaModel
from ..networks.batch import Batch
from ..networks.body import Weights


def published_terms(estimator: BaseMetaEstimator, empirical: float | None) -> dict[str, Any]:
    """Return the arguments of the authors' bound, as they were measured at fit.

    A given ``empirical`` takes the place of the measured error.
    """
    measured = fitted_of(estimator).measured
    required(measured.evidence)  # Raises if the fit has no certificate.
    if measured.published_terms is None:
        raise ValueError("The published bound is about tasks, but fit got rows. Fit on tasks.")
    terms = dict(measured.published_terms)
    if empirical is not None:
        terms["empirical"] = empirical
    return terms


@dataclass(eq=False, repr=False, kw_only=True)
class UncertifiedBaseline(TaskClassifier):
    """Such a baseline trains one set of weights on all tasks, and leaves none for a bound."""

    prior_size: float | str = fixed(1.0)
    prior_std: float | str = fixed(0.0)

    def _plan_with(self, **particulars: Any) -> Plan:
        name = type(self).__name__
        refusal = Refusal(f"{name} trains on every task. Pass held-out ones to skmeta.certify.")
        return super()._plan_with(refusal=refusal, **particulars)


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


class _DistanceToLastIterate(TaskLoss):
    """FLI's loss is half the squared distance from the starting weights to the adapted ones."""

    def __call__(self, model: MetaModel, weights: Weights, batch: Batch) -> TaskLossResult:
        with torch.no_grad():
            support, adapted, outputs = model(weights, batch)
        squares = [
            (start - adapted.weights[name].detach()).flatten(1).square().sum(1)
            for name, start in weights.items()
        ]
        distance = sum(squares, torch.zeros_like(support.sizes)) / 2
        _, error = loss_and_error(model.network.likelihood, outputs, batch.query)
        return TaskLossResult(distance, error, support, adapted)


@dataclass(eq=False, repr=False, kw_only=True)
class FLIBatchClassifier(MAMLClassifier):
    """Move the start towards where descent on each support ends (Khodak et al. 2019).

    Like Reptile, it never differentiates through adaptation, and does not learn from queries. The
    whole network adapts; the parameters are otherwise those of `MAMLClassifier`.
    """

    adapt_params: str | list[str] = fixed("all")
    first_order: bool = fixed(True)

    def _plan(self) -> Plan:
        return replace(super()._plan(), task_loss=_DistanceToLastIterate())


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


@dataclass(eq=False, repr=False, kw_only=True)
class VariationalClassifier(MetaAdaptClassifier):
    """Adapt to each task by variational inference, from a meta-learned Gaussian prior.

    It adapts to all support rows and predicts with one draw. The parameters are those of
    `MetaAdaptClassifier` with the same names; ``kl_weight=1`` gives the evidence lower bound.
    """

    inner_steps: int = 20
    kl_weight: float = 1.0
    priors: str = fixed("learned")
    tune_kl_weight: bool = fixed(False)
    task_bound: str = fixed("pac-bayes")
    base_learner: str = fixed("variational")
    meta_steps: int = fixed(0)
    hyper_prior: str = fixed("learned")
    hyper_kl_weight: float = fixed(0.0)
    n_posteriors: int = fixed(1)
    n_particles: int = fixed(16)
    eval_size: float = fixed(1.0)
    holdout_size: float = fixed(0.5)
