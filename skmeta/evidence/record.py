"""The predictions that were made before their targets were known, and what follows from them.

A shock hits all ids at once, so here the period is the unit, and not the id or the row.
"""

import math
import threading
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..bounds import Certificate
from ..bounds.checks import check_count, check_delta
from ..bounds.tracking import WINDOW, Tracker, fewest_samples, loss_window, next_loss_bound
from ..tables.periods import Calendar
from .sets import Rule, Uncalibrated, check_rate, shifted

_MOST_TRACKERS = 64


class Entries(NamedTuple):
    """How some rows turned out. It holds no numeric target."""

    marks: np.ndarray  # Fingerprints of a row, and of its id; 0 once that is forgotten.
    owners: np.ndarray
    classes: np.ndarray  # The true one's place; -1 for a number, or once it is forgotten.
    is_known: np.ndarray  # The model of the fitted ids answered it.
    weights: np.ndarray
    errors: np.ndarray  # Their sizes, or 1 for a wrong class.
    naive_errors: np.ndarray
    scores: np.ndarray  # The error over its scale, or 1 minus the true class's probability.

    def take(self, rows: np.ndarray) -> "Entries":
        return Entries(*(column[rows] for column in self))


@dataclass(eq=False)
class Record:
    calendar: Calendar
    horizon: int
    are_classes: bool
    usual_size: float  # Rows in a period, at fit.
    last_fitted: int  # The latest period that the model trained on.
    # For each horizon, from 1, and then by period.
    entries: list[dict[int, Entries]]
    _trackers: dict[Any, Tracker] = field(default_factory=dict)
    _lock: Any = field(default_factory=threading.RLock)

    @property
    def latest(self) -> int:
        """The latest period that has labels."""
        with self._lock:
            return max(self.last_fitted, max(self.entries[0], default=self.last_fitted))

    def add(self, horizon: int, periods: np.ndarray, new: Entries) -> None:
        """A row that is there already is replaced, so a corrected target counts once."""
        by_period = self.entries[horizon - 1]
        with self._lock:
            for period in np.unique(periods).tolist():
                own = new.take(periods == period)
                if period in by_period:
                    old = by_period[period].take(~np.isin(by_period[period].marks, own.marks))
                    own = Entries(*map(np.append, old, own))
                by_period[period] = own
            for tracker in self._trackers.values():
                tracker.rewind(int(periods.min()))

    def forget(self, owners: np.ndarray) -> None:
        """Their errors stay, without a name: the guarantee is about all rows that were answered."""
        with self._lock:
            for by_period in self.entries:
                for period, rows in by_period.items():
                    stays = ~np.isin(rows.owners, owners)
                    by_period[period] = rows._replace(
                        marks=rows.marks * stays,
                        owners=rows.owners * stays,
                        classes=np.where(stays, rows.classes, -1),
                    )
            self._trackers.clear()

    def table(self, alpha: float, loss: Any) -> pd.DataFrame:
        check_rate("alpha", alpha)
        power = self.power(loss)
        lines = []
        with self._lock:
            for horizon in range(1, self.horizon + 1):
                tracker = self._tracker(alpha, horizon)
                for period, missed in zip(tracker.periods, tracker.missed, strict=True):
                    rows = self.entries[horizon - 1][period]
                    errors = np.array([rows.errors, rows.naive_errors]) ** power
                    losses = np.average(errors, axis=1, weights=rows.weights)
                    lines.append((period, horizon, len(rows.errors), *losses, 1 - missed))
        names = ["period", "horizon", "rows", "loss", "naive_loss", "covered"]
        table = pd.DataFrame(sorted(lines), columns=names)
        return table.assign(period=self.calendar.names(table["period"].to_numpy(np.int64)))

    def threshold(
        self, alpha: float, horizon: int, period: int, side: int = 0, label: int = -1
    ) -> float:
        """On the scores' size; with a ``side`` of 1 or -1, on the scores times that."""
        with self._lock:
            tracker = self._tracker(alpha, horizon, side, label)
            if bisect_right(tracker.periods, self.latest) == 0:
                unit = self.calendar.unit
                raise ValueError(
                    f"The record has no {unit} that was predicted {horizon} ahead, and the fitted "
                    f"ids' sets and intervals need 1. Fit on at least {horizon + 2} {unit}s, or "
                    f"give the next {unit}'s targets to update."
                )
            # A row of the past is answered as one of the latest period would be.
            return tracker.threshold(max(period, self.latest + 1))

    def losses(self, horizon: int, loss: Any) -> tuple[np.ndarray, np.ndarray, float]:
        """The model's and the naive losses of comparable periods, and their usual size in rows."""
        with self._lock:
            by_period = dict(sorted(self.entries[horizon - 1].items()))
        sizes = [len(rows.errors) for rows in by_period.values()]
        usual = float(np.median(sizes[-39:])) if sizes else 0.0
        # Forecasts that overlap in time share their errors, so only every horizon-th counts.
        full = [rows for rows in by_period.values() if len(rows.errors) >= usual / 2][::-horizon]
        means = [
            np.average(np.array([r.errors, r.naive_errors]) ** self.power(loss), 1, r.weights)
            for r in reversed(full)
        ]
        return *np.reshape(means, (-1, 2)).T, usual  # type: ignore[return-value]

    def certificate(self, delta: float, horizon: int, loss: Any, n_candidates: int) -> Certificate:
        check_delta(delta)
        check_count(1, n_candidates=n_candidates, horizon=horizon)
        if horizon > self.horizon:
            raise ValueError(f"horizon can be at most {self.horizon}, as at fit; got {horizon}.")
        losses, naive, size = self.losses(horizon, loss)
        unit = self.calendar.unit
        own_delta = delta / n_candidates
        bound = next_loss_bound(losses, own_delta)
        if bound == math.inf:
            allowed = math.ceil(1000 * n_candidates / (len(losses) + 1)) / 1000
            remedy = f"That allows delta={allowed:g}. Or fit" if allowed < 1 else "Fit"
            raise ValueError(
                f"A bound on the next {unit} at delta={delta:g} needs "
                f"{fewest_samples(own_delta) * horizon} recorded {unit}s, and the record has "
                f"{len(losses) * horizon}. {remedy} on more {unit}s, or add them with update."
            )
        losses, naive = (values[-loss_window(own_delta) :] for values in (losses, naive))
        bound = min(bound, 1.0) if self.are_classes else bound
        name = self.loss_name(loss)
        when = f"the next {unit}" if horizon == 1 else f"the {unit} that lies {horizon} ahead"
        is_weighted = any(np.ptp(rows.weights) > 0 for rows in list(self.entries[0].values()))
        notes: tuple[str, ...] = ()
        if losses.mean() >= naive.mean():
            notes = (
                f"The model is no better than a moving mean, whose {name} is {naive.mean():.3g}.",
            )
        return Certificate(
            bound,
            subject=f"the {'weighted ' * is_weighted}mean {name} over the rows of {when}",
            delta=float(delta),
            empirical=float(losses.mean()),
            complexity=bound - float(losses.mean()),
            stability=0.0,
            n=len(losses),
            n_candidates=int(n_candidates),
            loss=name,
            method="rank among recorded periods, tracked",
            divergence=0.0,
            kl_bound=1.0 if self.are_classes else math.inf,
            error_bound=bound if self.are_classes else None,
            limits=None,
            form="rate" if self.are_classes else "number",
            remarks=(
                f"That is the loss that will be seen on about {size:,.0f} rows whose targets come. "
                f"It assumes that this {unit} is like the last {len(losses)} on record, of which "
                "those before fit's end were predicted by a model fitted earlier. The probability "
                "is an average over records.",
            ),
            assumptions=(
                f"The {unit}'s loss and the recorded ones are exchangeable.",
                f"Every earlier {unit}'s targets, up to the horizon, were given to update.",
                "Whether a target comes does not depend on its error.",
            ),
            warnings=notes,
        )

    def loss_name(self, loss: Any) -> str:
        if self.are_classes:
            return "error"
        return "absolute error" if self.power(loss) == 1 else "squared error"

    def power(self, loss: Any) -> int:
        powers = {"error": 1} if self.are_classes else {"absolute_error": 1, "squared_error": 2}
        if loss is not None and not (isinstance(loss, str) and loss in powers):
            raise ValueError(f"The record of periods has the losses {list(powers)}; got {loss!r}.")
        return 1 if loss is None else powers[loss]

    def _tracker(self, alpha: float, horizon: int, side: int = 0, label: int = -1) -> Tracker:
        """Brought up to date. ``alpha`` is the user's, so the record is replayed for it."""
        by_period = self.entries[horizon - 1]
        periods = sorted(by_period)

        def scored(period: int) -> tuple[np.ndarray, np.ndarray]:
            rows = by_period[period]
            counts = rows.is_known & ((rows.classes == label) | (label < 0))
            return side * rows.scores[counts] if side else np.abs(
                rows.scores[counts]
            ), rows.weights[counts]

        key = (alpha, horizon, side, label)
        if key not in self._trackers:
            if len(self._trackers) == _MOST_TRACKERS:
                self._trackers.clear()
            self._trackers[key] = Tracker(alpha, horizon, self.usual_size, is_signed=side != 0)
            if label >= 0 and periods:
                sizes = [len(scored(period)[0]) for period in periods if period <= self.last_fitted]
                self._trackers[key].usual_size = max(1.0, float(np.mean(sizes or [1])))
        tracker = self._trackers[key]
        done = len(tracker.periods)
        first = max(0, done + 1 - WINDOW)
        parts = [scored(period) for period in periods[first:]] if done < len(periods) else []
        for place in range(done, len(periods)):
            latest = parts[max(0, place + 1 - WINDOW) - first : place + 1 - first]
            tracker.settle(periods[place], *map(list, zip(*latest, strict=True)))
        return tracker

    def to_document(self) -> dict[str, Any]:
        with self._lock:
            entries = [_joined(by_period) for by_period in self.entries]
        settings = ("horizon", "are_classes", "usual_size", "last_fitted")
        return {name: getattr(self, name) for name in settings} | {
            "calendar": vars(self.calendar),
            "entries": entries,
        }

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Record":
        empty: list[dict[int, Entries]] = [{} for _ in document["entries"]]
        parts: dict[str, Any] = {"calendar": Calendar(**document["calendar"]), "entries": empty}
        record = cls(**document | parts)
        for horizon, stored in enumerate(document["entries"], start=1):
            if stored:
                record.add(horizon, stored["periods"], Entries(**stored["rows"]))
        return record


@dataclass(frozen=True, eq=False)
class Tracked:
    """The calibration for one period's rows of the fitted ids."""

    record: Record
    period: int
    horizon: int

    def set_rule(self, alpha: float, delta: float | None, by_class: bool = False) -> Rule:
        def sets(rows: Any) -> np.ndarray:
            labels = range(rows.probabilities.shape[1]) if by_class else [-1]
            thresholds = [self._threshold(alpha, delta, label=label) for label in labels]
            return 1 - rows.probabilities <= np.add(thresholds, 1e-9)

        return sets

    def interval_rule(self, alpha: float, delta: float | None) -> Rule:
        threshold = self._threshold(alpha, delta)
        return lambda rows: shifted(rows, np.array([-threshold, threshold]))

    def quantile_rule(self, levels: np.ndarray) -> Rule:
        sides = np.where(levels >= 0.5, 1, -1).tolist()
        alphas = np.minimum(levels, 1 - levels).tolist()
        steps = [
            side * self._threshold(a, None, side) for a, side in zip(alphas, sides, strict=True)
        ]
        return lambda rows: shifted(rows, np.array(steps))

    def answer_rule(self, max_error: float, delta: float, tolerance: float | None = None) -> Rule:
        return NO_ABSTENTION.answer_rule(max_error, delta, tolerance)

    def _threshold(
        self, alpha: float, delta: float | None, side: int = 0, label: int = -1
    ) -> float:
        check_rate("alpha", alpha)
        if delta is not None:
            raise ValueError(
                "For later rows of the fitted ids, the promise is about the long run and has no "
                "delta. Leave it out."
            )
        threshold = self.record.threshold(alpha, self.horizon, self.period, side, label)
        if threshold == math.inf:
            Uncalibrated(
                f"The record's latest periods have fewer than the {fewest_samples(alpha)} rows "
                f"{'of some class ' * (label >= 0)}that alpha={alpha:g} needs for the fitted ids."
            ).warn("The answer is unbounded there.")
        return threshold


NO_ABSTENTION = Uncalibrated(
    "can_answer is certified for new ids only. For the ids of fit, use sets or intervals."
)


def _joined(by_period: dict[int, Entries]) -> dict[str, Any] | None:
    if not by_period:
        return None
    sizes = [len(rows.errors) for rows in by_period.values()]
    rows = Entries(*map(np.concatenate, zip(*by_period.values(), strict=True)))
    return {"periods": np.repeat(list(by_period), sizes), "rows": rows._asdict()}
