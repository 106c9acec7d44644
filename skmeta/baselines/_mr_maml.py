"""Meta-regularised MAML."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ..bounds import mr_maml_bound
from ..estimators.pacbus import PACBUSMetaClassifier
from ..estimators.params import WEIGHT, Rule
from ..nn.model import MetaModel
from ..training.losses import TaskLoss
from ..training.objectives import PosteriorObjective
from ._base import fixed


class _LinearKL(PosteriorObjective):
    def penalty(self, model: MetaModel) -> Tensor:
        return self.kl_weight * model.gaussian.kl()


@dataclass(eq=False, repr=False, kw_only=True)
class MRMAMLClassifier(PACBUSMetaClassifier):
    """MAML on Gaussian weights, which pay ``kl_weight`` for each nat of KL (Yin et al. 2020).

    All weights are random, not only an encoder's, so that the model can be certified, and each
    task gets its own draw. The parameters are those of `PACBUSMetaClassifier` with the same names.
    """

    adapt_params: str | list[str] = "all"
    inner_lr: float | str = 0.1
    kl_weight: float | str = 1e-4
    head_init: str = fixed("learned")
    base_learner: str = fixed("gd")
    predictor: str = fixed("gibbs")
    bound: str = fixed("query")
    max_logit_norm: float = fixed(4.0)
    stability_weight: float = fixed(0.0)
    stability_penalty: str = fixed("log")

    _rules: ClassVar[dict[str, Rule]] = PACBUSMetaClassifier._rules | {"kl_weight": WEIGHT}

    def published_bound(self, n_queries: int, delta: float = 0.05) -> float:
        """The authors' bound, if each task has ``n_queries`` queries, to compare with ours.

        It uses a sampled mean loss as if it were exact, so it is a figure and not a certificate.
        """
        found = self.certificate_(delta)
        return mr_maml_bound(found.empirical, found.divergence, found.n, n_queries, delta)

    def _posterior_objective(
        self, task_loss: TaskLoss, n_samples: int, pays: bool
    ) -> PosteriorObjective:
        return _LinearKL(task_loss, n_samples, float(self.kl_weight))
