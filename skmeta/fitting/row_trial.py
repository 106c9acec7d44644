"""``fit(X, y)`` with the defaults: choosing between a linear model and the network.

All of it uses the prior's rows alone, so the choice costs the certificate nothing.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import log_softmax

from ..data.containers import take_rows
from ..learners.linear_heads import are_unit_rows, best_sharpness, fit_linear
from ..networks.modules import WIDE
from ..tasks.predictions import Predicted
from ..tasks.targets import Classes, Numbers, Target
from .fitted import Fitted
from .plan import Plan
from .row_scheme import RowScheme
from .training_set import TrainingSet

_FEWEST_ROWS_FOR_NETWORK = 50
_CLEAR_GAIN = 1.5  # In standard errors.
_LEAST_PROBABILITY = 1e-30

RunFit = Callable[[Plan, Any, np.ndarray], Fitted]


def after_trial(plan: Plan, data: TrainingSet, target: Target, run_fit: RunFit) -> Plan:
    """Return the plan of a linear model, unless the network is clearly better on left-out rows."""
    scheme = plan.scheme
    assert isinstance(scheme, RowScheme)
    X, y = take_rows(scheme.pool.X, scheme.prior_rows), scheme.pool.y[scheme.prior_rows]
    rows = data.row_format.read(X)
    if isinstance(target, Classes):
        targets = (y[:, None] == target.labels).astype(np.float64)
    else:
        targets = ((y - target.centre) / target.scale)[:, None]
    linear = fit_linear(rows, targets, isinstance(target, Classes))

    # Embeddings and words have been made for a linear model.
    suits_lines = rows.shape[1] >= WIDE and (hasattr(rows, "nnz") or are_unit_rows(rows))
    if len(y) >= _FEWEST_ROWS_FOR_NETWORK and len(linear.left_out) and not suits_lines:
        # These are the rows of one fold, which hold each class in its share.
        places = linear.left_out[: linear.first_fold_size]
        others = np.setdiff1d(np.arange(len(y)), places)
        trial_plan = replace(plan, prior_size=1.0, may_be_linear=False, target=target)
        trial = run_fit(trial_plan, take_rows(X, others), y[others])
        outputs = _outputs(trial, take_rows(X, places), target)
        sharpness = 1.0
        if isinstance(target, Classes):
            _, sharpness = best_sharpness(outputs, targets[places])
        outputs = sharpness * outputs
        both = (linear.outputs[: len(places)], outputs)
        gains = np.subtract(*(_losses(each, targets[places], target) for each in both))
        if gains.mean() > _CLEAR_GAIN * gains.std() / math.sqrt(len(gains)):
            rehearsal = _predicted(outputs, y[places], target)
            return replace(plan, scheme=replace(scheme, sharpness=sharpness, rehearsal=rehearsal))

    rehearsal = _predicted(linear.outputs, y[linear.left_out], target)
    return replace(plan.as_linear(), scheme=replace(scheme, head=linear.head, rehearsal=rehearsal))


def _outputs(fitted: Fitted, X: Any, target: Target) -> np.ndarray:
    """Return a fit's predictions as log probabilities, or as standardised numbers."""
    weights = fitted.measured.row_weights
    assert weights is not None
    values = fitted.predictor.predict_rows(
        weights, fitted.shared_labels, fitted.read_rows(X)
    ).values
    if isinstance(target, Numbers):
        return ((values - target.centre) / target.scale)[:, None]
    return np.log(values + _LEAST_PROBABILITY)


def _losses(outputs: np.ndarray, targets: np.ndarray, target: Target) -> np.ndarray:
    if isinstance(target, Numbers):
        return np.square(outputs - targets).sum(1)
    return -(targets * log_softmax(outputs, axis=1)).sum(1)


def _predicted(outputs: np.ndarray, y: np.ndarray, target: Target) -> Predicted | None:
    if len(y) == 0:
        return None
    if isinstance(target, Numbers):
        return target.in_units(outputs, None).row_by_row(y)
    return Predicted.of_rows(np.exp(log_softmax(outputs, axis=1)), target.labels).row_by_row(y)
