import numpy as np
import pytest
from scipy import stats
from torch import nn
from toys import assert_same, blob_tasks, line_pairs, noise_tasks, quick

from skmeta import CertificateWarning, MetaAdaptClassifier, bounds

TASKS, TASK = blob_tasks(12), blob_tasks(1, shots=10, queries=50, noise=0.8, seed=1)[0]
each_learner = pytest.mark.parametrize("base_learner", ["variational", "gibbs"])
each_bound = pytest.mark.parametrize("task_bound", ["split", "pac-bayes"])


def adapted(**params):
    estimator = quick(MetaAdaptClassifier, **{"task_bound": "split"} | params).fit(TASKS)
    return estimator.adapt(TASK.X_support, TASK.y_support)


@each_learner
@pytest.mark.parametrize("adapt_params", ["head", "all"])
def test_held_out_rows_are_scored_and_never_adapted_to(base_learner, adapt_params):
    classifier = adapted(base_learner=base_learner, adapt_params=adapt_params)
    scored, X, y = classifier.adaptation_["scored"], TASK.X_support, TASK.y_support
    assert list(np.bincount(y[scored])) == [5, 5, 5]
    error = 1 - classifier.score(X[scored], y[scored])
    assert classifier.certificate_(0.1) == pytest.approx(bounds.held_out_bound(error, 15, 0.1))
    other = classifier.estimator.adapt(np.where(scored[:, None], 5 - X, X), y)
    assert_same(other.predict_proba(TASK.X_query), classifier.predict_proba(TASK.X_query), 1e-6)


@each_learner
def test_the_pac_bayes_bound_is_about_the_drawn_classifier(base_learner):
    classifier = adapted(base_learner=base_learner, task_bound="pac-bayes")
    certificate, error = (
        classifier.certificate_(),
        1 - classifier.score(TASK.X_support, TASK.y_support),
    )
    assert certificate == pytest.approx(
        bounds.task_kl_bound(error, certificate.divergence, 30, 0.05)
    )
    assert 0 < certificate.divergence <= (np.log(256) if base_learner == "gibbs" else np.inf)


def test_a_start_from_class_means_pays_for_its_distance_from_the_prior():
    def paid(head_init):
        estimator = quick(
            MetaAdaptClassifier, task_bound="pac-bayes", head_init=head_init, inner_lr=1e-6
        ).fit(TASKS)
        rng, X, y = np.random.default_rng(0), TASK.X_support, TASK.y_support
        draws = [estimator.adapt(X + 1e-4 * rng.random(X.shape), y) for _ in range(30)]
        return [d.certificate_().divergence for d in draws], float(
            draws[0].adaptation_["kl_to_learned"][-1]
        )

    ratios, kl = paid("prototype")
    assert kl > 10 and np.mean(ratios) == pytest.approx(kl, abs=4 * np.sqrt(2 * kl / 30))
    assert np.abs(paid("learned")[0]).max() < 1e-3


def test_the_course_of_adaptation_shows_the_pull_of_each_hyper_prior():
    settings = {
        "meta_steps": 8,
        "inner_steps": 4,
        "hyper_kl_weight": 5.0,
        "kl_weight": 1.0,
        "head_init": "learned",
        "label_space": "shared",
        "lr": 0.1,
    }
    learned, zero, adaptive = (
        adapted(hyper_prior=name, **settings).adaptation_
        for name in ("learned", "zero", "adaptive")
    )
    assert learned["loss"].shape == learned["kl_to_zero"].shape == (8 * 4 + 4,)
    last_round = 31
    assert adaptive["kl_to_learned"][last_round] > 2 * learned["kl_to_learned"][last_round]
    assert zero["kl_to_zero"][last_round] < learned["kl_to_zero"][last_round]
    loss = adapted(head_init="learned", meta_steps=4, inner_steps=5).adaptation_["loss"]
    assert loss[-4:].mean() < 0.8 * loss[:4].mean()


def test_without_meta_steps_the_hyper_prior_plays_no_part():
    first, second = (adapted(meta_steps=0, hyper_prior=name) for name in ("zero", "adaptive"))
    assert_same(first.predict_proba(TASK.X_query), second.predict_proba(TASK.X_query))
    assert len(first.adaptation_["loss"]) == 2


def test_each_weight_pulls_its_way():
    def end(name, **weights):
        return adapted(inner_steps=20, max_epochs=0, **weights).adaptation_[name][-1]

    assert end("kl_to_zero", norm_weight=10.0) < end("kl_to_zero") / 2
    assert (
        end("kl_to_learned", meta_steps=0, kl_weight=10.0) < end("kl_to_learned", meta_steps=0) / 2
    )


def test_the_gibbs_learner_reports_what_its_bounds_need():
    found = adapted(
        base_learner="gibbs", task_bound="pac-bayes", kl_weight=5.0, hyper_kl_weight=1.0
    ).adaptation_
    low, high = found["adapted_meta_loss"], found["standard_meta_loss"]
    assert (found["tau"], found["gamma"]) == (6, 30)
    assert (
        0 < found["hyper_kl"] <= found["gamma"] * (high - low) and found["hyper_kl"] < found["kl"]
    )
    exact = bounds.meta_adaptation_bound(low, found["hyper_kl"], 30, 0.05, 25, 6)
    assert exact <= bounds.gibbs_hyper_posterior_bound(low, high, 30, 0.05, 25, 6, 30)
    unadapted = adapted(base_learner="gibbs", meta_steps=0).adaptation_
    assert unadapted["adapted_meta_loss"] == pytest.approx(unadapted["standard_meta_loss"])


@each_learner
@each_bound
@pytest.mark.parametrize("hyper_prior", ["learned", "zero", "adaptive"])
def test_noise_labels_are_not_certified_below_chance(base_learner, task_bound, hyper_prior):
    estimator = quick(
        MetaAdaptClassifier,
        module=nn.Identity(),
        base_learner=base_learner,
        task_bound=task_bound,
        hyper_prior=hyper_prior,
        kl_weight=0.0,
        inner_lr=2.0,
    ).fit(noise_tasks(4, rows=16, width=40))
    found = [
        estimator.adapt(t.X_support, t.y_support).certificate_()
        for t in noise_tasks(25, 16, 40, seed=1)
    ]
    assert stats.binom.sf(sum(c < 0.5 for c in found) - 1, 25, 0.05) > 0.01


@each_bound
def test_rows_that_fit_saw_are_refused_in_any_order_or_part(task_bound):
    pairs = line_pairs(10)
    estimator, (X, y) = quick(MetaAdaptClassifier, task_bound=task_bound).fit(pairs), pairs[3]
    for rows in (slice(None), slice(None, None, -1), slice(5, 15)):
        with pytest.raises(ValueError, match="saw these rows"):
            estimator.adapt(X[rows], y[rows]).certificate_()


def test_rows_that_merely_repeat_in_a_discrete_table_are_not_refused():
    pairs = [(np.sign(X), y) for X, y in line_pairs(41)]
    estimator = quick(MetaAdaptClassifier, task_bound="split").fit(pairs[1:])
    assert estimator.adapt(*pairs[0]).certificate_() < 1
    with pytest.raises(ValueError, match="saw these rows"):
        estimator.adapt(*pairs[1]).certificate_()


def test_an_oversampled_support_is_flagged():
    estimator = quick(MetaAdaptClassifier, task_bound="split").fit(TASKS)
    with pytest.warns(CertificateWarning, match="copies"):
        estimator.adapt(np.tile(TASK.X_support, (3, 1)), np.tile(TASK.y_support, 3)).certificate_()


def test_certificates_that_cannot_be_given_say_what_to_do():
    one_shot = blob_tasks(5, shots=1)
    classifier = (
        quick(MetaAdaptClassifier, task_bound="split")
        .fit(one_shot[1:])
        .adapt(one_shot[0].X_support, one_shot[0].y_support)
    )
    with pytest.raises(ValueError, match="two rows of a class"):
        classifier.certificate_()
    with pytest.raises(ValueError, match="Only MetaAdaptClassifier"):
        quick().fit(TASKS).adapt(TASK.X_support, TASK.y_support).certificate_()
    with pytest.raises(ValueError, match="before the support is seen"):
        adapted(base_learner="gibbs", task_bound="pac-bayes", head_init="prototype")


def test_the_plain_recipe_learns_from_support_rows_alone():
    plain = {
        "meta_loss": "support",
        "head_init": "learned",
        "task_bound": "pac-bayes",
        "kl_weight": 1.0,
    }
    estimator = quick(MetaAdaptClassifier, prior_size=0.5, max_epochs=30, **plain).fit(
        line_pairs(30)
    )
    assert estimator.score(line_pairs(20, seed=1)) > 0.75
