"""Reading the ids that say whose each row is, and telling a new id from a misspelled one.

There are two readers. `number_groups` keeps ids as they were written, in order of first
appearance, because they become the groups of tasks. `read_ids` turns the id columns of a table into
sorted keys, because a model stores them.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from .containers import check_holds_rows, columns_of, distinct_values, is_table, to_numpy
from .fingerprints import canonical_id, exact_id, first_lookalikes


def number_groups(
    groups: Any, n_rows: int, exact_ids: bool | None = None
) -> tuple[list[Any], np.ndarray]:
    """Return the distinct ids in order of first appearance, and each row's position among them.

    Ids that differ only in outer spaces or type are one group, under the first of them. For ids
    that merely look alike, ``exact_ids`` decides: False refuses them, True keeps them apart, and
    None joins them.
    """
    ids = _ids_as_list(groups, n_rows)
    if len(ids) != n_rows:
        raise ValueError(f"groups has {len(ids)} entries for {n_rows} rows. Give one per row.")
    try:
        names, codes = _factorize(ids)
    except TypeError as error:
        raise ValueError(f"Ids must be strings, numbers, dates or tuples ({error}).") from None
    for code, name in enumerate(names):
        if _is_missing(name):
            row = int(np.argmax(codes == code))
            raise ValueError(f"Row {row} has no group id ({name!r}). Drop it, or give it one.")
    if all(type(name) is int for name in names):  # An integer has only one spelling.
        return names, codes
    names, merged_codes = _merge_spellings(names, exact_ids)
    return names, merged_codes[codes]


def _factorize(values: list[Any]) -> tuple[list[Any], np.ndarray]:
    """Return the distinct values, and each one's code.

    Unlike ``pandas.factorize``, this keeps None and NaN as they were written, for error messages.
    """
    code_of: dict[Any, int] = {}
    codes = [code_of.setdefault(value, len(code_of)) for value in values]
    return list(code_of), np.array(codes, dtype=np.int64)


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
    # `tolist` turns nanoseconds into bare integers.
    has_lost_type = column.dtype.kind in "mM" and any(isinstance(name, int) for name in ids)
    return list(column) if has_lost_type else ids


def _is_missing(name: Any) -> bool:
    if isinstance(name, tuple):  # None may be a level of its own; NaN equals not even itself.
        return any(map(is_nan, name))
    return name is None or is_nan(name)


def _merge_spellings(names: list[Any], exact_ids: bool | None) -> tuple[list[Any], np.ndarray]:
    """Return the first spelling of each id, and each name's position among those."""
    keys = [canonical_id(name) if exact_ids is None else exact_id(name) for name in names]
    if exact_ids is False:
        lookalikes = first_lookalikes(keys, canonical_id)
        if lookalikes is not None:
            raise ambiguous_ids(*lookalikes)
    _, codes = _factorize(keys)
    _, first_spellings = np.unique(codes, return_index=True)
    return [names[i] for i in first_spellings], codes


_LARGEST_EXACT_FLOAT = 2**53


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
    by_column = [_read_id_column(name, column) for name, column in columns.items()]
    if len(by_column) == 1:
        return by_column[0]
    combinations, codes = np.unique([ids.of_row for ids in by_column], axis=1, return_inverse=True)
    keys_by_column = []
    for ids, positions in zip(by_column, combinations, strict=True):
        keys_by_column.append([ids.keys[i] for i in positions])
    return Ids.of(list(zip(*keys_by_column, strict=True)), codes.ravel())


def _read_id_column(name: str, column: pd.Series) -> Ids:
    values, codes = distinct_values(name, column)
    for value in values:
        if isinstance(value, float) and abs(value) > _LARGEST_EXACT_FLOAT:
            raise ValueError(
                f"Column {name!r} holds the id {value!r}, which is infinite or has lost its last "
                "digits as a float. Read the column as text."
            )
    keys = [exact_id(value) for value in values]
    empty_codes = [code for code, key in enumerate(keys) if key == ""]
    is_missing = (codes < 0) | np.isin(codes, empty_codes)
    if is_missing.any():
        raise ValueError(
            f"Row {is_missing.argmax()} has no id: {name!r} is empty or NaN there. Drop the row, "
            "or give it one."
        )
    return Ids.of(keys, codes)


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

    def resolve(self, ids: Ids) -> Ids:
        """Return the ids unchanged, or refuse one that only looks like another.

        For models of format 2, a subclass returns them as they were first spelled.
        """
        if self.is_exact:
            return ids
        met: dict[Hashable, Hashable] = {}
        for key in ids.keys:
            canonical = canonical_id(key)
            first = self.by_canonical.get(canonical) or met.setdefault(canonical, key)
            if first != key:
                raise ambiguous_ids(first, key)
        return ids

    def add(self, keys: Iterable[Hashable]) -> None:
        """Note how these ids are written."""
        if not self.is_exact:
            self.by_canonical.update((canonical_id(key), key) for key in keys)

    def forget(self, keys: Iterable[Hashable]) -> None:
        """Drop these ids' names."""
        for key in keys:
            self.by_canonical.pop(canonical_id(key), None)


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
