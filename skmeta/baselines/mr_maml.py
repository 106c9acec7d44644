"""MR-MAML, meta-regularised MAML, with the bound that its authors published."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from ..bounds import mr_maml_bound
from ..estimators.pacbus import PACBUSMetaClassifier
from ..estimators.params import WEIGHT, Rule, fixed, one_of
from ..evidence.evidence import Refusal
from ..fitting.objectives import LinearKLObjective
from ..fitting.plan import Plan
from ..fitting.scheme import Measured, Scheme, Trained
from ..learners.model import MetaModel
from ..networks.network import standard_kl
from .simple import published_terms

_LEARNS_FREELY = Refusal(
    "With random_weights='encoder', the layers that adapt learn from every task and pay no KL. "
    "Pass held-out tasks to skmeta.certify."
)


@dataclass(eq=False, repr=False, kw_only=True)
class MRMAMLClassifier(PACBUSMetaClassifier):
    """Run MAML on Gaussian weights, which pay ``kl_weight`` per nat of KL (Yin et al. 2020).

    Parameters
    ----------
    random_weights : {"all", "encoder"}, default="all"
        With "all", each task gets its own draw, and the model is certified. "encoder" is
        MR-MAML(W): only the weights that do not adapt are random, and the others learn freely, so
        only `skmeta.certify` covers it. It predicts with the encoder's mean.

    Notes
    -----
    The other parameters are those of `PACBUSMetaClassifier` with the same names.
    """

    adapt_params: str | list[str] = "all"
    inner_lr: float | str = 0.1
    kl_weight: float | str = 1e-4
    random_weights: str = "all"
    head_init: str = fixed("learned")
    base_learner: str = fixed("gd")
    predictor: str = fixed("gibbs")
    bound: str = fixed("query")
    max_logit_norm: float = fixed(4.0)
    stability_weight: float = fixed(0.0)
    stability_penalty: str = fixed("log")

    _rules: ClassVar[dict[str, Rule]] = PACBUSMetaClassifier._rules | {
        "kl_weight": WEIGHT,
        "random_weights": one_of("all", "encoder"),
    }

    def published_bound(self, delta: float = 0.05, *, empirical: float | None = None) -> float:
        """Return the authors' bound on the error, to compare with `certificate_`. It may exceed 1.

        It takes a sampled mean as if it were exact, so it is not a certificate. For another loss
        in [0, 1], pass its mean on the certified tasks' queries as ``empirical``.
        """
        return mr_maml_bound(**published_terms(self, empirical), delta=delta)

    def _plan(self) -> Plan:
        plan = replace(super()._plan(), split_weight=math.inf)
        if self.random_weights == "encoder":
            posterior = replace(plan.posterior, objective=_EncoderKLObjective, predictor="mean")
            return replace(plan, posterior=posterior, refusal=_LEARNS_FREELY)
        plan.settings.pop("random_weights")  # It stays out of a checkpoint's signature.
        posterior = replace(plan.posterior, objective=LinearKLObjective)
        return replace(plan, posterior=posterior, scheme=_MRMAMLScheme())


class _EncoderKLObjective(LinearKLObjective):
    """This objective draws only the encoder's weights at random, and charges only their KL."""

    def draws(self, model: MetaModel, seed: int) -> Tensor:
        drawn = super().draws(model, seed)
        mean = model.gaussian.draw(torch.zeros_like(drawn))
        return torch.where(_encoder_mask(model), drawn, mean)

    def penalty(self, model: MetaModel) -> Tensor:
        gaussian = model.gaussian
        kl_by_weight = standard_kl(gaussian.shift_unit * gaussian.shift, gaussian.log_scale)
        return self.kl_weight * (kl_by_weight * _encoder_mask(model)).sum()


def _encoder_mask(model: MetaModel) -> Tensor:
    """Return a mask of the flat weights, which is true for those that do not adapt."""
    encoder_names = set(model.network.body.names) - set(model.network.adapted)
    if not encoder_names:
        raise ValueError(
            "random_weights='encoder' needs trainable layers that do not adapt. Use "
            "adapt_params='head', or name the later layers."
        )
    mask = torch.zeros_like(model.gaussian.prior_std, dtype=torch.bool)
    for name, view in model.gaussian.named(mask).items():
        view.fill_(name in encoder_names)
    return mask


class _MRMAMLScheme(Scheme):
    """This scheme gathers the terms of MR-MAML's published bound, besides the usual evidence."""

    def measure(self, trained: Trained) -> Measured:
        measured = super().measure(trained)
        evidence = measured.evidence
        if isinstance(evidence, Refusal):
            return measured
        data = trained.data
        terms = {
            "empirical": float(evidence.group_means(evidence.losses).mean()),
            "kl": evidence.design.divergence,
            "n": data.n_samples,
            "n_queries": int(data.summary.n_query[data.bound].min()),
        }
        return replace(measured, published_terms=terms)
