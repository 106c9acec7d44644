"""A flat table's labelled rows, sorted by group, and the tasks that are cut from them."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..data.hashing import hash_name, hash_rows, mix
from ..tasks.task import Task, TracedTask

_QUERIES_PER_TRAINING_TASK = 512


def in_support_order(
    keys: list[Hashable],
    groups: np.ndarray,
    rows: np.ndarray,
    y: np.ndarray,
    times: np.ndarray | None,
    seed: int,
) -> np.ndarray:
    """Positions sorted by group and time, and else at random: any first few make a support.

    The result follows the rows' contents, not their order in the table. The shuffle follows
    neither, so it is blind to the targets.
    """
    fixed = np.lexsort((np.unique(y, return_inverse=True)[1], hash_rows(rows), groups))
    groups = groups[fixed]
    places = np.arange(len(groups)) - groups.searchsorted(groups)
    salts = mix(np.array([hash_name(key) for key in keys], np.uint64) + np.uint64(seed))
    shuffle = mix(salts[groups] + places.astype(np.uint64))
    return fixed[
        np.lexsort((shuffle, groups) if times is None else (shuffle, times[fixed], groups))
    ]


@dataclass(frozen=True, eq=False)
class GroupedRows:
    """In the order of `in_support_order`."""

    rows: np.ndarray
    y: np.ndarray
    keys: list[Hashable]
    sizes: np.ndarray
    is_in_time: bool

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    def tasks(self, support_size: int, certifiable: np.ndarray) -> list[Task]:
        """One for each group that has more rows than its support."""
        return [
            self._task(group, support_size, support_size, self.sizes[group], certifiable[group])
            for group in np.flatnonzero(self.sizes > support_size).tolist()
        ]

    def training_tasks(
        self, support_size: int, least_support: int, certifiable: np.ndarray
    ) -> tuple[list[Task], np.ndarray]:
        """Tasks, and their groups. A small group gets less support, a large one more tasks."""
        tasks = []
        groups = []
        for group in np.flatnonzero(self.sizes > least_support).tolist():
            size = self.sizes[group]
            n_support = min(support_size, size - 1)
            for first in range(n_support, size, _QUERIES_PER_TRAINING_TASK):
                end = min(size, first + _QUERIES_PER_TRAINING_TASK)
                tasks.append(self._task(group, n_support, first, end, certifiable[group]))
                groups.append(group)
        return tasks, np.array(groups)

    def _task(self, group: int, n_support: int, first: int, end: int, certifiable: bool) -> Task:
        start = self.starts[group]
        support = slice(start, start + n_support)
        queries = slice(start + first, start + end)
        return TracedTask(
            self.rows[support],
            self.y[support],
            self.rows[queries],
            self.y[queries],
            group=self.keys[group],
            certifiable=bool(certifiable),
            shuffled=not self.is_in_time,
            in_order=self.is_in_time and first == n_support,
        )
