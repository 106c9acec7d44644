"""Scoring anything that `certify` takes: a task estimator, a grouped one, or a foreign model."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..estimators.base import fitted_of, predict_plain_rows, runner_for
from ..estimators.few_shot import BaseFewShot, adapted_of, source_estimator
from ..estimators.wrappers import is_ours, split_off_threshold, unwrap, unwrap_fitted
from ..evidence.scoring import AlreadyPredicted, Scores, score_predictions
from ..fitting import auto
from ..losses.base import Loss
from ..losses.names import needs_cap, resolve_loss
from ..tables.base import BaseGrouped
from ..tasks.predictions import Predicted, join_outcomes, outcomes_of
from ..tasks.splitting import check_support_size
from ..tasks.targets import Numbers
from ..tasks.task import as_sequence
from .foreign import ForeignOnTasks, target_of
from .model_on_tasks import EstimatorOnTasks, ModelOnTasks
from .tables import TableOnTasks

_MOST_GROUPS_FOR_CAP = 20


def score(model: Any, tasks: Any, loss: Any, pos_label: Any = None) -> Scores:
    """Score a model on all of the tasks, seen before or not. No bound is made."""
    scorable = on_tasks(model, as_sequence(tasks), loss, takes_known_groups=True)
    scorable = replace(scorable, is_certifiable=np.ones_like(scorable.is_certifiable))
    chosen, _ = choose_loss([scorable], loss, pos_label)
    return scorable.score(chosen, scorable.all_positions())


def on_tasks(
    model: Any,
    tasks: Any,
    loss: Any,
    *,
    support_size: Any = None,
    n_jobs: Any = None,
    takes_known_groups: bool = False,
    target: str | None = None,
) -> ModelOnTasks:
    """Set a model beside the tasks. ``target`` is what a plain function is taken to predict."""
    check_support_size(support_size)
    if isinstance(model, BaseFewShot):
        model = source_estimator(model)
    if split_off_threshold(model)[1] is not None:
        raise TypeError(
            "Only get_certificate, certify and validation_report follow a "
            "FixedThresholdClassifier. Pass the model inside it."
        )
    if is_grouped(model):
        parts = unwrap_fitted(model, "certify")
        return TableOnTasks.of_tasks(parts, tasks, support_size, takes_known_groups)
    if is_ours(model):
        return EstimatorOnTasks.of(model, tasks, support_size, n_jobs, takes_known_groups)
    target = target_of(model, tasks, loss, target)
    return ForeignOnTasks.of(model, tasks, support_size, n_jobs, target, takes_known_groups)


def is_grouped(model: Any) -> bool:
    """Return whether the model is, or ends in, the estimator of a flat table."""
    return isinstance(unwrap(model).estimator, BaseGrouped)


def choose_loss(models: list[ModelOnTasks], loss: Any, pos_label: Any) -> tuple[Loss, np.ndarray]:
    """Return the loss for one or two models on the same tasks, and the tasks left to certify."""
    first, last = models[0], models[-1]
    positions = np.intersect1d(first.certifiable_positions(), last.certifiable_positions())
    cap = first.cap or last.cap
    if cap is None and first.target == "numbers" and needs_cap(loss):
        cap, positions = _choose_cap(first, positions)
    return resolve_loss(loss, pos_label, first.target, first.labels, cap), positions


def _choose_cap(model: ModelOnTasks, positions: np.ndarray) -> tuple[float, np.ndarray]:
    """Choose a cap on some groups, and return it with the positions of the others' tasks.

    A cap that followed the certified errors would bias their mean.
    """
    groups = model.summary.groups
    spare = np.setdiff1d(groups, groups[positions])
    if len(spare) == 0:
        spare = np.random.default_rng(0).permutation(np.unique(groups))
        if len(spare) == 1:
            raise ValueError(
                "The errors need a cap, and one group leaves none to choose it on. Pass more "
                "groups, or loss=skmeta.losses.AbsoluteError(cap)."
            )
        spare = spare[: max(1, len(spare) // 10)]
    is_spare = np.isin(groups, spare[:_MOST_GROUPS_FOR_CAP])

    source = model.predictions(np.flatnonzero(is_spare), needs_probabilities=False)
    rows = join_outcomes(source.map(outcomes_of))
    scale = Numbers.standardising(rows.truth).scale
    return auto.error_cap(np.abs(rows.answers - rows.truth), scale), positions[~is_spare[positions]]


def predict_each_task(
    model: Any, tasks: Any, needs_probabilities: bool
) -> tuple[list[Predicted], np.ndarray]:
    """Return each task's predictions beside its truth, and each task's group number."""
    if is_ours(model) and not is_grouped(model):
        # A search scores many candidates, so it skips the checks that only a bound needs.
        parts = unwrap_fitted(model, "task_scorer")
        runner, groups = runner_for(parts.estimator, parts.transform(tasks))
        chunks = runner.map(Predicted.by_task)
    else:
        scorable = on_tasks(model, as_sequence(tasks), None, takes_known_groups=True)
        source = scorable.predictions(scorable.all_positions(), needs_probabilities)
        chunks, groups = source.map(Predicted.by_task), scorable.summary.groups
    return [task for chunk in chunks for task in chunk], groups


def score_rows(model: Any, X: Any, y: Any, loss: Any, pos_label: Any) -> Scores:
    """Score an adapted model, or one from ``fit(X, y)``, with each row as a task."""
    if y is None:
        raise ValueError("This model is tested on rows. Pass both X and y.")
    if isinstance(model, BaseFewShot):
        adapted = adapted_of(model)
        adapted.check_has_one_label()
        fitted, predicted = adapted.source.fitted, adapted.predict(adapted.source.read_rows(X))
    else:
        parts = unwrap_fitted(model, "plot_certificate")
        fitted = fitted_of(parts.estimator)
        predicted = predict_plain_rows(parts.estimator, parts.transform(X))

    cap = fitted.measured.error_cap
    target = "classes" if cap is None else "numbers"
    chosen = resolve_loss(loss, pos_label, target, lambda: predicted.classes.tolist(), cap)
    by_row = predicted.row_by_row(fitted.blueprint.target.read(y, len(predicted.values)))
    return score_predictions(
        AlreadyPredicted(by_row), chosen, np.arange(len(by_row.sizes)), by_row.sizes
    )
