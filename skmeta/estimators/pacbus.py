"""`PACBUSMetaClassifier`."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..bounds import stability_term
from ..bounds._evidence import Evidence, Kind
from ..nn.feed import Feed
from ..nn.learners.base import Learner
from ..nn.learners.gd import GradientLearner
from ..nn.learners.projected import ProjectedLearner
from ..nn.learners.prototype import PrototypeLearner
from ..nn.learners.ridge import RidgeLearner
from ..nn.network import Network
from ..nn.predictor import Predictor
from ..nn.runtime import Stream, derive_seed
from ..tasks.packing import Purpose
from ..training.losses import ScaledLoss, TaskLoss
from ..training.objectives import PosteriorObjective
from .base import BaseMetaClassifier
from .claims import task_evidence
from .fitted import Blueprint
from .params import AUTO, COMMON_RULES, FLAG, POSITIVE, WEIGHT, Rule, number, one_of
from .training_set import TrainingSet

_CLOSED_FORMS = {"ridge": RidgeLearner, "prototype": PrototypeLearner}
_MONTE_CARLO_DRAWS, _MONTE_CARLO_PASSES = 20_000, 20


@dataclass(eq=False, repr=False, kw_only=True)
class PACBUSMetaClassifier(BaseMetaClassifier):
    """DOC"""

    kl_weight: float | str = "auto"
    stability_weight: float = 0.0
    stability_penalty: str = "log"
    base_learner: str = "gd"
    first_order: bool = False
    bound: str = "query"
    max_logit_norm: float = 4.0
    predictor: str = "draw"

    _rules: ClassVar[dict[str, Rule]] = COMMON_RULES | {
        "kl_weight": number("a number, at least 0", lambda v: v >= 0) | AUTO,
        "stability_weight": WEIGHT,
        "stability_penalty": one_of("log", "published"),
        "base_learner": one_of("gd", "ridge", "prototype"),
        "first_order": FLAG,
        "bound": one_of("query", "stability"),
        "max_logit_norm": POSITIVE,
        "predictor": one_of("draw", "gibbs", "mean"),
    }

    def _check_settings(self, on_rows: bool) -> None:
        if self.base_learner != "gd" and self.adapt_params not in ("head", ["head"]):
            raise ValueError(
                f"base_learner={self.base_learner!r} solves for the head alone. Use "
                "adapt_params='head', or base_learner='gd'."
            )
        if on_rows and (self.bound == "stability" or self.predictor == "gibbs"):
            raise ValueError(
                "bound='stability' and predictor='gibbs' are about many tasks, but fit(X, y) has "
                "one. Use the defaults, or pass a list of tasks."
            )
        if self.bound != "stability":
            return
        voiding = {
            "base_learner": (self.base_learner != "gd", "the theorem is about gradient descent"),
            "head_init": (self.head_init == "prototype", "the start may not depend on the support"),
            "label_space": (self.label_space == "per_task", "one row could change the classes"),
        }
        for name, (voids, reason) in voiding.items():
            if voids:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} voids bound='stability', as {reason}. Leave "
                    f"{name} at its default, or use bound='query'."
                )

    def _learner(self, network: Network, blueprint: Blueprint) -> Learner:
        if self.base_learner != "gd":
            return _CLOSED_FORMS[self.base_learner]()
        descent = (
            self.inner_steps,
            None if isinstance(self.inner_lr, str) else float(self.inner_lr),
            self.first_order,
        )
        if self.bound == "stability":
            return ProjectedLearner.for_network(
                network, *descent, self.max_logit_norm, blueprint.smallest_task
            )
        return GradientLearner(*descent, self._starts_from_prototypes(network))

    def _task_loss(self, n_tasks: int) -> TaskLoss:
        return ScaledLoss() if self.bound == "stability" else TaskLoss()

    def _posterior_objective(
        self, task_loss: TaskLoss, n_samples: int, has_prior: bool
    ) -> PosteriorObjective | None:
        weight = self.kl_weight
        if isinstance(weight, str):
            is_asked_for = self.stability_weight > 0 or self.predictor != "draw"
            weight = 0.2 if is_asked_for or self._posterior_pays(n_samples, has_prior) else math.inf
        if weight == math.inf:
            return None
        published = self.stability_penalty == "published"
        return PosteriorObjective(task_loss, n_samples, weight, self.stability_weight, published)

    def _free_params(self, params: dict[str, Any]) -> set[str]:
        weight = params.get("kl_weight", self.kl_weight)
        is_finite = not isinstance(weight, str) and weight < math.inf
        return {"kl_weight", "stability_weight"} if is_finite else set()

    def _refusal(self) -> str | None:
        if self.predictor != "mean" or self.kl_weight == math.inf:
            return None
        return (
            "PAC-Bayes bounds cover draws from the posterior, not its mean. Pass held-out tasks to "
            "skmeta.certify, or use predictor='draw'."
        )

    @property
    def _purpose(self) -> Purpose:
        return "support" if self.bound == "stability" else "score"

    @property
    def _predictor(self) -> str:
        return self.predictor

    @property
    def _derivative_order(self) -> int:
        return 1 if self.first_order else 2

    @property
    def _bounds_weights(self) -> bool:
        return self.bound == "stability"

    def _labels_are_shared(self) -> bool | None:
        return self.bound == "stability" or super()._labels_are_shared()

    def _evidence(
        self,
        predictor: Predictor,
        feed: Feed,
        data: TrainingSet,
        blueprint: Blueprint,
        kind: Kind,
        divergence: float,
    ) -> Evidence | str:
        if refusal := self._refusal():
            return refusal
        method = "scaled_losses" if self.bound == "stability" else "errors"
        passes = _monte_carlo_seeds(data, predictor.seed) if kind == "gibbs" else [None]
        losses = np.vstack(
            [self._measure(predictor, method, feed, data, seeds) for seeds in passes]
        )
        details: dict[str, Any] = {"divergence": divergence}
        if kind == "gibbs":
            details["warnings"] = _shared_draws(data)
        if isinstance(learner := predictor.model.learner, ProjectedLearner):
            # m beta does not depend on m, so the term is greatest for the smallest task. Tasks
            # smaller than any of the prior's may occur, seen or not: they count as lost.
            smallest = blueprint.smallest_task
            losses[:, (data.census.n_support + data.census.n_query)[data.bound] < smallest] = 1.0
            details["stability"] = stability_term(learner.beta(smallest), smallest, 0)
            details["loss_scale"] = learner.n_classes, learner.logit_norm
            details["assumptions"] = ("Within a task, all rows are drawn independently and alike.",)
        return task_evidence(kind, losses, data.census, data.bound, **details)


def _monte_carlo_seeds(data: TrainingSet, seed: int) -> list[Any]:
    """For each pass, the seed of each task's draw: a new one for every group, as in the bound."""
    groups = np.unique(data.census.groups[data.bound], return_inverse=True)[1]
    n_passes = min(_MONTE_CARLO_PASSES, math.ceil(_MONTE_CARLO_DRAWS / len(groups)))
    rng = np.random.default_rng(derive_seed(seed, Stream.MONTE_CARLO))
    return list(rng.integers(2**63, size=(n_passes, groups.max() + 1))[:, groups])


def _shared_draws(data: TrainingSet) -> tuple[str, ...]:
    counts = np.unique(data.census.support_hashes[data.bound], return_counts=True)[1]
    if counts[counts > 1].sum() <= 0.05 * len(data.bound):
        return ()
    return (
        "Many supports have equal features. With predictor='gibbs' those share one draw, while the "
        "certificate is about a new draw for each task. Use predictor='draw'.",
    )
