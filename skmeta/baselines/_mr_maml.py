"""Meta-regularised MAML."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ..bounds import mr_maml_bound
from ..bounds._evidence import Evidence
from ..estimators.pacbus import PACBUSMetaClassifier
from ..estimators.params import WEIGHT, Rule, fixed
from ..fitting.measuring import Yardstick
from ..fitting.plan import Plan
from ..fitting.scheme import Scheme, Trained
from ..training.objectives import LinearKLObjective
from ._base import published_terms


class _WithPublishedTerms(Scheme):
    def evidence(self, trained: Trained, yardstick: Yardstick) -> Evidence:
        evidence = super().evidence(trained, yardstick)
        data = trained.data
        terms = {
            "empirical": float(evidence.group_means(evidence.losses).mean()),
            "kl": evidence.divergence,
            "n": data.n_samples,
            "n_queries": int(data.census.n_query[data.bound].min()),
        }
        return replace(evidence, published=terms)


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
    stages: int = fixed(1)

    _rules: ClassVar[dict[str, Rule]] = PACBUSMetaClassifier._rules | {"kl_weight": WEIGHT}

    def published_bound(self, delta: float = 0.05, *, empirical: float | None = None) -> float:
        """The authors' bound on the error, to compare with `certificate_`. It may exceed 1.

        It takes a sampled mean as if it were exact, so it is not a certificate. For another loss
        in [0, 1], pass its mean on the certified tasks' queries as ``empirical``.
        """
        return mr_maml_bound(**published_terms(self, empirical), delta=delta)

    def _plan(self) -> Plan:
        plan = super()._plan()
        posterior = replace(plan.posterior, objective=LinearKLObjective)
        return replace(plan, posterior=posterior, scheme=_WithPublishedTerms())
