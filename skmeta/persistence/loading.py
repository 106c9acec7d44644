"""From a saved document back to the model."""

import os
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data.row_format import MAX_ROW_SIZE
from ..estimators.base import BaseMetaEstimator
from ..estimators.params import check_params
from ..estimators.record import FitRecord
from ..estimators.release_1 import from_format_1
from ..estimators.release_2 import from_format_2
from ..estimators.wrappers import unwrap_fitted
from ..fitting.building import Blueprint, built_in_module, try_out, users_module
from ..fitting.document import (
    Document,
    WrongModelError,
    as_tensors,
    mark_trainable,
    read_blueprint,
    read_fitted,
)
from ..fitting.fitted import Fitted
from ..fitting.plan import Plan
from ..learners.head import HeadLearner
from ..networks.probing import cast_floats, make_body
from ..networks.runtime import PrivateRandomness, autograd_enabled
from . import container, modules
from .adapted import read_adapted
from .grouped import read_grouped, read_grouped_of_format_2
from .monitor import read_monitor
from .requests import with_requests
from .schema import ATTRIBUTES, ESTIMATORS, check_features, check_outputs, is_same, probe_rows
from .wrappers import read_wrapper


def load(
    path: str | os.PathLike[str],
    *,
    module: Any = None,
    base_learner: Any = None,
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
    base_learner : HeadLearner class or instance, optional
        The learner of your own that the model was fitted with.
    trusted : collection of str
        Full names of module or learner classes, or of a pipeline's own steps and functions, such as
        ``"my_package.Encoder"``, that may be imported.
    max_bytes : int
        Larger files are refused before they are read.
    """
    path = Path(path)
    document = container.read(path, max_bytes)
    try:
        if "format" not in document:
            document = from_format_1(document)
        if document["format"] == 2:
            document = from_format_2(document)
        with autograd_enabled():
            rebuild = _rebuild_wrapper if "wrapper" in document else _rebuild
            estimator = rebuild(document, module, base_learner, trusted)
        if "monitor" in document:
            return read_monitor(document["monitor"], estimator)
        if document["adapted"] is not None:
            return read_adapted(document["adapted"], estimator)
        return estimator
    except (modules.UntrustedModuleError, WrongModelError) as error:
        raise ValueError(str(error)) from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        if module is not None or base_learner is not None or trusted:
            raise  # The caller's own code may have raised it.
        raise container.damaged(path, f"its contents do not fit together: {error!r}") from error


def _rebuild_wrapper(
    document: Document, module: Any, base_learner: Any, trusted: Collection[str]
) -> Any:
    parts = document["estimators"]
    fitted = {
        number: _rebuild(part, module, base_learner, trusted)
        for number, part in enumerate(parts)
        if "code" not in part
    }
    final = unwrap_fitted(fitted[max(fitted)], "load").estimator
    final = getattr(final, "estimator_", final)
    estimators = [
        fitted[i] if i in fitted else _unfitted(part, final) for i, part in enumerate(parts)
    ]
    wrapper = read_wrapper(document["wrapper"], estimators, trusted)
    unwrap_fitted(wrapper, "load")
    return wrapper


def _rebuild(document: Document, module: Any, base_learner: Any, trusted: Collection[str]) -> Any:
    if "grouped" in document:
        rebuild = partial(_rebuild, module=module, base_learner=base_learner, trusted=trusted)
        grouped = read_grouped(document["grouped"], rebuild, _unfitted)
        return with_requests(grouped, document["requests"])
    blueprint = read_blueprint(document)
    code = _resolve_learner(document["learner"], base_learner, trusted)
    code["module"] = _resolve_module(document, blueprint, module, trusted)
    fit_params = document["fit_params"] | {"device": "cpu"}  # This torch may not know the other.
    recipe = _estimator(document["estimator"], code | fit_params)._unfitted_copy()
    check_params(recipe)
    record = FitRecord(recipe, _rebuild_fit(document, recipe._plan(), blueprint))
    estimator: Any = _estimator(document["estimator"], code | document["params"])
    estimator._adopt(record, _attributes(document))
    if "table" in document:
        estimator = read_grouped_of_format_2(document["table"], estimator)
    return with_requests(estimator, document["requests"])


def _unfitted(part: Document, fitted: Any) -> BaseMetaEstimator:
    """With the module and the learner of its fitted twin, if those are the user's own."""
    code = {
        name: getattr(fitted, name) for name in ("module", "base_learner") if name in part["code"]
    }
    return with_requests(_estimator(part["estimator"], code | part["params"]), part["requests"])


def _estimator(kind: str, params: Document) -> BaseMetaEstimator:
    optimizers = {
        name: value for name, value in vars(torch.optim).items() if isinstance(value, type)
    }
    estimator = ESTIMATORS[kind](**params | {"optimizer": optimizers[params["optimizer"]]})
    if isinstance(estimator.module, nn.Module):
        estimator.module_params = None
    return estimator


def _resolve_learner(saved: Document | None, given: Any, trusted: Collection[str]) -> Document:
    """The parameter ``base_learner``, if it is the user's own."""
    if saved is None:
        if given is not None:
            raise WrongModelError("This model uses a built-in learner. Leave out base_learner=.")
        return {}
    if isinstance(given, HeadLearner):
        return {"base_learner": given}
    if saved["params"] is None:
        raise WrongModelError(
            f"The arguments of the learner {saved['name']!r} are not plain data, so they were not "
            "saved. Pass an instance of it as base_learner=."
        )
    kind = given or modules.trusted_class(saved["name"], trusted, "base_learner")
    if not (isinstance(kind, type) and issubclass(kind, HeadLearner)):
        raise WrongModelError(f"base_learner must be a HeadLearner; got {kind!r}.")
    return {"base_learner": kind(**saved["params"])}


def _resolve_module(
    document: Document, blueprint: Blueprint, given: Any, trusted: Collection[str]
) -> Any:
    saved = document["module"]
    params = document["fit_params"]["module_params"] or {}
    if saved is None:
        if given is not None:
            raise WrongModelError("This model uses a built-in network. Leave out module=.")
        plan = _estimator(document["estimator"], document["fit_params"])._plan()
        shape = blueprint.row_format.shape
        _check_size(document, blueprint, lambda: built_in_module(plan, shape, 0))
        return None
    if given is not None:
        return given
    if saved["layers"]:
        _check_size(document, blueprint, lambda: modules.build_layers(saved["layers"]))
        with PrivateRandomness(0):
            built = modules.build_layers(saved["layers"]).to(
                getattr(torch, blueprint.row_format.dtype)
            )
        _restore_own_weights(built, document)
        return built
    if stock := modules.stock_class(saved["name"]):
        _check_size(document, blueprint, lambda: stock(**params))
        return stock
    return modules.trusted_class(saved["name"], trusted, "module", saved["is_instance"])


def _check_size(document: Document, blueprint: Blueprint, build: Any) -> None:
    """A small file must not make us allocate a huge network."""
    with torch.device("meta"):
        wanted = sum(parameter.numel() for parameter in build().parameters())
    stored = sum(array.size for array in document["state"].values())
    if wanted > stored or np.prod(blueprint.row_format.shape, dtype=float) > MAX_ROW_SIZE:
        raise ValueError("the network is larger than the weights stored")


def _restore_own_weights(module: nn.Module, document: Document) -> None:
    """Give a rebuilt instance the weights that it was passed in with, for a later refit."""
    state = {
        name.split(".", 3)[-1]: array
        for name, array in document["state"].items()
        if name.startswith("network.body.")
    }
    module.load_state_dict(as_tensors(state), strict=False)
    mark_trainable(module, document)


def _rebuild_fit(document: Document, plan: Plan, blueprint: Blueprint) -> Fitted:
    module = users_module(plan, blueprint.seed)
    if module is None:
        module = built_in_module(plan, blueprint.row_format.shape, blueprint.seed)
    cast_floats(module, getattr(torch, blueprint.row_format.dtype))
    mark_trainable(module, document)
    probe = probe_rows(blueprint)
    body, width = make_body(module, blueprint.input_form, probe, 0)
    fitted = read_fitted(document, plan, module, body, width)
    model = fitted.predictor.model
    try_out(plan, model, probe)
    # Equal shapes are not enough: with other code, the certificate would be void.
    problem = "is not the one that the model was fitted with: with the same weights it gives other"
    if not is_same(check_features(model, blueprint), document["check"]):
        raise WrongModelError(f"The module {problem} features.")
    if document["learner"] and not is_same(check_outputs(model), document["learner"]["check"]):
        raise WrongModelError(f"The learner {problem} outputs.")
    return fitted


def _attributes(document: Document) -> Document:
    return {name: value for name, value in document["attributes"].items() if name in ATTRIBUTES}
