"""Checking tasks, and packing them into a few flat arrays that batches are cut from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal

import numpy as np
from scipy.sparse import issparse

from .hashing import hash_name, hash_rows, mix, segment_sums
from .labels import join_labels, number_labels, read_labels
from .pools import Pool, deck_of
from .rows import RowFormat, count_rows, first_non_finite_row, stack_rows
from .splitting import blind_order, support_count
from .task import Task

# "score" needs labelled queries, "predict" never reads their labels, and "support" does not
# split a pair unless told how, and needs no queries.
Purpose = Literal["score", "predict", "support"]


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
    shuffled: np.ndarray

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
        hashes = mix(self.hashes + np.array(names, np.uint64)[self.label_slots()])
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

    def take(self, tasks: np.ndarray) -> "PackedTasks":
        entries = self.entries(tasks)
        parts = {name: getattr(self, name)[entries] for name in _PER_ENTRY}
        parts |= {name: getattr(self, name)[tasks] for name in _PER_TASK}
        return PackedTasks(self.rows, labels=[self.labels[i] for i in tasks], **parts)

    def compact(self) -> "PackedTasks":
        """The same tasks without the rows that none of them uses."""
        used, index = np.unique(self.index, return_inverse=True)
        if len(used) == self.rows.shape[0]:
            return self
        return replace(self, rows=self.rows[used], index=index)


_PER_ENTRY = ("index", "codes", "hashes")
_PER_TASK = ("n_support", "n_query", "n_classes", "shuffled")


def concatenate(packs: Sequence[PackedTasks]) -> PackedTasks:
    if len(packs) == 1:
        return packs[0]
    sources = list({id(pack.rows): pack.rows for pack in packs}.values())
    ends = np.cumsum([rows.shape[0] for rows in sources])
    offsets = {id(rows): end - rows.shape[0] for rows, end in zip(sources, ends, strict=True)}
    parts = {
        name: np.concatenate([getattr(pack, name) for pack in packs])
        for name in ("codes", "hashes", *_PER_TASK)
    }
    return PackedTasks(
        rows=sources[0] if len(sources) == 1 else stack_rows(sources),
        index=np.concatenate([pack.index + offsets[id(pack.rows)] for pack in packs]),
        labels=[labels for pack in packs for labels in pack.labels],
        **parts,
    )


@contextmanager
def naming_task(position: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Task {position}: {error}") from None


@dataclass
class Packer:
    """Checks tasks and packs them. A pool is converted once, however many episodes use it."""

    row_format: RowFormat
    support_size: int | float | None
    purpose: Purpose
    _pools: dict[Pool, tuple[Any, np.ndarray]] = field(default_factory=dict)

    def pack(self, tasks: Sequence[Task], positions: Sequence[int]) -> PackedTasks:
        def pool_of(numbered: tuple[int, Task]) -> Pool | None:
            deck = deck_of(numbered[1])
            return deck.pool if deck else None

        runs = groupby(zip(positions, tasks, strict=True), key=pool_of)
        return concatenate([self._pack_run(list(run), pool) for pool, run in runs])

    def _pack_run(self, run: list[tuple[int, Task]], pool: Pool | None) -> PackedTasks:
        rows, hashes, parts = self._deal(run, pool) if pool else self._read(run)
        entries, codes, labels, sizes, shuffled = [], [], [], [], []
        for (position, task), (index, y, n_support) in zip(run, parts, strict=True):
            is_pair = n_support is None
            if n_support is None:
                with naming_task(position):
                    index, y, n_support = self._split_pair(index, y, hashes)
            distinct, n_classes, numbers = number_labels(y, n_support)
            codes += [numbers, np.full(len(index) - len(y), -1)]
            entries.append(index)
            labels.append(distinct)
            sizes.append((n_support, len(index) - n_support, n_classes))
            shuffled.append(is_pair or getattr(task, "shuffled", False))
        index = np.concatenate(entries)
        all_codes, (n_support, n_query, n_classes) = np.concatenate(codes), np.array(sizes).T
        return PackedTasks(
            rows,
            index,
            all_codes.astype(np.int32),
            hashes[index],
            n_support,
            n_query,
            n_classes,
            labels,
            np.array(shuffled),
        )

    def _deal(self, run: list[tuple[int, Any]], pool: Pool) -> tuple[Any, np.ndarray, list]:
        if pool not in self._pools:
            with naming_task(run[0][0]):
                rows = self.row_format.read(pool.X)
                if (bad := first_non_finite_row(rows)) is not None:
                    raise ValueError(f"row {bad} of its pool {_NOT_FINITE}")
            self._pools[pool] = rows, hash_rows(rows)
        parts = []
        for _, episode in run:
            support, query = episode.deck.deal(episode.number)
            index = np.concatenate([support, query])
            labelled = support if self.purpose == "predict" else index
            parts.append((index, pool.y[labelled], len(support)))
        return *self._pools[pool], parts

    def _read(self, run: list[tuple[int, Task]]) -> tuple[Any, np.ndarray, list]:
        arrays, parts, ends = [], [], [0]
        for position, task in run:
            with naming_task(position):
                task_arrays, y, n_support = self._read_task(task)
            arrays += task_arrays
            ends.append(ends[-1] + sum(array.shape[0] for array in task_arrays))
            parts.append((np.arange(ends[-2], ends[-1]), y, n_support))
        rows = stack_rows([array for array in arrays if array.shape[0]])
        if (bad := first_non_finite_row(rows)) is not None:
            raise ValueError(
                f"Task {run[np.searchsorted(ends, bad, 'right') - 1][0]}: X {_NOT_FINITE}"
            )
        return rows, hash_rows(rows), parts

    def _read_task(self, task: Task) -> tuple[list[Any], np.ndarray, int | None]:
        """The task's row arrays, the labels to use, and the support's size (None for a pair)."""
        n_support = count_rows(task.X_support)
        if n_support == 0:
            raise ValueError("its support is empty. Give it at least one labelled row.")
        support = self.row_format.read(task.X_support)
        y = read_labels(task.y_support, n_support, "y" if task.X_query is None else "y_support")
        if task.X_query is None:
            if self.purpose != "predict" and task.y_query is not None:
                raise ValueError("it has y_query but no X_query. Give both, or neither.")
            return [support], y, None
        query = self.row_format.read(task.X_query)
        if query.shape[0] == 0 and self.purpose == "score":
            raise ValueError("it has no query rows to score. Give it some, or pass an (X, y) pair.")
        if query.shape[0] and self.purpose != "predict":
            y = join_labels([y, read_labels(task.y_query, query.shape[0], "y_query")])
        return [support, query], y, n_support

    def _split_pair(
        self, index: np.ndarray, y: np.ndarray, hashes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, int]:
        if self.purpose == "support" and self.support_size is None:
            return index, y, len(index)
        count, order = support_count(len(index), self.support_size), blind_order(hashes[index])
        if self.purpose == "predict":
            support = order[:count]
            return np.append(index[support], index), np.append(y[support], y), len(support)
        needed = count + (self.purpose == "score")
        if len(index) < needed:
            raise ValueError(
                f"it has {len(index)} rows, but support_size={self.support_size} needs at least "
                f"{needed}. Lower support_size, or leave the task out."
            )
        return index[order], y[order], count


_NOT_FINITE = (
    "contains NaN or infinity (or a value too large for the network's floats). Remove such "
    "values, or put an imputer in front with skmeta.make_task_pipeline."
)


def size_in_bytes(rows: Any) -> int:
    return int(rows.data.nbytes + rows.indices.nbytes if issparse(rows) else rows.nbytes)
