"""Checksums of all that a pipeline's step holds, by which a later change of it is seen.

Saved models hold these marks, so the mark at a given path may not change. Paths may come and go.
"""

import copyreg
import heapq
import inspect
from collections import defaultdict, deque
from collections.abc import Set
from types import FunctionType, ModuleType
from typing import Any
from uuid import uuid4
from zlib import crc32

import numpy as np
import pandas as pd
import torch
from pandas.api.extensions import ExtensionArray
from scipy.sparse import issparse
from sklearn.neighbors import BallTree, KDTree

from ..data.containers import is_table, take_rows, to_numpy
from ..tasks.steps import TaskTransformer
from .step_code import read_by_function, read_by_methods

Marks = dict[str, int]  # By the path to a part, such as "/.means_/[3]".
Parts = list[tuple[str, Any]]

_STOCK_PACKAGES = ("builtins", "numpy", "pandas", "scipy", "sklearn")
_CHANGE_NO_RESULT = {"batch_size", "copy", "device", "n_jobs", "verbose", "_sklearn_output_config"}
_CHANGE_IN_USE = (np.random.RandomState, np.random.Generator, torch.Generator, BallTree, KDTree)
_SCALARS = (type(None), str, int, float, bytes, np.generic)
# Only these places of a large part are read, as each call for sets asks for marks.
_PLACES = np.r_[:100, (100 * 1.05 ** np.arange(400)).astype(np.int64)]
_LARGEST_SET = 2000  # Of a larger one, only the first in spelling are read.
_MOST_OPENINGS = 4  # Of a part that is held in several places.
# Code, its variables and our own models are rebuilt in another process, and then look different.
# Their paths hold this, so that no other process finds them.
_THIS_PROCESS = f"@{uuid4().hex[:8]}"


def is_stock(value: Any) -> bool:
    """Return whether a step and all that it is made of run only scikit-learn's own code.

    Other code may have learned elsewhere.
    """
    if isinstance(value, list | tuple):
        return all(map(is_stock, value))
    if inspect.ismethod(value) or _package_of(value) not in _STOCK_PACKAGES:
        return False
    is_estimator = hasattr(value, "get_params") and not isinstance(value, type)
    return not is_estimator or is_stock(list(value.get_params(deep=False).values()))


def marks_of(step: Any, earlier: Marks | None = None) -> Marks:
    """Return a mark for each part of a step, at any depth.

    A table that is looked up may gain rows and columns. It is read as far as in ``earlier``.
    """
    marks: Marks = {}
    opened: dict[int, tuple[Any, tuple[str, ...]]] = {}  # Holding a part keeps its id from another.
    lasting, of_process = deque([("", step)]), deque[tuple[str, Any]]()
    while queue := lasting or of_process:
        path, value = queue.popleft()
        if isinstance(value, pd.DataFrame):
            ends = [(earlier or {}).get(f"{path}#{axis}") for axis in (0, 1)]
            value = value.iloc[: ends[0], : ends[1]]
            marks |= {f"{path}#{axis}": size for axis, size in enumerate(value.shape)}
        text, parts = _read(value)
        # Python salts its own hash, so a file cannot give away a password among the variables.
        marks[path] = crc32(text.encode(errors="replace")) if queue is lasting else hash(text)
        _, paths = opened.get(id(value), (value, ()))
        is_inside_itself = any(path.startswith(outer) for outer in paths)
        if parts and not is_inside_itself and len(paths) < _MOST_OPENINGS:
            opened[id(value)] = value, (*paths, f"{path}/")
            for name, part in parts:
                inner = f"{path}/{name}"
                (of_process if _THIS_PROCESS in inner else lasting).append((inner, part))
    return marks


def changed_part(marks: Marks, step: Any) -> str | None:
    """Return the path of a part of the step that no longer has its mark, if there is one."""
    now = marks_of(step, marks)
    return next((path for path, mark in marks.items() if now.get(path, mark) != mark), None)


def still_true(marks: Marks, step: Any) -> Marks:
    """Return the marks less those that have changed. What ends in _ is learned, and must not."""
    now = marks_of(step, marks)
    return {path: mark for path, mark in marks.items() if now.get(path) == mark or path[-1:] == "_"}


def _read(value: Any) -> tuple[str, Parts]:
    """Return a text for the value itself, and the values that it holds."""
    if isinstance(value, _SCALARS):
        return repr(value.item() if isinstance(value, np.generic) else value), []
    if isinstance(value, type | ModuleType | np.ufunc):
        return value.__name__, []
    if isinstance(value, FunctionType):
        return value.__name__, _named(read_by_function(value), _THIS_PROCESS)
    if isinstance(value, Set):
        members = list(value)  # Another thread may add one.
        if len(members) > _LARGEST_SET:
            members = heapq.nsmallest(256, map(str, members))
        return f"{len(value)}{sorted(_read(member)[0] for member in members)}", []
    if isinstance(value, list | tuple | deque | pd.Index | ExtensionArray):
        return _read_items(len(value), [value[i] for i in _places_in(value)])
    if isinstance(value, dict):
        keys = list(value)
        size = "any" if isinstance(value, defaultdict) else len(keys)  # Each lookup may add one.
        entries = [(f"[{i}]", (keys[i], dict.get(value, keys[i]))) for i in _places_in(keys)]
        return f"{size} entries", entries
    try:
        if issparse(value) or hasattr(type(value), "__array__"):
            return _read_array(value)
        return type(value).__name__, _held_by(value)
    except Exception:  # It cannot be pickled, like a connection.
        return type(value).__name__, _named(getattr(value, "__dict__", {}))


def _read_items(size: Any, items: list[Any]) -> tuple[str, Parts]:
    texts = [_read(item)[0] if isinstance(item, _SCALARS) else "" for item in items]
    return f"{size}{texts}", [(f"[{i}]", item) for i, item in enumerate(items) if not texts[i]]


def _read_array(value: Any) -> tuple[str, Parts]:
    if issparse(value):
        rows = value.tocsr()
        return str(value.shape), [("[data]", rows.data), ("[indices]", rows.indices)]
    shape = tuple(value.shape) if hasattr(value, "shape") else (len(value),)
    labels: Parts = [("[axes]", value.axes)] if isinstance(value, pd.Series | pd.DataFrame) else []
    if isinstance(getattr(value, "dtype", None), pd.CategoricalDtype):
        labels.append(("[levels]", value.dtype.categories))
    if is_table(value) or labels:
        value = take_rows(value, np.array(_places_in(value), int))
    is_tensor = isinstance(value, torch.Tensor)  # Only its sample is to leave the GPU.
    cells = value.detach() if is_tensor else to_numpy(value)
    size = int(np.prod(cells.shape))
    # Even steps could keep to one column of a matrix, and that may be constant.
    places = np.arange(min(size, 256)) * (2**31 - 1) % max(1, size)
    sample = to_numpy(cells.reshape(-1)[places] if is_tensor else cells.flat[places])
    if sample.dtype == object:
        text, parts = _read_items(shape, list(sample))
        return text, parts + labels
    if sample.dtype.kind == "f":
        sample = np.where(np.isnan(sample), np.nan, sample)  # A file drops the sign of a NaN.
    is_numeric = sample.dtype.kind in "biuf"
    return f"{shape}{sample.tobytes().hex() if is_numeric else sample.tolist()}", labels


def _held_by(value: Any) -> Parts:
    """Return what a pickle would keep of an object, and what it uses of its class."""
    if isinstance(value, _CHANGE_IN_USE):
        return []
    if isinstance(value, TaskTransformer):
        return [("[transformer]", value.transformer_)]
    if _package_of(value) == "sklearn" and hasattr(value, "get_params"):
        attributes = vars(value) | {"memory": None}
        is_kept = {name: name[0] != "_" or _holds_data(part) for name, part in attributes.items()}
        return _named({name: part for name, part in attributes.items() if is_kept[name]})
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # A name, as that of a compiled function.
        return [("[name]", reduced)]
    arguments, state = reduced[1], reduced[2] if len(reduced) > 2 else None
    if not isinstance(state, dict):
        state = {"state": state}
    elif any(isinstance(part, bytes) for part in state.values()):
        state = getattr(value, "__dict__", state)  # Packed bytes, as skorch's, vary with each load.
    members, counters = read_by_methods(value)
    where = _THIS_PROCESS if _package_of(value) == "skmeta" else ""
    held = _named({name: part for name, part in state.items() if name not in counters}, where)
    return [*held, (f"{where}[arguments]", arguments), *_named(members, _THIS_PROCESS)]


def _named(attributes: dict[Any, Any], prefix: str = "") -> Parts:
    """Return those attributes that can change a result."""
    names = {name: str(name).lower() for name in attributes}
    return [
        (f"{prefix}.{name}", attributes[name])
        for name, lowered in names.items()
        if lowered not in _CHANGE_NO_RESULT and "cache" not in lowered
    ]


def _holds_data(part: Any) -> bool:
    if isinstance(part, list):
        return any(map(_holds_data, part))
    return isinstance(part, np.ndarray) or issparse(part) or hasattr(part, "get_params")


def _places_in(items: Any) -> list[int]:
    return _PLACES[: np.searchsorted(_PLACES, len(items))].tolist()


def _package_of(value: Any) -> str:
    owner = value if inspect.isfunction(value) else type(value)
    return str(owner.__module__).partition(".")[0]
