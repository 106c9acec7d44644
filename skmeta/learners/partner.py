"""Running a network's partner, the Gaussian head with a memory, as a member of a family of priors.

The partner is a whole model of its own. It is trained on the prior's tasks, and then frozen.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..networks.batch import PADDING, Support
from ..networks.body import Weights
from ..networks.network import Network
from .base import Adapted
from .model import MetaModel
from .remembering import memory_of

_PREFIX = "partner."
_N_FOLDS = 4


def adapt_partner(network: Network, support: Support) -> Adapted:
    """Return what adapting adds to the partner's weights, which is nothing if there is none."""
    partner = network.partner
    if partner is None:
        return Adapted({})
    shared = _shared_weights(partner)
    support = replace(support, inputs=_readings(partner, support.inputs))
    adapted = partner.learner.adapt(partner.network, shared, support, train=False)
    added = {_PREFIX + name: value for name, value in adapted.weights.items() if name not in shared}
    return Adapted(added, adapted.report)


def partner_outputs(network: Network, weights: Weights, rows: Tensor) -> list[Tensor]:
    """Return a list with the partner's outputs (tasks, rows, outputs), if it was adapted."""
    added = {
        name.removeprefix(_PREFIX): value
        for name, value in weights.items()
        if name.startswith(_PREFIX)
    }
    if not added:
        return []
    partner = network.partner
    weights = _shared_weights(partner) | added
    return [partner.learner.predict(partner.network, weights, _readings(partner, rows)).values]


def partner_error(network: Network, support: Support) -> Tensor:
    """Return the partner's mean squared error (tasks, 1) on each support, by cross-validation.

    Its prior looks at the support's targets, so no closed form leaves a row out of it.
    """
    partner = network.partner
    support = replace(support, inputs=_readings(partner, support.inputs))
    is_real = support.labels != PADDING
    folds = is_real.cumsum(1) % _N_FOLDS
    errors = torch.zeros_like(support.sizes)
    for fold in range(_N_FOLDS):
        others = support.only(is_real & (folds != fold))
        adapted = partner.learner.adapt(partner.network, _shared_weights(partner), others, False)
        outputs = partner.learner.predict(partner.network, adapted.weights, support.inputs).values
        squares = network.likelihood.residuals(outputs, support.targets, 2).square()
        errors += (squares * support.row_weights * (1 - others.is_labelled)).sum((1, 2))
    return errors.unsqueeze(1)


def _shared_weights(partner: MetaModel) -> Weights:
    return partner.gaussian.named(partner.gaussian.prior_mean.detach())


def _readings(partner: MetaModel, rows: Tensor) -> Tensor:
    """Return the partner's readings of raw rows (tasks, rows, columns)."""
    columns = partner.network.body.encode(rows.flatten(0, 1))
    return memory_of(partner.network).read(columns.unflatten(0, rows.shape[:2]))
