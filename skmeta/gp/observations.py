"""A support's targets as evidence about its task's function."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor


def class_probabilities(latents: Tensor) -> Tensor:
    """Two shared classes have one latent value, the second's log-odds."""
    return latents.sigmoid() if latents.shape[-1] == 1 else latents.softmax(-1)


@dataclass(frozen=True, eq=False)
class Observations:
    """Tensors have shape (members or 1, tasks or 1, rows or 1, latents or 1)."""

    targets: Tensor
    mask: Tensor
    mean: Tensor  # The prior's, at these rows. Padded classes are far below the others.
    noise_variance: Tensor | None  # None for classes.
    class_factor: Tensor | None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Observations":
        return replace(self, **{k: change(v) for k, v in vars(self).items() if v is not None})

    def slopes(self, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The log-likelihood's slope at the mean plus ``offsets``, and the fitted values there."""
        latents = self.mean + offsets
        if self.noise_variance is not None:
            return (self.targets - latents) * self.mask / self.noise_variance, latents
        probabilities = class_probabilities(latents) * self.mask
        return self.targets - probabilities, probabilities

    def bend(self, fitted: Tensor, moves: Tensor) -> Tensor:
        """Minus the log-likelihood's Hessian at the fitted values, times ``moves``."""
        if self.noise_variance is not None:
            return moves * self.mask / self.noise_variance
        return fitted * (moves - (fitted * moves).sum(-1, keepdim=True))

    def correlated(self, values: Tensor) -> Tensor:
        """Times the covariance between the classes."""
        factor = self.class_factor
        return values if factor is None else values @ (factor @ factor.mT)


def shortened(step: Tensor, move: Tensor) -> Tensor:
    """A Newton step, cut so that it moves no logit by more than 3. A full one may overshoot."""
    longest = move.abs().amax((2, 3), keepdim=True)
    return step * torch.clamp_max(3 / longest, 1)
