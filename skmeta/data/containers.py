"""Whatever holds a user's rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from datetime import UTC, date, time, timedelta
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

_TIME_TYPES = (date, time, timedelta, np.datetime64, np.timedelta64)
_EPOCH = np.datetime64(0, "s")
_SECOND = np.timedelta64(1, "s")


def holds_times(values: np.ndarray) -> bool:
    if values.dtype.kind == "O":
        return any(issubclass(kind, _TIME_TYPES) for kind in set(map(type, values.flat)))
    return values.dtype.kind in "mM"


def as_seconds(values: np.ndarray) -> np.ndarray:
    """Durations in seconds, and dates in seconds since 1970 in UTC. NaT becomes NaN.

    A date without a zone is taken to be in UTC. Among objects, those that are no times stay.
    """
    if values.dtype.kind == "M":
        return (values - _EPOCH) / _SECOND
    if values.dtype.kind == "m":
        if np.datetime_data(values.dtype)[0] in ("Y", "M"):
            values = values.astype("timedelta64[s]")  # Of average length.
        return values / _SECOND
    return np.frompyfunc(_object_as_seconds, 1, 1)(values)


def _object_as_seconds(value: Any) -> Any:
    if not isinstance(value, _TIME_TYPES):
        return value
    if value != value:
        return np.nan
    if isinstance(value, time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    if isinstance(value, timedelta | np.timedelta64):
        return float(as_seconds(np.array(np.timedelta64(value))))
    if getattr(value, "tzinfo", None):
        value = value.astimezone(UTC).replace(tzinfo=None)  # type: ignore[union-attr]
    return float(as_seconds(np.array(np.datetime64(value))))


def is_table(X: Any) -> bool:
    """Also true of a lazy one."""
    return hasattr(type(X), "columns")


def column_names(X: Any) -> tuple[Any, ...]:
    """Empty for what is no table. In pandas, names may be numbers or tuples."""
    if not is_table(X):
        return ()
    return tuple(X.column_names if nw.dependencies.is_pyarrow_table(X) else X.columns)


def spelled(names: Sequence[Any]) -> tuple[str, ...]:
    """Column names as text, so that 2024 and the "2024" of a CSV file are one name."""
    return tuple(str(spelled(name) if isinstance(name, tuple) else name) for name in names)


def in_column_order(X: Any, expected: tuple[str, ...]) -> Any:
    """A table with its columns in the order of the ``expected`` names.

    Arrays go by position. So do tables that differ if either has pandas' default names, 0, 1, 2...
    """
    names = spelled(column_names(X))
    if not names or not expected or names == expected:
        return X
    if sorted(names) == sorted(expected) and len(set(names)) == len(names):
        places = {name: place for place, name in enumerate(names)}
        return nw.from_native(X, eager_only=True)[:, [places[n] for n in expected]].to_native()
    if _are_positions(names) or _are_positions(expected):
        return X
    if set(names) == set(expected):
        repeated = [
            name for name, count in (Counter(names) | Counter(expected)).items() if count > 1
        ]
        raise ValueError(f"Several columns share the names {repeated}. Give each its own.")
    raise ValueError(
        f"Columns {sorted(set(expected) - set(names))} are missing and "
        f"{sorted(set(names) - set(expected))} are new. Give all tasks the same."
    )


def _are_positions(names: tuple[str, ...]) -> bool:
    return names == spelled(range(len(names)))


def as_pandas(column: nw.Series) -> pd.Series:
    """With its type, zone and nulls."""
    native = column.to_native()
    if column.implementation.is_pyarrow():
        return native.to_pandas()
    if not column.implementation.is_polars():
        is_arrow = isinstance(native.dtype, pd.ArrowDtype)
        return native.array.__arrow_array__().to_pandas() if is_arrow else native
    # polars converts to pandas only through pyarrow, which a user need not have.
    dtype = column.dtype
    if isinstance(dtype, nw.Enum):
        return pd.Series(pd.Categorical(column.to_list(), dtype.categories, ordered=True))
    if dtype == nw.Categorical:
        return pd.Series(column.to_list(), dtype="category")
    series = pd.Series(column.to_list() if dtype.is_nested() else column.to_numpy())
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return series.dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    return series


def column_values(column: nw.Series) -> np.ndarray:
    """An array of the column's own type. Dates with a zone come in UTC, periods as their start."""
    if column.dtype == nw.Categorical:  # pyarrow's own array turns a null into another level.
        return np.asarray(as_pandas(column))
    if isinstance(getattr(column.to_native(), "dtype", None), pd.PeriodDtype):
        return column.to_native().dt.start_time.to_numpy()
    return column.to_numpy()


def columns_of(X: Any) -> list[np.ndarray]:
    return [column_values(column) for column in nw.from_native(X, eager_only=True).iter_columns()]


def check_same_rows(X: Any, **beside: Any) -> None:
    """Refuse a pandas column that has the index labels of ``X`` in another order."""
    for name, values in beside.items():
        if not all(isinstance(part, pd.DataFrame | pd.Series) for part in (X, values)):
            continue
        first, second = X.index, values.index
        if len(first) != len(second) or first.equals(second):
            continue
        if first.isin(second).all() and second.isin(first).all():
            raise ValueError(
                f"{name} has the index labels of X in another order, so it is unclear which value "
                f"belongs to which row. Pass {name}.loc[X.index] to match them by index, or "
                f"{name}.to_numpy() to match them by position."
            )


def zoned_columns(X: Any) -> tuple[int, ...]:
    """The positions of the dates whose zone is not UTC, and whose clock is thus not their time."""
    dtypes = nw.from_native(X, eager_only=True).schema.dtypes()
    zones = [getattr(dtype, "time_zone", None) for dtype in dtypes]
    return tuple(place for place, zone in enumerate(zones) if zone not in (None, "UTC"))


def time_columns(X: Any) -> tuple[int, ...]:
    """The positions of a table's dates and durations."""
    if hasattr(X, "iloc") and all(dtype.kind in "biuf" for dtype in X.dtypes.tolist()):
        return ()  # Several times as quick, and small tables come by the thousand.
    table = nw.from_native(X, eager_only=True)
    return tuple(
        place
        for place, dtype in enumerate(table.schema.dtypes())
        if dtype.is_temporal()
        or (dtype in (nw.Object, nw.Unknown) and holds_times(column_values(table[:, place])))
    )


def count_rows(X: Any) -> int:
    if isinstance(X, np.ndarray) and X.ndim:
        return len(X)
    check_holds_rows(X)
    if hasattr(X, "shape") and len(X.shape) > 0:
        return int(X.shape[0])
    if isinstance(X, str) or not hasattr(X, "__len__"):
        raise ValueError(f"Expected rows, such as an array or a list; got {type(X).__name__}.")
    return len(X)


def check_holds_rows(X: Any) -> None:
    """Refuse, with its remedy, what often stands in for rows and is none."""
    if isinstance(X, Mapping) and not sparse.issparse(X):
        raise ValueError(
            f"X is a dict, with the keys {list(X)[:5]}; expected one array or table. For named "
            "columns, make a DataFrame. For a tokenizer's output, pass X['input_ids'] and let the "
            "module find the padding, or stack the arrays along axis 1."
        )
    if is_groupby(X):
        raise ValueError("X is a groupby. Pass the table and its ids to skmeta.tasks_from_groups.")
    is_pandas = isinstance(X, pd.DataFrame)  # Small ones come by the thousand.
    if (
        is_table(X)
        and not is_pandas
        and isinstance(nw.from_native(X, pass_through=True), nw.LazyFrame)
    ):
        raise ValueError(
            f"X is a lazy table ({type(X).__name__}). Load it, with X.collect() or X.compute()."
        )


def is_groupby(X: Any) -> bool:
    return type(X).__name__.endswith("GroupBy")


def indexable(X: Any) -> Any:
    """Sparse rows, of scipy or of torch, in a form from which rows can be taken."""
    if hasattr(X, "detach") and "sparse" in str(X.layout):
        if X.ndim != 2 or X.dense_dim():
            return X.to_dense()
        cells = X.detach().to_sparse_coo().coalesce()
        places = tuple(to_numpy(cells.indices()))
        return sparse.csr_matrix((to_numpy(cells.values()), places), shape=tuple(X.shape))
    return X.tocsr() if sparse.issparse(X) else X


def take_rows(X: Any, positions: np.ndarray | slice) -> Any:
    if isinstance(X, np.ndarray):
        return X[positions]
    if hasattr(X, "iloc"):
        return X.iloc[positions]
    if isinstance(X, list | tuple) and isinstance(positions, np.ndarray):
        return [X[i] for i in positions]
    if hasattr(X, "take") and hasattr(X, "slice") and isinstance(positions, np.ndarray):
        return X.take(positions)  # pyarrow
    return indexable(X)[positions]


def stack_rows(parts: Sequence[Any]) -> Any:
    """A new container with the rows of all parts. Tables must have their columns in one order."""
    parts = [indexable(part) if hasattr(part, "detach") else part for part in parts]
    first = parts[0]
    if any(sparse.issparse(part) for part in parts):
        return sparse.vstack([sparse.csr_matrix(part) for part in parts], format="csr")
    if hasattr(first, "iloc"):
        return pd.concat(parts, ignore_index=True)
    if is_table(first):
        return nw.concat([nw.from_native(part, eager_only=True) for part in parts]).to_native()
    if isinstance(first, list | tuple) and len(first) > 0 and isinstance(first[0], str):
        return [text for part in parts for text in part]
    return np.concatenate([to_numpy(part) for part in parts])


def unshared(X: Any) -> Any:
    """A copy to hand to a transformer, which with ``copy=False`` would write into the original."""
    if isinstance(X, np.ma.MaskedArray):
        return to_numpy(X).copy()
    return X.copy() if hasattr(X, "copy") else deepcopy(indexable(X))


def to_numpy(values: Any) -> np.ndarray:
    """An array, in which a masked cell is a gap: NaN or NaT."""
    if type(values) is np.ndarray:
        return values
    if np.ma.is_masked(values):
        return _with_gaps(values)
    if hasattr(type(values), "detach"):
        values = values.detach().cpu().to_dense()
        return (values.float() if "bfloat" in str(values.dtype) else values).numpy()
    if isinstance(values, list | tuple) and len(values) > 0 and _needs_converting(values[0]):
        return np.array([to_numpy(value) for value in values])
    if nw.dependencies.is_pyarrow_table(values):
        columns = columns_of(values)
        are_numbers = all(column.dtype.kind in "biuf" for column in columns)
        return np.column_stack([c if are_numbers else c.astype(object) for c in columns])
    if type(values).__module__ == "pyarrow.lib":  # An array, whose nulls numpy may not see.
        return np.asarray(values.to_pandas())
    try:
        return np.asarray(values)
    except ValueError:
        raise ValueError("The rows differ in length. Pad them to one shape.") from None


def _needs_converting(row: Any) -> bool:
    return hasattr(row, "detach") or isinstance(row, np.ma.MaskedArray)


def _with_gaps(masked: Any) -> np.ndarray:
    kind = masked.dtype.kind
    if kind in "mM":
        return masked.filled(masked.dtype.type("NaT"))
    if kind in "biuf":
        return masked.astype(masked.dtype if kind == "f" else np.float64).filled(np.nan)
    return np.where(masked.mask, np.nan, masked.data.astype(object))


def distinct_values(name: str, column: pd.Series) -> tuple[list[Any], np.ndarray]:
    """A column's distinct values, and each row's place among them: -1 for a null."""
    try:
        codes, values = pd.factorize(column)
    except TypeError as error:
        raise TypeError(
            f"Column {name!r} holds nested values ({error}). Each argument must be a string, a "
            "date or a number: flatten the column, or drop it."
        ) from None
    return values.tolist(), codes
