"""A model of one task at the end of a stock pipeline claims only what its steps leave true."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, OneHotEncoder, StandardScaler, TargetEncoder

import skmeta
from skmeta import FewShotClassifier, MetaAdaptClassifier, Task

RNG = np.random.default_rng(0)
Y = RNG.integers(2, size=400)
NUMBERS = RNG.normal(size=(400, 20)) + Y[:, None]
BITS = 1.0 * (RNG.random((400, 200)) < 0.5)
TEXTS = [" ".join(f"w{word}" for word in RNG.integers(300, size=5)) for _ in Y]
FRAME = pd.DataFrame({"text": TEXTS, "kind": RNG.choice(list("abc"), 400), "x": NUMBERS[:, 0]})
COLUMNS = make_column_transformer(
    (TfidfVectorizer(), "text"), (OneHotEncoder(), ["kind"]), remainder=StandardScaler()
)
STEPS = {
    "another result in fit": (TargetEncoder(), RNG.integers(40, size=(400, 4))),
    "few columns are left": (SelectKBest(k=3), BITS),
    "sparse": (SelectKBest(k=3), sparse.csr_matrix(BITS)),
    "texts": (TfidfVectorizer(), TEXTS),
    "frame": (COLUMNS, FRAME),
    "nested": (make_pipeline(StandardScaler(), PCA(4)), NUMBERS),
}


def fitted(step, X=NUMBERS):
    return make_pipeline(clone(step), FewShotClassifier()).fit(X[:200], Y[:200])


@pytest.mark.parametrize(("step", "X"), STEPS.values(), ids=STEPS)
def test_the_steps_own_rows_are_refused_and_others_hold_through_files(step, X, tmp_path):
    skmeta.save(fitted(step, X), tmp_path / "model")
    model = skmeta.load(tmp_path / "model")
    for reused in (slice(150), slice(100, 400)):
        with pytest.raises(ValueError, match=r"learned from 1[05]0 of these rows"):
            skmeta.calibrate(model, X[reused], Y[reused])
    certificate = skmeta.get_certificate(skmeta.calibrate(model, X[200:], Y[200:]))
    assert certificate.empirical == pytest.approx(1 - model.score(X[200:], Y[200:]))
    assert "provided" not in str(certificate)
    skmeta.save(model, tmp_path / "model")
    for stored in (skmeta.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert skmeta.get_certificate(stored) == certificate


def test_steps_that_could_not_be_checked_are_a_condition():
    X, y = NUMBERS[200:], Y[200:]
    frozen = fitted(FrozenEstimator(StandardScaler().fit(NUMBERS)))
    assert "that the frozen steps" in str(skmeta.get_certificate(skmeta.calibrate(frozen, X, y)))

    model, refitted = fitted(StandardScaler()), fitted(StandardScaler())
    refitted[0].fit(NUMBERS)
    joined = make_pipeline(model[0], FewShotClassifier().fit(NUMBERS[:200], Y[:200]))
    for each in (
        model[-1].calibrate(model[0].transform(X), y),
        skmeta.calibrate(refitted, X, y),
        skmeta.calibrate(joined, X, y),
    ):
        assert "provided that the steps in front" in str(skmeta.get_certificate(each))


@pytest.mark.parametrize("ask", [skmeta.predict_set, skmeta.can_answer, skmeta.is_known])
def test_a_calibration_holds_only_behind_the_steps_that_it_passed(ask):
    X, y = NUMBERS[200:], Y[200:]
    alone = FewShotClassifier().fit(NUMBERS[:200], Y[:200]).calibrate(X, y)
    changed = skmeta.calibrate(fitted(StandardScaler()), X, y)
    assert len(ask(changed, X, 0.2)) == 200
    changed[0].partial_fit(X + 1)
    for model in (changed, make_pipeline(Normalizer(), alone)):
        with pytest.raises(ValueError, match="not calibrated behind"):
            ask(model, X)
        with pytest.raises(ValueError, match="not calibrated behind"):
            skmeta.get_certificate(model)


@pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")
def test_the_last_step_has_no_claim_of_its_own_after_a_step_that_learned():
    rows = RNG.normal(size=(100, 60, 3))
    tasks = [Task(X[:40], Y[:40], X[40:], Y[40:60]) for X in rows]
    estimator = MetaAdaptClassifier(max_epochs=1, random_state=0).fit(tasks)
    plain = FewShotClassifier(estimator).fit(NUMBERS[:40, :3], Y[:40])
    assert plain.certificate_() > 0 and plain.predict_set(NUMBERS[:, :3], 0.3).shape == (400, 2)

    model = make_pipeline(SelectKBest(k=3), FewShotClassifier(estimator)).fit(NUMBERS[:40], Y[:40])
    last, X = model[-1], model[0].transform(NUMBERS)
    for _ in range(2):
        for claim in (last.certificate_, lambda: last.predict_set(X, 0.3)):
            with pytest.raises(ValueError, match="SelectKBest has learned"):
                claim()
        last.partial_fit(X[40:42], Y[40:42])
    assert skmeta.get_certificate(skmeta.calibrate(model, NUMBERS[200:], Y[200:])) < 0.5
