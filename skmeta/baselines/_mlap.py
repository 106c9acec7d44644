"""Standard meta-testing: a Gaussian posterior fitted under the learned prior, which stays put."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..bounds import mlap_bound
from ..estimators.meta_adapt import MetaAdaptClassifier
from ..tasks.task import as_sequence, as_task
from ._base import fixed


@dataclass(eq=False, repr=False, kw_only=True)
class VariationalClassifier(MetaAdaptClassifier):
    """Bayesian variational inference on each task, from a meta-learned Gaussian prior.

    It adapts to all support rows and predicts with one draw. The parameters are those of
    `MetaAdaptClassifier` with the same names; ``kl_weight=1`` gives the evidence lower bound.
    """

    inner_steps: int = 20
    kl_weight: float = 1.0
    task_bound: str = fixed("pac-bayes")
    base_learner: str = fixed("variational")
    meta_steps: int = fixed(0)
    hyper_prior: str = fixed("learned")
    hyper_kl_weight: float = fixed(0.0)
    n_posteriors: int = fixed(1)
    n_particles: int = fixed(16)
    eval_size: float = fixed(1.0)
    holdout_size: float = fixed(0.5)


@dataclass(eq=False, repr=False, kw_only=True)
class MLAPClassifier(VariationalClassifier):
    """Learn a prior by descending a bound on support rows alone (Amit and Meir 2018).

    A task's posterior is fitted afresh from the prior whenever the task comes up, as it will be at
    prediction. The parameters are those of `VariationalClassifier`.
    """

    adapt_params: str | list[str] = "all"
    head_init: str = fixed("learned")
    meta_loss: str = fixed("support")

    def published_bound(self, tasks: Any, delta: float = 0.05) -> float:
        """The authors' bound on tasks that the prior was not trained on, to compare with ours.

        It uses one draw where they need means, so it is a figure and not a certificate.
        """
        tasks = as_sequence(tasks)
        errors, kls, sizes = [], [], []
        for task in (as_task(tasks[i], i) for i in range(len(tasks))):
            adapted = self.adapt(task.X_support, task.y_support)
            errors.append(1 - adapted.score(task.X_support, task.y_support))
            kls.append(max(0.0, adapted.adaptation_["kl_to_learned"][-1]))
            sizes.append(len(adapted.adaptation_["scored"]))
        hyper_kl = self._fitted.predictor.model.gaussian.exact_kl()
        return mlap_bound(float(np.mean(errors)), hyper_kl, kls, min(sizes), delta)
