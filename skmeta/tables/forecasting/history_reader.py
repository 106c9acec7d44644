"""Reading an id's earlier classes into a forecast's features and its starting value."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..history import HistoryRows, Panel, RowsWithHistory
from ..periods import Calendar
from .links import Link
from .process import PROCESS_WINDOW, TimeProcess
from .seasons import find_season
from .windows import (
    PaddedSeries,
    Windows,
    input_changes,
    lag_features,
    moving_weights,
    rows_per_period,
    spread_features,
)

_MOST_INPUTS = 32  # The process takes at most so many features. The members get them all.
_MOST_WINDOW = 256
_TRAINED_WINDOWS = 4000
_VALUES_PER_PASS = 2**15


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
        season = find_season(panel, values[:, -1], calendar)
        step = 1 + len(panel) // 50_000
        columns = _informative_columns(rows.features[::step], values[::step])
        sample = rows.features[::step, columns].astype(np.float64)
        varies = panel.varies_within_ids(rows.features[:, columns]) & (columns != time_column)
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
        last = rng.integers(len(panel), size=_TRAINED_WINDOWS)
        asked_rows = RowsWithHistory(
            rows.features[last],
            rows.times[last],
            rows,
            panel.owners,
            last + 1,
            panel.ranks[last] + 1,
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
        common, by_process, deviation = self.process.predict(
            series, windows.latest(PROCESS_WINDOW), inputs
        )
        # The process is slow to believe a break, and a moving mean with a half-life of 1 is quick.
        by_mean = self.link.averages(moving_weights(windows, 1)[:, None], windows.values)[:, 0]
        level = np.where(np.isnan(by_mean), by_process, (by_process + by_mean) / 2)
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
                by_process - level,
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
    return min(_MOST_WINDOW, round(max(32, 3 * season + 2) * rows_per_period(panel, calendar)))


def _informative_columns(features: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the columns that vary or, if they are many, those most correlated with the series."""
    deviations = features.std(0, dtype=np.float64)
    varying = np.flatnonzero(deviations > 1e-6)
    strengths = np.square(features[:, varying].T @ (values - values.mean(0))).sum(1)
    return np.sort(varying[np.argsort(-strengths / deviations[varying] ** 2)[:_MOST_INPUTS]])
