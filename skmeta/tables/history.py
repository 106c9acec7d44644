"""Each id's labelled rows, and which of them were known as of a time."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from .._warnings import warn
from ..data.fingerprints import hash_names, mix

MAX_ROWS_PER_ID = 20_000


class HistoryRows(NamedTuple):
    """Labelled rows of a table, column by column."""

    features: np.ndarray  # Encoded.
    y: np.ndarray  # Numbers, or places among the classes.
    times: np.ndarray  # Zeros if the table has no order.
    weights: np.ndarray
    row_hashes: np.ndarray  # Of the raw features and the time.
    # Without an order: the row was held out of training, or came later through `update`.
    is_extra: np.ndarray

    @classmethod
    def none(cls, width: int) -> "HistoryRows":
        """Return no rows, of this many encoded features."""
        numbers = np.zeros(0)
        features = np.zeros((0, width), np.float32)
        return cls(features, numbers, numbers, numbers, np.zeros(0, np.uint64), np.zeros(0, bool))

    @classmethod
    def join(cls, parts: Iterable["HistoryRows"]) -> "HistoryRows":
        """Lay rows end to end."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, places: np.ndarray | slice) -> "HistoryRows":
        """Return the rows at these places."""
        return HistoryRows(*(column[places] for column in self))

    def copy(self) -> "HistoryRows":
        """Return rows that share no memory with these."""
        return HistoryRows(*map(np.array, self))

    def sort_keys(self) -> np.ndarray:
        """Return what an id's rows are sorted by: their time, or else whether they are extra."""
        return np.where(self.is_extra, 1.0, self.times)

    def labelled_hashes(self) -> np.ndarray:
        """Return a fingerprint of each row together with its target."""
        return mix(self.row_hashes + (self.y + 0.0).view(np.uint64))


@dataclass(frozen=True, eq=False)
class RowsWithHistory:
    """Rows to predict, each beside the labelled rows of its id that it may use."""

    features: np.ndarray
    times: np.ndarray
    past: HistoryRows  # Sorted by id, and then by time.
    owners: np.ndarray  # For each row of `past`, a number for its id.
    ends: np.ndarray  # Where each row's labelled rows end in `past`.
    counts: np.ndarray  # How many it has. `past` may hold only the latest of them.

    def __len__(self) -> int:
        return len(self.ends)

    def take(self, rows: np.ndarray | slice) -> "RowsWithHistory":
        """Return only these rows to predict."""
        return replace(
            self,
            features=self.features[rows],
            times=self.times[rows],
            ends=self.ends[rows],
            counts=self.counts[rows],
        )

    def distinct_windows(self, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Group the rows whose latest ``size`` labelled rows are the same.

        Return each row's window, and the end and the length of each window in `past`.
        """
        lengths = np.minimum(self.counts, size)
        ends = np.where(lengths > 0, self.ends, 0)
        # One integer stands for each pair (end, length), so that `unique` finds the distinct pairs.
        keys, window_of_row = np.unique(ends * (size + 1) + lengths, return_inverse=True)
        return window_of_row, *np.divmod(keys, size + 1)

    def with_first(self, counts: np.ndarray | int) -> "RowsWithHistory":
        """Act as if no label after an id's first ``counts`` had come. `past` must hold them all."""
        counts = np.minimum(self.counts, counts)
        return replace(self, ends=self.ends - self.counts + counts, counts=counts)


@dataclass(frozen=True, eq=False)
class Panel:
    """The labelled rows of some ids, laid end to end in the order of `history_order`."""

    keys: list[Hashable]  # The ids.
    owners: np.ndarray  # Each row's place in `keys`.
    rows: HistoryRows

    @classmethod
    def of(cls, keys: list[Hashable], owners: np.ndarray, rows: HistoryRows, seed: int) -> "Panel":
        """Sort rows into a panel."""
        order = history_order(keys, owners, rows, seed)
        return cls(keys, owners[order], rows.take(order))

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def sizes(self) -> np.ndarray:
        """The rows of each id."""
        return np.bincount(self.owners, minlength=len(self.keys))

    @property
    def id_hashes(self) -> np.ndarray:
        """The hash of each row's id."""
        return hash_names(self.keys)[self.owners]

    @property
    def ranks(self) -> np.ndarray:
        """Each row's place among its id's."""
        return np.arange(len(self)) - self.owners.searchsorted(self.owners)

    def varies_within_ids(self, columns: np.ndarray) -> np.ndarray:
        """Return a mask of the columns, of shape (rows, columns), that change within some id."""
        return np.any(np.diff(columns, axis=0)[np.diff(self.owners) == 0], axis=0)

    def take(self, mask: np.ndarray) -> "Panel":
        """Return only the rows in this mask. All ids stay."""
        return Panel(self.keys, self.owners[mask], self.rows.take(mask))

    def with_targets(self, y: np.ndarray) -> "Panel":
        """Return the same rows with other targets."""
        return replace(self, rows=self.rows._replace(y=y))

    def followed_by(self, other: "Panel") -> "Panel":
        """Return one panel of these ids and then the other's."""
        owners = np.append(self.owners, other.owners + len(self.keys))
        return Panel(self.keys + other.keys, owners, HistoryRows.join([self.rows, other.rows]))

    def n_support(self, size: int) -> np.ndarray:
        """Count each id's first ``size`` rows, with all other rows of the last one's time."""
        sizes = self.sizes
        counts = np.minimum(sizes, size)
        last = (np.cumsum(sizes) - sizes + counts - 1)[counts > 0]
        just_after = np.nextafter(self.rows.times[last], np.inf)
        counts[counts > 0] = self.with_history(last, just_after).counts
        return counts

    def by_id(self) -> Iterator[tuple[Hashable, HistoryRows]]:
        """Yield each id that has rows, with those rows."""
        ends = np.cumsum(self.sizes).tolist()
        for key, start, end in zip(self.keys, [0, *ends], ends, strict=False):
            if start < end:
                yield key, self.rows.take(slice(start, end))

    def with_history(
        self, places: np.ndarray, cutoffs: np.ndarray | None = None
    ) -> RowsWithHistory:
        """Give some of these rows the labels from strictly before the cutoffs, or their times."""
        rows = self.rows.take(places)
        cutoffs = rows.times if cutoffs is None else cutoffs
        return self.as_history_of(self.owners[places], rows, cutoffs)

    def as_history_of(
        self, owners: np.ndarray, rows: HistoryRows, cutoffs: np.ndarray
    ) -> RowsWithHistory:
        """Give other rows of these ids the labels from strictly before their cutoffs."""
        ends = _pairs(self.owners, self.rows.times).searchsorted(_pairs(owners, cutoffs))
        counts = ends - self.owners.searchsorted(owners)
        return RowsWithHistory(rows.features, rows.times, self.rows, self.owners, ends, counts)


def history_order(
    keys: list[Hashable], owners: np.ndarray, rows: HistoryRows, seed: int
) -> np.ndarray:
    """Sort rows by id and time, and else at random, so that any first few are a fair support.

    The result follows the rows' contents, not their order in the table. The shuffle follows
    neither, so it is blind to the targets.
    """
    times = rows.sort_keys()
    by_time = np.lexsort((times, owners))
    if np.diff(_pairs(owners, times)[by_time]).all():
        return by_time  # Breaking ties takes many times longer, and there are none.
    by_contents = np.lexsort((rows.weights, rows.y, rows.row_hashes, times, owners))
    owners, times = owners[by_contents], times[by_contents]
    moments = _pairs(owners, times)
    rank_in_moment = (np.arange(len(owners)) - moments.searchsorted(moments)).astype(np.uint64)
    salts = mix(hash_names(keys) + np.uint64(seed))
    shuffle = mix(mix(salts[owners] + times.view(np.uint64)) + rank_in_moment)
    return by_contents[np.lexsort((shuffle, times, owners))]


def _pairs(owners: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return pairs as complex numbers, which numpy sorts by the first part and then the second."""
    pairs = owners.astype(np.complex128)
    pairs.imag = times
    return pairs


@dataclass(eq=False)
class History:
    """The labelled rows that a model holds, id by id."""

    width: int  # Of an encoded row.
    is_in_time: bool
    seed: int
    by_key: dict[Hashable, HistoryRows] = field(default_factory=dict)

    def count(self, key: Hashable) -> int:
        """Return how many labelled rows an id has."""
        return len(self.by_key[key].y) if key in self.by_key else 0

    def has_repeats(self) -> bool:
        """Return whether some id has two rows with the same time and features."""
        return any(len(np.unique(rows.row_hashes)) < len(rows.y) for rows in self.by_key.values())

    def with_rows(self, new: Panel, replaces: bool = False) -> Self:
        """Return a history of just the ids of ``new``, with those rows added to their own.

        With ``replaces``, they take the place of rows with the same time and features.
        """
        merged = {key: self._merged(key, rows, replaces) for key, rows in new.by_id()}
        crowded = [key for key, rows in merged.items() if len(rows.y) > MAX_ROWS_PER_ID]
        if crowded:
            warn(
                f"{len(crowded)} ids, such as {crowded[0]!r}, have more than {MAX_ROWS_PER_ID:,} "
                f"labelled rows. Each keeps its latest, or a random choice of equally late ones."
            )
        # Copies, so that no id's rows live on in another's array once it is forgotten.
        latest = slice(-MAX_ROWS_PER_ID, None)
        return replace(self, by_key={key: rows.take(latest).copy() for key, rows in merged.items()})

    def as_trained(self, keys: list[Hashable]) -> Self:
        """Return a history of just these ids, without their extra rows."""
        held = {key: self.by_key[key] for key in keys if key in self.by_key}
        return replace(self, by_key={key: rows.take(~rows.is_extra) for key, rows in held.items()})

    def replaced_hashes(self, new: HistoryRows) -> np.ndarray:
        """Return the hashes of the rows that the new ones correct. Stored models may differ."""
        return new.row_hashes

    def _merged(self, key: Hashable, new: HistoryRows, replaces: bool) -> HistoryRows:
        if key not in self.by_key:
            return new
        old = self.by_key[key]
        # Without an order, the row to replace may be any.
        start = old.times.searchsorted(new.times[0])
        if not (replaces or self.is_in_time):
            start = old.sort_keys().searchsorted(new.sort_keys()[0])
        tail = old.take(slice(start, None))
        if replaces:
            tail = tail.take(~np.isin(tail.row_hashes, self.replaced_hashes(new)))
        if len(tail.y):
            new = HistoryRows.join([tail, new])
            new = new.take(history_order([key], np.zeros(len(new.y), int), new, self.seed))
        return HistoryRows.join([old.take(slice(start)), new])

    def as_history_of(
        self,
        keys: list[Hashable],
        owners: np.ndarray,
        features: np.ndarray,
        times: np.ndarray,
        window: int,
        cutoffs: np.ndarray | None = None,
    ) -> RowsWithHistory:
        """Give rows the latest ``window`` labels of their ids, which are ``keys[owners]``.

        With an order, only labels from strictly before each cutoff count, by default the row's own
        time. Without one, all count.
        """
        cutoffs = times if cutoffs is None else cutoffs
        order = np.argsort(owners, kind="stable")
        edges = owners[order].searchsorted(np.arange(len(keys) + 1)).tolist()
        held = [self.by_key.get(key) for key in keys]
        counts = np.array([0 if rows is None else len(rows.y) for rows in held], np.int64)[owners]
        shifts = np.zeros(len(keys), np.int64)  # From a place among an id's rows to one among all.
        gathered = [HistoryRows.none(self.width)]
        n_gathered = 0
        for owner, (labelled, first, last) in enumerate(zip(held, edges, edges[1:], strict=False)):
            if labelled is None or first == last:
                continue
            least = end = len(labelled.y)
            if self.is_in_time:
                rows = order[first:last]
                counts[rows] = usable = labelled.times.searchsorted(cutoffs[rows])
                least, end = int(usable.min()), int(usable.max())
            start = max(0, least - window)
            is_whole = end - start == len(labelled.y)
            gathered.append(labelled if is_whole else labelled.take(slice(start, end)))
            shifts[owner] = n_gathered - start
            n_gathered += end - start
        ends = counts + shifts[owners]
        past_owners = np.repeat(np.arange(len(gathered)), [len(part.y) for part in gathered])
        return RowsWithHistory(
            features, times, HistoryRows.join(gathered), past_owners, ends, counts
        )
