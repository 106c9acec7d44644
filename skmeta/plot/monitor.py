"""A picture of a monitored stream: its losses, its running certificate, and the alarm."""

from typing import Any

import numpy as np

from ..bounds.betting import Betting
from ..bounds.wording import is_rate
from ..certification.monitor import Monitor, watch_of
from ..certification.watches import PeriodWatch, TaskWatch
from .canvas import (
    BLUE,
    GREY,
    ORANGE,
    RED,
    Display,
    capitalized,
    escaped,
    get_ax,
    start_y_at_zero,
    use_integer_ticks,
    use_percent_ticks,
)

_MOST_RATIO_BOUNDS = 40  # Each bound on a ratio takes a search of its own, so few are drawn.


def plot_monitor(monitor: Monitor, *, window: int = 25, ax: Any = None) -> Display:
    """Draw a monitor's stream against the level that it watches.

    The certificate is about the whole stream, so it follows a change slowly. The alarm does not.

    Parameters
    ----------
    monitor : skmeta.Monitor
    window : int
        How many of the latest tasks the recent loss is a mean of.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has the arrays ``"n_tasks"``, ``"recent"`` and ``"certificate"``. A monitor of
        periods has each period's loss as ``"recent"``, and no running certificate.
    """
    if not isinstance(monitor, Monitor):
        raise TypeError(f"plot_monitor needs a skmeta.Monitor; got {type(monitor).__name__}.")
    if not (isinstance(window, int) and window > 0):
        raise ValueError(f"window must be a count of tasks, at least 1; got {window!r}.")
    watch = watch_of(monitor)
    if isinstance(watch, PeriodWatch):
        return _plot_periods(monitor, watch.losses, ax)
    return _plot_tasks(monitor, watch, window, ax)


def _plot_tasks(monitor: Monitor, watch: TaskWatch, window: int, ax: Any) -> Display:
    certificate = monitor.certificate_()
    evidence = watch.evidence
    assert evidence is not None
    low, high = evidence.claim.limits
    counts = watch.counts.cumsum()
    losses = evidence.losses[0]
    totals = np.ones(len(losses)) if evidence.totals is None else evidence.totals
    with np.errstate(invalid="ignore"):
        recent = low + (high - low) * _moving_sum(losses, window) / _moving_sum(totals, window)
    bounds = low + (high - low) * _running_bounds(losses, evidence.totals, monitor.delta)

    ax = get_ax(ax)
    is_known = ~np.isnan(bounds)
    ax.plot(counts, recent, color=BLUE, label=f"Mean of the last {window}")
    ax.plot(counts[is_known], bounds[is_known], color=ORANGE, label="Certificate of the stream")
    _draw_level_and_alarm(ax, monitor, "task")
    # The first few bounds are near the top of the range, and would flatten all else.
    top = max(monitor.level_, float(certificate), np.nanmax(recent, initial=low))
    ax.set(xlabel="Tasks", ylabel=escaped(capitalized(certificate.loss)))
    ax.set(xlim=(0, 1.01 * counts[-1]), ylim=(low, low + 1.45 * (top - low)))
    use_integer_ticks(ax.xaxis)
    if is_rate(certificate.form):
        use_percent_ticks(ax.yaxis)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    return Display(ax, {"n_tasks": counts, "recent": recent, "certificate": bounds})


def _plot_periods(monitor: Monitor, losses: np.ndarray, ax: Any) -> Display:
    counts = np.arange(1, len(losses) + 1)
    ax = get_ax(ax)
    ax.plot(counts, losses, ".-", color=BLUE, label="Mean loss of the period")
    _draw_level_and_alarm(ax, monitor, "period")
    ax.set(xlabel="Periods", ylabel="Loss")
    start_y_at_zero(ax)
    use_integer_ticks(ax.xaxis)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
    return Display(ax, {"n_tasks": counts, "recent": losses})


def _draw_level_and_alarm(ax: Any, monitor: Monitor, unit: str) -> None:
    ax.axhline(monitor.level_, color=GREY, linestyle="--", label="Level watched")
    if monitor.alarm_ is not None:
        ax.axvline(monitor.alarm_, color=RED, label=f"Alarm at {unit} {monitor.alarm_:,}")


def _moving_sum(values: np.ndarray, window: int) -> np.ndarray:
    """Return the sum of the last ``window`` values at each position, or of as many as there are."""
    sums = np.append(0, values.cumsum())
    return sums[1:] - sums[np.maximum(0, np.arange(1, len(sums)) - window)]


def _running_bounds(losses: np.ndarray, totals: np.ndarray | None, delta: float) -> np.ndarray:
    """Return the bound after each sample. For a ratio, all but a few of them are NaN."""
    if totals is None:
        return Betting().running_bounds(losses, delta)
    bounds = np.full(len(losses), np.nan)
    for count in np.unique(np.linspace(1, len(losses), _MOST_RATIO_BOUNDS).astype(int)):
        bounds[count - 1] = Betting().bound(losses[:count], delta, totals[:count])
    return bounds
