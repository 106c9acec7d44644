"""Starting the record: the latest periods, as a model fitted before them would have predicted."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from ..data.fingerprints import hash_names, mix
from ..tasks.predictions import Predicted
from .forecasting.windows import MOVING_MEAN_WINDOW, PaddedSeries, Windows, moving_weights
from .history import HistoryRows, Panel, RowsWithHistory
from .labelled import LabelledTable
from .periods import Calendar
from .plan import TablePlan
from .record import PeriodRecord, RecordedRows
from .training import TrainedOnTable, train_for_fitted_ids

_USUAL_PERIODS = 24
# The share of the error's variance, common to a period, above which ids count as moving together.
# A model that learned shocks of that size by heart would see its 90% intervals cover only 86%.
_NOTABLE_SHOCKS = 0.1
_FEWEST_FOR_BOUND = 9  # Periods, for a bound at delta = 0.1.
_CANDIDATE_HALF_LIVES = (0.1, 1.0, 3.0, 10.0, 1000.0)  # In periods.
_MOVING_MEAN_VALUES_PER_PASS = 2**20


@dataclass(frozen=True, eq=False)
class MovingMean:
    """The forecast that needs no model, and that a backtest is read against.

    It is a moving mean of an id's targets, or of its classes' flags. An id that has no labelled
    row gets the mean of all ids.
    """

    half_life: float
    overall: np.ndarray  # One number, or each class's share.
    are_classes: bool

    @classmethod
    def fit(cls, panel: Panel, calendar: Calendar, n_classes: int | None) -> "MovingMean":
        """Return the moving mean whose half-life suits these rows best."""
        y = panel.rows.y
        overall = np.array([y.mean()])
        if n_classes is not None:
            overall = np.bincount(y.astype(int), minlength=n_classes) / len(y)
        positions = np.arange(len(panel))[:: 1 + len(panel) // 3000]
        periods = calendar.period_of(panel.rows.times[positions])
        asked_rows = panel.with_history(positions, calendar.start_of(periods))
        candidates = [
            cls(half_life, overall, n_classes is not None) for half_life in _CANDIDATE_HALF_LIVES
        ]
        truth = candidates[0]._values(y[positions])
        errors = [np.square(c.predict(asked_rows, calendar) - truth).sum() for c in candidates]
        return candidates[errors.index(min(errors))]

    def predict(self, asked_rows: RowsWithHistory, calendar: Calendar) -> np.ndarray:
        """Return each row's moving mean, with one column for a number, or one for each class."""
        past = asked_rows.past
        no_inputs = past.features[:, :0]
        series = PaddedSeries.of(
            self._values(past.y), no_inputs, calendar.position_of(past.times), past.weights
        )
        step = max(1, _MOVING_MEAN_VALUES_PER_PASS // (MOVING_MEAN_WINDOW * len(self.overall)))
        means = []
        for start in range(0, len(asked_rows), step):
            chunk = asked_rows.take(slice(start, start + step))
            size = int(np.clip(chunk.counts.max(), 1, MOVING_MEAN_WINDOW))
            windows = Windows.of(series, chunk, calendar, size)
            weights = moving_weights(windows, self.half_life)[:, None]
            # The overall mean's tiny weight counts only where a window is empty.
            sums = (weights @ windows.values)[:, 0] + 1e-9 * self.overall
            means.append(sums / (weights.sum(2) + 1e-9))
        return np.concatenate(means)

    def _values(self, y: np.ndarray) -> np.ndarray:
        if self.are_classes:
            return (y[:, None] == np.arange(len(self.overall))).astype(np.float32)
        return y[:, None]


def backtest(
    plan: TablePlan, labelled: LabelledTable, support_size: int
) -> tuple[PeriodRecord, MovingMean, TrainedOnTable | None]:
    """Train on the earlier periods, and record the predictions for the later ones.

    Return the record, the naive forecast in it, and that model unless the periods were too few.
    """
    assert plan.schema.order is not None
    calendar = Calendar.of(plan.schema.order, labelled.table, plan.period)
    periods = calendar.period_of(labelled.table.times)
    distinct, sizes = np.unique(periods, return_counts=True)
    _check_no_stray_end(calendar, distinct, sizes)
    record = PeriodRecord(
        calendar,
        plan.horizon,
        plan.classes is not None,
        usual_size=float(np.median(sizes[-_USUAL_PERIODS:])),
        last_fitted=int(distinct[-1]),
        rows=[{} for _ in range(plan.horizon)],
    )
    last_early = distinct[-1 - _n_periods_to_record(sizes, plan.horizon)]
    is_early = periods <= last_early
    early = labelled.take(np.flatnonzero(is_early))
    n_classes = None if plan.classes is None else len(plan.classes)
    naive = MovingMean.fit(early.panel(None, True, plan.seed), calendar, n_classes)
    if is_early.all() or np.bincount(early.table.ids.of_row).max() <= plan.least_support:
        return record, naive, None
    trained = train_for_fitted_ids(plan, early, support_size)
    panel = labelled.panel(trained.encoder, True, plan.seed)
    periods = calendar.period_of(panel.rows.times)
    for horizon in range(1, plan.horizon + 1):
        # Further ahead, the first few would be predicted by a model that saw their recent past.
        places = np.flatnonzero(periods >= last_early + horizon)
        if len(places) == 0:
            continue
        rows = panel.with_history(places, calendar.start_of(periods[places] - horizon + 1))
        predicted = trained.predictor.predict(rows)
        recorded = recorded_rows(
            predicted,
            naive.predict(rows, calendar),
            panel.rows.take(places),
            id_hashes=hash_names(panel.keys)[panel.owners[places]],
            is_known=rows.counts > 0,
        )
        if horizon == 1:
            record.has_shocks = _move_together(predicted, recorded, periods[places])
        record.add(horizon, periods[places], recorded)
    return record, naive, trained


def _check_no_stray_end(calendar: Calendar, periods: np.ndarray, sizes: np.ndarray) -> None:
    """Refuse a few rows far past the others: the record would wait for their period to end."""
    gaps = np.diff(periods)
    if len(gaps) < 3:
        return
    widest = int(gaps.argmax())
    n_stray = sizes[widest + 1 :].sum()
    if gaps[widest] > 5 * np.sort(gaps)[-2] and n_stray < np.median(sizes[: widest + 1]) / 2:
        last, stray = calendar.names(periods[widest : widest + 2])
        raise ValueError(
            f"The table runs until {last}, and after a long gap has {n_stray} more rows from "
            f"{stray}. Mend their time, or leave them out of fit."
        )


def _move_together(predicted: Predicted, recorded: RecordedRows, periods: np.ndarray) -> bool:
    """Test whether the periods' mean errors are clearly not zero, and a notable share of all."""
    errors = recorded.scores[:, None]
    if predicted.labels is not None:
        errors = (recorded.classes[:, None] == np.arange(len(predicted.classes))) - predicted.values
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
    predicted: Predicted,
    naive: np.ndarray,
    truth: HistoryRows,
    id_hashes: np.ndarray,
    is_known: np.ndarray,
) -> RecordedRows:
    """Return how rows turned out, for the model and for the moving mean's ``naive`` values."""
    y = truth.y
    if predicted.labels is None:
        classes = np.full(len(y), -1, np.int16)
        deviations = predicted.deviations
        scores = (y - predicted.values) / (
            1 if deviations is None else np.maximum(deviations, 1e-300)
        )
        naive_errors = np.abs(naive[:, 0] - y)
    else:
        classes = y.astype(np.int16)
        scores = 1 - predicted.values[np.arange(len(y)), classes]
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
