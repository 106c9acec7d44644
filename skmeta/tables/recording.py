"""What labels that come after `fit` add to the record: each row, as it was answered when due."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..data.fingerprints import hash_names
from .arrivals import Clock, LateLabels, as_known_at
from .history import History, HistoryRows, Panel
from .naive import SimpleRule
from .predictors import IdModel
from .record import PeriodRecord, holiday_among, looked_up
from .recorded_rows import RecordedRows, recorded_hashes
from .support_certificates import CertificatesBySupport

_ROWS_PER_PASS = 2**18


class Delivery(NamedTuple):
    """The rows of one `update` that belong to one of the two models."""

    model: IdModel  # As it was before.
    panel: Panel
    merged: History  # Of these ids, with the rows.


class Addition(NamedTuple):
    """Rows for the record, as they were predicted at one horizon."""

    horizon: int
    periods: np.ndarray
    rows: RecordedRows


class Shifts(NamedTuple):
    """How corrections move numeric targets in the periods that the model has trained on."""

    periods: np.ndarray
    hashes: np.ndarray
    shifts: np.ndarray


@dataclass(frozen=True, eq=False)
class RecordChange:
    """All that one `update` does to the record. To apply it cannot fail."""

    clock: Clock
    fitted_clock: Clock
    late_labels: LateLabels
    holiday: int
    additions: list[Addition]
    shifts: list[Shifts]
    replaces: bool

    def apply_to(self, record: PeriodRecord) -> None:
        """Change the record."""
        with record.lock:
            for addition in self.additions:
                record.add(*addition, replaces=self.replaces)
            for shifts in self.shifts:
                record.shift_targets(*shifts)
            record.clock, record.fitted_clock = self.clock, self.fitted_clock
            record.late_labels = self.late_labels
            record.longest_holiday = max(record.longest_holiday, self.holiday)


@dataclass(frozen=True, eq=False)
class Recorder:
    """A Recorder works out what rows would add to the record. It changes nothing."""

    record: PeriodRecord
    naive: SimpleRule
    certificates: CertificatesBySupport
    scales_by_size: dict[int, float]

    def change(self, deliveries: list[Delivery], replaces: bool) -> RecordChange:
        """Return the change that these rows bring. With ``replaces``, a repeat is a correction."""
        record = self.record
        periods = [self._periods(each.panel) for each in deliveries]
        of_fitted = [
            p for p, each in zip(periods, deliveries, strict=True) if each.model.has_trained
        ]
        all_periods = np.concatenate(periods)
        of_fitted_ids = np.concatenate([all_periods[:0], *of_fitted])
        first_stray = record.first_stray_period(all_periods)
        clock = record.clock.after(all_periods[all_periods < first_stray])
        fitted_clock = record.fitted_clock.after(of_fitted_ids[of_fitted_ids < first_stray])

        late_labels, shifts = record.late_labels, []
        additions: list[Addition] = []
        for delivery in deliveries:
            own_clock = fitted_clock if delivery.model.has_trained else clock
            is_repeat, is_corrected, earlier_y = _compared_with_held(delivery, replaces)
            late_labels = self._with_late_labels(late_labels, delivery, ~is_repeat, own_clock)
            to_score = self._rows_to_score(delivery, ~is_repeat, is_corrected)
            additions += self.as_due(delivery, to_score, own_clock, late_labels, record.horizon)
            if not record.are_classes:
                shifts.append(self._shifts(delivery.panel, is_corrected, earlier_y))

        later = np.append(record.clock.latest, all_periods[all_periods > record.clock.latest])
        return RecordChange(
            clock, fitted_clock, late_labels, holiday_among(later), additions, shifts, replaces
        )

    def as_due(
        self, delivery: Delivery, panel: Panel, clock: Clock, late: LateLabels, n_horizons: int
    ) -> Iterator[Addition]:
        """Score rows at each horizon, from the labels that had come that long before them."""
        record, predictor = self.record, delivery.model.predictor
        periods, id_hashes = self._periods(panel), hash_names(panel.keys)[panel.owners]
        # The first fit trained on the earlier periods, so its answers there would flatter it.
        later = np.flatnonzero(periods > record.began_after)
        if len(later) == 0:
            return
        window = max(predictor.window, self.naive.window)
        horizons_per_pass = max(1, _ROWS_PER_PASS // len(later))
        for first in range(1, n_horizons + 1, horizons_per_pass):
            horizons = np.arange(first, min(first + horizons_per_pass, n_horizons + 1))
            places = np.tile(later, len(horizons))
            truth, clocks = panel.rows.take(places), periods[places] - horizons.repeat(len(later))
            rows = as_known_at(
                delivery.merged,
                late,
                record.calendar,
                panel.keys,
                panel.owners[places],
                truth,
                clocks,
                window,
            )
            recorded = RecordedRows.of(
                predictor.predict(rows),
                self.naive.predict(predictor.own_rows(rows), record.calendar),
                truth,
                id_hashes=id_hashes[places],
                is_known=(rows.counts > 0) & delivery.model.has_trained,
                arrivals=clock.arrivals(periods[places]),
                sets_hold_answer=record.sets_hold_answer,
                scales=1.0 if delivery.model.has_trained else self.scales(rows.counts),
            )
            for number, horizon in enumerate(horizons.tolist()):
                own = np.arange(len(later)) + number * len(later)
                yield Addition(horizon, periods[later], recorded.take(own))

    def _periods(self, panel: Panel) -> np.ndarray:
        return self.record.calendar.period_of(panel.rows.times)

    def scales(self, counts: np.ndarray) -> np.ndarray:
        """Return what the scores of new ids with so many labels are divided by."""
        sizes, places = np.unique(self.certificates.size_reached(counts), return_inverse=True)
        return np.array([self.scales_by_size.get(size, 1.0) for size in sizes.tolist()])[places]

    def _with_late_labels(
        self, late: LateLabels, delivery: Delivery, is_new: np.ndarray, clock: Clock
    ) -> LateLabels:
        panel, periods = delivery.panel, self._periods(delivery.panel)
        arrivals = clock.arrivals(periods)
        # The past that an id brings along at its first call is no later than its latest row.
        is_newcomer = np.array([not delivery.model.history.count(key) for key in panel.keys])
        delays = (arrivals - periods)[np.cumsum(panel.sizes)[panel.owners] - 1]
        arrivals = np.where(is_newcomer[panel.owners], periods + delays, arrivals)

        is_late = is_new & (arrivals > np.maximum(periods, self.record.began_after))
        id_hashes = hash_names(panel.keys)[panel.owners]
        return late.with_rows(id_hashes[is_late], panel.rows.row_hashes[is_late], arrivals[is_late])

    def _rows_to_score(
        self, delivery: Delivery, is_new: np.ndarray, is_corrected: np.ndarray
    ) -> Panel:
        """Return the new rows, and since the latest fit, an id's rows from a corrected one on.

        Those were predicted from the wrong target, which would otherwise stay in every bound.
        """
        panel, record = delivery.panel, self.record
        (after_fit,) = record.calendar.start_of(np.array([record.last_fitted + 1]))
        again_from = np.full(len(panel.keys), np.inf)
        times = np.maximum(panel.rows.times[is_corrected], after_fit)
        np.minimum.at(again_from, panel.owners[is_corrected], times)

        new = panel.take(is_new & (panel.rows.times < again_from[panel.owners]))
        owners, rows = [new.owners], [new.rows]
        for owner in np.flatnonzero(again_from < np.inf).tolist():
            held = delivery.merged.by_key[panel.keys[owner]]
            rows.append(held.take(held.times >= again_from[owner]))
            owners.append(np.full(len(rows[-1].y), owner))
        return Panel(panel.keys, np.concatenate(owners), HistoryRows.join(rows))

    def _shifts(self, panel: Panel, is_corrected: np.ndarray, earlier_y: np.ndarray) -> Shifts:
        periods = self._periods(panel)
        # A forecast stands only if the target before it does. A restated history moves both.
        follows_corrected = np.append(False, is_corrected[:-1] & (np.diff(panel.owners) == 0))
        own = is_corrected & ~follows_corrected & (periods <= self.record.last_fitted)
        hashes = recorded_hashes(panel.rows.row_hashes, hash_names(panel.keys)[panel.owners])
        # Equal rows cannot be told apart, so none of them is shifted.
        _, places, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        own &= counts[places] == 1
        return Shifts(periods[own], hashes[own], (panel.rows.y - earlier_y)[own])


def _compared_with_held(
    delivery: Delivery, replaces: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return which rows replace one that is held, which of those differ, and its target."""
    panel = delivery.panel
    if not replaces:
        return np.zeros(len(panel), bool), np.zeros(len(panel), bool), panel.rows.y
    held, held_hashes = _held_from_first_row(delivery.model.history, panel)
    hashes = recorded_hashes(panel.rows.row_hashes, hash_names(panel.keys)[panel.owners])
    is_repeat = np.isin(hashes, held_hashes)
    earlier_y = looked_up(hashes, held_hashes, held.y, panel.rows.y)
    earlier_weights = looked_up(hashes, held_hashes, held.weights, panel.rows.weights)
    has_twins = np.isin(hashes, np.append(_repeated(hashes), _repeated(held_hashes)))
    differs = (earlier_y != panel.rows.y) | (earlier_weights != panel.rows.weights) | has_twins
    return is_repeat, is_repeat & differs, earlier_y


def _repeated(hashes: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(hashes, return_counts=True)
    return distinct[counts > 1]


def _held_from_first_row(history: History, panel: Panel) -> tuple[HistoryRows, np.ndarray]:
    """Return each id's held rows from the time of its first in the panel on, and their hashes."""
    keys: list[Hashable] = []
    parts = [HistoryRows.none(history.width)]
    for key, rows in panel.by_id():
        if (held := history.by_key.get(key)) is not None:
            keys.append(key)
            parts.append(held.take(slice(held.times.searchsorted(rows.times[0]), None)))
    held = HistoryRows.join(parts)
    id_hashes = hash_names(keys).repeat([len(part.y) for part in parts[1:]])
    return held, recorded_hashes(held.row_hashes, id_hashes)
