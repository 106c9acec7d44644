"""Pipelines for tasks, whose row transformers learn without voiding the certificate."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import Tags, TransformerTags, get_tags
from sklearn.utils.validation import check_is_fitted

from .._pickling import Versioned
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
)
from ..data.fingerprints import hash_name, id_fingerprint, possible_fingerprints
from ..data.labels import read_targets
from .known_transformers import dates_read_as_numbers, pin_selectors
from .packing import naming_task
from .row_wise import MIXES_ROWS, is_row_wise, needs_trying, rows_to_try
from .splitting import as_seed, group_name, number_tasks, reserve_groups
from .step_layout import TableLayout
from .task import (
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
from .transforming import RowStep, TransformedTasks, supports_and_queries


def is_skipped(step: Any) -> bool:
    """Return whether a pipeline's step is only a placeholder, such as "passthrough"."""
    return step is None or isinstance(step, str)


def flattened(steps: list[Any]) -> list[Any]:
    """Return the steps, with those of a pipeline among them in its place."""
    flat = []
    for step in steps:
        is_nested = isinstance(step, Pipeline)
        flat += flattened([inner for _, inner in step.steps]) if is_nested else [step]
    return flat


def learns(step: Any) -> bool:
    """Return whether fitting a pipeline step may take anything from the data."""
    if is_skipped(step) or isinstance(step, FrozenEstimator):
        return False
    if isinstance(step, Pipeline):
        return any(learns(inner) for _, inner in step.steps)
    try:
        return not hasattr(step, "__sklearn_tags__") or get_tags(step).requires_fit
    except AttributeError:  # A mixin's tags need those of BaseEstimator.
        return True


class TaskTransformer(Versioned, BaseEstimator):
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
    _learned_from: set[int]  # The `_task_identity` of each task that the transformer learned from.
    _layout: TableLayout

    def __init__(self, transformer: Any, *, fit_size: float = 0.3, random_state: Any = 0) -> None:
        self.transformer = transformer
        self.fit_size = fit_size
        self.random_state = random_state

    def fit(self, X: Any, y: None = None) -> "TaskTransformer":
        """Fit a copy of the transformer on the rows of a share of the tasks ``X``."""
        self._fit(_as_tasks(X))
        return self

    def _fit(self, tasks: Any) -> set[int]:
        """Fit, and return the positions of the tasks that the transformer learned from."""
        if not isinstance(self.fit_size, int | float | np.number) or not 0 < self.fit_size <= 1:
            raise ValueError(f"fit_size must be a share in (0, 1]; got {self.fit_size!r}.")
        is_learning = learns(self.transformer)
        # A transformer that learns nothing still needs one task, to see the columns.
        positions = self._tasks_to_learn_from(tasks) if is_learning else [0]
        chosen = {i: as_task(tasks[i], i) for i in positions}
        blocks, labels = _rows_to_learn_from(chosen)

        transformer = clone(self.transformer)
        layout = TableLayout.of(blocks[0], dates_read_as_numbers(transformer, blocks[0]))
        if layout.in_seconds:
            pin_selectors(transformer, blocks[0])
        rows = stack_rows([layout.arrange(block) for block in blocks])
        few_rows = rows_to_try(rows) if needs_trying(transformer) else None  # A fit may edit them.
        transformer.fit(rows, labels)
        if few_rows is not None and not is_row_wise(transformer.transform, few_rows):
            raise ValueError(
                f"{type(transformer).__name__} {MIXES_ROWS}, so tasks would leak into each other. "
                "Learn such statistics in fit, as scalers do."
            )

        learned_from = chosen if is_learning else {}
        self.transformer_ = transformer
        self._layout = layout
        self._learned_from = {_task_identity(task, i) for i, task in learned_from.items()}
        return set(learned_from)

    def _tasks_to_learn_from(self, tasks: Any) -> list[int]:
        """Return the positions of all tasks of a share ``fit_size`` of the groups."""
        groups, numbers = number_tasks(tasks)
        certifiable = np.array(numbers.certifiable)
        has_blocks = any(isinstance(name, PoolPart) for name in numbers.named)
        if len(certifiable) == 1:
            share = 1.0
        elif has_blocks and not certifiable.all():
            share = 0.0  # `sample_tasks` has set tasks aside already, and blocks are scarce.
        else:
            share = self.fit_size
        rng = np.random.default_rng([as_seed(self.random_state), len(groups)])
        reserved = reserve_groups(certifiable, share, rng)
        return np.flatnonzero(reserved[groups]).tolist()

    def transform(self, X: Any) -> Sequence[Task]:
        """Return the tasks ``X`` with transformed rows: a list, or lazily if ``X`` is lazy."""
        check_is_fitted(self, "transformer_")
        learned = _LearnedTasks(identities=self._learned_from, positions=set())
        return TransformedTasks(_as_tasks(X), row_step(self), learned).like_its_input()

    def fit_transform(self, X: Any, y: None = None) -> Sequence[Task]:
        """Fit on a share of the tasks ``X``, and return all of them transformed."""
        tasks = _as_tasks(X)
        # Marking by contents would also take tasks that are equal by chance, and skew the rest.
        learned = _LearnedTasks(identities=set(), positions=self._fit(tasks))
        return TransformedTasks(tasks, row_step(self), learned).like_its_input()

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the transformed columns."""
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
        own_params = self.get_params(deep=False)
        prefixed = {
            name if name.split("__")[0] in own_params else f"transformer__{name}": value
            for name, value in params.items()
        }
        return super().set_params(**prefixed)

    def _as_row_step(self) -> RowStep:
        return RowStep(self.transformer_, self._layout)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags = TransformerTags()
        return tags


def row_step(step: Any) -> RowStep:
    """Return any fitted step of a pipeline, for tasks or for rows, as a step for plain rows."""
    if isinstance(step, FrozenEstimator) and isinstance(step.estimator, TaskTransformer):
        return row_step(step.estimator)
    return step._as_row_step() if isinstance(step, TaskTransformer) else RowStep.of(step)


def make_task_pipeline(*steps: Any, memory: Any = None, verbose: bool = False) -> Pipeline:
    """Make an ordinary `Pipeline` for tasks, with each row transformer in a `TaskTransformer`.

    Steps are named as by ``make_pipeline``, so a search can set ``pca__n_components``.
    """
    named_steps = []
    for number, (name, step) in enumerate(make_pipeline(*steps).steps, start=1):
        is_final_predictor = number == len(steps) and hasattr(step, "predict")
        if hasattr(step, "transform") and not is_final_predictor and not _takes_tasks(step):
            step = TaskTransformer(step)
        named_steps.append((name, step))
    return Pipeline(named_steps, memory=memory, verbose=verbose)


def _takes_tasks(step: Any) -> bool:
    if isinstance(step, FrozenEstimator):
        return _takes_tasks(step.estimator)
    if isinstance(step, Pipeline):
        return any(_takes_tasks(inner) for _, inner in step.steps)
    return isinstance(step, TaskTransformer)


@dataclass(frozen=True)
class _LearnedTasks:
    """Calling this tells whether a step learned from a task, by its identity or its position."""

    identities: set[int]
    positions: set[int]

    def __call__(self, task: Task, position: int) -> bool:
        if not self.identities:
            return position in self.positions
        if task.group is None:
            return _task_identity(task, position) in self.identities
        return not self.identities.isdisjoint(possible_fingerprints(group_name(task, position)))


def _as_tasks(X: Any) -> Any:
    if not holds_tasks(X):
        raise TypeError("TaskTransformer takes a list of tasks. For rows, use make_pipeline.")
    return as_sequence(X)


def _rows_to_learn_from(tasks: dict[int, Task]) -> tuple[list[Any], np.ndarray]:
    """Return the tasks' rows as a list of blocks, and all their labels. A pool's row comes once."""
    tables = [table_of(task) for task in tasks.values()]
    labels = []
    if tables[0] is not None and all(table is tables[0] for table in tables):
        rows, _ = gather_rows(list(tasks.values()))
        for task in tasks.values():
            labels += [y for y in (task.y_support, task.y_query) if y is not None]
        return [rows], np.concatenate(labels)

    blocks = []
    for pool, is_dealt in _rows_dealt(tasks.values()).items():
        blocks.append(take_rows(pool.X, np.flatnonzero(is_dealt)))
        labels.append(pool.y[is_dealt])
    other_tasks = {position: task for position, task in tasks.items() if deck_of(task) is None}
    for position, name, X in supports_and_queries(other_tasks):
        label_name = name.replace("X", "y")
        with naming_task(position):
            y = getattr(tasks[position], label_name)
            labels.append(read_targets(y, count_rows(X), label_name))
        blocks.append(X)
    return blocks, np.concatenate(labels)


def _rows_dealt(tasks: Iterable[Any]) -> dict[Pool, np.ndarray]:
    """Return for each pool a mask of the rows that the episodes among these tasks use."""
    masks: dict[Pool, np.ndarray] = {}
    for task in tasks:
        deck = deck_of(task)
        if deck is not None:
            is_dealt = masks.setdefault(deck.pool, np.zeros(len(deck.pool.y), dtype=bool))
            is_dealt[np.concatenate(deck.deal(task.number))] = True
    return masks


def _task_identity(task: Any, position: int) -> int:
    """Return a hash by which a task is recognised later: of its group, or else of its contents."""
    if task.group is not None:
        return id_fingerprint(group_name(task, position))
    deck = deck_of(task)
    if deck is not None:
        return hash_name((deck.origin.pool, deck.seed, task.number))
    digest = blake2b(digest_size=8)
    for X in (task.X_support, task.y_support, task.X_query):
        with naming_task(position):
            arrays = _contents(X)
        for values in arrays:
            if values.dtype.kind in "biuf":
                digest.update(values.astype(np.float64).tobytes())
            else:
                digest.update(repr(values.tolist()).encode())
    return int.from_bytes(digest.digest(), "little")


def _contents(X: Any) -> list[np.ndarray]:
    """Return arrays that hold the values of ``X``, whatever the order of its named columns."""
    check_holds_rows(X)
    names = spelled(column_names(X))
    if len(set(names)) == len(names):
        X = in_column_order(indexable(X), tuple(sorted(names)))
    return [X.tocsr().data, X.tocsr().indices] if issparse(X) else [to_numpy(X)]


def learning_step_around() -> str | None:
    """Return the name of a step that has learned from the data of the `fit` that calls this."""
    return next((name for name, _, _ in learning_fits_around()), None)


def learning_fits_around() -> Iterator[tuple[str, Any, Any]]:
    """Yield such a step's name, its wrapper and that wrapper's ``X``, from the innermost outward.

    Without this, ``pipeline[-1]`` would hand out the guarantees that the pipeline is refused.
    """
    for method, caller, X in callers():
        steps = []
        if isinstance(caller, Pipeline) and method != "_fit":
            steps = [step for _, step in caller.steps[:-1]]
        elif isinstance(caller, TransformedTargetRegressor):
            steps = [caller.transformer]
        for step in steps:
            if learns(step) and not _takes_tasks(step):  # That keeps to tasks of its own.
                yield type(step).__name__, caller, X
                break


def callers() -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the ``self`` and the ``X`` of each fitting method that leads to this call.

    scikit-learn tells an estimator nothing of what wraps it, so this looks up the stack of calls.
    """
    frame = inspect.currentframe()
    while frame is not None:
        method = frame.f_code.co_name
        if method.startswith("fit") or method in ("_fit", "refit"):
            yield method, frame.f_locals.get("self"), frame.f_locals.get("X")
        frame = frame.f_back


def refuse_stock_step_on_tasks() -> None:
    """Raise if a pipeline is about to hand a list of tasks to one of scikit-learn's row steps.

    That step would fail inside NumPy, before any code of ours ran. So this is called when the
    pipeline checks its last step, and looks up the stack of calls for the pipeline's data.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_fit":
        frame = frame.f_back
    pipeline = None if frame is None else frame.f_locals.get("self")
    if frame is None or not isinstance(pipeline, Pipeline):
        return
    step: Any = pipeline
    while isinstance(step, Pipeline | FrozenEstimator):
        inner = [step.estimator] if isinstance(step, FrozenEstimator) else dict(step.steps).values()
        step = next((each for each in inner if not isinstance(each, str | None)), None)
    # A function, like a step of the user's own, may have been written for tasks.
    is_stock = type(step).__module__.startswith("sklearn.") and hasattr(step, "transform")
    X, y = map(frame.f_locals.get, "Xy")
    has_tasks = (y is None or isinstance(X, list)) and holds_tasks(X)  # Texts may come as a stream.
    if is_stock and type(step) is not FunctionTransformer and has_tasks:
        raise TypeError(
            f"{type(step).__name__} expects rows but was given tasks. Build the pipeline with "
            "skmeta.make_task_pipeline, or wrap the step in skmeta.TaskTransformer."
        )
