"""Guarantees for a series of periods, in which a shock may hit all rows at once.

The tracker is adaptive conformal inference (Gibbs and Candès 2021), applied to a threshold as in
quantile tracking (Angelopoulos, Candès and Tibshirani 2023).
"""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field

import numpy as np

WINDOW = 24  # The settled periods whose scores give a threshold.
_LOSS_RATE = 0.25
_SIGNED_RATE = 1.5  # In scales of the error: about as brisk as the stretch of an interval.
_MEDIAN_RATE = 0.2
_LEAST_THRESHOLD = 1e-9
_LARGEST_LOG = 50.0


@dataclass(eq=False)
class Tracker:
    """A Tracker issues thresholds that a share ``alpha`` of any scores exceed, in the long run.

    It is a recent quantile times ``exp(theta)``. Each settled period adds ``w (missed - alpha) /
    horizon`` to ``theta``, which stays at least 0; ``w`` is its size over the usual one, at most 1.
    Summing the steps, the weighted share missed is at most ``alpha + theta horizon / sum(w)``.

    For scores with a sign, ``theta`` is added to the quantile and is free to fall below 0.
    """

    alpha: float
    horizon: int  # How many periods ahead a threshold is issued.
    usual_size: float  # The number of scores in a usual period.
    is_signed: bool = False
    # For each settled period:
    periods: list[int] = field(default_factory=list)
    missed: list[float] = field(default_factory=list)  # NaN if no threshold was issued for it.
    thetas: list[float] = field(default_factory=list)
    quantiles: list[float] = field(default_factory=list)

    def threshold(self, period: int) -> float:
        """Return a period's threshold as it was issued, from those at least ``horizon`` before.

        It is infinite if they had too few scores.
        """
        last = bisect_right(self.periods, period - self.horizon) - 1
        if last < 0:
            return math.inf
        if self.is_signed:
            return self.quantiles[last] + self.thetas[last]
        stretch = math.exp(min(self.thetas[last], _LARGEST_LOG))
        return max(self.quantiles[last], _LEAST_THRESHOLD) * stretch

    def settle(self, period: int, scores: list[np.ndarray], weights: list[np.ndarray]) -> None:
        """Record a period whose scores are complete, and move ``theta`` by the share missed.

        ``scores`` and ``weights`` hold the latest `WINDOW` periods, of which this one is the last.
        """
        threshold = self.threshold(period)
        theta = self.thetas[-1] if self.thetas else 0.0
        missed = math.nan
        if threshold < math.inf and len(scores[-1]):
            missed = float(np.average(scores[-1] > threshold, weights=weights[-1]))
            period_weight = min(1.0, len(scores[-1]) / self.usual_size)
            step = period_weight * (missed - self.alpha) / self.horizon
            theta = self._moved(theta, step)
        self.periods.append(period)
        self.missed.append(missed)
        self.thetas.append(theta)
        self.quantiles.append(self._recent_quantile(scores, weights))

    def _moved(self, theta: float, step: float) -> float:
        return theta + _SIGNED_RATE * step if self.is_signed else max(0.0, theta + step)

    def _recent_quantile(self, scores: list[np.ndarray], weights: list[np.ndarray]) -> float:
        return _quantile(np.concatenate(scores), np.concatenate(weights), self.alpha)

    def rewind(self, period: int) -> None:
        """Forget this period and all later ones."""
        kept = bisect_left(self.periods, period)
        for column in (self.periods, self.missed, self.thetas, self.quantiles):
            del column[kept:]


class MedianTracker(Tracker):
    """A MedianTracker adds ``theta`` deviations to a model's own median, and never fewer than 0.

    The sum of the steps bounds the share missed from any start and at any rate. A few periods'
    scores say little about a median, so it takes no quantile of them, and its steps are small.
    """

    def _moved(self, theta: float, step: float) -> float:
        return max(0.0, theta + _MEDIAN_RATE * step)

    def _recent_quantile(self, scores: list[np.ndarray], weights: list[np.ndarray]) -> float:
        return 0.0


def fewest_samples(alpha: float) -> int:
    """Return how many samples it takes for the next to exceed them all with chance <= ``alpha``."""
    return math.ceil(1 / alpha - 1 - 1e-9)


def next_loss_bound(losses: np.ndarray, delta: float) -> float:
    """Bound the next of these non-negative losses. The bound is infinite if they are too few.

    If it and the latest ones are exchangeable, its rank among them is uniform, so it exceeds their
    ``ceil((n + 1) (1 - delta))``-th smallest with probability at most ``delta``. Real losses drift,
    so that is stretched by a factor of at least 1, tracked on how often the bound was broken.
    """
    window = loss_window(delta)
    theta = 0.0
    for end in range(len(losses) + 1):
        latest = np.sort(losses[max(0, end - window) : end])
        rank = math.ceil((len(latest) + 1) * (1 - delta) - 1e-9)
        bound = latest[rank - 1] * math.exp(theta) if 0 < rank <= len(latest) else math.inf
        if end < len(losses) and bound < math.inf:
            theta = max(0.0, theta + _LOSS_RATE * ((losses[end] > bound) - delta))
    return float(bound)


def loss_window(delta: float) -> int:
    """Return how many of the latest losses `next_loss_bound` ranks."""
    return max(39, int(2 / delta))


def _quantile(scores: np.ndarray, weights: np.ndarray, alpha: float) -> float:
    """Return the weighted conformal quantile of the scores, or infinity if they are too few."""
    if len(scores) < max(1, fewest_samples(alpha)):
        return math.inf
    level = min(1.0, (1 - alpha) * (len(scores) + 1) / len(scores))
    return float(np.quantile(scores, level, weights=weights, method="inverted_cdf"))
