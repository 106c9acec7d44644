"""A pytest plugin that adds the device "sim": values live on the CPU, under CUDA's placement rules.

It registers a backend for the whole process through a private part of torch, and must do so before
any backward pass. `test_without_a_device.py` therefore gives it a process of its own.
"""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
aten = torch.ops.aten
SIM = torch.device("sim", 0)
COUNTS = Counter()  # Of "operations", copies "to device", and reads "to host".
_TAKE_HOST_INDICES = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}


class OnSim(torch.Tensor):
    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        self = cls._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=SIM,
        )
        self.on_host = values
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["on_host"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return OnSim(parts["on_host"])

    def __repr__(self):
        return f"OnSim({self.on_host})"

    def __reduce_ex__(self, protocol):
        raise TypeError("A device's tensor was pickled, and would not open without that device.")

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            twin = torch.nn.Parameter(twin, self.requires_grad)
        return memo.setdefault(id(self), twin)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, **_):
        raise TypeError("A device's tensor cannot become an array. Use .cpu() first.")

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype).to(SIM)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(change, item) for item in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _on_host(tensor):
    return getattr(tensor, "on_host", tensor)


def _run(func, args, kwargs):
    tensors = list(_tensors_in([*args, *kwargs.values()]))
    from_device = any(isinstance(tensor, OnSim) for tensor in tensors)
    to_device = from_device
    if kwargs.get("device") is not None:
        to_device = kwargs["device"].type == SIM.type
    if not (from_device or to_device):
        return func(*args, **kwargs)
    operation = func.overloadpacket
    if operation is aten.copy_:
        from_device = isinstance(args[1], OnSim)
        to_device = isinstance(args[0], OnSim)
    elif from_device:
        _check_placement(operation, tensors)
    if operation is aten._local_scalar_dense or not to_device:
        COUNTS["to host"] += 1
    elif tensors and not from_device:
        COUNTS["to device"] += 1
    else:
        COUNTS["operations"] += 1
    result = _run_on_host(func, args, kwargs)
    if not to_device:
        return result
    result = _mapped(OnSim, result)
    if from_device or operation is aten.copy_:
        return return_and_correct_aliasing(func, args, kwargs, result)
    return result


def _check_placement(operation, tensors):
    if all(isinstance(tensor, OnSim) or tensor.ndim == 0 for tensor in tensors):
        return
    if not (operation in _TAKE_HOST_INDICES and isinstance(tensors[0], OnSim)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}.")
    COUNTS["to device"] += 1


def _run_on_host(func, args, kwargs):
    args = _mapped(_on_host, args)
    kwargs = {name: _mapped(_on_host, value) for name, value in kwargs.items()}
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")
    if func.overloadpacket is aten.convolution_overrideable:
        func = aten.convolution.default
    return func(*args, **kwargs)


class _Factories(TorchDispatchMode):
    """Catches operations that make a device's tensor out of none."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


@pytest.fixture(autouse=True)
def simulation(monkeypatch):
    monkeypatch.setattr(torch, "Generator", _Generator)
    # Parameters then keep their identity when they move, as on CUDA.
    torch.__future__.set_swap_module_params_on_conversion(True)
    with _Factories(), torch.autograd.set_multithreading_enabled(False):
        yield COUNTS
