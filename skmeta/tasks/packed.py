"""Doc."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..data.containers import stack_rows
from ..data.fingerprints import hash_name, mix, segment_sums


@dataclass(frozen=True, eq=False)
class PackedTasks:
    """Tasks as runs of entries: a task's support, then its queries. An entry points at a row."""

    rows: Any
    # One per entry:
    index: np.ndarray
    codes: np.ndarray  # The label's place in the task's `labels`; -1 if it was not read.
    hashes: np.ndarray
    # One per task:
    n_support: np.ndarray
    n_query: np.ndarray
    n_classes: np.ndarray  # The first of a task's `labels`, which its support has.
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
        return self.n_support + self.n_query

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def support_hashes(self) -> np.ndarray:
        """A fingerprint of each support's rows, which seeds whatever is random about a task."""
        return segment_sums(self.hashes, self.starts, self.n_support)

    def fingerprints(self) -> np.ndarray:
        """Shape (tasks, 2): of the labelled support, and of all labelled rows, in any order."""
        names = [hash_name(name) for labels in self.labels for name in labels.tolist()]
        targets = np.array(names, np.uint64)[self.label_slots()]
        if self.numbers is not None:
            targets = mix((self.numbers + 0.0).view(np.uint64))  # Adding turns -0.0 into 0.0.
        hashes = mix(self.hashes + targets)
        parts = [segment_sums(hashes, self.starts, size) for size in (self.n_support, self.sizes)]
        return np.stack(parts, axis=1)

    def label_slots(self) -> np.ndarray:
        """For each entry, its label's place in all tasks' `labels` laid end to end."""
        counts = np.array([len(labels) for labels in self.labels])
        return np.repeat(np.cumsum(counts) - counts, self.sizes) + np.maximum(self.codes, 0)

    def entries(self, tasks: np.ndarray) -> np.ndarray:
        sizes = self.sizes[tasks]
        offsets = self.starts[tasks] - (np.cumsum(sizes) - sizes)
        return np.repeat(offsets, sizes) + np.arange(sizes.sum())

    def query_entries(self) -> np.ndarray:
        first_query = np.repeat(self.starts + self.n_support, self.sizes)
        return np.flatnonzero(np.arange(len(self.index)) >= first_query)

    def take(self, tasks: np.ndarray) -> "PackedTasks":
        parts = self.per_entry(self.entries(tasks))
        parts |= {name: getattr(self, name)[tasks] for name in _PER_TASK}
        return PackedTasks(self.rows, labels=[self.labels[i] for i in tasks], **parts)

    def compact(self) -> "PackedTasks":
        """The same tasks without the rows that none of them uses."""
        used, index = np.unique(self.index, return_inverse=True)
        if len(used) == self.rows.shape[0]:
            return self
        return replace(self, rows=self.rows[used], index=index)

    def per_entry(self, entries: np.ndarray | slice) -> dict[str, Any]:
        """The fields that hold a value for each entry, at these."""
        fields = {name: getattr(self, name) for name in _PER_ENTRY}
        return {name: values[entries] for name, values in fields.items() if values is not None}


_PER_ENTRY = ("index", "codes", "hashes", "numbers", "weights")


_PER_TASK = ("n_support", "n_query", "n_classes", "shuffled", "in_order")


def concatenate(packs: Sequence[PackedTasks]) -> PackedTasks:
    if len(packs) == 1:
        return packs[0]
    sources = list({id(pack.rows): pack.rows for pack in packs}.values())
    ends = np.cumsum([rows.shape[0] for rows in sources])
    offsets = {id(rows): end - rows.shape[0] for rows, end in zip(sources, ends, strict=True)}
    if any(pack.weights is not None for pack in packs):
        packs = [
            p if p.weights is not None else replace(p, weights=np.ones(len(p.index))) for p in packs
        ]
    names = [name for name in (*_PER_ENTRY, *_PER_TASK) if getattr(packs[0], name) is not None]
    parts = {name: np.concatenate([getattr(pack, name) for pack in packs]) for name in names}
    parts["index"] += np.repeat([offsets[id(p.rows)] for p in packs], [len(p.index) for p in packs])
    return PackedTasks(
        rows=sources[0] if len(sources) == 1 else stack_rows(sources),
        labels=[labels for pack in packs for labels in pack.labels],
        **parts,
    )


def longest_supports(packed: PackedTasks) -> np.ndarray:
    """A task with a split of its own can only give up support rows."""
    is_free = packed.shuffled | packed.in_order
    return np.where(is_free, packed.sizes - 1, packed.n_support)


def recut(
    packed: PackedTasks, n_support: np.ndarray, max_queries: int | None, rng: np.random.Generator
) -> PackedTasks:
    """The same tasks with supports of these sizes, up to `longest_supports`, and sampled queries.

    A support is a task's first rows if they are in order of time, and else a random choice.
    """
    task = np.repeat(np.arange(len(packed)), packed.sizes)
    place = np.arange(len(task)) - packed.starts[task]
    # Rows are shuffled within two parts: those that may be in the support, and the others.
    first_part = np.where(packed.in_order, n_support, packed.n_support)
    first_part[packed.shuffled] = 0
    order = np.argsort(2 * task + (place >= first_part[task]) + rng.random(len(task)))
    first_query = np.maximum(first_part, n_support)
    n_query = np.minimum(packed.sizes - first_query, max_queries or packed.sizes)
    as_query = place - first_query[task]
    entries = order[(place < n_support[task]) | ((as_query >= 0) & (as_query < n_query[task]))]
    return replace(
        packed,
        **packed.per_entry(entries),
        n_support=n_support,
        n_query=n_query,
        shuffled=np.zeros(len(packed), bool),
        in_order=np.zeros(len(packed), bool),
    )
