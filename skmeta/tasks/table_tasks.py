"""Tasks that are runs of one table's rows, so that many can be read or transformed at once."""

from collections.abc import Sequence
from copy import copy
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np

from ..data.rows import take_rows
from .pools import deck_of
from .task import Task, TracedTask

_FIELDS = tuple(field.name for field in fields(TracedTask))


class TableTask(TracedTask):
    """Cuts its rows from the table when they are first asked for, and from then on holds them.

    The table is a private copy. Cutting a small frame costs more than all else about a task.
    """

    table: Any
    span: tuple[int, int, int]  # Where the support starts, and where it and the queries end.

    @classmethod
    def cut(cls, table: Any, start: int, middle: int, end: int, others: dict[str, Any]) -> Task:
        """``others`` are its fields but for the rows."""
        task = object.__new__(cls)
        vars(task).update(others, table=table, span=(start, middle, end))
        return task

    @cached_property
    def X_support(self) -> Any:
        return take_rows(self.table, np.arange(*self.span[:2]))

    @cached_property
    def X_query(self) -> Any:
        _, middle, end = self.span
        return take_rows(self.table, np.arange(middle, end)) if middle < end else None

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle or a copy of one task must not carry the whole table.
        twin = object.__new__(TableTask)
        vars(twin).update(vars(self))
        return object.__new__, (TracedTask,), {name: getattr(twin, name) for name in _FIELDS}


def table_of(task: Task) -> Any:
    """The table that still has the task's rows. None once the user may have changed them."""
    state = vars(task)
    is_uncut = type(task) is TableTask and "X_support" not in state and "X_query" not in state
    return state["table"] if is_uncut else None


def peek(task: Task) -> Task:
    """The task, for a look at its rows that leaves them in their table."""
    return task if table_of(task) is None else copy(task)


def is_pair(task: Any) -> bool:
    """Whether a task has no queries of its own. It cuts no rows to find out."""
    if table_of(task) is not None:
        return task.span[1] == task.span[2]
    return deck_of(task) is None and task.X_query is None


def gather_rows(tasks: Sequence[Any]) -> tuple[Any, np.ndarray]:
    """The rows of tasks of one table, end to end, and the sizes of each one's two parts."""
    spans = np.array([task.span for task in tasks])
    sizes = spans[:, 2] - spans[:, 0]
    offsets = spans[:, 0] - (np.cumsum(sizes) - sizes)
    positions = np.repeat(offsets, sizes) + np.arange(sizes.sum())
    return take_rows(tasks[0].table, positions), np.diff(spans, axis=1)


def other_fields(task: Task) -> dict[str, Any]:
    """The fields of one of this package's tasks, but for the rows."""
    state = vars(task)
    return {name: state[name] for name in _FIELDS[1:] if name in state and name != "X_query"}
