"""Row transformers applied to tasks, without voiding the certificate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils import Tags, TransformerTags, get_tags
from sklearn.utils.validation import check_is_fitted

from .hashing import hash_name
from .labels import read_targets
from .packing import naming_task
from .pools import Deck, Episode, Pool, deck_of
from .rows import count_rows, stack_rows, take_rows, to_numpy, unshared
from .splitting import as_seed, group_name, number_tasks, reserve_groups
from .task import PoolPart, Task, as_sequence, as_task, holds_tasks


def learns(step: Any) -> bool:
    """Whether fitting a pipeline step may take anything from the data."""
    if step is None or isinstance(step, str | FrozenEstimator):
        return False
    if isinstance(step, Pipeline):
        return any(learns(inner) for _, inner in step.steps)
    return not hasattr(step, "__sklearn_tags__") or get_tags(step).requires_fit


class TaskTransformer(BaseEstimator):
    """Apply a row transformer to the rows of tasks.

    A transformer that learns is fitted on a share of the groups only. Their tasks are marked
    ``certifiable=False``, at every later `transform` too, so they train the prior and stay out of
    the bound. The transformer's own parameters can be set without the ``transformer__`` prefix.

    Parameters
    ----------
    transformer : scikit-learn transformer
        It must treat each row on its own once it is fitted.
    fit_size : float in (0, 1]
        The share of groups to learn from. Groups that are marked already are all used, and count
        towards it. Blocks from `sample_tasks` are taken only if no task is marked.
    random_state : int, RandomState, Generator or None
        Picks those groups.

    Attributes
    ----------
    transformer_
        The fitted copy of ``transformer``.
    """

    transformer_: Any
    _learned_from: set[int]

    def __init__(self, transformer: Any, *, fit_size: float = 0.3, random_state: Any = 0) -> None:
        self.transformer = transformer
        self.fit_size = fit_size
        self.random_state = random_state

    def fit(self, X: Any, y: None = None) -> "TaskTransformer":
        """Fit a copy of the transformer on the rows of a share of the tasks ``X``."""
        self._fit(_checked(X))
        return self

    def _fit(self, tasks: Any) -> set[int]:
        """Returns the positions of the tasks that the transformer learned from."""
        if not isinstance(self.fit_size, int | float | np.number) or not 0 < self.fit_size <= 1:
            raise ValueError(f"fit_size must be a share in (0, 1]; got {self.fit_size!r}.")
        is_learning = learns(self.transformer)
        chosen = {i: as_task(tasks[i], i) for i in (self._reserve(tasks) if is_learning else [0])}
        rows, labels = _labelled_rows(chosen)
        transformer = clone(self.transformer)
        transformer.fit(rows, labels)
        _check_row_wise(transformer, rows)
        learned = chosen if is_learning else {}
        self.transformer_ = transformer
        self._learned_from = {_identity(task, i) for i, task in learned.items()}
        return set(learned)

    def _reserve(self, tasks: Any) -> list[int]:
        groups, numbers = number_tasks(tasks)
        certifiable = np.array(numbers.certifiable)
        has_blocks = any(isinstance(name, PoolPart) for name in numbers.named)
        share = 0 if has_blocks and not certifiable.all() else self.fit_size
        rng = np.random.default_rng([as_seed(self.random_state), len(groups)])
        reserved = reserve_groups(certifiable, share if len(certifiable) > 1 else 1, rng)
        return np.flatnonzero(reserved[groups]).tolist()

    def transform(self, X: Any) -> Sequence[Task]:
        """The tasks ``X`` with transformed rows: a list, or a lazy sequence if ``X`` is one."""
        check_is_fitted(self, "transformer_")
        view = _TransformedTasks(_checked(X), self.transformer_, self._learned_from, set())
        return view.like_its_input()

    def fit_transform(self, X: Any, y: None = None) -> Sequence[Task]:
        """`fit`, then `transform`."""
        tasks = _checked(X)
        # Marking by contents would also take tasks that are equal by chance, and skew the rest.
        positions = self._fit(tasks)
        return _TransformedTasks(tasks, self.transformer_, set(), positions).like_its_input()

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the transformed columns."""
        check_is_fitted(self, "transformer_")
        return self.transformer_.get_feature_names_out(input_features)

    def set_output(self, *, transform: str | None = None) -> "TaskTransformer":
        """Choose the container of the rows inside the tasks, as for any transformer."""
        for transformer in (self.transformer, getattr(self, "transformer_", None)):
            if hasattr(transformer, "set_output"):
                transformer.set_output(transform=transform)  # type: ignore[union-attr]
        return self

    def set_params(self, **params: Any) -> "TaskTransformer":
        """Set parameters of this step, or of the transformer inside it."""
        own = self.get_params(deep=False)
        prefixed = {
            name if name.split("__")[0] in own else f"transformer__{name}": value
            for name, value in params.items()
        }
        return super().set_params(**prefixed)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags = TransformerTags()
        return tags


def make_task_pipeline(*steps: Any, memory: Any = None, verbose: bool = False) -> Pipeline:
    """A stock `Pipeline` for tasks: every row transformer is wrapped in a `TaskTransformer`.

    Steps are named as by ``make_pipeline``, so a search can set ``pca__n_components``.
    """

    def wrapped(step: Any, is_last: bool) -> Any:
        is_row_step = hasattr(step, "transform") and not (is_last and hasattr(step, "predict"))
        return TaskTransformer(step) if is_row_step and not _takes_tasks(step) else step

    named = make_pipeline(*steps).steps
    return Pipeline(
        [(name, wrapped(step, name == named[-1][0])) for name, step in named],
        memory=memory,
        verbose=verbose,
    )


def _takes_tasks(step: Any) -> bool:
    if isinstance(step, FrozenEstimator):
        return _takes_tasks(step.estimator)
    if isinstance(step, Pipeline):
        return any(_takes_tasks(inner) for _, inner in step.steps)
    return isinstance(step, TaskTransformer)


@dataclass(frozen=True, eq=False)
class _TransformedTasks(Sequence[Task]):
    """Transforms each support and each set of queries alone.

    A matrix product rounds a row differently among other rows. The split of a pair and all that is
    random about a task follow its exact values, and so would depend on the other tasks.
    """

    tasks: Any
    transformer: Any
    marked_identities: set[int]
    marked_positions: set[int]

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, position: Any) -> Any:
        place = range(len(self))[position]
        return [self[i] for i in place] if isinstance(place, range) else self._task(place, {})

    def like_its_input(self) -> Sequence[Task]:
        if not isinstance(self.tasks, list | tuple | np.ndarray):
            return self
        decks = self._transformed_decks()
        return [self._task(position, decks) for position in range(len(self))]

    def _transformed_decks(self) -> dict[Deck, Deck]:
        """Episodes stay indices: each pool is transformed once, if that is the smaller job."""
        decks = [deck for task in self.tasks if (deck := deck_of(task))]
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

    def _task(self, position: int, decks: dict[Deck, Deck]) -> Task:
        task: Any = as_task(self.tasks[position], position)
        certifiable = bool(task.certifiable) and not self._is_marked(task, position)
        if (deck := deck_of(task)) and deck in decks:
            return Episode.cut(replace(decks[deck], certifiable=certifiable), task.number)
        parts = _row_parts({position: task})
        with naming_task(position):
            rows = {name: self._rows(X) for _, name, X in parts}
        return replace(task, **rows, certifiable=certifiable)

    def _is_marked(self, task: Task, position: int) -> bool:
        if position in self.marked_positions:
            return True
        return bool(self.marked_identities) and _identity(task, position) in self.marked_identities

    def _rows(self, X: Any) -> Any:
        X = _in_fitted_order(X, self.transformer)
        return self.transformer.transform(stack_rows([X]))  # A copy, for those with copy=False.


def transform_rows(transformers: list[Any], X: Any) -> Any:
    """Plain rows after each fitted row transformer in turn. ``X`` is left as it is."""
    X = unshared(X) if transformers else X
    for transformer in transformers:
        X = transformer.transform(_in_fitted_order(X, transformer))
    return X


def _in_fitted_order(X: Any, transformer: Any) -> Any:
    """A table that has the columns that the transformer was fitted on, in that order."""
    names = list(getattr(transformer, "feature_names_in_", []))
    columns = list(getattr(X, "columns", names))
    return X[names] if columns != names and set(columns) == set(names) else X


def _checked(X: Any) -> Any:
    if not holds_tasks(X):
        raise TypeError("TaskTransformer takes a list of tasks. For rows, use make_pipeline.")
    return as_sequence(X)


def _row_parts(tasks: dict[int, Task]) -> list[tuple[int, str, Any]]:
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
                if parts and _layout(X) != _layout(parts[0][2]):
                    raise ValueError(
                        f"its rows have {_layout(X)}, but task {parts[0][0]} has "
                        f"{_layout(parts[0][2])}. Give all tasks the same features."
                    )
            parts.append((position, name, X))
    return parts


def _layout(X: Any) -> str:
    if hasattr(X, "columns"):
        return f"columns {sorted(map(str, X.columns))}"
    return f"shape {tuple(X.shape[1:]) if hasattr(X, 'shape') else np.shape(X[0])}"


def _labelled_rows(tasks: dict[int, Task]) -> tuple[Any, np.ndarray]:
    """The rows to learn from, with each row of a pool once."""
    rows, labels, dealt = [], [], dict[Pool, np.ndarray]()
    for task in tasks.values():
        if deck := deck_of(task):
            used = dealt.setdefault(deck.pool, np.zeros(len(deck.pool.y), dtype=bool))
            used[np.concatenate(deck.deal(task.number))] = True  # type: ignore[attr-defined]
    for pool, used in dealt.items():
        rows.append(take_rows(pool.X, np.flatnonzero(used)))
        labels.append(pool.y[used])
    for position, name, X in _row_parts({i: t for i, t in tasks.items() if not deck_of(t)}):
        label_name = name.replace("X", "y")
        with naming_task(position):
            y = getattr(tasks[position], label_name)
            labels.append(read_targets(y, count_rows(X), label_name))
        rows.append(X)
    return stack_rows(rows), np.concatenate(labels)


def _identity(task: Any, position: int) -> int:
    """Recognises a task's group later on; a task without one is known by its contents."""
    if task.group is not None:
        return hash_name(group_name(task, position))
    if deck := deck_of(task):
        return hash_name((deck.origin.pool, deck.seed, task.number))
    digest = blake2b(digest_size=8)
    for X in (task.X_support, task.y_support, task.X_query):
        if hasattr(X, "columns"):
            X = X[sorted(X.columns, key=str)]
        with naming_task(position):
            arrays = (X.tocsr().data, X.tocsr().indices) if issparse(X) else (to_numpy(X),)
        for values in arrays:
            is_numeric = values.dtype.kind in "biuf"
            digest.update(
                values.astype(np.float64).tobytes()
                if is_numeric
                else repr(values.tolist()).encode()
            )
    return int.from_bytes(digest.digest(), "little")


def _check_row_wise(transformer: Any, rows: Any) -> None:
    count = min(8, count_rows(rows))
    together, alone = (
        take_rows(transformer.transform(unshared(take_rows(rows, slice(0, size)))), slice(0, 1))
        for size in (count, 1)
    )
    a, b = (X.toarray() if issparse(X) else to_numpy(X) for X in (together, alone))
    if a.dtype.kind == "f" and not (
        a.shape == b.shape
        and np.allclose(a, b, 1e-3, 1e-3 * np.nan_to_num(np.abs(a)).max(), equal_nan=True)
    ):
        raise ValueError(
            f"{type(transformer).__name__} gives a row another result alone than among others, so "
            "tasks would leak into each other. Learn such statistics in fit, as scalers do."
        )
