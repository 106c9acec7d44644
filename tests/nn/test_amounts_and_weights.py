"""Counts and amounts, floors and row weights, through the fit that every estimator runs."""

import pickle

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from toys import assert_same, line_pairs, number_pairs

import skmeta
from skmeta import PACBUSMetaClassifier, PACBUSMetaRegressor, Task
from skmeta.estimators.base import runner_for
from skmeta.learners import function_posterior
from skmeta.learners.function_posterior import Observations
from skmeta.networks.likelihoods import QuasiPoisson
from skmeta.tasks.targets import Amounts, Numbers
from skmeta.tasks.task import TracedTask

pytestmark = pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")


def fit_to(target, tasks, **params):
    params = {"base_learner": "bayes", "max_epochs": 4, "batch_size": 16} | params
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PACBUSMetaRegressor, "_target", target)
        return PACBUSMetaRegressor(random_state=0, **params).fit(tasks)


def count_tasks(levels, seed, unit=1.0):
    """The tasks, and their queries' true means."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(len(levels), 40, 1))
    means = levels[:, None] * np.exp(0.8 * X[..., 0] - 0.32)
    y = unit * rng.poisson(means)
    tasks = [Task(x[:15], own[:15], x[15:], own[15:]) for x, own in zip(X, y, strict=True)]
    return tasks, unit * means[:, 15:]


def test_amounts_get_the_mode_that_a_general_optimiser_finds():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(6, 6))
    covariance = root @ root.T / 6 + 1
    y = np.array([0, 0, 1, 3, 40, 2.0])
    weights = np.array([1, 2, 1, 0.5, 1, 1])

    def cost(f):  # Negative binomial, with a variance of mean + mean² / 10.
        fit = y * f - (y + 10) * np.log(10 + np.exp(f))
        return f @ np.linalg.solve(covariance, f) / 2 - weights @ fit

    noise = {"noise": torch.tensor(0.25), "relative_noise": torch.tensor(0.4 - 4e-4)}
    columns = (torch.from_numpy(part).view(1, 1, 6, 1) for part in (y, weights, np.zeros(6)))
    seen = Observations(QuasiPoisson(1.0), *columns, noise)
    kernel = torch.from_numpy(covariance)[None, None]
    best = minimize(cost, np.zeros(6)).x
    for mode in (
        function_posterior.exact_mode(kernel, seen, False),
        function_posterior.low_rank_mode(kernel, kernel, seen),
    ):
        assert_same(covariance @ mode.coefficients[0, 0, :, 0].numpy(), best, atol=1e-3)


def test_levels_a_thousandfold_apart_each_add_up_and_have_their_own_spread(tmp_path):
    levels = np.geomspace(1, 1000, 90)
    model = fit_to(Amounts(), count_tasks(levels, 0)[0], max_epochs=8)
    tasks, means = count_tasks(levels, 1)
    (chunk,) = runner_for(model, tasks)[0].predictions()
    for third in np.split(np.arange(means.size), 3):
        truth = means.ravel()[third]
        assert chunk.answers[third].sum() == pytest.approx(truth.sum(), rel=0.06)
        assert 0.8 < np.median(chunk.deviations[third] / np.sqrt(truth)) < 1.6
    skmeta.save(model, tmp_path / "model")
    assert_same(skmeta.load(tmp_path / "model").predict(tasks), model.predict(tasks))
    with pytest.raises(ValueError, match="counts or amounts, but one is -2"):
        model.predict([Task([[0.0]], [-2.0], [[1.0]])])


def test_rare_amounts_add_up_in_any_unit():
    levels = np.full(400, 0.03)
    tasks, means = count_tasks(levels, 0)
    answers = np.stack(fit_to(Amounts(), tasks).predict(tasks))
    assert answers.min() > 0 and answers.sum() == pytest.approx(means.sum(), rel=0.2)
    assert np.std(answers - means) < 0.7 * means.std()
    tasks, _ = count_tasks(levels, 0, unit=1024.0)
    np.testing.assert_allclose(
        np.stack(fit_to(Amounts(), tasks).predict(tasks)), 1024 * answers, rtol=1e-3
    )


def test_amounts_need_the_gaussian_head():
    with pytest.raises(ValueError, match="base_learner='bayes'"):
        fit_to(Amounts(), count_tasks(np.ones(8), 0)[0], base_learner="gd")


def test_a_floor_clips_answers_and_is_stored():
    pairs = number_pairs(8)
    free = np.stack(fit_to(Numbers(), pairs, max_epochs=1).predict(pairs))
    floor = float(np.median(free))
    model = pickle.loads(pickle.dumps(fit_to(Numbers(floor=floor), pairs, max_epochs=1)))
    assert_same(model.predict(pairs), np.maximum(free, floor))


@pytest.mark.parametrize(
    ("kind", "most_anchors"), [("two", 128), ("three", 128), ("three", 8), ("numbers", 128)]
)
def test_a_support_row_of_weight_four_counts_as_four_rows(kind, most_anchors, monkeypatch):
    rng = np.random.default_rng(0)
    pairs = line_pairs(8)
    if kind != "two":
        pairs = [(X, y + (X[:, 1] > 0)) for X, y in pairs]
    if kind == "numbers":
        model = fit_to(Numbers(), pairs, max_epochs=1)
    else:
        model = PACBUSMetaClassifier(base_learner="bayes", label_space="shared", max_epochs=1)
        model.set_params(batch_size=4, random_state=0).fit(pairs)
    predict = model.predict if kind == "numbers" else model.predict_proba
    X, y = (np.concatenate(part)[:8] for part in zip(*pairs, strict=True))
    counts = np.where(y == 1, 4, 1)
    queries = rng.normal(size=(5, 3))
    weighted = TracedTask(X, y, queries, weights=np.append(counts, np.ones(5)))
    repeated = Task(X.repeat(counts, 0), y.repeat(counts), queries)
    by_copies, plain = predict([repeated, Task(X, y, queries)])
    # With 8 anchors, three classes go the way of a large support, and lose nothing by it.
    monkeypatch.setattr(function_posterior, "MOST_ANCHORS", most_anchors)
    assert_same(predict([weighted])[0], by_copies, atol=1e-4)
    assert np.abs(plain - by_copies).max() > 0.03


def test_weights_undo_the_subsampling_of_a_class():
    rng = np.random.default_rng(0)
    tasks = []
    for _ in range(40):
        X, y = rng.normal(size=(20, 2)), rng.integers(2, size=20)
        weights = np.where(y == 1, 0.2, 1.8)
        tasks.append(TracedTask(X[:5], y[:5], X[5:], y[5:], weights=weights))
    model = PACBUSMetaClassifier(base_learner="bayes", label_space="shared", max_epochs=4)
    model.set_params(batch_size=8, random_state=0).fit(tasks)
    (risks,) = model.predict_proba([Task([], [], rng.normal(size=(200, 2)))])
    assert risks[:, 1].mean() == pytest.approx(0.1, abs=0.06)
    with pytest.raises(ValueError, match="Task 0: it needs 3 finite"):
        model.predict([TracedTask(X[:2], y[:2], X[:1], weights=np.ones(2))])
