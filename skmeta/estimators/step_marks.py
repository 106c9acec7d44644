"""Checksums of all that a pipeline's step holds, by which a later change of it is seen.

Saved models hold these marks, so the mark at a given path may not change. Paths may come and go.
"""

import copyreg
import dis
import inspect
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Set
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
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

Marks = dict[str, int]  # By the path to a part, such as ".means_[3]".
Parts = list[tuple[str, Any]]

_STOCK_PACKAGES = ("builtins", "numpy", "pandas", "scipy", "sklearn")
_CHANGE_NO_RESULT = {"batch_size", "copy", "device", "n_jobs", "verbose", "_sklearn_output_config"}
_CHANGE_IN_USE = (np.random.RandomState, np.random.Generator, torch.Generator, BallTree, KDTree)
# Only these places of a large part are read, as each call for sets asks for marks.
_PLACES = np.r_[:100, (100 * 1.05 ** np.arange(400)).astype(np.int64)]
_MOST_OPENINGS = 4  # Of a part that is held in several places.
# Code, its variables and our own models are rebuilt in another process, and then look different.
# Their paths end in this, so that no other process finds them.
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


def marks_of(step: Any) -> Marks:
    """Return a mark for each part of a step, at any depth."""
    marks = {}
    opened: dict[int, tuple[Any, tuple[str, ...]]] = {}  # Holding a part keeps its id from another.
    lasting, of_process = deque([("", step)]), deque[tuple[str, Any]]()
    while queue := lasting or of_process:
        path, value = queue.popleft()
        text, parts = _read(value)
        if queue is lasting:
            marks[path] = crc32(text.encode(errors="replace"))
        else:  # Python salts this hash, so that a file cannot give away a password.
            marks[path + _THIS_PROCESS] = hash(text)
        _, paths = opened.get(id(value), (value, ()))
        is_inside_itself = any(path.startswith((f"{outer}.", f"{outer}[")) for outer in paths)
        if parts and not is_inside_itself and len(paths) < _MOST_OPENINGS:
            opened[id(value)] = value, (*paths, path)
            is_ours = _package_of(value) == "skmeta" and not isinstance(value, TaskTransformer)
            inner = of_process if is_ours or inspect.isfunction(value) else queue
            inner.extend((path + name, part) for name, part in parts)
    return marks


def changed_part(marks: Marks, step: Any) -> str | None:
    """Return the path of a part of the step that no longer has its mark, if there is one."""
    now = marks_of(step)
    changed = (path for path, mark in marks.items() if now.get(path, mark) != mark)
    return next((path.removesuffix(_THIS_PROCESS) for path in changed), None)


def _read(value: Any) -> tuple[str, Parts]:
    """Return a text for the value itself, and the values that it holds."""
    if value is None or isinstance(value, str | int | float | bytes | np.generic):
        return repr(value.item() if isinstance(value, np.generic) else value), []
    if isinstance(value, type | ModuleType | np.ufunc):
        return value.__name__, []
    if isinstance(value, FunctionType):
        return value.__name__, _read_by(inspect.unwrap(value))
    if isinstance(value, Set):
        return repr(sorted(_read(item)[0] for item in value)), []
    if isinstance(value, list | tuple | deque | pd.Index | ExtensionArray):
        return f"{len(value)} items", [(f"[{i}]", value[i]) for i in _places_in(value)]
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


def _read_array(value: Any) -> tuple[str, Parts]:
    if issparse(value):
        rows = value.tocsr()
        return str(value.shape), [(".data", rows.data), (".indices", rows.indices)]
    shape = tuple(value.shape)
    labels = [(".index", value.index)] if isinstance(value, pd.Series | pd.DataFrame) else []
    if is_table(value) or labels:
        value = take_rows(value, np.array(_places_in(value), int))
    is_tensor = isinstance(value, torch.Tensor)  # Only its sample is to leave the GPU.
    cells = value.detach() if is_tensor else to_numpy(value)
    size = int(np.prod(cells.shape))
    # Even steps could keep to one column of a matrix, and that may be constant.
    places = np.arange(min(size, 256)) * (2**31 - 1) % max(1, size)
    sample = to_numpy(cells.reshape(-1)[places] if is_tensor else cells.flat[places])
    if sample.dtype == object:
        return str(shape), [*labels, *((f"[{i}]", cell) for i, cell in enumerate(sample))]
    is_numeric = sample.dtype.kind in "biuf"
    return f"{shape}{sample.tobytes().hex() if is_numeric else sample.tolist()}", labels


def _held_by(value: Any) -> Parts:
    """Return what a pickle would keep of an object, and the code of its ``transform``."""
    if isinstance(value, _CHANGE_IN_USE):
        return []
    if isinstance(value, TaskTransformer):
        return [(".transformer_", value.transformer_)]
    if _package_of(value) == "sklearn" and hasattr(value, "get_params"):
        attributes = vars(value) | {"memory": None}
        is_kept = {name: name[0] != "_" or _holds_data(part) for name, part in attributes.items()}
        return _named({name: part for name, part in attributes.items() if is_kept[name]})
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # A name, as that of a compiled function.
        return [(".name", reduced)]
    arguments, state = reduced[1], reduced[2] if len(reduced) > 2 else None
    if isinstance(state, dict) and any(isinstance(part, bytes) for part in state.values()):
        state = getattr(value, "__dict__", state)  # Packed bytes, as skorch's, vary with each load.
    parts = _named(state) if isinstance(state, dict) else [(".state", state)]
    method = getattr(type(value), "transform", None)
    return [*parts, ("()", arguments), (".transform", method)]


def _read_by(function: Any) -> Parts:
    """Return the code of a function of the user's own, and the variables that it reads."""
    code = getattr(function, "__code__", None)
    is_pythons = _package_of(function) in sys.stdlib_module_names
    if code is None or is_pythons or "-packages" in code.co_filename:
        return []
    text, global_names = _read_code(code)
    variables = {name: function.__globals__.get(name) for name in global_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            variables[name] = cell.cell_contents
    return [(".code", (text, function.__defaults__)), *_named(variables)]


@lru_cache(maxsize=256)
def _read_code(code: CodeType) -> tuple[str, tuple[str, ...]]:
    """Return a text for the code, and the global variables that it loads."""
    texts, names = [], []
    for line in _instructions_of(code):
        texts.append(f"{line.opname} {line.argrepr}")
        names += [line.argval] if line.opname == "LOAD_GLOBAL" else []
    return "\n".join(texts), tuple(names)


def _instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    for line in dis.get_instructions(code):
        yield from _instructions_of(line.argval) if inspect.iscode(line.argval) else [line]


def _named(attributes: dict[Any, Any]) -> Parts:
    """Return those attributes that can change a result."""
    names = {name: str(name).lower() for name in attributes}
    return [
        (f".{name}", attributes[name])
        for name, lowered in names.items()
        if lowered not in _CHANGE_NO_RESULT and "cache" not in lowered
    ]


def _holds_data(part: Any) -> bool:
    return isinstance(part, np.ndarray) or issparse(part) or hasattr(part, "get_params")


def _places_in(items: Any) -> list[int]:
    return _PLACES[: np.searchsorted(_PLACES, len(items))].tolist()


def _package_of(value: Any) -> str:
    owner = value if inspect.isfunction(value) else type(value)
    return str(owner.__module__).partition(".")[0]
