"""Starting the record: the latest periods, as a model fitted before them would have predicted."""

import math
from dataclasses import replace

import numpy as np

from ..bounds.tracking import fewest_samples, spaced
from .arrivals import Clock
from .history import Panel
from .labelled import LabelledTable
from .naive import SimpleRule
from .periods import Calendar, check_no_stray_end, whole_unit
from .plan import TablePlan
from .predictors import ForecastingPredictor, RowPredictor
from .record import PeriodRecord, holiday_among
from .recorded_rows import RecordedRows
from .training import TrainedOnTable, train_for_fitted_ids

_USUAL_PERIODS = 24
_SAMPLES_FOR_BOUND = fewest_samples(0.05)  # At the default delta.
_SAMPLES_AT_ALL_HORIZONS = 10  # For a bound at delta = 0.1. The reserve supplies any more.
_FEWEST_TO_TRAIN = 2  # Periods.
_ROWS_PER_PASS = 2**19


def backtest(
    plan: TablePlan, labelled: LabelledTable, support_size: int, fills_record: bool = True
) -> tuple[PeriodRecord, SimpleRule, TrainedOnTable | None]:
    """Train on the earlier periods and, with ``fills_record``, record the forecasts of the others.

    Return the record, the naive forecast in it, and that model unless the periods were too few.
    """
    order = plan.schema.order
    assert order is not None
    labelled = labelled.in_whole(whole_unit(order, labelled.table, plan.period))
    calendar = Calendar.of(order, labelled.table, plan.period)
    periods = calendar.period_of(labelled.table.times)
    distinct, sizes = np.unique(periods, return_counts=True)
    check_no_stray_end(calendar, distinct, sizes)
    record = _empty_record(plan, calendar, distinct, sizes)
    # The early rows alone might show a longer period, which would merge later ones.
    plan = replace(plan, period=calendar.period)

    n_early = len(distinct) - _n_periods_to_record(sizes, plan.horizon)
    last_early = distinct[n_early - 1]
    early = labelled.take(np.flatnonzero(periods <= last_early))
    n_classes = None if plan.classes is None else len(plan.classes)
    if n_early == len(distinct) or not _can_train_on(plan, early):
        bare = early.panel(None, True, plan.seed)
        return record, SimpleRule.best(bare, calendar, n_classes, plan.horizon), None

    trained = train_for_fitted_ids(plan, early, support_size)
    panel = labelled.panel(trained.encoder, True, plan.seed)
    series = panel.take(calendar.period_of(panel.rows.times) <= last_early)
    if isinstance(trained.predictor, ForecastingPredictor):
        series = trained.predictor.lines.of_panel(series)
    naive = SimpleRule.best(series, calendar, n_classes, plan.horizon)
    if fills_record:
        _record_latest_periods(record, trained.predictor, naive, panel, last_early)
        _record_older_periods(record, plan, early, naive, support_size)
    return record, naive, trained


def _empty_record(
    plan: TablePlan, calendar: Calendar, periods: np.ndarray, sizes: np.ndarray
) -> PeriodRecord:
    last = int(periods[-1])
    return PeriodRecord(
        calendar,
        plan.horizon,
        plan.classes is not None,
        usual_size=float(np.median(sizes[-_USUAL_PERIODS:])),
        began_after=last,
        last_fitted=last,
        clock=Clock(last, last - 1),
        fitted_clock=Clock(last, last - 1),
        rows=[{} for _ in range(plan.horizon)],
        longest_holiday=holiday_among(periods[sizes.cumsum() > sizes.sum() / 10]),
        has_medians=plan.forecasts and plan.classes is None,
        sets_hold_answer=True,
    )


def _can_train_on(plan: TablePlan, labelled: LabelledTable) -> bool:
    return np.bincount(labelled.table.ids.of_row).max() > plan.least_support


def _n_periods_to_record(sizes: np.ndarray, horizon: int) -> int:
    """Take a third of the periods, or up to half towards a bound; at most half of the rows."""
    if len(sizes) <= _FEWEST_TO_TRAIN:
        return 0
    for_bound = _SAMPLES_AT_ALL_HORIZONS * horizon - 1
    wanted = max(len(sizes) // 3, min(for_bound, len(sizes) // 2))
    wanted = min(wanted, max(_USUAL_PERIODS + horizon - 1, for_bound))
    affordable = int(np.sum(np.cumsum(sizes[::-1]) <= 0.5 * sizes.sum()))
    return min(wanted, max(1, affordable))


def _record_latest_periods(
    record: PeriodRecord, predictor: RowPredictor, naive: SimpleRule, panel: Panel, last_early: int
) -> None:
    """Predict the rows after ``last_early`` at every horizon, and add them to the record."""
    periods = record.calendar.period_of(panel.rows.times)
    later = np.flatnonzero(periods > last_early)
    # Further ahead, the first few would be predicted by a model that saw their recent past.
    n_horizons = np.minimum(periods[later] - last_early, record.horizon)
    # Rows at many horizons share a history, which is then read once.
    pass_of_row = np.cumsum(n_horizons) // _ROWS_PER_PASS
    for number in np.unique(pass_of_row):
        counts = n_horizons[pass_of_row == number]
        places = np.repeat(later[pass_of_row == number], counts)
        horizons = 1 + np.arange(len(places)) - np.repeat(np.cumsum(counts) - counts, counts)
        _record(record, predictor, naive, panel, places, horizons, is_tracked=True)


def _record_older_periods(
    record: PeriodRecord,
    plan: TablePlan,
    early: LabelledTable,
    naive: SimpleRule,
    support_size: int,
) -> None:
    """Go further back with a still earlier model, if that gives a bound at the default delta.

    Its forecasts reach as far as the table has the periods for. They do not overlap, so each row is
    predicted once. That model is the weaker one, so they are only a reserve, and are not tracked.
    """
    periods = record.calendar.period_of(early.table.times)
    distinct = np.unique(periods)
    for horizon in range(record.horizon, 0, -1):
        n_lacking = _SAMPLES_FOR_BOUND - len(spaced(list(record.by_period(horizon)), horizon))
        n_first = len(distinct) - n_lacking * horizon
        if n_first >= _FEWEST_TO_TRAIN:
            break
    if n_lacking <= 0 or n_first < _FEWEST_TO_TRAIN:
        return
    first = early.take(np.flatnonzero(periods <= distinct[n_first - 1]))
    if not _can_train_on(plan, first):
        return

    trained = train_for_fitted_ids(plan, first, support_size)
    record.reserve_until = float(distinct[-1])
    panel = early.panel(trained.encoder, True, plan.seed)
    ranks = distinct.searchsorted(record.calendar.period_of(panel.rows.times)) - n_first
    later = np.flatnonzero(ranks >= 0)
    for places in np.array_split(later, math.ceil(len(later) / _ROWS_PER_PASS)):
        horizons = 1 + ranks[places] % horizon
        _record(record, trained.predictor, naive, panel, places, horizons, is_tracked=False)


def _record(
    record: PeriodRecord,
    predictor: RowPredictor,
    naive: SimpleRule,
    panel: Panel,
    places: np.ndarray,
    horizons: np.ndarray,
    is_tracked: bool,
) -> None:
    """Predict the rows at these places, each at its horizon, and add them to the record."""
    calendar, truth = record.calendar, panel.rows.take(places)
    periods = calendar.period_of(truth.times)
    rows = panel.with_history(places, calendar.start_of(periods - horizons + 1))
    recorded = RecordedRows.of(
        predictor.predict(rows),
        naive.predict(predictor.own_rows(rows), calendar),
        truth,
        id_hashes=panel.id_hashes[places],
        is_known=(rows.counts > 0) & is_tracked,
        arrivals=periods,
        sets_hold_answer=record.sets_hold_answer,
    )
    for horizon in np.unique(horizons).tolist():
        is_own = horizons == horizon
        record.add(horizon, periods[is_own], recorded.take(is_own))
