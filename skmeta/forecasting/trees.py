"""Boosted trees, which follow sharp rules and heavy tails. They are kept as LightGBM's text."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .examples import Examples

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
