"""Pictures of how predictions fare on test data: errors by task, coverage and calibration."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier

from ..bounds.base import check_count
from ..bounds.wording import as_measured, is_rate
from ..certification.scoring import predict_each_task, score
from ..data.containers import count_rows
from ..data.labels import check_scored_labels, read_table_targets
from ..estimators.base import fitted_of
from ..estimators.wrappers import unwrap, unwrap_fitted
from ..evidence.thresholds import Thresholds, intervals, prediction_sets
from ..fitting.fitted import NewTasks
from ..tables.base import BaseGrouped, table_model_of
from ..tasks.predictions import Predicted, group_mean, task_weights
from ..tasks.task import holds_tasks
from .canvas import (
    BLUE,
    GREY,
    Display,
    capitalized,
    escaped,
    get_ax,
    get_axes,
    label_prefix,
    start_y_at_zero,
    use_percent_ticks,
)

_USUAL_ALPHAS = (0.05, 0.1, 0.15, 0.2, 0.3)


def plot_task_errors(
    fitted: Any,
    tasks: Any,
    *,
    loss: Any = None,
    pos_label: Any = None,
    label: str | None = None,
    ax: Any = None,
) -> Display:
    """Draw the share of tasks whose error is above each level, and the mean error.

    A certificate bounds the mean; single tasks can do much worse. As in ``score``, each group
    counts once. ``certificate_(error_above=level)`` bounds the curve at a level fixed in advance.

    Parameters
    ----------
    fitted
        Anything that `skmeta.certify` takes.
    tasks : list of tasks
        Test tasks, with labelled queries.
    loss, pos_label
        As in `skmeta.certify`. Tasks on which the loss is undefined have NaN, and are not drawn.
    label : str, optional
        Names the curve, for several on one ``ax``.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has ``"errors"``, one per task in their order, and their ``"mean"``.
    """
    if not holds_tasks(tasks):
        raise TypeError("plot_task_errors takes a list of tasks, not rows.")
    scores = score(fitted, tasks, loss, pos_label)
    is_defined = scores.totals > 0
    if not is_defined.any():
        raise ValueError(f"The loss {scores.loss.name!r} is undefined on every one of these tasks.")
    errors = np.where(is_defined, scores.losses, np.nan) / np.where(is_defined, scores.totals, 1)
    # A histogram would show false peaks, as errors on few queries take few values.
    levels, shares = _shares_above(errors[is_defined], task_weights(scores.groups)[is_defined])

    ax = get_ax(ax)
    prefix = label_prefix(label)
    loss_name = escaped(scores.loss.name)
    low = scores.loss.limits[0]
    curve_label = f"{prefix}{is_defined.sum():,} tasks"
    (line,) = ax.step(np.r_[low, levels], np.r_[1, shares], where="post", label=curve_label)
    mean_label = f"{prefix}mean {loss_name} {as_measured(scores.mean, scores.loss.form)}"
    ax.axvline(scores.mean, linestyle=":", color=line.get_color(), label=mean_label)
    ax.set_xlabel(f"{capitalized(loss_name)} on a task's queries")
    ax.set_ylabel(f"Share of tasks with a higher {loss_name}")
    width = 1.05 * (ax.dataLim.x1 - low) or 1
    ax.set(xlim=(low, low + width), ylim=(0, 1.02))
    if is_rate(scores.loss.form):
        use_percent_ticks(ax.xaxis)
    use_percent_ticks(ax.yaxis)
    ax.legend(loc="upper right", frameon=False)
    return Display(ax, {"errors": errors, "mean": scores.mean})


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
    alphas = np.unique(np.asarray(alphas, float))
    if len(alphas) == 0:
        raise ValueError("alphas is empty. Pass at least one value between 0 and 1.")
    thresholds = _thresholds_for(estimator, tasks)
    has_sets = is_classifier(estimator)
    by_task, groups = predict_each_task(fitted, tasks, has_sets)
    if not isinstance(estimator, BaseGrouped):
        fit = fitted_of(estimator)
        n_support = NewTasks(unwrap(fitted).transform(tasks), fit.packer("score")).n_support
        by_task = list(map(fit.as_calibrated, by_task, n_support))
    coverage, size = np.zeros((2, len(alphas)))
    for i, alpha in enumerate(alphas.tolist()):
        results = np.array([_coverage_and_size(thresholds, task, alpha, delta) for task in by_task])
        coverage[i] = group_mean(results[:, 0], groups)
        size[i] = group_mean(results[:, 1], groups)

    axes = get_axes(ax, 2, (8.4, 3.4))
    left, right = axes
    promised = 1 - alphas
    left.plot(promised, promised, "--", color=GREY, label="Promised")
    left.plot(promised, coverage, "o-", color=BLUE, label=f"On {len(by_task):,} test tasks")
    left.set_ylabel("Rows covered")
    left.legend(loc="upper left", frameon=False)
    use_percent_ticks(left.yaxis)
    right.plot(promised, size, "o-", color=BLUE)
    right.set_ylabel("Classes in a set" if has_sets else "Width of an interval")
    if np.isfinite(size).any():
        start_y_at_zero(right)
    for panel in axes:
        panel.set_xlabel("Coverage asked for")
        use_percent_ticks(panel.xaxis)
    return Display(axes, {"alpha": alphas, "coverage": coverage, "size": size})


def plot_calibration(
    fitted: Any, X: Any, y: Any, *, n_bins: int = 10, label: str | None = None, ax: Any = None
) -> Display:
    """Draw what happened against what was predicted, in bins of equally many rows.

    With two classes that is the share of the second; with more, how often the most probable class
    is right; for a regressor, the mean target. A calibrated model follows the diagonal.

    Parameters
    ----------
    fitted : a grouped model, or any classifier or regressor of rows
    X, y
        Rows whose targets the model has not been given.
    n_bins : int
    label : str, optional
        Names the curve, for several on one ``ax``.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has ``"predicted"``, ``"observed"`` and ``"rows"``, with a value for each bin.
    """
    check_count(1, n_bins=n_bins)
    if holds_tasks(X):
        raise TypeError("plot_calibration takes rows and their targets, not tasks.")
    predicted, observed, quantity = _predicted_and_observed(fitted, X, y)
    are_classes = is_classifier(fitted)
    return draw_calibration(ax, predicted, observed, quantity, are_classes, n_bins, label)


def draw_calibration(
    ax: Any,
    predicted: np.ndarray,
    observed: np.ndarray,
    quantity: str,
    are_classes: bool,
    n_bins: int,
    label: str | None = None,
    weights: np.ndarray | None = None,
) -> Display:
    """Draw the calibration of rows that are predicted already."""
    weights = np.ones(len(predicted)) if weights is None else weights
    # Equal predictions share a bin, or the order of the rows would split them.
    edges = np.quantile(predicted, np.linspace(0, 1, n_bins + 1)[1:-1])
    bins = np.unique(edges.searchsorted(predicted), return_inverse=True)[1]
    totals = np.bincount(bins, weights)
    data = {
        "predicted": np.bincount(bins, weights * predicted) / totals,
        "observed": np.bincount(bins, weights * observed) / totals,
        "rows": np.bincount(bins),
    }

    ax = get_ax(ax, (4.6, 4.2))
    name = f"{len(predicted):,} rows" if label is None else escaped(label)
    lowest = data["predicted"][0]
    ax.axline((lowest, lowest), slope=1, color=GREY, linewidth=0.8)
    ax.plot(data["predicted"], data["observed"], "o-", label=name)
    ax.set(xlabel=escaped(f"Predicted {quantity}"), ylabel=escaped(f"Observed {quantity}"))
    if are_classes:
        use_percent_ticks(ax.xaxis)
        use_percent_ticks(ax.yaxis)
    ax.legend(loc="upper left", frameon=False)
    return Display(ax, data)


def _shares_above(errors: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct errors in rising order, and the share of the weight above each."""
    levels, level_of_task = np.unique(errors, return_inverse=True)
    weight_up_to = np.bincount(level_of_task, weights).cumsum()
    return levels, 1 - weight_up_to / weight_up_to[-1]


def _thresholds_for(estimator: Any, tasks: Any) -> Thresholds:
    """Return the estimator's thresholds; for a grouped one, those of the smallest support."""
    if not isinstance(estimator, BaseGrouped):
        return fitted_of(estimator).thresholds(n_candidates=1, elementary=False)
    certificates = table_model_of(estimator).certificates
    least_support = min(len(task.y_support) for task in tasks)
    size = int(certificates.size_reached(np.array(least_support)))
    return certificates.at(size).thresholds(n_candidates=1, elementary=False)


def _coverage_and_size(
    thresholds: Thresholds, task: Predicted, alpha: float, delta: float | None
) -> tuple[float, float]:
    """Return the share of a task's rows that are covered, and the mean size of what covers them."""
    truth = task.y_true
    if task.labels is None:
        low, high = intervals(thresholds, task, alpha, delta).T
        return np.mean((low <= truth) & (truth <= high)), np.mean(high - low)
    sets = prediction_sets(thresholds, task, alpha, delta, by_class=False)
    is_covered = (sets & (truth[:, None] == task.classes)).any(1)
    return is_covered.mean(), sets.sum(1).mean()


def _predicted_and_observed(fitted: Any, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray, str]:
    """Return both values of each row that has a target, and the name of their mean."""
    has_target, truth = read_table_targets(X, y, count_rows(X), is_classifier(fitted))
    if not has_target.any():
        raise ValueError("Every target in y is missing. Give some rows one.")
    if not is_classifier(fitted):
        return fitted.predict(X)[has_target], truth, "mean"
    probabilities = fitted.predict_proba(X)[has_target]
    classes = fitted.classes_
    check_scored_labels(truth, classes)
    if len(classes) == 2:
        return probabilities[:, 1], truth == classes[1], f"share of {classes[1]}"
    return probabilities.max(1), truth == classes[probabilities.argmax(1)], "share of right answers"
