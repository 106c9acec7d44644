"""Uniform access to whatever holds a user's rows.

That may be an array, a tensor, a sparse matrix, a list, or a table of pandas, polars or pyarrow.
The functions read dates as seconds, inspect a table's columns, and count, take and stack rows.
"""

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
    """Return whether an array holds dates, clock times or durations."""
    if values.dtype.kind == "O":
        return any(issubclass(kind, _TIME_TYPES) for kind in set(map(type, values.flat)))
    return values.dtype.kind in "mM"


def as_seconds(values: np.ndarray) -> np.ndarray:
    """Return durations in seconds, and dates in seconds since 1970 in UTC. NaT becomes NaN.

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
    if value != value:  # Only NaT differs from itself.
        return np.nan
    if isinstance(value, time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    if isinstance(value, timedelta | np.timedelta64):
        return float(as_seconds(np.array(np.timedelta64(value))))
    if getattr(value, "tzinfo", None):
        value = value.astimezone(UTC).replace(tzinfo=None)  # type: ignore[union-attr]
    return float(as_seconds(np.array(np.datetime64(value))))


def is_table(X: Any) -> bool:
    """Return whether ``X`` is a dataframe of any library, even a lazy one."""
    return hasattr(type(X), "columns")


def column_names(X: Any) -> tuple[Any, ...]:
    """Return a table's column names, which in pandas may be numbers or tuples; else ``()``."""
    if not is_table(X):
        return ()
    return tuple(X.column_names if nw.dependencies.is_pyarrow_table(X) else X.columns)


def spelled(names: Sequence[Any]) -> tuple[str, ...]:
    """Return column names as text, so that 2024 and the "2024" of a CSV file are one name."""
    return tuple(str(spelled(name) if isinstance(name, tuple) else name) for name in names)


def in_column_order(X: Any, expected: tuple[str, ...]) -> Any:
    """Return a table with its columns in the order of the ``expected`` names.

    Arrays go by position. So does a table whose names differ from those expected, if either side
    has pandas' default names, 0, 1, 2... Any other difference is an error.
    """
    names = spelled(column_names(X))
    if not names or not expected or names == expected:
        return X
    if sorted(names) == sorted(expected) and len(set(names)) == len(names):
        position_of = {name: position for position, name in enumerate(names)}
        order = [position_of[name] for name in expected]
        return nw.from_native(X, eager_only=True)[:, order].to_native()
    if are_default_names(names) or are_default_names(expected):
        return X
    if set(names) == set(expected):
        counts = Counter(names) | Counter(expected)
        raise repeated_names_error([name for name, count in counts.items() if count > 1])
    raise ValueError(
        f"Columns {sorted(set(expected) - set(names))} are missing and "
        f"{sorted(set(names) - set(expected))} are new. Give all tasks the same."
    )


def are_default_names(names: tuple[str, ...]) -> bool:
    """Return whether column names are just their positions, as in a frame made from an array."""
    return names == spelled(range(len(names)))


def repeated_names_error(repeated: list[str]) -> ValueError:
    """Return the error for a table in which several columns have one name."""
    return ValueError(f"Several columns share the names {repeated}. Give each its own.")


def as_pandas(column: nw.Series) -> pd.Series:
    """Return a column of any library as a pandas Series, keeping its type, zone and nulls."""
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
    """Return a column as an array of its own type.

    Dates with a zone come in UTC, and periods as their start.
    """
    if column.dtype == nw.Categorical:  # pyarrow's own array turns a null into another level.
        return np.asarray(as_pandas(column))
    if isinstance(getattr(column.to_native(), "dtype", None), pd.PeriodDtype):
        return column.to_native().dt.start_time.to_numpy()
    return column.to_numpy()


def columns_of(X: Any) -> list[np.ndarray]:
    """Return each column of a table as an array of its own type."""
    return [column_values(column) for column in nw.from_native(X, eager_only=True).iter_columns()]


def check_same_rows(X: Any, **beside: Any) -> None:
    """Refuse a pandas column, such as ``y``, that has the index of ``X`` in another order."""
    if not isinstance(X, pd.DataFrame | pd.Series):
        return
    for name, values in beside.items():
        if not isinstance(values, pd.DataFrame | pd.Series):
            continue
        if len(X.index) != len(values.index) or X.index.equals(values.index):
            continue
        if X.index.isin(values.index).all() and values.index.isin(X.index).all():
            raise ValueError(
                f"{name} has the index labels of X in another order, so it is unclear which value "
                f"belongs to which row. Pass {name}.loc[X.index] to match them by index, or "
                f"{name}.to_numpy() to match them by position."
            )


def column_zones(X: Any) -> list[str | None]:
    """Return the time zone of each column of a table, or None for a column without one."""
    dtypes = nw.from_native(X, eager_only=True).schema.dtypes()
    return [getattr(dtype, "time_zone", None) for dtype in dtypes]


def lost_zone_error(column: Any, zone: str | None = None, example: str | None = None) -> ValueError:
    """Return the error for a column of dates that had a time zone in ``fit``, and has lost it."""
    former_zone = "a time zone" if zone is None else f"the zone {zone}"
    as_in = "" if example is None else f", as in {example!r}"
    return ValueError(
        f"Column {column!r} had {former_zone} in fit, and now has none{as_in}. Say which its clock "
        "shows, with .dt.tz_localize(...)."
    )


def time_columns(X: Any) -> tuple[int, ...]:
    """Return the positions of a table's dates and durations, or ``()`` if ``X`` is no table."""
    if not is_table(X):
        return ()
    if hasattr(X, "iloc") and all(dtype.kind in "biuf" for dtype in X.dtypes.tolist()):
        return ()  # This test is several times as quick, and small tables come by the thousand.
    table = nw.from_native(X, eager_only=True)
    positions = []
    for position, dtype in enumerate(table.schema.dtypes()):
        holds_objects = dtype in (nw.Object, nw.Unknown)
        if dtype.is_temporal() or (
            holds_objects and holds_times(column_values(table[:, position]))
        ):
            positions.append(position)
    return tuple(positions)


def stack_columns(columns: list[np.ndarray]) -> np.ndarray:
    """Return columns side by side, as objects unless all are numbers."""
    return np.column_stack(
        [column if column.dtype.kind in "biuf" else column.astype(object) for column in columns]
    )


def count_rows(X: Any) -> int:
    """Return the number of rows in ``X``, and refuse what holds no rows."""
    if isinstance(X, np.ndarray) and X.ndim:
        return len(X)
    check_holds_rows(X)
    if hasattr(X, "shape") and len(X.shape) > 0:
        return int(X.shape[0])
    if isinstance(X, str) or not hasattr(X, "__len__"):
        raise ValueError(f"Expected rows, such as an array or a list; got {type(X).__name__}.")
    return len(X)


def check_holds_rows(X: Any) -> None:
    """Refuse a dict, a groupby or a lazy table in place of rows, and give the remedy."""
    if isinstance(X, Mapping) and not sparse.issparse(X):
        raise ValueError(
            f"X is a dict, with the keys {list(X)[:5]}; expected one array or table. For named "
            "columns, make a DataFrame. For a tokenizer's output, pass X['input_ids'] and let the "
            "module find the padding, or stack the arrays along axis 1."
        )
    if is_groupby(X):
        raise ValueError("X is a groupby. Pass the table and its ids to skmeta.tasks_from_groups.")
    if not is_table(X) or isinstance(X, pd.DataFrame):
        return  # A pandas frame is never lazy, and small ones come by the thousand.
    if isinstance(nw.from_native(X, pass_through=True), nw.LazyFrame):
        raise ValueError(
            f"X is a lazy table ({type(X).__name__}). Load it, with X.collect() or X.compute()."
        )


def is_groupby(X: Any) -> bool:
    """Return whether ``X`` is the result of grouping a table, in any library."""
    return type(X).__name__.endswith("GroupBy")


def indexable(X: Any) -> Any:
    """Return sparse rows, of scipy or torch, in a form from which rows can be taken.

    Other containers are returned as they are.
    """
    if hasattr(X, "detach") and "sparse" in str(X.layout):
        if X.ndim != 2 or X.dense_dim():
            return X.to_dense()
        cells = X.detach().to_sparse_coo().coalesce()
        places = tuple(to_numpy(cells.indices()))
        return sparse.csr_matrix((to_numpy(cells.values()), places), shape=tuple(X.shape))
    return X.tocsr() if sparse.issparse(X) else X


def take_rows(X: Any, positions: np.ndarray | slice) -> Any:
    """Return the rows of ``X`` at these positions, in the same kind of container."""
    if isinstance(X, np.ndarray):
        return X[positions]
    if hasattr(X, "iloc"):
        return X.iloc[positions]
    if isinstance(X, list | tuple) and isinstance(positions, np.ndarray):
        return [X[i] for i in positions]
    if hasattr(X, "take") and hasattr(X, "slice") and isinstance(positions, np.ndarray):
        return X.take(positions)  # pyarrow
    return indexable(X)[positions]


def stack_rows(blocks: Sequence[Any]) -> Any:
    """Return a new container with the rows of all blocks. Tables must share a column order."""
    blocks = [indexable(block) if hasattr(block, "detach") else block for block in blocks]
    first = blocks[0]
    if any(sparse.issparse(block) for block in blocks):
        return sparse.vstack([sparse.csr_matrix(block) for block in blocks], format="csr")
    if hasattr(first, "iloc"):
        return pd.concat(blocks, ignore_index=True)
    if is_table(first):
        return nw.concat([nw.from_native(block, eager_only=True) for block in blocks]).to_native()
    if isinstance(first, list | tuple) and len(first) > 0 and isinstance(first[0], str):
        return [text for block in blocks for text in block]
    return np.concatenate([to_numpy(block) for block in blocks])


def unshared(X: Any) -> Any:
    """Return a copy for a transformer, which with ``copy=False`` would write into the original."""
    if isinstance(X, np.ma.MaskedArray):
        return to_numpy(X).copy()
    return X.copy() if hasattr(X, "copy") else deepcopy(indexable(X))


def to_numpy(values: Any) -> np.ndarray:
    """Return any dense container as an array. A masked cell becomes a gap: NaN or NaT."""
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
        return stack_columns(columns_of(values))
    if type(values).__module__ == "pyarrow.lib":  # An array, whose nulls numpy may not see.
        return np.asarray(values.to_pandas())
    try:
        return np.asarray(values)
    except ValueError:
        raise ValueError("The rows differ in length. Pad them to one shape.") from None


def _needs_converting(row: Any) -> bool:
    """Return whether numpy would misread a list of such rows: tensors, or masked arrays."""
    return hasattr(row, "detach") or isinstance(row, np.ma.MaskedArray)


def _with_gaps(masked: Any) -> np.ndarray:
    """Return a masked array as a plain one, with NaN or NaT in its masked cells."""
    kind = masked.dtype.kind
    if kind in "mM":
        return masked.filled(masked.dtype.type("NaT"))
    if kind in "biuf":
        return masked.astype(masked.dtype if kind == "f" else np.float64).filled(np.nan)
    return np.where(masked.mask, np.nan, masked.data.astype(object))


def distinct_values(name: str, column: pd.Series) -> tuple[list[Any], np.ndarray]:
    """Return a column's distinct values, and each row's position among them (-1 for a null)."""
    try:
        codes, values = pd.factorize(column)
    except TypeError as error:
        raise TypeError(
            f"Column {name!r} holds nested values ({error}). Each argument must be a string, a "
            "date or a number: flatten the column, or drop it."
        ) from None
    return values.tolist(), codes
