"""Padded, masked batches of tasks, cut so that padding and memory stay bounded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from torch import Tensor

from ..tasks.hashing import mix
from ..tasks.packing import PackedTasks

PADDING = -2
UNKNOWN = -1  # A label that the head has no output for. It counts as an error.
VALUES_PER_BATCH = 2**24
_MASKED_LOGIT = -1e30


class Stage(IntEnum):
    """How much of the network a pack's rows have been through."""

    RAW = 0
    ENCODED = 1
    FEATURES = 2


@dataclass(frozen=True, eq=False)
class Batch:
    """Indices and labels have shape (tasks, rows). Both hold `PADDING` past a task's end."""

    rows: Any
    stage: Stage
    tasks: np.ndarray  # Places in the pack that the batch was cut from.
    support_index: np.ndarray
    support_labels: np.ndarray
    query_index: np.ndarray
    query_labels: np.ndarray
    n_classes: np.ndarray
    seeds: np.ndarray

    def part(self, tasks: slice) -> "Batch":
        per_task = {
            name: value for name, value in vars(self).items() if name not in ("rows", "stage")
        }
        return replace(self, **{name: value[tasks] for name, value in per_task.items()})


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
    n_query, entries, seeds = packed.n_query, np.arange(len(packed.index)), packed.support_hashes
    if training_seed is not None:
        n_query = np.minimum(n_query, max_queries or n_query)
        seeds = mix(seeds + np.uint64(training_seed))
        if packed.shuffled.any() or (n_query < packed.n_query).any():
            entries = _reshuffled(packed, seeds)
    for tasks in _similar_sizes(packed.n_support, n_query, *costs):
        starts, n_support = packed.starts[tasks], packed.n_support[tasks]
        support = _padded(packed, entries, starts, n_support)
        query = _padded(packed, entries, starts + n_support, n_query[tasks])
        labels, n_classes = (support[1], query[1]), packed.n_classes[tasks]
        if per_task_labels:
            labels, n_classes = _classes_of_support(*labels)
        yield Batch(
            packed.rows,
            stage,
            tasks,
            support[0],
            labels[0],
            query[0],
            labels[1],
            n_classes,
            seeds[tasks],
        )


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
    packed: PackedTasks, entries: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    steps = np.arange(sizes.max())
    chosen = entries.take(starts[:, None] + steps, mode="clip")
    index, labels = packed.index[chosen], packed.codes[chosen].astype(np.int64)
    is_padding = steps >= sizes[:, None]
    index[is_padding] = labels[is_padding] = PADDING
    return index, labels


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


@dataclass(frozen=True, eq=False)
class Support:
    """What a base learner sees of a batch."""

    inputs: Tensor  # (tasks, rows, ...): features, or encoded rows if the body adapts.
    targets: Tensor  # (tasks, rows, classes): one-hot, and zero for padding and unknown labels.
    row_weights: Tensor  # (tasks, rows, 1): 1 / size where there is a target.
    sizes: Tensor  # (tasks,)
    class_mask: Tensor | None  # (tasks, 1, classes): added to logits, to hide padded classes.
    labels: np.ndarray
    seeds: np.ndarray

    @classmethod
    def of(cls, batch: Batch, inputs: Tensor, like: Tensor) -> "Support":
        classes = np.arange(batch.n_classes.max())
        is_padded = classes >= batch.n_classes[:, None, None]
        mask = torch.from_numpy(is_padded).to(like) * _MASKED_LOGIT if is_padded.any() else None
        targets = torch.from_numpy(batch.support_labels[..., None] == classes).to(like)
        sizes = torch.from_numpy((batch.support_labels != PADDING).sum(1)).to(like)
        weights = targets.sum(2, keepdim=True) / sizes[:, None, None]
        return cls(inputs, targets, weights, sizes, mask, batch.support_labels, batch.seeds)

    def only(self, kept: np.ndarray) -> "Support":
        """The same tasks with all other rows turned into padding."""
        labels = np.where(kept, self.labels, PADDING)
        targets = self.targets * torch.from_numpy(kept[..., None]).to(self.targets)
        sizes = torch.from_numpy((labels != PADDING).sum(1)).to(self.sizes)
        weights = targets.sum(2, keepdim=True) / sizes[:, None, None]
        return replace(self, targets=targets, row_weights=weights, sizes=sizes, labels=labels)

    def detached(self) -> "Support":
        return replace(self, inputs=self.inputs.detach())

    def masked(self, logits: Tensor) -> Tensor:
        return logits if self.class_mask is None else logits + self.class_mask

    def mean(self, values: Tensor) -> Tensor:
        """The mean over each task's labelled rows, keeping that axis."""
        total = self.row_weights.sum(1, keepdim=True).clamp_min(1e-12)
        return (values * self.row_weights).sum(1, keepdim=True) / total

    def loss(self, logits: Tensor) -> Tensor:
        """Each task's mean cross-entropy."""
        log_probabilities = self.masked(logits).mT.contiguous().log_softmax(1)
        return -(log_probabilities * (self.targets * self.row_weights).mT).sum((1, 2))
