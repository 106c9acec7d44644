"""KL divergences, the inverse of the binary one, and the simplest bounds that follow from it.

`held_out_bound` and its exact form `binomial_bound` are for a predictor that was chosen without
the samples that score it. Each holds with probability at least ``1 - delta``. Losses lie in [0, 1]
and are independent. Where their distributions differ, `held_out_bound` is on the average of their
means. `kl_shift_bound` carries a bound over to tasks that are distributed differently.
"""

import math
import threading
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainccinv
from scipy.stats import binom

from .base import check_at_least, check_count, check_delta, check_unit

# Covers the rounding error of evaluating a bound's defining condition in float64.
ROUNDING = 1e-14
_SOLVER_TOLERANCE = 1e-6


def binary_kl(q: float, p: float) -> float:
    """Return the KL divergence from a coin of bias ``q`` to one of bias ``p``, in nats."""
    check_unit(q=q, p=p)
    if q == p:
        return 0.0
    if p in (0, 1):
        return math.inf
    # When p is near q the two terms nearly cancel, so each is taken from the gap itself.
    return max(0.0, _weighted_log_ratio(q, p, p - q) + _weighted_log_ratio(1 - q, 1 - p, q - p))


def _weighted_log_ratio(a: float, b: float, gap: float) -> float:
    """Return ``a log(a / b)``, given also ``gap = b - a``."""
    if a == 0:
        return 0.0
    return -a * math.log1p(gap / a) if abs(gap) < a / 2 else a * (math.log(a) - math.log(b))


def gaussian_kl(
    mean: ArrayLike, std: ArrayLike, prior_mean: ArrayLike, prior_std: ArrayLike
) -> float:
    """Return the KL divergence from one diagonal Gaussian to another, in nats.

    The arguments broadcast.
    """
    std, prior_std = np.asarray(std, np.float64), np.asarray(prior_std, np.float64)
    if not (np.all(std > 0) and np.all(prior_std > 0)):
        raise ValueError("Standard deviations must be positive.")
    shift = np.subtract(mean, prior_mean, dtype=np.float64) / prior_std
    ratio = std / prior_std
    return float(np.sum((ratio**2 + shift**2 - 1) / 2 - np.log(ratio)))


def kl_inverse(q: float, c: float) -> float:
    """Return the largest ``p`` in ``[q, 1]`` with ``binary_kl(q, p) <= c``, rounded up.

    CVXPY solves the convex program. A conic solver may land a little low, or fail, so its answer
    is checked against the definition, refined by bisection and rounded up.

    Parameters
    ----------
    q : float in [0, 1]
        An observed mean loss.
    c : float >= 0
        The divergence allowed, in nats. May be infinite.

    Examples
    --------
    >>> round(kl_inverse(0.1, 0.05), 4)
    0.2201
    """
    check_unit(q=q)
    check_at_least(0, c=c)
    q, c = float(q), float(c)
    if c == 0 or q == 1 or c == math.inf:
        return bisect_kl_inverse(q, c)
    guess = _solve_with_cvxpy(q, c)
    if guess is not None:
        low = min(1.0, max(q, guess - _SOLVER_TOLERANCE))
        high = min(1.0, max(q, guess + _SOLVER_TOLERANCE))
        if binary_kl(q, low) < c <= binary_kl(q, high):
            return first_above(lambda p: binary_kl(q, p) >= c, low, high)
    return bisect_kl_inverse(q, c)


def bisect_kl_inverse(q: float, c: float) -> float:
    """Return `kl_inverse` without the solver, for loops that need thousands of values."""
    return q if c == 0 else first_above(lambda p: binary_kl(q, p) >= c, q, 1.0)


def first_above(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Return where a monotone condition turns true in ``[low, high]``, rounded up, at most 1."""
    while high - low > ROUNDING / 16:
        middle = (low + high) / 2
        if holds(middle):
            high = middle
        else:
            low = middle
    return min(1.0, high + ROUNDING)


_per_thread = threading.local()  # A problem's parameters are set in place.


@lru_cache(maxsize=4096)
def _solve_with_cvxpy(q: float, c: float) -> float | None:
    """Return the solver's estimate of the kl-inverse, or None if it fails."""
    import cvxpy as cp  # Takes a second to import, and only certificates need it.

    if not hasattr(_per_thread, "program"):  # Compiling takes five times as long as solving.
        mean, budget, p = cp.Parameter(), cp.Parameter(), cp.Variable()
        divergence = cp.rel_entr(mean, p) + cp.rel_entr(1 - mean, 1 - p)
        problem = cp.Problem(cp.Maximize(p), [divergence <= budget, p >= mean, p <= 1])
        _per_thread.program = problem, mean, budget, p
    problem, mean, budget, p = _per_thread.program
    mean.value, budget.value = q, c
    try:
        # Unlike `solve`, these steps do not warn of an inaccuracy that the caller repairs.
        data, chain, inverse = problem.get_problem_data(cp.CLARABEL, solver_opts={})
        solution = chain.invert(chain.solve_via_data(problem, data), inverse)
    except cp.SolverError:
        return None
    value = (solution.primal_vars or {}).get(p.id)
    return None if value is None else float(np.ravel(value)[0])


@lru_cache(maxsize=256)
def kl_moment(n: int) -> float:
    """Return the largest mean of ``exp(n kl(sample mean, true mean))``, for losses in [0, 1].

    It is ``sum_j C(n, j) (j/n)^j (1 - j/n)^(n-j)``, at most ``2 sqrt(n)`` (Maurer 2004). Past a
    million samples, Stirling's upper estimate ``exp(1/12n) sqrt(pi n / 2) + 2`` stands in.
    """
    check_count(1, n=n)
    if n > 1_000_000:
        return math.exp(1 / (12 * n)) * math.sqrt(math.pi * n / 2) + 2
    j = np.arange(n + 1)
    return float(binom.pmf(j, n, j / n).sum())


def held_out_bound(empirical: float, n: int, delta: float) -> float:
    """Bound the expected loss from the mean of ``n`` independent losses (Hoeffding 1963).

    ``kl_inverse(empirical, log(1 / delta) / n)``. It also bounds a mean over posterior draws from
    ``n`` evaluations that each used a new draw.
    """
    check_count(1, n=n)
    check_delta(delta)
    return kl_inverse(empirical, -math.log(delta) / n)


def binomial_bound(n_events: int, n: int, delta: float) -> float:
    """Bound the chance of an event seen ``n_events`` times in ``n`` i.i.d. trials.

    The exact limit of Clopper and Pearson (1934). It does not hold for fractional losses.
    """
    check_count(0, n_events=n_events)
    check_count(max(1, n_events), n=n)
    check_delta(delta)
    return 1.0 if n_events == n else float(betainccinv(n_events + 1, n - n_events, delta))


def kl_shift_bound(bound: float, kl: float) -> float:
    """Bound the risk on shifted tasks by the largest ``q`` with ``binary_kl(q, bound) <= kl``.

    If the old risk is at most ``bound`` and ``KL(new tasks || old tasks) <= kl``, this bounds the
    new risk, by data processing. It holds for every ``kl`` at once. `kl_inverse` is for the
    divergence the other way round.
    """
    check_unit(bound=bound)
    check_at_least(0, kl=kl)
    if kl == 0:
        return float(bound)
    if kl == math.inf:
        return 1.0
    return first_above(lambda q: binary_kl(q, bound) >= kl, float(bound), 1.0)
