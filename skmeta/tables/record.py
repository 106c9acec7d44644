"""The record: how a table's model did in each period, before it was given that period's labels."""

import math
from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..bounds.tracking import Step, next_loss_bound, spaced, steps_until
from ..data.fingerprints import hash_name, looked_up
from .arrivals import Clock, LateLabels
from .history import History
from .periods import Calendar, long_gaps, stray_rows_error
from .recorded_rows import RecordedRows, rough_scores

_PERIODS_FOR_USUAL_SIZE = 39
# In seconds. After a longer pause, the year of a few rows, or of any, is taken to be mistyped.
_PAUSE_FOR_FEW_ROWS, _LONGEST_PAUSE = 300 * 86_400, 5 * 365 * 86_400
_LONGEST_HOLIDAY = 4  # In periods.
# The record keeps at least so many periods, or horizons if that is more, and at most twice that.
_KEPT_PERIODS, _KEPT_HORIZONS = 500, 40
ALL_CLASSES = -1


class TrackerKey(NamedTuple):
    """Which scores one tracker follows, and which share of them it may miss."""

    alpha: float
    horizon: int
    side: int = 0  # 0 follows the scores' size; 1 or -1 follows the scores times that.
    label: int = ALL_CLASSES  # Or the place of the one class whose rows count.
    of_new_ids: bool = False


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
    """The recorded rows of each period, and when their labels came. It outlives a `refit`.

    Only a `copy` that no other thread has yet may be changed. Predicting does fill `forecast_at`
    and `steps`, each in single assignments.
    """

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
    dropped_until: float = -math.inf  # Periods up to this have left the record.
    # For each horizon, the steps of each tracker in use. They spare a replay of the rows, and carry
    # the misses of the periods that were dropped.
    steps: list[dict[TrackerKey, list[Step]]] = field(default_factory=list, init=False)
    # For each horizon: by the period at which targets came, the periods that they are of.
    _arrivals: list[dict[int, frozenset[int]]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.steps = [{} for _ in self.rows]
        self._arrivals = [{} for _ in self.rows]
        for horizon, by_period in enumerate(self.rows, start=1):
            for period, rows in by_period.items():
                self._note_arrivals(horizon, period, rows)

    def copy(self) -> "PeriodRecord":
        """Return a record that can change without this one.

        They share `forecast_at`, so that a forecast which is made during an update is not lost.
        """
        twin = copy(self)
        twin.rows = [dict(each) for each in self.rows]
        twin.steps = [dict(each) for each in self.steps]
        twin._arrivals = [dict(each) for each in self._arrivals]
        return twin

    # Reading

    def by_period(self, horizon: int = 1) -> dict[int, RecordedRows]:
        """Return the rows that were predicted so far ahead, in order of their periods."""
        return dict(sorted(self.rows[horizon - 1].items()))

    def clocks(self, horizon: int) -> list[int]:
        """Return the periods at which targets came, in order."""
        return sorted(self._arrivals[horizon - 1])

    @property
    def closed_until(self) -> float:
        """The latest period whose rows `update` does not record."""
        return max(self.began_after, self.dropped_until)

    @property
    def is_full(self) -> bool:
        """Whether it is time to drop the older periods."""
        return len(self.rows[0]) > 2 * self._n_kept

    @property
    def _n_kept(self) -> int:
        return max(_KEPT_PERIODS, _KEPT_HORIZONS * self.horizon)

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
        clocks = spaced([c for c in self.clocks(horizon) if c <= self.clock.latest], horizon)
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
        for period, own in zip(distinct.tolist(), np.split(order, starts[1:]), strict=False):
            rows = new.take(own)
            old = by_period.get(period, rows.take(own[:0]))
            if replaces and old.size:
                is_replaced = np.isin(old.row_hashes, rows.row_hashes)
                gone, old = old.take(is_replaced), old.take(~is_replaced)
                arrivals = looked_up(rows.row_hashes, gone.row_hashes, gone.arrivals, rows.arrivals)
                rows = rows._replace(arrivals=arrivals)
            by_period[period] = RecordedRows.join([old, rows]) if old.size else rows
            self._note_arrivals(horizon, period, rows)

    def shift_targets(self, periods: np.ndarray, hashes: np.ndarray, shifts: np.ndarray) -> None:
        """Correct numeric targets by so much, in rows that keep their predictions."""
        for horizon, by_period in enumerate(self.rows, start=1):
            for period in by_period.keys() & set(periods.tolist()):
                rows = by_period[period]
                own_shifts = looked_up(rows.row_hashes, hashes, shifts, 0.0)
                by_period[period] = rows.shifted(own_shifts)
                self._note_arrivals(horizon, period, rows.take(own_shifts != 0))

    def _note_arrivals(self, horizon: int, period: int, rows: RecordedRows) -> None:
        """Index rows that are new or changed, and rewind the trackers to before they came."""
        index, clocks = self._arrivals[horizon - 1], set(rows.arrivals.tolist())
        for clock in clocks:
            index[clock] = index.get(clock, frozenset()) | {period}
        if clocks:
            self._rewind(horizon, min(clocks) - 1)

    def _rewind(self, horizon: int, clock: float) -> None:
        known = self.steps[horizon - 1]
        for key, steps in known.items():
            if steps and steps[-1].clock > clock:
                known[key] = steps[: steps_until(steps, clock)]

    def drop_trackers(self, is_void: Callable[[TrackerKey], bool]) -> None:
        """Let some trackers start afresh."""
        self.steps = [{k: v for k, v in each.items() if not is_void(k)} for each in self.steps]

    def drop_old_periods(self) -> None:
        """Drop the older half of a full record. Trackers that have not got past it are lost."""
        n_kept = self._n_kept
        self.n_forgiven = self.n_forgiven * n_kept // len(self.rows[0])
        self.dropped_until = last = sorted(self.rows[0])[-n_kept - 1]
        self.rows = [{p: rows for p, rows in each.items() if p > last} for each in self.rows]
        self._arrivals = [
            {
                clock: kept
                for clock, periods in each.items()
                if (kept := frozenset(period for period in periods if period > last))
            }
            for each in self._arrivals
        ]
        self.late_labels = self.late_labels.after(last - self.horizon)
        self.steps = [
            {
                key: steps[max(0, steps_until(steps, last - key.horizon) - 1) :]
                for key, steps in each.items()
                if steps and steps[-1].clock >= last
            }
            for each in self.steps
        ]

    def forget(self, id_hashes: np.ndarray) -> None:
        """Leave of these ids' rows only the rough sizes of their errors: the promise covers all."""
        for horizon, by_period in enumerate(self.rows, start=1):
            masks = {p: np.isin(rows.id_hashes, id_hashes) for p, rows in by_period.items()}
            if masks := {period: mask for period, mask in masks.items() if mask.any()}:
                gone = RecordedRows.join(by_period[p].take(mask) for p, mask in masks.items())
                by_period |= {p: by_period[p].forgetting(mask, gone) for p, mask in masks.items()}
            self._rewind(horizon, self.dropped_until)
        if (start := self.starting_scores) is not None:
            is_gone = np.isin(start.id_hashes, id_hashes)
            self.starting_scores = StartingScores(
                np.where(is_gone, 0, start.id_hashes),
                np.where(is_gone, -1, start.classes),
                np.where(is_gone, rough_scores(start.scores, self.are_classes), start.scores),
            )
        self.late_labels = self.late_labels.without(id_hashes)
        self.forecast_at = dict(self.forecast_at)
        for id_hash in id_hashes.tolist():
            self.forecast_at.pop(id_hash, None)


def forecast_key(key: Hashable, history: History) -> int:
    """Return an id's hash. All ids without a label share 0, as their names are not kept."""
    return hash_name(key) if key in history.by_key else 0


def holiday_among(periods: np.ndarray) -> int:
    """Return the longest run of empty periods among these that is short enough for a holiday."""
    runs = np.diff(np.unique(periods)) - 1
    return int(runs[runs <= _LONGEST_HOLIDAY].max(initial=0))
