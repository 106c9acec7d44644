"""How often prediction sets or intervals cover, and how large they are."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier

from ..certification.scoring import task_predictions
from ..estimators.wrappers import unwrap_fitted
from ..tasks.predictions import TaskPredictions, group_mean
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
    found = unwrap_fitted(fitted, "plot_coverage")
    if not holds_tasks(tasks):
        raise TypeError("plot_coverage takes a list of tasks, not rows.")
    levels = np.unique(np.asarray(alphas, float))
    if len(levels) == 0:
        raise ValueError("alphas is empty. Pass at least one value between 0 and 1.")
    if found.grouped is None:
        measured = found.estimator._fitted.measured
        calibration: Any = measured.calibration(1, False)
    else:
        ladder = found.grouped._model.ladder
        least = min(len(task.y_support) for task in tasks)
        calibration = ladder.at(int(ladder.reached(np.array(least)))).calibration(1, False)
    has_sets = is_classifier(found.estimator)
    rule_at = calibration.set_rule if has_sets else calibration.interval_rule
    rules = [rule_at(alpha, delta) for alpha in levels.tolist()]
    chunks, groups = task_predictions(fitted, tasks, has_sets)
    by_task = [task for chunk in chunks for task in chunk.by_task()]
    results = np.array([[_judged(task, rule(task)) for task in by_task] for rule in rules])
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


def _judged(task: TaskPredictions, answers: np.ndarray) -> tuple[float, float]:
    """The share of the rows that are covered, and the mean size."""
    assert task.truth is not None
    if task.classes is None:
        low, high = answers.T
        return np.mean((low <= task.truth) & (task.truth <= high)), np.mean(high - low)
    is_true = task.truth[:, None] == task.classes
    return (answers & is_true).any(1).mean(), answers.sum(1).mean()
