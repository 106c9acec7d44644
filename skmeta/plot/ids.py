"""A grouped model's error: by an id's labelled rows, and by id."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from ..bounds.base import check_count
from ..certification.selection import get_certificate
from ..estimators.wrappers import unwrap_fitted
from ..grouped.base import BaseGrouped, table_model_of
from ..grouped.model import TableModel
from ..tasks.predictions import group_mean
from .canvas import BLUE, GREY, ORANGE, as_percent, from_zero, literal, panel
from .display import Display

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
