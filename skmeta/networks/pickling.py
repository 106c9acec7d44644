"""Carrying modules that `pickle` refuses, or that `deepcopy` gets wrong, through both."""

import io
import pickle
from copy import deepcopy
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .copying import copy_module, is_plain_to_copy, uncompiled


class _Wrapped:
    def __init__(self, contents: Any, modules: list[nn.Module]) -> None:
        self.contents = contents
        self.modules = modules

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Wrapped":
        modules = [copy_module(module, memo) for module in self.modules]
        return _Wrapped(deepcopy(self.contents, memo), modules)

    def __reduce__(self) -> tuple[Any, ...]:
        buffer = io.BytesIO()
        _Pickler(buffer).dump((self.contents, self.modules))
        return _load_wrapped, (buffer.getvalue(),)


def picklable(contents: Any, *modules: Any) -> Any:
    """For ``__getstate__``: the contents, wrapped if the modules among them need that."""
    found = [module for module in modules if isinstance(module, nn.Module)]
    if all(is_plain_to_copy(module) for module in found):
        return contents
    return _Wrapped(contents, found)


def unwrapped(value: Any) -> Any:
    return value.contents if isinstance(value, _Wrapped) else value


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            buffer = io.BytesIO()
            torch.jit.save(value, buffer)
            return _load_script, (buffer.getvalue(),)
        if isinstance(value, nn.Module) and is_parametrized(value):
            return object.__new__, (type(value),), vars(value)  # Its own `__getstate__` raises.
        if uncompiled(value) is not value:
            return unwrapped, (uncompiled(value),)
        return super().reducer_override(value)


# Pickles name the functions of this file.
def _load_wrapped(content: bytes) -> _Wrapped:
    return _Wrapped(*pickle.loads(content))


def _load_script(content: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(content))
