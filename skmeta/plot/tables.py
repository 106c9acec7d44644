"""Pictures of a grouped model: its error by id and by labelled rows, its forecasts and record."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from ..bounds.base import check_count
from ..certification.selection import get_certificate
from ..data.containers import take_rows
from ..data.ids import listed_ids
from ..estimators.wrappers import unwrap_fitted
from ..tables.base import BaseGrouped, table_model_of
from ..tables.model import TableModel
from ..tasks.predictions import group_mean
from .canvas import (
    BLUE,
    GREY,
    ORANGE,
    Display,
    as_percent,
    from_zero,
    literal,
    panel,
    panels,
    require,
)

_LONGEST_NAME = 30


def plot_error_vs_support(
    fitted: Any, X: Any = None, y: Any = None, *, delta: float = 0.05, ax: Any = None
) -> Display:
    """Draw a new id's error against its number of labelled rows, with the certificates.

    Each certificate holds at its own ``delta``, and is about the ids that have more rows than it
    labels. So the points further right may be about other ids.

    Parameters
    ----------
    fitted : GroupedClassifier or GroupedRegressor, or a pipeline or search that ends in one
    X, y : optional
        A table of new ids, whose error is drawn too.
    delta : float
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has the arrays ``"support_size"``, ``"certificate"`` and ``"empirical"``, and with
        ``X``, ``"test_error"``. A size that no id has room for has NaN.
    """
    model, X = grouped_inside(fitted, X, "plot_error_vs_support")
    table_model = table_model_of(model)
    main = get_certificate(fitted, delta)
    certified = {}
    for size in model.support_sizes_:
        if not table_model.certificates.at(size).is_refused:
            options: dict[str, Any] = {"support_size": size, "n_candidates": main.n_candidates}
            certified[size] = model.certificate_(delta, **options)
    data = {
        "support_size": np.array(list(certified)),
        "certificate": np.array(list(certified.values())),
        "empirical": np.array([certificate.empirical for certificate in certified.values()]),
    }
    if X is not None:
        data["test_error"] = np.array([_test_error(table_model, X, y, size) for size in certified])

    ax = panel(ax)
    places = np.arange(len(certified))
    confidence = f"{100 - 100 * delta:g}%"
    ax.plot(places, data["certificate"], "o-", color=ORANGE, label=f"Certificate ({confidence})")
    ax.plot(places, data["empirical"], "s:", color=BLUE, label="Measured on the certified ids")
    if X is not None:
        ax.plot(places, data["test_error"], "^--", color=GREY, label="Measured on the test ids")
    ax.set_xticks(places, data["support_size"])
    ax.set(xlabel="Labelled rows of a new id", ylabel=main.loss.capitalize())
    if is_classifier(model):
        as_percent(ax.yaxis)
    from_zero(ax)
    ax.legend(loc="lower left", frameon=False)
    return Display(ax, data)


def plot_worst_ids(fitted: Any, X: Any, y: Any, *, n_ids: int = 15, ax: Any = None) -> Display:
    """Draw the ids with the highest loss in ``report``, beside the mean over all ids.

    An id with few scored rows can be among the worst by chance, so each bar gives their number.

    Parameters
    ----------
    fitted : GroupedClassifier or GroupedRegressor, or a pipeline or search that ends in one
    X, y
        Rows whose targets the model has not been given.
    n_ids : int
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has ``"ids"`` and their ``"loss"``, worst first, and the ``"mean"`` of all.
    """
    check_count(1, n_ids=n_ids)
    model, X = grouped_inside(fitted, X, "plot_worst_ids")
    table_model = table_model_of(model)
    labelled = table_model.read_labelled(X, y)
    ids = labelled.table.ids
    row_losses = table_model.predict(labelled.table)[0].errors(labelled.y)
    scored = np.bincount(ids.of_row)
    losses = np.bincount(ids.of_row, row_losses) / scored
    worst = np.argsort(-losses, kind="stable")[:n_ids]
    raw = table_model.raw(X)
    rows = labelled.positions[ids.first_rows()[worst]]
    parts = [raw.columns[name].iloc[rows].tolist() for name in table_model.schema.id_columns]
    names = parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))

    ax = panel(ax, (6.4, 1.2 + 0.25 * len(worst)))
    bars = ax.barh(np.arange(len(worst)), losses[worst], color=BLUE)
    notes = [f"{scored[i]} scored, {table_model.count(ids.keys[i])} labelled" for i in worst]
    ax.bar_label(bars, notes, padding=3, fontsize="small", color=GREY)
    ax.axvline(losses.mean(), color=ORANGE, label=f"Mean of {len(losses):,} ids")
    ax.set_yticks(np.arange(len(worst)), [literal(_shortened(name)) for name in names])
    ax.set(xlim=(0, 1.45 * losses.max() or 1), ylim=(len(worst) - 0.5, -0.5))
    ax.set_xlabel("Error rate" if is_classifier(model) else "Mean absolute error")
    if is_classifier(model):
        ax.set_xticks([tick for tick in ax.get_xticks() if tick <= min(1, ax.get_xlim()[1])])
        as_percent(ax.xaxis)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
    return Display(ax, {"ids": names, "loss": losses[worst], "mean": float(losses.mean())})


def grouped_inside(fitted: Any, X: Any, caller: str) -> tuple[BaseGrouped, Any]:
    """The grouped model inside, and the table as it reaches that."""
    parts = unwrap_fitted(fitted, caller)
    if not isinstance(parts.estimator, BaseGrouped):
        raise TypeError(f"{caller} needs a GroupedClassifier or a GroupedRegressor.")
    return parts.estimator, None if X is None else parts.transform(X)


def _test_error(model: TableModel, X: Any, y: Any, size: int) -> float:
    """Return the error on the rows that the size's certificate speaks of, with its cap."""
    labelled = model.read_labelled(X, y)
    if model.is_fitted_id(labelled.table.ids).any():
        raise ValueError("X is not held out: fit saw some of its ids. Pass a table of new ids.")
    certificate, id_model = model.certificates.at(size), model.for_new_ids
    panel = labelled.panel(id_model.encoder, False, id_model.history.seed)
    places, rows = certificate.rows_covered(panel, id_model.history.is_in_time)
    if len(places) == 0:
        return np.nan
    errors = id_model.predictor.predict(rows).errors(panel.rows.y[places])
    owners = np.unique(panel.owners[places], return_inverse=True)[1]
    return group_mean(np.minimum(errors, certificate.cap or 1), owners)


def _shortened(name: Any) -> str:
    text = ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"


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
