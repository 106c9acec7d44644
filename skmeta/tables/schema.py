"""The columns that `fit` got, with their kinds. Every later table is read against them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..data.fingerprints import hash_name, mix
from ..data.ids import Ids, read_ids
from .columns import RawTable
from .fields import Field, Values, level_key

_ORDERED_KINDS = ("number", "duration", "time", "rank")


@dataclass(frozen=True, eq=False)
class Table:
    """A Table holds rows that a `Schema` has read: their ids, values and times."""

    ids: Ids
    values: dict[str, Values]  # Of every column but the id's.
    times: np.ndarray  # Zeros if there is no order.
    has_order: bool

    def __len__(self) -> int:
        return len(self.times)

    def take(self, rows: np.ndarray) -> "Table":
        """Return only the rows at these positions."""
        if len(rows) == len(self) and np.array_equal(rows, np.arange(len(rows))):
            return self
        values = {name: column[rows] for name, column in self.values.items()}
        return Table(self.ids.take(rows), values, self.times[rows], self.has_order)

    @cached_property
    def row_hashes(self) -> np.ndarray:
        """A fingerprint of each row's features and time, which survives a trip through a file."""
        hashes = np.zeros(len(self), np.uint64)
        for name in sorted(self.values):
            hashes = mix(hashes + _value_hashes(self.values[name]))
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
    def of(cls, table: RawTable, group: Any, order: Any) -> "Schema":
        """Return the schema of a table, given the estimator's ``group`` and ``order``."""
        id_columns = find_id_columns(table, group)
        is_auto = isinstance(order, str) and order == "auto" and order not in table.columns
        order_column = None if order is None or is_auto else table.find(order, "order")
        if order_column in id_columns:
            raise ValueError(f"order={order!r} is part of the id. Pass a column of time.")
        fields = [
            Field.of(name, column, name == order_column)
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

    def read(self, table: RawTable, needs_time: np.ndarray | bool = True) -> Table:
        """Read a table that has the schema's column names.

        ``needs_time`` is a mask of the rows that will be used, and so may have no gap in the order.
        """
        values = {field.name: field.read(table.columns[field.name]) for field in self.fields}
        ids = read_ids({name: table.columns[name] for name in self.id_columns})
        if self.order is None:
            return Table(ids, values, np.zeros(len(table)), False)
        times = values[self.order.name] + 0.0  # Adding zero turns -0.0 into 0.0.
        lacks_time = np.isnan(times) & needs_time
        if lacks_time.any():
            raise ValueError(
                f"Row {lacks_time.argmax()} has a gap in {self.order_column!r}, so it has no "
                "place in the order. Fill it in, drop the row, or fit with order=None."
            )
        # A file may round a time, and a row's own label must not then seem earlier than the row.
        return Table(ids, values, times.round(9) if self.order.kind == "number" else times, True)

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


def find_id_columns(table: RawTable, group: Any) -> list[str]:
    """Return the names of the columns that the estimator's ``group`` gives."""
    wanted = group if isinstance(group, list) else [group]
    if not wanted or (np.size(wanted[0]) > 1 and not isinstance(wanted[0], tuple)):
        raise ValueError(
            "group must name the id's column of X, give its position, or list several. To use "
            "an array of ids, add it to X as a column."
        )
    return [table.find(name, "group") for name in wanted]


def _value_hashes(values: Values) -> np.ndarray:
    """Return a uint64 for each value of a column, which survives a trip through a file."""
    if isinstance(values, pd.Categorical):
        levels = [hash_name(level_key(level)) for level in values.categories]
        return np.array(levels, np.uint64)[values.codes]
    # Files round fractions, while large whole numbers are codes in which every digit counts.
    rounded = np.clip(values, -(2.0**24), 2.0**24).astype(np.float32)
    kept = np.where(np.abs(values) < 2.0**24, rounded, values)
    return np.where(np.isnan(values), np.inf, kept + 0.0).view(np.uint64)
