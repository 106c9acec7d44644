"""Running a module under other weights, and leaving no trace of them in it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .stacks import is_customized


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
