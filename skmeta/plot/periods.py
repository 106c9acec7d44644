"""A grouped model in time: one id's history and forecast, and the record of all ids."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from ..data.containers import take_rows
from ..data.ids import listed_ids
from ..grouped.base import table_model_of
from .canvas import BLUE, GREY, ORANGE, as_percent, from_zero, literal, panel, panels, require
from .display import Display
from .ids import grouped_inside


def plot_id(
    fitted: Any, id: Any, X: Any = None, *, alpha: float = 0.1, n_rows: int = 60, ax: Any = None
) -> Display:
    """Draw one id's labelled rows over time, and the forecast for its rows in ``X``.

    A regressor's forecast has its interval as a band. A classifier's is the probability of the
    second of two classes, or of each of several.

    Parameters
    ----------
    fitted : GroupedClassifier or GroupedRegressor with an order, or a pipeline that ends in one
    id
        As in the table; a tuple for an id of several columns.
    X : table, optional
        Rows to predict. Those of other ids are left out.
    alpha : float
        As in ``predict_interval``.
    n_rows : int
        How many of the latest labelled rows to draw.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has ``"past_times"`` and ``"past"``. With ``X`` it also has ``"times"``,
        ``"forecast"`` and, for a regressor, ``"interval"``.
    """
    grouped, X = grouped_inside(fitted, X, "plot_id")
    model = table_model_of(grouped)
    calendar = model.period_record().calendar
    (key,) = model.spellings.resolve(listed_ids([id], model.schema.id_columns)).keys
    past = model.for_fitted_ids.history.by_key.get(key) or model.for_new_ids.history.by_key.get(key)
    data: dict[str, Any] = {"past_times": calendar.shown(np.zeros(0)), "past": np.zeros(0)}
    if past is not None:
        data = {"past_times": calendar.shown(past.times[-n_rows:]), "past": past.y[-n_rows:]}
    if X is not None:
        table = model.read(X)
        rows = np.flatnonzero(np.array([own == key for own in table.ids.keys])[table.ids.of_row])
        if len(rows) == 0:
            raise ValueError(f"X has no row of the id {id!r}.")
        rows = rows[np.argsort(table.times[rows], kind="stable")]
        values = model.predict(table.take(rows))[0].values
        data |= {"times": calendar.shown(table.times[rows]), "forecast": values}
        if not is_classifier(grouped):
            data["interval"] = grouped.predict_interval(take_rows(X, rows), alpha)
    elif past is None:
        raise ValueError(
            f"The model has no labelled row of the id {id!r}. Pass rows to predict as X."
        )

    ax = panel(ax, (7.2, 3.6))
    if model.classes is None:
        _draw_numbers(ax, data, alpha)
    else:
        _draw_classes(ax, data, model.classes)
        data["past"] = model.classes[data["past"].astype(int)]
    ax.set_title(literal(", ".join(map(str, id)) if isinstance(id, tuple) else id), loc="left")
    _label_time(ax, grouped.order_, calendar.is_dated)
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False)
    return Display(ax, data)


def plot_backtest(fitted: Any, *, alpha: float = 0.1, horizon: int = 1, ax: Any = None) -> Display:
    """Draw the ``backtest``: each period's loss beside a moving mean's, and the coverage.

    Parameters
    ----------
    fitted : GroupedClassifier or GroupedRegressor with an order, or a pipeline that ends in one
    alpha : float
        As in ``backtest``.
    horizon : int
        How many periods ahead the drawn predictions were made.
    ax : two matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has the columns of ``backtest`` at that horizon.
    """
    grouped = grouped_inside(fitted, None, "plot_backtest")[0]
    record = grouped.backtest(alpha).query("horizon == @horizon")
    if record.empty:
        raise ValueError(f"The record has no period that was predicted {horizon} ahead.")
    data = {name: record[name].to_numpy() for name in record}
    axes = left, right = panels(ax, 2, (9.0, 3.4))
    for name, label, colour in (("naive_loss", "Moving mean", GREY), ("loss", "Model", BLUE)):
        mean = np.average(data[name], weights=data["rows"])
        figure = f"{mean:.1%}" if is_classifier(grouped) else f"{mean:.3g}"
        left.plot(data["period"], data[name], ".-", color=colour, label=f"{label}: {figure}")
    left.set_ylabel("Error rate" if is_classifier(grouped) else "Mean absolute error")
    from_zero(left)
    if is_classifier(grouped):
        as_percent(left.yaxis)
    right.plot(data["period"], data["covered"], ".-", color=BLUE, label="Covered")
    right.axhline(1 - alpha, color=ORANGE, linestyle="--", label="Promised in the long run")
    right.set(
        ylabel="Share of rows", ylim=(min(0.5, np.nanmin([0.5, *data["covered"]]) - 0.05), 1.02)
    )
    as_percent(right.yaxis)
    for one in (left, right):
        _label_time(one, grouped.order_, data["period"].dtype.kind == "M")
        one.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    return Display(np.asarray(axes), data)


def _draw_numbers(ax: Any, data: dict[str, Any], alpha: float) -> None:
    ax.plot(data["past_times"], data["past"], ".-", color=GREY, linewidth=1, label="Labelled")
    if "times" not in data:
        return
    ax.plot(data["times"], data["forecast"], "o-", color=BLUE, markersize=4, label="Forecast")
    is_bounded = np.isfinite(data["interval"]).all(1)
    times, (low, high) = data["times"][is_bounded], data["interval"][is_bounded].T
    style = {"color": BLUE, "alpha": 0.25, "label": f"{100 - 100 * alpha:g}% interval"}
    if len(np.unique(times)) > 1:
        ax.fill_between(times, low, high, linewidth=0, **style)
    else:
        ax.vlines(times, low, high, linewidth=6, **style)


def _draw_classes(ax: Any, data: dict[str, Any], classes: np.ndarray) -> None:
    """Labelled rows are marks: at 0 or 1 for two classes, and else in their class's colour."""
    if len(classes) == 2:
        ax.plot(data["past_times"], data["past"], "|", color=GREY, markersize=10, label="Labelled")
    for place in range(len(classes) == 2, len(classes)):
        style = {"color": f"C{place % 10}" if len(classes) > 2 else BLUE}
        if len(classes) > 2:
            times = data["past_times"][data["past"] == place]
            ax.plot(times, np.ones(len(times)), "|", markersize=10, **style)
        forecast = data["forecast"][:, place] if "times" in data else []
        ax.plot(data.get("times", []), forecast, "o-", label=literal(classes[place]), **style)
    ax.set(ylim=(-0.05, 1.05), ylabel="Probability")
    as_percent(ax.yaxis)


def _label_time(ax: Any, name: Any, is_dated: bool) -> None:
    ax.set_xlabel(literal(name))
    if is_dated:
        dates = require("dates")
        locator = dates.AutoDateLocator(maxticks=8)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
