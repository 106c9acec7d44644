"""Recording which module a model uses, without recording code."""

import pkgutil
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

from torch import nn

from ..networks.stacks import is_customized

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


def describe(module: Any) -> dict[str, Any]:
    kind = type(module) if isinstance(module, nn.Module) else module
    name = f"{getattr(kind, '__module__', '')}.{getattr(kind, '__qualname__', repr(kind))}"
    layers = None
    if isinstance(module, nn.Module):
        is_tied = len([*module.named_parameters(remove_duplicate=False)]) > len(
            [*module.parameters()]
        )
        layers = None if is_tied else _describe_layers(module)
    elif _is_stock(kind):
        name = f"torch.nn.{kind.__name__}"
    return {"name": name, "is_instance": isinstance(module, nn.Module), "layers": layers}


def _is_stock(kind: Any) -> bool:
    name = getattr(kind, "__name__", "")
    return name in _ARGUMENTS and kind is getattr(nn, name)


def _describe_layers(module: Any) -> dict[str, Any] | None:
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
    if "children" in description:
        return nn.Sequential(OrderedDict((n, build_layers(c)) for n, c in description["children"]))
    name, arguments = description["layer"], description["arguments"]
    return getattr(nn, name)(**{key: arguments[key] for key in _ARGUMENTS[name].split()})


def stock_class(name: str) -> Any:
    short = name.removeprefix("torch.nn.")
    return getattr(nn, short) if short in _ARGUMENTS else None


def trusted_class(
    name: str, trusted: Collection[str], argument: str, needs_instance: bool = False
) -> Any:
    """``argument`` is the one of `load` that could supply the class instead."""
    if name not in ([trusted] if isinstance(trusted, str) else trusted):
        remedy = f"Pass the class as {argument}=, or allow its import with trusted=[{name!r}]."
        if needs_instance:
            remedy = f"Pass an instance of it as {argument}=."
        raise UntrustedModuleError(
            f"The model uses {name!r}, and load runs no code that a file names. {remedy}"
        )
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UntrustedModuleError(
            f"Cannot import {name!r} ({error}). Pass it as {argument}=."
        ) from None


class UntrustedModuleError(ValueError):
    """The file is fine, but the caller must supply its module."""
