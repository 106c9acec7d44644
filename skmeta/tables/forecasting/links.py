"""Links, which hold all that differs between numbers, amounts and classes in a forecast.

A history is read as a *series*: the targets on a scale where steps are alike for all ids. Each
member of the forecaster adds a step to a starting value, and the link turns the sum into a mean.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import expit, softmax
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

_LARGEST_LOG = 30.0
_FARTHEST_TRAINED = 20  # In deviations. One wild target could outweigh all other rows.


class Link(ABC):
    """A Link converts between a kind of target and the latent values that members predict."""

    n_outputs = 1

    @abstractmethod
    def series(self, y: np.ndarray) -> np.ndarray:
        """Return the targets as a series, with shape (rows, outputs)."""

    @abstractmethod
    def start(self, level: np.ndarray) -> np.ndarray:
        """Return the starting latent value, given the level that the series is expected at."""

    @abstractmethod
    def labels(self, y: np.ndarray) -> np.ndarray:
        """Return the targets in the form that the members are trained on."""

    @abstractmethod
    def means(self, latents: np.ndarray) -> np.ndarray:
        """Turn latents into numbers in the target's units, or probabilities, on the last axis."""

    @abstractmethod
    def losses(self, latents: Tensor, labels: Tensor) -> Tensor:
        """Return each row's training loss."""

    @property
    @abstractmethod
    def objective(self) -> dict[str, Any]:
        """LightGBM's parameters for the same loss as `losses`."""

    def averages(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Average the series under weights (rows, weightings, window). Zero weight gives NaN."""
        with np.errstate(invalid="ignore"):
            return weights @ values / weights.sum(2, keepdims=True)

    def step_size(self, labels: np.ndarray, starts: np.ndarray) -> float:
        """Return the usual size of the step from a starting value to its label."""
        return 1.0

    def importance(self, levels: np.ndarray) -> np.ndarray:
        """Return a factor on each row's weight in training, given its target's expected level."""
        return np.ones(len(levels))

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """Undo `labels`."""
        return labels

    def spread(self, means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """Convert deviations of the series, around these means, into the target's units."""
        raise NotImplementedError


@dataclass(frozen=True)
class Identity(Link):
    """The link for plain numbers, which are only standardised."""

    centre: float
    scale: float

    def series(self, y: np.ndarray) -> np.ndarray:
        return (y[:, None] - self.centre) / self.scale

    def start(self, level: np.ndarray) -> np.ndarray:
        return level

    def labels(self, y: np.ndarray) -> np.ndarray:
        return self.series(y)[:, 0].clip(-_FARTHEST_TRAINED, _FARTHEST_TRAINED)

    def means(self, latents: np.ndarray) -> np.ndarray:
        return self.centre + self.scale * latents

    def losses(self, latents: Tensor, labels: Tensor) -> Tensor:
        return (latents[..., 0] - labels).square() / 2

    @property
    def objective(self) -> dict[str, Any]:
        return {"objective": "l2"}

    def step_size(self, labels: np.ndarray, starts: np.ndarray) -> float:
        return float(np.std(labels - starts[:, 0])) + 1e-6

    def spread(self, means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        return self.scale * deviations

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return self.centre + self.scale * labels


@dataclass(frozen=True)
class Log(Link):
    """The link for counts and amounts. Its Poisson deviance gives means, which add up."""

    unit: float  # A small amount above zero.
    mean: float

    @classmethod
    def of(cls, y: np.ndarray) -> "Log":
        """Return the link that suits the size of these targets."""
        if not y.any():
            return cls(1.0, 1e-9)
        return cls(float(f"{np.quantile(y[y > 0], 0.02):.1g}"), float(y.mean()))

    def series(self, y: np.ndarray) -> np.ndarray:
        return np.log1p(np.maximum(y[:, None], 0) / self.unit)

    def start(self, level: np.ndarray) -> np.ndarray:
        least = 0.1 * min(self.unit, self.mean)
        amounts = self.unit * np.expm1(level.clip(0, _LARGEST_LOG))
        return np.log(np.maximum(amounts, least) / self.mean)

    def labels(self, y: np.ndarray) -> np.ndarray:
        return y / self.mean

    def means(self, latents: np.ndarray) -> np.ndarray:
        return self.mean * np.exp(np.minimum(latents, _LARGEST_LOG))

    def losses(self, latents: Tensor, labels: Tensor) -> Tensor:
        logs = latents[..., 0].clamp_max(_LARGEST_LOG)
        return logs.exp() - labels * (logs + 1) + torch.xlogy(labels, labels)

    @property
    def objective(self) -> dict[str, Any]:
        return {"objective": "poisson", "poisson_max_delta_step": 0.1, "max_delta_step": 1.0}

    def averages(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Average the amounts themselves: a mean of logarithms would miss the rare large ones."""
        return np.log1p(super().averages(weights, np.expm1(values)))

    def step_size(self, labels: np.ndarray, starts: np.ndarray) -> float:
        expected = np.exp(starts[:, 0])
        return float(np.clip(np.abs(labels - expected).sum() / expected.sum(), 1e-3, 1))

    def importance(self, levels: np.ndarray) -> np.ndarray:
        """Weigh rows halfway from the deviance to the squared error, which judges forecasts."""
        return np.sqrt((levels + self.unit) / self.mean)

    def spread(self, means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        return (means + self.unit) * deviations

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return self.mean * labels


@dataclass(frozen=True)
class Logit(Link):
    """The link for classes. ``y`` holds class numbers, and -1 for a class that the model lacks."""

    shares: tuple[float, ...]  # Each class's share of the training rows.

    @classmethod
    def of(cls, y: np.ndarray, n_classes: int) -> "Logit":
        """Return the link with these targets' shares of the classes, smoothed a little."""
        counts = np.bincount(y.astype(int), minlength=max(2, n_classes)) + 0.5
        return cls(tuple((counts / counts.sum()).tolist()))

    @property
    def n_outputs(self) -> int:  # type: ignore[override]
        """The number of latent values. Two classes have one, the second's log-odds."""
        return len(self.shares) if len(self.shares) > 2 else 1

    def series(self, y: np.ndarray) -> np.ndarray:
        flags = y[:, None] == np.arange(len(self.shares))
        return flags[:, -self.n_outputs :].astype(np.float64)

    def start(self, level: np.ndarray) -> np.ndarray:
        if self.n_outputs == 1:
            level = np.hstack([1 - level, level])
        logs = np.log(level.clip(0, 1) + 0.1 * np.array(self.shares))
        return logs[:, 1:] - logs[:, :1] if self.n_outputs == 1 else logs

    def labels(self, y: np.ndarray) -> np.ndarray:
        return y

    def means(self, latents: np.ndarray) -> np.ndarray:
        if self.n_outputs == 1:
            return expit(np.concatenate([-latents, latents], axis=-1))
        return softmax(latents, axis=-1)

    def losses(self, latents: Tensor, labels: Tensor) -> Tensor:
        if self.n_outputs > 1:
            return -(latents.log_softmax(-1) * one_hot(labels.long(), self.n_outputs)).sum(-1)
        logits = latents[..., 0]
        return binary_cross_entropy_with_logits(logits, labels.expand_as(logits), reduction="none")

    @property
    def objective(self) -> dict[str, Any]:
        if self.n_outputs == 1:
            return {"objective": "binary"}
        return {"objective": "multiclass", "num_class": self.n_outputs}
