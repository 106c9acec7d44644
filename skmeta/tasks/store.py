"""A list of tasks, read once: packed in memory if it fits, fetched again on demand if not."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..data.rows import RowFormat, count_rows
from .packed import PackedTasks, concatenate
from .packing import EMPTY_SUPPORT, Packer, naming_task, size_in_bytes
from .pools import deck_of
from .table_tasks import peek, table_of
from .task import Task, as_task

# How much packed data is kept. A lazy sequence exists to keep rows out of memory, and so do
# episodes, whose entries take 20 bytes each once they are dealt.
_KEPT_BYTES_OF_LIST, _KEPT_BYTES_IF_LAZY = 2**31, 2**25
_KEPT_ENTRIES = 2**23
_MAX_TASK_VALUES = 2**30
_CHUNK_TASKS = 512
_CHUNK_VALUES = 2**21

Observer = Callable[[list[Task], PackedTasks], None]


def row_format_of(tasks: Any, dtype: str) -> RowFormat:
    task = peek(as_task(tasks[0], 0))
    with naming_task(0):
        for X in (task.X_support, task.X_query):
            if X is not None and count_rows(X):
                return RowFormat.of(X, dtype)
        raise ValueError(EMPTY_SUPPORT)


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
