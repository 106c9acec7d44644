"""Telling whether a function of a list of tasks treats each task on its own."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd

from .row_wise import differs, numbers_of
from .task import as_task, deck_of


def is_task_wise(transform: Callable[[Any], Any], tasks: list[Any]) -> bool:
    """Return False if a task is seen to get other numbers beside the rest than beside its copies.

    The function may reorder tasks and rows. An error of it on all the tasks is passed on.
    """
    beside_others = _numbers_after(transform, tasks)
    if len(beside_others) != len(tasks):
        return True
    for place, task in enumerate(tasks):
        with suppress(Exception):  # The function may drop copies.
            # At its own place, so that a function that draws from a seed treats it alike.
            found = _numbers_after(transform, [task] * len(tasks))[place]
            sizes = list(map(len, found))
            alike = [other for other in beside_others if list(map(len, other)) == sizes]
            if alike and all(any(map(differs, found, other)) for other in alike):
                return False
    return True


def _numbers_after(transform: Callable[[Any], Any], tasks: list[Any]) -> list[list[pd.DataFrame]]:
    """Return the numbers of each part of each transformed task, with each column sorted."""
    # An episode deals its rows afresh, and a copy of it would hold its whole pool.
    copies = [task if deck_of(task) else deepcopy(task) for task in tasks]
    results = [as_task(task, place) for place, task in enumerate(transform(copies))]
    return [
        [_sorted(part) for part in (task.X_support, task.y_support, task.X_query, task.y_query)]
        for task in results
    ]


def _sorted(rows: Any) -> pd.DataFrame:
    numbers = numbers_of(rows)
    return pd.DataFrame(np.sort(numbers.to_numpy(), axis=0), columns=numbers.columns)
