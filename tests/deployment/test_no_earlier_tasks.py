"""One labelled set and nothing else: `FewShotClassifier()`, `FewShotRegressor()`, `fit(X, y)`."""

import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.utils.estimator_checks import parametrize_with_checks
from toys import blob_tasks

import skmeta
from skmeta import FewShotClassifier, FewShotRegressor, PACBUSMetaClassifier, PACBUSMetaRegressor
from skmeta.learners import linear_heads

RNG = np.random.default_rng(0)
TOPICS = RNG.normal(size=(4, 128))[np.arange(24) % 4]
PHRASINGS = (
    TOPICS[:, None] + 0.4 * RNG.normal(size=(24, 1, 128)) + 0.5 * RNG.normal(size=(24, 4, 128))
)


def sentences(count, seed, intents=range(20), noise=1.0):
    """Unit rows. Intents share topics, and each has four phrasings."""
    rng = np.random.default_rng(seed)
    y = np.resize(intents, count)
    X = PHRASINGS[y, rng.integers(4, size=count)] + noise * rng.normal(size=(count, 128))
    return normalize(X).astype("float32"), y


def line(count, seed):
    """Columns in very different units, and noise of deviation 1."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(count, 3))
    X = pd.DataFrame(Z * [1e-3, 1, 1e4] + [0, 1.7e9, 0], columns=["tiny", "far", "huge"])
    return X, 50 + Z @ [3, -2, 1] + rng.normal(size=count)


@parametrize_with_checks(
    [FewShotClassifier(), FewShotRegressor()],
    expected_failed_checks=lambda _: {
        "check_supervised_y_2d": "A column of targets is taken without a warning.",
        "check_classifier_data_not_an_array": "Rows need a length.",
        "check_regressor_data_not_an_array": "Rows need a length.",
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@settings(max_examples=12, deadline=None)
@given(st.integers(0, 99), st.sampled_from([3, 60]), st.booleans(), st.booleans(), st.booleans())
def test_the_solver_agrees_with_scikit_learn(seed, width, is_sparse, are_classes, rotates):
    rng = np.random.default_rng(seed)
    X = normalize(rng.random((30, width)) * (rng.random((30, width)) < 0.6) + np.eye(1, width))
    y = np.arange(30) % 3 if are_classes else rng.normal(size=30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear_heads, "_folds", lambda *_: [])
        patch.setattr(linear_heads, "_MOST_TO_ROTATE", 4096 * rotates)
        rows = sparse.csr_matrix(X) if is_sparse else X
        head = linear_heads.fit_linear(
            rows, np.eye(3)[y] if are_classes else y[:, None], are_classes
        ).head
    outputs, Z = X @ head[:, :-1].T + head[:, -1], (X - X.mean(0)) / np.sqrt(X.var(0).sum())
    if are_classes:  # The bias is penalised too.
        Z = np.column_stack([Z, np.ones(30)])
        rival = LogisticRegression(C=100, fit_intercept=False, tol=1e-9, max_iter=9999).fit(Z, y)
        np.testing.assert_allclose(softmax(outputs, 1), rival.predict_proba(Z), atol=0.02)
    else:
        np.testing.assert_allclose(outputs[:, 0], Ridge(0.01).fit(Z, y).predict(Z), atol=1e-3)


@pytest.mark.parametrize("shots", [5, 20])
def test_it_is_as_good_as_the_best_logistic_regression_and_as_sure_as_it_is_right(shots):
    labelled, (X, y) = sentences(20 * shots, 1, noise=1.6), sentences(3000, 2, noise=1.6)
    ours = FewShotClassifier().fit(*labelled).predict_proba(X)
    rivals = [LogisticRegression(C=C, max_iter=999).fit(*labelled) for C in (1, 10, 100, 1000)]
    accuracy = np.mean(ours.argmax(1) == y)
    assert 0.5 < accuracy < 0.97 and accuracy > max(rival.score(X, y) for rival in rivals) - 0.015
    assert log_loss(y, ours) < 1.03 * min(log_loss(y, each.predict_proba(X)) for each in rivals)
    assert ours.max(1).mean() == pytest.approx(accuracy, abs=0.08)


@pytest.fixture(scope="module")
def classifier():
    return FewShotClassifier().fit(*sentences(600, 1)).calibrate(*sentences(400, 2))


def test_its_claims_rest_on_the_calibration_rows(classifier):
    with pytest.raises(ValueError, match=r"Nothing was measured.*calibrate\(X, y\)"):
        FewShotClassifier().fit(*sentences(60, 1)).certificate_()
    X, y = sentences(400, 2)
    n_wrong = int(np.sum(classifier.predict(X) != y))
    assert classifier.certificate_() == pytest.approx(
        stats.beta.ppf(0.95, n_wrong + 1, 400 - n_wrong)
    )
    X, y = sentences(4000, 3)
    assert classifier.predict_set(X, 0.1)[np.arange(4000), y].mean() == pytest.approx(0.9, abs=0.04)
    assert classifier.is_known(X, 0.1).mean() == pytest.approx(0.9, abs=0.04)


def test_it_catches_more_strangers_than_the_nearest_row_or_mean_and_any_far_row(classifier):
    (X, y), known, strange = (
        sentences(600, 1),
        sentences(2000, 3)[0],
        sentences(999, 4, range(20, 24))[0],
    )
    means = normalize([X[y == label].mean(0) for label in range(20)])

    def caught(score):
        return np.mean(score(strange) < np.quantile(score(known), 0.05))

    rivals = [caught(lambda rows, to=to: (rows @ to.T).max(1)) for to in (X, means)]
    assert caught(classifier.score_samples) > max(rivals) + 0.1
    X, y = line(400, 0)
    y = np.clip(y // 4, 11, 13)
    table = FewShotClassifier().fit(X[:200], y[:200]).calibrate(X[200:], y[200:])
    assert not table.is_known(X.assign(tiny=0.05)).any()


def test_its_file_answers_alike_and_holds_no_row(classifier, tmp_path):
    X, y = sentences(600, 1)
    copied = FewShotClassifier().fit(X.repeat(4, 0)[:800], y.repeat(4)[:800])
    for model in (classifier, copied):
        skmeta.save(model, tmp_path / "model")
        arrays = safetensors.numpy.load_file(tmp_path / "model").values()
        vectors = np.vstack(
            [
                a.reshape(-1, a.shape[-1])[:, :128]
                for a in arrays
                if a.shape[-1:] in [(128,), (129,)]
            ]
        )
        assert len(vectors) > 40 and (normalize(vectors) @ X.T).max() < 0.93
    skmeta.save(classifier, tmp_path / "model")
    for twin in (skmeta.load(tmp_path / "model"), pickle.loads(pickle.dumps(classifier))):
        assert twin.estimator is None and twin.certificate_() == classifier.certificate_()
        np.testing.assert_array_equal(twin.score_samples(X), classifier.score_samples(X))


@pytest.mark.parametrize("kind", [FewShotClassifier, FewShotRegressor])
def test_adding_rows_is_the_same_as_fitting_on_all(kind):
    X, y = sentences(120, 1)
    X, y = X[np.argsort(y)], np.sort(y)
    added = kind().fit(X[:60], y[:60]).partial_fit(X[60:], y[60:])
    np.testing.assert_array_equal(added.score_samples(X), kind().fit(X, y).score_samples(X))


def test_sparse_rows_give_what_dense_ones_do():
    X, y = sentences(200, 1)
    X = normalize(X * (X > 0.1))
    dense, thin = (FewShotClassifier().fit(rows, y) for rows in (X, sparse.csr_matrix(X)))
    np.testing.assert_allclose(
        thin.predict_proba(sparse.csr_matrix(X)), dense.predict_proba(X), atol=0.01
    )


def test_the_regressor_finds_a_line_in_any_units_and_its_claims_hold():
    model = FewShotRegressor().fit(*line(100, 0)).calibrate(*line(500, 1))
    X, y = line(5000, 2)
    errors = np.abs(model.predict(X[["huge", "tiny", "far"]]) - y)
    assert errors.mean() == pytest.approx(np.sqrt(2 / np.pi), rel=0.06)
    assert errors.mean() < model.certificate_(0.01) < 1.3 * errors.mean()
    low, high = model.predict_interval(X, 0.2).T
    assert np.mean((low <= y) & (y <= high)) == pytest.approx(0.8, abs=0.05)
    assert model.can_answer(X, 0.1, tolerance=2.5).all()
    with pytest.warns(skmeta.CertificateWarning, match="No row is answered"):
        assert not model.can_answer(X, 0.1, tolerance=1).any()
    with pytest.raises(ValueError, match="cannot calibrate"):
        model.calibrate(*line(100, 0))


def test_several_labels_on_columns_in_any_units():
    X, _ = line(900, 0)
    Y = np.column_stack([X["tiny"] > 0, X["huge"] > 0]).astype(int)
    assert FewShotClassifier().fit(X[:300], Y[:300]).score(X[300:], Y[300:]) > 0.85


def test_it_can_be_certified_on_tasks_as_any_classifier():
    certificate = skmeta.certify(FewShotClassifier(), blob_tasks(12, noise=0.05))
    assert certificate.empirical < 0.05 and certificate.n == 12


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (["hi", "bye", "ho"], "sentence encoder"),
        (pd.DataFrame({"town": list("abc")}), "OneHotEncoder"),
        (np.zeros((3, 8, 8)), "Embed or flatten"),
        (np.array([[1], [np.nan], [2]]), "Row 1 of X"),
    ],
)
def test_bad_rows_are_refused_and_the_model_stays(classifier, X, message):
    twin = pickle.loads(pickle.dumps(classifier))
    with pytest.raises(ValueError, match=message):
        twin.fit(X, [0, 1, 0])
    assert twin.certificate_() == classifier.certificate_()


def test_fit_on_embeddings_is_linear_and_learns_nothing_from_the_certified_rows(tmp_path):
    (X, y), (X_new, y_new) = sentences(600, 1, noise=1.6), sentences(3000, 2, noise=1.6)
    model = PACBUSMetaClassifier(random_state=0).fit(X, y)
    probabilities = model.predict_proba(X_new)
    accuracy = model.score(X_new, y_new)
    assert model.base_learner_ == "linear" and model.certificate_() > 1 - accuracy
    assert accuracy > LogisticRegression(C=10).fit(X[:420], y[:420]).score(X_new, y_new) - 0.02
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.04)
    assert model.adapt(X_new[:5], y_new[:5]).score(X_new, y_new) > accuracy - 0.05

    changed = [
        PACBUSMetaClassifier(random_state=0).fit(
            X[:100], np.where(np.arange(100) == row, 0, y[:100])
        )
        for row in range(9)
    ]
    are_unmoved = [np.array_equal(m.predict_proba(X), changed[0].predict_proba(X)) for m in changed]
    assert 1 < sum(are_unmoved) < 9
    skmeta.save(model, tmp_path / "model")
    np.testing.assert_array_equal(
        skmeta.load(tmp_path / "model").predict_proba(X_new), probabilities
    )


@pytest.mark.parametrize("kind", [PACBUSMetaClassifier, PACBUSMetaRegressor])
def test_fit_takes_the_network_where_no_line_serves_or_it_is_asked_for(kind):
    X = np.random.default_rng(0).normal(size=(2300, 4))
    y = X[:, 0] * X[:, 1] if kind is PACBUSMetaRegressor else X[:, 0] * X[:, 1] > 0
    model = kind(random_state=0).fit(X[:300], y[:300])
    assert model.base_learner_ == "gd" and model.score(X[300:], y[300:]) > 0.85
    assert kind(max_epochs=1).fit(X[:40], y[:40]).base_learner_ == "gd"


@pytest.mark.parametrize("is_searched", [False, True])
def test_a_stock_pipeline_is_calibrated_asked_and_saved_whole(is_searched, tmp_path):
    X, y = line(400, 0)
    model = make_pipeline(StandardScaler(), FewShotRegressor())
    if is_searched:
        model = GridSearchCV(model, {"standardscaler__with_std": [True, False]}, cv=2)
    with pytest.raises(ValueError, match=r"skmeta\.calibrate"):
        skmeta.get_certificate(model.fit(X[:100], y[:100]))
    with pytest.raises(ValueError, match="cannot calibrate"):
        skmeta.calibrate(model, X[:100], y[:100])
    skmeta.save(skmeta.calibrate(model, X[100:], y[100:]), tmp_path / "model")
    loaded = skmeta.load(tmp_path / "model")
    errors = np.abs(loaded.predict(X[100:]) - y[100:])
    assert skmeta.get_certificate(loaded).empirical == pytest.approx(errors.mean())
    widths = np.diff(skmeta.predict_interval(loaded, X, 0.2)) / 2
    assert widths == pytest.approx(np.sort(errors)[240], rel=1e-3)
    assert skmeta.is_known(loaded, X[100:], 0.2).mean() == pytest.approx(0.8, abs=0.01)
    with pytest.raises(ValueError, match="only delta"):
        skmeta.get_certificate(loaded, loss="squared_error")


def test_a_regressors_certificate_fails_as_seldom_as_it_says():
    model, (X, y) = FewShotRegressor().fit(*line(8, 0)), line(200_000, 1)
    errors = np.abs(model.predict(X) - y)
    bounds = [
        model.calibrate(X[at : at + 40], y[at : at + 40]).certificate_(0.2)
        for at in range(0, 4000, 40)
    ]
    risk = np.minimum(errors, bounds[0].cap).mean()
    assert np.mean(np.array(bounds) < risk) <= 0.2 and np.mean(bounds) < 1.6 * risk
