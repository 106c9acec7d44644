"""Choices made before any loss is seen: which inequality to use, and how many tasks it takes."""

from bisect import bisect_left

import numpy as np
from scipy.special import betainccinv

from .base import Inequality, check_at_least, check_delta, check_unit
from .betting import Betting, even_betting
from .dirichlet import MOST_SAMPLES, Dirichlet
from .kl import binary_kl
from .pac_bayes import pac_bayes_budget


def choose_inequality(
    n: int,
    *,
    stopped: bool = False,
    identical: bool = True,
    divergence: float | None = None,
    elementary: bool = False,
) -> Inequality:
    """Return the tightest inequality that holds for ``n`` independent samples.

    The choice never depends on the losses.

    Parameters
    ----------
    stopped : bool
        A stopping rule set ``n``.
    identical : bool
        The losses have one distribution, which is not so for stages or for rows in class quotas.
    divergence : float, optional
        The log density ratio at one draw, if a posterior was trained on the samples.
    elementary : bool
        Use nothing that rests on a preprint.
    """
    nats = 0.0 if divergence is None else float(divergence)
    if stopped:  # Switching by a stopped count would give the samples two chances to mislead.
        return Betting(nats)
    if n > MOST_SAMPLES:
        return even_betting(nats)
    if elementary or not identical or divergence is not None:
        return Betting(nats)
    return Dirichlet()


def tasks_needed(
    target: float,
    error: float,
    delta: float = 0.05,
    *,
    spread: float | None = None,
    kl: float | None = None,
    elementary: bool = False,
) -> int:
    """Return how many independent tasks a certificate of ``target`` takes, besides the prior's.

    This is a plan, not a bound: the count suffices if the tasks show the mean and spread given.

    Parameters
    ----------
    target, error : float
        The certificate wanted, and the mean error that you expect to measure.
    delta : float
        The chance that the certificate may fail.
    spread : float, optional
        Standard deviation of the error between tasks. The default is the worst case, in which a
        task is either all right or all wrong.
    kl : float, optional
        The posterior's expected KL, to plan a PAC-Bayes fit. The default plans held-out tasks.
    elementary : bool
        Plan for ``certificate_(elementary=True)``.

    Examples
    --------
    >>> tasks_needed(0.15, 0.10, spread=0.07)
    58
    """
    check_unit(target=target, error=error)
    check_delta(delta)
    if not error < target < 1:
        raise ValueError(f"target must lie between error ({error}) and 1; got {target}.")
    if kl is not None:
        check_at_least(0, kl=kl)
    if spread is not None:
        check_at_least(0, spread=spread)
    largest_variance = error * (1 - error)
    variance = largest_variance if spread is None else min(spread**2, largest_variance)
    # Of all losses with this mean and variance, those on {low, 1} are the hardest to bet on.
    low = error - variance / (1 - error)
    share_of_ones = (error - low) / (1 - low)

    def growth(b: np.ndarray) -> np.ndarray:
        """Return the mean log gain, for one task, of each bet against the target."""
        mean_log = share_of_ones * np.log(b - 1) + (1 - share_of_ones) * np.log(b - low)
        return mean_log - np.log(b - target)

    all_bets = 1 + np.exp(np.linspace(-20, 8, 561))
    best_growth = max(binary_kl(error, target), growth(all_bets).max())

    def suffices(n: int) -> bool:
        if kl is not None and n > MOST_SAMPLES:
            return bool(pac_bayes_budget(kl, n, delta) <= best_growth)
        inequality = choose_inequality(n, divergence=kl, elementary=elementary)
        if isinstance(inequality, Betting):
            gains = n * growth(np.array(inequality.bets))
            return bool(inequality.log_wealth(gains) >= inequality.log_goal(delta))
        # On two points the Dirichlet bound is a quantile of the total weight of the ones.
        ones = n * share_of_ones
        return bool(low + (1 - low) * betainccinv(ones + 1, n - ones, delta) <= target)

    # The inequality changes above MOST_SAMPLES, so each side is searched on its own.
    for counts in (range(1, MOST_SAMPLES + 1), range(MOST_SAMPLES + 1, 2**40)):
        if suffices(counts[-1]):
            return counts[bisect_left(counts, True, key=suffices)]
    raise ValueError("No realistic number of tasks certifies this target. Raise it.")
