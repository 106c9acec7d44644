"""Copying and pickling users' modules, also those that `deepcopy` and `pickle` get wrong."""

import io
import pickle
import threading
from collections.abc import Iterator
from copy import deepcopy
from types import CellType, FunctionType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

# The switches of transformers and timm. They trade time for memory and change no answer.
_CHECKPOINTING_SWITCHES = ("gradient_checkpointing", "grad_checkpointing")
# Fits in threads may share one module, which each of them copies and briefly borrows.
ORIGINAL_LOCK = threading.RLock()


class Unwrapped(nn.Module):
    """Stands where a parallel or compiled wrapper stood, so that parameters keep their names."""

    def __init__(self, name: str, wrapped: nn.Module) -> None:
        super().__init__()
        self.add_module(name, wrapped)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (wrapped,) = self.children()
        return wrapped(*args, **kwargs)


def copy_module(module: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy that also takes what `deepcopy` refuses, or would leave tied to the original."""
    memo = {} if memo is None else memo
    with ORIGINAL_LOCK:
        for part in module.modules():
            for key, tensor in _copies_of_odd_tensors(part).items():
                memo.setdefault(key, tensor)
        for part in reversed(list(module.modules())):  # Inner wrappers come first.
            if name := _wrapped_name(part):
                memo.setdefault(id(part), Unwrapped(name, deepcopy(part.get_submodule(name), memo)))
        twin = deepcopy(module, memo)
        for part in module.modules():
            if isinstance(part, torch.jit.ScriptModule) and id(part) in memo:
                _detach_parameters(memo[id(part)], part)
        for part in twin.modules():
            for holder, key, function in list(_functions_in(vars(part))):
                holder[key] = _rebound(function, memo)
    return twin


def is_plain_to_copy(module: nn.Module) -> bool:
    """Whether `deepcopy` and `pickle` can be left to themselves."""
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule) or is_parametrized(part):
            return False
        if _copies_of_odd_tensors(part):
            return False
        for _, _, function in _functions_in(vars(part)):
            if "<" in function.__code__.co_qualname:  # A lambda or a local function.
                return False
    return True


def uncompiled(value: Any) -> Any:
    if isinstance(value, FunctionType):
        return getattr(value, "_torchdynamo_orig_callable", value)
    return value


def switch_off_checkpointing(module: nn.Module) -> None:
    for part in module.modules():
        for switch in _CHECKPOINTING_SWITCHES:
            if vars(part).get(switch) is True:
                setattr(part, switch, False)


def _copies_of_odd_tensors(part: nn.Module) -> dict[int, Tensor]:
    copies: dict[int, Tensor] = {}
    for value in [*vars(part).values(), *part.buffers(recurse=False)]:
        if isinstance(value, nn.UninitializedBuffer):
            copies[id(value)] = nn.UninitializedBuffer().to(value.dtype)
        elif isinstance(value, Tensor) and not value.is_leaf:  # As `weight_norm` leaves its weight.
            copies[id(value)] = value.detach().clone()
    return copies


def _detach_parameters(twin: nn.Module, script: nn.Module) -> None:
    # TorchScript copies by `clone`, which would send gradients on to the original.
    for new, old in zip(twin.parameters(), script.parameters(), strict=True):
        new.detach_().requires_grad_(old.requires_grad)


def _wrapped_name(part: nn.Module) -> str | None:
    if isinstance(part, nn.DataParallel | nn.parallel.DistributedDataParallel):
        is_stock = type(part).forward.__module__.startswith(torch.__name__ + ".")
        return "module" if is_stock else None
    return "_orig_mod" if "_orig_mod" in part._modules else None


def _functions_in(attributes: dict[str, Any]) -> Iterator[tuple[Any, Any, FunctionType]]:
    """Each function among a module's attributes and hooks, with where it is kept."""
    holders: list[Any] = [attributes]
    holders += [value for value in attributes.values() if isinstance(value, dict | list)]
    for holder in holders:
        entries = holder.items() if isinstance(holder, dict) else enumerate(holder)
        for key, value in entries:
            if isinstance(value, FunctionType):
                yield holder, key, value


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """A value that a function has captured, with the copy's parts in place of the original's."""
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
        twin = FunctionType(value.__code__, value.__globals__, None, new_defaults, new_cells)
        twin.__kwdefaults__ = value.__kwdefaults__
        memo[id(value)] = twin
    return memo[id(value)]


def _rebound_cell(cell: CellType, memo: dict[int, Any]) -> CellType:
    if cell == CellType():  # It is empty.
        return cell
    contents = _rebound(cell.cell_contents, memo)
    return cell if contents is cell.cell_contents else CellType(contents)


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
