"""What a model with a memory keeps of a sparse support does not give its rows back."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.metrics import f1_score

import skmeta
from skmeta import (
    MetaAdaptClassifier,
    MetaAdaptRegressor,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
)
from skmeta.data.fingerprints import hash_rows
from skmeta.learners import blurring
from skmeta.learners.blurring import Blur, Kept, parts_of_rows

WIDTH = 400
RULE = np.random.default_rng(0).normal(size=WIDTH)


def task(rng, n_rows, is_classes):
    X = 1.0 * (rng.random((n_rows, WIDTH)) < 0.08)
    y = X @ RULE + rng.normal(size=n_rows)
    return X, 1 * (y > np.median(y)) if is_classes else y


@pytest.fixture(
    scope="module",
    params=[PACBUSMetaRegressor, PACBUSMetaClassifier, MetaAdaptRegressor, MetaAdaptClassifier],
)
def fitted(request):
    is_classes = "Classifier" in request.param.__name__
    rng = np.random.default_rng(0)
    estimator = request.param(support_size=6, max_epochs=1, batch_size=8, random_state=0)
    estimator.set_params(**{"label_space": "shared"} if is_classes else {})
    return estimator.fit([task(rng, 30, is_classes) for _ in range(12)]), is_classes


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


@pytest.mark.parametrize("fitted", [PACBUSMetaClassifier], indirect=True)
def test_many_labels_do_not_raise_the_noise(fitted, monkeypatch):
    estimator, _ = fitted
    y = np.eye(20, dtype=int)[np.arange(300) % 20]
    X = 1.0 * (np.random.default_rng(0).random((300, WIDTH)) < 0.01 + 0.2 * y.repeat(20, axis=1))

    def f1():
        return f1_score(y[80:], estimator.adapt(X[:80], y[:80]).predict(X[80:]), average="micro")

    with_noise = f1()
    monkeypatch.setattr(blurring, "_STRENGTH", 0.0)
    assert with_noise > 0.9 * f1() > 0.6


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


def test_the_noise_never_changes_since_stored_certificates_are_about_it():
    blur = Blur(np.array([[0, 1, 2]]), Kept.MEMORY_HEADS)
    noise = blur.of_sums(torch.zeros(1, 1, 3), torch.ones(1))[0, 0]
    np.testing.assert_allclose(noise, [0.8679724, -0.3026123, -1.1273826], rtol=1e-6)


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
