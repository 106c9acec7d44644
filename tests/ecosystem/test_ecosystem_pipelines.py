"""Row transformers in front of the estimators."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, OneHotEncoder, StandardScaler
from torch.utils.data import Subset
from toys import ESTIMATORS, assert_same, blob_tasks, line_pairs, noise_tasks, quick

from skmeta import (
    FewShotClassifier,
    Task,
    TaskTransformer,
    certify,
    get_certificate,
    make_task_pipeline,
    sample_tasks,
    tasks_from_groups,
)

both = pytest.mark.parametrize("kind", ESTIMATORS)
TRAIN, TEST = blob_tasks(20, noise=0.1), blob_tasks(4, noise=0.1, seed=1)


def marked(tasks):
    return [i for i, task in enumerate(tasks) if not task.certifiable]


def customers(n, seed=0):
    rng = np.random.default_rng(seed)
    age, town = rng.normal(size=12 * n), rng.choice(["x", "y"], 12 * n)
    table = pd.DataFrame({"age": np.where(rng.random(12 * n) < 0.1, np.nan, age), "town": town})
    ids = [(seed, i // 12) for i in range(12 * n)]
    return tasks_from_groups(table, np.where(town == "x", "stay", "go"), ids)


def coin_tasks(n, seed):
    """So discrete that independent tasks often coincide."""
    rng = np.random.default_rng(seed)
    X, y = rng.integers(20, size=(n, 2, 1, 1)), rng.integers(2, size=(n, 2, 1))
    return [Task(a[0], b[0], a[1], b[1]) for a, b in zip(X, y, strict=True)]


def test_a_stock_scaler_handed_tasks_names_the_remedy():
    with pytest.raises(TypeError, match="make_task_pipeline"):
        make_pipeline(StandardScaler(), quick()).fit(TRAIN)


@both
@pytest.mark.parametrize("routing", [False, True])
def test_a_task_pipeline_fits_scores_adapts_and_certifies(kind, routing):
    with sklearn.config_context(enable_metadata_routing=routing):
        pipe = make_task_pipeline(StandardScaler(), "passthrough", PCA(3), quick(kind)).fit(TRAIN)
        assert type(pipe) is Pipeline
        assert pipe.score(TEST) > 0.8
        assert get_certificate(pipe).n == 10
        assert certify(pipe, TEST).empirical == pytest.approx(1 - pipe.score(TEST))
        expected = pipe.predict_proba(TEST)
        assert_same(pickle.loads(pickle.dumps(pipe)).predict_proba(TEST), expected)
        adapted = FewShotClassifier(pipe).fit(TEST[0].X_support, TEST[0].y_support)
        np.testing.assert_allclose(adapted.predict_proba(TEST[0].X_query), expected[0], atol=1e-4)


@both
def test_sample_weight_is_routed_to_score(kind):
    with sklearn.config_context(enable_metadata_routing=True):
        est = quick(kind, max_epochs=0).set_score_request(sample_weight=True)
        pipe, tasks = make_task_pipeline(StandardScaler(), est).fit(TRAIN), blob_tasks(2, noise=2)
        assert pipe.score(tasks, sample_weight=[0, 1]) == pipe.score(tasks[1:]) != pipe.score(tasks)


@both
@pytest.mark.parametrize("output", ["default", "pandas"])
def test_a_table_with_text_and_gaps_goes_through_a_column_transformer(kind, output):
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age"]),
        (OneHotEncoder(sparse_output=False), ["town"]),
    )
    pipe = make_task_pipeline(columns, quick(kind, head_init="prototype"))
    pipe, test = clone(pipe.set_output(transform=output)).fit(customers(10)), customers(3, seed=1)
    assert pipe.score(test) > 0.8
    assert get_certificate(pipe).n == 5
    names = ["pipeline__age", "onehotencoder__town_x", "onehotencoder__town_y"]
    assert pipe[:-1].get_feature_names_out().tolist() == names
    assert list(getattr(pipe[-1], "feature_names_in_", [])) == (names if output == "pandas" else [])


def test_columns_in_another_order_are_aligned_before_a_transformer():
    pairs = [(pd.DataFrame(X, columns=list("abc")), y) for X, y in line_pairs(6)]
    step = TaskTransformer(StandardScaler()).fit(pairs)
    backwards = step.transform([(X.iloc[:, ::-1], y) for X, y in pairs])
    assert_same([t.X_support for t in backwards], [t.X_support for t in step.transform(pairs)])


@both
def test_text_stays_sparse_through_tfidf(kind, monkeypatch):
    rng, y = np.random.default_rng(0), np.repeat(np.arange(4), 400)
    texts = [f"topic{label} word{rng.integers(50)} word{rng.integers(50)}" for label in y]
    tasks = sample_tasks(texts, y, 60, n_ways=2, n_shots=3, novel="rows", random_state=0)
    densified, toarray = [], sparse.csr_matrix.toarray

    def spy(self, *args, **kwargs):
        densified.append(np.prod(self.shape))
        return toarray(self, *args, **kwargs)

    monkeypatch.setattr(sparse.csr_matrix, "toarray", spy)
    vocabulary = {f"unused{i}": i + 4 for i in range(20_000)} | {f"topic{i}": i for i in range(4)}
    est = quick(kind, max_epochs=0, module_params={"hidden": 2})
    pipe = make_task_pipeline(TfidfVectorizer(vocabulary=vocabulary), est).fit(tasks)
    assert sparse.issparse(pipe[0].transform(tasks[:1])[0].X_query)
    assert pipe.score(tasks[:3]) > 0.9
    assert 0 < max(densified) < len(texts) * len(vocabulary) / 2


def test_a_step_learns_only_from_the_tasks_that_it_marks_now_and_later():
    step = TaskTransformer(StandardScaler())
    learned = marked(step.fit_transform(TRAIN))
    rows = np.concatenate([np.r_[TRAIN[i].X_support, TRAIN[i].X_query] for i in learned])
    assert len(learned) == 6
    np.testing.assert_allclose(step.transformer_.mean_, rows.mean(0), atol=1e-6)
    later = pickle.loads(pickle.dumps((step, TRAIN[::-1] + TEST)))
    assert marked(later[0].transform(later[1])) == sorted(19 - i for i in learned)
    assert marked(TRAIN) == []


@pytest.mark.parametrize("name", [int, torch.tensor])
def test_a_step_marks_whole_groups_even_in_their_later_tasks(name):
    tasks, later = (
        [replace(task, group=name(i // 2)) for i, task in enumerate(blob_tasks(20, seed=seed))]
        for seed in (0, 1)
    )
    step = TaskTransformer(StandardScaler())
    learned = marked(step.fit_transform(tasks))
    assert (len(learned), len({i // 2 for i in learned})) == (6, 3)
    assert marked(step.transform(later)) == learned


def test_steps_use_marked_tasks_first_and_stateless_ones_mark_none():
    tasks = [replace(task, certifiable=i >= 8) for i, task in enumerate(TRAIN)]
    assert marked(TaskTransformer(StandardScaler()).fit_transform(tasks)) == list(range(8))
    assert len(marked(make_task_pipeline(StandardScaler(), PCA(2)).fit_transform(TRAIN))) == 6
    assert marked(TaskTransformer(Normalizer()).fit_transform(TRAIN)) == []


@both
def test_tasks_equal_by_chance_are_neither_marked_nor_refused(kind):
    train, test = coin_tasks(200, 0), coin_tasks(50, 1)
    pipe = make_task_pipeline(StandardScaler(), quick(kind, max_epochs=0)).fit(train)
    assert len(marked(clone(pipe[0]).fit_transform(train))) == 60
    assert marked(pipe[0].transform(test))
    assert certify(pipe, test).n == 50


@both
def test_a_pair_gets_the_same_answer_alone_as_among_others(kind):
    pairs = line_pairs(10, rows=10, width=784)
    pipe = make_task_pipeline(PCA(3, random_state=0), quick(kind, max_epochs=0)).fit(pairs)
    assert_same([pipe.predict_proba([p])[0] for p in pairs], pipe.predict_proba(pairs), 1e-4)


def test_lazy_tasks_stay_lazy_and_generators_work():
    expected = TaskTransformer(StandardScaler()).fit_transform(TRAIN)
    lazy = TaskTransformer(StandardScaler()).fit_transform(Subset(TRAIN, range(20)))
    assert not isinstance(lazy, list)
    assert marked(lazy) == marked(expected)
    assert_same([t.X_query for t in lazy[-3:]], [t.X_query for t in expected[-3:]])
    assert marked(TaskTransformer(StandardScaler()).fit_transform(iter(TRAIN))) == marked(expected)


def test_episodes_stay_indices_into_a_transformed_pool():
    X, y = np.random.default_rng(0).normal(size=(200, 100)), np.arange(200) % 10
    tasks = sample_tasks(X, y, 200, n_ways=2, random_state=0)
    step = TaskTransformer(StandardScaler())
    transformed = step.fit_transform(tasks)
    assert len(pickle.dumps(transformed)) < 2 * X.nbytes
    assert marked(transformed) == marked(tasks)
    assert_same(transformed[0].X_query, step.transformer_.transform(tasks[0].X_query))


def test_a_transformer_that_works_in_place_leaves_the_tasks_as_they_were():
    tasks = blob_tasks(4)
    TaskTransformer(StandardScaler(copy=False)).fit_transform(tasks)
    assert_same([t.X_support for t in tasks], [t.X_support for t in blob_tasks(4)])


def test_steps_that_take_tasks_already_are_not_wrapped_again():
    front = make_task_pipeline(StandardScaler(), PCA(3))
    for step in (front, FrozenEstimator(clone(front[0]).fit(TEST))):
        pipe = make_task_pipeline(step, quick(max_epochs=0)).fit(TRAIN)
        assert get_certificate(pipe).n == 10


def test_a_task_transformer_explains_what_it_cannot_do():
    step = TaskTransformer(StandardScaler())
    with pytest.raises(NotFittedError):
        step.transform(TRAIN)
    with pytest.raises(TypeError, match="For rows, use make_pipeline"):
        step.fit(np.eye(3))
    with pytest.raises(ValueError, match=r"Task 1: .*3 features"):
        step.fit(TRAIN).transform([TRAIN[0], *blob_tasks(1, width=3)])
    with pytest.raises(ValueError, match="fit_size must be"):
        step.set_params(fit_size=0).fit(TRAIN)
    with pytest.raises(ValueError, match="another result alone than among others"):
        TaskTransformer(FunctionTransformer(lambda X: X - X.mean(0))).fit(TRAIN)


@both
def test_feature_selection_on_noise_certifies_nothing_below_chance(kind):
    pipe = make_task_pipeline(SelectKBest(k=20), quick(kind, label_space="shared", lr=0.05))
    assert get_certificate(pipe.fit(noise_tasks(60, rows=4, width=2000))) >= 0.5


@both
def test_plain_rows_work_in_a_stock_pipeline_but_a_step_that_learned_voids_the_bound(kind):
    X, y = line_pairs(1, rows=200)[0]
    X, y, X_new, y_new = X[:120], y[:120], X[120:], y[120:]
    pipe = make_pipeline(SelectKBest(k=2), quick(kind, lr=0.05)).fit(X, y)
    assert pipe.score(X_new, y_new) > 0.8
    with pytest.raises(ValueError, match="SelectKBest learned from the certified data"):
        get_certificate(pipe)
    with pytest.raises(ValueError, match="SelectKBest learned from the certified data"):
        pipe[-1].certificate_()
    scaler = FrozenEstimator(StandardScaler().fit(line_pairs(1, seed=1)[0][0]))
    certificate = get_certificate(make_pipeline(scaler, quick(kind, max_epochs=0)).fit(X, y))
    assert "a new row" in str(certificate)
