"""What a certificate needs of a loss: a range, one number for each task, and words."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..bounds.wording import Form
from ..tasks.outcomes import Outcomes


@dataclass(frozen=True)
class Guess:
    """A rule that needs no model, and its loss."""

    rule: str
    loss: float


class Loss(ABC):
    """Its methods take the `Predictions` of some tasks, or their `Outcomes`."""

    form: ClassVar[Form] = "rate"
    target: ClassVar[str | None] = None  # "classes" or "numbers", if it suits only one.
    is_ratio: ClassVar[bool] = False
    is_mean_of_rows: ClassVar[bool] = True  # Or a ratio of two; so it suits rows without tasks.
    _needs_classes: ClassVar[bool] = False  # To know whether a row was wrong is not enough.
    _pools_rows: ClassVar[bool] = True  # It has a meaning over the rows of all tasks together.

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def limits(self) -> tuple[float, float]:
        return 0.0, 1.0

    @property
    def _subject(self) -> str:
        """Is followed by "on a new task"."""
        return f"the expected {self.name}"

    @property
    def _remark(self) -> str:
        return ""

    @property
    def _needs_probabilities(self) -> bool:
        return False

    def __call__(self, predictions: Any) -> np.ndarray:
        """One number for each task, within `limits`."""
        return np.clip(predictions.task_means(self._of_rows(predictions)), *self.limits)

    def _of_rows(self, predictions: Any) -> np.ndarray:
        raise NotImplementedError

    def _totals(self, predictions: Any) -> np.ndarray:
        """The bound is on the expected loss over the expected total."""
        return np.ones(len(predictions.sizes))

    def _guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess | None:
        """What a model must beat. ``shares`` weigh the rows, and add up to 1."""
        return None
