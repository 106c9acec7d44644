"""An exact fast path for plain stacks of layers: batched products and grouped convolutions.

Values are (tasks, rows, ...) between dense layers. Between convolutions the tasks lie side by side
as channels, (rows, tasks * channels, height, width), with channels last in memory.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .modules import CNN, images_of

_ELEMENTWISE = (nn.ReLU, nn.ELU, nn.GELU, nn.LeakyReLU, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.Identity)
_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)
MODELESS = (*_ELEMENTWISE, *_POOLS, nn.Linear, nn.Conv2d, nn.Flatten)  # Alike in training.
_WEIGHTED = (nn.Linear, nn.Conv2d, nn.BatchNorm1d, nn.BatchNorm2d)


class Stack:
    """A Stack runs a sequence of stock layers for many tasks at once, without vmap."""

    def __init__(self, layers: list[tuple[nn.Module, dict[str, str]]]) -> None:
        self._layers = layers  # Each with the full names of its trainable parameters.
        self.ignores_mode = all(type(layer) in MODELESS for layer, _ in layers)

    @classmethod
    def of(cls, module: nn.Module, trainable: dict[str, Tensor]) -> "Stack | None":
        """Return the module as a stack, or None if it has a layer that cannot be run this way."""
        if any(is_customized(layer) for layer in module.modules()):
            return None
        name_of = {id(value): name for name, value in trainable.items()}
        layers = []
        for layer in _layers_in_order(module):
            weight_names = {
                key: name_of[id(value)]
                for key, value in layer.named_parameters()
                if id(value) in name_of
            }
            pads_with_zeros = getattr(layer, "padding_mode", "zeros") == "zeros"
            if weight_names and not (type(layer) in _WEIGHTED and pads_with_zeros):
                return None
            layers.append((layer, weight_names))
        return cls(layers)

    def __call__(self, weights: dict[str, Tensor], x: Tensor) -> Tensor:
        """Return the features (tasks, rows, width) of (tasks, rows, ...), in evaluation mode."""
        n_tasks = len(x)
        side_by_side = False  # Whether the tasks lie side by side as channels.
        for layer, weight_names in self._layers:
            kind = type(layer)
            if kind in _ELEMENTWISE or (side_by_side and kind in _POOLS):
                x = layer(x)
                continue
            as_channels = bool(weight_names) and kind in (nn.Conv2d, nn.BatchNorm2d)
            if as_channels != side_by_side:
                x = _to_channels(x) if as_channels else _to_tasks(x, n_tasks)
                side_by_side = as_channels
            if not weight_names:
                x = layer(x.flatten(0, 1)).unflatten(0, (n_tasks, -1))
                continue
            weight, bias = (
                _parameter(layer, key, weight_names, weights) for key in ("weight", "bias")
            )
            if kind is nn.Linear:
                x = _linear(x, weight, bias, n_tasks)
            elif kind is nn.Conv2d:
                x = _convolution(layer, x, weight, bias, n_tasks)
            else:
                x = _batch_norm(layer, x, weight, bias, n_tasks)
        x = _to_tasks(x, n_tasks) if side_by_side else x
        return x if x.ndim == 3 else x.reshape(n_tasks, x.shape[1], -1)


def is_customized(layer: nn.Module) -> bool:
    """Return whether calling the layer may do more than its class's ``forward``."""
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks)
    return any(hooks) or "forward" in vars(layer)


def _layers_in_order(module: Any) -> list[nn.Module]:
    if type(module) is CNN:
        return [module.standardize, *module.layers]
    if type(module) is nn.Sequential:
        return [layer for child in module for layer in _layers_in_order(child)]
    return [module]


def _parameter(
    layer: nn.Module, key: str, weight_names: dict[str, str], weights: dict[str, Tensor]
) -> Any:
    """Return a layer's weight or bias with a task axis, or None if the layer has none."""
    if key in weight_names:
        return weights[weight_names[key]]
    frozen = getattr(layer, key)
    return None if frozen is None else frozen.unsqueeze(0)


def _to_channels(x: Tensor) -> Tensor:
    """Lay (tasks, rows, channels, ...) out as (rows, tasks * channels, ...)."""
    return images_of(x.permute(1, 3, 4, 0, 2).flatten(3))


def _to_tasks(x: Tensor, n_tasks: int) -> Tensor:
    """Undo `_to_channels`."""
    return x.unflatten(1, (n_tasks, -1)).transpose(0, 1).contiguous()


def _for_each_task(values: Tensor, n_tasks: int) -> Tensor:
    return values if len(values) == n_tasks else values.expand(n_tasks, *values.shape[1:])


def _linear(x: Tensor, weight: Tensor, bias: Any, n_tasks: int) -> Tensor:
    if len(weight) == 1 and (bias is None or len(bias) == 1):
        return F.linear(x, weight.squeeze(0), None if bias is None else bias.squeeze(0))
    rows, matrix = x.flatten(1, -2), _for_each_task(weight, n_tasks).mT
    result = rows @ matrix if bias is None else torch.baddbmm(bias.unsqueeze(1), rows, matrix)
    return result if x.ndim == 3 else result.unflatten(1, x.shape[1:-1])


def _convolution(layer: Any, x: Tensor, weight: Tensor, bias: Any, n_tasks: int) -> Tensor:
    kernel = _for_each_task(weight, n_tasks).flatten(0, 1)
    bias = None if bias is None else _for_each_task(bias, n_tasks).flatten()
    return F.conv2d(
        x, kernel, bias, layer.stride, layer.padding, layer.dilation, n_tasks * layer.groups
    )


def _batch_norm(layer: Any, x: Tensor, weight: Tensor, bias: Tensor, n_tasks: int) -> Tensor:
    scale = _for_each_task(weight * (layer.running_var + layer.eps).rsqrt(), n_tasks)
    shift = bias - scale * layer.running_mean
    shape = [n_tasks, 1, -1] + [1] * (x.ndim - 3)
    if type(layer) is nn.BatchNorm2d:  # The tasks lie side by side.
        shape = [-1, 1, 1]
    return torch.addcmul(shift.reshape(shape), x, scale.reshape(shape))
