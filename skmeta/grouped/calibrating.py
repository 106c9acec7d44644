"""Which calibration is valid for each row of a table, and the answers that it is about."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..evidence.ladder import Rung
from ..evidence.record import NO_ABSTENTION, Tracked
from ..evidence.sets import Calibration, Strictest, Uncalibrated
from ..tables.history import Question
from ..tables.schema import Table
from .answering import Answers
from .model import LATER, Branch, TableModel

Part = tuple[np.ndarray, Any, Question]  # Some rows' places, their calibration and their question.
_OF_FORMAT_2 = Uncalibrated(
    "This stored model was calibrated on all later rows of an id together, so its promise may fail "
    "on an id's first rows."
)


@dataclass(frozen=True, eq=False)
class Calibrator:
    model: TableModel
    n_candidates: int
    elementary: bool
    needs_all_labels: bool  # The claim is about `predict`, so no labelled row may be left out.

    def parts(self, table: Table) -> Iterator[tuple[np.ndarray, Any, Answers]]:
        record = self.model.record
        for branch, rows in self.model.by_branch(table):
            is_known = branch is self.model.known
            is_tracked = np.full(len(rows), is_known and record is not None)
            if record is not None and record.has_shocks:
                is_tracked |= record.calendar.period_of(table.times[rows]) > record.last_fitted
            otherwise = self._by_rung
            if is_known and not self.model.has_one_answerer:
                otherwise = self._by_further_rows
            for own, way in ((rows[is_tracked], self._by_period), (rows[~is_tracked], otherwise)):
                for places, calibration, question in (
                    way(branch, table.take(own)) if len(own) else ()
                ):
                    yield own[places], calibration, branch.answerer.answer(question)

    def _by_period(self, branch: Branch, table: Table) -> Iterator[Part]:
        record = self.model.record
        assert record is not None
        question = branch.ask(table)
        # The periods that the model trained on are answered like the first one after them.
        periods = np.maximum(record.calendar.period_of(table.times), record.last_fitted + 1)
        latest = record.last_full_before(periods, branch is self.model.new)
        has_own = question.counts > 0
        own = record.calendar.period_of(question.past.times[question.ends[has_own] - 1])
        latest[has_own] = np.maximum(latest[has_own], own)
        horizons = np.maximum(1, periods - latest)
        is_beyond = horizons > record.horizon
        if is_beyond.any():
            beyond = Uncalibrated(
                f"Some rows lie more than {record.horizon} {record.calendar.unit}"
                f"{'s' * (record.horizon > 1)} after the latest label. Give the labels between "
                "to update, or fit with a longer horizon."
            )
            yield np.flatnonzero(is_beyond), beyond, question.take(is_beyond)
        for period, horizon in np.unique(np.c_[periods, horizons][~is_beyond], axis=0).tolist():
            places = np.flatnonzero((periods == period) & (horizons == horizon))
            tracked = Tracked(record, period, horizon, of_new_ids=branch is self.model.new)
            yield places, tracked, question.take(places)

    def _by_further_rows(self, branch: Branch, table: Table) -> Iterator[Part]:
        further = self.model.further
        calibration: Any = NO_ABSTENTION
        if further is None:
            calibration = Uncalibrated("The ids of fit had too few rows to calibrate on.")
        elif not self.needs_all_labels:
            calibration = Strictest(
                [Calibration.of(further.evidence, further.kept, self.n_candidates, self.elementary)]
            )
        # The rows that calibrated, and those of `update`, were not there for the calibration.
        yield np.arange(len(table)), calibration, branch.ask(table, np.full(len(table), LATER))

    def _by_rung(self, branch: Branch, table: Table) -> Iterator[Part]:
        ladder = self.model.ladder
        question = branch.ask(table)
        counts = question.counts
        sizes = ladder.reached(counts)
        # The rows of its id that lie between a row and the latest label, as far as this call shows.
        leads = (
            pd.Series(table.times).groupby([table.ids.of_row, counts]).rank("min").to_numpy() - 1
        )
        for size in np.unique(sizes).tolist():
            rung = ladder.at(size)
            fits = (sizes == size) & (size <= counts) & (counts < (rung.end or np.inf))
            is_far = fits & (leads >= (rung.reach or np.inf))
            if (near := np.flatnonzero(fits & ~is_far)).size:
                if rung.end is None:
                    _OF_FORMAT_2.warn("Fit it again.")
                yield near, self._of(rung), question.take(near)
            if (far := np.flatnonzero(is_far)).size:
                yield far, *self._far_ahead(branch, table.take(far), rung, int(counts[far].max()))
            if (others := np.flatnonzero((sizes == size) & ~fits)).size == 0:
                continue
            if branch.history.is_in_time or self.needs_all_labels or counts[others].min() < size:
                reason = (
                    f"Nothing was certified for new ids with {counts[others].max()} labelled rows; "
                    f"support_sizes_ is {ladder.sizes}. Fit again with these ids."
                )
                yield others, Uncalibrated(reason), question.take(others)
            else:  # More labels change the scores, so the threshold for fewer is kept with as few.
                yield others, self._of(rung), question.take(others).with_first(size)

    def _far_ahead(
        self, branch: Branch, table: Table, rung: Rung, n_labels: int
    ) -> tuple[Any, Question]:
        question = branch.ask(table, least_window=n_labels).with_first(rung.size)
        if rung.far is None or (self.needs_all_labels and n_labels > rung.size):
            reason = (
                f"Nothing was certified for a new id's rows that lie more than {rung.reach} rows "
                "after its latest label. Give the labels between to update."
            )
            return Uncalibrated(reason), question
        return self._of(replace(rung, uses=[rung.far])), question

    def _of(self, rung: Rung) -> Strictest:
        return rung.calibration(self.n_candidates, self.elementary)
