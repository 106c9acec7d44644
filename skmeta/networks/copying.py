"""Copying and pickling users' modules, also those that `deepcopy` and `pickle` get wrong."""

import io
import pickle
from collections.abc import Iterator
from copy import deepcopy
from types import CellType, FunctionType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .._sharing import lock_of

# The switches of transformers and timm. They trade time for memory and change no answer.
_CHECKPOINTING_SWITCHES = ("gradient_checkpointing", "grad_checkpointing")


class WrapperStandIn(nn.Module):
    """Replaces a parallel or compiled wrapper in a copy, so that parameters keep their names."""

    def __init__(self, name: str, wrapped: nn.Module) -> None:
        super().__init__()
        self.add_module(name, wrapped)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (wrapped,) = self.children()
        return wrapped(*args, **kwargs)


def copy_module(module: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """Return a deep copy that shares nothing with the module, and runs eagerly on one device.

    It also takes what `deepcopy` refuses, or would leave tied to the original.
    """
    memo = {} if memo is None else memo
    with lock_of(copy_module):  # Fits in threads may share a module, which each briefly borrows.
        for layer in module.modules():
            for key, tensor in _copies_that_deepcopy_refuses(layer).items():
                memo.setdefault(key, tensor)
        for layer in reversed(list(module.modules())):  # Inner wrappers come first.
            name = _name_of_wrapped_child(layer)
            if name is not None:
                child = deepcopy(layer.get_submodule(name), memo)
                memo.setdefault(id(layer), WrapperStandIn(name, child))
        duplicate = deepcopy(module, memo)
        for layer in module.modules():
            if isinstance(layer, torch.jit.ScriptModule) and id(layer) in memo:
                _detach_parameters(memo[id(layer)], layer)
        for layer in duplicate.modules():
            for holder, key, function in list(_functions_in(vars(layer))):
                holder[key] = _rebound(function, memo)
    return duplicate


def is_plain_to_copy(module: nn.Module) -> bool:
    """Return whether `deepcopy` and `pickle` handle the module without help."""
    for layer in module.modules():
        if isinstance(layer, torch.jit.ScriptModule) or is_parametrized(layer):
            return False
        if _copies_that_deepcopy_refuses(layer):
            return False
        for _, _, function in _functions_in(vars(layer)):
            if "<" in function.__code__.co_qualname:  # A lambda or a local function.
                return False
    return True


def uncompiled(value: Any) -> Any:
    """Return the function that `torch.compile` wrapped, or any other value as it is."""
    if isinstance(value, FunctionType):
        return getattr(value, "_torchdynamo_orig_callable", value)
    return value


def switch_off_checkpointing(module: nn.Module) -> None:
    """Turn off gradient checkpointing in every layer that has a known switch for it."""
    for layer in module.modules():
        for switch in _CHECKPOINTING_SWITCHES:
            if vars(layer).get(switch) is True:
                setattr(layer, switch, False)


def _copies_that_deepcopy_refuses(layer: nn.Module) -> dict[int, Tensor]:
    """Copy a layer's lazy buffers and computed tensors. The keys are the originals' ids."""
    copies: dict[int, Tensor] = {}
    for value in [*vars(layer).values(), *layer.buffers(recurse=False)]:
        if isinstance(value, nn.UninitializedBuffer):
            copies[id(value)] = nn.UninitializedBuffer().to(value.dtype)
        elif isinstance(value, Tensor) and not value.is_leaf:  # As `weight_norm` leaves its weight.
            copies[id(value)] = value.detach().clone()
    return copies


def _detach_parameters(duplicate: nn.Module, script: nn.Module) -> None:
    # TorchScript copies by `clone`, which would send gradients on to the original.
    for new, old in zip(duplicate.parameters(), script.parameters(), strict=True):
        new.detach_().requires_grad_(old.requires_grad)


def _name_of_wrapped_child(layer: nn.Module) -> str | None:
    """Return the name of the child of a parallel or compiled wrapper, or None for other layers."""
    if isinstance(layer, nn.DataParallel | nn.parallel.DistributedDataParallel):
        is_stock = type(layer).forward.__module__.startswith(torch.__name__ + ".")
        return "module" if is_stock else None
    return "_orig_mod" if "_orig_mod" in layer._modules else None


def _functions_in(attributes: dict[str, Any]) -> Iterator[tuple[Any, Any, FunctionType]]:
    """Yield each function among a layer's attributes and hooks, after its container and key."""
    holders: list[Any] = [attributes]
    holders += [value for value in attributes.values() if isinstance(value, dict | list)]
    for holder in holders:
        entries = holder.items() if isinstance(holder, dict) else enumerate(holder)
        for key, value in entries:
            if isinstance(value, FunctionType):
                yield holder, key, value


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """Return a function, or a value that one has captured, tied to the copy of the module."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(getattr(value, "__self__", value), nn.Module):
        return deepcopy(value, memo)
    if not isinstance(value, FunctionType):
        return value
    if uncompiled(value) is not value:
        return _rebound(uncompiled(value), memo)
    memo[id(value)] = value  # It may have captured itself.
    cells = value.__closure__ or ()
    new_cells = tuple(_rebound_cell(cell, memo) for cell in cells)
    defaults = value.__defaults__ or ()
    new_defaults = tuple(_rebound(default, memo) for default in defaults)
    pairs = zip((*cells, *defaults), (*new_cells, *new_defaults), strict=True)
    if any(old is not new for old, new in pairs):
        duplicate = FunctionType(value.__code__, value.__globals__, None, new_defaults, new_cells)
        duplicate.__kwdefaults__ = value.__kwdefaults__
        memo[id(value)] = duplicate
    return memo[id(value)]


def _rebound_cell(cell: CellType, memo: dict[int, Any]) -> CellType:
    if cell == CellType():  # It is empty.
        return cell
    contents = _rebound(cell.cell_contents, memo)
    return cell if contents is cell.cell_contents else CellType(contents)


class _Wrapped:
    """Carries contents that hold awkward modules through `deepcopy` and `pickle`."""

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
    """Return the contents for ``__getstate__``, wrapped if the modules among them need that."""
    instances = [module for module in modules if isinstance(module, nn.Module)]
    if all(is_plain_to_copy(module) for module in instances):
        return contents
    return _Wrapped(contents, instances)


def unwrapped(value: Any) -> Any:
    """Undo `picklable`, for ``__setstate__``."""
    return value.contents if isinstance(value, _Wrapped) else value


class _Pickler(cloudpickle.Pickler):
    """Also pickles TorchScript, parametrized layers and compiled functions."""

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


# Pickles name these two functions, and `unwrapped`.
def _load_wrapped(content: bytes) -> _Wrapped:
    return _Wrapped(*pickle.loads(content))


def _load_script(content: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(content))
