"""Choosing the thresholds that hold for each row of a table.

Thresholds are proved only for rows that are predicted as the calibration rows were. So each row is
matched with a calibration, and may be predicted from fewer labels than `predict` would use. A row
that matches none gets `Unbounded` thresholds.

| The row is of | Its thresholds come from |
|---|---|
| A fitted id, with an order | The record of periods |
| A fitted id, without one | Rows of the fitted ids that were held out of training |
| A new id, after fit's end, if all ids share shocks (``has_shocks``) | The record of periods |
| Any other new id | The certified ids, at its count of labelled rows |
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..bounds.claim import Claim, RowsOfFittedIds
from ..data.schema import Table
from ..evidence.designs import HeldOut
from ..evidence.evidence import CertifiedSamples
from ..evidence.thresholds import GroupThresholds, Thresholds, Unbounded
from ..tasks.predictions import Predicted
from .history import RowsWithHistory
from .next_period import NO_ABSTENTION, PeriodThresholds
from .predictors import IdModel
from .record import PeriodRecord
from .support_certificates import CertificatesBySupport, IdOutcomes, SupportCertificate


class AskedRows(NamedTuple):
    """Some rows of the user's table, each with the labels that it is to be predicted from."""

    places: np.ndarray  # In the table.
    rows: RowsWithHistory

    def where(self, mask: np.ndarray) -> "AskedRows":
        """Return only the rows in this mask."""
        return AskedRows(self.places[mask], self.rows.take(mask))


# Rows beside the thresholds that hold for them. Each row of the table comes exactly once.
Matches = Iterator[tuple[AskedRows, Thresholds]]


@dataclass(frozen=True, eq=False)
class ThresholdChooser:
    """Matches the rows that one model answers with thresholds, as `predict_interval` needs."""

    model: IdModel  # The one that answers all of these rows.
    table: Table
    # The three sources of thresholds:
    record: PeriodRecord | None
    held_out_rows: IdOutcomes | None
    certificates: CertificatesBySupport
    # From the user's call:
    n_candidates: int
    elementary: bool
    # True for `can_answer`, which vouches for the very answer of `predict`. No label may then be
    # left out to match a calibration.
    abstains: bool

    def for_fitted_ids(self) -> Matches:
        """Match rows of the ids that the model trained on."""
        if self.record is not None:
            yield from _from_record(self.record, self._all_rows(), of_new_ids=False)
        else:
            # The calibration rows were predicted from the training rows alone, so these are too.
            yield self._all_rows(skips_extra=True), self._from_held_out_rows()

    def for_new_ids(self) -> Matches:
        """Match rows of any other ids."""
        asked, record = self._all_rows(), self.record
        if record is not None and record.has_shocks:
            is_after_fit = record.calendar.period_of(self.table.times) > record.last_fitted
            yield from _from_record(record, asked.where(is_after_fit), of_new_ids=True)
            asked = asked.where(~is_after_fit)

        sizes = self.certificates.size_reached(asked.rows.counts)
        for size in np.unique(sizes).tolist():
            certificate, of_size = self.certificates.at(size), asked.where(sizes == size)
            if self.table.has_order:
                yield from self._from_certificate_with_order(certificate, of_size)
            else:
                yield from self._from_certificate_without_order(certificate, of_size)

    def predictions_to_cut(self, asked: AskedRows, thresholds: Thresholds) -> Predicted:
        """Predict matched rows. For sets, a class gets its highest possible probability."""
        predictor = self.model.predictor
        if predictor.classes is None or self.abstains:
            return predictor.predict(asked.rows)
        possible = predictor.possible_values(asked.rows)
        if isinstance(thresholds, PeriodThresholds):
            possible = map(thresholds.record.for_sets, possible)
        return Predicted.of_rows(reduce(np.maximum, possible), predictor.classes)

    def _from_certificate_without_order(
        self, certificate: SupportCertificate, asked: AskedRows
    ) -> Matches:
        """Use as many of an id's labels as were certified: at size 3, three of its seven."""
        counts = asked.rows.counts
        has_enough = counts >= certificate.size
        has_spare = counts >= certificate.end  # Which is size + 1, except in some stored models.
        is_matched = has_enough & ~has_spare if self.abstains else has_enough

        if is_matched.any():
            places, rows = asked.where(is_matched)
            without_spare = AskedRows(places, rows.with_first(certificate.end - 1))
            yield without_spare, certificate.thresholds(self.n_candidates, self.elementary)
        if not is_matched.all():
            yield self._uncertified(asked.where(~is_matched))

    def _from_certificate_with_order(
        self, certificate: SupportCertificate, asked: AskedRows
    ) -> Matches:
        """Match rows by their count of labels, and by how far they lie past the latest one.

        Say that the certificate has size=3, end=10 and reach=7, and an id has 5 labelled rows. Its
        next 7 rows are *near*, and get the certificate's thresholds. Any later ones are *far*.
        That is proved if labels come row by row, or stop after the first 3. A case between those,
        like this one, is assumed to be no worse than both.
        """
        counts = asked.rows.counts
        is_in_range = (certificate.size <= counts) & (counts < certificate.end)
        reach = certificate.reach or math.inf  # A refused or a stored certificate may have none.
        is_far = is_in_range & (self._rows_ahead(asked) > reach)
        is_near = is_in_range & ~is_far

        if is_near.any():
            yield asked.where(is_near), certificate.thresholds(self.n_candidates, self.elementary)
        if is_far.any():
            yield from self._far_ahead(certificate, asked.where(is_far))
        if not is_in_range.all():
            yield self._uncertified(asked.where(~is_in_range))

    def _rows_ahead(self, asked: AskedRows) -> np.ndarray:
        """Return 1 for an id's first row after its latest label, 2 for the next, and so on.

        Only the rows in `table` can be counted, so one that is passed alone gets 1.
        """
        ids = self.table.ids.of_row[asked.places]
        after_same_label = pd.Series(asked.rows.times).groupby([ids, asked.rows.counts])
        return after_same_label.rank("min").to_numpy()

    def _far_ahead(self, certificate: SupportCertificate, asked: AskedRows) -> Matches:
        """Match far rows. They were calibrated apart, from an id's first ``size`` labels alone."""
        has_spare = asked.rows.counts > certificate.size
        is_matched = ~(has_spare & self.abstains) & (certificate.far_ahead is not None)

        if is_matched.any():
            # `asked` may hold only an id's latest labels, so fetch them all to get its first.
            places, n_labels = asked.places[is_matched], int(asked.rows.counts.max())
            with_all = self.model.with_history(self.table.take(places), least_window=n_labels)
            with_first = AskedRows(places, with_all.with_first(certificate.size))
            yield with_first, certificate.far_thresholds(self.n_candidates, self.elementary)
        if not is_matched.all():
            reason = (
                "Nothing was certified for a new id's rows that lie more than "
                f"{certificate.reach} rows after its latest label. Give the labels between to "
                "update."
            )
            yield asked.where(~is_matched), Unbounded(reason)

    def _uncertified(self, asked: AskedRows) -> tuple[AskedRows, Thresholds]:
        return asked, Unbounded(
            f"Nothing was certified for new ids with {asked.rows.counts.max()} labelled rows; "
            f"support_sizes_ is {self.certificates.sizes}. Fit again with these ids."
        )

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

    def _all_rows(self, skips_extra: bool = False) -> AskedRows:
        rows = self.model.with_history(self.table, skips_extra=skips_extra)
        return AskedRows(np.arange(len(rows)), rows)


def _from_record(record: PeriodRecord, asked: AskedRows, of_new_ids: bool) -> Matches:
    """Match each row with the thresholds for its period and its horizon."""
    # The periods that the model trained on are answered like the first one after them.
    periods = np.maximum(record.calendar.period_of(asked.rows.times), record.last_fitted + 1)
    last = _last_labelled(record, asked.rows, periods, of_new_ids)
    horizons = np.maximum(1, record.calendar.periods_between(last, periods))

    is_beyond = horizons > record.horizon
    if is_beyond.any():
        units = record.calendar.unit + ("" if record.horizon == 1 else "s")
        reason = (
            f"Some rows lie more than {record.horizon} {units} after the latest label. Give the "
            "labels between to update, or fit with a longer horizon."
        )
        yield asked.where(is_beyond), Unbounded(reason)

    pairs = np.unique(np.column_stack([periods, horizons])[~is_beyond], axis=0)
    for period, horizon in pairs.tolist():
        has_pair = (periods == period) & (horizons == horizon)
        yield asked.where(has_pair), PeriodThresholds(record, period, horizon, of_new_ids)


def _last_labelled(
    record: PeriodRecord, rows: RowsWithHistory, periods: np.ndarray, of_new_ids: bool
) -> np.ndarray:
    """Return the period that each row's horizon counts from.

    That is the table's last labelled period before the row or, if later, its own id's.
    """
    last = record.last_full_before(periods, of_new_ids)
    has_labels = rows.counts > 0
    last_of_id = record.calendar.period_of(rows.past.times[rows.ends[has_labels] - 1])
    last[has_labels] = np.maximum(last[has_labels], last_of_id)
    return last
