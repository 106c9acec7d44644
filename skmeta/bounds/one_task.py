"""Bounds for one given task, from its ``m`` independent labelled rows.

Each holds with probability at least ``1 - delta``, for a loss in [0, 1]. The hyper-prior, a
distribution over priors, was chosen without the rows. Losses are means over priors from the
hyper-posterior and hypotheses from their posteriors. If the rows fill a quota per class, the claim
is about the loss under that mix of classes.
"""

import math

from .checks import check_at_least, check_count, check_delta, check_positive, check_unit
from .pac_bayes import pac_bayes_kl_bound


def task_linear_bound(empirical: float, kl: float, m: int, delta: float, lam: float) -> float:
    """``empirical + (kl + log(1 / delta)) / lam + lam / (8 m)`` (Friedman and Meir 2023, Eq. 4).

    ``kl`` is the hyper-posterior's KL plus the mean KL from posterior to prior. ``lam`` must be
    fixed before the rows are seen.
    """
    _check_one_task(empirical, kl, m, delta, lam)
    return min(1.0, empirical + (kl - math.log(delta)) / lam + lam / (8 * m))


def task_kl_bound(empirical: float, divergence: float, m: int, delta: float) -> float:
    """`pac_bayes_kl_bound` with rows as the samples. It has no parameter to fix in advance.

    ``divergence`` is as ``kl`` in `task_linear_bound`, or the log density ratio at one draw.
    """
    return pac_bayes_kl_bound(empirical, divergence, m, delta)


def gibbs_log_moment(m: int, lam: float, tau: float) -> float:
    """Bound ``log E exp(lam (true loss - empirical loss))`` by ``(lam + 2 tau)^2 / (8 m)``.

    The posterior must be the exact Gibbs rule ``prior(h) exp(-tau empirical(h))``, on the same
    loss, with ``tau`` fixed in advance. Compare it with the Gibbs rule of the true loss by Jensen's
    inequality, then apply Hoeffding's lemma to a row's term, whose range is ``lam + 2 tau``.
    """
    check_count(1, m=m)
    check_positive(lam=lam)
    check_at_least(0, tau=tau)
    return (lam + 2 * tau) ** 2 / (8 * m)


def meta_adaptation_bound(
    empirical: float, hyper_kl: float, m: int, delta: float, lam: float, tau: float
) -> float:
    """``empirical + (hyper_kl + log moment + log(1 / delta)) / lam``, for all hyper-posteriors.

    Theorem 3.2 of Friedman and Meir (2023) for the Gibbs learner, with `gibbs_log_moment`. Only
    the hyper-posterior's KL is paid. ``lam`` and ``tau`` must be fixed in advance.
    """
    _check_one_task(empirical, hyper_kl, m, delta, lam)
    return min(1.0, empirical + (hyper_kl + gibbs_log_moment(m, lam, tau) - math.log(delta)) / lam)


def meta_testing_bound(standard_loss: float, m: int, delta: float, lam: float, tau: float) -> float:
    """`meta_adaptation_bound` when the hyper-prior is not adapted.

    Corollary A.3 of Friedman and Meir (2023).
    """
    return meta_adaptation_bound(standard_loss, 0.0, m, delta, lam, tau)


def gibbs_hyper_posterior_bound(
    adapted_loss: float,
    standard_loss: float,
    m: int,
    delta: float,
    lam: float,
    tau: float,
    gamma: float,
) -> float:
    """`meta_adaptation_bound` for priors weighted by ``exp(-gamma loss)``.

    Corollary 3.3 of Friedman and Meir (2023). The KL is replaced by its upper bound
    ``gamma (standard_loss - adapted_loss)``, the two losses being means under the hyper-prior and
    the hyper-posterior. The KL itself is never worse.
    """
    check_unit(standard_loss=standard_loss)
    check_at_least(0, gamma=gamma)
    hyper_kl = gamma * max(0.0, standard_loss - adapted_loss)
    return meta_adaptation_bound(adapted_loss, hyper_kl, m, delta, lam, tau)


def _check_one_task(empirical: float, kl: float, m: int, delta: float, lam: float) -> None:
    check_unit(empirical=empirical)
    check_at_least(0, kl=kl)
    check_count(1, m=m)
    check_delta(delta)
    check_positive(lam=lam)
