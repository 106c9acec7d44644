"""The labelled rows that a grouped model keeps for each id."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..data.hashing import hash_rows, mix
from ..tasks.packed import PackedTasks

MAX_ROWS_PER_ID = 20_000


class Labelled(NamedTuple):
    rows: np.ndarray  # Encoded.
    y: np.ndarray  # Numbers, or places among the classes.
    times: np.ndarray  # Zeros if the table has no order.


@dataclass(eq=False)
class IdMemory:
    by_key: dict[Hashable, Labelled] = field(default_factory=dict)

    def count(self, key: Hashable) -> int:
        return len(self.by_key[key].y) if key in self.by_key else 0

    def add(self, keys: list[Hashable], groups: np.ndarray, new: Labelled) -> None:
        """Add all the rows or, on an error, none. ``groups`` has each row's place in ``keys``."""
        known = [place for place, key in enumerate(keys) if key in self.by_key]
        earlier = [self.by_key[keys[place]] for place in known]
        groups = np.append(groups, np.repeat(known, [len(part.y) for part in earlier])).astype(int)
        joined = Labelled(*map(np.concatenate, zip(new, *earlier, strict=True)))
        # By contents, so that it does not matter in which order or in which calls rows came.
        order = np.lexsort((joined.y, hash_rows(joined.rows), joined.times, groups))
        by_group = np.split(order, np.cumsum(np.bincount(groups, minlength=len(keys)))[:-1])
        self.by_key |= {
            key: _kept(joined, places)
            for key, places in zip(keys, by_group, strict=True)
            if len(places)
        }

    def forget(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self.by_key.pop(key, None)

    def pack(
        self, keys: list[Hashable], groups: np.ndarray, queries: np.ndarray, classes: Any
    ) -> tuple[PackedTasks, np.ndarray]:
        """A task for each key, and the order that its queries came to be in.

        ``classes`` is None for numbers.
        """
        supports = [self.by_key[key] for key in keys if key in self.by_key]
        n_support = np.array([self.count(key) for key in keys])
        rows = np.concatenate([queries, *(part.rows for part in supports)])
        y = np.concatenate([np.full(len(queries), np.nan), *(part.y for part in supports)])
        owners = np.append(groups, np.repeat(np.arange(len(keys)), n_support))
        is_query = np.isnan(y)
        hashes = hash_rows(rows)
        index = np.lexsort((hashes * is_query, is_query, owners))
        codes = np.where(is_query, -1, 0 if classes is None else y).astype(np.int32)
        labels = np.zeros(1, int) if classes is None else classes
        packed = PackedTasks(
            rows=rows,
            index=index,
            codes=codes[index],
            hashes=hashes[index],
            n_support=n_support,
            n_query=np.bincount(groups),
            n_classes=np.full(len(keys), len(labels)),
            labels=[labels] * len(keys),
            shuffled=np.zeros(len(keys), bool),
            in_order=np.zeros(len(keys), bool),
            numbers=y[index] if classes is None else None,
        )
        return packed, index[is_query[index]]

    def to_document(self) -> dict[str, Any]:
        parts = list(self.by_key.values())
        arrays = [np.concatenate(column) for column in zip(*parts, strict=True)]
        sizes = np.array([len(part.y) for part in parts], np.int64)
        return {"keys": list(self.by_key), "sizes": sizes, "arrays": arrays}

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "IdMemory":
        if not document["keys"]:
            return cls()
        ends = np.cumsum(document["sizes"])[:-1]
        columns = [map(np.array, np.split(array, ends)) for array in document["arrays"]]
        return cls(dict(zip(document["keys"], map(Labelled, *columns), strict=True)))


def _kept(joined: Labelled, places: np.ndarray) -> Labelled:
    """The latest rows and, among equally late ones, a choice that is blind to their targets."""
    if len(places) > MAX_ROWS_PER_ID:
        latest = np.lexsort((mix(np.arange(len(places))), joined.times[places]))
        places = places[np.sort(latest[-MAX_ROWS_PER_ID:])]
    return Labelled(*(column[places] for column in joined))
