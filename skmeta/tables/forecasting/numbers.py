"""The forecaster of numbers, which adds a learned step, in own units, to each smoothed series."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn.functional import huber_loss

from ..history import Panel, RowsWithHistory
from .examples import examples_for
from .job import ForecastJob
from .perceptron import Perceptron
from .series import N_SPREAD_FEATURES
from .series_reader import Reading, SeriesReader
from .trees import Trees
from .units import LONG_HISTORY, Units, levels_and_changes

_FARTHEST = 20.0  # In units. One wild target could outweigh all other rows.
_SKEW = 0.3  # The perceptrons give a step, and this times a difference of mean and median.
_WEIGHT_POWER = 0.75  # Large series count more for a total, but must not silence the others.
_COMMON_SHOCK = 3.0  # In usual steps.
_MOST_EPOCHS = 16
_ROWS_FOR_SPREAD = 20_000
_SPREAD_TREES = 30
_SPREAD_SETTINGS = {
    "objective": "quantile",
    "alpha": 0.85,
    "num_leaves": 8,
    "min_data_in_leaf": 100,
    "learning_rate": 0.2,
    "feature_fraction": 1.0,
}


class Forecasts(NamedTuple):
    """Each row's mean and median, and the size of a large error."""

    means: np.ndarray
    medians: np.ndarray | None
    deviations: np.ndarray


@dataclass(frozen=True, eq=False)
class NumberForecaster:
    """A NumberForecaster predicts a row's number from its features and its id's earlier rows."""

    reader: SeriesReader
    perceptron: Perceptron  # It learns the mean and the median.
    trees: Trees  # They learn the mean.
    is_for_later_periods: bool
    are_whole: bool  # The targets were whole numbers, and so are their medians.
    spread: Trees | None = None  # It predicts the log of a large error over the noise.
    deviation_scale: float = 1.0

    @classmethod
    def fit(cls, job: ForecastJob, units: Units) -> "NumberForecaster":
        """Train a forecaster on a panel of numbers."""
        reader = SeriesReader.fit(job, units)
        examples = examples_for(job)
        reading = reader.read(examples.rows)
        y = job.panel.rows.y[examples.positions]
        steps = (y - reading.starts) / reading.units

        weights = examples.weights * np.maximum(reading.chances_of_going_on, 0.01)
        weights *= _weights_against_giants(reading, job.panel, examples.positions)
        if job.horizon is not None:
            weights *= np.where(reading.has_labels, 1, 0.1)  # These ids will have labels.
            weights *= _weights_against_shocks(steps, job.periods[examples.positions])
        of_medians, of_means = (
            each / each.mean() for each in (weights, weights * _size_weights(reading))
        )

        settings = {"seed": int(job.rng.integers(2**31))}
        capped = steps.clip(-_FARTHEST, _FARTHEST)
        trees = Trees.fit(
            reading.features,
            capped,
            settings,
            weights=of_means,
            is_held_out=examples.is_held_out,
            n_trees=job.n_trees,
        )
        # Each loss is then about 1 at the start.
        weights_by_loss = (
            of_means / (np.mean(of_means * capped**2) + 1e-6),
            of_medians / (np.mean(of_medians * np.abs(capped)) + 1e-3),
        )
        perceptron = Perceptron.fit(
            job,
            reading.features,
            examples.folds,
            _weighted_losses,
            targets=(steps.clip(-1e4, 1e4), *weights_by_loss),
            n_outputs=2,
            most_epochs=_MOST_EPOCHS,
        )
        forecaster = cls(
            reader, perceptron, trees, job.horizon is not None, bool(np.all(y == y.round()))
        )

        sample = job.rng.permutation(len(y))[:_ROWS_FOR_SPREAD]
        reading = Reading(*(column[sample] for column in reading))
        errors = np.abs(y[sample] - forecaster._means_and_medians(reading)[0]) / reading.noise
        spread = Trees.fit(
            _spread_features(reading),
            np.log(errors + 0.01),
            _SPREAD_SETTINGS | settings,
            n_trees=_SPREAD_TREES,
        )
        return replace(forecaster, spread=spread)

    @property
    def window(self) -> int:
        """The most labelled rows that a prediction uses: the latest."""
        return self.reader.window

    def predict(self, rows: RowsWithHistory) -> Forecasts:
        """Forecast the rows."""
        assert self.spread is not None
        means, medians, deviations = np.empty((3, len(rows)))
        for places, reading in self.reader.read_in_chunks(rows):
            means[places], medians[places] = self._means_and_medians(reading)
            logs = self.spread.steps(_spread_features(reading))[:, 0]
            deviations[places] = self.deviation_scale * reading.noise * np.exp(logs)
        return Forecasts(means, medians.round() if self.are_whole else medians, deviations)

    def _means_and_medians(self, reading: Reading) -> np.ndarray:
        outputs = self.perceptron.steps(reading.features).mean(0)
        by_perceptrons, median_steps = _mean_and_median(outputs)
        mean_steps = (by_perceptrons + self.trees.steps(reading.features)[:, 0]) / 2
        if self.is_for_later_periods:
            # The ids shared a few periods' luck, which the steps learned and which will not recur.
            # The further ahead, the fewer those periods. A short history has nothing better.
            trust = np.maximum(0.8 * reading.gaps**-0.2, 0.5)
            mean_steps *= 1 - np.interp(reading.n_nonzero, [6, 14], [0, 1]) * (1 - trust)
        steps = np.array([mean_steps, mean_steps + median_steps - by_perceptrons])
        values = np.maximum(reading.starts + reading.units * steps, reading.floors)
        chances = reading.chances_of_going_on
        return values * [chances, chances >= 0.5]


def _mean_and_median(outputs: Any) -> tuple[Any, Any]:
    step, skew = outputs[..., 0], _SKEW * outputs[..., 1]
    return step + skew, step - skew


def _weighted_losses(
    outputs: Tensor, steps: Tensor, of_means: Tensor, of_medians: Tensor
) -> Tensor:
    means, medians = _mean_and_median(outputs)
    squares = huber_loss(means, steps, reduction="none", delta=_FARTHEST)
    return of_means * squares + of_medians * (medians - steps).abs()


def _size_weights(reading: Reading) -> np.ndarray:
    """Return weights that grow with each series' unit, up to that of the largest few."""
    sizes = reading.units / np.sqrt(reading.gaps)
    return np.minimum(sizes / np.quantile(sizes, 0.93), 1) ** _WEIGHT_POWER


def _weights_against_giants(reading: Reading, panel: Panel, positions: np.ndarray) -> np.ndarray:
    """Return low weights for a short history whose borrowed unit is far too small for its id."""
    excess = levels_and_changes(panel)[1][panel.owners[positions]] / (_FARTHEST * reading.units)
    return 1 / np.maximum(excess * (reading.n_nonzero < LONG_HISTORY), 1) ** 2


def _weights_against_shocks(steps: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return low weights for a period in which most ids jumped, as when all shops had to close."""
    shocks = pd.Series(steps).groupby(periods).transform("median").abs().to_numpy()
    limit = _COMMON_SHOCK * np.quantile(np.abs(steps), 0.75) + 1e-9
    return 1 / np.maximum(shocks / limit, 1) ** 4


def _spread_features(reading: Reading) -> np.ndarray:
    return reading.features[:, : 1 + N_SPREAD_FEATURES]
