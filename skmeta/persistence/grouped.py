"""A grouped estimator's part of a file."""

from collections.abc import Callable
from typing import Any

from sklearn.base import clone, is_classifier

from ..estimators.base import BaseMetaEstimator
from ..estimators.grouped import GroupedClassifier, GroupedRegressor
from ..estimators.grouped_base import BaseGrouped
from ..fitting.document import Document
from ..grouped.document import model_document, model_of_format_2, read_model
from . import container

_KINDS = {kind.__name__: kind for kind in (GroupedClassifier, GroupedRegressor)}


def grouped_document(model: BaseGrouped, write_estimator: Callable[[Any], Document]) -> Document:
    """``write_estimator`` takes a task estimator, fitted or not."""
    if type(model) not in _KINDS.values():
        raise TypeError(f"{type(model).__name__} is a subclass. Save it with joblib.dump.")
    params = model.get_params(deep=False)
    estimator = params.pop("estimator")
    if isinstance(params.get("class_weight"), dict):  # JSON's keys are all text.
        params["class_weight"] = list(params["class_weight"].items())
    if not container.can_hold(params["random_state"]):
        params["random_state"] = None
    document = model_document(model._model, write_estimator)
    if not container.can_hold([document[part]["history"]["keys"] for part in ("known", "new")]):
        raise TypeError("The ids are objects that a file cannot hold. Use text, numbers or dates.")
    return {
        "kind": type(model).__name__,
        "params": params,
        "estimator": estimator and write_estimator(clone(estimator)),
        "model": document,
    }


def read_grouped(
    document: Document, read_fitted: Callable[[Document], Any], read_unfitted: Callable[..., Any]
) -> BaseGrouped:
    """``read_unfitted`` also takes the fitted estimator whose module and learner it shares."""
    model = _KINDS[document["kind"]](**_params(document))
    model._adopt(read_model(document["model"], read_fitted))
    if document["estimator"] is not None:
        model.estimator = read_unfitted(document["estimator"], getattr(model, "estimator_", None))
    return model


def read_grouped_of_format_2(document: Document, estimator: BaseMetaEstimator) -> BaseGrouped:
    kind = GroupedClassifier if is_classifier(estimator) else GroupedRegressor
    model = kind(**_params(document))
    if document["estimator"] is not None:
        model.estimator = estimator._unfitted_copy()
        model.estimator.random_state = document["estimator"]["random_state"]
    old = document["state"], estimator, document["classes"], document["support_size"]
    return model._adopt(model_of_format_2(*old))


def _params(document: Document) -> Document:
    params = dict(document["params"])
    if isinstance(params.get("class_weight"), list):
        params["class_weight"] = dict(params["class_weight"])
    return params
