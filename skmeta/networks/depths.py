"""Views of a row at several depths of a body: its features, some layers' inputs, and itself."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from .body import Body, Weights

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MOST_LAYERS = 3
MOST_HIDDEN_VALUES = 2048  # For one row at one depth. Larger feature maps are pooled.
_POOLS = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)


@torch.no_grad()
def find_layers(body: Body, rows: Tensor) -> tuple[str, ...]:
    """Name a few layers, spread over the depth, whose input has one entry for each row."""
    names = [
        name for name, layer in body.module.named_modules() if isinstance(layer, _LAYERS) and name
    ]
    if not body.names or not names:
        return ()
    weights = body.initial_shared_weights()
    rows = body.encode(rows)
    # A second pass, with the rows rotated and one left out, shows which inputs follow the rows.
    order = np.roll(np.arange(len(rows)), 1)[: max(1, len(rows) - 1)].tolist()
    _, inputs = body.with_inputs_of(names, weights, rows)
    _, reordered = body.with_inputs_of(names, weights, rows[order])
    usable = [
        name
        for name in inputs
        if _follows_rows(inputs[name], reordered.get(name), order, len(rows))
    ]
    if len(usable) > _MOST_LAYERS:
        # The first layer is skipped, as it sees little more than the input.
        positions = np.linspace(0, len(usable) - 1, _MOST_LAYERS + 1)[1:]
        usable = [usable[round(position)] for position in positions]
    return tuple(usable)


def _follows_rows(inputs: Tensor, reordered: Tensor | None, order: list[int], n_rows: int) -> bool:
    """Return whether reordering the rows has reordered a layer's input in the same way."""
    if (
        reordered is None
        or inputs.ndim < 2
        or len(inputs) != n_rows
        or not inputs.is_floating_point()
    ):
        return False
    expected = inputs[order]
    tolerance = 1e-3 * float(expected.abs().max())
    return expected.shape == reordered.shape and torch.allclose(reordered, expected, atol=tolerance)


def views_of(body: Body, weights: Weights, layers: Sequence[str], rows: Tensor) -> list[Tensor]:
    """Return the views of encoded rows, each of shape (rows, width).

    They are the features, each layer's input from the last layer back, and the rows themselves.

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
    """Return a name for each of the views that `views_of` gives."""
    if not body.names:
        return ["features"]
    names = ["features", *(f"input of {name}" for name in reversed(layers))]
    if body.has_encoder:
        return [*names, "frozen layers"]
    return names if body.form.integers else [*names, "raw input"]


def _pooled(maps: Tensor) -> Tensor:
    """Pool maps (rows, channels, ...), halving their sides until they are small enough."""
    sides = list(maps.shape[2:])
    if not 1 <= len(sides) <= len(_POOLS):
        return maps
    while maps.shape[1] * math.prod(sides) > MOST_HIDDEN_VALUES and max(sides) > 1:
        sides = [(side + 1) // 2 for side in sides]
    if sides == list(maps.shape[2:]):
        return maps
    pool = _POOLS[len(sides) - 1](tuple(sides))
    return pool(maps)
