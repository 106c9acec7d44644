"""Cutting a table's time into periods, such as days or months. They are fixed at `fit`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.fields import Field
from ..data.schema import Table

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
_MONTHS_IN = {"month": 1, "quarter": 3, "year": 12}
_A_MONDAY = np.datetime64("1970-01-05")
_TOLERANCE = 1e-6  # Of a period, for times that are rounded.


@dataclass(frozen=True)
class Calendar:
    """A Calendar cuts time into periods, and numbers them with consecutive integers.

    Times are seconds if the order holds dates or durations, and else the order's own numbers.
    """

    unit: str  # One of `UNITS`, or "period" for any other length.
    length: float  # For months, quarters and years, the average.
    origin: float  # A time at which a period starts, or for months the zone's shift.
    is_dated: bool  # The times are dates.
    offset: float = 0.0  # How far the zone's clock is ahead of UTC, in seconds.

    @classmethod
    def of(cls, order: Field, table: Table, period: Any) -> "Calendar":
        """Return the calendar of a table. ``period`` is "auto", one of `UNITS`, or a length."""
        is_dated = order.kind == "time"
        if period == "auto":
            period = _choose_period(order, table)
        elif isinstance(period, str):
            _check_unit_suits_order(period, order)
        if not isinstance(period, str):
            origin = float(table.times.max() % period)
            return cls("period", float(period), origin, is_dated, order.offset)
        origin = 4 * _DAY if period == "week" and is_dated else 0.0  # Weeks start on Monday.
        return cls(period, _SECONDS_IN[period], origin - order.offset, is_dated, order.offset)

    @property
    def period(self) -> str | float:
        """The unit or the length, as the estimator's parameter ``period`` would give it."""
        return self.length if self.unit == "period" else self.unit

    def period_of(self, times: np.ndarray) -> np.ndarray:
        """Return the number of the period in which each time lies."""
        shifted = times - self.origin
        if self.unit in _MONTHS_IN:
            return _as_dates(shifted).astype("M8[M]").astype(np.int64) // _MONTHS_IN[self.unit]
        if self.unit == "business day":  # A weekend belongs to its Friday.
            return np.busday_count(_A_MONDAY, _as_dates(shifted).astype("M8[D]") + 1) - 1
        slack = 0 if self.is_dated else _TOLERANCE
        return np.floor(shifted / self.length + slack).astype(np.int64)

    def start_of(self, periods: np.ndarray) -> np.ndarray:
        """Return each period's start: all earlier periods' times are below it, and no others."""
        if self.unit in _MONTHS_IN:
            dates = (periods * _MONTHS_IN[self.unit]).astype("M8[M]")
        elif self.unit == "business day":
            dates = np.busday_offset(_A_MONDAY, periods)
        else:
            slack = 0 if self.is_dated else _TOLERANCE
            return self.origin + (periods - slack) * self.length
        return dates.astype("M8[s]").astype(np.float64) + self.origin

    def position_of(self, times: np.ndarray) -> np.ndarray:
        """Return each time's period, plus the fraction of that period that has passed."""
        periods = self.period_of(times)
        starts = self.start_of(periods)
        return periods + (times - starts) / (self.start_of(periods + 1) - starts)

    def shown(self, times: np.ndarray) -> np.ndarray:
        """Return times as a user reads them: dates on the zone's clock, or numbers."""
        return _as_dates(times + self.offset) if self.is_dated else times

    def names(self, periods: np.ndarray) -> np.ndarray:
        """Return each period's name for a user, which is its start."""
        if self.is_dated:
            return self.shown(self.start_of(periods))
        return (self.origin + periods * self.length).round(9)


def _as_dates(seconds: np.ndarray) -> np.ndarray:
    return np.floor(seconds).astype(np.int64).astype("M8[s]")


def _check_unit_suits_order(unit: str, order: Field) -> None:
    if order.kind == "time" or (order.kind == "duration" and unit in _FIXED_UNITS):
        return
    wanted = "a number, in its units"
    if order.kind == "duration":
        wanted = f"one of {list(_FIXED_UNITS)}"
    raise ValueError(f"For the order {order.name!r}, period must be {wanted}; got {unit!r}.")


def _choose_period(order: Field, table: Table) -> str | float:
    """Return the unit or the length that ``period="auto"`` stands for."""
    times = np.unique(table.times)
    is_dated = order.kind == "time"
    if is_dated and len(times) == 1:
        return "day"  # One date cannot show a period.
    gap = _usual_gap(table)
    if is_dated or order.kind == "duration":
        return _unit_for(gap, times + order.offset, is_dated)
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
    is_on_grid = len(local_times) > 2 and np.diff(local_times).min() >= 0.99 * gap
    if unit is None or (is_on_grid and _SECONDS_IN[unit] > 1.2 * gap):
        return gap  # Such as a quarter of an hour, or five years.
    days = _as_dates(local_times).astype("M8[D]")
    if unit == "day" and is_dated and np.ptp(local_times) > 14 * _DAY and np.is_busday(days).all():
        return "business day"
    return unit


def _refined_gap(gap: float, times: np.ndarray) -> float:
    """Measure the gap over all the times if they lie on its grid, which undoes their rounding."""
    steps = (times - times[0]) / gap
    is_on_grid = len(times) > 1 and np.abs(steps - steps.round()).max() < 0.01
    return float(np.ptp(times) / steps[-1].round()) if is_on_grid else gap
