"""Meta-regularised MAML."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from ..bounds import mr_maml_bound
from ..bounds._evidence import Evidence
from ..estimators.fitting import Trained
from ..estimators.pacbus import PACBUSMetaClassifier
from ..estimators.params import WEIGHT, Rule
from ..nn.model import MetaModel
from ..training.losses import TaskLoss
from ..training.objectives import PosteriorObjective
from ._base import fixed, published_terms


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

    def published_bound(self, delta: float = 0.05, *, empirical: float | None = None) -> float:
        """The authors' bound on the error, to compare with `certificate_`. It may exceed 1.

        It takes a sampled mean as if it were exact, so it is not a certificate. For another loss
        in [0, 1], pass its mean on the certified tasks' queries as ``empirical``.
        """
        return mr_maml_bound(**published_terms(self, empirical), delta=delta)

    def _check_settings(self, on_rows: bool) -> None:
        if on_rows:
            raise ValueError(
                "MRMAMLClassifier draws weights for each of many tasks, but fit(X, y) has one. "
                "Pass a list of tasks."
            )

    def _evidence(self, trained: Trained) -> Evidence:
        evidence, data = super()._evidence(trained), trained.data
        terms = {
            "empirical": float(evidence.group_means(evidence.losses).mean()),
            "kl": evidence.divergence,
            "n": data.n_groups(data.bound),
            "n_queries": int(data.census.n_query[data.bound].min()),
        }
        return replace(evidence, published=terms)

    def _posterior_objective(
        self, task_loss: TaskLoss, n_samples: int, pays: bool
    ) -> PosteriorObjective:
        return _LinearKL(task_loss, n_samples, float(self.kl_weight))
