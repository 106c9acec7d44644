"""Exponential smoothing of many windows at once, past their spikes and up to their ends."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from .windows import weighted_means

_FARTHEST = 4  # In units. A lone value counts up to so far from its neighbours.
# How fast each smoother's level and trend follow a surprise. One without a trend of its own
# drifts along the window's line, as the Theta method does (Hyndman and Billah 2003).
_LEVEL_GAINS = np.array([0.1, 0.25, 0.5, 0.8, 1.0, 0.3, 0.6, 0.9, 1.0])[:, None]
_TREND_GAINS = np.array([0.0, 0.0, 0.0, 0.0, 0.0, 0.05, 0.15, 0.2, 0.6])[:, None]
_HAS_TREND = _TREND_GAINS > 0
_DRIFT_SHARE = 0.7
_DAMPING = 0.95
_MEMORY = 0.98
_MOST_EVIDENCE = 30  # In rows.
_CHANCE_OF_CLOSING = 0.01


class Smoothed(NamedTuple):
    """Where each window stands at its latest row, and how it moves for each period."""

    level: np.ndarray
    drift: np.ndarray  # It lasts.
    trend: np.ndarray  # It fades.
    level_gain: np.ndarray
    trend_gain: np.ndarray

    def ahead(self, windows: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """Return the values of these windows, so many periods after their latest rows."""
        faded = _DAMPING * (1 - _DAMPING**gaps) / (1 - _DAMPING)
        return self.level[windows] + gaps * self.drift[windows] + faded * self.trend[windows]


def smoothed(values: np.ndarray, ages: np.ndarray, weights: np.ndarray) -> Smoothed:
    """Run all smoothers over windows in own units, and blend them by how well each predicted."""
    counts = np.count_nonzero(weights, axis=1)
    slope = slopes(values, ages, weights) * counts**2 / (counts**2 + 16)  # Few rows show little.
    first = np.minimum(values.shape[1] - counts, values.shape[1] - 1)
    level = np.tile(values[np.arange(len(values)), first], (len(_LEVEL_GAINS), 1))
    drift, trend = _DRIFT_SHARE * slope * ~_HAS_TREND, slope * _HAS_TREND
    errors = np.zeros_like(level)

    has_pair = weights[:, :-1] > 0
    elapsed = -np.diff(ages, axis=1) * has_pair
    usual_weights = weighted_means(weights, weights > 0)[:, None]
    heeded = has_pair * np.minimum(weights[:, 1:] / np.maximum(usual_weights, 1e-300), 1)
    dampings = np.where(has_pair, _DAMPING, 1)
    columns = (np.ascontiguousarray(each.T) for each in (values[:, 1:], elapsed, heeded, dampings))
    for value, gap, heed, damping in zip(*columns, strict=True):
        trend *= damping
        level += (trend + drift) * gap
        surprise = (value - level) * heed
        level += _LEVEL_GAINS * surprise
        trend += _TREND_GAINS * surprise
        errors = _MEMORY * errors + np.abs(surprise)

    # These are Laplace likelihoods. Trends often fit by chance, so half of the blend has none.
    logs = -np.minimum(counts, _MOST_EVIDENCE) * np.log(errors + 1e-3)
    shares = (softmax(logs, 0) + softmax(np.where(_HAS_TREND, -np.inf, logs), 0)) / 2
    parts = (level, drift, trend, _LEVEL_GAINS, _TREND_GAINS)
    return Smoothed(*((shares * part).sum(0) for part in parts))


def slopes(values: np.ndarray, ages: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the rise for each period of each window's weighted line."""
    usual_weights = weights.max(1, keepdims=True)
    weights = weights / np.where(usual_weights > 0, usual_weights, 1)
    times = weighted_means(ages, weights)[:, None] - ages
    return (weights * times * values).sum(1) / ((weights * times**2).sum(1) + 1)


def without_spikes(values: np.ndarray, is_real: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Pull each value near the median of itself and its neighbours. Two in a row are believed."""
    known = np.where(is_real, values, np.nan)
    # At either end, the two nearest values serve as neighbours.
    before = np.hstack([known[:, 2:3], known[:, :-1]])
    before = np.where(np.isnan(before), np.roll(known, -2, axis=1), before)
    before[:, -2:] = known[:, -3:-1]
    after = np.hstack([known[:, 1:], known[:, -3:-2]])
    middle = np.clip(known, np.minimum(before, after), np.maximum(before, after))
    limits = _FARTHEST * units[:, None]
    return np.where(np.isnan(middle), values, middle + np.clip(values - middle, -limits, limits))


def chances_of_going_on(values: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """Return the chance that a series has not ended, given the zeros that it ends with.

    They count only as far as they outlast its earlier runs of zeros by more than one row.
    """
    is_zero = (values == 0) & is_real
    places = np.arange(values.shape[1])
    runs = places - np.maximum.accumulate(np.where(is_zero, -1, places), axis=1)
    is_earlier = is_real & (places < len(places) - runs[:, -1:])
    n_surprising = np.maximum(runs[:, -1] - (runs * is_earlier).max(1) - 1, 0)
    chance_of_zero = ((is_zero & is_earlier).sum(1) + 0.5) / (is_earlier.sum(1) + 1)
    odds = chance_of_zero**n_surprising / _CHANCE_OF_CLOSING
    return np.where((n_surprising > 0) & is_earlier.any(1), odds / (1 + odds), 1)
