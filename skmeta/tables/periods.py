"""The periods that a table's time is cut into. They are fixed at `fit`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .fields import Field
from .schema import Table

_DAY = 86_400.0
_SECONDS = {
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
UNITS = tuple(_SECONDS)
_SPANS = ("second", "minute", "hour", "day", "week")  # The units that need no calendar.
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_A_MONDAY = np.datetime64("1970-01-05")
_TOLERANCE = 1e-6  # Of a period, for times that are rounded.


@dataclass(frozen=True)
class Calendar:
    """Periods are numbered by whole numbers. Times are seconds, or the order's own numbers."""

    unit: str  # One of `UNITS`, or "period" for any other length.
    length: float
    origin: float  # A time at which a period starts, or for months the zone's shift.
    is_dated: bool
    offset: float = 0.0  # Of the zone's clock from UTC.

    @classmethod
    def of(cls, order: Field, table: Table, period: Any) -> "Calendar":
        """``period`` is "auto", a unit, or a length."""
        is_dated = order.kind == "time"
        is_timed = is_dated or order.kind == "duration"
        times = np.unique(table.times)
        gap = _usual_gap(table)
        if period == "auto" and len(times) == 1 and is_dated:
            period = "day"  # One date cannot show it.
        if period == "auto":
            period = (
                _unit_for(gap, times + order.offset, is_dated) if is_timed else _length(gap, times)
            )
        elif isinstance(period, str) and not (is_dated or (is_timed and period in _SPANS)):
            wanted = f"one of {list(_SPANS)}" if is_timed else "a number, in its units"
            raise ValueError(
                f"For the order {order.name!r}, period must be {wanted}; got {period!r}."
            )
        if not isinstance(period, str):
            return cls("period", float(period), float(times[-1] % period), is_dated, order.offset)
        origin = 4 * _DAY if period == "week" and is_dated else 0.0  # Weeks start on Monday.
        return cls(period, _SECONDS[period], origin - order.offset, is_dated, order.offset)

    @property
    def period(self) -> str | float:
        """As the parameter of that name would give it."""
        return self.length if self.unit == "period" else self.unit

    def period_of(self, times: np.ndarray) -> np.ndarray:
        shifted = times - self.origin
        if self.unit in _MONTHS:
            return _as_dates(shifted).astype("M8[M]").astype(np.int64) // _MONTHS[self.unit]
        if self.unit == "business day":  # A weekend belongs to its Friday.
            return np.busday_count(_A_MONDAY, _as_dates(shifted).astype("M8[D]") + 1) - 1
        slack = 0 if self.is_dated else _TOLERANCE
        return np.floor(shifted / self.length + slack).astype(np.int64)

    def start_of(self, periods: np.ndarray) -> np.ndarray:
        """Every time of an earlier period is below this, and none of the period's own is."""
        if self.unit in _MONTHS:
            dates = (periods * _MONTHS[self.unit]).astype("M8[M]")
        elif self.unit == "business day":
            dates = np.busday_offset(_A_MONDAY, periods)
        else:
            slack = 0 if self.is_dated else _TOLERANCE
            return self.origin + (periods - slack) * self.length
        return dates.astype("M8[s]").astype(np.float64) + self.origin

    def position_of(self, times: np.ndarray) -> np.ndarray:
        """In periods, with the fraction of its own that has passed."""
        periods = self.period_of(times)
        starts = self.start_of(periods)
        return periods + (times - starts) / (self.start_of(periods + 1) - starts)

    def shown(self, times: np.ndarray) -> np.ndarray:
        """As a user reads them: dates on the zone's clock, or numbers."""
        return _as_dates(times + self.offset) if self.is_dated else times

    def names(self, periods: np.ndarray) -> np.ndarray:
        """Each is named by its start."""
        if self.is_dated:
            return self.shown(self.start_of(periods))
        return (self.origin + periods * self.length).round(9)


def _as_dates(seconds: np.ndarray) -> np.ndarray:
    return np.floor(seconds).astype(np.int64).astype("M8[s]")


def _usual_gap(table: Table) -> float:
    """Between the times of one id."""
    order = np.lexsort((table.times, table.ids.of_row))
    gaps = np.diff(table.times[order])[np.diff(table.ids.of_row[order]) == 0]
    if not gaps.any():
        gaps = np.diff(np.unique(table.times))
    return float(np.quantile(gaps[gaps > 0], 0.5, method="lower")) if gaps.any() else 1.0


def _unit_for(gap: float, clocks: np.ndarray, is_dated: bool) -> str | float:
    """The shortest unit in which a usual id has a row."""
    units = UNITS if is_dated else _SPANS
    unit = next((unit for unit in units if _SECONDS[unit] >= 0.9 * gap), None)
    is_on_grid = len(clocks) > 2 and np.diff(clocks).min() >= 0.99 * gap
    if unit is None or (is_on_grid and _SECONDS[unit] > 1.2 * gap):
        return gap  # Such as a quarter of an hour, or five years.
    days = _as_dates(clocks).astype("M8[D]")
    if unit == "day" and is_dated and np.ptp(clocks) > 14 * _DAY and np.is_busday(days).all():
        return "business day"
    return unit


def _length(gap: float, times: np.ndarray) -> float:
    """The gap, measured over all the times if they lie on its grid: that undoes their rounding."""
    steps = (times - times[0]) / gap
    is_on_grid = len(times) > 1 and np.abs(steps - steps.round()).max() < 0.01
    return float(np.ptp(times) / steps[-1].round()) if is_on_grid else gap
