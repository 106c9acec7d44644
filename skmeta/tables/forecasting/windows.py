"""Each row's latest labelled rows as a padded window, and the lags and means read from it."""

from dataclasses import dataclass

import numpy as np

from ..history import Panel, RowsWithHistory
from ..periods import Calendar
from .links import Link

_HALF_LIVES = (1, 3, 10, 1000)  # In periods.
_N_MOMENTS = 3


@dataclass(frozen=True, eq=False)
class PaddedSeries:
    """Labelled rows, as a forecast reads them. A last row of zeros serves as padding."""

    values: np.ndarray  # (rows + 1, outputs)
    inputs: np.ndarray  # (rows + 1, features), scaled.
    positions: np.ndarray  # Each row's time, in periods.
    weights: np.ndarray

    @classmethod
    def of(
        cls, values: np.ndarray, inputs: np.ndarray, positions: np.ndarray, weights: np.ndarray
    ) -> "PaddedSeries":
        """Add the row of padding to each array."""
        return cls(*map(with_zero_row, (values, inputs, positions, weights)))


def with_zero_row(array: np.ndarray) -> np.ndarray:
    """Return the array with one more row, of zeros."""
    return np.concatenate([array, np.zeros((1, *array.shape[1:]), array.dtype)])


@dataclass(frozen=True, eq=False)
class Windows:
    """The latest labelled rows before each of some rows, as arrays (rows, window, ...).

    The latest comes last, and padding first.
    """

    index: np.ndarray  # Into the series.
    values: np.ndarray
    ages: np.ndarray  # In periods before the row.
    weights: np.ndarray  # 0 for padding.

    @classmethod
    def of(
        cls, series: PaddedSeries, asked_rows: RowsWithHistory, calendar: Calendar, size: int
    ) -> "Windows":
        """Cut a window of ``size`` rows out of the series for each of the asked rows."""
        steps_back = np.arange(size, 0, -1)
        is_real = steps_back <= asked_rows.counts[:, None]
        index = np.where(is_real, asked_rows.ends[:, None] - steps_back, -1)
        elapsed = calendar.position_of(asked_rows.times)[:, None] - series.positions[index]
        ages = np.where(is_real, np.maximum(elapsed, 0), 0)
        return cls(index, series.values[index], ages, series.weights[index])

    def latest(self, size: int) -> "Windows":
        """Return the last ``size`` rows of each window."""
        return Windows(*(array[:, -size:] for array in vars(self).values()))


def rows_per_period(panel: Panel, calendar: Calendar) -> float:
    """Return how many rows an id has on average, in a period in which it has any."""
    is_same_id = np.diff(panel.owners) == 0
    is_same_period = is_same_id & (np.diff(calendar.period_of(panel.rows.times)) == 0)
    return len(panel) / (len(panel) - is_same_period.sum())


def weighted_means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each window's weighted mean, or 0 if it has no weight."""
    totals = weights.sum(1)
    return (values * weights).sum(1) / np.where(totals > 0, totals, 1)


def medians(values: np.ndarray) -> np.ndarray:
    """Return the medians along the last axis, without NaN. It is many times faster than numpy's."""
    ordered = np.sort(values, axis=-1)
    counts = np.count_nonzero(~np.isnan(ordered), axis=-1, keepdims=True)
    middles = np.concatenate([np.maximum(counts - 1, 0) // 2, counts // 2], axis=-1)
    return np.take_along_axis(ordered, middles, axis=-1).mean(-1)


def moving_weights(windows: Windows, half_life: float) -> np.ndarray:
    """Return the windows' weights, halved for every ``half_life`` periods before the latest row."""
    since_latest = np.maximum(windows.ages - windows.ages[:, -1:], 0)
    return windows.weights * np.exp2(-since_latest / half_life)


def lag_features(windows: Windows, link: Link, level: np.ndarray, season: int) -> np.ndarray:
    """Return each window's latest values, moving means and seasonal lags, as (rows, features).

    They are given as differences from ``level``, so that all ids look alike.
    """
    ages, weights = windows.ages, windows.weights
    # Rows of one time are one moment. The latest is number 0.
    is_new = np.diff(ages[:, ::-1], axis=1, prepend=ages[:, -1:]) != 0
    moments = is_new.cumsum(1)[:, ::-1]
    weightings = [weights * (moments == number) for number in range(_N_MOMENTS)]
    weightings += [moving_weights(windows, half_life) for half_life in _HALF_LIVES]
    if season:
        gap = ages[:, -1:]
        season_ago = season * np.maximum(1, np.ceil(gap / season))
        # One to three seasons ago, the periods on either side, and a season before the latest row.
        for age in (
            season_ago,
            season_ago + season,
            season_ago + 2 * season,
            season_ago - 1,
            season_ago + gap,
            season_ago + 1,
        ):
            weightings.append(weights * (np.abs(ages - age) < 0.5))
    means = link.averages(np.stack(weightings, axis=1), windows.values)
    return (means - level[:, None]).reshape(len(means), -1)


def spread_features(windows: Windows) -> np.ndarray:
    """Return how much the series has moved from row to row, lately and over the whole window."""
    changes = np.abs(np.diff(windows.values, axis=1)).mean(2)
    has_pair = windows.weights[:, :-1] > 0
    weightings = [moving_weights(windows, half_life)[:, 1:] * has_pair for half_life in (3, 1000)]
    with np.errstate(invalid="ignore"):
        return np.column_stack(
            [(weights * changes).sum(1) / weights.sum(1) for weights in weightings]
        )


def input_changes(windows: Windows, past: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return each feature's difference from the id's latest row, or NaN if there is none."""
    changes = inputs - past[windows.index[:, -1]]
    return np.where(windows.weights[:, -1:] > 0, changes, np.nan)
