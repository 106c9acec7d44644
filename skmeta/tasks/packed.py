"""Tasks as a few flat arrays, from which batches are cut."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from .._sharing import cached_property
from ..data.containers import stack_rows
from ..data.fingerprints import hash_names, mix, segment_sums

_PER_ENTRY = ("index", "codes", "hashes", "numbers", "weights")
_PER_TASK = ("n_support", "n_query", "n_classes", "shuffled", "in_order")


@dataclass(frozen=True, eq=False)
class PackedTasks:
    """PackedTasks holds many tasks in flat arrays.

    Each task is a run of *entries*: first its support, then its queries. An entry points at one of
    the ``rows``, so tasks can share rows without copying them.
    """

    rows: Any  # An array or a CSR matrix.
    # One per entry:
    index: np.ndarray  # Its position in `rows`.
    codes: np.ndarray  # The label's place in the task's `labels`; -1 if it was not read.
    hashes: np.ndarray  # Of its row.
    # One per task:
    n_support: np.ndarray
    n_query: np.ndarray
    n_classes: np.ndarray  # How many of its `labels` are in its support. Those come first.
    labels: list[np.ndarray]
    shuffled: np.ndarray  # Any other split of the task's rows is as good as this one.
    in_order: np.ndarray  # Its rows are in order of time, so any first few are a support.
    # One per entry, if the targets are numbers. Every task then has the one label 0.
    numbers: np.ndarray | None = None
    weights: np.ndarray | None = None  # One per entry, if some rows count more than others.

    def __len__(self) -> int:
        return len(self.n_support)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of entries in each task."""
        return self.n_support + self.n_query

    @cached_property
    def starts(self) -> np.ndarray:
        """The position of each task's first entry."""
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def support_hashes(self) -> np.ndarray:
        """A fingerprint of each support's rows, which seeds whatever is random about a task."""
        return segment_sums(self.hashes, self.starts, self.n_support)

    def task_of_entry(self) -> np.ndarray:
        """Return the position of each entry's task."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def fingerprints(self) -> np.ndarray:
        """Return two hashes for each task: of its labelled support, and of all its labelled rows.

        The shape is (tasks, 2). The order of the rows does not count.
        """
        if self.numbers is None:
            all_labels = chain.from_iterable(labels.tolist() for labels in self.labels)
            targets = hash_names(all_labels)[self.label_slots()]
        else:
            targets = mix((self.numbers + 0.0).view(np.uint64))  # Adding turns -0.0 into 0.0.
        hashes = mix(self.hashes + targets)
        of_support = segment_sums(hashes, self.starts, self.n_support)
        of_task = segment_sums(hashes, self.starts, self.sizes)
        return np.stack([of_support, of_task], axis=1)

    def label_slots(self) -> np.ndarray:
        """Return each entry's label as a position in all tasks' `labels` laid end to end."""
        counts = np.array([len(labels) for labels in self.labels])
        return np.repeat(np.cumsum(counts) - counts, self.sizes) + np.maximum(self.codes, 0)

    def entries(self, tasks: np.ndarray) -> np.ndarray:
        """Return the positions of the entries of these tasks, task by task."""
        sizes = self.sizes[tasks]
        offsets = self.starts[tasks] - (np.cumsum(sizes) - sizes)
        return np.repeat(offsets, sizes) + np.arange(sizes.sum())

    def query_entries(self) -> np.ndarray:
        """Return the positions of all entries that are queries."""
        first_query = np.repeat(self.starts + self.n_support, self.sizes)
        return np.flatnonzero(np.arange(len(self.index)) >= first_query)

    def take(self, tasks: np.ndarray) -> "PackedTasks":
        """Return the tasks at these positions. They share ``rows`` with the others."""
        per_entry = self.per_entry(self.entries(tasks))
        per_task = {name: getattr(self, name)[tasks] for name in _PER_TASK}
        labels = [self.labels[i] for i in tasks]
        return PackedTasks(self.rows, labels=labels, **per_entry, **per_task)

    def compact(self) -> "PackedTasks":
        """Return the same tasks without the rows that none of them uses."""
        used, index = np.unique(self.index, return_inverse=True)
        if len(used) == self.rows.shape[0]:
            return self
        return replace(self, rows=self.rows[used], index=index)

    def per_entry(self, entries: np.ndarray | slice) -> dict[str, Any]:
        """Return, by name, the fields that have a value for each entry, at these entries."""
        fields = {name: getattr(self, name) for name in _PER_ENTRY}
        return {name: values[entries] for name, values in fields.items() if values is not None}


def concatenate(packs: Sequence[PackedTasks]) -> PackedTasks:
    """Join packs into one. Rows that several of them share, as a pool's, are kept once."""
    if len(packs) == 1:
        return packs[0]
    if any(pack.weights is not None for pack in packs):
        packs = [_with_weights(pack) for pack in packs]
    fields = {}
    for name in (*_PER_ENTRY, *_PER_TASK):
        if getattr(packs[0], name) is not None:
            fields[name] = np.concatenate([getattr(pack, name) for pack in packs])

    sources = []
    first_row_of: dict[int, int] = {}
    n_rows = 0
    for pack in packs:
        if id(pack.rows) not in first_row_of:
            first_row_of[id(pack.rows)] = n_rows
            n_rows += pack.rows.shape[0]
            sources.append(pack.rows)
    fields["index"] = np.concatenate([pack.index + first_row_of[id(pack.rows)] for pack in packs])
    return PackedTasks(
        rows=sources[0] if len(sources) == 1 else stack_rows(sources),
        labels=list(chain.from_iterable(pack.labels for pack in packs)),
        **fields,
    )


def _with_weights(pack: PackedTasks) -> PackedTasks:
    return replace(pack, weights=np.ones(len(pack.index))) if pack.weights is None else pack


def longest_supports(packed: PackedTasks) -> np.ndarray:
    """Return the largest support that `recut` can give each task.

    A task with a split of its own can only give up support rows.
    """
    is_free = packed.shuffled | packed.in_order
    return np.where(is_free, packed.sizes - 1, packed.n_support)


def recut(
    packed: PackedTasks, n_support: np.ndarray, max_queries: int | None, rng: np.random.Generator
) -> PackedTasks:
    """Return the same tasks with supports of these sizes, and with sampled queries.

    A support is a task's first rows if they are in order of time, and else a random choice. No size
    may exceed `longest_supports`.
    """
    task = packed.task_of_entry()
    rank = np.arange(len(task)) - packed.starts[task]  # Each entry's position within its task.

    # Each task is shuffled on either side of a boundary: before it lie the rows that may be in the
    # support. A task whose split is free has no boundary.
    boundary = np.where(packed.in_order, n_support, packed.n_support)
    boundary[packed.shuffled] = 0
    side = 2 * task + (rank >= boundary[task])
    # Each side of each task has its own integer, so a random fraction shuffles only within it.
    shuffled_entries = np.argsort(side + rng.random(len(task)))

    first_query = np.maximum(boundary, n_support)
    n_query = np.minimum(packed.sizes - first_query, max_queries or packed.sizes)
    is_support = rank < n_support[task]
    is_query = (rank >= first_query[task]) & (rank < (first_query + n_query)[task])
    return replace(
        packed,
        **packed.per_entry(shuffled_entries[is_support | is_query]),
        n_support=n_support,
        n_query=n_query,
        shuffled=np.zeros(len(packed), bool),
        in_order=np.zeros(len(packed), bool),
    )
