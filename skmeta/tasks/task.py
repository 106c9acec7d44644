"""The `Task`, the kinds of task that this package makes, and the forms that users may write.

An `Episode` and a `TableTask` are tasks that hold no rows until asked: one deals them from a
`Pool`, and the other cuts them from a table.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from hashlib import blake2b
from typing import Any, NoReturn

import numpy as np
from scipy.sparse import issparse

from .._sharing import cached_property
from ..data.containers import is_groupby, is_table, take_rows


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """A Task is one small learning problem. To scikit-learn it is one sample.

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
        def shape_of(X: Any) -> tuple[int, ...] | None:
            if X is None:
                return None
            return tuple(X.shape) if hasattr(X, "shape") else (len(X),)

        return (
            f"Task(support={shape_of(self.X_support)}, query={shape_of(self.X_query)}, "
            f"group={self.group!r}, certifiable={self.certifiable})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class PoolPart:
    """A PoolPart names the rows of a pool that some episodes were cut from.

    A *block* is a part that overlaps no other. It serves as the group of its episodes.
    """

    pool: str  # A digest of the pool's rows.
    novel: str  # What will be new in future tasks, as in `sample_tasks`.
    rows: np.ndarray  # Sorted positions in the pool.
    n_blocks: int = 0  # How many blocks were laid out in the same call.
    task_size: int = 0  # The least number of rows that one of its episodes was cut with.
    # How many fewer queries of each class it has than were asked for. None if that is not known.
    queries_left_out: int | None = None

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
    """A TracedTask was made by this package, and so knows how its rows were chosen."""

    origin: PoolPart | None = field(default=None, kw_only=True)
    shuffled: bool = field(default=False, kw_only=True)  # Any other split is as good as this one.
    in_order: bool = field(default=False, kw_only=True)  # Its rows are in order of time.
    weights: np.ndarray | None = field(default=None, kw_only=True)  # Of its support, then queries.


def origin_of(task: Task) -> PoolPart | None:
    """Return the part of a pool that a task was cut from, or None."""
    return task.group if isinstance(task.group, PoolPart) else getattr(task, "origin", None)


def as_task(item: Any, position: int) -> Task:
    """Return a Task for any form in which a user may write one. ``position`` is for errors."""
    if isinstance(item, Task):
        return item
    if _is_groupby_item(item):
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
    """Return a user's tasks as something with a length and positions, and refuse if empty."""
    if isinstance(tasks, Task) or (isinstance(tasks, tuple) and _is_task(tasks)):
        raise TypeError("Expected a list of tasks but got a single task. Pass [task].")
    if is_groupby(tasks) or is_table(tasks):
        kind = "table" if is_table(tasks) else "groupby"
        raise TypeError(f"Expected a list of tasks but got a {kind}. Use skmeta.tasks_from_groups.")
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
    """Return whether ``X`` holds tasks, not rows. Dimensions decide, never lengths."""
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
    """Return whether a tuple cannot be a row, so that its fault is best explained as a task's."""
    if not (isinstance(item, tuple) and len(item) >= 2):
        return False
    if isinstance(item[0], Mapping) or is_table(item[0]) or _is_groupby_item(item):
        return True
    X_shape, _ = _shape_and_first(item[0])
    y_shape, _ = _shape_and_first(item[1])
    return X_shape == (0,) or (len(X_shape) >= 2 and (len(y_shape) >= 1 or item[1] is None))


def _is_groupby_item(item: Any) -> bool:
    """Return whether an item is an id and its table, as iterating over a groupby gives."""
    if not (isinstance(item, tuple) and len(item) == 2 and is_table(item[1])):
        return False
    if is_table(item[0]) or issparse(item[0]):
        return False
    is_several_ids = isinstance(item[0], tuple) and item[1].shape != (len(item[0]), 1)
    return is_several_ids or isinstance(item[0], str) or not hasattr(item[0], "__len__")


def _is_task(item: Any) -> bool:
    """Return whether an item has the dimensions of a task: rows first, and then their labels."""
    if isinstance(item, Task) or _is_torch_dataset(item):
        return True
    if not (isinstance(item, tuple | list) and 2 <= len(item) <= 4):
        return False
    X_shape, first_row = _shape_and_first(item[0])
    y_shape, _ = _shape_and_first(item[1])
    X_is_text = len(X_shape) == 1 and isinstance(first_row, str)
    y_is_column = len(y_shape) == 2 and y_shape[1] == 1
    if y_is_column and X_shape == y_shape and isinstance(item, list):
        return False  # It is one small image with a single channel, as nested lists.
    return (len(X_shape) >= 2 or X_is_text) and (len(y_shape) == 1 or y_is_column)


def _shape_and_first(value: Any) -> tuple[tuple[int, ...], Any]:
    """Return the shape of nested data, judged by its first entries, and the first entry."""
    if hasattr(value, "shape"):
        is_flat = len(value.shape) == 1 and value.shape[0] > 0
        return tuple(value.shape), next(iter(value)) if is_flat else None
    if not isinstance(value, tuple | list):
        return (), None
    if len(value) == 0:
        return (0,), None
    inner_shape, _ = _shape_and_first(value[0])
    return (len(value), *inner_shape), value[0]


def _is_torch_dataset(item: Any) -> bool:
    return any(base.__module__ == "torch.utils.data.dataset" for base in type(item).__mro__)


@dataclass(frozen=True, eq=False)
class Pool:
    """A Pool holds the labelled rows that episodes are sampled from."""

    X: Any
    y: np.ndarray
    weights: np.ndarray | None = None  # How likely each row is to be drawn, within its class.


@dataclass(frozen=True, eq=False)
class Deck:
    """A Deck is the recipe for a series of episodes: which rows of a pool, and how many."""

    pool: Pool
    # A family is a list of classes that are tied together, each given by the positions of its
    # rows. An episode takes at most one class of a family.
    families: list[list[np.ndarray]]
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
        """Return the positions of one episode's support and queries, the same at every call."""
        rng = np.random.default_rng([self.seed, number])
        n_ways = _draw_between(self.least_ways, self.n_ways, rng)
        n_shots = _draw_between(self.least_shots, self.n_shots, rng)
        rows_per_class = n_shots + self.n_queries
        drawn = np.empty((n_ways, rows_per_class), np.int64)
        for way, chosen in enumerate(rng.choice(len(self.families), n_ways, replace=False)):
            family = self.families[chosen]
            class_rows = family[rng.integers(len(family))] if len(family) > 1 else family[0]
            drawn[way] = self._draw(class_rows, rows_per_class, rng)
        return drawn[:, :n_shots].ravel(), drawn[:, n_shots:].ravel()

    def _draw(self, rows: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        # A block of rows was drawn by weight already; weighing again would favour some as shots.
        if self.pool.weights is not None and self.group is None:
            weights = self.pool.weights[rows]
            return rng.choice(rows, size, replace=False, p=weights / weights.sum())
        if len(rows) <= 256:  # Three times as fast as `choice` at this size.
            return rng.permutation(rows)[:size]
        return rng.choice(rows, size, replace=False)


def _draw_between(least: int | None, most: int, rng: np.random.Generator) -> int:
    return most if least in (None, most) else int(rng.integers(least, most + 1))


class _DealtField:
    """A field of an episode that is looked up in the pool whenever it is read."""

    def __init__(self, pool_field: str, is_query: bool) -> None:
        self.pool_field = pool_field
        self.is_query = is_query

    def __get__(self, episode: "Episode | None", owner: type) -> Any:
        if episode is None:
            return self
        support, query = episode.deck.deal(episode.number)
        values = getattr(episode.deck.pool, self.pool_field)
        return take_rows(values, query if self.is_query else support)


class Episode(TracedTask):
    """An Episode is a task that holds only its deck and its number, and so takes no memory.

    `dataclasses.replace` gives a copy with real rows.
    """

    deck: Deck
    number: int
    X_support = _DealtField("X", is_query=False)
    y_support = _DealtField("y", is_query=False)
    X_query = _DealtField("X", is_query=True)
    y_query = _DealtField("y", is_query=True)

    @classmethod
    def cut(cls, deck: Deck, number: int) -> "Episode":
        """Return the deck's episode of this number."""
        episode = object.__new__(cls)
        for name in ("group", "certifiable", "origin"):
            object.__setattr__(episode, name, getattr(deck, name))
        object.__setattr__(episode, "deck", deck)
        object.__setattr__(episode, "number", number)
        return episode


def deck_of(task: Task) -> Deck | None:
    """Return the deck that an episode is dealt from, or None for any other task."""
    return getattr(task, "deck", None)


_TRACED_FIELDS = tuple(field.name for field in fields(TracedTask))


class TableTask(TracedTask):
    """A TableTask is a run of one table's rows, so that many can be read or transformed at once.

    Cutting a small frame costs more than all else about a task. So the rows are cut only when they
    are first asked for, and are held from then on. The table is a private copy.
    """

    table: Any
    span: tuple[int, int, int]  # Where the support starts, and where it and the queries end.

    @classmethod
    def cut(cls, table: Any, start: int, middle: int, end: int, others: dict[str, Any]) -> Task:
        """Return a task with the support ``start:middle`` and the queries ``middle:end``.

        ``others`` gives its other fields by name.
        """
        task = object.__new__(cls)
        vars(task).update(others, table=table, span=(start, middle, end))
        return task

    @cached_property
    def X_support(self) -> Any:
        """The support's rows, cut from the table at the first reading."""
        return take_rows(self.table, np.arange(*self.span[:2]))

    @cached_property
    def X_query(self) -> Any:
        """The queries' rows, cut likewise; None if there are none."""
        _, middle, end = self.span
        return take_rows(self.table, np.arange(middle, end)) if middle < end else None

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle or a copy of one task must not carry the whole table.
        twin = object.__new__(TableTask)
        vars(twin).update(vars(self))
        return object.__new__, (TracedTask,), {name: getattr(twin, name) for name in _TRACED_FIELDS}


def table_of(task: Task) -> Any:
    """Return the table that still holds a task's rows; None once the user may have changed them."""
    state = vars(task)
    is_uncut = type(task) is TableTask and "X_support" not in state and "X_query" not in state
    return state["table"] if is_uncut else None


def peek(task: Task) -> Task:
    """Return a task whose rows can be read without cutting the original from its table."""
    return task if table_of(task) is None else copy(task)


def is_pair(task: Any) -> bool:
    """Return whether a task has no queries of its own, without cutting any rows to find out."""
    if table_of(task) is not None:
        return task.span[1] == task.span[2]
    return deck_of(task) is None and task.X_query is None


def gather_rows(tasks: Sequence[Any]) -> tuple[Any, np.ndarray]:
    """Return the rows of tasks of one table end to end, and their (support, query) sizes."""
    spans = np.array([task.span for task in tasks])
    sizes = spans[:, 2] - spans[:, 0]
    offsets = spans[:, 0] - (np.cumsum(sizes) - sizes)
    positions = np.repeat(offsets, sizes) + np.arange(sizes.sum())
    return take_rows(tasks[0].table, positions), np.diff(spans, axis=1)


def other_fields(task: Task) -> dict[str, Any]:
    """Return by name the fields that a task of this package holds, except its rows."""
    state = vars(task)
    names = [name for name in _TRACED_FIELDS if name not in ("X_support", "X_query")]
    return {name: state[name] for name in names if name in state}
