"""Putting times that carry a zone on the local clock, where a day starts at midnight all year."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import numpy as np
import pandas as pd

from .dates import as_dates

_HOUR, _DAY = 3600.0, 86_400.0
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MOST_PROBES = 500
# Clocks are looked up from 1900 to 2200. Tables also hold such stand-ins as the year 9999.
_KNOWN_SECONDS = (-2.2e9, 7.2e9)


def clocks_of(zone: str, utc_seconds: np.ndarray, offsets: np.ndarray) -> tuple[str, ...]:
    """Return the named zones that these times may be in, the steadiest first.

    That is ``zone`` if it is a name such as "Europe/Berlin". Offsets in text name none, so all
    usual zones that had them are returned, but only one of those that agree for the next year.
    """
    if _is_named(zone):
        return (zone,)
    pairs = np.unique((utc_seconds.clip(*_KNOWN_SECONDS) + 1j * offsets)[~np.isnan(offsets)])
    changes = np.flatnonzero(np.diff(pairs.imag))[:_MOST_PROBES]
    spread = np.linspace(0, len(pairs) - 1, _MOST_PROBES).astype(int)
    probes = [
        (_EPOCH + timedelta(seconds=pair.real), timedelta(seconds=pair.imag))
        for pair in pairs[np.unique([*spread, *changes, *changes + 1])]
    ]
    next_year = pairs[-1].real + _HOUR * np.arange(366 * 24)
    by_future: dict[tuple[float, ...], str] = {}
    for name in sorted(name for name in available_timezones() if "/" in name):
        clock = ZoneInfo(name)
        if all(moment.astimezone(clock).utcoffset() == offset for moment, offset in probes):
            by_future.setdefault(tuple(offsets_in(name, next_year)), name)
    return tuple(by_future[future] for future in sorted(by_future, key=np.ptp) if _is_usual(future))


def offsets_in(zone: str, utc_seconds: np.ndarray) -> np.ndarray:
    """Return how far a named zone's clock is ahead of UTC at each of these moments."""
    seconds = np.floor(np.nan_to_num(utc_seconds)).clip(*_KNOWN_SECONDS)
    seconds, places = np.unique(seconds, return_inverse=True)
    moments = pd.DatetimeIndex(as_dates(seconds))
    local = moments.tz_localize("UTC").tz_convert(ZoneInfo(zone)).tz_localize(None)
    return (local - moments).total_seconds().to_numpy()[places]


def best_clocks(
    zones: tuple[str, ...],
    utc_seconds: np.ndarray,
    offsets: np.ndarray,
    id_of_row: np.ndarray,
    may_follow: np.ndarray,
) -> np.ndarray:
    """Narrow ``may_follow``, a mask of zones by ids, to the zones that had most of an id's offsets.

    An id lives on one clock, or the same moment in two notations would be read as two times.
    """
    # Any moment may be written in UTC, so an offset of zero only breaks ties.
    votes = np.where(offsets == 0, 1, len(offsets) + 1)
    n_ids = may_follow.shape[1]
    had = [votes * (offsets_in(zone, utc_seconds) == offsets) for zone in zones]
    totals = np.where(may_follow, [np.bincount(id_of_row, each, n_ids) for each in had], -1)
    return totals == totals.max(0)


def on_clock(
    zones: tuple[str, ...],
    utc_seconds: np.ndarray,
    offsets: np.ndarray,
    may_follow: np.ndarray | bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Return moments on the local clock, in their true order, and a mask of those that are guesses.

    An offset that none of the ``zones`` had is converted, which is a guess where they differ.
    ``may_follow`` is a mask of zones by rows.
    """
    now = np.array([offsets_in(zone, utc_seconds) for zone in zones])
    now = np.where(may_follow, now, np.nan)
    lowest, highest = np.nanmin(now, 0), np.nanmax(now, 0)
    steadiest = now[np.isnan(now).argmin(0), np.arange(len(offsets))]
    is_local = (now == offsets).any(0)
    is_on = now == np.where(is_local, offsets, steadiest)
    clocks = [_never_going_back(zone, utc_seconds) for zone in zones]
    clock = np.where(is_on, clocks, -np.inf).max(0)
    return clock, ~is_local & (lowest < highest) & ~np.isnan(clock)


def _never_going_back(zone: str, utc_seconds: np.ndarray) -> np.ndarray:
    """Return moments on a zone's clock, with a span that comes twice in one last second."""
    clock = utc_seconds + offsets_in(zone, utc_seconds)
    before, after = (offsets_in(zone, utc_seconds + shift) for shift in (-_DAY, 1))
    near = np.flatnonzero(before > after)
    moments, before, after = utc_seconds[near], before[near], after[near]

    last_second = np.floor(moments) - _DAY  # Before the change. It is found by bisection.
    for step in 2.0 ** np.arange(16, -1, -1) if len(near) else ():
        last_second += step * (offsets_in(zone, last_second + step) == before)
    share = (moments - last_second) / (1 + before - after)
    clock[near] = np.where(share < 1, last_second + before + share, clock[near])
    return clock


def _is_usual(offsets: tuple[float, ...]) -> bool:
    """Return whether a year's offsets are steady, or an hour ahead for about half of it."""
    ahead = np.subtract(offsets, min(offsets))
    return bool(ahead.max() == 0 or (ahead.max() == _HOUR and 0.25 < ahead.mean() / _HOUR < 0.75))


def _is_named(zone: str) -> bool:
    try:
        return bool(ZoneInfo(zone))
    except (ZoneInfoNotFoundError, ValueError):
        return False
