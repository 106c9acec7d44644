"""Checking and splitting tasks whose rows may be anything, through numbers that stand in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from ..data.containers import check_holds_rows, count_rows, indexable, take_rows, to_numpy
from ..data.fingerprints import hash_name, hash_rows
from ..data.labels import read_targets
from ..tasks.packing import Packer, naming_task, refine_format, row_format_of
from ..tasks.splitting import blind_order, salt_of, support_count
from ..tasks.task import Task, TracedTask, as_task, is_pair, origin_of, peek


@dataclass(frozen=True, eq=False)
class ChangedTasks:
    """Changes each task when it is asked for, so that lazy tasks stay lazy."""

    tasks: Any
    change: Callable[[Task, int], Task]

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, position: int) -> Task:
        task = as_task(self.tasks[position], position)
        with naming_task(position):
            return self.change(task, position)


def stand_ins(tasks: Any, support_size: Any) -> tuple[ChangedTasks, Packer]:
    """Return the tasks with numbers for their rows, and a packer that can check them."""
    numeric = ChangedTasks(tasks, _with_numbers)
    row_format = refine_format(row_format_of(numeric, "float32"), numeric, centres=None)
    return numeric, Packer(row_format, support_size, "score")


def with_pairs_split(tasks: Any, support_size: Any) -> ChangedTasks:
    """Return the tasks with each pair split just as the packer of `stand_ins` splits it."""
    _, packer = stand_ins(tasks, support_size)

    def split(task: Task, position: int) -> Task:
        if not is_pair(task):
            return task
        X = peek(task).X_support
        y = read_targets(task.y_support, count_rows(X))
        salt = salt_of(task, position) if packer.row_format.split_by_group else 0
        order = blind_order(hash_rows(packer.row_format.read(_as_numbers(X))), salt)
        support, query = np.split(order, [support_count(len(y), packer.support_size)])
        return TracedTask(
            *(take_rows(X, support), y[support], take_rows(X, query), y[query]),
            group=task.group,
            certifiable=task.certifiable,
            origin=origin_of(task),
            shuffled=True,
        )

    return ChangedTasks(tasks, split)


def _with_numbers(task: Task, position: int) -> Task:
    queries = None if task.X_query is None else _as_numbers(task.X_query)
    return replace(task, X_support=_as_numbers(task.X_support), X_query=queries)


def _as_numbers(X: Any) -> Any:
    """Return rows as numbers: missing ones become 0, and anything else its fingerprint."""
    check_holds_rows(X)
    X = indexable(X)
    if issparse(X):
        return X
    values = to_numpy(X)
    if values.dtype.kind in "biuf":
        return np.nan_to_num(values, posinf=0, neginf=0)
    # Rows are told apart in float32, so a hash is cut into parts that it holds exactly.
    hashes = np.array([hash_name(str(value)) for value in values.ravel()], np.uint64)
    if values.ndim == 1:
        return hashes.view(np.uint16).reshape(-1, 4)
    return (hashes >> np.uint64(44)).astype(np.float32).reshape(values.shape)
