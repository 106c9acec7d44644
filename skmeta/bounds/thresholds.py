"""Thresholds for prediction sets and for abstention, calibrated across groups.

A row's ``score`` says how badly the model fits its true answer, and a set holds every answer that
scores at most the threshold. ``groups`` numbers each row's independent sample 0, 1, ... Groups
count alike; within one, rows count by ``weights``, or alike. A score of infinity is never covered.
A threshold of infinity means that no observed score meets the rule.

`calibration_factor` is such a threshold too, on whole tasks: it bounds one new task's error.
"""

import math
from bisect import bisect_left
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from .base import Inequality, as_losses, check_delta
from .kl import bisect_kl_inverse

ANSWERED_SHARES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)  # Fewer answers are too few to certify.
_TIE = 1e-12  # A sum of shares that equals alpha may round above it.


def marginal_threshold(
    scores: ArrayLike,
    groups: ArrayLike,
    alpha: float,
    *,
    weights: ArrayLike | None = None,
    totals: np.ndarray | None = None,
) -> float:
    """Return the least score ``t`` with ``(1 + sum_i m_i(t)) / (n + 1) <= alpha``.

    ``m_i(t)`` is the share of group ``i`` that scores above ``t``. A row of a new group is then
    missed with probability at most ``alpha``, on average over calibrations: all ``n + 1``
    exchangeable groups together would choose no higher a threshold, and it misses that share of
    them. The groups must be held out from the model, and their number not set by a stopping rule.

    With ``totals`` in (0, 1], each group counts that much. The same argument, for the losses
    ``total (m - alpha)``, which are at most ``1 - alpha``, gives ``E total m <= alpha E total``.
    """
    _check_rate(alpha=alpha)

    def suffices(missed: np.ndarray) -> bool:
        sizes = np.ones(len(missed)) if totals is None else totals
        return (1 + sizes @ missed) / (sizes.sum() + 1) <= alpha + _TIE

    return _least_score(scores, groups, weights, suffices)


def pac_threshold(
    scores: ArrayLike,
    groups: ArrayLike,
    alpha: float,
    delta: float,
    inequality: Inequality,
    *,
    weights: ArrayLike | None = None,
    bad_share: float | None = None,
    totals: np.ndarray | None = None,
) -> float:
    """Return the least ``t`` at which ``inequality`` bounds the mean of ``m(t)`` by ``alpha``.

    With probability ``1 - delta``, this threshold misses at most ``alpha`` of a new group's rows.
    The search is free: ``m`` falls with ``t``, so any failure is one just below the true threshold.
    With ``bad_share``, at most that share of new groups have more than ``alpha`` of theirs missed.
    """
    _check_rate(alpha=alpha)
    check_delta(delta)
    if bad_share is not None:
        _check_rate(bad_share=bad_share)

    def suffices(missed: np.ndarray) -> bool:
        if bad_share is not None:
            return inequality.proves(missed > alpha + _TIE, bad_share, delta)
        losses = missed if totals is None else totals * missed
        return inequality.proves(losses, alpha, delta, totals)

    return _least_score(scores, groups, weights, suffices)


def confidence_levels(
    confidences: ArrayLike, groups: ArrayLike, *, weights: ArrayLike | None = None
) -> np.ndarray:
    """Return falling levels of confidence, at or above which lie 50%, 60%, ..., 100% of the rows.

    The rows must not be those that `certified_level_count` is then given. The last level is minus
    infinity, so that it answers every future row too.
    """
    values, _, shares = _rows(confidences, groups, weights)
    doubts = np.quantile(-values, ANSWERED_SHARES[:-1], weights=shares, method="inverted_cdf")
    return np.append(-doubts, -math.inf)


def certified_level_count(
    wrong: ArrayLike, answered: ArrayLike, alpha: float, delta: float, inequality: Inequality
) -> int:
    """Count the levels, tried in their fixed order, whose error among answers is within ``alpha``.

    ``wrong`` and ``answered`` have shape ``(levels, groups)``, and are shares of a group's rows.
    Answer at the last level counted; at 0, always abstain. With probability ``1 - delta`` every
    counted level is good, since to count a bad one the first bad one must pass its test.
    """
    _check_rate(alpha=alpha)
    levels = zip(as_losses(wrong, ndim=2), as_losses(answered, ndim=2), strict=True)
    count = 0
    for errors, answers in levels:
        if not inequality.proves(errors, alpha, delta, totals=answers):
            break
        count += 1
    return count


def _least_score(
    scores: ArrayLike,
    groups: ArrayLike,
    weights: ArrayLike | None,
    suffices: Callable[[np.ndarray], bool],
) -> float:
    """Return the least observed score at which the groups' missed shares suffice, or infinity.

    It bisects, so the rule must stay met as the missed shares fall.
    """
    values, owners, shares = _rows(scores, groups, weights)

    def meets_rule(threshold: float) -> bool:
        missed = np.bincount(owners, shares * (values > threshold))
        return bool(suffices(np.minimum(missed, 1.0)))

    candidates = np.unique(values[values < math.inf])
    position = bisect_left(candidates, True, key=meets_rule)
    return float(candidates[position]) if position < len(candidates) else math.inf


def _rows(
    scores: ArrayLike, groups: ArrayLike, weights: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Check the arguments, and return each row's score, its group, and its share of that group."""
    values = np.asarray(scores, dtype=np.float64)
    owners = np.asarray(groups)
    sizes = np.ones(values.shape) if weights is None else np.asarray(weights, dtype=np.float64)
    if values.ndim != 1 or values.size == 0 or not values.shape == owners.shape == sizes.shape:
        raise ValueError("Scores, groups and weights must be non-empty 1-D arrays of one length.")
    if np.isnan(values).any() or not np.all((sizes > 0) & (sizes < math.inf)):
        raise ValueError("No score may be NaN, and every weight must be positive and finite.")
    group_sizes = np.bincount(owners, sizes)
    if not group_sizes.all():
        raise ValueError("Groups must be numbered 0, 1, ..., and each must have a row.")
    return values, owners, sizes / group_sizes[owners]


def _check_rate(**rates: float) -> None:
    for name, rate in rates.items():
        if not 0 < rate < 1:
            raise ValueError(f"{name} must lie strictly between 0 and 1; got {rate!r}.")


def calibration_factor(
    n_errors: ArrayLike,
    n_queries: ArrayLike,
    difficulties: ArrayLike,
    delta: float,
    *,
    quotas: bool = False,
) -> float:
    """Return a factor that, times a new task's difficulty, bounds its true error but for ``delta``.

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
    """Return `calibration_factor` for each task's mean of independent losses in [0, 1].

    Here ``u`` is the kl-inverse of the mean at ``log(2) / queries``, which by Hoeffding (1963) is
    at least the true mean half the time.
    """
    check_delta(delta)
    pairs = zip(np.clip(means, 0, 1).tolist(), n_queries.tolist(), strict=True)
    limits = [bisect_kl_inverse(mean, math.log(2) / count) for mean, count in pairs]
    return _factor(np.array(limits), difficulties, delta)


def _factor(limits: np.ndarray, scales: np.ndarray, delta: float) -> float:
    """Return the ``ceil((n + 1)(1 - delta / 2))``-th least ``limit / scale``, or infinity."""
    if not np.all((scales > 0) & (scales < math.inf)):
        raise ValueError("Every difficulty must be positive and finite.")
    n_above = math.floor((len(limits) + 1) * delta / 2 + 1e-9)  # 40 * 0.05 / 2 must count as 1.
    return float(np.sort(limits / scales)[-n_above]) if n_above else math.inf
