"""Bounds by betting against a claimed mean. Markov's or Ville's inequality proves them all.

If losses in [0, 1] have mean ``p``, each factor ``(b - loss) / (b - p)`` with ``b > 1`` has mean 1.
A gambler who multiplies them therefore reaches a wealth of ``1 / delta`` with probability at most
``delta``, and the wealth rises with ``p``. Each bound here holds with probability at least
``1 - delta``, for independent losses. Where their distributions differ, it is on the average of
their means. Unless a divergence is paid, the predictor was chosen without the samples.

The same bets give an alarm for a stream whose risk has risen above a level (Shin, Ramdas and
Rinaldo's e-detector): see `alarm_wealth`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from .base import Inequality, as_losses, check_at_least, check_count, check_delta, check_positive
from .kl import ROUNDING, first_above

BETS = 1 + np.array([0.01, 0.1, 0.3, 1, 3, 10, 30])  # The seven values of b that get even stakes.


@dataclass(frozen=True)
class Betting(Inequality):
    """This inequality's gambler divides one unit among several ``b``, and lets each part ride.

    It holds for independent samples of unequal means, for a count set by a stopping rule, and for
    a model that changes between samples: the claim is then about the average of their means.
    ``divergence`` is ``log(posterior / prior)`` at one draw of weights that were trained on the
    samples. That ratio turns the mean wealth under the posterior into one under the prior.
    """

    divergence: float = 0.0
    bets: tuple[float, ...] = (1.01, 1.3, 2.0, 4.0, 11.0)
    stakes: tuple[float, ...] = (0.6, 0.2, 0.1, 0.05, 0.05)
    name: str = "weighted bets"

    def __post_init__(self) -> None:
        check_at_least(-math.inf, divergence=self.divergence)

    def log_wealth(self, log_gains: np.ndarray) -> np.ndarray:
        """Return the log of the whole wealth, from each bet's log gain along the last axis."""
        return np.logaddexp.reduce(log_gains + np.log(self.stakes), axis=-1)

    def log_goal(self, delta: float) -> float:
        """Return the log of the wealth that proves a level."""
        return max(0.0, self.divergence - math.log(delta))

    def margin(
        self, losses: np.ndarray, totals: np.ndarray | None, delta: float
    ) -> Callable[[float], float]:
        """Return the function that gives, for a level, the log wealth less the log goal."""
        bets = np.array(self.bets)
        goal = self.log_goal(delta)
        if totals is None:  # One pass over the losses then serves every level.
            log_numerators = np.array([np.log(b - losses).sum() for b in bets])
            return lambda level: (
                self.log_wealth(log_numerators - len(losses) * np.log(bets - level)) - goal
            )

        def margin_at(level: float) -> float:
            shortfalls = level * totals - losses
            gains = np.array([np.log1p(shortfalls / (b - level)).sum() for b in bets])
            return self.log_wealth(gains) - goal

        return margin_at

    def running_bounds(self, losses: ArrayLike, delta: float) -> np.ndarray:
        """Return the bound after each sample. By Ville's inequality they all hold at once.

        Each is about the average risk of the samples so far. If those are i.i.d., the running
        minimum is a bound too; under drift it is not.
        """
        values = as_losses(losses)
        check_delta(delta)
        bets = np.array(self.bets)
        counts = np.arange(1, len(values) + 1)
        log_numerators = np.log(bets - values[:, None]).cumsum(axis=0)
        low = values.cumsum() / counts
        high = np.ones(len(values))
        for _ in range(42):  # Bisect for all the counts at once.
            middle = (low + high) / 2
            gains = log_numerators - counts[:, None] * np.log(bets - middle[:, None])
            proved = self.log_wealth(gains) >= self.log_goal(delta)
            low = np.where(proved, low, middle)
            high = np.where(proved, middle, high)
        return np.minimum(1.0, high + ROUNDING)


def bound_over_pairings(
    losses: np.ndarray, totals: np.ndarray, delta: float, divergence: float = 0.0
) -> float:
    """Bound ``E losses / E totals``, from arrays of shape (pairings, pairs).

    Each pairing cuts the same samples into independent pairs. Its wealth has a mean of at most 1,
    and so has the mean wealth over pairings, however they depend on each other.
    """
    betting = Betting(divergence)
    used = totals > 0
    pairings, losses, totals = np.nonzero(used)[0], losses[used], totals[used]

    def margin(level: float) -> float:
        shortfalls = level * totals - losses
        gains = [
            np.bincount(pairings, np.log1p(shortfalls / (b - level)), len(used))
            for b in betting.bets
        ]
        wealth = np.logaddexp.reduce(betting.log_wealth(np.transpose(gains))) - math.log(len(used))
        return float(wealth - betting.log_goal(delta))

    if margin(1.0) <= 0:
        return 1.0
    return 0.0 if margin(0.0) >= 0 else min(1.0, brentq(margin, 0, 1, xtol=1e-10) + 1e-9)


def even_betting(divergence: float = 0.0) -> Betting:
    """Return the inequality of `betting_bound`. Its milder bets suit many thousands of samples."""
    stakes = (1 / len(BETS),) * len(BETS)
    return Betting(divergence, tuple(BETS.tolist()), stakes, "betting")


def weighted_betting_bound(losses: ArrayLike, delta: float, *, divergence: float = 0.0) -> float:
    """Bound the expected loss, with probability ``1 - delta``, from independent losses in [0, 1].

    The bound is the ``p`` at which ``sum_b v_b prod_i (b - loss_i) / (b - p)`` reaches
    ``max(1, exp(divergence) / delta)``, or 1 if it never does. Here ``b - 1`` is 0.01, 0.3, 1, 3
    and 10, and ``v`` is 0.6, 0.2, 0.1, 0.05 and 0.05. It holds wherever `betting_bound` does, and
    suits up to a few thousand samples. Choose between the two before looking at the losses.

    Parameters
    ----------
    losses : array of shape (n,)
        A stopping rule may have set ``n``. If the means differ, their average is bounded.
    delta : float
        The chance that the bound fails.
    divergence : float
        For a posterior trained on these samples, ``log(posterior(w) / prior(w))`` at the one draw
        ``w`` that was scored. The prior was chosen without the samples.

    Examples
    --------
    >>> round(weighted_betting_bound([0, 0.05, 0.1, 0.1, 0.2] * 20, 0.05), 4)
    0.1225
    """
    return Betting(divergence).bound(losses, delta)


_ALARM_RATES = np.array([0.05, 0.1, 0.2, 0.4, 0.8])
_LOG_CAP = 700.0  # Keeps the wealth finite. Lowering it can only delay an alarm.


def alarm_wealth(losses: ArrayLike, level: float, start: ArrayLike = 0.0) -> np.ndarray:
    """Return the wealth of the alarm's five gamblers after each loss, with shape ``(n, 5)``.

    Each sample adds one unit to each gambler, who bets that the loss exceeds the level: ``S = (S +
    1) (1 + rate (loss / level - 1))``. While each sample's risk given the past is at most the
    level, their mean wealth grows by at most 1 a sample on average. By Ville's inequality it
    reaches ``horizon / alpha`` within ``horizon`` samples with probability at most ``alpha``.
    Without the added unit, a long good run would delay the alarm.

    To go on with a stream, pass its last row as ``start``.
    """
    values = as_losses(losses)
    check_positive(level=level)
    log_products = np.log1p(_ALARM_RATES * (values[:, None] / level - 1)).cumsum(axis=0)
    # S_t is the sum, over the units added so far, of the product of the factors since then.
    first_unit = np.log1p(np.broadcast_to(start, (1, len(_ALARM_RATES))))
    log_units = np.logaddexp.accumulate(np.concatenate([first_unit, -log_products[:-1]]))
    return np.exp(np.minimum(log_products + log_units, _LOG_CAP))


def first_alarm(wealth: np.ndarray, horizon: int, alpha: float) -> int | None:
    """Return how many rows of `alarm_wealth` it took for the alarm to sound, or None."""
    check_count(1, horizon=horizon)
    check_delta(alpha)
    sounding = np.flatnonzero(wealth.mean(axis=1) >= horizon / alpha)
    return int(sounding[0]) + 1 if len(sounding) else None


def betting_bound(losses: ArrayLike, delta: float) -> float:
    """Bound the expected loss from independent losses, gaining from a small spread.

    If the true mean is ``p``, the wealth ``prod_i (b - loss_i) / (b - p)`` has mean at most 1 for
    each ``b > 1``. The bound is the ``p`` at which the average wealth of seven fixed ``b`` reaches
    ``1 / delta``. The order of the losses does not matter. For i.i.d. losses the wealth is a
    martingale, so the bound also holds when a stopping rule set their number.

    Choose between this and `held_out_bound` before looking: their minimum is not a bound.
    """
    values = as_losses(losses)
    check_delta(delta)
    mean_logs = np.array([np.log(b - values).mean() for b in BETS])
    needed = math.log(len(BETS)) - math.log(delta)

    def rejects(p: float) -> bool:
        return bool(np.logaddexp.reduce(len(values) * (mean_logs - np.log(BETS - p))) >= needed)

    return first_above(rejects, float(values.mean()), 1.0)
