"""`get_certificate`: the fitted certificate, through pipelines and after a search."""

import math
from dataclasses import replace
from numbers import Integral
from typing import Any

import joblib
import numpy as np
from sklearn import model_selection
from sklearn.pipeline import Pipeline

from ..bounds import Certificate
from ..bounds.base import check_count
from ..bounds.evidence import Evidence, Refusal
from ..estimators.base import BaseMetaEstimator
from ..estimators.pacbus import PACBUSSettings
from ..estimators.wrappers import Unwrapped, is_search, unwrap, unwrap_fitted
from ..evidence.claims import EARLIER_STEPS
from ..steps.pipeline import TaskTransformer, learns
from ..tasks.splitting import TaskKFold
from .frozen import with_frozen_steps

# Searches that list all their candidates before they see a score.
_LISTED_IN_ADVANCE = (
    "GridSearchCV",
    "RandomizedSearchCV",
    "HalvingGridSearchCV",
    "HalvingRandomSearchCV",
)
# Splitters whose training sets always leave something out.
_PROPER_SPLITTERS = (
    Integral,
    type(None),
    TaskKFold,
    model_selection.KFold,
    model_selection.LeaveOneOut,
    model_selection.PredefinedSplit,
    model_selection.TimeSeriesSplit,
    model_selection.GroupKFold,
    model_selection.StratifiedKFold,
    model_selection.RepeatedKFold,
    model_selection.ShuffleSplit,
    model_selection.GroupShuffleSplit,
)


def get_certificate(
    fitted: Any,
    delta: float = 0.05,
    *,
    about: str = "new_id",
    horizon: int = 1,
    loss: Any = None,
    pos_label: Any = None,
    support_size: int | None = None,
    n_candidates: int = 1,
    error_above: float | None = None,
    elementary: bool = False,
) -> Certificate:
    """The certificate of the estimator inside a fitted pipeline or search.

    It pays for a search's candidates, except for those that differ only in the finite
    ``kl_weight`` and ``stability_weight`` of a `PACBUSMetaClassifier` or of MR-MAML. It refuses a
    pipeline in which a step learned from the certified data.

    Parameters
    ----------
    fitted : skmeta estimator, Pipeline, or one of scikit-learn's searches, nested in any way
    delta, about, horizon, loss, pos_label, support_size, error_above, elementary
        As in ``certificate_``. Only grouped models take the first two after ``delta``, and
        ``support_size``.
    n_candidates : int
        How many such fitted objects you chose among, on top of any search inside.
    """
    check_count(1, n_candidates=n_candidates)
    if about != "new_id" or horizon != 1:
        found, n_searched = checked_parts(fitted, "get_certificate")
        if found.grouped is None:
            raise ValueError("Only a grouped model with an order has a certificate for a period.")
        options = {"support_size": support_size, "pos_label": pos_label, "error_above": error_above}
        n_candidates *= n_searched
        return found.grouped.certificate_(
            delta, about=about, horizon=horizon, loss=loss, n_candidates=n_candidates, **options
        )
    evidence, n_searched = selected_evidence(fitted, loss, pos_label, error_above, support_size)
    n_candidates *= n_searched
    certificate = evidence.certificate(delta, n_candidates, error_above, elementary=elementary)
    searches = unwrap(fitted).searches
    if searches and not callable(searches[0].refit):
        return _with_advice_on_kl(certificate)
    return certificate


def selected_evidence(
    model: Any,
    loss: Any,
    pos_label: Any,
    error_above: float | None = None,
    support_size: int | None = None,
) -> tuple[Evidence, int]:
    """The fitted evidence, and how many candidates of a search it must pay for."""
    found = unwrap_fitted(model, "get_certificate")
    if found.grouped is not None:
        evidence = found.grouped._evidence(support_size, loss, pos_label, error_above)
    elif support_size is None:
        fitted = found.estimator._fitted
        evidence = fitted.measured.evidence_of(fitted.shared_labels, loss, pos_label, error_above)
    else:
        raise ValueError(
            "Only GroupedClassifier and GroupedRegressor have a certificate for each support_size. "
            "Pass held-out tasks of that size to skmeta.certify."
        )
    if isinstance(evidence, Refusal):
        raise ValueError(evidence.reason)
    _check_steps(found)
    if found.steps:
        evidence = replace(
            evidence, warnings=tuple(w for w in evidence.warnings if w != EARLIER_STEPS)
        )
    return with_frozen_steps(evidence, found.steps), _count_candidates(found)


def checked_parts(model: Any, caller: str) -> tuple[Unwrapped, int]:
    """And the candidates to pay for. Refuses a step that learned from the certified data."""
    found = unwrap_fitted(model, caller)
    _check_steps(found)
    return found, _count_candidates(found)


def _count_candidates(found: Unwrapped) -> int:
    if not found.searches:
        return 1
    search = found.searches[0]
    _check_countable(search)
    if len(found.searches) > 1:
        return _reachable_fits(search)
    return _distinct_candidates(search, found.estimator)


def _with_advice_on_kl(certificate: Certificate) -> Certificate:
    """A search by score alone will pay any KL for the least gain."""
    other_nats = math.log(certificate.n_candidates / certificate.delta)
    if certificate.divergence <= 3 * other_nats or certificate.complexity <= certificate.empirical:
        return certificate
    advice = (
        f"This is far above the measured loss, mostly as the price of {certificate.divergence:.0f} "
        "nats of KL. For a candidate that pays less, search with "
        "refit=skmeta.metrics.prefer_certified."
    )
    details = vars(certificate) | {"warnings": (*certificate.warnings, advice)}
    return Certificate(float(certificate), **details)


def _check_steps(found: Unwrapped) -> None:
    has_marks = False
    for step in found.steps:
        if isinstance(step, TaskTransformer):
            has_marks |= learns(step.transformer)
        elif learns(step):
            raise ValueError(
                f"The step {type(step).__name__} learned from the certified data, which voids the "
                "certificate. For tasks use skmeta.make_task_pipeline. For rows, fit the step on "
                "other rows and wrap it in sklearn.frozen.FrozenEstimator."
            )
        elif has_marks and not isinstance(getattr(step, "estimator", None), TaskTransformer):
            raise ValueError(
                f"The step {type(step).__name__} could drop the marks that keep an earlier step's "
                "tasks out of the bound. Move it to the front, or wrap it in TaskTransformer."
            )


def _candidates(search: Any) -> list[dict[str, Any]]:
    kind = type(search)
    if kind.__name__ not in _LISTED_IN_ADVANCE or not kind.__module__.startswith("sklearn."):
        raise ValueError(
            f"{kind.__name__} may pick candidates by earlier scores, so it must pay for all that "
            "it could have reached. Pass that count to certificate_ as n_candidates, or pass "
            "held-out tasks to skmeta.certify."
        )
    return list(search.cv_results_["params"])


def _distinct_candidates(search: Any, final: BaseMetaEstimator) -> int:
    candidates = _candidates(search)
    base = unwrap(search.estimator).estimator
    prefix = _prefix(search.estimator)
    may_be_free = (
        isinstance(base, PACBUSSettings)
        and not _swaps_last_step(candidates, prefix)
        and _draw_is_fresh(search, final)
    )
    keys = set()
    for params in candidates:
        own = _settings_under(prefix, params)
        free = {prefix + name for name in base._free_params(own)} if may_be_free else set()
        paid = sorted((k, _fingerprint(v)) for k, v in params.items() if k not in free)
        keys.add((bool(free), *paid))
    return len(keys)


def _reachable_fits(search: Any) -> int:
    """An upper bound for searches inside searches, in which nothing is free."""
    inner = unwrap(search.best_estimator_).searches
    return len(_candidates(search)) * (_reachable_fits(inner[0]) if inner else 1)


def _check_countable(search: Any) -> None:
    """Refuse a search whose candidates, winners or not, may hold searches of different sizes."""
    candidates = _candidates(search)
    prefix = _prefix(search.estimator)
    values = [value for params in candidates for value in params.values()]
    varies = any(is_search(unwrap(value).estimator) for value in values)
    if inner := unwrap(search.best_estimator_).searches:
        _check_countable(inner[0])
        changes = [name for params in candidates for name in _settings_under(prefix, params)]
        varies |= not all(name.startswith("estimator__") for name in changes)
    if inner or is_search(unwrap(search.estimator).estimator):
        varies |= _swaps_last_step(candidates, prefix)
    if varies:
        raise ValueError(
            "The outer search changes the inner one, so their candidates cannot be counted. Use "
            "one search, or pass held-out tasks to skmeta.certify."
        )


def _settings_under(prefix: str, params: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in params.items() if k.startswith(prefix)}


def _swaps_last_step(candidates: list[dict[str, Any]], prefix: str) -> bool:
    names = {name for params in candidates for name in params}
    return any(prefix.startswith(f"{name}__") or name.split("__")[-1] == "steps" for name in names)


def _prefix(model: Any) -> str:
    """What comes before the names of the last estimator's parameters."""
    if not isinstance(model, Pipeline):
        return ""
    name, last = model.steps[-1]
    return f"{name}__{_prefix(last)}"


def _draw_is_fresh(search: Any, final: BaseMetaEstimator) -> bool:
    """Whether no candidate had as many tasks as the final fit, and so the same draw."""
    if final._fitted.measured.row_weights is not None:
        return False  # Rows are dealt into tasks, so counts can agree.
    if isinstance(search.cv, list | tuple):
        n_tasks = len(final._fitted.seen.fingerprints)
        return all(len(train) < n_tasks for train, _ in search.cv)
    return isinstance(search.cv, _PROPER_SPLITTERS)


def _fingerprint(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float | np.number):
        return repr(value)
    try:
        return joblib.hash(value)
    except Exception:  # What cannot be compared counts as distinct.
        return str(id(value))
