"""Reading a user's list of tasks into `PackedTasks`, with every check of their contents.

There are three steps. `row_format_of` and `refine_format` settle how rows are read, from a few
tasks and without their labels. A `Packer` checks and packs tasks in that format. A `TaskStore` runs
it over the whole list, and then serves any of the tasks.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.sparse import issparse

from .._warnings import warn
from ..data.containers import count_rows, stack_rows, take_rows
from ..data.fingerprints import canonical_id, hash_rows
from ..data.labels import join_labels
from ..data.row_format import RowFormat, first_non_finite_row
from ..data.schema import check_targets_beside
from .packed import PackedTasks, concatenate
from .splitting import blind_order, salt_of, support_count
from .targets import Classes, Target
from .task import Pool, Task, as_task, deck_of, gather_rows, is_pair, peek, table_of

# Why tasks are packed. "score" needs labelled queries. "predict" never reads their labels.
# "support" needs no queries, and splits an (X, y) pair only if a support size is given.
Purpose = Literal["score", "predict", "support"]

ChunkObserver = Callable[[list[Task], PackedTasks], None]
# Turns tasks, given with their places in the user's list, into tasks whose rows are numbers.
Preparation = Callable[[Sequence[Task], Sequence[int]], list[Task]]

EMPTY_SUPPORT = (
    "its support is empty. Give it at least one labelled row, or use base_learner='memory' or "
    "'bayes' with shared labels."
)
NOT_FINITE = (
    "contains NaN or infinity (or NaT, a masked cell, or a value too large for the network's "
    "floats). Remove such values, or put an imputer in front with skmeta.make_task_pipeline."
)

_SURVEYED_TASKS = 16
_SURVEYED_ROWS = 64
# A column gets an offset if it lies this many spreads from zero. Up to there, float32 still cuts a
# spread into 2,048 steps or more.
_SPREADS_FOR_AN_OFFSET = 2**12
_SPREADS_FOR_A_WARNING = 2**20
_SIZE_FOR_AN_OFFSET = 2**16  # For a column that shows no spread.

# How much packed data is kept. A lazy sequence exists to keep rows out of memory, and so do
# episodes, whose entries take 20 bytes each once they are dealt.
_KEPT_BYTES_OF_LIST = 2**31
_KEPT_BYTES_IF_LAZY = 2**25
_KEPT_ENTRIES = 2**23
_MAX_TASK_VALUES = 2**30
_CHUNK_TASKS = 512
_CHUNK_VALUES = 2**21


@contextmanager
def naming_task(position: int) -> Iterator[None]:
    """Put the task's position before the message of any ValueError raised inside."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Task {position}: {error}") from None


def row_format_of(tasks: Any, dtype: str) -> RowFormat:
    """Return the format of the first task's rows."""
    task = peek(as_task(tasks[0], 0))
    with naming_task(0):
        for X in (task.X_support, task.X_query):
            if X is not None and count_rows(X):
                return RowFormat.of(X, dtype)
        raise ValueError(EMPTY_SUPPORT)


def refine_format(
    row_format: RowFormat, tasks: Any, centres: bool | None, prepare: Preparation | None = None
) -> RowFormat:
    """Return the format with ``offsets`` and ``split_by_group`` set as a sample of tasks needs.

    ``centres`` says that the model subtracts each column's mean, learned from the prior's tasks. An
    offset then cancels, so it may come from any task without telling the model anything. With None,
    the rows go to no network, and are read only to be told apart.
    """
    has_flat_rows = len(row_format.shape) == 1
    if not has_flat_rows and not is_pair(as_task(tasks[0], 0)):
        return row_format
    positions = np.unique(np.linspace(0, len(tasks) - 1, _SURVEYED_TASKS).astype(int)).tolist()
    sample = [peek(as_task(tasks[position], position)) for position in positions]
    with suppress(ValueError, TypeError):  # It is reported later, with its task's position.
        if prepare is not None:  # It has centred the columns.
            sample = prepare(sample, positions)
        elif has_flat_rows:
            # A single group is certified, and leaves the prior nothing to learn a mean from.
            groups = {canonical_id(task.group) for task in sample}
            is_one_group = len(sample) == 1 or (len(groups) == 1 and None not in groups)
            may_shift = centres is None or (centres and not is_one_group)
            row_format = _with_offsets(row_format, sample, may_shift)
        return replace(row_format, split_by_group=_pairs_share_features(row_format, sample))
    return row_format


def _with_offsets(row_format: RowFormat, sample: list[Task], may_shift: bool) -> RowFormat:
    """Give an offset to each column whose differences float32 would round away, or else warn."""
    if row_format.dtype == "float64" or hasattr(sample[0].X_support, "nnz"):
        return row_format
    first_rows = slice(0, math.ceil(_SURVEYED_ROWS / len(sample)))
    supports = [row_format.numbers(take_rows(task.X_support, first_rows)) for task in sample]
    if any(issparse(support) for support in supports):
        return row_format
    rows = np.concatenate(supports)
    fits_float32 = rows.dtype.itemsize < 4 or rows.dtype == np.float32
    if fits_float32 or len(rows) == 0 or not np.isfinite(rows).all():
        return row_format
    low, median, high = np.quantile(rows, [0.1, 0.5, 0.9], axis=0)
    size = np.abs(median)
    spread = high - low
    if not may_shift:
        _warn_of_rounding(row_format, (spread > 0) & (size > _SPREADS_FOR_A_WARNING * spread))
        return row_format
    is_far = size > np.where(spread > 0, _SPREADS_FOR_AN_OFFSET * spread, _SIZE_FOR_AN_OFFSET)
    if not is_far.any():
        return row_format
    return replace(row_format, offsets=tuple(np.where(is_far, median, 0.0).tolist()))


def _warn_of_rounding(row_format: RowFormat, is_lost: np.ndarray) -> None:
    names = row_format.columns or row_format.other_names or range(len(is_lost))
    lost = [names[position] for position in np.flatnonzero(is_lost)[:10]]
    if lost:
        warn(
            f"Columns {lost} vary so little beside their size that the network's float32 rounds "
            "the differences away. Subtract a constant, or put a StandardScaler in front with "
            "skmeta.make_task_pipeline."
        )


def _pairs_share_features(row_format: RowFormat, sample: list[Task]) -> bool:
    """Return whether many (X, y) pairs have the same rows, as when all answer one questionnaire."""
    features = [task.X_support for task in sample if task.X_query is None]
    sizes = Counter(map(count_rows, features))
    of_repeated_size = [X for X in features if sizes[count_rows(X)] > 1]
    with np.errstate(invalid="ignore"):
        counts = Counter(int(hash_rows(row_format.read(X)).sum()) for X in of_repeated_size)
    n_repeated = sum(count for count in counts.values() if count > 1)
    return n_repeated > len(sample) / 4


class _TaskEntries(NamedTuple):
    """One task that has been read, but not packed yet."""

    index: np.ndarray  # type: ignore[assignment]  # Its rows' positions, support first.
    y: np.ndarray  # The targets of the first entries. The others' are not read.
    n_support: int | None  # None for an (X, y) pair that is not split yet.


_Run = list[tuple[int, Task]]  # Neighbours in the list, each with its position, of one source.
_ReadRun = tuple[Any, np.ndarray, list[_TaskEntries]]  # Its rows, their hashes, and its tasks.


@dataclass
class Packer:
    """A Packer checks tasks and packs them. It converts a pool once, for all of its episodes."""

    row_format: RowFormat
    support_size: int | float | None
    purpose: Purpose
    target: Target = field(default_factory=Classes)
    takes_empty_support: bool = False
    prepare: Preparation | None = None
    # Gives the rows to train on, if those differ. Tasks are still told apart by those of `prepare`.
    prepare_to_train: Preparation | None = None
    _pools: dict[Pool, tuple[Any, np.ndarray]] = field(default_factory=dict)

    def pack(self, tasks: Sequence[Task], positions: Sequence[int]) -> PackedTasks:
        """Check and pack tasks. ``positions`` are their places in the user's list, for errors."""
        for task, position in zip(tasks, positions, strict=True):
            if type(task) is Task:  # Those that this package cuts were checked then.
                with naming_task(position):
                    check_targets_beside(task.X_support, task.y_support)
                    if self.purpose != "predict":
                        check_targets_beside(task.X_query, task.y_query)
        if self.prepare is None:
            return self._pack(tasks, positions)
        packed = self._pack(self.prepare(tasks, positions), positions)
        if self.prepare_to_train is None:
            return packed
        return replace(
            packed, rows=self._pack(self.prepare_to_train(tasks, positions), positions).rows
        )

    def _pack(self, tasks: Sequence[Task], positions: Sequence[int]) -> PackedTasks:
        def source_of(numbered: tuple[int, Task]) -> tuple[Pool | None, int]:
            _, task = numbered
            deck = deck_of(task)
            return deck.pool if deck else None, id(table_of(task))

        runs = groupby(zip(positions, tasks, strict=True), key=source_of)
        return concatenate([self._pack_run(list(run), pool) for (pool, _), run in runs])

    def _pack_run(self, run: _Run, pool: Pool | None) -> PackedTasks:
        """Read and pack neighbouring tasks that share a pool or a table, or that have neither."""
        rows, hashes, tasks = self._read_episodes(run, pool) if pool else self._read_tasks(run)
        weights = _row_weights(run, tasks)
        is_unsplit = np.array([entries.n_support is None for entries in tasks])
        for i in np.flatnonzero(is_unsplit):
            position, task = run[i]
            salt = salt_of(task, position) if self.row_format.split_by_group else 0
            with naming_task(position):
                tasks[i] = self._split_pair(tasks[i], hashes, salt)
        index = np.concatenate([entries.index for entries in tasks])
        sizes = np.array([len(entries.index) for entries in tasks])
        n_support = np.array([entries.n_support for entries in tasks])
        return PackedTasks(
            rows=rows,
            index=index,
            hashes=hashes[index],
            n_support=n_support,
            n_query=sizes - n_support,
            shuffled=is_unsplit | [getattr(task, "shuffled", False) for _, task in run],
            in_order=np.array([getattr(task, "in_order", False) for _, task in run]),
            weights=None if weights is None else weights[index],
            **self.target.pack([entries.y for entries in tasks], n_support, sizes),
        )

    def _read_episodes(self, run: list[tuple[int, Any]], pool: Pool) -> _ReadRun:
        """Read episodes of one pool, as positions in that pool's rows."""
        if pool not in self._pools:
            first_position, _ = run[0]
            with naming_task(first_position):
                self._pools[pool] = self._read_pool(pool)
        rows, hashes = self._pools[pool]
        tasks = []
        for _, episode in run:
            support, query = episode.deck.deal(episode.number)
            index = np.concatenate([support, query])
            labelled = support if self.purpose == "predict" else index
            tasks.append(_TaskEntries(index, pool.y[labelled], len(support)))
        return rows, hashes, tasks

    def _read_pool(self, pool: Pool) -> tuple[Any, np.ndarray]:
        rows = self.row_format.read(pool.X)
        self.target.read(pool.y, len(pool.y), "its pool's y")
        bad_row = first_non_finite_row(rows)
        if bad_row is not None:
            raise ValueError(f"row {bad_row} of its pool {NOT_FINITE}")
        return rows, hash_rows(rows)

    def _read_tasks(self, run: _Run) -> _ReadRun:
        """Read tasks that have rows of their own, and lay those rows end to end."""
        if table_of(run[0][1]) is not None:
            # Reading in bulk cannot tell whose a fault is. The loop below meets it again, and can.
            with suppress(ValueError):
                return self._read_table_tasks([task for _, task in run])
        arrays = []
        tasks = []
        starts = [0]
        for position, task in run:
            with naming_task(position):
                task_arrays, y, n_support = self._read_task(task)
            arrays += task_arrays
            end = starts[-1] + sum(array.shape[0] for array in task_arrays)
            tasks.append(_TaskEntries(np.arange(starts[-1], end), y, n_support))
            starts.append(end)
        rows = stack_rows([array for array in arrays if array.shape[0]])
        bad_row = first_non_finite_row(rows)
        if bad_row is not None:
            position, _ = run[np.searchsorted(starts, bad_row, "right") - 1]
            raise ValueError(f"Task {position}: X {NOT_FINITE}")
        return rows, hash_rows(rows), tasks

    def _read_table_tasks(self, tasks: list[Task]) -> _ReadRun:
        """Read tasks of one table all at once, which is much faster than one by one."""
        table, sizes = gather_rows(tasks)
        rows = self.row_format.read(table)
        if first_non_finite_row(rows) is not None or not sizes[:, 0].all():
            raise ValueError("A task has an empty support, or a value that is not finite.")
        entries = []
        start = 0
        for task, (n_support, n_query) in zip(tasks, sizes.tolist(), strict=True):
            y = self.target.read(task.y_support, n_support)
            if self.purpose != "predict" and (n_query or task.y_query is not None):
                y = join_labels([y, self.target.read(task.y_query, n_query)])
            index = np.arange(start, start + n_support + n_query)
            entries.append(_TaskEntries(index, y, n_support if n_query else None))
            start += len(index)
        return rows, hash_rows(rows), entries

    def _read_task(self, task: Task) -> tuple[list[Any], np.ndarray, int | None]:
        """Return a task's arrays of rows, its targets, and its support size (None for a pair)."""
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

    def _split_pair(self, pair: _TaskEntries, hashes: np.ndarray, salt: int) -> _TaskEntries:
        """Choose an (X, y) pair's support, at random but blind to its labels."""
        index, y, _ = pair
        if self.purpose == "support" and self.support_size is None:
            return _TaskEntries(index, y, len(index))
        count = support_count(len(index), self.support_size)
        order = blind_order(hashes[index], salt)
        if self.purpose == "predict":
            support = order[:count]  # All rows are predicted, the support's too.
            return _TaskEntries(
                np.append(index[support], index), np.append(y[support], y), len(support)
            )
        needed = count + (self.purpose == "score")
        if len(index) < needed:
            raise ValueError(
                f"support_size={self.support_size} needs at least {needed} rows, and it has "
                f"{len(index)}. Lower support_size, or leave out all such tasks: "
                f"[(X, y) for X, y in tasks if len(y) >= {needed}]."
            )
        return _TaskEntries(index[order], y[order], count)


def _row_weights(run: _Run, tasks: list[_TaskEntries]) -> np.ndarray | None:
    """Return a weight for each of a run's rows, or None if no task has weights."""
    weights_by_task = [getattr(task, "weights", None) for _, task in run]
    if all(given is None for given in weights_by_task):
        return None
    weights = np.ones(sum(len(entries.index) for entries in tasks))
    for (position, _), entries, given in zip(run, tasks, weights_by_task, strict=True):
        if given is None:
            continue
        if np.shape(given) != entries.index.shape or not np.all((given >= 0) & np.isfinite(given)):
            raise ValueError(
                f"Task {position}: it needs {len(entries.index)} finite, non-negative weights, one "
                "for each row."
            )
        weights[entries.index] = given
    return weights


def _size_in_bytes(rows: Any) -> int:
    return int(rows.data.nbytes + rows.indices.nbytes if issparse(rows) else rows.nbytes)


def _packed_chunks(tasks: Any, packer: Packer) -> Iterator[tuple[list[Task], PackedTasks]]:
    """Check and pack all tasks in order, and yield each chunk as it came and packed."""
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
    """Return how many values a task's rows hold, and refuse a task that is too large."""
    table = table_of(task)
    if table is not None:
        start, middle, end = task.span
        n_support = middle - start
        is_sparse = hasattr(type(table), "nnz")
        count = table.indptr[end] - table.indptr[start] if is_sparse else (end - start) * width
    else:
        n_support = count_rows(task.X_support)
        blocks = [X for X in (task.X_support, task.X_query) if X is not None]
        count = sum(getattr(X, "nnz", count_rows(X) * width) for X in blocks)
    if max(count, n_support * width) > _MAX_TASK_VALUES:
        raise ValueError(
            f"it has more than {_MAX_TASK_VALUES:,} values. Use fewer rows or features, or split "
            "it into tasks of one group."
        )
    return int(count)


class TaskStore:
    """A TaskStore serves packed tasks by position.

    Creating it checks every task, and shows each chunk to ``observe``. The tasks stay packed in
    memory if they fit there, and are else read again on demand.
    """

    packed: PackedTasks | None  # All the tasks, or None if they are read on demand.
    copied_width = 1  # Values that fetching one row copies; episodes only point into their pool.

    def __init__(self, tasks: Any, packer: Packer, observe: ChunkObserver) -> None:
        self._tasks = tasks
        self._packer = packer
        is_list = isinstance(tasks, list | tuple | np.ndarray)
        budget = _KEPT_BYTES_OF_LIST if is_list else _KEPT_BYTES_IF_LAZY
        kept: list[PackedTasks] = []
        row_bytes = n_entries = 0
        # All labels that were read, if the model has a fixed set to compare them with.
        self.labels: set[Any] = set()
        for chunk, packed in _packed_chunks(tasks, self._packer):
            observe(chunk, packed)
            if getattr(packer.target, "labels", None) is not None:
                self.labels.update(*(labels.tolist() for labels in packed.labels))
            if deck_of(chunk[0]) is None:  # A pool is in memory anyway.
                row_bytes += _size_in_bytes(packed.rows)
            n_entries += len(packed.index)
            if row_bytes <= budget and n_entries <= _KEPT_ENTRIES:
                kept.append(packed)
            else:
                kept.clear()
            if not all(map(deck_of, chunk)):
                self.copied_width = int(np.prod(packer.row_format.shape))
        self.packed = concatenate(kept) if kept else None

    @classmethod
    def holding(cls, packed: PackedTasks) -> "TaskStore":
        """Return a store of tasks that are packed already."""
        store = object.__new__(cls)
        store.packed = packed
        store.labels = set()
        return store

    def take(self, positions: np.ndarray) -> PackedTasks:
        """Return the tasks at these positions, packed."""
        if self.packed is not None:
            return self.packed.take(positions)
        places = positions.tolist()
        return self._packer.pack([as_task(self._tasks[i], i) for i in places], places)
