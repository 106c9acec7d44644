"""Running any module as a pure function of its weights, for one task or for many at once."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.overrides import BaseTorchFunctionMode

from .._sharing import lock_of
from .copying import picklable, unwrapped
from .runtime import PrivateRandomness
from .stacks import Stack, is_customized

# Each tensor has a leading task axis, of length 1 where all tasks share the value.
Weights = dict[str, Tensor]
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
PREFIX = "module."  # Starts the name of each of the body's weights.


@dataclass(frozen=True)
class InputForm:
    """The dtype and the order of axes in which a module takes its rows."""

    integers: bool = False
    layout: str = "as is"  # Or "channels last", or "add a channel".

    def apply(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the rows in this form. ``dtype`` is that of the module's floats."""
        if self.integers and rows.is_floating_point() and bool((rows != rows.round()).any()):
            raise ValueError("The module takes integer tokens, but the rows hold fractions.")
        rows = rows.to(torch.int64 if self.integers else dtype)
        if self.layout == "channels last":
            return rows.permute(0, 2, 3, 1).contiguous()
        return rows.unsqueeze(1) if self.layout == "add a channel" else rows


class Body(nn.Module):
    """A Body owns a module, and runs it under trainable weights that are passed in at each call.

    Leading frozen layers are kept apart as ``encoder``, so that a row passes them only once.
    ``names`` lists the trainable weights, whose values are never read from the module itself.
    """

    def __init__(self, module: nn.Module, form: InputForm, dtype: torch.dtype) -> None:
        super().__init__()
        self.form = form
        self.dtype = dtype
        self.names = [PREFIX + name for name, p in module.named_parameters() if p.requires_grad]
        self.encoder, self.module = _split_off_frozen(module)
        self._training_layer_names = [
            name for name, layer in self.module.named_modules() if _may_enter_training_mode(layer)
        ]
        self._has_running_statistics = any(map(_keeps_statistics, self._training_layers()))
        self.has_encoder = _has_weights(self.encoder)
        self.stack = Stack.of(self.module, self.trainable())  # The fast path, if there is one.
        self.loop = False  # Whether to run tasks one by one, because vmap cannot run the module.
        self.plain_kernels = False  # Whether to avoid fused ones, which have no second derivative.
        self.is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in self.module.modules())
        self._training_seed: int | None = None
        self._slots: _WeightSlots | None = None
        self.requires_grad_(False).eval()

    def __getstate__(self) -> Any:
        with lock_of(self):
            state = {k: value for k, value in vars(self).items() if k != "_slots"}
            return picklable(state, self.encoder, self.module)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__({**unwrapped(state), "_slots": None})

    def train(self, mode: bool = True) -> "Body":
        """Stay in evaluation mode, where rows do not mix. Only `in_training` leaves it."""
        return super().train(False)

    @contextmanager
    def in_training(self, seed: int) -> Iterator[None]:
        """Let `shared` use dropout, augmentation and batch statistics."""
        self._training_seed = seed
        try:
            yield
        finally:
            self._training_seed = None

    @property
    def updates_norms(self) -> bool:
        """Whether a call to `shared` would update running statistics, such as a batch norm's."""
        return self._has_running_statistics and self._training_seed is not None

    def trainable(self) -> dict[str, Tensor]:
        """Return the module's own trainable tensors, which each call swaps for other weights."""
        parameters = dict(self.named_parameters(remove_duplicate=False))
        return {name: parameters[name] for name in self.names}

    def initial_weights(self) -> dict[str, Tensor]:
        """Return the trainable weights that the module came with."""
        return {name: value.detach() for name, value in self.trainable().items()}

    def initial_shared_weights(self) -> Weights:
        """Return the initial weights with a task axis of length 1, as `shared` takes them."""
        return {name: value[None] for name, value in self.initial_weights().items()}

    def encode(self, rows: Tensor) -> Tensor:
        """Send rows through what never changes: the input's form, and leading frozen layers."""
        with torch.no_grad():
            return self.encoder(self.form.apply(rows, self.dtype))

    def shared(self, weights: Weights, rows: Tensor) -> Tensor:
        """Return the features (rows, width) of encoded rows, under weights that all tasks share."""
        if not self.names:
            return rows.reshape(len(rows), -1).to(self.dtype)
        if self.stack and (self._training_seed is None or self.stack.ignores_mode):
            return self.stack(weights, rows.unsqueeze(0)).squeeze(0)
        parameters = {name: weights[name].squeeze(0) for name in self.names}
        if self._training_seed is None:
            return self._call(parameters, rows)
        return self._call_in_training_mode(parameters, rows)

    def _call_in_training_mode(self, parameters: dict[str, Tensor], rows: Tensor) -> Tensor:
        assert self._training_seed is not None
        for layer in self._training_layers():
            # A single row has no batch statistics.
            layer.training = len(rows) > 1 or not isinstance(layer, BATCH_NORMS)
        self._training_seed += 1
        try:
            with PrivateRandomness(self._training_seed, rows.device):
                return self._call(parameters, rows)
        finally:
            self.module.eval()

    def with_inputs_of(
        self, layers: Sequence[str], weights: Weights, rows: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the features, as `shared` does outside training, and each named layer's input.

        A layer that is called several times gives its first input.
        """
        inputs: dict[str, Tensor] = {}
        thread = threading.get_ident()  # The stack calls layers without the lock.

        def keep(name: str, _: nn.Module, arguments: tuple[Any, ...]) -> None:
            if arguments and name not in inputs and threading.get_ident() == thread:
                inputs[name] = arguments[0].clone()  # A later layer may work in place.

        with lock_of(self), ExitStack() as hooks:
            for name in layers:
                layer = self.module.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(partial(keep, name)))
            return self._call({n: weights[n].squeeze(0) for n in self.names}, rows), inputs

    def per_task(self, weights: Weights, rows: Tensor) -> Tensor:
        """Return the features (tasks, rows, width) of encoded rows, each task under its weights."""
        if self.stack:
            return self.stack(weights, rows)
        weights = {name: weights[name] for name in self.names}
        if self.loop:
            return self._per_task_in_loop(weights, rows)
        task_axes = {name: 0 if len(value) > 1 else None for name, value in weights.items()}
        parameters = {
            name: value if len(value) > 1 else value[0] for name, value in weights.items()
        }
        # Only the forward pass is vmapped: `vmap(grad(...))` gets second derivatives of
        # normalisation layers wrong.
        return vmap(self._call, in_dims=(task_axes, 0))(parameters, rows)

    def _per_task_in_loop(self, weights: Weights, rows: Tensor) -> Tensor:
        by_task = {
            name: value.expand(len(rows), *value.shape[1:]).unbind()
            for name, value in weights.items()
        }
        features = []
        for task, task_rows in enumerate(rows):
            parameters = {name: values[task] for name, values in by_task.items()}
            features.append(self._call(parameters, task_rows))
        return torch.stack(features)

    def _call(self, parameters: dict[str, Tensor], rows: Tensor) -> Tensor:
        """Run the module on one task's rows, under parameters that have no task axis."""
        # cuDNN's recurrent layers have no derivative in eval mode, and never a second one.
        is_plain = self.plain_kernels or (self.is_recurrent and rows.is_cuda)
        kernels = _plain_kernels(rows.is_cuda) if is_plain else nullcontext()
        with lock_of(self), kernels:  # Calls swap the module's weights in place.
            if self._slots is None:
                self._slots = _WeightSlots(self.module, self.names)
            with self._slots.holding(parameters):
                features = self.module(rows)
        return features.reshape(len(rows), -1).to(self.dtype)

    def _training_layers(self) -> list[nn.Module]:
        layers = dict(self.module.named_modules())
        return [layers[name] for name in self._training_layer_names]


@contextmanager
def _plain_kernels(on_gpu: bool) -> Iterator[None]:
    """Make torch use unfused kernels, which can be differentiated twice."""
    # Any function mode turns off the fused transformer layer, which has no derivative at all.
    no_cudnn = _without_cudnn() if on_gpu else nullcontext()
    # The choice of kernels is global to the process, hence the lock.
    with lock_of(_plain_kernels), sdpa_kernel(SDPBackend.MATH), no_cudnn, BaseTorchFunctionMode():
        yield


@contextmanager
def _without_cudnn() -> Iterator[None]:
    # `cudnn.flags` would reset the caller's other flags, and raises once `fp32_precision` is set.
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _keeps_statistics(layer: nn.Module) -> bool:
    """Return whether a pass in training mode updates buffers that evaluation relies on."""
    has_hook = any(isinstance(hook, SpectralNorm) for hook in layer._forward_pre_hooks.values())
    return has_hook or isinstance(layer, (*BATCH_NORMS, nn.utils.parametrizations._SpectralNorm))


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _may_enter_training_mode(layer: nn.Module) -> bool:
    # These draw their dropout masks deep inside torch, from the global generator.
    hidden_noise = (nn.MultiheadAttention, nn.RNNBase, nn.AlphaDropout, nn.FeatureAlphaDropout)
    if isinstance(layer, (*hidden_noise, nn.RReLU, torch.jit.ScriptModule)):
        return False
    return not (_has_weights(layer) and _is_frozen(layer))


def _split_off_frozen(module: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Return a module's leading frozen layers, and the rest. Either may be the identity."""
    if _is_frozen(module):
        return module, nn.Identity()
    if type(module) is not nn.Sequential or is_customized(module):
        return nn.Identity(), module
    first_trainable = next(i for i, layer in enumerate(module) if not _is_frozen(layer))
    frozen = [i for i in range(first_trainable) if _has_weights(module[i])]
    if not frozen:
        return nn.Identity(), module
    return module[: frozen[-1] + 1], module[frozen[-1] + 1 :]


class _WeightSlots:
    """The places where a module keeps the named parameters, so that they can be swapped.

    Unlike `functional_call`, this visits a layer once however many names it has.
    """

    def __init__(self, module: nn.Module, names: list[str]) -> None:
        name_of = {id(value): PREFIX + name for name, value in module.named_parameters()}
        wanted = set(names)
        layers = list(module.modules())
        # A slot is a layer's dict of parameters, a key in it, and the name of that weight.
        self._slots: list[tuple[Any, str, str]] = []
        for layer in layers:
            for key, value in layer._parameters.items():
                if name_of.get(id(value)) in wanted:
                    self._slots.append((layer._parameters, key, name_of[id(value)]))
        self._attributes = [vars(layer) for layer in layers if _may_keep_tensors(layer)]
        self._has_script = any(isinstance(layer, torch.jit.ScriptModule) for layer in layers)

    @contextmanager
    def holding(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """Put these weights into the module, and afterwards leave no trace of them in it."""
        originals = [parameters[key] for parameters, key, _ in self._slots]
        snapshots = [attributes.copy() for attributes in self._attributes]
        try:
            for parameters, key, name in self._slots:
                parameters[key] = weights[name]
            # TorchScript would specialise to its first calls, which differ from later ones.
            with torch.jit.optimized_execution(False) if self._has_script else nullcontext():
                yield
        finally:
            for (parameters, key, _), original in zip(self._slots, originals, strict=True):
                parameters[key] = original
            for attributes, snapshot in zip(self._attributes, snapshots, strict=True):
                _forget_new_tensors(attributes, snapshot)


def _may_keep_tensors(layer: nn.Module) -> bool:
    return is_customized(layer) or not type(layer).__module__.startswith("torch.")


def _forget_new_tensors(attributes: dict[str, Any], snapshot: dict[str, Any]) -> None:
    """Restore a layer's attributes if a pass has left a new tensor among them.

    The weight that `weight_norm` computes is one. It holds a graph, and cannot be copied.
    """
    for key, value in attributes.items():
        if isinstance(value, Tensor) and value is not snapshot.get(key):
            attributes.clear()
            attributes.update(snapshot)
            return
