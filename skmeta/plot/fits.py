"""Pictures of how a fit came about: the course of its training, and the candidates of a search."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from sklearn.base import is_regressor
from sklearn.utils.validation import check_is_fitted

from ..bounds.wording import is_rate
from ..estimators.wrappers import is_search, unwrap, unwrap_fitted
from ..losses.names import kind_of
from ..metrics import CertificateScorer
from ..tables.base import BaseGrouped, table_model_of
from ..tables.predictors import ForecastingPredictor
from .canvas import (
    GREY,
    MARKERS,
    Display,
    escaped,
    get_ax,
    shortened,
    use_integer_ticks,
    use_percent_ticks,
)

_USUAL_COLUMNS = ("train_loss", "valid_loss", "train_error")
_MOST_NAMED_CANDIDATES = 12  # A longer legend would be taller than the axes.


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
    names = _column_names(columns, histories)

    ax = get_ax(ax)
    data = {}
    colours: dict[str, Any] = {}
    n_earlier_epochs = 0
    for phase, history in histories.items():
        epochs = n_earlier_epochs + np.arange(1, len(history) + 1)
        marker = "." if len(epochs) < 30 else ""
        curves = {name: _column(history, name) for name in names}
        for name, values in curves.items():
            if name in colours:  # The curve goes on from the first phase.
                ax.plot(epochs, values, marker=marker, color=colours[name])
            else:
                (line,) = ax.plot(epochs, values, marker=marker, label=escaped(name))
                colours[name] = line.get_color()
        _mark_phase(ax, phase, epochs)
        data[phase] = curves | {"epoch": epochs}
        n_earlier_epochs += len(history)
    ax.set_xlabel("Epoch")
    use_integer_ticks(ax.xaxis)
    ax.legend(loc="best", frameon=False)
    return Display(ax, data)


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
    unwrapped = unwrap(search)
    search = unwrapped.searches[0] if unwrapped.searches else unwrapped.estimator
    if not is_search(search):
        raise TypeError(f"plot_search needs a fitted search; got {type(search).__name__}.")
    check_is_fitted(search, "cv_results_")
    certificate_key, metric = _scorer_names(search, metric)
    scorer = search.scorer_[certificate_key]
    certificates = -search.cv_results_[f"mean_test_{certificate_key}"]
    scores = search.cv_results_[f"mean_test_{metric}"].copy()
    params = list(search.cv_results_["params"])

    ax = get_ax(ax, (7.6, 3.8))
    _draw_candidates(ax, certificates, scores, params)
    best = getattr(search, "best_index_", None)
    if best is not None:
        ring = {"markersize": 14, "fillstyle": "none", "color": "black"}
        ax.plot(certificates[best], scores[best], "o", label="Chosen", **ring)
    ax.set_xlabel(f"Certificate at δ = {scorer.delta:g}, mean over folds")
    ax.set_ylabel(f"{escaped(metric)}, mean over folds")
    ax.margins(0.1)
    bounds_a_rate = is_rate(kind_of(scorer.loss).form) if scorer.loss else not is_regressor(search)
    if bounds_a_rate:
        use_percent_ticks(ax.xaxis)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return Display(ax, {"certificate": certificates, "score": scores, "params": params})


def _histories(estimator: Any) -> dict[str, Any]:
    """Return the history of each phase that ran."""
    if isinstance(estimator, BaseGrouped):
        predictor = table_model_of(estimator).for_new_ids.predictor
        if isinstance(predictor, ForecastingPredictor):
            return {"prior": predictor.forecaster.perceptron.history}
        estimator = estimator.estimator_
    histories = {"prior": estimator.prior_net_.history}
    if estimator.net_.history.to_list() != histories["prior"].to_list():  # Else it is one phase.
        histories["posterior"] = estimator.net_.history
    histories = {phase: history for phase, history in histories.items() if history}
    if not histories:
        raise ValueError("This estimator has no training history. Plot one that fit has trained.")
    return histories


def _column_names(columns: str | Sequence[str] | None, histories: dict[str, Any]) -> list[str]:
    """Return the columns to draw, and refuse any that the histories lack."""
    known: set[str] = set()
    for epoch in chain(*histories.values()):
        known.update(name for name, value in epoch.items() if np.isscalar(value))
    if columns is None:
        return [name for name in _USUAL_COLUMNS if name in known]
    names = [columns] if isinstance(columns, str) else list(columns)
    if not names or not known.issuperset(names):
        raise ValueError(f"columns must be taken from {sorted(known)}; got {columns!r}.")
    return names


def _column(history: Any, name: str) -> np.ndarray:
    return np.array([epoch.get(name, np.nan) for epoch in history], float)


def _mark_phase(ax: Any, phase: str, epochs: np.ndarray) -> None:
    """Write the phase's name above its epochs, and draw a line between it and an earlier one."""
    if epochs[0] > 1:
        ax.axvline(epochs[0] - 0.5, color=GREY, linewidth=0.8)
    transform = ax.get_xaxis_transform()
    ax.text(epochs.mean(), 1.01, phase.capitalize(), transform=transform, ha="center", va="bottom")


def _scorer_names(search: Any, metric: str | None) -> tuple[str, str]:
    """Return the keys in ``scoring`` of the certificate, and of the score to draw against it."""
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


def _draw_candidates(
    ax: Any, certificates: np.ndarray, scores: np.ndarray, params: list[dict[str, Any]]
) -> None:
    if len(params) > _MOST_NAMED_CANDIDATES:
        ax.plot(certificates, scores, "o", alpha=0.7, label="Candidates")
        return
    for i, name in enumerate(_candidate_names(params)):
        if np.isnan(certificates[i] + scores[i]):
            name += " (failed)"
        ax.plot(certificates[i], scores[i], MARKERS[i % len(MARKERS)], label=escaped(name))


def _candidate_names(candidates: list[dict[str, Any]]) -> list[str]:
    """Name each candidate by its settings, less those that all of them share."""
    all_settings = [list(map(_setting_text, params.items())) for params in candidates]
    shared = set.intersection(*map(set, all_settings))
    names = []
    for settings in all_settings:
        distinctive = [setting for setting in settings if setting not in shared]
        names.append(", ".join(distinctive or settings or ["defaults"]))
    return names


def _setting_text(setting: tuple[str, Any]) -> str:
    name, value = setting
    text = f"{value:.3g}" if isinstance(value, float) else " ".join(str(value).split())
    return f"{name}={shortened(text)}"
