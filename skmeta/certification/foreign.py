"""Scoring a scikit-learn classifier or regressor, or a plain function, on tasks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed

from ..data.containers import count_rows, to_numpy, unshared
from ..data.labels import join_labels, read_labels, read_numbers, read_targets
from ..estimators.few_shot import BaseFewShot
from ..estimators.wrappers import frozen_estimators_in, frozen_steps, parts_of
from ..evidence.claims import tasks_as_samples
from ..evidence.designs import HeldOut
from ..evidence.evidence import CertifiedSamples
from ..evidence.scoring import PredictionSource, Scores
from ..fitting.training_set import CheckedTasks
from ..losses.names import kind_of
from ..tasks.packing import naming_task
from ..tasks.predictions import Predicted
from ..tasks.targets import Classes, Numbers
from ..tasks.task import Task, as_task
from .model_on_tasks import EstimatorOnTasks, ModelOnTasks
from .stand_ins import stand_ins, with_pairs_split

_TASKS_TO_TELL_TARGETS = 20
_ALL_BUT_PERFECT = 0.01  # Of the loss's range.
_FEWEST_TASKS = 5  # Fewer can be faultless by luck.


@dataclass(frozen=True, eq=False, kw_only=True)
class ForeignOnTasks(ModelOnTasks):
    """A model that is not skmeta's. An estimator is fitted anew on each support, unless frozen."""

    model: Any
    tasks: Any  # With their own rows, and each with queries.
    n_jobs: int | None

    @classmethod
    def of(
        cls,
        model: Any,
        tasks: Any,
        support_size: Any,
        n_jobs: Any,
        target: str,
        takes_known_groups: bool,
    ) -> "ForeignOnTasks":
        """Check the tasks, whatever their rows hold, and split those that are pairs."""
        for part in parts_of(model):
            if isinstance(part, BaseFewShot) and part.estimator is not None:
                # Its clones keep a fit, so this refuses tasks which that fit has seen.
                EstimatorOnTasks.of(part.estimator, tasks, support_size, n_jobs, takes_known_groups)

        numeric, packer = stand_ins(tasks, support_size)
        packer = replace(
            packer,
            target=Numbers() if target == "numbers" else Classes(),
            takes_empty_support=not _is_refitted(model),
        )
        checked = CheckedTasks.read(numeric, packer)
        return cls(
            checked=checked,
            is_certifiable=checked.summary.certifiable[checked.summary.groups],
            target=target,
            cap=None,
            model=model,
            tasks=with_pairs_split(tasks, support_size),
            n_jobs=n_jobs,
        )

    def labels(self) -> list[Any]:
        if not hasattr(self.model, "classes_") or _is_refitted(self.model):
            return super().labels()
        return np.asarray(self.model.classes_).tolist()

    def predictions(self, positions: np.ndarray, needs_probabilities: bool) -> PredictionSource:
        if needs_probabilities and self.target == "numbers":
            raise ValueError("A regressor has no probabilities. Use response_method='predict'.")
        wanted = "probabilities" if needs_probabilities else self.target
        return _TaskByTask(self, positions, wanted)

    def samples(self, positions: np.ndarray, scores: Scores) -> CertifiedSamples:
        self._check_answers(scores)
        samples = tasks_as_samples(self.summary, positions, HeldOut())
        if not _is_estimator(self.model):
            return samples.with_proviso("the function")
        if _is_refitted(self.model):
            samples = samples.with_claim(refitted=type(self.model).__name__)

        frozen = frozen_estimators_in(self.model)
        if not any(hasattr(part, "predict") for part in frozen):
            return samples.with_proviso(frozen_steps(frozen))
        samples = samples.with_proviso("the frozen model")
        low, high = scores.loss.limits
        is_perfect = scores.losses.mean() - low <= _ALL_BUT_PERFECT * (high - low)
        if not is_perfect or len(positions) < _FEWEST_TASKS:
            return samples
        doubts = samples.doubts.also(
            "The frozen model makes next to no errors, so it may have been fitted on these very "
            "rows. That cannot be checked here. Certify it on groups that it never saw."
        )
        return replace(samples, doubts=doubts)

    def _check_answers(self, scores: Scores) -> None:
        """Refuse a model that keeps labels of its own, if they are not those of the tasks."""
        outcomes = scores.kept.outcomes
        if outcomes.labels is None or _is_refitted(self.model):
            return
        answered = [outcomes.labels[place] for place in np.unique(outcomes.answers)]
        self.check_labels(self.labels() if hasattr(self.model, "classes_") else answered)


@dataclass(frozen=True, eq=False)
class _TaskByTask:
    """A source of predictions in which each task is a chunk, and may go to its own worker."""

    scorable: ForeignOnTasks
    positions: np.ndarray
    wanted: str

    def map(self, job: Callable[..., Any], *per_task: np.ndarray) -> list[Any]:
        model, tasks = self.scorable.model, self.scorable.tasks

        def call(place: int, position: int) -> Any:
            parts = [values[[place]] for values in per_task]
            return delayed(_on_task)(job, model, tasks[position], position, self.wanted, parts)

        calls = (call(*numbered) for numbered in enumerate(self.positions.tolist()))
        return Parallel(n_jobs=self.scorable.n_jobs)(calls)


def target_of(model: Any, tasks: Any, loss: Any, known: str | None) -> str:
    """Return what a foreign model predicts. For a function, the loss tells, or else the tasks."""
    if _is_estimator(model) and (is_classifier(model) or is_regressor(model)):
        return "classes" if is_classifier(model) else "numbers"
    if _is_estimator(model) or isinstance(model, type) or not callable(model):
        raise TypeError(
            "certify needs a classifier, a regressor, or a function of (X_support, y_support, "
            f"X_query); got {type(model).__name__}."
        )
    if known:
        return known
    if loss is not None and kind_of(loss).target:
        return kind_of(loss).target
    for position in range(min(len(tasks), _TASKS_TO_TELL_TARGETS)):
        task = as_task(tasks[position], position)
        for X, y in ((task.X_support, task.y_support), (task.X_query, task.y_query)):
            with naming_task(position):
                values = np.zeros(0) if y is None else read_targets(y, count_rows(X))
            if values.dtype.kind == "f" and (values % 1).any():
                return "numbers"
    return "classes"


def _is_estimator(model: Any) -> bool:
    return hasattr(model, "__sklearn_tags__") and not isinstance(model, type)


def _is_refitted(model: Any) -> bool:
    while isinstance(model, Pipeline):
        model = model.steps[-1][1]
    return _is_estimator(model) and not isinstance(model, FrozenEstimator)


def _on_task(
    job: Callable[..., Any], model: Any, task: Any, position: int, wanted: str, parts: list[Any]
) -> Any:
    try:
        return job(_predict_task(model, task, wanted), *parts)
    except Exception as error:
        error.add_note(f"Raised on task {position}.")
        raise


_ANSWER = "The model's prediction"


def _predict_task(model: Any, task: Task, wanted: str) -> Predicted:
    """Have the model predict a task's queries as "classes", "probabilities" or "numbers"."""
    n_queries = count_rows(task.X_query)
    sizes = np.array([n_queries])
    y = read_targets(task.y_support, count_rows(task.X_support))
    outputs, answers = _call(model, task, y, wanted)
    if wanted == "numbers":
        truth = read_numbers(task.y_query, n_queries)
        return Predicted(sizes, read_numbers(answers, n_queries, _ANSWER), truth)
    if wanted == "classes":
        outputs, best = np.unique(_read_answers(answers, n_queries), return_inverse=True)
        probabilities = (best[:, None] == np.arange(len(outputs))).astype(np.float64)
    else:
        probabilities = _read_probabilities(answers, (n_queries, len(outputs)))
    names, truth = np.unique(read_labels(task.y_query, n_queries), return_inverse=True)
    places = {name: place for place, name in enumerate(outputs.tolist())}
    codes = np.array([places.setdefault(name, len(places)) for name in names.tolist()])
    labels = join_labels([outputs, names[codes >= len(outputs)]])
    return Predicted(sizes, probabilities, codes[truth], labels=[labels], has_shared_labels=False)


def _call(model: Any, task: Task, y: np.ndarray, wanted: str) -> tuple[np.ndarray, Any]:
    """Return the classes of the columns of any probabilities, and what the model said."""
    support = unshared(task.X_support)
    queries = unshared(task.X_query)
    classes = np.unique(y)
    if not hasattr(model, "__sklearn_tags__"):
        return classes, model(support, y.copy(), queries)
    try:
        refitted = clone(model).fit(support, y)
    except ValueError:
        if wanted == "numbers" or len(classes) != 1:
            raise
        # Many classifiers refuse a single class, which leaves only one answer.
        shape = (count_rows(queries), 1)
        return classes, np.ones(shape) if wanted == "probabilities" else np.full(shape, classes)
    if wanted != "probabilities":
        return classes, refitted.predict(queries)
    if not hasattr(refitted, "predict_proba"):
        raise ValueError(
            f"This loss needs probabilities, and {type(model).__name__} has no predict_proba. "
            "Wrap it in CalibratedClassifierCV, or choose another loss."
        )
    return np.asarray(refitted.classes_), refitted.predict_proba(queries)


def _read_answers(answers: Any, n_queries: int) -> np.ndarray:
    labels = read_targets(answers, n_queries, _ANSWER)
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise ValueError(
            f"{_ANSWER} holds fractions, but the targets look like classes. Return labels, or for "
            "a regression pass loss='absolute_error'."
        )
    return labels


def _read_probabilities(answers: Any, shape: tuple[int, int]) -> np.ndarray:
    values = to_numpy(answers)
    is_table = values.shape == shape and values.dtype.kind in "biuf"
    if not (is_table and (values >= 0).all() and np.allclose(values.sum(1), 1, atol=1e-3)):
        raise ValueError(
            f"This loss needs probabilities of shape {shape}, whose rows add up to 1; got shape "
            f"{values.shape}. A function gives a column for each of np.unique(y_support)."
        )
    return values.astype(np.float64)
