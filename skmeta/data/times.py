"""Dates and durations as seconds, whatever their unit, zone or type."""

from datetime import UTC, date, time, timedelta
from typing import Any

import numpy as np

_TIME_TYPES = (date, time, timedelta, np.datetime64, np.timedelta64)
_EPOCH = np.datetime64(0, "s")
_SECOND = np.timedelta64(1, "s")


def holds_times(values: np.ndarray) -> bool:
    if values.dtype.kind == "O":
        return any(issubclass(kind, _TIME_TYPES) for kind in set(map(type, values.flat)))
    return values.dtype.kind in "mM"


def as_seconds(values: np.ndarray) -> np.ndarray:
    """Durations in seconds, and dates in seconds since 1970 in UTC. NaT becomes NaN.

    A date without a zone is taken to be in UTC. Among objects, those that are no times stay.
    """
    if values.dtype.kind == "M":
        return (values - _EPOCH) / _SECOND
    if values.dtype.kind == "m":
        if np.datetime_data(values.dtype)[0] in ("Y", "M"):
            values = values.astype("timedelta64[s]")  # Of average length.
        return values / _SECOND
    return np.frompyfunc(_object_as_seconds, 1, 1)(values)


def _object_as_seconds(value: Any) -> Any:
    if not isinstance(value, _TIME_TYPES):
        return value
    if value != value:
        return np.nan
    if isinstance(value, time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    if isinstance(value, timedelta | np.timedelta64):
        return float(as_seconds(np.array(np.timedelta64(value))))
    if getattr(value, "tzinfo", None):
        value = value.astimezone(UTC).replace(tzinfo=None)  # type: ignore[union-attr]
    return float(as_seconds(np.array(np.datetime64(value))))
