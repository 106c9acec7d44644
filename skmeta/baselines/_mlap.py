"""Meta-learning by adjusting priors."""

from dataclasses import dataclass, replace

from ..bounds import mlap_bound
from ..bounds._evidence import Evidence
from ..estimators.fitting import Trained
from ._base import fixed, published_terms
from ._variational import VariationalClassifier


@dataclass(eq=False, repr=False, kw_only=True)
class MLAPClassifier(VariationalClassifier):
    """Learn a prior by descending a bound on support rows alone (Amit and Meir 2018).

    A task's posterior is fitted afresh from the prior whenever the task comes up, as it will be at
    prediction. The parameters are those of `VariationalClassifier`; the whole network adapts.
    """

    adapt_params: str | list[str] = "all"
    head_init: str = fixed("learned")
    norm_weight: float = fixed(0.0)
    meta_loss: str = fixed("support")

    def published_bound(self, delta: float = 0.05, *, empirical: float | None = None) -> float:
        """The authors' bound on the error, to compare with `certificate_`. It may exceed 1.

        It takes sampled values where the theorem needs means, so it is not a certificate. For
        another loss in [0, 1], pass its mean on the certified tasks' supports as ``empirical``.
        """
        return mlap_bound(**published_terms(self, empirical), delta=delta)

    def _evidence(self, trained: Trained) -> Evidence:
        evidence, data = super()._evidence(trained), trained.data
        (measured,) = trained.measure("support_errors_and_kls", self.n_jobs)
        errors, kls = evidence.group_means(measured.T)
        terms = {
            "empirical": float(errors.mean()),
            "hyper_kl": trained.predictor.model.gaussian.exact_kl(),
            "task_kls": kls,
            "m": int(data.census.n_support[data.bound].min()),
        }
        return replace(evidence, published=terms)
