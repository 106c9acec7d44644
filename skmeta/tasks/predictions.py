"""Predictions for a chunk of tasks, as flat arrays. Scores and certificates are made from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np

from ..data.labels import join_labels


@dataclass(frozen=True, eq=False)
class TaskPredictions:
    """Those of one task, in the user's labels or units."""

    answers: np.ndarray
    truth: np.ndarray | None
    classes: np.ndarray | None = None  # Sorted.
    probabilities: np.ndarray | None = None
    deviations: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Predictions(ABC):
    """The tasks' query rows, laid end to end."""

    sizes: np.ndarray  # Rows of each task.

    @cached_property
    def task_of_row(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def task_means(self, values: np.ndarray) -> np.ndarray:
        """From one value for each row to one for each task."""
        return np.bincount(self.task_of_row, values, len(self.sizes)) / self.sizes

    def by_task(self) -> list[TaskPredictions]:
        return [self._of_task(task, rows) for task, rows in enumerate(self._row_ranges())]

    def _row_ranges(self) -> Iterator[slice]:
        ends = np.cumsum(self.sizes)
        return map(slice, ends - self.sizes, ends)

    @abstractmethod
    def _of_task(self, task: int, rows: slice) -> TaskPredictions: ...


@dataclass(frozen=True, eq=False)
class ClassPredictions(Predictions):
    probabilities: np.ndarray  # (rows, outputs); 0 past a task's own outputs.
    truth: np.ndarray  # Each row's place in its task's `labels`; -1 if it was not read.
    labels: list[np.ndarray]  # For each task: those of its outputs, then any others that it has.
    shared_labels: np.ndarray | None

    @cached_property
    def answers(self) -> np.ndarray:
        """Each row's most probable output."""
        return self.probabilities.argmax(1)

    def _of_task(self, task: int, rows: slice) -> TaskPredictions:
        labels = self.labels[task]
        codes = self.truth[rows]
        truth = None if (codes < 0).any() else labels[codes]
        probabilities = self.probabilities[rows]
        if self.shared_labels is not None:
            answers = self.shared_labels[self.answers[rows]]
            return TaskPredictions(answers, truth, self.shared_labels, probabilities)
        classes = np.sort(labels)
        probabilities = over_classes(probabilities[:, : len(labels)], labels, classes)
        return TaskPredictions(labels[self.answers[rows]], truth, classes, probabilities)


@dataclass(frozen=True, eq=False)
class NumberPredictions(Predictions):
    answers: np.ndarray
    truth: np.ndarray  # NaN if it was not read.
    deviations: np.ndarray | None = None  # Of the predictive distribution, if the learner has one.

    def _of_task(self, task: int, rows: slice) -> TaskPredictions:
        truth = self.truth[rows]
        return TaskPredictions(
            self.answers[rows],
            None if np.isnan(truth).any() else truth,
            deviations=None if self.deviations is None else self.deviations[rows],
        )


def over_classes(probabilities: np.ndarray, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Spread the columns, which are for the first ``labels``, over more, sorted ``classes``."""
    spread = np.zeros((len(probabilities), len(classes)))
    spread[:, classes.searchsorted(labels[: probabilities.shape[1]])] = probabilities
    return spread


def apply_metric(
    metric: Callable[..., Any], task: TaskPredictions, response_method: str, **options: Any
) -> Any:
    """Call a metric of rows on one task, as scikit-learn's scorers would."""
    if response_method == "predict":
        return metric(task.truth, task.answers, **options)
    if task.classes is None or task.probabilities is None:
        raise ValueError("A regressor has no probabilities. Use response_method='predict'.")
    assert task.truth is not None
    classes = np.unique(join_labels([task.classes, task.truth]))
    values = over_classes(task.probabilities, task.classes, classes)
    extra = {"labels": classes} if "labels" in signature(metric).parameters else {}
    return metric(task.truth, values[:, 1] if len(classes) == 2 else values, **extra | options)


def task_weights(groups: np.ndarray, sample_weight: object = None) -> np.ndarray:
    """Weights under which each group counts once. ``sample_weight`` scales each task's."""
    weights = 1 / np.bincount(groups)[groups]
    if sample_weight is None:
        return weights
    given = np.asarray(sample_weight, dtype=np.float64)
    if given.shape != weights.shape or not (np.all(given >= 0) and 0 < given.sum() < np.inf):
        raise ValueError(
            f"sample_weight must hold {len(weights)} finite, non-negative numbers, one per task, "
            "not all zero."
        )
    return weights * given


def group_mean(values: np.ndarray, groups: np.ndarray, sample_weight: object = None) -> float:
    """The mean over groups of their tasks' means."""
    return float(np.average(values, weights=task_weights(groups, sample_weight)))
