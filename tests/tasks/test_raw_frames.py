"""Lists of tasks whose rows are raw frames, with text, dates and gaps."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.ensemble import RandomForestRegressor
from torch import nn
from toys import assert_same

import skmeta
from skmeta import MetaAdaptRegressor, PACBUSMetaClassifier, PACBUSMetaRegressor, Task

COLOURS = {"red": 3.0, "green": 0.0, "blue": -3.0}
STREETS = np.random.default_rng(0).normal(size=40)


def shops(count, seed=0, rows=30):
    rng = np.random.default_rng(seed)
    tasks = []
    for _ in range(count):
        street = rng.integers(len(STREETS), size=rows)
        X = pd.DataFrame(
            {
                "colour": rng.choice(list(COLOURS), rows),
                "street": [f"street {number}" for number in street],
                "day": pd.Timestamp("2024-01-01")
                + pd.to_timedelta(rng.integers(90, size=rows), "D"),
                "size": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows).round(3)),
            }
        )
        y = X["colour"].map(COLOURS) + X["size"].fillna(2) + 2 * (X["day"].dt.day_of_week > 4)
        y = y.to_numpy(float) + STREETS[street] + rng.normal() + 0.3 * rng.normal(size=rows)
        tasks.append(Task(X[:8], y[:8], X[8:], y[8:]))
    return tasks


def mapped(tasks, change):
    return [replace(t, X_support=change(t.X_support), X_query=change(t.X_query)) for t in tasks]


def brief(kind=PACBUSMetaRegressor, **params):
    return kind(**{"max_epochs": 1, "batch_size": 8, "random_state": 0} | params)


TASKS, NEW = shops(40), shops(6, seed=1)


@pytest.fixture(scope="module")
def fitted():
    return brief(max_epochs=6).fit(TASKS)


def test_text_dates_and_gaps_all_count_and_beat_a_forest_on_each_task(fitted):
    def numbers(X):
        return np.c_[X["colour"].map(COLOURS), X["size"].fillna(2), X["day"].dt.day_of_week]

    truth = np.stack([task.y_query for task in NEW])
    forest = RandomForestRegressor(50, random_state=0)
    alone = [forest.fit(t.X_support, t.y_support).predict(t.X_query) for t in mapped(NEW, numbers)]
    error = np.std(np.stack(fitted.predict(NEW)) - truth)
    assert error < 0.95 and error < 0.6 * np.std(alone - truth)
    assert fitted.feature_names_in_.tolist() == list(TASKS[0].X_support)
    assert fitted.n_features_in_ == 4


REWRITTEN = {
    "polars": pl.from_pandas,
    "pyarrow": lambda X: pa.Table.from_pandas(X, preserve_index=False),
    "other order": lambda X: X[X.columns[::-1]],
    "own categories": lambda X: X.astype({"colour": "category", "street": "category"}),
    "through a file": lambda X: pd.read_csv(io.StringIO(X.to_csv(index=False))),
}


@pytest.mark.parametrize("rewrite", REWRITTEN.values(), ids=REWRITTEN)
def test_another_spelling_of_the_frames_gives_the_same_model(rewrite):
    expected = brief().fit(TASKS[:10]).predict(NEW)
    found = brief().fit(mapped(TASKS[:10], rewrite))
    assert_same(found.predict(mapped(NEW, rewrite)), expected, atol=1e-4)


def test_adapt_certify_files_and_pickles_read_frames_too(fitted, tmp_path):
    task = NEW[0]
    model = fitted.adapt(task.X_support, task.y_support)
    np.testing.assert_allclose(model.predict(task.X_query), fitted.predict([task])[0], atol=1e-4)
    assert skmeta.certify(fitted, shops(30, seed=2)) < 2
    skmeta.save(model, tmp_path / "model")
    for twin in (skmeta.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(twin.predict(task.X_query), model.predict(task.X_query))


@pytest.mark.parametrize("params", [{}, {"kl_weight": 0.1}, {"prior_size": 0}], ids=str)
def test_the_encoding_owes_nothing_to_the_certified_tasks(params, monkeypatch):
    seen = []
    measure = skmeta.fitting.scheme.Scheme.measure

    def noting(self, trained):
        seen.append(trained.data.bound)
        return measure(self, trained)

    def encoded(tasks):
        fitted = skmeta.estimators.base.fitted_of(brief(**params).fit(tasks))
        return fitted.blueprint.frames.encode(NEW[0].X_query)

    monkeypatch.setattr(skmeta.fitting.scheme.Scheme, "measure", noting)
    tasks = TASKS[:20]
    expected = encoded(tasks)
    others = mapped(shops(20, seed=3), lambda X: X.assign(colour="pink", size=100.0))
    spoiled = [others[i] if i in seen[0] else task for i, task in enumerate(tasks)]
    np.testing.assert_array_equal(encoded(spoiled), expected)
    assert len(seen[0]) > 0 and seen[0].tolist() == seen[1].tolist()


def test_tasks_that_taught_the_encoding_are_recognised_when_they_come_again(fitted):
    assert skmeta.estimators.base.fitted_of(fitted).blueprint.frames.encoder.has_folds
    taught = fitted.related_tasks(NEW[0].X_support, NEW[0].y_support)["task"]
    with pytest.raises(ValueError, match="fit"):
        skmeta.certify(fitted, [TASKS[position] for position in taught])
    with pytest.warns(skmeta.CertificateWarning, match="copies"):
        assert brief().fit(TASKS[:16] * 2).certificate_().n <= 8
    estimator = brief(MetaAdaptRegressor, task_bound="split", prior_size=1).fit(TASKS[:8])
    with pytest.raises(ValueError, match="saw these rows"):
        estimator.adapt(TASKS[0].X_support, TASKS[0].y_support).certificate_()


def test_a_task_trains_on_mean_targets_that_are_not_its_own():
    rng = np.random.default_rng(0)

    def noise(count):  # Most levels are shared by two or three tasks, and none says anything.
        codes = rng.integers(250, size=(count, 30))
        return [
            (pd.DataFrame({"code": [f"c{c}" for c in row]}), rng.normal(size=30)) for row in codes
        ]

    assert brief(max_epochs=4, prior_size=1).fit(noise(20)).score(noise(20)) > -0.05


def test_a_value_that_only_one_task_has_is_not_kept(tmp_path):
    tasks = [
        mapped([t], lambda X, i=i: X.assign(owner=f"person {i}"))[0] for i, t in enumerate(TASKS)
    ]
    skmeta.save(brief().fit(tasks[:10]), tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    assert b"green" in content and b"person" not in content


def test_a_later_gap_in_a_frame_of_numbers_is_the_mean_of_its_column():
    def numbers(X):
        return pd.DataFrame({"a": X["colour"].map(COLOURS), "b": 50 + X["size"].fillna(0)})

    tasks = mapped(TASKS[:10], numbers)
    estimator = brief(prior_size=1).fit(tasks)
    on_arrays = brief(prior_size=1).fit(mapped(tasks, np.asarray))
    new = mapped(NEW, numbers)
    assert_same(estimator.predict(new), on_arrays.predict(mapped(new, np.asarray)))
    mean = np.mean([np.r_[t.X_support["b"], t.X_query["b"]] for t in tasks])
    gappy, filled = (mapped(new, lambda X, b=b: X.assign(b=b)) for b in (np.nan, mean))
    assert_same(estimator.predict(gappy), estimator.predict(filled), atol=1e-4)


def test_classes_grow_by_partial_fit_and_a_graph_is_refused(tmp_path):
    tasks = [replace(t, y_support=t.y_support > 0, y_query=t.y_query > 0) for t in TASKS[:12]]
    *tasks, new = tasks
    estimator = brief(PACBUSMetaClassifier).fit(tasks)
    whole = estimator.adapt(new.X_query, new.y_query)
    grown = estimator.adapt(new.X_query[:9], new.y_query[:9])
    grown.partial_fit(new.X_query[9:], new.y_query[9:])
    assert_same(grown.predict_proba(new.X_support), whole.predict_proba(new.X_support), atol=1e-5)
    with pytest.raises(ValueError, match="frames with text, dates or gaps"):
        skmeta.export_onnx(whole, tmp_path / "model.onnx")


def test_other_learners_pairs_and_tasks_of_a_table_take_frames():
    pairs = [(task.X_query, task.y_query) for task in TASKS[:12]]
    X, y = pd.concat([X for X, _ in pairs]), np.hstack([y for _, y in pairs])
    of_table = skmeta.tasks_from_groups(X, y, np.arange(len(y)) // 22, support_size=8)
    for estimator, tasks in [
        (brief(base_learner="ridge", support_size=8), pairs),
        (brief(MetaAdaptRegressor), of_table),
    ]:
        assert estimator.fit(tasks).score(NEW) > 0.3


def test_a_target_left_in_the_frame_or_in_another_order_is_refused(fitted):
    pairs = [(t.X_query, pd.Series(t.y_query, t.X_query.index, name="sold")) for t in TASKS[:6]]
    (X, y), *others = pairs
    for slip, message in [
        ((X.assign(sold=y), y), "also a column"),
        ((X, y[::-1]), "another order"),
    ]:
        with pytest.raises(ValueError, match=f"Task 0: .*{message}"):
            brief().fit([slip] * 6)
        with pytest.raises(ValueError, match=message):
            fitted.adapt(*slip)
    assert brief().fit(others).score([(X, y)]) > 0


def test_faults_in_a_frame_name_the_task_and_the_column(fitted):
    tasks = [*NEW[:2], *mapped(NEW[2:3], lambda X: X.assign(size="large"))]
    with pytest.raises(ValueError, match=r"Task 2: .*'size'.*'large'"):
        fitted.predict(tasks)
    lacking = [*TASKS[:3], *mapped(TASKS[3:4], lambda X: X.drop(columns="day"))]
    with pytest.raises(ValueError, match=r"Task 3: Columns \['day'\] are missing"):
        brief(prior_size=1).fit(lacking)
    with pytest.raises(ValueError, match="hold text"):
        brief(module=nn.Identity()).fit(mapped(TASKS[:4], lambda X: X[["colour"]]))
