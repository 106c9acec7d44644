"""Exponential smoothing of many windows at once."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from .windows import weighted_means

# For each smoother: how fast its level and its trend follow a surprise, and the share of the
# window's slope along which it drifts, as the Theta method does (Hyndman and Billah 2003).
_SMOOTHERS = [
    *((gain, 0.0, 0.7) for gain in (0.03, 0.1, 0.25, 0.5, 0.8, 1.0)),
    *((gain, 0.0, 0.0) for gain in (0.15, 0.6)),
    *((0.3, 0.05, 0.0), (0.6, 0.15, 0.0), (0.9, 0.2, 0.0), (1.0, 0.6, 0.0)),
]
_LEVEL_GAINS, _TREND_GAINS, _DRIFT_SHARES = np.transpose(_SMOOTHERS)[..., None]
_HAS_TREND = _TREND_GAINS > 0
_SLOPE_DOUBT = 2.0
_DAMPING = 0.95
_MEMORY = 0.98
_MOST_EVIDENCE = 30  # In rows.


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
    slope = slopes(values, ages, weights)
    # A slope counts as far as it stands out from the noise, and few rows show little.
    offsets = ages - weighted_means(ages, weights)[:, None]
    line = weighted_means(values, weights)[:, None] - slope[:, None] * offsets
    explained = counts * weighted_means(np.square(slope[:, None] * offsets), weights)
    noise = weighted_means(np.square(values - line), weights)
    slope *= explained / (explained + _SLOPE_DOUBT * noise + 1e-12) * counts**2 / (counts**2 + 16)
    first = np.minimum(values.shape[1] - counts, values.shape[1] - 1)
    level = np.tile(values[np.arange(len(values)), first], (len(_LEVEL_GAINS), 1))
    drift, trend = slope * _DRIFT_SHARES, slope * _HAS_TREND
    errors = np.zeros_like(level)

    has_pair = weights[:, :-1] > 0
    elapsed = -np.diff(ages, axis=1) * has_pair
    usual_weights = weighted_means(weights, weights > 0)[:, None]
    heeded = has_pair * np.minimum(weights[:, 1:] / np.maximum(usual_weights, 1e-300), 1)
    dampings = np.where(has_pair, _DAMPING, 1)
    least_gains = 1 / (1 + has_pair.cumsum(1))  # A slow smoother starts as a plain mean.
    columns = (
        np.ascontiguousarray(each.T)
        for each in (values[:, 1:], elapsed, heeded, dampings, least_gains)
    )
    for value, gap, heed, damping, least_gain in zip(*columns, strict=True):
        trend *= damping
        level += (trend + drift) * gap
        surprise = (value - level) * heed
        level += np.maximum(_LEVEL_GAINS, least_gain) * surprise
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
