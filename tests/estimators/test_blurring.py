"""With shared labels or numbers, what is kept of a sparse support does not give its rows back."""

import warnings
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import f1_score

import skmeta
from skmeta import (
    MetaAdaptClassifier,
    MetaAdaptRegressor,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
    Task,
)
from skmeta.data.fingerprints import hash_rows
from skmeta.estimators.base import fitted_of
from skmeta.learners import blurring
from skmeta.learners.blurring import Blur, Kept, parts_of_rows
from skmeta.networks import network

WIDTH = 400
RULE = np.random.default_rng(0).normal(size=WIDTH)


def task(rng, n_rows, is_classes):
    X = 1.0 * (rng.random((n_rows, WIDTH)) < 0.08)
    y = X @ RULE + rng.normal(size=n_rows)
    return X, 1 * (y > np.median(y)) if is_classes else y


def fit(kind, **params):
    is_classes = "Classifier" in kind.__name__
    rng = np.random.default_rng(0)
    estimator = kind(support_size=6, max_epochs=1, batch_size=8, random_state=0)
    estimator.set_params(**({"label_space": "shared"} if is_classes else {}) | params)
    return estimator.fit([task(rng, 30, is_classes) for _ in range(12)]), is_classes


@pytest.fixture(
    scope="module",
    params=[PACBUSMetaRegressor, PACBUSMetaClassifier, MetaAdaptRegressor, MetaAdaptClassifier],
)
def fitted(request):
    return fit(request.param)


WITHOUT_MEMORY = {
    "descent": (PACBUSMetaRegressor, {"base_learner": "gd"}),
    "a draw per task": (PACBUSMetaClassifier, {"base_learner": "gd", "predictor": "gibbs"}),
    "ridge": (PACBUSMetaClassifier, {"base_learner": "ridge"}),
    "prototype": (PACBUSMetaClassifier, {"base_learner": "prototype"}),
    "one prior": (MetaAdaptRegressor, {"priors": "learned"}),
    "family": (MetaAdaptClassifier, {"module_params": {"hidden": 8}}),
}


@pytest.fixture(scope="module", params=WITHOUT_MEMORY)
def plain(request):
    kind, params = WITHOUT_MEMORY[request.param]
    estimator, is_classes = fit(kind, **params)
    assert fitted_of(estimator).predictor.model.memory is None
    return estimator, is_classes


def sums_in_file(estimator, X, y, path):
    """Every array of the saved model that has an entry for each column, as (sums, columns)."""
    skmeta.save(estimator.adapt(X, y), path)
    kept = skmeta.load(path)._adapted.adaptation
    arrays = [value.numpy() for value in kept.weights.values()]
    arrays += [] if kept.familiarity is None else [kept.familiarity.means]
    arrays += [] if kept.heads is None else [kept.heads.slopes, kept.heads.centre]
    wide = [np.moveaxis(a, np.argmax(a.shape), -1) for a in arrays if max(a.shape) >= WIDTH]
    return [a.reshape(-1, a.shape[-1])[:, :WIDTH].astype(float) for a in wide]


def rows_read_back(sums, X):
    """How many rows come back whole, to a reader who is told the weights that fit the sums best."""
    weights = sums @ np.linalg.pinv(X)
    subsets = np.array(list(product((0, 1), repeat=len(X))))
    guess = subsets[cdist(sums.T, subsets @ weights.T).argmin(1)].T
    return (guess == X).all(1).sum()


@pytest.mark.filterwarnings("ignore:The fitted certificate does not cover")
@pytest.mark.parametrize("n_rows", [1, 2, 6])
def test_no_row_comes_back_from_a_file_though_all_would_without_noise(
    fitted, n_rows, tmp_path, monkeypatch
):
    estimator, is_classes = fitted
    X, y = task(np.random.default_rng(n_rows), n_rows, is_classes)
    kept = sums_in_file(estimator, X, y, tmp_path / "blurred")
    monkeypatch.setattr(blurring, "_STRENGTH", 0.0)
    exact = sums_in_file(estimator, X, y, tmp_path / "exact")
    assert max(rows_read_back(sums, X) for sums in exact) == n_rows
    assert max(rows_read_back(sums, X) for sums in kept) == 0
    # Standardised columns defeat this simple reader, so look for noise in every head as well.
    if n_rows > 1:  # One row moves no slope of a ridge regression.
        assert all((a != b).mean() > 0.9 for a, b in zip(kept, exact, strict=True))


@pytest.mark.parametrize("fitted", [PACBUSMetaClassifier, MetaAdaptClassifier], indirect=True)
def test_the_heads_of_several_labels_give_no_row_back(fitted, tmp_path, monkeypatch):
    estimator, _ = fitted
    X, _ = task(np.random.default_rng(0), 4, True)
    y = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1]])
    kept = sums_in_file(estimator, X, y, tmp_path / "blurred")
    monkeypatch.setattr(blurring, "_STRENGTH", 0.0)
    exact = sums_in_file(estimator, X, y, tmp_path / "exact")
    assert len(kept) == 3 and rows_read_back(np.vstack(kept), X) == 0
    assert all((a != b).mean() > 0.9 for a, b in zip(kept, exact, strict=True))


@pytest.mark.filterwarnings("ignore:The fitted certificate does not cover")
@pytest.mark.parametrize("fitted", [PACBUSMetaRegressor], indirect=True)
def test_the_mean_that_a_regressor_keeps_shows_few_of_a_rows_columns(fitted, tmp_path):
    shares = []
    for seed in range(10):
        X, y = task(np.random.default_rng(seed), 1, False)
        mean = sums_in_file(fitted[0], X, y, tmp_path / "model")[-1][0]
        shares.append(X[0][np.argsort(-mean)[: int(X.sum())]].mean())
    assert 0.1 < np.mean(shares) < 0.3  # Guessing finds 0.08, and the noise of a class's mean 0.45.


@pytest.mark.parametrize("n_heads", [1, 2, 20, 100])
def test_more_labels_or_classes_do_not_raise_the_noise(n_heads):
    def deviations(parts):
        blur = Blur(np.array([[0]]), Kept.LABEL_HEADS)
        return blur.of_heads(torch.zeros(1, len(parts), 20_000), parts[None])[0].std(1)

    with_four_rows_each = torch.eye(n_heads).repeat(1, 4)
    np.testing.assert_allclose(deviations(with_four_rows_each), 0.6 / 4, rtol=0.03)
    # One row raises its class's head, and lowers all the others by as much in total.
    of_one_row = torch.tensor([1.0] + [-1 / n_heads] * n_heads)[:, None]
    expected = 0.6 * (2 * of_one_row[:, 0].abs()).sqrt()
    np.testing.assert_allclose(deviations(of_one_row), expected, rtol=0.03)


@pytest.mark.parametrize("fitted", [PACBUSMetaClassifier], indirect=True)
def test_many_labels_are_still_told_apart(fitted, monkeypatch):
    estimator, _ = fitted
    y = np.eye(20, dtype=int)[np.arange(300) % 20]
    chances = 0.01 + 0.2 * y.repeat(20, axis=1)
    worlds = 1.0 * (np.random.default_rng(0).random((12, 300, WIDTH)) < chances)

    def f1():
        answers = [estimator.adapt(X[:80], y[:80]).predict(X[80:]) for X in worlds]
        return np.mean([f1_score(y[80:], each, average="micro") for each in answers])

    with_noise = f1()  # One world's share of the exact score ranges from 0.7 to 0.94.
    monkeypatch.setattr(blurring, "_STRENGTH", 0.0)
    assert with_noise > 0.8 * f1() > 0.5


@pytest.mark.parametrize("fitted", [PACBUSMetaClassifier, MetaAdaptClassifier], indirect=True)
def test_a_file_keeps_a_calibration_but_no_fingerprint_of_the_support(fitted, tmp_path):
    estimator, _ = fitted
    X, y = task(np.random.default_rng(7), 60, True)
    model = estimator.adapt(X[:8], y[:8]).calibrate(X[8:], y[8:])
    skmeta.save(model, tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    assert not any(value.tobytes() in content for value in hash_rows(X[:8]))
    assert set(model._adapted.adaptation.support_hashes) == set(hash_rows(X[:8]))

    loaded = skmeta.load(tmp_path / "model")
    assert loaded.certificate_() == model.certificate_()
    with pytest.raises(ValueError, match="Calibrate before saving"):
        loaded.calibrate(X[8:], y[8:])
    assert loaded.fit(X[:8], y[:8]).calibrate(X[8:], y[8:]).certificate_() == model.certificate_()


def test_the_noise_follows_the_rows_and_neither_their_order_nor_global_state(fitted):
    estimator, is_classes = fitted
    X, y = task(np.random.default_rng(1), 30, is_classes)
    # Meta-adaptation draws rows by their places, with or without this noise.
    order = np.arange(6)[:: -1 if "PACBUS" in type(estimator).__name__ else 1]
    state = torch.get_rng_state()
    models = [estimator.adapt(X[rows], y[rows]) for rows in (np.arange(6), order)]
    first, second = (getattr(m, "predict_proba", m.predict)(X[6:]) for m in models)
    np.testing.assert_allclose(first, second, atol=1e-4)
    assert torch.equal(state, torch.get_rng_state())


def lone_row_stands_out(estimator, X, y, path):
    """Whether the first row's columns are the highest in what adapting added to the saved head."""
    skmeta.save(estimator.adapt(X, y), path)
    adapted = skmeta.load(path)._adapted.adaptation.weights
    start = fitted_of(estimator).predictor.all_weights({})["head"]
    move = (adapted.get("recipe.head", adapted.get("head")) - start)[0, -1, :WIDTH].numpy()
    return X[0][np.argsort(-move)[: int(X[0].sum())]].all()


@pytest.mark.filterwarnings("ignore:The fitted certificate does not cover")
@pytest.mark.parametrize(
    ("plain", "n_rows"),
    [("descent", 1), ("ridge", 1), ("one prior", 1), ("family", 1), ("prototype", 10)],
    indirect=["plain"],
)
def test_without_a_memory_a_lone_row_is_hidden_too(plain, n_rows, tmp_path, monkeypatch):
    estimator, is_classes = plain
    X, _ = task(np.random.default_rng(1), n_rows, is_classes)
    y = (np.arange(n_rows) == 0) * (1 if is_classes else 20.0)
    assert not lone_row_stands_out(estimator, X, y, tmp_path / "blurred")
    monkeypatch.setattr(blurring, "_STRENGTH", 0.0)
    assert lone_row_stands_out(estimator, X, y, tmp_path / "exact")


def answers_of(model, queries):
    return np.ravel(getattr(model, "predict_proba", model.predict)(queries))


def test_a_support_gets_the_same_noise_on_every_route(plain, monkeypatch):
    estimator, is_classes = plain
    X, y = task(np.random.default_rng(2), 30, is_classes)
    alone = answers_of(estimator.adapt(X[:6], y[:6]), X[12:])
    tasks = [Task(X[:size], y[:size], X[12:], y[12:]) for size in (6, 12, 9, 6)]
    with warnings.catch_warnings(action="ignore", category=skmeta.CertificateWarning):
        together = getattr(estimator, "predict_proba", estimator.predict)(tasks)
    np.testing.assert_allclose(np.ravel(together[0]), alone, atol=1e-4)

    monkeypatch.setattr(network, "_MOST_DENSE_VALUES", 0)
    kept_sparse = estimator.adapt(sparse.csr_matrix(X[:6]), y[:6])
    np.testing.assert_allclose(answers_of(kept_sparse, X[12:]), alone, atol=1e-4)
    monkeypatch.setattr(blurring, "_STRENGTH", 0.0)
    assert np.abs(answers_of(estimator.adapt(X[:6], y[:6]), X[12:]) - alone).max() > 1e-3


@pytest.mark.parametrize("plain", ["descent", "one prior", "family"], indirect=True)
def test_rounding_does_not_redraw_the_noise(plain):
    estimator, is_classes = plain
    X, y = task(np.random.default_rng(2), 30, is_classes)
    first, second = (answers_of(estimator.adapt(X[:6] * f, y[:6]), X[6:]) for f in (1, 1 - 1e-6))
    np.testing.assert_allclose(first, second, atol=1e-4)


@pytest.mark.parametrize("params", [{}, {"priors": "learned"}, {"module_params": {"hidden": 8}}])
def test_the_rows_that_certify_a_task_do_not_sway_its_noise(params):
    estimator, _ = fit(MetaAdaptRegressor, task_bound="split", **params)
    X, y = task(np.random.default_rng(3), 30, False)
    model = estimator.adapt(X[:6], y[:6])
    is_scored = model._adapted.adaptation.report["scored"]
    other_X, other_y = np.where(is_scored[:, None], X[6:12], X[:6]), y[:6] + is_scored
    assert 0 < is_scored.sum() < 6 and fitted_of(estimator).blueprint.blurs
    other = estimator.adapt(other_X, other_y)
    np.testing.assert_allclose(other.predict(X[12:]), model.predict(X[12:]), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        (PACBUSMetaClassifier, {"bound": "stability"}),
        (MetaAdaptClassifier, {"task_bound": "pac-bayes"}),
        (MetaAdaptClassifier, {"base_learner": "gibbs"}),
        (PACBUSMetaClassifier, {"label_space": "per_task"}),
        (PACBUSMetaClassifier, {"prior_size": 0}),  # Only certified rows could say they are sparse.
    ],
)
def test_no_noise_where_a_bound_or_new_classes_need_the_exact_head(kind, params, monkeypatch):
    estimator, _ = fit(kind, **params)
    X, y = task(np.random.default_rng(4), 12, True)
    found = answers_of(estimator.adapt(X[:6], y[:6]), X[6:])
    monkeypatch.setattr(blurring, "_STRENGTH", 0.0)
    np.testing.assert_array_equal(found, answers_of(estimator.adapt(X[:6], y[:6]), X[6:]))


@given(st.integers(1, 40), st.integers(1, 6), st.integers(0, 100))
def test_all_heads_together_show_a_row_no_better_than_one_would(n_heads, n_rows, seed):
    parts = torch.tensor(np.random.default_rng(seed).standard_cauchy((1, n_heads, n_rows)))
    blur = Blur(np.array([[seed]]), Kept.ONLY_HEAD)
    deviations = blur.of_heads(torch.zeros(1, n_heads, 4000).double(), parts).std(2, keepdim=True)
    clearness = (parts / deviations).norm(dim=1)  # What the best weighting of the heads shows.
    assert clearness.max() < 1.1 * n_rows / 0.6
    assert n_rows > 1 or clearness > 0.9 / 0.6


def test_the_noise_never_changes_since_stored_certificates_are_about_it():
    blur = Blur(np.array([[0, 1, 2]]), Kept.MEMORY_HEADS)
    noise = blur.of_sums(torch.zeros(1, 1, 3), torch.ones(1))[0, 0]
    np.testing.assert_allclose(noise, [0.8679724, -0.3026123, -1.1273826], rtol=1e-6)
    blur = Blur(np.array([[0, 1, 2]]), Kept.ONLY_HEAD)
    noise = blur.of_heads(torch.zeros(1, 2, 1), torch.tensor([[[1.0, -2.0], [0.5, 0.0]]]))
    np.testing.assert_allclose(noise.ravel(), [0.4639291, 0.2165966], rtol=1e-6)


def test_other_rows_get_other_noise():
    def noise(counts, kept=Kept.MEMORY_HEADS):
        return Blur(np.array([counts]), kept).of_sums(torch.zeros(1, 1, 4000), torch.ones(1))[0, 0]

    noises = [noise([0, 1, 2]), noise([0, 2, 1]), noise([0, 1, 2], Kept.CLASS_MEANS)]
    np.testing.assert_allclose(np.cov(torch.stack(noises)), 0.6**2 * np.eye(3), atol=0.03)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 100))
def test_the_parts_of_rows_are_their_weights_in_the_sum(n_rows, width, seed):
    rng = np.random.default_rng(seed)
    rows = np.eye(n_rows, width) * rng.uniform(1, 2, (n_rows, 1))  # Past the width, all zeros.
    weights = rng.normal(size=(2, n_rows))
    parts = parts_of_rows(torch.tensor(weights @ rows)[None], torch.tensor(rows)[None])[0]
    np.testing.assert_allclose(parts, weights * rows.sum(1), rtol=0.01, atol=1e-9)
