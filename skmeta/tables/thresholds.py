"""Choosing the thresholds that hold for each row of a table.

| The row is of | Its thresholds come from |
|---|---|
| A fitted id, with an order | The tracker of the fitted ids |
| A new id, after the fit's last period | The tracker of the new ids |
| Any other new id | The certified ids, at its count of labelled rows |
| A fitted id, without an order | Held-out rows of the fitted ids |

Every row is predicted from all of its labels, as `predict` does.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ..bounds.claim import Claim, RowsOfFittedIds
from ..data.ids import Ids
from ..evidence.designs import HeldOut
from ..evidence.evidence import CertifiedSamples
from ..evidence.thresholds import GroupThresholds, Thresholds, Unbounded
from ..tasks.predictions import Predicted, deviations_of
from .history import RowsWithHistory
from .later_new_ids import LaterNewIdThresholds
from .predictors import IdModel
from .record import PeriodRecord
from .support_certificates import CertificatesBySupport, IdOutcomes
from .tracked import NO_ABSTENTION, PeriodThresholds

# Rows, by their places, beside the thresholds that hold for them. Each row comes exactly once.
Matches = Iterator[tuple[np.ndarray, Thresholds]]


class RowsAhead(NamedTuple):
    """How far some rows lie after the latest label."""

    periods: np.ndarray  # Those that the model trained on count as the first after them.
    horizons: np.ndarray

    @classmethod
    def of(cls, record: PeriodRecord, times: np.ndarray, of_new_ids: bool) -> "RowsAhead":
        """Count from the latest period that has a label: of any id, or else of a fitted one."""
        clock = record.clock if of_new_ids else record.fitted_clock
        periods = np.maximum(record.calendar.period_of(times), record.last_fitted + 1)
        latest = np.minimum(clock.latest, periods - 1)
        return cls(periods, np.maximum(1, record.calendar.periods_between(latest, periods)))


@dataclass(frozen=True, eq=False)
class ThresholdChooser:
    """Matches the rows that one model answers with thresholds, as `predict_interval` needs."""

    model: IdModel
    rows: RowsWithHistory
    ids: Ids
    # The sources of thresholds:
    record: PeriodRecord | None
    held_out_rows: IdOutcomes | None
    certificates: CertificatesBySupport
    scales_by_size: dict[int, float]
    # From the user's call:
    n_candidates: int
    elementary: bool
    abstains: bool  # True for `can_answer`.

    def for_fitted_ids(self) -> Matches:
        """Match rows of the ids that the model trained on."""
        record = self.record
        if record is None:
            yield np.arange(len(self.rows)), self._from_held_out_rows()
            return
        ahead = RowsAhead.of(record, self.rows.times, of_new_ids=False)
        for (period, horizon), places in _by_values(*ahead):
            if horizon > record.horizon + record.longest_holiday:
                yield places, past_horizon(record)
            else:
                # If the periods between are no holiday, errors have grown as a random walk's do.
                scale = math.sqrt(max(1, horizon / record.horizon))
                yield (
                    places,
                    PeriodThresholds(record, period, min(horizon, record.horizon), scale=scale),
                )

    def for_new_ids(self) -> Matches:
        """Match rows of any other ids."""
        record, counts = self.record, self.rows.counts
        sizes = self.certificates.size_reached(counts)
        is_uncertified = counts < sizes
        if self.abstains and not self.model.history.is_in_time:
            is_uncertified |= counts >= [self.certificates.at(size).end for size in sizes.tolist()]

        periods = horizons = np.zeros(len(counts), np.int64)  # A horizon of 0: it is not tracked.
        if record is not None:
            is_later = record.calendar.period_of(self.rows.times) > record.last_fitted
            ahead = RowsAhead.of(record, self.rows.times, of_new_ids=True)
            periods, horizons = is_later * ahead.periods, is_later * ahead.horizons
        for values, places in _by_values(sizes, is_uncertified, periods, horizons):
            size, lacks_certificate, period, horizon = values
            certified = partial(self._from_certified_ids, size, bool(lacks_certificate))
            if record is None or horizon == 0:
                yield places, certified()
            else:
                scale = self.scales_by_size.get(size, 1.0)
                tracked = PeriodThresholds(
                    record, period, min(horizon, record.horizon), True, scale
                )
                yield places, LaterNewIdThresholds(tracked, certified, horizon > record.horizon)

    def predictions_to_cut(self, places: np.ndarray, thresholds: Thresholds) -> Predicted:
        """Predict matched rows. For sets, a class gets its highest possible probability."""
        predictor, rows = self.model.predictor, self.rows.take(places)
        if predictor.classes is None or self.abstains:
            return self._no_narrower_than_calibrated(predictor.predict(rows), places)
        possible = list(predictor.possible_values(rows))
        if self.record is not None and isinstance(
            thresholds, PeriodThresholds | LaterNewIdThresholds
        ):
            possible = list(map(self.record.for_sets, possible))
        return Predicted.of_rows(reduce(np.maximum, possible), predictor.classes)

    def _no_narrower_than_calibrated(self, predicted: Predicted, places: np.ndarray) -> Predicted:
        """Keep at least the deviations that held-out rows had, given their ids' training rows.

        Further labels can shrink an id's deviation faster than its error.
        """
        if self.record is not None or not self.model.has_trained or predicted.deviations is None:
            return predicted
        keys, rows, predictor = self.ids.keys, self.rows.take(places), self.model.predictor
        as_trained = self.model.history.as_trained(keys).as_history_of(
            keys, self.ids.of_row[places], rows.features, rows.times, predictor.window
        )
        calibrated = deviations_of(predictor.predict(as_trained))
        return replace(predicted, deviations=np.maximum(predicted.deviations, calibrated))

    def _from_certified_ids(self, size: int, lacks_certificate: bool) -> Thresholds:
        if lacks_certificate:
            return Unbounded(
                "Nothing was certified for some new ids' count of labelled rows; support_sizes_ "
                f"is {self.certificates.sizes}. Fit with that count as support_size."
            )
        return self.certificates.at(size).thresholds(self.n_candidates, self.elementary)

    def _from_held_out_rows(self) -> Thresholds:
        kept = self.held_out_rows
        if kept is None:
            return Unbounded("The ids of fit had too few rows to calibrate on.")
        if self.abstains:
            return NO_ABSTENTION
        samples = CertifiedSamples(
            claim=Claim(RowsOfFittedIds()), design=HeldOut(per_row=True), groups=kept.groups
        )
        return GroupThresholds([(samples, kept)], self.n_candidates, self.elementary)


def past_horizon(record: PeriodRecord) -> Unbounded:
    """Return the thresholds of the fitted ids' rows that lie too far ahead."""
    units = record.calendar.unit + ("" if record.horizon == 1 else "s")
    return Unbounded(
        f"Some rows lie more than {record.horizon} {units} after the latest label. Give the labels "
        "between to update, or fit with a longer horizon."
    )


def _by_values(*columns: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield each combination of the columns' values, with the places of the rows that have it."""
    values, numbers = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
    order = np.argsort(numbers.ravel(), kind="stable")
    ends = np.cumsum(np.bincount(numbers.ravel()))
    yield from zip(values.tolist(), np.split(order, ends[:-1]), strict=True)
