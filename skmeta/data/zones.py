"""Putting times that carry a zone on the local clock, where a day starts at midnight all year."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import numpy as np
import pandas as pd

_HOUR = 3600.0
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MOST_PROBES = 500


def clocks_of(zone: str, utc_seconds: np.ndarray, offsets: np.ndarray) -> tuple[str, ...]:
    """Return the named zones that these times may be in, the steadiest first.

    That is ``zone`` if it is a name such as "Europe/Berlin". Offsets in text name none, so all
    zones that had them are returned, but only one of those that change together in the next year.
    """
    if _is_named(zone):
        return (zone,)
    pairs = np.unique((utc_seconds + 1j * offsets)[~np.isnan(offsets)])
    probes = [
        (_EPOCH + timedelta(seconds=pair.real), timedelta(seconds=pair.imag))
        for pair in pairs[np.unique(np.linspace(0, len(pairs) - 1, _MOST_PROBES).astype(int))]
    ]
    next_year = pairs[-1].real + _HOUR * np.arange(366 * 24)
    by_future: dict[tuple[float, ...], str] = {}
    for name in sorted(name for name in available_timezones() if "/" in name):
        clock = ZoneInfo(name)
        if all(moment.astimezone(clock).utcoffset() == offset for moment, offset in probes):
            by_future.setdefault(tuple(offsets_in(name, next_year)), name)
    return tuple(by_future[future] for future in sorted(by_future, key=np.ptp))


def offsets_in(zone: str, utc_seconds: np.ndarray) -> np.ndarray:
    """Return how far a named zone's clock is ahead of UTC at each of these moments."""
    seconds, places = np.unique(np.floor(np.nan_to_num(utc_seconds)), return_inverse=True)
    moments = pd.DatetimeIndex(seconds.astype(np.int64).astype("M8[s]"))
    local = moments.tz_localize("UTC").tz_convert(ZoneInfo(zone)).tz_localize(None)
    return (local - moments).total_seconds().to_numpy()[places]


def on_clock(zones: tuple[str, ...], utc_seconds: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return moments on the local clock, and in their true order.

    An offset that none of the ``zones`` had is converted to the first. When the clock goes back
    by a whole hour, the two rounds of that hour are squeezed into its two halves.
    """
    before, now, after = (
        np.array([offsets_in(zone, utc_seconds + shift) for zone in zones])
        for shift in (-_HOUR, 0, _HOUR)
    )
    offsets = np.where((now == offsets).any(0), offsets, now[0])
    clock = utc_seconds + offsets
    is_first = ((now == offsets) & (after <= now - _HOUR)).any(0)
    is_second = ((now == offsets) & (before >= now + _HOUR)).any(0)
    return clock - (is_first | is_second) * (clock % _HOUR) / 2 + is_second * _HOUR / 2


def _is_named(zone: str) -> bool:
    try:
        return bool(ZoneInfo(zone))
    except (ZoneInfoNotFoundError, ValueError):
        return False
