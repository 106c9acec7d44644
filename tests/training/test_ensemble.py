"""Who learns from which tasks in the Gaussian head, and what its scales say."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from toys import assert_same, line_pairs, quick

from skmeta import PACBUSMetaRegressor, Task
from skmeta.fitting.ensemble import deal_folds
from skmeta.networks.likelihoods import Gaussian, Outputs, QuasiPoisson

pytestmark = pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")


def head(*kind, **params):
    return quick(*kind, **{"base_learner": "bayes", "max_epochs": 1, "batch_size": 4} | params)


def tasks_with_random_slopes(n_tasks, noise):
    """Tasks differ in their level, by 1, and in the slope of the first column, by 1."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_tasks, 24, 3))
    level, slope = rng.normal(size=(2, n_tasks, 1))
    return list(
        zip(X, level + slope * X[..., 0] + noise * rng.normal(size=X.shape[:2]), strict=True)
    )


def test_each_task_is_kept_from_exactly_one_member():
    tasks = [Task(X[:8], y[:8], X[8:], y[8:], certifiable=False) for X, y in line_pairs(4)]

    def first_layers(tasks):
        model = head(label_space="shared", module=torch.nn.Identity()).fit(tasks).prior_net_.module_
        return model.gaussian.named(model.gaussian.prior_mean)["learner.first.weight"][0]

    usual = first_layers(tasks)
    blind = []
    for place, task in enumerate(tasks):
        changed = [*tasks[:place], replace(task, y_query=1 - task.y_query), *tasks[place + 1 :]]
        blind += np.flatnonzero((first_layers(changed) == usual).flatten(1).all(1)).tolist()
    assert sorted(blind) == [0, 1, 2, 3]


def test_scales_are_refitted_though_training_leaves_them_where_they_began():
    tasks = tasks_with_random_slopes(20, noise=0.02)
    start = head(PACBUSMetaRegressor, max_epochs=0).fit(tasks).scales_
    refitted = head(PACBUSMetaRegressor, max_epochs=2, lr=1e-9).fit(tasks).scales_
    assert start["noise"] == pytest.approx(0.5) and refitted["noise"] < 0.35


def test_scales_name_the_ways_in_which_tasks_differ():
    tasks = tasks_with_random_slopes(120, noise=0.3)
    scales = head(PACBUSMetaRegressor, max_epochs=6, batch_size=16).fit(tasks).scales_
    unit = np.std([y for _, y in tasks])
    assert scales["noise"] * unit == pytest.approx(0.3, rel=0.25)
    assert scales["slopes"][0] > 3 * scales["slopes"][1:].max()
    assert not hasattr(quick().fit(line_pairs(4)), "scales_")
    assert "noise" not in head(label_space="shared", max_epochs=0).fit(line_pairs(4)).scales_


def test_many_tasks_at_once_are_answered_as_a_few_are():
    tasks = tasks_with_random_slopes(150, noise=0.1)
    model = head(PACBUSMetaRegressor).fit(tasks[:8])
    assert_same(model.predict(tasks)[:5], model.predict(tasks[:5]), atol=1e-4)


def test_a_group_lies_in_one_fold():
    groups = np.random.default_rng(0).integers(9, size=60)
    folds = deal_folds(groups, 4, np.random.default_rng(0))
    assert sorted(np.concatenate(folds)) == list(range(60))
    assert sum(len(set(groups[fold])) for fold in folds) == 9


def test_members_that_disagree_widen_the_mixture():
    means, variances = torch.tensor([[1.0], [5.0]]), torch.tensor([[0.5], [1.5]])
    numbers = Gaussian().mixture(Outputs(means, variances))
    amounts = QuasiPoisson(1.0).mixture(Outputs(means.log(), variances))
    assert_same([numbers.values, amounts.values.exp()], [[3.0], [3.0]], atol=1e-6)
    assert_same([numbers.variance, amounts.variance], [[5.0], [5.0]], atol=1e-6)


@pytest.mark.parametrize("base_learner", ["gd", "bayes"])
def test_a_group_with_many_tasks_trains_as_one(base_learner):
    X = np.zeros((8, 1))
    loud = [Task(X[:2], [0, 1], X, [1] * 8, group="loud") for _ in range(60)]
    others = [Task(X[:2], [0, 1], X, [0] * 8, group=number) for number in range(19)]
    model = head(base_learner=base_learner, label_space="shared", prior_size=1, lr=0.1)
    with warnings.catch_warnings(action="ignore"):
        model.set_params(max_epochs=3, batch_size=16).fit(loud + others)
    assert model.predict_proba(others[:1])[0][0, 1] < 0.2  # By tasks it would be 0.76.
