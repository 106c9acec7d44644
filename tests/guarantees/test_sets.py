"""Prediction sets, intervals and abstention, against their rules worked out from `predict`."""

import pickle
import warnings

import numpy as np
import pytest
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from toys import blob_tasks, line_pairs, number_pairs, quick

import skmeta
from skmeta import (
    CertificateWarning,
    FewShotClassifier,
    MetaAdaptClassifier,
    Monitor,
    PACBUSMetaRegressor,
    Task,
    bounds,
    load,
    sample_tasks,
    save,
)
from skmeta.estimators.base import fitted_of


def split(pairs, n_free=0):
    return [
        Task(X[:8], y[:8], X[8 : 11 + i % 13], y[8 : 11 + i % 13], certifiable=i >= n_free)
        for i, (X, y) in enumerate(pairs)
    ]


LINES = split(line_pairs(240), 120)
NUMBERS = split(number_pairs(160), 80)


@pytest.fixture(scope="module")
def classifier():
    return quick(kl_weight=np.inf).fit(LINES)


@pytest.fixture(scope="module")
def regressor():
    return quick(PACBUSMetaRegressor, kl_weight=np.inf).fit(NUMBERS)


def missed(model, tasks, *arguments, **options):
    """The share of each task's rows."""
    if hasattr(model, "predict_set"):
        sets = zip(model.predict_set(tasks, *arguments, **options), tasks, strict=True)
        return np.array([1 - s[np.arange(len(s)), t.y_query].mean() for s, t in sets])
    intervals = zip(model.predict_interval(tasks, *arguments, **options), tasks, strict=True)
    return np.array([np.mean((t.y_query < i[:, 0]) | (t.y_query > i[:, 1])) for i, t in intervals])


@pytest.mark.parametrize("alpha", [0.1, 0.25])
def test_the_threshold_is_the_least_that_meets_its_rule(alpha, classifier, regressor):
    for model, tasks in ((classifier, LINES[120:]), (regressor, NUMBERS[80:])):
        one_row = 1 / 3 / len(tasks)
        shares = missed(model, tasks, alpha)
        assert alpha - 2 * one_row < (1 + shares.sum()) / (len(tasks) + 1) <= alpha + 1e-9
        bound = bounds.dirichlet_bound(missed(model, tasks, alpha, 0.05), 0.05)
        assert alpha - 3 * one_row < bound <= alpha
        shares = missed(model, tasks, alpha, 0.1, elementary=True, n_candidates=2)
        assert alpha - 3 * one_row < bounds.weighted_betting_bound(shares, 0.05) <= alpha


def test_a_posterior_that_trained_on_the_groups_pays_for_it():
    model = quick(kl_weight=1.0).fit(LINES)
    nats = model.certificate_().divergence
    shares = missed(model, LINES[120:], 0.25)
    assert 0.24 < bounds.weighted_betting_bound(shares, 0.005, divergence=nats) <= 0.245


def test_a_stopped_count_of_blocks_does_not_get_the_rule_for_a_fixed_one():
    X, y = line_pairs(1, rows=2400)[0]
    tasks = sample_tasks(X, y, 200, n_ways=2, n_shots=2, novel="rows", random_state=0)
    model = quick(kl_weight=np.inf, max_epochs=0).fit(tasks)
    assert not fitted_of(model).measured.evidence.design.is_exchangeable()


def test_adapted_models_and_tasks_get_the_same_answers(classifier, regressor):
    per_task = quick().fit(blob_tasks(60, noise=1))
    (blobs,) = blob_tasks(1, noise=1, seed=1)
    blobs = Task(blobs.X_support, np.array(["z", "a", "m"])[blobs.y_support], blobs.X_query)
    for model, task, method, level in (
        (classifier, LINES[5], "predict_set", 0.05),
        (classifier, LINES[5], "can_answer", 0.15),
        (per_task, blobs, "predict_set", 0.2),
        (regressor, NUMBERS[5], "predict_interval", 0.1),
    ):
        (expected,) = getattr(model, method)([task], level)
        adapted = model.adapt(task.X_support, task.y_support)
        np.testing.assert_allclose(getattr(adapted, method)(task.X_query, level), expected, 1e-5)
    (sets,), (probabilities,) = per_task.predict_set([blobs], 0.2), per_task.predict_proba([blobs])
    assert sets.dtype == bool and probabilities[sets].min() > probabilities[~sets].max()


def test_rows_are_answered_only_as_far_as_their_error_is_certified(classifier):
    tasks = LINES[120:]
    wrong = [a != t.y_query for a, t in zip(classifier.predict(tasks), tasks, strict=True)]
    answered = []
    for max_error in (0.12, 0.4):
        masks = classifier.can_answer(tasks, max_error)
        errors = np.array([np.mean(m & w) for m, w in zip(masks, wrong, strict=True)])
        shares = np.array([mask.mean() for mask in masks])
        weights = np.random.default_rng(0).exponential(size=(5000, 121))
        ratios = weights @ np.append(errors, 1) / (weights @ np.append(shares, 1))
        assert np.quantile(ratios, 0.95) <= max_error + 0.002
        answered.append(shares.mean())
    assert 0.4 < answered[0] < 0.95 and answered[1] == 1
    with pytest.warns(CertificateWarning, match="no row is answered"):
        assert not np.concatenate(classifier.can_answer(tasks, 0.001)).any()


def test_a_regressor_answers_within_a_tolerance(regressor):
    assert np.concatenate(regressor.can_answer(NUMBERS, tolerance=100)).all()
    with pytest.warns(CertificateWarning, match="no row is answered"):
        assert not np.concatenate(regressor.can_answer(NUMBERS, tolerance=0.1)).any()


def test_too_few_groups_give_every_answer_and_say_why(classifier, regressor):
    with pytest.warns(CertificateWarning, match="120 certified groups cannot show"):
        assert classifier.predict_set(LINES[:1], 0.005)[0].all()
    with pytest.warns(CertificateWarning, match="every answer"):
        assert (regressor.predict_interval(NUMBERS[:1], 0.01)[0] == [-np.inf, np.inf]).all()


def test_classes_that_the_head_lacks_count_as_missed():
    tasks = LINES[:20] + [
        Task(t.X_support, t.y_support, t.X_query, np.append(t.y_query[1:], 2))
        for t in LINES[120:140]
    ]
    model = quick(label_space="shared", max_epochs=0).fit(tasks)
    with pytest.warns(CertificateWarning, match="whose class the model lacks"):
        model.predict_set(LINES[:1], 0.1)


@pytest.mark.filterwarnings("ignore:This certificate is void if")
def test_a_fit_on_rows_calibrates_for_rows_only():
    X, y = line_pairs(1, rows=1200)[0]
    y ^= np.random.default_rng(0).random(1200) < 0.2
    model = quick(kl_weight=np.inf).fit(X[:600], y[:600])
    assert 0.85 < model.predict_set(X[600:])[np.arange(600), y[600:]].mean() < 0.96
    for ask in (lambda: model.predict_set(LINES), lambda: model.adapt(X, y).can_answer(X)):
        with pytest.raises(ValueError, match="not for other supports"):
            ask()


def test_what_cannot_be_calibrated_is_refused(classifier):
    for params, message in (({"predictor": "gibbs"}, "keeps no"), ({"predictor": "mean"}, "No gr")):
        with pytest.raises(ValueError, match=message):
            quick(kl_weight=1.0, max_epochs=1, **params).fit(line_pairs(8)).predict_set(LINES)
    for alpha in (0, 90, np.nan):
        with pytest.raises(ValueError, match="alpha is the share"):
            classifier.predict_set(LINES, alpha)


@pytest.mark.parametrize("n_labelled", [5, 11])
def test_a_regressor_promises_nothing_at_a_support_size_that_was_not_certified(
    regressor, n_labelled
):
    X, y = number_pairs(1, seed=5)[0]
    task = Task(X[:n_labelled], y[:n_labelled], X[12:])
    adapted = pickle.loads(pickle.dumps(regressor.adapt(task.X_support, task.y_support)))
    message = f"has {n_labelled} labelled rows, but fit calibrated on 8"
    for model, asked in ((regressor, [task]), (adapted, task.X_query)):
        with pytest.raises(ValueError, match=message):
            model.predict_interval(asked)
        with pytest.raises(ValueError, match=message):
            model.can_answer(asked, tolerance=5)
    assert np.isfinite(regressor.adapt(X[:8], y[:8]).predict_interval(X[12:])).all()


def test_a_model_adapted_from_a_search_pays_for_its_candidates(tmp_path):
    estimator = MetaAdaptClassifier(max_epochs=1, meta_steps=0, task_bound="calibrated")
    search = GridSearchCV(estimator, {"random_state": [0, 1, 2]}, cv=2).fit(LINES)
    task = split(line_pairs(1, seed=1))[0]
    X, y, rows = task.X_support, task.y_support, np.vstack([each.X_query for each in LINES])
    unpaid = search.best_estimator_.adapt(X, y)
    assert not np.array_equal(
        unpaid.predict_set(rows, 0.3), unpaid.predict_set(rows, 0.3, n_candidates=3)
    )

    adapted = FewShotClassifier(search).fit(X, y)
    in_two_steps = FewShotClassifier(search).fit(X[:6], y[:6]).partial_fit(X[6:], y[6:])
    save(adapted, tmp_path / "model")
    loaded, adapted_again = load(tmp_path / "model"), load(tmp_path / "model").fit(X, y)
    assert Monitor(loaded).level_ == Monitor(search).level_
    for model in (adapted, in_two_steps, loaded, adapted_again):
        assert str(model.certificate_(0.3)) == str(unpaid.certificate_(0.3, n_candidates=3))
        expected = unpaid.predict_set(rows, 0.3, n_candidates=3)
        assert np.array_equal(model.predict_set(rows, 0.3), expected)


class StepThatLearns(BaseEstimator):
    def fit(self, X, y=None):
        self.n_seen_ = len(X)
        return self

    def transform(self, X):
        return X


def test_an_adapted_model_has_no_sets_behind_a_step_that_saw_the_certified_tasks():
    pipeline = make_pipeline(StepThatLearns(), quick(kl_weight=np.inf)).fit(LINES)
    task = split(line_pairs(1, seed=1))[0]
    adapted = FewShotClassifier(pipeline).fit(task.X_support, task.y_support)
    assert len(adapted.predict(task.X_query)) == len(task.X_query)
    with pytest.raises(ValueError, match="StepThatLearns learned from the certified data"):
        adapted.predict_set(task.X_query)


@pytest.mark.parametrize("learner", ["gd", "ridge"])
def test_a_regressor_without_deviations_widens_its_intervals_for_a_small_support(learner, tmp_path):
    rng = np.random.default_rng(0)

    def task(n_support):
        X = rng.normal(size=(n_support + 20, 4))
        y = X @ rng.normal(size=4) + 0.3 * rng.normal(size=len(X))
        return Task(X[:n_support], y[:n_support], X[n_support:], y[n_support:])

    model = quick(skmeta.PACBUSMetaRegressor, base_learner=learner)
    skmeta.save(model.fit([task(size) for size in rng.integers(2, 41, 300)]), tmp_path / "model")
    model = skmeta.load(tmp_path / "model")
    for size in (2, 40):
        tasks = [task(size) for _ in range(100)]
        with warnings.catch_warnings(action="ignore", category=CertificateWarning):
            ends = np.stack(model.predict_interval(tasks))
            adapted = model.adapt(tasks[0].X_support, tasks[0].y_support)
        truth = np.stack([each.y_query for each in tasks])
        assert 0.83 < np.mean((ends[..., 0] <= truth) & (truth <= ends[..., 1])) < 0.96
        np.testing.assert_allclose(adapted.predict_interval(tasks[0].X_query), ends[0], atol=1e-4)
