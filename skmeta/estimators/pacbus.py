"""`PACBUSMetaClassifier`."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..bounds import stability_term
from ..bounds._evidence import Evidence
from ..nn.learners.base import Learner
from ..nn.learners.gd import GradientLearner
from ..nn.learners.projected import ProjectedLearner
from ..nn.learners.prototype import PrototypeLearner
from ..nn.learners.ridge import RidgeLearner
from ..nn.network import Network
from ..nn.runtime import Stream, derive_seed
from ..tasks.packing import Purpose
from ..training.losses import ScaledLoss, TaskLoss
from ..training.objectives import PosteriorObjective
from .base import BaseMetaClassifier
from .claims import task_evidence
from .fitted import Blueprint
from .fitting import Trained
from .params import AUTO, COMMON_RULES, FLAG, POSITIVE, WEIGHT, Rule, number, one_of
from .training_set import TrainingSet

_CLOSED_FORMS = {"ridge": RidgeLearner, "prototype": PrototypeLearner}
_MONTE_CARLO_DRAWS, _MONTE_CARLO_PASSES = 20_000, 20


@dataclass(eq=False, repr=False, kw_only=True)
class PACBUSMetaClassifier(BaseMetaClassifier):
    """Meta-learn a starting point for few-shot tasks, and certify its error on a new task.

    A prior is trained on some of the tasks, and a Gaussian posterior over its weights on the
    others, which also give the certificate (after Farid and Majumdar 2021).

    Parameters
    ----------
    kl_weight : float or "auto", default="auto"
        Weight of the posterior's KL term. ``np.inf`` keeps the prior's mean and certifies it as
        held out, which is tightest when tasks are few. "auto" is infinite below 1,000 samples for
        the bound, unless another setting asks for a posterior, and 0.2 otherwise.
    stability_weight : float, default=0
        Weight of a penalty on how far one support row can sway the adapted weights.
    stability_penalty : {"log", "published"}, default="log"
        "published" is the penalty of PAC-BUS(H), which falls as the weights grow.
    base_learner : {"gd", "ridge", "prototype"}, default="gd"
        Adapts by gradient descent, by ridge regression of the head, or by the nearest class mean.
    inner_steps : int, default=5
        Steps of gradient descent on a support.
    inner_lr : float or "auto", default="auto"
        Their size. "auto" is meta-learned; with ``bound="stability"`` it is fixed by task size.
    first_order : bool, default=False
        Do not differentiate through the inner gradients.
    bound : {"query", "stability"}, default="query"
        "query" bounds the error rate from query rows. "stability" bounds a scaled cross-entropy
        from all rows and needs no queries: without ``support_size``, `fit` takes a pair whole.
    max_logit_norm : float, default=4
        With ``bound="stability"``, weights are projected so that logits stay within this norm.
    predictor : {"draw", "gibbs", "mean"}, default="draw"
        One draw from the posterior; a draw for each task; or its mean, which only `certify` covers.
    module : torch.nn.Module class or instance, optional
        From rows to features; a linear head is added. An instance keeps its weights and is never
        changed. None picks a perceptron for tables and a four-layer CNN for images.
    module_params : dict, optional
        Arguments of the class, also settable as ``module__name``. The built-in perceptron takes
        ``hidden`` and the CNN ``filters``, as one width or one per layer. Both take ``jitter``, the
        size of the random changes to their input in training.
    adapt_params : "head", "all" or list of str, default="head"
        What adapts to a task. A list holds name patterns such as ``["layers.2.*", "head"]``.
    head_init : {"auto", "prototype", "learned"}, default="auto"
        Whether adaptation starts from the support's class means. "auto": if labels are per task.
    label_space : {"auto", "shared", "per_task"}, default="auto"
        "shared": labels mean the same in every task, so a class that the support lacks can be
        predicted. "per_task": a task's classes are those of its support. "auto" decides from the
        prior's tasks.
    support_size : int or float, optional
        The rows, or the share, of an ``(X, y)`` pair that form its support. None takes half. A
        task that has queries keeps its own split.
    prior_size : float in [0, 1) or "auto", default="auto"
        The share of groups that trains the prior and stays out of the bound; 0 is a data-free
        prior. "auto" takes half, or what `sample_tasks` left outside its blocks.
    prior_std : float or "auto", default="auto"
        The prior's width. "auto" is 3% of each tensor's typical size, or 30% for a data-free prior.
    max_epochs : int or "auto", default="auto"
        For each of the two phases. "auto" aims at 1,200 steps for the prior, in at most 100
        epochs, and 400 for the posterior, in at most 20.
    batch_size : int, default=16
        Tasks per step.
    max_queries : int or None, default=64
        Training samples at most this many queries of a task at each step. Bounds use them all.
    lr : float, default=0.01
        Falls along a cosine in each phase, unless a callback schedules it.
    optimizer : torch optimizer class, default=torch.optim.Adam
    optimizer_params : dict, optional
        Also settable as ``optimizer__name``.
    callbacks : list of skorch callbacks, optional
        Each phase runs its own copies.
    device : str or torch.device, default="cpu"
        "auto" takes a GPU if there is one.
    verbose : int, default=0
        Shows a progress bar with the loss and the running bound.
    n_jobs : int, optional
        joblib workers for predicting, and for measuring the certificate's losses.
    distributed : bool, default=False
        Share each batch among the processes of the current ``torch.distributed`` group.
    random_state : int, RandomState or Generator, optional
        Trying several and keeping the best is a search, and must be paid for as one.

    Attributes
    ----------
    prior_net_, net_ : skorch.NeuralNet
        The nets, with their ``history``, of the prior's phase and of the last phase.
    label_space_ : "shared" or "per_task"
    classes_ : ndarray
        The labels, if they are shared.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> from skmeta.datasets import make_circle_tasks
    >>> tasks = make_circle_tasks(200, random_state=0)
    >>> estimator = PACBUSMetaClassifier(max_epochs=10, random_state=0).fit(tasks)
    >>> estimator.certificate_(0.05) < 0.25
    True
    """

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
        self, task_loss: TaskLoss, n_samples: int, pays: bool
    ) -> PosteriorObjective | None:
        weight = self.kl_weight
        if isinstance(weight, str):
            is_asked_for = self.stability_weight > 0 or self.predictor != "draw"
            weight = 0.2 if is_asked_for or pays else math.inf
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

    def _evidence(self, trained: Trained) -> Evidence:
        predictor, data, kind = trained.predictor, trained.data, trained.kind
        method = "scaled_losses" if self.bound == "stability" else "errors"
        passes = _monte_carlo_seeds(data, predictor.seed) if kind == "gibbs" else [None]
        losses = np.vstack([trained.measure(method, self.n_jobs, seeds) for seeds in passes])
        details: dict[str, Any] = {"divergence": trained.divergence}
        doubts = _shared_draws(data) if kind == "gibbs" else ()
        if isinstance(learner := predictor.model.learner, ProjectedLearner):
            # m beta does not depend on m, so the term is greatest for the smallest task. Tasks
            # smaller than any of the prior's may occur, seen or not: they count as lost.
            smallest, (losses, on_queries) = (
                trained.blueprint.smallest_task,
                np.moveaxis(losses, 2, 0),
            )
            term = stability_term(learner.beta(smallest), smallest, 0)
            doubts += _drift((on_queries - losses).mean(0), term)
            losses[:, (data.census.n_support + data.census.n_query)[data.bound] < smallest] = 1.0
            details["stability"] = term
            details["loss_scale"] = learner.n_classes, learner.logit_norm
            details["assumptions"] = ("Within a task, all rows are drawn independently and alike.",)
        return task_evidence(kind, losses, data.census, data.bound, warnings=doubts, **details)


def _monte_carlo_seeds(data: TrainingSet, seed: int) -> list[Any]:
    """For each pass, the seed of each task's draw: a new one for every group, as in the bound."""
    groups = np.unique(data.census.groups[data.bound], return_inverse=True)[1]
    n_passes = min(_MONTE_CARLO_PASSES, math.ceil(_MONTE_CARLO_DRAWS / len(groups)))
    rng = np.random.default_rng(derive_seed(seed, Stream.MONTE_CARLO))
    return list(rng.integers(2**63, size=(n_passes, groups.max() + 1))[:, groups])


def _drift(excess: np.ndarray, term: float) -> tuple[str, ...]:
    """If a task's rows are alike, its queries do no worse than all its rows, but for ``term``."""
    excess = excess[~np.isnan(excess)]
    if len(excess) < 5 or excess.mean() <= term + 3.5 * excess.std(ddof=1) / math.sqrt(len(excess)):
        return ()
    return (
        "The queries do worse than stability allows, so they do not look drawn like the support "
        "rows, and the certificate does not hold for them. Use bound='query'.",
    )


def _shared_draws(data: TrainingSet) -> tuple[str, ...]:
    counts = np.unique(data.census.support_hashes[data.bound], return_counts=True)[1]
    # Tasks that share a draw move the error together. Allow that less spread than sampling has.
    if (counts * (counts - 1)).sum() <= len(data.bound) / 4:
        return ()
    return (
        "Many supports have equal features. With predictor='gibbs' those share one draw, while the "
        "certificate is about a new draw for each task. Use predictor='draw'.",
    )
