"""Padded batches of tasks: how they are cut, and what a base learner sees of them.

Tasks of similar size are batched together, so that padding and memory stay bounded.
"""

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
from .likelihoods import Likelihood, Outputs

PADDING = -2
UNKNOWN = -1  # A label that the head has no output for. It counts as an error.
VALUES_PER_BATCH = 2**24
_MOST_TASKS_PER_BATCH = 1024
_FREE_PADDING = 1024  # Padded rows that a batch may always have, however few its real rows.
MASKED_LOGIT = -1e30


class Stage(IntEnum):
    """How much of the network the rows of some packed tasks have already been through."""

    RAW = 0
    ENCODED = 1  # Through the body's leading frozen layers.
    FEATURES = 2  # Through the whole body.


@dataclass(frozen=True, eq=False)
class PaddedRows:
    """The supports, or the queries, of a batch. Each array has shape (tasks, rows)."""

    index: np.ndarray  # Positions in the batch's `rows`; `PADDING` past a task's end.
    labels: np.ndarray  # Outputs of the head, `UNKNOWN` or `PADDING`. For a number, 0.
    numbers: np.ndarray | None = None  # Standardised; 0 where there is none.
    weights: np.ndarray | None = None

    def take(self, tasks: slice | np.ndarray) -> "PaddedRows":
        """Return the rows of some of the tasks."""
        numbers = None if self.numbers is None else self.numbers[tasks]
        weights = None if self.weights is None else self.weights[tasks]
        return PaddedRows(self.index[tasks], self.labels[tasks], numbers, weights)


@dataclass(frozen=True, eq=False)
class Batch:
    """A Batch holds tasks whose supports, and whose queries, are padded to equal lengths."""

    rows: Any  # The array or sparse matrix that `support.index` and `query.index` point into.
    stage: Stage
    tasks: np.ndarray  # Positions among the packed tasks that the batch was cut from.
    support: PaddedRows
    query: PaddedRows
    n_classes: np.ndarray  # (tasks,)
    seeds: np.ndarray  # (tasks,)

    def take(self, tasks: slice | np.ndarray) -> "Batch":
        """Return a batch of some of the tasks."""
        return replace(
            self,
            tasks=self.tasks[tasks],
            support=self.support.take(tasks),
            query=self.query.take(tasks),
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
    """Yield the packed tasks in batches, each of tasks of similar size.

    ``costs`` are the numbers of values that a batch holds for each row and for each task.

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
            n_classes = _renumber_by_support(support.labels, query.labels)
        else:
            for labels in (support.labels, query.labels):
                labels[labels >= n_classes[0]] = UNKNOWN
        yield Batch(packed.rows, stage, tasks, support, query, n_classes, seeds[tasks])


def _renumber_by_support(support: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Number each support's classes from 0, in place, and return how many each task has.

    A query's label that its support lacks becomes `UNKNOWN`.
    """
    tasks = np.arange(len(support))[:, None]
    n_labels = max(support.max(), query.max(initial=0)) + 1
    # Two spare columns at the end are where the negative codes land.
    is_present = np.zeros((len(support), n_labels + 2), dtype=bool)
    is_present[tasks, support] = True
    new_labels = np.where(is_present, is_present.cumsum(1) - 1, UNKNOWN)
    new_labels[:, PADDING] = PADDING
    new_labels[:, UNKNOWN] = UNKNOWN
    support[:] = new_labels[tasks, support]
    query[:] = new_labels[tasks, query]
    return is_present[:, :-2].sum(1)


def _reshuffled(packed: PackedTasks, seeds: np.ndarray) -> np.ndarray:
    """Return the packed entries in a random order within each task.

    A row changes between support and queries only if its task's split was arbitrary.
    """
    task = packed.task_of_entry()
    position = np.arange(len(task)) - packed.starts[task]
    stays_query = (position >= packed.n_support[task]) & ~packed.shuffled[task]
    section = 2 * task + stays_query
    random_keys = (mix(seeds[task] + position.astype(np.uint64)) >> np.uint64(32)).astype(np.int64)
    return np.argsort((section << 32) + random_keys, kind="stable")


def _padded(
    packed: PackedTasks,
    entries: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    least_width: int,
) -> PaddedRows:
    """Return ``sizes`` entries from each of the ``starts``, padded to the longest."""
    offsets = np.arange(max(least_width, sizes.max()))
    chosen = entries.take(starts[:, None] + offsets, mode="clip")
    is_padding = offsets >= sizes[:, None]
    index = np.where(is_padding, PADDING, packed.index[chosen])
    labels = np.where(is_padding, PADDING, packed.codes[chosen].astype(np.int64))
    numbers = None if packed.numbers is None else np.where(labels < 0, 0.0, packed.numbers[chosen])
    weights = None if packed.weights is None else packed.weights[chosen]
    return PaddedRows(index, labels, numbers, weights)


def _similar_sizes(
    n_support: np.ndarray, n_query: np.ndarray, row_cost: int, task_cost: int
) -> Iterator[np.ndarray]:
    """Yield runs of tasks, largest first, that fit in memory and are at most about half padding."""
    remaining = np.argsort(-(n_support + n_query), kind="stable")
    while len(remaining):
        candidates = remaining[:_MOST_TASKS_PER_BATCH]
        supports = n_support[candidates]
        queries = n_query[candidates]
        # Entry i of these arrays describes a batch of the first i + 1 candidates.
        n_tasks = np.arange(1, len(candidates) + 1)
        n_rows = n_tasks * (np.maximum.accumulate(supports) + np.maximum.accumulate(queries))
        fits = n_rows <= 2 * np.cumsum(supports + queries) + _FREE_PADDING
        fits &= n_rows * row_cost + n_tasks * task_cost <= VALUES_PER_BATCH
        size = len(candidates) if fits.all() else max(1, int(fits.argmin()))
        yield remaining[:size]
        remaining = remaining[size:]


def rows_as_tensor(rows: Any, index: np.ndarray, device: torch.device) -> Tensor:
    """Return the indexed rows of an array or sparse matrix as a dense tensor on the device."""
    if isinstance(rows, Tensor):  # A captured step has them there already, in the order of use.
        return rows[index[0] : index[-1] + 1]
    if issparse(rows):
        values = rows[index].toarray()
    elif rows.flags.c_contiguous:
        values = rows.take(index, axis=0)
    else:  # `take` would first copy all rows, such as those of a frame, at every call.
        values = np.ascontiguousarray(rows[index])
    if values.dtype.kind == "u" and values.dtype.itemsize > 1:
        values = values.astype(np.int64)
    return torch.from_numpy(values).to(device)


def targets_of(rows: PaddedRows, labels: Tensor, n_outputs: int, like: Tensor) -> Tensor:
    """Return targets (tasks, rows, outputs): one-hot or a number, and zero where there is none.

    ``labels`` are those of the rows, on the device, so that they travel there only once.
    """
    if rows.numbers is not None:
        return torch.as_tensor(rows.numbers[..., None]).to(like)
    return (labels[..., None] == torch.arange(n_outputs, device=like.device)).to(like)


@dataclass(frozen=True, eq=False)
class Support:
    """A Support holds a batch's labelled rows as tensors, ready for a base learner."""

    inputs: Tensor  # (tasks, rows, ...): features, or encoded rows if the body adapts.
    targets: Tensor  # (tasks, rows, outputs)
    class_mask: Tensor | None  # (tasks, 1, outputs): added to logits, to hide padded classes.
    seeds: np.ndarray  # (tasks,)
    labels: np.ndarray  # (tasks, rows)
    is_labelled: Tensor  # (tasks, rows, 1): 1 where there is a target.
    row_weights: Tensor  # (tasks, rows, 1): 1 / size where there is a target.
    sizes: Tensor  # (tasks,)
    sample_weights: Tensor | None = None  # (tasks, rows, 1): the user's.

    @classmethod
    def of(cls, batch: Batch, inputs: Tensor, like: Tensor) -> "Support":
        """Return the supports of a batch, with the dtype and device of ``like``."""
        rows = batch.support
        n_outputs = int(batch.n_classes.max())
        is_padded_class = np.arange(n_outputs) >= batch.n_classes[:, None, None]
        class_mask = None
        if is_padded_class.any():
            class_mask = torch.from_numpy(is_padded_class).to(like) * MASKED_LOGIT
        labels = torch.as_tensor(rows.labels).to(like.device)
        targets = targets_of(rows, labels, n_outputs, like)
        is_labelled, row_weights, sizes = _count_rows(labels, like)
        sample_weights = None
        if rows.weights is not None:
            sample_weights = torch.as_tensor(rows.weights[..., None]).to(like)
        return cls(
            inputs=inputs,
            targets=targets,
            class_mask=class_mask,
            seeds=batch.seeds,
            labels=rows.labels,
            is_labelled=is_labelled,
            row_weights=row_weights,
            sizes=sizes,
            sample_weights=sample_weights,
        )

    def only(self, kept: np.ndarray) -> "Support":
        """Return the same tasks, with every row that is not ``kept`` turned into padding."""
        labels = np.where(kept, self.labels, PADDING)
        on_device = torch.from_numpy(labels).to(self.targets.device)
        is_labelled, row_weights, sizes = _count_rows(on_device, self.targets)
        return replace(
            self,
            targets=self.targets * is_labelled,
            labels=labels,
            is_labelled=is_labelled,
            row_weights=row_weights,
            sizes=sizes,
        )

    def detached(self) -> "Support":
        """Return this support with no gradient through its inputs."""
        return replace(self, inputs=self.inputs.detach())

    def masked(self, logits: Tensor) -> Tensor:
        """Return the logits with each task's padded classes hidden."""
        return logits if self.class_mask is None else logits + self.class_mask

    def masked_outputs(self, outputs: Outputs) -> Outputs:
        """Return the outputs with each task's padded classes hidden."""
        return replace(outputs, values=self.masked(outputs.values))

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean over each task's labelled rows, keeping that axis."""
        total = self.row_weights.sum(1, keepdim=True).clamp_min(1e-12)
        return (values * self.row_weights).sum(1, keepdim=True) / total

    def loss(self, likelihood: Likelihood, outputs: Tensor) -> Tensor:
        """Return each task's mean loss, given outputs of shape (tasks, rows, outputs)."""
        losses = likelihood.losses(self.masked(outputs).mT.contiguous(), self.targets.mT, dim=1)
        return (losses * self.row_weights.squeeze(2)).sum(1)


def _count_rows(labels: Tensor, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a support's ``is_labelled``, ``row_weights`` and ``sizes``."""
    is_labelled = (labels[..., None] >= 0).to(like)
    sizes = (labels != PADDING).sum(1).to(like)
    return is_labelled, is_labelled / sizes.clamp_min(1)[:, None, None], sizes
