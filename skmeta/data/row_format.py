"""The format that all rows of a model share, and reading rows into arrays of that format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from .containers import (
    as_seconds,
    check_holds_rows,
    column_names,
    column_zones,
    columns_of,
    count_rows,
    holds_times,
    in_column_order,
    indexable,
    is_table,
    lost_zone_error,
    spelled,
    stack_columns,
    time_columns,
    to_numpy,
)

MAX_ROW_SIZE = 2**26


class TextError(ValueError):
    """Rows hold text where numbers are needed."""


@dataclass(frozen=True)
class RowFormat:
    """A RowFormat holds the shape and column names that all rows of a model must have.

    Images are kept channels first. Each field's default switches its feature off, so a stored
    format that lacks the field reads rows as its model learned them.
    """

    shape: tuple[int, ...]  # Of one row.
    columns: tuple[str, ...] | None = None  # The column names, if all are strings.
    channels_last: bool = False  # How the first rows came, which a user's module may expect.
    dtype: str = "float32"
    other_names: tuple[str, ...] | None = None  # The names as text, if not all are strings.
    times: tuple[int, ...] = ()  # The positions of the dates and durations, read in seconds.
    offsets: tuple[float, ...] | None = None  # Taken off each column before it is rounded.
    split_by_group: bool = False  # An (X, y) pair's group joins its features in deciding its split.
    derived: tuple[int, ...] = ()  # Columns made from others, which tell no more rows apart.
    # The positions of the dates whose zone is not UTC, so that their clock is not their time.
    # They must keep a zone.
    zoned: tuple[int, ...] = ()
    fills: tuple[float, ...] | None = None  # What stands for a gap in each column of a frame.

    @classmethod
    def of(cls, X: Any, dtype: str = "float32") -> "RowFormat":
        """Return the format of the rows ``X``, for a network whose floats have this ``dtype``."""
        check_holds_rows(X)
        times = time_columns(X)
        shape = _as_numeric_rows(X, times).shape[1:]
        if not 0 < np.prod(shape) <= MAX_ROW_SIZE:
            raise ValueError(f"Rows have shape {shape}; expected 1 to {MAX_ROW_SIZE:,} values.")
        channels_last = len(shape) == 3 and shape[2] <= 4 < shape[0]
        if channels_last:
            shape = (shape[2], shape[0], shape[1])
        zoned: tuple[int, ...] = ()
        if times:
            zoned = tuple(i for i, zone in enumerate(column_zones(X)) if zone not in (None, "UTC"))
        names = column_names(X)
        if all(isinstance(name, str) for name in names):
            columns = spelled(names) or None
            return cls(shape, columns, channels_last, dtype, times=times, zoned=zoned)
        return cls(shape, None, channels_last, dtype, spelled(names), times, zoned=zoned)

    def numbers(self, X: Any) -> Any:
        """Return ``X`` as an array or CSR matrix in this format, but in its full precision."""
        if count_rows(X) == 0:
            return np.empty((0, *self.shape), np.uint8)
        if is_table(X):
            X = in_column_order(X, self.columns or self.other_names or ())
            self._check_time_columns(X)
            self._check_zones(X)
        rows = _as_numeric_rows(X, self.times)
        if rows.shape[1:] != self.shape:
            return self._reshaped(rows)
        if self.fills is not None and is_table(X) and np.isnan(rows).any():
            return np.where(np.isnan(rows), self.fills, rows)
        return rows

    def read(self, X: Any) -> Any:
        """Return ``X`` as the network takes it. Integers stay integers, for embeddings."""
        rows = self.numbers(X)
        if self.offsets is not None:
            rows = (rows.toarray() if sparse.issparse(rows) else rows) - np.array(self.offsets)
        if rows.dtype.kind == "f" and rows.dtype != self.dtype:
            with np.errstate(over="ignore"):  # It is reported later, as a task's infinite value.
                return rows.astype(self.dtype)
        return rows

    def _check_time_columns(self, X: Any) -> None:
        differing = sorted(set(time_columns(X)) ^ set(self.times))
        if differing:
            names = column_names(X)
            changed = [names[i] for i in differing if i < len(names)]
            raise ValueError(
                f"Columns {changed} hold dates or durations either here or in the first task of "
                "the fit, but not in both. Give each column one type."
            )

    def _check_zones(self, X: Any) -> None:
        """Refuse dates that have lost their zone since ``fit``."""
        if not self.zoned:
            return
        for position, zone in enumerate(column_zones(X)):
            if position in self.zoned and not zone:
                raise lost_zone_error(column_names(X)[position])

    def _reshaped(self, rows: Any) -> Any:
        """Move channels first, or add or drop axes of length 1. Refuse any other shape."""
        shape = rows.shape[1:]
        if len(shape) == 3 and (shape[2], shape[0], shape[1]) == self.shape:
            return rows.transpose(0, 3, 1, 2)
        squeezed = tuple(size for size in shape if size != 1)
        if len(shape) > 1 and squeezed == tuple(size for size in self.shape if size != 1):
            return rows.reshape(len(rows), *self.shape)
        if len(shape) == len(self.shape) == 1:
            raise ValueError(
                f"X has {shape[0]} features, but {self.shape[0]} are expected. "
                "Give all rows the same features."
            )
        remedy = (
            "For a single row, pass X[None]." if len(shape) < len(self.shape) else "Resize them."
        )
        raise ValueError(f"Rows have shape {shape}, but {self.shape} is expected. {remedy}")


def first_non_finite_row(rows: Any) -> int | None:
    """Return the position of the first row that holds NaN or infinity, or None."""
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


def _as_numeric_rows(X: Any, times: tuple[int, ...]) -> Any:
    """Return ``X`` as an array or CSR matrix of numbers. The columns at ``times`` are dates."""
    X = indexable(X)
    if sparse.issparse(X):
        rows = sparse.csr_matrix(X)
    elif times and is_table(X):
        rows = _table_with_seconds(X, times)
    else:
        rows = to_numpy(X)
        if holds_times(rows):
            rows = as_seconds(rows)
    if rows.dtype.kind == "O":
        rows = _objects_as_numbers(rows, column_names(X))
    if rows.dtype.kind not in "biuf":
        is_text = rows.dtype.kind in "UST"
        raise (TextError if is_text else ValueError)(
            f"X holds {'text' if is_text else rows.dtype}, not real numbers. Put an encoder in "
            "front with skmeta.make_task_pipeline."
        )
    if rows.ndim < 2:
        raise ValueError(
            f"X has shape {rows.shape}; expected one row per example. For a single feature, use "
            "X.reshape(-1, 1); for a single row, X.reshape(1, -1)."
        )
    return rows


def _table_with_seconds(X: Any, times: tuple[int, ...]) -> np.ndarray:
    """Return a table as an array, with the columns at ``times`` in seconds."""
    columns = columns_of(X)
    for position in times:
        columns[position] = as_seconds(columns[position])
    return stack_columns(columns)


def _objects_as_numbers(rows: np.ndarray, names: tuple[Any, ...]) -> np.ndarray:
    """Return an array of objects as floats. Unnamed text is left for the caller to refuse."""
    is_text = np.frompyfunc(lambda value: isinstance(value, str), 1, 1)(rows).astype(bool)
    if is_text.any():
        if not names:
            return rows.astype(str)
        with_text = [name for name, text in zip(names, is_text.any(0), strict=True) if text]
        raise TextError(
            f"Columns {with_text} hold text. Encode them, for example with a ColumnTransformer in "
            "skmeta.make_task_pipeline."
        )
    if rows.size and isinstance(rows.flat[0], Mapping):
        raise ValueError(
            "Each row of X is a dict; expected numbers. Pick one of its arrays, or put a "
            "DictVectorizer in front with skmeta.make_task_pipeline."
        )
    try:
        return np.frompyfunc(_nan_for_missing, 1, 1)(rows).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"X holds objects that are not numbers ({error}). Encode them.") from None


def _nan_for_missing(value: Any) -> Any:
    return np.nan if value is pd.NA else value
