"""Accuracy against certificate, over the candidates of a search."""

from typing import Any

import numpy as np
from sklearn.base import is_regressor
from sklearn.utils.validation import check_is_fitted

from ..bounds.wording import is_rate
from ..estimators.wrappers import is_search, unwrap
from ..losses.names import kind_of
from ..metrics import CertificateScorer
from .canvas import MARKERS, as_percent, literal, panel
from .display import Display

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
