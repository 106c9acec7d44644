"""Recording which module or learner a model uses, and recognising it, without storing code."""

import pkgutil
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data.fingerprints import mix
from ..fitting.building import Blueprint, probe_rows
from ..learners.head import UsersLearner
from ..learners.model import MetaModel
from ..networks.batch import Support
from ..networks.stacks import is_customized
from .fits import WrongModelError

_CONVOLUTION = (
    "in_channels out_channels kernel_size stride padding dilation groups bias padding_mode"
)
_BATCH_NORM = "num_features eps momentum affine track_running_stats"
# Stock layers that can be built again from these attributes.
_ARGUMENTS = {
    "Linear": "in_features out_features bias",
    "Conv1d": _CONVOLUTION,
    "Conv2d": _CONVOLUTION,
    "BatchNorm1d": _BATCH_NORM,
    "BatchNorm2d": _BATCH_NORM,
    "LayerNorm": "normalized_shape eps elementwise_affine bias",
    "GroupNorm": "num_groups num_channels eps affine",
    "MaxPool2d": "kernel_size stride padding dilation ceil_mode",
    "AdaptiveAvgPool2d": "output_size",
    "Flatten": "start_dim end_dim",
    "Dropout": "p",
    "ELU": "alpha",
    "GELU": "approximate",
    "LeakyReLU": "negative_slope",
    **dict.fromkeys(("Identity", "ReLU", "SiLU", "Sigmoid", "Tanh"), ""),
}


def describe_module(module: Any) -> dict[str, Any]:
    """Return a module's name and, if it is made of stock layers alone, those layers."""
    kind = type(module) if isinstance(module, nn.Module) else module
    name = f"{getattr(kind, '__module__', '')}.{getattr(kind, '__qualname__', repr(kind))}"
    layers = None
    if isinstance(module, nn.Module):
        n_names = len(list(module.named_parameters(remove_duplicate=False)))
        is_tied = n_names > len(list(module.parameters()))
        layers = None if is_tied else _describe_layers(module)
    elif _is_stock(kind):
        name = f"torch.nn.{kind.__name__}"
    return {"name": name, "is_instance": isinstance(module, nn.Module), "layers": layers}


def _is_stock(kind: Any) -> bool:
    name = getattr(kind, "__name__", "")
    return name in _ARGUMENTS and kind is getattr(nn, name)


def _describe_layers(module: Any) -> dict[str, Any] | None:
    """Return what `build_layers` needs, or None if any part of the module is not stock."""
    if is_customized(module):
        return None
    if type(module) is nn.Sequential:
        children = [[name, _describe_layers(child)] for name, child in module._modules.items()]
        return {"children": children} if all(layer for _, layer in children) else None
    if not _is_stock(type(module)):
        return None
    arguments = {name: getattr(module, name) for name in _ARGUMENTS[type(module).__name__].split()}
    if "bias" in arguments:
        arguments["bias"] = arguments["bias"] is not None
    return {"layer": type(module).__name__, "arguments": arguments}


def build_layers(description: dict[str, Any]) -> nn.Module:
    """Build stock layers from their description."""
    if "children" in description:
        return nn.Sequential(OrderedDict((n, build_layers(c)) for n, c in description["children"]))
    name, arguments = description["layer"], description["arguments"]
    return getattr(nn, name)(**{key: arguments[key] for key in _ARGUMENTS[name].split()})


def stock_class(name: str) -> Any:
    """Return the stock layer of this name, or None."""
    short = name.removeprefix("torch.nn.")
    return getattr(nn, short) if short in _ARGUMENTS else None


def trusted_class(
    name: str, trusted: Collection[str], argument: str, needs_instance: bool = False
) -> Any:
    """Import a class if the caller trusts it. ``argument`` of `load` could supply it instead."""
    if name not in ([trusted] if isinstance(trusted, str) else trusted):
        remedy = f"Pass the class as {argument}=, or allow its import with trusted=[{name!r}]."
        if needs_instance:
            remedy = f"Pass an instance of it as {argument}=."
        raise WrongModelError(
            f"The model uses {name!r}, and load runs no code that a file names. {remedy}"
        )
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise WrongModelError(
            f"Cannot import {name!r} ({error}). Pass it as {argument}=."
        ) from None


def features_of_probe(model: MetaModel, blueprint: Blueprint) -> np.ndarray:
    """Return the module's features of two made-up rows."""
    body = model.network.body
    weights = model.gaussian.named(model.gaussian.prior_mean.detach())
    with torch.no_grad():
        return body.shared(weights, body.encode(probe_rows(blueprint))).numpy()


def outputs_of_probe(model: MetaModel) -> np.ndarray:
    """Return what a user's learner answers on a made-up task, the same in every release."""
    assert isinstance(model.learner, UsersLearner)
    network = model.network
    n_outputs = network.n_outputs or 2
    numbers = mix(np.arange(8 * network.width)) >> np.uint64(56)
    features = torch.from_numpy(numbers / 128 - 1).to(network.like).view(1, 8, -1)
    labels = np.arange(6)[None] % n_outputs
    targets = torch.from_numpy(labels[..., None] == np.arange(n_outputs)).to(network.like)
    ones = torch.ones_like(targets[..., :1])
    seeds = np.zeros(1, np.uint64)
    support = Support(
        features[:, :6], targets, None, seeds, labels, ones, ones / 6, ones.sum((1, 2))
    )
    weights = model.gaussian.named(model.gaussian.prior_mean.detach())
    with torch.no_grad():
        adapted = model.learner.adapt(network, weights, support, train=False)
        return model.learner.predict(network, adapted.weights, features[:, 6:]).values.numpy()


def is_same(found: np.ndarray, saved: np.ndarray) -> bool:
    """Return whether code gave the saved results, up to the rounding of another machine."""
    tolerance = 1e-3 * np.abs(np.nan_to_num(saved)).max()
    return found.shape == saved.shape and np.allclose(found, saved, atol=tolerance, equal_nan=True)
