"""What a row's features do to any id's series, such as a promotion or the last day of a month."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from ..history import Panel
from .job import ForecastJob
from .trees import TREE_SETTINGS, Trees
from .units import Units, levels_and_changes

_SETTINGS = TREE_SETTINGS | {"objective": "none", "learning_rate": 0.2, "feature_fraction": 1.0}
_MOST_TREES = 150
_PATIENCE = 12
_MORE_ROWS = 1.3  # The final trees have so many times the trial's rows, and so are more.
_REAL_GAIN = 0.99
_MOST_ROWS = 40_000
_NEIGHBOURS = 6  # On either side.
_FARTHEST = 4  # In median residuals. Rows past it count less, so a one-off leaves no effect.

# Given each row's effect and its say in its neighbours' level, this returns what the effects
# leave unexplained, and 1 where that is known.
Residuals = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def fit_effects(
    job: ForecastJob, inputs: np.ndarray, units: Units, season: int, lone_column: int | None
) -> Trees | None:
    """Learn trees that tell how far a row lies from its neighbours in time; None if they cannot.

    For amounts their output is the log of a factor, and for other numbers a multiple of the unit.
    No tree combines the ``lone_column`` with another.
    """
    panel = job.panel
    if job.horizon is None:
        is_held_out = job.id_folds(4) == 0
    else:  # Whole stretches of time, as the ids share each period's shock.
        ranks = np.unique(job.periods, return_inverse=True)[1]
        is_held_out = 12 * ranks // (ranks.max() + 1) % 4 == 3
    is_used = _rows_to_use(panel, season, job.rng)
    panel, inputs, is_held_out = panel.take(is_used), inputs[is_used], is_held_out[is_used]
    if not np.diff(inputs, axis=0)[np.diff(panel.owners) == 0].any():
        return None

    around = _mean_around(panel.owners, max(_NEIGHBOURS, season // 2))
    residuals = (
        _of_amounts(panel, around) if units.are_amounts else _of_numbers(panel, around, units)
    )
    settings = dict(_SETTINGS)
    if lone_column is not None:
        others = [column for column in range(inputs.shape[1]) if column != lone_column]
        settings["interaction_constraints"] = [[lone_column], others]

    weights = panel.rows.weights
    trial = _Boosting(inputs, residuals, settings, weights * ~is_held_out)
    n_trees = trial.best_count(judging_weights=weights * is_held_out)
    if n_trees == 0:
        return None
    # The trial has shown which rows are one-offs.
    final = _Boosting(inputs, residuals, settings, weights * trial.says, trial.says)
    return final.trees(round(_MORE_ROWS * n_trees))


def _rows_to_use(panel: Panel, season: int, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of a bounded number of rows: the latest ones of some ids."""
    n_latest = max(_MOST_ROWS // len(panel.keys), 4 * max(season, _NEIGHBOURS))
    shuffled = rng.permutation(len(panel.keys))
    sizes = np.minimum(panel.sizes, n_latest)[shuffled]
    is_latest = panel.sizes[panel.owners] - panel.ranks <= n_latest
    return is_latest & np.isin(panel.owners, shuffled[np.cumsum(sizes) - sizes < _MOST_ROWS])


def _mean_around(owners: np.ndarray, reach: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that averages a value over each row and its id's neighbouring rows."""
    places = np.arange(len(owners))
    firsts = np.maximum(owners.searchsorted(owners), places - reach)
    ends = np.minimum(owners.searchsorted(owners, "right"), places + reach + 1)

    def around(values: np.ndarray) -> np.ndarray:
        running = np.append(0, np.cumsum(values))
        return (running[ends] - running[firsts]) / (ends - firsts)

    return around


def _of_amounts(panel: Panel, around: Callable[[np.ndarray], np.ndarray]) -> Residuals:
    levels = levels_and_changes(panel)[0][panel.owners]
    y = np.maximum(panel.rows.y, 0) / np.where(levels > 0, levels, 1)
    # Zeros before an id's first amount or after its last are no effect.
    by_id = pd.Series(y > 0).groupby(panel.owners)
    has_begun = (by_id.cumsum() > 0) & (by_id.cumsum() - (y > 0) < by_id.transform("sum"))

    def residuals(effects: np.ndarray, says: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        factors, says = np.exp(effects), says * has_begun.to_numpy()
        nearby = around(says * y) / (around(says * factors) + 1e-9)
        has_level = has_begun.to_numpy() & (nearby > 1e-6)
        return has_level * (y / np.where(has_level, nearby * factors, 1) - 1), 1.0 * has_level

    return residuals


def _of_numbers(
    panel: Panel, around: Callable[[np.ndarray], np.ndarray], units: Units
) -> Residuals:
    levels, changes = levels_and_changes(panel)
    y = panel.rows.y / units.own(changes, levels, panel.sizes)[panel.owners]

    def residuals(effects: np.ndarray, says: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return y - effects - around(says * (y - effects)) / around(says), np.ones(len(y))

    return residuals


class _Boosting:
    """Grows trees on the residuals, in which a row counts less the further out it lies."""

    def __init__(
        self,
        inputs: np.ndarray,
        residuals: Residuals,
        settings: dict[str, Any],
        weights: np.ndarray,
        says: np.ndarray | None = None,
    ) -> None:
        import lightgbm

        data = lightgbm.Dataset(inputs, np.zeros(len(inputs)), params=settings).construct()
        can_split = any(data.feature_num_bin(column) for column in range(inputs.shape[1]))
        self._booster: Any = lightgbm.Booster(settings, data) if can_split else None
        self._residuals = residuals
        self._weights = weights
        self.says = np.ones(len(inputs)) if says is None else says
        self._errors = np.zeros(len(inputs))
        self._limit = 1.0

    def best_count(self, judging_weights: np.ndarray) -> int:
        """Return the number of trees that suits other rows best, or 0 if none clearly helps."""
        losses: list[float] = []
        first_limit = None
        while self._booster is not None and len(losses) < _MOST_TREES:
            has_no_split = self._booster.update(fobj=self._gradients)
            first_limit = first_limit or self._limit
            losses.append(judging_weights @ np.log1p(np.square(self._errors / first_limit)))
            if has_no_split or len(losses) - np.argmin(losses) > _PATIENCE:
                break
        return int(np.argmin(losses)) if losses and min(losses) < _REAL_GAIN * losses[0] else 0

    def trees(self, count: int) -> Trees:
        """Grow so many trees, and return them."""
        for _ in range(count):
            self._booster.update(fobj=self._gradients)
        return Trees(self._booster.model_to_string())

    def _gradients(self, effects: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        self._errors, is_known = self._residuals(effects, self.says)
        sizes = np.abs(self._errors)
        self._limit = _FARTHEST * float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
        heeded = np.minimum(self._limit / np.maximum(sizes, 1e-300), 1)
        self.says = np.maximum(heeded**2, 1e-3)
        weights = self._weights * heeded
        return -weights * self._errors, weights * is_known + 1e-9
