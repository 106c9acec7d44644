"""A picture of the predictions on a task with one or two features, before and after adapting."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from ..networks.batch import Stage
from ..networks.runtime import torch_settings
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
    escaped,
    get_axes,
    import_matplotlib,
)

_COLOURS = (BLUE, ORANGE, GREEN, PINK, RED, SKY)
_FIGURE_SIZE = (8.4, 3.7)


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
    if is_regressor(unwrap_fitted(fitted, "plot_adaptation").estimator):
        return _plot_regressor(fitted, task, _FeatureSpace.of(task, (1, 2), grid_resolution), ax)
    return _plot_classifier(fitted, task, _FeatureSpace.of(task, (2,), grid_resolution), ax)


@dataclass(frozen=True, eq=False)
class _FeatureSpace:
    """A task's rows as points, and a grid that covers them."""

    support: np.ndarray  # (rows, features)
    queries: np.ndarray  # (rows, features)
    grid: list[np.ndarray]  # For each feature, its value at every point, as from `np.meshgrid`.
    columns: list[Any]  # Empty unless the task holds dataframes.
    rows_to_predict: Any  # The grid's points and then the queries, in the task's kind of table.

    @classmethod
    def of(cls, task: Task, allowed_widths: tuple[int, ...], resolution: int) -> "_FeatureSpace":
        columns = list(getattr(task.X_support, "columns", []))
        support = _as_points(task.X_support, columns, allowed_widths)
        queries = support[:0]
        if task.X_query is not None:
            queries = _as_points(task.X_query, columns, allowed_widths)
        grid = _grid_around(np.concatenate([support, queries]), resolution)
        grid_points = np.column_stack([feature.ravel() for feature in grid])
        rows = np.concatenate([grid_points, queries])
        if columns:
            rows = type(task.X_support)(dict(zip(columns, rows.T, strict=True)))
        return cls(support, queries, grid, columns, rows)

    def on_grid(self, predictions: np.ndarray) -> np.ndarray:
        """Return the grid's share of the predictions for `rows_to_predict`, in the grid's shape."""
        shape = (*self.grid[0].shape, *predictions.shape[1:])
        return predictions[: self.grid[0].size].reshape(shape)

    def at_queries(self, predictions: np.ndarray) -> np.ndarray:
        """Return the queries' share of the predictions for `rows_to_predict`."""
        return predictions[self.grid[0].size :]

    def empty_data(self) -> dict[str, Any]:
        """Return a display's data with the grid filled in, and None for all else."""
        data: dict[str, Any] = dict.fromkeys(
            ["x0", "x1", "before", "error_before", "after", "error_after"]
        )
        data.update(zip(["x0", "x1"], self.grid, strict=False))
        return data

    def fit_axes_to_grid(self, ax: Any) -> None:
        x0, x1 = self.grid
        ax.set(xlim=(x0.min(), x0.max()), ylim=(x1.min(), x1.max()), box_aspect=1)

    def label_axes(self, ax: Any) -> None:
        for axis, column in zip((ax.xaxis, ax.yaxis), self.columns, strict=False):
            axis.set_label_text(escaped(column))


class _LabelledPoints(NamedTuple):
    X: np.ndarray
    y: np.ndarray


def _as_points(X: Any, columns: list[Any], allowed_widths: tuple[int, ...]) -> np.ndarray:
    """Return rows as a dense array, with a dataframe's columns in the given order."""
    if columns and hasattr(X, "columns"):
        X = X[columns]
    points = X.toarray() if hasattr(X, "toarray") else to_numpy(X)
    if points.ndim != 2 or points.shape[1] not in allowed_widths:
        raise ValueError(f"plot_adaptation needs rows with 2 features; got shape {points.shape}.")
    return points.astype(np.float64)


def _grid_around(points: np.ndarray, resolution: int) -> list[np.ndarray]:
    low, high = points.min(0), points.max(0)
    margin = np.where(high > low, 0.06 * (high - low), 1)
    return list(np.meshgrid(*np.linspace(low - margin, high + margin, resolution).T))


def _predict_unadapted(adapted: BaseFewShot, X: Any) -> Predicted | None:
    """Predict with the weights that adaptation starts from. Without a shared head, return None."""
    source = adapted_of(adapted).source
    predictor = source.fitted.predictor
    model = predictor.model
    if model.takes_empty_support:
        rows = source.transform(X)
        packer = replace(source.fitted.packer("predict"), prepare=None)
        packed = model.target.encode(packer.pack([Task([], [], rows)], [0]))
        return predictor.predict(packed, Stage.RAW)
    if model.has_per_task_labels or not model.learner.has_linear_head:
        return None
    with torch_settings(), torch.no_grad():
        flat_weights = predictor.weights
        if flat_weights is None:  # Each task has its own draw, so take the posterior's mean.
            flat_weights = model.gaussian.draw(torch.zeros_like(model.gaussian.prior_mean))
        weights = model.gaussian.named(flat_weights)
        if isinstance(model.learner, GradientLearner):
            weights = model.learner.project(weights)
    return predictor.predict_rows(weights, source.fitted.shared_labels, source.read_rows(X))


def _plot_classifier(fitted: Any, task: Task, space: _FeatureSpace, ax: Any) -> Display:
    classifier = FewShotClassifier(fitted).fit(task.X_support, task.y_support)
    n_support = len(space.support)
    support = _LabelledPoints(space.support, read_labels(task.y_support, n_support))
    queries = _LabelledPoints(support.X[:0], support.y[:0])
    if task.y_query is not None and len(space.queries):
        queries = _LabelledPoints(space.queries, read_labels(task.y_query, len(space.queries)))
    classes = np.unique(join_labels([classifier.classes_, support.y, queries.y]))
    rows = space.rows_to_predict
    predictions = {
        "before": _predict_unadapted(classifier, rows),
        "after": Predicted.of_rows(classifier.predict_proba(rows), classifier.classes_),
    }
    titles = {
        "before": "Before adapting",
        "after": f"After adapting to {n_support} {'rows' if n_support > 1 else 'row'}",
    }

    axes = get_axes(ax, 2, _FIGURE_SIZE)
    data = space.empty_data()
    for panel, (when, predicted) in zip(axes, predictions.items(), strict=True):
        title = titles[when]
        if predicted is None:
            title += ": no classifier yet"
        else:
            data[when] = space.on_grid(predicted.y_pred)
            class_numbers = classes.searchsorted(np.asarray(predicted.classes))
            _draw_regions(panel, space.grid, space.on_grid(predicted.values), class_numbers)
            if len(queries.y):
                error = float(np.mean(space.at_queries(predicted.y_pred) != queries.y))
                data[f"error_{when}"] = error
                title += f": {error:.1%} error"
        _draw_by_class(panel, queries, classes, "query", s=9, linewidths=0)
        _draw_by_class(panel, support, classes, "support", s=70, edgecolors="black")
        space.fit_axes_to_grid(panel)
        space.label_axes(panel)
        panel.set_title(title, fontsize="medium")
        panel.locator_params(nbins=5)
    axes[1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return Display(axes, data)


def _draw_regions(
    ax: Any, grid: list[np.ndarray], probabilities: np.ndarray, class_numbers: np.ndarray
) -> None:
    """Shade where each class wins. ``probabilities`` has the grid's shape, and then the classes."""
    # Contours of each class's lead are smooth, where those of the winner's number are jagged.
    for winner in np.unique(probabilities.argmax(2)):
        best_rival = np.delete(probabilities, winner, axis=2).max(2, initial=0)
        lead = probabilities[:, :, winner] - best_rival
        ax.contourf(*grid, lead, [0, 2], colors=[_colour(class_numbers[winner])], alpha=0.15)
        if lead.min() < 0 < lead.max():
            ax.contour(*grid, lead, [0], colors=GREY, linewidths=0.8)


def _draw_by_class(
    ax: Any, points: _LabelledPoints, classes: np.ndarray, role: str, **style: Any
) -> None:
    """Scatter the points, with a colour and a marker for each class."""
    for number, name in enumerate(classes):
        is_of_class = points.y == name
        if is_of_class.any():
            ax.scatter(
                *points.X[is_of_class].T,
                label=f"{escaped(name)} ({role})",
                color=_colour(number),
                marker=MARKERS[number % len(MARKERS)],
                zorder=3,
                **style,
            )


def _colour(class_number: int) -> str:
    return _COLOURS[class_number % len(_COLOURS)]


def _plot_regressor(fitted: Any, task: Task, space: _FeatureSpace, ax: Any) -> Display:
    regressor = FewShotRegressor(fitted).fit(task.X_support, task.y_support)
    support = _LabelledPoints(space.support, read_numbers(task.y_support, len(space.support)))
    queries = _LabelledPoints(support.X[:0], np.zeros(0))
    if task.y_query is not None:
        queries = _LabelledPoints(space.queries, read_numbers(task.y_query, len(space.queries)))
    unadapted = _predict_unadapted(regressor, space.rows_to_predict)
    predictions = {
        "before": None if unadapted is None else unadapted.y_pred,
        "after": regressor.predict(space.rows_to_predict),
    }
    drawn = [values for values in predictions.values() if values is not None]
    targets = np.concatenate([*drawn, support.y, queries.y])

    axes = get_axes(ax, 2, _FIGURE_SIZE)
    scale = import_matplotlib("colors").Normalize(targets.min(), targets.max())  # Of both panels.
    has_one_feature = len(space.grid) == 1
    draw = _draw_curve if has_one_feature else _draw_colour_map
    data = space.empty_data()
    for panel, (when, values) in zip(axes, predictions.items(), strict=True):
        title = f"{when.capitalize()} adapting"
        if values is None:
            title += ": no regressor yet"
        else:
            data[when] = space.on_grid(values)
            if len(queries.y):
                error = float(np.abs(space.at_queries(values) - queries.y).mean())
                data[f"error_{when}"] = error
                title += f": mean error {as_measured(error, 'number')}"
        draw(panel, space, data[when], support, queries, scale)
        space.label_axes(panel)
        panel.set_title(title, fontsize="medium")
    if has_one_feature:
        axes[1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    else:
        colours = import_matplotlib("cm").ScalarMappable(scale)
        axes[1].figure.colorbar(colours, ax=list(axes), label="Target")
    return Display(axes, data)


def _draw_curve(
    ax: Any,
    space: _FeatureSpace,
    values: np.ndarray | None,
    support: _LabelledPoints,
    queries: _LabelledPoints,
    scale: Any,
) -> None:
    """Draw the target against the one feature."""
    if values is not None:
        ax.plot(space.grid[0], values, color=BLUE, label="Prediction")
    ax.scatter(queries.X, queries.y, s=9, color=GREY, linewidths=0, label="Queries")
    ax.scatter(support.X, support.y, s=70, color=ORANGE, edgecolors="black", label="Support")
    margin = 0.06 * (scale.vmax - scale.vmin) or 1
    ax.set(ylim=(scale.vmin - margin, scale.vmax + margin), ylabel="Target")


def _draw_colour_map(
    ax: Any,
    space: _FeatureSpace,
    values: np.ndarray | None,
    support: _LabelledPoints,
    queries: _LabelledPoints,
    scale: Any,
) -> None:
    """Draw the target as a colour over the two features."""
    if values is not None:
        ax.pcolormesh(*space.grid, values, norm=scale)
    ax.scatter(*queries.X.T, c=queries.y, norm=scale, s=14, edgecolors="white", linewidths=0.6)
    ax.scatter(*support.X.T, c=support.y, norm=scale, s=70, edgecolors="black", linewidths=0.6)
    space.fit_axes_to_grid(ax)
