"""Recording which module or learner a model uses, and recognising it, without storing code."""

import pkgutil
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.fingerprints import mix
from ..fitting.building import Blueprint, probe_rows
from ..learners.head import UsersLearner
from ..learners.model import MetaModel
from ..networks.batch import Support
from ..networks.network import Network
from ..networks.stacks import is_customized
from .fits import WrongModelError

_CONVOLUTION = (
    "in_channels out_channels kernel_size stride padding dilation groups bias padding_mode"
)
_BATCH_NORM = "num_features eps momentum affine track_running_stats"
# Stock layers that can be built again from these attributes, which are also their arguments.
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
    "Identity": "",
    "ReLU": "",
    "SiLU": "",
    "Sigmoid": "",
    "Tanh": "",
}


def describe_module(module: Any) -> dict[str, Any]:
    """Return a module's name and, if it is made of stock layers alone, those layers."""
    kind = type(module) if isinstance(module, nn.Module) else module
    name = f"{getattr(kind, '__module__', '')}.{getattr(kind, '__qualname__', repr(kind))}"
    layers = None
    if isinstance(module, nn.Module):
        layers = None if _has_tied_weights(module) else _describe_layers(module)
    elif _is_stock(kind):
        name = f"torch.nn.{kind.__name__}"
    return {"name": name, "is_instance": isinstance(module, nn.Module), "layers": layers}


def build_layers(description: dict[str, Any]) -> nn.Module:
    """Build stock layers from their description."""
    if "children" in description:
        children = [(name, build_layers(child)) for name, child in description["children"]]
        return nn.Sequential(OrderedDict(children))
    name, arguments = description["layer"], description["arguments"]
    return getattr(nn, name)(**{key: arguments[key] for key in _ARGUMENTS[name].split()})


def stock_class(name: str) -> Any:
    """Return the stock layer of this name, or None."""
    short = name.removeprefix("torch.nn.")
    return getattr(nn, short) if short in _ARGUMENTS else None


def trusted_class(
    name: str, trusted: Collection[str], argument: str, needs_instance: bool = False
) -> Any:
    """Import a class by name if the caller trusts it, and else raise with a remedy.

    The remedy names ``argument``, the parameter of `load` that could supply the class instead.
    """
    if isinstance(trusted, str):
        trusted = [trusted]
    if name not in trusted:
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
    support, queries = _probe_task(network)
    weights = model.gaussian.named(model.gaussian.prior_mean.detach())
    with torch.no_grad():
        adapted = model.learner.adapt(network, weights, support, train=False)
        return model.learner.predict(network, adapted.weights, queries).values.numpy()


def is_same(computed: np.ndarray, saved: np.ndarray) -> bool:
    """Return whether code gave the saved results, up to the rounding of another machine."""
    tolerance = 1e-3 * np.abs(np.nan_to_num(saved)).max()
    if computed.shape != saved.shape:
        return False
    return np.allclose(computed, saved, atol=tolerance, equal_nan=True)


def _has_tied_weights(module: nn.Module) -> bool:
    n_names = len(list(module.named_parameters(remove_duplicate=False)))
    return n_names > len(list(module.parameters()))


def _is_stock(kind: Any) -> bool:
    name = getattr(kind, "__name__", "")
    return name in _ARGUMENTS and kind is getattr(nn, name)


def _describe_layers(module: Any) -> dict[str, Any] | None:
    """Return what `build_layers` needs, or None if any part of the module is not stock."""
    if is_customized(module):
        return None
    if type(module) is nn.Sequential:
        # `named_children` would skip a layer that is used twice.
        children = [[name, _describe_layers(child)] for name, child in module._modules.items()]
        return {"children": children} if all(layer for _, layer in children) else None
    if not _is_stock(type(module)):
        return None
    arguments = {name: getattr(module, name) for name in _ARGUMENTS[type(module).__name__].split()}
    if "bias" in arguments:
        arguments["bias"] = arguments["bias"] is not None
    return {"layer": type(module).__name__, "arguments": arguments}


def _probe_task(network: Network) -> tuple[Support, Tensor]:
    """Return a made-up support of six rows of features, and the features of two queries."""
    n_outputs = network.n_outputs or 2
    top_bytes = mix(np.arange(8 * network.width)) >> np.uint64(56)
    features = torch.from_numpy(top_bytes / 128 - 1).to(network.like).view(1, 8, -1)
    labels = np.arange(6)[None] % n_outputs
    targets = torch.from_numpy(labels[..., None] == np.arange(n_outputs)).to(network.like)
    ones = torch.ones_like(targets[..., :1])
    support = Support(
        inputs=features[:, :6],
        targets=targets,
        class_mask=None,
        seeds=np.zeros(1, np.uint64),
        labels=labels,
        is_labelled=ones,
        row_weights=ones / 6,
        sizes=ones.sum((1, 2)),
    )
    return support, features[:, 6:]
