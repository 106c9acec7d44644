"""The forecaster, in which perceptrons and boosted trees each add a step to a starting value.

These are its *members*. The forecast is the average of the perceptrons' mean and the trees'.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...fitting.plan import TrainingPlan
from ..history import Panel, RowsWithHistory
from ..periods import Calendar
from .examples import Examples, examples_for_known_ids, examples_for_new_ids
from .history_reader import LOG_DEVIATION, N_SPREAD_FEATURES, HistoryReader
from .links import Link, Logit
from .perceptron import Perceptron

_MOST_TREES = 400
_PATIENCE = 20
# One thread gives the same trees on every machine, and does not stall beside a busy core.
_TREE_SETTINGS = {
    "num_leaves": 15,
    "learning_rate": 0.07,
    "feature_fraction": 0.5,
    "max_bin": 63,
    "lambda_l2": 5.0,
    "num_threads": 1,
    "force_col_wise": True,
    "verbosity": -1,
}


@dataclass(frozen=True, eq=False)
class Trees:
    """Boosted trees, which follow sharp rules and heavy tails, kept as LightGBM's text."""

    text: str

    @classmethod
    def fit(cls, examples: Examples, settings: dict[str, Any], n_trees: int = 0) -> "Trees":
        """Train trees on the examples. ``settings`` are LightGBM's parameters.

        Without ``n_trees``, their number is first chosen on the held-out rows. All rows then
        train.
        """
        import lightgbm  # It takes a while, and only tables with an order need it.

        settings = _TREE_SETTINGS | settings
        is_held_out = examples.is_held_out
        data = lightgbm.Dataset(
            examples.features,
            examples.labels,
            weight=examples.weights,
            init_score=examples.starts.ravel("F"),
            params=settings,
        )
        if not n_trees and is_held_out.any() and not is_held_out.all():
            trial = lightgbm.train(
                settings,
                data.subset(np.flatnonzero(~is_held_out).tolist()),
                _MOST_TREES,
                [data.subset(np.flatnonzero(is_held_out).tolist())],
                callbacks=[lightgbm.early_stopping(_PATIENCE, verbose=False)],
            )
            n_trees = trial.best_iteration
        return cls(lightgbm.train(settings, data, max(1, n_trees)).model_to_string())

    @property
    def count(self) -> int:
        """The number of boosting rounds."""
        return self._booster.current_iteration()

    def steps(self, features: np.ndarray) -> np.ndarray:
        """Return the steps (rows, outputs) to add to the starting values."""
        steps = self._booster.predict(features, raw_score=True, num_threads=1)
        return steps.reshape(len(features), -1)

    @cached_property
    def _booster(self) -> Any:
        import lightgbm

        return lightgbm.Booster(model_str=self.text)


_ROWS_PER_PASS = 2**15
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


@dataclass(frozen=True, eq=False)
class Forecaster:
    """A Forecaster predicts a row's target from its features and its id's earlier rows."""

    reader: HistoryReader
    perceptron: Perceptron
    trees: Trees
    # For numbers only. It predicts the log of a large error divided by the process's deviation.
    spread: Trees | None

    @classmethod
    def fit(
        cls,
        panel: Panel,
        link: Link,
        calendar: Calendar,
        training: TrainingPlan,
        device: Any,
        seed: int,
        horizon: int | None,
        time_column: int | None,
        n_trees: int = 0,
    ) -> "Forecaster":
        """Train a forecaster on the labelled rows of a panel.

        With a ``horizon`` it is aimed at later rows of these ids, and with None at other ids.
        ``time_column`` is the position of the time itself among the encoded features. With
        ``n_trees=0``, the number of trees is chosen on held-out rows.
        """
        rng = np.random.default_rng(seed)
        are_staggered = _are_staggered(panel, calendar)
        # An order that starts anew for each id, such as its age, recurs. A date does not.
        if horizon is None and not (calendar.is_dated or are_staggered):
            time_column = None
        reader = HistoryReader.fit(panel, link, calendar, time_column, rng)
        if horizon is None:
            examples = examples_for_new_ids(panel, reader, are_staggered, rng)
        else:
            examples = examples_for_known_ids(panel, reader, horizon, rng)
        # Past the last period trees stay level, while a perceptron would run on with any trend.
        is_ignored = np.zeros(examples.features.shape[1], bool)
        if time_column is not None:
            # The row's own features come last among the examples', so count from the end.
            is_ignored[time_column - panel.rows.features.shape[1]] = True
        if horizon is None:  # Each date's shock, learned by heart, would flatter the certificate.
            examples.features[:, is_ignored] = 0
        settings = {"seed": int(rng.integers(2**31))}
        trees = Trees.fit(examples, link.objective | settings, n_trees)
        perceptron = Perceptron.fit(examples, is_ignored, link, training, device, rng)
        forecaster = cls(reader, perceptron, trees, None)
        if isinstance(link, Logit):
            return forecaster
        sample = rng.permutation(len(examples.labels))[:_ROWS_FOR_SPREAD]
        errors = forecaster._error_examples(examples.take(sample))
        spread = Trees.fit(errors, _SPREAD_SETTINGS | settings, _SPREAD_TREES)
        return cls(reader, perceptron, trees, spread)

    def predict(self, asked_rows: RowsWithHistory) -> tuple[np.ndarray, np.ndarray | None]:
        """Return means or probabilities (rows, outputs) and, for numbers, each row's deviation."""
        means = []
        deviations = []
        for features, starts in self.reader.read_in_chunks(asked_rows, _ROWS_PER_PASS):
            chunk_means = self._means(features, starts)
            means.append(chunk_means)
            if self.spread is not None:
                inputs, of_process = self._spread_inputs(features, chunk_means[:, 0])
                deviations.append(of_process * np.exp(self.spread.steps(inputs)[:, 0]))
        if self.spread is None:
            return np.concatenate(means), None
        return np.concatenate(means), np.concatenate(deviations)

    def _means(self, features: np.ndarray, starts: np.ndarray) -> np.ndarray:
        link = self.reader.link
        by_perceptrons = link.means(starts + self.perceptron.steps(features)).mean(0)
        by_trees = link.means(starts + self.trees.steps(features))
        return (by_perceptrons + by_trees) / 2

    def _spread_inputs(
        self, features: np.ndarray, means: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the spread's features, and the process's deviation in the target's units."""
        link = self.reader.link
        level = link.series(means).round(6)
        inputs = np.column_stack([features[:, :N_SPREAD_FEATURES], level])
        in_series = np.exp(features[:, LOG_DEVIATION].astype(np.float64))
        return inputs, link.spread(means, in_series)

    def _error_examples(self, examples: Examples) -> Examples:
        """Return examples whose labels are the logs of the forecasts' relative errors."""
        means = self._means(examples.features, examples.starts)[:, 0]
        inputs, of_process = self._spread_inputs(examples.features, means)
        errors = np.abs(self.reader.link.targets(examples.labels) - means)
        return examples._replace(
            features=inputs,
            starts=np.zeros_like(examples.starts),
            labels=np.log(errors / of_process + 0.01),
            weights=np.ones(len(errors)),
        )


def _are_staggered(panel: Panel, calendar: Calendar) -> bool:
    """Return whether most ids start after the table does."""
    periods = calendar.period_of(panel.rows.times[panel.ranks == 0])
    return bool(np.mean(periods > periods.min()) > 0.5)
