"""Reading a list of tasks."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.sparse import issparse

from ..data.containers import count_rows, stack_rows, take_rows
from ..data.fingerprints import canonical_id, hash_rows
from ..data.labels import join_labels
from ..data.row_format import RowFormat, first_non_finite_row
from .packed import PackedTasks, concatenate
from .splitting import blind_order, salt_of, support_count
from .targets import Classes, Target
from .task import Pool, Task, as_task, deck_of, gather_rows, is_pair, peek, table_of

# "score" needs labelled queries, "predict" never reads their labels, and "support" does not
# split a pair unless told how, and needs no queries.
Purpose = Literal["score", "predict", "support"]


class _Part(NamedTuple):
    """One task, before it is packed."""

    index: np.ndarray  # type: ignore[assignment]
    y: np.ndarray  # Of the first entries; the others' targets are not read.
    n_support: int | None  # None for a pair that is not split yet.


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
    target: Target = field(default_factory=Classes)
    takes_empty_support: bool = False
    _pools: dict[Pool, tuple[Any, np.ndarray]] = field(default_factory=dict)

    def pack(self, tasks: Sequence[Task], positions: Sequence[int]) -> PackedTasks:
        def source_of(numbered: tuple[int, Task]) -> tuple[Pool | None, int]:
            deck = deck_of(numbered[1])
            return deck.pool if deck else None, id(table_of(numbered[1]))

        runs = groupby(zip(positions, tasks, strict=True), key=source_of)
        return concatenate([self._pack_run(list(run), pool) for (pool, _), run in runs])

    def _pack_run(self, run: list[tuple[int, Task]], pool: Pool | None) -> PackedTasks:
        rows, hashes, parts = self._deal(run, pool) if pool else self._read(run)
        weights = _row_weights(run, parts)
        is_pair = np.array([part.n_support is None for part in parts])
        for place in np.flatnonzero(is_pair):
            position, task = run[place]
            salt = salt_of(task, position) if self.row_format.split_by_group else 0
            with naming_task(position):
                parts[place] = self._split_pair(parts[place], hashes, salt)
        index = np.concatenate([part.index for part in parts])
        sizes = np.array([len(part.index) for part in parts])
        n_support = np.array([part.n_support for part in parts])
        return PackedTasks(
            rows=rows,
            index=index,
            hashes=hashes[index],
            n_support=n_support,
            n_query=sizes - n_support,
            shuffled=is_pair | [getattr(task, "shuffled", False) for _, task in run],
            in_order=np.array([getattr(task, "in_order", False) for _, task in run]),
            weights=None if weights is None else weights[index],
            **self.target.pack([part.y for part in parts], n_support, sizes),
        )

    def _deal(self, run: list[tuple[int, Any]], pool: Pool) -> tuple[Any, np.ndarray, list[_Part]]:
        if pool not in self._pools:
            with naming_task(run[0][0]):
                rows = self.row_format.read(pool.X)
                self.target.read(pool.y, len(pool.y), "its pool's y")
                if (bad := first_non_finite_row(rows)) is not None:
                    raise ValueError(f"row {bad} of its pool {NOT_FINITE}")
            self._pools[pool] = rows, hash_rows(rows)
        parts = []
        for _, episode in run:
            support, query = episode.deck.deal(episode.number)
            index = np.concatenate([support, query])
            labelled = support if self.purpose == "predict" else index
            parts.append(_Part(index, pool.y[labelled], len(support)))
        return *self._pools[pool], parts

    def _read(self, run: list[tuple[int, Task]]) -> tuple[Any, np.ndarray, list[_Part]]:
        if table_of(run[0][1]) is not None:
            with suppress(ValueError):  # Met again below, where its task is named.
                return self._read_together([task for _, task in run])
        arrays, parts, ends = [], [], [0]
        for position, task in run:
            with naming_task(position):
                task_arrays, y, n_support = self._read_task(task)
            arrays += task_arrays
            ends.append(ends[-1] + sum(array.shape[0] for array in task_arrays))
            parts.append(_Part(np.arange(ends[-2], ends[-1]), y, n_support))
        rows = stack_rows([array for array in arrays if array.shape[0]])
        if (bad := first_non_finite_row(rows)) is not None:
            raise ValueError(
                f"Task {run[np.searchsorted(ends, bad, 'right') - 1][0]}: X {NOT_FINITE}"
            )
        return rows, hash_rows(rows), parts

    def _read_together(self, tasks: list[Task]) -> tuple[Any, np.ndarray, list[_Part]]:
        """Tasks of one table."""
        table, sizes = gather_rows(tasks)
        rows = self.row_format.read(table)
        if first_non_finite_row(rows) is not None or not sizes[:, 0].all():
            raise ValueError("One of the tasks needs a closer look.")
        parts = []
        start = 0
        for task, (n_support, n_query) in zip(tasks, sizes.tolist(), strict=True):
            y = self.target.read(task.y_support, n_support)
            if self.purpose != "predict" and (n_query or task.y_query is not None):
                y = join_labels([y, self.target.read(task.y_query, n_query)])
            index = np.arange(start, start + n_support + n_query)
            parts.append(_Part(index, y, n_support if n_query else None))
            start += len(index)
        return rows, hash_rows(rows), parts

    def _read_task(self, task: Task) -> tuple[list[Any], np.ndarray, int | None]:
        """The task's row arrays, the labels to use, and the support's size (None for a pair)."""
        n_support = count_rows(task.X_support)
        has_queries = task.X_query is not None and count_rows(task.X_query) > 0
        if n_support == 0 and not (self.takes_empty_support and has_queries):
            raise ValueError(EMPTY_SUPPORT)
        support = self.row_format.read(task.X_support)
        name = "y" if task.X_query is None else "y_support"
        y = self.target.read(task.y_support, n_support, name)
        if task.X_query is None:
            if self.purpose != "predict" and task.y_query is not None:
                raise ValueError("it has y_query but no X_query. Give both, or neither.")
            return [support], y, None
        query = self.row_format.read(task.X_query)
        if not has_queries and self.purpose == "score":
            raise ValueError("it has no query rows to score. Give it some, or pass an (X, y) pair.")
        if has_queries and self.purpose != "predict":
            y = join_labels([y, self.target.read(task.y_query, query.shape[0], "y_query")])
        return [support, query], y, n_support

    def _split_pair(self, pair: _Part, hashes: np.ndarray, salt: int) -> _Part:
        index, y, _ = pair
        if self.purpose == "support" and self.support_size is None:
            return _Part(index, y, len(index))
        count = support_count(len(index), self.support_size)
        order = blind_order(hashes[index], salt)
        if self.purpose == "predict":
            support = order[:count]
            return _Part(np.append(index[support], index), np.append(y[support], y), len(support))
        needed = count + (self.purpose == "score")
        if len(index) < needed:
            raise ValueError(
                f"it has {len(index)} rows, but support_size={self.support_size} needs at least "
                f"{needed}. Lower support_size, or leave the task out."
            )
        return _Part(index[order], y[order], count)


def _row_weights(run: list[tuple[int, Task]], parts: list[_Part]) -> np.ndarray | None:
    """For the rows of a run's tasks, which lie end to end. None if no task has weights."""
    given = [getattr(task, "weights", None) for _, task in run]
    if all(own is None for own in given):
        return None
    weights = np.ones(sum(len(part.index) for part in parts))
    for (position, _), part, own in zip(run, parts, given, strict=True):
        if own is None:
            continue
        if np.shape(own) != part.index.shape or not np.all((own >= 0) & np.isfinite(own)):
            raise ValueError(
                f"Task {position}: it needs {len(part.index)} finite, non-negative weights, one "
                "for each row."
            )
        weights[part.index] = own
    return weights


EMPTY_SUPPORT = (
    "its support is empty. Give it at least one labelled row, or use base_learner='bayes' with "
    "shared labels."
)
NOT_FINITE = (
    "contains NaN or infinity (or NaT, a masked cell, or a value too large for the network's "
    "floats). Remove such values, or put an imputer in front with skmeta.make_task_pipeline."
)


def size_in_bytes(rows: Any) -> int:
    return int(rows.data.nbytes + rows.indices.nbytes if issparse(rows) else rows.nbytes)


# How much packed data is kept. A lazy sequence exists to keep rows out of memory, and so do
# episodes, whose entries take 20 bytes each once they are dealt.
_KEPT_BYTES_OF_LIST, _KEPT_BYTES_IF_LAZY = 2**31, 2**25
_KEPT_ENTRIES = 2**23
_MAX_TASK_VALUES = 2**30
_CHUNK_TASKS = 512
_CHUNK_VALUES = 2**21

Observer = Callable[[list[Task], PackedTasks], None]


def read_chunks(tasks: Any, packer: Packer) -> Iterator[tuple[list[Task], PackedTasks]]:
    """Check and pack all tasks, in order, a bounded amount at a time."""
    width = int(np.prod(packer.row_format.shape))
    chunk: list[Task] = []
    values = 0
    for position in range(len(tasks)):
        task = as_task(tasks[position], position)
        chunk.append(task)
        if deck_of(task) is None:
            with naming_task(position):
                values += _count_values(task, width)
        if len(chunk) == _CHUNK_TASKS or values >= _CHUNK_VALUES or position == len(tasks) - 1:
            yield chunk, packer.pack(chunk, range(position + 1 - len(chunk), position + 1))
            chunk, values = [], 0


def _count_values(task: Any, width: int) -> int:
    if (table := table_of(task)) is not None:
        start, middle, end = task.span
        n_support = middle - start
        is_sparse = hasattr(type(table), "nnz")
        count = table.indptr[end] - table.indptr[start] if is_sparse else (end - start) * width
    else:
        n_support = count_rows(task.X_support)
        parts = [X for X in (task.X_support, task.X_query) if X is not None]
        count = sum(getattr(X, "nnz", count_rows(X) * width) for X in parts)
    if max(count, n_support * width) > _MAX_TASK_VALUES:
        raise ValueError(
            f"it has more than {_MAX_TASK_VALUES:,} values. Use fewer rows or features, or split "
            "it into tasks of one group."
        )
    return int(count)


class TaskStore:
    """Serves packed tasks by position. Creating it checks every task."""

    packed: PackedTasks | None
    copied_width = 1  # Values that fetching one row copies; episodes only point into their pool.

    def __init__(self, tasks: Any, packer: Packer, observe: Observer) -> None:
        self._tasks = tasks
        self._packer = packer
        is_list = isinstance(tasks, list | tuple | np.ndarray)
        budget = _KEPT_BYTES_OF_LIST if is_list else _KEPT_BYTES_IF_LAZY
        kept: list[PackedTasks] = []
        row_bytes = entries = 0
        self.labels: set[Any] = set()  # Those read, if the head has labels to compare them with.
        for chunk, packed in read_chunks(tasks, self._packer):
            observe(chunk, packed)
            if getattr(packer.target, "labels", None) is not None:
                self.labels.update(*(labels.tolist() for labels in packed.labels))
            row_bytes += 0 if deck_of(chunk[0]) else size_in_bytes(packed.rows)
            entries += len(packed.index)
            kept = [*kept, packed] if row_bytes <= budget and entries <= _KEPT_ENTRIES else []
            if not all(map(deck_of, chunk)):
                self.copied_width = int(np.prod(packer.row_format.shape))
        self.packed = concatenate(kept) if kept else None

    @classmethod
    def holding(cls, packed: PackedTasks) -> "TaskStore":
        store = object.__new__(cls)
        store.packed = packed
        store.labels = set()
        return store

    def take(self, positions: np.ndarray) -> PackedTasks:
        if self.packed is not None:
            return self.packed.take(positions)
        places = positions.tolist()
        return self._packer.pack([as_task(self._tasks[i], i) for i in places], places)


_TASKS = 16


_ROWS = 64


_FAR = 2**12  # Spreads from zero. There, float32 still cuts a spread into 2,048 steps or more.


_LOST = 2**20


_LARGE = 2**16


def refine_format(row_format: RowFormat, tasks: Any, centres: bool | None) -> RowFormat:
    """Add what ``tasks`` need of offsets and varied splits.

    ``centres``: the model subtracts each column's mean, learned from the prior's tasks. An offset
    then cancels, so it may come from any task without telling the model anything. None: the
    rows go to no network, and are read only to be told apart.
    """
    is_table = len(row_format.shape) == 1
    if not is_table and not is_pair(as_task(tasks[0], 0)):
        return row_format
    sample = _some_tasks(tasks)
    with suppress(ValueError, TypeError):  # Reported when all tasks are read, by position.
        if is_table:
            # A single group is certified, and leaves the prior nothing to learn a mean from.
            groups = {canonical_id(task.group) for task in sample}
            is_alone = len(sample) == 1 or (len(groups) == 1 and None not in groups)
            may_shift = centres is None or (centres and not is_alone)
            row_format = _with_offsets(row_format, sample, may_shift)
        return replace(row_format, split_by_group=_pairs_share_features(row_format, sample))
    return row_format


def _some_tasks(tasks: Any) -> list[Task]:
    positions = np.unique(np.linspace(0, len(tasks) - 1, _TASKS).astype(int)).tolist()
    return [peek(as_task(tasks[position], position)) for position in positions]


def _with_offsets(row_format: RowFormat, sample: list[Task], centres: bool) -> RowFormat:
    if row_format.dtype == "float64" or hasattr(sample[0].X_support, "nnz"):
        return row_format
    count = slice(0, -(-_ROWS // len(sample)))
    parts = [row_format.numbers(take_rows(task.X_support, count)) for task in sample]
    if any(hasattr(part, "nnz") for part in parts):
        return row_format
    rows = np.concatenate(parts)
    if rows.dtype.itemsize < 4 or rows.dtype == np.float32 or len(rows) == 0:
        return row_format
    if not np.isfinite(rows).all():
        return row_format
    low, middle, high = np.quantile(rows, [0.1, 0.5, 0.9], axis=0)
    size = np.abs(middle)
    spread = high - low
    if not centres:
        _warn_of_rounding(row_format, (spread > 0) & (size > _LOST * spread))
        return row_format
    is_far = np.where(spread > 0, size > _FAR * spread, size > _LARGE)
    if not is_far.any():
        return row_format
    return replace(row_format, offsets=tuple(np.where(is_far, middle, 0.0).tolist()))


def _warn_of_rounding(row_format: RowFormat, is_lost: np.ndarray) -> None:
    names = row_format.columns or row_format.other_names or range(len(is_lost))
    if lost := [names[place] for place in np.flatnonzero(is_lost)[:10]]:
        warnings.warn(
            f"Columns {lost} vary so little beside their size that the network's float32 rounds "
            "the differences away. Subtract a constant, or put a StandardScaler in front with "
            "skmeta.make_task_pipeline.",
            stacklevel=2,
        )


def _pairs_share_features(row_format: RowFormat, sample: list[Task]) -> bool:
    """Whether many pairs have the very same rows, as when all answer one questionnaire."""
    pairs = [task.X_support for task in sample if task.X_query is None]
    sizes = Counter(map(count_rows, pairs))
    alike = [X for X in pairs if sizes[count_rows(X)] > 1]
    with np.errstate(invalid="ignore"):
        counts = Counter(int(hash_rows(row_format.read(X)).sum()) for X in alike)
    return 4 * sum(count for count in counts.values() if count > 1) > len(sample)


def row_format_of(tasks: Any, dtype: str) -> RowFormat:
    task = peek(as_task(tasks[0], 0))
    with naming_task(0):
        for X in (task.X_support, task.X_query):
            if X is not None and count_rows(X):
                return RowFormat.of(X, dtype)
        raise ValueError(EMPTY_SUPPORT)
