"""Training a table's model again, while its record of periods goes on."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..data.fingerprints import hash_names, mix
from ..data.labels import class_codes
from ..data.schema import RawTable, Schema
from .fit import fit_table
from .history import HistoryRows
from .labelled import LabelledTable
from .model import TableModel
from .periods import Calendar
from .plan import TablePlan
from .record import ALL_CLASSES, PeriodRecord
from .training import TrainedOnTable, with_deviations_of

_ENOUGH_PERIODS = 24


def check_can_refit(old: TableModel, schema: Schema, estimator: Any) -> None:
    """Refuse settings under which the record would mean something else."""
    changed = {
        "group": schema.id_columns != old.schema.id_columns,
        "order": estimator.order != "auto" and schema.order_column != old.schema.order_column,
    }
    if old.record is not None:
        changed["horizon"] = estimator.horizon != old.record.horizon
        changed["period"] = estimator.period not in ("auto", old.record.calendar.period)
    for name in filter(changed.get, changed):
        raise ValueError(f"refit keeps the record, so {name} must stay as it was. Or call fit.")


def refit_table(
    old: TableModel, plan: TablePlan, raw: RawTable, labelled: LabelledTable, as_old: LabelledTable
) -> TableModel:
    """Return a model that is trained on the table, and has the old one's record.

    ``as_old`` is the same table as the old model reads it. That model does not change.
    """
    if old.record is None:
        return fit_table(plan, raw, labelled)
    old = _after_unseen_rows(old, as_old)
    record = old.period_record()
    plan = replace(plan, period=record.calendar.period)
    new = fit_table(plan, raw, labelled, fills_record=False)
    fresh = new.period_record()

    last = int(record.calendar.period_of(as_old.table.times).max())
    clock = record.clock.after(np.array([last]))
    has_new_ids = any(
        not rows.is_known.all() for p, rows in record.by_period().items() if p > record.began_after
    )
    record = record.copy()
    record.usual_size, record.last_fitted, record.clock = fresh.usual_size, last, clock
    record.fitted_clock = (
        clock if clock.latest == last else record.fitted_clock.after(np.array([last]))
    )
    if not has_new_ids:  # A tracker that has issued thresholds must keep its start.
        record.starting_scores = None
        record.drop_trackers(lambda key: key.of_new_ids)
    eras, naive = [*old.earlier_eras, old.era], old.naive
    if not np.array_equal(old.classes, new.classes):  # type: ignore[arg-type]
        assert old.classes is not None and new.classes is not None
        _renumber_classes(record, class_codes(old.classes, new.classes))
        eras, naive = [], new.naive  # The old ones know the classes by other numbers.

    # The record's scores are in the old deviations, so the new ones go on at that size.
    earlier, trained = (
        TrainedOnTable(model.encoder, model.predictor)
        for model in (old.for_fitted_ids, new.for_fitted_ids)
    )
    predictor = with_deviations_of(earlier, trained, labelled, plan).predictor
    refitted = replace(
        new,
        for_fitted_ids=replace(new.for_fitted_ids, predictor=predictor),
        record=record,
        naive=naive,
        clocks_by_id=old.clocks_by_id | as_old.table.own_clocks(),
        earlier_eras=eras,
    )
    refitted.drop_finished_eras()
    return refitted


def _after_unseen_rows(old: TableModel, labelled: LabelledTable) -> TableModel:
    """Return a copy of the model that `update` has given what the table adds or corrects."""
    old = old.copy()
    _check_is_whole(old, labelled.table.times)
    if not old.is_weighted:  # Its unit of weight says nothing of these.
        labelled = replace(labelled, weights=labelled.weights / labelled.weights.mean())
    record = old.period_record()
    masks = _added_and_corrected(old, labelled)
    masks &= record.calendar.period_of(labelled.table.times) > record.dropped_until
    for is_given, replaces in zip(masks, (False, True), strict=True):
        if is_given.any():
            old = old.updated(labelled.take(np.flatnonzero(is_given)), replaces)
    return old


def _check_is_whole(old: TableModel, times: np.ndarray) -> None:
    """Refuse a table that lacks the latest periods, or most of them.

    The record would then vouch for a model that knows much less than those which made it.
    """
    record = old.period_record()
    calendar, latest = record.calendar, record.fitted_clock.latest
    periods = np.unique(calendar.period_of(times))
    if periods[-1] < latest:
        ends, held = calendar.names(np.array([periods[-1], latest]))
        raise ValueError(
            f"The table ends at {ends}, but the model has labels until {held}. Give refit those "
            "rows too, or call fit to start afresh."
        )
    held_times = [rows.times for rows in old.for_fitted_ids.history.by_key.values()]
    n_held = len(np.unique(calendar.period_of(np.concatenate([times[:0], *held_times]))))
    if len(periods) < (n_needed := min(_ENOUGH_PERIODS, math.ceil(n_held / 2))):
        raise ValueError(
            f"refit trains on this table alone, which needs {n_needed} {calendar.unit}s and has "
            f"{len(periods)}. Give it the earlier rows too. To add new rows only, call update."
        )


def _added_and_corrected(model: TableModel, labelled: LabelledTable) -> np.ndarray:
    """Return masks of the rows that the model has not had, and of those that replace held ones."""
    record, masks = model.period_record(), np.zeros((2, len(labelled.y)), bool)
    recorded = record.rows_of(record.calendar.period_of(labelled.table.times)).items()
    cells = [_cells(rows.id_hashes, np.full(rows.size, period)) for period, rows in recorded]
    on_record = _numbered(np.concatenate([np.zeros(0, np.uint64), *cells]))
    for id_model, positions in model.by_model(labelled.table.ids):
        part, history = labelled.take(positions), id_model.history
        ids, none = part.table.ids, HistoryRows.none(history.width)
        salts = hash_names(ids.keys)
        parts = [history.by_key.get(key, none) for key in ids.keys]
        held_salts = salts.repeat([len(each.y) for each in parts])
        held = _Hashes.of(HistoryRows.join([none, *parts]), held_salts, record.calendar)
        given = _Hashes.of(id_model.bare_rows(part), salts[ids.of_row], record.calendar)

        # Equal rows cannot be paired, so if one of them has lost its target, all are replaced.
        has_gone = ~np.isin(held.with_targets, given.with_targets)
        is_corrected = np.isin(given.of_rows, held.of_rows[has_gone])
        is_kept = is_corrected | np.isin(given.with_targets, held.with_targets)
        # Any other row is new if its id and period have more rows than were held or recorded.
        # Otherwise its features were revised, or an earlier refit left it out.
        order = np.argsort(~is_kept, kind="stable")
        had = np.append(_numbered(held.cells), on_record)
        is_kept[order] |= np.isin(_numbered(given.cells[order]), had)
        masks[:, positions] = ~is_kept, is_corrected
    return masks


class _Hashes(NamedTuple):
    """Hashes of each row with its id."""

    cells: np.ndarray  # Of its period alone.
    of_rows: np.ndarray  # Of its time and features.
    with_targets: np.ndarray  # Of those, its target, and its place among rows that share all that.

    @classmethod
    def of(cls, rows: HistoryRows, id_hashes: np.ndarray, calendar: Calendar) -> "_Hashes":
        return cls(
            _cells(id_hashes, calendar.period_of(rows.times)),
            mix(rows.row_hashes + id_hashes),
            _numbered(mix(rows.labelled_hashes() + id_hashes)),
        )


def _cells(id_hashes: np.ndarray, periods: np.ndarray) -> np.ndarray:
    return mix(id_hashes + mix(periods))


def _numbered(hashes: np.ndarray) -> np.ndarray:
    """Tell equal hashes apart, as the first, the second and so on."""
    return mix(hashes + pd.Series(hashes).groupby(hashes).cumcount().to_numpy(np.uint64))


def _renumber_classes(record: PeriodRecord, places: np.ndarray) -> None:
    """Give each recorded class its place among the new ones."""
    places = np.append(places, -1).astype(np.int16)
    record.drop_trackers(lambda key: key.label != ALL_CLASSES)
    for by_period in record.rows:
        for period, rows in by_period.items():
            by_period[period] = rows._replace(classes=places[rows.classes])
    if (start := record.starting_scores) is not None:
        record.starting_scores = start._replace(classes=places[start.classes])
