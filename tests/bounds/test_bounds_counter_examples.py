"""Where we depart from Farid and Majumdar (2021) and Friedman and Meir (2023), and why."""

import math

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import binom, hypergeom

from skmeta import bounds
from skmeta.bounds.kl import bisect_kl_inverse


def unscaled_constants(k, radius=1):
    low, high = bounds.cross_entropy_range(k, radius)
    return np.multiply(bounds.linear_constants(k, 1, radius), high - low)


def change_from_one_label(k, step, row_weight):
    """After one step from zero on rows that all equal 1, when one row's label changes."""
    runs = [step * row_weight * (np.eye(k)[label] - 1 / k) for label in (0, 1)]
    return np.abs(log_softmax(runs[0]) - log_softmax(runs[1])).max()


def test_the_published_lipschitz_constant_is_below_the_slope_at_zero():
    published, (lipschitz, smoothness) = math.sqrt(3) / 4, unscaled_constants(4)
    assert published < np.linalg.norm(softmax(np.zeros(4)) - np.eye(4)[0]) <= lipschitz
    change = change_from_one_label(4, 0.1, 1 / 10)
    assert bounds.convex_stability(published, smoothness, 0.1, 1, 10) < change
    assert bounds.convex_stability(lipschitz, smoothness, 0.1, 1, 10) >= change


def test_curvature_does_not_peak_at_uniform_probabilities():
    p = np.array([0.5, 0.5, 0, 0])
    curvature = np.linalg.norm(np.diag(p) - np.outer(p, p), 2)
    assert math.sqrt(3 * 2 / 4**3) < math.sqrt(3) / 4 < curvature
    assert curvature == pytest.approx(unscaled_constants(4)[1])


@pytest.mark.parametrize(("k", "r"), [(2, 4), (4, 1)])
def test_the_published_loss_range_is_left_at_both_ends(k, r):
    best = (np.eye(k)[0] - 1 / k) * r / math.sqrt(1 - 1 / k)
    least, most = -log_softmax(best)[0], -log_softmax(-best)[0]
    low, high = bounds.cross_entropy_range(k, r)
    assert low - 1e-12 <= least < math.log1p((k - 1) * math.exp(-r))
    assert high + 1e-12 >= most > math.log1p((k - 1) * math.exp(r))


def test_one_ball_around_all_layers_does_not_bound_the_logits():
    bias = math.sqrt(0.5)
    weight = math.sqrt((4**2 - bias**2) / 2)  # The norm of the first layer, and of the second's.
    output = weight * (math.sqrt(2) * weight) + bias
    published_loss = (np.logaddexp(0, math.sqrt(2) * output) - math.log1p(math.exp(-4))) / 4
    assert (output, published_loss) == pytest.approx((11.67, 4.12), abs=0.005)
    assert output <= bounds.mlp_constants(2, 1, [weight, math.hypot(weight, bias)])[0]


def test_sgd_in_a_fixed_order_breaks_the_stability_that_a_full_batch_keeps():
    beta = bounds.convex_stability(*unscaled_constants(2), 0.1, 1, 10)
    assert change_from_one_label(2, 0.1, 1 / 10) <= beta < change_from_one_label(2, 0.1, 1)


def test_the_stability_of_nonconvex_sgd_falls_as_weights_grow_while_ours_rises():
    constants = [(n**3, n**3 * (n + n**2 + n**3)) for n in (1, 2, 4)]
    published = [bounds.nonconvex_sgd_stability(*pair, 0.5, 1, 10) for pair in constants]
    assert published == pytest.approx([0.185, 0.122, 0.111], abs=1e-3)
    assert np.all(np.diff([bounds.smooth_stability(*pair, 0.5, 1, 10) for pair in constants]) > 0)


def test_the_stability_term_pays_for_row_weights_and_not_for_equal_halves():
    true_loss, beta, m, n = 0.5, 0.2, 4, 250
    support_loss = true_loss - beta  # A learner that takes beta off each row it has seen.
    term = bounds.stability_term(beta, m, n)
    assert (support_loss + true_loss) / 2 + term < true_loss
    assert (m * support_loss + n * true_loss) / (m + n) + term == pytest.approx(true_loss)


def test_a_sum_over_draws_is_refused_where_a_mean_belongs():
    losses = np.full((10, 5), 0.3)
    with pytest.raises(ValueError, match="must lie in"):
        bounds.kl_inverse(losses.sum(0)[0], 0.1)
    assert 0.3 < min(bounds.monte_carlo_bounds(losses, 0.1, 0.05)) < 1


def test_counting_episodes_of_one_pool_fails_for_new_classes_and_counting_blocks_does_not():
    risk, ruinous = 1 - 0.98**5, np.arange(20)

    def chance_of_failing(n, rate):
        enough = next(j for j in range(n) if bisect_kl_inverse(j / n, math.log(20) / n) >= risk)
        return binom.cdf(enough - 1, n, rate)

    in_pool = chance_of_failing(1000, hypergeom.sf(0, 100, ruinous, 5))
    assert binom.pmf(ruinous, 100, 0.02) @ in_pool == pytest.approx(0.4, abs=0.02)
    assert chance_of_failing(100 // 5, risk) <= 0.05


def test_the_moment_of_a_mean_of_rows_shrinks_with_their_number():
    assert bounds.gibbs_log_moment(100, 10, 0) == pytest.approx(0.125)


def test_the_kl_form_beats_a_grid_of_lambdas_that_pays_for_itself():
    grid = np.geomspace(1, 1000, 20)
    best = min(bounds.task_linear_bound(0.1, 5, 100, 0.05 / len(grid), lam) for lam in grid)
    assert bounds.task_kl_bound(0.1, 5, 100, 0.05) < best


def test_theorem_3_5_of_friedman_and_meir_certifies_coin_flips_as_better_than_chance():
    """Each prior holds e^470 random classifiers. Keep the priors that hold a perfect fit."""
    m, tau, log_size, delta = 10_000, 1000, 470, 0.05
    hyper_kl = m * math.log(2) - log_size
    # The Gibbs weight of all the other classifiers, against 1 for the perfect fit.
    empirical = math.exp(log_size + m * math.log((1 + math.exp(-tau / m)) / 2))
    budget = 2 * (tau / m) ** 2 + tau / m * math.sqrt(2 * math.log(4 / delta) / m)
    budget += (hyper_kl + math.log(4 * math.sqrt(m) / delta)) / m
    assert empirical < 1e-7
    assert bounds.kl_inverse(empirical, budget) == pytest.approx(0.488, abs=1e-3)

    assert bounds.task_kl_bound(0, hyper_kl + log_size - 1e-3, m, delta) >= 0.5
    for lam in np.geomspace(1e2, 1e6, 50):
        assert bounds.meta_adaptation_bound(0, hyper_kl, m, delta, lam, tau) >= 0.5


def test_the_hyper_kl_pays_for_the_width_of_every_parameter():
    assert bounds.mlap_hyper_kl([0], 0.001, 100) == pytest.approx(11.0, abs=0.02)
    assert bounds.mlap_hyper_kl(np.zeros(1000), 0.001, 100) == pytest.approx(11_013, abs=1)


def test_subtracting_the_confidence_term_certifies_a_lucky_classifier_as_nearly_perfect():
    m, delta, size, risk = 100, 0.1, 2100, 0.05

    def implemented(kl):
        return math.sqrt((kl - math.log(2 * m / delta)) / (2 * m - 1))

    assert implemented(20) == pytest.approx(0.250, abs=1e-3)
    assert 1 - (1 - (1 - risk) ** m) ** size > 0.999  # One of them makes no error on the rows.
    assert implemented(math.log(size)) < risk < bounds.task_kl_bound(0, math.log(size), m, delta)
