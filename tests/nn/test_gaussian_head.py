"""The Gaussian head against closed forms, a general optimiser and finite differences."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit, log_softmax
from sklearn.base import clone
from skorch.callbacks import Callback, Checkpoint, LoadInitState
from toys import assert_same, blob_tasks, line_pairs, number_pairs, quick, ragged_tasks

import skmeta
from skmeta import PACBUSMetaRegressor, Task
from skmeta.data.row_format import RowFormat
from skmeta.estimators.base import fitted_of
from skmeta.fitting.objectives import TaskLoss
from skmeta.learners import function_posterior
from skmeta.learners.function_posterior import Observations
from skmeta.networks.batch import Stage, cut_batches
from skmeta.networks.likelihoods import Bernoulli, Categorical, Gaussian
from skmeta.tasks.packed import recut
from skmeta.tasks.packing import Packer
from skmeta.tasks.task import TracedTask

pytestmark = pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")


def bayes(*kind, **params):
    return quick(*kind, **{"base_learner": "bayes", "max_epochs": 1, "batch_size": 8} | params)


def batched(array):
    return None if array is None else torch.from_numpy(np.asarray(array, float))[None, None]


def modes(covariance, targets, mean, noise=None, factor=None):
    classes = Bernoulli() if mean.shape[1] == 1 else Categorical()
    likelihood = classes if noise is None else Gaussian()
    parts = map(batched, (targets, np.ones((len(mean), 1)), mean))
    scales = {} if noise is None else {"noise": batched(noise) - 1e-4}
    seen = Observations(likelihood, *parts, scales, batched(factor))
    kernel = batched(covariance)
    return function_posterior.exact_mode(kernel, seen, False), function_posterior.low_rank_mode(
        kernel, kernel, seen
    )


def random_covariance(rng, size):
    root = rng.normal(size=(size, size))
    return root @ root.T / size + 0.1


def test_numbers_get_the_posterior_of_a_gaussian_process():
    rng = np.random.default_rng(0)
    covariance = random_covariance(rng, 7)
    y, mean = rng.normal(size=(2, 7, 1))
    inverse = np.linalg.inv(covariance + 0.3 * np.eye(7))
    for mode in modes(covariance, y, mean, noise=[[0.3]]):
        fitted = covariance @ mode.coefficients[0, 0].numpy()
        assert_same(fitted, covariance @ inverse @ (y - mean), atol=1e-4)
        explained = covariance @ mode.explained[0, 0].numpy() @ covariance
        assert_same(explained, covariance @ inverse @ covariance, atol=1e-4)


@pytest.mark.parametrize("n_latents", [1, 3])
def test_classes_get_the_mode_that_a_general_optimiser_finds(n_latents):
    rng = np.random.default_rng(1)
    covariance = random_covariance(rng, 6)
    factor = np.eye(n_latents) + 0.3 * (n_latents > 1) * rng.normal(size=(n_latents, n_latents))
    mean = rng.normal(size=(6, n_latents))
    targets = np.eye(max(2, n_latents))[rng.integers(max(2, n_latents), size=6)]
    precision = np.linalg.inv(np.kron(covariance, factor @ factor.T))

    def cost(offsets):
        logits = np.pad(mean + offsets.reshape(mean.shape), ((0, 0), (int(n_latents == 1), 0)))
        return offsets @ precision @ offsets / 2 - (targets * log_softmax(logits, 1)).sum()

    best = minimize(cost, np.zeros(mean.size), method="BFGS").x.reshape(mean.shape)
    own_factor = factor if n_latents > 1 else None
    for mode in modes(covariance, targets[:, -n_latents:], mean, factor=own_factor):
        assert_same(covariance @ mode.coefficients[0, 0].numpy(), best, atol=2e-3)


PROBLEMS = {
    "two classes": (bayes(label_space="shared"), line_pairs(8)),
    "three classes": (bayes(label_space="shared"), blob_tasks(8)),
    "per task": (bayes(label_space="per_task"), ragged_tasks()),
    "numbers": (bayes(PACBUSMetaRegressor), number_pairs(8)),
}


@pytest.mark.parametrize("most_anchors", [128, 5])
@pytest.mark.parametrize("name", PROBLEMS)
def test_meta_gradients_match_finite_differences(name, most_anchors, monkeypatch):
    monkeypatch.setattr(function_posterior, "MOST_ANCHORS", most_anchors)
    monkeypatch.setattr(function_posterior, "_STEPS_IN_TRAINING", 12)
    estimator, tasks = PROBLEMS[name]
    module = torch.nn.LazyLinear(3, dtype=torch.float64)
    fitted = fitted_of(clone(estimator).set_params(module=module, max_epochs=0).fit(tasks))
    model = fitted.predictor.model
    read = [Task(*task) if isinstance(task, tuple) else task for task in tasks[:3]]
    packed = model.target.encode(fitted.packer("score").pack(read, range(3)))
    (batch,) = cut_batches(packed, Stage.RAW, (1, 1), model.has_per_task_labels)
    noise, direction = torch.from_numpy(
        np.random.default_rng(0).normal(size=(2, len(model.gaussian)))
    )
    flat = (model.gaussian.prior_mean.detach() + 0.03 * noise).requires_grad_()

    def loss(flat):
        return TaskLoss()(model, model.gaussian.named(flat), batch).loss.sum()

    slope = torch.autograd.grad(loss(flat), flat)[0] @ direction
    numeric = (loss(flat + 1e-5 * direction) - loss(flat - 1e-5 * direction)) / 2e-5
    assert slope.item() == pytest.approx(numeric.item(), rel=0.02)


@pytest.fixture(scope="module")
def shared():
    return bayes(max_epochs=3, label_space="shared").fit(line_pairs(40))


def test_an_empty_support_gets_the_base_and_more_rows_move_it_further(shared):
    rows = np.random.default_rng(0).normal(size=(400, 3))
    query = [[1.0, 0.0, 0.0]]
    tasks = [Task(rows[:n], np.zeros(n, int), query) for n in (0, 1, 10, 400)]
    chances = [p[0, 1] for p in shared.predict_proba(tasks)]
    assert chances[0] > 0.8 and chances[1] > 0.5 and chances[3] < 0.1
    assert chances == sorted(chances, reverse=True)


def test_supports_of_every_size_answer_alone_as_they_do_together(shared):
    rng = np.random.default_rng(1)
    tasks = []
    for size in (0, 1, 7, 128, 129, 300):
        X = rng.normal(size=(size + 3, 3))
        tasks.append(Task(X[3:], (X[3:, 1] > 0).astype(int), X[:3]))
    alone = [shared.predict_proba([task])[0] for task in tasks]
    assert_same(shared.predict_proba(tasks), alone, atol=1e-4)


def test_ten_thousand_labelled_rows_do_no_worse_than_a_hundred(shared):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(12_000, 3))
    truth = expit(1 + X[:, 0] - X[:, 1])
    y = (rng.random(len(X)) < truth).astype(int)
    hundred, all_rows = (
        np.abs(shared.adapt(X[:n], y[:n]).predict_proba(X[-2000:])[:, 1] - truth[-2000:]).mean()
        for n in (100, 10_000)
    )
    assert all_rows < hundred / 3


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"kl_weight": 0.2, "stability_weight": 0.1},
        {"predictor": "gibbs"},
        {"module": torch.nn.Linear, "module_params": {"in_features": 4, "out_features": 6}},
    ],
    ids=lambda params: ",".join(params),
)
def test_labels_per_task_are_learned_certified_and_saved(params, tmp_path):
    estimator = bayes(**params).fit(blob_tasks(16))
    assert estimator.score(blob_tasks(8, seed=1)) > 0.85 and estimator.certificate_().n == 8
    tasks = [*ragged_tasks(), *blob_tasks(1, ways=12, shots=12)]
    together = estimator.predict_proba(tasks)
    assert_same([estimator.predict_proba([task])[0] for task in tasks], together, atol=1e-5)
    skmeta.save(estimator, tmp_path / "model")
    assert_same(skmeta.load(tmp_path / "model").predict_proba(tasks), together)
    with pytest.raises(ValueError, match="support is empty"):
        estimator.predict([Task([], [], tasks[0].X_query)])


def test_members_stop_early_on_noise_and_predict_the_base_rate():
    rng = np.random.default_rng(0)
    pairs = list(zip(rng.normal(size=(40, 12, 6)), rng.integers(2, size=(40, 12)), strict=True))
    estimator = bayes(label_space="shared", max_epochs=30, batch_size=4).fit(pairs[:32])
    assert estimator.max_epochs_["prior"] < 30
    probabilities = np.concatenate(
        estimator.predict_proba([Task([], [], X) for X, _ in pairs[32:]])
    )
    assert np.abs(probabilities - 0.5).mean() < 0.12


class StopInSecondEpoch(Callback):
    def on_batch_end(self, net, **_):
        if len(net.history) == 2:
            raise KeyboardInterrupt


def test_an_interrupted_fit_resumes_to_the_unbroken_one(tmp_path):
    pairs = line_pairs(16)
    checkpoint = Checkpoint(monitor=None, dirname=str(tmp_path))
    callbacks = [checkpoint, LoadInitState(checkpoint)]
    with pytest.raises(KeyboardInterrupt):
        bayes(max_epochs=2, callbacks=[*callbacks, StopInSecondEpoch()]).fit(pairs)
    resumed = bayes(max_epochs=2, callbacks=callbacks).fit(pairs)
    assert_same(resumed.predict_proba(pairs), bayes(max_epochs=2).fit(pairs).predict_proba(pairs))


@pytest.mark.parametrize("kind", ["fixed", "shuffled", "in_order"])
def test_recutting_respects_how_a_task_was_split(kind):
    X = np.arange(12.0)[:, None]
    flags = {} if kind == "fixed" else {kind: True}
    task = TracedTask(X[:5], [0] * 5, X[5:], [0] * 7, **flags)
    packed = Packer(RowFormat.of(X), None, "score").pack([task] * 200, range(200))
    cut = recut(packed, np.full(200, 3), 4, np.random.default_rng(0))
    rows = cut.rows[cut.index].reshape(200, 7)
    assert all(len(set(own)) == 7 for own in rows)
    supports, queries = {
        "fixed": (range(5), range(5, 12)),
        "shuffled": (range(12), range(12)),
        "in_order": (range(3), range(3, 12)),
    }[kind]
    assert set(rows[:, :3].flat) == set(supports) and set(rows[:, 3:].flat) == set(queries)


def test_a_covariance_far_above_the_noise_trains_on_the_answers_that_it_predicts():
    tasks = [Task(X[:12], y[:12], X[12:], y[12:]) for X, y in number_pairs(8)]
    estimator = bayes(PACBUSMetaRegressor).fit(tasks)
    model = fitted_of(estimator).predictor.model
    weights = model.gaussian.named(model.gaussian.prior_mean.detach().clone())
    weights["learner.scales"][..., 0] = np.log(1e3) / 5  # The intercept's deviation.
    weights["learner.scales"][..., 2] = np.log(1e-2) / 5  # The noise's.
    packed = model.target.encode(fitted_of(estimator).packer("score").pack(tasks, range(8)))
    (batch,) = cut_batches(packed, Stage.RAW, (1, 1), False)
    support, _, in_training = model(weights, batch)
    adapted = model.learner.adapt(model.network, weights, support, train=False)
    (queries,) = model.network.inputs(weights, batch, batch.query.index)
    predicted = model.learner.predict(model.network, adapted.weights, queries)
    np.testing.assert_allclose(in_training.values, predicted.values, atol=1e-3)
