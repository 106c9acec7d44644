"""A table as columns by name, and the schema from `fit` that later tables are read against."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import compress
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from sklearn.utils import check_array

from .._sharing import cached_property
from .containers import (
    are_default_names,
    as_pandas,
    check_holds_rows,
    check_same_rows,
    column_names,
    is_table,
    repeated_names_error,
    spelled,
    to_numpy,
)
from .dates import starts_of, times_inside
from .fields import Field, Values, level_key
from .fingerprints import hash_name, mix
from .ids import Ids, read_ids

# For the hash of an id's name, those of the order's clocks that the id may still be on.
ClocksById = dict[int, tuple[str, ...]]

_ORDERED_KINDS = ("number", "duration", "time", "rank")
_ROWS_EQUAL_BY_CHANCE = 3


@dataclass(frozen=True, eq=False)
class RawTable:
    """A RawTable holds a user's columns by name, before their values are read."""

    columns: dict[str, pd.Series]  # In the table's order. An array's are named by position.
    has_names: bool  # False for an array, and for a frame whose columns are named 0, 1, 2...

    @classmethod
    def of(cls, X: Any) -> "RawTable":
        """Return the columns of a dataframe, an array or a list of rows."""
        check_holds_rows(X)
        if not is_table(X):
            dtype = object if isinstance(X, list | tuple) else None
            cells = check_array(X, dtype=dtype, ensure_all_finite=False, input_name="X")
            if np.ma.is_masked(X):
                cells = np.where(X.mask, None, cells)
            return cls({str(j): pd.Series(values) for j, values in enumerate(cells.T)}, False)
        names = spelled(column_names(X))
        repeated = sorted({name for name in names if names.count(name) > 1})
        if repeated:
            raise repeated_names_error(repeated)
        table = nw.from_native(X, eager_only=True)
        if len(table) == 0:
            raise ValueError("X has no rows. Pass at least one.")
        columns = dict(zip(names, map(as_pandas, table.iter_columns()), strict=True))
        return cls(columns, has_names=not are_default_names(names))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def check_lacks_target(self, y: Any) -> None:
        """Refuse a ``y`` that names one of the columns, or that is a copy of one."""
        name = y if isinstance(y, str) else getattr(y, "name", None)
        if isinstance(name, str) and name in self.columns:
            if isinstance(y, str):
                raise ValueError(f"y must hold the targets: pass y=X.pop({name!r}).")
            if np.array_equal(to_numpy(y).astype(str), self.columns[name].to_numpy().astype(str)):
                raise ValueError(f"The target {name!r} is also a column of X. Drop it from X.")

    def find(self, wanted: Any, parameter: str) -> str:
        """Return the name of the column that ``parameter`` gives by name or by position."""
        names = list(self.columns)
        (name,) = spelled([wanted])
        if name in self.columns:
            return name
        if isinstance(wanted, Integral) and -len(names) <= int(wanted) < len(names):
            return names[int(wanted)]
        raise ValueError(f"{parameter}={wanted!r} is not a column of X. {self._remedy_for(name)}")

    def _remedy_for(self, missing_name: str) -> str:
        names = list(self.columns)
        if not self.has_names:
            return f"X has no column names, so pass a position below {len(names)}."
        if len(names) == 1:
            return f"Its only column is {names[0][:60]!r}: check the file's separator."
        by_lower_case = {name.lower(): name for name in names}
        close = get_close_matches(missing_name.lower(), by_lower_case, 1)
        if close:
            return f"Did you mean {by_lower_case[close[0]]!r}?"
        return f"Its columns are {names[:20]}. If it is the index, call reset_index()."

    def named_as(self, names: list[str], had_names: bool, owner: str) -> "RawTable":
        """Return this table under the column names that the estimator ``owner`` was fitted on.

        Columns are matched by name if both tables have names, and else by position.
        """
        if self.has_names and had_names:
            self._check_has_exactly(names)
            return self
        if len(self.columns) != len(names):
            raise ValueError(
                f"X has {len(self.columns)} features, but {owner} is expecting {len(names)} "
                "features as input. Pass the columns that fit got."
            )
        return RawTable(dict(zip(names, self.columns.values(), strict=True)), had_names)

    def _check_has_exactly(self, names: list[str]) -> None:
        missing = sorted(set(names) - set(self.columns))
        new = sorted(set(self.columns) - set(names))
        problems = []
        if missing:
            problems.append(
                f"Columns {missing} are missing: add them, with gaps where a value is unknown."
            )
        if new:
            problems.append(f"Columns {new} are new: drop them, or fit again with them.")
        if problems:
            raise ValueError(" ".join(problems))


@dataclass(frozen=True, eq=False)
class Table:
    """A Table holds rows that a `Schema` has read: their ids, values and times."""

    ids: Ids
    values: dict[str, Values]  # Of every column but the id's.
    times: np.ndarray  # Zeros if there is no order.
    order_column: str | None
    # They tell apart rows whose different moments were read as one time.
    tie_breakers: np.ndarray | None = None
    whole_unit: str | None = None  # The times have been moved to the starts of these.
    clocks_by_id: ClocksById | None = None  # Of the ids for which some clock is ruled out.

    def __len__(self) -> int:
        return len(self.times)

    @property
    def has_order(self) -> bool:
        """Whether a column orders the rows."""
        return self.order_column is not None

    def take(self, rows: np.ndarray) -> "Table":
        """Return only the rows at these positions."""
        if len(rows) == len(self) and np.array_equal(rows, np.arange(len(rows))):
            return self
        values = {name: column[rows] for name, column in self.values.items()}
        ties = None if self.tie_breakers is None else self.tie_breakers[rows]
        ids, times = self.ids.take(rows), self.times[rows]
        return replace(self, ids=ids, values=values, times=times, tie_breakers=ties)

    def with_times_of(self, other: "Table", is_taken: np.ndarray, names: list[str]) -> "Table":
        """Return the table with some rows' order and named columns as ``other`` has read them."""
        taken = {name: np.where(is_taken, other.values[name], self.values[name]) for name in names}
        times = np.where(is_taken, other.times, self.times)
        clocks = (self.clocks_by_id or {}) | other.take(np.flatnonzero(is_taken)).own_clocks()
        return replace(self, values=self.values | taken, times=times, clocks_by_id=clocks)

    def own_clocks(self) -> ClocksById:
        """Return `clocks_by_id` without the ids that `take` has left out."""
        if not (clocks := self.clocks_by_id):
            return {}
        return {id: clocks[id] for id in map(hash_name, self.ids.keys) if id in clocks}

    def in_whole(self, unit: str | None) -> "Table":
        """Return the table with each time moved to the start of its ``unit``, if there is one."""
        if unit is None or unit == self.whole_unit:
            return self
        times = starts_of(self.times, unit)
        values = self.values | {str(self.order_column): times}
        ties = times_inside(self.times, unit)
        return replace(self, values=values, times=times, tie_breakers=ties, whole_unit=unit)

    @cached_property
    def row_hashes(self) -> np.ndarray:
        """A fingerprint of each row's features and time, which survives a trip through a file."""
        hashes = np.zeros(len(self), np.uint64)
        for name in sorted(self.values):
            hashes = mix(hashes + value_hashes(self.values[name]))
        if self.tie_breakers is not None:
            hashes = mix(hashes + value_hashes(self.tie_breakers))
        return mix(hashes + self.times.view(np.uint64)) if self.has_order else hashes


@dataclass(frozen=True)
class Schema:
    """A Schema records a table's columns: which hold the id and the order, and their kinds."""

    columns: list[str]
    has_names: bool  # If not, the columns are named by their positions.
    id_columns: list[str]
    order_column: str | None
    fields: list[Field]  # Of every column but the id's.

    @classmethod
    def of(cls, table: RawTable, group: Any, order: Any, period: Any = "auto") -> "Schema":
        """Return the schema of a table, given the estimator's parameters of these names."""
        id_columns = find_id_columns(table, group)
        is_auto = isinstance(order, str) and order == "auto" and order not in table.columns
        order_column = None if order is None or is_auto else table.find(order, "order")
        if order_column in id_columns:
            raise ValueError(f"order={order!r} is part of the id. Pass a column of time.")
        fields = [
            Field.of_order(name, column, period) if name == order_column else Field.of(name, column)
            for name, column in table.columns.items()
            if name not in id_columns
        ]
        schema = cls(list(table.columns), table.has_names, id_columns, order_column, fields)
        if is_auto:
            return replace(schema, order_column=schema._find_order_column(table))
        if schema.order is not None and schema.order.kind not in _ORDERED_KINDS:
            raise ValueError(
                f"order={order!r} holds {table.columns[schema.order.name].iloc[0]!r}, which has no "
                "order. Use dates, periods, numbers or an ordered categorical."
            )
        return schema

    @property
    def order(self) -> Field | None:
        """The field of the column that orders the rows, if there is one."""
        return next((field for field in self.fields if field.name == self.order_column), None)

    def names_of(self, kind: str) -> list[str]:
        """Return the names of the columns of one kind, such as "time"."""
        return [field.name for field in self.fields if field.kind == kind]

    def with_zones_of(self, table: RawTable, rows: np.ndarray) -> "Schema":
        """Return the schema with the time zones that only these rows of the table show."""
        fields = [field.with_zone_of(table.columns[field.name], rows) for field in self.fields]
        return replace(self, fields=fields)

    def read(
        self,
        table: RawTable,
        needs_time: np.ndarray | bool = True,
        clocks_by_id: ClocksById | None = None,
    ) -> Table:
        """Read a table that has the schema's column names.

        ``needs_time`` is a mask of the rows that will be used, and so may have no gap in the order.
        ``clocks_by_id`` is what earlier tables have shown.
        """
        order = self.order
        ids = read_ids({name: table.columns[name] for name in self.id_columns})
        may_follow, clocks_by_id = self._clocks_of_ids(table, ids, clocks_by_id or {})
        values = {
            field.name: field.read(table.columns[field.name], needs_time, may_follow)
            if field is order
            else field.read(table.columns[field.name])
            for field in self.fields
        }
        if order is None:
            return Table(ids, values, np.zeros(len(table)), None)
        times = values[order.name] + 0.0  # Adding zero turns -0.0 into 0.0.
        lacks_time = np.isnan(times) & needs_time
        if lacks_time.any():
            raise ValueError(
                f"Row {lacks_time.argmax()} has a gap in {self.order_column!r}, so it has no "
                "place in the order. Fill it in, drop the row, or fit with order=None."
            )
        # A file may round a time, and a row's own label must not then seem earlier than the row.
        if order.kind == "number":
            times = times.round(9)
        return Table(ids, values, times, self.order_column, clocks_by_id=clocks_by_id)

    def _clocks_of_ids(
        self, table: RawTable, ids: Ids, earlier: ClocksById
    ) -> tuple[np.ndarray | bool, ClocksById]:
        """Return the order's clocks that each id may be on: as a mask by rows, and by name."""
        order = self.order
        if order is None or len(order.clocks) < 2:
            return True, {}
        hashes = [hash_name(key) for key in ids.keys]
        had = np.array([[zone in earlier.get(id, ()) for id in hashes] for zone in order.clocks])
        had |= ~had.any(0)
        follows = order.clocks_followed(table.columns[order.name], ids.of_row, had)
        narrowed = {
            hashes[place]: tuple(compress(order.clocks, follows[:, place]))
            for place in np.flatnonzero(~follows.all(0))
        }
        return follows[:, ids.of_row], narrowed

    def _find_order_column(self, table: RawTable) -> str | None:
        """Return the one column of dates that varies within an id, if there is one."""
        if not self.names_of("time"):
            return None
        read = self.read(table)
        varying = [
            name
            for name in self.names_of("time")
            if pd.Series(read.values[name]).groupby(read.ids.of_row).nunique().max() > 1
        ]
        if len(varying) > 1:
            raise ValueError(
                f"The columns {varying} all hold times that vary within an id. Pass the one that "
                "says when a row happened as order=, or order=None if the rows have no order."
            )
        return varying[0] if varying else None


def check_targets_beside(X: Any, y: Any) -> None:
    """Refuse a ``y`` that has the frame's rows in another order, or is one of its columns."""
    check_same_rows(X, y=y)
    name = getattr(y, "name", None)
    if isinstance(name, str) and name in column_names(X) and len(y) > _ROWS_EQUAL_BY_CHANCE:
        RawTable.of(X).check_lacks_target(y)


def find_id_columns(table: RawTable, group: Any) -> list[str]:
    """Return the names of the columns that the estimator's ``group`` gives."""
    wanted = group if isinstance(group, list) else [group]
    if not wanted or (np.size(wanted[0]) > 1 and not isinstance(wanted[0], tuple)):
        raise ValueError(
            "group must name the id's column of X, give its position, or list several. To use "
            "an array of ids, add it to X as a column."
        )
    return [table.find(name, "group") for name in wanted]


def value_hashes(values: Values) -> np.ndarray:
    """Return a uint64 for each value of a column, which survives a trip through a file."""
    if isinstance(values, pd.Categorical):
        levels = [hash_name(level_key(level)) for level in values.categories]
        return np.array(levels, np.uint64)[values.codes]
    # Files round fractions, while large whole numbers are codes in which every digit counts.
    rounded = np.clip(values, -(2.0**24), 2.0**24).astype(np.float32)
    kept = np.where(np.abs(values) < 2.0**24, rounded, values)
    return np.where(np.isnan(values), np.inf, kept + 0.0).view(np.uint64)
