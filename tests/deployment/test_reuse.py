"""`calibrate` tells rows that were reused from rows that recur in real traffic."""

import numpy as np
import pytest
from toys import blob_tasks, quick

from skmeta import CertificateWarning, FewShotClassifier, PACBUSMetaClassifier
from skmeta.estimators.held_out_rows import are_reused

RNG = np.random.default_rng(0)
POOL, LABELS = RNG.normal(size=(3000, 4)), np.arange(3000) % 3


@pytest.fixture(scope="module")
def model():
    return quick().fit(blob_tasks(8))


@pytest.mark.filterwarnings("ignore:The fitted certificate does not cover")
@pytest.mark.parametrize(
    ("n_support", "calibration"), [(200, range(30)), (30, range(500)), (30, range(15, 99))]
)
def test_reused_rows_are_refused(model, n_support, calibration):
    adapted = model.adapt(POOL[:n_support], LABELS[:n_support])
    with pytest.raises(ValueError, match="cannot calibrate it"):
        adapted.calibrate(POOL[calibration], LABELS[calibration])


@pytest.mark.parametrize("power", [0.8, 1.2, 2.0])
def test_popular_rows_that_recur_are_taken_without_a_word(model, power):
    rng, shares = np.random.default_rng(1), np.arange(1, 3001) ** -power
    for _ in range(10):
        support, traffic = (rng.choice(3000, size, p=shares / shares.sum()) for size in (60, 500))
        adapted = model.adapt(POOL[support], LABELS[support])
        assert adapted.calibrate(POOL[traffic], LABELS[traffic]).certificate_().n == 500


def test_a_set_of_nothing_but_copies_is_doubted(model):
    rows = np.arange(100, 200).repeat(4)
    with pytest.warns(UserWarning, match="have copies"):
        model.adapt(POOL[:12], LABELS[:12]).calibrate(POOL[rows], LABELS[rows]).certificate_()


def short_texts(n_rows, n_words, seed=0):
    """Counts of a few words among 600."""
    rng = np.random.default_rng(seed)
    return rng.multinomial(n_words, np.full(600, 1 / 600), n_rows), rng.integers(3, size=n_rows)


@pytest.mark.parametrize("n_words", [2, 8])
def test_short_texts_are_refused_when_reused_and_taken_when_new(n_words):
    X, y = short_texts(400, n_words)
    classifier = FewShotClassifier().fit(X[:200], y[:200])
    for reused in (slice(199), slice(300)):
        with pytest.raises(ValueError, match="cannot calibrate"):
            classifier.calibrate(X[reused], y[reused])
    assert classifier.calibrate(X[200:], y[200:]).certificate_() > 2 / 3


def test_oversampled_short_texts_warn():
    X, y = short_texts(150, 8)
    model = PACBUSMetaClassifier(max_epochs=1, random_state=0)
    with pytest.warns(CertificateWarning, match="have copies"):
        model.fit(X.repeat(3, 0), y.repeat(3)).certificate_()


@pytest.mark.filterwarnings("error::skmeta.CertificateWarning")
@pytest.mark.parametrize("has_gaps", [False, True])
def test_categories_that_go_together_repeat_by_chance(has_gaps):
    rng = np.random.default_rng(0)
    levels = np.eye(80)[rng.integers(80, size=(60, 6))]  # Sixty products, with six properties.
    if has_gaps:
        levels[::7, 0] = 0
    products = rng.integers(60, size=600)
    X, y = levels.reshape(60, -1)[products], (products % 2) ^ (has_gaps & (rng.random(600) < 0.1))
    assert PACBUSMetaClassifier(max_epochs=1, random_state=0).fit(X, y).certificate_() < 0.5
    assert (
        FewShotClassifier().fit(X[:200], y[:200]).calibrate(X[200:], y[200:]).certificate_() < 0.5
    )


@pytest.mark.parametrize("n_values", [5, 100, 400, 5000])
def test_independent_draws_of_few_values_are_hardly_ever_taken_for_reuse(n_values):
    draws = np.random.default_rng(0).integers(n_values, size=(500, 300)).astype(np.uint64)
    assert sum(are_reused(each[:100], each[100:]) for each in draws) <= 2
