"""Choosing the thresholds that hold for each row of a table.

| The row is of | Its thresholds come from |
|---|---|
| A fitted id, with an order | The record of periods |
| A fitted id, without one | Rows of the fitted ids that were held out of training |
| A new id, after fit's end, if all ids share shocks (``has_shocks``) | The record of periods |
| Any other new id | The certified ids, at its count of labelled rows |
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..bounds.claim import Claim, RowsOfFittedIds
from ..data.schema import Table
from ..evidence.designs import HeldOut
from ..evidence.evidence import CertifiedSamples
from ..evidence.thresholds import GroupThresholds, Thresholds, Unbounded
from .history import RowsWithHistory
from .next_period import NO_ABSTENTION, PeriodThresholds
from .predictors import IdModel
from .record import PeriodRecord
from .support_certificates import CertificatesBySupport, IdOutcomes, SupportCertificate


class RowsWithThresholds(NamedTuple):
    """Some rows of a table, with thresholds that hold if they are predicted from these labels."""

    places: np.ndarray  # In the table.
    thresholds: Thresholds
    rows: RowsWithHistory


@dataclass(frozen=True, eq=False)
class ThresholdChooser:
    """Splits a table's rows by the calibration that covers them, as the table above says.

    Each part comes with the labels to predict it from, which may be fewer than `predict` uses.
    """

    certificates: CertificatesBySupport
    record: PeriodRecord | None
    held_out_rows: IdOutcomes | None
    n_candidates: int
    elementary: bool
    # True for `can_answer`. It judges the answer of `predict`, which uses all labels, so no label
    # may be dropped to match a calibration.
    abstains: bool

    def for_fitted_ids(self, model: IdModel, table: Table) -> Iterator[RowsWithThresholds]:
        """Yield thresholds for rows of the ids that the model trained on."""
        if self.record is not None:
            yield from self._from_record(self.record, model, table, of_new_ids=False)
        else:
            # Use only the labels that trained the model, as calibration did: skip the held-out
            # rows and those from `update`.
            rows = model.with_history(table, skips_extra=True)
            yield RowsWithThresholds(np.arange(len(table)), self._from_held_out_rows(), rows)

    def for_new_ids(self, model: IdModel, table: Table) -> Iterator[RowsWithThresholds]:
        """Yield thresholds for rows of any other ids."""
        record = self.record
        is_tracked = np.zeros(len(table), bool)
        if record is not None and record.has_shocks:
            is_tracked = record.calendar.period_of(table.times) > record.last_fitted
        tracked, others = np.flatnonzero(is_tracked), np.flatnonzero(~is_tracked)

        if record is not None and len(tracked):
            for part in self._from_record(record, model, table.take(tracked), of_new_ids=True):
                yield part._replace(places=tracked[part.places])
        if len(others):
            for part in self._from_certified_ids(model, table.take(others)):
                yield part._replace(places=others[part.places])

    def _from_record(
        self, record: PeriodRecord, model: IdModel, table: Table, of_new_ids: bool
    ) -> Iterator[RowsWithThresholds]:
        """Give each row the thresholds of its period, at its distance from the latest label."""
        calendar = record.calendar
        rows = model.with_history(table)
        # The periods that the model trained on are answered like the first one after them.
        periods = np.maximum(calendar.period_of(table.times), record.last_fitted + 1)

        # A row's horizon counts from the later of two periods: the last one that is labelled for
        # the table, and that of its own id's latest label.
        last_labelled = record.last_full_before(periods, of_new_ids)
        has_labels = rows.counts > 0
        last_of_id = calendar.period_of(rows.past.times[rows.ends[has_labels] - 1])
        last_labelled[has_labels] = np.maximum(last_labelled[has_labels], last_of_id)
        horizons = np.maximum(1, periods - last_labelled)

        is_beyond = horizons > record.horizon
        if is_beyond.any():
            units = calendar.unit if record.horizon == 1 else f"{calendar.unit}s"
            beyond = Unbounded(
                f"Some rows lie more than {record.horizon} {units} after the latest label. Give "
                "the labels between to update, or fit with a longer horizon."
            )
            yield RowsWithThresholds(np.flatnonzero(is_beyond), beyond, rows.take(is_beyond))

        pairs = np.unique(np.column_stack([periods, horizons])[~is_beyond], axis=0)
        for period, horizon in pairs.tolist():
            places = np.flatnonzero((periods == period) & (horizons == horizon))
            thresholds = PeriodThresholds(record, period, horizon, of_new_ids)
            yield RowsWithThresholds(places, thresholds, rows.take(places))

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

    def _from_certified_ids(self, model: IdModel, table: Table) -> Iterator[RowsWithThresholds]:
        """Give each row the thresholds of the certificate for its count of labelled rows.

        A row is *near* if that certificate covers it, *far* if it lies too long after its id's
        latest label, and *outside* if no certificate has its count.
        """
        rows = model.with_history(table)
        counts = rows.counts
        sizes = self.certificates.size_reached(counts)
        # How far is each row past its id's latest label? Count the earlier rows of this call that
        # have the same id and count of labels. A row that is passed alone counts as 0.
        ranks = pd.Series(table.times).groupby([table.ids.of_row, counts]).rank("min")
        rows_between = ranks.to_numpy() - 1

        for size in np.unique(sizes).tolist():
            certificate = self.certificates.at(size)
            is_in_range = (sizes == size) & (size <= counts) & (counts < certificate.end)
            is_far = is_in_range & (rows_between >= (certificate.reach or math.inf))

            near = np.flatnonzero(is_in_range & ~is_far)
            if len(near):
                yield RowsWithThresholds(near, self.thresholds_of(certificate), rows.take(near))
            far = np.flatnonzero(is_far)
            if len(far):
                n_labels = int(counts[far].max())
                far_rows = model.with_history(table.take(far), least_window=n_labels)
                thresholds = self._far_ahead(certificate, n_labels)
                yield RowsWithThresholds(far, thresholds, far_rows.with_first(size))
            outside = np.flatnonzero((sizes == size) & ~is_in_range)
            if len(outside):
                yield self._outside_range(model, certificate, outside, rows.take(outside))

    def _far_ahead(self, certificate: SupportCertificate, n_labels: int) -> Thresholds:
        """Return the thresholds for rows that lie past a certificate's reach."""
        if certificate.far_ahead is None or (self.abstains and n_labels > certificate.size):
            return Unbounded(
                "Nothing was certified for a new id's rows that lie more than "
                f"{certificate.reach} rows after its latest label. Give the labels between to "
                "update."
            )
        return self.thresholds_of(replace(certificate, scenarios=[certificate.far_ahead]))

    def _outside_range(
        self,
        model: IdModel,
        certificate: SupportCertificate,
        places: np.ndarray,
        rows: RowsWithHistory,
    ) -> RowsWithThresholds:
        """Return the thresholds for rows whose count of labelled rows no certificate has."""
        can_drop_labels = not (model.history.is_in_time or self.abstains)
        if can_drop_labels and rows.counts.min() >= certificate.size:
            # More labels would change the scores, so only as many are used as were certified.
            fewer = rows.with_first(certificate.size)
            return RowsWithThresholds(places, self.thresholds_of(certificate), fewer)
        unbounded = Unbounded(
            f"Nothing was certified for new ids with {rows.counts.max()} labelled rows; "
            f"support_sizes_ is {self.certificates.sizes}. Fit again with these ids."
        )
        return RowsWithThresholds(places, unbounded, rows)

    def thresholds_of(self, certificate: SupportCertificate) -> Thresholds:
        """Return a certificate's thresholds, widened for this call's ``n_candidates``."""
        return certificate.thresholds(self.n_candidates, self.elementary)
