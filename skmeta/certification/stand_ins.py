"""Tasks whose rows may be anything: numbers that stand in for them, and a split of each pair."""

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
    """The tasks with numbers for their rows, so that their groups and copies can be checked."""
    numeric = ChangedTasks(tasks, _with_numbers)
    row_format = refine_format(row_format_of(numeric, "float32"), numeric, centres=None)
    return numeric, Packer(row_format, support_size, "score")


def with_pairs_split(tasks: Any, packer: Packer) -> ChangedTasks:
    """Split as ``packer``, from `stand_ins`, splits them."""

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
    """Numbers stay, missing ones become 0, and anything else becomes its fingerprint."""
    check_holds_rows(X)
    X = indexable(X)
    values = X if issparse(X) else to_numpy(X)
    if issparse(values) or values.dtype.kind in "biuf":
        return values if issparse(values) else np.nan_to_num(values, posinf=0, neginf=0)
    hashes = np.array([hash_name(str(value)) for value in values.ravel()], np.uint64)
    if values.ndim == 1:
        return hashes.view(np.uint16).reshape(-1, 4)
    return (hashes >> np.uint64(44)).astype(np.float32).reshape(values.shape)
