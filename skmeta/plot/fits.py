"""How a fit came about: the course of its training, and the candidates of a search."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import is_regressor
from sklearn.utils.validation import check_is_fitted

from ..bounds.wording import is_rate
from ..estimators.wrappers import is_search, unwrap, unwrap_fitted
from ..losses.names import kind_of
from ..metrics import CertificateScorer
from ..tables.base import BaseGrouped, table_model_of
from ..tables.predictors import Forecasting
from .canvas import GREY, MARKERS, Display, as_percent, literal, panel, whole_ticks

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


_MOST_NAMED = 12  # A longer legend would be taller than the axes.


def plot_search(search: Any, *, metric: str | None = None, ax: Any = None) -> Display:
    """Draw each candidate's cross-validated score against its certificate.

    These certificates are means over the folds, and are for choosing. Report
    ``get_certificate(search)``, which pays for the choice.

    Parameters
    ----------
    search : fitted search, or a pipeline that ends in one
        Its ``scoring`` is a dict with a `skmeta.metrics.certificate_scorer` and another scorer.
    metric : str, optional
        The key in ``scoring`` of the score to draw. The default is the first other one.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has ``"certificate"``, ``"score"`` and ``"params"``, with one entry per candidate.
    """
    found = unwrap(search)
    search = found.searches[0] if found.searches else found.estimator
    if not is_search(search):
        raise TypeError(f"plot_search needs a fitted search; got {type(search).__name__}.")
    check_is_fitted(search, "cv_results_")
    bound, metric = _scorer_names(search, metric)
    results = search.cv_results_
    certificates, scores = -results[f"mean_test_{bound}"], results[f"mean_test_{metric}"].copy()
    params = list(results["params"])

    ax = panel(ax, (7.6, 3.8))
    if len(params) > _MOST_NAMED:
        ax.plot(certificates, scores, "o", alpha=0.7, label="Candidates")
    else:
        for i, name in enumerate(_names(params)):
            if np.isnan(certificates[i] + scores[i]):
                name += " (failed)"
            ax.plot(certificates[i], scores[i], MARKERS[i % len(MARKERS)], label=literal(name))
    if (best := getattr(search, "best_index_", None)) is not None:
        ring = {"markersize": 14, "fillstyle": "none", "color": "black"}
        ax.plot(certificates[best], scores[best], "o", label="Chosen", **ring)
    ax.set_xlabel(f"Certificate at δ = {search.scorer_[bound].delta:g}, mean over folds")
    ax.set_ylabel(f"{literal(metric)}, mean over folds")
    ax.margins(0.1)
    loss = search.scorer_[bound].loss
    if is_rate(kind_of(loss).form) if loss else not is_regressor(search):
        as_percent(ax.xaxis)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return Display(ax, {"certificate": certificates, "score": scores, "params": params})


def _scorer_names(search: Any, metric: str | None) -> tuple[str, str]:
    scorers = search.scorer_ if isinstance(search.scorer_, dict) else {}
    bounds = [name for name, scorer in scorers.items() if isinstance(scorer, CertificateScorer)]
    others = [name for name in scorers if name not in bounds]
    if not (bounds and others):
        raise ValueError(
            "plot_search needs two scores per candidate. Search with scoring={'accuracy': "
            "task_scorer(accuracy_score), 'certificate': certificate_scorer()}."
        )
    if metric is not None and metric not in others:
        raise ValueError(f"metric must be one of {others}; got {metric!r}.")
    return bounds[0], metric or others[0]


def _names(candidates: list[dict[str, Any]]) -> list[str]:
    """Each candidate's settings, less those that all of them share."""
    settings = [
        [f"{key}={_brief(value)}" for key, value in params.items()] for params in candidates
    ]
    shared = set(settings[0]).intersection(*settings)
    return [", ".join([s for s in own if s not in shared] or own) or "defaults" for own in settings]


def _brief(value: Any) -> str:
    text = f"{value:.3g}" if isinstance(value, float) else " ".join(str(value).split())
    return text if len(text) <= 30 else f"{text[:29]}…"
