"""Reading the ids that say whose each row is, and telling a new id from a misspelled one.

`_distinct_ids` numbers a column's ids and checks them, for tasks and tables alike. `number_groups`
then keeps them as they were written, because they become the groups of tasks. `read_ids` turns them
into sorted keys, because a table's model stores them.
"""

from collections.abc import Hashable, Iterable
from copy import copy
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from .containers import check_holds_rows, columns_of, distinct_values, is_table, to_numpy
from .fingerprints import canonical_id, exact_id, first_lookalikes

_LARGEST_EXACT_FLOATS = {2: 2**11, 4: 2**24, 8: 2**53}  # By their bytes.


def _distinct_ids(name: str, column: pd.Series) -> tuple[list[Any], list[Hashable], np.ndarray]:
    """Return a column's distinct ids, their `exact_id`, and each row's position among them.

    Ids that are missing, or that have lost digits, are refused: they would join unrelated rows.
    """
    ids, codes = distinct_values(name, column)
    keys = [exact_id(each) for each in ids]
    n_bytes = column.dtype.itemsize if column.dtype.kind == "f" else 8
    rounded = [each for each in ids if _has_lost_digits(each, n_bytes)]
    if rounded:
        raise ValueError(
            f"Column {name!r} holds the id {rounded[0]!r}, which is infinite or has lost its last "
            "digits as a float. Read the column as text."
        )
    is_blank = [key == "" or _holds_nan(each) for each, key in zip(ids, keys, strict=True)]
    is_missing = np.array([*is_blank, True])[codes]  # The last serves nulls, whose code is -1.
    if is_missing.any():
        raise ValueError(
            f"Row {is_missing.argmax()} has no group id: {name!r} is empty or NaN there. Drop the "
            "row, or give it one."
        )
    return ids, keys, codes


def _has_lost_digits(name: Any, n_bytes: int) -> bool:
    """Return whether an id is too long for its float, which has ``n_bytes`` unless it says so."""
    if isinstance(name, tuple):
        return any(_has_lost_digits(part, n_bytes) for part in name)
    if not isinstance(name, float | np.floating):
        return False
    return abs(float(name)) > _LARGEST_EXACT_FLOATS[min(8, getattr(name, "itemsize", n_bytes))]


def _holds_nan(name: Any) -> bool:
    """Return whether an id of several parts has a NaN. None may be a part like any other."""
    return isinstance(name, tuple) and any(map(is_nan, name))


def number_groups(
    groups: Any, n_rows: int, exact_ids: bool | None = None
) -> tuple[list[Any], np.ndarray]:
    """Return the distinct ids in order of first appearance, and each row's position among them.

    Ids that differ only in outer spaces or type are one group, under the first of them. For ids
    that merely look alike, ``exact_ids`` decides: False refuses them, True keeps them apart, and
    None joins them.
    """
    column = pd.Series(_ids_as_list(groups, n_rows), dtype=object)
    if len(column) != n_rows:
        raise ValueError(f"groups has {len(column)} entries for {n_rows} rows. Give one per row.")
    try:
        ids, keys, codes = _distinct_ids("groups", column)
    except TypeError as error:
        raise ValueError("Ids must be strings, numbers, dates or tuples of those.") from error

    if exact_ids is None:
        keys = [canonical_id(each) for each in ids]
    elif not exact_ids and (lookalikes := first_lookalikes(keys, canonical_id)):
        raise ambiguous_ids(*lookalikes)
    group_of_id, _ = pd.factorize(pd.Series(keys, dtype=object))
    _, first_spellings = np.unique(group_of_id, return_index=True)
    return [ids[i] for i in first_spellings], group_of_id[codes]


def _ids_as_list(groups: Any, n_rows: int) -> list[Any]:
    """Return one id for each row. Several columns of ids give tuples."""
    if isinstance(groups, str):
        raise ValueError(f"groups is the name {groups!r}. Pass the column itself, one id per row.")
    check_holds_rows(groups)
    if is_table(groups):
        columns = columns_of(groups)
    elif not isinstance(groups, list | tuple):
        values = to_numpy(groups)
        is_matrix = values.ndim == 2 and len(values) == n_rows
        columns = list(values.T) if is_matrix else [values.ravel()]
    elif len(groups) != n_rows and all(np.shape(column) == (n_rows,) for column in groups):
        columns = [to_numpy(column) for column in groups]  # A list of columns, as for a groupby.
    else:
        return [untensored(tuple(name) if isinstance(name, list) else name) for name in groups]
    ids = [_column_as_list(column) for column in columns]
    return ids[0] if len(ids) == 1 else list(zip(*ids, strict=True))


def _column_as_list(column: np.ndarray) -> list[Any]:
    ids = column.tolist()
    # `tolist` turns nanoseconds into bare integers, and hides that a float was short.
    has_lost_type = column.dtype.kind in "mM" and any(isinstance(name, int) for name in ids)
    is_rounded = column.dtype.kind == "f" and _has_lost_digits(abs(column).max(initial=0), 8)
    return list(column) if has_lost_type or is_rounded else ids


@dataclass(frozen=True, eq=False)
class Ids:
    """The distinct ids of a table, and which of them each row has."""

    keys: list[Hashable]  # Distinct, and sorted, so that the order of the rows does not count.
    of_row: np.ndarray  # Each row's position in `keys`.

    @classmethod
    def of(cls, keys: list[Hashable], codes: np.ndarray) -> "Ids":
        """Return the ids of rows whose ``codes`` point into ``keys``, which may repeat."""
        distinct = sorted(set(keys), key=str)
        position_of = {key: position for position, key in enumerate(distinct)}
        return cls(distinct, np.array([position_of[key] for key in keys], np.int64)[codes])

    def take(self, rows: np.ndarray) -> "Ids":
        """Return the ids of these rows only."""
        used, of_row = np.unique(self.of_row[rows], return_inverse=True)
        return Ids([self.keys[position] for position in used], of_row)

    def first_rows(self) -> np.ndarray:
        """Return the position of each id's first row."""
        return np.unique(self.of_row, return_index=True)[1]


def read_ids(columns: dict[str, pd.Series]) -> Ids:
    """Return the ids in a table's id columns. Several columns make one id, a tuple."""
    by_column = []
    for name, column in columns.items():
        _, keys, codes = _distinct_ids(name, column)
        by_column.append(Ids.of(keys, codes))
    if len(by_column) == 1:
        return by_column[0]
    combinations, codes = np.unique([ids.of_row for ids in by_column], axis=1, return_inverse=True)
    keys_by_column = []
    for ids, positions in zip(by_column, combinations, strict=True):
        keys_by_column.append([ids.keys[i] for i in positions])
    return Ids.of(list(zip(*keys_by_column, strict=True)), codes.ravel())


def listed_ids(ids: Any, id_columns: list[str]) -> Ids:
    """Return the ids that a user passed as an argument: one alone, or a collection of them."""
    if isinstance(ids, set | frozenset) or (isinstance(ids, tuple) and len(id_columns) == 1):
        ids = list(ids)
    if not isinstance(ids, list):
        ids = [ids] if isinstance(ids, tuple) or np.ndim(ids) == 0 else list(to_numpy(ids))
    names = [tuple(name) if isinstance(name, list | np.ndarray) else name for name in ids]
    are_tuples = all(isinstance(name, tuple) and len(name) == len(id_columns) for name in names)
    if len(id_columns) > 1 and not are_tuples:
        raise ValueError(f"Each id must be a tuple of {id_columns}.")
    return Ids.of([exact_id(name) for name in names], np.arange(len(names)))


@dataclass(eq=False)
class Spellings:
    """How each id that a model holds was written, so that a look-alike can be refused."""

    is_exact: bool  # Ids that look alike are then different ids, and no cause for an error.
    by_canonical: dict[Hashable, Hashable] = field(default_factory=dict, init=False)
    canonical_of: dict[Hashable, Hashable] = field(default_factory=dict, init=False)  # For speed.

    def resolve(self, ids: Ids) -> Ids:
        """Return the ids unchanged, or refuse one that only looks like another.

        For models of format 2, a subclass returns them as they were first spelled.
        """
        if self.is_exact:
            return ids
        met: dict[Hashable, Hashable] = {}
        for key in ids.keys:
            canonical = self.canonical_of.get(key) or canonical_id(key)
            first = self.by_canonical.get(canonical) or met.setdefault(canonical, key)
            if first != key:
                raise ambiguous_ids(first, key)
        return ids

    def copy(self) -> "Spellings":
        """Return spellings that can change without these."""
        twin = copy(self)
        twin.by_canonical, twin.canonical_of = dict(self.by_canonical), dict(self.canonical_of)
        return twin

    def add(self, keys: Iterable[Hashable]) -> None:
        """Note how these ids are written."""
        if not self.is_exact:
            added = {key: canonical_id(key) for key in keys}
            self.canonical_of |= added
            self.by_canonical.update(zip(added.values(), added, strict=True))

    def forget(self, keys: Iterable[Hashable]) -> None:
        """Drop these ids' names."""
        for key in keys:
            self.by_canonical.pop(canonical_id(key), None)
            self.canonical_of.pop(key, None)


def is_nan(value: Any) -> bool:
    """Return whether a single value is NaN, NaT or pandas' NA."""
    if isinstance(value, Real | np.datetime64 | np.timedelta64):
        return bool(value != value)
    return value is pd.NA or value is pd.NaT


def untensored(name: Any) -> Any:
    """Return an id with its tensors as plain values.

    Tensors hash by identity, which would make every task a group of its own.
    """
    if isinstance(name, tuple):
        return tuple(map(untensored, name))
    return name.tolist() if hasattr(name, "detach") else name


def ambiguous_ids(first: Any, second: Any) -> ValueError:
    """Return the error for two ids that may or may not be the same."""
    return ValueError(
        f"The ids {first!r} and {second!r} differ only in letter case, spaces or leading zeros. If "
        "they are one id, spell it one way. If they are two, pass exact_ids=True."
    )
