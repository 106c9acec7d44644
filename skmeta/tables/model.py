"""All that a fitted grouped estimator holds: two models, their ids' rows, and the evidence."""

import math
from collections.abc import Hashable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..bounds.certificate import Certificate
from ..data.fingerprints import hash_name, hash_names, mix
from ..data.ids import Ids, Spellings
from ..data.labels import class_codes
from ..data.schema import ClocksById, RawTable, Schema, Table
from ..estimators.step_marks import Marks
from ..evidence.evidence import Evidence, Refusal, required
from ..evidence.of_losses import Question
from ..evidence.thresholds import ThresholdRule
from ..tasks.predictions import Predicted
from .delivery import Delivery
from .eras import Era, origins_of, still_needed
from .labelled import LabelledTable
from .later_new_ids import scales_by_size, starting_scores
from .naive import SimpleRule
from .next_period import next_period_certificate
from .predictors import IdModel
from .record import PeriodRecord, forecast_key
from .recording import Addition, Recorder
from .support_certificates import CertificatesBySupport, IdOutcomes
from .thresholds import Matches, ThresholdChooser
from .tracked import catch_up_trackers

_ROWS_PER_PASS = 2**18


@dataclass(eq=False)
class TableModel:
    """A model for new ids, which is certified, beside one for the ids of the fitted table.

    Once an estimator holds it, it does not change: `updated` and `without` return new ones.
    """

    schema: Schema
    spellings: Spellings
    classes: np.ndarray | None
    weight_unit: float  # The ``sample_weight`` that counts as 1.
    for_new_ids: IdModel  # Trained on a share of the ids, and certified on the others.
    for_fitted_ids: IdModel  # Trained on all ids of fit.
    certificates: CertificatesBySupport
    held_out_rows: IdOutcomes | None = None  # Without an order: they calibrate the fitted ids.
    record: PeriodRecord | None = None  # With an order.
    naive: SimpleRule | None = None  # What the record compares the model with.
    has_forgotten: bool = False  # `forget` has dropped an id that fit trained on.
    has_negatives: bool = False  # `update` had a negative target, so intervals have no floor.
    # The name of an earlier pipeline step that learned from the table, which voids all evidence.
    learning_step: str | None = None
    step_marks: list[Marks] | Refusal | None = None  # Of a pipeline's steps, if they were taken.
    schema_for_new_ids: Schema | None = None  # If the ids that trained for them show other zones.
    clocks_by_id: ClocksById = field(default_factory=dict)  # As the rows of `update` showed them.
    has_repeats: bool | None = None  # Of id, time and features, at fit. None: find that out.
    earlier_eras: list[Era] = field(default_factory=list)  # Oldest first.
    # What a new id's score is divided by on record, for each certified size. It stays as at fit.
    scales_by_size: dict[int, float] = field(default_factory=dict)
    # All models that `update`, `forget` and `refit` make of one fit share this, so that a monitor
    # can follow.
    lineage: object = field(default_factory=object, init=False)
    is_weighted: bool = field(default=False, init=False)  # The fitted ids' rows differ in weight.

    def __post_init__(self) -> None:
        self.spellings.add([*self.for_fitted_ids.history.by_key, *self.for_new_ids.history.by_key])
        weights = [rows.weights for rows in self.for_fitted_ids.history.by_key.values()]
        self.is_weighted = bool(weights and np.ptp(np.concatenate(weights)) > 0)
        if self.has_repeats is None:
            self.has_repeats = self.for_fitted_ids.history.has_repeats()
        if self.record is not None and not self.scales_by_size:
            self.scales_by_size = scales_by_size(self.certificates)
        if self.record is not None and self.record.starting_scores is None:
            self.record.starting_scores = starting_scores(
                self.certificates, self.classes, self.record.sets_hold_answer
            )

    @property
    def era(self) -> Era:
        """The two models that answer now."""
        if self.record is None:
            return Era(-math.inf, self.for_fitted_ids, self.for_new_ids, {})
        last = self.record.last_fitted
        return Era(last, self.for_fitted_ids, self.for_new_ids, self.scales_by_size)

    # Reading the user's tables

    def raw(self, X: Any) -> RawTable:
        """Return a table's columns as they are, under the names that they had in fit."""
        return self.named(RawTable.of(X))

    def named(self, raw: RawTable) -> RawTable:
        """Return the columns under the names that they had in fit."""
        owner = "GroupedRegressor" if self.classes is None else "GroupedClassifier"
        return raw.named_as(self.schema.columns, self.schema.has_names, owner)

    def read(self, X: Any) -> Table:
        """Read a table against the schema."""
        return self.read_raw(self.raw(X))

    def read_raw(self, raw: RawTable) -> Table:
        """Read a table that has the columns of fit."""
        table = self.schema.read(raw, True, self.clocks_by_id)
        return self._as_each_model_reads(table, raw, np.arange(len(raw)))

    def read_labelled(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        takes_new_classes: bool = True,
        may_be_empty: bool = False,
    ) -> LabelledTable:
        """Read the rows that have a target. A class that fit never saw becomes -1."""
        are_classes = self.classes is not None
        raw = self.raw(X)
        labelled = LabelledTable.read(
            self.schema, raw, X, y, sample_weight, are_classes, self.clocks_by_id
        )
        table = self._as_each_model_reads(labelled.table, raw, labelled.positions)
        targets = labelled.y
        if self.classes is not None:
            targets = _checked_codes(labelled.y, self.classes, takes_new_classes)
        if not may_be_empty:
            labelled.check_not_empty()
        unit = 1.0 if sample_weight is None else self.weight_unit
        return LabelledTable(
            labelled.positions, table, targets.astype(np.float64), labelled.weights / unit
        )

    def _as_each_model_reads(self, table: Table, raw: RawTable, positions: np.ndarray) -> Table:
        """Resolve the ids of a table, read from these rows, and put new ids on their own clock."""
        table, schema = self._with_known_spellings(table), self.schema_for_new_ids
        if schema is None:
            return table
        is_new = ~self.is_fitted_id(table.ids)
        needs_time = np.isin(np.arange(len(raw)), positions[is_new])
        as_new = schema.read(raw, needs_time, self.clocks_by_id)
        return table.with_times_of(as_new.take(positions), is_new, schema.names_of("time"))

    def _with_known_spellings(self, table: Table) -> Table:
        return replace(table, ids=self.spellings.resolve(table.ids))

    # Predicting

    def is_fitted_id(self, ids: Ids) -> np.ndarray:
        """Return for each row whether its id is one of the fitted table's."""
        return self.era.is_fitted_id(ids)

    def count(self, key: Hashable) -> int:
        """Return how many labelled rows the model holds of an id."""
        return self.for_fitted_ids.history.count(key) or self.for_new_ids.history.count(key)

    def by_model(self, ids: Ids) -> Iterator[tuple[IdModel, np.ndarray]]:
        """Yield each of the two models that has rows to answer, with the positions of those."""
        return self.era.by_model(ids)

    def _passes(self, table: Table) -> Iterator[tuple[IdModel, np.ndarray]]:
        """Yield what `by_model` does, but sorted by id and a bounded number of rows at a time."""
        for model, positions in self.by_model(table.ids):
            self._note_forecasts(model, table, positions)
            positions = positions[np.argsort(table.ids.of_row[positions], kind="stable")]
            for start in range(0, len(positions), _ROWS_PER_PASS):
                yield model, positions[start : start + _ROWS_PER_PASS]

    def _note_forecasts(self, model: IdModel, table: Table, positions: np.ndarray) -> None:
        """Remember which ids are being forecast, so that labels which still come count as late."""
        if (record := self.record) is None:
            return
        latest = (record.fitted_clock if model.has_trained else record.clock).latest
        ahead = positions[record.calendar.period_of(table.times[positions]) > latest]
        keys = [table.ids.keys[place] for place in np.unique(table.ids.of_row[ahead]).tolist()]
        record.forecast_at.update({forecast_key(key, model.history): latest for key in keys})

    def predict(self, table: Table) -> tuple[Predicted, np.ndarray]:
        """Predict each row as of its time. Also return how many labelled rows each had."""
        parts = []
        counts = np.zeros(len(table), np.int64)
        for model, positions in self._passes(table):
            rows = model.with_history(table.take(positions))
            parts.append((positions, model.predictor.predict(rows)))
            counts[positions] = rows.counts
        return Predicted.gather(parts), counts

    def predict_as_new(self, table: Table) -> Predicted:
        """Predict each row as if its id had no labelled rows."""
        model = self.for_new_ids
        blank = replace(model, history=replace(model.history, by_key={}))
        return model.predictor.predict(blank.with_history(table))

    # What is promised

    @property
    def has_leak(self) -> bool:
        """Whether a step in front of the model learned from the certified data, or mixed it."""
        return bool(self.learning_step) or isinstance(self.step_marks, Refusal)

    def check_no_leak(self) -> None:
        """Raise if the model `has_leak`."""
        required(self.step_marks)
        if self.learning_step:
            raise ValueError(
                f"The step {self.learning_step} learned from the certified data, which voids every "
                "guarantee. Leave it out, as this model scales and encodes for itself; or fit it "
                "on other rows and wrap it in sklearn.frozen.FrozenEstimator."
            )

    def period_record(self) -> PeriodRecord:
        """Return the record of periods, or raise why there is none."""
        if self.record is None:
            raise ValueError(
                "This model keeps no record of periods. Fit it with order= naming a column of time."
            )
        return self.record

    def evidence(self, support_size: int | None, question: Question) -> Evidence:
        """Return the evidence about a new id, or raise why there is none."""
        self.check_no_leak()
        return self.certificates.evidence(
            support_size, self.classes, question, self.schema.order is not None
        )

    def next_period_certificate(
        self, delta: float, horizon: int, loss: Any, n_candidates: int
    ) -> Certificate:
        """Bound the mean loss of a coming period."""
        self.check_no_leak()
        record = self.period_record()
        assert self.naive is not None
        return next_period_certificate(record, delta, horizon, loss, n_candidates, self.naive.name)

    def apply_thresholds(
        self, table: Table, rule: ThresholdRule, n_candidates: int, elementary: bool, abstains: bool
    ) -> np.ndarray:
        """Give the rule each row's prediction with the thresholds that hold for that row."""
        self.check_no_leak()
        all_positions, results = [], []
        for model, positions in self._passes(table):
            own = table.take(positions)
            chooser = ThresholdChooser(
                model,
                model.with_history(own),
                own.ids,
                record=self.record,
                held_out_rows=self.held_out_rows,
                certificates=self.certificates,
                scales_by_size=self.scales_by_size,
                n_candidates=n_candidates,
                elementary=elementary,
                abstains=abstains,
            )
            for places, thresholds in self._matches(chooser):
                all_positions.append(positions[places])
                results.append(rule(thresholds, chooser.predictions_to_cut(places, thresholds)))
        return np.concatenate(results)[np.argsort(np.concatenate(all_positions))]

    def _matches(self, chooser: ThresholdChooser) -> Matches:
        return chooser.for_fitted_ids() if chooser.model.has_trained else chooser.for_new_ids()

    def has_learned_from(self, labelled: LabelledTable) -> bool:
        """Return whether the model holds too many of these rows to be judged on them."""
        # Without an order, the rows of a discrete table also repeat by chance.
        return self.share_already_held(labelled) > (0.999 if self.schema.order is None else 0.02)

    def share_already_held(self, labelled: LabelledTable) -> float:
        """Return the share of rows whose own label trained the model, or is in their support."""
        rows, ids = self.for_fitted_ids.bare_rows(labelled), labelled.table.ids
        histories = [self.for_fitted_ids.history]
        if self.schema.order is None:  # With an order, no row is predicted from its own label.
            histories.append(self.for_new_ids.history)
        held = [np.zeros(0, np.uint64)]
        for history in histories:
            for place, key in enumerate(ids.keys):
                if key in history.by_key:
                    held.append(mix(history.by_key[key].labelled_hashes() + np.uint64(place)))

        given = mix(rows.labelled_hashes() + ids.of_row.astype(np.uint64))
        is_held = np.isin(given, np.concatenate(held))
        if self.record is not None:
            periods = self.record.calendar.period_of(rows.times)
            is_held |= self.is_fitted_id(ids) & (periods <= self.record.dropped_until)
            is_held &= periods <= self.record.last_fitted
        return float(is_held.mean())

    # Changing

    def copy(self) -> "TableModel":
        """Return a model that can be changed without this one. Their arrays are shared."""
        twin, era = copy(self), self.era.copy()
        twin.for_fitted_ids, twin.for_new_ids = era.for_fitted_ids, era.for_new_ids
        twin.earlier_eras = [each.copy() for each in self.earlier_eras]
        twin.spellings, twin.clocks_by_id = self.spellings.copy(), dict(self.clocks_by_id)
        twin.record = self.record and self.record.copy()
        return twin

    def detached(self) -> "TableModel":
        """Return a copy for trials, whose predictions do not count as forecasts of this model."""
        twin = self.copy()
        if twin.record is not None:
            twin.record.forecast_at = dict(twin.record.forecast_at)
        return twin

    def updated(self, labelled: LabelledTable, replaces: bool | None = None) -> "TableModel":
        """Return the model that has these labelled rows too."""
        new = self.copy()
        labelled = replace(labelled, table=new._with_known_spellings(labelled.table))
        replaces = new.takes_repeats_as_corrections if replaces is None else replaces
        deliveries = new._deliveries(labelled, replaces)
        if new.record is not None:
            new._recorder().change(deliveries, replaces).apply_to(new.record)
        for delivery in deliveries:
            delivery.apply()
        new.spellings.add(labelled.table.ids.keys)
        new.clocks_by_id.update(labelled.table.own_clocks())
        new.has_negatives |= bool((labelled.y < 0).any())
        new.drop_finished_eras()
        new._drop_old_periods()
        return new

    def _drop_old_periods(self) -> None:
        """Keep of a long record its latest periods, and the labels that their forecasts read."""
        record = self.record
        if record is None or self.naive is None or not record.is_full:
            return
        catch_up_trackers(record)
        record.drop_old_periods()
        (time,) = record.calendar.start_of(np.array([record.dropped_until - record.horizon], int))
        for era in (*self.earlier_eras, self.era):
            era.drop_rows(time, max(self.naive.window, *self.certificates.sizes))

    def drop_finished_eras(self) -> None:
        """Keep only the earlier models whose forecasts may still get their targets."""
        if self.earlier_eras:
            record = self.period_record()
            delay = max(1, record.longest_delay)  # The last period's may always be corrected.
            first = record.fitted_clock.latest - record.horizon - delay
            self.earlier_eras = still_needed(self.earlier_eras, self.era, first)

    @property
    def takes_repeats_as_corrections(self) -> bool:
        """Whether a row with the id, time and features of an earlier one replaces it by default."""
        return self.schema.order is not None and not self.has_repeats

    def as_due(self, labelled: LabelledTable) -> list[Addition]:
        """Score the rows as they were answered one period before, and change nothing."""
        record, recorder = self.period_record(), self._recorder()
        return [
            addition
            for each in self._deliveries(labelled, self.takes_repeats_as_corrections)
            for addition in recorder.as_due(each, each.panel, record.clock, record.late_labels, 1)
        ]

    def _deliveries(self, labelled: LabelledTable, replaces: bool) -> list[Delivery]:
        if self.record is not None:
            self.record.check_no_stray_rows(labelled.table.times)
        deliveries, eras = [], [*self.earlier_eras, self.era]
        for era, origins in zip(eras, origins_of(eras), strict=True):
            for model, positions in era.by_model(labelled.table.ids):
                is_extra = model.has_trained and self.held_out_rows is not None
                rows, seed = labelled.take(positions), model.history.seed
                panel = rows.panel(model.encoder, model.has_trained, seed, is_extra)
                deliveries.append(Delivery.of(era, origins, model, panel, replaces))
                if era is eras[-1]:
                    model.warn_if_blank(panel.rows.features)
        return deliveries

    def _recorder(self) -> Recorder:
        assert self.naive is not None
        return Recorder(self.period_record(), self.naive)

    def without(self, keys: set[Hashable]) -> "TableModel":
        """Return the model without these ids' names, rows and targets."""
        new = self.copy()
        for era in (*new.earlier_eras, new.era):
            era.forget(keys)
        new.spellings.forget(keys)
        for key in keys:
            new.clocks_by_id.pop(hash_name(key), None)
        if new.record is not None:
            new.record.forget(hash_names(keys))

        if fitted := keys & self.for_fitted_ids.history.by_key.keys():
            new.has_forgotten = True
            new.certificates = self.certificates.without(fitted)
            new.held_out_rows = self.held_out_rows and self.held_out_rows.without(fitted)
        return new


def _checked_codes(y: np.ndarray, classes: np.ndarray, takes_new_classes: bool) -> np.ndarray:
    """Return each label's place among the classes. Labels that are all new are always refused."""
    codes = class_codes(y, classes)
    is_new = codes < 0
    are_all_new = is_new.all() and len(np.unique(y)) > 1
    if are_all_new or (is_new.any() and not takes_new_classes):
        raise ValueError(
            f"The labels {np.unique(y[is_new])[:10].tolist()} are not among the classes "
            f"{classes[:10].tolist()}. Spell them as at fit; for a new class, call refit."
        )
    return codes
