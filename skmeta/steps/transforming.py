"""Applying a fitted row transformer to tasks: many at once where that changes nothing."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import issparse

from ..data.containers import column_names, count_rows, is_table, spelled, stack_rows, unshared
from ..tasks.packing import naming_task
from ..tasks.task import (
    Deck,
    Episode,
    Pool,
    TableTask,
    Task,
    TracedTask,
    as_task,
    deck_of,
    gather_rows,
    other_fields,
    table_of,
)
from .known_transformers import is_projection, is_same_in_bulk, project_parts
from .layout import TableLayout

_VALUES_IN_BULK = 2**23


@dataclass(frozen=True, eq=False)
class RowStep:
    """A fitted row transformer, with the layout of the rows that it was fitted on."""

    transformer: Any
    layout: TableLayout

    @classmethod
    def of(cls, transformer: Any) -> "RowStep":
        """For a transformer that was fitted elsewhere, and knows only its columns' names."""
        if isinstance(transformer, RowStep):
            return transformer
        return cls(transformer, TableLayout(spelled(getattr(transformer, "feature_names_in_", ()))))

    def transform(self, X: Any) -> Any:
        return self.transformer.transform(self.layout.arrange(X))

    def transform_parts(self, X: Any, sizes: np.ndarray) -> Any:
        """For runs of rows of these sizes, of which none may sway another's result."""
        if is_projection(self.transformer):
            return project_parts(self.transformer, self.layout.arrange(X), sizes)
        return self.transform(X)


def transform_rows(steps: Sequence[Any], X: Any) -> Any:
    """Plain rows after each fitted row transformer in turn. ``X`` is left as it is."""
    if steps:
        count_rows(X)
        X = unshared(X)
    for step in steps:
        X = RowStep.of(step).transform(X)
    return X


@dataclass(frozen=True, eq=False)
class TransformedTasks(Sequence[Task]):
    """Gives each support and each set of queries the result that it would get alone.

    A matrix product rounds a row differently among other rows. The split of a pair and all that is
    random about a task follow its exact values, and so would depend on the other tasks.
    """

    tasks: Any
    step: RowStep
    is_marked: Callable[[Task, int], bool]

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, position: Any) -> Any:
        place = range(len(self))[position]
        if isinstance(place, range):
            return [self[i] for i in place]
        return self._alone(as_task(self.tasks[place], place), place, {})

    def like_its_input(self) -> Sequence[Task]:
        if not isinstance(self.tasks, list | tuple | np.ndarray):
            return self
        tasks = [as_task(task, position) for position, task in enumerate(self.tasks)]
        done: dict[int, Task] = {}
        if is_same_in_bulk(self.step.transformer) or is_projection(self.step.transformer):
            for positions in _alike(tasks):
                with suppress(ValueError, TypeError):  # Met again alone, where the task is named.
                    done |= self._in_bulk({position: tasks[position] for position in positions})
        decks = self._transformed_decks(tasks)
        return [done.get(i) or self._alone(task, i, decks) for i, task in enumerate(tasks)]

    def _in_bulk(self, tasks: dict[int, Task]) -> dict[int, Task]:
        rows, sizes = stack_tasks(list(tasks.values()))
        table = self.step.transform_parts(rows, sizes.ravel())
        table = table.tocsr() if issparse(table) else table
        ends = np.cumsum(sizes.ravel())
        if hasattr(table, "iloc"):  # Each part is numbered from 0, as it would be alone.
            table.index = np.arange(ends[-1]) - np.repeat(ends - sizes.ravel(), sizes.ravel())
        spans = np.c_[ends[::2] - sizes[:, 0], ends[::2], ends[1::2]].tolist()
        results = {}
        for (position, task), (start, middle, end) in zip(tasks.items(), spans, strict=True):
            others = other_fields(task)
            others["certifiable"] = self._is_certifiable(task, position)
            results[position] = TableTask.cut(table, start, middle, end, others)
        return results

    def _transformed_decks(self, tasks: list[Task]) -> dict[Deck, Deck]:
        """Episodes stay indices: each pool is transformed once, if that is the smaller job."""
        decks = [deck for task in tasks if (deck := deck_of(task))]
        dealt = Counter[Pool]()
        for deck in decks:
            dealt[deck.pool] += deck.n_ways * (deck.n_shots + deck.n_queries)
        pools = {
            pool: replace(pool, X=self._rows(pool.X))
            for pool, size in dealt.items()
            if size >= len(pool.y)
        }
        return {
            deck: replace(deck, pool=pools[deck.pool]) for deck in set(decks) if deck.pool in pools
        }

    def _alone(self, task: Any, position: int, decks: dict[Deck, Deck]) -> Task:
        certifiable = self._is_certifiable(task, position)
        if (deck := deck_of(task)) and deck in decks:
            return Episode.cut(replace(decks[deck], certifiable=certifiable), task.number)
        parts = row_parts({position: task})
        with naming_task(position):
            rows = {name: self._rows(X) for _, name, X in parts}
        return replace(task, **rows, certifiable=certifiable)

    def _is_certifiable(self, task: Task, position: int) -> bool:
        return bool(task.certifiable) and not self.is_marked(task, position)

    def _rows(self, X: Any) -> Any:
        return self.step.transform(stack_rows([X]))  # A copy, for those with copy=False.


def stack_tasks(tasks: list[Task]) -> tuple[Any, np.ndarray]:
    """A copy of the rows of tasks that are alike, and the sizes of each one's two parts."""
    table = table_of(tasks[0])
    if table is not None and all(table_of(task) is table for task in tasks):
        rows, sizes = gather_rows(tasks)
        return stack_rows([rows]), sizes
    parts = [X for task in tasks for X in (task.X_support, task.X_query)]
    counts = [0 if X is None else count_rows(X) for X in parts]
    return stack_rows([X for X in parts if X is not None]), np.reshape(counts, (-1, 2))


def _alike(tasks: list[Task]) -> Iterator[list[int]]:
    """Bounded runs of tasks whose rows can be stacked without changing their type."""
    runs: dict[Hashable, list[int]] = {}
    for position, task in enumerate(tasks):
        runs.setdefault(_kind_of_task(task), []).append(position)
    for kind, positions in runs.items():
        if kind is None:
            continue
        sizes = np.array([_count_values(tasks[position]) for position in positions])
        numbers = (np.cumsum(sizes) - sizes) // _VALUES_IN_BULK
        for run in np.split(np.array(positions), np.flatnonzero(np.diff(numbers)) + 1):
            yield run.tolist()


def _count_values(task: Any) -> int:
    X = table_of(task)
    if X is None:
        X = task.X_support
        n_rows = count_rows(X) + (0 if task.X_query is None else count_rows(task.X_query))
    else:
        n_rows = task.span[2] - task.span[0]
    return n_rows * (1 if issparse(X) else math.prod(getattr(X, "shape", ())[1:]))


def _kind_of_task(task: Task) -> Hashable:
    """None for a task that must be transformed alone."""
    if (table := table_of(task)) is not None:
        return id(table)
    if type(task) not in (Task, TracedTask, TableTask):
        return None
    kind = _kind_of_rows(task.X_support)
    return kind if task.X_query is None or _kind_of_rows(task.X_query) == kind else None


def _kind_of_rows(X: Any) -> Any:
    if isinstance(X, list | tuple):
        return str if len(X) and all(isinstance(text, str) for text in X) else None
    shape: Any = getattr(X, "shape", ())
    if len(shape) == 0 or shape[0] == 0:
        return None
    if type(X) is np.ndarray or issparse(X):
        return type(X), "U" if X.dtype.kind == "U" else X.dtype, shape[1:]
    if hasattr(X, "iloc"):
        return (*X.columns.tolist(), *X.dtypes.values) if is_table(X) else (type(X), X.dtype)
    if is_table(X):
        return type(X), tuple(nw.from_native(X, eager_only=True).schema.items())
    return None


def row_parts(tasks: dict[int, Task]) -> list[tuple[int, str, Any]]:
    """Each task's non-empty supports and queries, checked so that they can be stacked."""
    parts: list[tuple[int, str, Any]] = []
    for position, task in tasks.items():
        for name in ("X_support", "X_query"):
            X = getattr(task, name)
            with naming_task(position):
                if name == "X_support" and count_rows(X) == 0:
                    raise ValueError("its support is empty. Give it at least one labelled row.")
                if X is None or count_rows(X) == 0:
                    continue
                if parts and _features(X) != _features(parts[0][2]):
                    raise ValueError(
                        f"its rows have {_features(X)}, but task {parts[0][0]} has "
                        f"{_features(parts[0][2])}. Give all tasks the same features."
                    )
            parts.append((position, name, X))
    return parts


def _features(X: Any) -> str:
    if is_table(X):
        return f"columns {sorted(spelled(column_names(X)))}"
    return f"shape {tuple(X.shape[1:]) if hasattr(X, 'shape') else np.shape(X[0])}"
