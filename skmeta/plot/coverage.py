"""How often prediction sets or intervals cover, and how large they are."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier

from ..certification.scoring import predict_each_task
from ..estimators.base import fitted_of
from ..estimators.wrappers import unwrap_fitted
from ..evidence.thresholds import Thresholds, intervals, prediction_sets
from ..grouped.base import BaseGrouped, table_model_of
from ..tasks.predictions import Predicted, group_mean
from ..tasks.task import holds_tasks
from .canvas import BLUE, GREY, as_percent, from_zero, panels
from .display import Display

_USUAL_ALPHAS = (0.05, 0.1, 0.15, 0.2, 0.3)


def plot_coverage(
    fitted: Any,
    tasks: Any,
    alphas: ArrayLike = _USUAL_ALPHAS,
    *,
    delta: float | None = None,
    ax: Any = None,
) -> Display:
    """Draw the coverage of ``predict_set`` or ``predict_interval`` on test tasks, and its price.

    Parameters
    ----------
    fitted : skmeta estimator, or a pipeline or search that ends in one
    tasks : list of tasks
        Test tasks, with labelled queries. Each group counts once.
    alphas : array-like of floats in (0, 1)
    delta : float, optional
        As in ``predict_set``.
    ax : two matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has the arrays ``"alpha"``, ``"coverage"`` and ``"size"``: the mean count of
        classes in a set, or the mean width of an interval.
    """
    estimator = unwrap_fitted(fitted, "plot_coverage").estimator
    if not holds_tasks(tasks):
        raise TypeError("plot_coverage takes a list of tasks, not rows.")
    levels = np.unique(np.asarray(alphas, float))
    if len(levels) == 0:
        raise ValueError("alphas is empty. Pass at least one value between 0 and 1.")
    thresholds = _thresholds_for(estimator, tasks)
    has_sets = is_classifier(estimator)
    by_task, groups = predict_each_task(fitted, tasks, has_sets)
    results = np.array(
        [[_judged(thresholds, task, alpha, delta) for task in by_task] for alpha in levels.tolist()]
    )
    coverage, size = np.apply_along_axis(group_mean, 1, results, groups).T

    axes = left, right = panels(ax, 2, (8.4, 3.4))
    promised = 1 - levels
    left.plot(promised, promised, "--", color=GREY, label="Promised")
    left.plot(promised, coverage, "o-", color=BLUE, label=f"On {len(by_task):,} test tasks")
    left.set_ylabel("Rows covered")
    left.legend(loc="upper left", frameon=False)
    as_percent(left.yaxis)
    right.plot(promised, size, "o-", color=BLUE)
    right.set_ylabel("Classes in a set" if has_sets else "Width of an interval")
    if np.isfinite(size).any():
        from_zero(right)
    for one in (left, right):
        one.set_xlabel("Coverage asked for")
        as_percent(one.xaxis)
    return Display(np.asarray(axes), {"alpha": levels, "coverage": coverage, "size": size})


def _thresholds_for(estimator: Any, tasks: Any) -> Thresholds:
    if not isinstance(estimator, BaseGrouped):
        return fitted_of(estimator).thresholds(n_candidates=1, elementary=False)
    certificates = table_model_of(estimator).certificates
    least_support = min(len(task.y_support) for task in tasks)
    size = int(certificates.size_reached(np.array(least_support)))
    return certificates.at(size).thresholds(n_candidates=1, elementary=False)


def _judged(
    thresholds: Thresholds, task: Predicted, alpha: float, delta: float | None
) -> tuple[float, float]:
    """Return the share of a task's rows that are covered, and the mean size of what covers them."""
    truth = task.y_true
    if task.labels is None:
        low, high = intervals(thresholds, task, alpha, delta).T
        return np.mean((low <= truth) & (truth <= high)), np.mean(high - low)
    sets = prediction_sets(thresholds, task, alpha, delta, by_class=False)
    return (sets & (truth[:, None] == task.classes)).any(1).mean(), sets.sum(1).mean()
