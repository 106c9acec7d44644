"""Rows as users hold them, and their conversion to the numeric arrays that networks take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from .containers import (
    as_seconds,
    check_holds_rows,
    column_names,
    columns_of,
    count_rows,
    holds_times,
    in_column_order,
    indexable,
    is_table,
    spelled,
    time_columns,
    to_numpy,
    zoned_columns,
)

MAX_ROW_SIZE = 2**26


@dataclass(frozen=True)
class RowFormat:
    """The shape and column names that all rows must have. Images are kept channels first.

    The defaults of the later fields read rows as models from the first release need them.
    """

    shape: tuple[int, ...]
    columns: tuple[str, ...] | None = None
    channels_last: bool = False  # How the first rows came, which a user's module may expect.
    dtype: str = "float32"
    other_names: tuple[str, ...] | None = None  # As text, if not all columns are named by strings.
    times: tuple[int, ...] | None = None  # Columns read in seconds. None leaves each its own unit.
    offsets: tuple[float, ...] | None = None  # Taken off each column before it is rounded.
    split_by_group: bool = False  # A pair's group joins its features in deciding its split.
    derived: tuple[int, ...] = ()  # Columns made from others, which tell no more rows apart.
    zoned: tuple[int, ...] | None = None  # Those of `times` with a zone. None checks nothing.

    @classmethod
    def of(cls, X: Any, dtype: str = "float32") -> "RowFormat":
        check_holds_rows(X)
        times = time_columns(X) if is_table(X) else ()
        shape = _numeric(X, times).shape[1:]
        if not 0 < np.prod(shape) <= MAX_ROW_SIZE:
            raise ValueError(f"Rows have shape {shape}; expected 1 to {MAX_ROW_SIZE:,} values.")
        channels_last = len(shape) == 3 and shape[2] <= 4 < shape[0]
        if channels_last:
            shape = (shape[2], shape[0], shape[1])
        names = column_names(X)
        zoned = zoned_columns(X) if times else None
        if all(isinstance(name, str) for name in names):
            columns = spelled(names) or None
            return cls(shape, columns, channels_last, dtype, times=times, zoned=zoned)
        return cls(shape, None, channels_last, dtype, spelled(names), times, zoned=zoned)

    def numbers(self, X: Any) -> Any:
        """An array or CSR matrix of this shape and order of columns, in full precision."""
        if count_rows(X) == 0:
            return np.empty((0, *self.shape), np.uint8)
        if is_table(X):
            X = in_column_order(X, self.columns or self.other_names or ())
            self._check_times(X)
        rows = _numeric(X, self.times)
        return rows if rows.shape[1:] == self.shape else self._rearranged(rows)

    def read(self, X: Any) -> Any:
        """The rows as the network takes them. Integers stay integers, for embeddings."""
        rows = self.numbers(X)
        if self.offsets is not None:
            rows = (rows.toarray() if sparse.issparse(rows) else rows) - np.array(self.offsets)
        if rows.dtype.kind == "f" and rows.dtype != self.dtype:
            with np.errstate(over="ignore"):  # Reported, with the task, as an infinite value.
                return rows.astype(self.dtype)
        return rows

    def _check_times(self, X: Any) -> None:
        names = column_names(X)
        if self.times is not None and (found := time_columns(X)) != self.times:
            changed = [names[i] for i in sorted({*found} ^ {*self.times}) if i < len(names)]
            raise ValueError(
                f"Columns {changed} hold dates or durations in some tasks, and not in others. Give "
                "each column one type."
            )
        if self.zoned is not None:
            check_zones(X, self.zoned)

    def _rearranged(self, rows: Any) -> Any:
        shape = rows.shape[1:]
        if len(shape) == 3 and (shape[2], shape[0], shape[1]) == self.shape:
            return rows.transpose(0, 3, 1, 2)
        squeezed = tuple(size for size in shape if size != 1)
        if len(shape) > 1 and squeezed == tuple(size for size in self.shape if size != 1):
            return rows.reshape(len(rows), *self.shape)
        if len(shape) == len(self.shape) == 1:
            raise ValueError(
                f"X has {shape[0]} features, but {self.shape[0]} are expected. "
                "Give all tasks the same features."
            )
        remedy = (
            "For a single row, pass X[None]." if len(shape) < len(self.shape) else "Resize them."
        )
        raise ValueError(f"Rows have shape {shape}, but {self.shape} is expected. {remedy}")


def check_zones(X: Any, zoned: tuple[int, ...]) -> None:
    """Refuse times that have lost their zone since `fit`."""
    dtypes = nw.from_native(X, eager_only=True).schema.dtypes()
    if lost := [i for i in zoned if i < len(dtypes) and not getattr(dtypes[i], "time_zone", None)]:
        raise ValueError(
            f"Column {column_names(X)[lost[0]]!r} had a time zone in fit, and now has none. Say "
            "which its clock shows, with .dt.tz_localize(...)."
        )


def first_non_finite_row(rows: Any) -> int | None:
    if rows.dtype.kind != "f":
        return None
    values = rows.data if sparse.issparse(rows) else rows
    finite = np.isfinite(values)
    if finite.all():
        return None
    first = int(np.argmin(finite))
    if sparse.issparse(rows):
        return int(np.searchsorted(rows.indptr, first, side="right")) - 1
    return first // rows[0].size


def _numeric(X: Any, times: tuple[int, ...] | None) -> Any:
    X = indexable(X)
    if sparse.issparse(X):
        rows = sparse.csr_matrix(X)
    elif times and is_table(X):
        rows = _table_with_seconds(X, times)
    else:
        rows = to_numpy(X)
        if times is not None and holds_times(rows):
            rows = as_seconds(rows)
        elif times is None and rows.dtype.kind == "O" and hasattr(X, "iloc"):
            rows = _table_with_ticks(X, rows)
    if rows.dtype.kind == "O":
        rows = _objects_as_numbers(rows, column_names(X))
    if rows.dtype.kind not in "biuf":
        raise ValueError(
            f"X holds {'text' if rows.dtype.kind in 'UST' else rows.dtype}, not real numbers. Put "
            "an encoder in front with skmeta.make_task_pipeline."
        )
    if rows.ndim < 2:
        raise ValueError(
            f"X has shape {rows.shape}; expected one row per example. For a single feature, use "
            "X.reshape(-1, 1); for a single row, X.reshape(1, -1)."
        )
    return rows


def _table_with_ticks(X: Any, objects: np.ndarray) -> np.ndarray:
    """Dates in their column's own unit, as the first release's models learned them."""
    if any(isinstance(value, str) for value in objects.flat):
        return objects
    try:
        return X.to_numpy(dtype=np.float64, na_value=np.nan)
    except (TypeError, ValueError):
        return objects


def _table_with_seconds(X: Any, times: tuple[int, ...]) -> np.ndarray:
    columns = columns_of(X)
    for place in times:
        columns[place] = as_seconds(columns[place])
    return np.column_stack([c if c.dtype.kind in "biuf" else c.astype(object) for c in columns])


def _objects_as_numbers(rows: np.ndarray, names: tuple[Any, ...]) -> np.ndarray:
    is_text = np.frompyfunc(lambda value: isinstance(value, str), 1, 1)(rows).astype(bool)
    if is_text.any():
        if not names:
            return rows.astype(str)
        with_text = [name for name, text in zip(names, is_text.any(0), strict=True) if text]
        raise ValueError(
            f"Columns {with_text} hold text. Encode them, for example with a ColumnTransformer in "
            "skmeta.make_task_pipeline."
        )
    if rows.size and isinstance(rows.flat[0], Mapping):
        raise ValueError(
            "Each row of X is a dict; expected numbers. Pick one of its arrays, or put a "
            "DictVectorizer in front with skmeta.make_task_pipeline."
        )
    try:
        return np.frompyfunc(_as_number, 1, 1)(rows).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"X holds objects that are not numbers ({error}). Encode them.") from None


def _as_number(value: Any) -> Any:
    return np.nan if value is pd.NA else value
