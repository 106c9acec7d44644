"""The learned prior over a task's function: its mean, and its covariance between rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from .members import SCALE_SPEED, Parameters

HIDDEN = 32
_SUMMARY = 16
_RANK = 8
_MOST_CORRELATED_CLASSES = 12


def initial_parameters(
    n_members: int, width: int, norm: float, n_latents: int | None, is_numeric: bool
) -> dict[str, Tensor]:
    """``norm`` is that of a typical row. ``n_latents`` is None if labels are per task."""

    def dense(name: str, fan_in: int, fan_out: int, input_norm: float) -> dict[str, Tensor]:
        weight = torch.randn(n_members, fan_in, fan_out) / input_norm
        return {f"{name}.weight": weight, f"{name}.bias": 0.3 * torch.randn(n_members, 1, fan_out)}

    def scale(value: float, size: int = 1) -> Tensor:
        return torch.full((n_members, 1, size), math.log(value) / SCALE_SPEED)

    size = 0.5 if is_numeric else 1.0
    slopes = 0.5 if n_latents else 3.0  # Labels per task have no base to lean on.
    parameters = {
        **dense("first", width, HIDDEN, 1.5 * norm),
        **dense("second", HIDDEN, HIDDEN, 1.5 * math.sqrt(HIDDEN)),
        "directions.weight": 0.05 * torch.randn(n_members, HIDDEN, _RANK),
        "intercept_scale": scale(size),
        "slope_scales": scale(size * slopes / norm, width),
        "local_scale": scale(size * slopes),
        "inverse_lengths": scale(1 / norm, width),
    }
    if n_latents is None:
        return parameters
    parameters |= {
        "line.weight": torch.zeros(n_members, width, n_latents),
        "line.bias": torch.zeros(n_members, 1, n_latents),
        "curve.weight": torch.zeros(n_members, HIDDEN, n_latents),
        **dense("summary", HIDDEN + n_latents, _SUMMARY, math.sqrt(HIDDEN)),
        "context.weight": torch.randn(n_members, _SUMMARY + 1, HIDDEN) / math.sqrt(HIDDEN),
        **dense("mixing", HIDDEN, HIDDEN, 1.5 * math.sqrt(HIDDEN)),
        "correction.weight": torch.zeros(n_members, HIDDEN, n_latents),
    }
    if is_numeric:
        parameters["noise_scale"] = scale(0.5)
    if 1 < n_latents <= _MOST_CORRELATED_CLASSES:
        parameters["class_factor"] = torch.eye(n_latents).repeat(n_members, 1, 1)
    return parameters


@dataclass(frozen=True, eq=False)
class Embedded:
    """Rows as the covariance sees them. Each has shape (members, tasks, rows, width)."""

    linear: Tensor  # Their inner products are its part of low rank.
    stretched: Tensor  # Their distances set its local part.

    def take(self, index: Tensor) -> "Embedded":
        """The rows at a (tasks, rows) index."""
        return Embedded(
            *(v.take_along_dim(index[None, :, :, None], 2) for v in vars(self).values())
        )


@dataclass(frozen=True, eq=False)
class Prior:
    parameters: Parameters

    @property
    def has_base(self) -> bool:
        return "line.weight" in self.parameters

    def hidden(self, rows: Tensor) -> Tensor:
        linear = self.parameters.linear
        return silu(linear("second", silu(linear("first", rows))))

    def base(self, rows: Tensor, hidden: Tensor) -> Tensor:
        """The prediction that takes no notice of the task."""
        return self.parameters.linear("line", rows) + self.parameters.linear("curve", hidden)

    def context(self, hidden: Tensor, residuals: Tensor, mask: Tensor, fullness: Tensor) -> Tensor:
        """(members, tasks, 1, width): what the support as a whole says about its task."""
        by_row = silu(self.parameters.linear("summary", torch.cat([hidden, residuals], dim=3)))
        summary = (by_row * mask).sum(2, keepdim=True) / (mask.sum(-2, keepdim=True) + 1)
        fullness = fullness.expand(len(summary), -1, -1, -1)
        return self.parameters.linear("context", torch.cat([summary, fullness], dim=3))

    def correction(self, hidden: Tensor, context: Tensor) -> Tensor:
        linear = self.parameters.linear
        return linear("correction", silu(linear("mixing", hidden) + context))

    def embed(self, rows: Tensor, hidden: Tensor) -> Embedded:
        scale = self.parameters.scale
        directions = self.parameters.linear("directions", hidden)
        intercept = scale("intercept_scale").expand(*directions.shape[:3], 1)
        linear = torch.cat([intercept, rows * scale("slope_scales"), directions], dim=3)
        return Embedded(linear, rows * scale("inverse_lengths"))

    def covariance(self, first: Embedded, second: Embedded) -> Tensor:
        """(members, tasks, first's rows, second's rows)."""
        norms = [rows.stretched.square().sum(3, keepdim=True) for rows in (first, second)]
        squares = norms[0] + norms[1].mT - 2 * first.stretched @ second.stretched.mT
        return first.linear @ second.linear.mT + self._local(squares.clamp_min(0))

    def variance(self, rows: Embedded) -> Tensor:
        squares = rows.linear.square().sum(3, keepdim=True)
        return squares + self._local(torch.zeros_like(squares))

    def class_factor(self) -> Tensor | None:
        """L, where the classes' functions have covariance L Lᵀ. None if they are independent."""
        if "class_factor" not in self.parameters:
            return None
        return self.parameters["class_factor"]

    def noise_variance(self) -> Tensor | None:
        """None for classes. The floor keeps a target without noise solvable."""
        if "noise_scale" not in self.parameters:
            return None
        return self.parameters.scale("noise_scale").square() + 1e-4

    def _local(self, square_distances: Tensor) -> Tensor:
        # The offset keeps the slope finite between equal rows.
        distances = (square_distances + 1e-4).sqrt()
        return self.parameters.scale("local_scale").square() * (-distances).exp()
