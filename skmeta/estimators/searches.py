"""What a search or a pipeline around a fit costs the guarantees that rest on its tasks."""

from numbers import Integral
from typing import Any

import joblib
import numpy as np
from sklearn import model_selection
from sklearn.pipeline import Pipeline

from ..evidence.evidence import required
from ..tasks.splitting import TaskKFold
from ..tasks.steps import TaskTransformer, learns
from .base import BaseMetaEstimator, fitted_of, free_params, leak_message, step_marks_of
from .passed_steps import check_unchanged
from .wrappers import Unwrapped, is_search, unwrap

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


def count_candidates(parts: Unwrapped) -> int:
    """Return how many fits the model was chosen among.

    Raise if no count would pay: they cannot be counted, or a step learned from the certified data
    or has changed since.
    """
    _check_steps(parts)
    _check_steps_as_at_fit(parts)
    if not parts.searches:
        is_of_tasks = isinstance(parts.estimator, BaseMetaEstimator)
        return required(fitted_of(parts.estimator).measured.n_searched) if is_of_tasks else 1
    search = parts.searches[0]
    _check_countable(search)
    if len(parts.searches) > 1:
        return _reachable_fits(search)
    return _distinct_candidates(search, parts.estimator)


def _check_steps_as_at_fit(parts: Unwrapped) -> None:
    """Refuse steps other than those that the certified data passed, as they were then."""
    marks = step_marks_of(parts.estimator)
    if marks is not None and (marks or parts.steps):  # A file of an earlier format has none.
        check_unchanged(parts.slots, marks, "Fit the pipeline again, as a whole.")


def _check_steps(parts: Unwrapped) -> None:
    """Refuse a step that learned from the certified data, or could let another do so."""
    has_marks = False  # An earlier step has marked the tasks that it learned from.
    for step in parts.steps:
        if isinstance(step, TaskTransformer):
            has_marks |= learns(step.transformer)
        elif learns(step):
            raise ValueError(leak_message(type(step).__name__))
        elif has_marks and not isinstance(getattr(step, "estimator", None), TaskTransformer):
            raise ValueError(
                f"The step {type(step).__name__} could drop the marks that keep an earlier step's "
                "tasks out of the bound. Move it to the front, or wrap it in TaskTransformer."
            )


def _candidates(search: Any) -> list[dict[str, Any]]:
    """Return each candidate's parameters, or refuse a search that did not list them in advance."""
    kind = type(search)
    if kind.__name__ not in _LISTED_IN_ADVANCE or not kind.__module__.startswith("sklearn."):
        raise ValueError(
            f"{kind.__name__} may pick candidates by earlier scores, so it must pay for all that "
            "it could have reached. Use its best_estimator_ and pass that count as "
            "n_candidates, or pass held-out tasks to skmeta.certify."
        )
    return list(search.cv_results_["params"])


def _distinct_candidates(search: Any, final: BaseMetaEstimator) -> int:
    """Count the candidates. Those that differ only in free parameters count as one."""
    candidates = _candidates(search)
    base = unwrap(search.estimator).estimator
    prefix = _prefix(search.estimator)
    may_be_free = (
        isinstance(base, BaseMetaEstimator)
        and not _swaps_last_step(candidates, prefix)
        and _draw_is_fresh(search, final)
    )
    distinct = set()
    for params in candidates:
        settings = _settings_under(prefix, params)
        free = {prefix + name for name in free_params(base, settings)} if may_be_free else set()
        paid = sorted((k, _fingerprint(v)) for k, v in params.items() if k not in free)
        distinct.add((bool(free), *paid))
    return len(distinct)


def _reachable_fits(search: Any) -> int:
    """Count the fits of searches inside searches, in which nothing is free."""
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
    """Return the parameters of the last estimator, without their prefix."""
    return {k.removeprefix(prefix): v for k, v in params.items() if k.startswith(prefix)}


def _swaps_last_step(candidates: list[dict[str, Any]], prefix: str) -> bool:
    """Return whether some candidate puts another estimator at the pipeline's end."""
    names = {name for params in candidates for name in params}
    return any(prefix.startswith(f"{name}__") or name.split("__")[-1] == "steps" for name in names)


def _prefix(model: Any) -> str:
    """Return what comes before the names of the last estimator's parameters."""
    if not isinstance(model, Pipeline):
        return ""
    name, last = model.steps[-1]
    return f"{name}__{_prefix(last)}"


def _draw_is_fresh(search: Any, final: BaseMetaEstimator) -> bool:
    """Return whether the refit drew its weights with other noise than every candidate.

    The seed of the draw follows the count of tasks, so each candidate must have had fewer.
    """
    if fitted_of(final).measured.is_of_plain_rows:
        return False  # Rows are dealt into tasks, so counts can agree.
    if isinstance(search.cv, list | tuple):
        n_tasks = len(fitted_of(final).seen.fingerprints)
        return all(len(train) < n_tasks for train, _ in search.cv)
    return isinstance(search.cv, _PROPER_SPLITTERS)


def _fingerprint(value: Any) -> Any:
    """Return a key that only equal values of a parameter share."""
    if value is None or isinstance(value, str | int | float | np.number):
        return repr(value)
    try:
        return joblib.hash(value)
    except Exception:  # What cannot be compared counts as distinct.
        return str(id(value))
