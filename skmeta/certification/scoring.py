"""Predictions and losses on test data, for anything that `certify` takes. No bound is made."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..adaptation.one_task import with_truth
from ..estimators.few_shot import BaseFewShot
from ..estimators.wrappers import unwrap, unwrap_fitted
from ..losses import Loss
from ..losses.names import resolve_loss
from ..tasks.predictions import Predictions, group_mean
from ..tasks.task import as_sequence
from .held_out import trial_of
from .own import is_own
from .trial import choose_loss


@dataclass(frozen=True, eq=False)
class Scores:
    loss: Loss
    # For each task:
    losses: np.ndarray
    totals: np.ndarray
    groups: np.ndarray

    @property
    def mean(self) -> float:
        total = group_mean(self.totals, self.groups)
        return group_mean(self.losses, self.groups) / total if total else np.nan


def task_predictions(
    model: Any, tasks: Any, needs_probabilities: bool
) -> tuple[list[Predictions], np.ndarray]:
    """And each task's group."""
    if is_own(model) and unwrap(model).grouped is None:
        found = unwrap_fitted(model, "task_scorer")
        read = found.estimator._read(found.transform(tasks), "score")
        return read.predictions(), read.groups
    trial = trial_of(model, as_sequence(tasks), None, takes_known_groups=True)
    groups = trial.reading.summary.groups
    return trial.mapper(np.arange(len(groups)), needs_probabilities)(_as_they_are), groups


def task_scores(model: Any, tasks: Any, loss: Any, pos_label: Any) -> Scores:
    trial = trial_of(model, as_sequence(tasks), loss, takes_known_groups=True, takes_all=True)
    chosen = choose_loss([trial], loss, pos_label)[0]
    groups = trial.reading.summary.groups
    mapper = trial.mapper(np.arange(len(groups)), chosen._needs_probabilities)
    losses, totals = np.hstack(mapper(lambda chunk: [chosen(chunk), chosen._totals(chunk)]))
    return Scores(chosen, losses, totals, groups)


def row_scores(model: Any, X: Any, y: Any, loss: Any, pos_label: Any) -> Scores:
    """For an adapted model, or one from ``fit(X, y)``."""
    if y is None:
        raise ValueError("This model is tested on rows. Pass both X and y.")
    if isinstance(model, BaseFewShot):
        predictions: Any = model._predict(X)
    else:
        found = unwrap_fitted(model, "plot_certificate")
        model = found.estimator
        predictions = model._predict_rows(found.transform(X))
    fitted = model._fitted
    n_rows = len(predictions.sizes)
    predictions = with_truth(predictions, fitted.blueprint.target.read(y, n_rows))
    cap = fitted.measured.error_cap
    target = "classes" if cap is None else "numbers"
    chosen = resolve_loss(loss, pos_label, target, lambda: model.classes_.tolist(), cap)
    return Scores(chosen, chosen(predictions), chosen._totals(predictions), np.arange(n_rows))


def _as_they_are(predictions: Predictions) -> Predictions:
    return predictions
