"""From a saved document back to the model."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from skorch.history import History
from torch import nn

from ..bounds._evidence import Evidence
from ..estimators.base import BaseMetaClassifier
from ..estimators.few_shot import FewShotClassifier
from ..estimators.fitted import Blueprint, Fitted
from ..estimators.params import check_params
from ..estimators.phases import make_net
from ..nn.body import PREFIX, InputForm
from ..nn.model import MetaModel
from ..nn.predictor import Predictor
from ..nn.probing import make_body
from ..nn.runtime import PrivateRandomness, own_autograd
from ..tasks.census import SeenData
from ..tasks.rows import MAX_ROW_SIZE, RowFormat
from ..training.net import MetaNet
from ..training.objectives import PosteriorObjective, PriorObjective
from . import _container, _modules
from ._schema import ATTRIBUTES, ESTIMATORS, NETS, check_features, probe_rows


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


def _estimator(kind: str, params: dict[str, Any], module: Any) -> BaseMetaClassifier:
    optimizers = {
        name: value for name, value in vars(torch.optim).items() if isinstance(value, type)
    }
    estimator = ESTIMATORS[kind](module, **params | {"optimizer": optimizers[params["optimizer"]]})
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
    check_params(recipe)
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
    prior, last = (document["histories"].get(name, []) for name in NETS)
    loss = recipe._task_loss(1)
    estimator.prior_net_ = estimator.net_ = _net(recipe, model, PriorObjective(loss, 1), prior)
    if last != prior:
        estimator.net_ = _net(recipe, model, PosteriorObjective(loss, 1, 0.0), last)
    return estimator


def _net(
    recipe: BaseMetaClassifier, model: MetaModel, objective: PriorObjective, epochs: list[Any]
) -> MetaNet:
    net = make_net(recipe, model, objective, len(epochs))
    net.history = History([epoch | {"batches": []} for epoch in epochs])
    return net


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
    probe = probe_rows(blueprint)
    body, width = make_body(module, blueprint.input_form, probe, 0)
    model = recipe._assemble(body, width, blueprint, probe, 1.0)
    problem = "The module is not the one that the model was fitted with"
    try:
        model.load_state_dict(_tensors(document["state"]))
    except RuntimeError as error:
        raise _WrongModuleError(f"{problem}. {error}") from None
    # Equal shapes are not enough: with another forward pass, the certificate would be void.
    found, saved = check_features(model, blueprint), document["check"]
    if not np.allclose(
        found, saved, atol=1e-3 * np.abs(np.nan_to_num(saved)).max(), equal_nan=True
    ):
        raise _WrongModuleError(f"{problem}: with the same weights it gives other features.")
    return model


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


def _evidence(saved: Any) -> Evidence | str:
    if isinstance(saved, str):
        return saved
    evidence = Evidence(**saved)
    if not 0 <= evidence.groups.max() < len(evidence.groups) == evidence.losses.shape[1]:
        raise ValueError("the certificate's groups do not match its losses")
    return evidence


def _set_attributes(estimator: Any, saved: dict[str, Any]) -> None:
    vars(estimator).update({name: saved[name] for name in ATTRIBUTES if name in saved})


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}
