"""A bound on one new task's error, calibrated on held-out tasks like it."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from .checks import check_delta
from .kl import bisect_kl_inverse


def calibration_factor(
    n_errors: ArrayLike,
    n_queries: ArrayLike,
    difficulties: ArrayLike,
    delta: float,
    *,
    quotas: bool = False,
) -> float:
    """A new task's true error is at most this factor times its difficulty, but for ``delta``.

    Each entry is one held-out task, of a group of its own. Its difficulty is any positive function
    of its support, fixed in advance. Let ``u`` be the median of ``Beta(errors + 1, queries -
    errors)``, which is at least the task's true error half the time if the queries are i.i.d. The
    factor is the ``ceil((n + 1)(1 - delta / 2))``-th least ``u / difficulty``, or infinity if there
    are too few: a new task exceeds it with probability at most ``delta / 2``, by exchangeability.

    If the queries fill a quota for each class, pass ``quotas=True``. Then ``u`` is
    ``(errors + 1) / queries``, as the median of a sum of unequal coins is within 1 of its mean.

    The probability is over random tasks. It is no promise for each task, such as the hardest.
    """
    errors = np.asarray(n_errors, dtype=np.float64)
    queries = np.asarray(n_queries, dtype=np.float64)
    scales = np.asarray(difficulties, dtype=np.float64)
    check_delta(delta)
    if errors.ndim != 1 or not errors.shape == queries.shape == scales.shape:
        raise ValueError("Errors, queries and difficulties must be 1-D arrays of one length.")
    if not np.all((errors >= 0) & (errors <= queries) & (queries >= 1) & (errors % 1 == 0)):
        raise ValueError("Each task needs a query, and a whole number of errors among its queries.")
    if quotas:
        limits = (errors + 1) / queries
    else:
        limits = betaincinv(errors + 1, np.maximum(queries - errors, 1), 0.5)
    limits[errors == queries] = 1
    return _factor(limits, scales, delta)


def calibration_factor_of_means(
    means: np.ndarray, n_queries: np.ndarray, difficulties: np.ndarray, delta: float
) -> float:
    """As `calibration_factor`, for each task's mean of independent losses in [0, 1].

    Here ``u`` is the kl-inverse of the mean at ``log(2) / queries``, which by Hoeffding (1963) is
    at least the true mean half the time.
    """
    check_delta(delta)
    pairs = zip(np.clip(means, 0, 1).tolist(), n_queries.tolist(), strict=True)
    limits = [bisect_kl_inverse(mean, math.log(2) / count) for mean, count in pairs]
    return _factor(np.array(limits), difficulties, delta)


def _factor(limits: np.ndarray, scales: np.ndarray, delta: float) -> float:
    if not np.all((scales > 0) & (scales < math.inf)):
        raise ValueError("Every difficulty must be positive and finite.")
    n_above = math.floor((len(limits) + 1) * delta / 2 + 1e-9)  # 40 * 0.05 / 2 must count as 1.
    return float(np.sort(limits / scales)[-n_above]) if n_above else math.inf
