"""Which columns of a flat table are its id and its time, and reading a table by that."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils import column_or_1d

from ..data.ids import canonical_id
from ..data.rows import to_numpy
from ..tasks.groups import number_groups
from ..tasks.targets import Target
from .columns import Column, RawTable, is_gap


@dataclass(frozen=True, eq=False)
class Ids:
    """A table's distinct ids, sorted by key."""

    names: list[Any]  # As they were first written.
    keys: list[Hashable]
    of_row: np.ndarray

    def take(self, rows: np.ndarray) -> "Ids":
        used, of_row = np.unique(self.of_row[rows], return_inverse=True)
        return Ids([self.names[i] for i in used], [self.keys[i] for i in used], of_row)


@dataclass(frozen=True)
class TableLayout:
    columns: list[str]
    has_names: bool
    id_columns: list[str]
    order_column: str | None

    @classmethod
    def of(cls, table: RawTable, group: Any, order: Any) -> "TableLayout":
        wanted = group if isinstance(group, list) else [group]
        if not wanted or (np.size(wanted[0]) > 1 and not isinstance(wanted[0], tuple)):
            raise ValueError(
                "group must name the id's column of X, give its position, or list several. To use "
                "an array of ids, add it to X as a column."
            )
        id_columns = [table.find(name, "group") for name in wanted]
        order_column = None if order is None else table.find(order, "order")
        if order_column in id_columns:
            raise ValueError(f"order={order!r} is part of the id. Pass a column of time.")
        return cls(list(table.columns), table.has_names, id_columns, order_column)

    def read(self, X: Any, owner: str) -> RawTable:
        return RawTable.of(X).named_as(self.columns, self.has_names, owner)

    def features(self, table: RawTable) -> list[Column]:
        return [table.columns[name] for name in self.columns if name not in self.id_columns]

    def ids(self, table: RawTable) -> Ids:
        columns = [table.columns[name].values for name in self.id_columns]
        for name, values in zip(self.id_columns, columns, strict=True):
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                raise ValueError(
                    f"Row {np.isfinite(values).argmin()} has no id: {name!r} is NaN or infinite "
                    "there. Drop it, or give it one."
                )
        names, codes = number_groups(columns[0] if len(columns) == 1 else columns, len(table))
        for place, name in enumerate(names):
            if any(map(is_gap, name if isinstance(name, tuple) else [name])):
                row = int(np.argmax(codes == place))
                raise ValueError(f"Row {row} has no id ({name!r}). Drop it, or give it one.")
        keys = [canonical_id(name) for name in names]
        order = sorted(range(len(keys)), key=lambda place: str(keys[place]))
        return Ids([names[i] for i in order], [keys[i] for i in order], np.argsort(order)[codes])

    def keys_of(self, ids: Any) -> list[Hashable]:
        """Of one id or several, as a user writes them."""
        n_columns = len(self.id_columns)
        if isinstance(ids, set | frozenset) or (isinstance(ids, tuple) and n_columns == 1):
            ids = list(ids)
        if not isinstance(ids, list):
            ids = [ids] if isinstance(ids, tuple) or np.ndim(ids) == 0 else list(to_numpy(ids))
        names = [tuple(name) if isinstance(name, list | np.ndarray) else name for name in ids]
        if n_columns > 1 and not all(isinstance(n, tuple) and len(n) == n_columns for n in names):
            raise ValueError(f"Each id must be a tuple of {self.id_columns}.")
        return [canonical_id(name) for name in names]

    def times(self, table: RawTable, rows: np.ndarray) -> np.ndarray | None:
        """Of these rows, which must all have one."""
        if self.order_column is None:
            return None
        times = table.columns[self.order_column].numbers()[rows]
        if np.isnan(times).any():
            raise ValueError(
                f"Row {rows[np.isnan(times).argmax()]} has a gap in {self.order_column!r}, so it "
                "has no place in the order. Fill it in, or drop the row."
            )
        return times


def read_labelled(y: Any, n_rows: int, target: Target) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the rows that have a target, and those targets."""
    if y is None:
        raise ValueError("This requires y to be passed, but the target y is None.")
    values = np.array(y, object) if isinstance(y, list | tuple) else to_numpy(y)
    values = column_or_1d(values, warn=True)
    if len(values) != n_rows:
        raise ValueError(f"y has {len(values)} entries for {n_rows} rows. Give one for each row.")
    is_missing = np.ma.getmaskarray(y).ravel() if np.ma.isMA(y) else np.zeros(n_rows, bool)
    if values.dtype.kind == "f":
        is_missing = is_missing | np.isnan(values)
    elif values.dtype.kind in "OUT":
        is_missing = is_missing | np.fromiter(map(is_gap, values.tolist()), bool, n_rows)
    rows = np.flatnonzero(~is_missing)
    return rows, target.read(values[rows], len(rows))
