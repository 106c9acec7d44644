"""`certify`: a certificate from tasks that the model has never seen."""

from dataclasses import replace
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from scipy.sparse import issparse
from sklearn.base import clone, is_classifier

from ..bounds import Certificate
from ..bounds._checks import check_count, check_delta
from ..nn.feed import Feed
from ..nn.runtime import own_autograd
from ..tasks.census import Census
from ..tasks.hashing import hash_name, hash_rows
from ..tasks.labels import read_labels
from ..tasks.packing import naming_task
from ..tasks.rows import RowFormat, count_rows, take_rows, to_numpy
from ..tasks.splitting import blind_order, check_support_size, number_tasks, support_count
from ..tasks.store import row_format_of
from ..tasks.task import Task, as_sequence, as_task
from .base import BaseMetaClassifier
from .claims import task_evidence
from .few_shot import FewShotClassifier
from .fitted import run_chunks
from .training_set import read_tasks
from .wrappers import unwrap, unwrap_fitted

Measured = tuple[np.ndarray, Census, np.ndarray, list[str]]


def certify(
    estimator: Any,
    tasks: Any,
    delta: float = 0.05,
    *,
    n_candidates: int = 1,
    error_above: float | None = None,
    support_size: int | float | None = None,
    n_jobs: int | None = None,
) -> Certificate:
    """Bound the expected error on a new task, from held-out tasks.

    Parameters
    ----------
    estimator
        A fitted skmeta estimator, or a pipeline or search that ends in one; or any scikit-learn
        classifier, which is then cloned and fitted on each task's support.
    tasks : list of tasks
        Independent of everything that made the estimator. Tasks or groups that it was fitted on
        are refused. Those marked ``certifiable=False`` are left out.
    delta, n_candidates, error_above
        As in ``certificate_``. Count every estimator that you certify on these tasks and then
        choose among.
    support_size : int, float or None
        How to split ``(X, y)`` pairs. The default is the estimator's own, or else half.
    n_jobs : int or None
        Workers, through joblib. The default is the estimator's own.
    """
    check_delta(delta)
    check_count(1, n_candidates=n_candidates)
    check_support_size(support_size)
    tasks = as_sequence(tasks)
    estimator = estimator.estimator if isinstance(estimator, FewShotClassifier) else estimator
    inner = unwrap(estimator).estimator
    is_ours = isinstance(inner, BaseMetaClassifier) or isinstance(
        getattr(inner, "estimator", None), BaseMetaClassifier
    )
    measure = _measure_meta_learner if is_ours else _measure_classifier
    errors, census, positions, doubts = measure(estimator, tasks, support_size, n_jobs)
    evidence = task_evidence("held-out", errors[None], census, positions, warnings=tuple(doubts))
    return evidence.certificate(delta, n_candidates, error_above)


def _measure_meta_learner(model: Any, tasks: Any, support_size: Any, n_jobs: Any) -> Measured:
    found = unwrap_fitted(model, "certify")
    estimator, fitted = found.estimator, found.estimator._fitted
    support_size = support_size or fitted.recipe.support_size
    store, census = read_tasks(
        found.transform(tasks), fitted.blueprint.row_format, support_size, "score"
    )
    overlap = fitted.seen.overlap(census)
    if found.steps and not overlap:
        groups, numbers = number_tasks(tasks)
        if (np.array(numbers.certifiable)[groups] > census.certifiable[census.groups]).any():
            overlap = "a step of the pipeline learned from some of them"
    if overlap:
        raise ValueError(
            f"These tasks are not held out: {overlap}. Pass new tasks, or use the fitted "
            "certificate, from skmeta.get_certificate."
        )
    positions, predictor = _certifiable(census), fitted.predictor.on(estimator.device)
    with own_autograd():
        feed = Feed(store, predictor.model)
    sizes = (census.n_support + census.n_query)[positions]
    errors = run_chunks(predictor, "errors", feed, positions, sizes, n_jobs or estimator.n_jobs)
    is_about_pool = "episodes" in census.novel(positions)
    doubts = (
        [] if is_about_pool else fitted.seen.doubts(census.sketch.hashes[census.sketch.owners >= 0])
    )
    return np.concatenate(errors), census, positions, doubts


def _measure_classifier(classifier: Any, tasks: Any, support_size: Any, n_jobs: Any) -> Measured:
    if not (hasattr(classifier, "__sklearn_tags__") and is_classifier(classifier)):
        raise TypeError(f"certify needs a classifier; got {type(classifier).__name__}.")
    stand_ins = _StandIns(tasks)
    _, census = read_tasks(stand_ins, row_format_of(stand_ins, "float32"), support_size, "score")
    positions = _certifiable(census)
    errors = Parallel(n_jobs=n_jobs)(
        delayed(_refit_error)(classifier, as_task(tasks[i], i), i, support_size)
        for i in positions.tolist()
    )
    return np.array(errors), census, positions, []


def _certifiable(census: Census) -> np.ndarray:
    if not census.certifiable.any():
        raise ValueError(
            "Every task is marked certifiable=False. If they come from sample_tasks, pass holdout=1."
        )
    return census.tasks_of(census.certifiable)


def _refit_error(classifier: Any, task: Task, position: int, support_size: Any) -> float:
    X, y = task.X_support, read_labels(task.y_support, count_rows(task.X_support))
    if task.X_query is None:
        numbers = _as_numbers(X)
        order = blind_order(hash_rows(RowFormat.of(numbers).read(numbers)))
        support, query = np.split(order, [support_count(len(y), support_size)])
        X, y, queries, truth = take_rows(X, support), y[support], take_rows(X, query), y[query]
    else:
        queries, truth = task.X_query, read_labels(task.y_query, count_rows(task.X_query))
    if len(np.unique(y)) == 1:  # Most classifiers refuse this, and there is only one answer.
        return float(np.mean(truth != y[0]))
    try:
        return float(np.mean(np.ravel(clone(classifier).fit(X, y).predict(queries)) != truth))
    except Exception as error:
        error.add_note(f"Raised on task {position}.")
        raise


class _StandIns:
    """The tasks with numbers for their rows, so that their groups and copies can be checked."""

    def __init__(self, tasks: Any) -> None:
        self._tasks = tasks

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, position: int) -> Task:
        task = as_task(self._tasks[position], position)
        with naming_task(position):
            queries = None if task.X_query is None else _as_numbers(task.X_query)
            return replace(task, X_support=_as_numbers(task.X_support), X_query=queries)


def _as_numbers(X: Any) -> Any:
    """Numbers stay, missing ones become 0, and anything else becomes its fingerprint."""
    values = X if issparse(X) else to_numpy(X)
    if issparse(values) or values.dtype.kind in "biuf":
        return values if issparse(values) else np.nan_to_num(values, posinf=0, neginf=0)
    hashes = np.array([hash_name(str(value)) for value in values.ravel()], np.uint64)
    if values.ndim == 1:
        return hashes.view(np.uint16).reshape(-1, 4)
    return (hashes >> np.uint64(44)).astype(np.float32).reshape(values.shape)
