"""The `Task`, and the other forms in which users may write one."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from functools import cached_property
from hashlib import blake2b
from typing import Any, NoReturn

import numpy as np
from scipy.sparse import issparse

from ..data.containers import is_groupby, is_table, take_rows


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """One small classification problem. To scikit-learn it is one sample.

    Parameters
    ----------
    X_support, y_support
        The labelled rows to adapt to. Arrays, tensors, sparse matrices, DataFrames and text are
        held as they are.
    X_query, y_query : optional
        The rows to predict and score. Without them, the estimator splits the support.
    group : hashable, optional
        The unit of independence. Tasks of one group stay on one side of every split, and count
        as one sample. None means a group of its own.
    certifiable : bool
        False lets the task's group train the prior, but keeps it out of every bound.
    """

    X_support: Any
    y_support: Any
    X_query: Any = None
    y_query: Any = None
    group: Hashable = field(default=None, kw_only=True)
    certifiable: bool = field(default=True, kw_only=True)

    def __float__(self) -> NoReturn:
        # A stock transformer gets here when it tries to turn a list of tasks into a matrix.
        raise TypeError(
            "This step expects rows but was given tasks. Build the pipeline with "
            "skmeta.make_task_pipeline, or wrap the step in skmeta.TaskTransformer."
        )

    def __repr__(self) -> str:
        def size(X: Any) -> Any:
            return tuple(X.shape) if hasattr(X, "shape") else X if X is None else (len(X),)

        return (
            f"Task(support={size(self.X_support)}, query={size(self.X_query)}, "
            f"group={self.group!r}, certifiable={self.certifiable})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class PoolPart:
    """Rows of one pool that episodes were cut from. As a task's group, it is a block's id."""

    pool: str
    novel: str
    rows: np.ndarray
    n_blocks: int = 0  # How many were laid out with it.
    task_size: int = 0  # The rows that each of its episodes was cut with.
    queries_left_out: int | None = None  # Of each class, of those asked for. None if not known.

    @cached_property
    def _key(self) -> tuple[str, str, str]:
        return self.pool, self.novel, blake2b(self.rows.tobytes(), digest_size=8).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolPart) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<block {self._key[2]} of pool {self.pool[:8]}>"


@dataclass(frozen=True, eq=False, repr=False)
class TracedTask(Task):
    """A task made by this package, which therefore knows how its rows were chosen."""

    origin: PoolPart | None = field(default=None, kw_only=True)
    shuffled: bool = field(default=False, kw_only=True)  # Any other split is as good as this one.
    in_order: bool = field(default=False, kw_only=True)  # Its rows are in order of time.
    weights: np.ndarray | None = field(default=None, kw_only=True)  # Of its support, then queries.


def origin_of(task: Task) -> PoolPart | None:
    return task.group if isinstance(task.group, PoolPart) else getattr(task, "origin", None)


def as_task(item: Any, position: int) -> Task:
    if isinstance(item, Task):
        return item
    if _is_named_table(item):
        raise TypeError(
            f"Task {position} is an id and a table, as a groupby gives them. Pass the whole "
            "table, its labels and its ids to skmeta.tasks_from_groups."
        )
    if isinstance(item, tuple | list) and 2 <= len(item) <= 4:
        return Task(*item)
    if _is_torch_dataset(item):
        rows = [item[i] for i in range(len(item))] if _is_indexable(item) else list(item)
        if all(isinstance(row, tuple | list) and len(row) == 2 for row in rows):
            return Task([x for x, _ in rows], [y for _, y in rows])
    size = f" of length {len(item)}" if isinstance(item, tuple | list) else ""
    raise TypeError(
        f"Task {position} is a {type(item).__name__}{size}. Expected a Task, an (X, y) pair, "
        "a tuple (X_support, y_support, X_query, y_query), or a torch Dataset of (x, y) rows."
    )


def as_sequence(tasks: Any) -> Any:
    """Something with a length and integer indexing, which holds at least one task."""
    if isinstance(tasks, Task) or (isinstance(tasks, tuple) and _is_task(tasks)):
        raise TypeError("Expected a list of tasks but got a single task. Pass [task].")
    if is_groupby(tasks) or is_table(tasks):
        found = "table" if is_table(tasks) else "groupby"
        raise TypeError(
            f"Expected a list of tasks but got a {found}. Use skmeta.tasks_from_groups."
        )
    if isinstance(tasks, Mapping):
        raise TypeError(
            f"Expected a list of tasks but got a dict, with the keys {list(tasks)[:5]}. For tasks "
            "by name, pass its values(). For rows, pass one array, such as a tokenizer's "
            "'input_ids', or a DataFrame."
        )
    if isinstance(tasks, str) or not (isinstance(tasks, Iterable) or hasattr(tasks, "__getitem__")):
        raise TypeError(f"Expected a list of tasks but got a {type(tasks).__name__}.")
    if hasattr(tasks, "iloc") or not _is_indexable(tasks):
        tasks = list(tasks)
    if len(tasks) == 0:
        raise ValueError("Got no tasks. Pass a list with at least one Task or (X, y) pair.")
    return tasks


def holds_tasks(X: Any) -> bool:
    """Whether ``X`` is a collection of tasks, not of rows. Dimensions decide, never lengths."""
    if is_groupby(X):
        return True  # Left for `as_sequence` to explain.
    if issparse(X) or is_table(X) or X is None:
        return False
    if hasattr(X, "dtype") and (X.dtype != object or X.ndim != 1):
        return False
    if isinstance(X, Task | Mapping) or (isinstance(X, tuple) and _is_task(X)):
        return True  # Left for `as_sequence` to explain.
    if not _is_indexable(X):
        return isinstance(X, Iterable)
    if len(X) == 0:
        return True
    first = X.iloc[0] if hasattr(X, "iloc") else X[0]
    return _is_task(first) or _is_faulty_task(first)


def _is_indexable(items: Any) -> bool:
    # An IterableDataset inherits a `__getitem__` that only raises.
    is_stream = any(base.__name__ == "IterableDataset" for base in type(items).__mro__)
    return hasattr(items, "__len__") and hasattr(items, "__getitem__") and not is_stream


def _is_faulty_task(item: Any) -> bool:
    """Whether a tuple can be no row, so that its fault is best explained as a task's."""
    if not (isinstance(item, tuple) and len(item) >= 2):
        return False
    if isinstance(item[0], Mapping) or is_table(item[0]) or _is_named_table(item):
        return True
    rows, labels = _peek(item[0])[0], _peek(item[1])[0]
    return rows == (0,) or (len(rows) >= 2 and (len(labels) >= 1 or item[1] is None))


def _is_named_table(item: Any) -> bool:
    if not (isinstance(item, tuple) and len(item) == 2 and is_table(item[1])):
        return False
    if is_table(item[0]) or issparse(item[0]):
        return False
    is_several_ids = isinstance(item[0], tuple) and item[1].shape != (len(item[0]), 1)
    return is_several_ids or isinstance(item[0], str) or not hasattr(item[0], "__len__")


def _is_task(item: Any) -> bool:
    if isinstance(item, Task) or _is_torch_dataset(item):
        return True
    if not (isinstance(item, tuple | list) and 2 <= len(item) <= 4):
        return False
    (rows, first), (labels, _) = _peek(item[0]), _peek(item[1])
    is_text = len(rows) == 1 and isinstance(first, str)
    is_column = len(labels) == 2 and labels[1] == 1
    is_image_row = len(rows) == 2 and rows == labels and is_column and isinstance(item, list)
    return (len(rows) >= 2 or is_text) and (len(labels) == 1 or is_column) and not is_image_row


def _peek(value: Any) -> tuple[tuple[int, ...], Any]:
    """The shape of nested data, judged by its first entries, and the first entry if it is flat."""
    if hasattr(value, "shape"):
        is_flat = len(value.shape) == 1 and value.shape[0] > 0
        return tuple(value.shape), next(iter(value)) if is_flat else None
    if isinstance(value, tuple | list):
        return ((len(value), *_peek(value[0])[0]), value[0]) if value else ((0,), None)
    return (), None


def _is_torch_dataset(item: Any) -> bool:
    return any(base.__module__ == "torch.utils.data.dataset" for base in type(item).__mro__)


@dataclass(frozen=True, eq=False)
class Pool:
    X: Any
    y: np.ndarray
    weights: np.ndarray | None = None  # How likely each row is to be drawn, within its class.


@dataclass(frozen=True, eq=False)
class Deck:
    """The part of a pool that a run of episodes is dealt from."""

    pool: Pool
    families: list[list[np.ndarray]]  # Rows by class; an episode takes one class of a family.
    n_ways: int
    n_shots: int
    n_queries: int
    seed: int
    origin: PoolPart
    group: Hashable
    certifiable: bool
    # If these are given, `n_ways` and `n_shots` are the most, and each episode draws its own.
    least_ways: int | None = None
    least_shots: int | None = None

    def deal(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The support and query rows of one episode, the same at every call."""
        rng = np.random.default_rng([self.seed, number])
        n_ways = _between(self.least_ways, self.n_ways, rng)
        n_shots = _between(self.least_shots, self.n_shots, rng)
        hands = np.empty((n_ways, n_shots + self.n_queries), np.int64)
        chosen = rng.choice(len(self.families), n_ways, replace=False)
        for hand, family in zip(hands, (self.families[i] for i in chosen), strict=True):
            rows = family[rng.integers(len(family)) if family[1:] else 0]
            hand[:] = self._draw(rows, len(hand), rng)
        return hands[:, :n_shots].ravel(), hands[:, n_shots:].ravel()

    def _draw(self, rows: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        # A block of rows was drawn by weight already; weighing again would favour some as shots.
        if self.pool.weights is not None and self.group is None:
            weights = self.pool.weights[rows]
            return rng.choice(rows, size, replace=False, p=weights / weights.sum())
        if len(rows) <= 256:  # Three times as fast as `choice` at this size.
            return rng.permutation(rows)[:size]
        return rng.choice(rows, size, replace=False)


def _between(least: int | None, most: int, rng: np.random.Generator) -> int:
    return most if least in (None, most) else int(rng.integers(least, most + 1))


class _Dealt:
    """A field that is looked up in the pool whenever it is read."""

    def __init__(self, column: str, part: int) -> None:
        self.column, self.part = column, part

    def __get__(self, episode: "Episode | None", owner: type) -> Any:
        if episode is None:
            return self
        values = getattr(episode.deck.pool, self.column)
        return take_rows(values, episode.deck.deal(episode.number)[self.part])


class Episode(TracedTask):
    """A task that takes constant memory. `dataclasses.replace` gives a copy with real rows."""

    deck: Deck
    number: int
    X_support, y_support = _Dealt("X", 0), _Dealt("y", 0)
    X_query, y_query = _Dealt("X", 1), _Dealt("y", 1)

    @classmethod
    def cut(cls, deck: Deck, number: int) -> "Episode":
        episode = object.__new__(cls)
        for name in ("group", "certifiable", "origin"):
            object.__setattr__(episode, name, getattr(deck, name))
        object.__setattr__(episode, "deck", deck)
        object.__setattr__(episode, "number", number)
        return episode


def deck_of(task: Task) -> Deck | None:
    return getattr(task, "deck", None)


_FIELDS = tuple(field.name for field in fields(TracedTask))


class TableTask(TracedTask):
    """Cuts its rows from the table when they are first asked for, and from then on holds them.

    The table is a private copy. Cutting a small frame costs more than all else about a task.
    """

    table: Any
    span: tuple[int, int, int]  # Where the support starts, and where it and the queries end.

    @classmethod
    def cut(cls, table: Any, start: int, middle: int, end: int, others: dict[str, Any]) -> Task:
        """``others`` are its fields but for the rows."""
        task = object.__new__(cls)
        vars(task).update(others, table=table, span=(start, middle, end))
        return task

    @cached_property
    def X_support(self) -> Any:
        return take_rows(self.table, np.arange(*self.span[:2]))

    @cached_property
    def X_query(self) -> Any:
        _, middle, end = self.span
        return take_rows(self.table, np.arange(middle, end)) if middle < end else None

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle or a copy of one task must not carry the whole table.
        twin = object.__new__(TableTask)
        vars(twin).update(vars(self))
        return object.__new__, (TracedTask,), {name: getattr(twin, name) for name in _FIELDS}


def table_of(task: Task) -> Any:
    """The table that still has the task's rows. None once the user may have changed them."""
    state = vars(task)
    is_uncut = type(task) is TableTask and "X_support" not in state and "X_query" not in state
    return state["table"] if is_uncut else None


def peek(task: Task) -> Task:
    """The task, for a look at its rows that leaves them in their table."""
    return task if table_of(task) is None else copy(task)


def is_pair(task: Any) -> bool:
    """Whether a task has no queries of its own. It cuts no rows to find out."""
    if table_of(task) is not None:
        return task.span[1] == task.span[2]
    return deck_of(task) is None and task.X_query is None


def gather_rows(tasks: Sequence[Any]) -> tuple[Any, np.ndarray]:
    """The rows of tasks of one table, end to end, and the sizes of each one's two parts."""
    spans = np.array([task.span for task in tasks])
    sizes = spans[:, 2] - spans[:, 0]
    offsets = spans[:, 0] - (np.cumsum(sizes) - sizes)
    positions = np.repeat(offsets, sizes) + np.arange(sizes.sum())
    return take_rows(tasks[0].table, positions), np.diff(spans, axis=1)


def other_fields(task: Task) -> dict[str, Any]:
    """The fields of one of this package's tasks, but for the rows."""
    state = vars(task)
    return {name: state[name] for name in _FIELDS[1:] if name in state and name != "X_query"}
