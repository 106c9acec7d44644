"""Tables of pandas, polars or pyarrow: their column names, their order, and their dates."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from .times import holds_times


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
