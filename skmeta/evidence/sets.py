"""Prediction sets, intervals and abstention, calibrated on the certified groups."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..bounds import CertificateWarning
from ..bounds.base import check_count, check_delta
from ..bounds.evidence import Evidence, Refusal
from ..bounds.thresholds import (
    certified_level_count,
    confidence_levels,
    marginal_threshold,
    pac_threshold,
)
from ..losses import ErrorRate, Tolerance
from ..tasks.outcomes import Outcomes, join_outcomes, outcomes_of, surprise_of
from ..tasks.predictions import Predictions
from .kept import KeptOutcomes

Rule = Callable[[Any], np.ndarray]  # From the predictions for some rows to an array over them.
# With few distinct rows, many share one score but for rounding. They must fall on one side.
_MARGIN = 1e-4
_FAILURE_SHARE = 0.02  # Of alpha, where the mean coverage has to come from the PAC rule.
_USUAL_LEVELS = (-0.01, -0.05, -0.1, -0.2, -0.3, -math.inf)
_FOR_STAGES = (
    "Sets, intervals and abstention need groups that no model trained on, and stages leave none. "
    "Fit it again."
)


def abstention_levels(chunks: list[Predictions]) -> np.ndarray:
    """From predictions for tasks that are not certified; there may be none."""
    if not chunks:
        return np.array(_USUAL_LEVELS)
    rows = join_outcomes([outcomes_of(chunk) for chunk in chunks])
    levels = confidence_levels(_confidence(rows), rows.task_of_row)
    return levels - _MARGIN * np.abs(levels)


@dataclass(frozen=True, eq=False)
class Calibration:
    evidence: Evidence
    kept: KeptOutcomes
    n_candidates: int
    elementary: bool

    @classmethod
    def of(
        cls,
        evidence: Evidence | Refusal,
        kept: KeptOutcomes | Refusal,
        n_candidates: int,
        elementary: bool,
    ) -> "Calibration":
        check_count(1, n_candidates=n_candidates)
        if isinstance(evidence, Refusal):
            raise ValueError(f"No groups were certified, so none can calibrate. {evidence.reason}")
        if evidence.kind == "stages":
            raise ValueError(_FOR_STAGES)
        if isinstance(kept, Refusal):
            raise ValueError(kept.reason)
        for text in evidence.warnings:
            _warn(text)
        return cls(evidence, kept, n_candidates, elementary)

    def set_rule(self, alpha: float, delta: float | None, by_class: bool = False) -> Rule:
        """From predictions to a mask of the classes in each row's set."""
        if not by_class:
            threshold = self._threshold(alpha, delta) + _MARGIN
            return lambda rows: surprise_of(rows.probabilities) <= threshold

        def sets(rows: Any) -> np.ndarray:
            thresholds = [self._threshold(alpha, delta, [label]) for label in rows.classes.tolist()]
            return surprise_of(rows.probabilities) <= np.add(thresholds, _MARGIN)

        return sets

    def interval_rule(self, alpha: float, delta: float | None) -> Rule:
        """From predicted numbers to their intervals."""
        threshold = self._threshold(alpha, delta) * (1 + _MARGIN)
        return lambda rows: shifted(rows, np.array([-threshold, threshold]))

    def quantile_rule(self, levels: np.ndarray) -> Rule:
        """From predicted numbers to quantiles, each of which errs away from the middle."""
        rows = self.kept.outcomes
        steps = (rows.truth - rows.answers) / _scales(rows)

        def step_at(level: float) -> float:
            side = 1 if level >= 0.5 else -1
            return side * self._find_threshold(side * steps, min(level, 1 - level), None)

        found = [self._remembered(("quantile", q), partial(step_at, q)) for q in levels.tolist()]
        if np.isinf(found).any():
            _warn(self._why_unbounded(float(np.minimum(levels, 1 - levels).min())))
        return lambda rows: shifted(rows, np.array(found))

    def answer_rule(self, max_error: float, delta: float, tolerance: float | None = None) -> Rule:
        """From predictions to a mask of the rows to answer."""
        check_rate("max_error", max_error)
        check_delta(delta)
        loss = ErrorRate() if tolerance is None else Tolerance(tolerance)
        is_wrong = loss._of_rows(self.kept.outcomes)
        level = self._remembered(
            ("level", max_error, delta, tolerance), lambda: self._level(is_wrong, max_error, delta)
        )
        if level == math.inf:
            _warn(
                f"On {self.evidence.about}, no row is answered: {self._n_groups} groups cannot "
                f"certify an error of {max_error:g} even for the surer half. Raise max_error, or "
                "fit on more groups."
            )
        return lambda rows: _confidence(rows) >= level

    @property
    def _n_groups(self) -> int:
        return int(self.kept.groups.max()) + 1

    def _level(self, is_wrong: np.ndarray, max_error: float, delta: float) -> float:
        kept = self.kept
        assert kept.levels is not None
        masks = _confidence(kept.outcomes) >= kept.levels[:, None]
        wrong = np.minimum([kept.group_means(mask & is_wrong) for mask in masks], 1)
        answered = np.minimum([kept.group_means(mask) for mask in masks], 1)
        if kept.fullness is not None:
            wrong, answered = wrong * kept.fullness, answered * kept.fullness
        inequality = self.evidence.inequality(self.elementary)
        delta /= self.n_candidates
        count = certified_level_count(wrong, answered, max_error, delta, inequality)
        return float(kept.levels[count - 1]) if count else math.inf

    def _threshold(
        self, alpha: float, delta: float | None, labels: list[Any] | None = None
    ) -> float:
        """For all rows, or for those of the one class in ``labels``."""
        check_rate("alpha", alpha)
        if delta is not None:
            check_delta(delta)
        find = partial(self._find_threshold, _scores(self.kept.outcomes), alpha, delta, labels)
        threshold = self._remembered((alpha, delta, *(labels or ())), find)
        if threshold == math.inf and labels:
            _warn(
                f"Too few certified groups have the class {labels[0]!r} to show a coverage of "
                f"{1 - alpha:.4g}, so on {self.evidence.about} every set holds it."
            )
        elif threshold == math.inf:
            _warn(self._why_unbounded(alpha), depth=1)
        return threshold

    def _find_threshold(
        self, scores: np.ndarray, alpha: float, delta: float | None, labels: list[Any] | None = None
    ) -> float:
        kept = self.kept
        groups, weights, totals = kept.row_groups, kept.row_shares, kept.fullness
        if labels:
            is_own = kept.outcomes.truth == kept.outcomes.place_of(labels[0])
            if kept.is_erased is not None:  # Any of their rows may have been of this class.
                is_gone = kept.is_erased[kept.outcomes.task_of_row]
                is_own, scores = is_own | is_gone, np.where(is_gone, math.inf, scores)
            if not is_own.any():
                return math.inf
            present, groups = np.unique(groups[is_own], return_inverse=True)
            scores, weights = scores[is_own], weights[is_own]
            if totals is not None:
                totals = np.minimum(totals[present] * np.bincount(groups, weights), 1)
        options: dict[str, Any] = {"weights": weights, "totals": totals}
        if delta is None and self._is_exchangeable():
            return marginal_threshold(scores, groups, alpha, **options)
        if delta is None:  # Even if a failed calibration missed every row, the mean is alpha.
            delta = _FAILURE_SHARE * alpha
            alpha -= delta
        inequality = self.evidence.inequality(self.elementary)
        return pac_threshold(
            scores, groups, alpha, delta / self.n_candidates, inequality, **options
        )

    def _is_exchangeable(self) -> bool:
        """Whether a new group is just like a certified one, given the model."""
        evidence = self.evidence
        return evidence.kind == "held-out" and self.n_candidates == 1 and not evidence.stopped

    def _why_unbounded(self, alpha: float) -> str:
        text = (
            f"{self._n_groups} certified groups cannot show a coverage of {1 - alpha:.4g}, so "
            f"on {self.evidence.about} every answer is returned. Raise alpha, or fit on more "
            "groups."
        )
        unknown = self.kept.group_means(np.isinf(_scores(self.kept.outcomes))).mean()
        if unknown:
            text += f" Even that misses the {unknown:.1%} of rows whose class the model lacks."
        return text

    def _remembered(self, key: tuple[Any, ...], find: Callable[[], float]) -> float:
        key += (self.n_candidates, self.elementary)
        found = self.kept.thresholds
        if key not in found:
            found[key] = find()
        return found[key]


@dataclass(frozen=True, eq=False)
class Strictest:
    """The calibrations of several ways to use a model, as one whose promise holds for each."""

    uses: list[Calibration]

    def set_rule(self, alpha: float, delta: float | None, by_class: bool = False) -> Rule:
        rules = [use.set_rule(alpha, delta, by_class) for use in self.uses]
        return lambda rows: np.any([rule(rows) for rule in rules], axis=0)

    def interval_rule(self, alpha: float, delta: float | None) -> Rule:
        return _widest([use.interval_rule(alpha, delta) for use in self.uses], np.array([0, 1]))

    def quantile_rule(self, levels: np.ndarray) -> Rule:
        return _widest([use.quantile_rule(levels) for use in self.uses], levels)

    def answer_rule(self, max_error: float, delta: float, tolerance: float | None = None) -> Rule:
        """Levels are tried in one fixed order, so the strictest has passed for every use."""
        rules = [use.answer_rule(max_error, delta, tolerance) for use in self.uses]
        return lambda rows: np.all([rule(rows) for rule in rules], axis=0)


@dataclass(frozen=True)
class Uncalibrated:
    """Stands in where nothing was calibrated, with the only answers that cannot be wrong."""

    reason: str

    def warn(self, consequence: str) -> None:
        _warn(f"{self.reason} {consequence}", depth=1)

    def set_rule(self, alpha: float, delta: float | None, by_class: bool = False) -> Rule:
        self.warn("Their sets hold every class.")
        return lambda rows: np.ones(rows.probabilities.shape, bool)

    def interval_rule(self, alpha: float, delta: float | None) -> Rule:
        return self.quantile_rule(np.array([0, 1]))

    def quantile_rule(self, levels: np.ndarray) -> Rule:
        self.warn("Their intervals and quantiles are unbounded.")
        return lambda rows: shifted(rows, np.where(levels >= 0.5, math.inf, -math.inf))

    def answer_rule(self, max_error: float, delta: float, tolerance: float | None = None) -> Rule:
        self.warn("None of those rows is marked.")
        return lambda rows: np.zeros(len(rows.answers), bool)


def shifted(rows: Any, steps: np.ndarray) -> np.ndarray:
    """(rows, steps): each predicted number, moved by so many of its deviations."""
    return rows.answers[:, None] + _scales(rows)[:, None] * steps


def _widest(rules: list[Rule], levels: np.ndarray) -> Rule:
    def widest(rows: Any) -> np.ndarray:
        ends = np.array([rule(rows) for rule in rules])
        return np.where(levels >= 0.5, ends.max(0), ends.min(0))

    return widest


def _scores(rows: Outcomes) -> np.ndarray:
    if rows.surprise is not None:
        return rows.surprise
    return np.abs(rows.answers - rows.truth) / _scales(rows)


def _scales(rows: Any) -> np.ndarray:
    if rows.deviations is None:
        return np.ones(len(rows.answers))
    return np.maximum(rows.deviations, np.finfo(np.float32).tiny)


def _confidence(rows: Any) -> np.ndarray:
    """Higher is surer. For classes, minus the chance of an error, so that margins are relative."""
    if getattr(rows, "confidence", None) is not None:
        return rows.confidence - 1
    if getattr(rows, "probabilities", None) is not None:
        return rows.probabilities.max(1) - 1
    return -_scales(rows)


def check_rate(name: str, rate: float) -> None:
    if not 0 < rate < 1:
        raise ValueError(
            f"{name} is the share of rows that may be wrong, and must lie strictly between 0 and "
            f"1; got {rate!r}."
        )


def _warn(text: str, depth: int = 0) -> None:
    warnings.warn(text, CertificateWarning, stacklevel=6 + depth)
