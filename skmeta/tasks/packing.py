"""Checking tasks, and packing them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.sparse import issparse

from ..data.hashing import hash_rows
from ..data.labels import join_labels
from ..data.rows import RowFormat, count_rows, first_non_finite_row, stack_rows
from .packed import PackedTasks, concatenate
from .pools import Pool, deck_of
from .splitting import blind_order, salt_of, support_count
from .table_tasks import gather_rows, table_of
from .targets import Classes, Target
from .task import Task

# "score" needs labelled queries, "predict" never reads their labels, and "support" does not
# split a pair unless told how, and needs no queries.
Purpose = Literal["score", "predict", "support"]


class _Part(NamedTuple):
    """One task, before it is packed."""

    index: np.ndarray  # type: ignore[assignment]
    y: np.ndarray  # Of the first entries; the others' targets are not read.
    n_support: int | None  # None for a pair that is not split yet.


@contextmanager
def naming_task(position: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Task {position}: {error}") from None


@dataclass
class Packer:
    """Checks tasks and packs them. A pool is converted once, however many episodes use it."""

    row_format: RowFormat
    support_size: int | float | None
    purpose: Purpose
    target: Target = field(default_factory=Classes)
    takes_empty_support: bool = False
    _pools: dict[Pool, tuple[Any, np.ndarray]] = field(default_factory=dict)

    def pack(self, tasks: Sequence[Task], positions: Sequence[int]) -> PackedTasks:
        def source_of(numbered: tuple[int, Task]) -> tuple[Pool | None, int]:
            deck = deck_of(numbered[1])
            return deck.pool if deck else None, id(table_of(numbered[1]))

        runs = groupby(zip(positions, tasks, strict=True), key=source_of)
        return concatenate([self._pack_run(list(run), pool) for (pool, _), run in runs])

    def _pack_run(self, run: list[tuple[int, Task]], pool: Pool | None) -> PackedTasks:
        rows, hashes, parts = self._deal(run, pool) if pool else self._read(run)
        weights = _row_weights(run, parts)
        is_pair = np.array([part.n_support is None for part in parts])
        for place in np.flatnonzero(is_pair):
            position, task = run[place]
            salt = salt_of(task, position) if self.row_format.split_by_group else 0
            with naming_task(position):
                parts[place] = self._split_pair(parts[place], hashes, salt)
        index = np.concatenate([part.index for part in parts])
        sizes = np.array([len(part.index) for part in parts])
        n_support = np.array([part.n_support for part in parts])
        return PackedTasks(
            rows=rows,
            index=index,
            hashes=hashes[index],
            n_support=n_support,
            n_query=sizes - n_support,
            shuffled=is_pair | [getattr(task, "shuffled", False) for _, task in run],
            in_order=np.array([getattr(task, "in_order", False) for _, task in run]),
            weights=None if weights is None else weights[index],
            **self.target.pack([part.y for part in parts], n_support, sizes),
        )

    def _deal(self, run: list[tuple[int, Any]], pool: Pool) -> tuple[Any, np.ndarray, list[_Part]]:
        if pool not in self._pools:
            with naming_task(run[0][0]):
                rows = self.row_format.read(pool.X)
                self.target.read(pool.y, len(pool.y), "its pool's y")
                if (bad := first_non_finite_row(rows)) is not None:
                    raise ValueError(f"row {bad} of its pool {NOT_FINITE}")
            self._pools[pool] = rows, hash_rows(rows)
        parts = []
        for _, episode in run:
            support, query = episode.deck.deal(episode.number)
            index = np.concatenate([support, query])
            labelled = support if self.purpose == "predict" else index
            parts.append(_Part(index, pool.y[labelled], len(support)))
        return *self._pools[pool], parts

    def _read(self, run: list[tuple[int, Task]]) -> tuple[Any, np.ndarray, list[_Part]]:
        if table_of(run[0][1]) is not None:
            with suppress(ValueError):  # Met again below, where its task is named.
                return self._read_together([task for _, task in run])
        arrays, parts, ends = [], [], [0]
        for position, task in run:
            with naming_task(position):
                task_arrays, y, n_support = self._read_task(task)
            arrays += task_arrays
            ends.append(ends[-1] + sum(array.shape[0] for array in task_arrays))
            parts.append(_Part(np.arange(ends[-2], ends[-1]), y, n_support))
        rows = stack_rows([array for array in arrays if array.shape[0]])
        if (bad := first_non_finite_row(rows)) is not None:
            raise ValueError(
                f"Task {run[np.searchsorted(ends, bad, 'right') - 1][0]}: X {NOT_FINITE}"
            )
        return rows, hash_rows(rows), parts

    def _read_together(self, tasks: list[Task]) -> tuple[Any, np.ndarray, list[_Part]]:
        """Tasks of one table."""
        table, sizes = gather_rows(tasks)
        rows = self.row_format.read(table)
        if first_non_finite_row(rows) is not None or not sizes[:, 0].all():
            raise ValueError("One of the tasks needs a closer look.")
        parts = []
        start = 0
        for task, (n_support, n_query) in zip(tasks, sizes.tolist(), strict=True):
            y = self.target.read(task.y_support, n_support)
            if self.purpose != "predict" and (n_query or task.y_query is not None):
                y = join_labels([y, self.target.read(task.y_query, n_query)])
            index = np.arange(start, start + n_support + n_query)
            parts.append(_Part(index, y, n_support if n_query else None))
            start += len(index)
        return rows, hash_rows(rows), parts

    def _read_task(self, task: Task) -> tuple[list[Any], np.ndarray, int | None]:
        """The task's row arrays, the labels to use, and the support's size (None for a pair)."""
        n_support = count_rows(task.X_support)
        has_queries = task.X_query is not None and count_rows(task.X_query) > 0
        if n_support == 0 and not (self.takes_empty_support and has_queries):
            raise ValueError(EMPTY_SUPPORT)
        support = self.row_format.read(task.X_support)
        name = "y" if task.X_query is None else "y_support"
        y = self.target.read(task.y_support, n_support, name)
        if task.X_query is None:
            if self.purpose != "predict" and task.y_query is not None:
                raise ValueError("it has y_query but no X_query. Give both, or neither.")
            return [support], y, None
        query = self.row_format.read(task.X_query)
        if not has_queries and self.purpose == "score":
            raise ValueError("it has no query rows to score. Give it some, or pass an (X, y) pair.")
        if has_queries and self.purpose != "predict":
            y = join_labels([y, self.target.read(task.y_query, query.shape[0], "y_query")])
        return [support, query], y, n_support

    def _split_pair(self, pair: _Part, hashes: np.ndarray, salt: int) -> _Part:
        index, y, _ = pair
        if self.purpose == "support" and self.support_size is None:
            return _Part(index, y, len(index))
        count = support_count(len(index), self.support_size)
        order = blind_order(hashes[index], salt)
        if self.purpose == "predict":
            support = order[:count]
            return _Part(np.append(index[support], index), np.append(y[support], y), len(support))
        needed = count + (self.purpose == "score")
        if len(index) < needed:
            raise ValueError(
                f"it has {len(index)} rows, but support_size={self.support_size} needs at least "
                f"{needed}. Lower support_size, or leave the task out."
            )
        return _Part(index[order], y[order], count)


def _row_weights(run: list[tuple[int, Task]], parts: list[_Part]) -> np.ndarray | None:
    """For the rows of a run's tasks, which lie end to end. None if no task has weights."""
    given = [getattr(task, "weights", None) for _, task in run]
    if all(own is None for own in given):
        return None
    weights = np.ones(sum(len(part.index) for part in parts))
    for (position, _), part, own in zip(run, parts, given, strict=True):
        if own is None:
            continue
        if np.shape(own) != part.index.shape or not np.all((own >= 0) & np.isfinite(own)):
            raise ValueError(
                f"Task {position}: it needs {len(part.index)} finite, non-negative weights, one "
                "for each row."
            )
        weights[part.index] = own
    return weights


EMPTY_SUPPORT = (
    "its support is empty. Give it at least one labelled row, or use base_learner='bayes' with "
    "shared labels."
)
NOT_FINITE = (
    "contains NaN or infinity (or NaT, a masked cell, or a value too large for the network's "
    "floats). Remove such values, or put an imputer in front with skmeta.make_task_pipeline."
)


def size_in_bytes(rows: Any) -> int:
    return int(rows.data.nbytes + rows.indices.nbytes if issparse(rows) else rows.nbytes)
