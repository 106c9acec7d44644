"""The learned prior over a task's function: its mean, and its covariance between rows.

A perceptron gives each row a base prediction and a few directions along which tasks differ. The
mean is the base, corrected by a summary of the support. The covariance is the sum of a random
intercept, random slopes on the columns and on those directions, and a local term.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from .members import Parameters

HIDDEN = 32
_MIXED = 16
_SUMMARY = 8
_RANK = 8
_MOST_CORRELATED_CLASSES = 12
# Scales are stored as logarithms divided by this, so that they learn faster than the weights.
_SCALE_SPEED = 5.0


def initial_parameters(
    n_members: int, width: int, norm: float, n_latents: int | None, is_numeric: bool
) -> dict[str, Tensor]:
    """``norm`` is that of a typical row. ``n_latents`` is None if labels are per task."""

    def layer(name: str, fan_in: int, *parts: tuple[int, float, float]) -> dict[str, Tensor]:
        """Each part has a count of outputs, and the deviations of their weights and biases."""
        weights = [size * torch.randn(n_members, fan_in, count) for count, size, _ in parts]
        biases = [size * torch.randn(n_members, 1, count) for count, _, size in parts]
        return {f"{name}.weight": torch.cat(weights, 2), f"{name}.bias": torch.cat(biases, 2)}

    size = 0.5 if is_numeric else 1.0
    slope = size * (0.5 if n_latents else 3.0)  # Labels per task have no base to lean on.
    scales = torch.tensor([size, slope, 0.5, *[slope / norm] * width, *[1 / norm] * width])
    unit = 1 / math.sqrt(HIDDEN)
    base = (n_latents or 0, 0.0, 0.0)
    mixed = (_MIXED if n_latents else 0, unit, 0.3)
    summary = (_SUMMARY if n_latents else 0, unit, 0.3)
    parameters = {
        **layer("first", width, base, (HIDDEN, 0.7 / norm, 0.3)),
        **layer("second", HIDDEN, (HIDDEN, 0.7 * unit, 0.1)),
        **layer("third", HIDDEN, base, mixed, summary, (_RANK, 0.05, 0.0)),
        "scales": (scales.log() / _SCALE_SPEED).repeat(n_members, 1, 1),
    }
    if n_latents is None:
        return parameters
    parameters |= layer("residual", n_latents, (_SUMMARY, 0.5, 0.0))
    parameters |= layer("context", _SUMMARY + 1, (_MIXED, 0.3, 0.0))
    parameters |= layer("correction", _MIXED, base)
    if 1 < n_latents <= _MOST_CORRELATED_CLASSES:
        parameters["class_factor"] = torch.eye(n_latents).repeat(n_members, 1, 1)
    return parameters


def kinds_of_scales(n_scales: int) -> Tensor:
    """(kinds, scales): adding a row to ``scales`` multiplies all those of one kind by e."""
    width = (n_scales - 3) // 2
    return torch.eye(5).repeat_interleave(torch.tensor([1, 1, 1, width, width]), 1) / _SCALE_SPEED


@dataclass(frozen=True, eq=False)
class Embedded:
    """Rows as the covariance sees them. Each has shape (members, tasks, rows, width)."""

    linear: Tensor  # Their inner products are its part of low rank.
    stretched: Tensor  # Their distances set its local part.

    def take(self, index: Tensor) -> "Embedded":
        """The rows at a (tasks, rows) index."""
        at = index[None, :, :, None]
        return Embedded(self.linear.take_along_dim(at, 2), self.stretched.take_along_dim(at, 2))


@dataclass(frozen=True, eq=False)
class Described:
    """What the perceptron says of each row."""

    base: Tensor
    for_correction: Tensor
    for_summary: Tensor
    embedded: Embedded


class Prior:
    def __init__(self, parameters: Parameters) -> None:
        self._linear = parameters.linear
        self.has_base = "correction.weight" in parameters
        # L, where the classes' functions have covariance L Lᵀ. None if they are independent.
        self.class_factor = None
        if "class_factor" in parameters:
            self.class_factor = parameters["class_factor"]
        scales = (_SCALE_SPEED * parameters["scales"]).exp()
        width = (scales.shape[3] - 3) // 2
        parts = scales.split([1, 1, 1, width, width], dim=3)
        self._intercept, self._local_variance, self._noise, self._slopes, self._stretches = parts
        self._local_variance = self._local_variance.square()

    def describe(self, rows: Tensor) -> Described:
        first = self._linear("first", rows)
        n_latents = first.shape[3] - HIDDEN
        line, first = first.split([n_latents, HIDDEN], dim=3)
        third = self._linear("third", silu(self._linear("second", silu(first))))
        widths = [n_latents, _MIXED * self.has_base, _SUMMARY * self.has_base, _RANK]
        curve, for_correction, for_summary, directions = third.split(widths, dim=3)
        linear = torch.cat([rows * self._slopes, directions], dim=3)
        embedded = Embedded(linear, rows * self._stretches)
        return Described(line + curve, for_correction, for_summary, embedded)

    def context(self, rows: Described, residuals: Tensor, mask: Tensor, fullness: Tensor) -> Tensor:
        """(members, tasks, 1, width): what the support as a whole says about its task."""
        by_row = silu(rows.for_summary + self._linear("residual", residuals))
        summary = (by_row * (mask / (mask.sum(2, keepdim=True) + 1))).sum(2, keepdim=True)
        fullness = fullness.expand(len(summary), -1, -1, -1)
        return self._linear("context", torch.cat([summary, fullness], dim=3))

    def mean(self, rows: Described, context: Tensor) -> Tensor:
        return rows.base + self._linear("correction", silu(rows.for_correction + context))

    def covariance(self, first: Embedded, second: Embedded) -> Tensor:
        """(members, tasks, first's rows, second's rows)."""
        products = first.stretched @ second.stretched.mT
        norms = [rows.stretched.square().sum(3, keepdim=True) for rows in (first, second)]
        squares = torch.add(norms[0] + norms[1].mT, products, alpha=-2).clamp_min(0)
        return first.linear @ second.linear.mT + self._intercept_and_local(squares)

    def variance(self, rows: Embedded) -> Tensor:
        squares = rows.linear.square().sum(3, keepdim=True)
        return squares + self._intercept_and_local(squares.new_zeros(()))

    def noise_variance(self) -> Tensor:
        """For numbers. The floor keeps a target without noise solvable."""
        return self._noise.square() + 1e-4

    def _intercept_and_local(self, square_distances: Tensor) -> Tensor:
        # The offset keeps the slope finite between equal rows.
        closeness = (-(square_distances + 1e-4).sqrt()).exp()
        return torch.addcmul(self._intercept.square(), self._local_variance, closeness)
