"""What all bounds build on: checks of their arguments, and `Inequality`.

Each comparison in a check is written so that NaN fails it. An `Inequality` is a test of one level,
which a root search turns into a bound.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq


def check_delta(delta: float) -> None:
    """Refuse a chance of failure that is not strictly between 0 and 1."""
    if not 0 < delta < 1:
        raise ValueError(
            f"delta is the chance that a bound fails and must lie strictly between 0 and 1; got "
            f"{delta!r}. For 95% confidence pass delta=0.05."
        )


def check_unit(**values: float) -> None:
    """Refuse any of the named values that is outside [0, 1]."""
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must lie in [0, 1]; got {value!r}.")


def check_at_least(least: float, /, **values: float) -> None:
    """Refuse any of the named values that is below ``least``."""
    for name, value in values.items():
        if not value >= least:
            raise ValueError(f"{name} must be at least {least}; got {value!r}.")


def check_positive(**values: float) -> None:
    """Refuse any of the named values that is not positive and finite."""
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite; got {value!r}.")


def check_count(least: int, /, **values: float) -> None:
    """Refuse any of the named values that is not a whole number from ``least`` on."""
    for name, value in values.items():
        if not (least <= value < math.inf and value == int(value)):
            raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}.")


def as_losses(losses: ArrayLike, ndim: int = 1) -> np.ndarray:
    """Return losses as a float64 array, and refuse an empty one or a loss outside [0, 1]."""
    array = np.asarray(losses, dtype=np.float64)
    if array.ndim != ndim or array.size == 0:
        raise ValueError(f"losses must be a non-empty {ndim}-D array; got shape {array.shape}.")
    if not np.all((array >= 0) & (array <= 1)):
        raise ValueError("Every loss must lie in [0, 1]. Use the error rate, or scale the loss.")
    return array


_TOLERANCE = 1e-12


class Inequality(ABC):
    """An Inequality proves that a mean loss is below a level, wrongly with chance at most delta.

    With ``totals`` the claim is about the ratio ``E losses / E totals``, for
    ``0 <= losses <= totals <= 1``. If that ratio is ``p``, then ``p + losses - p totals`` lies in
    [0, 1] and has mean ``p``, so the same test applies. A sample whose total is 0 has no effect.
    """

    name: str

    @abstractmethod
    def margin(
        self, losses: np.ndarray, totals: np.ndarray | None, delta: float
    ) -> Callable[[float], float]:
        """Return a rising function of the level, which is at least 0 where the level is proved."""

    def proves(
        self, losses: ArrayLike, level: float, delta: float, totals: ArrayLike | None = None
    ) -> bool:
        """Return whether `bound` is at most ``level``, from one test and no search."""
        checked_losses, checked_totals = _checked_arguments(losses, totals, delta)
        check_unit(level=level)
        if level == 1:
            return True
        if level < _observed_level(checked_losses, checked_totals):
            return False
        margin = self.margin(checked_losses, checked_totals, delta)
        return bool(margin(level) >= 0)

    def bound(self, losses: ArrayLike, delta: float, totals: ArrayLike | None = None) -> float:
        """Return the least level that is proved, rounded up, and never below the observed one."""
        checked_losses, checked_totals = _checked_arguments(losses, totals, delta)
        margin = cache(self.margin(checked_losses, checked_totals, delta))
        low = _observed_level(checked_losses, checked_totals)
        high = self._ceiling(checked_losses, checked_totals, delta)
        if low >= high or margin(high) <= 0:
            return high
        if margin(low) >= 0:
            return low
        return min(high, float(brentq(margin, low, high, xtol=_TOLERANCE)) + 2 * _TOLERANCE)

    def _ceiling(self, losses: np.ndarray, totals: np.ndarray | None, delta: float) -> float:
        """Return a level that the bound is known not to exceed."""
        return 1.0


def _observed_level(losses: np.ndarray, totals: np.ndarray | None) -> float:
    """Return the observed mean loss, or the observed ratio if there are totals."""
    if totals is None:
        return float(losses.mean())
    return float(losses.sum() / totals.sum()) if totals.any() else 1.0


def _checked_arguments(
    losses: ArrayLike, totals: ArrayLike | None, delta: float
) -> tuple[np.ndarray, np.ndarray | None]:
    checked_losses = as_losses(losses)
    check_delta(delta)
    if totals is None:
        return checked_losses, None
    checked_totals = as_losses(totals)
    if checked_totals.shape != checked_losses.shape or np.any(checked_losses > checked_totals):
        raise ValueError("A ratio needs one total for each loss, and no loss above its total.")
    return checked_losses, checked_totals
