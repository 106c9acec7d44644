"""What the record promises about a coming period: its certificate and its thresholds."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._warnings import warn
from ..bounds import wording
from ..bounds.base import check_count, check_delta
from ..bounds.certificate import Certificate, CertificateWarning, make_certificate
from ..bounds.claim import ERROR_RATE, Bound, Claim, ClaimedLoss, NextPeriod
from ..bounds.tracking import fewest_samples, loss_window, next_loss_bound
from ..evidence.thresholds import Unbounded, check_promise
from .record import ALL_CLASSES, PeriodLosses, PeriodRecord, TrackerKey

NO_ABSTENTION = Unbounded(
    "can_answer is certified only for new ids and, if all ids move together, only on the table's "
    "own dates. For other rows, use sets or intervals."
)
_ROUNDING = 1e-9  # A row whose score ties with the threshold must be covered.


def next_period_certificate(
    record: PeriodRecord, delta: float, horizon: int, loss: Any, n_candidates: int, naive_name: str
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
            f"The model is no better than {naive_name}, whose {claimed.name} is "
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
        return threshold + _ROUNDING * abs(threshold)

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
