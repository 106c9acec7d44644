"""Predictions for query rows: `Predicted` holds them whole, and `Outcomes` how they turned out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any, Self

import numpy as np

from .._sharing import cached_property
from ..data.fingerprints import mix
from ..data.labels import join_labels, read_weights


@dataclass(frozen=True, eq=False)
class Predicted:
    """A model's predictions for the query rows of some tasks, laid end to end.

    Rows that belong to no task, such as a table's, are held as one task.
    """

    sizes: np.ndarray  # The rows of each task.
    # Numbers of shape (rows,), or probabilities (rows, outputs) that are 0 past a task's outputs.
    values: np.ndarray
    # The true numbers, or the true classes as places in the task's `labels`.
    truth: np.ndarray | None = None
    deviations: np.ndarray | None = None  # Of numbers, if the model has a predictive distribution.
    # For classes: the labels of each task's outputs, followed by any others that its rows have.
    labels: list[np.ndarray] | None = None
    has_shared_labels: bool = True  # The outputs mean the same in every task.
    is_multilabel: bool = False  # Each output is the probability of a label of its own.
    medians: np.ndarray | None = None  # Of numbers, if the model learns them beside the means.

    @classmethod
    def of_rows(
        cls,
        values: np.ndarray,
        classes: np.ndarray | None,
        deviations: np.ndarray | None = None,
        medians: np.ndarray | None = None,
    ) -> Self:
        """Hold predictions for plain rows. ``classes`` names the columns of probabilities."""
        labels = None if classes is None else [classes]
        return cls(
            np.array([len(values)]), values, deviations=deviations, labels=labels, medians=medians
        )

    @classmethod
    def gather(cls, parts: Sequence[tuple[np.ndarray, "Predicted"]]) -> "Predicted":
        """Join predictions for plain rows, each given with the positions of its rows."""
        order = np.argsort(np.concatenate([positions for positions, _ in parts]))
        return cls.concatenate([part for _, part in parts]).take(order)

    @classmethod
    def concatenate(cls, parts: Sequence["Predicted"]) -> Self:
        """Join predictions that have the same outputs, as plain rows."""
        deviations = [part.deviations for part in parts if part.deviations is not None]
        medians = [part.medians for part in parts if part.medians is not None]
        return cls.of_rows(
            np.concatenate([part.values for part in parts]),
            None if parts[0].labels is None else parts[0].classes,
            np.concatenate(deviations) if deviations else None,
            np.concatenate(medians) if len(medians) == len(parts) else None,
        )

    @cached_property
    def answers(self) -> np.ndarray:
        """Each row's predicted number, or the place of its most probable output."""
        return self.values if self.labels is None else self.values.argmax(1)

    @property
    def centres(self) -> np.ndarray:
        """The numbers from which intervals and quantiles are measured: any medians, else means."""
        return self.answers if self.medians is None else self.medians

    @cached_property
    def task_of_row(self) -> np.ndarray:
        """The number of each row's task."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def task_means(self, values: np.ndarray) -> np.ndarray:
        """Average a value of each row within each task."""
        return np.bincount(self.task_of_row, values, len(self.sizes)) / self.sizes

    def by_task(self) -> list["Predicted"]:
        """Return each task's predictions apart, with its columns in the order of its labels."""
        ends = np.cumsum(self.sizes)
        return [
            self._of_task(task, slice(start, end))
            for task, (start, end) in enumerate(zip(ends - self.sizes, ends, strict=True))
        ]

    def _of_task(self, task: int, rows: slice) -> "Predicted":
        values = self.values[rows]
        truth = None if self.truth is None else self.truth[rows]
        deviations = None if self.deviations is None else self.deviations[rows]
        if self.labels is None:
            return Predicted(self.sizes[[task]], values, truth, deviations)

        labels = self.labels[task]
        if not self.has_shared_labels:
            classes = np.sort(labels)
            values = over_classes(values[:, : len(labels)], labels, classes)
            truth = None if truth is None else classes.searchsorted(labels)[truth]
            labels = classes
        return Predicted(self.sizes[[task]], values, truth, labels=[labels])

    # The rest is for one task, or for tasks with shared labels.

    @property
    def classes(self) -> np.ndarray:
        """The labels of the columns of `values`."""
        assert self.labels is not None
        labels = self.labels[0]
        if len(labels) == self.values.shape[1]:
            return labels
        # Further labels of another type may have turned them all into objects.
        return np.array(labels[: self.values.shape[1]].tolist())

    @property
    def y_pred(self) -> np.ndarray:
        """The predicted numbers or labels, as ``predict`` gives them."""
        return self.values if self.labels is None else self.classes[self.answers]

    @property
    def y_true(self) -> np.ndarray:
        """The true numbers or labels."""
        assert self.truth is not None
        return self.truth if self.labels is None else self.labels[0][self.truth]

    def take(self, rows: np.ndarray) -> "Predicted":
        """Return the predictions for these rows, as plain rows."""
        deviations = None if self.deviations is None else self.deviations[rows]
        classes = None if self.labels is None else self.classes
        medians = None if self.medians is None else self.medians[rows]
        return Predicted.of_rows(self.values[rows], classes, deviations, medians)

    def over(self, classes: np.ndarray) -> "Predicted":
        """Return the rows' probabilities spread over more classes, which must be sorted."""
        return Predicted.of_rows(over_classes(self.values, self.classes, classes), classes)

    def errors(self, truth: np.ndarray) -> np.ndarray:
        """Return the size of each row's error, or 1 for a wrong class and 0 for a right one."""
        if self.labels is None:
            return np.abs(self.values - truth)
        return (self.answers != truth).astype(np.float64)

    def as_tasks(self, sizes: np.ndarray, truth: np.ndarray) -> "Predicted":
        """Cut plain rows into tasks of these sizes, ready to be scored.

        ``truth`` holds numbers or places among the classes, with -1 for any other class.
        """
        if self.labels is None:
            return replace(self, sizes=sizes, truth=truth)
        labels = self.classes
        if (truth < 0).any():
            truth = np.where(truth < 0, len(labels), truth)
            labels = np.array([*labels.tolist(), None], object)
        return replace(self, sizes=sizes, truth=truth.astype(int), labels=[labels] * len(sizes))

    def row_by_row(self, y: np.ndarray) -> "Predicted":
        """Make each row a task of its own, ready to be scored against the labels or numbers."""
        sizes = np.ones(len(y), np.int64)
        if self.labels is None:
            return replace(self, sizes=sizes, truth=y)
        labels = np.concatenate([self.classes, np.setdiff1d(y, self.classes)])
        order = np.argsort(labels)
        truth = order[labels.searchsorted(y, sorter=order)]
        return replace(self, sizes=sizes, truth=truth, labels=[labels] * len(y))


def over_classes(probabilities: np.ndarray, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Spread the columns, which are for the first ``labels``, over more, sorted ``classes``."""
    spread = np.zeros((len(probabilities), len(classes)))
    spread[:, classes.searchsorted(labels[: probabilities.shape[1]])] = probabilities
    return spread


def apply_metric(
    metric: Callable[..., Any], task: Predicted, response_method: str, **options: Any
) -> Any:
    """Call a metric of rows on one task, as scikit-learn's scorers would."""
    if response_method == "predict":
        return metric(task.y_true, task.y_pred, **options)
    if task.labels is None:
        raise ValueError("A regressor has no probabilities. Use response_method='predict'.")
    classes = np.unique(join_labels([task.classes, task.y_true]))
    values = task.over(classes).values
    if "labels" in signature(metric).parameters:
        options = {"labels": classes} | options
    return metric(task.y_true, values[:, 1] if len(classes) == 2 else values, **options)


@dataclass(frozen=True, eq=False)
class Outcomes:
    """How each scored row turned out, in a few numbers however many classes there are.

    The rows may be a sample of their tasks' queries.
    """

    sizes: np.ndarray  # The rows of each task.
    weights: np.ndarray  # The share of its task that each row stands for.
    truth: np.ndarray  # Numbers, or places in `labels`.
    answers: np.ndarray
    # For classes:
    labels: list[Any] | None = None  # Of all tasks together.
    surprise: np.ndarray | None = None  # Minus the log of the true class's probability.
    confidence: np.ndarray | None = None  # The answer's probability.
    brier: np.ndarray | None = None  # Half the squared distance from the truth.
    # For two classes: the probability of the second output, and whether it is the true one.
    second: np.ndarray | None = None
    is_second: np.ndarray | None = None
    # For numbers, if the model has a predictive distribution:
    deviations: np.ndarray | None = None
    medians: np.ndarray | None = None

    @property
    def centres(self) -> np.ndarray:
        """The numbers from which intervals and quantiles are measured: any medians, else means."""
        return self.answers if self.medians is None else self.medians

    @cached_property
    def task_of_row(self) -> np.ndarray:
        """The number of each row's task."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def strata(self) -> np.ndarray:
        """A number for each row, which the rows of one true class in one task share."""
        if self.labels is None:
            return self.task_of_row
        return np.unique(self.task_of_row * len(self.labels) + self.truth, return_inverse=True)[1]

    @cached_property
    def classes_per_task(self) -> np.ndarray:
        """How many classes each task's queries have; 1 for numbers."""
        first_rows = np.unique(self.strata, return_index=True)[1]
        return np.bincount(self.task_of_row[first_rows], minlength=len(self.sizes))

    def task_means(self, values: np.ndarray) -> np.ndarray:
        """Average a value of each row within each task."""
        return np.bincount(self.task_of_row, self.weights * values, len(self.sizes))

    def place_of(self, label: Any) -> int:
        """Return a label's place in `labels`, or -1 if no row has it."""
        labels = self.labels or []
        return labels.index(label) if label in labels else -1

    def thinned(self, allowances: np.ndarray, seeds: np.ndarray) -> "Outcomes":
        """Keep about ``allowances`` rows of each task, drawn by its seed. At 0 it is left out.

        Every class of a task keeps a row, and its weight. So a task's recalls, its AUC and its
        mean of anything all keep their expected values, and a bound on those stays a bound.
        """
        task = self.task_of_row
        rows_per_class = np.maximum(np.minimum(allowances, 1), allowances // self.classes_per_task)
        quotas = np.where(allowances >= self.sizes, self.sizes, rows_per_class)[task]

        place_in_task = np.arange(len(task)) - (np.cumsum(self.sizes) - self.sizes)[task]
        ranks = ranks_within(self.strata, mix(seeds[task] + place_in_task.astype(np.uint64)))
        rows = np.flatnonzero(ranks < quotas)
        stands_for = np.maximum(1, np.bincount(self.strata)[self.strata[rows]] / quotas[rows])

        columns = {name: values[rows] for name, values in _row_columns(self).items()}
        columns["weights"] = columns["weights"] * stands_for
        sizes = np.bincount(task[rows], minlength=len(self.sizes))
        return replace(self, sizes=sizes[allowances > 0], **columns)


def outcomes_of(predicted: Predicted | Outcomes) -> Outcomes:
    """Reduce predictions whose truth is known to how they turned out."""
    if isinstance(predicted, Outcomes):
        return predicted
    sizes, truth = predicted.sizes, predicted.truth
    assert truth is not None
    weights = 1 / sizes[predicted.task_of_row]
    if predicted.labels is None:
        return Outcomes(
            sizes,
            weights,
            truth,
            predicted.answers,
            deviations=predicted.deviations,
            medians=predicted.medians,
        )

    probabilities = predicted.values
    n_outputs = probabilities.shape[1]
    rows = np.arange(len(truth))
    of_truth = probabilities[rows, np.minimum(truth, n_outputs - 1)] * (truth < n_outputs)
    squares = np.einsum("ij,ij->i", probabilities, probabilities)
    labels, places, task_starts = _pooled_labels(predicted.labels)
    starts = task_starts[predicted.task_of_row]
    return Outcomes(
        sizes,
        weights,
        truth=places[starts + truth],
        answers=places[starts + predicted.answers],
        labels=labels,
        surprise=surprise_of(of_truth),
        confidence=probabilities[rows, predicted.answers],
        brier=np.clip((1 + squares) / 2 - of_truth, 0, 1),
        second=probabilities[:, 1:].sum(1) if n_outputs <= 2 else None,
        is_second=truth == 1 if n_outputs <= 2 else None,
    )


def deviations_of(rows: Predicted | Outcomes) -> np.ndarray:
    """Return what each row's error is measured in: its deviation, kept above 0, or else 1."""
    if rows.deviations is None:
        return np.ones(len(rows.answers))
    return np.maximum(rows.deviations, np.finfo(np.float32).tiny)


def surprise_of(probabilities: np.ndarray) -> np.ndarray:
    """Return minus the logarithm, which unlike one minus a probability tells tiny ones apart."""
    with np.errstate(divide="ignore"):
        return -np.log(probabilities)


def join_outcomes(parts: list[Outcomes]) -> Outcomes:
    """Lay outcomes end to end. Only the labels that a row has, or was given, remain."""
    labels = None
    if parts[0].labels is not None:
        numbers: dict[Any, int] = {}
        parts = [_renumbered(part, numbers) for part in parts]
        labels = list(numbers)
    tables = [_row_columns(part) for part in parts]
    names = set(tables[0]).intersection(*tables)
    columns = {name: np.concatenate([table[name] for table in tables]) for name in names}
    return Outcomes(np.concatenate([part.sizes for part in parts]), labels=labels, **columns)


def _row_columns(outcomes: Outcomes) -> dict[str, Any]:
    """Return the fields that hold a value for each row."""
    names = Outcomes.__dataclass_fields__.keys() - {"sizes", "labels"}
    columns = {name: getattr(outcomes, name) for name in names}
    return {name: values for name, values in columns.items() if values is not None}


def _renumbered(part: Outcomes, numbers: dict[Any, int]) -> Outcomes:
    """Return the outcomes with their classes as places in ``numbers``, which grows as needed."""
    assert part.labels is not None
    places = np.zeros(len(part.labels), np.int32)
    for used in np.union1d(part.truth, part.answers):
        places[used] = numbers.setdefault(part.labels[used], len(numbers))
    return replace(part, truth=places[part.truth], answers=places[part.answers])


def _pooled_labels(of_tasks: list[np.ndarray]) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """Return all labels, each task's places among them end to end, and where each task's start."""
    numbers: dict[Any, int] = {}
    places: list[int] = []
    starts: dict[int, int] = {}  # With shared labels, most tasks hold one and the same array.
    for labels in of_tasks:
        if id(labels) not in starts:
            starts[id(labels)] = len(places)
            places += [numbers.setdefault(label, len(numbers)) for label in labels.tolist()]
    task_starts = np.array([starts[id(labels)] for labels in of_tasks])
    return list(numbers), np.array(places, np.int32), task_starts


def ranks_within(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return each item's rank, from 0, when the items of its group are sorted by their keys."""
    counts = np.bincount(groups)
    return np.argsort(np.lexsort((keys, groups))) - (np.cumsum(counts) - counts)[groups]


def task_weights(groups: np.ndarray, sample_weight: object = None) -> np.ndarray:
    """Return weights under which each group counts once. ``sample_weight`` scales each task's."""
    weights = 1 / np.bincount(groups)[groups]
    if sample_weight is None:
        return weights
    return weights * read_weights(sample_weight, len(groups), "task")


def group_mean(values: np.ndarray, groups: np.ndarray, sample_weight: object = None) -> float:
    """Average a value of each task within its group, and then over the groups."""
    return float(np.average(values, weights=task_weights(groups, sample_weight)))
