"""How each scored row turned out, in a few numbers, however many classes there are."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..data.fingerprints import mix
from .predictions import ClassPredictions, NumberPredictions, Predictions

_MEASURES = ("surprise", "confidence", "brier", "second", "is_second", "deviations")


@dataclass(frozen=True, eq=False)
class Outcomes:
    """The query rows of some tasks, or a sample of them, laid end to end."""

    sizes: np.ndarray  # Rows of each task.
    weights: np.ndarray  # The share of its task that each row stands for.
    truth: np.ndarray  # Numbers, or places in `labels`.
    answers: np.ndarray
    # For classes:
    labels: list[Any] | None = None
    surprise: np.ndarray | None = None  # Minus the log of the true class's probability.
    confidence: np.ndarray | None = None  # The answer's probability.
    brier: np.ndarray | None = None  # Half the squared distance from the truth.
    # For two classes: the probability of the second output, and whether it is the true one.
    second: np.ndarray | None = None
    is_second: np.ndarray | None = None
    # For numbers, if the learner has a predictive distribution:
    deviations: np.ndarray | None = None

    @cached_property
    def task_of_row(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def strata(self) -> np.ndarray:
        """A number for each row, shared by the rows of one true class in one task."""
        if self.labels is None:
            return self.task_of_row
        return np.unique(self.task_of_row * len(self.labels) + self.truth, return_inverse=True)[1]

    @cached_property
    def strata_of_tasks(self) -> np.ndarray:
        """How many classes each task's queries have."""
        first_rows = np.unique(self.strata, return_index=True)[1]
        return np.bincount(self.task_of_row[first_rows], minlength=len(self.sizes))

    def task_means(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.task_of_row, self.weights * values, len(self.sizes))

    def place_of(self, label: Any) -> int:
        """-1 for a label that no row has."""
        labels = self.labels or []
        return labels.index(label) if label in labels else -1

    def thinned(self, allowances: np.ndarray, keys: np.ndarray) -> "Outcomes":
        """About ``allowances`` rows of each task, drawn by its key. At 0 the task is left out.

        Every class of a task keeps a row, and its weight. So a task's recalls, its AUC and its
        mean of anything all keep their expected values, and a bound on those stays one.
        """
        task = self.task_of_row
        quotas = np.maximum(np.minimum(allowances, 1), allowances // self.strata_of_tasks)
        quotas = np.where(allowances >= self.sizes, self.sizes, quotas)[task]
        places = np.arange(len(task)) - (np.cumsum(self.sizes) - self.sizes)[task]
        order = np.lexsort((mix(keys[task] + places.astype(np.uint64)), self.strata))
        counts = np.bincount(self.strata)
        ranks = np.argsort(order) - (np.cumsum(counts) - counts)[self.strata]
        rows = np.flatnonzero(ranks < quotas)
        stands_for = np.maximum(1, counts[self.strata[rows]] / quotas[rows])
        columns = {name: values[rows] for name, values in self._columns().items()}
        columns["weights"] = columns["weights"] * stands_for
        sizes = np.bincount(task[rows], minlength=len(self.sizes))
        return replace(self, sizes=sizes[allowances > 0], **columns)

    def _columns(self) -> dict[str, Any]:
        names = ("weights", "truth", "answers", *_MEASURES)
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def outcomes_of(predictions: Predictions | Outcomes) -> Outcomes:
    if isinstance(predictions, Outcomes):
        return predictions
    sizes = predictions.sizes
    weights = 1 / sizes[predictions.task_of_row]
    if isinstance(predictions, NumberPredictions):
        numbers = predictions.truth, predictions.answers
        return Outcomes(sizes, weights, *numbers, deviations=predictions.deviations)
    assert isinstance(predictions, ClassPredictions)
    probabilities = predictions.probabilities
    n_outputs = probabilities.shape[1]
    truth = predictions.truth
    rows = np.arange(len(truth))
    of_truth = probabilities[rows, np.minimum(truth, n_outputs - 1)] * (truth < n_outputs)
    squares = np.einsum("ij,ij->i", probabilities, probabilities)
    labels, places, starts = _number_labels(predictions.labels)
    starts = starts[predictions.task_of_row]
    return Outcomes(
        sizes,
        weights,
        truth=places[starts + truth],
        answers=places[starts + predictions.answers],
        labels=labels,
        surprise=surprise_of(of_truth),
        confidence=probabilities[rows, predictions.answers],
        brier=np.clip((1 + squares) / 2 - of_truth, 0, 1),
        second=probabilities[:, 1:].sum(1) if n_outputs <= 2 else None,
        is_second=truth == 1 if n_outputs <= 2 else None,
    )


def surprise_of(probabilities: np.ndarray) -> np.ndarray:
    """Falls as the probability rises, and unlike one minus it tells tiny ones apart."""
    with np.errstate(divide="ignore"):
        return -np.log(probabilities)


def join_outcomes(parts: list[Outcomes]) -> Outcomes:
    """Of labels, only those that a row has or was given remain."""
    labels = None
    if parts[0].labels is not None:
        numbers: dict[Any, int] = {}
        parts = [_renumbered(part, numbers) for part in parts]
        labels = list(numbers)
    own = [part._columns() for part in parts]
    names = set(own[0]).intersection(*own)
    columns = {name: np.concatenate([part[name] for part in own]) for name in names}
    return Outcomes(np.concatenate([part.sizes for part in parts]), labels=labels, **columns)


def _renumbered(part: Outcomes, numbers: dict[Any, int]) -> Outcomes:
    assert part.labels is not None
    places = np.zeros(len(part.labels), np.int32)
    for used in np.union1d(part.truth, part.answers):
        places[used] = numbers.setdefault(part.labels[used], len(numbers))
    return replace(part, truth=places[part.truth], answers=places[part.answers])


def _number_labels(of_tasks: list[np.ndarray]) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """All labels, the places among them of each task's, and where in those a task's start."""
    numbers: dict[Any, int] = {}
    places: list[int] = []
    starts: dict[int, int] = {}  # With shared labels, most tasks hold one and the same array.
    for own in of_tasks:
        if id(own) not in starts:
            starts[id(own)] = len(places)
            places += [numbers.setdefault(name, len(numbers)) for name in own.tolist()]
    return list(numbers), np.array(places, np.int32), np.array([starts[id(o)] for o in of_tasks])
