"""What a grouped model's file holds besides its task estimator."""

from typing import Any

from sklearn.base import is_classifier

from ..estimators.base import BaseMetaEstimator
from ..estimators.grouped import GroupedClassifier, GroupedRegressor
from ..estimators.grouped_base import BaseGrouped
from ..fitting.document import Document
from ..fitting.table_state import TableState
from . import container


def table_document(model: BaseGrouped) -> Document:
    if type(model) not in (GroupedClassifier, GroupedRegressor):
        raise TypeError(f"{type(model).__name__} is a subclass. Save it with joblib.dump.")
    params = model.get_params(deep=False)
    estimator = params.pop("estimator")
    if isinstance(params.get("class_weight"), dict):  # JSON's keys are all text.
        params["class_weight"] = list(params["class_weight"].items())
    params["random_state"] = _if_plain(params["random_state"])
    state = model._state.to_document()
    if not container.can_hold(state["memory"]["keys"]):
        raise TypeError("The ids are objects that a file cannot hold. Use text, numbers or dates.")
    return {
        "params": params,
        "estimator": estimator and {"random_state": _if_plain(estimator.random_state)},
        "state": state,
        "support_size": model.support_size_,
        "classes": getattr(model, "classes_", None),
    }


def read_grouped(document: Document, fitted_estimator: BaseMetaEstimator) -> BaseGrouped:
    params = dict(document["params"])
    if isinstance(params.get("class_weight"), list):
        params["class_weight"] = dict(params["class_weight"])
    if document["estimator"] is not None:
        params["estimator"] = fitted_estimator._unfitted_copy()
        params["estimator"].random_state = document["estimator"]["random_state"]
    kind = GroupedClassifier if is_classifier(fitted_estimator) else GroupedRegressor
    state = TableState.from_document(document["state"])
    if (state.encoder.width,) != fitted_estimator._fitted.blueprint.row_format.shape:
        raise ValueError("the table's encoding does not match the network")
    model = kind(**params)
    return model._adopt(fitted_estimator, state, document["support_size"], document["classes"])


def _if_plain(value: Any) -> Any:
    return value if container.can_hold(value) else None
