"""From a fitted model to the document that is saved."""

import os
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from skorch.history import History

from ..bounds._evidence import Evidence
from ..estimators.base import BaseMetaClassifier
from ..estimators.few_shot import FewShotClassifier
from ..estimators.fitted import Fitted
from ..nn.runtime import own_autograd
from . import _container, _modules
from ._schema import ATTRIBUTES, ESTIMATORS, NETS, check_features


def save(estimator: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted estimator or an adapted classifier to one file, atomically.

    The file holds weights, settings, the certificate's losses and fingerprints of the training
    tasks, but none of their rows. Callbacks and optimizer state are left out. For a whole pipeline
    or search, use ``joblib.dump``.
    """
    is_adapted = isinstance(estimator, FewShotClassifier)
    if not (is_adapted or ESTIMATORS.get(type(estimator).__name__) is type(estimator)):
        raise TypeError(
            "save takes one of skmeta's estimators or baselines, or a FewShotClassifier; got "
            f"{type(estimator).__name__}. For pipelines, searches and subclasses use joblib.dump."
        )
    check_is_fitted(estimator)
    fitted, source = estimator._fitted, estimator
    document: dict[str, Any] = {"adapted": None}
    if is_adapted:
        if estimator._steps or ESTIMATORS.get(type(fitted.recipe).__name__) is not type(
            fitted.recipe
        ):
            raise TypeError("This classifier holds a pipeline or a subclass. Use joblib.dump.")
        is_current = getattr(estimator.estimator, "_fitted", None) is fitted
        source = estimator.estimator if is_current else fitted.recipe
        document["adapted"] = {
            "weights": _arrays(estimator._weights),
            "outputs": estimator._outputs,
            "evidence": _evidence_document(estimator._evidence),
            "attributes": _attributes(estimator),
        }
    with own_autograd():
        document |= _fitted_document(fitted)
    nets = {name: getattr(source, name) for name in NETS if hasattr(source, name)}
    document |= {
        "params": _params(source),
        "attributes": _attributes(source),
        "histories": {name: _epochs(net.history) for name, net in nets.items()},
    }
    _container.write(Path(os.path.realpath(path)), document)


def _fitted_document(fitted: Fitted) -> dict[str, Any]:
    recipe, predictor = fitted.recipe, fitted.predictor
    module = None if recipe.module is None else _modules.describe(recipe.module)
    if module and not _container.can_hold(recipe.module_params):
        module["is_instance"] = True  # It cannot be built from its class and what is saved.
    return {
        "estimator": type(recipe).__name__,
        "fit_params": _params(recipe),
        "module": module,
        "trainable": predictor.model.network.body.names,
        "check": check_features(predictor.model, fitted.blueprint),
        "blueprint": asdict(fitted.blueprint),
        "state": _arrays(predictor.model.state_dict()),
        "drawn_weights": None if predictor.fixed is None else predictor.fixed.numpy(),
        "draw_seed": predictor.seed,
        "evidence": _evidence_document(fitted.evidence),
        "seen": vars(fitted.seen),
        "certified": [fitted.certified_support, fitted.certified_classes],
        "row_weights": fitted.row_weights and _arrays(fitted.row_weights),
    }


def _params(estimator: BaseMetaClassifier) -> dict[str, Any]:
    params = estimator.get_params(deep=False)
    del params["module"], params["callbacks"]
    params["device"] = str(params["device"])
    name = getattr(params["optimizer"], "__name__", "")
    if getattr(torch.optim, name, None) is params["optimizer"]:
        params["optimizer"] = name
    else:
        warnings.warn("A custom optimizer is not saved; refitting would use Adam.", stacklevel=3)
        params |= {"optimizer": "Adam", "optimizer_params": None}
    return {name: value if _container.can_hold(value) else None for name, value in params.items()}


def _evidence_document(evidence: Evidence | str) -> Any:
    return evidence if isinstance(evidence, str) else vars(evidence)


def _attributes(estimator: Any) -> dict[str, Any]:
    return {name: getattr(estimator, name) for name in ATTRIBUTES if hasattr(estimator, name)}


def _epochs(history: History) -> list[dict[str, Any]]:
    return [
        {k: v for k, v in epoch.items() if k != "batches" and _container.can_hold(v)}
        for epoch in history
    ]


def _arrays(tensors: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}
