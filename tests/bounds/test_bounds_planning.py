import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skmeta import bounds


def real_bound(losses, kl, elementary=False):
    if kl is not None and len(losses) > 5000:
        return bounds.log_form_bound(losses, bounds.pac_bayes_budget(kl, len(losses), 0.05))
    if len(losses) > 5000:
        return bounds.betting_bound(losses, 0.05)
    if kl is None and not elementary:
        return bounds.dirichlet_bound(losses, 0.05)
    return bounds.weighted_betting_bound(losses, 0.05, divergence=kl or 0)


@given(st.integers(0, 999), st.floats(0.03, 0.2), st.sampled_from([None, 0, 20]))
def test_the_planned_count_suffices_for_any_losses_with_that_mean_and_spread(seed, margin, kl):
    pattern = np.random.default_rng(seed).beta(0.3, 2, 5)
    n = bounds.tasks_needed(pattern.mean() + margin, pattern.mean(), spread=pattern.std(), kl=kl)
    assert real_bound(np.tile(pattern, math.ceil(n / 5)), kl) <= pattern.mean() + margin + 1e-9


@pytest.mark.parametrize("target", [0.15, 0.1003])
@pytest.mark.parametrize(("kl", "elementary"), [(None, False), (None, True), (20, False)])
def test_the_plan_is_exact_when_all_tasks_err_alike(kl, elementary, target):
    n = bounds.tasks_needed(target, 0.1, spread=0, kl=kl, elementary=elementary)
    enough, too_few = (real_bound(np.full(count, 0.1), kl, elementary) for count in (n, n - 1))
    assert enough <= target + 1e-9 and too_few > target - 1e-9


@pytest.mark.parametrize("kl", [None, 20])
def test_the_default_plan_is_for_tasks_that_are_all_right_or_all_wrong(kl):
    tens, pattern = math.ceil(bounds.tasks_needed(0.15, 0.1, kl=kl) / 10), np.eye(10)[0]
    assert real_bound(np.tile(pattern, tens), kl) <= 0.15
    assert real_bound(np.tile(pattern, tens - 1), kl) > 0.15


def test_a_spread_beyond_what_the_mean_allows_is_the_worst_case():
    assert bounds.tasks_needed(0.2, 0.1, spread=5) == bounds.tasks_needed(0.2, 0.1)


@pytest.mark.parametrize(
    "change",
    [{"target": 0.1}, {"target": 1}, {"target": 0.1 + 1e-9}, {"kl": math.inf}, {"spread": -1}],
)
def test_a_plan_that_cannot_be_met_is_refused(change):
    with pytest.raises(ValueError, match=r"target|spread"):
        bounds.tasks_needed(**{"target": 0.2, "error": 0.1} | change)
