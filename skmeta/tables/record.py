"""The record: how a table's model did in each period, before it was given that period's labels."""

import math
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..bounds.tracking import Tracker, next_loss_bound, spaced
from ..data.fingerprints import hash_name, looked_up
from .arrivals import Clock, LateLabels
from .history import History
from .periods import Calendar, long_gaps, stray_rows_error
from .recorded_rows import RecordedRows

_PERIODS_FOR_USUAL_SIZE = 39
# In seconds. After a longer pause, the year of a few rows, or of any, is taken to be mistyped.
_PAUSE_FOR_FEW_ROWS, _LONGEST_PAUSE = 300 * 86_400, 5 * 365 * 86_400
_LONGEST_HOLIDAY = 4  # In periods.


class StartingScores(NamedTuple):
    """A sample of the certified ids' scores, from which the tracker of new ids starts."""

    id_hashes: np.ndarray  # This and the next are erased once the id is forgotten.
    classes: np.ndarray
    scores: np.ndarray


class PeriodLosses(NamedTuple):
    """The mean losses of periods whose forecasts do not overlap."""

    of_model: np.ndarray
    of_naive: np.ndarray
    usual_size: float  # Of the latest periods, in rows.
    n_reserves: int  # So many at the start are from the reserve.

    def bound(self, delta: float) -> float:
        """Bound the next of the model's losses. The bound is infinite if they are too few."""
        return next_loss_bound(self.of_model, delta, self.n_reserves)


@dataclass(eq=False)
class PeriodRecord:
    """The recorded rows of each period, and when their labels came. It outlives a `refit`."""

    calendar: Calendar
    horizon: int
    are_classes: bool
    usual_size: float  # Rows in a period, at fit.
    began_after: int  # The latest period of the first fit. Later ones are recorded by `update`.
    last_fitted: int  # The latest period that the present model trained on.
    clock: Clock  # Of all labels.
    fitted_clock: Clock  # Of the fitted ids' labels.
    rows: list[dict[int, RecordedRows]]  # For each horizon, from 1, and then by period.
    late_labels: LateLabels = field(default_factory=LateLabels)
    # By an id's `forecast_key`: where its clock stood when it was last asked about a later period.
    forecast_at: dict[int, int] = field(default_factory=dict)
    starting_scores: StartingScores | None = None
    # Periods up to this were forecast by a weaker model, as a reserve for bounds that need them.
    reserve_until: float = -math.inf
    longest_holiday: int = 0  # In periods. See `holiday_among`.
    n_forgiven: int = 0  # The wrong targets whose forecasts were recorded anew.
    has_medians: bool = False  # Else the mean stands in for each row's median.
    sets_hold_answer: bool = False  # Else a set may be empty.
    # A cache, which `tracked.py` fills by replaying the rows.
    trackers: dict[Any, Tracker] = field(default_factory=dict, init=False)
    lock: Any = field(default_factory=threading.RLock, init=False)
    # For each horizon: by the period at which targets came, the periods that they are of.
    _arrivals: list[dict[int, set[int]]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._arrivals = [{} for _ in self.rows]
        for horizon, by_period in enumerate(self.rows, start=1):
            for period, rows in by_period.items():
                self._note_arrivals(horizon, period, rows)

    def copy(self, **changes: Any) -> "PeriodRecord":
        """Return a record that can change without this one."""
        with self.lock:
            rows, forecast_at = [dict(each) for each in self.rows], dict(self.forecast_at)
            return replace(self, rows=rows, forecast_at=forecast_at, **changes)

    # Reading

    def by_period(self, horizon: int = 1) -> dict[int, RecordedRows]:
        """Return the rows that were predicted so far ahead, in order of their periods."""
        with self.lock:
            return dict(sorted(self.rows[horizon - 1].items()))

    def clocks_after(self, horizon: int, clock: float) -> list[int]:
        """Return the periods after this one at which targets came, in order."""
        return sorted(each for each in self._arrivals[horizon - 1] if each > clock)

    @property
    def longest_delay(self) -> int:
        """The most periods by which a recorded target came late."""
        return max(
            (clock - min(periods) for clock, periods in self._arrivals[0].items()), default=0
        )

    def arrived_at(self, horizon: int, clock: int) -> tuple[np.ndarray, RecordedRows]:
        """Return the rows whose targets came at this period, after the periods that they are of."""
        periods = sorted(self._arrivals[horizon - 1][clock])
        parts = [self.rows[horizon - 1][period] for period in periods]
        parts = [rows.take(rows.arrivals == clock) for rows in parts]
        return np.repeat(periods, [rows.size for rows in parts]), RecordedRows.join(parts)

    def rows_of(self, periods: np.ndarray) -> dict[int, RecordedRows]:
        """Return the recorded rows of those among these periods that the model has trained on."""
        wanted = np.unique(periods[periods <= self.last_fitted]).tolist()
        return {period: self.rows[0][period] for period in wanted if period in self.rows[0]}

    def for_sets(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the probabilities that sets are cut from, in which the predicted class has 0.5.

        No other class has more, so every set holds that one. Otherwise a model that is a little
        less sure than the one which began the record would have most of its sets empty.
        """
        is_answer = probabilities.argmax(1)[:, None] == np.arange(probabilities.shape[1])
        return np.where(is_answer & self.sets_hold_answer, 0.5, probabilities)

    def loss_named(self, loss: Any) -> str:
        """Return the name of the loss that the user's ``loss`` stands for."""
        names = ["error", "brier"] if self.are_classes else ["absolute_error", "squared_error"]
        if loss is not None and not (isinstance(loss, str) and loss in names):
            raise ValueError(f"The record of periods has the losses {names}; got {loss!r}.")
        return names[0] if loss is None else loss

    def losses(self, horizon: int, loss: Any, before: float = math.inf) -> PeriodLosses:
        """Return the losses of periods that lie ``horizon`` apart, up to the latest."""
        by_period = self.by_period(horizon)
        periods = [period for period in by_period if period < before]
        return self._losses({p: by_period[p] for p in spaced(periods, horizon)}, loss)

    def losses_as_they_came(self, horizon: int, loss: Any) -> PeriodLosses:
        """Return the losses of the rows whose targets came together, ``horizon`` periods apart."""
        with self.lock:
            begun = [c for c in self.clocks_after(horizon, -math.inf) if c <= self.clock.latest]
            clocks = spaced(begun, horizon)
            return self._losses({each: self.arrived_at(horizon, each)[1] for each in clocks}, loss)

    def _losses(self, parts: dict[int, RecordedRows], loss: Any) -> PeriodLosses:
        name = self.loss_named(loss)
        lines = [(p, rows.size, *rows.mean_losses(name)) for p, rows in parts.items() if rows.size]
        # A stored record may lack this loss.
        known = [line for line in lines if not np.isnan(line[2])]
        periods, sizes, of_model, of_naive = np.reshape(known, (-1, 4)).T
        usual_size = float(np.median(sizes[-_PERIODS_FOR_USUAL_SIZE:])) if known else 0.0
        return PeriodLosses(
            of_model, of_naive, usual_size, int(np.sum(periods <= self.reserve_until))
        )

    def first_stray_period(self, periods: np.ndarray) -> float:
        """Return the period from which, after a long gap, only a few rows follow; or infinity.

        Their dates may be mistyped, so they do not move the clock, which would make all else late.
        """
        latest = self.clock.latest
        held = [np.full(rows.size, p) for p, rows in self.rows[0].items() if p > latest]
        later = np.concatenate([*held, periods[periods > latest]])
        distinct = np.unique(np.append(latest, later))
        for first in distinct[long_gaps(distinct) + 1].tolist():
            if np.sum(later >= first) < self.usual_size / 2:
                return first
        return math.inf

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

    # Changing

    def add(
        self, horizon: int, periods: np.ndarray, new: RecordedRows, replaces: bool = False
    ) -> None:
        """Record rows. If they replace equal ones, they count as having come when those did."""
        by_period = self.rows[horizon - 1]
        order = np.argsort(periods, kind="stable")
        distinct, starts = np.unique(periods[order], return_index=True)
        with self.lock:
            for period, own in zip(distinct.tolist(), np.split(order, starts[1:]), strict=False):
                rows = new.take(own)
                old = by_period.get(period, rows.take(own[:0]))
                if replaces:
                    is_replaced = np.isin(old.row_hashes, rows.row_hashes)
                    gone, old = old.take(is_replaced), old.take(~is_replaced)
                    arrivals = looked_up(
                        rows.row_hashes, gone.row_hashes, gone.arrivals, rows.arrivals
                    )
                    rows = rows._replace(arrivals=arrivals)
                by_period[period] = RecordedRows.join([old, rows])
                self._note_arrivals(horizon, period, rows)

    def shift_targets(self, periods: np.ndarray, hashes: np.ndarray, shifts: np.ndarray) -> None:
        """Correct numeric targets by so much, in rows that keep their predictions."""
        with self.lock:
            for horizon, by_period in enumerate(self.rows, start=1):
                for period in by_period.keys() & set(periods.tolist()):
                    rows = by_period[period]
                    own_shifts = looked_up(rows.row_hashes, hashes, shifts, 0.0)
                    by_period[period] = rows.shifted(own_shifts)
                    self._note_arrivals(horizon, period, rows.take(own_shifts != 0))

    def _note_arrivals(self, horizon: int, period: int, rows: RecordedRows) -> None:
        """Index rows that are new or changed, and rewind the trackers to before they came."""
        for clock in np.unique(rows.arrivals).tolist():
            self._arrivals[horizon - 1].setdefault(clock, set()).add(period)
            for tracker in self.trackers.values():
                if tracker.horizon == horizon:
                    tracker.rewind(clock)

    def forget(self, id_hashes: np.ndarray) -> None:
        """Erase the ids and classes of these ids' rows. Errors stay: the promise covers all."""
        with self.lock:
            for by_period in self.rows:
                for period, rows in by_period.items():
                    stays = ~np.isin(rows.id_hashes, id_hashes)
                    rows = rows._replace(row_hashes=np.where(stays, rows.row_hashes, 0))
                    by_period[period] = _without_names(rows, stays)
            if (start := self.starting_scores) is not None:
                self.starting_scores = _without_names(start, ~np.isin(start.id_hashes, id_hashes))
            self.late_labels = self.late_labels.without(id_hashes)
            for id_hash in id_hashes.tolist():
                self.forecast_at.pop(id_hash, None)
            self.trackers.clear()


def _without_names(rows: Any, stays: np.ndarray) -> Any:
    return rows._replace(
        id_hashes=np.where(stays, rows.id_hashes, 0), classes=np.where(stays, rows.classes, -1)
    )


def forecast_key(key: Hashable, history: History) -> int:
    """Return an id's hash. All ids without a label share 0, as their names are not kept."""
    return hash_name(key) if key in history.by_key else 0


def holiday_among(periods: np.ndarray) -> int:
    """Return the longest run of empty periods among these that is short enough for a holiday."""
    runs = np.diff(np.unique(periods)) - 1
    return int(runs[runs <= _LONGEST_HOLIDAY].max(initial=0))
