"""`certify`: a certificate from tasks that the model has never seen."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import clone, is_classifier
from sklearn.utils.parallel import Parallel, delayed

from ..bounds import Certificate
from ..bounds._checks import check_count, check_delta
from ..bounds._evidence import Evidence
from ..estimators.base import BaseMetaEstimator
from ..estimators.few_shot import BaseFewShot
from ..estimators.wrappers import Unwrapped, is_search, unwrap, unwrap_fitted
from ..fitting.claims import task_evidence, with_frozen_weights
from ..fitting.training_set import Reading
from ..tasks.glance import refine_format
from ..tasks.hashing import hash_name, hash_rows
from ..tasks.labels import read_labels
from ..tasks.packing import Packer, naming_task
from ..tasks.rows import check_holds_rows, count_rows, indexable, take_rows, to_numpy, unshared
from ..tasks.splitting import blind_order, check_support_size, number_tasks, salt_of, support_count
from ..tasks.store import row_format_of
from ..tasks.task import Task, as_sequence, as_task
from .frozen import with_frozen_model, with_frozen_steps


def certify(
    estimator: Any,
    tasks: Any,
    delta: float = 0.05,
    *,
    n_candidates: int = 1,
    error_above: float | None = None,
    elementary: bool = False,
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
    delta, n_candidates, error_above, elementary
        As in ``certificate_``. Count every estimator that you certify on these tasks and then
        choose among.
    support_size : int, float or None
        How to split ``(X, y)`` pairs. The default is the estimator's own, or else half. A task
        that has queries keeps its own split.
    n_jobs : int or None
        Workers, through joblib. The default is the estimator's own.
    """
    check_delta(delta)
    check_count(1, n_candidates=n_candidates)
    check_support_size(support_size)
    tasks = as_sequence(tasks)
    if isinstance(estimator, BaseFewShot):
        estimator = estimator.estimator
    measure = _measure_meta_learner if _ends_in_meta_learner(estimator) else _measure_classifier
    evidence = measure(estimator, tasks, support_size, n_jobs)
    return evidence.certificate(delta, n_candidates, error_above, elementary=elementary)


def _ends_in_meta_learner(model: Any) -> bool:
    last = unwrap(model).estimator
    if is_search(last):  # Unfitted, or not refitted.
        return _ends_in_meta_learner(last.estimator)
    return isinstance(last, BaseMetaEstimator)


def _read_held_out(found: Unwrapped, tasks: Any, support_size: Any) -> tuple[Reading, np.ndarray]:
    """The tasks as the estimator gets them, and the positions to certify. Refuses seen ones."""
    fitted = found.estimator._fitted
    reading = Reading.of(found.transform(tasks), fitted.packer("score", support_size))
    census = reading.census
    overlap = fitted.seen.overlap(census)
    is_certifiable = census.certifiable[census.groups]
    if found.steps and not overlap:
        groups, numbers = number_tasks(tasks)
        newly_marked = np.array(numbers.certifiable)[groups] & ~is_certifiable
        # A task that resembles one of the fit has just been judged to do so by chance: it stays.
        if not np.isin(census.fingerprints[newly_marked, 0], fitted.seen.fingerprints).all():
            overlap = "a step of the pipeline learned from some of them"
        is_certifiable |= newly_marked
    if overlap:
        raise ValueError(
            f"These tasks are not held out: {overlap}. Pass new tasks, or use the fitted "
            "certificate, from skmeta.get_certificate."
        )
    return reading, _positions(is_certifiable)


def _measure_meta_learner(model: Any, tasks: Any, support_size: Any, n_jobs: Any) -> Evidence:
    found = unwrap_fitted(model, "certify")
    estimator = found.estimator
    fitted = estimator._fitted
    reading, positions = _read_held_out(found, tasks, support_size)
    census = reading.census
    n_jobs = n_jobs or estimator.n_jobs
    runner = fitted.runner(reading.store, census.sizes, census.n_classes, estimator.device, n_jobs)
    measured = runner.losses(fitted.yardstick.losses(), positions)
    doubts = []
    if "episodes" not in census.novel(positions):  # Those are about the seen pool on purpose.
        doubts = fitted.seen.doubts(census.sketch.hashes[census.sketch.owners >= 0])
    fields = fitted.yardstick.evidence_fields(measured[None])
    evidence = task_evidence(
        "held-out", census, positions, warnings=tuple(doubts), seen=fitted.seen, **fields
    )
    return with_frozen_steps(with_frozen_weights(evidence, fitted.predictor), found.steps)


def _measure_classifier(classifier: Any, tasks: Any, support_size: Any, n_jobs: Any) -> Evidence:
    if not (hasattr(classifier, "__sklearn_tags__") and is_classifier(classifier)):
        raise TypeError(f"certify needs a classifier; got {type(classifier).__name__}.")
    for part in classifier.get_params().values():
        if isinstance(part, BaseFewShot):  # Its clones keep what it learned in fit.
            _read_held_out(unwrap_fitted(part.estimator, "certify"), tasks, support_size)
    stand_ins = _StandIns(tasks)
    row_format = refine_format(row_format_of(stand_ins, "float32"), stand_ins, centres=None)
    packer = Packer(row_format, support_size, "score")
    census = Reading.of(stand_ins, packer).census
    positions = _positions(census.certifiable[census.groups])
    errors = Parallel(n_jobs=n_jobs)(
        delayed(_refit_error)(classifier, as_task(tasks[i], i), i, packer)
        for i in positions.tolist()
    )
    evidence = task_evidence("held-out", census, positions, losses=np.array([errors]))
    return with_frozen_model(evidence, classifier)


def _positions(is_certifiable: np.ndarray) -> np.ndarray:
    if not is_certifiable.any():
        raise ValueError(
            "Every task is marked certifiable=False. If they come from sample_tasks, pass "
            "holdout=1."
        )
    return np.flatnonzero(is_certifiable)


def _refit_error(classifier: Any, task: Task, position: int, packer: Packer) -> float:
    X, y = task.X_support, read_labels(task.y_support, count_rows(task.X_support))
    if task.X_query is None:
        salt = salt_of(task, position) if packer.row_format.split_by_group else 0
        order = blind_order(hash_rows(packer.row_format.read(_as_numbers(X))), salt)
        support, query = np.split(order, [support_count(len(y), packer.support_size)])
        X, y, queries, truth = take_rows(X, support), y[support], take_rows(X, query), y[query]
    else:
        queries, truth = task.X_query, read_labels(task.y_query, count_rows(task.X_query))
    try:
        return float(np.mean(_refit_labels(classifier, X, y, queries) != truth))
    except Exception as error:
        error.add_note(f"Raised on task {position}.")
        raise


def _refit_labels(classifier: Any, X: Any, y: np.ndarray, queries: Any) -> np.ndarray:
    try:
        refitted = clone(classifier).fit(unshared(X), y)
    except ValueError:
        if len(np.unique(y)) > 1:
            raise
        return y[:1]  # Many classifiers refuse a single class, which leaves only one answer.
    return np.ravel(refitted.predict(unshared(queries)))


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
    check_holds_rows(X)
    X = indexable(X)
    values = X if issparse(X) else to_numpy(X)
    if issparse(values) or values.dtype.kind in "biuf":
        return values if issparse(values) else np.nan_to_num(values, posinf=0, neginf=0)
    hashes = np.array([hash_name(str(value)) for value in values.ravel()], np.uint64)
    if values.ndim == 1:
        return hashes.view(np.uint16).reshape(-1, 4)
    return (hashes >> np.uint64(44)).astype(np.float32).reshape(values.shape)
