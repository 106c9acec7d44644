"""Running torch without touching, or depending on, the caller's global state."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._sharing import cached_property, lock_of
from .threads import limited_threads

_MOST_NOISE_FROM_HOST = 2**16


class SeedUse(IntEnum):
    """The independent uses of one seed. Saved models rely on these numbers."""

    SPLIT = 1
    INIT = 2
    PRIOR = 3
    POSTERIOR = 4
    FINAL_DRAW = 5
    MONTE_CARLO = 6
    LEARNER = 7
    MEMORY = 8
    KEPT_ROWS = 20


def derive_seed(*keys: int) -> int:
    """Return a seed that depends on all of the keys, and on their order."""
    # The count tells (a, b) from (a, b, 0), which SeedSequence would not.
    entropy = [len(keys), *map(int, keys)]
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> np.uint64(1))


def normal(seed: int, *shape: int, like: Tensor) -> Tensor:
    """Return standard normal noise that is the same on every device.

    Its first rows do not depend on how many rows follow.
    """
    dtype = np.float64 if like.dtype == torch.float64 else np.float32
    noise = np.random.default_rng(seed).standard_normal(shape, dtype=dtype)
    return torch.from_numpy(noise).to(like.device)


def training_noise(seed: int, *shape: int, like: Tensor) -> Tensor:
    """Return standard normal noise for training only, never for what a model answers.

    Unlike in `normal`, a GPU draws large amounts itself, so the values depend on the device.
    """
    if like.device.type == "cpu" or math.prod(shape) <= _MOST_NOISE_FROM_HOST:
        return normal(seed, *shape, like=like)
    return like.new_empty(shape).normal_(generator=torch.Generator(like.device).manual_seed(seed))


@contextmanager
def torch_settings(device: torch.device | None = None, is_small: bool = True) -> Iterator[None]:
    """Set torch up for our work in this thread, and restore it after. All calls of torch need it.

    Gradients are on, as adapting needs them even if the caller has switched them off. Small work
    gets one thread. Work on a ``device`` has full precision.
    """
    precision = nullcontext() if device is None else full_precision(device)
    with torch.inference_mode(False), torch.enable_grad(), limited_threads(is_small), precision:
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off TF32, which keeps three digits: certified losses must hold on any device."""
    if device.type == "cpu":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    backends: list[Any] = [cudnn.conv, torch.backends.cuda.matmul]
    with lock_of(full_precision):  # The setting is global to the process.
        before = [backend.fp32_precision for backend in backends]
        try:
            for backend in backends:
                backend.fp32_precision = "ieee"
            yield
        finally:
            for backend, precision in zip(backends, before, strict=True):
                backend.fp32_precision = precision


def to_host(tensors: list[Tensor]) -> list[Tensor]:
    """Move tensors to the CPU in one transfer, since each makes the host wait for the device."""
    if not tensors or tensors[0].is_cpu:
        return tensors
    flat = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def resolve_device(device: Any) -> torch.device:
    """Return the device that a ``device`` parameter stands for, with the number of its GPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", gpu_of_this_process())
    return device


def fitting_device(device: Any, needs_float64: bool) -> torch.device:
    """Return the device to fit on, or raise if it is absent or lacks the precision needed."""
    device = resolve_device(device)
    if not is_available(device):
        raise ValueError(f"device asks for a GPU, but there is no {device}. Use 'cpu' or 'auto'.")
    if not is_available(device, needs_float64):
        raise ValueError(
            f"This learner computes in float64, which {device} lacks. Use device='cpu'."
        )
    return device


def gpu_of_this_process() -> int:
    """Return the GPU that the caller has chosen, or else under torchrun one for each process."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    return torch.cuda.current_device() or local_rank % torch.cuda.device_count()


def is_available(device: Any, needs_float64: bool = False) -> bool:
    """Return whether tensors of the precision needed can be made on the device."""
    dtype = torch.float64 if needs_float64 else torch.float32
    try:
        torch.empty(0, dtype=dtype, device=resolve_device(device))
    except (RuntimeError, AssertionError, ImportError, TypeError):  # Each fails in its own way.
        return False
    return True


def rows_per_pass_factor(device: torch.device) -> int:
    """Return how many times more rows than suit a CPU's cache the device should take at once."""
    return 1 if device.type == "cpu" else 32


_TAKE_A_GENERATOR = frozenset(
    {
        *("uniform_", "normal_", "bernoulli_", "random_", "exponential_", "trunc_normal_"),
        *("kaiming_uniform_", "kaiming_normal_", "rand", "randn", "randint", "randperm"),
        *("normal", "bernoulli", "multinomial"),
    }
)
_CHANNEL_DROPOUTS = ("dropout1d", "dropout2d", "dropout3d")


class PrivateRandomness(TorchFunctionMode):
    """Gives a module's initialisers, dropout and augmentation a generator of their own.

    Unlike ``fork_rng``, this is local to a thread, so fits may run side by side.
    """

    def __init__(self, seed: int, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self._seed, self._device = seed, device

    @cached_property
    def generator(self) -> torch.Generator:
        """The generator is made at its first use, as none can be seeded during a CUDA capture."""
        return torch.Generator(self._device).manual_seed(self._seed)

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = dict(kwargs or {})
        if name == "dropout" or name in _CHANNEL_DROPOUTS:
            return self._dropout(name != "dropout", *args, **kwargs)
        if name in ("rand_like", "randn_like"):
            empty = torch.empty_like(*args, **kwargs)
            fill = empty.uniform_ if name == "rand_like" else empty.normal_
            return fill(generator=self.generator)
        if name in _TAKE_A_GENERATOR and kwargs.get("generator") is None:
            device = kwargs.get("device")
            if args and isinstance(args[0], Tensor):
                device = args[0].device
            if torch.device(device or "cpu").type == self.generator.device.type:
                kwargs["generator"] = self.generator
        return func(*args, **kwargs)

    def _dropout(
        self, by_channel: bool, x: Tensor, p: float = 0.5, training: bool = True, **_: Any
    ) -> Tensor:
        if not training or p == 0:
            return x
        shape = (*x.shape[:2], *[1] * (x.ndim - 2)) if by_channel else x.shape
        kept = x.new_empty(shape).bernoulli_(1 - p, generator=self.generator)
        return x * kept if p == 1 else x * kept / (1 - p)
