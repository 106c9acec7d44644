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


class _Parcel:
    def __init__(self, contents: Any, modules: list[nn.Module]) -> None:
        self.contents = contents
        self.modules = modules

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Parcel":
        modules = [copy_module(module, memo) for module in self.modules]
        return _Parcel(deepcopy(self.contents, memo), modules)

    def __reduce__(self) -> tuple[Any, ...]:
        buffer = io.BytesIO()
        _Pickler(buffer).dump((self.contents, self.modules))
        return _load_parcel, (buffer.getvalue(),)


def packed(contents: Any, *modules: Any) -> Any:
    """For ``__getstate__``: the contents, in a parcel if the modules among them need one."""
    found = [module for module in modules if isinstance(module, nn.Module)]
    if all(is_plain_to_copy(module) for module in found):
        return contents
    return _Parcel(contents, found)


def unpacked(value: Any) -> Any:
    return value.contents if isinstance(value, _Parcel) else value


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            buffer = io.BytesIO()
            torch.jit.save(value, buffer)
            return _load_script, (buffer.getvalue(),)
        if isinstance(value, nn.Module) and is_parametrized(value):
            return object.__new__, (type(value),), vars(value)  # Its own `__getstate__` raises.
        if uncompiled(value) is not value:
            return unpacked, (uncompiled(value),)
        return super().reducer_override(value)


# Pickles name the functions of this file.
def _load_parcel(content: bytes) -> _Parcel:
    return _Parcel(*pickle.loads(content))


def _load_script(content: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(content))
