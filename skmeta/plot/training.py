"""The course of meta-training."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..estimators.wrappers import unwrap_fitted
from ..grouped.base import BaseGrouped, table_model_of
from ..grouped.predictors import Forecasting
from .canvas import GREY, literal, panel, whole_ticks
from .display import Display

_USUAL_COLUMNS = ("train_loss", "valid_loss", "train_error")


def plot_training(
    fitted: Any, columns: str | Sequence[str] | None = None, *, ax: Any = None
) -> Display:
    """Draw the history of the prior's phase, followed by that of the posterior's if there was one.

    The phases use different tasks and objectives, so the curves may jump between them.

    Parameters
    ----------
    fitted : skmeta estimator, or a pipeline or search that ends in one
    columns : str or list of str, optional
        Columns of the history, such as ``"kl"`` or ``"running_bound"``. The default is
        ``"train_loss"``, ``"train_error"``, and ``"valid_loss"`` if a callback asked for it.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` maps ``"prior"`` and ``"posterior"``, if they ran, to a dict with an array for
        each column and for ``"epoch"``, which counts on through both phases.
    """
    histories = _histories(unwrap_fitted(fitted, "plot_training").estimator)
    names = _columns(columns, [row for history in histories.values() for row in history])

    ax, start, data = panel(ax), 0, {}
    colours: dict[str, Any] = {}
    for phase, history in histories.items():
        epochs = start + np.arange(1, len(history) + 1)
        curves = {n: np.array([row.get(n, np.nan) for row in history], float) for n in names}
        for name, values in curves.items():
            style = {"color": colours[name]} if name in colours else {"label": literal(name)}
            (line,) = ax.plot(epochs, values, marker="." if len(epochs) < 30 else "", **style)
            colours[name] = line.get_color()
        if start:
            ax.axvline(start + 0.5, color=GREY, linewidth=0.8)
        above = {"transform": ax.get_xaxis_transform(), "ha": "center", "va": "bottom"}
        ax.text(epochs.mean(), 1.01, phase.capitalize(), **above)
        data[phase], start = curves | {"epoch": epochs}, epochs[-1]
    ax.set_xlabel("Epoch")
    whole_ticks(ax.xaxis)
    ax.legend(loc="best", frameon=False)
    return Display(ax, data)


def _histories(estimator: Any) -> dict[str, Any]:
    if isinstance(estimator, BaseGrouped):
        predictor = table_model_of(estimator).for_new_ids.predictor
        if isinstance(predictor, Forecasting):
            return {"prior": predictor.forecaster.perceptron.history}
        estimator = estimator.estimator_
    histories = {"prior": estimator.prior_net_.history}
    if estimator.net_.history.to_list() != histories["prior"].to_list():  # Else it is one phase.
        histories["posterior"] = estimator.net_.history
    histories = {phase: history for phase, history in histories.items() if history}
    if not histories:
        raise ValueError("This estimator has no training history. Plot one that fit has trained.")
    return histories


def _columns(columns: str | Sequence[str] | None, rows: list[dict[str, Any]]) -> list[str]:
    known = {key for row in rows for key, value in row.items() if np.isscalar(value)}
    if columns is None:
        return [name for name in _USUAL_COLUMNS if name in known]
    names = [columns] if isinstance(columns, str) else list(columns)
    if not names or not known.issuperset(names):
        raise ValueError(f"columns must be taken from {sorted(known)}; got {columns!r}.")
    return names
