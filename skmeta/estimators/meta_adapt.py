"""The meta-adapting estimators, which move a learned prior to one task and certify that task."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from ..fitting.calibrated_scheme import CalibratedScheme
from ..fitting.objectives import MLAPLoss
from ..fitting.plan import Plan, PosteriorPlan
from ..fitting.scheme import Scheme
from ..learners.base import Learner
from ..learners.family import FamilyLearner
from ..learners.particles import ParticleLearner
from ..learners.variational import VariationalLearner
from .base import OF_NETWORK, BaseMetaEstimator
from .params import COMMON_RULES, FLAG, SHARE, WEIGHT, Rule, fixed, integer, number, one_of
from .task_models import TaskClassifier, TaskRegressor

_PARTICLE_PRIORS = 16  # The Gibbs learner shares its particles among so many priors.
_USUAL_KL_WEIGHT = 0.05  # A lower one also gives the prior more of the tasks.


@dataclass(eq=False, repr=False, kw_only=True)
class MetaAdaptSettings(BaseMetaEstimator):
    """This base holds the parameters of both meta-adapting estimators, and makes their plan."""

    priors: str = "auto"
    hyper_prior: str = "adaptive"
    meta_steps: int = 3
    kl_weight: float = _USUAL_KL_WEIGHT
    hyper_kl_weight: float = 0.05
    norm_weight: float = 0.0
    base_learner: str = "variational"
    n_posteriors: int = 4
    n_draws: int = 3
    n_particles: int = 256
    eval_size: float = 0.8
    tune_kl_weight: bool = False
    meta_loss: str = "query"
    task_bound: str = "auto"
    holdout_size: float = 0.5

    _rules: ClassVar[dict[str, Rule]] = COMMON_RULES | {
        "inner_steps": integer(1, 100_000),
        "priors": one_of("auto", "family", "learned"),
        "tune_kl_weight": FLAG,
        "hyper_prior": one_of("learned", "zero", "adaptive"),
        "meta_steps": integer(0, 100_000),
        "kl_weight": WEIGHT,
        "hyper_kl_weight": WEIGHT,
        "norm_weight": WEIGHT,
        "base_learner": one_of("variational", "gibbs"),
        "n_posteriors": integer(1, 1000),
        "n_draws": integer(1, 1000),
        "n_particles": integer(_PARTICLE_PRIORS, 2**16),
        "eval_size": number("a share in (0, 1]", lambda v: 0 < v <= 1),
        "meta_loss": one_of("query", "support"),
        "task_bound": one_of("auto", "split", "calibrated", "pac-bayes"),
        "holdout_size": SHARE,
    }

    def _plan(self) -> Plan:
        posterior = self._posterior_plan()
        moves_split = self._has_family() and self.kl_weight < _USUAL_KL_WEIGHT
        plan = self._plan_with(
            learner=self._learner(),
            may_remember=self._has_family() and self._has_defaults(*OF_NETWORK),
            task_loss=MLAPLoss(self.kl_weight, on_queries=self.meta_loss == "query"),
            posterior=posterior,
            split_weight=self.kl_weight if moves_split else math.inf,
            scheme=self._scheme(),
        )
        if not (isinstance(plan.learner, FamilyLearner) or self.tune_kl_weight):
            # These have no effect then, so they stay out of a checkpoint's signature.
            for name in ("priors", "tune_kl_weight"):
                plan.settings.pop(name, None)
        return plan

    def _posterior_plan(self) -> PosteriorPlan:
        """Decide whether the certified tasks may train a hyper-posterior, or stay held out."""
        held_out = PosteriorPlan(kl_weight=math.inf)
        if self.task_bound == "calibrated":
            if self.prior_size == 0 or self.prior_std not in ("auto", 0):
                raise ValueError(
                    "task_bound='calibrated' trains nothing on the certified tasks, so it has no "
                    "use for prior_std or prior_size=0. Leave them at their defaults."
                )
            return held_out
        if self.task_bound == "auto" and self.prior_size != 0 and self.prior_std == "auto":
            return held_out
        return PosteriorPlan(usual_kl_weight=1.0)

    def _scheme(self) -> Scheme:
        if self.task_bound == "calibrated":
            return CalibratedScheme()
        if self.task_bound == "auto":
            return CalibratedScheme(skips_split_tasks=True)
        return Scheme()

    def _holdout(self) -> float | None:
        """Return the share of a support that is kept out of adaptation, to certify the task on."""
        if self.task_bound == "pac-bayes":
            return None  # All rows both adapt and certify.
        return 0.0 if self.task_bound == "calibrated" else self.holdout_size

    def _learner(self) -> Learner:
        """Return the variational learner: alone, inside a family, or as trainer of particles."""
        holdout = self._holdout()
        has_family = self._has_family()
        common_settings: dict[str, Any] = {
            "hyper_prior": self.hyper_prior,
            "meta_steps": self.meta_steps,
            "kl_weight": self.kl_weight,
            "hyper_kl_weight": self.hyper_kl_weight,
            "holdout": holdout,
            "splits_only_large": self.task_bound == "auto",
        }
        variational = VariationalLearner(
            **common_settings,
            steps=self.inner_steps,
            step_size=None if isinstance(self.inner_lr, str) else self.inner_lr,
            norm_weight=self.norm_weight,
            n_posteriors=self.n_posteriors,
            n_draws=self.n_draws,
            eval_size=self.eval_size,
            tunes_kl_weight=self.tune_kl_weight,
        )
        if has_family:
            return FamilyLearner(variational, is_optional=self.priors == "auto")
        if self.base_learner == "variational":
            return variational
        if self.head_init in ("prototype", "cosine") and holdout is None:
            raise ValueError(
                "With task_bound='pac-bayes', particles are drawn before the support is seen, so "
                "they cannot start from its class means. Use task_bound='split'."
            )
        return ParticleLearner(
            **common_settings,
            n_priors=_PARTICLE_PRIORS,
            particles_per_prior=self.n_particles // _PARTICLE_PRIORS,
            trainer=variational,
        )

    def _has_family(self) -> bool:
        """Return whether several priors are mixed, or refuse settings that conflict."""
        is_gibbs = self.base_learner == "gibbs"
        if self.tune_kl_weight and (is_gibbs or self.eval_size == 1 or self.kl_weight == 0):
            raise ValueError(
                "tune_kl_weight needs base_learner='variational', a kl_weight above 0, and an "
                "eval_size below 1, which leaves rows to judge by."
            )
        needs_one_prior = is_gibbs or self.task_bound == "pac-bayes"
        if self.priors == "family" and needs_one_prior:
            raise ValueError(
                "priors='family' predicts with a mixture, but base_learner='gibbs' and "
                "task_bound='pac-bayes' are about one draw. Leave priors at 'auto'."
            )
        return self.priors != "learned" and self.meta_steps > 0 and not needs_one_prior


@dataclass(eq=False, repr=False, kw_only=True)
class MetaAdaptClassifier(TaskClassifier, MetaAdaptSettings):
    """Adapt a meta-learned prior to a task, and certify that one task from its support.

    MLAP (Amit and Meir 2018) learns a Gaussian prior over the weights that adapt. For each task,
    meta-adaptation (Friedman and Meir 2023) moves that prior before a posterior is fitted, and
    weighs it against other priors, so that a task unlike the training tasks can leave it.
    ``adapt(X, y).certificate_()`` is about that task, and `certificate_` about a new one. The
    latter trains a hyper-posterior if ``prior_std`` is given, and with "split" or "pac-bayes" also
    from 1,000 samples on.

    Parameters
    ----------
    priors : {"auto", "family", "learned"}, default="auto"
        "family" mixes the learned prior with priors on earlier layers, on the raw input and on
        kinds of task, by how well each fits the support. "learned" is the paper's recipe alone.
        "auto" is "family", except with ``base_learner="gibbs"``, ``task_bound="pac-bayes"``,
        or over 16,384 features. Where `PACBUSMetaClassifier` would choose a memory of the earlier
        tasks, that joins the family, with most of the weight.
    hyper_prior : {"adaptive", "learned", "zero"}, default="adaptive"
        What holds the moving prior back: where it was a round ago, the learned prior, or a
        Gaussian of the same width around zero.
    meta_steps : int, default=3
        Rounds of meta-adaptation. 0 is standard meta-testing, under the learned prior alone.
    kl_weight, hyper_kl_weight, norm_weight : float, defaults 0.05, 0.05 and 0
        Weights, per support row, of the KL from posterior to prior, from prior to hyper-prior,
        and from the last posterior to a Gaussian around zero. 1 is Bayesian inference.
        A ``kl_weight`` below 0.05 also trains on more of the tasks, as in `PACBUSMetaClassifier`,
        except in the paper's own recipes. A lower ``hyper_kl_weight`` lets a support overrule the
        memory of earlier tasks on less evidence.
    base_learner : {"variational", "gibbs"}, default="variational"
        Gaussians fitted by descent, or Gibbs weights on particles.
    inner_steps : int, default=5
        Steps in each round, and for the last posterior.
    inner_lr : float or "auto", default="auto"
        The length of a step, in widths of the prior. "auto" is 0.5.
    n_posteriors, n_draws : int, defaults 4 and 3
        Posteriors in a round, and weight draws from each at every step.
    eval_size : float in (0, 1], default=0.8
        The share of the rows, drawn anew each round, that each of those posteriors is fitted to.
    tune_kl_weight : bool, default=False
        For each task, choose among 0.1, 1, 10 and 100 times ``kl_weight``, on the rows that
        ``eval_size`` leaves out.
    n_particles : int, default=256
        For the Gibbs learner; shared evenly among 16 priors.
    meta_loss : {"query", "support"}, default="query"
        The rows that meta-training scores. "support" is plain MLAP.
    task_bound : {"auto", "split", "calibrated", "pac-bayes"}, default="auto"
        "auto" is "split" for a support of at least 100 rows and 50 for each class on average, and
        "calibrated" for a smaller one. Any adapted classifier can also be certified by its
        ``calibrate``.
        "split" keeps some support rows out of adaptation, always, and certifies the task on them.
        "calibrated" adapts to all rows, and holds for a random task like the certified ones.
        "pac-bayes" adapts to all rows, predicts with one draw, and pays its KL to the prior.
    holdout_size : float in (0, 1), default=0.5
        In a split, the share of each class that is kept out, rounded down.

    Notes
    -----
    The other parameters, from ``module`` to ``random_state``, and the fitted attributes are those
    of `PACBUSMetaClassifier`.

    Examples
    --------
    >>> from skmeta.datasets import make_circle_tasks
    >>> *tasks, new = make_circle_tasks(50, n_support=100, n_queries=30, random_state=0)
    >>> estimator = MetaAdaptClassifier(max_epochs=10, random_state=0).fit(tasks)
    >>> estimator.adapt(new.X_support, new.y_support).certificate_(0.05) < 0.5
    True
    """


@dataclass(eq=False, repr=False, kw_only=True)
class MetaAdaptRegressor(TaskRegressor, MetaAdaptSettings):
    """Adapt and certify as `MetaAdaptClassifier` does, for a numeric target.

    Both certificates bound the absolute error, in the target's units, with each row's error capped
    as for `PACBUSMetaRegressor`. The parameters and fitted attributes are the classifier's, except
    for those about classes.
    """

    label_space: str = fixed("shared")
    head_init: str = fixed("learned")
