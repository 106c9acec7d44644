"""Pictures of a grouped model: its error by id and by labelled rows, its forecasts and record."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from ..bounds.base import check_count
from ..certification.selection import get_certificate
from ..data.containers import take_rows
from ..data.ids import listed_ids
from ..data.schema import Table
from ..estimators.wrappers import unwrap_fitted
from ..tables.base import BaseGrouped, table_model_of
from ..tables.model import TableModel
from ..tasks.predictions import group_mean
from .canvas import (
    BLUE,
    GREY,
    ORANGE,
    Display,
    escaped,
    get_ax,
    get_axes,
    import_matplotlib,
    shortened,
    start_y_at_zero,
    use_percent_ticks,
)


def plot_error_vs_support(
    fitted: Any,
    X: Any = None,
    y: Any = None,
    *,
    delta: float = 0.05,
    n_candidates: int = 1,
    ax: Any = None,
) -> Display:
    """Draw a new id's error against its number of labelled rows, with the certificates.

    Each certificate holds at its own ``delta``, and is about the ids that have more rows than it
    labels. So the points further right may be about other ids.

    Parameters
    ----------
    fitted : GroupedClassifier or GroupedRegressor, or a pipeline or search that ends in one
    X, y : optional
        A table of new ids, whose error is drawn too.
    delta, n_candidates
        As in `skmeta.get_certificate`.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has the arrays ``"support_size"``, ``"certificate"`` and ``"empirical"``, and with
        ``X``, ``"test_error"``. A size that no id has room for has NaN.
    """
    model, X = _unwrap_grouped(fitted, X, "plot_error_vs_support")
    table_model = table_model_of(model)
    main = get_certificate(fitted, delta, n_candidates=n_candidates)  # It counts a search's too.
    certified = {}
    for size in model.support_sizes_:
        if not table_model.certificates.at(size).is_refused:
            certified[size] = model.certificate_(
                delta, support_size=size, n_candidates=main.n_candidates
            )
    data = {
        "support_size": np.array(list(certified)),
        "certificate": np.array(list(certified.values())),
        "empirical": np.array([certificate.empirical for certificate in certified.values()]),
    }
    if X is not None:
        data["test_error"] = np.array([_test_error(table_model, X, y, size) for size in certified])

    ax = get_ax(ax)
    positions = np.arange(len(certified))
    confidence = f"{100 - 100 * delta:g}%"
    ax.plot(positions, data["certificate"], "o-", color=ORANGE, label=f"Certificate ({confidence})")
    ax.plot(positions, data["empirical"], "s:", color=BLUE, label="Measured on the certified ids")
    if X is not None:
        ax.plot(positions, data["test_error"], "^--", color=GREY, label="Measured on the test ids")
    ax.set_xticks(positions, data["support_size"])
    ax.set(xlabel="Labelled rows of a new id", ylabel=main.loss.capitalize())
    if is_classifier(model):
        use_percent_ticks(ax.yaxis)
    start_y_at_zero(ax)
    ax.legend(loc="best", frameon=False)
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
    model, X = _unwrap_grouped(fitted, X, "plot_worst_ids")
    table_model = table_model_of(model)
    labelled = table_model.read_labelled(X, y)
    ids = labelled.table.ids
    row_losses = table_model.predict(labelled.table)[0].errors(labelled.y)
    n_scored = np.bincount(ids.of_row)
    losses = np.bincount(ids.of_row, row_losses) / n_scored
    worst = np.argsort(-losses, kind="stable")[:n_ids]
    names = ids_as_given(table_model, X, labelled.positions[ids.first_rows()[worst]])

    ax = get_ax(ax, (6.4, 1.2 + 0.25 * len(worst)))
    bars = ax.barh(np.arange(len(worst)), losses[worst], color=BLUE)
    notes = [f"{n_scored[i]} scored, {table_model.count(ids.keys[i])} labelled" for i in worst]
    ax.bar_label(bars, notes, padding=3, fontsize="small", color=GREY)
    ax.axvline(losses.mean(), color=ORANGE, label=f"Mean of {len(losses):,} ids")
    ax.set_yticks(np.arange(len(worst)), [escaped(shortened(id_text(name))) for name in names])
    ax.set(xlim=(0, 1.45 * losses.max() or 1), ylim=(len(worst) - 0.5, -0.5))
    ax.set_xlabel(_loss_name(model))
    if is_classifier(model):
        # The room for the notes may reach past 100%, where a tick would make no sense.
        ax.set_xticks([tick for tick in ax.get_xticks() if tick <= min(1, ax.get_xlim()[1])])
        use_percent_ticks(ax.xaxis)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
    return Display(ax, {"ids": names, "loss": losses[worst], "mean": float(losses.mean())})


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
    model, X = _unwrap_grouped(fitted, X, "plot_id")
    table_model = table_model_of(model)
    calendar = table_model.period_record().calendar
    (key,) = table_model.spellings.resolve(listed_ids([id], table_model.schema.id_columns)).keys
    past = table_model.for_fitted_ids.history.by_key.get(key)
    if past is None:
        past = table_model.for_new_ids.history.by_key.get(key)
    if past is None and X is None:
        raise ValueError(
            f"The model has no labelled row of the id {id!r}. Pass rows to predict as X."
        )
    data: dict[str, Any] = {"past_times": calendar.shown(np.zeros(0)), "past": np.zeros(0)}
    if past is not None:
        data = {"past_times": calendar.shown(past.times[-n_rows:]), "past": past.y[-n_rows:]}
    if X is not None:
        table = table_model.read(X)
        rows = _rows_in_time_order(table, key)
        if len(rows) == 0:
            raise ValueError(f"X has no row of the id {id!r}.")
        table = table.take(rows)
        ((id_model, _),) = table_model.by_model(table.ids)
        data["times"] = calendar.shown(table.in_whole(id_model.encoder.whole_unit).times)
        data["forecast"] = table_model.predict(table)[0].values
        if not is_classifier(model):
            data["interval"] = model.predict_interval(take_rows(X, rows), alpha)

    ax = get_ax(ax, (7.2, 3.6))
    if table_model.classes is None:
        _draw_numbers(ax, data, alpha)
    else:
        _draw_classes(ax, data, table_model.classes)
        data["past"] = table_model.classes[data["past"].astype(int)]
    ax.set_title(escaped(id_text(id)), loc="left")
    _label_time_axis(ax, model.order_, calendar.is_dated)
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False)
    return Display(ax, data)


def plot_backtest(fitted: Any, *, alpha: float = 0.1, horizon: int = 1, ax: Any = None) -> Display:
    """Draw the ``backtest``: each period's loss beside a simple rule's, and the coverage.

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
    model, _ = _unwrap_grouped(fitted, None, "plot_backtest")
    record = model.backtest(alpha).query("horizon == @horizon")
    if record.empty:
        raise ValueError(f"The record has no period that was predicted {horizon} ahead.")
    data = {name: record[name].to_numpy() for name in record}

    axes = get_axes(ax, 2, (9.0, 3.4))
    _draw_period_losses(axes[0], data, model)
    _draw_period_coverage(axes[1], data, alpha)
    for panel in axes:
        _label_time_axis(panel, model.order_, is_dated=data["period"].dtype.kind == "M")
        panel.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
    return Display(axes, data)


def _unwrap_grouped(fitted: Any, X: Any, caller: str) -> tuple[BaseGrouped, Any]:
    """Return the grouped model inside ``fitted``, and ``X`` as it reaches that model."""
    unwrapped = unwrap_fitted(fitted, caller)
    if not isinstance(unwrapped.estimator, BaseGrouped):
        raise TypeError(f"{caller} needs a GroupedClassifier or a GroupedRegressor.")
    return unwrapped.estimator, None if X is None else unwrapped.transform(X)


def _test_error(model: TableModel, X: Any, y: Any, size: int) -> float:
    """Return the error on the rows that the size's certificate speaks of, with its cap."""
    labelled = model.read_labelled(X, y)
    if model.is_fitted_id(labelled.table.ids).any():
        raise ValueError("X is not held out: fit saw some of its ids. Pass a table of new ids.")
    certificate = model.certificates.at(size)
    id_model = model.for_new_ids
    panel = labelled.panel(id_model.encoder, has_trained=False, seed=id_model.history.seed)
    places, rows = certificate.rows_covered(panel, id_model.history.is_in_time)
    if len(places) == 0:
        return np.nan
    errors = id_model.predictor.predict(rows).errors(panel.rows.y[places])
    id_of_row = np.unique(panel.owners[places], return_inverse=True)[1]
    return group_mean(np.minimum(errors, certificate.cap or 1), id_of_row)


def ids_as_given(model: TableModel, X: Any, rows: np.ndarray) -> list[Any]:
    """Return the ids of these rows as ``X`` spells them. An id of several columns is a tuple."""
    columns = model.raw(X).columns
    values = [columns[name].iloc[rows].tolist() for name in model.schema.id_columns]
    return values[0] if len(values) == 1 else list(zip(*values, strict=True))


def id_text(id: Any) -> str:
    """Return an id as text."""
    return ", ".join(map(str, id)) if isinstance(id, tuple) else str(id)


def _loss_name(model: BaseGrouped) -> str:
    return "Error rate" if is_classifier(model) else "Mean absolute error"


def _rows_in_time_order(table: Table, key: Hashable) -> np.ndarray:
    """Return the positions of one id's rows, earliest first."""
    is_wanted_id = np.array([other == key for other in table.ids.keys])
    rows = np.flatnonzero(is_wanted_id[table.ids.of_row])
    return rows[np.argsort(table.times[rows], kind="stable")]


def _draw_numbers(ax: Any, data: dict[str, Any], alpha: float) -> None:
    """Draw a regressor's labelled rows, its forecast, and the intervals that are finite."""
    ax.plot(data["past_times"], data["past"], ".-", color=GREY, linewidth=1, label="Labelled")
    if "times" not in data:
        return
    ax.plot(data["times"], data["forecast"], "o-", color=BLUE, markersize=4, label="Forecast")
    is_bounded = np.isfinite(data["interval"]).all(1)
    times = data["times"][is_bounded]
    low, high = data["interval"][is_bounded].T
    style = {"color": BLUE, "alpha": 0.25, "label": f"{100 - 100 * alpha:g}% interval"}
    if len(np.unique(times)) > 1:
        ax.fill_between(times, low, high, linewidth=0, **style)
    else:  # A band at one time would have no width.
        ax.vlines(times, low, high, linewidth=6, **style)


def _draw_classes(ax: Any, data: dict[str, Any], classes: np.ndarray) -> None:
    """Draw a classifier's forecast probabilities, and its labelled rows as marks.

    With two classes a mark is at 0 or 1. With more, it is at the top, in its class's colour.
    """
    times = data.get("times", [])
    forecast = data.get("forecast", np.zeros((0, len(classes))))
    if len(classes) == 2:
        ax.plot(data["past_times"], data["past"], "|", color=GREY, markersize=10, label="Labelled")
        ax.plot(times, forecast[:, 1], "o-", color=BLUE, label=escaped(classes[1]))
    else:
        for number, name in enumerate(classes):
            colour = f"C{number % 10}"
            past_times = data["past_times"][data["past"] == number]
            ax.plot(past_times, np.ones(len(past_times)), "|", color=colour, markersize=10)
            ax.plot(times, forecast[:, number], "o-", color=colour, label=escaped(name))
    ax.set(ylim=(-0.05, 1.05), ylabel="Probability")
    use_percent_ticks(ax.yaxis)


def _draw_period_losses(ax: Any, data: dict[str, Any], model: BaseGrouped) -> None:
    for column, name, colour in (
        ("naive_loss", str(model.naive_).capitalize(), GREY),
        ("loss", "Model", BLUE),
    ):
        mean = np.average(data[column], weights=data["rows"])
        label = f"{name}: {mean:.1%}" if is_classifier(model) else f"{name}: {mean:.3g}"
        ax.plot(data["period"], data[column], ".-", color=colour, label=label)
    ax.set_ylabel(_loss_name(model))
    start_y_at_zero(ax)
    if is_classifier(model):
        use_percent_ticks(ax.yaxis)


def _draw_period_coverage(ax: Any, data: dict[str, Any], alpha: float) -> None:
    ax.plot(data["period"], data["covered"], ".-", color=BLUE, label="Covered")
    ax.axhline(1 - alpha, color=ORANGE, linestyle="--", label="Promised in the long run")
    lowest = np.nanmin([0.5, *data["covered"]])
    ax.set(ylabel="Share of rows", ylim=(lowest - 0.05, 1.02))
    use_percent_ticks(ax.yaxis)


def _label_time_axis(ax: Any, name: Any, is_dated: bool) -> None:
    ax.set_xlabel(escaped(name))
    if is_dated:
        dates = import_matplotlib("dates")
        locator = dates.AutoDateLocator(maxticks=8)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
