"""The calendar, which cuts a table's time into periods. They are fixed at `fit`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.dates import MONTHS_IN, WHOLE_UNITS, as_dates, starts_of
from ..data.fields import Field
from ..data.schema import Table
from ..data.zones import offsets_in

_DAY = 86_400.0
_SECONDS_IN = {
    "second": 1.0,
    "minute": 60.0,
    "hour": 3600.0,
    "day": _DAY,
    "business day": _DAY,
    "week": 7 * _DAY,
    "month": 30.436875 * _DAY,
    "quarter": 91.310625 * _DAY,
    "year": 365.2425 * _DAY,
}
UNITS = tuple(_SECONDS_IN)
_FIXED_UNITS = ("second", "minute", "hour", "day", "week")  # The units that need no calendar.
_FIRST_MONDAY = 4  # In days since 1970 began.
_MOST_SLOTS = 7 * 24 * 60
_LONGEST_SEASON = 104
_MOST_SECOND_TIMES = 0.01  # Of the rows.
_TOLERANCE = 1e-6  # Of a period, for times that are rounded.


@dataclass(frozen=True)
class Calendar:
    """A Calendar cuts time into periods, and numbers them with consecutive integers.

    Times are seconds if the order holds dates or durations, and else the order's own numbers.
    Time is first cut into equal *slots*. A slot that is closed in every week or year, such as a
    Sunday, is no period of its own, and belongs to the one before.
    """

    unit: str  # One of `UNITS`, or "period" for any other length.
    length: float  # For months, quarters and years, the average.
    origin: float  # A time at which a period starts, or for months the zone's shift.
    is_dated: bool  # The times are dates.
    offset: float = 0.0  # How far the clock is ahead of the times, if those are in UTC.
    open_slots: tuple[int, ...] = ()  # Among those of a week or a year. Empty if all are open.
    clocks: tuple[str, ...] = ()  # The named zones that the times may be in.

    @classmethod
    def of(cls, order: Field, table: Table, period: Any) -> "Calendar":
        """Return the calendar of a table. ``period`` is "auto", one of `UNITS`, or a length."""
        is_dated = order.kind == "time"
        offset = 0.0 if order.clocks else order.offset
        if period == "auto":
            period = _choose_period(order, table, offset)
        elif isinstance(period, str):
            _check_unit_suits_order(period, order)
        if order.zone and not order.clocks and period in ("business day", *WHOLE_UNITS):
            offset += 3600  # Summer time may still move some zone's midnight.

        if isinstance(period, str):
            origin = _FIRST_MONDAY * _DAY if period == "week" and is_dated else 0.0
            calendar = cls(period, _SECONDS_IN[period], origin - offset, is_dated, offset)
        else:
            origin = float(table.times.max() % period)
            calendar = cls("period", float(period), origin, is_dated, offset)
        return replace(calendar, open_slots=_open_slots(calendar, table.times), clocks=order.clocks)

    @property
    def period(self) -> str | float:
        """The unit or the length, as the estimator's parameter ``period`` would give it."""
        return self.length if self.unit == "period" else self.unit

    @property
    def season(self) -> int:
        """The periods of the day, week or year over which dated rows repeat; 0 if there is none."""
        if self.unit == "week" and self.is_dated:
            return 52
        if not self.n_slots:
            return 0
        slots = self._open
        if self.length < _DAY and _DAY % self.length == 0:
            per_day = np.unique(slots // (self.n_slots // 7), return_counts=True)[1]
            if np.ptp(per_day) == 0:
                slots = slots[: per_day[0]]
        return len(slots) if 1 < len(slots) <= _LONGEST_SEASON else 0

    @property
    def n_slots(self) -> int:
        """The slots of a year or a week, or 0 if they make up neither."""
        if self.unit in MONTHS_IN:
            return 12 // MONTHS_IN[self.unit]
        per_week = 7 * _DAY / self.length
        return (
            int(per_week) if self.is_dated and per_week % 1 == 0 and per_week <= _MOST_SLOTS else 0
        )

    @property
    def _open(self) -> np.ndarray:
        usual = range(5 if self.unit == "business day" else max(1, self.n_slots))
        return np.array(self.open_slots or usual)

    def slot_of(self, times: np.ndarray) -> np.ndarray:
        """Return the number of the slot in which each time lies."""
        shifted = times - self.origin
        if self.unit in MONTHS_IN:
            return as_dates(shifted).astype("M8[M]").astype(np.int64) // MONTHS_IN[self.unit]
        slack = 0 if self.is_dated else _TOLERANCE
        slots = np.floor(shifted / self.length + slack).astype(np.int64)
        return slots - _FIRST_MONDAY if self.unit == "business day" else slots

    def period_of(self, times: np.ndarray) -> np.ndarray:
        """Return the number of the period in which each time lies."""
        rounds, slots = np.divmod(self.slot_of(times), max(1, self.n_slots))
        open_slots = self._open
        return rounds * len(open_slots) + open_slots.searchsorted(slots, "right") - 1

    def start_of(self, periods: np.ndarray) -> np.ndarray:
        """Return each period's start: all earlier periods' times are below it, and no others."""
        open_slots = self._open
        rounds, places = np.divmod(periods, len(open_slots))
        slots = rounds * max(1, self.n_slots) + open_slots[places]
        if self.unit in MONTHS_IN:
            months = (slots * MONTHS_IN[self.unit]).astype("M8[M]")
            return months.astype("M8[s]").astype(np.float64) + self.origin
        if self.unit == "business day":
            slots = slots + _FIRST_MONDAY
        slack = 0 if self.is_dated else _TOLERANCE
        return self.origin + (slots - slack) * self.length

    def periods_between(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """Return how many periods apart these are, less any hour that the clocks skipped."""
        skipped = np.zeros(len(later), np.int64)
        for zone in self.clocks if self.length <= 3600 and not self.open_slots else ():
            first, last = (_offsets_at(zone, self.start_of(each)) for each in (earlier, later))
            skipped = np.maximum(skipped, ((last - first) // self.length).astype(np.int64))
        return later - earlier - skipped

    def position_of(self, times: np.ndarray) -> np.ndarray:
        """Return each time's period, plus the fraction of that period that has passed."""
        periods = self.period_of(times)
        starts = self.start_of(periods)
        return periods + (times - starts) / (self.start_of(periods + 1) - starts)

    def shown(self, times: np.ndarray) -> np.ndarray:
        """Return times as a user reads them: dates on the zone's clock, or numbers."""
        return as_dates(times + self.offset) if self.is_dated else times

    def names(self, periods: np.ndarray) -> np.ndarray:
        """Return each period's name for a user, which is its start."""
        if self.is_dated:
            return self.shown(self.start_of(periods))
        return (self.origin + periods * self.length).round(9)


def whole_unit(order: Field | None, table: Table, period: Any) -> str | None:
    """Return the unit, such as "month", if each time of the table is just a name for one.

    That is so if an id hardly ever has two times in one unit, and a unit has one or two spellings,
    such as its first and its last day.
    """
    if order is None:
        return None
    calendar = Calendar.of(order, table, period)
    unit = "day" if calendar.unit == "business day" else calendar.unit
    if not calendar.is_dated or calendar.offset or unit not in WHOLE_UNITS:
        return None
    by_id = np.lexsort((table.times, table.ids.of_row))
    ids, times = table.ids.of_row[by_id], table.times[by_id]
    starts = starts_of(times, unit)
    has_two = (np.diff(ids) == 0) & (np.diff(starts) == 0) & (np.diff(times) > 0)
    n_spellings = len(np.unique(times)) / len(np.unique(starts))
    are_names = has_two.sum() <= _MOST_SECOND_TIMES * len(times) and n_spellings <= 2
    return unit if are_names and np.ptp(starts) > 0 else None


def long_gaps(periods: np.ndarray, widest_before: int = 1) -> np.ndarray:
    """Return the places of the periods that a gap follows which dwarfs all earlier gaps."""
    gaps = np.diff(periods)
    return np.flatnonzero(gaps > 5 * np.maximum.accumulate(np.append(widest_before, gaps))[:-1])


def check_no_stray_end(calendar: Calendar, periods: np.ndarray, sizes: np.ndarray) -> None:
    """Refuse a few rows far past the others: the record would wait for their period to end.

    ``sizes`` counts the rows of each of the distinct ``periods``.
    """
    for place in long_gaps(periods) if len(periods) > 3 else ():
        n_after = int(sizes[place + 1 :].sum())
        if n_after < np.median(sizes[: place + 1]) / 2:
            raise stray_rows_error(calendar, periods[place : place + 2], n_after)


def stray_rows_error(calendar: Calendar, around_gap: np.ndarray, n_rows: int) -> ValueError:
    """Return the error for a few rows that follow a long gap between these two periods."""
    last, stray = calendar.names(around_gap)
    return ValueError(
        f"The table runs until {last}, and after a long gap has {n_rows} more rows from {stray}. "
        "Mend their time, or leave them out; if they are right, pass them together with the other "
        "rows of that period."
    )


def _offsets_at(zone: str, clock: np.ndarray) -> np.ndarray:
    """Return a zone's offsets at the moments when its clock shows these times."""
    return offsets_in(zone, clock - offsets_in(zone, clock - offsets_in(zone, clock)))


def _open_slots(calendar: Calendar, times: np.ndarray) -> tuple[int, ...]:
    """Return the slots of a week or year that have rows, if the others are closed as a rule."""
    n_slots = calendar.n_slots
    used = np.unique(calendar.slot_of(times))
    if n_slots < 2 or np.ptp(used) > 20 * len(used):
        return ()
    passed = np.arange(used[0], used[-1] + 1)
    is_open = np.ones(n_slots, bool)
    has_days = calendar.length < _DAY and n_slots % 7 == 0
    for cycle in (n_slots, n_slots // 7) if has_days else (n_slots,):
        n_used, n_passed = (np.bincount(slots % cycle, minlength=cycle) for slots in (used, passed))
        is_closed = (n_passed >= 2) & (n_used <= 0.15 * n_passed)
        is_open &= np.resize(~is_closed, n_slots)
    if calendar.unit == "business day":
        is_open[5:] = False
    is_full = len(used) >= 0.8 * is_open[passed % n_slots].sum()
    is_worth_it = is_full and is_open.any() and not is_open.all()
    return tuple(np.flatnonzero(is_open).tolist()) if is_worth_it else ()


def _check_unit_suits_order(unit: str, order: Field) -> None:
    if order.kind == "time" or (order.kind == "duration" and unit in _FIXED_UNITS):
        return
    wanted = "a number, in its units"
    if order.kind == "duration":
        wanted = f"one of {list(_FIXED_UNITS)}"
    raise ValueError(f"For the order {order.name!r}, period must be {wanted}; got {unit!r}.")


def _choose_period(order: Field, table: Table, offset: float) -> str | float:
    """Return the unit or the length that ``period="auto"`` stands for."""
    times = np.unique(table.times)
    is_dated = order.kind == "time"
    if is_dated and len(times) == 1:
        return "day"  # One date cannot show a period.
    gap = _usual_gap(table)
    if is_dated or order.kind == "duration":
        return _unit_for(gap, times + offset, is_dated)
    return _refined_gap(gap, times)


def _usual_gap(table: Table) -> float:
    """Return the median gap between one id's consecutive times, or else between all times."""
    order = np.lexsort((table.times, table.ids.of_row))
    gaps = np.diff(table.times[order])[np.diff(table.ids.of_row[order]) == 0]
    if not gaps.any():
        gaps = np.diff(np.unique(table.times))
    return float(np.quantile(gaps[gaps > 0], 0.5, method="lower")) if gaps.any() else 1.0


def _unit_for(gap: float, local_times: np.ndarray, is_dated: bool) -> str | float:
    """Return the shortest unit in which a usual id has a row, or the gap if no unit fits it."""
    units = UNITS if is_dated else _FIXED_UNITS
    unit = next((unit for unit in units if _SECONDS_IN[unit] >= 0.9 * gap), None)
    steps = np.diff(local_times)
    is_on_grid = len(steps) > 1 and np.quantile(steps, 0.1, method="lower") >= 0.99 * gap
    is_too_even = unit in ("month", "quarter") and len(steps) > 2 and np.ptp(steps) == 0
    if unit is None or is_too_even or (is_on_grid and _SECONDS_IN[unit] > 1.2 * gap):
        return gap  # Such as a quarter of an hour, four weeks, or five years.
    days = as_dates(local_times).astype("M8[D]")
    if unit == "day" and is_dated and np.ptp(local_times) > 14 * _DAY and np.is_busday(days).all():
        return "business day"
    return unit


def _refined_gap(gap: float, times: np.ndarray) -> float:
    """Measure the gap over all the times if they lie on its grid, which undoes their rounding."""
    steps = (times - times[0]) / gap
    is_on_grid = len(times) > 1 and np.abs(steps - steps.round()).max() < 0.01
    return float(np.ptp(times) / steps[-1].round()) if is_on_grid else gap
