"""A family of priors that the Gaussian head with a memory has joined, as its *partner*.

The partner is a whole model of its own, which is trained on the prior's tasks and then frozen. It
starts with most of the trust, and loses it on a support that the family predicts clearly better.
The higher ``hyper_kl_weight`` is, the clearer that must be.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..networks.batch import PADDING, Support
from ..networks.body import Weights
from ..networks.likelihoods import Outputs
from ..networks.network import Network
from .base import Adapted
from .family import FamilyLearner, misfit, mixture
from .model import MetaModel
from .remembering import memory_of

# Not learned: the family's network has trained on the prior's tasks, and would flatter itself.
_LOG_ODDS = math.log(20)
# Under this weight a support's evidence counts once. The default is twice as high, as a few rows
# often favour the family by chance.
_NEUTRAL_HYPER_KL_WEIGHT = 0.025
_N_FOLDS = 4
_VALUES_PER_ROW = 4096
# What adapted weights hold: the partner's state, and the log of its trust and of the family's.
_STATE = "partner."
_TRUST = "partner_trust"


@dataclass(frozen=True)
class PartneredLearner(FamilyLearner):
    """Mixes the network's partner with the family, by how well each predicts the support."""

    allowance = 1 / 6  # The partner's heads show the rows too.

    @property
    def values_per_row(self) -> int:
        return super().values_per_row + _VALUES_PER_ROW

    def description(self) -> dict[str, np.ndarray]:
        of_family = super().description()
        return {
            "priors": np.append("memory", of_family["priors"]),
            "is_learned": np.append(True, of_family["is_learned"]),
        }

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        by_family = super().adapt(network, weights, support, train)
        if train:
            return by_family
        support = _as_read(network.partner, self.recipe.split(support)[0])
        by_partner = _adapt(network.partner, support)
        error = _cross_validated_error(network.partner, support)

        report = by_family.report
        sizes = support.is_labelled.sum(1)
        of_family = report["trust"] * misfit(report["leave_one_out_errors"], sizes)
        evidence = of_family.sum(1, keepdim=True) - misfit(error, sizes)
        # These odds minimise the misfit plus a weighted KL to the odds at the start.
        pace = _NEUTRAL_HYPER_KL_WEIGHT / max(self.recipe.hyper_kl_weight, 1e-6)
        log_odds = _LOG_ODDS + pace * evidence
        joined = {
            "trust": _led_by(log_odds, report["trust"]),
            "initial_trust": _led_by(torch.full_like(error, _LOG_ODDS), report["initial_trust"]),
            "leave_one_out_errors": torch.cat([error, report["leave_one_out_errors"]], dim=1),
        }
        trust = {_TRUST: logsigmoid(torch.cat([log_odds, -log_odds], dim=1))}
        weights = by_family.weights | by_partner.weights | trust
        return Adapted(weights, report | by_partner.report | joined)

    def without_support(self, network: Network, weights: Weights, support: Support) -> Adapted:
        """Return the partner's weights alone: with no row to judge by, the family gets no say."""
        by_partner = _adapt(network.partner, _as_read(network.partner, support))
        return replace(by_partner, weights=weights | by_partner.weights)

    def predict(self, network: Network, weights: Weights, inputs: Tensor) -> Outputs:
        if not any(name.startswith(_STATE) for name in weights):  # In training.
            return super().predict(network, weights, inputs)
        of_partner = _predict(network.partner, weights, _readings(network.partner, inputs))
        if _TRUST not in weights:  # There was no support.
            return Outputs(of_partner)
        both = torch.stack([of_partner, super().predict(network, weights, inputs).values], dim=1)
        return Outputs(mixture(network, weights[_TRUST], both.mT).mT)


def _led_by(log_odds: Tensor, trust: Tensor) -> Tensor:
    """Return the partner's share (tasks, 1), followed by those of the family's members."""
    return torch.cat([log_odds.sigmoid(), (-log_odds).sigmoid() * trust], dim=1)


def _readings(partner: MetaModel, rows: Tensor) -> Tensor:
    columns = partner.network.body.encode(rows.flatten(0, 1))
    return memory_of(partner.network).read(columns.unflatten(0, rows.shape[:2]))


def _as_read(partner: MetaModel, support: Support) -> Support:
    return replace(support, inputs=_readings(partner, support.inputs))


def _shared_weights(partner: MetaModel) -> Weights:
    return partner.gaussian.named(partner.gaussian.prior_mean.detach())


def _adapt(partner: MetaModel, support: Support) -> Adapted:
    """Adapt the partner, and return only what that adds to its weights."""
    shared = _shared_weights(partner)
    adapted = partner.learner.adapt(partner.network, shared, support, train=False)
    added = {_STATE + name: value for name, value in adapted.weights.items() if name not in shared}
    return replace(adapted, weights=added)


def _predict(partner: MetaModel, weights: Weights, readings: Tensor) -> Tensor:
    added = {
        name.removeprefix(_STATE): value
        for name, value in weights.items()
        if name.startswith(_STATE)
    }
    weights = _shared_weights(partner) | added
    return partner.learner.predict(partner.network, weights, readings).values


def _cross_validated_error(partner: MetaModel, support: Support) -> Tensor:
    """Return the partner's mean squared error (tasks, 1) on each support.

    Its prior looks at the support's targets, so no closed form can leave a row out.
    """
    is_real = support.labels != PADDING
    folds = is_real.cumsum(1) % _N_FOLDS
    errors = torch.zeros_like(support.sizes)
    for fold in range(_N_FOLDS):
        others = support.only(is_real & (folds != fold))
        outputs = _predict(partner, _adapt(partner, others).weights, support.inputs)
        squares = partner.network.likelihood.residuals(outputs, support.targets, 2).square()
        errors += (squares * support.row_weights * (1 - others.is_labelled)).sum((1, 2))
    return errors.unsqueeze(1)
