"""The learned prior over a task's function: its mean, and its covariance between rows.

A perceptron gives each row a base prediction and a few directions along which tasks differ. The
mean is the base, corrected by a summary of the support. The covariance is the sum of a random
intercept, random slopes on the columns and on those directions, and a local term.

All members of an ensemble go through one pass. Values have shape (members, tasks, rows, width),
where the first may be 1 if the members share them. A weight has shape (1 or tasks, members, ...).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..likelihoods import Likelihood
from .kernels import Constant, Exponential, Linear, Views

HIDDEN = 32
_MIXED = 16
_SUMMARY = 8
_RANK = 8
_MOST_CORRELATED_CLASSES = 12
# Scales are stored as logarithms divided by this, so that they learn faster than the weights.
SCALE_SPEED = 5.0


def scale_sizes(width: int, likelihood: Likelihood) -> dict[str, int]:
    """How many values each named scale has, in the order in which they are stored."""
    sizes = {"intercept": 1, "local": 1, "noise": 1, "slopes": width, "stretches": width}
    return sizes | dict.fromkeys(likelihood.noise_scales, 1)


def initial_parameters(
    n_members: int, width: int, norm: float, n_latents: int | None, likelihood: Likelihood
) -> dict[str, Tensor]:
    """``norm`` is that of a typical row. ``n_latents`` is None if labels are per task."""

    def layer(name: str, fan_in: int, *parts: tuple[int, float, float]) -> dict[str, Tensor]:
        """Each part has a count of outputs, and the deviations of their weights and biases."""
        weights = [size * torch.randn(n_members, fan_in, count) for count, size, _ in parts]
        biases = [size * torch.randn(n_members, 1, count) for count, _, size in parts]
        return {f"{name}.weight": torch.cat(weights, 2), f"{name}.bias": torch.cat(biases, 2)}

    size = likelihood.typical_latent
    slope = size * (0.5 if n_latents else 3.0)  # Labels per task have no base to lean on.
    starts = {"intercept": size, "local": slope, "slopes": slope / norm, "stretches": 1 / norm}
    sizes = scale_sizes(width, likelihood)
    scales = torch.cat([torch.full((n,), starts.get(name, 0.5)) for name, n in sizes.items()])
    unit = 1 / math.sqrt(HIDDEN)
    base = (n_latents or 0, 0.0, 0.0)
    mixed = (_MIXED if n_latents else 0, unit, 0.3)
    summary = (_SUMMARY if n_latents else 0, unit, 0.3)
    parameters = {
        **layer("first", width, base, (HIDDEN, 0.7 / norm, 0.3)),
        **layer("second", HIDDEN, (HIDDEN, 0.7 * unit, 0.1)),
        **layer("third", HIDDEN, base, mixed, summary, (_RANK, 0.05, 0.0)),
        "scales": (scales.log() / SCALE_SPEED).repeat(n_members, 1, 1),
    }
    if n_latents is None:
        return parameters
    parameters |= layer("residual", n_latents, (_SUMMARY, 0.5, 0.0))
    parameters |= layer("context", _SUMMARY + 1, (_MIXED, 0.3, 0.0))
    parameters |= layer("correction", _MIXED, base)
    if 1 < n_latents <= _MOST_CORRELATED_CLASSES:
        parameters["class_factor"] = torch.eye(n_latents).repeat(n_members, 1, 1)
    return parameters


@dataclass(frozen=True, eq=False)
class Described:
    """What the perceptron says of each row."""

    base: Tensor
    for_correction: Tensor
    for_summary: Tensor
    views: Views

    def split(self, sizes: list[int]) -> list["Described"]:
        """Along the rows."""
        fields = (self.base, self.for_correction, self.for_summary, *self.views.values())
        parts = zip(*(field.split(sizes, dim=2) for field in fields), strict=True)
        return [
            Described(p[0], p[1], p[2], dict(zip(self.views, p[3:], strict=True))) for p in parts
        ]


class Prior:
    def __init__(
        self, parameters: dict[str, Tensor], likelihood: Likelihood, dtype: torch.dtype
    ) -> None:
        self._parameters = parameters
        self.dtype = dtype
        self.has_base = "correction.weight" in parameters
        # L, where the classes' functions have covariance L Lᵀ. None if they are independent.
        self.class_factor = None
        if "class_factor" in parameters:
            self.class_factor = parameters["class_factor"].transpose(0, 1).to(dtype)
        sizes = scale_sizes(parameters["first.weight"].shape[2], likelihood)
        stored = (SCALE_SPEED * parameters["scales"].transpose(0, 1).to(dtype)).exp()
        self.scales = dict(zip(sizes, stored.split(list(sizes.values()), dim=3), strict=True))
        self.noise = {name: self.scales[name].square() for name in likelihood.noise_scales}
        local = Constant(self.scales["local"]) * Exponential("stretched")
        self.kernel = Constant(self.scales["intercept"]) + Linear("linear") + local

    def describe(self, rows: Tensor) -> Described:
        """The perceptron runs in the precision of the rows, and the views have the prior's."""
        first = self._layer("first", rows)
        n_latents = first.shape[3] - HIDDEN
        line, first = first.split([n_latents, HIDDEN], dim=3)
        third = self._layer("third", silu(self._layer("second", silu(first))))
        widths = [n_latents, _MIXED * self.has_base, _SUMMARY * self.has_base, _RANK]
        curve, for_correction, for_summary, directions = third.split(widths, dim=3)
        rows = rows.to(self.dtype)
        views = {
            "linear": torch.cat([rows * self.scales["slopes"], directions.to(self.dtype)], dim=3),
            "stretched": rows * self.scales["stretches"],
        }
        return Described(line + curve, for_correction, for_summary, views)

    def context(
        self, rows: Described, shortfalls: Tensor, weights: Tensor, fullness: Tensor
    ) -> Tensor:
        """(members, tasks, 1, width): what the support as a whole says about its task."""
        by_row = silu(rows.for_summary + self._layer("residual", shortfalls))
        summary = (by_row * (weights / (weights.sum(2, keepdim=True) + 1))).sum(2, keepdim=True)
        fullness = fullness.expand(len(summary), -1, -1, -1)
        return self._layer("context", torch.cat([summary, fullness], dim=3))

    def mean(self, rows: Described, context: Tensor) -> Tensor:
        mixed = silu(rows.for_correction + context.to(rows.base))
        return (rows.base + self._layer("correction", mixed)).to(self.dtype)

    def _layer(self, name: str, values: Tensor) -> Tensor:
        matrix = self._parameters[f"{name}.weight"].to(values.dtype)
        bias = self._parameters[f"{name}.bias"].to(values.dtype)
        if len(matrix) > 1:
            return values @ matrix.transpose(0, 1) + bias.transpose(0, 1)
        # One product for each member is much faster than one for each task.
        rows = values.flatten(1, 2).expand(matrix.shape[1], -1, -1)
        result = torch.baddbmm(bias.squeeze(0), rows, matrix.squeeze(0))
        return result.unflatten(1, values.shape[1:3])
