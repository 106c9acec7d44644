"""How often each formula fails, and how loose it is, on losses whose true mean is known.

Broken variants, whose names start with "broken", show that the study can catch a wrong bound.
"""

from functools import partial

import numpy as np
from common import coverage, options, remembered

from skmeta import bounds

DELTA = 0.05
LEVELS, ODDS = np.linspace(0, 1, 5), np.array([1, 4, 6, 4, 1]) / 16  # Errors on four coin flips.
N_HYPOTHESES = 200


def ragged_errors(rng, n):
    """Tasks of mean error 0.1, each measured on 5 to 100 queries."""
    sizes = rng.integers(5, 101, n)
    return rng.binomial(sizes, rng.beta(2, 18, n)) / sizes


def luckiest(rng, n, count=1):
    """The losses of the best of many hypotheses, all of which truly err half the time."""
    counts = rng.multinomial(n, ODDS, N_HYPOTHESES)
    best = counts[np.argsort(counts @ LEVELS)[:count]]
    return np.array([rng.permutation(np.repeat(LEVELS, row)) for row in best])


def one_draw(losses, divergence):
    budget = bounds.pac_bayes_budget(divergence, len(losses), DELTA)
    return min(bounds.kl_inverse(losses.mean(), budget), bounds.log_form_bound(losses, budget))


def draw_per_task(rng, n):
    losses = luckiest(rng, n, count=5)[rng.integers(5, size=(4, n)), np.arange(n)]
    budget = bounds.pac_bayes_budget(np.log(N_HYPOTHESES / 5), n, 0.8 * DELTA)
    return min(bounds.monte_carlo_bounds(losses, budget, 0.2 * DELTA))


def grouped_errors(rng, n):
    """Shape (groups, 50): a fifth of the groups are hard throughout. The mean is 0.18."""
    return rng.binomial(10, np.where(rng.random((n, 1)) < 0.2, 0.7, 0.05), (n, 50)) / 10


def support_losses(rng, n):
    """A learner that predicts a fair coin by its frequency in 10 rows: beta 0.1, true loss 0.5."""
    frequency = rng.binomial(10, 0.5, n) / 10
    return 2 * frequency * (1 - frequency)


def gibbs_particles(rng, m):
    """Exact Gibbs weights on 20 priors of 10 coin-flip classifiers each."""
    errors, tau, gamma = rng.binomial(m, 0.5, (20, 10)) / m, np.sqrt(m), 10.0 * m
    posteriors = np.exp(-tau * errors)
    losses = (posteriors * errors).sum(1) / posteriors.sum(1)
    hyper = np.exp(-gamma * (losses - losses.min()))
    hyper /= hyper.sum()
    return bounds.meta_adaptation_bound(
        hyper @ losses, max(0, hyper @ np.log(20 * hyper + 1e-300)), m, DELTA, 4 * np.sqrt(m), tau
    )


def best_on_rows(rng, m):
    return rng.binomial(m, 0.5, N_HYPOTHESES).min() / m, np.log(N_HYPOTHESES), m, DELTA


# For each name, the truth and a function from a generator and a sample size to a bound.
STUDIES = {
    "held out, kl": (0.3, lambda rng, n: bounds.held_out_bound(rng.binomial(n, 0.3) / n, n, DELTA)),
    "held out, betting, 0/1": (
        0.3,
        lambda rng, n: bounds.betting_bound(rng.random(n) < 0.3, DELTA),
    ),
    "held out, betting, ragged": (
        0.1,
        lambda rng, n: bounds.betting_bound(ragged_errors(rng, n), DELTA),
    ),
    "held out, betting, grouped": (
        0.18,
        lambda rng, n: bounds.betting_bound(grouped_errors(rng, n).mean(1), DELTA),
    ),
    "share of bad tasks": (
        0.3,
        lambda rng, n: bounds.binomial_bound(rng.binomial(n, 0.3), n, DELTA),
    ),
    "one draw, overfitted": (
        0.5,
        lambda rng, n: one_draw(luckiest(rng, n)[0], np.log(N_HYPOTHESES)),
    ),
    "draw per task, overfitted": (0.5, draw_per_task),
    "best of 200, paid for": (
        0.5,
        lambda rng, n: bounds.betting_bound(luckiest(rng, n)[0], DELTA / N_HYPOTHESES),
    ),
    "stability": (
        0.5,
        lambda rng, n: (
            bounds.betting_bound(support_losses(rng, n), DELTA) + bounds.stability_term(0.1, 10, 0)
        ),
    ),
    "one task, kl": (0.5, lambda rng, m: bounds.task_kl_bound(*best_on_rows(rng, m))),
    "one task, linear": (
        0.5,
        lambda rng, m: bounds.task_linear_bound(*best_on_rows(rng, m), 8 * np.sqrt(m)),
    ),
    "one task, Gibbs": (0.5, gibbs_particles),
    "broken: KL dropped": (
        0.5,
        lambda rng, m: bounds.task_kl_bound(rng.binomial(m, 0.5, 20_000).min() / m, 0, m, DELTA),
    ),
    "broken: groups ignored": (
        0.18,
        lambda rng, n: bounds.betting_bound(grouped_errors(rng, n)[:, :20].ravel(), DELTA),
    ),
    "broken: best of 200, unpaid": (
        0.5,
        lambda rng, n: bounds.betting_bound(luckiest(rng, n)[0], DELTA),
    ),
    "broken: stability dropped": (
        0.5,
        lambda rng, n: bounds.betting_bound(support_losses(rng, n), DELTA),
    ),
}


def study(name, n, trials):
    (truth, bound), rng = STUDIES[name], np.random.default_rng([n, len(name)])
    return coverage([(bound(rng, n), truth) for _ in range(trials)], DELTA)


if __name__ == "__main__":
    args = options(__doc__)
    sizes, trials = ((50,), 5) if args.quick else ((5, 50, 500, 5000), 1000)
    print("| Failures (mean slack) |", " | ".join(f"n = {n}" for n in sizes), "|")
    for name in STUDIES:
        cells = [
            remembered(args, f"formula {name} {n}", partial(study, name, n, trials)) for n in sizes
        ]
        print(f"| {name} |", " | ".join(cell["text"] for cell in cells), "|", flush=True)
