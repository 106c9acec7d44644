"""What outputs say about a target: the training loss, its slopes, and the prediction.

``dim`` is the axis of the outputs. Targets are one-hot, or standardised numbers.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_WILD = 4.0**2  # Deviations, squared.


@dataclass(frozen=True, eq=False)
class Outputs:
    values: Tensor  # (tasks, rows, outputs): logits, or standardised means.
    variance: Tensor | None = None  # Of a number around its mean, if the learner has one.


@dataclass(frozen=True)
class Categorical:
    curvature = 0.5  # The most that the loss has, in the outputs.

    def means(self, values: Tensor, dim: int) -> Tensor:
        return values.softmax(dim)

    def residuals(self, values: Tensor, targets: Tensor, dim: int) -> Tensor:
        """Minus the slope of the loss."""
        return targets - values.softmax(dim)

    def losses(
        self, values: Tensor, targets: Tensor, dim: int, variance: Tensor | None = None
    ) -> Tensor:
        return -(values.log_softmax(dim) * targets).sum(dim)

    def errors(self, values: Tensor, targets: Tensor, dim: int) -> Tensor:
        """1 where the most probable class is wrong."""
        answers = values.max(dim, keepdim=True).indices
        return 1 - targets.expand_as(values).gather(dim, answers).squeeze(dim)


@dataclass(frozen=True)
class Gaussian:
    curvature = 1.0

    def means(self, values: Tensor, dim: int) -> Tensor:
        return values

    def residuals(self, values: Tensor, targets: Tensor, dim: int) -> Tensor:
        return targets - values

    def losses(
        self, values: Tensor, targets: Tensor, dim: int, variance: Tensor | None = None
    ) -> Tensor:
        squares = (targets - values).square()
        if variance is None:
            return squares.sum(dim) / 2
        # Far out, the loss grows only as a logarithm, or a few wild rows would set the variance.
        surprise = squares / variance
        wild = _WILD * (surprise.clamp_min(_WILD) / _WILD).log()
        return (surprise.clamp_max(_WILD) + wild + variance.log()).sum(dim) / 2

    def errors(self, values: Tensor, targets: Tensor, dim: int) -> Tensor:
        """The absolute error, capped at one standard deviation of the target."""
        return torch.clamp_max((targets - values).abs().sum(dim), 1)


Likelihood = Categorical | Gaussian
