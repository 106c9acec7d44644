"""Pipelines and searches in the format that runs no code."""

import io
import json
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from release_cases import Encoder, table_tasks
from scipy import stats
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV, KFold, RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from toys import assert_same, blob_tasks, line_pairs, quick

from skmeta import (
    FewShotClassifier,
    GroupedClassifier,
    PACBUSMetaRegressor,
    TaskKFold,
    calibrate,
    certify,
    get_certificate,
    load,
    make_task_pipeline,
    save,
    tasks_from_groups,
)
from skmeta.metrics import certificate_scorer, task_scorer
from skmeta.storage import container as _container

BLOBS, NEW_BLOBS = blob_tasks(8), blob_tasks(2, seed=1)


def small(**params):
    return quick(**{"max_epochs": 1, "module_params": {"hidden": 3}} | params)


def orders(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "price": np.where(rng.random(120) < 0.1, np.nan, rng.normal(size=120)),
            "on": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(99, size=120), "D"),
            "town": rng.choice(["Zürich", "Köln", None], 120),
            "note": rng.choice(["came late", "too small", "late and small"], 120),
        }
    )
    y = rng.choice(["kept", "returned"], 120)
    return tasks_from_groups(table, y, np.arange(120) % 8 + 8 * seed, support_size=6)


def table_pipeline():
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector("price|^on")),
        (OneHotEncoder(handle_unknown="ignore"), pd.Index(["town"])),
        (TfidfVectorizer(stop_words="english"), "note"),
    )
    return make_task_pipeline(columns, SelectKBest(k=4), small(label_space="shared"))


def reopened(model, tmp_path, **options):
    save(model, tmp_path / "model")
    return load(tmp_path / "model", **options)


def assert_alike(loaded, model, tasks):
    assert type(loaded) is type(model)
    assert_same(loaded.predict_proba(tasks), model.predict_proba(tasks))
    assert get_certificate(loaded).to_dict() == get_certificate(model).to_dict()


def test_a_table_pipeline_opens_whole_and_without_pickle(tmp_path, monkeypatch):
    train, test = orders(0), orders(1)
    pipeline = table_pipeline().fit(train)
    save(pipeline, tmp_path / "model")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    loaded = load(tmp_path / "model")
    monkeypatch.undo()
    assert_alike(loaded, pipeline, test)
    marks = [[task.certifiable for task in p[0].transform(train)] for p in (loaded, pipeline)]
    assert marks[0] == marks[1] and not all(marks[0])
    with pytest.raises(ValueError, match="not held out"):
        certify(loaded, train)
    assert_alike(clone(loaded).fit(train), pipeline, test)


def test_an_adapted_pipeline_keeps_its_steps(tmp_path):
    pipeline, task = table_pipeline().fit(orders(0)), orders(1)[0]
    adapted = FewShotClassifier(pipeline).fit(task.X_support, task.y_support)
    loaded = reopened(adapted, tmp_path)
    for twin in (loaded, clone(loaded).fit(task.X_support, task.y_support)):
        assert_same(twin.predict_proba(task.X_query), adapted.predict_proba(task.X_query))
    pipeline.fit(orders(2))
    with pytest.raises(ValueError, match="fitted again since"):
        save(adapted, tmp_path / "model")


def test_a_pipeline_of_the_first_release_moves_to_this_format(tmp_path):
    from test_release_pickles import opened, pytestmark

    if pytestmark[1].args[0]:
        pytest.skip(pytestmark[1].kwargs["reason"])
    pipeline = opened("table_pipeline")
    assert_alike(reopened(pipeline, tmp_path), pipeline, table_tasks(1))


SEARCHES = {
    "grid": lambda pipeline: GridSearchCV(
        pipeline,
        [{"pca__n_components": range(2, 4)}, {"pacbusmetaclassifier": [small(inner_steps=1)]}],
        scoring={"f1": task_scorer(f1_score, average="macro"), "bound": certificate_scorer()},
        refit="f1",
        cv=TaskKFold(2),
    ),
    "random": lambda pipeline: RandomizedSearchCV(
        pipeline,
        {
            "pacbusmetaclassifier__lr": stats.loguniform(0.01, 0.1),
            "pacbusmetaclassifier__optimizer": [torch.optim.SGD],
        },
        n_iter=3,
        cv=KFold(2),
        random_state=0,
    ),
}


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
def test_a_search_keeps_its_results_and_still_pays_for_them(search, tmp_path):
    search = search(make_task_pipeline(PCA(3), small())).fit(BLOBS)
    loaded = reopened(search, tmp_path)
    assert_alike(loaded, search, NEW_BLOBS)
    assert get_certificate(loaded).n_candidates == 3
    assert loaded.score(NEW_BLOBS) == search.score(NEW_BLOBS)
    assert str(loaded.cv_results_) == str(search.cv_results_)
    assert_alike(clone(loaded).fit(BLOBS), search, NEW_BLOBS)


def test_regressors_plain_rows_and_routing_are_saved_too(tmp_path):
    X, y = line_pairs(1, rows=60)[0]
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=True).fit(X)
        regressor = quick(PACBUSMetaRegressor, max_epochs=1)
        pipeline = make_pipeline(FrozenEstimator(scaler), regressor, memory=str(tmp_path))
        loaded = reopened(pipeline.fit(X, y), tmp_path)
        assert_same(loaded.predict(X), pipeline.predict(X))
    assert loaded.memory is None


def test_a_grouped_model_is_saved_alone_and_inside_a_search(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"shop": np.arange(240) % 12, "town": rng.choice(["a", "b"], 240)})
    table["price"], y = rng.normal(size=240), rng.integers(2, size=240)
    grouped = GroupedClassifier("shop", small(base_learner="gd"), random_state=0)
    search = GridSearchCV(make_pipeline(grouped), {"groupedclassifier__support_size": [2, 4]}, cv=2)
    for model in (search.fit(table, y), search.best_estimator_[-1]):
        loaded = reopened(model, tmp_path)
        assert type(loaded) is type(model)
        assert_same(loaded.predict_proba(table), model.predict_proba(table))
    unfitted = reopened(search, tmp_path).estimator[-1].estimator
    assert unfitted.get_params() == small(base_learner="gd").get_params()


def doubled(X):
    return 2 * X


def test_code_of_the_users_own_must_be_supplied_or_trusted(tmp_path):
    estimator = quick(module=Encoder, max_epochs=1)
    search = GridSearchCV(
        make_task_pipeline(FunctionTransformer(doubled), estimator),
        {"pacbusmetaclassifier__inner_steps": [1, 2]},
        cv=2,
    ).fit(BLOBS)
    name = f"{__name__}.doubled"
    with pytest.raises(ValueError, match=rf"runs no code.*trusted=\['{name}'\]"):
        reopened(search, tmp_path, module=Encoder)
    loaded = load(tmp_path / "model", module=Encoder, trusted=[name])
    assert_alike(loaded, search, NEW_BLOBS)
    assert loaded.estimator[-1].module is Encoder


def test_what_needs_code_is_refused_and_leaves_the_earlier_file(tmp_path):
    pipeline = make_task_pipeline(StandardScaler(), small()).fit(BLOBS)
    save(pipeline, tmp_path / "model")
    with_lambda = make_task_pipeline(FunctionTransformer(lambda X: X), small()).fit(BLOBS)
    with pytest.raises(TypeError, match=r"lambda.*named functions, or joblib\.dump"):
        save(with_lambda, tmp_path / "model")
    assert_alike(load(tmp_path / "model"), pipeline, NEW_BLOBS)


def rezipped(content, change, compression):
    source, result = zipfile.ZipFile(io.BytesIO(content)), io.BytesIO()
    with zipfile.ZipFile(result, "w", compression) as archive:
        for name in source.namelist():
            part = source.read(name)
            archive.writestr(name, change(part.decode()) if name == "schema.json" else part)
    return result.getvalue()


def with_other_class(schema):
    return json.dumps(json.loads(schema) | {"__module__": "fractions", "__class__": "Fraction"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda c: rezipped(c, with_other_class, zipfile.ZIP_STORED),
            "fractions.Fraction.*no code",
        ),
        (lambda c: rezipped(c, str, zipfile.ZIP_DEFLATED), "would unpack to more"),
        (lambda c: rezipped(c, lambda schema: "{}", zipfile.ZIP_STORED), "corrupt"),
        (lambda c: c[:100], "corrupt"),
    ],
)
def test_steps_that_were_changed_are_refused(change, message, tmp_path):
    path = tmp_path / "model"
    save(make_task_pipeline(StandardScaler(), small(max_epochs=0)).fit(BLOBS), path)
    document = _container.read(path, 2**20)
    wrapper = document["model"]
    wrapper["archive"] = np.frombuffer(change(wrapper["archive"].tobytes()), np.uint8)
    _container.write(path, document)
    with pytest.raises(ValueError, match=message):
        load(path)


@pytest.mark.parametrize(
    "table",
    [
        pd.Series([5, 7], [1.0, -1.0], "float32", "means").rename_axis("sign"),
        pd.Series(["a", "b"], pd.MultiIndex.from_tuples([(1, "x"), (2, "y")], names=["n", None])),
        pd.Series([1, None], ["shop", "stall"], "Int64"),
        pd.Series(["high", "low"], dtype=pd.CategoricalDtype(["low", "mid", "high"], True)),
        pd.Series([-np.nan, 1.0], pd.CategoricalIndex(["a", "b"], ["b", "a"])),
        pd.Series(pd.to_timedelta([1, None], "D"), pd.to_datetime(["2024-03-01", None], utc=True)),
    ],
)
def test_a_series_in_a_step_keeps_its_index_and_type(table, tmp_path):
    X = np.random.default_rng(0).normal(size=(40, 2))
    step = FunctionTransformer(inv_kw_args={"table": table})
    model = make_pipeline(step, FewShotClassifier()).fit(X[:20], X[:20, 0] > 0)
    calibrate(model, X[20:], X[20:, 0] > 0)
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model")
    pd.testing.assert_series_equal(loaded[0].inv_kw_args["table"], table)
    assert get_certificate(loaded) == get_certificate(model)


def test_a_step_that_holds_arrow_data_is_not_saved_hollow(tmp_path):
    step = FunctionTransformer(inv_kw_args={"table": pytest.importorskip("pyarrow").array([1])})
    model = make_pipeline(step, FewShotClassifier()).fit(np.eye(4), [0, 1, 0, 1])
    with pytest.raises(TypeError, match="pyarrow"):
        save(model, tmp_path / "model")
