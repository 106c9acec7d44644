"""The two base bounds, against known values, independent computations and exact coverage."""

import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import multinomial

from skmeta import bounds
from skmeta.bounds.betting import Betting, even_betting
from skmeta.bounds.dirichlet import Dirichlet, chance_of_positive_sum
from skmeta.bounds.planning import choose_inequality

LOSSES = np.tile([0, 0.05, 0.1, 0.1, 0.2], 20)
BOTH = pytest.mark.parametrize("inequality", [Dirichlet(), Betting()], ids=lambda each: each.name)
SAMPLES = st.lists(st.floats(0, 1), min_size=1, max_size=25).map(np.array)
QUICK = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def test_known_values():
    assert bounds.dirichlet_bound(LOSSES, 0.05) == pytest.approx(0.119256, abs=1e-6)
    assert bounds.dirichlet_bound(np.arange(30) < 3, 0.05) == pytest.approx(0.238598, abs=1e-6)
    assert bounds.weighted_betting_bound(LOSSES, 0.05) == pytest.approx(0.122459, abs=1e-6)
    drawn = bounds.weighted_betting_bound(LOSSES, 0.05, divergence=5)
    assert drawn == pytest.approx(0.166898, abs=1e-6)
    totals = np.tile([0, 0.5, 1, 0.25, 0.5], 20)
    assert Dirichlet().bound(LOSSES, 0.05, totals) == pytest.approx(0.259707, abs=1e-6)
    assert bounds.mcallester_bound(0.1, 5, 101, 0.05) == pytest.approx(0.351106, abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_the_race_equals_the_partial_fractions_in_exact_arithmetic(seed):
    coefficients = np.random.default_rng(seed).normal(-0.4, 1, 5 + 8 * seed)
    exact = [Fraction(value) for value in coefficients]
    chance = sum(math.prod(a / (a - z) for z in exact if z != a) for a in exact if a > 0)
    assert chance_of_positive_sum(coefficients) == pytest.approx(float(chance), rel=1e-13)


def test_the_dirichlet_bound_is_the_quantile_of_a_randomly_weighted_mean():
    rng = np.random.default_rng(0)
    losses = rng.beta(1, 4, 12)
    means = rng.dirichlet(np.ones(13), 200_000) @ np.append(losses, 1)
    assert bounds.dirichlet_bound(losses, 0.1) == pytest.approx(np.quantile(means, 0.9), abs=1e-3)


@pytest.mark.parametrize(("ones", "n"), [(0, 1), (1, 2), (7, 7), (40, 300), (2400, 5000)])
@pytest.mark.parametrize("delta", [0.05, 1e-30])
def test_on_coins_it_is_the_binomial_limit_rounded_up(ones, n, delta):
    gap = bounds.dirichlet_bound(np.arange(n) < ones, delta) - bounds.binomial_bound(ones, n, delta)
    assert 0 <= gap < 1e-9


@pytest.mark.parametrize("n", [16, 50, 200])
def test_on_equal_losses_it_is_the_least_that_any_bound_can_be(n):
    floor = 0.2 + 0.8 * (1 - 0.05 ** (1 / n))
    assert 0 <= bounds.dirichlet_bound([0.2] * n, 0.05) - floor < 1e-9


@pytest.mark.parametrize("divergence", [-1.0, 0.0, 7.5])
def test_the_weighted_wealth_crosses_its_goal_just_below_the_bound(divergence):
    def wealth(p):
        stakes = {1.01: 0.6, 1.3: 0.2, 2: 0.1, 4: 0.05, 11: 0.05}
        return sum(
            stake * mpmath.fprod((mpmath.mpf(b) - loss) / (mpmath.mpf(b) - p) for loss in LOSSES)
            for b, stake in stakes.items()
        )

    bound = bounds.weighted_betting_bound(LOSSES, 0.05, divergence=divergence)
    with mpmath.workdps(40):
        assert wealth(bound - 1e-10) < mpmath.exp(divergence) / 0.05 <= wealth(bound)


@QUICK
@given(SAMPLES, st.floats(1e-9, 0.99))
def test_the_dirichlet_bound_lies_between_the_mean_and_the_others(losses, delta):
    others = [bounds.weighted_betting_bound(losses, delta), bounds.betting_bound(losses, delta)]
    assert losses.mean() <= bounds.dirichlet_bound(losses, delta) <= min(others) + 1e-9 <= 1 + 1e-9
    assert even_betting().bound(losses, delta) == pytest.approx(others[1], abs=1e-9)


@BOTH
@QUICK
@given(SAMPLES, st.randoms(use_true_random=False))
def test_a_ratio_ignores_order_and_empty_samples_and_agrees_with_its_test(inequality, totals, rng):
    losses = totals * [rng.random() for _ in totals]
    bound = inequality.bound(losses, 0.1, totals)
    padded = inequality.bound(np.append(losses[::-1], 0), 0.1, np.append(totals[::-1], 0))
    assert padded == pytest.approx(bound, abs=1e-9)
    assert inequality.proves(losses, min(1, bound + 1e-9), 0.1, totals)
    assert not inequality.proves(losses, bound - 1e-8, 0.1, totals)
    whole = inequality.bound(losses, 0.1, np.ones(len(losses)))
    assert whole == pytest.approx(inequality.bound(losses, 0.1), abs=1e-9)


@BOTH
def test_nothing_is_proved_by_total_losses_or_by_no_rows(inequality):
    assert inequality.bound([1, 1, 1], 0.05) == 1
    assert inequality.bound([0.5] * 99, 0.05, [0.5] * 99) == 1
    assert inequality.bound([0] * 99, 0.05, [0] * 99) == 1


@BOTH
@pytest.mark.parametrize("totals", [(1, 1, 1), (0.4, 0.2, 1), (1, 0.3, 1)])
def test_no_law_on_three_points_fails_more_often_than_delta(inequality, totals):
    levels = np.array([0, 0.15, 1])
    counts = np.array([(i, j, 10 - i - j) for i in range(11) for j in range(11 - i)])
    values = [inequality.bound(levels.repeat(row), 0.2, np.repeat(totals, row)) for row in counts]
    failures = []
    for ones, share in itertools.product(np.linspace(0.02, 0.9, 45), [0.01, 0.5, 0.99]):
        chances = np.array([(1 - ones) * share, (1 - ones) * (1 - share), ones])
        truth = chances @ levels / (chances @ totals)
        failures.append(multinomial.pmf(counts, 10, chances) @ (values < truth))
    assert 0.05 < max(failures) <= 0.2


def test_running_bounds_are_the_bounds_of_each_beginning():
    losses = np.random.default_rng(0).beta(1, 5, 60)
    each = [bounds.weighted_betting_bound(losses[:n], 0.05) for n in range(1, 61)]
    assert Betting().running_bounds(losses, 0.05) == pytest.approx(each, abs=1e-9)


def test_an_endless_divergence_proves_nothing_and_a_negative_one_stops_at_the_mean():
    assert bounds.weighted_betting_bound(LOSSES, 0.05, divergence=math.inf) == 1
    assert 0.09 <= bounds.weighted_betting_bound(LOSSES, 0.05, divergence=-1e9) < 0.1


def test_the_dirichlet_bound_is_chosen_only_where_it_is_proved():
    assert choose_inequality(5000).name == "Dirichlet"
    for design in [{"stopped": True}, {"identical": False}, {"divergence": 0}, {"elementary": 1}]:
        assert choose_inequality(100, **design) == Betting()
    assert choose_inequality(5001, divergence=2) == even_betting(2)
    assert choose_inequality(5001, stopped=True, divergence=2) == Betting(2)


def test_the_kl_form_is_never_looser_than_mcallesters():
    for n, kl in itertools.product([2, 3, 10, 1000], [0, 3]):
        assert bounds.pac_bayes_kl_bound(0.1, kl, n, 0.5) <= bounds.mcallester_bound(
            0.1, kl, n, 0.5
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.dirichlet_bound([0.1, math.nan], 0.05), "must lie in"),
        (lambda: bounds.dirichlet_bound([], 0.05), "non-empty"),
        (lambda: bounds.dirichlet_bound([0.1], 95), "delta"),
        (lambda: bounds.dirichlet_bound(np.zeros(5001), 0.05), "Use betting_bound"),
        (lambda: bounds.weighted_betting_bound([0.1], 0.05, divergence=math.nan), "divergence"),
        (lambda: Betting().bound([0.5], 0.05, [0.4]), "above its total"),
        (lambda: bounds.mcallester_bound(0.1, 1, 1, 0.05), "at least 2"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
