"""Penalties on how much one support row can sway a task's weights. Heuristics, not bounds."""

import math

import numpy as np
import torch
from torch import Tensor

from ..adaptation.model import MetaModel
from ..networks.batch import Batch
from ..networks.body import Weights
from ..networks.network import HEAD
from .losses import Outcome


def stability_penalty(
    model: MetaModel, draws: list[Weights], batch: Batch, outcome: Outcome, published: bool
) -> Tensor:
    """One value per task, with constants that are the largest over the draws.

    ``outcome`` was computed under the first draw.
    """
    network = model.network
    support = outcome.support
    head_inputs = network.head_inputs(network.features(draws[0], support.inputs))
    length = model.learner.step_length(draws[0], head_inputs, support)
    if length is None:
        return _measured_sway(model, draws[0], outcome).log1p()
    length = length.flatten()
    if published or network.body_adapts:
        constants = torch.stack([_layer_constants(weights, network.like) for weights in draws])
        lipschitz, smoothness = constants.amax(0)
        if published:
            step = length / max(1, getattr(model.learner, "steps", 1))
            return published_penalty(lipschitz, smoothness, step, support.sizes)
    else:
        others = [network.inputs(weights, batch, batch.support.index)[0] for weights in draws[1:]]
        inputs = torch.stack([head_inputs, *map(network.head_inputs, others)])
        lipschitz = math.sqrt(2) * (inputs.norm(dim=3) * support.is_labelled[..., 0]).amax((0, 2))
    return (2 * lipschitz**2 * length / support.sizes).log1p()


def _measured_sway(model: MetaModel, weights: Weights, outcome: Outcome) -> Tensor:
    """How far the outputs on the support move when its first row is left out."""
    network = model.network
    learner = model.learner
    support = outcome.support
    kept = np.ones(support.labels.shape, bool)
    kept[:, 0] = (support.labels >= 0).sum(1) < 2  # Not every learner takes an empty support.
    without = learner.adapt(network, weights, support.only(kept), train=True)
    before = learner.predict(network, outcome.adapted.weights, support.inputs).values
    after = learner.predict(network, without.weights, support.inputs).values
    moves = (before - after) * (support.masked(torch.zeros_like(before)) == 0)
    return (support.mean(moves.square().sum(2, keepdim=True)).flatten() + 1e-12).sqrt()


def published_penalty(lipschitz: Tensor, smoothness: Tensor, step: Tensor, m: Tensor) -> Tensor:
    """PAC-BUS(H) of Farid and Majumdar (2021): the stability of one step of non-convex SGD."""
    a = (smoothness * step).clamp_min(1e-6)
    base = (2 * lipschitz**2 * step).clamp_min(1e-12)
    return (1 + 1 / a) / (m - 1).clamp_min(1) * base ** (1 / (a + 1))


def _layer_constants(weights: Weights, like: Tensor) -> Tensor:
    """The product of the layers' norms, and that times the sum of its partial products."""
    layers = [
        value[0, :, :-1] if name == HEAD else value[0]
        for name, value in weights.items()
        if value.ndim > 2 and (name == HEAD or name.startswith("module."))
    ]
    products = torch.stack([like + 1, *map(layer_norm, layers)]).cumprod(0)
    return torch.stack([products[-1], products[-1] * products[min(1, len(layers)) :].sum()])


def layer_norm(weight: Tensor) -> Tensor:
    """The spectral norm of a dense layer, and an upper bound on that of a convolution."""
    # A convolution applies the flattened kernel to patches, and a pixel lies in at most as many
    # patches as the kernel has places.
    return torch.linalg.matrix_norm(weight.flatten(1), ord=2) * math.sqrt(weight[0, 0].numel())
