import math
from dataclasses import replace

import numpy as np
import pytest
from torch import nn
from toys import line_pairs, quick

from skmeta import CertificateWarning, Task, bounds, sample_tasks
from skmeta.datasets import make_circle_tasks


def scaled(probabilities, n_classes=2, logit_norm=4.0):
    low, high = bounds.cross_entropy_range(n_classes, logit_norm)
    return (-np.log(probabilities) - low) / (high - low)


def largest_swap_effect(estimator, n_classes, m, rng, logit_norm):
    """Climb towards the support, replacement and test point for which one row matters most."""

    def effects(X, y):
        # Rows 0 and 1 replace each other; row 2 is the test point; the others stay.
        tasks = [
            Task(np.r_[x[[i]], x[3:]], np.r_[labels[[i]], labels[3:]], x[[2]])
            for x, labels in zip(X, y, strict=True)
            for i in (0, 1)
        ]
        losses = scaled(np.vstack(estimator.predict_proba(tasks)), n_classes, logit_norm)
        return np.abs(losses[::2] - losses[1::2]).max(1)

    X, y = 30 * rng.normal(size=(60, m + 2, 2)), rng.integers(n_classes, size=(60, m + 2))
    X[:30, 1:3] = X[:30, :1]
    best = effects(X, y)
    for _ in range(12):
        new_X = X + 10 * rng.normal(size=X.shape) * (rng.random((60, m + 2, 1)) < 0.3)
        new_y = np.where(rng.random(y.shape) < 0.2, rng.integers(n_classes, size=y.shape), y)
        found = effects(new_X, new_y)
        better = found > best
        X[better], y[better], best = new_X[better], new_y[better], np.maximum(best, found)
    return best.max()


def fitted_for_swaps(n_classes, m, **params):
    rng = np.random.default_rng(0)
    tasks = [(rng.normal(size=(m, 2)), (np.arange(m) + i) % n_classes) for i in range(8)]
    return quick(bound="stability", **{"module": nn.Identity(), "max_epochs": 0} | params).fit(
        tasks
    )


@pytest.mark.parametrize(
    ("n_classes", "params"),
    [
        (2, {"inner_steps": 1, "inner_lr": 0.2}),
        (2, {"inner_steps": 5, "inner_lr": 4.0, "max_logit_norm": 1.0}),
        (4, {"inner_steps": 3, "inner_lr": 1.0, "module": None, "max_epochs": 20, "lr": 0.1}),
        (
            3,
            {
                "inner_steps": 2,
                "inner_lr": 0.3,
                "module": None,
                "adapt_params": "all",
                "max_epochs": 20,
                "lr": 0.3,
            },
        ),
    ],
    ids=str,
)
def test_no_swap_of_one_row_changes_the_loss_by_more_than_beta(n_classes, params):
    estimator = fitted_for_swaps(n_classes, 10, **params)
    beta = estimator.net_.module_.learner.beta(10)
    found = largest_swap_effect(
        estimator, n_classes, 10, np.random.default_rng(1), estimator.max_logit_norm
    )
    assert 0.01 * beta < found <= beta


def test_the_published_constant_fails_the_swap_search():
    estimator = fitted_for_swaps(4, 10, inner_steps=1, inner_lr=0.5, max_logit_norm=1.0)
    found = largest_swap_effect(estimator, 4, 10, np.random.default_rng(1), 1.0)
    low, high = bounds.cross_entropy_range(4, 1.0)
    published_lipschitz = math.sqrt(3) / 4 / (high - low)
    assert 2 * published_lipschitz**2 * 0.5 * (high - low) / 10 < found / 2
    assert found <= estimator.net_.module_.learner.beta(10)


@pytest.mark.parametrize("n_queries", [0, 30])
def test_the_certificate_is_the_bound_on_all_rows_plus_the_stability_term(n_queries):
    tasks = make_circle_tasks(40, n_support=20, n_queries=n_queries, random_state=0)
    tasks = [
        Task(t.X_support, t.y_support, t.X_query, t.y_query, certifiable=i >= 20)
        for i, t in enumerate(tasks)
    ]
    estimator = quick(bound="stability", inner_lr=0.5, inner_steps=3).fit(tasks)
    losses = []
    for task in tasks[20:]:
        X, y = task.X_support, task.y_support
        if n_queries:
            X, y = np.r_[X, task.X_query], np.r_[y, task.y_query]
        probabilities = estimator.adapt(task.X_support, task.y_support).predict_proba(X)
        losses.append(scaled(probabilities[np.arange(len(y)), y]).mean())
    low, high = bounds.cross_entropy_range(2, 4.0)
    term = 2 * (2 / (high - low) ** 2) * 0.5 * (high - low) * 3 / (20 + n_queries)
    certificate = estimator.certificate_()
    assert certificate.stability == pytest.approx(term)
    assert certificate == pytest.approx(bounds.dirichlet_bound(losses, 0.05) + term, abs=1e-6)
    assert certificate.error_bound == pytest.approx(
        min(1, certificate * (high - low) / (math.log(2) - low))
    )
    assert "scaled cross-entropy" in str(certificate) and "expected error" in str(
        certificate.summary()
    )
    with pytest.raises(ValueError, match="error_above"):
        estimator.certificate_(error_above=0.2)


def test_a_task_smaller_than_the_priors_counts_as_lost():
    large = [Task(X, y, certifiable=False) for X, y in line_pairs(5, rows=20)]
    assert (
        quick(bound="stability").fit(large + line_pairs(5, rows=4, seed=1)).certificate_().empirical
        == 1
    )


@pytest.mark.parametrize("adapt_params", ["head", "all"])
def test_logits_stay_bounded_for_any_input_and_any_draw(adapt_params):
    estimator = quick(
        bound="stability", adapt_params=adapt_params, prior_std=50.0, max_logit_norm=2.0
    ).fit(line_pairs(10))
    X, y = line_pairs(1, seed=1)[0]
    losses = scaled(estimator.adapt(1e6 * X, y).predict_proba(1e6 * X), 2, 2.0)
    assert losses.min() >= -1e-6 and losses.max() <= 1 + 1e-6


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"base_learner": "ridge"}, "base_learner"),
        ({"head_init": "prototype"}, "head_init"),
        ({"label_space": "per_task"}, "label_space"),
        ({"inner_lr": 4.5}, "inner_lr"),
        ({"adapt_params": ["1.*"]}, "adapt_params"),
        ({"adapt_params": "all", "module": nn.Sequential(nn.Linear(3, 3), nn.ReLU())}, "ReLU"),
        (
            {"adapt_params": "all", "module": nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))},
            "BatchNorm",
        ),
        ({"adapt_params": "all", "module": nn.Sequential(*[nn.Linear(3, 3)] * 2)}, "distinct"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_void_the_theorem_are_refused_by_name(params, named):
    with pytest.raises(ValueError, match=named):
        quick(bound="stability", **params).fit(line_pairs(6))


def test_queries_that_drift_from_the_support_are_flagged():
    tasks = [Task(X[:56], y[:56], X[56:], 1 - y[56:]) for X, y in line_pairs(30, rows=60)]
    with pytest.warns(CertificateWarning, match="do not look drawn like the support"):
        quick(bound="stability", max_epochs=10).fit(tasks).certificate_()


def test_scoring_pairs_that_were_certified_whole_is_flagged():
    estimator = quick(bound="stability").fit(line_pairs(10))
    with pytest.warns(CertificateWarning, match="12 support rows, against at least 24"):
        estimator.score(line_pairs(3, seed=1))


def test_blocks_of_rows_are_not_counted_as_too_small():
    tasks = sample_tasks(
        *line_pairs(1, rows=200)[0], 60, n_ways=2, n_shots=2, novel="rows", random_state=0
    )
    assert quick(bound="stability").fit(tasks).certificate_().empirical < 0.2


def test_shortening_a_block_of_rows_does_not_change_the_learner():
    tasks = sample_tasks(
        *line_pairs(1, rows=200)[0], 60, n_ways=2, n_shots=2, novel="rows", random_state=0
    )
    at = next(i for i, task in enumerate(tasks) if task.certifiable)
    short = replace(tasks[at], X_query=tasks[at].X_query[:1], y_query=tasks[at].y_query[:1])
    whole, edited = (
        quick(bound="stability").fit(given).certificate_()
        for given in (tasks, [*tasks[:at], short, *tasks[at + 1 :]])
    )
    assert edited.stability == whole.stability
    assert edited.empirical > whole.empirical  # The short task counts as lost.


def test_the_size_of_a_certified_pools_tasks_does_not_change_the_learner():
    def episodes(seed, n_shots, holdout):
        sizes = {"n_ways": 2, "n_shots": n_shots, "n_queries": 1, "holdout": holdout}
        pool = line_pairs(1, rows=60, seed=seed)[0]
        return sample_tasks(*pool, 20, **sizes, novel="rows", random_state=0)

    same, smaller = (
        quick(bound="stability").fit(episodes(0, 3, 0) + episodes(1, n_shots, 1)).net_.module_
        for n_shots in (3, 2)
    )
    assert smaller.learner.step_size == same.learner.step_size
