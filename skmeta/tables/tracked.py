"""Sets and intervals for later periods, whose promise is about the long run.

One tracker follows the fitted ids, and one all others. Each is a replay of the record, in the order
in which the targets came.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .._warnings import warn
from ..bounds.certificate import CertificateWarning
from ..bounds.tracking import WINDOW, MedianTracker, Scored, Tracker, fewest_samples
from ..evidence.scoring import MOST_ROUNDING
from ..evidence.thresholds import Unbounded, check_promise
from .record import ALL_CLASSES, PeriodRecord, StartingScores, TrackerKey
from .recorded_rows import RecordedRows

NO_ABSTENTION = Unbounded("can_answer is certified only for new ids. Use sets or intervals.")
_DEFAULT_ALPHA = 0.1
_MOST_TRACKERS = 1024  # For each horizon.
_WEIGHT_OF_START = 30.0  # In rows.
_ROUNDING = 1e-9  # A row whose score ties with the threshold must be covered.


def tracker_of(record: PeriodRecord, key: TrackerKey) -> Tracker:
    """Return a tracker that has seen every target. For a new key, the record is replayed."""
    known = record.steps[key.horizon - 1]
    tracker = _new_tracker(record, key)
    tracker.steps = list(known.get(key, ()))
    clocks = record.clocks(key.horizon)
    n_done = bisect_right(clocks, tracker.steps[-1].clock) if tracker.steps else 0
    if n_done == len(clocks):
        return tracker

    def arrived_at(clock: int) -> Scored:
        return _followed(record, key, *record.arrived_at(key.horizon, clock))

    window = [arrived_at(clock) for clock in clocks[:n_done][1 - WINDOW :]]
    for clock in clocks[n_done:]:
        window = [*window[1 - WINDOW :], arrived_at(clock)]
        tracker.step(clock, window)
    known[key] = tracker.steps
    for oldest in list(known)[:-_MOST_TRACKERS]:
        known.pop(oldest, None)
    return tracker


def catch_up_trackers(record: PeriodRecord) -> None:
    """Let the trackers in use see every target, so that their misses outlast the dropped rows.

    Those of the default alpha count as in use, since another process may be the one that predicts.
    """
    for horizon, known in enumerate(record.steps, start=1):
        usual = [TrackerKey(_DEFAULT_ALPHA, horizon, of_new_ids=new) for new in (False, True)]
        for key in dict.fromkeys([*known, *usual]):
            tracker_of(record, key)


def _new_tracker(record: PeriodRecord, key: TrackerKey) -> Tracker:
    start = None
    if key.of_new_ids and (rows := record.starting_scores) is not None:
        count = len(rows.scores)
        weights = np.full(count, min(1.0, _WEIGHT_OF_START / count))
        start = _as_tracked(record, key, rows, weights, np.zeros(count, np.int64), True)
    is_median = record.has_medians and key.side != 0 and key.alpha == 0.5
    kind = MedianTracker if is_median else Tracker
    return kind(key.alpha, key.horizon, key.side != 0, start)


def _followed(
    record: PeriodRecord, key: TrackerKey, periods: np.ndarray, rows: RecordedRows
) -> Scored:
    """Return those of the rows that a tracker follows."""
    is_followed = rows.is_known
    if key.of_new_ids:  # In the backtest of `fit`, another model predicted the new ids.
        is_followed = ~rows.is_known & (periods > record.began_after)
    return _as_tracked(record, key, rows, rows.weights, periods, is_followed)


def _as_tracked(
    record: PeriodRecord,
    key: TrackerKey,
    rows: RecordedRows | StartingScores,
    weights: np.ndarray,
    periods: np.ndarray,
    is_followed: np.ndarray | bool,
) -> Scored:
    """Return the followed rows of a tracker's class, with their scores as it takes them.

    A forgotten row counts as badly as it may have been, and it may have been of any class.
    """
    scores, is_forgotten = rows.scores, rows.id_hashes == 0
    if record.are_classes:  # A logarithm, so that a stretch is as gentle on a rare class as on any.
        scores = -np.log(np.maximum(1 - scores, _ROUNDING))
    else:
        scores = key.side * scores if key.side else np.abs(scores)
        scores = np.where(is_forgotten & (scores < 0), scores / MOST_ROUNDING, scores)
    if key.label == ALL_CLASSES:
        kept = np.broadcast_to(is_followed, len(scores))
        return Scored(scores[kept], weights[kept], periods[kept])
    is_unsure = is_forgotten & (rows.classes < 0)
    kept = is_followed & (is_unsure | (rows.classes == key.label))
    return Scored(scores[kept], weights[kept], periods[kept], is_unsure[kept])


def backtest_table(record: PeriodRecord, alpha: float, loss: str | None) -> pd.DataFrame:
    """Return the record as ``backtest`` shows it."""
    check_promise(alpha, None)
    name = record.loss_named(loss)
    lines = []
    for horizon in range(1, record.horizon + 1):
        keys = [TrackerKey(alpha, horizon, of_new_ids=are_new) for are_new in (False, True)]
        trackers = {key: tracker_of(record, key) for key in keys}
        for period, rows in record.by_period(horizon).items():
            if period <= record.reserve_until:
                continue
            covered = _share_covered(record, trackers, period, rows)
            lines.append((period, horizon, rows.size, *rows.mean_losses(name), covered))
    names = ["period", "horizon", "rows", "loss", "naive_loss", "covered"]
    table = pd.DataFrame(sorted(lines), columns=names)
    return table.assign(period=record.calendar.names(table["period"].to_numpy(np.int64)))


def _share_covered(
    record: PeriodRecord, trackers: dict[TrackerKey, Tracker], period: int, rows: RecordedRows
) -> float:
    """Return the share covered among a period's rows that had a finite threshold, or NaN."""
    covered = total = 0.0
    for key, tracker in trackers.items():
        scores, weights, *_ = _followed(record, key, np.full(rows.size, period), rows)
        if (threshold := tracker.threshold(period)) < math.inf:
            covered += weights @ (scores <= threshold)
            total += weights.sum()
    return covered / total if total else math.nan


@dataclass(frozen=True, eq=False)
class PeriodThresholds:
    """`Thresholds` for one period's rows, of the fitted ids or of new ones."""

    record: PeriodRecord
    period: int
    horizon: int
    of_new_ids: bool = False
    scale: float = 1.0  # Multiplies the tracker's threshold.

    def least_probabilities(
        self, classes: np.ndarray, alpha: float, delta: float | None, by_class: bool
    ) -> np.ndarray:
        labels = range(len(classes)) if by_class else [ALL_CLASSES]
        surprises = np.array([self._threshold(alpha, delta, label=label) for label in labels])
        least = np.where(surprises < -self.scale * math.log(_ROUNDING), np.exp(-surprises), 0)
        return np.minimum(least, 0.5 if self.record.sets_hold_answer else 1) - _ROUNDING

    def half_width(self, alpha: float, delta: float | None) -> float:
        return self._threshold(alpha, delta)

    def quantile_steps(self, levels: np.ndarray) -> np.ndarray:
        steps = []
        for level in levels.tolist():
            side = 1 if level >= 0.5 else -1
            steps.append(side * self._threshold(min(level, 1 - level), None, side))
        return np.array(steps)

    def least_confidence(self, max_error: float, delta: float, tolerance: float | None) -> float:
        return NO_ABSTENTION.least_confidence(max_error, delta, tolerance)

    def _threshold(
        self, alpha: float, delta: float | None, side: int = 0, label: int = ALL_CLASSES
    ) -> float:
        check_promise(alpha, None)
        if delta is not None:
            raise ValueError(
                "For the fitted ids' rows, the promise is about the long run and has no delta. "
                "Leave it out."
            )
        if not (self.record.rows[self.horizon - 1] or self.of_new_ids):
            unit = self.record.calendar.unit
            raise ValueError(
                f"The record has no {unit} that was predicted {self.horizon} ahead, and the "
                f"fitted ids' sets and intervals need 1. Fit on at least {self.horizon + 2} "
                f"{unit}s, or give the next {unit}'s targets to update."
            )
        key = TrackerKey(alpha, self.horizon, side, label, self.of_new_ids)
        threshold = self.scale * tracker_of(self.record, key).threshold(self.period)
        if threshold == math.inf:
            rows = "rows" if label == ALL_CLASSES else "rows of some class"
            warn(
                f"The record's latest periods have fewer than the {fewest_samples(alpha)} {rows} "
                f"that alpha={alpha:g} needs for {'new' if self.of_new_ids else 'the fitted'} ids. "
                "The answer is unbounded there.",
                CertificateWarning,
            )
        return threshold + _ROUNDING * abs(threshold)
