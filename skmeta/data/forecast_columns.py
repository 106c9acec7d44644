"""The columns that only a forecaster gets: the calendar, an id's parts, and the codes of lines."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from .dates import as_dates, starts_of
from .fields import EQUIVALENT_LEVELS, Values, level_key
from .fingerprints import hash_name, hash_names, mix
from .schema import Table, value_hashes

_DAY = 86_400.0
# For each cycle of the calendar: its days, and the days that a table must span to show it.
_CALENDAR_CYCLES = {"day": (1, 2), "week": (7, 14), "month": (30, 85), "year": (365, 600)}


@dataclass(frozen=True)
class Phases:
    """This encodes where a date lies in the calendar's day, week, month or year."""

    column: str
    cycles: tuple[str, ...]

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return sum(2 if cycle == "month" else 3 for cycle in self.cycles)

    def encode(self, values: Values, folds: np.ndarray) -> np.ndarray:
        """Return each cycle's share that has passed, also as a point on a circle.

        For the month, return the days since its start and until its end.
        """
        seconds, places = np.unique(values, return_inverse=True)
        dates = pd.DatetimeIndex(as_dates(seconds))
        shares = {
            "day": (seconds - starts_of(seconds, "day")) / _DAY,
            "week": dates.day_of_week / 7,
            "year": (dates.month - 1) / 12 + (dates.day - 1) / 372,
        }
        features = []
        for cycle in self.cycles:
            if cycle == "month":
                features += [dates.day, dates.days_in_month - dates.day]
            else:
                angles = 2 * np.pi * shares[cycle]
                features += [shares[cycle], np.sin(angles), np.cos(angles)]
        return np.column_stack(features)[places]


@dataclass(frozen=True)
class Workdays:
    """This encodes a month by how many of its days are Mondays to Fridays."""

    column: str

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return 1

    def encode(self, values: Values, folds: np.ndarray) -> np.ndarray:
        """Return the count, less its usual value."""
        months = as_dates(values).astype("M8[M]")
        return np.busday_count(months.astype("M8[D]"), (months + 1).astype("M8[D]"))[:, None] - 22


@dataclass(frozen=True)
class Code:
    """This encodes a value as a number that tells it from all others, and means nothing."""

    column: str

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return 2

    def encode(self, values: Values, folds: np.ndarray) -> np.ndarray:
        """Return two parts of the value's hash, each small enough for a float32."""
        hashes = value_hashes(values)
        if isinstance(values, pd.Categorical):
            for spellings in EQUIVALENT_LEVELS:
                hashes[np.isin(hashes, hash_names(spellings))] = hash_name(spellings[0])
        hashes = mix(hashes)
        return np.column_stack([hashes % 2**24, hashes >> 40])


def with_id_parts(table: Table, names: tuple[str, ...]) -> Table:
    """Return the table with each part of its ids as levels, hashed so as to name no one."""
    keys: list[Any] = table.ids.keys
    parts = {
        name: pd.Categorical([f"#{hash_name(level_key(key[place]))}" for key in keys])[
            table.ids.of_row
        ]
        for place, name in enumerate(names)
    }
    return replace(table, values=table.values | parts) if parts else table


def cycles_of(times: np.ndarray) -> tuple[str, ...]:
    """Return the calendar's cycles that the times go through repeatedly, in several steps."""
    days = np.unique(times) / _DAY
    return tuple(
        cycle
        for cycle, (length, least_span) in _CALENDAR_CYCLES.items()
        if np.ptp(days) > least_span and np.median(np.diff(days)) < length / 1.5
    )
