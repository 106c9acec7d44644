"""What inference takes, a support's targets, and what it gives, the mode of a task's function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..likelihoods import Likelihood, Noise


@dataclass(frozen=True, eq=False)
class Observations:
    """Tensors have shape (members or 1, tasks or 1, rows or 1, latents or 1)."""

    likelihood: Likelihood
    targets: Tensor
    weights: Tensor  # How many times each row counts; 0 where there is no target.
    mean: Tensor  # The prior's, at these rows. Padded classes are far below the others.
    noise: Noise
    class_factor: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Observations":
        tensors: dict[str, Any] = {
            k: change(v) for k, v in vars(self).items() if isinstance(v, Tensor)
        }
        return replace(self, noise={k: change(v) for k, v in self.noise.items()}, **tensors)


@dataclass(frozen=True, eq=False)
class Mode:
    """As coefficients on the covariance k of a row with some support rows, the *anchors*."""

    coefficients: Tensor  # (members, tasks, anchors, latents)
    # For numbers, (members, tasks, anchors, anchors): kᵀ (this) k is the variance explained.
    explained: Tensor | None = None


def identity_like(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
