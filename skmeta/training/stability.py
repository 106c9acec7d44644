"""Penalties on how much one support row can sway a task's weights. Heuristics, not bounds."""

import math

import torch
from torch import Tensor

from ..nn.batch import Batch, Support
from ..nn.body import Weights
from ..nn.model import MetaModel
from ..nn.network import HEAD


def stability_penalty(
    model: MetaModel, draws: list[Weights], batch: Batch, support: Support, published: bool
) -> Tensor:
    """One value per task, with constants that are the largest over the draws.

    ``support`` was computed under the first draw.
    """
    network = model.network
    head_inputs = network.head_inputs(network.features(draws[0], support.inputs))
    reach = model.learner.reach(draws[0], head_inputs, support).flatten()
    if published or network.body_adapts:
        constants = torch.stack([_layer_constants(weights, network.like) for weights in draws])
        lipschitz, smoothness = constants.amax(0)
        if published:
            step = reach / max(1, getattr(model.learner, "steps", 1))
            return published_penalty(lipschitz, smoothness, step, support.sizes)
    else:
        others = [network.inputs(weights, batch, batch.support_index)[0] for weights in draws[1:]]
        inputs = torch.stack([head_inputs, *map(network.head_inputs, others)])
        lipschitz = math.sqrt(2) * (inputs.norm(dim=3) * support.targets.sum(2)).amax((0, 2))
    return (2 * lipschitz**2 * reach / support.sizes).log1p()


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
