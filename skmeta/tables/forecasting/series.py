"""What is read from a window of numbers, once for all the rows that are forecast from it."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from .breaks import chances_of_going_on, without_one_offs
from .seasons import OwnSeasons
from .smoothing import Smoothed, slopes, smoothed
from .units import Units, shortness, usual_changes
from .windows import medians, weighted_means

_N_LAGS = 6
_FARTHEST_SHOWN = 8  # In units. Few examples are that far out, so learning would only guess.
_RESPONSES = np.linspace(0, 2, 9)
_LOG_CHANCES = -2.5 * np.abs(_RESPONSES - 1)  # Of each response, before any row is seen.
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
    noise: np.ndarray  # The usual change of what is left, in those units.
    raw_units: np.ndarray  # With effects and seasons left in. Effects on numbers come in these.
    responses: np.ndarray  # How strongly each follows the effects that ids share; usually 1.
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
        counts = np.count_nonzero(windows.y, axis=1)
        rows_back = np.arange(is_real.shape[1])[::-1]
        recency = windows.weights * np.exp2(-rows_back / max(4, season))
        levels = weighted_means(np.abs(windows.y), recency)
        # Among many zeros, every amount looks like a one-off.
        sparseness = np.interp(weighted_means(windows.y == 0, is_real), [0.25, 0.5], [0, 1])

        def unit_of(values: np.ndarray) -> np.ndarray:
            return units.own(usual_changes(values, is_real, sparseness), levels, counts)

        raw_units = unit_of(windows.y)
        effect_units = None if units.are_amounts else raw_units
        responses = _responses(windows, effect_units)
        values = _without_effects(windows, responses, effect_units)

        seasons, parts, calm = None, np.zeros_like(values), values
        own_sizes = np.abs(values) + raw_units[:, None] if units.are_amounts else None
        # The first round's pattern lets the one-offs be seen, and the second is free of them.
        for _ in range(2 if season else 1):
            if season:
                seasons = OwnSeasons.of(
                    calm + parts, windows.weights, windows.periods_back, season, raw_units
                )
                parts = seasons.parts(windows.periods_back, own_sizes)
            noise = unit_of(values - parts)
            calm = without_one_offs(values - parts, is_real, noise)
            calm += sparseness[:, None] * (values - parts - calm)
        values = values - parts

        scales = noise
        if units.are_amounts:  # What ids share, such as growth, follows their size and not noise.
            scales = np.sqrt(noise * (levels + noise) * units.change / units.level)
        centres = weighted_means(calm, windows.fading(1))
        calm, values = (
            (each - centres[:, None]) / scales[:, None] * is_real for each in (calm, values)
        )

        state = smoothed(calm, windows.ages, windows.weights)
        mean = weighted_means(values, windows.fading(10))
        values = calm + (values - calm).clip(-_FARTHEST_SHOWN, _FARTHEST_SHOWN)
        known = np.where(is_real, values, np.nan)
        other_levels = [
            known[:, -1],
            np.zeros(len(known)),
            weighted_means(calm, windows.fading(3)),
            mean,
            weighted_means(calm, windows.weights),
            medians(known[:, -12:]),
            medians(known),
        ]
        lines = [slopes(calm, windows.ages, windows.fading(life)) for life in (1.5, 4, 1000)]
        size_among_ids = np.column_stack(
            [np.log(scales / units.expected(levels)), np.arcsinh(centres / units.level)]
        )
        features = [
            np.log1p(levels / scales),
            np.log1p(is_real.sum(1)),
            weighted_means(windows.y == 0, windows.fading(10)),
            _log_changes(values, is_real, lag=1, half_life=2),
            *(_log_changes(calm, is_real, lag, half_life=16) for lag in (1, 2, 4, 7)),
            _log_changes(np.diff(calm, axis=1), is_real[:, :-1], lag=1, half_life=16),
            np.log(raw_units / scales),
            np.where(shortness(counts)[:, None] > 0, size_among_ids, np.nan),
            responses,
            _shape_of_tails(values, mean, is_real),
            state.level_gain,
            state.trend_gain,
            np.arcsinh(known[:, -_N_LAGS:]),
            np.arcsinh(3 * np.column_stack(lines)),
        ]
        return cls(
            centres=centres,
            units=scales,
            noise=noise / scales,
            raw_units=raw_units,
            responses=responses,
            seasons=seasons,
            smoothed=state,
            other_levels=np.column_stack(other_levels),
            slope=lines[-1],
            features=np.column_stack(features),
            chances_of_going_on=chances_of_going_on(windows.y, is_real, units.chance_of_zero),
        )

    def season_ahead(
        self, windows: np.ndarray, periods_ahead: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
        """Return the season's part in some later rows, in own units.

        Also return guesses of those rows from the last two seasons, and other forms of that part.
        """
        seasons = self.seasons
        if seasons is None:
            return np.zeros(len(windows)), [], []
        season = seasons.shares.shape[1]
        phases = -periods_ahead % season
        centres, units, raw_units = (
            self.centres[windows],
            self.units[windows],
            self.raw_units[windows],
        )
        sizes = (np.abs(centres) + raw_units) / units
        whole, trust = sizes * seasons.shares[windows, phases], seasons.trust[windows]
        latest = sizes * seasons.latest_shares[windows, phases]

        guesses = []
        now = seasons.grid[windows, 0]
        for back in (0, season):
            same_phase = seasons.grid[windows, phases + back]
            then = seasons.grid[windows, season + back]
            growth = (np.abs(now) + raw_units) / (np.abs(then) + raw_units)
            guesses += [same_phase, now + growth * (same_phase - then)]
        other_forms = [trust, trust * whole, (1 - trust) * whole, latest - whole]
        return trust * whole, [(guess - centres) / units for guess in guesses], other_forms


def _without_effects(
    windows: NumberWindows, responses: np.ndarray, units: np.ndarray | None
) -> np.ndarray:
    """Take the effects out. They come in ``units``, or without those are the logs of factors."""
    effects = responses[:, None] * windows.effects
    return windows.y / np.exp(effects) if units is None else windows.y - units[:, None] * effects


def _responses(windows: NumberWindows, units: np.ndarray | None) -> np.ndarray:
    """Return how much of the effects must go for each window to be smoothest."""
    n_windows = len(windows.y)
    if not windows.effects.any():
        return np.ones(n_windows)
    has_pair = windows.weights[:, :-1] > 0
    logs = np.tile(_LOG_CHANCES, (n_windows, 1))
    for place, response in enumerate(_RESPONSES):
        values = _without_effects(windows, np.full(n_windows, response), units)
        changes = np.abs(np.diff(values, axis=1))
        if units is None:
            changes /= np.maximum(np.abs(values[:, 1:]) + np.abs(values[:, :-1]), 1e-300)
        else:
            changes /= units[:, None]
        # Neighbouring changes share a row, so two count as one sample of a Laplace likelihood.
        logs[:, place] -= has_pair.sum(1) / 2 * np.log(weighted_means(changes, has_pair) + 1e-6)
    shares = softmax(logs, axis=1)
    return (shares * _RESPONSES).sum(1)


def _shape_of_tails(values: np.ndarray, means: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """Return how skewed each window's changes and values are, and how large its changes can be.

    Without these, a steady series would get the allowance for peaks that spiky ones need.
    """
    changes, has_pair = np.diff(values, axis=1), is_real[:, :-1]
    offsets = values - means[:, None]
    return np.column_stack(
        [
            np.arcsinh(weighted_means(changes * np.square(changes), has_pair)),
            np.arcsinh(weighted_means(offsets * np.square(offsets), is_real)),
            np.log(weighted_means(np.square(changes), has_pair) + 0.01),
        ]
    )


def _log_changes(values: np.ndarray, is_real: np.ndarray, lag: int, half_life: float) -> np.ndarray:
    """Return the log of the recent mean change over ``lag`` rows."""
    changes = np.abs(values[:, lag:] - values[:, :-lag])
    weights = is_real[:, :-lag] * np.exp2(-np.arange(changes.shape[1])[::-1] / half_life)
    return np.log(weighted_means(changes, weights) + 0.05)
