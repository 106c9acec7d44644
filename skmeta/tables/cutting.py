"""A panel as tasks: for a task estimator to train on, and for the checks of independence."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..data.containers import is_table, take_rows
from ..data.encoding import TableEncoder
from ..data.fingerprints import hash_rows, mix
from ..data.row_format import RowFormat
from ..fitting.training_set import CheckedTasks
from ..tasks.packing import Packer
from ..tasks.targets import Classes, Numbers
from ..tasks.task import TableTask, Task, TracedTask
from .history import History, HistoryRows, Panel
from .labelled import LabelledTable

_QUERIES_PER_TASK = 512


def _support_counts(panel: Panel, size: int, is_in_time: bool) -> np.ndarray:
    """Return the size of each id's support. With an order, rows of one time are never parted."""
    return panel.n_support(size) if is_in_time else np.minimum(panel.sizes, size)


def training_tasks(
    panel: Panel, size: int, least: int, is_held_out: np.ndarray, is_in_time: bool, classes: Any
) -> list[Task]:
    """Cut each id with more than ``least`` rows into tasks, whose group is its place in the panel.

    A small id gets a smaller support than ``size``, and a large one several tasks.
    """
    sizes = panel.sizes
    ends = np.cumsum(sizes)
    n_support = _support_counts(panel, size, is_in_time)
    n_support = np.where(n_support < sizes, n_support, np.minimum(size, sizes - 1))

    tasks = []
    for group in np.flatnonzero(sizes > least).tolist():
        start, end = ends[group] - sizes[group], ends[group]
        middle = start + n_support[group]
        support = panel.rows.take(slice(start, middle))
        for first in range(middle, end, _QUERIES_PER_TASK):
            queries = panel.rows.take(slice(first, min(end, first + _QUERIES_PER_TASK)))
            task = encoded_task(
                support,
                queries,
                classes,
                group,
                certifiable=bool(is_held_out[group]),
                shuffled=not is_in_time,
                in_order=is_in_time and first == middle,
            )
            tasks.append(task)
    return tasks


def raw_tasks(
    X: Any, labelled: LabelledTable, size: int, history: History, classes: Any
) -> list[Task]:
    """Cut one task per id from the rows of ``X`` as they are. ``labelled`` was read from it."""
    order = labelled.order(history.seed)
    panel = labelled.panel(None, False, history.seed)
    source = take_rows(X if is_table(X) else np.asarray(X, object), labelled.positions[order])
    y = panel.rows.y if classes is None else classes[panel.rows.y.astype(int)]
    ends = np.cumsum(panel.sizes)
    starts = ends - panel.sizes
    middles = starts + _support_counts(panel, size, history.is_in_time)
    tasks = []
    for key, start, middle, end in zip(panel.keys, starts, middles, ends, strict=True):
        if middle < end:
            fields = {"y_support": y[start:middle], "y_query": y[middle:end], "group": key}
            fields["shuffled"] = not history.is_in_time
            tasks.append(TableTask.cut(source, start, middle, end, fields))
    if not tasks:
        raise ValueError(f"No id has more than {size} labelled rows. Lower support_size.")
    return tasks


def encoded_task(
    support: HistoryRows, queries: HistoryRows, classes: Any, group: Hashable, **flags: Any
) -> Task:
    """Return encoded rows as a task. ``flags`` are further fields of a `TracedTask`."""

    def targets(rows: HistoryRows) -> np.ndarray:
        return rows.y if classes is None else classes[rows.y.astype(int)]

    weights = np.append(support.weights, queries.weights)
    return TracedTask(
        support.features,
        targets(support),
        queries.features,
        targets(queries),
        group=group,
        weights=None if (weights == 1).all() else weights,
        **flags,
    )


def checked_tasks(tasks: list[Task], encoder: TableEncoder, are_classes: bool) -> CheckedTasks:
    """Read encoded tasks, in order to find copies among them."""
    # Derived columns are left out of the test for distinctive rows. If equal rows are no copies
    # here, all columns are marked as derived, so that equal rows raise no doubt.
    derived = encoder.derived_columns() if _could_be_copies(tasks) else tuple(range(encoder.width))
    row_format = RowFormat((encoder.width,), derived=derived)
    target = Classes() if are_classes else Numbers()
    return CheckedTasks.read(
        tasks, Packer(row_format, None, "score", target, takes_empty_support=True)
    )


def _could_be_copies(tasks: list[Any]) -> bool:
    """Return whether equal rows have equal targets, unlike those of ids that share a calendar."""
    sample = tasks[:: 1 + len(tasks) // 2000]
    hashes = hash_rows(np.concatenate([task.X_query for task in sample]))
    targets = np.unique(np.concatenate([task.y_query for task in sample]), return_inverse=True)[1]
    rows, counts = np.unique(hashes, return_counts=True)
    n_outcomes = len(np.unique(hashes + mix(targets)))
    return bool(n_outcomes - len(rows) <= 0.01 * np.sum(counts > 1))
