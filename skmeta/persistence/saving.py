"""From a fitted model to the document that is saved."""

import os
import warnings
from pathlib import Path
from typing import Any

import joblib
import torch
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ..certification.monitor import Monitor
from ..estimators.base import BaseMetaEstimator
from ..estimators.few_shot import BaseFewShot
from ..estimators.grouped_base import BaseGrouped
from ..estimators.record import FitRecord
from ..estimators.wrappers import is_search, unwrap, unwrap_fitted
from ..fitting.document import FORMAT, Document, document_of
from ..learners.head import HeadLearner
from ..networks.runtime import autograd_enabled
from . import container, modules
from .adapted import adapted_document
from .grouped import grouped_document
from .monitor import monitor_document
from .requests import requests_document
from .schema import ATTRIBUTES, ESTIMATORS, check_features, check_outputs
from .wrappers import write_wrapper


def save(estimator: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to one file, atomically.

    That may be an estimator, an adapted model, a pipeline or search that ends in an estimator, or
    a `Monitor` of one. The file holds weights, settings, fingerprints of the training tasks, and
    the targets and predictions of certified rows. It holds no features, except the labelled rows
    that a grouped model or an adapted "bayes" model predicts from. Callbacks and optimizer state
    are left out.
    """
    container.write(Path(os.path.realpath(path)), _any_document(estimator))


def _any_document(model: Any) -> Document:
    if isinstance(model, Monitor):
        return {"monitor": monitor_document(model)} | _any_document(model.model)
    if isinstance(model, BaseFewShot):
        return _adapted_document(model)
    if isinstance(model, Pipeline) or is_search(model):
        return _wrapper_document(model)
    return estimator_document(model)


def estimator_document(estimator: Any) -> Document:
    if isinstance(estimator, BaseGrouped):
        check_is_fitted(estimator)
        grouped = grouped_document(estimator, _part_document)
        requests = requests_document(estimator)
        return {"format": FORMAT, "grouped": grouped, "requests": requests, "adapted": None}
    if not _is_ours(estimator):
        raise TypeError(
            "save takes one of skmeta's estimators or baselines, a pipeline or search that ends in "
            f"one, or a model from adapt; got {type(estimator).__name__}. For a subclass, use "
            "joblib.dump."
        )
    check_is_fitted(estimator)
    return _document(estimator._record, estimator)


def _wrapper_document(wrapper: Any) -> Document:
    unwrap_fitted(wrapper, "save")
    content, estimators = write_wrapper(wrapper)
    parts = [_part_document(estimator) for estimator in estimators]
    # A search pays for its distinct candidates, so none may come back as the twin of another.
    unfitted = [(e, part) for e, part in zip(estimators, parts, strict=True) if "code" in part]
    if len(unfitted) > 1 and _become_alike(unfitted):
        raise TypeError(
            "The search's candidates differ in a module, a learner or a callback, which cannot be "
            "saved without code. Use joblib.dump."
        )
    return {"format": FORMAT, "wrapper": content, "estimators": parts, "adapted": None}


def _become_alike(unfitted: list[tuple[Any, Document]]) -> bool:
    before = {joblib.hash(estimator) for estimator, _ in unfitted}
    return len({joblib.hash(part) for _, part in unfitted}) < len(before)


def _part_document(estimator: Any) -> Document:
    """Besides its final fit, a search holds the unfitted estimators that it began with."""
    if not _is_ours(estimator) or estimator.__sklearn_is_fitted__():
        return estimator_document(estimator)
    own_code = ["module"] * (estimator.module is not None)
    own_code += ["base_learner"] * isinstance(getattr(estimator, "base_learner", None), HeadLearner)
    return {
        "estimator": type(estimator).__name__,
        "params": _params(estimator),
        "code": own_code,
        "requests": requests_document(estimator),
    }


def _is_ours(estimator: Any) -> bool:
    return ESTIMATORS.get(type(estimator).__name__) is type(estimator)


def _adapted_document(adapted: BaseFewShot) -> Document:
    check_is_fitted(adapted)
    record = adapted._record
    if not _is_ours(record.recipe):
        raise TypeError("This model was adapted from a subclass. Use joblib.dump.")
    is_current = getattr(adapted.estimator, "_record", None) is record
    own = adapted_document(adapted)
    if adapted._steps:
        if getattr(unwrap(adapted.estimator).estimator, "_record", None) is not record:
            raise ValueError(
                "This model's pipeline was fitted again since it was adapted. Adapt it again, or "
                "use joblib.dump."
            )
        return _wrapper_document(adapted.estimator) | {"adapted": own}
    return _document(record, adapted.estimator if is_current else record.recipe) | {"adapted": own}


def _document(record: FitRecord, estimator: BaseMetaEstimator) -> Document:
    """``estimator`` has the parameters and attributes as they are now."""
    recipe = record.recipe
    fitted = record.fitted
    module = None if recipe.module is None else modules.describe(recipe.module)
    if module and not container.can_hold(recipe.module_params):
        module["is_instance"] = True  # It cannot be built from its class and what is saved.
    with autograd_enabled():
        document = document_of(fitted)
        return document | {
            "format": FORMAT,
            "estimator": type(recipe).__name__,
            "fit_params": _params(recipe),
            "params": _params(estimator),
            "module": module,
            "learner": _learner_document(record),
            "check": check_features(fitted.predictor.model, fitted.blueprint),
            "attributes": _attributes(estimator),
            "requests": requests_document(estimator),
            "histories": {phase: _epochs(past) for phase, past in document["histories"].items()},
            "adapted": None,
        }


def _learner_document(record: FitRecord) -> Document | None:
    learner = getattr(record.recipe, "base_learner", None)
    if not isinstance(learner, HeadLearner):
        return None
    params = learner.get_params(deep=False)
    return {
        "name": f"{type(learner).__module__}.{type(learner).__qualname__}",
        "params": params if container.can_hold(params) else None,
        "check": check_outputs(record.fitted.predictor.model),
    }


def _params(estimator: BaseMetaEstimator) -> Document:
    params = estimator.get_params(deep=False)
    del params["module"], params["callbacks"]
    if isinstance(params.get("base_learner"), HeadLearner):
        del params["base_learner"]
    params["device"] = str(params["device"])
    name = getattr(params["optimizer"], "__name__", "")
    if getattr(torch.optim, name, None) is params["optimizer"]:
        params["optimizer"] = name
    else:
        warnings.warn("A custom optimizer is not saved; refitting would use Adam.", stacklevel=3)
        params |= {"optimizer": "Adam", "optimizer_params": None}
    return {name: value if container.can_hold(value) else None for name, value in params.items()}


def _attributes(estimator: Any) -> Document:
    return {name: getattr(estimator, name) for name in ATTRIBUTES if hasattr(estimator, name)}


def _epochs(history: list[Document]) -> list[Document]:
    return [
        {k: v for k, v in epoch.items() if k != "batches" and container.can_hold(v)}
        for epoch in history
    ]
