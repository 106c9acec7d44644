"""Steps that transform many tasks at once give, to the last bit, what each task gets alone."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import issparse
from sklearn import preprocessing
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from skmeta import Task, TaskTransformer, tasks_from_groups
from skmeta.tasks.steps import learns

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 5))
Y = np.arange(120) % 2
TABLE = pd.DataFrame(
    {"x": np.where(X[:, 0] > 1, np.nan, X[:, 0]), "town": RNG.choice(["a", "b"], 120)}
)
TEXTS = [" ".join(RNG.choice(["red", "green", "blue", "teal", "grey"], 7)) for _ in range(120)]


def columns():
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    return make_column_transformer((numbers, ["x"]), (OneHotEncoder(sparse_output=False), ["town"]))


STEPS = {
    "scaler": (StandardScaler(), X.astype(np.float32)),
    "robust": (preprocessing.RobustScaler(), X),
    "quantiles": (
        preprocessing.QuantileTransformer(n_quantiles=9, output_distribution="normal"),
        X,
    ),
    "union": (make_union(SelectKBest(k=2), preprocessing.PolynomialFeatures()), X),
    "columns": (columns(), TABLE),
    "to pandas": (columns().set_output(transform="pandas"), TABLE),
    "polars": (columns().set_output(transform="polars"), pl.from_pandas(TABLE)),
    "tfidf": (TfidfVectorizer(sublinear_tf=True), TEXTS),
    "hashing": (HashingVectorizer(n_features=16), pd.Series(TEXTS)),
}


def count_calls(step, tasks):
    calls, transform = [], step.transformer_.transform
    step.transformer_.transform = lambda X: calls.append(X) or transform(X)
    return step.transform(tasks), len(calls)


@pytest.mark.parametrize(("transformer", "rows"), STEPS.values(), ids=STEPS)
@settings(max_examples=2)
@given(seed=st.integers(0, 99), size=st.sampled_from([None, 1, 0.4]), are_cut=st.booleans())
def test_one_call_gives_what_each_task_gets_alone(transformer, rows, seed, size, are_cut):
    ids = np.r_[np.arange(10) % 5, np.random.default_rng(seed).integers(5, size=110)]
    tasks = tasks_from_groups(rows, Y, ids, support_size=size, random_state=seed)[::-1]
    if are_cut:
        tasks = [Task(t.X_support, t.y_support, t.X_query, t.y_query, group=t.group) for t in tasks]
    step = TaskTransformer(transformer, fit_size=0.6).fit(tasks)
    together, n_calls = count_calls(step, tasks)
    assert n_calls == 1
    assert sum(not task.certifiable for task in together) == 3 * learns(transformer)
    for task, found in zip(tasks, together, strict=True):
        assert found.y_support is task.y_support and found.group == task.group
        assert (found.X_query is None) == (size is None)
        for name in ("X_support", "X_query")[: 1 if size is None else 2]:
            expected, got = step.transformer_.transform(getattr(task, name)), getattr(found, name)
            assert type(got) is type(expected)
            got, expected = (a.toarray() if issparse(a) else np.asarray(a) for a in (got, expected))
            np.testing.assert_array_equal(got, expected, strict=True)


class Tweaked(StandardScaler):
    pass


@pytest.mark.parametrize(
    "transformer",
    [FunctionTransformer(np.tanh), Tweaked(), make_pipeline(StandardScaler(), PCA(2))],
)
def test_what_is_not_provably_the_same_is_transformed_alone(transformer):
    tasks = tasks_from_groups(X, Y, np.arange(120) % 4, support_size=5)
    assert count_calls(TaskTransformer(transformer).fit(tasks), tasks)[1] == 8


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("form", [np.float32, np.float64, pd.DataFrame])
def test_pca_in_bulk_gives_each_part_the_very_bits_that_it_gets_alone(form, whiten):
    rows = form(RNG.normal(size=(120, 40)))
    ids = RNG.integers(9, size=120)
    tasks = tasks_from_groups(rows, Y, ids, support_size=1, random_state=0)
    step = TaskTransformer(PCA(7, whiten=whiten)).fit(tasks)
    found, n_calls = count_calls(step, tasks)
    assert n_calls == 1
    for task, result in zip(tasks, found, strict=True):
        for part in ("X_support", "X_query"):
            alone = step.transformer_.transform(getattr(task, part))
            np.testing.assert_array_equal(getattr(result, part), alone, strict=True)


def test_tasks_of_different_types_are_not_stacked():
    pairs = [(X[:9].astype(kind), Y[:9]) for kind in (np.float32, np.float64, np.float32)]
    found, n_calls = count_calls(TaskTransformer(StandardScaler()).fit(pairs), pairs)
    assert [task.X_support.dtype for task in found] == [np.float32, np.float64, np.float32]
    assert n_calls == 2


def test_a_fault_in_bulk_names_its_task():
    ids = np.arange(120) % 6
    step = TaskTransformer(columns()).fit(tasks_from_groups(TABLE, Y, ids))
    unknown = TABLE.assign(town=TABLE["town"].mask(ids == 4, "c"))
    with pytest.raises(ValueError, match="Task 4: Found unknown categories"):
        step.transform(tasks_from_groups(unknown, Y, ids))
