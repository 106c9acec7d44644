"""The origins of forecasts, each a window of labelled rows from which later rows are predicted."""

from typing import NamedTuple

import numpy as np

from .breaks import are_closed, without_wild_values
from .series import NumberWindows, Series
from .units import Units
from .windows import weighted_means, with_zero_row

_NARROWEST = 8  # The features look at least so many rows back.


class Past(NamedTuple):
    """Labelled rows, column by column."""

    y: np.ndarray
    weights: np.ndarray
    effects: np.ndarray
    residuals: np.ndarray  # Of the pooled model.
    positions: np.ndarray
    periods: np.ndarray
    changing: np.ndarray  # The features whose change is a feature too.

    def padded(self) -> "Past":
        """Add a last row of zeros, which fills up short windows."""
        return Past(*map(with_zero_row, self))


class Origins(NamedTuple):
    """What each of some windows tells the rows that are forecast from it."""

    series: Series
    n_nonzero: np.ndarray
    latest: Past
    effects: np.ndarray  # This and the next are recent means.
    residuals: np.ndarray
    has_negatives: np.ndarray

    @classmethod
    def of(
        cls, past: Past, ends: np.ndarray, counts: np.ndarray, units: Units, season: int
    ) -> "Origins":
        """Read the windows of ``counts`` rows before ``ends``. ``past`` is padded."""
        rows_back = np.arange(max(_NARROWEST, counts.max()), 0, -1)
        is_real = rows_back <= counts[:, None]
        index = np.where(is_real, ends[:, None] - rows_back, -1)
        if (is_real & (past.y[index] == 0)).any():
            is_real &= ~are_closed(past.y[index], season)
            padding_first = np.argsort(is_real, axis=1, kind="stable")
            index = np.take_along_axis(np.where(is_real, index, -1), padding_first, axis=1)
            is_real = index >= 0
        latest = Past(*(column[index[:, -1]] for column in past))
        windows = NumberWindows(
            y=without_wild_values(past.y[index]),
            weights=past.weights[index],
            effects=past.effects[index],
            ages=(latest.positions[:, None] - past.positions[index]) * is_real,
            periods_back=(latest.periods[:, None] - past.periods[index]) * is_real,
        )
        recent = windows.fading(3)
        return cls(
            series=Series.of(windows, units, season),
            n_nonzero=np.count_nonzero(windows.y, axis=1),
            latest=latest,
            effects=weighted_means(windows.effects, recent),
            residuals=weighted_means(past.residuals[index], recent),
            has_negatives=windows.y.min(1) < 0,
        )

    def under(
        self, effects: np.ndarray, windows: np.ndarray, are_amounts: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the centres and units of these windows under later rows' effects.

        Also return how much those effects add to the recent ones, in the target's units.
        """
        series = self.series
        centres, units = series.centres[windows], series.units[windows]
        own = series.responses[windows] * effects
        added = effects - self.effects[windows]
        if are_amounts:
            centres = centres * np.exp(own)
            return centres, units * np.exp(own), -np.expm1(-added) * centres
        raw_units = series.raw_units[windows]
        return centres + raw_units * own, units, raw_units * added


def rows_in_windows(n_rows: int, ends: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that lie in any of the windows."""
    n_opened, n_closed = (np.bincount(each, minlength=n_rows + 1) for each in (ends - counts, ends))
    return np.cumsum(n_opened - n_closed)[:n_rows] > 0
