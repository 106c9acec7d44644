"""Testing whether the day of the month matters, as a payday does.

All ids share each day's luck, so days are the samples. A model that counted rows would learn that
luck as an effect, and repeat it a month later.
"""

import numpy as np
import pandas as pd
from scipy import stats

from .dates import as_dates, starts_of
from .schema import Table

_LEVEL = 0.02  # Of each of the three tests.
_DAYS_BETWEEN_KNOTS = 45
_MOST_COLUMNS = 16


def repeats_monthly(table: Table, targets: np.ndarray, features: np.ndarray) -> bool:
    """Return whether days of the month differ by more than weekdays, drift and features explain.

    ``targets`` has the shape (rows, outputs), and ``features`` holds the encoded rows.
    """
    starts = starts_of(table.times, "day")
    frame = pd.DataFrame(targets.astype(np.float64))
    by_id = frame.groupby(table.ids.of_row)
    in_own_units = ((frame - by_id.transform("mean")) / (by_id.transform("std") + 1e-12)).fillna(0)
    means = in_own_units.groupby(starts).mean()
    dates = pd.DatetimeIndex(as_dates(means.index.to_numpy()))

    of_days = pd.DataFrame(features).groupby(starts).mean().fillna(0)
    most_varying = of_days.std().nlargest(min(_MOST_COLUMNS, len(dates) // 8)).index
    knots = (dates - dates[0]).days.to_numpy() / _DAYS_BETWEEN_KNOTS
    drift = np.maximum(1 - np.abs(knots[:, None] - np.arange(knots[-1] + 1)), 0)
    known = np.column_stack([drift, pd.get_dummies(dates.day_of_week), of_days[most_varying]])
    return any(
        _adds_to(known, pd.get_dummies(places).to_numpy(), means.to_numpy())
        for places in (dates.day, dates.days_in_month - dates.day, (dates.day - 1) // 7)
    )


def _adds_to(known: np.ndarray, added: np.ndarray, y: np.ndarray) -> bool:
    """Return whether an F-test finds that the added columns explain more of ``y``."""
    squares, ranks = [], []
    for design in (known, np.column_stack([known, added])):
        slopes, _, rank, _ = np.linalg.lstsq(design.astype(np.float64), y, rcond=1e-6)
        squares.append(np.sum(np.square(y - design @ slopes)))
        ranks.append(rank)
    n_added, n_free = ranks[1] - ranks[0], len(y) - ranks[1]
    if n_added < 1 or n_free < n_added:  # Else one wild day, alone in its group, would decide.
        return False
    ratio = (squares[0] - squares[1]) / n_added / (squares[1] / n_free + 1e-12)
    return bool(ratio > stats.f.isf(_LEVEL, n_added, n_free))
