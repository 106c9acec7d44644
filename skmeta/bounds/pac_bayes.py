"""PAC-Bayes bounds, for a predictor that was trained on the samples that score it.

Each holds with probability at least ``1 - delta``, for losses in [0, 1]. They come in three groups.

**Bounds for a new task.** The ``n`` tasks are i.i.d., and the prior was chosen without them.
``divergence`` is one of two things:

- ``KL(posterior || prior)``. The loss is then a mean over the posterior, and the claim is about a
  predictor that draws new weights for each task.
- ``log(posterior(w) / prior(w))`` at one draw ``w``, made after all training. The loss and the
  claim are then those of ``w``, and the probability covers the draw too.

**Bounds for one given task**, from its ``m`` independent labelled rows, begin at
`task_linear_bound`. The hyper-prior, a distribution over priors, was chosen without the rows.
Losses are means over priors from the hyper-posterior and hypotheses from their posteriors. If the
rows fill a quota per class, the claim is about the loss under that mix of classes.

**The papers' own forms**, kept for comparison, begin at `mcallester_bound`. Those with a square
root are not capped at 1.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize_scalar

from .base import as_losses, check_at_least, check_count, check_delta, check_positive, check_unit
from .betting import BETS
from .kl import ROUNDING, bisect_kl_inverse, gaussian_kl, kl_inverse, kl_moment


def pac_bayes_budget(divergence: float, n: int, delta: float, *, stopped: bool = False) -> float:
    """Return the nats that a bound pays for each task.

    They are ``max(0, divergence + log(kl_moment(n) / delta)) / n``.

    Pass ``stopped=True`` if a stopping rule set ``n``. The moment is then ``2 sqrt(n)``, which
    bounds the ratio of the best bet in hindsight to a martingale, the universal portfolio of Cover
    and Ordentlich (1996).
    """
    check_at_least(-math.inf, divergence=divergence)
    check_count(1, n=n)
    check_delta(delta)
    moment = 2 * math.sqrt(n) if stopped else kl_moment(n)
    return max(0.0, float(divergence) + math.log(moment) - math.log(delta)) / n


def pac_bayes_kl_bound(empirical: float, divergence: float, n: int, delta: float) -> float:
    """Bound the expected loss on a new task (Seeger 2002; Maurer 2004).

    ``kl_inverse(empirical, pac_bayes_budget(divergence, n, delta))``.
    """
    return kl_inverse(empirical, pac_bayes_budget(divergence, n, delta))


def log_form_bound(losses: ArrayLike, budget: float) -> float:
    """Bound the expected loss of one draw, gaining from a small spread.

    ``min over b > 1 of b - exp(mean(log(b - losses)) - budget)``, with the budget from
    `pac_bayes_budget`. It holds for every ``b`` at once, on the same event as
    `pac_bayes_kl_bound`, so the lesser of the two is a bound. They agree on losses of 0 and 1.
    """
    values = as_losses(losses)
    check_at_least(0, budget=budget)

    def bound_at(log_gap: float) -> float:
        b = 1 + math.exp(log_gap)
        return -b * math.expm1(float(np.log1p(-values / b).mean()) - budget)

    # Every b gives a bound, so a search that misses the minimum costs only tightness.
    start = min(range(-20, 9, 2), key=bound_at)
    refined = minimize_scalar(bound_at, bounds=(max(-20, start - 2), min(8, start + 2)))
    least = min(bound_at(start), float(refined.fun))
    return min(1.0, max(float(values.mean()), least) + ROUNDING)


def monte_carlo_bounds(losses: ArrayLike, budget: float, delta: float) -> tuple[float, float]:
    """Return the kl and the log-form bound on a posterior's mean loss, from sampled weights.

    ``losses`` has shape ``(n_passes, n_tasks)``, and each entry used a draw of its own. Half of
    ``delta`` bounds the mean loss over the posterior; the other half is shared by seven fixed
    ``b``, for each of which ``log(b / (b - loss))``, scaled to [0, 1], is bounded likewise. Both
    results hold together, except with probability ``delta`` plus the one inside ``budget``.
    """
    values = as_losses(losses, ndim=2)
    check_at_least(0, budget=budget)
    check_delta(delta)

    def bound_on_mean(samples: np.ndarray, n_shares: int) -> float:
        """Bound the mean of samples in [0, 1], spending ``delta / n_shares``."""
        slack = (math.log(n_shares) - math.log(delta)) / samples.size
        return bisect_kl_inverse(min(1.0, float(samples.mean())), slack)

    def log_form(b: float) -> float:
        span = math.log(b / (b - 1))
        mean_log = span * bound_on_mean(-np.log1p(-values / b) / span, 2 * len(BETS))
        return -b * math.expm1(-mean_log - budget)

    kl_bound = kl_inverse(bound_on_mean(values, 2), budget)
    least_log_form = min(log_form(b) for b in BETS)
    return kl_bound, min(1.0, least_log_form + ROUNDING)


def task_linear_bound(empirical: float, kl: float, m: int, delta: float, lam: float) -> float:
    """Bound one task's loss linearly in the KL (Friedman and Meir 2023, Eq. 4).

    The bound is ``empirical + (kl + log(1 / delta)) / lam + lam / (8 m)``.

    ``kl`` is the hyper-posterior's KL plus the mean KL from posterior to prior. ``lam`` must be
    fixed before the rows are seen.
    """
    _check_one_task(empirical, kl, m, delta, lam)
    return min(1.0, empirical + (kl - math.log(delta)) / lam + lam / (8 * m))


def task_kl_bound(empirical: float, divergence: float, m: int, delta: float) -> float:
    """Bound one task's loss by `pac_bayes_kl_bound`, with its rows as the samples.

    It has no parameter to fix in advance.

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
    """Bound one task's loss, for all hyper-posteriors at once.

    The bound is ``empirical + (hyper_kl + log moment + log(1 / delta)) / lam``.

    Theorem 3.2 of Friedman and Meir (2023) for the Gibbs learner, with `gibbs_log_moment`. Only
    the hyper-posterior's KL is paid. ``lam`` and ``tau`` must be fixed in advance.
    """
    _check_one_task(empirical, hyper_kl, m, delta, lam)
    return min(1.0, empirical + (hyper_kl + gibbs_log_moment(m, lam, tau) - math.log(delta)) / lam)


def meta_testing_bound(standard_loss: float, m: int, delta: float, lam: float, tau: float) -> float:
    """Return `meta_adaptation_bound` for a hyper-prior that is not adapted.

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
    """Return `meta_adaptation_bound` for priors weighted by ``exp(-gamma loss)``.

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


def mcallester_bound(empirical: float, kl: float, n: int, delta: float) -> float:
    """Return ``empirical + sqrt((kl + log(n / delta)) / (2 (n - 1)))`` (McAllester 2003).

    It bounds the mean loss of every posterior at once, with probability ``1 - delta``, for ``n``
    i.i.d. losses in [0, 1] and a prior chosen without them. `pac_bayes_kl_bound` is never looser.
    """
    _check_published(empirical, kl, delta)
    check_count(2, n=n)
    return empirical + math.sqrt((kl + math.log(n / delta)) / (2 * (n - 1)))


def square_root_bound(empirical: float, kl: float, n: int, delta: float) -> float:
    """Return the square-root bound of Farid and Majumdar (2021).

    It is ``empirical + sqrt((kl + log(2 sqrt(n) / delta)) / (2 n))``: `pac_bayes_kl_bound` loosened
    by Pinsker's inequality, under the same assumptions.
    """
    _check_published(empirical, kl, delta)
    check_count(1, n=n)
    return empirical + math.sqrt((kl + math.log(2 * math.sqrt(n) / delta)) / (2 * n))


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
    """Return `mlap_bound` as two kl-inverses, over rows and then tasks. It is usually tighter."""
    kls = _check_mlap(empirical, hyper_kl, task_kls, m, delta)
    n = len(kls)
    within = (hyper_kl + float(kls.sum()) + math.log(2 * kl_moment(n * m) / delta)) / (n * m)
    between = (hyper_kl + math.log(2 * kl_moment(n) / delta)) / n
    return kl_inverse(kl_inverse(empirical, within), between)


def mlap_hyper_kl(mean: ArrayLike, std: float, prior_std: float) -> float:
    """Return the KL from ``N(mean, std^2 I)`` to ``N(0, prior_std^2 I)``.

    Every dimension pays for the difference in width.
    """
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
