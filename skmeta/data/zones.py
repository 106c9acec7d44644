"""Putting times that carry a zone on the local clock, where a day starts at midnight all year."""

from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd

CLOCK_CHANGE = 3600.0  # The most by which the offsets of one zone differ, in seconds.


def is_named(zone: str | None) -> bool:
    """Return whether the zone's changes of clock are known, as those of "Europe/Berlin" are."""
    try:
        return zone is not None and bool(ZoneInfo(zone))
    except (ZoneInfoNotFoundError, ValueError):
        return False


def offsets_in(zone: str, utc_seconds: np.ndarray) -> np.ndarray:
    """Return how far a named zone's clock is ahead of UTC at each of these moments."""
    moments = pd.DatetimeIndex(np.nan_to_num(utc_seconds).astype(np.int64).astype("M8[s]"))
    local = moments.tz_localize("UTC").tz_convert(zone).tz_localize(None)
    return (local - moments).total_seconds().to_numpy()


def on_clock_of(zone: str, utc_seconds: np.ndarray) -> np.ndarray:
    """Return moments on a named zone's clock, and in their true order.

    When the clock goes back, the two rounds of that hour are squeezed into its two halves.
    """
    before, now, after = (
        offsets_in(zone, utc_seconds + shift * CLOCK_CHANGE) for shift in (-1, 0, 1)
    )
    clock = utc_seconds + now
    is_first, is_second = after <= now - CLOCK_CHANGE, before >= now + CLOCK_CHANGE
    return clock - (is_first | is_second) * (clock % 3600) / 2 + 1800 * is_second


def offsets_like(fitted: tuple[float, ...], given: np.ndarray) -> np.ndarray:
    """Return the local clock's offsets for a zone known only by the offsets that ``fit`` saw.

    Offsets within an hour of those are that clock's own. Other times, and those in UTC, were
    converted, and are converted back. That gives NaN if the clock is known to change.
    """
    is_near = (given >= max(fitted) - CLOCK_CHANGE) & (given <= min(fitted) + CLOCK_CHANGE)
    is_own = np.isin(given, fitted) | (is_near & (given != 0))
    return np.where(is_own, given, fitted[0] if len(fitted) == 1 else np.nan)
