"""The guarantees themselves, with failure probabilities summed exactly over small cases."""

import itertools
import math

import numpy as np
import pytest
from scipy.special import betaln, logsumexp, softmax, xlogy
from scipy.stats import binom, multinomial

from skmeta import bounds
from skmeta.bounds import kl as _kl

DELTA = 0.2


@pytest.fixture(autouse=True)
def without_the_solver(monkeypatch):
    monkeypatch.setattr(_kl, "_solve_with_cvxpy", lambda q, c: None)  # Same values, much faster.


def coins(n_ones, n):
    return (np.arange(n) < n_ones).astype(float)


def one_draw(losses, divergence=0.0):
    budget = bounds.pac_bayes_budget(divergence, len(losses), DELTA)
    return min(bounds.kl_inverse(losses.mean(), budget), bounds.log_form_bound(losses, budget))


BY_LOSSES = {
    "held out": lambda losses: bounds.held_out_bound(losses.mean(), len(losses), DELTA),
    "betting": lambda losses: bounds.betting_bound(losses, DELTA),
    "one draw": one_draw,
}
BY_COINS = BY_LOSSES | {"binomial": lambda x: bounds.binomial_bound(int(x.sum()), len(x), DELTA)}


@pytest.mark.parametrize("n", [1, 2, 6, 30])
@pytest.mark.parametrize("name", BY_COINS)
def test_no_coin_makes_a_bound_fail_more_often_than_delta(name, n):
    values = np.array([BY_COINS[name](coins(j, n)) for j in range(n + 1)])
    for bias in values[values < 1 - 1e-9] + 1e-10:  # The worst lie just above a possible bound.
        assert binom.pmf(np.arange(n + 1), n, bias) @ (values < bias) <= DELTA


@pytest.mark.parametrize("name", BY_LOSSES)
def test_fractional_losses_with_rare_disasters_are_covered(name):
    levels, n = np.array([0, 0.15, 1]), 10
    counts = np.array([(i, j, n - i - j) for i in range(n + 1) for j in range(n + 1 - i)])
    values = np.array([BY_LOSSES[name](np.repeat(levels, count)) for count in counts])
    for ones, share in itertools.product(np.linspace(0.02, 0.9, 23), [0.05, 0.5, 0.95]):
        chances = np.array([(1 - ones) * share, (1 - ones) * (1 - share), ones])
        assert multinomial.pmf(counts, n, chances) @ (values < chances @ levels) <= DELTA


@pytest.mark.parametrize("name", BY_LOSSES)
def test_a_quota_of_rows_per_class_is_covered_under_that_mix(name):
    values = np.array([BY_LOSSES[name](coins(j, 12)) for j in range(13)])
    for first, second in itertools.product(np.linspace(0, 1, 21), repeat=2):
        chances = np.convolve(binom.pmf(range(5), 4, first), binom.pmf(range(9), 8, second))
        assert chances @ (values < (first + 2 * second) / 3 - 1e-12) <= DELTA


@pytest.mark.parametrize("tau", [0, 8, 1000])
def test_a_drawn_particle_is_covered_by_its_own_density_ratio(tau):
    n, risks, failure = 6, np.array([0.75, 0.8, 0.85]), 0.0
    for errors in np.array(list(itertools.product(range(n + 1), repeat=3))):
        weights, chance = softmax(-tau * errors / n), binom.pmf(errors, n, risks).prod()
        for j in np.flatnonzero(weights):
            value = bounds.task_kl_bound(errors[j] / n, math.log(3 * weights[j]), n, DELTA)
            failure += chance * weights[j] * (value < risks[j])
    assert 0 < failure <= DELTA


def test_picking_the_best_of_many_needs_the_divergence():
    n, size = 20, 200
    none_below = binom.sf(np.arange(-1, n + 1), n, 0.5) ** size
    chances = -np.diff(none_below)  # Of each count of errors, for the best classifier.
    paid = np.array([one_draw(coins(j, n), math.log(size)) for j in range(n + 1)])
    unpaid = np.array([one_draw(coins(j, n)) for j in range(n + 1)])
    assert chances @ (paid < 0.5) <= DELTA < chances @ (unpaid < 0.5)


def test_the_monte_carlo_step_covers_the_mean_over_draws():
    values = np.array([bounds.monte_carlo_bounds([coins(j, 40)], 0, DELTA) for j in range(41)])
    for bias in np.linspace(0.02, 0.98, 49):
        assert binom.pmf(range(41), 40, bias) @ (values.min(1) < bias) <= DELTA


def test_the_best_bet_in_hindsight_is_within_the_stopped_moment_of_a_martingale():
    for n in (1, 2, 3, 10, 100, 5000):
        j = np.arange(n + 1)
        best = xlogy(j, j / n) + xlogy(n - j, 1 - j / n)
        mixture = betaln(j + 0.5, n - j + 0.5) - betaln(0.5, 0.5)
        log_moment = n * bounds.pac_bayes_budget(0, n, DELTA, stopped=True) + math.log(DELTA)
        assert (best - mixture).max() <= log_moment + 1e-9


def chance_of_ever_failing(bound, bias, longest=40):
    alive = np.ones(1)
    for n in range(1, longest + 1):
        alive = np.convolve(alive, [1 - bias, bias])
        for j in itertools.takewhile(lambda j, n=n: bound(j, n) < bias, range(n + 1)):
            alive[j] = 0
    return 1 - alive.sum()


@pytest.mark.parametrize("bias", [0.3, 0.8])
def test_stopping_at_the_worst_moment_breaks_the_binomial_limit_but_not_the_stopped_bounds(bias):
    def stopped(j, n):
        return bounds.kl_inverse(j / n, bounds.pac_bayes_budget(0, n, DELTA, stopped=True))

    assert chance_of_ever_failing(stopped, bias) <= DELTA
    assert chance_of_ever_failing(lambda j, n: BY_LOSSES["betting"](coins(j, n)), bias) <= DELTA
    assert chance_of_ever_failing(lambda j, n: bounds.binomial_bound(j, n, DELTA), bias) > DELTA


@pytest.mark.parametrize(("lam", "tau"), [(1, 0), (5, 2), (2, 10), (20, 5)])
def test_the_gibbs_log_moment_is_above_the_exact_one(lam, tau):
    m, table = 6, np.array(list(itertools.product([0, 1], repeat=3)))  # Rows by hypotheses.
    picks = itertools.combinations_with_replacement(range(8), m)
    counts = np.array([np.bincount(rows, minlength=8) for rows in picks])
    empirical = counts @ table / m
    for chances in [np.full(8, 1 / 8), *np.random.default_rng(0).dirichlet(np.ones(8), 4)]:
        weights = multinomial.pmf(counts, m, chances)[:, None] * softmax(-tau * empirical, axis=1)
        exact = logsumexp(lam * (chances @ table - empirical), b=weights)
        assert exact <= bounds.gibbs_log_moment(m, lam, tau)
