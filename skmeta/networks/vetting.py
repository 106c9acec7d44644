"""Proving, before a fit, that our copy of a module answers like it, and that it would train."""

import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from .body import PREFIX, Body
from .copying import ORIGINAL_LOCK, copy_module
from .runtime import PrivateRandomness
from .stacks import is_customized

_DEPENDS_ON_MODE = re.compile(r"aten::(\w*dropout|batch_norm)")


def check_module(given: Any, body: Body, rows: Tensor) -> None:
    """``given`` is the caller's instance or class. Stored models are not put through this."""
    _refuse_untrainable(body)
    if not all(_is_stock(part) for part in body.modules()):
        _check_gradients(body, rows)
    if isinstance(given, nn.Module) and not all(_is_stock(part) for part in given.modules()):
        _check_copy(given, body, rows)


def operations_of(body: Body, rows: Tensor) -> set[str]:
    """The names of the torch functions that the module calls."""
    weights = {name: value[None] for name, value in body.initial_weights().items()}
    with torch.no_grad(), _Operations() as seen:
        body.shared(weights, body.encode(rows))
    return seen.names


def are_close(a: Tensor, b: Tensor) -> bool:
    a, b = a.double().nan_to_num(), b.double().nan_to_num()
    return a.shape == b.shape and bool((a - b).abs().max() <= 1e-3 * a.abs().max() + 1e-6)


def _is_stock(part: nn.Module) -> bool:
    homes = ("torch.nn.modules.", f"{__package__}.")
    return type(part).__module__.startswith(homes) and not is_customized(part)


def _refuse_untrainable(body: Body) -> None:
    for name, value in body.trainable().items():
        if value.is_complex() or value.is_sparse:
            raise ValueError(
                f"The parameter {name.removeprefix(PREFIX)!r} is complex or sparse, but trained "
                "weights must be dense and real. Keep its parts as real parameters, or freeze it."
            )
    for name, part in body.module.named_modules(prefix=PREFIX.rstrip(".")):
        if not isinstance(part, torch.jit.ScriptModule):
            continue
        is_trained = any(trained.startswith(f"{name}.") for trained in body.names)
        if is_trained and _DEPENDS_ON_MODE.search(str(getattr(part, "inlined_graph", ""))):
            raise ValueError(
                f"The TorchScript in {name!r} has dropout or batch norm, which cannot be trained "
                "from outside it. Pass the module that was scripted or traced, or freeze it."
            )


def _check_copy(original: nn.Module, body: Body, rows: Tensor) -> None:
    tensors = [*chain(original.parameters(), original.buffers())]
    # Calling these would size the caller's layers, or wait for other processes.
    if any(map(is_lazy, tensors)) or any(
        isinstance(part, nn.parallel.DistributedDataParallel) for part in original.modules()
    ):
        return
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), rows.float())
    inputs = body.form.apply(rows, like.dtype).to(like.device)
    with ORIGINAL_LOCK, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        twin = copy_module(original).eval()
        with _left_as_found(original), PrivateRandomness(0):
            original.eval()
            found = twin(inputs.clone())
            expected = original(inputs.clone())
    if not are_close(expected.cpu(), found.cpu()):
        raise ValueError(
            "A copy of the module gives other features than the module itself, and fit trains a "
            "copy. Look for a __deepcopy__ or __getstate__ that leaves something out, or a hook "
            "on a parallel or compiled wrapper."
        )


def _check_gradients(body: Body, rows: Tensor) -> None:
    weights = {name: value[None].requires_grad_() for name, value in body.initial_weights().items()}
    with torch.enable_grad(), _StrayWeights(body), _left_as_found(body):
        inputs = body.encoder(body.form.apply(rows, body.dtype).clone())
        features = body.shared(weights, inputs.clone())
        with body.in_training(0):
            body.shared(weights, inputs.clone())
    if weights and not features.requires_grad:
        warnings.warn(
            "No gradient reaches the module's parameters, so only the head will train. Look for "
            "no_grad or detach in its forward, or freeze it with requires_grad_(False).",
            stacklevel=2,
        )


@contextmanager
def _left_as_found(module: nn.Module) -> Iterator[None]:
    """Undo what a pass does to modes, attributes and buffers."""
    parts: list[Any] = list(module.modules())
    found = [(part.training, vars(part).copy(), dict(part._buffers.items())) for part in parts]
    try:
        for part in parts:
            for name, buffer in part.named_buffers(recurse=False):
                part._buffers[name] = buffer.clone()
        yield
    finally:
        for part, (mode, attributes, buffers) in zip(parts, found, strict=True):
            for name in vars(part).keys() - attributes.keys():
                del vars(part)[name]
            vars(part).update(attributes)
            part.training = mode
            for name, buffer in buffers.items():
                part._buffers[name] = buffer


class _Operations(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.names.add(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


class _StrayWeights(TorchFunctionMode):
    """Refuses any use of weights that training would not reach."""

    def __init__(self, body: Body) -> None:
        super().__init__()
        self._replaced = {id(value): name for name, value in body.trainable().items()}

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(True for _ in _tensors_in([result])):  # Reading a shape or a dtype uses no weight.
            for tensor in _tensors_in([*args, *(kwargs or {}).values()]):
                self._check(tensor)
        return result

    def _check(self, tensor: Tensor) -> None:
        if id(tensor) in self._replaced:
            name = self._replaced[id(tensor)].removeprefix(PREFIX)
            raise ValueError(
                f"The module reads {name!r} through a reference of its own, such as a plain list "
                "or a closure, so that use would never train. Read it from its layer in forward."
            )
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"The module uses a trainable parameter of shape {tuple(tensor.shape)} that is not "
                "among its copy's parameters(), so it would never train. A closure, a global or a "
                "plain list may hold it. Make its layer an attribute or part of an nn.ModuleList, "
                "or freeze it with requires_grad_(False)."
            )
        if tensor.requires_grad and _is_inside_checkpoint():
            raise ValueError(
                "The module uses gradient checkpointing (torch.utils.checkpoint), which would run "
                "its layers again without the weights that are being trained. Call the layers "
                "directly. To save memory, lower batch_size or pass first_order=True."
            )


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _is_inside_checkpoint() -> bool:
    frames = traceback.walk_stack(None)
    return any(frame.f_globals is vars(checkpoint) for frame, _ in frames)
