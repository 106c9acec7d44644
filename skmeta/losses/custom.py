"""A loss of the user's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..tasks.outcomes import Outcomes
from ..tasks.predictions import TaskPredictions, apply_metric
from .base import Loss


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
    def _needs_probabilities(self) -> bool:
        return self.response_method == "predict_proba"

    def __call__(self, predictions: Any) -> np.ndarray:
        if isinstance(predictions, Outcomes):
            raise ValueError(
                "A Custom loss needs whole predictions, which fit does not keep. Pass it to "
                "skmeta.certify, with held-out tasks."
            )
        return np.array([self._of_task(task) for task in predictions.by_task()])

    def _of_task(self, task: TaskPredictions) -> float:
        value = apply_metric(self.function, task, self.response_method)
        if np.ndim(value) != 0:
            raise ValueError(f"{self.name} must give one number for a task, such as a mean.")
        if not self.low <= value <= self.high:
            raise ValueError(
                f"{self.name} gave {value} on a task, outside its stated range "
                f"[{self.low:g}, {self.high:g}]. Make it keep to that range on every task."
            )
        return float(value)
