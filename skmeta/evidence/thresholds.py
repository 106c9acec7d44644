"""Prediction sets, intervals, quantiles and abstention.

Each is a plain function of some predictions and of `Thresholds`, which say where to cut so that a
promise holds. `GroupThresholds` finds them on the certified groups.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from .._warnings import warn
from ..bounds.base import Inequality, check_count, check_delta
from ..bounds.certificate import CertificateWarning
from ..bounds.claim import NewRow
from ..bounds.thresholds import (
    certified_level_count,
    confidence_levels,
    marginal_threshold,
    pac_threshold,
)
from ..bounds.wording import rows_covered
from ..losses.classes import ErrorRate
from ..losses.numbers import Tolerance
from ..tasks.predictions import Outcomes, Predicted, deviations_of, join_outcomes, outcomes_of
from .evidence import CertifiedSamples, Refusal, required
from .scoring import MOST_ROUNDING, KeptOutcomes

# With few distinct rows, many share one score but for rounding. They must fall on one side.
MARGIN = 1e-4
_QUANTILE_MARGIN = 1e-6  # Some ten roundings of a float32. A quantile is also read as a number.
_FAILURE_SHARE = 0.02  # Of alpha, where the mean coverage has to come from a bound.
_USUAL_LEVELS = (-0.01, -0.05, -0.1, -0.2, -0.3, -math.inf)


class Thresholds(Protocol):
    """Where to cut predictions. Without a ``delta``, a promise holds on average over fits."""

    def least_probabilities(
        self, classes: np.ndarray, alpha: float, delta: float | None, by_class: bool
    ) -> np.ndarray:
        """Return the probability from which each class is in a set, or one value for all."""

    def half_width(self, alpha: float, delta: float | None) -> float:
        """Return how many deviations an interval reaches to either side."""

    def quantile_steps(self, levels: np.ndarray) -> np.ndarray:
        """Return how many deviations each quantile lies above the prediction."""

    def least_confidence(self, max_error: float, delta: float, tolerance: float | None) -> float:
        """Return the `confidence_of` a row from which it is answered; infinite if none is."""


# One of the next four functions, with the user's arguments filled in.
ThresholdRule = Callable[[Thresholds, Predicted], np.ndarray]


def prediction_sets(
    thresholds: Thresholds, predicted: Predicted, alpha: float, delta: float | None, by_class: bool
) -> np.ndarray:
    """Return a mask of shape (rows, classes) of the classes in each row's set."""
    least = thresholds.least_probabilities(predicted.classes, alpha, delta, by_class)
    return predicted.values >= least


def intervals(
    thresholds: Thresholds, predicted: Predicted, alpha: float, delta: float | None
) -> np.ndarray:
    """Return the lower and the upper end for each row."""
    half_width = thresholds.half_width(alpha, delta)
    low, high = _shifted(predicted, np.array([-half_width, half_width])).T
    # Rare large values can lift the mean out of an interval around the median.
    return np.column_stack([np.minimum(low, predicted.values), np.maximum(high, predicted.values)])


def quantiles(thresholds: Thresholds, predicted: Predicted, levels: np.ndarray) -> np.ndarray:
    """Return quantiles of shape (rows, levels), each of which errs away from the middle."""
    return _shifted(predicted, thresholds.quantile_steps(levels))


def answerable(
    thresholds: Thresholds,
    predicted: Predicted,
    max_error: float,
    delta: float,
    tolerance: float | None = None,
) -> np.ndarray:
    """Return a mask of the rows to answer. A number is wrong if it is off by over ``tolerance``."""
    return confidence_of(predicted) >= thresholds.least_confidence(max_error, delta, tolerance)


def confidence_of(rows: Predicted | Outcomes) -> np.ndarray:
    """Return a value that is higher for surer rows, and never above 0.

    For classes it is minus the model's chance of an error, and for numbers minus the deviation.
    """
    if isinstance(rows, Predicted) and rows.is_multilabel:
        return np.maximum(rows.values, 1 - rows.values).prod(1) - 1
    if isinstance(rows, Predicted) and rows.labels is not None:
        return rows.values.max(1) - 1
    if isinstance(rows, Outcomes) and rows.confidence is not None:
        return rows.confidence - 1
    return -deviations_of(rows)


def abstention_levels(chunks: list[Predicted]) -> np.ndarray:
    """Return the confidences that abstention may stop at, from tasks that are not certified."""
    if not chunks:
        return np.array(_USUAL_LEVELS)
    rows = join_outcomes([outcomes_of(chunk) for chunk in chunks])
    levels = confidence_levels(confidence_of(rows), rows.task_of_row)
    return levels - MARGIN * np.abs(levels)


def least_covering_score(
    scores: np.ndarray,
    groups: np.ndarray,
    alpha: float,
    delta: float | None,
    inequality: Inequality,
    n_candidates: int,
    is_exchangeable: bool,
    **weighting: Any,
) -> float:
    """Return the least score that a new group's rows exceed with a chance of at most ``alpha``."""
    if delta is None and is_exchangeable and n_candidates == 1:
        return marginal_threshold(scores, groups, alpha, **weighting)
    if delta is None:  # Even if a failed calibration missed every row, the mean would be alpha.
        delta = _FAILURE_SHARE * alpha
        alpha -= delta
    return pac_threshold(scores, groups, alpha, delta / n_candidates, inequality, **weighting)


def check_promise(alpha: float, delta: float | None, name: str = "alpha") -> None:
    """Check a share of rows that may be wrong, and any chance that the promise fails."""
    if not 0 < alpha < 1:
        raise ValueError(
            f"{name} is the share of rows that may be wrong, and must lie strictly between 0 and "
            f"1; got {alpha!r}."
        )
    if delta is not None:
        check_delta(delta)


@dataclass(frozen=True)
class Unbounded:
    """Thresholds for rows that nothing calibrated: the only answers that cannot be wrong."""

    reason: str

    def least_probabilities(
        self, classes: np.ndarray, alpha: float, delta: float | None, by_class: bool
    ) -> np.ndarray:
        warn(f"{self.reason} Their sets hold every class.", CertificateWarning)
        return np.zeros(1)

    def half_width(self, alpha: float, delta: float | None) -> float:
        warn(f"{self.reason} Their intervals and quantiles are unbounded.", CertificateWarning)
        return math.inf

    def quantile_steps(self, levels: np.ndarray) -> np.ndarray:
        return np.where(levels >= 0.5, 1, -1) * self.half_width(0.0, None)

    def least_confidence(self, max_error: float, delta: float, tolerance: float | None) -> float:
        warn(f"{self.reason} None of those rows is marked.", CertificateWarning)
        return math.inf


class GroupThresholds:
    """Thresholds for a new group, calibrated on the rows that were kept of the certified ones.

    Each scenario is a way to use the model, with its samples and their kept rows. The strictest of
    their thresholds is taken, so that the promise holds in all of them.
    """

    def __init__(
        self,
        scenarios: Sequence[tuple[CertifiedSamples | Refusal, KeptOutcomes | Refusal]],
        n_candidates: int,
        elementary: bool,
    ) -> None:
        check_count(1, n_candidates=n_candidates)
        self._searches = []
        for samples, kept in scenarios:
            if isinstance(samples, Refusal):
                raise ValueError(
                    f"No groups were certified, so none can calibrate. {samples.reason}"
                )
            samples.design.check_calibrates()
            self._searches.append(_Search(samples, required(kept), n_candidates, elementary))
            samples.doubts.warn()

    def least_probabilities(
        self, classes: np.ndarray, alpha: float, delta: float | None, by_class: bool
    ) -> np.ndarray:
        check_promise(alpha, delta)
        labels = classes.tolist() if by_class else [None]
        surprises = [
            max(search.largest_score(alpha, delta, label) for search in self._searches)
            for label in labels
        ]
        return np.exp(-np.add(surprises, MARGIN))

    def half_width(self, alpha: float, delta: float | None) -> float:
        check_promise(alpha, delta)
        return (1 + MARGIN) * max(search.largest_score(alpha, delta) for search in self._searches)

    def quantile_steps(self, levels: np.ndarray) -> np.ndarray:
        steps = np.array([search.quantile_steps(levels) for search in self._searches])
        is_upper = levels >= 0.5
        strictest = np.where(is_upper, steps.max(0), steps.min(0))
        return strictest + np.where(is_upper, 1, -1) * _QUANTILE_MARGIN * np.abs(strictest)

    def least_confidence(self, max_error: float, delta: float, tolerance: float | None) -> float:
        check_promise(max_error, delta, "max_error")
        # Levels are tried in one fixed order, so the strictest has passed in every scenario.
        return max(
            search.least_confidence(max_error, delta, tolerance) for search in self._searches
        )


@dataclass(frozen=True, eq=False)
class _Search:
    """Finds the thresholds of one scenario, and warns once of each that does not exist."""

    samples: CertifiedSamples
    kept: KeptOutcomes
    n_candidates: int
    elementary: bool
    _warned_of: set[Any] = field(default_factory=set)

    def largest_score(self, alpha: float, delta: float | None, label: Any = None) -> float:
        """Return the score up to which answers are covered: for all rows, or for one class's."""
        key = ("score", alpha, delta, label)
        threshold = self._cached(
            key, lambda: self._threshold(_scores(self.kept.outcomes), alpha, delta, label)
        )
        if threshold == math.inf and key not in self._warned_of:
            self._warned_of.add(key)
            warn(self._why_unbounded(alpha, label), CertificateWarning)
        return threshold

    def quantile_steps(self, levels: np.ndarray) -> np.ndarray:
        """Return how many deviations each quantile lies above the prediction."""
        steps = [
            self._cached(("quantile", level), partial(self._quantile_step, level))
            for level in levels.tolist()
        ]
        if np.isinf(steps).any():
            alpha = float(np.minimum(levels, 1 - levels).min())
            warn(self._why_unbounded(alpha, None), CertificateWarning)
        return np.array(steps)

    def least_confidence(self, max_error: float, delta: float, tolerance: float | None) -> float:
        """Return the lowest confidence down to which the error among answers is certified."""
        key = ("confidence", max_error, delta, tolerance)
        level = self._cached(key, partial(self._certified_level, max_error, delta, tolerance))
        if level == math.inf and key not in self._warned_of:
            self._warned_of.add(key)
            warn(
                f"On {rows_covered(self.samples.claim)}, no row is answered: {self.kept.n_groups} "
                f"{self._noun} cannot certify an error of {max_error:g} even for the surer half. "
                f"Raise max_error, or fit on more {self._noun}.",
                CertificateWarning,
            )
        return level

    @property
    def _inequality(self) -> Inequality:
        return self.samples.design.inequality(self.samples.n, self.elementary)

    def _cached(self, key: tuple[Any, ...], find: Callable[[], float]) -> float:
        key += (self.n_candidates, self.elementary)
        cache = self.kept.threshold_cache
        if key not in cache:
            cache[key] = find()
        return cache[key]

    def _quantile_step(self, level: float) -> float:
        rows = self.kept.outcomes
        steps = (rows.truth - rows.centres) / deviations_of(rows)
        side = 1 if level >= 0.5 else -1
        # An erased row counts as far to this side as it may have lain.
        steps = np.where(
            self.kept.is_row_erased & (side * steps < 0), steps / MOST_ROUNDING**2, steps
        )
        return side * self._threshold(side * steps, min(level, 1 - level), None)

    def _threshold(
        self, scores: np.ndarray, alpha: float, delta: float | None, label: Any = None
    ) -> float:
        kept = self.kept
        groups, weights, totals = kept.row_groups, kept.row_shares, kept.pooling_weights
        if label is not None:
            is_of_class = kept.outcomes.truth == kept.outcomes.place_of(label)
            if kept.is_erased is not None:  # Any erased row may have been of this class.
                is_of_class = is_of_class | kept.is_row_erased
                scores = np.where(kept.is_row_erased, math.inf, scores)
            if not is_of_class.any():
                return math.inf
            present, groups = np.unique(groups[is_of_class], return_inverse=True)
            scores, weights = scores[is_of_class], weights[is_of_class]
            if totals is not None:
                totals = np.minimum(totals[present] * np.bincount(groups, weights), 1)
        return least_covering_score(
            scores,
            groups,
            alpha,
            delta,
            self._inequality,
            self.n_candidates,
            self.samples.design.is_exchangeable(),
            weights=weights,
            totals=totals,
        )

    def _certified_level(self, max_error: float, delta: float, tolerance: float | None) -> float:
        kept = self.kept
        assert kept.confidence_levels is not None
        loss = ErrorRate() if tolerance is None else Tolerance(tolerance)
        is_wrong = loss.of_rows(kept.outcomes)
        confidence = confidence_of(kept.outcomes)
        if kept.outcomes.deviations is not None:  # An erased row helps only where it surely did.
            confidence = np.where(kept.is_row_erased & ~is_wrong, MOST_ROUNDING, 1) * confidence
        answered_at_levels = confidence >= kept.confidence_levels[:, None]
        wrong = np.minimum([kept.group_means(mask & is_wrong) for mask in answered_at_levels], 1)
        answered = np.minimum([kept.group_means(mask) for mask in answered_at_levels], 1)
        if kept.pooling_weights is not None:
            wrong, answered = wrong * kept.pooling_weights, answered * kept.pooling_weights
        delta /= self.n_candidates
        n_passed = certified_level_count(wrong, answered, max_error, delta, self._inequality)
        return float(kept.confidence_levels[n_passed - 1]) if n_passed else math.inf

    @property
    def _noun(self) -> str:
        return "rows" if isinstance(self.samples.claim.scope, NewRow) else "groups"

    def _why_unbounded(self, alpha: float, label: Any) -> str:
        rows = rows_covered(self.samples.claim)
        if label is not None:
            return (
                f"Too few certified groups have the class {label!r} to show a coverage of "
                f"{1 - alpha:.4g}, so on {rows} every set holds it."
            )
        text = (
            f"{self.kept.n_groups} certified {self._noun} cannot show a coverage of "
            f"{1 - alpha:.4g}, so on {rows} every answer is returned. Raise alpha, or fit on more "
            f"{self._noun}."
        )
        if self.samples.design.divergence:
            text += " A posterior has trained on them, so with kl_weight=np.inf far fewer suffice."
        unknown = self.kept.group_means(np.isinf(_scores(self.kept.outcomes))).mean()
        if unknown:
            text += f" Even that misses the {unknown:.1%} of rows whose class the model lacks."
        return text


def _scores(rows: Outcomes) -> np.ndarray:
    """Return how badly each row's truth was predicted: its surprise, or its error in deviations."""
    if rows.surprise is not None:
        return rows.surprise
    return np.abs(rows.centres - rows.truth) / deviations_of(rows)


def _shifted(predicted: Predicted, steps: np.ndarray) -> np.ndarray:
    """Move each row's centre by so many of its deviations. The shape is (rows, steps)."""
    return predicted.centres[:, None] + deviations_of(predicted)[:, None] * steps
