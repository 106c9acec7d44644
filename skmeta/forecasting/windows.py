"""Each row's latest labelled rows as a padded window, and the lags and means read from it."""

from dataclasses import dataclass

import numpy as np

from ..tables.history import Panel, Question
from ..tables.periods import Calendar
from .links import Link

_SEASONS = (4, 5, 7, 12, 24, 52)
_FEWEST_PAIRS = 30


@dataclass(frozen=True, eq=False)
class Series:
    """Labelled rows, as a forecast reads them. A last row of zeros serves as padding."""

    values: np.ndarray  # (rows + 1, outputs)
    inputs: np.ndarray  # (rows + 1, features), scaled.
    positions: np.ndarray  # In periods.
    weights: np.ndarray

    @classmethod
    def padded(cls, *arrays: np.ndarray) -> "Series":
        return cls(*(np.concatenate([a, np.zeros((1, *a.shape[1:]), a.dtype)]) for a in arrays))


@dataclass(frozen=True, eq=False)
class Windows:
    """Arrays of shape (rows, window, ...). The latest comes last, and padding first."""

    index: np.ndarray  # Into the series.
    values: np.ndarray
    ages: np.ndarray  # In periods before the row.
    weights: np.ndarray  # 0 for padding.

    @classmethod
    def of(cls, series: Series, question: Question, positions: np.ndarray, size: int) -> "Windows":
        back = np.arange(size, 0, -1)
        is_real = back <= question.counts[:, None]
        index = np.where(is_real, question.ends[:, None] - back, -1)
        ages = np.where(is_real, np.maximum(positions[:, None] - series.positions[index], 0), 0)
        return cls(index, series.values[index], ages, series.weights[index])

    def latest(self, size: int) -> "Windows":
        return Windows(*(array[:, -size:] for array in vars(self).values()))


def find_season(panel: Panel, values: np.ndarray, calendar: Calendar) -> int:
    """The number of periods after which an id's changes repeat most clearly; 0 if they do not."""
    periods = calendar.period_of(panel.rows.times)
    periods -= periods.min()
    span = int(periods.max()) + 2 * max(_SEASONS)
    cells, cell = np.unique(panel.owners * span + periods, return_inverse=True)
    means = np.bincount(cell, values[:, -1]) / np.bincount(cell)
    follows = np.diff(cells) == 1
    cells, changes = cells[1:][follows], np.diff(means)[follows]
    best, strongest = 0, 0.1
    for season in _SEASONS:
        _, later, earlier = np.intersect1d(cells, cells + season, True, return_indices=True)
        if len(later) < _FEWEST_PAIRS or min(changes[later].std(), changes[earlier].std()) == 0:
            continue
        strength = np.corrcoef(changes[later], changes[earlier])[0, 1]
        # A season's multiples repeat too, so a longer one must be clearly better.
        if strength > max(1.2 * strongest if best else strongest, 4 / np.sqrt(len(later))):
            best, strongest = season, strength
    return best


_HALF_LIVES = (1, 3, 10, 1000)  # In periods.
_N_MOMENTS = 3


def moving_weights(windows: Windows, half_life: float) -> np.ndarray:
    since_latest = np.maximum(windows.ages - windows.ages[:, -1:], 0)
    return windows.weights * np.exp2(-since_latest / half_life)


def lag_features(windows: Windows, link: Link, level: np.ndarray, season: int) -> np.ndarray:
    """(rows, features). Values are given as differences from ``level``, so all ids look alike."""
    ages, weights = windows.ages, windows.weights
    # Rows of one time are one moment. The latest is number 0.
    is_new = np.diff(ages[:, ::-1], axis=1, prepend=ages[:, -1:]) != 0
    moments = is_new.cumsum(1)[:, ::-1]
    kinds = [weights * (moments == number) for number in range(_N_MOMENTS)]
    kinds += [moving_weights(windows, half_life) for half_life in _HALF_LIVES]
    if season:
        gap = ages[:, -1:]
        back = season * np.maximum(1, np.ceil(gap / season))
        for age in (back, back + season, back + 2 * season, back - 1, back + gap, back + 1):
            kinds.append(weights * (np.abs(ages - age) < 0.5))
    means = link.averages(np.stack(kinds, axis=1), windows.values)
    return (means - level[:, None]).reshape(len(means), -1)


def spread_features(windows: Windows) -> np.ndarray:
    """How much the series has moved from row to row, lately and over the whole window."""
    changes = np.abs(np.diff(windows.values, axis=1)).mean(2)
    has_pair = windows.weights[:, :-1] > 0
    kinds = [moving_weights(windows, half_life)[:, 1:] * has_pair for half_life in (3, 1000)]
    with np.errstate(invalid="ignore"):
        return np.column_stack([(kind * changes).sum(1) / kind.sum(1) for kind in kinds])


def input_changes(windows: Windows, past: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Each feature's difference from the id's latest row."""
    changes = inputs - past[windows.index[:, -1]]
    return np.where(windows.weights[:, -1:] > 0, changes, np.nan)


MOVING_MEAN_WINDOW = 64
_CANDIDATE_HALF_LIVES = (0.1, 1.0, 3.0, 10.0, 1000.0)  # In periods.
_MOVING_MEAN_VALUES_PER_PASS = 2**20


@dataclass(frozen=True, eq=False)
class MovingMean:
    """Of an id's targets, or of its classes' flags. An id with none gets the mean of all."""

    half_life: float
    overall: np.ndarray  # One number, or each class's share.
    are_classes: bool

    @classmethod
    def fit(cls, panel: Panel, calendar: Calendar, n_classes: int | None) -> "MovingMean":
        """With the half-life that suits these rows best."""
        y = panel.rows.y
        overall = np.array([y.mean()])
        if n_classes is not None:
            overall = np.bincount(y.astype(int), minlength=n_classes) / len(y)
        places = np.arange(len(panel))[:: 1 + len(panel) // 3000]
        periods = calendar.period_of(panel.rows.times[places])
        question = panel.ask(places, calendar.start_of(periods))
        candidates = [
            cls(half_life, overall, n_classes is not None) for half_life in _CANDIDATE_HALF_LIVES
        ]
        truth = candidates[0]._values(y[places])
        return min(candidates, key=lambda c: np.square(c.predict(question, calendar) - truth).sum())

    def predict(self, question: Question, calendar: Calendar) -> np.ndarray:
        past = question.past
        arrays = (
            self._values(past.y),
            past.features[:, :0],
            calendar.position_of(past.times),
            past.weights,
        )
        series = Series.padded(*arrays)
        step = max(1, _MOVING_MEAN_VALUES_PER_PASS // (MOVING_MEAN_WINDOW * len(self.overall)))
        parts = []
        for start in range(0, len(question), step):
            part = question.take(slice(start, start + step))
            size = int(np.clip(part.counts.max(), 1, MOVING_MEAN_WINDOW))
            windows = Windows.of(series, part, calendar.position_of(part.times), size)
            weights = moving_weights(windows, self.half_life)[:, None]
            sums = (weights @ windows.values)[:, 0] + 1e-9 * self.overall
            parts.append(sums / (weights.sum(2) + 1e-9))
        return np.concatenate(parts)

    def _values(self, y: np.ndarray) -> np.ndarray:
        if self.are_classes:
            return (y[:, None] == np.arange(len(self.overall))).astype(np.float32)
        return y[:, None]
