"""Whether predictions come true as often, or as large, as they say."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from ..bounds.base import check_count
from ..data.containers import count_rows
from ..data.labels import check_scored_labels
from ..tables.labelled import read_table_targets
from ..tasks.task import holds_tasks
from .canvas import GREY, as_percent, literal, panel
from .display import Display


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
    predicted, observed, what = _pairs(fitted, X, y)
    # Equal predictions share a bin, or the order of the rows would split them.
    edges = np.quantile(predicted, np.linspace(0, 1, n_bins + 1)[1:-1])
    bins = np.unique(edges.searchsorted(predicted), return_inverse=True)[1]
    counts = np.bincount(bins)
    data = {
        "predicted": np.bincount(bins, predicted) / counts,
        "observed": np.bincount(bins, observed) / counts,
        "rows": counts,
    }

    ax = panel(ax, (4.6, 4.2))
    name = f"{len(predicted):,} rows" if label is None else literal(label)
    ax.axline(2 * (data["predicted"][0],), slope=1, color=GREY, linewidth=0.8)
    ax.plot(data["predicted"], data["observed"], "o-", label=name)
    ax.set(xlabel=literal(f"Predicted {what}"), ylabel=literal(f"Observed {what}"))
    if is_classifier(fitted):
        as_percent(ax.xaxis)
        as_percent(ax.yaxis)
    ax.legend(loc="upper left", frameon=False)
    return Display(ax, data)


def _pairs(fitted: Any, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray, str]:
    rows, truth = read_table_targets(X, y, count_rows(X), is_classifier(fitted))
    if not rows.any():
        raise ValueError("Every target in y is missing. Give some rows one.")
    if not is_classifier(fitted):
        return fitted.predict(X)[rows], truth, "mean"
    probabilities = fitted.predict_proba(X)[rows]
    classes = fitted.classes_
    check_scored_labels(truth, classes)
    if len(classes) == 2:
        return probabilities[:, 1], truth == classes[1], f"share of {classes[1]}"
    return probabilities.max(1), truth == classes[probabilities.argmax(1)], "share of right answers"
