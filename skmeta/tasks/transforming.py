"""Applying a fitted row transformer to tasks, many at once where that changes no result."""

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
from .known_transformers import is_projection, is_same_in_bulk, project_runs
from .packing import naming_task
from .step_layout import TableLayout
from .task import (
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

_VALUES_IN_BULK = 2**23


@dataclass(frozen=True, eq=False)
class RowStep:
    """A RowStep is a fitted row transformer, with the layout of the rows that it was fitted on."""

    transformer: Any
    layout: TableLayout

    @classmethod
    def of(cls, transformer: Any) -> "RowStep":
        """Wrap a transformer that was fitted elsewhere, and knows only its columns' names."""
        if isinstance(transformer, RowStep):
            return transformer
        return cls(transformer, TableLayout(spelled(getattr(transformer, "feature_names_in_", ()))))

    def transform(self, X: Any) -> Any:
        """Return the rows transformed, after putting them in the fit's layout."""
        return self.transformer.transform(self.layout.arrange(X))

    def transform_runs(self, X: Any, sizes: np.ndarray) -> Any:
        """Transform runs of rows of these sizes, so that no run sways another's result."""
        if is_projection(self.transformer):
            return project_runs(self.transformer, self.layout.arrange(X), sizes)
        return self.transform(X)


def transform_rows(steps: Sequence[Any], X: Any) -> Any:
    """Return plain rows after each fitted row transformer in turn. ``X`` is not changed."""
    if steps:
        count_rows(X)  # This refuses what holds no rows, with a better message than a step's.
        X = unshared(X)
    for step in steps:
        X = RowStep.of(step).transform(X)
    return X


@dataclass(frozen=True, eq=False)
class TransformedTasks(Sequence[Task]):
    """TransformedTasks is a lazy sequence of tasks whose rows have been through one step.

    Each support and each set of queries gets the result that it would get alone. A matrix product
    rounds a row differently among other rows. The split of a pair and all that is random about a
    task follow its exact values, and so would otherwise depend on the other tasks.
    """

    tasks: Any
    step: RowStep
    is_marked: Callable[[Task, int], bool]  # Whether the step learned from a task at a position.

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, position: Any) -> Any:
        place = range(len(self))[position]
        if isinstance(place, range):
            return [self[i] for i in place]
        return self._transform_alone(as_task(self.tasks[place], place), place, {})

    def like_its_input(self) -> Sequence[Task]:
        """Return all the tasks as a list if they came as one, and else this lazy sequence."""
        if not isinstance(self.tasks, list | tuple | np.ndarray):
            return self
        tasks = [as_task(task, position) for position, task in enumerate(self.tasks)]
        done: dict[int, Task] = {}
        if is_same_in_bulk(self.step.transformer) or is_projection(self.step.transformer):
            for positions in stackable_runs(tasks):
                with suppress(ValueError, TypeError):  # It is met again alone, where it is named.
                    done.update(self._transform_in_bulk({i: tasks[i] for i in positions}))
        decks = self._transformed_decks(tasks)
        return [
            done[i] if i in done else self._transform_alone(task, i, decks)
            for i, task in enumerate(tasks)
        ]

    def _transform_in_bulk(self, tasks: dict[int, Task]) -> dict[int, Task]:
        """Transform tasks, given by position, as one table."""
        rows, sizes = stack_tasks(list(tasks.values()))
        run_sizes = sizes.ravel()  # A support, its queries, the next support...
        table = self.step.transform_runs(rows, run_sizes)
        if issparse(table):
            table = table.tocsr()
        if hasattr(table, "iloc"):  # Each run is numbered from 0, as it would be alone.
            starts = np.cumsum(run_sizes) - run_sizes
            table.index = np.arange(len(table)) - np.repeat(starts, run_sizes)
        transformed = {}
        for (position, task), (start, middle, end) in zip(
            tasks.items(), spans_of(sizes), strict=True
        ):
            others = other_fields(task)
            others["certifiable"] = self._is_certifiable(task, position)
            transformed[position] = TableTask.cut(table, start, middle, end, others)
        return transformed

    def _transformed_decks(self, tasks: list[Task]) -> dict[Deck, Deck]:
        """Transform each pool whole if that is less work than its episodes, and map their decks."""
        decks = [deck for deck in map(deck_of, tasks) if deck is not None]
        n_rows_dealt = Counter[Pool]()
        for deck in decks:
            n_rows_dealt[deck.pool] += deck.n_ways * (deck.n_shots + deck.n_queries)
        pools = {
            pool: replace(pool, X=self._transform_rows(pool.X))
            for pool, n_rows in n_rows_dealt.items()
            if n_rows >= len(pool.y)
        }
        return {
            deck: replace(deck, pool=pools[deck.pool]) for deck in set(decks) if deck.pool in pools
        }

    def _transform_alone(self, task: Any, position: int, decks: dict[Deck, Deck]) -> Task:
        """Transform one task. An episode of one of the ``decks`` only changes its deck."""
        certifiable = self._is_certifiable(task, position)
        deck = deck_of(task)
        if deck in decks:
            return Episode.cut(replace(decks[deck], certifiable=certifiable), task.number)
        untransformed = supports_and_queries({position: task})
        with naming_task(position):
            rows = {name: self._transform_rows(X) for _, name, X in untransformed}
        return replace(task, **rows, certifiable=certifiable)

    def _is_certifiable(self, task: Task, position: int) -> bool:
        return bool(task.certifiable) and not self.is_marked(task, position)

    def _transform_rows(self, X: Any) -> Any:
        return self.step.transform(stack_rows([X]))  # A copy, for those with copy=False.


def stack_tasks(tasks: list[Task]) -> tuple[Any, np.ndarray]:
    """Return a copy of the rows of tasks end to end, and their (support, query) sizes."""
    table = table_of(tasks[0])
    if table is not None and all(table_of(task) is table for task in tasks):
        rows, sizes = gather_rows(tasks)
        return stack_rows([rows]), sizes
    parts = []
    for task in tasks:
        parts += [task.X_support, task.X_query]
    counts = [0 if X is None else count_rows(X) for X in parts]
    return stack_rows([X for X in parts if X is not None]), np.reshape(counts, (-1, 2))


def spans_of(sizes: np.ndarray) -> list[list[int]]:
    """Return where each stacked task starts, where its queries start, and where it ends."""
    ends = sizes.sum(1).cumsum()
    return np.column_stack([ends - sizes.sum(1), ends - sizes[:, 1], ends]).tolist()


def stackable_runs(tasks: list[Task]) -> Iterator[list[int]]:
    """Yield bounded lists of positions of tasks whose rows stack without changing their type."""
    positions_by_key: dict[Hashable, list[int]] = {}
    for position, task in enumerate(tasks):
        key = _stacking_key(task)
        if key is not None:
            positions_by_key.setdefault(key, []).append(position)
    for positions in positions_by_key.values():
        sizes = np.array([_count_task_values(tasks[position]) for position in positions])
        run_of_task = (np.cumsum(sizes) - sizes) // _VALUES_IN_BULK
        for run in np.split(np.array(positions), np.flatnonzero(np.diff(run_of_task)) + 1):
            yield run.tolist()


def _count_task_values(task: Any) -> int:
    X = table_of(task)
    if X is None:
        X = task.X_support
        n_rows = count_rows(X) + (0 if task.X_query is None else count_rows(task.X_query))
    else:
        n_rows = task.span[2] - task.span[0]
    return n_rows * (1 if issparse(X) else math.prod(getattr(X, "shape", ())[1:]))


def _stacking_key(task: Task) -> Hashable:
    """Return a key that is equal for tasks that stack; None if it must be transformed alone."""
    table = table_of(task)
    if table is not None:
        return id(table)
    if type(task) not in (Task, TracedTask, TableTask):
        return None
    kind = _stacking_key_of_rows(task.X_support)
    return kind if task.X_query is None or _stacking_key_of_rows(task.X_query) == kind else None


def _stacking_key_of_rows(X: Any) -> Any:
    """Return the container, types and columns of some rows; None if they cannot be told."""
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


def supports_and_queries(tasks: dict[int, Task]) -> list[tuple[int, str, Any]]:
    """List the non-empty supports and queries of tasks, and check that they have equal features.

    Each item is the task's position, the name of the field, and its rows.
    """
    listed: list[tuple[int, str, Any]] = []
    for position, task in tasks.items():
        for name in ("X_support", "X_query"):
            X = getattr(task, name)
            with naming_task(position):
                if X is None or count_rows(X) == 0:
                    continue
                if listed:
                    first_position, _, first_rows = listed[0]
                    _check_same_features(X, first_rows, first_position)
            listed.append((position, name, X))
    return listed


def _check_same_features(X: Any, first_rows: Any, first_position: int) -> None:
    features = _describe_features(X)
    expected = _describe_features(first_rows)
    if features != expected:
        raise ValueError(
            f"its rows have {features}, but task {first_position} has {expected}. Give all tasks "
            "the same features."
        )


def _describe_features(X: Any) -> str:
    if is_table(X):
        return f"columns {sorted(spelled(column_names(X)))}"
    return f"shape {tuple(X.shape[1:]) if hasattr(X, 'shape') else np.shape(X[0])}"
