"""A task with two features, before and after adapting."""

from typing import Any

import numpy as np
import torch
from sklearn.base import is_regressor

from ..bounds.base import check_count
from ..bounds.wording import as_measured
from ..data.containers import to_numpy
from ..data.labels import join_labels, read_labels, read_numbers
from ..estimators.few_shot import BaseFewShot, FewShotClassifier, FewShotRegressor, adapted_of
from ..estimators.wrappers import unwrap_fitted
from ..learners.gd import GradientLearner
from ..tasks.predictions import Predicted
from ..tasks.task import Task, as_task
from .canvas import (
    BLUE,
    GREEN,
    GREY,
    MARKERS,
    ORANGE,
    PINK,
    RED,
    SKY,
    Display,
    literal,
    panels,
    require,
)

_COLOURS = (BLUE, ORANGE, GREEN, PINK, RED, SKY)


def plot_adaptation(
    fitted: Any, task: Any, *, grid_resolution: int = 200, ax: Any = None
) -> Display:
    """Draw the predicted classes of a task with two features, before and after adapting.

    "Before" is the meta-learned network with its shared head; with ``predictor="gibbs"``, the
    posterior's mean. If labels are per task there is no such head, and that panel has only points.
    A regressor's task may also have one feature; its errors are mean absolute ones.

    Parameters
    ----------
    fitted : skmeta estimator, or a pipeline or search that ends in one
    task : Task, or a tuple in the order of its fields
        All rows of an ``(X, y)`` pair are its support, as in ``adapt``.
    grid_resolution : int
        Points along each axis at which the classes are predicted.
    ax : two matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has the grid as ``"x0"`` and ``"x1"``, its labels ``"before"`` and ``"after"``,
        and the errors on the queries ``"error_before"`` and ``"error_after"``. What does not
        exist is None.
    """
    check_count(2, grid_resolution=grid_resolution)
    task = as_task(task, 0)
    columns = list(getattr(task.X_support, "columns", []))
    widths = (1, 2) if is_regressor(unwrap_fitted(fitted, "plot_adaptation").estimator) else (2,)
    support = _points(task.X_support, columns, widths)
    queries = support[:0] if task.X_query is None else _points(task.X_query, columns, widths)
    grid = _grid(np.concatenate([support, queries]), grid_resolution)
    rows: Any = np.concatenate([np.column_stack([x.ravel() for x in grid]), queries])
    if columns:
        rows = type(task.X_support)(dict(zip(columns, rows.T, strict=True)))
    if 1 in widths:
        predicted, points = _numbers(fitted, task, rows, support, queries)
        return draw_numbers(panels(ax, 2, (8.4, 3.7)), grid, predicted, points, columns)

    classifier = FewShotClassifier(fitted).fit(task.X_support, task.y_support)
    y_support = read_labels(task.y_support, len(support))
    is_scored = task.y_query is not None and len(queries) > 0
    y_query = read_labels(task.y_query, len(queries)) if is_scored else y_support[:0]
    classes = np.unique(join_labels([classifier.classes_, y_support, y_query]))

    x0, x1 = grid
    before = _unadapted(classifier, rows)
    outcomes: dict[str, Any] = {
        "before": before and (before.classes, before.values),
        "after": (classifier.classes_, classifier.predict_proba(rows)),
    }

    axes = panels(ax, 2, (8.4, 3.7))
    data: dict[str, Any] = {"x0": x0, "x1": x1}
    for one, (when, outcome) in zip(axes, outcomes.items(), strict=True):
        title, data[when], data[f"error_{when}"] = f"{when.capitalize()} adapting", None, None
        if when == "after":
            title += f" to {len(support)} row{'s' * (len(support) > 1)}"
        if outcome is None:
            title += ": no classifier yet"
        else:
            outputs, probabilities = outcome
            labels = outputs[probabilities.argmax(1)]
            data[when] = labels[: x0.size].reshape(x0.shape)
            _draw_regions(
                one, x0, x1, probabilities[: x0.size], classes.searchsorted(np.asarray(outputs))
            )
            if is_scored:
                data[f"error_{when}"] = error = float(np.mean(labels[x0.size :] != y_query))
                title += f": {error:.1%} error"
        if is_scored:
            _draw_points(one, queries, y_query, classes, "query", s=9, linewidths=0)
        _draw_points(one, support, y_support, classes, "support", s=70, edgecolors="black")
        one.set(xlim=(x0.min(), x0.max()), ylim=(x1.min(), x1.max()), box_aspect=1)
        one.set_title(title, fontsize="medium")
        one.locator_params(nbins=5)
        if columns:
            one.set(xlabel=literal(columns[0]), ylabel=literal(columns[1]))
    axes[1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return Display(axes, data)


def _numbers(
    fitted: Any, task: Task, rows: Any, support: np.ndarray, queries: np.ndarray
) -> tuple[dict[str, Any], dict[str, Any]]:
    regressor = FewShotRegressor(fitted).fit(task.X_support, task.y_support)
    before = _unadapted(regressor, rows)
    points = {"support": (support, read_numbers(task.y_support, len(support)))}
    points["query"] = queries[:0], np.zeros(0)
    if task.y_query is not None:
        points["query"] = queries, read_numbers(task.y_query, len(queries))
    return {"before": before and before.answers, "after": regressor.predict(rows)}, points


def _points(X: Any, columns: list[Any], widths: tuple[int, ...]) -> np.ndarray:
    X = X[columns] if columns and hasattr(X, "columns") else X
    points = X.toarray() if hasattr(X, "toarray") else to_numpy(X)
    if points.ndim != 2 or points.shape[1] not in widths:
        raise ValueError(f"plot_adaptation needs rows with 2 features; got shape {points.shape}.")
    return points.astype(np.float64)


def _grid(points: np.ndarray, resolution: int) -> list[np.ndarray]:
    low, high = points.min(0), points.max(0)
    margin = np.where(high > low, 0.06 * (high - low), 1)
    return list(np.meshgrid(*np.linspace(low - margin, high + margin, resolution).T))


def _unadapted(adapted: BaseFewShot, X: Any) -> Predicted | None:
    """The shared head's predictions, if there is one, at the weights that adaptation is given."""
    source = adapted_of(adapted).source
    predictor = source.fitted.predictor
    model = predictor.model
    if model.has_per_task_labels or not model.learner.has_linear_head:
        return None
    with torch.no_grad():
        flat = predictor.weights
        if flat is None:
            flat = model.gaussian.draw(torch.zeros_like(model.gaussian.prior_mean))
        weights = model.gaussian.named(flat)
        if isinstance(model.learner, GradientLearner):
            weights = model.learner.project(weights)
    return predictor.predict_rows(weights, source.fitted.shared_labels, source.read_rows(X))


def _draw_regions(
    ax: Any, x0: np.ndarray, x1: np.ndarray, probabilities: np.ndarray, numbers: np.ndarray
) -> None:
    # Contours of each class's lead are smooth, where those of the winner's number are jagged.
    for column in np.unique(probabilities.argmax(1)):
        rivals = np.delete(probabilities, column, axis=1).max(1, initial=0)
        lead = (probabilities[:, column] - rivals).reshape(x0.shape)
        ax.contourf(x0, x1, lead, [0, 2], colors=[_colour(numbers[column])], alpha=0.15)
        if lead.min() < 0 < lead.max():
            ax.contour(x0, x1, lead, [0], colors=GREY, linewidths=0.8)


def _draw_points(
    ax: Any, points: np.ndarray, labels: np.ndarray, classes: np.ndarray, role: str, **style: Any
) -> None:
    for number, name in enumerate(classes):
        if (own := labels == name).any():
            look = {"color": _colour(number), "marker": MARKERS[number % len(MARKERS)], "zorder": 3}
            ax.scatter(*points[own].T, label=f"{literal(name)} ({role})", **look, **style)


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def draw_numbers(
    axes: np.ndarray,
    grid: list[np.ndarray],
    predicted: dict[str, np.ndarray | None],
    points: dict[str, tuple[np.ndarray, np.ndarray]],
    names: list[Any],
) -> Display:
    """``predicted`` is for the grid and then the queries. ``points`` are by their role."""
    size = grid[0].size
    known = [values for values in predicted.values() if values is not None]
    everything = np.concatenate([*known, *(y for _, y in points.values())])
    scale = require("colors").Normalize(everything.min(), everything.max())
    data: dict[str, Any] = {"x0": grid[0], "x1": grid[1] if len(grid) == 2 else None}
    truth = points["query"][1]
    for ax, (when, values) in zip(axes, predicted.items(), strict=True):
        title = f"{when.capitalize()} adapting"
        data[when] = None if values is None else values[:size].reshape(grid[0].shape)
        data[f"error_{when}"] = None
        if values is None:
            title += ": no regressor yet"
        elif len(truth):
            data[f"error_{when}"] = error = float(np.abs(values[size:] - truth).mean())
            title += f": mean error {as_measured(error, 'number')}"
        if len(grid) == 1:
            _draw_curve(ax, grid[0], data[when], points, scale)
        else:
            _draw_map(ax, grid, data[when], points, scale)
        ax.set_title(title, fontsize="medium")
        ax.set(**dict(zip(("xlabel", "ylabel"), map(literal, names), strict=False)))
    if len(grid) == 1:
        axes[1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    else:
        axes[1].figure.colorbar(require("cm").ScalarMappable(scale), ax=list(axes), label="Target")
    return Display(axes, data)


def _draw_curve(ax: Any, x: np.ndarray, values: Any, points: dict[str, Any], scale: Any) -> None:
    if values is not None:
        ax.plot(x, values, color=BLUE, label="Prediction")
    ax.scatter(*points["query"], s=9, color=GREY, linewidths=0, label="Queries")
    ax.scatter(*points["support"], s=70, color=ORANGE, edgecolors="black", label="Support")
    margin = 0.06 * (scale.vmax - scale.vmin) or 1
    ax.set(ylim=(scale.vmin - margin, scale.vmax + margin), ylabel="Target")


def _draw_map(ax: Any, grid: Any, values: Any, points: dict[str, Any], scale: Any) -> None:
    if values is not None:
        ax.pcolormesh(*grid, values, norm=scale)
    for role, size, edge in (("query", 14, "white"), ("support", 70, "black")):
        X, y = points[role]
        ax.scatter(*X.T, c=y, norm=scale, s=size, edgecolors=edge, linewidths=0.6)
    ax.set(xlim=(grid[0].min(), grid[0].max()), ylim=(grid[1].min(), grid[1].max()), box_aspect=1)
