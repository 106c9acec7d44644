"""`save`: from a fitted model to the stand-ins that the codec writes."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import torch
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from .._warnings import warn
from ..certification.monitor import Monitor, current_fit, follow_refit
from ..estimators.base import BaseMetaEstimator, FitRecord, record_of
from ..estimators.few_shot import BaseFewShot, adapted_of, ends_in_one_task
from ..estimators.passed_steps import check_unchanged
from ..estimators.sources import MetaTrained
from ..estimators.step_marks import marks_of
from ..estimators.wrappers import is_search, unwrap, unwrap_fitted
from ..learners.head import HeadLearner
from ..networks.runtime import torch_settings
from ..tables.base import BaseGrouped, table_model_of
from ..tasks.steps import row_step
from . import container, own_code
from .sklearn_state import ATTRIBUTES, requests_of
from .stand_ins import (
    MonitorState,
    SavedAdapted,
    SavedEstimator,
    SavedMonitor,
    SavedTable,
    SavedWrapper,
    StoredFit,
    UnfittedEstimator,
    part_to_stand_in,
)
from .tags import CODEC, FORMAT, GROUPED_ESTIMATORS, TASK_ESTIMATORS
from .wrappers import write_wrapper


def save(estimator: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to one file, atomically.

    That may be an estimator, an adapted model, a pipeline or search that ends in an estimator, or
    a `Monitor` of one. The file holds weights, settings, fingerprints of the training tasks, and
    the targets and predictions of certified rows. It holds no features, except the labelled rows
    that a grouped model or an adapted "bayes" model predicts from. Callbacks and optimizer state
    are left out.
    """
    with torch_settings():
        model = CODEC.encode(_saved(estimator), _to_stand_in)
    container.write(Path(os.path.realpath(path)), {"format": FORMAT, "model": model})


def _to_stand_in(value: Any) -> Any:
    """Return the stand-in for any part of a model, which may be a task estimator."""
    return _saved(value) if isinstance(value, BaseMetaEstimator) else part_to_stand_in(value)


def _saved(model: Any) -> Any:
    """Return the stand-in for a whole, fitted model."""
    if isinstance(model, Monitor):
        return _saved_monitor(model)
    if isinstance(model, BaseFewShot):
        return _saved_adapted(model)
    if isinstance(model, Pipeline) or is_search(model):
        return _saved_wrapper(model)
    if isinstance(model, BaseGrouped):
        return _saved_table(model)
    _check_is_known(model)
    return _saved_estimator(record_of(model), model)


def _check_is_known(estimator: Any) -> None:
    if type(estimator) not in TASK_ESTIMATORS.values():
        raise TypeError(
            "save takes one of skmeta's estimators or baselines, a pipeline or search that ends in "
            f"one, or a model from adapt; got {type(estimator).__name__}. For a subclass, use "
            "joblib.dump."
        )


def _saved_monitor(monitor: Monitor) -> SavedMonitor:
    follow_refit(monitor)
    state = MonitorState.of(monitor)
    is_plain = container.can_hold(CODEC.encode(state, part_to_stand_in))
    if current_fit(monitor.model) is None or not is_plain:
        raise TypeError(
            "This monitor holds code: a Custom loss, or a model that is not skmeta's. Use "
            "joblib.dump."
        )
    return SavedMonitor(_saved(monitor.model), state)


def _saved_adapted(model: BaseFewShot) -> SavedAdapted:
    adapted = adapted_of(model)
    attributes = {name: value for name, value in _attributes(model).items() if name != "classes_"}
    if not isinstance(adapted.source, MetaTrained):
        return SavedAdapted(adapted.source, adapted.adaptation_to_save(), attributes)
    record = adapted.source.record
    if type(record.recipe) not in TASK_ESTIMATORS.values():
        raise TypeError("This model was adapted from a subclass. Use joblib.dump.")

    is_current = current_fit(model.estimator) is record
    source: SavedWrapper | SavedEstimator
    if not adapted.source.steps:
        is_bare = is_current and isinstance(model.estimator, BaseMetaEstimator)
        measured = replace(record.fitted.measured, n_searched=adapted.adaptation.n_searched)
        record = replace(record, fitted=replace(record.fitted, measured=measured))
        source = _saved_estimator(record, model.estimator if is_bare else record.recipe)
    elif is_current:
        # The file holds the pipeline's steps, and not the copies that the model predicts with.
        steps = [row_step(step).transformer for step in unwrap(model.estimator).steps]
        marks = [marks_of(copy.transformer) for copy in adapted.source.steps]
        check_unchanged(steps, marks, "Adapt the model again, or use joblib.dump.")
        source = _saved_wrapper(model.estimator)
    else:
        raise ValueError(
            "This model's pipeline was fitted again since it was adapted. Adapt it again, or use "
            "joblib.dump."
        )
    return SavedAdapted(source, adapted.adaptation_to_save(), attributes)


def _saved_wrapper(wrapper: Any) -> SavedWrapper:
    if ends_in_one_task(wrapper):
        check_is_fitted(unwrap(wrapper).estimator)
    else:
        unwrap_fitted(wrapper, "save")
    archive, estimators = write_wrapper(wrapper)
    # Besides its final fit, a search holds the unfitted estimators that it began with.
    parts, before, after = [], set(), set()
    for estimator in estimators:
        if isinstance(estimator, BaseFewShot) or current_fit(estimator) is not None:
            parts.append(_saved(estimator))
            continue
        parts.append(_unfitted(estimator))
        before.add(joblib.hash(estimator))
        after.add(joblib.hash(vars(parts[-1])))

    # A search pays for its distinct candidates, so none may come back as the twin of another.
    if len(after) < len(before):
        raise TypeError(
            "The search's candidates differ in a module, a learner or a callback, which cannot be "
            "saved without code. Use joblib.dump."
        )
    return SavedWrapper(archive, parts)


def _saved_table(grouped: BaseGrouped) -> SavedTable:
    model = table_model_of(grouped)
    if type(grouped) not in GROUPED_ESTIMATORS.values():
        raise TypeError(f"{type(grouped).__name__} is a subclass. Save it with joblib.dump.")
    ids = [*model.for_fitted_ids.history.by_key, *model.for_new_ids.history.by_key]
    if not container.can_hold(ids):
        raise TypeError("The ids are objects that a file cannot hold. Use text, numbers or dates.")

    params = grouped.get_params(deep=False)
    estimator = params.pop("estimator")
    if not container.can_hold(params["random_state"]):
        params["random_state"] = None
    unfitted = None if estimator is None else _unfitted(clone(estimator))
    return SavedTable(type(grouped).__name__, params, unfitted, requests_of(grouped), model)


def _unfitted(estimator: BaseMetaEstimator) -> UnfittedEstimator:
    _check_is_known(estimator)
    code = [] if estimator.module is None else ["module"]
    if isinstance(getattr(estimator, "base_learner", None), HeadLearner):
        code.append("base_learner")
    kind = type(estimator).__name__
    return UnfittedEstimator(kind, _plain_params(estimator), code, requests_of(estimator))


def _saved_estimator(record: FitRecord, estimator: BaseMetaEstimator) -> SavedEstimator:
    """Describe a fit. ``estimator`` has the parameters and attributes as they are now."""
    recipe, fitted = record.recipe, record.fitted
    module = None if recipe.module is None else own_code.describe_module(recipe.module)
    if module and not container.can_hold(recipe.module_params):
        module["is_instance"] = True  # It cannot be built from its class and what is saved.

    fit = StoredFit.of(fitted)
    histories = {phase: _plain_epochs(epochs) for phase, epochs in fit.histories.items()}
    return SavedEstimator(
        kind=type(recipe).__name__,
        params=_plain_params(estimator),
        fit_params=_plain_params(recipe),
        module=module,
        learner=_described_learner(record),
        check=own_code.features_of_probe(fitted.predictor.model, fitted.blueprint),
        attributes=_attributes(estimator),
        requests=requests_of(estimator),
        fit=replace(fit, histories=histories),
    )


def _described_learner(record: FitRecord) -> dict[str, Any] | None:
    """Describe the fit's learner, if it is the user's own."""
    learner = getattr(record.recipe, "base_learner", None)
    if not isinstance(learner, HeadLearner):
        return None
    params = learner.get_params(deep=False)
    return {
        "name": f"{type(learner).__module__}.{type(learner).__qualname__}",
        "params": params if container.can_hold(params) else None,
        "check": own_code.outputs_of_probe(record.fitted.predictor.model),
    }


def _plain_params(estimator: BaseMetaEstimator) -> dict[str, Any]:
    """Return the parameters without those that hold code."""
    params = estimator.get_params(deep=False)
    del params["module"], params["callbacks"]
    if isinstance(params.get("base_learner"), HeadLearner):
        del params["base_learner"]
    params["device"] = str(params["device"])

    name = getattr(params["optimizer"], "__name__", "")
    if getattr(torch.optim, name, None) is params["optimizer"]:
        params["optimizer"] = name
    else:
        warn("A custom optimizer is not saved; refitting would use Adam.")
        params |= {"optimizer": "Adam", "optimizer_params": None}
    return {name: value if container.can_hold(value) else None for name, value in params.items()}


def _attributes(estimator: Any) -> dict[str, Any]:
    return {name: getattr(estimator, name) for name in ATTRIBUTES if hasattr(estimator, name)}


def _plain_epochs(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a history without its batches, and without what a file cannot hold."""
    return [
        {
            key: value
            for key, value in epoch.items()
            if key != "batches" and container.can_hold(value)
        }
        for epoch in history
    ]
