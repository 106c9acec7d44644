"""Row transformers applied to tasks, without voiding the certificate."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils import Tags, TransformerTags, get_tags
from sklearn.utils.validation import check_is_fitted

from ..data.containers import (
    check_holds_rows,
    column_names,
    count_rows,
    in_column_order,
    indexable,
    spelled,
    stack_rows,
    take_rows,
    to_numpy,
    unshared,
)
from ..data.fingerprints import hash_name, id_fingerprint, possible_fingerprints
from ..data.labels import read_targets
from ..tasks.packing import naming_task
from ..tasks.splitting import as_seed, group_name, number_tasks, reserve_groups
from ..tasks.task import (
    Pool,
    PoolPart,
    Task,
    as_sequence,
    as_task,
    deck_of,
    gather_rows,
    holds_tasks,
    table_of,
)
from .known_transformers import dates_read_as_numbers, pin_selectors
from .layout import TableLayout
from .transforming import RowStep, TransformedTasks, row_parts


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
    _layout: TableLayout | None = None  # The first release kept none.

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
        parts, labels = _labelled_parts(chosen)
        transformer = clone(self.transformer)
        layout = TableLayout.of(parts[0], dates_read_as_numbers(transformer, parts[0]))
        if layout.in_seconds:
            pin_selectors(transformer, parts[0])
        rows = stack_rows([layout.arrange(part) for part in parts])
        transformer.fit(rows, labels)
        _check_row_wise(transformer, rows)
        learned = chosen if is_learning else {}
        self.transformer_ = transformer
        self._layout = layout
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
        marks = _Marks(self._learned_from, set())
        return TransformedTasks(_checked(X), row_step(self), marks).like_its_input()

    def fit_transform(self, X: Any, y: None = None) -> Sequence[Task]:
        """`fit`, then `transform`."""
        tasks = _checked(X)
        # Marking by contents would also take tasks that are equal by chance, and skew the rest.
        marks = _Marks(set(), self._fit(tasks))
        return TransformedTasks(tasks, row_step(self), marks).like_its_input()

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


def row_step(step: Any) -> RowStep:
    """A fitted step of a pipeline, for tasks or for rows, as one for plain rows."""
    if isinstance(step, FrozenEstimator) and isinstance(step.estimator, TaskTransformer):
        return row_step(step.estimator)
    if not isinstance(step, TaskTransformer):
        return RowStep.of(step)
    if step._layout is None:
        return RowStep.of(step.transformer_)
    return RowStep(step.transformer_, step._layout)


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


@dataclass(frozen=True)
class _Marks:
    """Tells the tasks that a step learned from."""

    identities: set[int]
    positions: set[int]

    def __call__(self, task: Task, position: int) -> bool:
        if not self.identities:
            return position in self.positions
        if task.group is None:
            return _identity(task, position) in self.identities
        return not self.identities.isdisjoint(possible_fingerprints(group_name(task, position)))


def _checked(X: Any) -> Any:
    if not holds_tasks(X):
        raise TypeError("TaskTransformer takes a list of tasks. For rows, use make_pipeline.")
    return as_sequence(X)


def _labelled_parts(tasks: dict[int, Task]) -> tuple[list[Any], np.ndarray]:
    """The rows to learn from, in parts, with each row of a pool once. And all their labels."""
    rows, labels, dealt = [], [], dict[Pool, np.ndarray]()
    for task in tasks.values():
        if deck := deck_of(task):
            used = dealt.setdefault(deck.pool, np.zeros(len(deck.pool.y), dtype=bool))
            used[np.concatenate(deck.deal(task.number))] = True  # type: ignore[attr-defined]
    for pool, used in dealt.items():
        rows.append(take_rows(pool.X, np.flatnonzero(used)))
        labels.append(pool.y[used])
    tables = [table_of(task) for task in tasks.values()]
    if all(table is tables[0] is not None for table in tables):
        labels = [y for t in tasks.values() for y in (t.y_support, t.y_query) if y is not None]
        return [gather_rows(list(tasks.values()))[0]], np.concatenate(labels)
    for position, name, X in row_parts({i: t for i, t in tasks.items() if not deck_of(t)}):
        label_name = name.replace("X", "y")
        with naming_task(position):
            y = getattr(tasks[position], label_name)
            labels.append(read_targets(y, count_rows(X), label_name))
        rows.append(X)
    return rows, np.concatenate(labels)


def _identity(task: Any, position: int) -> int:
    """Recognises a task's group later on; a task without one is known by its contents."""
    if task.group is not None:
        return id_fingerprint(group_name(task, position))
    if deck := deck_of(task):
        return hash_name((deck.origin.pool, deck.seed, task.number))
    digest = blake2b(digest_size=8)
    for X in (task.X_support, task.y_support, task.X_query):
        with naming_task(position):
            check_holds_rows(X)
            names = spelled(column_names(X))
            if len(set(names)) == len(names):
                X = in_column_order(indexable(X), tuple(sorted(names)))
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


def learning_step_before(estimator: Any) -> str | None:
    """The name of such a step, in any pipeline whose ``fit`` is running this estimator's.

    scikit-learn tells a step nothing of its pipeline, so this looks up the stack of calls.
    Otherwise ``pipeline[-1]`` would hand out the guarantees that the pipeline is refused.
    """
    frame = inspect.currentframe()
    while frame is not None:
        is_fit = frame.f_code.co_name.startswith("fit")
        caller = frame.f_locals.get("self") if is_fit else None
        if isinstance(caller, Pipeline) and _ends_in(caller, type(estimator)):
            for _, step in caller.steps[:-1]:
                if learns(step):
                    return type(step).__name__
        frame = frame.f_back
    return None


def _ends_in(model: Any, kind: type) -> bool:
    """A search fits clones, so it is the kind that tells."""
    while not isinstance(model, kind):
        model = (
            model.steps[-1][1] if isinstance(model, Pipeline) else getattr(model, "estimator", None)
        )
        if model is None:
            return False
    return True
