"""A model of one task at the end of a stock pipeline claims only what its steps leave true."""

import pickle
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from PIL import Image
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    KBinsDiscretizer,
    Normalizer,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
    TargetEncoder,
)
from sklearn.random_projection import SparseRandomProjection

import skmeta
from skmeta import FewShotClassifier, MetaAdaptClassifier, Task
from skmeta.data.raw_rows import hash_raw_rows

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
    "records": (DictVectorizer(), FRAME[["kind", "x"]].to_dict("records")),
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
        with pytest.raises(ValueError, match="not measured behind"):
            ask(model, X)
        with pytest.raises(ValueError, match="not measured behind"):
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


LEARN_NO_PLAIN_ARRAY = {
    "vocabulary": (CountVectorizer(max_features=50, stop_words=["w1", "w2"]), TEXTS),
    "categories": (
        OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
        np.array([text.split() for text in TEXTS], object),
    ),
    "edges": (KBinsDiscretizer(strategy="uniform"), NUMBERS),
    "sparse": (SparseRandomProjection(5, random_state=0), NUMBERS),
    "private": (KNNImputer(), NUMBERS),
}


@pytest.mark.parametrize(("step", "X"), LEARN_NO_PLAIN_ARRAY.values(), ids=LEARN_NO_PLAIN_ARRAY)
def test_a_step_is_known_again_after_a_file_and_not_after_another_fit(step, X, tmp_path):
    model = skmeta.calibrate(fitted(step, X), X[200:], Y[200:])
    skmeta.save(model, tmp_path / "model")
    loaded = skmeta.load(tmp_path / "model", trusted=["scipy.sparse._csr.csr_matrix"])
    for stored in (loaded, pickle.loads(pickle.dumps(model))):
        stored.predict(X)
        assert skmeta.get_certificate(stored) == skmeta.get_certificate(model)
    if isinstance(step, SparseRandomProjection):
        model[0].components_ = model[0].components_[::-1]
    else:
        model[0].fit(X[100:300])
    with pytest.raises(ValueError, match="not measured behind"):
        skmeta.get_certificate(model)


@pytest.mark.parametrize(
    ("step", "change"),
    [
        (Binarizer(), {"threshold": 1.0}),
        (StandardScaler(), {"with_mean": False}),
        (FunctionTransformer(np.tanh), {"func": np.sin}),
    ],
)
def test_a_setting_ends_the_calibration_if_it_can_change_results(step, change):
    model = fitted(make_column_transformer((step, slice(0, 20))))
    certificate = skmeta.get_certificate(skmeta.calibrate(model, NUMBERS[200:], Y[200:]))
    model[0].set_params(n_jobs=1, verbose=True).set_output(transform="default")
    assert skmeta.get_certificate(model) == certificate
    model[0].transformers_[0][1].set_params(**change)
    with pytest.raises(ValueError, match="not measured behind"):
        skmeta.get_certificate(model)


SHOPS = pd.DataFrame(
    {
        "shop": RNG.integers(40, size=400),
        "kind": FRAME["kind"],
        "count": RNG.integers(1000, size=400),
        "day": pd.date_range("2020-01-01", periods=400, unit="ns"),
    }
)
RESAVED = {
    "floats": lambda X: X.astype({"count": float}),
    "other types": lambda X: X.astype({"count": "Int64", "kind": "category", "day": "M8[s]"}),
    "another column": lambda X: X.assign(extra=1.5),
    "another order": lambda X: X[X.columns[::-1]],
    "polars": lambda X: pl.DataFrame({name: X[name].tolist() for name in X}),
}


def encoding_shops():
    return make_column_transformer((TargetEncoder(), ["shop", "kind"]), ("passthrough", ["count"]))


@pytest.mark.parametrize("resaved", RESAVED.values(), ids=RESAVED)
def test_a_table_is_known_again_in_another_form(resaved):
    model, X = fitted(encoding_shops(), SHOPS), resaved(SHOPS)
    with pytest.raises(ValueError, match="learned from 150 of these rows"):
        skmeta.calibrate(model, X[:150], Y[:150])
    assert "provided" not in str(skmeta.get_certificate(skmeta.calibrate(model, X[200:], Y[200:])))


def test_bins_ids_sets_and_lists_in_a_table_are_read():
    X = SHOPS.assign(
        bin=pd.cut(SHOPS["count"], 4),
        key=[UUID(int=number) for number in range(400)],
        tags=[set(text.split()) for text in TEXTS],
        history=[list(range(number % 4)) for number in range(400)],
    )
    model = fitted(encoding_shops(), X)
    with pytest.raises(ValueError, match="learned from 150 of these rows"):
        skmeta.calibrate(model, X[:150], Y[:150])
    assert "provided" not in str(skmeta.get_certificate(skmeta.calibrate(model, X[200:], Y[200:])))


@pytest.mark.parametrize("X", [SHOPS.drop(columns="day"), SHOPS.astype({"day": str})])
def test_a_table_that_lacks_a_column_as_it_was_cannot_be_checked(X):
    model = skmeta.calibrate(fitted(encoding_shops(), SHOPS), X[200:], Y[200:])
    assert "provided that the steps in front" in str(skmeta.get_certificate(model))


def reading(read):
    return make_pipeline(FunctionTransformer(read), StandardScaler())


def middles(rows):
    return np.array([np.ravel(row)[1000:1020] for row in rows], float)


@pytest.mark.parametrize("as_row", [np.array, Image.fromarray, torch.tensor])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_large_rows_in_a_list_are_told_apart_by_all_their_values(as_row):
    pictures = np.zeros((400, 45, 45), np.uint8)
    pictures[:, 22] = RNG.integers(256, size=(400, 45))
    X = [as_row(picture) for picture in pictures]
    model = fitted(reading(middles), X)
    with pytest.raises(ValueError, match="learned from 150 of these rows"):
        skmeta.calibrate(model, pictures[:150], Y[:150])
    assert skmeta.get_certificate(skmeta.calibrate(model, X[200:], Y[200:])) > 0.4


class Reading:
    def __init__(self, values):
        self.values = values

    def __repr__(self):
        return "Reading"


UNREAD = {
    "objects": (lambda X: list(map(Reading, X)), lambda X: np.array([row.values for row in X])),
    "stream": (iter, lambda X: np.array(list(X))),
    "lazy table": (lambda X: pl.DataFrame(X).lazy(), lambda X: X.collect().to_numpy()),
}


@pytest.mark.parametrize(("wrap", "read"), UNREAD.values(), ids=UNREAD)
def test_rows_that_cannot_be_read_are_a_condition(wrap, read):
    assert len(hash_raw_rows(wrap(NUMBERS))[0]) == 0
    model = make_pipeline(reading(read), FewShotClassifier()).fit(wrap(NUMBERS[:200]), Y[:200])
    skmeta.calibrate(model, wrap(NUMBERS[200:]), Y[200:])
    assert "provided that the steps in front" in str(skmeta.get_certificate(model))


def test_sparse_tensors_and_huge_values_are_read():
    X = torch.tensor(NUMBERS * 1e60)
    model = make_pipeline(reading(lambda X: X.to_dense().numpy()), FewShotClassifier())
    model.fit(X[:200].to_sparse(), Y[:200])
    assert model.score(X[200:], Y[200:]) > 0.9
    with pytest.raises(ValueError, match="cannot calibrate"):
        skmeta.calibrate(model, X[:200], Y[:200])


class Remembering(TransformerMixin, BaseEstimator):
    def __init__(self, size=3):
        self.width = size

    def fit(self, X, y=None):
        self.means_, self.cache_ = pd.DataFrame(X).mean(), {}
        return self

    def transform(self, X):
        self.cache_[X.tobytes()] = self.last = (X - self.means_.to_numpy())[:, : self.width]
        return self.last


class OnlyMixin(TransformerMixin):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X


OWN_STEPS = {
    "cache": Remembering,
    "only a mixin": OnlyMixin,
    "function": lambda: FunctionTransformer(lambda X: X),
    "fitted elsewhere": lambda: FunctionTransformer(StandardScaler().fit(NUMBERS).transform),
    "nested": lambda: make_column_transformer((FunctionTransformer(lambda X: X), [0, 1])),
}


@pytest.mark.parametrize("make", OWN_STEPS.values(), ids=OWN_STEPS)
def test_steps_of_your_own_are_a_condition_and_may_keep_state(make):
    model = make_pipeline(make(), FewShotClassifier()).fit(NUMBERS[:200], Y[:200])
    certificate = skmeta.get_certificate(skmeta.calibrate(model, NUMBERS[200:], Y[200:]))
    assert "provided that the steps in front" in str(certificate)
    assert skmeta.predict_set(model, NUMBERS[:5] + 1).shape == (5, 2)
    assert skmeta.get_certificate(model) == certificate
    if make is Remembering:
        model[0].fit(NUMBERS)
        with pytest.raises(ValueError, match="not measured behind"):
            skmeta.get_certificate(model)


def test_a_large_vocabulary_is_told_from_one_that_has_a_further_text():
    texts = [" ".join(f"w{word}" for word in RNG.integers(9000, size=20)) for _ in Y]
    model = skmeta.calibrate(fitted(TfidfVectorizer(), texts), texts[200:], Y[200:])
    model[0].fit(texts[:200] + texts[:1])
    with pytest.raises(ValueError, match="not measured behind"):
        skmeta.get_certificate(model)
