"""Trees are stored without their rows' values, and a file's are checked before LightGBM runs."""

import re

import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_tables import regressor, walks

import skmeta
from skmeta.storage import container
from skmeta.tables.forecasting.trees import TREE_SETTINGS, Trees


def boosted(seed, n_classes):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(300, 4)) * (rng.random((300, 4)) < 0.8)).astype("f")
    y = np.digitize(X[:, 0] + X[:, 1] ** 2, np.arange(n_classes - 1))
    X[rng.random(300) < 0.2, 1] = np.nan
    more = {"objective": "multiclass", "num_class": 3} if n_classes == 3 else {}
    return lightgbm.train(TREE_SETTINGS | more, lightgbm.Dataset(X, y), 6), X


@settings(max_examples=10, deadline=None)
@given(st.integers(0, 99), st.integers(1, 3))
def test_rewritten_trees_answer_as_lightgbms_own(seed, n_classes):
    booster, X = boosted(seed, n_classes)
    for trees, rows in ((Trees.of(booster, X), X), (Trees(booster.model_to_string()), 1.1 * X)):
        expected = booster.predict(rows, raw_score=True).reshape(300, -1)
        np.testing.assert_allclose(trees.steps(rows), expected, rtol=1e-12)
        assert trees.count == booster.current_iteration()


BOOSTER, ROWS = boosted(0, 2)
TEXT = Trees.of(BOOSTER, ROWS).text
WORDS = list(re.finditer(r"[^\s=]+", TEXT))


@settings(max_examples=300, deadline=None)
@given(
    st.sampled_from(WORDS),
    st.sampled_from(
        ["", "0", "1", "-1", "-99", "3", "2000000000", "nan", "1e999", "0 0", "x", "\nTree="]
    ),
)
def test_any_edit_is_refused_or_answers(word, edit):
    try:
        steps = Trees(TEXT[: word.start()] + edit + TEXT[word.end() :]).steps(ROWS)
    except ValueError:
        return
    assert len(steps) == len(ROWS) and np.isfinite(steps).all()


def test_load_refuses_malformed_trees(tmp_path):
    X, y, _ = walks(20, 16)
    skmeta.save(regressor(epochs=1).fit(X, y), tmp_path / "model")
    for pattern, edit in [
        (r"(?s)leaf_value.*", ""),
        ("leaf_value=", "leaf_valuX="),
        (r"(t_child=)-?\d+", r"\g<1>0"),
        (r"(split_feature=)\d+", r"\g<1>2000000000"),
        (r"(decision_type=)\d+", r"\g<1>1"),
    ]:
        document = container.read(tmp_path / "model", 2**31)
        trees = document["model"]["model"]["for_fitted_ids"]["predictor"]["forecaster"]["trees"]
        trees["text"] = re.sub(pattern, edit, trees["text"])
        container.write(tmp_path / "edited", document)
        with pytest.raises(ValueError, match="the trees cannot be read"):
            skmeta.load(tmp_path / "edited")
