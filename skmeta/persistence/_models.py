"""What a saved model holds, and how it is built again."""

import os
import warnings
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from skorch.history import History
from torch import nn

from ..bounds._evidence import Evidence
from ..estimators.base import BaseMetaClassifier
from ..estimators.few_shot import FewShotClassifier
from ..estimators.fitted import Blueprint, Fitted
from ..estimators.fitting import make_net
from ..estimators.meta_adapt import MetaAdaptClassifier
from ..estimators.pacbus import PACBUSMetaClassifier
from ..estimators.params import check_params
from ..nn.body import PREFIX, InputForm
from ..nn.model import MetaModel
from ..nn.predictor import Predictor
from ..nn.probing import make_body
from ..nn.runtime import PrivateRandomness, own_autograd
from ..tasks.census import SeenData
from ..tasks.hashing import mix
from ..tasks.rows import MAX_ROW_SIZE, RowFormat
from ..training.distributed import Team
from ..training.objectives import PriorObjective
from . import _container, _modules

_ESTIMATORS: dict[str, Any] = {
    kind.__name__: kind for kind in (PACBUSMetaClassifier, MetaAdaptClassifier)
}
_ATTRIBUTES = ("classes_", "n_features_in_", "feature_names_in_", "adaptation_")
_NETS = ("prior_net_", "net_")


def save(estimator: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted estimator or an adapted classifier to one file, atomically.

    The file holds weights, settings, the certificate's losses and fingerprints of the training
    tasks, but none of their rows. Callbacks and optimizer state are left out. For a whole pipeline
    or search, use ``joblib.dump``.
    """
    is_adapted = isinstance(estimator, FewShotClassifier)
    if not (is_adapted or _ESTIMATORS.get(type(estimator).__name__) is type(estimator)):
        raise TypeError(
            f"save takes a {', '.join(_ESTIMATORS)} or FewShotClassifier; got "
            f"{type(estimator).__name__}. For pipelines, searches and subclasses use joblib.dump."
        )
    check_is_fitted(estimator)
    fitted, source = estimator._fitted, estimator
    document: dict[str, Any] = {"adapted": None}
    if is_adapted:
        if estimator._steps or _ESTIMATORS.get(type(fitted.recipe).__name__) is not type(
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
    nets = {name: getattr(source, name) for name in _NETS if hasattr(source, name)}
    document |= {
        "params": _params(source),
        "attributes": _attributes(source),
        "histories": {name: _epochs(net.history) for name, net in nets.items()},
    }
    _container.write(Path(os.path.realpath(path)), document)


def load(
    path: str | os.PathLike[str],
    *,
    module: Any = None,
    trusted: Collection[str] = (),
    max_bytes: int = 2**31,
) -> Any:
    """Read a file written by `save`, onto the CPU. No code from the file is run.

    Parameters
    ----------
    path : str or path
    module : class or instance, optional
        The custom module that the model was fitted with. Its weights come from the file. Built-in
        networks, and an ``nn.Sequential`` of common stock layers, need none.
    trusted : collection of str
        Full names of module classes, such as ``"my_package.Encoder"``, that may be imported.
    max_bytes : int
        Larger files are refused before they are read.
    """
    path = Path(path)
    document = _container.read(path, max_bytes)
    try:
        with own_autograd():
            estimator = _rebuild(document, module, trusted)
        return (
            estimator if document["adapted"] is None else _adapted(estimator, document["adapted"])
        )
    except (_modules.UntrustedModuleError, _WrongModuleError) as error:
        raise ValueError(str(error)) from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        if module is not None or trusted:  # The caller's own code may have raised it.
            raise
        raise _container.damaged(path, f"its contents do not fit together: {error!r}") from error


class _WrongModuleError(ValueError):
    pass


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
        "check": _check_features(predictor.model, fitted.blueprint),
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


def _estimator(kind: str, params: dict[str, Any], module: Any) -> BaseMetaClassifier:
    optimizers = {
        name: value for name, value in vars(torch.optim).items() if isinstance(value, type)
    }
    estimator = _ESTIMATORS[kind](module, **params | {"optimizer": optimizers[params["optimizer"]]})
    if isinstance(module, nn.Module):
        estimator.module_params = None
    return estimator


def _rebuild(document: dict[str, Any], module: Any, trusted: Collection[str]) -> BaseMetaClassifier:
    saved = document["blueprint"]
    forms = {
        "row_format": RowFormat(**saved["row_format"]),
        "input_form": InputForm(**saved["input_form"]),
    }
    blueprint = Blueprint(**saved | forms)
    module = _resolve_module(document, blueprint, module, trusted)
    recipe = _estimator(document["estimator"], document["fit_params"], module)
    check_params(recipe, recipe._rules)
    model = _rebuild_model(document, recipe, blueprint)
    drawn, row_weights = document["drawn_weights"], document["row_weights"]
    fitted = Fitted(
        recipe,
        blueprint,
        Predictor(model, None if drawn is None else torch.tensor(drawn), document["draw_seed"]),
        _evidence(document["evidence"]),
        SeenData(**document["seen"]),
        document["certified"][0],
        document["certified"][1],
        row_weights and _tensors(row_weights),
    )
    estimator = _estimator(document["estimator"], document["params"], module)
    estimator._adopt(fitted)
    _set_attributes(estimator, document["attributes"])
    for name in _NETS:
        epochs = document["histories"].get(name, [])
        objective = PriorObjective(recipe._task_loss(1), 1)
        net = make_net(recipe, model, objective, len(epochs), torch.device("cpu"), Team())
        net.history = History([epoch | {"batches": []} for epoch in epochs])
        setattr(estimator, name, net)
    return estimator


def _resolve_module(
    document: dict[str, Any], blueprint: Blueprint, given: Any, trusted: Collection[str]
) -> Any:
    saved, params = document["module"], document["fit_params"]["module_params"] or {}
    if saved is None:
        if given is not None:
            raise _WrongModuleError("This model uses a built-in network. Leave out module=.")
        recipe = _estimator(document["estimator"], document["fit_params"], None)
        _check_size(
            document, blueprint, lambda: recipe._default_module(blueprint.row_format.shape, 0)
        )
        return None
    if given is not None:
        return given
    if saved["layers"]:
        _check_size(document, blueprint, lambda: _modules.build_layers(saved["layers"]))
        with PrivateRandomness(0):
            built = _modules.build_layers(saved["layers"]).to(
                getattr(torch, blueprint.row_format.dtype)
            )
        _restore_own_weights(built, document)
        return built
    if stock := _modules.stock_class(saved["name"]):
        _check_size(document, blueprint, lambda: stock(**params))
        return stock
    if saved["is_instance"]:
        return _modules.trusted_class(saved["name"], trusted, "Pass an instance of it as module=.")
    hint = f"Pass the class as module=, or allow its import with trusted=[{saved['name']!r}]."
    return _modules.trusted_class(saved["name"], trusted, hint)


def _check_size(document: dict[str, Any], blueprint: Blueprint, build: Any) -> None:
    """A small file must not make us allocate a huge network."""
    with torch.device("meta"):
        wanted = sum(parameter.numel() for parameter in build().parameters())
    stored = sum(array.size for array in document["state"].values())
    if wanted > stored or np.prod(blueprint.row_format.shape, dtype=float) > MAX_ROW_SIZE:
        raise ValueError("the network is larger than the weights stored")


def _restore_own_weights(module: nn.Module, document: dict[str, Any]) -> None:
    """Give a rebuilt instance the weights that it was passed in with, for a later refit."""
    state = {
        name.split(".", 3)[-1]: array
        for name, array in document["state"].items()
        if name.startswith("network.body.")
    }
    module.load_state_dict(_tensors(state), strict=False)
    _mark_trainable(module, document["trainable"])


def _mark_trainable(module: nn.Module, names: list[str]) -> None:
    for name, parameter in module.named_parameters():
        parameter.requires_grad = PREFIX + name in names


def _rebuild_model(
    document: dict[str, Any], recipe: BaseMetaClassifier, blueprint: Blueprint
) -> MetaModel:
    module = recipe._user_module(blueprint.seed)
    if module is None:
        module = recipe._default_module(blueprint.row_format.shape, blueprint.seed)
    module.to(getattr(torch, blueprint.row_format.dtype))
    _mark_trainable(module, document["trainable"])
    probe = _probe(blueprint)
    body, width = make_body(module, blueprint.input_form, probe, 0)
    model = recipe._assemble(body, width, blueprint, probe, 1.0)
    problem = "The module is not the one that the model was fitted with"
    try:
        model.load_state_dict(_tensors(document["state"]))
    except RuntimeError as error:
        raise _WrongModuleError(f"{problem}. {error}") from None
    # Equal shapes are not enough: with another forward pass, the certificate would be void.
    found, saved = _check_features(model, blueprint), document["check"]
    if not np.allclose(
        found, saved, atol=1e-3 * np.abs(np.nan_to_num(saved)).max(), equal_nan=True
    ):
        raise _WrongModuleError(f"{problem}: with the same weights it gives other features.")
    return model


def _probe(blueprint: Blueprint) -> torch.Tensor:
    """Two made-up rows, the same in every release."""
    shape = (2, *blueprint.row_format.shape)
    numbers = (mix(np.arange(np.prod(shape))) >> np.uint64(56)).reshape(shape).astype(np.int64)
    return torch.from_numpy(numbers % 2 if blueprint.input_form.integers else numbers / 128 - 1)


def _check_features(model: MetaModel, blueprint: Blueprint) -> np.ndarray:
    body, weights = model.network.body, model.gaussian.named(model.gaussian.prior_mean.detach())
    with torch.no_grad():
        return body.shared(weights, body.encode(_probe(blueprint))).numpy()


def _adapted(estimator: BaseMetaClassifier, saved: dict[str, Any]) -> FewShotClassifier:
    classifier = FewShotClassifier(estimator)
    classifier._fitted, classifier._device, classifier._steps = (
        estimator._fitted,
        estimator.device,
        [],
    )
    classifier._weights, classifier._outputs = _tensors(saved["weights"]), saved["outputs"]
    classifier._evidence = _evidence(saved["evidence"])
    _set_attributes(classifier, saved["attributes"])
    return classifier


def _evidence_document(evidence: Evidence | str) -> Any:
    return evidence if isinstance(evidence, str) else vars(evidence)


def _evidence(saved: Any) -> Evidence | str:
    if isinstance(saved, str):
        return saved
    evidence = Evidence(**saved)
    if not 0 <= evidence.groups.max() < len(evidence.groups) == evidence.losses.shape[1]:
        raise ValueError("the certificate's groups do not match its losses")
    return evidence


def _attributes(estimator: Any) -> dict[str, Any]:
    return {name: getattr(estimator, name) for name in _ATTRIBUTES if hasattr(estimator, name)}


def _set_attributes(estimator: Any, saved: dict[str, Any]) -> None:
    vars(estimator).update({name: saved[name] for name in _ATTRIBUTES if name in saved})


def _epochs(history: History) -> list[dict[str, Any]]:
    return [
        {k: v for k, v in epoch.items() if k != "batches" and _container.can_hold(v)}
        for epoch in history
    ]


def _arrays(tensors: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}
