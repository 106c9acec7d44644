"""skorch's checkpoint files, written and read as one whole, and tied to the fit that made them.

A checkpoint has one file for each *part* of the net, such as "params" or "optimizer".

New files first wait under another name. The history is then replaced in one step, with their
checksums in its last epoch, and only after that do they take their places. So whenever a process
is killed, the history on disk names a complete set of files.
"""

import hashlib
import io
import json
import math
import os
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import safetensors.torch
import torch
from skorch.callbacks import Checkpoint, EarlyStopping, TrainEndCheckpoint
from skorch.history import History
from torch import Tensor, nn

from .._files import write_whole
from .._warnings import warn

_RECORD_KEY = "skmeta_checkpoint"
_REMEDY = "Restore it, or delete the checkpoint's other files to start afresh."


@contextmanager
def saving_whole(net: Any) -> Iterator[None]:
    """Have the net's checkpoints written here: skorch's go file by file, and ignore failures."""
    checkpoints = []
    for _, callback in net.callbacks_:
        if isinstance(callback, TrainEndCheckpoint):
            callback = callback.checkpoint_
        if _saves_as_stock(callback):
            checkpoints.append(callback)
    for checkpoint in checkpoints:
        checkpoint.save_model = partial(save_checkpoint, checkpoint)
    try:
        yield
    finally:
        for checkpoint in checkpoints:
            vars(checkpoint).pop("save_model", None)


def _saves_as_stock(callback: Any) -> bool:
    """Return whether a callback is a checkpoint whose ``save_model`` is still skorch's."""
    method = getattr(callback, "save_model", None)
    return getattr(method, "__func__", None) is Checkpoint.save_model


def save_checkpoint(checkpoint: Checkpoint, net: Any) -> None:
    """Write the net's parts, any weights that early stopping keeps, and the history."""
    paths = _paths(checkpoint, net)
    contents = {part: _serialized(net, part, checkpoint.use_safetensors) for part in paths}
    best_weights = _best_weights(net)
    if best_weights and checkpoint.f_history:
        paths["best"] = _best_path(checkpoint)
        contents["best"] = _torch_bytes(_on_cpu(best_weights))
    try:
        if checkpoint.f_history is None:
            for part, path in paths.items():
                write_whole(path, contents[part])
        else:
            _commit(Path(checkpoint.f_history_), net, paths, contents)
    except OSError as error:
        error.add_note("A checkpoint could not be written. Free some space, or change dirname.")
        raise


def _commit(
    history_path: Path, net: Any, paths: dict[str, Path], contents: dict[str, bytes]
) -> None:
    """Write the waiting files, then the history that names them, and then move them into place."""
    epochs = net.history.to_list()
    checksums = {part: _checksum(content) for part, content in contents.items()}
    checksums["history"] = _checksum(json.dumps(epochs).encode())
    record = {"checksums": checksums, "origin": net.origin, "max_epochs": net.max_epochs}
    for part, path in paths.items():
        write_whole(_waiting_path(path), contents[part])
    last_epoch = epochs[-1] | {_RECORD_KEY: record}
    write_whole(history_path, json.dumps([*epochs[:-1], last_epoch]).encode())
    for path in paths.values():
        _waiting_path(path).replace(path)


def load_checkpoint(checkpoint: Checkpoint, net: Any) -> dict[int, Any]:
    """Load a checkpoint into the net, and return the weights that early stopping kept, by epoch.

    Only a checkpoint that is wholly absent raises FileNotFoundError, which `LoadInitState` ignores.
    """
    history_path = Path(checkpoint.f_history_)
    if not history_path.exists():
        if any(path.exists() for path in _paths(checkpoint, net).values()):
            raise _broken_file_error(history_path, "is missing")
        raise FileNotFoundError(f"There is no checkpoint at {history_path}.")
    history, record = _read_history(history_path)
    if record:
        _check_origin(record["origin"], net.origin, history_path)
    net.history = history
    states = _read_states(checkpoint, net, record)
    _check_states(states, net, history_path, is_verified=bool(record))
    best_weights = states.pop("best", {})
    for part, state in states.items():
        getattr(net, _net_attribute(part)).load_state_dict(state)
    if "optimizer" not in states and len(history) < net.max_epochs and not net.optimizer_.state:
        _warn_of_other_result("has no optimizer (f_optimizer=None)")
    if record and record["max_epochs"] != net.max_epochs:
        _warn_of_other_result(f"was written with max_epochs={record['max_epochs']}")
    return best_weights


def _read_states(checkpoint: Checkpoint, net: Any, record: dict[str, Any] | None) -> dict[str, Any]:
    """Return each part's saved state. A pickle of the net is verified, but never loaded."""
    paths = _paths(checkpoint, net)
    if record and "best" in record["checksums"]:
        paths["best"] = _best_path(checkpoint)
    states = {}
    for part, path in paths.items():
        checksum = record["checksums"].get(part, "") if record else None
        content = _read_verified(path, checksum)
        if part != "pickle":
            use_safetensors = checkpoint.use_safetensors and part != "best"
            states[part] = _parsed_state(path, content, use_safetensors)
    return states


def _warn_of_other_result(cause: str) -> None:
    warn(f"The checkpoint {cause}, so the resumed fit may differ from an unbroken one.")


def _read_history(path: Path) -> tuple[History, dict[str, Any] | None]:
    """Return the history, and its record of checksums and origin if skmeta wrote one.

    Checkpoints that skorch wrote itself have no record.
    """
    try:
        epochs = json.loads(path.read_bytes())
        record = epochs[-1].pop(_RECORD_KEY, None)
        if record and record["checksums"]["history"] != _checksum(json.dumps(epochs).encode()):
            raise ValueError("Its checksum does not match.")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _broken_file_error(path, "is damaged") from error
    return History(epochs), record


def _read_verified(path: Path, checksum: str | None) -> bytes:
    """Return a part's content. Unless ``checksum`` is None, the content must match it."""
    # The waiting file comes first, since another process may be moving it into place.
    with suppress(FileNotFoundError):
        content = _waiting_path(path).read_bytes()
        if _checksum(content) == checksum:
            _waiting_path(path).replace(path)
            return content
    if not path.is_file():
        raise _broken_file_error(path, "is missing")
    content = path.read_bytes()
    if checksum not in (None, _checksum(content)):
        raise _broken_file_error(path, "is damaged, or from another epoch or fit")
    return content


def _parsed_state(path: Path, content: bytes, use_safetensors: bool) -> Any:
    try:
        if use_safetensors:
            return safetensors.torch.load(content)
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # A cut-off archive fails in many ways.
        raise _broken_file_error(path, "is damaged") from error


def _broken_file_error(path: Path, problem: str) -> ValueError:
    return ValueError(f"The checkpoint file {path} {problem}. {_REMEDY}")


def _paths(checkpoint: Checkpoint, net: Any) -> dict[str, Path]:
    """Return each part's file, apart from the history. Names may hold fields, as in skorch."""
    paths = {}
    for key, name in vars(checkpoint).items():
        if not key.startswith("f_") or key == "f_history" or not name:
            continue
        if isinstance(name, os.PathLike):
            paths[key.removeprefix("f_")] = Path(name)
        elif net.history or "{" not in name:
            epoch = net.history[-1] if net.history else {"batches": [{}]}
            name = name.format(net=net, last_epoch=epoch, last_batch=epoch["batches"][-1])
            paths[key.removeprefix("f_")] = Path(checkpoint.dirname, checkpoint.fn_prefix + name)
    return paths


def _best_path(checkpoint: Checkpoint) -> Path:
    return Path(checkpoint.f_history_).with_suffix(".best.pt")


def _waiting_path(path: Path) -> Path:
    return path.with_name(path.name + ".next")


def _net_attribute(part: str) -> str:
    return "module_" if part == "params" else f"{part}_"


def _serialized(net: Any, part: str, use_safetensors: bool) -> bytes:
    if part == "pickle":
        return pickle.dumps(net)
    state = _on_cpu(getattr(net, _net_attribute(part)).state_dict())
    if use_safetensors:  # It takes no tensors that share memory, as tied weights do.
        return safetensors.torch.save({k: v.contiguous().clone() for k, v in state.items()})
    return _torch_bytes(state)


def _on_cpu(state: Any) -> Any:
    if not isinstance(state, dict):
        return state.cpu() if isinstance(state, torch.Tensor) else state
    moved = copy(state)  # A module's state also carries the versions of its layers.
    moved.update({key: _on_cpu(value) for key, value in state.items()})
    return moved


def _best_weights(net: Any) -> dict[int, Any]:
    stoppers = [callback for _, callback in net.callbacks_ if isinstance(callback, EarlyStopping)]
    return {s.best_epoch_: s.best_model_weights_ for s in stoppers if s.best_model_weights_}


def _torch_bytes(state: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


# What ties a checkpoint to its fit, so that no other fit can resume it. For each name there is a
# digest that must be equal, or a measured number that must be close.
Origin = dict[str, str | float]
_MOST_DEPTH = 6
_ADDRESS = re.compile(r" at 0x\w+")


def digest(value: Any) -> str:
    """Hash a setting so that equal settings agree in any process, as no `repr` or pickle does."""
    return joblib.hash(repr(_as_plain_data(value, _MOST_DEPTH)))


def _as_plain_data(value: Any, depth: int) -> Any:
    """Turn a setting into numbers, strings and lists, looking at most ``depth`` levels deep."""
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
        return [_as_plain_data(item, depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_as_plain_data(item, depth - 1)) for item in value)
    if isinstance(value, Mapping):
        return sorted(
            (str(key), repr(_as_plain_data(item, depth - 1))) for key, item in value.items()
        )
    if isinstance(value, partial):
        return _as_plain_data([value.func, value.args, value.keywords], depth - 1)
    fields = getattr(value, "__dict__", {})
    # As in scikit-learn, an underscore marks state, which is no setting.
    settings = {key: item for key, item in fields.items() if key == key.strip("_")}
    return type(value).__qualname__, _as_plain_data(settings, depth - 1)


def _check_origin(saved: Origin, current: Origin, path: Path) -> None:
    """Refuse a checkpoint from another fit.

    Names that only one side has are skipped, so that a new setting voids no old checkpoint.
    """
    changed = [name for name in current if name in saved and not _agree(saved[name], current[name])]
    # A changed number mostly follows from a changed setting, which is the better one to name.
    causes = [name for name in changed if isinstance(current[name], str)] or changed
    if causes:
        raise _another_fit_error(path, ", ".join(causes))


def _agree(saved: str | float, current: str | float) -> bool:
    if isinstance(saved, str) or isinstance(current, str):
        return saved == current
    return math.isclose(saved, current, rel_tol=1e-3, abs_tol=1e-6)  # Devices round differently.


def _check_states(states: dict[str, Any], net: Any, path: Path, is_verified: bool) -> None:
    """Refuse a checkpoint whose saved states themselves show that another fit wrote them."""
    if "params" in states:
        _check_saved_module(states["params"], net.module_, path)
    if "optimizer" in states and not is_verified:
        _check_saved_optimizer(states["optimizer"], net, path)


def _check_saved_module(saved: dict[str, Tensor], model: nn.Module, path: Path) -> None:
    # Training happens in a flat copy, so the module's own parameters are still its starting ones.
    for name, value in model.named_parameters():
        is_alike = name in saved and saved[name].shape == value.shape
        if is_alike and not value.requires_grad:
            is_alike = torch.allclose(saved[name].to(value), value, atol=1e-7, equal_nan=True)
        if not is_alike:
            raise _another_fit_error(path, "the module, its starting weights or random_state")


def _check_saved_optimizer(saved: dict[str, Any], net: Any, path: Path) -> None:
    options = set(saved["param_groups"][0]) - {"initial_lr"}
    expected = set(net.optimizer_.defaults) | {"params"}
    if not (options <= expected or expected <= options):  # Releases of torch add options.
        raise _another_fit_error(path, "optimizer")
    n_steps = sum(net.history[:, "train_batch_count"])
    if any(int(state.get("step", n_steps)) != n_steps for state in saved["state"].values()):
        raise ValueError(
            f"The checkpoint at {path} was cut off while it was written: its optimizer and its "
            "history are from different epochs. Delete it to start afresh."
        )


def _another_fit_error(path: Path, what: str) -> ValueError:
    return ValueError(
        f"This checkpoint is from a fit with other tasks or settings ({path} differs in: {what}). "
        "Give each fit its own folder, or delete the checkpoint to start afresh."
    )
