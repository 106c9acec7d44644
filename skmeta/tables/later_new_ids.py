"""New ids on dates after the fit: they are tracked, from a start that the certified ids give.

An id with few labels is harder to predict. So each score is divided by a scale for its count of
labels, which each fit finds anew, and one tracker serves all counts and all refits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._warnings import warn
from ..bounds.certificate import CertificateWarning
from ..bounds.kl import binomial_bound
from ..bounds.tracking import WINDOW
from ..data.fingerprints import hash_names
from ..evidence.scoring import MOST_ROUNDING
from ..evidence.thresholds import Thresholds
from ..tasks.predictions import deviations_of
from .record import StartingScores
from .recorded_rows import RecordedRows
from .support_certificates import CertificatesBySupport, IdOutcomes
from .tracked import PeriodThresholds

_LEVEL_OF_SCALES = 0.9
_LEAST_SCALE = 0.01
_MOST_SURPRISE = 10.0  # A class that the model lacks has an infinite one.
_STARTING_ROWS = 2000
_CHANCE_OF_FALSE_ALARM = 0.01


def scales_by_size(certificates: CertificatesBySupport) -> dict[int, float]:
    """Return a large score of the certified ids at each size, as the unit of later ones."""
    scales = {}
    for size, kept in _kept_by_size(certificates).items():
        sizes = np.abs(_signed_scores(kept))
        top = np.quantile(sizes, _LEVEL_OF_SCALES, weights=kept.row_shares, method="inverted_cdf")
        top = float(f"{top:.3g}")  # It is one id's score, and would outlive `forget`.
        least = math.log(2) if kept.outcomes.labels else _LEAST_SCALE
        scales[size] = float(np.clip(top, least, _MOST_SURPRISE if kept.outcomes.labels else None))
    return scales


def starting_scores(
    certificates: CertificatesBySupport, classes: np.ndarray | None, sets_hold_answer: bool
) -> StartingScores | None:
    """Return evenly spread scores of the certified rows, as the record would hold them."""
    scales, parts = scales_by_size(certificates), []
    for size, kept in _kept_by_size(certificates).items():
        rows, scores = kept.outcomes, _signed_scores(kept) / scales[size]
        places = np.full(len(scores), -1)
        if classes is not None:
            is_answer = (rows.answers == rows.truth) & sets_hold_answer
            scores = -np.expm1(-np.where(is_answer, math.log(2) / scales[size], scores))
            places = classes.searchsorted(np.array(rows.labels, classes.dtype))[rows.truth]
        is_named = np.array([key is not None for key in kept.ids])[rows.task_of_row]
        id_hashes = np.where(is_named, hash_names(kept.ids)[rows.task_of_row], 0)

        order = np.argsort(scores)
        ends = np.cumsum(kept.row_shares[order])
        count = min(len(scores), _STARTING_ROWS // len(scales))
        chosen = order[ends.searchsorted((np.arange(count) + 0.5) / count * ends[-1])]
        parts.append((id_hashes[chosen], np.where(is_named, places, -1)[chosen], scores[chosen]))
    return StartingScores(*map(np.concatenate, zip(*parts, strict=True))) if parts else None


def _kept_by_size(certificates: CertificatesBySupport) -> dict[int, IdOutcomes]:
    kept = {each.size: each.scenarios[0].kept for each in certificates.certificates}
    return {size: rows for size, rows in kept.items() if isinstance(rows, IdOutcomes)}


def _signed_scores(kept: IdOutcomes) -> np.ndarray:
    rows = kept.outcomes
    if rows.surprise is not None:
        return rows.surprise
    return (rows.truth - rows.centres) / deviations_of(rows)


@dataclass(frozen=True, eq=False)
class LaterNewIdThresholds:
    """`Thresholds` that are tracked, and where asked no narrower than the certified ids' own.

    That is for a ``delta``, and for rows past the horizon, which no tracker has followed.
    """

    tracked: PeriodThresholds
    certified: Callable[[], Thresholds]
    is_past_horizon: bool

    def least_probabilities(
        self, classes: np.ndarray, alpha: float, delta: float | None, by_class: bool
    ) -> np.ndarray:
        least = self.tracked.least_probabilities(classes, alpha, None, by_class)
        if delta is None and not self.is_past_horizon:
            return least
        certified = self.certified().least_probabilities(classes, alpha, delta, by_class)
        return np.minimum(least, certified)

    def half_width(self, alpha: float, delta: float | None) -> float:
        width = self.tracked.half_width(alpha, None)
        if delta is None and not self.is_past_horizon:
            return width
        return max(width, self.certified().half_width(alpha, delta))

    def quantile_steps(self, levels: np.ndarray) -> np.ndarray:
        steps = self.tracked.quantile_steps(levels)
        if not self.is_past_horizon:
            return steps
        certified = self.certified().quantile_steps(levels)
        return np.where(levels >= 0.5, np.maximum(steps, certified), np.minimum(steps, certified))

    def least_confidence(self, max_error: float, delta: float, tolerance: float | None) -> float:
        """Return the certified level, unless the record shows that it has stopped holding."""
        level = self.certified().least_confidence(max_error, delta, tolerance)
        record = self.tracked.record
        latest = [
            rows for period, rows in record.by_period().items() if period > record.last_fitted
        ]
        if not latest:
            return level
        rows = RecordedRows.join(latest[-WINDOW:])
        is_right = np.abs(rows.errors) <= (tolerance or 0)
        # A forgotten row's doubt was rounded up, which must not take a wrong one out of the count.
        doubts = rows.doubts / np.where((rows.id_hashes == 0) & ~is_right, MOST_ROUNDING, 1)
        is_marked = ~rows.is_known & (-doubts >= level)
        n_marked, n_right = int(is_marked.sum()), int(is_right[is_marked].sum())
        if n_marked and binomial_bound(n_right, n_marked, _CHANCE_OF_FALSE_ALARM) < 1 - max_error:
            warn(
                f"Since the fit, {1 - n_right / n_marked:.0%} of the new ids' rows that would "
                f"be marked were wrong, against max_error={max_error:g}. None is marked until you "
                "refit.",
                CertificateWarning,
            )
            return math.inf
        return level
