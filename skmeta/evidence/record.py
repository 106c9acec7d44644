"""The predictions that were made before their targets were known, and what follows from them.

A shock hits all ids at once, so here the period is the unit, and not the id or the row.
"""

import math
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..bounds import Certificate
from ..bounds.base import check_count, check_delta
from ..bounds.tracking import WINDOW, Tracker, fewest_samples, loss_window, next_loss_bound
from ..tables.periods import Calendar
from .sets import Rule, Uncalibrated, check_rate, shifted

_MOST_TRACKERS = 64
_USUAL_NEW_ROWS = 20.0  # In a period, for a full step of their tracker.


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

    def mean_losses(self, power: int) -> np.ndarray:
        """The model's and the naive forecast's."""
        return np.average(np.array([self.errors, self.naive_errors]) ** power, 1, self.weights)


class Series(NamedTuple):
    """What one tracker follows."""

    alpha: float
    horizon: int
    side: int = 0  # The scores' size; or, for 1 or -1, the scores times that.
    label: int = -1  # Only this class's rows.
    of_new_ids: bool = False


@dataclass(eq=False)
class Record:
    calendar: Calendar
    horizon: int
    are_classes: bool
    usual_size: float  # Rows in a period, at fit.
    last_fitted: int  # The latest period that the model trained on.
    # For each horizon, from 1, and then by period.
    entries: list[dict[int, Entries]]
    # All ids move together, in ways that the model did not foresee. Ids that were certified on
    # the table's dates then say little of later ones, so new ids' sets are tracked too.
    has_shocks: bool = False
    _trackers: dict[Any, Tracker] = field(default_factory=dict)
    _lock: Any = field(default_factory=threading.RLock)

    def last_full_before(self, periods: np.ndarray, of_new_ids: bool) -> np.ndarray:
        """A few early labels do not make a period known, so it needs half of the usual rows."""
        with self._lock:
            sizes = {p: np.sum(rows.is_known | of_new_ids) for p, rows in self.entries[0].items()}
        least = self._least_full()
        later = (p for p, size in sizes.items() if p > self.last_fitted and size >= least)
        full = np.array([self.last_fitted, *sorted(later)])
        return full[np.maximum(0, full.searchsorted(periods) - 1)]

    def _least_full(self) -> float:
        """Half of a small period's rows, at fit."""
        with self._lock:
            sizes = [len(r.errors) for p, r in self.entries[0].items() if p <= self.last_fitted]
        return min(self.usual_size, float(np.quantile(sizes, 0.1)) if sizes else math.inf) / 2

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
                tracker = self._tracker(Series(alpha, horizon))
                for period, missed in zip(tracker.periods, tracker.missed, strict=True):
                    rows = self.entries[horizon - 1][period]
                    losses = rows.mean_losses(power)
                    lines.append((period, horizon, len(rows.errors), *losses, 1 - missed))
        names = ["period", "horizon", "rows", "loss", "naive_loss", "covered"]
        table = pd.DataFrame(sorted(lines), columns=names)
        return table.assign(period=self.calendar.names(table["period"].to_numpy(np.int64)))

    def threshold(self, series: "Series", period: int) -> float:
        """As it is, or was, issued for the period."""
        with self._lock:
            tracker = self._tracker(series)
            if not (tracker.periods or series.of_new_ids):
                unit = self.calendar.unit
                raise ValueError(
                    f"The record has no {unit} that was predicted {series.horizon} ahead, and the "
                    f"fitted ids' sets and intervals need 1. Fit on at least {series.horizon + 2} "
                    f"{unit}s, or give the next {unit}'s targets to update."
                )
            return tracker.threshold(period)

    def losses(
        self, horizon: int, loss: Any, before: float = math.inf
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """The model's and the naive losses of comparable periods, and their usual size in rows."""
        with self._lock:
            by_period = {
                p: rows for p, rows in sorted(self.entries[horizon - 1].items()) if p < before
            }
        sizes = [len(rows.errors) for rows in by_period.values()]
        usual = float(np.median(sizes[-39:])) if sizes else 0.0
        # Forecasts that overlap in time share their errors, so only every horizon-th counts.
        full = [rows for rows in by_period.values() if len(rows.errors) >= usual / 2][::-horizon]
        means = [rows.mean_losses(self.power(loss)) for rows in reversed(full)]
        return *np.reshape(means, (-1, 2)).T, usual  # type: ignore[return-value]

    def certificate(self, delta: float, horizon: int, loss: Any, n_candidates: int) -> Certificate:
        check_delta(delta)
        check_count(1, n_candidates=n_candidates, horizon=horizon)
        if horizon > self.horizon:
            raise ValueError(f"horizon can be at most {self.horizon}, as at fit; got {horizon}.")
        losses, naive, size = self.losses(horizon, loss)
        unit = self.calendar.unit
        when = f"the next {unit}" if horizon == 1 else f"the {unit} that lies {horizon} ahead"
        own_delta = delta / n_candidates
        bound = next_loss_bound(losses, own_delta)
        if bound == math.inf:
            allowed = math.ceil(1000 * n_candidates / (len(losses) + 1)) / 1000
            with self._lock:
                n_full = sum(len(r.errors) >= size / 2 for r in self.entries[horizon - 1].values())
            among = f" among {n_candidates} candidates" * (n_candidates > 1)
            remedy = f"That allows delta={allowed:g}. Or fit" if allowed < 1 else "Fit"
            raise ValueError(
                f"A bound on {when} at delta={delta:g}{among} needs "
                f"{fewest_samples(own_delta) * horizon} recorded {unit}s, and the record has "
                f"{n_full}. {remedy} on more {unit}s, or add them with update."
            )
        with self._lock:
            latest = [len(rows.errors) for _, rows in sorted(self.entries[0].items())[-3:]]
        if max(latest) < size / 2 or max(latest[-2:]) < self._least_full():
            raise ValueError(
                f"The latest {unit}s have far fewer labelled rows than usual, so {when} is not "
                "like those on record. Give their other labels to update, or fit again without the "
                "ids that have left."
            )
        losses, naive = (values[-loss_window(own_delta) :] for values in (losses, naive))
        bound = min(bound, 1.0) if self.are_classes else bound
        name = self.loss_name(loss)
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
                f"That is the loss that will be seen on about {size:,.0f} row{'s' * (size >= 1.5)} "
                f"whose targets come. It assumes that this {unit} is like the last {len(losses)} "
                "on record, of which those before fit's end were predicted by a model fitted "
                "earlier. The probability covers the luck of that record too.",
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

    def _tracker(self, series: Series) -> Tracker:
        """Brought up to date. ``alpha`` is the user's, so the record is replayed for it."""
        alpha, horizon, side, label, of_new_ids = series
        by_period = self.entries[horizon - 1]
        periods = sorted(by_period)
        if of_new_ids:  # The earlier ones were predicted by another model.
            periods = [
                p for p in periods if p > self.last_fitted and not by_period[p].is_known.all()
            ]

        def scored(period: int) -> tuple[np.ndarray, np.ndarray]:
            rows = by_period[period]
            counts = (rows.is_known != of_new_ids) & ((rows.classes == label) | (label < 0))
            scores = rows.scores[counts]
            return side * scores if side else np.abs(scores), rows.weights[counts]

        if series not in self._trackers:
            if len(self._trackers) == _MOST_TRACKERS:
                self._trackers.clear()
            usual_size = _USUAL_NEW_ROWS if of_new_ids else self.usual_size
            if label >= 0:
                sizes = [len(scored(period)[0]) for period in periods if period <= self.last_fitted]
                usual_size = max(1.0, float(np.mean(sizes or [1])))
            self._trackers[series] = Tracker(alpha, horizon, usual_size, is_signed=side != 0)
        tracker = self._trackers[series]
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
        settings = ("horizon", "are_classes", "usual_size", "last_fitted", "has_shocks")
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
    """The calibration for one period's rows: of the fitted ids, or else of new ones."""

    record: Record
    period: int
    horizon: int
    of_new_ids: bool = False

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
                "For these rows of later periods, the promise is about the long run and has no "
                "delta. Leave it out."
            )
        series = Series(alpha, self.horizon, side, label, self.of_new_ids)
        threshold = self.record.threshold(series, self.period)
        if threshold == math.inf and self.of_new_ids:
            Uncalibrated(
                "All ids of this table move together, so the certified ones say little of later "
                f"dates. Give update {fewest_samples(alpha)} rows of new ids from after fit's end."
            ).warn("Until then, the answer is unbounded for new ids.")
        elif threshold == math.inf:
            Uncalibrated(
                f"The record's latest periods have fewer than the {fewest_samples(alpha)} rows "
                f"{'of some class ' * (label >= 0)}that alpha={alpha:g} needs for the fitted ids."
            ).warn("The answer is unbounded there.")
        return threshold


NO_ABSTENTION = Uncalibrated(
    "can_answer is certified only for new ids and, if all ids move together, only on the table's "
    "own dates. For other rows, use sets or intervals."
)


def _joined(by_period: dict[int, Entries]) -> dict[str, Any] | None:
    if not by_period:
        return None
    sizes = [len(rows.errors) for rows in by_period.values()]
    rows = Entries(*map(np.concatenate, zip(*by_period.values(), strict=True)))
    return {"periods": np.repeat(list(by_period), sizes), "rows": rows._asdict()}
