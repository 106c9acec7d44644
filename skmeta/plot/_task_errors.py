"""The spread of the error over tasks."""

from typing import Any

import numpy as np

from ..estimators.wrappers import unwrap_fitted
from ..tasks.predictions import group_mean
from ..tasks.task import holds_tasks
from ._canvas import as_percent, literal, panel
from ._display import Display


def plot_task_errors(
    fitted: Any, tasks: Any, *, label: str | None = None, ax: Any = None
) -> Display:
    """Draw the share of tasks whose error is above each level, and the mean error.

    A certificate bounds the mean; single tasks can do much worse. As in ``score``, each group
    counts once. ``certificate_(error_above=level)`` bounds the curve at a level fixed in advance.

    Parameters
    ----------
    fitted : skmeta estimator, or a pipeline or search that ends in one
    tasks : list of tasks
        Test tasks, with labelled queries.
    label : str, optional
        Names the curve, for several on one ``ax``.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has ``"errors"``, one per task in their order, and their ``"mean"``.
    """
    found = unwrap_fitted(fitted, "plot_task_errors")
    if not holds_tasks(tasks):
        raise TypeError("plot_task_errors takes a list of tasks, not rows.")
    final = found.estimator
    read = final._read(found.transform(tasks), "score")
    errors = read.losses(final._fitted.yardstick.losses()[0])
    groups = read.groups
    mean = group_mean(errors, groups)
    # A histogram would show false peaks, as errors on few queries take few values.
    levels, places = np.unique(errors, return_inverse=True)
    running = np.bincount(places, 1 / np.bincount(groups)[groups]).cumsum()
    above = 1 - running / running[-1]

    ax, name = panel(ax), "" if label is None else f"{literal(label)}: "
    (line,) = ax.step(
        np.r_[0, levels], np.r_[1, above], where="post", label=f"{name}{len(errors):,} tasks"
    )
    ax.axvline(mean, linestyle=":", color=line.get_color(), label=f"{name}mean error {mean:.1%}")
    ax.set(xlabel="Error on a task's queries", ylabel="Share of tasks with a higher error")
    ax.set(xlim=(0, 1.05 * ax.dataLim.x1 or 1), ylim=(0, 1.02))
    as_percent(ax.xaxis)
    as_percent(ax.yaxis)
    ax.legend(loc="upper right", frameon=False)
    return Display(ax, {"errors": errors, "mean": mean})
