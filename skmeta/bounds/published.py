"""The papers' own forms, for comparison. The square-root bounds are not capped at 1."""

import math

import numpy as np
from numpy.typing import ArrayLike

from .checks import check_at_least, check_count, check_delta, check_positive, check_unit
from .kl import gaussian_kl, kl_inverse, kl_moment


def mcallester_bound(empirical: float, kl: float, n: int, delta: float) -> float:
    """``empirical + sqrt((kl + log(n / delta)) / (2 (n - 1)))`` (McAllester 2003).

    It bounds the mean loss of every posterior at once, with probability ``1 - delta``, for ``n``
    i.i.d. losses in [0, 1] and a prior chosen without them. `pac_bayes_kl_bound` is never looser.
    """
    _check_published(empirical, kl, delta)
    check_count(2, n=n)
    return empirical + math.sqrt((kl + math.log(n / delta)) / (2 * (n - 1)))


def square_root_bound(empirical: float, kl: float, n: int, delta: float) -> float:
    """``empirical + sqrt((kl + log(2 sqrt(n) / delta)) / (2 n))`` (Farid and Majumdar 2021).

    The assumptions of `pac_bayes_kl_bound`, loosened by Pinsker's inequality.
    """
    _check_published(empirical, kl, delta)
    check_count(1, n=n)
    return empirical + math.sqrt((kl + math.log(2 * math.sqrt(n) / delta)) / (2 * n))


def nonconvex_sgd_stability(
    lipschitz: float, smoothness: float, step: float, steps: int, m: int
) -> float:
    """Stability of SGD on a smooth loss in [0, 1] (Hardt, Recht and Singer 2016).

    With ``a = smoothness step``, it is
    ``(1 + 1/a) / (m - 1) (2 step lipschitz^2)^(1 / (a+1)) steps^(a / (a+1))``. Rows must be visited
    in random order, and step ``t`` must be at most ``step / t``. It does not cover full batches.
    """
    check_positive(lipschitz=lipschitz, smoothness=smoothness, step=step)
    check_count(1, steps=steps)
    check_count(2, m=m)
    a = smoothness * step
    return (1 + 1 / a) / (m - 1) * (2 * step * lipschitz**2 * steps**a) ** (1 / (a + 1))


def mr_maml_bound(empirical: float, kl: float, n: int, n_queries: int, delta: float) -> float:
    """Bound a new task's loss from the mean query loss of ``n`` i.i.d. tasks (Yin et al. 2020).

    `pac_bayes_kl_bound` holds under the same assumptions and is tighter.
    """
    _check_published(empirical, kl, delta)
    check_count(2, n=n, n_queries=n_queries)
    rate = math.sqrt(1 / (2 * (n_queries - 1))) + math.sqrt(1 / (2 * (n - 1)))
    return empirical + rate * math.sqrt(kl + math.log(n * (n_queries + 1) / delta))


def mlap_bound(
    empirical: float, hyper_kl: float, task_kls: ArrayLike, m: int, delta: float
) -> float:
    """Bound a new task's loss from support rows alone (Amit and Meir 2018).

    The tasks are i.i.d. with ``m`` rows each, and the hyper-prior ignores them all. ``empirical``
    (the mean support loss) and ``task_kls`` (one KL from posterior to prior per task) are exact
    means over the hyper-posterior, for the learning rule that will be deployed.
    """
    kls = _check_mlap(empirical, hyper_kl, task_kls, m, delta)
    n = len(kls)
    between = math.sqrt((hyper_kl + math.log(2 * n / delta)) / (2 * (n - 1)))
    within = np.sqrt((hyper_kl + kls + math.log(2 * n * m / delta)) / (2 * (m - 1)))
    return empirical + between + float(within.mean())


def mlap_kl_bound(
    empirical: float, hyper_kl: float, task_kls: ArrayLike, m: int, delta: float
) -> float:
    """`mlap_bound` as two kl-inverses, over rows and then over tasks. Usually tighter."""
    kls = _check_mlap(empirical, hyper_kl, task_kls, m, delta)
    n = len(kls)
    within = (hyper_kl + float(kls.sum()) + math.log(2 * kl_moment(n * m) / delta)) / (n * m)
    between = (hyper_kl + math.log(2 * kl_moment(n) / delta)) / n
    return kl_inverse(kl_inverse(empirical, within), between)


def mlap_hyper_kl(mean: ArrayLike, std: float, prior_std: float) -> float:
    """KL from ``N(mean, std^2 I)`` to ``N(0, prior_std^2 I)``. Every dimension pays for width."""
    return gaussian_kl(mean, std, 0.0, prior_std)


def _check_published(empirical: float, kl: float, delta: float) -> None:
    check_unit(empirical=empirical)
    check_at_least(0, kl=kl)
    check_delta(delta)


def _check_mlap(
    empirical: float, hyper_kl: float, task_kls: ArrayLike, m: int, delta: float
) -> np.ndarray:
    kls = np.ravel(np.asarray(task_kls, dtype=np.float64))
    _check_published(empirical, hyper_kl, delta)
    check_count(2, n_tasks=len(kls), m=m)
    check_at_least(0, task_kls=float(kls.min()))
    return kls
