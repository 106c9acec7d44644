"""The losses that certificates bound. Each maps predictions to one number for each task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np


class Loss(ABC):
    """A task's loss is the mean over its queries, and lies between 0 and ``high``."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def high(self) -> float:
        return 1.0

    @abstractmethod
    def of_rows(self, predictions: Any) -> np.ndarray: ...

    def __call__(self, predictions: Any) -> np.ndarray:
        return np.minimum(predictions.task_means(self.of_rows(predictions)), self.high)


@dataclass(frozen=True)
class ErrorRate(Loss):
    name = "error"

    def of_rows(self, predictions: Any) -> np.ndarray:
        return predictions.answers != predictions.truth


@dataclass(frozen=True)
class AbsoluteError(Loss):
    """In the target's units. Without a cap, one unseen task could have any effect on the mean."""

    cap: float
    name = "absolute error"

    @property
    def high(self) -> float:
        return self.cap

    def of_rows(self, predictions: Any) -> np.ndarray:
        return np.minimum(np.abs(predictions.answers - predictions.truth), self.cap)
