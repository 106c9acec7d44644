"""A grouped model's error: by an id's labelled rows, and by id."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from ..bounds.base import check_count
from ..bounds.evidence import Evidence
from ..certification.selection import get_certificate
from ..estimators.grouped_base import BaseGrouped
from ..estimators.wrappers import unwrap_fitted
from ..grouped.certifying import rows_of_rung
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
    main = get_certificate(fitted, delta)
    certified = {}
    for size in model.support_sizes_:
        if isinstance(model._model.ladder.at(size).uses[0].evidence, Evidence):
            options: dict[str, Any] = {"support_size": size, "n_candidates": main.n_candidates}
            certified[size] = model.certificate_(delta, **options)
    data = {
        "support_size": np.array(list(certified)),
        "certificate": np.array(list(certified.values())),
        "empirical": np.array([certificate.empirical for certificate in certified.values()]),
    }
    if X is not None:
        data["test_error"] = np.array([_test_error(model, X, y, size) for size in certified])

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
    labelled = model._labelled(X, y)
    ids = labelled.table.ids
    row_losses = model._model.answer(labelled.table)[0].errors(labelled.y, is_classifier(model))
    scored = np.bincount(ids.of_row)
    losses = np.bincount(ids.of_row, row_losses) / scored
    worst = np.argsort(-losses, kind="stable")[:n_ids]
    raw = model._model.raw(X)
    rows = labelled.positions[ids.first_rows()[worst]]
    parts = [raw.columns[name].iloc[rows].tolist() for name in model._model.schema.id_columns]
    names = parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))

    ax = panel(ax, (6.4, 1.2 + 0.25 * len(worst)))
    bars = ax.barh(np.arange(len(worst)), losses[worst], color=BLUE)
    notes = [f"{scored[i]} scored, {model._model.count(ids.keys[i])} labelled" for i in worst]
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
    found = unwrap_fitted(fitted, caller)
    if found.grouped is None:
        raise TypeError(f"{caller} needs a GroupedClassifier or a GroupedRegressor.")
    for step in found.steps if X is not None else []:
        X = step.transform(X)
    return found.grouped, X


def _test_error(model: BaseGrouped, X: Any, y: Any, size: int) -> float:
    """Of the rows that the size's certificate speaks of, with its cap."""
    rung = model._model.ladder.at(size)
    labelled = model._labelled(X, y)
    if model._model.is_known(labelled.table.ids).any():
        raise ValueError("X is not held out: fit saw some of its ids. Pass a table of new ids.")
    branch = model._model.new
    panel = labelled.panel(branch.encoder, False, branch.history.seed)
    places, question = rows_of_rung(panel, size, rung.end, branch.history.is_in_time)
    if len(places) == 0:
        return np.nan
    errors = branch.answerer.answer(question).errors(panel.rows.y[places], rung.cap is None)
    owners = np.unique(panel.owners[places], return_inverse=True)[1]
    return group_mean(np.minimum(errors, rung.cap or 1), owners)


def _shortened(name: Any) -> str:
    text = ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"
