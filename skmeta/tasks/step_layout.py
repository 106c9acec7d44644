"""Handing tables to scikit-learn in the column order and time units that it was fitted on."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils.validation import validate_data

from ..data.containers import (
    as_seconds,
    check_holds_rows,
    check_same_rows,
    column_names,
    column_values,
    holds_times,
    in_column_order,
    indexable,
    is_table,
    lost_zone_error,
    spelled,
    time_columns,
    to_numpy,
)


@dataclass(frozen=True)
class TableLayout:
    """A TableLayout records the columns of a transformer's fit, and the units of its dates."""

    names: tuple[str, ...] = ()
    named_by_strings: bool = True  # scikit-learn sees no other names.
    library: str = "pandas"  # The dataframe package of the fit's table, such as polars.
    units: tuple[tuple[str, str, str | None], ...] = ()  # A column's name, unit and zone.
    in_seconds: tuple[str, ...] = ()  # Dates and durations that it takes as plain numbers.
    is_numeric: bool = True  # All columns are, so a later array can be given the fit's names.
    array_in_seconds: bool = False  # The fit got an array of dates, and took it as seconds.

    @classmethod
    def of(cls, X: Any, in_seconds_at: Collection[int] = ()) -> "TableLayout":
        """Return the layout of ``X``. The dates at ``in_seconds_at`` will be given as seconds."""
        if isinstance(X, np.ndarray):
            return cls(array_in_seconds=bool(in_seconds_at))
        names = spelled(column_names(X))
        if not names or len(set(names)) < len(names):
            return cls()
        table = nw.from_native(X, eager_only=True)
        dtypes = table.schema.dtypes()
        in_seconds = tuple(names[place] for place in sorted(in_seconds_at))
        units = tuple(
            (name, dtype.time_unit, getattr(dtype, "time_zone", None))
            for name, dtype in zip(names, dtypes, strict=True)
            if isinstance(dtype, nw.Datetime | nw.Duration) and name not in in_seconds
        )
        return cls(
            names,
            named_by_strings=all(isinstance(name, str) for name in table.columns),
            library=table.implementation.value,
            units=units,
            in_seconds=in_seconds,
            is_numeric=all(dtype.is_numeric() or dtype == nw.Boolean for dtype in dtypes),
        )

    def arrange(self, X: Any) -> Any:
        """Return ``X`` in the fit's order and units. The transformer judges missing columns."""
        if isinstance(X, np.ndarray):
            return self._arrange_array(X)
        if not is_table(X) or not self.names:
            return X
        if not self.named_by_strings or set(spelled(column_names(X))) == set(self.names):
            X = in_column_order(X, self.names)
        if not self.units and not self.in_seconds:
            return X
        table = nw.from_native(X, eager_only=True)
        columns = dict(zip(spelled(table.columns), table.iter_columns(), strict=True))
        changed = [
            _in_unit(columns[name], unit, zone)
            for name, unit, zone in self.units
            if name in columns
        ]
        changed += [_in_seconds(columns[name]) for name in self.in_seconds if name in columns]
        return table.with_columns(*changed).to_native()

    def _arrange_array(self, X: np.ndarray) -> Any:
        """Turn an array of dates into seconds, or one of numbers into the fit's kind of table."""
        if self.array_in_seconds and X.dtype.kind in "mM":
            return as_seconds(X)
        has_names = self.named_by_strings and X.shape[1:] == (len(self.names),)
        if has_names and self.is_numeric and X.dtype.kind in "biuf":
            backend: Any = self.library  # One of "pandas", "polars" and "pyarrow".
            return nw.from_numpy(X, self.names, backend=backend).to_native()
        return X


def _in_unit(column: Any, unit: Any, zone: str | None) -> Any:
    """Return a column of dates or durations in this unit and zone."""
    if column.dtype == nw.Duration:
        return column.cast(nw.Duration(unit))
    if column.dtype == nw.Date:
        column = column.cast(nw.Datetime(unit))
    if column.dtype != nw.Datetime:
        raise _not_times_error(column)
    if column.dtype.time_zone != zone:
        if column.dtype.time_zone is None and zone != "UTC":
            raise lost_zone_error(column.name, zone)
        if column.dtype.time_zone is None:
            column = column.dt.replace_time_zone("UTC")
        column = column.dt.convert_time_zone(zone or "UTC")
        if zone is None:
            column = column.dt.replace_time_zone(None)
    return column.cast(nw.Datetime(unit, zone))


def _in_seconds(column: Any) -> Any:
    values = column_values(column)
    if not holds_times(values) and not column.is_null().all():
        raise _not_times_error(column)
    seconds = as_seconds(values).astype(np.float64)
    return nw.new_series(column.name, seconds, backend=column.implementation)


def _not_times_error(column: Any) -> ValueError:
    return ValueError(
        f"Column {column.name!r} holds {column.dtype}, but held dates or durations in fit. "
        "Convert it."
    )


def validate_rows(estimator: Any, X: Any, y: Any, **checks: Any) -> Any:
    """Run scikit-learn's ``validate_data`` on anything that may be the rows of a task.

    A table stays a table if an array would lose its dates or its names.
    """
    check_holds_rows(X)
    check_same_rows(X, y=y)
    if nw.dependencies.is_pyarrow_chunked_array(y):
        y = to_numpy(y)
    if np.ma.is_masked(X) or np.ma.is_masked(y):
        raise ValueError(
            "X or y has masked cells, which are gaps. Drop those rows, or impute them."
        )
    X = _without_torch(X)
    y = _without_torch(y)
    if getattr(getattr(y, "dtype", None), "kind", "") == "T":  # numpy's strings of any length.
        y = y.astype(object)
    checks.update(accept_sparse="csr", allow_nd=True)
    times = time_columns(X)
    is_named_by_strings = all(isinstance(name, str) for name in column_names(X))
    if not times and is_named_by_strings:
        return validate_data(estimator, X, y, **checks)
    checked = validate_data(estimator, TableLayout.of(X, times).arrange(X), y, **checks)
    return (X, checked[1]) if isinstance(checked, tuple) else X


def _without_torch(values: Any) -> Any:
    """Return a tensor as an array or a CSR matrix, and anything else as it is."""
    if not hasattr(type(values), "detach"):
        return values
    values = indexable(values)
    return to_numpy(values) if hasattr(type(values), "detach") else values
