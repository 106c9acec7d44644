"""What a row's features do to any id's series, such as a promotion or the last day of a month."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import huber

from ..history import Panel
from .job import ForecastJob
from .trees import TREE_SETTINGS, Trees
from .units import Units, levels_and_changes

_SETTINGS = TREE_SETTINGS | {"objective": "none", "learning_rate": 0.2, "feature_fraction": 1.0}
_MOST_TREES = 150
_PATIENCE = 8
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
    boost = partial(_boost, inputs, residuals, settings)
    weights = panel.rows.weights
    losses = boost(weights * ~is_held_out, _MOST_TREES, weights * is_held_out)[1]
    if not losses or min(losses) >= _REAL_GAIN * losses[0]:
        return None
    return Trees(boost(weights, int(np.argmin(losses)))[0].model_to_string())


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


def _boost(
    inputs: np.ndarray,
    residuals: Residuals,
    settings: dict[str, Any],
    weights: np.ndarray,
    n_trees: int,
    judging_weights: np.ndarray | None = None,
) -> tuple[Any, list[float]]:
    """Grow trees. With rows to judge on, stop early, and return their loss before each tree."""
    import lightgbm

    data = lightgbm.Dataset(inputs, np.zeros(len(inputs)), params=settings).construct()
    losses: list[float] = []
    limits: list[float] = []
    if not any(data.feature_num_bin(column) for column in range(inputs.shape[1])):
        return None, losses  # The rows are too few to split.
    booster = lightgbm.Booster(settings, data)
    says = np.ones(len(inputs))

    def gradients(effects: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        errors, is_counted = residuals(effects, says)
        sizes = np.abs(errors)
        limit = _FARTHEST * np.median(sizes[sizes > 0]) if sizes.any() else 1.0
        heeded = np.minimum(limit / np.maximum(sizes, 1e-300), 1)
        says[:] = np.maximum(heeded**2, 1e-3)
        if judging_weights is not None:
            limits.append(limit)
            losses.append(float(judging_weights @ huber(limits[0], errors)))
        return -weights * heeded * errors, weights * heeded * is_counted + 1e-9

    for _ in range(n_trees):
        has_no_split = booster.update(fobj=gradients)
        if has_no_split or (losses and len(losses) - np.argmin(losses) > _PATIENCE):
            break
    return booster, losses
