"""From a row and its id's earlier rows to the features and the starting value of its forecast."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..tables.history import Panel, Question, Rows
from ..tables.periods import Calendar
from .lags import input_changes, lag_features, moving_weights, spread_features
from .links import Link
from .process import WINDOW, Process
from .windows import Series, Windows, find_season

_MOST_INPUTS = 32  # Of the process. The members get every feature.
_MOST_WINDOW = 256
_TRAINED_WINDOWS = 4000
_VALUES_PER_PASS = 2**15
N_SPREAD_FEATURES = 6
LOG_DEVIATION = 1  # Its place among the features.


@dataclass(frozen=True, eq=False)
class HistoryReader:
    link: Link
    calendar: Calendar
    season: int  # In periods; 0 if there is none.
    window: int  # The most labelled rows that a forecast looks at.
    # The encoded columns that the process takes, with their centres and scales:
    columns: np.ndarray
    centres: np.ndarray
    scales: np.ndarray
    varies: np.ndarray  # Which of those change within ids.
    process: Process

    @classmethod
    def fit(
        cls,
        panel: Panel,
        link: Link,
        calendar: Calendar,
        time_column: int | None,
        rng: np.random.Generator,
    ) -> "HistoryReader":
        """The mean of all ids follows ``time_column`` only along a line."""
        rows = panel.rows
        values = link.series(rows.y)
        season = find_season(panel, values, calendar)
        is_same_id = np.diff(panel.owners) == 0
        is_same_period = is_same_id & (np.diff(calendar.period_of(rows.times)) == 0)
        rows_per_period = len(panel) / (len(panel) - is_same_period.sum())
        window = min(_MOST_WINDOW, round(max(32, 3 * season + 2) * rows_per_period))
        step = 1 + len(panel) // 50_000
        columns = _telling_columns(rows.features[::step], values[::step])
        chosen = rows.features[::step, columns].astype(np.float64)
        varies = np.array([np.diff(rows.features[:, j])[is_same_id].any() for j in columns], bool)
        varies &= columns != time_column
        reader = cls(
            link,
            calendar,
            season,
            window,
            columns,
            chosen.mean(0),
            chosen.std(0),
            varies,
            Process(varies, link.n_outputs, season, rng),
        )
        # A window that ends after a random row.
        chances = link.importance(
            np.bincount(panel.owners, rows.y) / np.maximum(1, np.bincount(panel.owners))
        )[panel.owners]
        last = rng.choice(len(panel), _TRAINED_WINDOWS, p=chances / chances.sum())
        question = Question(
            rows.features[last], rows.times[last], rows, last + 1, panel.ranks[last] + 1
        )
        series = reader._series(rows)
        size = min(WINDOW, int(question.counts.max()))
        windows = Windows.of(series, question, calendar.position_of(question.times), size)
        reader.process.fit(series, windows, int(np.count_nonzero(panel.sizes)), rng)
        return reader

    def read(self, question: Question) -> tuple[np.ndarray, np.ndarray]:
        """The features, of which the first `N_SPREAD_FEATURES` tell the spread, and the starts."""
        return next(self.read_in_parts(question, len(question)))

    def read_in_parts(
        self, question: Question, size: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        series = self._series(question.past)
        step = max(1, _VALUES_PER_PASS // (self.window * self.link.n_outputs))
        for first in range(0, len(question), size):
            part = question.take(slice(first, first + size))
            # Rows with equally long histories go together, so that short ones need little padding.
            order = np.argsort(np.minimum(part.counts, self.window), kind="stable")
            chunks = [part.take(order[i : i + step]) for i in range(0, len(order), step)]
            features, starts = zip(*(self._read(series, chunk) for chunk in chunks), strict=True)
            places = np.argsort(order)
            yield np.concatenate(features)[places], np.concatenate(starts)[places]

    def _read(self, series: Series, question: Question) -> tuple[np.ndarray, np.ndarray]:
        size = int(np.clip(question.counts.max(), 2, self.window))
        windows = Windows.of(series, question, self.calendar.position_of(question.times), size)
        inputs = self._inputs(question.features)
        common, adapted, deviation = self.process.predict(series, windows.latest(WINDOW), inputs)
        # The process is slow to believe a break, and a moving mean is quick to.
        recent = self.link.averages(moving_weights(windows, 1)[:, None], windows.values)[:, 0]
        level = np.where(np.isnan(recent), adapted, (adapted + recent) / 2)
        gaps = np.where(question.counts > 0, windows.ages[:, -1], np.nan)
        features = np.column_stack(
            [
                level[:, -1],
                np.log(deviation),
                np.log1p(np.minimum(question.counts, self.window)),
                np.log1p(gaps),
                spread_features(windows),
                level[:, :-1],
                common - level,
                adapted - level,
                lag_features(windows, self.link, level, self.season),
                input_changes(windows, series.inputs, inputs)[:, self.varies],
                question.features,
            ]
        )
        # Trees split at zero, so rounding must not leave a trace there.
        return features.round(6).astype(np.float32), self.link.start(level)

    def _series(self, rows: Rows) -> Series:
        return Series.padded(
            self.link.series(rows.y),
            self._inputs(rows.features),
            self.calendar.position_of(rows.times),
            rows.weights,
        )

    def _inputs(self, features: np.ndarray) -> np.ndarray:
        scaled = (features[:, self.columns] - self.centres) / self.scales
        return (scaled / np.sqrt(1 + np.square(scaled / 5))).astype(np.float32)


def _telling_columns(features: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Those that vary, or of many such, those that go most with the series."""
    deviations = features.std(0, dtype=np.float64)
    varying = np.flatnonzero(deviations > 1e-6)
    strengths = np.square(features[:, varying].T @ (values - values.mean(0))).sum(1)
    return np.sort(varying[np.argsort(-strengths / deviations[varying] ** 2)[:_MOST_INPUTS]])
