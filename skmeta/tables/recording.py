"""What labels that come after `fit` add to the record: each row, as it was answered when due."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .arrivals import Clock, LateLabels, LateRows, as_known_at
from .delivery import Delivery
from .history import HistoryRows, Panel
from .naive import SimpleRule
from .record import PeriodRecord, forecast_key, holiday_among
from .recorded_rows import RecordedRows

_ROWS_PER_PASS = 2**18
# So many late corrections count as mishaps: a few, and this share of the rows since the first fit.
_MISHAPS, _SHARE_OF_MISHAPS = 3, 0.01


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
    """All that one `update` does to the record."""

    clock: Clock
    fitted_clock: Clock
    late_labels: LateLabels
    holiday: int
    n_forgiven: int
    additions: list[Addition]
    shifts: list[Shifts]
    replaces: bool

    def apply_to(self, record: PeriodRecord) -> None:
        """Change the record."""
        for addition in self.additions:
            record.add(*addition, replaces=self.replaces)
        for shifts in self.shifts:
            record.shift_targets(*shifts)
        record.clock, record.fitted_clock = self.clock, self.fitted_clock
        record.late_labels = self.late_labels
        record.longest_holiday = max(record.longest_holiday, self.holiday)
        record.n_forgiven += self.n_forgiven


@dataclass(frozen=True, eq=False)
class Recorder:
    """A Recorder works out what rows would add to the record. It changes nothing."""

    record: PeriodRecord
    naive: SimpleRule

    def change(self, deliveries: list[Delivery], replaces: bool) -> RecordChange:
        """Return the change that these rows bring. With ``replaces``, a repeat is a correction."""
        record = self.record
        present = [each for each in deliveries if each.is_of_present_era]
        periods = np.concatenate([self._periods(each.panel) for each in present])
        is_fitted = np.concatenate(
            [np.full(len(each.panel), each.model.has_trained) for each in present]
        )
        moves_clock = periods < record.first_stray_period(periods)
        # By whether a model has trained on its ids.
        clocks = {
            False: record.clock.after(periods[moves_clock]),
            True: record.fitted_clock.after(periods[moves_clock & is_fitted]),
        }

        late = [self._late_rows(each, clocks[each.model.has_trained]) for each in present]
        n_corrected = sum(int(np.sum(~np.isnan(rows.earlier_y))) for rows in late)
        forgives = n_corrected == 0 or self._are_mishaps(n_corrected)
        late_labels = record.late_labels
        for rows in late:
            late_labels = late_labels.with_rows(
                rows.take(np.isnan(rows.earlier_y)) if forgives else rows
            )

        additions: list[Addition] = []
        for each in deliveries:
            clock = clocks[each.model.has_trained]
            rows_to_score = self._rows_to_score(each, forgives, replaces)
            additions += self.as_due(each, rows_to_score, clock, late_labels, record.horizon)
        later = np.append(record.clock.latest, periods[periods > record.clock.latest])
        return RecordChange(
            clock=clocks[False],
            fitted_clock=clocks[True],
            late_labels=late_labels,
            holiday=holiday_among(later),
            n_forgiven=n_corrected * forgives,
            additions=additions,
            shifts=[] if record.are_classes else list(map(self._shifts, present)),
            replaces=replaces,
        )

    def as_due(
        self, delivery: Delivery, panel: Panel, clock: Clock, late: LateLabels, n_horizons: int
    ) -> Iterator[Addition]:
        """Score rows at each horizon, from the labels that had come that long before them."""
        record, predictor = self.record, delivery.model.predictor
        periods, id_hashes = self._periods(panel), panel.id_hashes
        arrivals = self._arrivals(delivery, panel, clock)
        window = max(predictor.window, self.naive.window)
        for places, horizons in self._forecasts(periods, n_horizons, delivery.origins):
            truth, origins = panel.rows.take(places), periods[places] - horizons
            rows = as_known_at(
                delivery.merged,
                late,
                record.calendar,
                panel.keys,
                panel.owners[places],
                truth,
                origins,
                window,
            )
            recorded = RecordedRows.of(
                predictor.predict(rows),
                self.naive.predict(predictor.own_rows(rows), record.calendar),
                truth,
                id_hashes=id_hashes[places],
                is_known=(rows.counts > 0) & delivery.model.has_trained,
                arrivals=arrivals[places],
                sets_hold_answer=record.sets_hold_answer,
                scales=1.0 if delivery.model.has_trained else delivery.era.scales(rows.counts),
            )
            distinct, starts = np.unique(horizons, return_index=True)
            parts = np.split(np.arange(len(places)), starts[1:])
            for horizon, own in zip(distinct.tolist(), parts, strict=True):
                yield Addition(horizon, periods[places[own]], recorded.take(own))

    def _forecasts(
        self, periods: np.ndarray, n_horizons: int, origins: tuple[float, float]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield rows beside rising horizons, a pass at a time, if the origin is in this range."""
        # The first fit trained on the earlier periods, so its answers there would flatter it.
        later = np.flatnonzero(periods > self.record.closed_until)
        step = max(1, _ROWS_PER_PASS // max(1, len(later)))
        for first in range(1, n_horizons + 1, step):
            horizons = np.arange(first, min(first + step, n_horizons + 1))
            starts = periods[later] - horizons[:, None]
            numbers, places = np.nonzero((origins[0] <= starts) & (starts < origins[1]))
            if len(places):
                yield later[places], horizons[numbers]

    def _periods(self, panel: Panel) -> np.ndarray:
        return self.record.calendar.period_of(panel.rows.times)

    def _arrivals(self, delivery: Delivery, panel: Panel, clock: Clock) -> np.ndarray:
        """Return the period at which each row's label counts as known."""
        keys = (forecast_key(key, delivery.model.history) for key in panel.keys)
        clocks = np.array([self.record.forecast_at.get(key, clock.previous) for key in keys])
        return clock.arrivals(self._periods(panel), clocks[panel.owners])

    def _late_rows(self, delivery: Delivery, clock: Clock) -> LateRows:
        """Return the labels and corrections that some forecast had to do without."""
        panel, periods = delivery.panel, self._periods(delivery.panel)
        arrivals = self._arrivals(delivery, panel, clock)
        # An id that had labels before the first fit brings its past along, and was not forecast.
        ends = np.cumsum(panel.sizes)
        is_newcomer = np.array([not delivery.model.history.count(key) for key in panel.keys])
        brings_past = is_newcomer & (periods[ends - panel.sizes] <= self.record.began_after)
        delays = (arrivals - periods)[ends[panel.owners] - 1]
        arrivals = np.where(brings_past[panel.owners], periods + delays, arrivals)

        is_late = arrivals > np.maximum(periods, self.record.began_after)
        is_late &= periods > self.record.dropped_until
        rows = LateRows(panel.id_hashes, panel.rows.row_hashes, arrivals, delivery.earlier_y)
        return rows.take(is_late & (delivery.earlier_y != panel.rows.y))

    def _are_mishaps(self, n_corrected: int) -> bool:
        """Return whether late corrections are rare enough for their forecasts to be struck out.

        A typo would otherwise stay in every bound. But where targets are often revised, future
        forecasts will be made from wrong ones too, and the record must show that.
        """
        record = self.record
        n_rows = sum(rows.size for p, rows in record.rows[0].items() if p > record.began_after)
        return record.n_forgiven + n_corrected <= _MISHAPS + _SHARE_OF_MISHAPS * n_rows

    def _rows_to_score(self, delivery: Delivery, forgives: bool, replaces: bool) -> Panel:
        """Return the new rows, and the corrected ones whose errors cannot just be shifted.

        With ``forgives``, all of an id's rows from a corrected one on are scored anew.
        """
        panel, record = delivery.panel, self.record
        (after_fit,) = record.calendar.start_of(np.array([record.last_fitted + 1]))
        is_corrected, times = delivery.is_corrected, panel.rows.times
        again_from = np.full(len(panel.keys), np.inf)
        if forgives:
            np.minimum.at(
                again_from, panel.owners[is_corrected], times[is_corrected].clip(after_fit)
            )

        is_new = np.isnan(delivery.earlier_y)
        if replaces:  # A refit may have dropped rows from the history that are still on record.
            recorded = [rows.row_hashes for rows in record.rows_of(self._periods(panel)).values()]
            is_new &= ~np.isin(delivery.hashes, np.concatenate([delivery.hashes[:0], *recorded]))
        is_wanted = is_new | (is_corrected & ((times >= after_fit) | record.are_classes))
        new = panel.take(is_wanted & (times < again_from[panel.owners]))
        owners, rows = [new.owners], [new.rows]
        for owner in np.flatnonzero(again_from < np.inf).tolist():
            held = delivery.merged.by_key[panel.keys[owner]]
            rows.append(held.take(held.times >= again_from[owner]))
            owners.append(np.full(len(rows[-1].y), owner))
        return Panel(panel.keys, np.concatenate(owners), HistoryRows.join(rows))

    def _shifts(self, delivery: Delivery) -> Shifts:
        panel, periods = delivery.panel, self._periods(delivery.panel)
        shifts = np.nan_to_num(panel.rows.y - delivery.earlier_y)
        own = np.flatnonzero((shifts != 0) & (periods <= self.record.last_fitted))
        # The backtest's forecasts were never issued. One stands only if the target before it does,
        # since a restated history would have moved both.
        ranks = np.zeros(len(own), np.int64)
        for owner in np.unique(panel.owners[own]).tolist():
            of_id = panel.owners[own] == owner
            held = delivery.merged.by_key[panel.keys[owner]]
            ranks[of_id] = np.unique(held.times).searchsorted(panel.rows.times[own[of_id]])
        places = (panel.owners[own] << 32) + ranks
        own = own[~np.isin(places - 1, places) | (periods[own] > self.record.began_after)]
        return Shifts(periods[own], delivery.hashes[own], shifts[own])
