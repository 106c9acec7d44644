"""Any module as a pure function of its weights and one row, for one task or many at once."""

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

from .copying import picklable, unwrapped
from .runtime import PrivateRandomness
from .stacks import Stack, is_customized

# Each tensor has a leading task axis, of length 1 where all tasks share the value.
Weights = dict[str, Tensor]
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
PREFIX = "module."

# The choice of kernels is global to the process.
_KERNEL_LOCK = threading.RLock()


@dataclass(frozen=True)
class InputForm:
    """How a module wants its rows."""

    integers: bool = False
    layout: str = "as is"  # Or "channels last", or "add a channel".

    def apply(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if self.integers and rows.is_floating_point() and bool((rows != rows.round()).any()):
            raise ValueError("The module takes integer tokens, but the rows hold fractions.")
        rows = rows.to(torch.int64 if self.integers else dtype)
        if self.layout == "channels last":
            return rows.permute(0, 2, 3, 1).contiguous()
        return rows.unsqueeze(1) if self.layout == "add a channel" else rows


class Body(nn.Module):
    """Owns a module. Its trainable weights are passed in at each call, never read from it."""

    def __init__(self, module: nn.Module, form: InputForm, dtype: torch.dtype) -> None:
        super().__init__()
        self.form, self.dtype = form, dtype
        self.names = [PREFIX + name for name, p in module.named_parameters() if p.requires_grad]
        self.encoder, self.module = _split_off_frozen(module)
        self._live = [name for name, part in self.module.named_modules() if _may_train(part)]
        self._has_live_norms = any(_keeps_statistics(part) for part in self._live_parts())
        self.has_encoder = any(True for _ in self.encoder.parameters())
        self.stack = Stack.of(self.module, self.trainable())
        self.loop = False  # Run tasks one by one, for what vmap cannot.
        self.plain_kernels = False  # Fused ones have no second derivative.
        self.is_recurrent = any(isinstance(part, nn.RNNBase) for part in self.module.modules())
        self._training_seed: int | None = None
        self._slots: WeightSlots | None = None
        self._lock = threading.RLock()  # Calls swap the module's weights in place.
        self.requires_grad_(False).eval()

    def __getstate__(self) -> Any:
        with self._lock:
            state = {k: value for k, value in vars(self).items() if k not in ("_lock", "_slots")}
            return picklable(state, self.encoder, self.module)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__({**unwrapped(state), "_lock": threading.RLock(), "_slots": None})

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
        return self._has_live_norms and self._training_seed is not None

    def trainable(self) -> dict[str, Tensor]:
        """The module's own tensors, for which each call brings stand-ins."""
        own = dict(self.named_parameters(remove_duplicate=False))
        return {name: own[name] for name in self.names}

    def initial_weights(self) -> dict[str, Tensor]:
        return {name: value.detach() for name, value in self.trainable().items()}

    def encode(self, rows: Tensor) -> Tensor:
        """The part that never changes: the input's form, and leading frozen layers."""
        with torch.no_grad():
            return self.encoder(self.form.apply(rows, self.dtype))

    def shared(self, weights: Weights, rows: Tensor) -> Tensor:
        """Features (rows, width) of encoded rows, under weights that all tasks share."""
        if not self.names:
            return rows.reshape(len(rows), -1).to(self.dtype)
        if self.stack and (self._training_seed is None or self.stack.ignores_mode):
            return self.stack(weights, rows.unsqueeze(0)).squeeze(0)
        own = {name: weights[name].squeeze(0) for name in self.names}
        if self._training_seed is None:
            return self._call(own, rows)
        for part in self._live_parts():
            part.training = len(rows) > 1 or not isinstance(part, BATCH_NORMS)
        self._training_seed += 1
        try:
            with PrivateRandomness(self._training_seed, rows.device):
                return self._call(own, rows)
        finally:
            self.module.eval()

    def with_inputs_of(
        self, layers: Sequence[str], weights: Weights, rows: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """As `shared` outside training, and what each named layer was first called with."""
        inputs: dict[str, Tensor] = {}
        thread = threading.get_ident()  # The stack calls layers without the lock.

        def keep(name: str, _: nn.Module, arguments: tuple[Any, ...]) -> None:
            if arguments and name not in inputs and threading.get_ident() == thread:
                inputs[name] = arguments[0].clone()  # A later layer may work in place.

        with self._lock, ExitStack() as hooks:
            for name in layers:
                layer = self.module.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(partial(keep, name)))
            return self._call({n: weights[n].squeeze(0) for n in self.names}, rows), inputs

    def per_task(self, weights: Weights, rows: Tensor) -> Tensor:
        """Features (tasks, rows, width) of encoded rows, each task under its own weights."""
        if self.stack:
            return self.stack(weights, rows)
        own = {name: weights[name] for name in self.names}
        if self.loop:
            columns = [value.expand(len(rows), *value.shape[1:]).unbind() for value in own.values()]
            tasks = zip(rows, *columns, strict=True)
            return torch.stack([self._call(dict(zip(own, w, strict=True)), x) for x, *w in tasks])
        axes = {name: 0 if len(value) > 1 else None for name, value in own.items()}
        own = {name: value if len(value) > 1 else value[0] for name, value in own.items()}
        # Only the forward pass is vmapped: `vmap(grad(...))` gets second derivatives of
        # normalisation layers wrong.
        return vmap(self._call, in_dims=(axes, 0))(own, rows)

    def _call(self, own: dict[str, Tensor], rows: Tensor) -> Tensor:
        # cuDNN's recurrent layers have no derivative in eval mode, and never a second one.
        is_plain = self.plain_kernels or (self.is_recurrent and rows.is_cuda)
        with self._lock, _plain_kernels(rows.is_cuda) if is_plain else nullcontext():
            self._slots = self._slots or WeightSlots(self.module, PREFIX, self.names)
            with self._slots.holding(own):
                features = self.module(rows)
        return features.reshape(len(rows), -1).to(self.dtype)

    def _live_parts(self) -> list[nn.Module]:
        parts = dict(self.module.named_modules())
        return [parts[name] for name in self._live]


@contextmanager
def _plain_kernels(on_gpu: bool) -> Iterator[None]:
    # Any function mode turns off the fused transformer layer, which has no derivative at all.
    no_cudnn = _without_cudnn() if on_gpu else nullcontext()
    with _KERNEL_LOCK, sdpa_kernel(SDPBackend.MATH), no_cudnn, BaseTorchFunctionMode():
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


def _keeps_statistics(part: nn.Module) -> bool:
    """Whether a pass in training mode updates buffers that evaluation relies on."""
    has_hook = any(isinstance(hook, SpectralNorm) for hook in part._forward_pre_hooks.values())
    return has_hook or isinstance(part, (*BATCH_NORMS, nn.utils.parametrizations._SpectralNorm))


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _may_train(part: nn.Module) -> bool:
    # These draw their dropout masks deep inside torch, from the global generator.
    hidden_noise = (nn.MultiheadAttention, nn.RNNBase, nn.AlphaDropout, nn.FeatureAlphaDropout)
    if isinstance(part, (*hidden_noise, nn.RReLU, torch.jit.ScriptModule)):
        return False
    has_weights = any(True for _ in part.parameters())
    return not (has_weights and _is_frozen(part))


def _split_off_frozen(module: nn.Module) -> tuple[nn.Module, nn.Module]:
    if _is_frozen(module):
        return module, nn.Identity()
    if type(module) is not nn.Sequential or is_customized(module):
        return nn.Identity(), module
    first_live = next(i for i, layer in enumerate(module) if not _is_frozen(layer))
    frozen = [i for i in range(first_live) if any(True for _ in module[i].parameters())]
    if not frozen:
        return nn.Identity(), module
    return module[: frozen[-1] + 1], module[frozen[-1] + 1 :]


class WeightSlots:
    """Every place where a module keeps one of the named parameters.

    Unlike `functional_call`, this visits a layer once however many names it has.
    """

    def __init__(self, module: nn.Module, prefix: str, names: list[str]) -> None:
        name_of = {id(value): prefix + name for name, value in module.named_parameters()}
        wanted = set(names)
        parts = list(module.modules())
        self._slots: list[tuple[Any, str, str]] = [
            (part._parameters, key, name_of[id(value)])
            for part in parts
            for key, value in part._parameters.items()
            if name_of.get(id(value)) in wanted
        ]
        self._attributes = [vars(part) for part in parts if _may_keep_tensors(part)]
        self._has_script = any(isinstance(part, torch.jit.ScriptModule) for part in parts)

    @contextmanager
    def holding(self, weights: dict[str, Tensor]) -> Iterator[None]:
        own = [parameters[key] for parameters, key, _ in self._slots]
        snapshots = [attributes.copy() for attributes in self._attributes]
        try:
            for parameters, key, name in self._slots:
                parameters[key] = weights[name]
            # TorchScript would specialise to its first calls, which differ from later ones.
            with torch.jit.optimized_execution(False) if self._has_script else nullcontext():
                yield
        finally:
            for (parameters, key, _), value in zip(self._slots, own, strict=True):
                parameters[key] = value
            for attributes, snapshot in zip(self._attributes, snapshots, strict=True):
                _forget_new_tensors(attributes, snapshot)


def _may_keep_tensors(part: nn.Module) -> bool:
    return is_customized(part) or not type(part).__module__.startswith("torch.")


def _forget_new_tensors(attributes: dict[str, Any], snapshot: dict[str, Any]) -> None:
    # Such as the weight that `weight_norm` computes. It holds a graph, and cannot be copied.
    for key, value in attributes.items():
        if isinstance(value, Tensor) and value is not snapshot.get(key):
            attributes.clear()
            attributes.update(snapshot)
            return
