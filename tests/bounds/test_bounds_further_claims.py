"""Comparisons, thresholds, alarms, shifts and one calibrated task, as formulas."""

import math

import numpy as np
import pytest
from scipy.stats import binom

from skmeta import bounds
from skmeta.bounds.betting import Betting, alarm_wealth, first_alarm
from skmeta.bounds.dirichlet import Dirichlet
from skmeta.bounds.kl import kl_shift_bound
from skmeta.bounds.thresholds import (
    calibration_factor,
    certified_level_count,
    confidence_levels,
    marginal_threshold,
    pac_threshold,
)

LOSSES = np.tile([0, 0.05, 0.1, 0.1, 0.2], 20)
TASKS = [np.arange(1, 2 + i % 4) / (2 + i % 4) * (i + 1) / 40 for i in range(40)]
SCORES = np.concatenate(TASKS)
GROUPS = np.repeat(np.arange(40), [len(task) for task in TASKS])


def near(value):
    return pytest.approx(value, abs=1e-6)


def test_known_thresholds():
    assert marginal_threshold(SCORES, GROUPS, 0.2) == near(0.43125)
    assert pac_threshold(SCORES, GROUPS, 0.2, 0.05, Dirichlet()) == near(0.4875)


@pytest.mark.parametrize("inequality", [Dirichlet(), Betting(), Betting(2.0)])
@pytest.mark.parametrize("bad_share", [None, 0.25])
def test_the_pac_threshold_is_the_first_whose_bound_suffices(inequality, bad_share):
    def suffices(threshold):
        missed = np.array([np.mean(task > threshold) for task in TASKS])
        if bad_share:
            return inequality.bound(missed > 0.3, 0.05) <= bad_share
        return inequality.bound(missed, 0.05) <= 0.3

    found = pac_threshold(SCORES, GROUPS, 0.3, 0.05, inequality, bad_share=bad_share)
    assert found == next(filter(suffices, np.unique(SCORES)))


def test_too_few_groups_give_no_threshold():
    assert marginal_threshold(range(8), range(8), 0.1) == math.inf
    assert marginal_threshold(range(9), range(9), 0.1) == 8
    assert pac_threshold(range(28), range(28), 0.1, 0.05, Dirichlet()) == math.inf
    assert pac_threshold(range(29), range(29), 0.1, 0.05, Dirichlet()) == 28
    assert marginal_threshold([0] * 8 + [math.inf], range(9), 0.1) == math.inf


def test_a_weight_counts_as_repeating_the_row():
    weights = np.random.default_rng(0).integers(1, 9, len(SCORES))
    repeated = marginal_threshold(SCORES.repeat(weights), GROUPS.repeat(weights), 0.3)
    assert marginal_threshold(SCORES, GROUPS, 0.3, weights=weights) == repeated


def test_abstention_stops_at_the_first_level_that_fails():
    assert Dirichlet().bound([0] * 55, 0.05, [0.5] * 55) == near(0.100685)
    assert Dirichlet().bound([0] * 56, 0.05, [0.5] * 56) == near(0.099021)
    wrong = np.outer([0, 0.2, 0], np.ones(56))
    answered = np.outer([0.5, 0.6, 1], np.ones(56))
    assert certified_level_count(wrong, answered, 0.1, 0.05, Dirichlet()) == 1
    assert certified_level_count(wrong[:, 1:], answered[:, 1:], 0.1, 0.05, Dirichlet()) == 0
    assert certified_level_count(0 * wrong, answered, 0.1, 0.05, Dirichlet()) == 3


def test_confidence_levels_answer_their_shares_of_each_group_alike():
    levels = confidence_levels(SCORES, GROUPS)
    answered = [np.mean([np.mean(task >= level) for task in TASKS]) for level in levels]
    assert answered == pytest.approx([0.51, 0.61, 0.71, 0.81, 0.91, 1], abs=0.021)


def test_a_known_alarm():
    wealth = alarm_wealth([0.3] * 20, 0.13)
    assert wealth[2].mean() == near(6.860263)
    assert first_alarm(wealth, 1000, 0.05) == 16
    assert first_alarm(wealth[:15], 1000, 0.05) is None


def test_the_alarm_follows_its_recursion_can_be_resumed_and_stays_finite():
    losses = np.random.default_rng(0).beta(2, 12, 300)
    wealth = np.zeros(5)
    for loss in losses:
        wealth = (wealth + 1) * (1 + np.array([0.05, 0.1, 0.2, 0.4, 0.8]) * (loss / 0.13 - 1))
    resumed = alarm_wealth(losses[120:], 0.13, alarm_wealth(losses[:120], 0.13)[-1])
    assert resumed[-1] == pytest.approx(wealth, rel=1e-9)
    assert np.isfinite(alarm_wealth(np.ones(5000), 0.01)).all()


def test_known_shifts():
    assert kl_shift_bound(0.13, 0.1) == near(0.301244)
    assert [kl_shift_bound(0.13, kl) for kl in (0, 2.1, math.inf)] == [0.13, 1, 1]


def test_the_kl_shift_bound_is_attained_by_a_coin_which_the_other_inverse_misses():
    shift = bounds.binary_kl(0.9, 0.6)
    assert kl_shift_bound(0.6, shift) == near(0.9)
    assert bounds.kl_inverse(0.6, shift) < 0.87


def test_a_known_calibrated_bound():
    def factor(n):
        return calibration_factor(np.arange(n) % 5, [100] * n, [0.1] * n, 0.05)

    assert 0.08 * factor(50) == near(0.037242)
    assert factor(39) < factor(38) == math.inf


def test_queries_in_quotas_need_their_own_limit():
    def worst_chance_below(quotas):
        limits = np.array(
            [calibration_factor([x], [6], [1], 1 - 1e-12, quotas=quotas) for x in range(7)]
        )
        rates = np.linspace(0, 1, 21)
        return max(
            np.convolve(binom.pmf(range(4), 3, one), binom.pmf(range(4), 3, other))
            @ (limits < (one + other) / 2)
            for one in rates
            for other in rates
        )

    assert worst_chance_below(quotas=True) <= 0.5 < worst_chance_below(quotas=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: marginal_threshold([0.1, math.nan], [0, 1], 0.1), "NaN"),
        (lambda: marginal_threshold([0.1, 0.2], [0, 2], 0.1), "numbered"),
        (lambda: marginal_threshold([0.1, 0.2], [0, 1], 90), "alpha"),
        (lambda: calibration_factor([3], [2], [1], 0.05), "errors"),
        (lambda: calibration_factor([1], [2], [0], 0.05), "difficulty"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
