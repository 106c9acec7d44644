"""Padded, masked batches of tasks, cut so that padding and memory stay bounded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from torch import Tensor

from ..data.fingerprints import mix
from ..tasks.packed import PackedTasks

PADDING = -2
UNKNOWN = -1  # A label that the head has no output for. It counts as an error.
VALUES_PER_BATCH = 2**24


class Stage(IntEnum):
    """How much of the network a pack's rows have been through."""

    RAW = 0
    ENCODED = 1
    FEATURES = 2


@dataclass(frozen=True, eq=False)
class Rows:
    """The supports, or the queries, of a batch. Each array has shape (tasks, rows)."""

    index: np.ndarray  # `PADDING` past a task's end.
    labels: np.ndarray  # Outputs of the head, `UNKNOWN` or `PADDING`. For a number, 0.
    numbers: np.ndarray | None = None  # Standardised; 0 where there is none.
    weights: np.ndarray | None = None

    def part(self, tasks: slice | np.ndarray) -> "Rows":
        return Rows(**{k: v[tasks] for k, v in vars(self).items() if v is not None})


@dataclass(frozen=True, eq=False)
class Batch:
    rows: Any
    stage: Stage
    tasks: np.ndarray  # Places in the pack that the batch was cut from.
    support: Rows
    query: Rows
    n_classes: np.ndarray
    seeds: np.ndarray

    def part(self, tasks: slice | np.ndarray) -> "Batch":
        return replace(
            self,
            tasks=self.tasks[tasks],
            support=self.support.part(tasks),
            query=self.query.part(tasks),
            n_classes=self.n_classes[tasks],
            seeds=self.seeds[tasks],
        )


def cut_batches(
    packed: PackedTasks,
    stage: Stage,
    costs: tuple[int, int],
    per_task_labels: bool,
    training_seed: int | None = None,
    max_queries: int | None = None,
) -> Iterator[Batch]:
    """Batches of tasks of similar size. The costs are values held per row and per task.

    In training, tasks whose split was arbitrary are split anew, and ``max_queries`` are sampled.
    A task's randomness never depends on the others, so the work can be shared out in any way.
    """
    n_query = packed.n_query
    entries = np.arange(len(packed.index))
    seeds = packed.support_hashes
    if training_seed is not None:
        n_query = np.minimum(n_query, max_queries or n_query)
        seeds = mix(seeds + np.uint64(training_seed))
        if packed.shuffled.any() or (n_query < packed.n_query).any():
            entries = _reshuffled(packed, seeds)
    for tasks in _similar_sizes(packed.n_support, n_query, *costs):
        starts = packed.starts[tasks]
        n_support = packed.n_support[tasks]
        support = _padded(packed, entries, starts, n_support, least_width=1)
        query = _padded(packed, entries, starts + n_support, n_query[tasks], least_width=0)
        n_classes = packed.n_classes[tasks]
        if per_task_labels:
            labels, n_classes = _classes_of_support(support.labels, query.labels)
            support.labels[:], query.labels[:] = labels
        else:
            for labels_of_part in (support.labels, query.labels):
                labels_of_part[labels_of_part >= n_classes[0]] = UNKNOWN
        yield Batch(packed.rows, stage, tasks, support, query, n_classes, seeds[tasks])


def _classes_of_support(
    support: np.ndarray, query: np.ndarray
) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """Number each support's classes from 0. Any other label is unknown."""
    tasks = np.arange(len(support))[:, None]
    # Two spare columns at the end are where the negative codes land.
    present = np.zeros((len(support), max(support.max(), query.max(initial=0)) + 3), dtype=bool)
    present[tasks, support] = True
    numbers = np.where(present, present.cumsum(1) - 1, UNKNOWN)
    numbers[:, PADDING], numbers[:, UNKNOWN] = PADDING, UNKNOWN
    return (numbers[tasks, support], numbers[tasks, query]), present[:, :-2].sum(1)


def _reshuffled(packed: PackedTasks, seeds: np.ndarray) -> np.ndarray:
    task = np.repeat(np.arange(len(packed)), packed.sizes)
    place = np.arange(len(task)) - packed.starts[task]
    stays_query = (place >= packed.n_support[task]) & ~packed.shuffled[task]
    keys = (mix(seeds[task] + place.astype(np.uint64)) >> np.uint64(32)).astype(np.int64)
    return np.argsort(((2 * task + stays_query) << 32) + keys, kind="stable")


def _padded(
    packed: PackedTasks,
    entries: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    least_width: int,
) -> Rows:
    steps = np.arange(max(least_width, sizes.max()))
    chosen = entries.take(starts[:, None] + steps, mode="clip")
    is_padding = steps >= sizes[:, None]
    index = np.where(is_padding, PADDING, packed.index[chosen])
    labels = np.where(is_padding, PADDING, packed.codes[chosen].astype(np.int64))
    numbers = None if packed.numbers is None else np.where(labels < 0, 0.0, packed.numbers[chosen])
    return Rows(index, labels, numbers, None if packed.weights is None else packed.weights[chosen])


def _similar_sizes(
    n_support: np.ndarray, n_query: np.ndarray, row_cost: int, task_cost: int
) -> Iterator[np.ndarray]:
    """Runs of tasks, largest first, in which padding is less than the real rows plus a little."""
    order = np.argsort(-(n_support + n_query), kind="stable")
    while len(order):
        m, n = n_support[order[:1024]], n_query[order[:1024]]
        counts = np.arange(1, len(m) + 1)
        padded = counts * (np.maximum.accumulate(m) + np.maximum.accumulate(n))
        fits = padded <= 2 * np.cumsum(m + n) + 1024
        fits &= padded * row_cost + counts * task_cost <= VALUES_PER_BATCH
        size = len(m) if fits.all() else max(1, int(fits.argmin()))
        yield order[:size]
        order = order[size:]


def rows_as_tensor(rows: Any, index: np.ndarray, device: torch.device) -> Tensor:
    values = rows[index].toarray() if issparse(rows) else rows.take(index, axis=0)
    if values.dtype.kind == "u" and values.dtype.itemsize > 1:
        values = values.astype(np.int64)
    return torch.from_numpy(values).to(device)
