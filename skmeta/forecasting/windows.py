"""The latest labelled rows before each row, as padded arrays."""

from dataclasses import dataclass

import numpy as np

from ..tables.history import Panel, Question
from ..tables.periods import Calendar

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
