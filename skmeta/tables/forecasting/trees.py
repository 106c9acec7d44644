"""Boosted trees, kept as LightGBM's text."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._sharing import cached_property
from .tree_text import Forest

_MOST_TREES = 400
_PATIENCE = 20
# One thread gives the same trees on every machine, and does not stall beside a busy core.
TREE_SETTINGS: dict[str, Any] = {
    "objective": "l2",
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
    """Boosted trees, which follow sharp rules and heavy tails."""

    text: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", Forest.read(self.text).text())

    @classmethod
    def of(cls, booster: Any, features: np.ndarray) -> "Trees":
        """Keep the trees of a booster that trained on these rows, without any of their values."""
        return cls(Forest.read(booster.model_to_string()).with_round_thresholds(features).text())

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        labels: np.ndarray,
        settings: dict[str, Any],
        *,
        weights: np.ndarray | None = None,
        starts: np.ndarray | None = None,
        is_held_out: np.ndarray | None = None,
        n_trees: int = 0,
    ) -> "Trees":
        """Train trees that add a step to ``starts``. ``settings`` are LightGBM's parameters.

        Without ``n_trees``, their number is first chosen on the held-out rows. All rows then
        train.
        """
        import lightgbm  # It takes a while, and only tables with an order need it.

        settings = TREE_SETTINGS | settings
        init_score = np.zeros(len(labels)) if starts is None else starts.ravel("F")
        data = lightgbm.Dataset(
            features, labels, weight=weights, init_score=init_score, params=settings
        )
        if not n_trees and is_held_out is not None and 0 < is_held_out.sum() < len(labels):
            patience = round(_PATIENCE * TREE_SETTINGS["learning_rate"] / settings["learning_rate"])
            trial = lightgbm.train(
                settings,
                data.subset(np.flatnonzero(~is_held_out).tolist()),
                _MOST_TREES,
                [data.subset(np.flatnonzero(is_held_out).tolist())],
                callbacks=[lightgbm.early_stopping(patience, verbose=False)],
            )
            n_trees = trial.best_iteration
        return cls.of(lightgbm.train(settings, data, max(1, n_trees)), features)

    @property
    def count(self) -> int:
        """The number of boosting rounds."""
        return self._booster.current_iteration()

    def steps(self, features: np.ndarray) -> np.ndarray:
        """Return the steps (rows, outputs) to add to the starting values."""
        if len(features) == 0:
            return np.zeros((0, 1))
        if features.shape[1] != self._booster.num_feature():
            raise ValueError("The model's trees do not match its columns, so its file is damaged.")
        steps = self._booster.predict(features, raw_score=True, num_threads=1)
        return steps.reshape(len(features), -1)

    @cached_property
    def _booster(self) -> Any:
        import lightgbm

        return lightgbm.Booster(model_str=self.text)
