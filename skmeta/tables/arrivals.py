"""When each label came, so that a row can be scored as it was answered when it was due."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from ..data.fingerprints import hash_name
from .history import History, HistoryRows, RowsWithHistory
from .periods import Calendar


@dataclass(frozen=True)
class Clock:
    """The latest period that has a label, and the one that was the latest before that."""

    latest: int
    previous: int

    def after(self, periods: np.ndarray) -> "Clock":
        """Return the clock once labels of these periods have come."""
        latest = int(periods.max(initial=self.latest))
        return Clock(latest, self.latest) if latest > self.latest else self

    def arrivals(self, periods: np.ndarray) -> np.ndarray:
        """Return the period at which labels count as known, if they come now.

        A label is late only if the clock has stood at or past its period and then moved on, for
        only then was a forecast made without it. So a backlog is on time, in one call or several.
        """
        return np.where(periods > self.previous, periods, self.latest)


@dataclass(eq=False)
class LateLabels:
    """The labels that came late. For each id's hash: its rows' hashes, and when those came."""

    by_id: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def with_rows(
        self, id_hashes: np.ndarray, row_hashes: np.ndarray, arrivals: np.ndarray
    ) -> "LateLabels":
        """Return these late labels, and further ones."""
        by_id = dict(self.by_id)
        order = np.argsort(id_hashes, kind="stable")
        ids, starts = np.unique(id_hashes[order], return_index=True)
        for id_hash, own in zip(ids.tolist(), np.split(order, starts[1:]), strict=False):
            old_hashes, old_arrivals = by_id.get(id_hash, (row_hashes[:0], arrivals[:0]))
            by_id[id_hash] = (
                np.append(old_hashes, row_hashes[own]),
                np.append(old_arrivals, arrivals[own]),
            )
        return LateLabels(by_id)

    def without(self, id_hashes: np.ndarray) -> "LateLabels":
        """Return the late labels of all other ids."""
        gone = set(id_hashes.tolist())
        return LateLabels({id: rows for id, rows in self.by_id.items() if id not in gone})

    def end_to_end(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Return all labels as `with_rows` takes them, or None if there are none."""
        if not self.by_id:
            return None
        hashes, arrivals = zip(*self.by_id.values(), strict=True)
        id_hashes = np.array(list(self.by_id), np.uint64).repeat([len(each) for each in hashes])
        return id_hashes, np.concatenate(hashes), np.concatenate(arrivals)

    def missing_at(self, key: Hashable, clock: int) -> np.ndarray:
        """Return the hashes of an id's rows whose labels came only after this period."""
        hashes, arrivals = self.by_id.get(hash_name(key), (np.zeros(0, np.uint64), np.zeros(0)))
        return hashes[arrivals > clock]


def as_known_at(
    history: History,
    late: LateLabels,
    calendar: Calendar,
    keys: list[Hashable],
    owners: np.ndarray,
    rows: HistoryRows,
    clocks: np.ndarray,
    window: int,
) -> RowsWithHistory:
    """Give each row of the ids ``keys[owners]`` the labels that had come when its clock stood."""
    by_key, keys, owners = dict(history.by_key), list(keys), owners.copy()
    is_ever_late = np.array([hash_name(key) in late.by_id for key in keys])
    places = np.flatnonzero(is_ever_late[owners])
    pairs, pair_of_place = np.unique(
        np.column_stack([owners, clocks])[places], axis=0, return_inverse=True
    )
    # An id that lacked some labels at a clock stands in as another id, which has only the rest.
    stand_ins = pairs[:, 0].copy()
    for number, (owner, clock) in enumerate(pairs.tolist()):
        labels = by_key[keys[owner]]
        if len(missing := late.missing_at(keys[owner], clock)):
            stand_ins[number] = len(keys)
            keys.append(object())
            by_key[keys[-1]] = labels.take(~np.isin(labels.row_hashes, missing))
    owners[places] = stand_ins[pair_of_place.ravel()]

    cutoffs = np.minimum(calendar.start_of(clocks + 1), rows.times)
    known = replace(history, by_key=by_key)
    return known.as_history_of(keys, owners, rows.features, rows.times, window, cutoffs)
