"""Standard meta-testing: a Gaussian posterior fitted under the learned prior, which stays put."""

from dataclasses import dataclass

from ..estimators.meta_adapt import MetaAdaptClassifier
from ..estimators.params import fixed


@dataclass(eq=False, repr=False, kw_only=True)
class VariationalClassifier(MetaAdaptClassifier):
    """Bayesian variational inference on each task, from a meta-learned Gaussian prior.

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
