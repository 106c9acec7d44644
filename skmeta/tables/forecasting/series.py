"""What is read from a window of numbers, once for all the rows that are forecast from it."""

from dataclasses import dataclass

import numpy as np

from .seasons import OwnSeasons
from .smoothing import Smoothed, chances_of_going_on, slopes, smoothed, without_spikes
from .units import Units, shortness, usual_changes
from .windows import medians, weighted_means

N_LAGS = 6
N_SPREAD_FEATURES = 6  # The first so many features tell how large an error may be.


@dataclass(frozen=True, eq=False)
class NumberWindows:
    """Ids' latest labelled rows, as arrays (windows, rows), with the latest last."""

    y: np.ndarray
    weights: np.ndarray  # 0 for padding, which comes first.
    effects: np.ndarray
    ages: np.ndarray  # In periods before the latest row.
    periods_back: np.ndarray  # The same in whole periods.

    def fading(self, half_life: float) -> np.ndarray:
        """Return the weights, halved for every ``half_life`` periods."""
        return self.weights * np.exp2(-self.ages / half_life)


@dataclass(frozen=True, eq=False)
class Series:
    """Windows without their effects, seasons and spikes, less a centre and in their own units."""

    centres: np.ndarray
    units: np.ndarray
    raw_units: np.ndarray  # With effects and seasons left in. Effects on numbers come in these.
    seasons: OwnSeasons | None
    smoothed: Smoothed
    other_levels: np.ndarray  # (windows, guesses): other guesses of where each stands.
    slope: np.ndarray
    features: np.ndarray
    chances_of_going_on: np.ndarray

    @classmethod
    def of(cls, windows: NumberWindows, units: Units, season: int) -> "Series":
        """Take the windows apart. A row of an empty window is all zeros."""
        is_real = windows.weights > 0
        counts = is_real.sum(1)
        rows_back = np.arange(is_real.shape[1])[::-1]
        recency = windows.weights * np.exp2(-rows_back / max(4, season))
        levels = weighted_means(np.abs(windows.y), recency)

        raw_units = units.own(usual_changes(windows.y, is_real), levels, counts)
        if units.are_amounts:
            values = windows.y / np.exp(windows.effects)
        else:
            values = windows.y - raw_units[:, None] * windows.effects
        seasons = None
        if season:
            seasons = OwnSeasons.of(
                values, windows.weights, windows.periods_back, season, raw_units
            )
            values = values - seasons.parts(windows.periods_back)

        noise = units.own(usual_changes(values, is_real), levels, counts)
        calm = without_spikes(values, is_real, noise)
        scales = noise
        if units.are_amounts:  # What ids share, such as growth, follows their size and not noise.
            scales = np.sqrt(noise * (levels + noise) * units.change / units.level)
        centres = weighted_means(calm, windows.fading(1))
        calm, values = (
            (each - centres[:, None]) / scales[:, None] * is_real for each in (calm, values)
        )

        state = smoothed(calm, windows.ages, windows.weights)
        known = np.where(is_real, values, np.nan)
        other_levels = [
            known[:, -1],
            np.zeros(len(known)),
            weighted_means(calm, windows.fading(3)),
            weighted_means(values, windows.fading(10)),
            medians(known[:, -12:]),
        ]
        lines = [slopes(calm, windows.ages, windows.fading(life)) for life in (1.5, 4, 1000)]
        size_among_ids = np.column_stack(
            [np.log(scales / units.expected(levels)), np.arcsinh(centres / units.level)]
        )
        features = [
            np.log1p(levels / scales),
            np.log1p(counts),
            weighted_means(windows.y == 0, windows.fading(10)),
            _log_changes(values, is_real, lag=1, half_life=2),
            *(_log_changes(calm, is_real, lag, half_life=16) for lag in (1, 2, 4, 7)),
            _log_changes(np.diff(calm, axis=1), is_real[:, :-1], lag=1, half_life=16),
            np.log(raw_units / scales),
            np.where(shortness(counts)[:, None] > 0, size_among_ids, np.nan),
            state.level_gain,
            state.trend_gain,
            np.arcsinh(known[:, -N_LAGS:]),
            np.arcsinh(3 * np.column_stack(lines)),
        ]
        return cls(
            centres=centres,
            units=scales,
            raw_units=raw_units,
            seasons=seasons,
            smoothed=state,
            other_levels=np.column_stack(other_levels),
            slope=lines[-1],
            features=np.column_stack(features),
            chances_of_going_on=chances_of_going_on(windows.y, is_real),
        )


def _log_changes(values: np.ndarray, is_real: np.ndarray, lag: int, half_life: float) -> np.ndarray:
    """Return the log of the recent mean change over ``lag`` rows."""
    changes = np.abs(values[:, lag:] - values[:, :-lag])
    weights = is_real[:, :-lag] * np.exp2(-np.arange(changes.shape[1])[::-1] / half_life)
    return np.log(weighted_means(changes, weights) + 0.05)
