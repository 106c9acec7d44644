"""A table's ids, and telling a new id from a known one that is spelled another way."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..data.ids import ambiguous_ids, canonical_id, exact_id
from ..data.rows import to_numpy
from .columns import distinct_values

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
