"""Nearest class mean, written as a linear head (Snell, Swersky and Zemel 2017)."""

import torch
from torch import Tensor, nn

from ..networks.body import Weights
from ..networks.network import HEAD, Network
from ..networks.support import Support
from .base import Adapted, Learner, mean_square_norm, new_settings, setting

SHARPNESS = "learner.sharpness"
_COSINE_SHARPNESS = 20


class PrototypeLearner(Learner):
    takes_sparse_features = True

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        return new_settings(SHARPNESS)

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        return Adapted(weights | {HEAD: starting_head(network, weights, support)})

    def step_length(self, weights: Weights, head_inputs: Tensor, support: Support) -> Tensor:
        return 2 * _sharpness(weights, head_inputs - support.mean(head_inputs), support)


def starting_head(network: Network, weights: Weights, support: Support) -> Tensor:
    """The shared head, plus the class means' head if the weights have a sharpness for one."""
    head = network.shared_head(weights, support)
    if SHARPNESS not in weights:
        return head
    features = network.features(weights, support.inputs)
    if network.by_cosine:
        return head + _cosine_head(weights, features, support)
    centre = support.mean(features)
    centred = features - centre
    # A class that the support lacks sits at the centre, where it adds nothing to its logit.
    means = support.targets.mT @ centred / support.targets.sum(1).clamp_min(1).unsqueeze(2)
    bias = -((2 * centre + means) * means).sum(2, keepdim=True)
    return head + _sharpness(weights, centred, support) * torch.cat([2 * means, bias], dim=2)


def _cosine_head(weights: Weights, features: Tensor, support: Support) -> Tensor:
    """In many dimensions the mean of a few rows is long, and loses on distance for that alone."""
    directions = nn.functional.normalize(support.targets.mT @ features, dim=2)
    length = mean_square_norm(features, support).sqrt()
    slopes = _COSINE_SHARPNESS * setting(weights, SHARPNESS) * directions / length
    return nn.functional.pad(slopes, (0, 1))


def _sharpness(weights: Weights, centred: Tensor, support: Support) -> Tensor:
    # Distances are in units of the support's spread, so features of any scale work alike.
    spread = support.mean(centred.square().sum(2, keepdim=True))
    return 4 * setting(weights, SHARPNESS) / (spread + 1e-8)
