"""Reading ids."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from .containers import check_holds_rows, columns_of, distinct_values, is_table, to_numpy
from .fingerprints import canonical_id, exact_id


def number_groups(
    groups: Any, n_rows: int, exact_ids: bool | None = None
) -> tuple[list[Any], np.ndarray]:
    """Group ids in order of first appearance, and each row's place among them.

    Ids that differ only in outer spaces or type are one group, under the first of them. Those that
    merely look alike are refused, kept apart with ``exact_ids``, or with None joined.
    """
    ids = _read_ids(groups, n_rows)
    if len(ids) != n_rows:
        raise ValueError(f"groups has {len(ids)} entries for {n_rows} rows. Give one per row.")
    places: dict[Any, int] = {}
    try:
        codes = np.array([places.setdefault(name, len(places)) for name in ids], dtype=np.int64)
    except TypeError as error:
        raise ValueError(f"Ids must be strings, numbers, dates or tuples ({error}).") from None
    for name, place in places.items():
        if _is_missing(name):
            row = int(np.argmax(codes == place))
            raise ValueError(f"Row {row} has no group id ({name!r}). Drop it, or give it one.")
    if all(type(name) is int for name in places):
        return list(places), codes
    names, merged = _merge_spellings(list(places), exact_ids)
    return names, merged[codes]


def _read_ids(groups: Any, n_rows: int) -> list[Any]:
    if isinstance(groups, str):
        raise ValueError(f"groups is the name {groups!r}. Pass the column itself, one id per row.")
    check_holds_rows(groups)
    if is_table(groups):
        columns = columns_of(groups)
    elif not isinstance(groups, list | tuple):
        values = to_numpy(groups)
        is_matrix = values.ndim == 2 and len(values) == n_rows
        columns = list(values.T) if is_matrix else [values.ravel()]
    elif len(groups) != n_rows and all(np.shape(part) == (n_rows,) for part in groups):
        columns = [to_numpy(part) for part in groups]  # A list of columns, as for a groupby.
    else:
        return [untensored(tuple(name) if isinstance(name, list) else name) for name in groups]
    ids = [_as_list(column) for column in columns]
    return ids[0] if len(ids) == 1 else list(zip(*ids, strict=True))


def _as_list(column: np.ndarray) -> list[Any]:
    ids = column.tolist()
    # `tolist` turns nanoseconds into bare integers.
    is_lost = column.dtype.kind in "mM" and any(isinstance(name, int) for name in ids)
    return list(column) if is_lost else ids


def _is_missing(name: Any) -> bool:
    if isinstance(name, tuple):  # None may be a level of its own; NaN equals not even itself.
        return any(map(is_nan, name))
    return name is None or is_nan(name)


def _merge_spellings(names: list[Any], exact_ids: bool | None) -> tuple[list[Any], np.ndarray]:
    keys = [canonical_id(name) if exact_ids is None else exact_id(name) for name in names]
    if exact_ids is False:
        met: dict[Any, Any] = {}
        for key in keys:
            if (other := met.setdefault(canonical_id(key), key)) != key:
                raise ambiguous_ids(other, key)
    numbers: dict[Any, int] = {}
    merged = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    return [names[i] for i in np.unique(merged, return_index=True)[1]], merged


_LARGEST_EXACT_FLOAT = 2**53


@dataclass(frozen=True, eq=False)
class Ids:
    keys: list[Hashable]  # Distinct, and sorted, so that the order of the rows does not count.
    of_row: np.ndarray

    @classmethod
    def of(cls, keys: list[Hashable], codes: np.ndarray) -> "Ids":
        """``keys`` may repeat."""
        distinct = sorted(set(keys), key=str)
        places = {key: place for place, key in enumerate(distinct)}
        return cls(distinct, np.array([places[key] for key in keys], np.int64)[codes])

    def take(self, rows: np.ndarray) -> "Ids":
        used, of_row = np.unique(self.of_row[rows], return_inverse=True)
        return Ids([self.keys[place] for place in used], of_row)

    def first_rows(self) -> np.ndarray:
        return np.unique(self.of_row, return_index=True)[1]


def read_ids(columns: dict[str, pd.Series]) -> Ids:
    """Several columns make one id, a tuple."""
    parts = [_read_column(name, column) for name, column in columns.items()]
    if len(parts) == 1:
        return parts[0]
    pairs, codes = np.unique([part.of_row for part in parts], axis=1, return_inverse=True)
    keys = [[part.keys[i] for i in places] for part, places in zip(parts, pairs, strict=True)]
    return Ids.of(list(zip(*keys, strict=True)), codes.ravel())


def _read_column(name: str, column: pd.Series) -> Ids:
    values, codes = distinct_values(name, column)
    if rounded := [v for v in values if isinstance(v, float) and abs(v) > _LARGEST_EXACT_FLOAT]:
        raise ValueError(
            f"Column {name!r} holds the id {rounded[0]!r}, which is infinite or has lost its last "
            "digits as a float. Read the column as text."
        )
    keys = [exact_id(value) for value in values]
    if (is_missing := np.array([*(key == "" for key in keys), True])[codes]).any():
        raise ValueError(
            f"Row {is_missing.argmax()} has no id: {name!r} is empty or NaN there. Drop the row, "
            "or give it one."
        )
    return Ids.of(keys, codes)


def listed_ids(ids: Any, id_columns: list[str]) -> Ids:
    """One id or several, as a user writes them."""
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
    """How each id that a model holds was written."""

    is_exact: bool  # Ids that look alike are then different ids, and no cause for an error.
    by_canonical: dict[Hashable, Hashable] = field(default_factory=dict)
    # Format 2 kept only these canonical keys, so any spelling finds one of them.
    unspelled: set[Hashable] = field(default_factory=set)

    def resolve(self, ids: Ids) -> Ids:
        """Under the keys that the model holds them by."""
        if self.is_exact:
            return ids
        met: dict[Hashable, Hashable] = {}
        keys = []
        for key in ids.keys:
            canonical = canonical_id(key)
            if key in self.unspelled or canonical in self.unspelled:
                key = key if key in self.unspelled else canonical
            elif (
                other := self.by_canonical.get(canonical) or met.setdefault(canonical, key)
            ) != key:
                raise ambiguous_ids(other, key)
            keys.append(key)
        return ids if keys == ids.keys else Ids.of(keys, ids.of_row)

    def add(self, keys: Iterable[Hashable]) -> None:
        if not self.is_exact:
            self.by_canonical.update((canonical_id(key), key) for key in keys)

    def forget(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self.by_canonical.pop(canonical_id(key), None)
            self.unspelled.discard(key)


def is_nan(value: Any) -> bool:
    if isinstance(value, Real | np.datetime64 | np.timedelta64):
        return bool(value != value)
    return value is pd.NA or value is pd.NaT


def untensored(name: Any) -> Any:
    # Tensors hash by identity, which would make every task a group of its own.
    if isinstance(name, tuple):
        return tuple(map(untensored, name))
    return name.tolist() if hasattr(name, "detach") else name


def ambiguous_ids(first: Any, second: Any) -> ValueError:
    return ValueError(
        f"The ids {first!r} and {second!r} differ only in letter case, spaces or leading zeros. If "
        "they are one id, spell it one way. If they are two, pass exact_ids=True."
    )
