"""How often the Dirichlet bound and weighted bets fail, from 10 to 1,000 groups.

Broken variants, whose names start with "broken", are the ways in which these are easily misused.
"""

from functools import cache, partial

import numpy as np
from common import coverage, options, remembered
from coverage_formulas import DELTA, N_HYPOTHESES, luckiest
from scipy import stats

from skmeta import bounds

dirichlet = partial(bounds.dirichlet_bound, delta=DELTA)
bets = partial(bounds.weighted_betting_bound, delta=DELTA)


@cache
def on_coins(bound, n_ones, n):
    return bound(np.arange(n) < n_ones)


def student(losses):
    return losses.mean() + stats.t.ppf(1 - DELTA, len(losses) - 1) * stats.sem(losses)


# Each trial takes a bound, a generator and a number of groups, and gives the bound and the truth.
def errors_near_a_tenth(bound, rng, n):
    return bound(rng.binomial(75, rng.beta(2, 18, n)) / 75), 0.1


def coins(bound, rng, n):
    return on_coins(bound, rng.binomial(n, 0.3), n), 0.3


def some_ruined(bound, rng, n):
    losses = np.where(rng.random(n) < 0.04, 1, rng.uniform(0.05, 0.15, n))
    return bound(losses), 0.04 + 0.96 * 0.1


def unequal_blocks(bound, rng, n):
    """One mean, but half of the samples average two episodes, as blocks of classes may."""
    sizes = 1 + np.arange(n) % 2
    return bound(rng.binomial(sizes, 0.3) / sizes), 0.3


def stopped_when_low(bound, rng, n):
    """Looks twenty times, and stops at the lowest bound."""
    ones = np.cumsum(rng.random(n) < 0.3)
    looks = np.unique(np.geomspace(5, n, 20).round().astype(int))
    return min(on_coins(bound, ones[count - 1], count) for count in looks), 0.3


def overfitted_draw(bound, rng, n, divergence):
    return bound(luckiest(rng, n)[0], divergence=divergence), 0.5


def look_alikes(bound, rng, n):
    """Five-fold errors of a learner that fails on a task only if it trained on one of its kind."""
    n_kinds = round(0.22 * n**2)
    kinds = rng.integers(n_kinds, size=(5, n // 5))
    n_errors = sum(np.isin(kinds[fold], np.delete(kinds, fold, 0)).sum() for fold in range(5))
    return on_coins(bound, n_errors, n), len(np.unique(kinds)) / n_kinds


STUDIES = {
    "Dirichlet, errors near 0.1": partial(errors_near_a_tenth, dirichlet),
    "Dirichlet, 0/1": partial(coins, dirichlet),
    "Dirichlet, 4% ruined": partial(some_ruined, dirichlet),
    "Dirichlet, unequal blocks": partial(unequal_blocks, dirichlet),
    "bets, errors near 0.1": partial(errors_near_a_tenth, bets),
    "bets, stopped count": partial(stopped_when_low, bets),
    "bets, one draw, overfitted": partial(overfitted_draw, bets, divergence=np.log(N_HYPOTHESES)),
    "broken: Dirichlet, stopped count": partial(stopped_when_low, dirichlet),
    "broken: one draw, KL dropped": partial(overfitted_draw, bets, divergence=0),
    "broken: cross-validation as a bound": partial(look_alikes, dirichlet),
    "broken: Student's interval, 4% ruined": partial(some_ruined, student),
}


def study(name, n, trials):
    rng = np.random.default_rng([n, len(name)])
    return coverage([STUDIES[name](rng, n) for _ in range(trials)], DELTA)


if __name__ == "__main__":
    args = options(__doc__)
    sizes = (20,) if args.quick else (10, 20, 50, 200, 1000)
    trials = 5 if args.quick else 1000
    print("| Failures (mean slack) |", " | ".join(f"n = {n}" for n in sizes), "|")
    for name in STUDIES:
        cells = [
            remembered(args, f"few groups {name} {n}", partial(study, name, n, trials))
            for n in sizes
        ]
        print(f"| {name} |", " | ".join(cell["text"] for cell in cells), "|", flush=True)
