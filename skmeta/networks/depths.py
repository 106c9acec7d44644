"""What a row looks like at several depths of a body: the inputs of some of its layers."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from .body import Body, Weights

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MOST_LAYERS = 3
MOST_HIDDEN_VALUES = 2048  # Of a row at one depth. Larger maps are pooled.
_POOLS = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)


@torch.no_grad()
def find_layers(body: Body, rows: Tensor) -> tuple[str, ...]:
    """A few layers, spread over the depth, whose input keeps rows apart and in their order."""
    names = [
        name for name, layer in body.module.named_modules() if isinstance(layer, _LAYERS) and name
    ]
    if not body.names or not names:
        return ()
    weights = {name: value[None] for name, value in body.initial_weights().items()}
    rows = body.encode(rows)
    order = np.roll(np.arange(len(rows)), 1)[: max(1, len(rows) - 1)].tolist()
    _, whole = body.with_inputs_of(names, weights, rows)
    _, part = body.with_inputs_of(names, weights, rows[order])
    found = [name for name in whole if _follows_rows(whole[name], part.get(name), order, len(rows))]
    if len(found) > _MOST_LAYERS:  # The first sees little more than the input.
        places = np.linspace(0, len(found) - 1, _MOST_LAYERS + 1)[1:]
        found = [found[round(place)] for place in places]
    return tuple(found)


def _follows_rows(whole: Tensor, part: Tensor | None, order: list[int], n_rows: int) -> bool:
    if part is None or whole.ndim < 2 or len(whole) != n_rows or not whole.is_floating_point():
        return False
    expected = whole[order]
    tolerance = 1e-3 * float(expected.abs().max())
    return expected.shape == part.shape and torch.allclose(part, expected, atol=tolerance)


def views_of(body: Body, weights: Weights, layers: Sequence[str], rows: Tensor) -> list[Tensor]:
    """Of encoded rows, as (rows, width): the features, each layer's input from the last, the rows.

    A body without weights has only its features, which are the rows.
    """
    if not body.names:
        return [body.shared(weights, rows)]
    features, inputs = body.with_inputs_of(layers, weights, rows)
    views = [features]
    for name in reversed(layers):
        if name not in inputs or len(inputs[name]) != len(rows):
            raise ValueError(
                f"The module's layer {name!r} does not get every row, so no prior can rest on it. "
                "Use priors='learned'."
            )
        channels_last = isinstance(body.module.get_submodule(name), nn.Linear)
        views.append(_pooled(inputs[name].movedim(-1, 1) if channels_last else inputs[name]))
    if not body.form.integers or body.has_encoder:  # The number of a token means nothing.
        views.append(rows)
    return [view.reshape(len(rows), -1).to(body.dtype) for view in views]


def view_names(body: Body, layers: Sequence[str]) -> list[str]:
    if not body.names:
        return ["features"]
    names = ["features", *(f"input of {name}" for name in reversed(layers))]
    if body.has_encoder:
        return [*names, "frozen layers"]
    return names if body.form.integers else [*names, "raw input"]


def _pooled(maps: Tensor) -> Tensor:
    """(rows, channels, ...), with its sides halved until it is small enough."""
    sides = list(maps.shape[2:])
    if not 1 <= len(sides) <= len(_POOLS):
        return maps
    while maps.shape[1] * math.prod(sides) > MOST_HIDDEN_VALUES and max(sides) > 1:
        sides = [(side + 1) // 2 for side in sides]
    return maps if sides == list(maps.shape[2:]) else _POOLS[len(sides) - 1](tuple(sides))(maps)
