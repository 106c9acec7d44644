import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.base import clone
from torch import nn
from toys import assert_same, blob_tasks, line_pairs

from skmeta import PACBUSMetaClassifier, Task, baselines, bounds, certify

PAIRS, TESTS = line_pairs(40), line_pairs(40, seed=1)


def small(kind, **params):
    return kind(
        **{"module": nn.Identity(), "max_epochs": 10, "lr": 0.05, "random_state": 0} | params
    )


@pytest.mark.parametrize("name", baselines.__all__)
def test_each_baseline_learns_clones_and_is_open_to_certify(name):
    estimator = clone(small(getattr(baselines, name))).fit(PAIRS)
    assert 1 - estimator.score(TESTS) < certify(estimator, TESTS) < 0.45
    assert estimator.adapt(*TESTS[0]).predict(TESTS[0][0]).shape == (24,)


@pytest.mark.parametrize("first_order", [False, True])
def test_maml_is_the_prior_phase_on_all_tasks_and_has_no_fitted_certificate(first_order):
    shared = {
        "module": nn.Linear(3, 4),
        "inner_lr": 0.1,
        "adapt_params": "all",
        "first_order": first_order,
    }
    maml = small(baselines.MAMLClassifier, **shared).fit(PAIRS)
    ours = small(PACBUSMetaClassifier, **shared).fit(
        [Task(*pair, certifiable=False) for pair in PAIRS]
    )
    assert_same(maml.predict_proba(TESTS), ours.predict_proba(TESTS))
    with pytest.raises(ValueError, match="certify"):
        maml.certificate_()


def test_one_full_step_of_fli_lands_on_the_mean_of_the_last_iterates():
    tasks, solutions = blob_tasks(6), []
    for task in tasks:
        rows, head = np.c_[task.X_support, np.ones(12)], np.zeros((3, 5))
        for _ in range(5):
            head += 0.1 * (np.eye(3)[task.y_support] - softmax(rows @ head.T, axis=1)).T @ rows / 12
        solutions.append(head)
    settings = {"label_space": "shared", "optimizer": torch.optim.SGD, "lr": 1.0, "max_epochs": 1}
    learned = (
        small(baselines.FLIBatchClassifier, **settings).fit(tasks).net_.module_.gaussian.prior_mean
    )
    np.testing.assert_allclose(learned.detach(), np.mean(solutions, axis=0).ravel(), atol=1e-6)


def test_mr_maml_pays_for_its_kl_and_its_own_bound_is_looser_than_ours():
    free, tight = (small(baselines.MRMAMLClassifier, kl_weight=w).fit(PAIRS) for w in (0.0, 1.0))
    assert tight.certificate_().divergence < free.certificate_().divergence / 2
    assert tight.certificate_() < tight.published_bound(n_queries=12)


def test_the_bound_of_mlap_is_at_least_its_price_for_few_tasks_and_rows():
    estimator = small(baselines.MLAPClassifier, max_epochs=2).fit(PAIRS)
    assert estimator.published_bound(TESTS[:5]) > bounds.mlap_bound(0.0, 0.0, [0.0] * 5, 24, 0.05)
