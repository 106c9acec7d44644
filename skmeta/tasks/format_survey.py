"""What a sample of the tasks says about how all should be read. It never sees a label."""

import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.hashing import hash_rows
from ..data.ids import canonical_id
from ..data.rows import RowFormat, count_rows, take_rows
from .table_tasks import is_pair, peek
from .task import Task, as_task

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
