"""Telling whether a function of a list of tasks treats each task on its own."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from .row_wise import LEEWAY, differs, numbers_of
from .task import as_task, deck_of

Numbers = list[pd.DataFrame]  # Of the rows and targets of a support, and of its queries.


def is_task_wise(transform: Callable[[Any], Any], tasks: list[Any]) -> bool:
    """Return False if a task is seen to get other numbers beside the rest than beside its copies.

    The function may drop tasks, and reorder them and their rows. Its error on all is passed on.
    """
    beside_others, again = (_numbers_after(transform, tasks) for _ in range(2))
    # Tasks may be much alike, so only a function that adds noise gets the leeway that rows get.
    is_steady = all(_is_among(numbers, beside_others, 0) for numbers in again)
    leeway = LEEWAY / 20 if is_steady else LEEWAY
    beside_copies = []
    for task in tasks:
        with suppress(Exception):  # The function may drop them all.
            # One copy is at the task's own place, where a function with a seed treats it alike.
            beside_copies += _numbers_after(transform, [task] * len(tasks))
    return all(_is_among(numbers, beside_copies, leeway) for numbers in beside_others)


def _is_among(task: Numbers, others: list[Numbers], leeway: float) -> bool:
    """Return False if some others have the task's sizes, and each of those differs from it."""
    alike = [other for other in others if list(map(len, other)) == list(map(len, task))]
    differs_clearly = partial(differs, leeway=leeway)
    return not alike or not all(any(map(differs_clearly, other, task)) for other in alike)


def _numbers_after(transform: Callable[[Any], Any], tasks: list[Any]) -> list[Numbers]:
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
