"""Deviations for a regressor that has none of its own, from the size of each task's support."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..tasks.predictions import Predicted
from .scoring import PredictionSource

_TASKS_PER_DEGREE = 10


@dataclass(frozen=True, eq=False)
class SupportScale:
    """A task's typical error at each size of support. Tasks that do not certify teach it."""

    sizes: np.ndarray
    errors: np.ndarray

    @classmethod
    def learn(cls, n_support: np.ndarray, chunks: list[Predicted]) -> "SupportScale | None":
        """Fit a smooth curve to the tasks' errors. There is none if their sizes hardly vary."""
        errors = np.concatenate([each.task_means(each.errors(each.y_true)) for each in chunks])
        sizes = np.unique(n_support)
        degree = min(2, len(sizes) - 1, len(errors) // _TASKS_PER_DEGREE)
        if degree == 0 or not errors.any():
            return None
        logs = np.log(errors + 0.01 * errors.mean())
        curve = np.polynomial.Polynomial.fit(np.log1p(n_support), logs, degree)
        return cls(sizes, np.exp(curve(np.log1p(sizes))))

    def applied_to(self, predicted: Predicted, n_support: np.ndarray) -> Predicted:
        """Return the tasks' predictions with deviations, given the size of each one's support."""
        of_tasks = np.interp(n_support, self.sizes, self.errors)
        return replace(predicted, deviations=of_tasks[predicted.task_of_row])


@dataclass(frozen=True, eq=False)
class WithDeviations:
    """A source of predictions, to which a `SupportScale` gives deviations."""

    source: PredictionSource
    scale: SupportScale
    n_support: np.ndarray

    def map(self, job: Callable[..., Any], *per_task: np.ndarray) -> list[Any]:
        """Return the job's result for each chunk."""
        return self.source.map(partial(_run, job, self.scale), self.n_support, *per_task)


def _run(
    job: Callable[..., Any], scale: SupportScale, chunk: Predicted, n_support: Any, *parts: Any
) -> Any:
    return job(scale.applied_to(chunk, n_support), *parts)
