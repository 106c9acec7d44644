"""Starting the record: the latest periods, as a model fitted before them would have predicted."""

import numpy as np
from scipy import stats

from ..data.fingerprints import hash_names, mix
from ..evidence.record import Entries, Record
from ..forecasting.windows import MovingMean
from ..tables.history import Question, Rows
from ..tables.labelled import LabelledTable
from ..tables.periods import Calendar
from .answering import Answers
from .training import TablePlan, Trained, train_for_known_ids

_USUAL_PERIODS = 24
_NOTABLE_SHOCKS = 0.1  # Of the variance. Learned by heart, it would take 90% intervals to 86%.
_FEWEST_FOR_BOUND = 9  # At delta = 0.1.


def backtest(
    plan: TablePlan, labelled: LabelledTable, support_size: int
) -> tuple[Record, MovingMean, Trained | None]:
    """With the naive forecast, and the model that made the record if there were periods enough."""
    assert plan.schema.order is not None
    calendar = Calendar.of(plan.schema.order, labelled.table, plan.period)
    periods = calendar.period_of(labelled.table.times)
    distinct, sizes = np.unique(periods, return_counts=True)
    _check_no_stray_end(calendar, distinct, sizes)
    record = Record(
        calendar,
        plan.horizon,
        plan.classes is not None,
        usual_size=float(np.median(sizes[-_USUAL_PERIODS:])),
        last_fitted=int(distinct[-1]),
        entries=[{} for _ in range(plan.horizon)],
    )
    n_early = len(distinct) - _n_recorded(sizes, plan.horizon)
    is_early = periods <= distinct[n_early - 1]
    early = labelled.take(np.flatnonzero(is_early))
    n_classes = None if plan.classes is None else len(plan.classes)
    naive = MovingMean.fit(early.panel(None, True, plan.seed), calendar, n_classes)
    if is_early.all() or np.bincount(early.table.ids.of_row).max() <= plan.least_support:
        return record, naive, None
    trained = train_for_known_ids(plan, early, support_size)
    panel = labelled.panel(trained.encoder, True, plan.seed)
    periods = calendar.period_of(panel.rows.times)
    for horizon in range(1, plan.horizon + 1):
        # Further ahead, the first few would be predicted by a model that saw their recent past.
        places = np.flatnonzero(periods >= distinct[n_early - 1] + horizon)
        if len(places):
            question = panel.ask(places, calendar.start_of(periods[places] - horizon + 1))
            owners = hash_names(panel.keys)[panel.owners[places]]
            rows = panel.rows.take(places)
            answers = trained.answerer.answer(question)
            entries = entries_of(answers, naive, record, question, owners, rows)
            if horizon == 1:
                record.has_shocks = _move_together(answers, entries, periods[places])
            record.add(horizon, periods[places], entries)
    return record, naive, trained


def _check_no_stray_end(calendar: Calendar, periods: np.ndarray, sizes: np.ndarray) -> None:
    """The record starts after the last period of `fit`, so a mistyped year would keep it shut."""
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


def _move_together(answers: Answers, entries: Entries, periods: np.ndarray) -> bool:
    """Whether the periods' mean errors are clearly not zero, and a notable share of the whole."""
    errors = entries.scores[:, None]
    if answers.values.shape[1] > 1:
        errors = (entries.classes[:, None] == np.arange(answers.values.shape[1])) - answers.values
    places, sizes = np.unique(periods, return_inverse=True, return_counts=True)[1:]
    between = np.sum([np.bincount(places, column) ** 2 / sizes for column in errors.T])
    total, n_periods, n_rows = np.sum(errors**2), len(sizes), len(errors)
    if n_rows == n_periods:
        return False
    noise = (total - between) / (n_rows - n_periods)
    is_clear = between > noise * n_periods * stats.f.isf(0.001, n_periods, n_rows - n_periods)
    return bool(is_clear and between - noise * n_periods > _NOTABLE_SHOCKS * total)


def _n_recorded(sizes: np.ndarray, horizon: int) -> int:
    """A third of the periods, or up to half if that allows a bound, and at most half the rows."""
    wanted = max(len(sizes) // 3, min(_FEWEST_FOR_BOUND * horizon + horizon - 1, len(sizes) // 2))
    wanted = min(wanted, max(_USUAL_PERIODS, _FEWEST_FOR_BOUND * horizon) + horizon - 1)
    affordable = int(np.sum(np.cumsum(sizes[::-1]) <= 0.5 * sizes.sum()))
    return min(wanted, max(1, affordable)) if len(sizes) > 2 else 0


def entries_of(
    answers: Answers,
    naive: MovingMean,
    record: Record,
    question: Question,
    owners: np.ndarray,
    rows: Rows,
) -> Entries:
    y = rows.y
    if record.are_classes:
        classes = y.astype(np.int16)
        scores = 1 - answers.values[np.arange(len(y)), classes]
    else:
        classes = np.full(len(y), -1, np.int16)
        scales = 1 if answers.deviations is None else np.maximum(answers.deviations, 1e-300)
        scores = (y - answers.values[:, 0]) / scales
    guesses = Answers(naive.predict(question, record.calendar), None)
    return Entries(
        marks=mix(rows.marks + owners),
        owners=owners,
        classes=classes,
        is_known=question.counts > 0,
        weights=rows.weights,
        errors=answers.errors(y, record.are_classes),
        naive_errors=guesses.errors(y, record.are_classes),
        scores=scores,
    )
