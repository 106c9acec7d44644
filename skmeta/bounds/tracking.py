"""Guarantees for a series of periods, in which a shock may hit all rows at once.

The tracker is adaptive conformal inference (Gibbs and Candès 2021), applied to a threshold as in
quantile tracking (Angelopoulos, Candès and Tibshirani 2023).
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from .._sharing import cached_property

WINDOW = 24  # The latest steps, whose scores give a threshold.
_FEWEST_ROWS_PER_STEP = 10.0  # Fewer rows than this move a threshold by less than a full step.
_LOSS_RATE = 0.5  # Brisk enough for a loss that grows by some 5% a period.
_SIGNED_RATE = 1.5  # In scales of the error: about as brisk as the stretch of an interval.
_MEDIAN_RATE = 0.2
_LEAST_THRESHOLD = 1e-9  # One of 0 could never be stretched.
_LARGEST_LOG = 50.0


class Scored(NamedTuple):
    """The scores of some rows, with how much each counts, and the period that it is of."""

    scores: np.ndarray
    weights: np.ndarray
    periods: np.ndarray
    # A mask of the rows that may not belong here. They count only where a threshold misses them.
    is_unsure: np.ndarray | bool = False


class Step(NamedTuple):
    """Where a tracker stood once the targets of one period had come."""

    clock: float
    excess: float  # The rows missed so far, beyond the share that was allowed.
    most_rows: float  # That any step has brought.
    threshold: float


@dataclass(eq=False)
class Tracker:
    """A Tracker issues thresholds that a share ``alpha`` of any scores exceed, in the long run.

    It counts the ``excess``: rows missed, less ``alpha`` times all rows, and never below 0. So the
    share missed is at most ``alpha + excess / rows``. The threshold is a recent quantile times
    ``exp(excess / (horizon * most_rows))``, which keeps the excess bounded if the scores are.

    For scores with a sign, the excess is free to fall below 0, and shifts the quantile instead.
    """

    alpha: float
    horizon: int  # How many periods ahead a threshold is issued.
    is_signed: bool = False
    start: Scored | None = None  # Scores from elsewhere, which stay in every quantile.
    steps: list[Step] = field(default_factory=list)

    @cached_property
    def _first(self) -> Step:
        return Step(-math.inf, 0.0, _FEWEST_ROWS_PER_STEP, self._threshold([], 0.0))

    def threshold(self, period: int) -> float:
        """Return a period's threshold as it was issued, ``horizon`` periods before.

        It is infinite if there were too few scores by then.
        """
        n_steps = steps_until(self.steps, period - self.horizon)
        return self.steps[n_steps - 1].threshold if n_steps else self._first.threshold

    def step(self, clock: int, window: list[Scored]) -> None:
        """Judge the rows whose targets came at this period, each by its own period's threshold.

        ``window`` has the rows of the latest `WINDOW` steps, and these are its last.
        """
        scores, weights, periods, is_unsure = window[-1]
        distinct, places = np.unique(periods, return_inverse=True)
        issued = np.array([self.threshold(period) for period in distinct.tolist()])[places]
        last = self.steps[-1] if self.steps else self._first
        is_missed = scores > issued
        is_judged = np.where(is_unsure, is_missed, issued < math.inf)
        excess = last.excess + weights @ ((is_missed - self.alpha) * is_judged)
        excess = self._kept(float(excess))
        most_rows = max(last.most_rows, float(weights.sum()))
        threshold = self._threshold(window, excess / (self.horizon * most_rows))
        self.steps.append(Step(clock, excess, most_rows, threshold))

    def _kept(self, excess: float) -> float:
        return excess if self.is_signed else max(0.0, excess)

    def _threshold(self, window: list[Scored], theta: float) -> float:
        quantile = _quantile(window if self.start is None else [self.start, *window], self.alpha)
        if self.is_signed:
            return quantile + _SIGNED_RATE * theta
        return max(quantile, _LEAST_THRESHOLD) * math.exp(min(theta, _LARGEST_LOG))


class MedianTracker(Tracker):
    """A MedianTracker raises a model's own median by some deviations, and never lowers it.

    The count of the excess holds from any start and at any rate. A few periods' scores say little
    about a median, so it takes no quantile of them, and its steps are small.
    """

    def _kept(self, excess: float) -> float:
        return max(0.0, excess)

    def _threshold(self, window: list[Scored], theta: float) -> float:
        return _MEDIAN_RATE * theta


def steps_until(steps: list[Step], clock: float) -> int:
    """Return how many of the steps were taken at or before this period."""
    return bisect_right(steps, clock, key=attrgetter("clock"))


def _quantile(parts: list[Scored], alpha: float) -> float:
    """Return the scores' conformal quantile, as high as any choice among the unsure makes it."""
    if not parts:
        return math.inf
    scores = np.concatenate([part.scores for part in parts])
    weights = np.concatenate([part.weights for part in parts])
    if all(part.is_unsure is False for part in parts):
        return _conformal_quantile(scores, weights, alpha)
    is_sure = ~np.concatenate([np.broadcast_to(p.is_unsure, len(p.scores)) for p in parts])
    quantile, counts = -math.inf, is_sure
    while (higher := _conformal_quantile(scores[counts], weights[counts], alpha)) > quantile:
        quantile, counts = higher, is_sure | (scores > higher)
    return quantile


def _conformal_quantile(scores: np.ndarray, weights: np.ndarray, alpha: float) -> float:
    """Return the weighted conformal quantile of the scores, or infinity if they are too few."""
    count = len(scores)
    if count < max(1, fewest_samples(alpha)):
        return math.inf
    level = min(1.0, (1 - alpha) * (count + 1) / count)
    return float(np.quantile(scores, level, weights=weights, method="inverted_cdf"))


def fewest_samples(alpha: float) -> int:
    """Return how many samples it takes for the next to exceed them all with chance <= ``alpha``."""
    return math.ceil(1 / alpha - 1 - 1e-9)


def next_loss_bound(losses: np.ndarray, delta: float, n_reserves: int = 0) -> float:
    """Bound the next of these non-negative losses. The bound is infinite if they are too few.

    It is the largest `tracked_rank` at the chances 1/2, 1/3, ... down to the first that is at most
    ``delta``. So a smaller ``delta`` never gives a lower bound. The first ``n_reserves`` losses are
    used only where the others are too few.
    """
    n_needed = max(1, fewest_samples(delta))
    if len(losses) < n_needed:
        return math.inf
    return max(
        float(tracked_rank(with_reserves(losses, n_reserves, count - 1), 1 / count))
        for count in range(2, n_needed + 2)
    )


def with_reserves(samples: np.ndarray, n_reserves: int, n_needed: int) -> np.ndarray:
    """Leave out the first samples, which are reserves, as far as enough others remain."""
    return samples[max(0, min(n_reserves, len(samples) - n_needed)) :]


def tracked_rank(losses: np.ndarray, delta: float, rate: float = _LOSS_RATE) -> np.ndarray:
    """Bound the next value of each non-negative series, which runs along the first axis.

    If it and the latest ones are exchangeable, its rank among them is uniform, so it exceeds their
    ``ceil((n + 1) (1 - delta))``-th smallest with probability at most ``delta``. Real losses drift,
    so that is stretched by a factor of at least 1, tracked on how often the bound was broken.
    """
    window = loss_window(delta)
    theta = np.zeros(losses.shape[1:])
    bound = theta + math.inf
    for end in range(max(1, fewest_samples(delta)), len(losses) + 1):
        latest = losses[max(0, end - window) : end]
        rank = math.ceil((len(latest) + 1) * (1 - delta) - 1e-9)
        bound = np.partition(latest, rank - 1, axis=0)[rank - 1] * np.exp(theta)
        if end < len(losses):
            theta = np.clip(theta + rate * ((losses[end] > bound) - delta), 0, _LARGEST_LOG)
    return bound


def loss_window(delta: float) -> int:
    """Return how many of the latest losses `tracked_rank` ranks."""
    return max(39, int(2 / delta))


def spaced(periods: list[int], gap: int) -> list[int]:
    """Return the latest of these rising periods, and each earlier one that keeps this gap.

    Forecasts that overlap in time share their errors, so only those that do not are samples.
    """
    kept: list[int] = []
    for period in reversed(periods):
        if not kept or kept[-1] - period >= gap:
            kept.append(period)
    return kept[::-1]
