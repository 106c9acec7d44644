"""The PAC-BUS estimators, which meta-learn a starting point and certify it on a new task."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from ..evidence.evidence import Refusal
from ..fitting.objectives import ScaledLoss
from ..fitting.plan import Plan, PosteriorPlan
from ..fitting.stability_scheme import StabilityScheme
from ..learners.base import Learner
from ..learners.bayes import BayesLearner
from ..learners.closed_form import PrototypeLearner, RidgeLearner
from ..learners.gd import GradientLearner
from ..learners.head import HeadLearner, UsersLearner
from ..learners.projected import ProjectedLearner
from ..learners.remembering import MemoryLearner
from .base import OF_NETWORK, BaseMetaEstimator
from .params import AUTO, COMMON_RULES, FLAG, POSITIVE, WEIGHT, Rule, fixed, number, of_type, one_of
from .task_models import TaskClassifier, TaskRegressor

_HEAD_LEARNERS = {
    "memory": MemoryLearner,
    "bayes": BayesLearner,
    "ridge": RidgeLearner,
    "prototype": PrototypeLearner,
}
# To set one of these is to ask for gradient descent.
_OF_DESCENT = (*OF_NETWORK, "inner_steps", "inner_lr", "first_order", "stability_penalty")
# To set one of these is to ask for a trained network, also on plain rows.
_OF_TRAINING = (
    "kl_weight",
    "stability_weight",
    "predictor",
    "prior_std",
    "support_size",
    "max_epochs",
    "batch_size",
    "max_queries",
    "lr",
    "optimizer",
    "optimizer_params",
    "callbacks",
    "distributed",
)
_BY_DESCENT = ("auto", "gd")
_USERS_LEARNER = of_type("an instance of a skmeta.learners.HeadLearner", HeadLearner)
_MEAN_IS_NOT_COVERED = Refusal(
    "PAC-Bayes bounds cover draws from the posterior, not its mean. Pass held-out tasks to "
    "skmeta.certify, or use predictor='draw'."
)


@dataclass(eq=False, repr=False, kw_only=True)
class PACBUSSettings(BaseMetaEstimator):
    """This base holds the parameters of both PAC-BUS estimators, and turns them into a plan."""

    kl_weight: float | str = "auto"
    stability_weight: float = 0.0
    stability_penalty: str = "log"
    base_learner: str | HeadLearner = "auto"
    first_order: bool = False
    bound: str = "query"
    max_logit_norm: float = 4.0
    predictor: str = "draw"

    _rules: ClassVar[dict[str, Rule]] = COMMON_RULES | {
        "kl_weight": number("a number, at least 0", lambda v: v >= 0) | AUTO,
        "stability_weight": WEIGHT,
        "stability_penalty": one_of("log", "published"),
        "base_learner": one_of("auto", "memory", "gd", "bayes", "ridge", "prototype")
        | _USERS_LEARNER,
        "first_order": FLAG,
        "bound": one_of("query", "stability"),
        "max_logit_norm": POSITIVE,
        "predictor": one_of("draw", "gibbs", "mean"),
    }

    def _plan(self) -> Plan:
        posterior = PosteriorPlan(
            kl_weight=self.kl_weight,
            stability_weight=self.stability_weight,
            published_penalty=self.stability_penalty == "published",
            predictor=self.predictor,
            pays_for_split=True,
        )
        asks_for_posterior = self.kl_weight != "auto" and self.prior_std != 0
        split_weight = float(self.kl_weight) if asks_for_posterior else math.inf
        is_uncovered = self.predictor == "mean" and self.kl_weight != math.inf
        refusal = _MEAN_IS_NOT_COVERED if is_uncovered else None
        if self.bound == "query":
            may_remember = self.base_learner == "auto" and self._has_defaults(*_OF_DESCENT)
            return self._plan_with(
                learner=self._learner(),
                may_remember=may_remember,
                may_be_linear=may_remember and self._has_defaults(*_OF_TRAINING),
                posterior=posterior,
                split_weight=split_weight,
                refusal=refusal,
            )
        return self._plan_with(
            learner=self._stable_learner(),
            posterior=posterior,
            split_weight=split_weight,
            refusal=refusal,
            label_space="shared",
            task_loss=ScaledLoss(),
            scheme=StabilityScheme(),
        )

    def _free_params(self, params: dict[str, Any]) -> set[str]:
        # These change only the posterior, and a PAC-Bayes bound covers any choice of that.
        weight = params.get("kl_weight", self.kl_weight)
        is_finite = not isinstance(weight, str) and weight < math.inf
        return {"kl_weight", "stability_weight"} if is_finite else set()

    def _learner(self) -> Learner:
        """Return the learner that ``base_learner`` names."""
        if self.base_learner in _BY_DESCENT:
            return GradientLearner(self.inner_steps, self._step_size(), self.first_order)
        if self.adapt_params not in ("head", ["head"]):
            raise ValueError(
                f"base_learner={self.base_learner!r} solves for the head alone. Use "
                "adapt_params='head', or base_learner='gd'."
            )
        if self.base_learner == "memory" and not self._has_defaults("module", "module_params"):
            raise ValueError(
                "base_learner='memory' reads the rows themselves, and takes no module or "
                "module_params. Embed the rows first, or use base_learner='bayes'."
            )
        if isinstance(self.base_learner, HeadLearner):
            return UsersLearner(self.base_learner)
        return _HEAD_LEARNERS[self.base_learner]()

    def _stable_learner(self) -> Learner:
        """Return the learner that the stability bound covers, or refuse a setting that voids it."""
        if self.base_learner not in _BY_DESCENT:
            raise self._voids_stability("base_learner", "the theorem is about gradient descent")
        if self.head_init in ("prototype", "cosine"):
            raise self._voids_stability("head_init", "the start may not depend on the support")
        if self.label_space == "per_task":
            raise self._voids_stability("label_space", "one row could change the classes")
        return ProjectedLearner(
            self.inner_steps, self._step_size(), self.first_order, logit_norm=self.max_logit_norm
        )

    def _voids_stability(self, name: str, reason: str) -> ValueError:
        return ValueError(
            f"{name}={getattr(self, name)!r} voids bound='stability', as {reason}. Leave "
            f"{name} at its default, or use bound='query'."
        )

    def _step_size(self) -> float | None:
        """Return ``inner_lr`` as a number, or None for "auto"."""
        return None if isinstance(self.inner_lr, str) else float(self.inner_lr)


@dataclass(eq=False, repr=False, kw_only=True)
class PACBUSMetaClassifier(TaskClassifier, PACBUSSettings):
    """Meta-learn a starting point for few-shot tasks, and certify its error on a new task.

    A prior is trained on some of the tasks, and the others give the certificate (after Farid and
    Majumdar 2021). On flat rows with shared labels, the prior remembers those earlier tasks. With
    a finite ``kl_weight``, the certified tasks also train a Gaussian posterior.

    Parameters
    ----------
    kl_weight : float or "auto", default="auto"
        Weight of the posterior's KL term. ``np.inf`` keeps the prior's mean and certifies it as
        held out, which is tightest when tasks are few. Up to 0.1, 0.01 and 0.001, an "auto"
        ``prior_size`` is 3/4, 7/8 and 15/16, for a better model with a looser certificate. "auto"
        is infinite with a memory, below 1,000 samples for the bound, and for blocks of rows, unless
        another setting asks for a posterior. Otherwise it is 0.2.
    stability_weight : float, default=0
        Weight of a penalty on how far one support row can sway the adapted weights.
    stability_penalty : {"log", "published"}, default="log"
        "published" is the penalty of PAC-BUS(H), which falls as the weights grow.
    base_learner : str or HeadLearner, default="auto"
        "gd" adapts by gradient descent, "bayes" by Bayesian inference under a learned Gaussian
        prior, "ridge" by ridge regression of the head, and "prototype" by the nearest class mean.
        "memory" is "bayes" with a memory of the earlier tasks. Those two take an empty support if
        labels are shared, train in epochs of 25 steps at a constant rate, and stop early on their
        own tasks. "auto" is "memory" for lists of flat rows with up to 12 shared classes, unless
        you set a parameter of the network or of descent, and is "gd" otherwise. For a rule of your
        own, see `skmeta.learners.HeadLearner`.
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
    head_init : {"auto", "prototype", "cosine", "learned"}, default="auto"
        Whether adaptation starts from the support's class means, compared by distance or by
        direction. "auto": if labels are per task, and by direction for the built-in perceptron on
        128 or more columns.
    label_space : {"auto", "shared", "per_task"}, default="auto"
        "shared": labels mean the same in every task, so a class that the support lacks can be
        predicted. "per_task": a task's classes are those of its support. "auto" decides from the
        prior's tasks.
    support_size : int or float, optional
        The rows, or the share, of an ``(X, y)`` pair that form its support. None takes half. A
        task that has queries keeps its own split.
    prior_size : float in [0, 1] or "auto", default="auto"
        The share of groups that trains the prior and stays out of the bound; 0 is a data-free
        prior. "auto" takes half, or what `sample_tasks` left outside its blocks. 1 trains on all
        groups, which leaves no certificate but `skmeta.cross_val_estimate`.
    prior_std : float or "auto", default="auto"
        The prior's width. "auto" is 3% of each tensor's typical size, 1% with a memory, or 30% for
        a data-free prior.
    max_epochs : int or "auto", default="auto"
        For each of the two phases. "auto" aims at 1,200 steps for the prior, in at most 100
        epochs, and 400 for the posterior, in at most 20.
    batch_size : int, default=16
        Tasks per step.
    max_queries : int, "auto" or None, default="auto"
        Training samples at most this many queries of a task at each step. Bounds use them all.
        "auto" is 64, 32 with a memory, or 16 inside a grouped estimator.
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
    base_learner_ : str or HeadLearner
        The learner in use. It is "linear" if ``fit(X, y)`` found no network clearly better.
    label_space_, head_init_, kl_weight_, inner_lr_, prior_size_, prior_std_, max_epochs_
        What each parameter that can be "auto" came to. ``inner_lr_`` is None unless the step is a
        fixed number, ``prior_std_`` is the mean width, and ``max_epochs_`` maps each phase to the
        epochs that it ran.
    scales_ : dict
        With "memory" or "bayes", the learned scales of the differences between tasks.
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


@dataclass(eq=False, repr=False, kw_only=True)
class PACBUSMetaRegressor(TaskRegressor, PACBUSSettings):
    """Meta-learn and certify as `PACBUSMetaClassifier` does, for a numeric target.

    The certificate bounds the absolute error, in the target's units. Each row's error is capped
    at a size that is chosen on the prior's tasks, and that the certificate states.

    Parameters
    ----------
    base_learner : {"auto", "memory", "gd", "bayes", "ridge"} or HeadLearner, default="auto"
        As for the classifier, with a Gaussian likelihood.

    Notes
    -----
    The other parameters and the fitted attributes are the classifier's, except for those about
    classes and ``bound="stability"``.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 20, 2))
    >>> tasks = [(x, 3 * x[:, 0] + rng.normal(size=20) + 2 * rng.normal()) for x in X]
    >>> estimator = PACBUSMetaRegressor(max_epochs=20, random_state=0).fit(tasks)
    >>> estimator.certificate_(0.05) < 1.2
    True
    """

    label_space: str = fixed("shared")
    head_init: str = fixed("learned")
    bound: str = fixed("query")
    max_logit_norm: float = fixed(4.0)

    _rules: ClassVar[dict[str, Rule]] = PACBUSSettings._rules | {
        "base_learner": one_of("auto", "memory", "gd", "bayes", "ridge") | _USERS_LEARNER
    }
