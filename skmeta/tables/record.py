"""The record: how a table's model did in each period, before it was given that period's labels."""

import math
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..bounds.tracking import WINDOW, MedianTracker, Tracker
from ..evidence.thresholds import check_promise
from .periods import Calendar, long_gaps, stray_rows_error

ALL_CLASSES = -1
_MOST_TRACKERS = 64
_USUAL_NEW_ROWS = 20.0  # Of new ids in a period, for a full step of their tracker.
_PERIODS_FOR_USUAL_SIZE = 39
# In seconds. After a longer pause, the year of a few rows, or of any, is taken to be mistyped.
_PAUSE_FOR_FEW_ROWS, _LONGEST_PAUSE = 300 * 86_400, 5 * 365 * 86_400


class RecordedRows(NamedTuple):
    """How some rows turned out, column by column. It holds no numeric target."""

    row_hashes: np.ndarray  # This and the next are 0 once the id is forgotten.
    id_hashes: np.ndarray
    classes: np.ndarray  # The true one's place; -1 for a number, or once the id is forgotten.
    # The row is of a fitted id. In the backtest of `fit`: its id had an earlier label.
    is_known: np.ndarray
    weights: np.ndarray
    errors: np.ndarray  # Their sizes, or 1 for a wrong class.
    naive_errors: np.ndarray  # The same for the simple rule.
    # The distance from the median over the deviation, or 1 minus the true class's `for_sets`.
    scores: np.ndarray

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.errors)

    def take(self, rows: np.ndarray) -> "RecordedRows":
        """Return the rows in this mask."""
        return RecordedRows(*(column[rows] for column in self))

    def mean_losses(self, power: int) -> np.ndarray:
        """Return the mean of the errors to this power, for the model and for the simple rule."""
        return np.average(np.array([self.errors, self.naive_errors]) ** power, 1, self.weights)


class TrackerKey(NamedTuple):
    """Which scores one tracker follows, and which share of them it may miss."""

    alpha: float
    horizon: int
    side: int = 0  # 0 follows the scores' size; 1 or -1 follows the scores times that.
    label: int = ALL_CLASSES  # Or the place of the one class whose rows count.
    of_new_ids: bool = False


class PeriodLosses(NamedTuple):
    """The mean loss of each period that is comparable with the next one."""

    of_model: np.ndarray
    of_naive: np.ndarray
    usual_size: float  # Of those periods, in rows.


@dataclass(eq=False)
class PeriodRecord:
    """The recorded rows of each period, and the trackers that turn them into thresholds."""

    calendar: Calendar
    horizon: int
    are_classes: bool
    usual_size: float  # Rows in a period, at fit.
    last_fitted: int  # The latest period that the model trained on.
    rows: list[dict[int, RecordedRows]]  # For each horizon, from 1, and then by period.
    # All ids move together, in ways that the model did not foresee. Ids that were certified on
    # the table's dates then say little of later ones, so new ids' sets are tracked too.
    has_shocks: bool = False
    has_medians: bool = False  # Else the mean stands in for each row's median.
    sets_hold_answer: bool = False  # Else a set may be empty.
    _trackers: dict[TrackerKey, Tracker] = field(default_factory=dict, init=False)
    _lock: Any = field(default_factory=threading.RLock, init=False)

    def by_period(self, horizon: int = 1) -> dict[int, RecordedRows]:
        """Return the rows that were predicted so far ahead, in order of their periods."""
        with self._lock:
            return dict(sorted(self.rows[horizon - 1].items()))

    def add(self, horizon: int, periods: np.ndarray, new: RecordedRows) -> None:
        """Record rows. One that is there already is replaced, so a corrected target counts once."""
        by_period = self.rows[horizon - 1]
        with self._lock:
            for period in np.unique(periods).tolist():
                rows = new.take(periods == period)
                if period in by_period:
                    old = by_period[period]
                    old = old.take(~np.isin(old.row_hashes, rows.row_hashes))
                    rows = RecordedRows(*map(np.append, old, rows))
                by_period[period] = rows
            for tracker in self._trackers.values():
                tracker.rewind(int(periods.min()))

    def for_sets(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the probabilities that sets are cut from, in which the predicted class has 0.5.

        No other class has more, so every set holds that one. Otherwise a model that is a little
        less sure than the one which began the record would have most of its sets empty.
        """
        is_answer = probabilities.argmax(1)[:, None] == np.arange(probabilities.shape[1])
        return np.where(is_answer & self.sets_hold_answer, 0.5, probabilities)

    def check_no_stray_rows(self, times: np.ndarray) -> None:
        """Refuse new rows as `fit` would, if a few of them lie far past all others.

        Rows that come by themselves after a pause may be the first of many, and are let pass.
        """
        calendar, recorded = self.calendar, list(self.by_period()) or [self.last_fitted]
        new = calendar.period_of(times)
        periods = np.unique(np.append(recorded[-1], new[new > recorded[-1]]))
        for place in long_gaps(periods, np.diff(recorded).max(initial=1)):
            around_gap = periods[place : place + 2]
            pause = np.ptp(calendar.start_of(around_gap)) if calendar.is_dated else 0
            n_after = int(np.sum(new > periods[place]))
            may_resume = n_after == len(new) and pause <= _PAUSE_FOR_FEW_ROWS
            if n_after < self.usual_size / 2 and not may_resume:
                raise stray_rows_error(calendar, around_gap, n_after)
            if pause > _LONGEST_PAUSE:
                last, later = calendar.names(around_gap)
                raise ValueError(
                    f"The table runs until {last}, and then leaps to {later}. Mend the year; if it "
                    "is right, fit again."
                )

    def forget(self, id_hashes: np.ndarray) -> None:
        """Erase the ids and classes of these ids' rows. Errors stay: the promise covers all."""
        with self._lock:
            for by_period in self.rows:
                for period, rows in by_period.items():
                    stays = ~np.isin(rows.id_hashes, id_hashes)
                    by_period[period] = rows._replace(
                        row_hashes=np.where(stays, rows.row_hashes, 0),
                        id_hashes=np.where(stays, rows.id_hashes, 0),
                        classes=np.where(stays, rows.classes, -1),
                    )
            self._trackers.clear()

    def least_full_size(self) -> float:
        """Return the fewest rows with which a period counts as labelled.

        That is half of a small period at fit: their tenth percentile, or the usual size if less.
        """
        sizes = [rows.size for p, rows in self.by_period().items() if p <= self.last_fitted]
        small = float(np.quantile(sizes, 0.1)) if sizes else math.inf
        return min(self.usual_size, small) / 2

    def last_full_before(self, periods: np.ndarray, of_new_ids: bool) -> np.ndarray:
        """Return the latest labelled period before each. A few early labels do not make one."""
        least = self.least_full_size()
        full = [self.last_fitted]
        for period, rows in self.by_period().items():
            n_rows = rows.size if of_new_ids else rows.is_known.sum()
            if period > self.last_fitted and n_rows >= least:
                full.append(period)
        return np.array(full)[np.maximum(0, np.searchsorted(full, periods) - 1)]

    def power_of(self, loss: Any) -> int:
        """Return the power of the errors that the user's ``loss`` stands for."""
        powers = {"error": 1} if self.are_classes else {"absolute_error": 1, "squared_error": 2}
        if loss is not None and not (isinstance(loss, str) and loss in powers):
            raise ValueError(f"The record of periods has the losses {list(powers)}; got {loss!r}.")
        return 1 if loss is None else powers[loss]

    def losses(self, horizon: int, loss: Any, before: float = math.inf) -> PeriodLosses:
        """Return the losses of the periods that have at least half of the usual rows."""
        periods = [rows for period, rows in self.by_period(horizon).items() if period < before]
        sizes = [rows.size for rows in periods[-_PERIODS_FOR_USUAL_SIZE:]]
        usual_size = float(np.median(sizes)) if sizes else 0.0
        full = [rows for rows in periods if rows.size >= usual_size / 2]
        # Forecasts that overlap in time share their errors, so only every horizon-th counts.
        apart = reversed(full[::-horizon])
        means = np.reshape([rows.mean_losses(self.power_of(loss)) for rows in apart], (-1, 2))
        return PeriodLosses(means[:, 0], means[:, 1], usual_size)

    def table(self, alpha: float, loss: Any) -> pd.DataFrame:
        """Return the record as ``backtest`` shows it."""
        check_promise(alpha, None)
        power = self.power_of(loss)
        lines = []
        with self._lock:
            for horizon in range(1, self.horizon + 1):
                tracker = self._tracker(TrackerKey(alpha, horizon))
                for period, missed in zip(tracker.periods, tracker.missed, strict=True):
                    rows = self.rows[horizon - 1][period]
                    lines.append((period, horizon, rows.size, *rows.mean_losses(power), 1 - missed))
        names = ["period", "horizon", "rows", "loss", "naive_loss", "covered"]
        table = pd.DataFrame(sorted(lines), columns=names)
        return table.assign(period=self.calendar.names(table["period"].to_numpy(np.int64)))

    def threshold(self, key: TrackerKey, period: int) -> float:
        """Return a tracker's threshold as it is, or was, issued for the period."""
        with self._lock:
            tracker = self._tracker(key)
            if not (tracker.periods or key.of_new_ids):
                unit = self.calendar.unit
                raise ValueError(
                    f"The record has no {unit} that was predicted {key.horizon} ahead, and the "
                    f"fitted ids' sets and intervals need 1. Fit on at least {key.horizon + 2} "
                    f"{unit}s, or give the next {unit}'s targets to update."
                )
            return tracker.threshold(period)

    def _tracker(self, key: TrackerKey) -> Tracker:
        """Return a tracker that has seen every period. For a new key, the record is replayed."""
        by_period = self.rows[key.horizon - 1]
        periods = sorted(by_period)
        if key.of_new_ids:  # Up to the end of fit, another model predicted the new ids.
            periods = [
                p for p in periods if p > self.last_fitted and not by_period[p].is_known.all()
            ]

        if key not in self._trackers:
            if len(self._trackers) == _MOST_TRACKERS:
                self._trackers.clear()
            usual_size = self._usual_size_for(key, periods)
            is_median = self.has_medians and key.side != 0 and key.alpha == 0.5
            kind = MedianTracker if is_median else Tracker
            self._trackers[key] = kind(key.alpha, key.horizon, usual_size, key.side != 0)
        tracker = self._trackers[key]

        n_settled = len(tracker.periods)
        if n_settled < len(periods):
            scores: list[np.ndarray] = []
            weights: list[np.ndarray] = []
            for place in range(max(0, n_settled + 1 - WINDOW), len(periods)):
                new_scores, new_weights = _followed_by(key, by_period[periods[place]])
                scores.append(new_scores)
                weights.append(new_weights)
                if place >= n_settled:
                    tracker.settle(periods[place], scores[-WINDOW:], weights[-WINDOW:])
        return tracker

    def _usual_size_for(self, key: TrackerKey, periods: list[int]) -> float:
        """Return how many of a period's rows a tracker usually follows."""
        if key.label == ALL_CLASSES:
            return _USUAL_NEW_ROWS if key.of_new_ids else self.usual_size
        by_period = self.rows[key.horizon - 1]
        sizes = [len(_followed_by(key, by_period[p])[0]) for p in periods if p <= self.last_fitted]
        return max(1.0, float(np.mean(sizes or [1])))


def _followed_by(key: TrackerKey, rows: RecordedRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and the weights of those of a period's rows that a tracker follows."""
    is_followed = ~rows.is_known if key.of_new_ids else rows.is_known.copy()
    if key.label != ALL_CLASSES:
        is_followed &= rows.classes == key.label
    scores = rows.scores[is_followed]
    scores = key.side * scores if key.side else np.abs(scores)
    return scores, rows.weights[is_followed]
