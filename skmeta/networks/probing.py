"""Trying a module on a few rows, to find how it runs and to refuse one that is unsafe."""

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from .._sharing import lock_of
from .._warnings import warn
from .body import BATCH_NORMS, PREFIX, Body, InputForm
from .copying import copy_module, switch_off_checkpointing
from .runtime import PrivateRandomness
from .stacks import is_customized

_POWER_ITERATIONS = 15  # As many as torch's parametrized spectral norm starts with.


def private_module(module: Any, params: dict[str, Any], seed: int) -> nn.Module:
    """Return a module that a fit may change: a copy of an instance, or a new one of a class."""
    if isinstance(module, nn.Module):
        if params:
            raise ValueError(
                f"module is an instance, so {sorted(params)} could be set only by building it anew "
                "and losing its weights. Pass its class, or drop module_params and module__*."
            )
        built = module
    else:
        with PrivateRandomness(seed):
            built = module(**params)
        if not isinstance(built, nn.Module):
            raise TypeError(f"module must build a torch.nn.Module; got {type(built).__name__}.")
    # One built from a class may hold a network of the caller's too, passed as a parameter.
    built = cast_floats(copy_module(built).cpu(), dtype_of(built))
    switch_off_checkpointing(built)
    for layer in built.modules():
        _start_spectral_norm(layer)
    _track_statistics(built)
    return built.eval()


def cast_floats(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast a module's floats. Unlike ``module.to(dtype)``, this leaves complex buffers complex."""
    return module.double() if dtype == torch.float64 else module.float()


@torch.no_grad()
def _start_spectral_norm(layer: Any) -> None:
    # The hook's vectors start at random, and only passes in training mode would mend them.
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm) and getattr(layer, f"{hook.name}_orig").requires_grad:
            for _ in range(_POWER_ITERATIONS):
                hook.compute_weight(layer, do_power_iteration=True)


def dtype_of(module: nn.Module) -> torch.dtype:
    """Return float64 if any of the module's tensors has it, and else float32."""
    tensors = chain(module.parameters(), module.buffers())
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def _track_statistics(module: nn.Module) -> None:
    # Without running statistics, a query's answer would depend on the other queries.
    for norm in module.modules():
        if isinstance(norm, BATCH_NORMS) and norm.running_mean is None:
            norm.track_running_stats = True
            norm.running_mean = torch.zeros(norm.num_features, dtype=dtype_of(module))
            norm.running_var = torch.ones(norm.num_features, dtype=dtype_of(module))
            norm.num_batches_tracked = torch.tensor(0)


def find_input_form(module: nn.Module, rows: Tensor, channels_last: bool) -> InputForm:
    """Return the first form of the rows that the module runs on, or raise its own first error."""
    errors = []
    for form in _candidate_forms(module, rows, channels_last):
        # A failed call could give lazy layers the wrong size.
        trial = copy_module(module) if _lazy_names(module) else module
        try:
            with torch.no_grad(), PrivateRandomness(0):
                trial(form.apply(rows, dtype_of(module)))
        except Exception as error:
            errors.append(error)
        else:
            return form
    raise errors[0]


def _candidate_forms(module: nn.Module, rows: Tensor, channels_last: bool) -> list[InputForm]:
    """List the forms that the rows could take, with the likeliest first."""
    layouts = ["as is"]
    if rows.ndim == 3:
        layouts.append("add a channel")
    elif rows.ndim == 4:
        layouts.append("channels last")
    if channels_last:
        layouts.reverse()
    has_embedding = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
    are_whole_numbers = not rows.is_floating_point() or bool((rows == rows.round()).all())
    as_integers = [has_embedding, not has_embedding] if are_whole_numbers else [False]
    return [InputForm(integers, layout) for integers, layout in product(as_integers, layouts)]


def _lazy_names(module: nn.Module) -> list[str]:
    tensors = chain(module.named_parameters(), module.named_buffers())
    return [name for name, tensor in tensors if is_lazy(tensor)]


def _size_lazy_layers(module: nn.Module, inputs: Tensor) -> None:
    if any(isinstance(layer, nn.modules.lazy.LazyModuleMixin) for layer in module.modules()):
        module(inputs.clone())
        _track_statistics(module)
    unused = _lazy_names(module)
    if unused:
        raise ValueError(
            f"The module never calls the lazy layers of {unused}, so they have no size. Remove "
            "them, or give them one."
        )


def make_body(module: nn.Module, form: InputForm, rows: Tensor, seed: int) -> tuple[Body, int]:
    """Return the module as a `Body`, and the width of its features.

    A module is refused if it is random, or if a row's features depend on the other rows.
    """
    dtype = dtype_of(module)
    inputs = form.apply(rows, dtype)
    with torch.no_grad(), PrivateRandomness(seed):
        _size_lazy_layers(module, inputs)
        together = module(inputs.clone())
        if not isinstance(together, Tensor) or together.shape[:1] != (len(rows),):
            returned = getattr(together, "shape", type(together).__name__)
            raise ValueError(
                f"The module must return one tensor of features with a row for each of the "
                f"{len(rows)} rows; it returned {returned}. Wrap it in a module that does."
            )
        again, alone = module(inputs.clone()), module(inputs[:1].clone())
    if not _are_close(together, again):
        raise ValueError(
            "The module is random even in eval mode, so its predictions cannot be certified. Make "
            "its noise depend on self.training."
        )
    if not _are_close(together[0].flatten(), alone.flatten()):
        raise ValueError(
            "The module gives a row other features alone than among others, so queries would leak "
            "into each other. Use BatchNorm or per-row layers, and batch_first=True for sequences."
        )
    body = Body(module, form, dtype)
    if body.stack and body.names and not _stack_agrees(body, rows, together):
        body.stack = None
    return body, together[0].numel()


def _stack_agrees(body: Body, rows: Tensor, features: Tensor) -> bool:
    """Return whether the fast path gives the same features as the module itself."""
    try:
        with torch.no_grad():
            fast_features = body.shared(body.initial_shared_weights(), body.encode(rows))
            return _are_close(fast_features, features.reshape(len(rows), -1))
    except RuntimeError:  # The fast path does not take this shape.
        return False


def choose_task_strategy(body: Body, rows: Tensor, order: int) -> None:
    """Pick the fastest way to run tasks under their own weights, with ``order`` derivatives."""
    layers = list(body.module.modules())
    if body.stack and _can_differentiate(body, rows, order):
        return
    body.stack = None
    needs_loop = body.is_recurrent or any(isinstance(layer, nn.EmbeddingBag) for layer in layers)
    has_attention = any(isinstance(layer, nn.MultiheadAttention) for layer in layers)
    # A CPU may pick a kernel that has a second derivative where a GPU picks one without.
    if order > 1 and "scaled_dot_product_attention" in _functions_called(body, rows):
        has_attention = True
    loop_options = [True] if needs_loop else [False, True]
    kernel_options = [True] if has_attention else [False, True]
    failure: Exception | None = None
    for loop, plain_kernels in product(loop_options, kernel_options):
        body.loop = loop
        body.plain_kernels = plain_kernels
        try:
            _differentiate(body, rows, order)
        except Exception as error:
            failure = error
        else:
            return
    assert failure is not None
    if order < 2:
        raise failure
    raise ValueError(
        f"The module has no second derivative ({failure}). Pass first_order=True, or "
        "adapt_params='head'."
    ) from failure


def _can_differentiate(body: Body, rows: Tensor, order: int) -> bool:
    try:
        _differentiate(body, rows, order)
    except Exception:  # The general paths will meet it again, and explain it.
        return False
    return True


def _differentiate(body: Body, rows: Tensor, order: int) -> None:
    """Run two tasks under their own weights, and take ``order`` derivatives. This may raise."""
    weights = {n: torch.stack([w, w]).requires_grad_() for n, w in body.initial_weights().items()}
    inputs = body.encode(rows[:2])
    result = body.per_task(weights, torch.stack([inputs, inputs])).square().sum()
    for remaining in reversed(range(order)):
        if not result.requires_grad:
            return
        leaves = list(weights.values())
        if remaining == 0:  # Unlike `grad`, this visits the nodes that only raise.
            result.backward()
            return
        slopes = torch.autograd.grad(result, leaves, create_graph=True, materialize_grads=True)
        result = torch.stack([slope.square().sum() for slope in slopes]).sum()


_DEPENDS_ON_MODE = re.compile(r"aten::(\w*dropout|batch_norm)")


def check_module(given: Any, body: Body, rows: Tensor) -> None:
    """Check that the body would train, and that it answers like the user's module.

    ``given`` is the user's instance or class. Stored models are not put through this.
    """
    _refuse_untrainable(body)
    if not all(_is_stock(layer) for layer in body.modules()):
        _check_gradients(body, rows)
    if isinstance(given, nn.Module) and not all(_is_stock(layer) for layer in given.modules()):
        _check_copy(given, body, rows)


def _functions_called(body: Body, rows: Tensor) -> set[str]:
    """Return the names of the torch functions that the module calls."""
    weights = body.initial_shared_weights()
    with torch.no_grad(), _CallRecorder() as recorder:
        body.shared(weights, body.encode(rows))
    return recorder.names


def _are_close(a: Tensor, b: Tensor) -> bool:
    a, b = a.double().nan_to_num(), b.double().nan_to_num()
    return a.shape == b.shape and bool((a - b).abs().max() <= 1e-3 * a.abs().max() + 1e-6)


def _is_stock(layer: nn.Module) -> bool:
    """Return whether a layer is torch's or skmeta's own, with no hooks added."""
    homes = ("torch.nn.modules.", f"{__package__}.")
    return type(layer).__module__.startswith(homes) and not is_customized(layer)


def _refuse_untrainable(body: Body) -> None:
    for name, value in body.trainable().items():
        if value.is_complex() or value.is_sparse:
            raise ValueError(
                f"The parameter {name.removeprefix(PREFIX)!r} is complex or sparse, but trained "
                "weights must be dense and real. Keep its parts as real parameters, or freeze it."
            )
    for name, layer in body.module.named_modules(prefix=PREFIX.rstrip(".")):
        if not isinstance(layer, torch.jit.ScriptModule):
            continue
        is_trained = any(trained.startswith(f"{name}.") for trained in body.names)
        if is_trained and _DEPENDS_ON_MODE.search(str(getattr(layer, "inlined_graph", ""))):
            raise ValueError(
                f"The TorchScript in {name!r} has dropout or batch norm, which cannot be trained "
                "from outside it. Pass the module that was scripted or traced, or freeze it."
            )


def _check_copy(original: nn.Module, body: Body, rows: Tensor) -> None:
    """Check that a copy of the user's module gives the same features as the module itself."""
    tensors = [*chain(original.parameters(), original.buffers())]
    is_distributed = any(
        isinstance(layer, nn.parallel.DistributedDataParallel) for layer in original.modules()
    )
    # Calling the original would wait for other processes, or size the user's lazy layers.
    if is_distributed or any(map(is_lazy, tensors)):
        return
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), rows.float())
    inputs = body.form.apply(rows, like.dtype).to(like.device)
    with lock_of(copy_module), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        duplicate = copy_module(original).eval()
        with _left_as_found(original), PrivateRandomness(0):
            original.eval()
            of_copy = duplicate(inputs.clone())
            of_original = original(inputs.clone())
    if not _are_close(of_original.cpu(), of_copy.cpu()):
        raise ValueError(
            "A copy of the module gives other features than the module itself, and fit trains a "
            "copy. Look for a __deepcopy__ or __getstate__ that leaves something out, or a hook "
            "on a parallel or compiled wrapper."
        )


def _check_gradients(body: Body, rows: Tensor) -> None:
    """Refuse a module that uses weights which would not train, and warn if none would."""
    weights = {name: value[None].requires_grad_() for name, value in body.initial_weights().items()}
    with torch.enable_grad(), _StrayWeightGuard(body), _left_as_found(body):
        inputs = body.encoder(body.form.apply(rows, body.dtype).clone())
        features = body.shared(weights, inputs.clone())
        with body.in_training(0):
            body.shared(weights, inputs.clone())
    if weights and not features.requires_grad:
        warn(
            "No gradient reaches the module's parameters, so only the head will train. Look for "
            "no_grad or detach in its forward, or freeze it with requires_grad_(False)."
        )


@contextmanager
def _left_as_found(module: nn.Module) -> Iterator[None]:
    """Undo what a pass does to modes, attributes and buffers."""
    layers: list[Any] = list(module.modules())
    snapshots = [
        (layer.training, vars(layer).copy(), dict(layer._buffers.items())) for layer in layers
    ]
    try:
        for layer in layers:
            for name, buffer in layer.named_buffers(recurse=False):
                layer._buffers[name] = buffer.clone()
        yield
    finally:
        for layer, (mode, attributes, buffers) in zip(layers, snapshots, strict=True):
            for name in vars(layer).keys() - attributes.keys():
                del vars(layer)[name]
            vars(layer).update(attributes)
            layer.training = mode
            for name, buffer in buffers.items():
                layer._buffers[name] = buffer


class _CallRecorder(TorchFunctionMode):
    """Records the name of every torch function that is called."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.names.add(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


class _StrayWeightGuard(TorchFunctionMode):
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
