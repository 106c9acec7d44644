"""Tables of pandas, polars or pyarrow: their column names, their order, and their dates."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from .times import holds_times


def is_table(X: Any) -> bool:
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


def columns_of(X: Any) -> list[np.ndarray]:
    """Each column as an array of its own type. Dates with a zone come in UTC."""
    return [column.to_numpy() for column in nw.from_native(X, eager_only=True).iter_columns()]


def time_columns(X: Any) -> tuple[int, ...]:
    """The positions of a table's dates and durations."""
    if hasattr(X, "iloc") and all(dtype.kind in "biuf" for dtype in X.dtypes.tolist()):
        return ()  # Several times as quick, and small tables come by the thousand.
    table = nw.from_native(X, eager_only=True)
    return tuple(
        place
        for place, dtype in enumerate(table.schema.dtypes())
        if dtype.is_temporal() or (dtype == nw.Object and holds_times(table[:, place].to_numpy()))
    )
