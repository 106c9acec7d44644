"""Boosted trees, which follow sharp rules and heavy tails. They are kept as LightGBM's text."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from ..tables.history import Panel, Question
from ..tables.periods import Calendar
from .history_reader import (
    LOG_DEVIATION,
    N_SPREAD_FEATURES,
    Examples,
    HistoryReader,
    for_known_ids,
    for_new_ids,
)
from .links import LINKS, Link, Logit
from .perceptron import Members, Perceptron, Training
from .process import Process

_MOST_TREES = 400
_PATIENCE = 20
# One thread gives the same trees on every machine, and does not stall beside a busy core.
_SETTINGS = {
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
    text: str

    @classmethod
    def fit(cls, examples: Examples, settings: dict[str, Any], n_trees: int = 0) -> "Trees":
        """Without ``n_trees``, the count is found on the held rows, and then all rows train."""
        import lightgbm  # It takes a while, and only tables with an order need it.

        settings = _SETTINGS | settings
        is_held = examples.is_held
        data = lightgbm.Dataset(
            examples.features,
            examples.labels,
            weight=examples.weights,
            init_score=examples.starts.ravel("F"),
            params=settings,
        )
        if not n_trees and is_held.any() and not is_held.all():
            trial = lightgbm.train(
                settings,
                data.subset(np.flatnonzero(~is_held).tolist()),
                _MOST_TREES,
                [data.subset(np.flatnonzero(is_held).tolist())],
                callbacks=[lightgbm.early_stopping(_PATIENCE, verbose=False)],
            )
            n_trees = trial.best_iteration
        return cls(lightgbm.train(settings, data, max(1, n_trees)).model_to_string())

    @property
    def count(self) -> int:
        return self._booster.current_iteration()

    def steps(self, features: np.ndarray) -> np.ndarray:
        """(rows, outputs)."""
        steps = self._booster.predict(features, raw_score=True, num_threads=1)
        return steps.reshape(len(features), -1)

    @cached_property
    def _booster(self) -> Any:
        import lightgbm

        return lightgbm.Booster(model_str=self.text)


_ROWS_PER_PASS = 2**15
_ROWS_FOR_SPREAD = 20_000
_SPREAD_TREES = 30
_SPREAD = {
    "objective": "quantile",
    "alpha": 0.85,
    "num_leaves": 8,
    "min_data_in_leaf": 100,
    "learning_rate": 0.2,
    "feature_fraction": 1.0,
}


@dataclass(frozen=True, eq=False)
class Forecaster:
    reader: HistoryReader
    perceptron: Perceptron
    trees: Trees
    spread: Trees | None  # For numbers: the log of a large error, over the process's deviation.

    @classmethod
    def fit(
        cls,
        panel: Panel,
        link: Link,
        calendar: Calendar,
        training: Training,
        seed: int,
        horizon: int | None,
        time_column: int | None,
        n_trees: int = 0,
    ) -> "Forecaster":
        """A ``horizon`` aims it at the later rows of these ids, and None at other ids.

        ``time_column`` is the place of the time itself among the encoded features.
        """
        rng = np.random.default_rng(seed)
        are_staggered = _are_staggered(panel, calendar)
        # An order that starts anew for each id, such as its age, recurs. A date does not.
        if horizon is None and not (calendar.is_dated or are_staggered):
            time_column = None
        reader = HistoryReader.fit(panel, link, calendar, time_column, rng)
        if horizon is None:
            examples = for_new_ids(panel, reader, are_staggered, rng)
        else:
            examples = for_known_ids(panel, reader, horizon, rng)
        # Past the last period trees stay level, while a perceptron would run on with any trend.
        is_ignored = np.zeros(examples.features.shape[1], bool)
        if time_column is not None:
            is_ignored[time_column - panel.rows.features.shape[1]] = True
        if horizon is None:  # Each date's shock, learned by heart, would flatter the certificate.
            examples.features[:, is_ignored] = 0
        settings = {"seed": int(rng.integers(2**31))}
        trees = Trees.fit(examples, link.objective | settings, n_trees)
        perceptron = Perceptron.fit(examples, is_ignored, link, training, rng)
        forecaster = cls(reader, perceptron, trees, None)
        if isinstance(link, Logit):
            return forecaster
        sample = rng.permutation(len(examples.labels))[:_ROWS_FOR_SPREAD]
        errors = forecaster._errors(Examples(*(column[sample] for column in examples)))
        spread = Trees.fit(errors, _SPREAD | settings, _SPREAD_TREES)
        return cls(reader, perceptron, trees, spread)

    def predict(self, question: Question) -> tuple[np.ndarray, np.ndarray | None]:
        """Means or probabilities of shape (rows, outputs) and, for numbers, a scale for errors."""
        means, scales = [], []
        for features, starts in self.reader.read_in_parts(question, _ROWS_PER_PASS):
            means.append(self._means(features, starts))
            if self.spread is not None:
                inputs, usual = self._spread_inputs(features, means[-1][:, 0])
                scales.append(usual * np.exp(self.spread.steps(inputs)[:, 0]))
        return np.concatenate(means), np.concatenate(scales) if scales else None

    def _means(self, features: np.ndarray, starts: np.ndarray) -> np.ndarray:
        means = self.reader.link.means
        smooth = means(starts + self.perceptron.steps(features)).mean(0)
        return (smooth + means(starts + self.trees.steps(features))) / 2

    def _spread_inputs(
        self, features: np.ndarray, means: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        link = self.reader.link
        level = link.series(means).round(6)
        inputs = np.column_stack([features[:, :N_SPREAD_FEATURES], level])
        deviations = np.exp(features[:, LOG_DEVIATION].astype(np.float64))
        return inputs, link.spread(means, deviations)

    def _errors(self, examples: Examples) -> Examples:
        means = self._means(examples.features, examples.starts)[:, 0]
        inputs, usual = self._spread_inputs(examples.features, means)
        errors = np.abs(self.reader.link.targets(examples.labels) - means)
        return examples._replace(
            features=inputs,
            starts=np.zeros_like(examples.starts),
            labels=np.log(errors / usual + 0.01),
            weights=np.ones(len(errors)),
        )

    def to_document(self) -> dict[str, Any]:
        reader = self.reader
        kind = next(name for name, kind in LINKS.items() if type(reader.link) is kind)
        parts = {
            "link": {"kind": kind, **vars(reader.link)},
            "calendar": asdict(reader.calendar),
            "process": _weights(reader.process),
        }
        return {
            "reader": vars(reader) | parts,
            "perceptron": vars(self.perceptron) | {"members": _weights(self.perceptron.members)},
            "trees": self.trees.text,
            "spread": self.spread and self.spread.text,
        }

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Forecaster":
        reader, perceptron = document["reader"], document["perceptron"]
        settings = dict(reader["link"])
        link = LINKS[settings.pop("kind")](**settings)
        rng = np.random.default_rng(0)
        process = Process(reader["varies"], link.n_outputs, reader["season"], rng)
        members = Members(
            len(perceptron["centres"]) + len(perceptron["has_gaps"]), link.n_outputs, rng
        )
        parts = {
            "link": link,
            "calendar": Calendar(**reader["calendar"]),
            "process": _with_weights(process, reader["process"]),
        }
        return cls(
            HistoryReader(**reader | parts),
            Perceptron(**perceptron | {"members": _with_weights(members, perceptron["members"])}),
            Trees(document["trees"]),
            document["spread"] and Trees(document["spread"]),
        )


def _are_staggered(panel: Panel, calendar: Calendar) -> bool:
    """Whether most ids start after the table does."""
    periods = calendar.period_of(panel.rows.times[panel.ranks == 0])
    return bool(np.mean(periods > periods.min()) > 0.5)


def _weights(module: nn.Module) -> dict[str, np.ndarray]:
    return {name: value.numpy().astype(np.float32) for name, value in module.state_dict().items()}


def _with_weights(module: nn.Module, weights: dict[str, np.ndarray]) -> nn.Module:
    module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    return module.double()
