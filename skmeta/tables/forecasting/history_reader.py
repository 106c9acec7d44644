"""Reading an id's earlier rows into a forecast's features, and into examples to train on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..history import HistoryRows, Panel, RowsWithHistory
from ..periods import Calendar
from .links import Link
from .process import PROCESS_WINDOW, TimeProcess
from .windows import (
    PaddedSeries,
    Windows,
    find_season,
    input_changes,
    lag_features,
    moving_weights,
    spread_features,
)

_MOST_INPUTS = 32  # The process takes at most so many features. The members get them all.
_MOST_WINDOW = 256
_TRAINED_WINDOWS = 4000
_VALUES_PER_PASS = 2**15
N_SPREAD_FEATURES = 6  # The first so many features tell how large an error may be.
LOG_DEVIATION = 1  # The position of the log of the process's deviation among the features.


@dataclass(frozen=True, eq=False)
class HistoryReader:
    """Turns a row and its id's earlier rows into the features and starting value of a forecast."""

    link: Link
    calendar: Calendar
    season: int  # In periods; 0 if there is none.
    window: int  # The most labelled rows that a forecast looks at.
    # The encoded columns that the process takes, with their centres and scales:
    columns: np.ndarray
    centres: np.ndarray
    scales: np.ndarray
    varies: np.ndarray  # Which of those change within ids.
    process: TimeProcess

    @classmethod
    def fit(
        cls,
        panel: Panel,
        link: Link,
        calendar: Calendar,
        time_column: int | None,
        rng: np.random.Generator,
    ) -> "HistoryReader":
        """Find the season, the window and the process's columns, and train the process.

        The mean that all ids share follows ``time_column`` only along a straight line.
        """
        rows = panel.rows
        values = link.series(rows.y)
        season = find_season(panel, values, calendar)
        step = 1 + len(panel) // 50_000
        columns = _informative_columns(rows.features[::step], values[::step])
        sample = rows.features[::step, columns].astype(np.float64)
        varies = _varies_within_ids(panel, columns) & (columns != time_column)
        reader = cls(
            link=link,
            calendar=calendar,
            season=season,
            window=_window_size(panel, calendar, season),
            columns=columns,
            centres=sample.mean(0),
            scales=sample.std(0),
            varies=varies,
            process=TimeProcess(varies, link.n_outputs, season, rng),
        )
        reader._fit_process(panel, rng)
        return reader

    def _fit_process(self, panel: Panel, rng: np.random.Generator) -> None:
        """Train the process on windows that each end with a random row."""
        rows = panel.rows
        id_means = np.bincount(panel.owners, rows.y) / np.maximum(1, np.bincount(panel.owners))
        chances = self.link.importance(id_means)[panel.owners]
        last = rng.choice(len(panel), _TRAINED_WINDOWS, p=chances / chances.sum())
        asked_rows = RowsWithHistory(
            rows.features[last], rows.times[last], rows, last + 1, panel.ranks[last] + 1
        )
        series = self._series(rows)
        size = min(PROCESS_WINDOW, int(asked_rows.counts.max()))
        windows = Windows.of(series, asked_rows, self.calendar, size)
        self.process.fit(series, windows, int(np.count_nonzero(panel.sizes)), rng)

    def read(self, asked_rows: RowsWithHistory) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' features, and their starting values."""
        return next(self.read_in_chunks(asked_rows, len(asked_rows)))

    def read_in_chunks(
        self, asked_rows: RowsWithHistory, size: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield what `read` returns, for ``size`` rows at a time."""
        series = self._series(asked_rows.past)
        for first in range(0, len(asked_rows), size):
            yield self._read_chunk(series, asked_rows.take(slice(first, first + size)))

    def _read_chunk(
        self, series: PaddedSeries, chunk: RowsWithHistory
    ) -> tuple[np.ndarray, np.ndarray]:
        """Read rows with equally long histories together, so short ones need little padding."""
        rows_per_pass = max(1, _VALUES_PER_PASS // (self.window * self.link.n_outputs))
        order = np.argsort(np.minimum(chunk.counts, self.window), kind="stable")
        passes = [
            self._read_pass(series, chunk.take(order[first : first + rows_per_pass]))
            for first in range(0, len(order), rows_per_pass)
        ]
        features, starts = zip(*passes, strict=True)
        original_order = np.argsort(order)
        return np.concatenate(features)[original_order], np.concatenate(starts)[original_order]

    def _read_pass(
        self, series: PaddedSeries, asked_rows: RowsWithHistory
    ) -> tuple[np.ndarray, np.ndarray]:
        size = int(np.clip(asked_rows.counts.max(), 2, self.window))
        windows = Windows.of(series, asked_rows, self.calendar, size)
        inputs = self._inputs(asked_rows.features)
        common, adapted, deviation = self.process.predict(
            series, windows.latest(PROCESS_WINDOW), inputs
        )
        # The process is slow to believe a break, and a moving mean is quick to.
        recent = self.link.averages(moving_weights(windows, 1)[:, None], windows.values)[:, 0]
        level = np.where(np.isnan(recent), adapted, (adapted + recent) / 2)
        gaps = np.where(asked_rows.counts > 0, windows.ages[:, -1], np.nan)
        features = np.column_stack(
            [
                level[:, -1],
                np.log(deviation),
                np.log1p(np.minimum(asked_rows.counts, self.window)),
                np.log1p(gaps),
                spread_features(windows),
                level[:, :-1],
                common - level,
                adapted - level,
                lag_features(windows, self.link, level, self.season),
                input_changes(windows, series.inputs, inputs)[:, self.varies],
                asked_rows.features,
            ]
        )
        # Trees split at zero, so rounding must not leave a trace there.
        return features.round(6).astype(np.float32), self.link.start(level)

    def _series(self, rows: HistoryRows) -> PaddedSeries:
        return PaddedSeries.of(
            self.link.series(rows.y),
            self._inputs(rows.features),
            self.calendar.position_of(rows.times),
            rows.weights,
        )

    def _inputs(self, features: np.ndarray) -> np.ndarray:
        """Return the process's columns, standardised, with large values softened."""
        scaled = (features[:, self.columns] - self.centres) / self.scales
        return (scaled / np.sqrt(1 + np.square(scaled / 5))).astype(np.float32)


def _window_size(panel: Panel, calendar: Calendar, season: int) -> int:
    """Return how many of an id's rows usually cover three seasons, and at least 32 periods."""
    is_same_id = np.diff(panel.owners) == 0
    is_same_period = is_same_id & (np.diff(calendar.period_of(panel.rows.times)) == 0)
    rows_per_period = len(panel) / (len(panel) - is_same_period.sum())
    return min(_MOST_WINDOW, round(max(32, 3 * season + 2) * rows_per_period))


def _varies_within_ids(panel: Panel, columns: np.ndarray) -> np.ndarray:
    is_same_id = np.diff(panel.owners) == 0
    features = panel.rows.features
    return np.array([np.diff(features[:, column])[is_same_id].any() for column in columns], bool)


def _informative_columns(features: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the columns that vary or, if they are many, those most correlated with the series."""
    deviations = features.std(0, dtype=np.float64)
    varying = np.flatnonzero(deviations > 1e-6)
    strengths = np.square(features[:, varying].T @ (values - values.mean(0))).sum(1)
    return np.sort(varying[np.argsort(-strengths / deviations[varying] ** 2)[:_MOST_INPUTS]])


_N_FOLDS = 8
_MOST_EXAMPLES = 60_000
_STALE_SHARE = 0.1  # This share of the rows is also shown with labels that end long before.
_SHORT_HISTORY = 15  # A history that is cut short keeps fewer labels than this.


class Examples(NamedTuple):
    """The rows that a forecaster's members learn from, each read with some of its history."""

    features: np.ndarray  # NaN where a history is too short.
    starts: np.ndarray  # (rows, outputs): what a member adds its step to.
    labels: np.ndarray
    weights: np.ndarray
    folds: np.ndarray  # Copies of one row share a fold.
    is_held_out: np.ndarray  # The rows on which the number of trees is chosen.

    def take(self, positions: np.ndarray) -> "Examples":
        """Return some of the examples."""
        return Examples(*(column[positions] for column in self))


def examples_for_known_ids(
    panel: Panel, reader: HistoryReader, horizon: int, rng: np.random.Generator
) -> Examples:
    """Show each row as it looked up to ``horizon`` periods before, and a few from further back."""
    calendar = reader.calendar
    sampled = _sample_positions(panel, rng)
    stale = sampled[rng.random(len(sampled)) < _STALE_SHARE]
    # A lag is the number of whole periods before its own whose labels a row does not see.
    n_copies = min(horizon, 3, max(1, _MOST_EXAMPLES // len(sampled)))
    first_lags = rng.integers(horizon, size=len(sampled))
    usual_lags = (first_lags + np.arange(n_copies)[:, None]) % horizon
    stale_lags = ((6 * horizon + 6) ** rng.random(len(stale))).astype(int)
    lags = np.append(usual_lags, stale_lags)
    positions = np.append(np.tile(sampled, n_copies), stale)

    times = panel.rows.times[positions]
    periods = calendar.period_of(times)
    # Within a period, labels may come row by row.
    is_prompt = (lags == 0) & (rng.random(len(lags)) < 0.5)
    cutoffs = np.where(is_prompt, times, calendar.start_of(periods - lags))

    folds = rng.integers(_N_FOLDS, size=len(panel))[positions]
    is_held_out = periods >= np.quantile(periods, 0.8)
    if is_held_out.mean() > 0.6:  # There are too few periods to spare one.
        is_held_out = folds >= _N_FOLDS - 2
    asked_rows = panel.with_history(positions, cutoffs)
    emphasis = _recency_weights(periods)
    return _read_examples(panel, reader, positions, asked_rows, emphasis, folds, is_held_out)


def examples_for_new_ids(
    panel: Panel, reader: HistoryReader, are_staggered: bool, rng: np.random.Generator
) -> Examples:
    """Show each row with all earlier labels, and again with only its id's first few, or none."""
    step = 1 + 2 * len(panel) // _MOST_EXAMPLES
    sampled = _sample_positions(panel, rng)[::step]
    # If ids start at any time, a row without labels is a first row, and those may be special.
    has_labels = rng.random(len(sampled)) < (0.98 if are_staggered else 0.6)
    few_labels = np.where(has_labels, rng.integers(1, _SHORT_HISTORY, len(sampled)), 0)
    is_cut_short = few_labels < panel.ranks[sampled]
    all_labels = np.full(len(sampled), len(panel))
    positions = np.append(sampled, sampled[is_cut_short])
    asked_rows = panel.with_history(positions).with_first(
        np.append(all_labels, few_labels[is_cut_short])
    )

    folds = rng.permutation(len(panel.keys))[panel.owners[positions]] % _N_FOLDS
    is_held_out = folds >= _N_FOLDS - 2
    periods = reader.calendar.period_of(panel.rows.times)[positions]
    emphasis = _recency_weights(periods) if are_staggered else 1.0
    return _read_examples(panel, reader, positions, asked_rows, emphasis, folds, is_held_out)


def _recency_weights(periods: np.ndarray) -> np.ndarray:
    """Return weights that fall from 1 at the latest period to a quarter at the earliest."""
    return np.exp2((periods - periods.max()) / max(1, np.ptp(periods) / 2))


def _sample_positions(panel: Panel, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.permutation(len(panel))[:_MOST_EXAMPLES])


def _read_examples(
    panel: Panel,
    reader: HistoryReader,
    positions: np.ndarray,
    asked_rows: RowsWithHistory,
    emphasis: np.ndarray | float,
    folds: np.ndarray,
    is_held_out: np.ndarray,
) -> Examples:
    link = reader.link
    features, starts = reader.read(asked_rows)
    weights = emphasis * panel.rows.weights[positions] * link.importance(link.means(starts)[:, 0])
    labels = link.labels(panel.rows.y[positions])
    return Examples(features, starts, labels, weights / weights.mean(), folds, is_held_out)
