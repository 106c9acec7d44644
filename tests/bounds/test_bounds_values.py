"""Known values, and relations between the bounds."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from skmeta import bounds
from skmeta.bounds.kl import bisect_kl_inverse

LOSSES = np.tile([0, 0.05, 0.1, 0.1, 0.2], 20)
some_losses = st.lists(st.floats(0, 1), min_size=1, max_size=40).map(np.array)
BY_DELTA = [
    lambda delta: bounds.held_out_bound(0.1, 10, delta),
    lambda delta: bounds.betting_bound(LOSSES, delta),
    lambda delta: bounds.binomial_bound(1, 10, delta),
    lambda delta: bounds.pac_bayes_budget(1, 10, delta),
    lambda delta: bounds.pac_bayes_kl_bound(0.1, 1, 10, delta),
    lambda delta: bounds.monte_carlo_bounds([LOSSES], 0.1, delta)[1],
    lambda delta: bounds.square_root_bound(0.1, 1, 10, delta),
    lambda delta: bounds.mr_maml_bound(0.1, 1, 10, 10, delta),
    lambda delta: bounds.mlap_bound(0.1, 1, [1, 2], 10, delta),
    lambda delta: bounds.mlap_kl_bound(0.1, 1, [1] * 20, 10, delta),
    lambda delta: bounds.task_kl_bound(0.1, 1, 100, delta),
    lambda delta: bounds.task_linear_bound(0.1, 1, 100, delta, 50),
    lambda delta: bounds.meta_adaptation_bound(0.1, 1, 100, delta, 50, 5),
    lambda delta: bounds.meta_testing_bound(0.1, 100, delta, 50, 5),
    lambda delta: bounds.gibbs_hyper_posterior_bound(0.1, 0.2, 100, delta, 50, 5, 3),
    lambda delta: bounds.tasks_needed(0.2, 0.1, delta),
]


@pytest.mark.parametrize("bound", BY_DELTA)
def test_more_confidence_costs_more_and_a_bad_delta_is_refused(bound):
    assert bound(0.1) < bound(0.01)
    for delta in (0, 1, -0.1, 95, math.nan):
        with pytest.raises(ValueError, match=r"delta=0\.05"):
            bound(delta)


@pytest.mark.parametrize("losses", [[], [[0.1]], [1.1], [-0.1], [math.nan]])
def test_losses_must_be_a_list_of_numbers_in_the_unit_interval(losses):
    with pytest.raises(ValueError, match="loss"):
        bounds.betting_bound(losses, 0.05)
    with pytest.raises(ValueError, match="loss"):
        bounds.log_form_bound(losses, 0.1)


def test_the_four_main_bounds_match_their_test_vector():
    budget = bounds.pac_bayes_budget(5, 100, 0.05)
    found = [
        bounds.held_out_bound(0.09, 100, 0.05),
        bounds.betting_bound(LOSSES, 0.05),
        bounds.pac_bayes_kl_bound(0.09, 5, 100, 0.05),
        bounds.log_form_bound(LOSSES, budget),
    ]
    assert found == pytest.approx([0.175964, 0.129381, 0.274434, 0.183557], abs=1e-6)


@pytest.mark.parametrize(
    ("n", "repeats", "averages"),
    [
        (100, 60, [0.189, 0.140, 0.422, 0.306]),
        (1000, 15, [0.125, 0.107, 0.183, 0.127]),
        (8400, 4, [0.108, 0.103, 0.126, 0.106]),
    ],
)
def test_average_bounds_on_beta_distributed_tasks_match_the_table(n, repeats, averages):
    rng = np.random.default_rng(0)
    samples = rng.binomial(75, rng.beta(2, 18, (repeats, n))) / 75
    budget = bounds.pac_bayes_budget(20, n, 0.05)
    found = [
        [
            bisect_kl_inverse(losses.mean(), math.log(20) / n),
            bounds.betting_bound(losses, 0.05),
            bisect_kl_inverse(losses.mean(), budget),
            bounds.log_form_bound(losses, budget),
        ]
        for losses in samples
    ]
    assert np.mean(found, axis=0) == pytest.approx(averages, abs=0.003)


@pytest.mark.parametrize(("n", "limit"), [(100, 0.102), (1000, 0.063), (8400, 0.054)])
def test_the_binomial_limit_leaves_exactly_delta_in_the_tail(n, limit):
    found = bounds.binomial_bound(n // 20, n, 0.05)
    assert found == pytest.approx(limit, abs=5e-4)
    assert binom.cdf(n // 20, n, found) == pytest.approx(0.05)
    assert bounds.binomial_bound(n, n, 0.05) == 1


def test_a_small_spread_helps_with_84_blocks_of_classes():
    assert bounds.held_out_bound(0.05, 423 // 5, 0.05) == pytest.approx(0.130, abs=1e-3)
    losses = np.tile([0.025, 0.075], 42)  # The spread of 75 queries at this error rate.
    assert bounds.betting_bound(losses, 0.05) == pytest.approx(0.097, abs=1e-3)


@pytest.mark.parametrize(
    ("m", "nats", "particles", "split"),
    [(100, [109, 31, 6], 0.27, 0.23), (250, [280, 86, 23], 0.20, 0.18)],
)
def test_what_one_task_can_afford_matches_the_table(m, nats, particles, split):
    for allowed, target in zip(nats, [0.8, 0.5, 0.3], strict=True):
        assert bounds.task_kl_bound(0.1, allowed - 1, m, 0.05) < target
        assert bounds.task_kl_bound(0.1, allowed + 1, m, 0.05) > target
    assert bounds.held_out_bound(0.1, m, 0.05 / 256) == pytest.approx(particles, abs=0.005)
    assert bounds.held_out_bound(0.1, m // 2, 0.05) == pytest.approx(split, abs=0.005)


@given(some_losses)
def test_the_betting_bound_ignores_order_and_rises_with_the_losses(losses):
    value = bounds.betting_bound(losses, 0.05)
    assert losses.mean() <= value <= bounds.betting_bound(np.sqrt(losses), 0.05) + 1e-12
    assert value == pytest.approx(bounds.betting_bound(np.sort(losses), 0.05), abs=1e-12)


@given(some_losses, st.floats(1e-3, 3))
def test_the_log_form_is_the_minimum_over_bets_and_no_worse_than_the_kl_inverse(losses, budget):
    bets = 1 + np.exp(np.linspace(-20, 8, 3000))[:, None]
    best = min(1, (bets[:, 0] - np.exp(np.log(bets - losses).mean(1) - budget)).min())
    value = bounds.log_form_bound(losses, budget)
    assert value == pytest.approx(best, abs=1e-4)
    assert losses.mean() <= value <= bisect_kl_inverse(losses.mean(), budget) + 1e-6


@given(st.integers(0, 30), st.floats(1e-3, 3))
def test_the_log_form_equals_the_kl_inverse_on_zeros_and_ones(n_ones, budget):
    gap = bounds.log_form_bound(np.arange(30) < n_ones, budget)
    gap -= bisect_kl_inverse(n_ones / 30, budget)
    assert -1e-12 <= gap <= 1e-6


def test_monte_carlo_bounds_shrink_towards_the_exact_ones_from_above():
    exact = bounds.kl_inverse(0.09, 0.1), bounds.log_form_bound(LOSSES, 0.1)
    few, many = (bounds.monte_carlo_bounds(np.tile(LOSSES, (n, 1)), 0.1, 0.01) for n in (1, 5000))
    assert np.all(np.less(exact, many)) and np.all(np.less(many, few))
    assert many == pytest.approx(exact, abs=0.005)


def test_a_draw_that_the_prior_favours_pays_nothing_rather_than_less():
    assert bounds.pac_bayes_budget(-100, 10, 0.05) == 0
    assert bounds.pac_bayes_kl_bound(0.2, -100, 10, 0.05) == 0.2
    with pytest.raises(ValueError, match="divergence"):
        bounds.pac_bayes_budget(math.nan, 10, 0.05)


@given(st.floats(0, 1), st.floats(0, 50), st.integers(2, 2000))
def test_the_kl_form_is_no_worse_than_the_square_root_forms(empirical, kl, n):
    value = bounds.pac_bayes_kl_bound(empirical, kl, n, 0.05)
    assert value <= bounds.square_root_bound(empirical, kl, n, 0.05)
    assert value <= bounds.mr_maml_bound(empirical, kl, n, 15, 0.05)


def test_the_closed_forms_match_values_worked_out_separately():
    log, root = math.log, math.sqrt
    gibbs = (50 + 2 * 5) ** 2 / 800
    mlap = 0.1 + root((3 + log(80)) / 2)
    mlap += (root((4 + log(4000)) / 98) + root((12 + log(4000)) / 98)) / 2
    pairs = [
        (bounds.square_root_bound(0.1, 5, 100, 0.05), 0.1 + root((5 + log(400)) / 200)),
        (bounds.mr_maml_bound(0.1, 5, 51, 9, 0.05), 0.1 + 0.35 * root(5 + log(10200))),
        (bounds.mlap_bound(0.1, 3, [1, 9], 50, 0.05), mlap),
        (bounds.task_linear_bound(0.1, 5, 100, 0.05, 50), 0.1625 + (5 + log(20)) / 50),
        (bounds.gibbs_log_moment(100, 50, 5), gibbs),
        (bounds.meta_testing_bound(0.1, 100, 0.05, 50, 5), 0.1 + (gibbs + log(20)) / 50),
        (bounds.meta_adaptation_bound(0.1, 2, 100, 0.05, 50, 5), 0.14 + (gibbs + log(20)) / 50),
    ]
    for found, expected in pairs:
        assert found == pytest.approx(expected)


def test_the_kl_version_of_the_mlap_bound_inverts_twice_and_is_tighter():
    rows = bisect_kl_inverse(0.1, (3 + 200 + math.log(40 * 40.303)) / 1000)
    tasks = bisect_kl_inverse(rows, (3 + math.log(40 * 13.210)) / 100)
    arguments = 0.1, 3, [2] * 100, 10, 0.05
    assert bounds.mlap_kl_bound(*arguments) == pytest.approx(tasks, abs=1e-5)
    assert bounds.mlap_kl_bound(*arguments) < bounds.mlap_bound(*arguments)


@given(some_losses, st.floats(0, 50))
def test_the_gibbs_hyper_posterior_bound_is_never_below_the_one_with_the_exact_kl(losses, gamma):
    weights = np.exp(-gamma * losses) / np.exp(-gamma * losses).sum()
    adapted, kl = min(1, weights @ losses), max(0, weights @ np.log(weights * len(losses)))
    rest = 500, 0.05, 200, 10
    relaxed = bounds.gibbs_hyper_posterior_bound(adapted, losses.mean(), *rest, gamma)
    assert bounds.meta_adaptation_bound(adapted, kl, *rest) <= relaxed + 1e-12
