"""The certificate of a fit: that it is about the real predictor, and that it holds."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import stats
from toys import ESTIMATORS, assert_same, blob_tasks, line_pairs, noise_tasks, quick

from skmeta import CertificateWarning, MetaAdaptClassifier, bounds, certify, sample_tasks
from skmeta.estimators.base import fitted_of
from skmeta.fitting.objectives import layer_norm, published_penalty


def marked(tasks, n_prior):
    return [replace(task, certifiable=i >= n_prior) for i, task in enumerate(tasks)]


def errors(estimator, tasks):
    return np.array(
        [np.mean(y != t.y_query) for y, t in zip(estimator.predict(tasks), tasks, strict=True)]
    )


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_it_is_the_bound_on_the_errors_of_predict_at_the_true_density_ratio(kind):
    tasks = marked(blob_tasks(40, noise=1.0), 20)
    estimator = quick(kind, prior_std=0.02, lr=0.05).fit(tasks)
    losses, certificate = errors(estimator, tasks[20:]), estimator.certificate_(0.1)
    gaussian, drawn = (
        estimator.net_.module_.gaussian,
        fitted_of(estimator).predictor.weights.double(),
    )
    mean, std, shift, log_scale = (
        t.detach().double()
        for t in (gaussian.prior_mean, gaussian.prior_std, gaussian.shift, gaussian.log_scale)
    )
    ratio = stats.norm.logpdf(drawn, mean + std * shift, std * log_scale.exp()) - stats.norm.logpdf(
        drawn, mean, std
    )
    assert certificate.divergence == pytest.approx(ratio.sum(), abs=1e-3)
    assert abs(certificate.divergence) > 0.1
    budget = bounds.pac_bayes_budget(certificate.divergence, 20, 0.1)
    assert certificate.kl_bound == pytest.approx(bounds.kl_inverse(losses.mean(), budget))
    assert certificate == pytest.approx(
        bounds.weighted_betting_bound(losses, 0.1, divergence=certificate.divergence)
    )
    assert certificate.empirical + certificate.complexity == pytest.approx(certificate)


def test_an_infinite_kl_weight_certifies_the_prior_as_held_out():
    tasks = marked(blob_tasks(40, noise=1.0), 20)
    estimator = quick(kl_weight=math.inf).fit(tasks)
    losses = errors(estimator, tasks[20:])
    assert estimator.certificate_() == pytest.approx(bounds.dirichlet_bound(losses, 0.05))
    assert estimator.certificate_(n_candidates=5) == pytest.approx(estimator.certificate_(0.01))
    share = stats.beta.ppf(0.95, (losses > 0.3).sum() + 1, (losses <= 0.3).sum())
    assert estimator.certificate_(error_above=0.3) == pytest.approx(share)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_the_prior_and_all_that_is_outside_the_posterior_ignore_the_bound_tasks(kind):
    prior = blob_tasks(10)
    others = [
        replace(t, X_support=50 * t.X_support, y_query=t.y_query + 7)
        for t in blob_tasks(10, seed=2)
    ]
    states = [
        quick(kind, prior_std=0.01, label_space="shared")
        .fit(marked(prior + bound, 10))
        .net_.module_.state_dict()
        for bound in (blob_tasks(10, seed=1), others)
    ]
    differing = {name for name in states[0] if not torch.equal(states[0][name], states[1][name])}
    assert differing == {"gaussian.shift", "gaussian.log_scale", "signature"}


@pytest.mark.parametrize("penalty", ["log", "published"])
@pytest.mark.parametrize(
    "params",
    [{}, {"adapt_params": "all"}, {"base_learner": "ridge"}, {"base_learner": "prototype"}],
    ids=str,
)
def test_both_weights_act_on_the_posterior_alone(params, penalty):
    def gaussian(**weights):
        estimator = quick(
            stability_penalty=penalty, batch_size=4, prior_size=0.5, **params, **weights
        )
        return estimator.fit(line_pairs(20)).net_.module_.gaussian

    free, tight, stable = (
        gaussian(kl_weight=0),
        gaussian(kl_weight=1e3),
        gaussian(kl_weight=0, stability_weight=10),
    )
    assert torch.equal(free.prior_mean, tight.prior_mean) and torch.equal(
        free.prior_mean, stable.prior_mean
    )
    assert tight.exact_kl() < free.exact_kl() / 2
    assert not torch.allclose(free.shift, stable.shift, atol=1e-4)


def test_the_stability_weight_shortens_the_learned_step():
    def step(weight):
        estimator = quick(kl_weight=0, stability_weight=weight, prior_std=0.3, max_epochs=10).fit(
            line_pairs(20)
        )
        gaussian = estimator.net_.module_.gaussian
        return gaussian.named(gaussian.shift)["learner.step"].item()

    assert step(100) < min(0, step(0))


def test_the_published_penalty_and_its_layer_norms():
    constants = [torch.tensor(value, dtype=torch.float64) for value in (3.0, 7.0, 0.5, 10.0)]
    assert published_penalty(*constants).item() == pytest.approx(
        bounds.nonconvex_sgd_stability(3, 7, 0.5, 1, 10)
    )
    kernel = torch.from_numpy(np.random.default_rng(0).normal(size=(3, 2, 3, 3)))
    matrix = torch.nn.functional.conv2d(
        torch.eye(50).double().view(50, 2, 5, 5), kernel, padding=1
    ).flatten(1)
    exact = np.linalg.norm(matrix, 2)
    assert exact <= layer_norm(kernel) <= 3 * exact and layer_norm(matrix) == pytest.approx(exact)


def test_the_draw_follows_the_count_of_tasks_and_not_their_contents():
    def noise(tasks):
        estimator = quick(kl_weight=1.0, prior_std=1.0, max_epochs=0, label_space="per_task").fit(
            tasks
        )
        return (
            fitted_of(estimator).predictor.weights - estimator.net_.module_.gaussian.prior_mean
        ).detach()

    torch.testing.assert_close(noise(blob_tasks(9)), noise(blob_tasks(9, seed=1)))
    assert not torch.allclose(noise(blob_tasks(9)), noise(blob_tasks(10)))


OVERFITTING = {
    "module_params": {"hidden": 128},
    "prior_size": 0,
    "prior_std": 0.02,
    "label_space": "shared",
    "max_epochs": 30,
    "lr": 0.05,
}


@pytest.mark.parametrize(
    "params",
    [
        {"kl_weight": 0, **OVERFITTING},
        {"kl_weight": 0, "predictor": "gibbs", **OVERFITTING},
        {"kl_weight": math.inf, "max_epochs": 10},
        {"kl_weight": 0.1, "adapt_params": "all"},
        {"kl_weight": 0, "base_learner": "ridge"},
        {"kl_weight": 0, "base_learner": "prototype"},
        {"kind": MetaAdaptClassifier, "prior_size": 0},
    ],
    ids=str,
)
def test_noise_labels_are_not_certified_below_chance(params):
    found = [
        quick(random_state=seed, **params).fit(noise_tasks(12, rows=6, seed=seed)).certificate_()
        for seed in range(8)
    ]
    assert stats.binom.sf(sum(c < 0.5 for c in found) - 1, 8, 0.05) > 0.01
    assert all("no better than" in str(c) for c in found if c >= 0.5)
    if params.get("max_epochs") == 30:  # The posterior did memorise, so the KL is what saved it.
        assert np.mean([c.empirical for c in found]) < 0.15
        assert min(c.divergence for c in found) > 12
    if params.get("kl_weight") == math.inf:  # No KL is paid, so a bound of 1 would be too loose.
        assert np.median(found) < 0.85


def test_the_gibbs_predictor_draws_for_each_support_and_is_certified_by_sampling():
    estimator = quick(predictor="gibbs", prior_std=0.1).fit(blob_tasks(60, noise=0.8))
    certificate, task = estimator.certificate_(), blob_tasks(1, seed=3)[0]
    nudged = replace(task, X_support=task.X_support + 1e-5)
    first, again, other = estimator.predict_proba([task, task, nudged])
    assert_same(first, again, atol=1e-6)
    assert np.abs(first - other).max() > 1e-3
    assert certificate.divergence == pytest.approx(estimator.net_.history[-1, "kl"])
    assert 1 - estimator.score(blob_tasks(200, noise=0.8, seed=9)) < certificate < 0.66


def test_the_mean_predictor_is_certified_only_on_held_out_tasks():
    estimator = quick(predictor="mean").fit(blob_tasks(10))
    with pytest.raises(ValueError, match="certify"):
        estimator.certificate_()
    held_out = blob_tasks(50, seed=1)
    certificate = certify(estimator, held_out)
    assert certificate == pytest.approx(bounds.dirichlet_bound(errors(estimator, held_out), 0.05))
    assert certificate < 0.3


@pytest.mark.parametrize("kind", ESTIMATORS)
class TestFewTasks:
    @pytest.mark.parametrize(("n_tasks", "n_certified"), [(2, 1), (6, 3)])
    def test_a_few_tasks_give_the_bound_on_the_errors_of_those_held_out(
        self, kind, n_tasks, n_certified
    ):
        tasks = blob_tasks(n_tasks)
        estimator = quick(kind).fit(tasks)
        certificate = estimator.certificate_()
        assert certificate.n == n_certified
        assert certificate.empirical < certificate < 1
        possible = [
            bounds.dirichlet_bound(losses, 0.05)
            for losses in combinations(errors(estimator, tasks), n_certified)
        ]
        assert np.isclose(possible, certificate).any()

    def test_one_task_is_certified_as_one_sample(self, kind):
        tasks = blob_tasks(1)
        estimator = quick(kind).fit(tasks)
        certificate = estimator.certificate_()
        losses = errors(estimator, tasks)
        assert (certificate.n, certificate.empirical) == (1, pytest.approx(losses[0]))
        assert certificate.empirical < certificate <= 1
        if kind is MetaAdaptClassifier:
            assert certificate == pytest.approx(bounds.dirichlet_bound(losses, 0.05))
            assert certificate < 1
        else:  # The posterior trained on that task, and nothing below 1 pays for it.
            assert certificate == 1 and certificate.divergence > 1

    def test_without_certifiable_tasks_it_predicts_but_does_not_certify(self, kind):
        estimator = quick(kind).fit(marked(blob_tasks(6), 6))
        assert estimator.score(blob_tasks(3, seed=1)) > 0.7
        with pytest.raises(ValueError, match="No task was left"):
            estimator.certificate_()

    def test_a_data_free_prior_takes_its_shared_labels_from_tasks_outside_the_bound(self, kind):
        tasks = [
            replace(t, y_support=t.y_support + 3 * i, y_query=t.y_query + 3 * i)
            for i, t in enumerate(blob_tasks(20))
        ]
        certificate = quick(kind, prior_size=0, label_space="shared").fit(tasks).certificate_()
        assert (certificate.n, certificate.empirical, certificate) == (18, 1, 1)

    def test_plain_rows_are_certified_one_by_one(self, kind):
        X, y = line_pairs(1, rows=3400)[0]
        estimator = quick(kind, max_epochs=10, prior_size=0.5).fit(X[:400], y[:400])
        certificate = estimator.certificate_()
        assert certificate.n == 200 and 1 - estimator.score(X[400:], y[400:]) < certificate < 0.3


def test_copied_episodes_of_one_pool_do_not_count_as_independent():
    episodes = sample_tasks(
        *line_pairs(1, rows=200)[0], 10, n_ways=2, novel="episodes", random_state=0
    )
    with pytest.warns(CertificateWarning, match="copies"):
        assert quick().fit(episodes * 20).certificate_().n == 5


def test_a_part_of_a_run_of_row_blocks_is_flagged():
    tasks = sample_tasks(*line_pairs(1, rows=200)[0], 60, n_ways=2, novel="rows", random_state=0)
    with pytest.warns(CertificateWarning, match="blocks of rows"):
        quick().fit(tasks[:20]).certificate_()


def test_the_gibbs_predictor_is_flagged_when_supports_recur():
    tasks = marked(blob_tasks(110), 10)
    tasks[-6:] = [replace(task, X_support=tasks[-1].X_support) for task in tasks[-6:]]
    with pytest.warns(CertificateWarning) as caught:
        quick(predictor="gibbs", prior_size=0.05).fit(tasks).certificate_()
    assert any("share one draw" in str(warning.message) for warning in caught)


def test_a_few_imputed_rows_are_not_taken_for_a_shared_pool():
    pairs = line_pairs(60)
    for X, _ in pairs:
        X[0] = 0.25
    assert quick().fit(pairs).certificate_().warnings == ()
