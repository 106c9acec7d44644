"""When each label came, so that a row can be scored as it was answered when it was due."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..data.fingerprints import hash_name, looked_up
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

    def arrivals(self, periods: np.ndarray, forecast_at: np.ndarray) -> np.ndarray:
        """Return the period at which labels count as known, if they come now.

        A label is late only if a forecast was made without it. That is so if the clock has stood at
        or past its period and then moved on, or if its id was ``forecast_at`` the present clock.
        So a backlog is on time, in one call or several.
        """
        by_clock = np.where(periods > self.previous, periods, self.latest)
        return np.where(forecast_at < self.latest, by_clock, np.maximum(periods, self.latest + 1))


class LateRows(NamedTuple):
    """Labels that came late, or were corrected late, in the order in which they came."""

    id_hashes: np.ndarray
    row_hashes: np.ndarray
    arrivals: np.ndarray
    earlier_y: np.ndarray  # The target until then; NaN if there was none.

    def take(self, rows: np.ndarray) -> "LateRows":
        """Return some of the rows."""
        return LateRows(*(column[rows] for column in self))


@dataclass(eq=False)
class LateLabels:
    """The late labels of each id, by its hash."""

    by_id: dict[int, LateRows] = field(default_factory=dict)

    def with_rows(self, new: LateRows) -> "LateLabels":
        """Return these late labels, and further ones."""
        by_id = dict(self.by_id)
        order = np.argsort(new.id_hashes, kind="stable")
        ids, starts = np.unique(new.id_hashes[order], return_index=True)
        for id_hash, own in zip(ids.tolist(), np.split(order, starts[1:]), strict=False):
            by_id[id_hash] = LateRows(
                *map(np.append, by_id.get(id_hash, new.take(own[:0])), new.take(own))
            )
        return LateLabels(by_id)

    def without(self, id_hashes: np.ndarray) -> "LateLabels":
        """Return the late labels of all other ids."""
        gone = set(id_hashes.tolist())
        return LateLabels({id: rows for id, rows in self.by_id.items() if id not in gone})

    def after(self, clock: int) -> "LateLabels":
        """Return only the late labels that came after this period."""
        kept = {id: rows.take(rows.arrivals > clock) for id, rows in self.by_id.items()}
        return LateLabels({id: rows for id, rows in kept.items() if len(rows.arrivals)})

    def end_to_end(self) -> LateRows | None:
        """Return all late labels, or None if there are none."""
        columns = zip(*self.by_id.values(), strict=True)
        return LateRows(*map(np.concatenate, columns)) if self.by_id else None

    def as_at(self, key: Hashable, labels: HistoryRows, clock: int) -> HistoryRows:
        """Return an id's labels as they stood at this period."""
        late = self.by_id[hash_name(key)]
        late = late.take(late.arrivals > clock)
        if len(late.arrivals) == 0:
            return labels
        hashes, firsts = np.unique(late.row_hashes, return_index=True)
        y = looked_up(labels.row_hashes, hashes, late.earlier_y[firsts], labels.y)
        return labels._replace(y=y).take(~np.isnan(y))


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
    # An id that had other labels at a clock stands in as another id, which has those.
    stand_ins = pairs[:, 0].copy()
    for number, (owner, clock) in enumerate(pairs.tolist()):
        labels = by_key[keys[owner]]
        if (known := late.as_at(keys[owner], labels, clock)) is not labels:
            stand_ins[number] = len(keys)
            keys.append(object())
            by_key[keys[-1]] = known
    owners[places] = stand_ins[pair_of_place.ravel()]

    cutoffs = np.minimum(calendar.start_of(clocks + 1), rows.times)
    return replace(history, by_key=by_key).as_history_of(
        keys, owners, rows.features, rows.times, window, cutoffs
    )
