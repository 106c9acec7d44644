"""Scoring a model's predictions for tasks, and keeping a bounded sample of how rows turned out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from ..losses.base import Loss
from ..tasks.predictions import (
    Outcomes,
    Predicted,
    group_mean,
    join_outcomes,
    outcomes_of,
    ranks_within,
    task_weights,
)

MOST_ROWS = 2**17  # In equal parts for the groups. Each class of a kept task has one in any case.
MOST_GROUPS = 2**14

MOST_ROUNDING = 1.25  # The most that `rounded_up` multiplies an error by.

Measure = Callable[[Predicted], np.ndarray]  # Gives a number for each task, as a `Loss` does.


class PredictionSource(Protocol):
    """Any model beside some tasks. It predicts a chunk of them at a time, to bound memory."""

    def map(self, job: Callable[..., Any], *per_task: np.ndarray) -> list[Any]:
        """Return ``job(predicted, *parts)`` for each chunk, with its parts of the arrays."""


@dataclass(frozen=True)
class AlreadyPredicted:
    """Predictions that are at hand, as a source of one chunk."""

    predicted: Predicted | Outcomes

    def map(self, job: Callable[..., Any], *per_task: np.ndarray) -> list[Any]:
        """Return the job's result for all tasks at once."""
        return [job(self.predicted, *per_task)]


@dataclass(frozen=True, eq=False)
class KeptOutcomes:
    """A sample of the certified rows' outcomes, for other losses, sets and abstention."""

    outcomes: Outcomes
    groups: np.ndarray  # Of each kept task: 0, 1, ...
    is_whole: bool  # No row was left out.
    # The confidences that abstention may stop at. They were fixed without these tasks.
    confidence_levels: np.ndarray | None = None
    # Set if rows count alike in place of groups: each task's row count over a fixed cap, up to 1.
    pooling_weights: np.ndarray | None = None
    is_erased: np.ndarray | None = None  # Of each task: its targets are gone, and its errors stay.
    # Of each task: the rows, or their weight, that it stands for. None if that was not kept.
    row_counts: np.ndarray | None = None
    threshold_cache: dict[Any, float] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        sizes = self.outcomes.sizes
        has_rows = sizes.min() > 0 and sizes.sum() == len(self.outcomes.truth)
        if not (has_rows and 0 <= self.groups.max() < len(self.groups) == len(sizes)):
            raise ValueError("the kept predictions do not match their tasks")

    @property
    def n_groups(self) -> int:
        """The number of independent samples that have a kept task."""
        return int(self.groups.max()) + 1

    @property
    def row_groups(self) -> np.ndarray:
        """The group of each row."""
        return self.groups[self.outcomes.task_of_row]

    @property
    def row_shares(self) -> np.ndarray:
        """The share of its group that each row stands for."""
        return self.outcomes.weights * task_weights(self.groups)[self.outcomes.task_of_row]

    @property
    def is_row_erased(self) -> np.ndarray:
        """A mask of the rows whose errors were rounded up, and whose deviations down."""
        tasks = np.zeros(len(self.groups), bool) if self.is_erased is None else self.is_erased
        return tasks[self.outcomes.task_of_row]

    def group_means(self, values: np.ndarray) -> np.ndarray:
        """Average a value of each row within each group."""
        return np.bincount(self.row_groups, self.row_shares * values)

    def erased(self, tasks: np.ndarray) -> Self:
        """Return a copy without the targets of the tasks in this mask, and their errors rounded up.

        To drop those tasks would void every bound, as they may have been picked for their errors.
        """
        rows = self.outcomes
        blanks: dict[str, Any] = {"truth": 0, "answers": rounded_up(rows.answers - rows.truth)}
        if rows.labels is not None:
            blanks["answers"] = rows.answers != rows.truth
        if rows.medians is not None:
            blanks["medians"] = rounded_up(rows.medians - rows.truth)
        if rows.deviations is not None:
            blanks["deviations"] = _rounded(rows.deviations, np.floor)
        if rows.surprise is not None and rows.brier is not None:
            blanks["surprise"] = rounded_up(rows.surprise)
            blanks["brier"] = np.minimum(rounded_up(rows.brier), 1)
        if rows.second is not None:
            blanks |= {"second": 0, "is_second": False}
        is_gone = tasks[rows.task_of_row]
        columns = {
            name: np.where(is_gone, blank, getattr(rows, name)) for name, blank in blanks.items()
        }
        is_erased = tasks if self.is_erased is None else tasks | self.is_erased
        return replace(self, outcomes=replace(rows, **columns), is_erased=is_erased)


def rounded_up(errors: np.ndarray) -> np.ndarray:
    """Round errors away from 0 to three binary digits, which adds less than a quarter.

    An exact error would give its target to anyone who repeats the prediction.
    """
    return _rounded(errors, np.ceil)


def _rounded(values: np.ndarray, direction: np.ufunc) -> np.ndarray:
    fractions, exponents = np.frexp(np.abs(values))
    return np.copysign(np.ldexp(direction(8 * fractions) / 8, exponents), values)


@dataclass(frozen=True, eq=False)
class Scores:
    """A loss of each task, in the loss's own units."""

    loss: Loss
    losses: np.ndarray
    totals: np.ndarray  # The denominators, if the loss is a ratio.
    groups: np.ndarray
    kept: KeptOutcomes

    @classmethod
    def of_kept(cls, loss: Loss, kept: KeptOutcomes) -> "Scores":
        """Score the rows that were kept."""
        return cls(loss, loss(kept.outcomes), loss.totals(kept.outcomes), kept.groups, kept)

    @property
    def mean(self) -> float:
        """The loss over all tasks, with each group counting once. NaN if it is undefined."""
        total = group_mean(self.totals, self.groups)
        return group_mean(self.losses, self.groups) / total if total else np.nan


def score_predictions(
    source: PredictionSource, loss: Loss, groups: np.ndarray, n_labels: np.ndarray
) -> Scores:
    """Score every row of the source's tasks. ``groups`` and ``n_labels`` are those of each task."""
    (losses, totals), kept = measure_and_keep(source, [loss, loss.totals], groups, n_labels, seed=0)
    return Scores(loss, losses, totals, groups, kept)


def measure(source: PredictionSource, measures: Sequence[Measure]) -> np.ndarray:
    """Return each measure of each task, in an array of shape (measures, tasks)."""
    return np.hstack(source.map(partial(_measure_chunk, measures)))


def measure_and_keep(
    source: PredictionSource,
    measures: Sequence[Measure],
    groups: np.ndarray,
    n_labels: np.ndarray,
    seed: int,
    stopped: bool = False,
) -> tuple[np.ndarray, KeptOutcomes]:
    """Do what `measure` does, and in the same pass keep a sample of the rows.

    ``stopped`` says that a stopping rule set the number of groups, so that all must be kept.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    rng = np.random.default_rng(seed)
    allowances = _rows_to_keep(groups, n_labels, rng, stopped)
    seeds = rng.integers(2**63, size=len(groups), dtype=np.uint64)
    chunks = source.map(partial(_measure_and_keep_chunk, measures), allowances, seeds)

    measured, parts, sizes = zip(*chunks, strict=True)
    n_rows = np.concatenate(sizes)
    outcomes = join_outcomes(list(parts))
    kept_groups = np.unique(groups[allowances > 0], return_inverse=True)[1]
    is_whole = bool(n_rows.sum() == len(outcomes.truth))
    # The tasks that are kept of a group stand for its others too.
    stands_for = np.bincount(groups)[groups[allowances > 0]] / np.bincount(kept_groups)[kept_groups]
    row_counts = n_rows[allowances > 0] * stands_for
    return np.hstack(measured), KeptOutcomes(outcomes, kept_groups, is_whole, row_counts=row_counts)


def _measure_chunk(measures: Sequence[Measure], predicted: Predicted) -> np.ndarray:
    return np.array([of_tasks(predicted) for of_tasks in measures])


def _measure_and_keep_chunk(
    measures: Sequence[Measure], predicted: Predicted, allowances: np.ndarray, seeds: np.ndarray
) -> tuple[np.ndarray, Outcomes, np.ndarray]:
    measured = _measure_chunk(measures, predicted)
    outcomes = outcomes_of(predicted)
    if (allowances < outcomes.sizes).any():
        outcomes = outcomes.thinned(allowances, seeds)
    return measured, outcomes, predicted.sizes


def _rows_to_keep(
    groups: np.ndarray, n_labels: np.ndarray, rng: np.random.Generator, stopped: bool
) -> np.ndarray:
    """Return how many rows each task may keep.

    No count depends on another group's contents, so the groups stay independent.
    """
    tasks_per_group = np.bincount(groups)
    n_groups = len(tasks_per_group)
    n_kept_groups = n_groups if stopped else min(n_groups, MOST_GROUPS)
    rows_per_group = max(1, MOST_ROWS // n_kept_groups)

    # A kept task needs a row for each class, so a large group keeps only some of its tasks.
    most_labels = np.ones(n_groups, np.int64)
    np.maximum.at(most_labels, groups, n_labels)
    kept_per_group = np.clip(rows_per_group // most_labels, 1, tasks_per_group)

    is_kept_task = ranks_within(groups, rng.random(len(groups))) < kept_per_group[groups]
    is_kept_group = rng.permutation(n_groups) < n_kept_groups
    return np.where(
        is_kept_task & is_kept_group[groups], (rows_per_group // kept_per_group)[groups], 0
    )
