"""Which built-in network suits the rows, and what its ``module_params`` may be."""

import math
from collections.abc import Callable
from functools import partial
from inspect import signature
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import nn

from .modules import CNN, MLP, Columns, smooth_mlp

_MAX_WEIGHTS = 2**28
_MIN_IMAGE_SIDE = 8


def default_module(
    shape: tuple[int, ...], smooth: bool, params: dict[str, Any], is_bare: bool = False
) -> nn.Module:
    """``is_bare``: a table's columns are only scaled."""
    build, name = _choose(shape, smooth, is_bare)
    known = list(signature(build).parameters)
    if unknown := [key for key in params if key not in known]:
        raise ValueError(
            f"Rows of shape {shape} get the built-in {name}, whose module_params are {known}; got "
            f"{unknown}. The CNN is for square grey images, and for images with a channel axis."
        )
    checked = {key: _jitter(v) if key == "jitter" else _widths(key, v) for key, v in params.items()}
    with torch.device("meta"):  # Counts the weights without allocating them.
        size = sum(weight.numel() for weight in build(**checked).parameters())
    if size > _MAX_WEIGHTS:
        raise ValueError(
            f"The built-in network would have {size:,} weights; the limit is {_MAX_WEIGHTS:,}. Use "
            "fewer features, or smaller module_params."
        )
    return build(**checked).float()


def _choose(
    shape: tuple[int, ...], smooth: bool, is_bare: bool
) -> tuple[Callable[..., nn.Module], str]:
    if smooth:
        return partial(smooth_mlp, math.prod(shape)), "smooth perceptron"
    if len(shape) == 2 and shape[0] == shape[1] >= _MIN_IMAGE_SIDE:
        shape = (1, *shape)
    if len(shape) == 3:
        return partial(CNN, shape), "CNN"
    if is_bare:
        return partial(Columns, math.prod(shape)), "scaler"
    return partial(MLP, math.prod(shape)), "perceptron"


def _widths(name: str, value: Any) -> list[int]:
    is_cnn = name == "filters"
    value = value.tolist() if isinstance(value, np.ndarray) else value
    widths = value if isinstance(value, list | tuple) else [value] * (4 if is_cnn else 1)
    are_counts = all(isinstance(w, Integral) and w is not True and int(w) > 0 for w in widths)
    if not are_counts or (is_cnn and not widths):
        raise ValueError(
            f"module_params: {name} must be a positive integer, or a list with one for each "
            f"layer; got {value!r}."
        )
    return [int(width) for width in widths]


def _jitter(value: Any) -> float | None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"module_params: jitter must be a number, at least 0; got {value!r}.")
    return None if value is None else float(value)
