"""Starting the record: the latest periods, as a model fitted before them would have predicted."""

from dataclasses import replace

import numpy as np
from scipy import stats

from ..data.fingerprints import hash_names, mix
from ..tasks.predictions import Predicted, deviations_of
from .history import HistoryRows, Panel
from .labelled import LabelledTable
from .naive import SimpleRule
from .periods import Calendar, check_no_stray_end, whole_unit
from .plan import TablePlan
from .predictors import ForecastingPredictor, RowPredictor
from .record import PeriodRecord, RecordedRows
from .training import TrainedOnTable, train_for_fitted_ids

_USUAL_PERIODS = 24
# The share of the error's variance, common to a period, above which ids count as moving together.
# A model that learned shocks of that size by heart would see its 90% intervals cover only 86%.
_NOTABLE_SHOCKS = 0.1
_FEWEST_FOR_BOUND = 9  # Periods, for a bound at delta = 0.1.
_ROWS_PER_PASS = 2**19


def backtest(
    plan: TablePlan, labelled: LabelledTable, support_size: int
) -> tuple[PeriodRecord, SimpleRule, TrainedOnTable | None]:
    """Train on the earlier periods, and record the predictions for the later ones.

    Return the record, the naive forecast in it, and that model unless the periods were too few.
    """
    order = plan.schema.order
    assert order is not None
    labelled = labelled.in_whole(whole_unit(order, labelled.table, plan.period))
    calendar = Calendar.of(order, labelled.table, plan.period)
    periods = calendar.period_of(labelled.table.times)
    distinct, sizes = np.unique(periods, return_counts=True)
    check_no_stray_end(calendar, distinct, sizes)
    record = PeriodRecord(
        calendar,
        plan.horizon,
        plan.classes is not None,
        usual_size=float(np.median(sizes[-_USUAL_PERIODS:])),
        last_fitted=int(distinct[-1]),
        rows=[{} for _ in range(plan.horizon)],
        has_medians=plan.forecasts and plan.classes is None,
        sets_hold_answer=True,
    )
    last_early = distinct[-1 - _n_periods_to_record(sizes, plan.horizon)]
    is_early = periods <= last_early
    early = labelled.take(np.flatnonzero(is_early))
    n_classes = None if plan.classes is None else len(plan.classes)
    if is_early.all() or np.bincount(early.table.ids.of_row).max() <= plan.least_support:
        bare = early.panel(None, True, plan.seed)
        return record, SimpleRule.best(bare, calendar, n_classes, plan.horizon), None

    # The early rows alone might show a longer period, which would merge later ones.
    trained = train_for_fitted_ids(replace(plan, period=calendar.period), early, support_size)
    panel = labelled.panel(trained.encoder, True, plan.seed)
    series = panel.take(calendar.period_of(panel.rows.times) <= last_early)
    if isinstance(trained.predictor, ForecastingPredictor):
        series = trained.predictor.lines.of_panel(series)
    naive = SimpleRule.best(series, calendar, n_classes, plan.horizon)
    _record_later_periods(record, trained.predictor, naive, panel, last_early)
    return record, naive, trained


def _record_later_periods(
    record: PeriodRecord, predictor: RowPredictor, naive: SimpleRule, panel: Panel, last_early: int
) -> None:
    """Predict the rows after ``last_early`` at every horizon, and add them to the record."""
    calendar = record.calendar
    periods = calendar.period_of(panel.rows.times)
    later = np.flatnonzero(periods > last_early)
    # Further ahead, the first few would be predicted by a model that saw their recent past.
    n_horizons = np.minimum(periods[later] - last_early, record.horizon)
    id_hashes = hash_names(panel.keys)[panel.owners]

    # Rows at many horizons share a history, which is then read once.
    pass_of_row = np.cumsum(n_horizons) // _ROWS_PER_PASS
    # Equal rows share a pass, or the later would be taken for a correction.
    _, firsts, copies = np.unique(
        panel.rows.row_hashes[later] + id_hashes[later], return_index=True, return_inverse=True
    )
    pass_of_row = pass_of_row[firsts][copies]
    errors, periods_of_errors = [], []
    for number in np.unique(pass_of_row):
        counts = n_horizons[pass_of_row == number]
        places = np.repeat(later[pass_of_row == number], counts)
        horizons = 1 + np.arange(len(places)) - np.repeat(np.cumsum(counts) - counts, counts)
        rows = panel.with_history(places, calendar.start_of(periods[places] - horizons + 1))
        predicted = predictor.predict(rows)
        recorded = recorded_rows(
            record,
            predicted,
            naive.predict(predictor.own_rows(rows), calendar),
            panel.rows.take(places),
            id_hashes[places],
            is_known=rows.counts > 0,
        )
        for horizon in np.unique(horizons).tolist():
            is_own = horizons == horizon
            record.add(horizon, periods[places[is_own]], recorded.take(is_own))
        errors.append(_signed_errors(predicted, recorded)[horizons == 1])
        periods_of_errors.append(periods[places[horizons == 1]])
    record.has_shocks = _move_together(np.concatenate(errors), np.concatenate(periods_of_errors))


def _signed_errors(predicted: Predicted, recorded: RecordedRows) -> np.ndarray:
    if predicted.labels is None:
        skews = (predicted.values - predicted.centres) / deviations_of(predicted)
        return (recorded.scores - skews)[:, None]
    return (recorded.classes[:, None] == np.arange(len(predicted.classes))) - predicted.values


def _move_together(errors: np.ndarray, periods: np.ndarray) -> bool:
    """Test whether the periods' mean errors are clearly not zero, and a notable share of all."""
    _, period_of_row, sizes = np.unique(periods, return_inverse=True, return_counts=True)
    n_periods, n_rows = len(sizes), len(errors)
    if n_rows == n_periods:
        return False

    # An analysis of variance, with the periods as groups.
    total = np.sum(errors**2)
    between = np.sum([np.bincount(period_of_row, column) ** 2 / sizes for column in errors.T])
    by_chance = n_periods * (total - between) / (n_rows - n_periods)
    is_clear = between > by_chance * stats.f.isf(0.001, n_periods, n_rows - n_periods)
    return bool(is_clear and between - by_chance > _NOTABLE_SHOCKS * total)


def _n_periods_to_record(sizes: np.ndarray, horizon: int) -> int:
    """Take a third of the periods, or up to half if that allows a bound; at most half the rows."""
    if len(sizes) <= 2:
        return 0
    for_bound = _FEWEST_FOR_BOUND * horizon + horizon - 1
    wanted = max(len(sizes) // 3, min(for_bound, len(sizes) // 2))
    wanted = min(wanted, max(_USUAL_PERIODS + horizon - 1, for_bound))
    affordable = int(np.sum(np.cumsum(sizes[::-1]) <= 0.5 * sizes.sum()))
    return min(wanted, max(1, affordable))


def recorded_rows(
    record: PeriodRecord,
    predicted: Predicted,
    naive: np.ndarray,
    truth: HistoryRows,
    id_hashes: np.ndarray,
    is_known: np.ndarray,
) -> RecordedRows:
    """Return how rows turned out, for the model and for the simple rule's ``naive`` values."""
    y = truth.y
    if predicted.labels is None:
        classes = np.full(len(y), -1, np.int16)
        scores = (y - predicted.centres) / deviations_of(predicted)
        naive_errors = np.abs(naive[:, 0] - y)
    else:
        classes = y.astype(np.int16)
        scores = 1 - record.for_sets(predicted.values)[np.arange(len(y)), classes]
        naive_errors = (naive.argmax(1) != y).astype(np.float64)
    return RecordedRows(
        row_hashes=mix(truth.row_hashes + id_hashes),
        id_hashes=id_hashes,
        classes=classes,
        is_known=is_known,
        weights=truth.weights,
        errors=predicted.errors(y),
        naive_errors=naive_errors,
        scores=scores,
    )
