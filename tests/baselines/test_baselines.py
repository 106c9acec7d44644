"""Each baseline learns, is stored, and matches the formula that its authors published."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from torch import nn
from toys import assert_same, blob_tasks, line_pairs

from skmeta import PACBUSMetaClassifier, Task, baselines, certify, load, save

PAIRS, TESTS = line_pairs(40), line_pairs(40, seed=1)


def small(kind, **params):
    defaults = {"module": nn.Identity(), "max_epochs": 10, "lr": 0.05, "random_state": 0}
    return kind(**(defaults | params))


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
    assert tight.certificate_() < tight.published_bound()


def marked_and_certified():
    """Return 20 tasks that are marked to train the prior, and 20 for the bound."""
    tasks = [Task(X[:10], y[:10], X[10:], y[10:]) for X, y in PAIRS]
    return [replace(task, certifiable=False) for task in tasks[:20]], tasks[20:]


def test_the_bound_of_mr_maml_is_its_formula_on_the_certified_tasks():
    marked, certified = marked_and_certified()
    estimator = small(baselines.MRMAMLClassifier).fit(marked + certified)
    certificate = estimator.certificate_()
    gap = (26**-0.5 + 38**-0.5) * np.sqrt(certificate.divergence + np.log(20 * 15 / 0.1))
    assert estimator.published_bound(0.1) == pytest.approx(certificate.empirical + gap)
    assert estimator.published_bound(0.1, empirical=0.25) == pytest.approx(0.25 + gap)


def test_the_bound_of_mlap_is_its_formula_on_tasks_adapted_one_by_one():
    marked, certified = marked_and_certified()
    estimator = small(baselines.MLAPClassifier, max_epochs=2, inner_steps=3)
    estimator.fit(marked + certified)
    supports = [(task.X_support, task.y_support) for task in certified]
    adapted = [estimator.adapt(*support) for support in supports]
    error = 1 - np.mean([one.score(*rows) for one, rows in zip(adapted, supports, strict=True)])
    kls = np.array([one.adaptation_["kl_to_learned"][-1] for one in adapted])
    gap = np.sqrt(np.log(40 / 0.05) / 38) + np.sqrt((kls + np.log(400 / 0.05)) / 18).mean()
    assert estimator.published_bound() == pytest.approx(error + gap, abs=1e-5)


def test_a_published_bound_is_refused_without_certified_tasks():
    estimator = small(baselines.MLAPClassifier, max_epochs=1, inner_steps=1)
    with pytest.raises(NotFittedError):
        estimator.published_bound()
    with pytest.raises(ValueError, match="Fit on tasks"):
        estimator.fit(*PAIRS[0]).published_bound()
    with pytest.raises(ValueError, match="No task was left"):
        estimator.fit(marked_and_certified()[0]).published_bound()


@pytest.mark.parametrize("name", baselines.__all__)
def test_each_baseline_comes_back_whole_from_a_file(name, tmp_path):
    estimator = small(getattr(baselines, name), max_epochs=1).fit(PAIRS)
    save(estimator, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert type(loaded) is type(estimator)
    assert_same(loaded.predict_proba(TESTS), estimator.predict_proba(TESTS))
    if hasattr(estimator, "published_bound"):
        assert loaded.published_bound() == estimator.published_bound()


def test_mr_maml_refuses_plain_rows_in_its_own_terms():
    with pytest.raises(ValueError, match="MR-MAML are about many tasks"):
        small(baselines.MRMAMLClassifier).fit(*PAIRS[0])


def test_mr_maml_w_holds_the_encoder_near_its_prior_and_leaves_the_head_free():
    settings = {"module": nn.Linear(3, 4), "random_weights": "encoder", "prior_size": 0}
    settings |= {"label_space": "shared", "kl_weight": 100.0, "max_epochs": 20}
    estimator = small(baselines.MRMAMLClassifier, adapt_params="head", **settings).fit(PAIRS)
    gaussian = estimator.net_.module_.gaussian
    shifts = gaussian.named((gaussian.shift * gaussian.shift_unit).detach().abs())
    assert shifts["head"].mean() > 20 * shifts["module.weight"].mean()
    assert not gaussian.named(gaussian.log_scale)["head"].any()
    assert certify(estimator, TESTS) < 0.5
    with pytest.raises(ValueError, match="pay no KL"):
        estimator.certificate_()
    with pytest.raises(ValueError, match="layers that do not adapt"):
        small(baselines.MRMAMLClassifier, **settings).fit(PAIRS)
