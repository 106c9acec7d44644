"""The Gaussian head's prior over a task's function, and the kernels that it is made of.

A perceptron gives each row a base prediction and a few directions along which tasks differ. The
mean is the base, corrected by a summary of the support. The covariance is the sum of a random
intercept, random slopes on the columns and on those directions, and a local term.
Kernels add and multiply, and read rows through named views.

All members of an ensemble go through one pass. Values and views have shape
(members, tasks, rows, width), where the first may be 1 if the members share them. A weight has
shape (1 or tasks, members, ...).
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..networks.likelihoods import Likelihood

HIDDEN = 32
_CORRECTION_WIDTH = 16
_SUMMARY_WIDTH = 8
_N_DIRECTIONS = 8
MOST_CORRELATED_CLASSES = 12
# Scales are stored as logarithms divided by this, so that they learn faster than the weights.
SCALE_SPEED = 5.0

Views = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class RowDescriptions:
    """What the prior's perceptron says of each row."""

    base: Tensor  # The latent values that it predicts without a support.
    for_correction: Tensor  # Hidden units that, with the task's context, correct the base.
    for_summary: Tensor  # Hidden units from which a support's context is made.
    views: Views  # What the kernel reads.

    def split(self, sizes: list[int]) -> list["RowDescriptions"]:
        """Split the rows into consecutive runs of these sizes."""
        fields = (self.base, self.for_correction, self.for_summary, *self.views.values())
        pieces = [field.split(sizes, dim=2) for field in fields]
        runs = []
        for base, for_correction, for_summary, *views in zip(*pieces, strict=True):
            named_views = dict(zip(self.views, views, strict=True))
            runs.append(RowDescriptions(base, for_correction, for_summary, named_views))
        return runs


class FunctionPrior:
    """A Gaussian process over a task's function, for each member, under given parameters."""

    def __init__(
        self,
        parameters: dict[str, Tensor],
        sizes: dict[str, int],
        likelihood: Likelihood,
        dtype: torch.dtype,
    ) -> None:
        self._parameters = parameters
        self.dtype = dtype
        self.has_base = "correction.weight" in parameters
        # L, where the classes' functions have covariance L Lᵀ. None if they are independent.
        self.class_factor = None
        if "class_factor" in parameters:
            self.class_factor = parameters["class_factor"].transpose(0, 1).to(dtype)
        stored = (SCALE_SPEED * parameters["scales"].transpose(0, 1).to(dtype)).exp()
        self.scales = dict(zip(sizes, stored.split(list(sizes.values()), dim=3), strict=True))
        self.noise = {name: self.scales[name].square() for name in likelihood.noise_scales}
        local = Constant(self.scales["local"]) * Exponential("stretched")
        self.kernel: Kernel = Constant(self.scales["intercept"]) + Linear("linear") + local

    def describe(self, rows: Tensor) -> RowDescriptions:
        """Run the perceptron on the rows, in their precision. The views have the prior's."""
        return self._described(rows, self._layer("first", rows))

    def _described(self, rows: Tensor, first: Tensor) -> RowDescriptions:
        """Run the rest of the perceptron on the outputs of its first layer."""
        n_latents = first.shape[3] - HIDDEN
        linear_base, first = first.split([n_latents, HIDDEN], dim=3)
        third = self._layer("third", silu(self._layer("second", silu(first))))
        widths = [n_latents, 0, 0, _N_DIRECTIONS]
        if self.has_base:
            widths = [n_latents, _CORRECTION_WIDTH, _SUMMARY_WIDTH, _N_DIRECTIONS]
        nonlinear_base, for_correction, for_summary, directions = third.split(widths, dim=3)
        views = self._views(rows, directions.to(self.dtype))
        return RowDescriptions(linear_base + nonlinear_base, for_correction, for_summary, views)

    def _views(self, rows: Tensor, directions: Tensor) -> Views:
        rows = rows.to(self.dtype)
        return {
            "linear": torch.cat([rows * self.scales["slopes"], directions], dim=3),
            "stretched": rows * self.scales["stretches"],
        }

    def context(
        self,
        rows: RowDescriptions,
        shortfalls: Tensor,
        weights: Tensor,
        relative_size: Tensor,
    ) -> Tensor:
        """Summarise what a whole support says about its task, as (members, tasks, 1, width)."""
        by_row = silu(rows.for_summary + self._layer("residual", shortfalls))
        summary = (by_row * (weights / (weights.sum(2, keepdim=True) + 1))).sum(2, keepdim=True)
        relative_size = relative_size.expand(len(summary), -1, -1, -1)
        return self._layer("context", torch.cat([summary, relative_size], dim=3))

    def mean(self, rows: RowDescriptions, context: Tensor) -> Tensor:
        """Return the prior's mean at the rows: their base, corrected by the task's context."""
        mixed = silu(rows.for_correction + context.to(rows.base))
        return (rows.base + self._layer("correction", mixed)).to(self.dtype)

    def _layer(self, name: str, values: Tensor) -> Tensor:
        """Apply each member's linear layer of that name."""
        matrix = self._parameters[f"{name}.weight"].to(values.dtype)
        bias = self._parameters[f"{name}.bias"].to(values.dtype)
        if len(matrix) > 1:
            return values @ matrix.transpose(0, 1) + bias.transpose(0, 1)
        # One product for each member is much faster than one for each task.
        rows = values.flatten(1, 2).expand(matrix.shape[1], -1, -1)
        result = torch.baddbmm(bias.squeeze(0), rows, matrix.squeeze(0))
        return result.unflatten(1, values.shape[1:3])


def scale_sizes(width: int, likelihood: Likelihood) -> dict[str, int]:
    """Return how many values each named scale has, in the order in which they are stored."""
    sizes = {"intercept": 1, "local": 1, "noise": 1, "slopes": width, "stretches": width}
    return sizes | dict.fromkeys(likelihood.noise_scales, 1)


def initial_parameters(
    n_members: int,
    width: int,
    norm: float,
    n_latents: int | None,
    sizes: dict[str, int],
    likelihood: Likelihood,
) -> dict[str, Tensor]:
    """Draw the starting parameters of every member.

    ``norm`` is that of a typical row. ``n_latents`` is None if labels are per task; such a prior
    has no base prediction, and so none of the layers that correct it.
    """
    parameters: dict[str, Tensor] = {}

    def add_layer(name: str, fan_in: int, *groups: _OutputGroup) -> None:
        weights = [g.weight_std * torch.randn(n_members, fan_in, g.size) for g in groups]
        biases = [g.bias_std * torch.randn(n_members, 1, g.size) for g in groups]
        parameters[f"{name}.weight"] = torch.cat(weights, 2)
        parameters[f"{name}.bias"] = torch.cat(biases, 2)

    hidden_std = 1 / math.sqrt(HIDDEN)
    base = _OutputGroup(n_latents or 0, 0.0, 0.0)
    for_correction = _OutputGroup(_CORRECTION_WIDTH if n_latents else 0, hidden_std, 0.3)
    for_summary = _OutputGroup(_SUMMARY_WIDTH if n_latents else 0, hidden_std, 0.3)
    directions = _OutputGroup(_N_DIRECTIONS, 0.05, 0.0)
    add_layer("first", width, base, _OutputGroup(HIDDEN, 0.7 / norm, 0.3))
    add_layer("second", HIDDEN, _OutputGroup(HIDDEN, 0.7 * hidden_std, 0.1))
    add_layer("third", HIDDEN, base, for_correction, for_summary, directions)
    scales = _initial_scales(sizes, norm, bool(n_latents), likelihood)
    parameters["scales"] = (scales.log() / SCALE_SPEED).repeat(n_members, 1, 1)
    if n_latents is None:
        return parameters
    add_layer("residual", n_latents, _OutputGroup(_SUMMARY_WIDTH, 0.5, 0.0))
    add_layer("context", _SUMMARY_WIDTH + 1, _OutputGroup(_CORRECTION_WIDTH, 0.3, 0.0))
    add_layer("correction", _CORRECTION_WIDTH, base)
    if 1 < n_latents <= MOST_CORRELATED_CLASSES:
        parameters["class_factor"] = torch.eye(n_latents).repeat(n_members, 1, 1)
    return parameters


class _OutputGroup(NamedTuple):
    """Some outputs of a layer, with the deviations that their weights and biases start at."""

    size: int
    weight_std: float
    bias_std: float


def _initial_scales(
    sizes: dict[str, int], norm: float, has_base: bool, likelihood: Likelihood
) -> Tensor:
    size = likelihood.typical_latent
    slope = size * (0.5 if has_base else 3.0)  # Without a base, the kernel must explain it all.
    starts = {"intercept": size, "local": slope, "slopes": slope / norm, "stretches": 1 / norm}
    return torch.cat([torch.full((n,), starts.get(name, 0.5)) for name, n in sizes.items()])


class Kernel(ABC):
    """A Kernel gives the prior covariance between a function's values at two rows."""

    @abstractmethod
    def __call__(self, first: Views, second: Views) -> Tensor:
        """Return covariances that broadcast to (members, tasks, first's rows, second's rows)."""

    @abstractmethod
    def diagonal(self, rows: Views) -> Tensor:
        """Return each row's variance, which broadcasts to (members, tasks, rows, 1)."""

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other)

    def __mul__(self, other: "Kernel") -> "Kernel":
        return Product(self, other)


@dataclass(frozen=True, eq=False)
class Sum(Kernel):
    """The sum of two kernels."""

    left: Kernel
    right: Kernel

    def __call__(self, first: Views, second: Views) -> Tensor:
        return self.left(first, second) + self.right(first, second)

    def diagonal(self, rows: Views) -> Tensor:
        return self.left.diagonal(rows) + self.right.diagonal(rows)


@dataclass(frozen=True, eq=False)
class Product(Kernel):
    """The product of two kernels."""

    left: Kernel
    right: Kernel

    def __call__(self, first: Views, second: Views) -> Tensor:
        return self.left(first, second) * self.right(first, second)

    def diagonal(self, rows: Views) -> Tensor:
        return self.left.diagonal(rows) * self.right.diagonal(rows)


@dataclass(frozen=True, eq=False)
class Constant(Kernel):
    """The kernel of a random intercept: the same covariance between all rows."""

    deviation: Tensor

    def __call__(self, first: Views, second: Views) -> Tensor:
        return self.deviation.square()

    def diagonal(self, rows: Views) -> Tensor:
        return self.deviation.square()


@dataclass(frozen=True, eq=False)
class Linear(Kernel):
    """The kernel of random slopes, of deviation 1, on the columns of a view."""

    view: str

    def __call__(self, first: Views, second: Views) -> Tensor:
        return first[self.view] @ second[self.view].mT

    def diagonal(self, rows: Views) -> Tensor:
        return rows[self.view].square().sum(3, keepdim=True)


@dataclass(frozen=True, eq=False)
class Exponential(Kernel):
    """A kernel that falls by a factor of e with each unit of distance in a view."""

    view: str

    def __call__(self, first: Views, second: Views) -> Tensor:
        linear = Linear(self.view)
        norms = linear.diagonal(first) + linear.diagonal(second).mT
        return _closeness(torch.add(norms, linear(first, second), alpha=-2).clamp_min(0))

    def diagonal(self, rows: Views) -> Tensor:
        return _closeness(rows[self.view].new_zeros(()))


def _closeness(square_distances: Tensor) -> Tensor:
    # The offset keeps the slope finite between equal rows.
    return (-(square_distances + 1e-4).sqrt()).exp()
