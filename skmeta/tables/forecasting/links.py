"""The link, which turns classes into a series, and latent values back into probabilities."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, softmax
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot


class Link(ABC):
    """A Link converts between a kind of target and the latent values that are predicted.

    New models have only `Logit`. Stored ones may have a link for numbers.
    """

    n_outputs = 1

    @abstractmethod
    def series(self, y: np.ndarray) -> np.ndarray:
        """Return the targets as a series, with shape (rows, outputs)."""

    @abstractmethod
    def start(self, level: np.ndarray) -> np.ndarray:
        """Return the starting latent value, given the level that the series is expected at."""

    @abstractmethod
    def means(self, latents: np.ndarray) -> np.ndarray:
        """Turn latents into numbers in the target's units, or probabilities, on the last axis."""

    def averages(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Average the series under weights (rows, weightings, window). Zero weight gives NaN."""
        with np.errstate(invalid="ignore"):
            return weights @ values / weights.sum(2, keepdims=True)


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

    def means(self, latents: np.ndarray) -> np.ndarray:
        if self.n_outputs == 1:
            return expit(np.concatenate([-latents, latents], axis=-1))
        return softmax(latents, axis=-1)

    def losses(self, latents: Tensor, labels: Tensor) -> Tensor:
        """Return each row's log-loss."""
        if self.n_outputs > 1:
            return -(latents.log_softmax(-1) * one_hot(labels.long(), self.n_outputs)).sum(-1)
        logits = latents[..., 0]
        return binary_cross_entropy_with_logits(logits, labels.expand_as(logits), reduction="none")

    @property
    def objective(self) -> dict[str, Any]:
        """LightGBM's parameters for the same loss."""
        if self.n_outputs == 1:
            return {"objective": "binary"}
        return {"objective": "multiclass", "num_class": self.n_outputs}
