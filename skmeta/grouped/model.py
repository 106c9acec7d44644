"""All that a grouped estimator holds: two answerers, their ids' histories, and the evidence."""

import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..data.fingerprints import hash_names, mix
from ..data.ids import Ids, Spellings
from ..evidence.ladder import Ladder, Sample
from ..evidence.record import Record
from ..forecasting.windows import MOVING_MEAN_WINDOW, MovingMean
from ..tables.columns import RawTable
from ..tables.encoding import TableEncoder
from ..tables.history import History, Panel, Question
from ..tables.labelled import LabelledTable, class_codes
from ..tables.schema import Schema, Table
from .answering import Answerer, Answers
from .backtest import entries_of

# Without an order, a fitted id's rows have the time 0 if they calibrated its sets, and else this.
LATER = 1.0
_ROWS_PER_PASS = 2**18


@dataclass(frozen=True, eq=False)
class Branch:
    """An answerer, with the labelled rows of the ids that it answers."""

    encoder: TableEncoder
    answerer: Answerer
    history: History
    has_trained: bool  # On these ids.

    def ask(
        self,
        table: Table,
        cutoffs: np.ndarray | None = None,
        history: History | None = None,
        least_window: int = 0,
    ) -> Question:
        if cutoffs is None:
            cutoffs = table.times if self.history.is_in_time else np.full(len(table), np.inf)
        features = self.encoder.encode(table, self.has_trained)
        window = max(self.answerer.window, MOVING_MEAN_WINDOW, least_window)
        return (history or self.history).ask(
            table.ids.keys, table.ids.of_row, features, table.times, cutoffs, window
        )


@dataclass(eq=False)
class TableModel:
    schema: Schema
    spellings: Spellings
    classes: np.ndarray | None
    weight_unit: float
    new: Branch  # Trained on a share of the ids, and certified on the others.
    known: Branch  # Trained on all ids of fit, and answers those.
    ladder: Ladder
    further: Sample | None = None  # Without an order: calibrates the fitted ids' sets.
    record: Record | None = None  # With an order.
    naive: MovingMean | None = None
    has_forgotten: bool = False  # An id of fit.
    has_negatives: bool = False  # Among the targets of `update`.
    learning_step: str | None = None  # In front of it in a pipeline, which voids its evidence.
    lock: Any = field(default_factory=threading.RLock, init=False)

    @property
    def has_one_answerer(self) -> bool:
        """As a model of format 2 has."""
        return self.known.answerer is self.new.answerer

    def raw(self, X: Any, owner: str = "the model") -> RawTable:
        return RawTable.of(X).named_as(self.schema.columns, self.schema.has_names, owner)

    def read(self, X: Any, owner: str = "the model") -> Table:
        table = self.schema.read(self.raw(X, owner))
        return replace(table, ids=self.spellings.resolve(table.ids))

    def read_labelled(
        self, X: Any, y: Any, sample_weight: Any, owner: str, takes_new_classes: bool
    ) -> LabelledTable:
        are_classes = self.classes is not None
        labelled = LabelledTable.read(
            self.schema, self.raw(X, owner), X, y, sample_weight, are_classes
        )
        table = replace(labelled.table, ids=self.spellings.resolve(labelled.table.ids))
        targets = labelled.y
        if self.classes is not None:
            targets = class_codes(labelled.y, self.classes)
            is_new = targets < 0
            are_all_new = is_new.all() and len(np.unique(labelled.y)) > 1
            if are_all_new or (is_new.any() and not takes_new_classes):
                raise ValueError(
                    f"The labels {np.unique(labelled.y[is_new])[:10].tolist()} are not among the "
                    f"classes {self.classes[:10].tolist()}. Spell them as at fit; for a new class, "
                    "fit again."
                )
        unit = 1.0 if sample_weight is None else self.weight_unit
        return LabelledTable(
            labelled.positions, table, targets.astype(np.float64), labelled.weights / unit
        )

    def is_known(self, ids: Ids) -> np.ndarray:
        """For each row: whether its id is one of fit."""
        return np.array([key in self.known.history.by_key for key in ids.keys], bool)[ids.of_row]

    def count(self, key: Hashable) -> int:
        return self.known.history.count(key) or self.new.history.count(key)

    def by_branch(self, table: Table) -> Iterator[tuple[Branch, np.ndarray]]:
        """With the positions of its rows, a bounded number at a time."""
        is_known = self.is_known(table.ids)
        for branch, rows in (
            (self.known, np.flatnonzero(is_known)),
            (self.new, np.flatnonzero(~is_known)),
        ):
            rows = rows[np.argsort(table.ids.of_row[rows], kind="stable")]
            for start in range(0, len(rows), _ROWS_PER_PASS):
                yield branch, rows[start : start + _ROWS_PER_PASS]

    def answer(self, table: Table) -> tuple[Answers, np.ndarray]:
        """Each row as of its time, and the number of labelled rows that it had."""
        parts = []
        counts = np.zeros(len(table), np.int64)
        for branch, rows in self.by_branch(table):
            question = branch.ask(table.take(rows))
            parts.append((rows, branch.answerer.answer(question)))
            counts[rows] = question.counts
        return Answers.gather(parts), counts

    def answer_as_new(self, table: Table) -> Answers:
        """As for an id that has no labelled rows."""
        nothing = replace(self.new.history, by_key={})
        return self.new.answerer.answer(self.new.ask(table, history=nothing))

    def update(self, labelled: LabelledTable) -> None:
        """All that can fail comes before the first change."""
        with self.lock:
            table = replace(labelled.table, ids=self.spellings.resolve(labelled.table.ids))
            changes, recorded = self.foreseen(replace(labelled, table=table))
            for branch, grown in changes:
                branch.history.by_key.update(grown.by_key)
            self.spellings.add(table.ids.keys)
            self.has_negatives |= bool((labelled.y < 0).any())
            for horizon, periods, entries in recorded:
                assert self.record is not None
                self.record.add(horizon, periods, entries)

    def foreseen(self, labelled: LabelledTable) -> tuple[list[Any], list[Any]]:
        """What `update` would add to the branches' histories, and to the record."""
        is_known = self.is_known(labelled.table.ids)
        changes, recorded = [], []
        for branch, mask in ((self.known, is_known), (self.new, ~is_known)):
            if mask.any():
                own = labelled.take(np.flatnonzero(mask))
                grown = branch.history.with_rows(self._panel(branch, own))
                changes.append((branch, grown))
                recorded += self._as_predicted(branch, own, grown)
        return changes, recorded

    def share_held(self, labelled: LabelledTable) -> float:
        """Of the rows whose own label trained the model or, without an order, is in its support."""
        rows, ids = labelled.rows(None, False), labelled.table.ids
        branches = (self.known,) if self.schema.order is not None else (self.known, self.new)
        held = [
            mix(branch.history.by_key[key].outcomes() + np.uint64(place))
            for place, key in enumerate(ids.keys)
            for branch in branches
            if key in branch.history.by_key
        ]
        asked = mix(rows.outcomes() + ids.of_row.astype(np.uint64))
        is_held = np.isin(asked, np.concatenate([asked[:0], *held]))
        if self.record is not None:
            is_held &= self.record.calendar.period_of(rows.times) <= self.record.last_fitted
        return float(is_held.mean())

    def _panel(self, branch: Branch, labelled: LabelledTable) -> Panel:
        if branch is self.known and self.further is not None:
            labelled = labelled.with_times(np.full(len(labelled.y), LATER))
        return labelled.panel(branch.encoder, branch.has_trained, branch.history.seed)

    def _as_predicted(self, branch: Branch, labelled: LabelledTable, history: History) -> list[Any]:
        """For each horizon, from the labels that were known that long before a row's period."""
        record = self.record
        if record is None or self.naive is None:
            return []
        periods = record.calendar.period_of(labelled.table.times)
        # The model has trained on earlier periods, so its answers there would flatter it.
        is_new = periods > record.last_fitted
        if not is_new.any():
            return []
        labelled, periods = labelled.take(np.flatnonzero(is_new)), periods[is_new]
        ids, rows = labelled.table.ids, labelled.rows(None, False)
        owners = hash_names(ids.keys)[ids.of_row]
        is_known = np.full(len(periods), branch is self.known)
        found = []
        for horizon in range(1, record.horizon + 1):
            cutoffs = record.calendar.start_of(periods - horizon + 1)
            question = branch.ask(labelled.table, cutoffs, history)
            answers = branch.answerer.answer(question)
            entries = entries_of(answers, self.naive, record, question, owners, rows)
            found.append((horizon, periods, entries._replace(is_known=is_known)))
        return found

    def forget(self, ids: Ids) -> list[Hashable]:
        """Gives those of the ids that were not held."""
        with self.lock:
            keys = set(self.spellings.resolve(ids).keys)
            unknown = sorted((key for key in keys if not self.count(key)), key=str)
            fitted = keys & self.known.history.by_key.keys()
            for branch in (self.known, self.new):
                branch.answerer.forget()
                for key in keys:
                    branch.history.by_key.pop(key, None)
            self.spellings.forget(keys)
            if fitted:
                self.has_forgotten = True
                self.ladder = self.ladder.without(fitted)
                self.further = self.further and self.further.without(fitted)
            if self.record is not None:
                self.record.forget(hash_names(keys))
            return unknown
