"""Bounds for a predictor that was trained on the tasks that score it.

Each holds with probability at least ``1 - delta``. Losses lie in [0, 1], the ``n`` tasks are
i.i.d., and the prior was chosen without them. ``divergence`` is one of two things:

- ``KL(posterior || prior)``. The loss is then a mean over the posterior, and the claim is about a
  predictor that draws new weights for each task.
- ``log(posterior(w) / prior(w))`` at one draw ``w``, made after all training. The loss and the
  claim are then those of ``w``, and the probability covers the draw too.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize_scalar

from .checks import as_losses, check_at_least, check_count, check_delta
from .held_out import BETS
from .kl import ROUNDING, bisect_kl_inverse, kl_inverse, kl_moment


def pac_bayes_budget(divergence: float, n: int, delta: float, *, stopped: bool = False) -> float:
    """The nats per task that a bound pays: ``max(0, divergence + log(kl_moment(n) / delta)) / n``.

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

    def at(log_gap: float) -> float:
        b = 1 + math.exp(log_gap)
        return -b * math.expm1(float(np.log1p(-values / b).mean()) - budget)

    # Every b gives a bound, so a search that misses the minimum costs only tightness.
    start = min(range(-20, 9, 2), key=at)
    refined = minimize_scalar(at, bounds=(max(-20, start - 2), min(8, start + 2)))
    return min(1.0, max(float(values.mean()), min(at(start), float(refined.fun))) + ROUNDING)


def monte_carlo_bounds(losses: ArrayLike, budget: float, delta: float) -> tuple[float, float]:
    """The kl and the log-form bound on a posterior's mean loss, from sampled weights.

    ``losses`` has shape ``(n_passes, n_tasks)``, and each entry used a draw of its own. Half of
    ``delta`` bounds the mean loss over the posterior; the other half is shared by seven fixed
    ``b``, for each of which ``log(b / (b - loss))``, scaled to [0, 1], is bounded likewise. Both
    results hold together, except with probability ``delta`` plus the one inside ``budget``.
    """
    values = as_losses(losses, ndim=2)
    check_at_least(0, budget=budget)
    check_delta(delta)

    def raised(samples: np.ndarray, shares: int) -> float:
        slack = (math.log(shares) - math.log(delta)) / samples.size
        return bisect_kl_inverse(min(1.0, float(samples.mean())), slack)

    def log_form(b: float) -> float:
        span = math.log(b / (b - 1))
        mean_log = span * raised(-np.log1p(-values / b) / span, 2 * len(BETS))
        return -b * math.expm1(-mean_log - budget)

    return kl_inverse(raised(values, 2), budget), min(1.0, min(map(log_form, BETS)) + ROUNDING)
