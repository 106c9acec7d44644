"""What a certificate needs of a loss, and the loss that wraps a user's own function."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ..bounds.claim import ClaimedLoss, Form
from ..tasks.predictions import Outcomes, Predicted, apply_metric

Scored = Predicted | Outcomes  # Rows whose truth is known.


@dataclass(frozen=True)
class Guess:
    """A rule that needs no model, such as "guessing at random", and its loss."""

    rule: str
    loss: float


class Loss(ABC):
    """A loss gives one number for each task, within limits that are fixed in advance."""

    form: ClassVar[Form] = "rate"
    target: ClassVar[str | None] = None  # "classes" or "numbers", if it suits only one.
    is_ratio: ClassVar[bool] = False  # The bound is on its mean over the mean of its `totals`.
    is_mean_of_rows: ClassVar[bool] = True  # Or a ratio of two, so it suits rows without tasks.
    needs_classes: ClassVar[bool] = False  # To know whether a row was wrong is not enough.
    pools_rows: ClassVar[bool] = True  # It has a meaning over the rows of all tasks together.

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the most that it can be."""
        return 0.0, 1.0

    @property
    def needs_probabilities(self) -> bool:
        """Whether the predicted labels are not enough."""
        return False

    @property
    def claimed(self) -> ClaimedLoss:
        """The loss as a claim describes it."""
        return ClaimedLoss(self.name, self.limits, self.form, is_ratio=self.is_ratio)

    def __call__(self, rows: Scored) -> np.ndarray:
        """Return the loss of each task."""
        return np.clip(rows.task_means(self.of_rows(rows)), *self.limits)

    def of_rows(self, rows: Any) -> np.ndarray:
        """Return the loss of each row, if a task's loss is their mean."""
        raise NotImplementedError

    def totals(self, rows: Scored) -> np.ndarray:
        """Return each task's denominator, which is 1 unless the loss is a ratio."""
        return np.ones(len(rows.sizes))

    def best_guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess | None:
        """Return what a model must beat on these rows, whose ``shares`` add up to 1."""
        return None


@dataclass(frozen=True)
class Custom(Loss):
    """Any loss of a task's queries, for `skmeta.certify`, `skmeta.compare` and `skmeta.Monitor`.

    Parameters
    ----------
    function : callable
        ``function(y_true, y_pred)`` gives one number for one task. Lower is better.
    low, high : float
        The least and the most that it can give on any task, known without looking at these. A
        value outside is refused; clip it in ``function`` if that is what you mean.
    response_method : {"predict", "predict_proba"}
        As in `skmeta.metrics.task_scorer`.
    """

    function: Callable[..., float]
    low: float
    high: float
    response_method: str = field(default="predict", kw_only=True)
    form = "number"
    is_mean_of_rows = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"Custom needs a function of (y_true, y_pred); got {self.function!r}.")
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(
                f"Custom needs a finite range with low < high; got {self.low!r} and "
                f"{self.high!r}. A loss without one has no bound: clip it."
            )
        if self.response_method not in ("predict", "predict_proba"):
            raise ValueError(
                "response_method must be 'predict' or 'predict_proba'; got "
                f"{self.response_method!r}."
            )

    @property
    def name(self) -> str:
        name = getattr(self.function, "__name__", "")
        return name if name.isidentifier() else "custom loss"

    @property
    def limits(self) -> tuple[float, float]:
        return float(self.low), float(self.high)

    @property
    def needs_probabilities(self) -> bool:
        return self.response_method == "predict_proba"

    def __call__(self, rows: Scored) -> np.ndarray:
        if isinstance(rows, Outcomes):
            raise ValueError(
                "A Custom loss needs whole predictions, which fit does not keep, and takes no "
                "weights. Pass it to skmeta.certify, with held-out tasks."
            )
        return np.array([self._of_task(task) for task in rows.by_task()])

    def _of_task(self, task: Predicted) -> float:
        value = apply_metric(self.function, task, self.response_method)
        if np.ndim(value) != 0:
            raise ValueError(f"{self.name} must give one number for a task, such as a mean.")
        if not self.low <= value <= self.high:
            raise ValueError(
                f"{self.name} gave {value} on a task, outside its stated range "
                f"[{self.low:g}, {self.high:g}]. Make it keep to that range on every task."
            )
        return float(value)
