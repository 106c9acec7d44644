"""Weights that can do nothing say so, and small work leaves idle threads alone."""

import numpy as np
import pytest
import torch
from torch import nn
from toys import blob_tasks, quick

TASKS = blob_tasks(8)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"kl_weight": np.inf, "stability_weight": 1}, "stability_weight .* kl_weight=inf"),
        ({"kl_weight": 1, "prior_std": 0}, "kl_weight .* prior_std=0"),
        ({"kl_weight": 1, "prior_size": 1}, "kl_weight .* no task is left"),
        ({"stability_weight": 1, "inner_steps": 0}, "stability_weight .* inner_steps=0"),
    ],
)
def test_a_weight_that_has_no_effect_says_why(params, message):
    with pytest.warns(UserWarning, match=message) as caught:
        said = quick(**params).fit(TASKS)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning):
        other = quick(**params | {message.split()[0]: 50}).fit(TASKS)
    np.testing.assert_array_equal(*(np.stack(m.predict_proba(TASKS)) for m in (said, other)))


@pytest.mark.filterwarnings("error")
def test_weights_that_act_are_not_warned_of():
    quick(kl_weight=1, stability_weight=1).fit(TASKS)


@pytest.mark.parametrize(("width", "threads"), [(4, 1), (2**16, 2)])
def test_only_small_work_runs_on_one_thread_and_the_setting_comes_back(width, threads):
    seen = []

    class Noting(nn.Linear):
        def forward(self, x):
            seen.append(torch.get_num_threads())
            return super().forward(x)[:, :4]

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        tasks = blob_tasks(2, queries=150)
        model = quick(module=Noting(4, width), max_epochs=1).fit(tasks)
        assert seen[-1] == threads and torch.get_num_threads() == 2
        seen.clear()
        model.predict(tasks)
        assert set(seen) == {threads} and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
