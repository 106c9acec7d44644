"""Each series' own unit, which is how much it usually changes from one row to the next.

A forecast is made in that unit, so it scales with its series and with no other. Only a history that
is too short to show its unit borrows from the other ids.
"""

from dataclasses import dataclass

import numpy as np

from ..history import Panel
from .windows import weighted_means

LONG_HISTORY = 17  # From so many targets other than 0 on, nothing is borrowed.
_HALF_LIFE = 16  # In rows.
_LEAST_CHANGE = 1e-3  # Of the level.
_CHANCE_VARIANCE = 0.7  # Of the log of a mean change, times the changes in it.


@dataclass(frozen=True)
class Units:
    """What all ids tell of a series' unit. They are quantiles, so one id or cell hardly counts."""

    level: float  # The usual id's mean size.
    change: float  # Its mean change.
    power: float  # Change grows with the level to this power, from 0 to 1.
    n_borrowed: float  # How many of an id's own changes that rule is worth.
    are_amounts: bool  # Effects multiply.
    chance_of_zero: float = 0.0  # For the sparser of the ids that are not all zeros.

    @classmethod
    def fit(cls, panel: Panel, target: str) -> "Units":
        """Learn how ids' changes follow their levels. ``target`` is the estimator's parameter."""
        y = panel.rows.y
        levels, changes = levels_and_changes(panel)
        moves = changes > 0
        if not moves.any():
            level = float(np.median(levels)) or 1.0
            return cls(level, _LEAST_CHANGE * level, 1.0, 1.0, target in ("count", "amount"))

        log_levels, log_changes = np.log(levels[moves]), np.log(changes[moves])
        power = _slope_between_halves(log_levels, log_changes)
        residuals = log_changes - power * log_levels
        spread = 1.48 * np.median(np.abs(residuals - np.median(residuals)))
        by_chance = _CHANCE_VARIANCE / np.median(panel.sizes[moves] - 1)
        n_borrowed = _CHANCE_VARIANCE / max(spread**2 - by_chance, 0.02)

        are_amounts = target != "number"
        if target == "auto":
            median, high = np.quantile(y, [0.5, 0.9])
            are_amounts = bool(np.mean(y < 0) < 0.02 and (power > 0.4 or high >= 2 * median))
        level, change = np.exp([np.median(log_levels), np.median(log_changes)]).tolist()
        zero_shares = np.bincount(panel.owners, y == 0, len(moves))[moves] / panel.sizes[moves]
        chance_of_zero = float(np.quantile(zero_shares, 0.9))
        return cls(level, change, power, float(n_borrowed), are_amounts, chance_of_zero)

    def expected(self, levels: np.ndarray) -> np.ndarray:
        """Return the unit that other ids have at these levels."""
        return self.change * (levels / self.level + 0.02) ** self.power

    def own(self, changes: np.ndarray, levels: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return the unit of series with these mean changes and levels, from so many values."""
        expected = self.expected(levels)
        n_own, n_borrowed = np.maximum(counts - 1, 0), self.n_borrowed * shortness(counts)
        own = changes + _LEAST_CHANGE * levels
        units = (n_own * own + n_borrowed * expected) / (n_own + n_borrowed)
        return np.where(levels > 0, units, self.change)  # Zeros alone have no unit.


def shortness(counts: np.ndarray) -> np.ndarray:
    """Return 1 for a history of at most one row, falling to 0 for a long one."""
    return np.clip((LONG_HISTORY - counts) / (LONG_HISTORY - 1), 0, 1)


def usual_changes(values: np.ndarray, is_real: np.ndarray, sparseness: np.ndarray) -> np.ndarray:
    """Return each window's recent mean change, in which its few largest count little.

    A sparse series has no others, so there they count in full.
    """
    has_pair = is_real[:, :-1]
    changes = np.abs(np.diff(values, axis=1)) * has_pair
    n_capped = np.minimum(has_pair.sum(1, keepdims=True) // 6, 4)
    caps = np.take_along_axis(np.sort(changes, axis=1), -1 - n_capped, axis=1)
    weights = has_pair * np.exp2(-np.arange(changes.shape[1])[::-1] / _HALF_LIFE)
    excess = np.maximum(changes - caps, 0) * 0.9 * (1 - sparseness[:, None])
    return weighted_means(changes - excess, weights)


def levels_and_changes(panel: Panel) -> tuple[np.ndarray, np.ndarray]:
    """Return each id's mean size, and the mean size of its changes."""
    y, owners, sizes = panel.rows.y, panel.owners, panel.sizes
    changes = np.abs(np.diff(y)) * (np.diff(owners) == 0)
    return (
        np.bincount(owners, np.abs(y), len(sizes)) / np.maximum(sizes, 1),
        np.bincount(owners[1:], changes, len(sizes)) / np.maximum(sizes - 1, 1),
    )


def _slope_between_halves(x: np.ndarray, y: np.ndarray) -> float:
    """Return the slope from the lower half's medians to the upper's, or 0 if all x are alike."""
    is_upper = x > np.median(x)
    if not is_upper.any():
        return 0.0
    run, rise = (np.median(each[is_upper]) - np.median(each[~is_upper]) for each in (x, y))
    return float(np.clip(rise / (run + 0.1), 0, 1))
