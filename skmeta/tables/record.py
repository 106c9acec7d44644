"""The record of a table's periods, and what it promises about a coming one.

A shock hits all ids at once, so here the period is the unit, and not the id or the row.
"""

import math
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._warnings import warn
from ..bounds import wording
from ..bounds.base import check_count, check_delta
from ..bounds.certificate import Certificate, CertificateWarning, make_certificate
from ..bounds.claim import ERROR_RATE, Bound, Claim, ClaimedLoss, NextPeriod
from ..bounds.tracking import WINDOW, Tracker, fewest_samples, loss_window, next_loss_bound
from ..evidence.thresholds import Unbounded, check_promise
from .periods import Calendar

ALL_CLASSES = -1
_MOST_TRACKERS = 64
_USUAL_NEW_ROWS = 20.0  # Of new ids in a period, for a full step of their tracker.
_PERIODS_FOR_USUAL_SIZE = 39


class RecordedRows(NamedTuple):
    """How some rows turned out, column by column. It holds no numeric target."""

    row_hashes: np.ndarray  # This and the next are 0 once the id is forgotten.
    id_hashes: np.ndarray
    classes: np.ndarray  # The true one's place; -1 for a number, or once the id is forgotten.
    is_known: np.ndarray  # The model of the fitted ids answered it.
    weights: np.ndarray
    errors: np.ndarray  # Their sizes, or 1 for a wrong class.
    naive_errors: np.ndarray  # The same for a moving mean.
    scores: np.ndarray  # The error over its deviation, or 1 minus the true class's probability.

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.errors)

    def take(self, rows: np.ndarray) -> "RecordedRows":
        """Return the rows in this mask."""
        return RecordedRows(*(column[rows] for column in self))

    def mean_losses(self, power: int) -> np.ndarray:
        """Return the mean of the errors to this power, for the model and for the moving mean."""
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

    def forget(self, id_hashes: np.ndarray) -> None:
        """Erase whose some rows were. Their errors stay, as the promise is about all rows."""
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
        """Return the rows that make a period count as labelled: half of a small one's at fit."""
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
            self._trackers[key] = Tracker(key.alpha, key.horizon, usual_size, key.side != 0)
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
    is_followed = rows.is_known != key.of_new_ids
    if key.label != ALL_CLASSES:
        is_followed &= rows.classes == key.label
    scores = rows.scores[is_followed]
    return key.side * scores if key.side else np.abs(scores), rows.weights[is_followed]


NO_ABSTENTION = Unbounded(
    "can_answer is certified only for new ids and, if all ids move together, only on the table's "
    "own dates. For other rows, use sets or intervals."
)
_ROUNDING = 1e-9


def next_period_certificate(
    record: PeriodRecord, delta: float, horizon: int, loss: Any, n_candidates: int
) -> Certificate:
    """Bound the mean loss of the period that lies ``horizon`` ahead, by its rank on record."""
    check_delta(delta)
    check_count(1, n_candidates=n_candidates, horizon=horizon)
    if horizon > record.horizon:
        raise ValueError(f"horizon can be at most {record.horizon}, as at fit; got {horizon}.")

    recorded = record.losses(horizon, loss)
    value = next_loss_bound(recorded.of_model, delta / n_candidates)
    if value == math.inf:
        raise _too_few_periods(record, recorded, delta, horizon, n_candidates)
    _check_latest_periods_are_full(record, recorded.usual_size, horizon)

    window = loss_window(delta / n_candidates)
    losses, naive_losses = recorded.of_model[-window:], recorded.of_naive[-window:]
    claimed = _claimed_loss(record, loss)
    is_weighted = any(np.ptp(rows.weights) > 0 for rows in record.by_period().values())
    scope = NextPeriod(record.calendar.unit, horizon, recorded.usual_size, len(losses), is_weighted)
    claim = Claim(scope, claimed, n_candidates=int(n_candidates))

    value = min(value, claimed.limits[1])
    bound = Bound(
        value=value,
        measured=float(losses.mean()),
        complexity=value - float(losses.mean()),
        kl_value=claimed.limits[1],
        method="rank among recorded periods, tracked",
        delta=float(delta),
        n=len(losses),
        error_bound=value if record.are_classes else None,
    )
    warnings: tuple[str, ...] = ()
    if losses.mean() >= naive_losses.mean():
        warnings = (
            f"The model is no better than a moving mean, whose {claimed.name} is "
            f"{naive_losses.mean():.3g}.",
        )
    return make_certificate(claim, bound, warnings)


def _claimed_loss(record: PeriodRecord, loss: Any) -> ClaimedLoss:
    if record.are_classes:
        return ERROR_RATE
    name = "absolute error" if record.power_of(loss) == 1 else "squared error"
    return ClaimedLoss(name, limits=(0.0, math.inf), form="number")


def _too_few_periods(
    record: PeriodRecord, recorded: PeriodLosses, delta: float, horizon: int, n_candidates: int
) -> ValueError:
    unit = record.calendar.unit
    n_needed = fewest_samples(delta / n_candidates) * horizon
    n_full = sum(
        rows.size >= recorded.usual_size / 2 for rows in record.by_period(horizon).values()
    )
    allowed = math.ceil(1000 * n_candidates / (len(recorded.of_model) + 1)) / 1000
    among = f" among {n_candidates} candidates" if n_candidates > 1 else ""
    remedy = f"That allows delta={allowed:g}. Or fit" if allowed < 1 else "Fit"
    return ValueError(
        f"A bound on {wording.period_ahead(unit, horizon)} at delta={delta:g}{among} needs "
        f"{n_needed} recorded {unit}s, and the record has {n_full}. {remedy} on more {unit}s, or "
        "add them with update."
    )


def _check_latest_periods_are_full(record: PeriodRecord, usual_size: float, horizon: int) -> None:
    sizes = [rows.size for rows in record.by_period().values()]
    if max(sizes[-3:]) < usual_size / 2 or max(sizes[-2:]) < record.least_full_size():
        unit = record.calendar.unit
        raise ValueError(
            f"The latest {unit}s have far fewer labelled rows than usual, so "
            f"{wording.period_ahead(unit, horizon)} is not like those on record. Give their other "
            "labels to update, or fit again without the ids that have left."
        )


@dataclass(frozen=True, eq=False)
class PeriodThresholds:
    """`Thresholds` for one period's rows, of the fitted ids or of new ones.

    They follow the recent periods' scores, and their promise is about the long run.
    """

    record: PeriodRecord
    period: int
    horizon: int
    of_new_ids: bool

    def least_probabilities(
        self, classes: np.ndarray, alpha: float, delta: float | None, by_class: bool
    ) -> np.ndarray:
        labels = range(len(classes)) if by_class else [ALL_CLASSES]
        shortfalls = [self._threshold(alpha, delta, label=label) for label in labels]
        return 1 - np.add(shortfalls, _ROUNDING)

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
                "For these rows of later periods, the promise is about the long run and has no "
                "delta. Leave it out."
            )
        key = TrackerKey(alpha, self.horizon, side, label, self.of_new_ids)
        threshold = self.record.threshold(key, self.period)
        if threshold == math.inf:
            warn(self._why_unbounded(alpha, label), CertificateWarning)
        return threshold

    def _why_unbounded(self, alpha: float, label: int) -> str:
        n_rows = fewest_samples(alpha)
        if self.of_new_ids:
            return (
                "All ids of this table move together, so the certified ones say little of later "
                f"dates. Give update {n_rows} rows of new ids from after fit's end. Until then, "
                "the answer is unbounded for new ids."
            )
        rows = f"{n_rows} rows" if label == ALL_CLASSES else f"{n_rows} rows of some class"
        return (
            f"The record's latest periods have fewer than the {rows} that alpha={alpha:g} needs "
            "for the fitted ids. The answer is unbounded there."
        )
