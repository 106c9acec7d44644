"""The forecaster of classes, in which perceptrons and trees each correct a starting value."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from ..history import RowsWithHistory
from .examples import examples_for
from .history_reader import HistoryReader
from .job import ForecastJob
from .links import Logit
from .perceptron import Perceptron
from .trees import Trees

ROWS_PER_PASS = 2**15
_MOST_EPOCHS = 32


@dataclass(frozen=True, eq=False)
class ClassForecaster:
    """A ClassForecaster gives a row's probabilities from its features and its id's earlier rows."""

    reader: HistoryReader
    perceptron: Perceptron
    trees: Trees

    @classmethod
    def fit(cls, job: ForecastJob, n_classes: int) -> "ClassForecaster":
        """Train a forecaster on a panel whose targets are class numbers."""
        panel, time_column = job.panel, job.passing_time_column
        link = Logit.of(panel.rows.y, n_classes)
        reader = HistoryReader.fit(panel, link, job.calendar, time_column, job.rng)
        examples = examples_for(job)
        features, starts = reader.read(examples.rows)
        labels, weights = (
            panel.rows.y[examples.positions],
            examples.weights / examples.weights.mean(),
        )

        # Past the last period trees stay level, while a perceptron would run on with any trend.
        is_ignored = np.zeros(features.shape[1], bool)
        if time_column is not None:
            # The row's own features come last, so count from the end.
            is_ignored[time_column - panel.rows.features.shape[1]] = True
        if job.horizon is None:  # Each date's shock, if learned, would flatter the certificate.
            features[:, is_ignored] = 0

        trees = Trees.fit(
            features,
            labels,
            link.objective | {"seed": int(job.rng.integers(2**31))},
            weights=weights,
            starts=starts,
            is_held_out=examples.is_held_out,
            n_trees=job.n_trees,
        )
        perceptron = Perceptron.fit(
            job,
            features,
            examples.folds,
            partial(_weighted_losses, link),
            targets=(starts, labels, weights),
            n_outputs=link.n_outputs,
            most_epochs=_MOST_EPOCHS,
            is_ignored=is_ignored,
        )
        return cls(reader, perceptron, trees)

    @property
    def window(self) -> int:
        """The most labelled rows that a prediction uses: the latest."""
        return self.reader.window

    def predict(self, rows: RowsWithHistory) -> np.ndarray:
        """Return probabilities of shape (rows, classes)."""
        chunks = self.reader.read_in_chunks(rows, ROWS_PER_PASS)
        return np.concatenate([self.means(features, starts) for features, starts in chunks])

    def means(self, features: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return the average of the perceptrons' answer and the trees'."""
        link = self.reader.link
        by_perceptrons = link.means(starts + self.perceptron.steps(features)).mean(0)
        by_trees = link.means(starts + self.trees.steps(features))
        return (by_perceptrons + by_trees) / 2


def _weighted_losses(
    link: Logit, steps: Tensor, starts: Tensor, labels: Tensor, weights: Tensor
) -> Tensor:
    return weights * link.losses(starts + steps, labels)
