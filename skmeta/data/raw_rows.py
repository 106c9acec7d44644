"""Hashes of rows as they enter a pipeline: tables of any columns, texts, records or pictures.

Saved models hold these values, so no function here may change its result.
"""

import math
from collections.abc import Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from hashlib import blake2b
from numbers import Real
from os import PathLike, fspath
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy.sparse import issparse

from .containers import (
    as_seconds,
    column_values,
    holds_times,
    indexable,
    is_table,
    spelled,
    stack_columns,
    to_numpy,
)
from .fingerprints import hash_rows

_WHOLE_IN_FLOAT32 = 2**24


def hash_raw_rows(X: Any, columns: tuple[str, ...] = ()) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return a hash of each row's contents, in whatever container, and the columns that were read.

    Of a table only ``columns`` are read, if any are named. There are no hashes if one is missing,
    or if the contents cannot be read, as those of a stream or of unknown objects.
    """
    try:
        if is_table(X):
            X, columns = _cells_of(X, columns)
        with np.errstate(over="ignore"):
            return _hashes_of(indexable(X)), columns
    except (KeyError, OverflowError, TypeError, ValueError):
        return np.empty(0, np.uint64), ()


def _cells_of(X: Any, columns: tuple[str, ...]) -> tuple[np.ndarray, tuple[str, ...]]:
    table = nw.from_native(X, eager_only=True)
    by_name = dict(zip(spelled(table.columns), table.iter_columns(), strict=True))
    columns = columns or tuple(by_name)
    arrays = [column_values(by_name[name]) for name in columns]
    return stack_columns([as_seconds(a) if holds_times(a) else a for a in arrays]), columns


def _hashes_of(X: Any) -> np.ndarray:
    if issparse(X):
        return hash_rows(X)
    if not isinstance(X, list | tuple):
        if not hasattr(X, "__array__"):
            raise TypeError("A stream can be read only once.")
        X = to_numpy(X)
        if X.ndim and X.dtype.kind in "biuf":
            return hash_rows(X)
    # A zero at the end changes no hash, and gives an empty row one.
    return np.concatenate([hash_rows(np.array([[*_numbers_in(row), 0.0]])) for row in X])


def _numbers_in(value: Any) -> Iterator[float]:
    """Yield numbers that stand for a value. A number stands for itself, whatever its type."""
    if isinstance(value, PathLike):
        value = fspath(value)
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if isinstance(value, bytes):
        yield from divmod(int.from_bytes(blake2b(value, digest_size=6).digest()), _WHOLE_IN_FLOAT32)
    elif isinstance(value, date | time | timedelta | np.datetime64 | np.timedelta64):
        yield as_seconds(np.array([value]))[0]
    elif isinstance(value, Real | Decimal | np.bool_):
        yield float(value)
    elif value is None or value is pd.NA:
        yield math.nan
    elif isinstance(value, Mapping):
        yield from _numbers_in(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _numbers_in(item)
    elif (array := to_numpy(value)).ndim:
        cells = array.ravel()
        yield from cells.tolist() if cells.dtype.kind in "biuf" else _numbers_in(list(cells))
    else:
        raise TypeError(f"A {type(value).__name__} does not show its contents.")
