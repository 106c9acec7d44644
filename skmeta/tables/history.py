"""Each id's labelled rows, and which of them were known as of a time."""

import warnings
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..data.fingerprints import hash_names, hash_rows, mix

MAX_ROWS_PER_ID = 20_000


class Rows(NamedTuple):
    """Labelled rows."""

    features: np.ndarray  # Encoded.
    y: np.ndarray  # Numbers, or places among the classes.
    times: np.ndarray  # Zeros if the table has no order.
    weights: np.ndarray
    marks: np.ndarray  # Fingerprints of the raw features and the time.

    def outcomes(self) -> np.ndarray:
        """Fingerprints of the rows together with their targets."""
        return mix(self.marks + (self.y + 0.0).view(np.uint64))

    def take(self, places: np.ndarray | slice) -> "Rows":
        return Rows(*(column[places] for column in self))

    @classmethod
    def none(cls, width: int) -> "Rows":
        numbers = np.zeros(0)
        return cls(np.zeros((0, width), np.float32), numbers, numbers, numbers, np.zeros(0, "u8"))

    @classmethod
    def join(cls, parts: Iterable["Rows"]) -> "Rows":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True, eq=False)
class Question:
    """Rows to predict, each beside the labelled rows of its id that it may use."""

    features: np.ndarray
    times: np.ndarray
    past: Rows  # Sorted by id, and then by time.
    ends: np.ndarray  # Where each row's labelled rows end in `past`.
    counts: np.ndarray  # How many it has. `past` may hold only the latest of them.

    def __len__(self) -> int:
        return len(self.ends)

    def take(self, rows: np.ndarray | slice) -> "Question":
        return Question(
            self.features[rows], self.times[rows], self.past, self.ends[rows], self.counts[rows]
        )

    def with_first(self, counts: np.ndarray | int) -> "Question":
        """As if no label after an id's first ``counts`` had come. `past` must hold them all."""
        counts = np.minimum(self.counts, counts)
        ends = self.ends - self.counts + counts
        return Question(self.features, self.times, self.past, ends, counts)


@dataclass(frozen=True, eq=False)
class Panel:
    """The labelled rows of some ids, laid end to end in the order of `history_order`."""

    keys: list[Hashable]
    owners: np.ndarray  # Each row's place in `keys`.
    rows: Rows

    @classmethod
    def of(cls, keys: list[Hashable], owners: np.ndarray, rows: Rows, seed: int) -> "Panel":
        order = history_order(keys, owners, rows, seed)
        return cls(keys, owners[order], rows.take(order))

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.owners, minlength=len(self.keys))

    @property
    def ranks(self) -> np.ndarray:
        """Each row's place among its id's."""
        return np.arange(len(self)) - self.owners.searchsorted(self.owners)

    def take(self, mask: np.ndarray) -> "Panel":
        return Panel(self.keys, self.owners[mask], self.rows.take(mask))

    def followed_by(self, other: "Panel") -> "Panel":
        owners = np.append(self.owners, other.owners + len(self.keys))
        return Panel(self.keys + other.keys, owners, Rows.join([self.rows, other.rows]))

    def n_support(self, size: int) -> np.ndarray:
        """For each id: ``size`` rows, and with them all other rows of the last one's time."""
        sizes = self.sizes
        counts = np.minimum(sizes, size)
        last = (np.cumsum(sizes) - sizes + counts - 1)[counts > 0]
        counts[counts > 0] = self.ask(last, np.nextafter(self.rows.times[last], np.inf)).counts
        return counts

    def by_id(self) -> Iterator[tuple[Hashable, Rows]]:
        ends = np.cumsum(self.sizes).tolist()
        for key, start, end in zip(self.keys, [0, *ends], ends, strict=False):
            if start < end:
                yield key, self.rows.take(slice(start, end))

    def ask(self, places: np.ndarray, cutoffs: np.ndarray | None = None) -> Question:
        """About these of its own rows, from labels strictly before the cutoffs or their times."""
        rows = self.rows.take(places)
        return self.ask_about(self.owners[places], rows, rows.times if cutoffs is None else cutoffs)

    def ask_about(self, owners: np.ndarray, rows: Rows, cutoffs: np.ndarray) -> Question:
        """About any rows of its ids."""
        # Complex numbers sort by their real part, and then by the other.
        ends = _pairs(self.owners, self.rows.times).searchsorted(_pairs(owners, cutoffs))
        counts = ends - self.owners.searchsorted(owners)
        return Question(rows.features, rows.times, self.rows, ends, counts)


def history_order(keys: list[Hashable], owners: np.ndarray, rows: Rows, seed: int) -> np.ndarray:
    """Positions sorted by id and time, and else at random: any first few rows are a fair support.

    The result follows the rows' contents, not their order in the table. The shuffle follows
    neither, so it is blind to the targets.
    """
    fixed = np.lexsort((rows.weights, rows.y, rows.marks, rows.times, owners))
    owners, times = owners[fixed], rows.times[fixed]
    moments = _pairs(owners, times)
    ranks = (np.arange(len(fixed)) - moments.searchsorted(moments)).astype(np.uint64)
    salts = mix(hash_names(keys) + np.uint64(seed))
    shuffle = mix(mix(salts[owners] + times.view(np.uint64)) + ranks)
    return fixed[np.lexsort((shuffle, times, owners))]


def _pairs(owners: np.ndarray, times: np.ndarray) -> np.ndarray:
    pairs = owners.astype(np.complex128)
    pairs.imag = times
    return pairs


@dataclass(eq=False)
class History:
    width: int  # Of an encoded row.
    is_in_time: bool
    seed: int
    by_key: dict[Hashable, Rows] = field(default_factory=dict)

    def count(self, key: Hashable) -> int:
        return len(self.by_key[key].y) if key in self.by_key else 0

    def with_rows(self, new: Panel) -> "History":
        """A history of just the ids of ``new``, with those rows added. This one stays as it is."""
        merged = {key: self._merged(key, rows) for key, rows in new.by_id()}
        if crowded := [key for key, rows in merged.items() if len(rows.y) > MAX_ROWS_PER_ID]:
            warnings.warn(
                f"{len(crowded)} ids, such as {crowded[0]!r}, have more than {MAX_ROWS_PER_ID:,} "
                f"labelled rows. Each keeps its latest, or a random choice of equally late ones.",
                stacklevel=5,
            )
        # Copies, so that no id's rows live on in another's array once it is forgotten.
        latest = slice(-MAX_ROWS_PER_ID, None)
        by_key = {key: Rows(*map(np.array, rows.take(latest))) for key, rows in merged.items()}
        return History(self.width, self.is_in_time, self.seed, by_key)

    def _merged(self, key: Hashable, new: Rows) -> Rows:
        if key not in self.by_key:
            return new
        old = self.by_key[key]
        start = old.times.searchsorted(new.times[0])
        tail = old.take(slice(start, None))
        if self.is_in_time:
            # Format 2 kept no marks, so its rows are known by their encoding.
            marks = np.append(new.marks, marks_of_encoded(new.features, new.times))
            tail = tail.take(~np.isin(tail.marks, marks))
        if len(tail.y):
            new = Rows.join([tail, new])
            new = new.take(history_order([key], np.zeros(len(new.y), int), new, self.seed))
        return Rows.join([old.take(slice(start)), new])

    def ask(
        self,
        keys: list[Hashable],
        owners: np.ndarray,
        features: np.ndarray,
        times: np.ndarray,
        cutoffs: np.ndarray,
        window: int,
    ) -> Question:
        """With the latest ``window`` labels strictly before each cutoff."""
        counts = np.zeros(len(owners), np.int64)
        ends = np.zeros(len(owners), np.int64)
        parts = [Rows.none(self.width)]
        n_gathered = 0
        order = np.argsort(owners, kind="stable")
        edges = owners[order].searchsorted(np.arange(len(keys) + 1)).tolist()
        for key, first, last in zip(keys, edges, edges[1:], strict=False):
            known = self.by_key.get(key)
            if known is None or first == last:
                continue
            own = order[first:last]
            counts[own] = found = known.times.searchsorted(cutoffs[own])
            start, end = max(0, int(found.min()) - window), int(found.max())
            ends[own] = counts[own] + (n_gathered - start)
            parts.append(known.take(slice(start, end)))
            n_gathered += end - start
        return Question(features, times, Rows.join(parts), ends, counts)

    def to_document(self) -> dict[str, Any]:
        parts = list(self.by_key.values())
        return {
            "is_in_time": self.is_in_time,
            "seed": self.seed,
            "keys": list(self.by_key),
            "sizes": np.array([len(part.y) for part in parts], np.int64),
            "rows": Rows.join([Rows.none(self.width), *parts])._asdict(),
        }

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "History":
        rows = Rows(**document["rows"])
        keys = document["keys"]
        panel = Panel(keys, np.repeat(np.arange(len(keys)), document["sizes"]), rows)
        if any(len(column) != len(panel) for column in rows):
            raise ValueError("the ids do not match their rows")
        by_key = {key: Rows(*map(np.array, own)) for key, own in panel.by_id()}
        return cls(rows.features.shape[1], document["is_in_time"], document["seed"], by_key)


def marks_of_encoded(features: np.ndarray, times: np.ndarray) -> np.ndarray:
    return mix(hash_rows(features) + mix(times.view(np.uint64)))
