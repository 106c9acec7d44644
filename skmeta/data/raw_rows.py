"""Hashes of rows as they enter a pipeline: tables of any columns, texts, records or pictures.

Saved models hold these values, so no function here may change its result.
"""

import math
from collections.abc import Mapping, Set
from decimal import Decimal
from hashlib import blake2b
from numbers import Real
from os import PathLike
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from .containers import (
    as_seconds,
    column_names,
    columns_of,
    holds_times,
    indexable,
    is_table,
    spelled,
    to_numpy,
)
from .fingerprints import hash_rows


def hash_raw_rows(X: Any, columns: tuple[str, ...] = ()) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return a hash of each row's contents, and the name and kind of each column that was read.

    Of a table only ``columns`` are read, if any are given. There are no hashes if one is missing,
    or if the contents cannot be read, as those of a stream or of unknown objects.
    """
    try:
        with np.errstate(over="ignore"):
            return _hash_table(X, columns) if is_table(X) else (_hash_others(indexable(X)), ())
    except (KeyError, OverflowError, TypeError, ValueError):
        return np.empty(0, np.uint64), ()


def _hash_table(X: Any, columns: tuple[str, ...]) -> tuple[np.ndarray, tuple[str, ...]]:
    arrays = columns_of(X)
    by_key = {
        f"{name}: {_kind_of(values)}": values
        for name, values in zip(spelled(column_names(X)), arrays, strict=True)
    }
    columns = columns or tuple(by_key)
    return hash_rows(np.column_stack([_as_numbers(by_key[key]) for key in columns])), columns


def _kind_of(column: np.ndarray) -> str:
    """Name what a file can change in a column, so that its rows would not be known again."""
    if holds_times(column):
        return "times"
    has_text = column.dtype.kind in "OSU" and any(isinstance(cell, str) for cell in column.flat)
    return "text" if has_text else "values"


def _hash_others(X: Any) -> np.ndarray:
    if issparse(X):
        return hash_rows(X)
    if isinstance(X, list | tuple):
        return np.concatenate([_hash_row(row) for row in X])
    if not hasattr(X, "__array__"):
        raise TypeError("A stream can be read only once.")
    values = to_numpy(X)
    return _hash_others(list(values)) if values.dtype == object else hash_rows(_as_numbers(values))


def _hash_row(row: Any) -> np.ndarray:
    if isinstance(row, Mapping):
        row = set(map(_number_of, row.items()))
    if isinstance(row, Set):
        row = sorted(map(_number_of, row))
    if isinstance(row, list | tuple):
        cells = np.fromiter(row, object)
    else:
        cells = np.array([row], object) if _is_single(row) else to_numpy(row)
    if cells.ndim == 0:
        raise TypeError(f"A {type(row).__name__} does not show its contents.")
    # A zero at the end changes no hash, and gives an empty row one.
    return hash_rows(np.append(_as_numbers(cells), 0)[None])


def _as_numbers(cells: np.ndarray) -> np.ndarray:
    """Return a number for each cell. A number stands for itself, whatever its type."""
    if holds_times(cells):
        cells = as_seconds(cells)
    if cells.dtype.kind in "biuf":
        return cells
    return np.fromiter(map(_number_of, cells.flat), np.float64).reshape(cells.shape)


def _number_of(cell: Any) -> float:
    if isinstance(cell, Real | Decimal | np.bool_):
        return float(cell)
    if cell is None or cell is pd.NA:
        return math.nan
    if not isinstance(cell, bytes):
        cell = str(cell).encode(errors="replace") if _is_single(cell) else _hash_row(cell).tobytes()
    bits = int.from_bytes(blake2b(cell, digest_size=4).digest()) >> 2  # Those of a finite float32.
    return float(np.uint32(bits).view(np.float32))


def _is_single(value: Any) -> bool:
    return pd.api.types.is_scalar(value) or isinstance(value, PathLike | UUID)
