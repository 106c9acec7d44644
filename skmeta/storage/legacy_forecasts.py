"""The forecaster of numbers that format 3 had, which put all ids on one scale.

It is the forecaster of classes with another link, and trees for the size of its errors.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..tables.forecasting.classes import ROWS_PER_PASS, ClassForecaster
from ..tables.forecasting.history_reader import HistoryReader
from ..tables.forecasting.links import Link
from ..tables.forecasting.numbers import Forecasts, NumberForecaster
from ..tables.forecasting.trees import Trees
from ..tables.history import RowsWithHistory

_LARGEST_LOG = 30.0
_N_SPREAD_FEATURES = 6
_LOG_DEVIATION = 1  # The position of the log of the process's deviation among the features.


@dataclass(frozen=True)
class Identity(Link):
    """The link for plain numbers, which are only standardised."""

    centre: float
    scale: float

    def series(self, y: np.ndarray) -> np.ndarray:
        return (y[:, None] - self.centre) / self.scale

    def start(self, level: np.ndarray) -> np.ndarray:
        return level

    def means(self, latents: np.ndarray) -> np.ndarray:
        return self.centre + self.scale * latents

    def spread(self, means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """Convert deviations of the series into the target's units."""
        return self.scale * deviations


@dataclass(frozen=True)
class Log(Link):
    """The link for counts and amounts."""

    unit: float  # A small amount above zero.
    mean: float

    def series(self, y: np.ndarray) -> np.ndarray:
        return np.log1p(np.maximum(y[:, None], 0) / self.unit)

    def start(self, level: np.ndarray) -> np.ndarray:
        least = 0.1 * min(self.unit, self.mean)
        amounts = self.unit * np.expm1(level.clip(0, _LARGEST_LOG))
        return np.log(np.maximum(amounts, least) / self.mean)

    def means(self, latents: np.ndarray) -> np.ndarray:
        return self.mean * np.exp(np.minimum(latents, _LARGEST_LOG))

    def averages(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.log1p(super().averages(weights, np.expm1(values)))

    def spread(self, means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """Convert deviations of the series, around these means, into the target's units."""
        return (means + self.unit) * deviations


@dataclass(frozen=True, eq=False)
class OneScaleForecaster(NumberForecaster):
    """It gives means and deviations, and no medians."""

    reader: HistoryReader  # type: ignore[assignment]
    is_for_later_periods: bool = False
    are_whole: bool = False

    def predict(self, rows: RowsWithHistory) -> Forecasts:
        assert isinstance(self.spread, Trees)
        link: Any = self.reader.link
        members = ClassForecaster(self.reader, self.perceptron, self.trees)
        means, deviations = [], []
        for features, starts in self.reader.read_in_chunks(rows, ROWS_PER_PASS):
            means.append(members.means(features, starts)[:, 0])
            level = link.series(means[-1]).round(6)
            inputs = np.column_stack([features[:, :_N_SPREAD_FEATURES], level])
            in_series = np.exp(features[:, _LOG_DEVIATION].astype(np.float64))
            of_process = link.spread(means[-1], in_series)
            deviations.append(of_process * np.exp(self.spread.steps(inputs)[:, 0]))
        return Forecasts(np.concatenate(means), None, np.concatenate(deviations))
