"""What a row's features do to any id's series, such as a promotion or the last day of a month."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..history import Panel
from .effect_fits import LinearEffects, Problem, Residuals, boost
from .job import ForecastJob
from .trees import Trees
from .units import Units, levels_and_changes

_MOST_ROWS = 40_000
_NEIGHBOURS = 6  # On either side.


@dataclass(frozen=True, eq=False)
class Effects:
    """How far a row lies from its neighbours in time, by its features.

    For amounts that is the log of a factor, and for other numbers a multiple of the unit. The last
    of a row's inputs is its phase in the season.
    """

    line: LinearEffects | None = None
    trees: Trees | None = None
    # A season for each kind of id. Trees seldom find it, as neither kind nor month tells alone.
    seasons: LinearEffects | None = None

    @classmethod
    def fit(
        cls,
        job: ForecastJob,
        inputs: np.ndarray,
        units: Units,
        season: int,
        lone_column: int | None,
    ) -> "Effects":
        """Learn what helps on held-out rows. No tree combines ``lone_column`` with another."""
        panel = job.panel
        if job.horizon is None:
            is_held_out = job.id_folds(4) == 0
        else:  # Whole stretches of time, as the ids share each period's shock.
            ranks = np.unique(job.periods, return_inverse=True)[1]
            is_held_out = 12 * ranks // (ranks.max() + 1) % 4 == 3
        is_used = _rows_to_use(panel, season, job.rng)
        panel, inputs, is_held_out = panel.take(is_used), inputs[is_used], is_held_out[is_used]
        varies = panel.varies_within_ids(inputs)
        if not varies.any():
            return cls()

        around = _mean_around(panel.owners, max(_NEIGHBOURS, season // 2))
        residuals = (
            _of_amounts(panel, around) if units.are_amounts else _of_numbers(panel, around, units)
        )
        share_of_zeros = float(np.mean(panel.rows.y == 0))

        def left_by(effects: Effects) -> Problem:
            earlier = effects.of(inputs)
            return Problem(
                inputs, residuals, panel.rows.weights, is_held_out, earlier, share_of_zeros
            )

        effects = cls(line=LinearEffects.fit(left_by(cls()), varies, n_phases=1))
        effects = replace(effects, trees=boost(left_by(effects), lone_column))
        if not season:
            return effects
        return replace(effects, seasons=LinearEffects.fit(left_by(effects), ~varies, season))

    def of(self, inputs: np.ndarray) -> np.ndarray:
        """Return each row's effect."""
        effects = np.zeros(len(inputs)) if self.trees is None else self.trees.steps(inputs)[:, 0]
        return effects + sum(
            part.of(inputs) for part in (self.line, self.seasons) if part is not None
        )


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
