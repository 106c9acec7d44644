"""The state of a fitted estimator, and running it over tasks."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs

from ..bounds import CertificateWarning
from ..bounds._evidence import Evidence
from ..nn.batch import Stage
from ..nn.body import InputForm, Weights
from ..nn.feed import Feed
from ..nn.predictor import Predictor
from ..nn.runtime import own_autograd
from ..tasks.census import SeenData
from ..tasks.packing import PackedTasks, Purpose
from ..tasks.rows import RowFormat, first_non_finite_row
from ..tasks.splitting import GroupNumbers
from ..tasks.store import TaskStore
from ..tasks.task import Task, as_sequence


@dataclass(frozen=True, eq=False)
class Blueprint:
    """What, besides the parameters, it takes to build the model again."""

    row_format: RowFormat
    input_form: InputForm
    classes: np.ndarray | None  # The shared head's labels; None if labels are per task.
    seed: int
    smallest_task: int  # In rows, among the tasks that may inform the model.


@dataclass(frozen=True, eq=False)
class Answer:
    """The predictions for one task."""

    classes: np.ndarray
    probabilities: np.ndarray
    truth: np.ndarray | None

    @property
    def labels(self) -> np.ndarray:
        return self.classes[self.probabilities.argmax(1)]


@dataclass(frozen=True, eq=False)
class Fitted:
    """Never changed after `fit`, so adapted classifiers can share it."""

    recipe: Any  # An unfitted copy of the estimator, with the parameters as they were at fit.
    blueprint: Blueprint
    predictor: Predictor
    evidence: Evidence | str  # Or why there is none.
    seen: SeenData
    certified_support: int  # The smallest, or 0.
    certified_classes: int  # The most, or 0.
    row_weights: Weights | None = None  # After `fit(X, y)`: adapted to its support.

    def answers(
        self, tasks: Any, purpose: Purpose, device: Any, n_jobs: Any
    ) -> tuple[list[Answer], np.ndarray]:
        """Each task's predictions, and its group."""
        survey = _Survey(keep_labels=True)
        results = self._run(tasks, purpose, survey, "probabilities", device, n_jobs)
        probabilities = [one for chunk in results for one in chunk]
        answers = [
            self._answer(*task, values)
            for task, values in zip(survey.labels, probabilities, strict=True)
        ]
        return answers, np.array(survey.groups)

    def _answer(self, labels: np.ndarray, truth: Any, probabilities: np.ndarray) -> Answer:
        if self.blueprint.classes is not None:
            return Answer(self.blueprint.classes, probabilities, truth)
        return Answer(*over_classes(probabilities, labels, np.sort(labels)), truth)

    def errors(self, tasks: Any, device: Any, n_jobs: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each task's error on its queries, and its group."""
        survey = _Survey(keep_labels=False)
        errors = self._run(tasks, "score", survey, "errors", device, n_jobs)
        return np.concatenate(errors), np.array(survey.groups)

    def _run(
        self, tasks: Any, purpose: Purpose, survey: "_Survey", method: str, device: Any, n_jobs: Any
    ) -> list[Any]:
        row_format, support_size = self.blueprint.row_format, self.recipe.support_size
        store = TaskStore(as_sequence(tasks), row_format, support_size, purpose, survey)
        sizes, n_support, n_classes = np.concatenate(survey.sizes, axis=1)
        self.warn_if_uncertified(int(n_support.min()), int(n_classes.max()))
        predictor = self.predictor.on(device)
        with own_autograd():
            feed = Feed(store, predictor.model)
        return run_chunks(predictor, method, feed, np.arange(len(sizes)), sizes, n_jobs)

    def warn_if_uncertified(self, n_support: int, n_classes: int) -> None:
        problems = []
        if 2 * n_support <= self.certified_support:
            problems.append(f"{n_support} support rows, against at least {self.certified_support}")
        if self.blueprint.classes is None and 0 < self.certified_classes < n_classes:
            problems.append(f"{n_classes} classes, against at most {self.certified_classes}")
        if problems:
            warnings.warn(
                f"The fitted certificate does not cover a task with {' and '.join(problems)} in "
                "fit. For a bound on such tasks, pass held-out ones to skmeta.certify.",
                CertificateWarning,
                stacklevel=4,
            )

    def read_rows(self, X: Any) -> Any:
        rows = self.blueprint.row_format.read(X)
        if (bad := first_non_finite_row(rows)) is not None:
            raise ValueError(f"Row {bad} of X contains NaN or infinity. Remove or impute it.")
        return rows


def over_classes(
    probabilities: np.ndarray, labels: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Spread the columns, which are for the first ``labels``, over more, sorted ``classes``."""
    spread = np.zeros((len(probabilities), len(classes)))
    spread[:, classes.searchsorted(labels[: probabilities.shape[1]])] = probabilities
    return classes, spread


class _Survey:
    def __init__(self, keep_labels: bool) -> None:
        self._numbers, self._keep_labels = GroupNumbers(), keep_labels
        self.groups: list[int] = []
        self.sizes: list[np.ndarray] = []
        self.labels: list[tuple[np.ndarray, np.ndarray | None]] = []

    def __call__(self, tasks: list[Task], packed: PackedTasks) -> None:
        self.groups += [self._numbers.add(t, i) for i, t in enumerate(tasks, len(self.groups))]
        self.sizes.append(np.stack([packed.sizes, packed.n_support, packed.n_classes]))
        if self._keep_labels:
            for labels, start, m, n in zip(
                packed.labels, packed.starts, packed.n_support, packed.n_query, strict=True
            ):
                codes = packed.codes[start + m : start + m + n]
                self.labels.append((labels, None if (codes < 0).any() else labels[codes]))


def run_chunks(
    predictor: Predictor,
    method: str,
    feed: Feed,
    positions: np.ndarray,
    sizes: np.ndarray,
    n_jobs: Any,
    seeds: np.ndarray | None = None,
) -> list[Any]:
    """Call a predictor's method on every task, in chunks. If any chunk fails, so does the call."""
    n_workers = effective_n_jobs(n_jobs)
    chunks = feed.chunks(np.arange(len(positions)), sizes, n_workers)

    def arguments(chunk: np.ndarray) -> tuple[PackedTasks, Stage, Any]:
        packed = feed.take(positions[chunk])
        own_seeds = None if seeds is None else seeds[chunk]
        return packed.compact() if n_workers > 1 else packed, feed.stage, own_seeds

    if n_workers == 1:
        return [getattr(predictor, method)(*arguments(chunk)) for chunk in chunks]
    # Memory-mapped arguments would reach the workers read-only.
    parallel = Parallel(n_jobs=n_jobs, max_nbytes=None)
    return parallel(delayed(_call)(predictor, method, *arguments(chunk)) for chunk in chunks)


def _call(predictor: Predictor, method: str, *arguments: Any) -> Any:
    return getattr(predictor, method)(*arguments)


def group_mean(values: np.ndarray, groups: np.ndarray, sample_weight: Any = None) -> float:
    """The mean over groups of their tasks' means. Weights scale each task's share of that."""
    weights = 1 / np.bincount(groups)[groups]
    if sample_weight is not None:
        given = np.asarray(sample_weight, dtype=np.float64)
        if given.shape != weights.shape or not (np.all(given >= 0) and 0 < given.sum() < np.inf):
            raise ValueError(
                f"sample_weight must hold {len(weights)} finite, non-negative numbers, one per "
                "task, not all zero."
            )
        weights = weights * given
    return float(np.average(values, weights=weights))
