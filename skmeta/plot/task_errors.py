"""The spread of the error over tasks."""

from typing import Any

import numpy as np

from ..bounds.wording import as_measured, is_rate
from ..certification.scoring import score
from ..tasks.predictions import task_weights
from ..tasks.task import holds_tasks
from .canvas import as_percent, literal, panel
from .display import Display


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
    what = literal(scores.loss.name)
    form = scores.loss.form
    is_defined = scores.totals > 0
    if not is_defined.any():
        raise ValueError(f"The loss {scores.loss.name!r} is undefined on every one of these tasks.")
    errors = np.where(is_defined, scores.losses, np.nan) / np.where(is_defined, scores.totals, 1)
    mean = scores.mean
    # A histogram would show false peaks, as errors on few queries take few values.
    levels, places = np.unique(errors[is_defined], return_inverse=True)
    running = np.bincount(places, task_weights(scores.groups)[is_defined]).cumsum()
    above = 1 - running / running[-1]

    ax, name = panel(ax), "" if label is None else f"{literal(label)}: "
    low = scores.loss.limits[0]
    count = f"{name}{is_defined.sum():,} tasks"
    (line,) = ax.step(np.r_[low, levels], np.r_[1, above], where="post", label=count)
    text = f"{name}mean {what} {as_measured(mean, form)}"
    ax.axvline(mean, linestyle=":", color=line.get_color(), label=text)
    ax.set_xlabel(f"{what[:1].upper()}{what[1:]} on a task's queries")
    ax.set_ylabel(f"Share of tasks with a higher {what}")
    ax.set(xlim=(low, low + (1.05 * (ax.dataLim.x1 - low) or 1)), ylim=(0, 1.02))
    if is_rate(form):
        as_percent(ax.xaxis)
    as_percent(ax.yaxis)
    ax.legend(loc="upper right", frameon=False)
    return Display(ax, {"errors": errors, "mean": mean})
