"""What a checkpoint is tied to, so that only the fit that wrote it can resume it."""

import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor, nn

# For each name, a digest that must be equal, or a measured number that must be close.
Origin = dict[str, str | float]
_DEPTH = 6
_ADDRESS = re.compile(r" at 0x\w+")
_REMEDY = "Give each fit its own folder, or delete the checkpoint to start afresh."


def digest(value: Any) -> str:
    """Equal for equal settings in any process, which neither `repr` nor a pickle is."""
    return joblib.hash(repr(_plain(value, _DEPTH)))


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, np.ndarray | Tensor):
        return joblib.hash(value.tolist())
    if isinstance(value, nn.Module):  # Its weights are compared with the checkpoint's own.
        return _ADDRESS.sub("", repr(value))
    if hasattr(value, "__qualname__"):  # A class or a function.
        return value.__qualname__
    if depth == 0:
        return type(value).__qualname__
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(item, depth - 1)) for item in value)
    if isinstance(value, Mapping):
        return sorted((str(key), repr(_plain(item, depth - 1))) for key, item in value.items())
    if isinstance(value, partial):
        return _plain([value.func, value.args, value.keywords], depth - 1)
    fields = getattr(value, "__dict__", {})
    # As in scikit-learn, an underscore marks state, which is no setting.
    settings = {key: item for key, item in fields.items() if key == key.strip("_")}
    return type(value).__qualname__, _plain(settings, depth - 1)


def check_origin(saved: Origin, current: Origin, path: Path) -> None:
    """Names that only one side has are skipped, so that a new setting voids no old checkpoint."""
    changed = [name for name in current if name in saved and not _agree(saved[name], current[name])]
    causes = [name for name in changed if isinstance(current[name], str)] or changed
    if causes:
        raise _another_fit(path, ", ".join(causes))


def _agree(saved: str | float, current: str | float) -> bool:
    if isinstance(saved, str) or isinstance(current, str):
        return saved == current
    return math.isclose(saved, current, rel_tol=1e-3, abs_tol=1e-6)  # Devices round differently.


def check_states(states: dict[str, Any], net: Any, path: Path, is_verified: bool) -> None:
    """What the saved states themselves tell of the fit that wrote them."""
    if "params" in states:
        _check_module(states["params"], net.module_, path)
    if "optimizer" in states and not is_verified:
        _check_optimizer(states["optimizer"], net, path)


def _check_module(saved: dict[str, Tensor], model: nn.Module, path: Path) -> None:
    # Training happens in a flat copy, so the module's own parameters are still its starting ones.
    for name, value in model.named_parameters():
        is_alike = name in saved and saved[name].shape == value.shape
        if is_alike and not value.requires_grad:
            is_alike = torch.allclose(saved[name].to(value), value, atol=1e-7, equal_nan=True)
        if not is_alike:
            raise _another_fit(path, "the module, its starting weights or random_state")


def _check_optimizer(saved: dict[str, Any], net: Any, path: Path) -> None:
    options = set(saved["param_groups"][0]) - {"initial_lr"}
    expected = set(net.optimizer_.defaults) | {"params"}
    if not (options <= expected or expected <= options):  # Releases of torch add options.
        raise _another_fit(path, "optimizer")
    n_steps = sum(net.history[:, "train_batch_count"])
    if any(int(state.get("step", n_steps)) != n_steps for state in saved["state"].values()):
        raise ValueError(
            f"The checkpoint at {path} was cut off while it was written: its optimizer and its "
            "history are from different epochs. Delete it to start afresh."
        )


def _another_fit(path: Path, what: str) -> ValueError:
    return ValueError(
        f"This checkpoint is from a fit with other tasks or settings ({path} differs in: {what}). "
        f"{_REMEDY}"
    )
