"""The plan of a fit: all that it needs to know, made by an estimator from its parameters."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from ..evidence.evidence import Refusal
from ..learners.base import Learner
from ..learners.family import FamilyLearner
from ..learners.linear import LinearLearner
from ..learners.partnered import PartneredLearner
from ..learners.remembering import MemoryLearner
from ..tasks.targets import Target
from .objectives import PosteriorObjective, TaskLoss
from .scheme import Scheme


@dataclass(frozen=True, eq=False, kw_only=True)
class NetworkPlan:
    """A NetworkPlan names the module, and the weights that adapt to a task."""

    module: Any = None
    module_params: dict[str, Any] = field(default_factory=dict)
    adapt_params: str | list[str] = "head"
    head_init: str = "learned"


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingPlan:
    """A TrainingPlan holds the settings of descent, which the prior and the posterior share."""

    max_epochs: int | str = 0
    batch_size: int = 1
    max_queries: int | None = None
    lr: float = 0.0
    optimizer: Any = None
    optimizer_params: dict[str, Any] = field(default_factory=dict)
    callbacks: list[Any] = field(default_factory=list)
    verbose: int = 0
    has_auto_queries: bool = False  # `max_queries` was left at "auto".

    def for_memory(self) -> "TrainingPlan":
        """Return the settings for a model with a memory, whose rows cost more."""
        return replace(self, max_queries=32) if self.has_auto_queries else self


@dataclass(frozen=True, kw_only=True)
class PosteriorPlan:
    """A PosteriorPlan says whether the bound's tasks train a posterior, and what then predicts."""

    kl_weight: float | str = "auto"  # Infinite: the prior's mean is kept.
    usual_kl_weight: float = 0.2  # What "auto" takes if it trains a posterior.
    stability_weight: float = 0.0
    published_penalty: bool = False  # The penalty on instability is that of PAC-BUS(H).
    objective: type[PosteriorObjective] = PosteriorObjective
    predictor: str = "draw"
    pays_for_split: bool = False  # A search gets `kl_weight`, and so the split, for free.


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """A Plan describes one fit of tasks. A field named as a parameter holds that parameter."""

    target: Target  # Before it has learned anything.
    label_space: str
    support_size: int | float | None
    prior_size: float | str
    split_weight: float = math.inf  # A KL weight. If finite, it sets an "auto" `prior_size`.
    prior_std: float | str
    network: NetworkPlan
    learner: Learner
    may_remember: bool = False  # If the tasks suit a memory, the learner gets one.
    may_be_linear: bool = False  # On plain rows, a linear model may take the network's place.
    may_blur: bool = True  # If rows are sparse, what is kept of a support gets noise.
    training: TrainingPlan
    task_loss: TaskLoss = field(default_factory=TaskLoss)
    posterior: PosteriorPlan = field(default_factory=PosteriorPlan)
    scheme: Scheme = field(default_factory=Scheme)
    refusal: Refusal | None = None  # Why these settings have no certificate.
    device: Any
    n_jobs: int | None
    distributed: bool
    random_state: Any
    settings: dict[str, Any]  # The parameters behind all this, to tell fits apart.

    @property
    def adapts_body(self) -> bool:
        """Whether more than the head adapts to a task."""
        return self.network.adapt_params not in ("head", ["head"])

    @property
    def needs_smooth_body(self) -> bool:
        """Whether the stability bound must cover the body too, because that adapts."""
        return self.learner.bounds_weights and self.adapts_body

    def with_memory(self) -> "Plan":
        """Return the plan in which a memory joins a family of priors, or replaces the learner."""
        if isinstance(self.learner, FamilyLearner):
            return replace(self, learner=PartneredLearner(self.learner.recipe, is_optional=False))
        return replace(self, learner=MemoryLearner(), training=self.training.for_memory())

    def as_linear(self) -> "Plan":
        """Return the plan of a linear model on the columns, which no descent trains."""
        return replace(
            self,
            learner=LinearLearner(),
            training=replace(self.training, max_epochs=0),
            posterior=replace(self.posterior, kl_weight=math.inf),
        )

    def for_partner(self) -> "Plan":
        """Return the plan of the model with a memory that joins this plan's family of priors."""
        training = replace(self.training.for_memory(), callbacks=[])  # They are the network's.
        return replace(self, learner=MemoryLearner(), training=training)
