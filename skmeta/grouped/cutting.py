"""A panel as tasks: for a task estimator to train on, and for the checks of independence."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..data.containers import is_table, take_rows
from ..data.fingerprints import hash_rows, mix
from ..data.row_format import RowFormat
from ..fitting.training_set import Reading
from ..tables.encoding import TableEncoder
from ..tables.history import History, Panel, Rows
from ..tables.labelled import LabelledTable
from ..tasks.packing import Packer
from ..tasks.targets import Classes, Numbers
from ..tasks.task import TableTask, Task, TracedTask

_QUERIES_PER_TASK = 512


def support_counts(panel: Panel, size: int, is_in_time: bool) -> np.ndarray:
    """For each id. With an order, rows of one time are never parted."""
    return panel.n_support(size) if is_in_time else np.minimum(panel.sizes, size)


def training_tasks(
    panel: Panel, size: int, least: int, is_held: np.ndarray, is_in_time: bool, classes: Any
) -> list[Task]:
    """A small id gets less support, and a large one more tasks. An id's group is its number."""
    sizes = panel.sizes
    starts = np.cumsum(sizes) - sizes
    counts = support_counts(panel, size, is_in_time)
    counts = np.where(counts < sizes, counts, np.minimum(size, sizes - 1))
    tasks = []
    for group in np.flatnonzero(sizes > least).tolist():
        start, count, end = starts[group], counts[group], starts[group] + sizes[group]
        support = panel.rows.take(slice(start, start + count))
        for first in range(start + count, end, _QUERIES_PER_TASK):
            queries = panel.rows.take(slice(first, min(end, first + _QUERIES_PER_TASK)))
            marks = {"certifiable": bool(is_held[group]), "shuffled": not is_in_time}
            is_next = is_in_time and first == start + count
            tasks.append(as_task(support, queries, classes, group, in_order=is_next, **marks))
    return tasks


def raw_tasks(
    X: Any, labelled: LabelledTable, size: int, history: History, classes: Any
) -> list[Task]:
    """Tasks of the rows of ``X`` as they are, of which ``labelled`` was read."""
    order = labelled.order(history.seed)
    panel = labelled.panel(None, False, history.seed)
    source = take_rows(X if is_table(X) else np.asarray(X, object), labelled.positions[order])
    y = panel.rows.y if classes is None else classes[panel.rows.y.astype(int)]
    ends = np.cumsum(panel.sizes)
    starts = ends - panel.sizes
    middles = starts + support_counts(panel, size, history.is_in_time)
    tasks = []
    for key, start, middle, end in zip(panel.keys, starts, middles, ends, strict=True):
        if middle < end:
            fields = {"y_support": y[start:middle], "y_query": y[middle:end], "group": key}
            fields["shuffled"] = not history.is_in_time
            tasks.append(TableTask.cut(source, start, middle, end, fields))
    if not tasks:
        raise ValueError(f"No id has more than {size} labelled rows. Lower support_size.")
    return tasks


def as_task(support: Rows, queries: Rows, classes: Any, group: Hashable, **marks: Any) -> Task:
    def targets(rows: Rows) -> np.ndarray:
        return rows.y if classes is None else classes[rows.y.astype(int)]

    weights = np.append(support.weights, queries.weights)
    return TracedTask(
        support.features,
        targets(support),
        queries.features,
        targets(queries),
        group=group,
        weights=None if (weights == 1).all() else weights,
        **marks,
    )


def reading_of(tasks: list[Task], encoder: TableEncoder, are_classes: bool) -> Reading:
    """With what a summary finds of copies among these encoded tasks."""
    derived = encoder.derived_columns() if _could_be_copies(tasks) else tuple(range(encoder.width))
    row_format = RowFormat((encoder.width,), derived=derived)
    target = Classes() if are_classes else Numbers()
    return Reading.of(tasks, Packer(row_format, None, "score", target, takes_empty_support=True))


def _could_be_copies(tasks: list[Any]) -> bool:
    """Ids that share a calendar or the weather have equal rows too, but with other targets."""
    sample = tasks[:: 1 + len(tasks) // 2000]
    hashes = hash_rows(np.concatenate([task.X_query for task in sample]))
    targets = np.unique(np.concatenate([task.y_query for task in sample]), return_inverse=True)[1]
    rows, counts = np.unique(hashes, return_counts=True)
    n_outcomes = len(np.unique(hashes + mix(targets)))
    return bool(n_outcomes - len(rows) <= 0.01 * np.sum(counts > 1))
