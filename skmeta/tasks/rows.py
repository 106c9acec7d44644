"""Rows as users hold them, and their conversion to the numeric arrays that networks take."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

MAX_ROW_SIZE = 2**26


def count_rows(X: Any) -> int:
    if hasattr(X, "shape") and len(X.shape) > 0:
        return int(X.shape[0])
    if isinstance(X, str) or not hasattr(X, "__len__"):
        raise ValueError(f"Expected rows, such as an array or a list; got {type(X).__name__}.")
    return len(X)


def take_rows(X: Any, positions: np.ndarray | slice) -> Any:
    if hasattr(X, "iloc"):
        return X.iloc[positions]
    if isinstance(X, list | tuple) and isinstance(positions, np.ndarray):
        return [X[i] for i in positions]
    return (X.tocsr() if sparse.issparse(X) else X)[positions]


def stack_rows(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if any(sparse.issparse(part) for part in parts):
        return sparse.vstack([sparse.csr_matrix(part) for part in parts], format="csr")
    if hasattr(first, "iloc"):
        import pandas as pd

        return pd.concat(parts, ignore_index=True)
    if hasattr(first, "columns"):
        import polars as pl

        return pl.concat(parts)
    if isinstance(first, list | tuple) and len(first) > 0 and isinstance(first[0], str):
        return [text for part in parts for text in part]
    return np.concatenate([to_numpy(part) for part in parts])


def unshared(X: Any) -> Any:
    """A copy to hand to a transformer, which with ``copy=False`` would write into the original."""
    return X.copy() if hasattr(X, "copy") else deepcopy(X)


def to_numpy(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return (values.float() if "bfloat" in str(values.dtype) else values).numpy()
    if isinstance(values, list | tuple) and len(values) > 0 and hasattr(values[0], "detach"):
        return np.array([to_numpy(value) for value in values])
    try:
        return np.asarray(values)
    except ValueError:
        raise ValueError("The rows differ in length. Pad them to one shape.") from None


@dataclass(frozen=True)
class RowFormat:
    """The shape and column names that all rows must have. Images are kept channels first."""

    shape: tuple[int, ...]
    columns: tuple[str, ...] | None = None
    channels_last: bool = False  # How the first rows came, which a user's module may expect.
    dtype: str = "float32"

    @classmethod
    def of(cls, X: Any, dtype: str = "float32") -> "RowFormat":
        shape = _numeric(X).shape[1:]
        if not 0 < np.prod(shape) <= MAX_ROW_SIZE:
            raise ValueError(f"Rows have shape {shape}; expected 1 to {MAX_ROW_SIZE:,} values.")
        channels_last = len(shape) == 3 and shape[2] <= 4 < shape[0]
        if channels_last:
            shape = (shape[2], shape[0], shape[1])
        return cls(shape, _column_names(X), channels_last, dtype)

    def read(self, X: Any) -> Any:
        """An array or CSR matrix in this format. Integers stay integers, for embeddings."""
        names = _column_names(X)
        if self.columns and names and names != self.columns:
            if sorted(names) != sorted(self.columns):
                raise ValueError(
                    f"Columns {sorted(set(self.columns) - set(names))} are missing and "
                    f"{sorted(set(names) - set(self.columns))} are new. Give all tasks the same."
                )
            X = X[list(self.columns)]
        if count_rows(X) == 0:
            return np.empty((0, *self.shape), np.uint8)
        rows = _numeric(X)
        if rows.shape[1:] != self.shape:
            rows = self._rearranged(rows)
        if rows.dtype.kind == "f" and rows.dtype != self.dtype:
            with np.errstate(over="ignore"):  # Reported, with the task, as an infinite value.
                return rows.astype(self.dtype)
        return rows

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


def _column_names(X: Any) -> tuple[str, ...] | None:
    names = tuple(getattr(X, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def _numeric(X: Any) -> Any:
    rows = sparse.csr_matrix(X) if sparse.issparse(X) else to_numpy(X)
    if rows.dtype.kind == "O":
        rows = _objects_as_numbers(rows, X)
    if rows.dtype.kind not in "biuf":
        raise ValueError(
            f"X holds {'text' if rows.dtype.kind in 'US' else rows.dtype}, not real numbers. Put "
            "an encoder in front with skmeta.make_task_pipeline."
        )
    if rows.ndim < 2:
        raise ValueError(
            f"X has shape {rows.shape}; expected one row per example. For a single feature, use "
            "X.reshape(-1, 1); for a single row, X.reshape(1, -1)."
        )
    return rows


def _objects_as_numbers(rows: np.ndarray, X: Any) -> np.ndarray:
    is_text = np.frompyfunc(lambda value: isinstance(value, str), 1, 1)(rows).astype(bool)
    if is_text.any():
        if not hasattr(X, "columns"):
            return rows.astype(str)
        names = [name for name, text in zip(X.columns, is_text.any(0), strict=True) if text]
        raise ValueError(
            f"Columns {names} hold text. Encode them, for example with a ColumnTransformer in "
            "skmeta.make_task_pipeline."
        )
    try:
        if hasattr(X, "iloc"):
            return X.to_numpy(dtype=np.float64, na_value=np.nan)
        return rows.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"X holds objects that are not numbers ({error}). Encode them.") from None
