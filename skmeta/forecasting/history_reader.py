"""Reading an id's earlier rows into a forecast's features, and into examples to train on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..tables.history import Panel, Question, Rows
from ..tables.periods import Calendar
from .links import Link
from .process import PROCESS_WINDOW, Process
from .windows import (
    Series,
    Windows,
    find_season,
    input_changes,
    lag_features,
    moving_weights,
    spread_features,
)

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
        size = min(PROCESS_WINDOW, int(question.counts.max()))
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
        common, adapted, deviation = self.process.predict(
            series, windows.latest(PROCESS_WINDOW), inputs
        )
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


N_FOLDS = 8
_MOST_ROWS = 60_000
_STALE_SHARE = 0.1
_SHORT_HISTORY = 15


class Examples(NamedTuple):
    features: np.ndarray  # NaN where a history is too short.
    starts: np.ndarray  # (rows, outputs): what a member adds its step to.
    labels: np.ndarray
    weights: np.ndarray
    folds: np.ndarray  # Copies of one row share a fold.
    is_held: np.ndarray  # The rows on which the number of trees is chosen.


def for_known_ids(
    panel: Panel, reader: HistoryReader, horizon: int, rng: np.random.Generator
) -> Examples:
    """Each row as it looked up to ``horizon`` periods before, and a few from further back."""
    calendar = reader.calendar
    places = _sample(panel, rng)
    stale = places[rng.random(len(places)) < _STALE_SHARE]
    n_copies = min(horizon, 3, max(1, _MOST_ROWS // len(places)))
    lags = (rng.integers(horizon, size=len(places)) + np.arange(n_copies)[:, None]) % horizon
    lags = np.append(lags, ((6 * horizon + 6) ** rng.random(len(stale))).astype(int))
    places = np.append(np.tile(places, n_copies), stale)
    periods = calendar.period_of(panel.rows.times[places])
    # Within a period, labels may come row by row.
    is_prompt = (lags == 0) & (rng.random(len(lags)) < 0.5)
    cutoffs = np.where(is_prompt, panel.rows.times[places], calendar.start_of(periods - lags))
    folds = rng.integers(N_FOLDS, size=len(panel))[places]
    is_held = periods >= np.quantile(periods, 0.8)
    if is_held.mean() > 0.6:  # Too few periods to spare one.
        is_held = folds >= N_FOLDS - 2
    return _read(
        panel, reader, places, panel.ask(places, cutoffs), _recency(periods), folds, is_held
    )


def for_new_ids(
    panel: Panel, reader: HistoryReader, are_staggered: bool, rng: np.random.Generator
) -> Examples:
    """Each row with all earlier labels, and again with only an id's first few, or none."""
    places = _sample(panel, rng)[:: 1 + 2 * len(panel) // _MOST_ROWS]
    periods = reader.calendar.period_of(panel.rows.times)
    # If ids start at any time, a row without labels is a first row, and those may be special.
    has_labels = rng.random(len(places)) < (0.98 if are_staggered else 0.6)
    short = rng.integers(1, _SHORT_HISTORY, len(places)) * has_labels
    is_cut = short < panel.ranks[places]
    counts = np.append(np.full(len(places), len(panel)), short[is_cut])
    places = np.append(places, places[is_cut])
    folds = rng.permutation(len(panel.keys))[panel.owners[places]] % N_FOLDS
    question = panel.ask(places).with_first(counts)
    emphasis = _recency(periods[places]) if are_staggered else 1.0
    return _read(panel, reader, places, question, emphasis, folds, folds >= N_FOLDS - 2)


def _recency(periods: np.ndarray) -> np.ndarray:
    return np.exp2((periods - periods.max()) / max(1, np.ptp(periods) / 2))


def _sample(panel: Panel, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.permutation(len(panel))[:_MOST_ROWS])


def _read(
    panel: Panel,
    reader: HistoryReader,
    places: np.ndarray,
    question: Question,
    emphasis: np.ndarray | float,
    folds: np.ndarray,
    is_held: np.ndarray,
) -> Examples:
    link = reader.link
    features, starts = reader.read(question)
    weights = emphasis * panel.rows.weights[places] * link.importance(link.means(starts)[:, 0])
    labels = link.labels(panel.rows.y[places])
    return Examples(features, starts, labels, weights / weights.mean(), folds, is_held)
