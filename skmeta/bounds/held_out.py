"""Bounds for a predictor that was chosen without the samples that score it.

Each holds with probability at least ``1 - delta``. Losses lie in [0, 1] and are independent. Where
their distributions differ, the bound is on the average of their means.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainccinv

from .checks import as_losses, check_count, check_delta
from .kl import first_above, kl_inverse

BETS = 1 + np.array([0.01, 0.1, 0.3, 1, 3, 10, 30])


def held_out_bound(empirical: float, n: int, delta: float) -> float:
    """Bound the expected loss from the mean of ``n`` independent losses (Hoeffding 1963).

    ``kl_inverse(empirical, log(1 / delta) / n)``. It also bounds a mean over posterior draws from
    ``n`` evaluations that each used a new draw.
    """
    check_count(1, n=n)
    check_delta(delta)
    return kl_inverse(empirical, -math.log(delta) / n)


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


def binomial_bound(n_events: int, n: int, delta: float) -> float:
    """Bound the chance of an event seen ``n_events`` times in ``n`` i.i.d. trials.

    The exact limit of Clopper and Pearson (1934). It does not hold for fractional losses.
    """
    check_count(0, n_events=n_events)
    check_count(max(1, n_events), n=n)
    check_delta(delta)
    return 1.0 if n_events == n else float(betainccinv(n_events + 1, n - n_events, delta))
