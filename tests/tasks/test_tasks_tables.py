"""A table written another way gives the same answers, or a message that names the cause."""

import copy
import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from toys import assert_same, quick

from skmeta import (
    FewShotClassifier,
    Task,
    TaskTransformer,
    certify,
    load,
    make_task_pipeline,
    sample_tasks,
    save,
    tasks_from_groups,
)
from skmeta.data.row_format import RowFormat
from skmeta.networks.modules import Standardize
from skmeta.storage.legacy import RowFormatInTicks

RNG = np.random.default_rng(0)
N_ROWS = 960
IDS = np.arange(N_ROWS) % 24
Y = RNG.integers(2, size=N_ROWS)
X = RNG.normal(size=(N_ROWS, 3)) + np.outer(Y, [4, 0, 0])
DAYS = pd.to_timedelta(np.round(20 * X[:, 0]), "D")
DATED = pd.DataFrame({"on": pd.Timestamp("2024-01-01") + DAYS, "noise": X[:, 1]})
LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.from_pandas, "pyarrow": pa.table}


def cut(X, y=Y, ids=IDS):
    return tasks_from_groups(X, y, ids, support_size=10, shuffle=False)


def model(**params):
    small = {"max_epochs": 4, "batch_size": 4, "lr": 0.05, "module_params": {"hidden": 8}}
    return quick(**small | {"label_space": "shared"} | params)


def probabilities(X, y=Y, ids=IDS):
    tasks = cut(X, y, ids)
    return np.concatenate(model().fit(tasks).predict_proba(tasks))


def accuracy(X, y=Y, ids=IDS):
    tasks = cut(X, y, ids)
    return model(max_epochs=10, batch_size=12).fit(tasks).score(tasks)


clean_probabilities = cache(lambda: probabilities(X))
clean_accuracy = cache(lambda: accuracy(X))
few = settings(max_examples=3)


@few
@given(
    powers=st.lists(st.integers(-12, 12), min_size=3, max_size=3),
    shifts=st.lists(st.sampled_from([0, -3, 1e4, -1e7, 1.7e9]), min_size=3, max_size=3),
)
def test_rescaling_or_shifting_a_column_changes_no_answer(powers, shifts):
    moved = (X + shifts) * 10.0 ** np.array(powers)
    np.testing.assert_allclose(probabilities(moved), clean_probabilities(), atol=2e-3)


@few
@given(
    order=st.permutations(range(3)),
    names=st.sampled_from(["abc", [2024, 2023, 7], [0, 1, 2], [("a", 1), ("a", 2), ("b", 1)]]),
)
def test_columns_are_matched_by_any_kind_of_name(order, names):
    table = pd.DataFrame(X, columns=pd.Index(list(names)))
    for estimator in (model(), make_task_pipeline(StandardScaler(), model())):
        expected = estimator.fit(cut(table)).predict_proba(cut(table))
        assert_same(estimator.predict_proba(cut(table.iloc[:, order])), expected)
        adapted = FewShotClassifier(estimator).fit(table[:9], Y[:9])
        assert_same(adapted.predict_proba(table.iloc[:9, order]), adapted.predict_proba(table[:9]))


@few
@given(seed=st.integers(0, 99))
def test_reordering_columns_or_rows_before_fit_changes_only_noise(seed):
    rng = np.random.default_rng(seed)
    rows = rng.permutation(N_ROWS)
    found = accuracy(X[rows][:, rng.permutation(3)], Y[rows], IDS[rows])
    assert found == pytest.approx(clean_accuracy(), abs=0.05)
    assert found > 0.9


@few
@given(
    labels=st.sampled_from([["no", "yes"], ["b", "a"], [7, -1], [True, False], [1.0, 2.0]]),
    rename=st.sampled_from([lambda i: f"id{i}", lambda i: -i, lambda i: ("a", i), float]),
)
def test_renaming_labels_or_ids_changes_no_answer(labels, rename):
    found = probabilities(X, np.array(labels)[Y], [rename(int(i)) for i in IDS])
    order = np.argsort(labels)
    np.testing.assert_allclose(found[:, order], clean_probabilities(), atol=2e-3)


def with_code(share, code=9999):
    dirty = X.copy()
    dirty[:: round(1 / share), 0] = code
    return dirty


DIRTY = {
    "one cell": with_code(1 / 959, 1e30),
    "a code": with_code(1 / 101),
    "a negative code": with_code(1 / 101, -999),
    "lognormal": np.exp(2 * X),
    "heavy on both sides": np.sinh(2 * (X - [2, 0, 0])),
}


@pytest.mark.parametrize("dirty", DIRTY.values(), ids=DIRTY)
def test_outliers_and_heavy_tails_cost_little(dirty):
    assert accuracy(dirty) > clean_accuracy() - 0.025 > 0.9


def test_a_model_with_offsets_and_tails_is_saved_whole(tmp_path):
    tasks = cut(with_code(1 / 11) + np.array([0, 1e9, 0]))
    estimator = model().fit(tasks)
    save(estimator, tmp_path / "model")
    for twin in (load(tmp_path / "model"), pickle.loads(pickle.dumps(estimator))):
        assert_same(twin.predict_proba(tasks), estimator.predict_proba(tasks))


def test_clean_and_rare_features_keep_the_plain_scaling_beside_an_outlier():
    rows = torch.tensor(np.c_[with_code(1 / 101), RNG.random(N_ROWS) < 0.03]).float()
    clean, dirty = Standardize(3), Standardize(4)
    clean.calibrate(rows[:, 1:])
    dirty.calibrate(rows)
    assert set(clean.state_dict()) == {"mean", "scale", "limit"}
    assert torch.equal(dirty(rows)[:, 1:], clean(rows[:, 1:]))
    assert 0.7 < dirty(rows)[rows[:, 0] < 99, 0].std() < 1


def test_one_hot_pixel_does_not_flatten_the_images():
    images = torch.rand(50, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    images[0, 0, 0, 0] = 65535
    scaler = Standardize(1, 1, 1)
    scaler.calibrate(images)
    assert scaler(images[1:]).std() == pytest.approx(1, abs=0.05)


def test_integer_timestamps_and_plain_rows_keep_their_precision():
    seconds = np.round(10 * X).astype(np.int64)
    assert accuracy(seconds + 1_700_000_000) == accuracy(seconds)
    plain, shifted = (model().fit(rows, Y).predict_proba(rows) for rows in (X, X + 1.7e9))
    np.testing.assert_allclose(shifted, plain, atol=2e-3)


def test_rounding_that_a_users_module_cannot_escape_is_named():
    table = pd.DataFrame(X + np.array([0, 1.7e9, 0]), columns=list("abc"))
    with pytest.warns(UserWarning, match=r"Columns \['b'\] vary so little.*StandardScaler"):
        quick(module=torch.nn.Linear(3, 2), max_epochs=0).fit(cut(table))


REWRITTEN_DATES = {
    "seconds": lambda on: on.dt.as_unit("s"),
    "nanoseconds": lambda on: on.dt.as_unit("ns"),
    "days": lambda on: on.dt.date,
}
IN_ANY_ZONE = REWRITTEN_DATES | {
    "Tokyo": lambda on: on.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
}


@pytest.fixture(scope="module")
def on_dates():
    return model().fit(cut(DATED))


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
@pytest.mark.parametrize("rewrite", REWRITTEN_DATES.values(), ids=REWRITTEN_DATES)
def test_dates_give_the_same_answers_in_any_unit_and_library(on_dates, rewrite, library):
    table = library(DATED.assign(on=rewrite(DATED["on"]))[["noise", "on"]])
    assert_same(on_dates.predict_proba(cut(table)), on_dates.predict_proba(cut(DATED)))
    assert on_dates.score(cut(table)) > 0.9


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
def test_dates_give_the_same_answers_in_any_zone_if_fit_had_one(on_dates, library):
    in_utc = DATED.assign(on=DATED["on"].dt.tz_localize("UTC"))
    in_tokyo = library(in_utc.assign(on=in_utc["on"].dt.tz_convert("Asia/Tokyo")))
    estimator = model().fit(cut(in_utc))
    assert_same(estimator.predict_proba(cut(in_tokyo)), estimator.predict_proba(cut(in_utc)))
    with pytest.raises(ValueError, match="had no zone in fit"):
        on_dates.predict(cut(in_tokyo))


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_dates_and_durations_are_read_in_seconds(unit):
    moment, length = pd.to_datetime(["1970-01-02"]), pd.to_timedelta([90], "s")
    table = pd.DataFrame({"on": moment.as_unit(unit), "for": length.as_unit(unit), "n": [3]})
    for rows in (table, table.to_numpy(), pl.from_pandas(table), pa.table(table)):
        assert RowFormat.of(rows).read(rows).tolist() == [[86_400, 90, 3]]


def test_plain_rows_take_dates_and_any_column_names():
    table = DATED.set_axis([2024, 7], axis=1)
    estimator = model().fit(table, Y)
    other = table[[7, 2024]].astype({2024: "datetime64[ns]"})
    assert_same(estimator.predict_proba(other), estimator.predict_proba(table))
    assert estimator.score(other, Y) > 0.9


def test_a_format_of_the_first_release_reads_dates_in_their_own_unit():
    table = pd.DataFrame({"on": pd.to_datetime(["1970-01-02"]).as_unit("ms"), "n": [3.0]})
    for rows in (table, pl.from_pandas(table)):
        assert RowFormatInTicks((2,), ("on", "n")).read(rows).tolist() == [[86_400_000, 3]]


def month(table):
    return pd.DataFrame({"month": table["on"].dt.month, "hour": table["on"].dt.hour})


DATE_STEPS = {
    "scaler": StandardScaler(),
    "by name": make_column_transformer((StandardScaler(), ["on"]), remainder="passthrough"),
    "by type": make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="datetime"))
    ),
    "calendar": FunctionTransformer(month),
}


@pytest.mark.parametrize("step", DATE_STEPS.values(), ids=DATE_STEPS)
@pytest.mark.parametrize("form", ["seconds", "nanoseconds", "Tokyo"])
def test_a_transformer_gets_dates_as_it_did_in_fit(step, form):
    step = TaskTransformer(step).fit(cut(DATED))
    rewritten = cut(DATED.assign(on=IN_ANY_ZONE[form](DATED["on"])))
    (expected,), (found,) = step.transform(cut(DATED)[:1]), step.transform(rewritten[:1])
    np.testing.assert_array_equal(found.X_query, expected.X_query)
    assert np.asarray(found.X_query)[:, 0].std() > 0.5


def test_masked_cells_and_missing_dates_are_gaps():
    is_gap = np.arange(N_ROWS) % 50 == 0
    masked = np.ma.masked_equal(with_code(1 / 50), 9999)
    without_date = DATED.assign(on=DATED["on"].mask(is_gap))
    seconds = (without_date["on"] - pd.Timestamp(0)).dt.total_seconds()
    for gappy, plain in [(masked, masked.filled(np.nan)), (without_date, np.c_[seconds, X[:, 1]])]:
        found, expected = (
            make_task_pipeline(SimpleImputer(), model()).fit(tasks).predict_proba(tasks)
            for tasks in (cut(gappy), cut(plain))
        )
        assert_same(found, expected, 1e-4)
    assert model().fit(cut(without_date)).score(cut(without_date)) > 0.9
    with pytest.raises(ValueError, match=r"Task 0: .*NaT.*masked.*imputer"):
        model().fit(cut(masked))
    with pytest.raises(ValueError, match="masked"):
        model().fit(masked, Y)


def test_a_column_that_changes_its_name_or_kind_is_named(on_dates):
    with pytest.raises(
        ValueError, match=r"Task 0: Column 'on' held dates in fit, and now holds num"
    ):
        on_dates.score(cut(DATED.assign(on=1.0)))
    years = pd.DataFrame(X, columns=[2022, 2023, 2024])
    for estimator in (model(max_epochs=0), make_task_pipeline(StandardScaler(), model())):
        with pytest.raises(ValueError, match=r"\['2022'\] are missing and \['2025'\] are new"):
            estimator.fit(cut(years)).score(cut(years.rename(columns={2022: 2025})))


def test_a_frame_with_default_names_goes_by_position():
    named = model().fit(cut(pd.DataFrame(X, columns=list("abc"))))
    assert_same(np.concatenate(named.predict_proba(cut(pd.DataFrame(X)))), clean_probabilities())


@pytest.mark.parametrize(
    ("returned", "cause"),
    [(Y.astype(str), "only in type or spelling"), (Y + 5, "label_space='per_task'")],
)
def test_labels_that_come_back_changed_are_named(on_dates, returned, cause):
    tasks = cut(DATED, returned, IDS + 100)
    for call in (on_dates.score, on_dates.predict, lambda tasks: certify(on_dates, tasks)):
        with pytest.raises(ValueError, match=rf"not among the model's labels \[0, 1\].*{cause}"):
            call(tasks)


def test_labels_in_another_spelling_are_named_wherever_they_are_scored():
    names, respelled = np.array(["no", "yes"])[Y], np.array(["no", "Yes "])[Y]
    shared = model().fit(cut(X, names))
    per_task = model(label_space="per_task").fit(cut(X, names))
    for call in (
        lambda: shared.score(cut(X, respelled)),
        lambda: shared.adapt(X[:9], names[:9]).score(X, respelled),
        lambda: model().fit(X, names).score(X, respelled),
        lambda: per_task.score([Task(X[:10], names[:10], X, respelled)]),
        lambda: model().fit(cut(X, np.where(IDS % 2, names, respelled))),
        lambda: sample_tasks(X, np.where(IDS % 2, names, respelled), 2, n_ways=2, holdout=0),
    ):
        with pytest.warns(UserWarning, match="'Yes '"):
            call()


TOKENS = {"input_ids": np.ones((6, 5), int), "attention_mask": np.ones((6, 5), int)}
FRAME = pd.DataFrame({"x": X[:, 0], "id": IDS})
LAZY = pl.from_pandas(FRAME).lazy()
MISTAKES = {
    "dict in a pair": (lambda: model().fit([(TOKENS, Y[:6])] * 4), r"X is a dict.*input_ids"),
    "dict as rows": (lambda: model().fit(TOKENS, Y[:6]), r"got a dict.*input_ids"),
    "dict as a pool": (lambda: sample_tasks(TOKENS, Y[:6], 2), "X is a dict"),
    "dict for a step": (lambda: TaskTransformer(StandardScaler()).fit([(TOKENS, Y)]), "is a dict"),
    "rows that are dicts": (lambda: model().fit(cut([{"a": 1}] * N_ROWS)), "DictVectorizer"),
    "groupby": (lambda: model().fit(FRAME.groupby("id")), "groupby.*tasks_from_groups"),
    "polars groupby": (lambda: model().fit(LAZY.collect().group_by("id")), "groupby"),
    "listed groupby": (lambda: model().fit(list(FRAME.groupby("id"))), "as a groupby gives"),
    "groupby as X": (lambda: cut(FRAME.groupby("id")), "X is a groupby"),
    "lazy table": (lambda: cut(LAZY), r"lazy table.*collect\(\)"),
    "lazy rows": (lambda: model().fit(LAZY, Y), r"lazy table.*collect\(\)"),
    "lazy pair": (lambda: model().fit([(LAZY, Y)]), r"Task 0: X is a lazy table"),
    "a column's name": (lambda: cut(FRAME, Y, "id"), "Pass the column itself"),
    "half an id": (lambda: cut(X, Y, np.c_[IDS, np.where(Y, np.nan, 1)]), "no group id"),
    "new strings": (lambda: model().fit(cut(X.astype(np.dtypes.StringDType()))), "holds text"),
}


@pytest.mark.parametrize(("call", "advice"), MISTAKES.values(), ids=MISTAKES)
def test_what_is_no_table_gets_its_own_advice(call, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        call()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_tensors_are_sparse_rows(convert):
    rows = convert(torch.tensor(X))
    assert sparse.issparse(cut(rows)[0].X_support)
    np.testing.assert_allclose(probabilities(rows), clean_probabilities(), atol=1e-5)
    estimator = model().fit(rows, Y)
    assert estimator.adapt(rows, Y).score(rows, Y) > 0.9


SHOPS = pd.DataFrame({"town": np.array(["a", "b"])[IDS % 2], "shop": IDS // 2})


@pytest.mark.parametrize(
    "ids",
    [SHOPS, SHOPS.to_numpy(), [SHOPS["town"], SHOPS["shop"]], pa.table(SHOPS), pl.DataFrame(SHOPS)],
)
def test_two_id_columns_make_one_id(ids):
    tasks = cut(X, Y, ids)
    assert [task.group for task in tasks] == [("ab"[i % 2], i // 2) for i in range(24)]
    assert_same([task.X_query for task in tasks], [task.X_query for task in cut(X)])


def test_ids_that_look_alike_are_refused_or_kept_apart_and_outer_spaces_do_not_count():
    ids = [("cust{}", " cust{}", "CUST {}")[row // 24 % 3].format(i) for row, i in enumerate(IDS)]
    with pytest.raises(ValueError, match="'cust0' and 'CUST 0' differ only"):
        cut(X, Y, ids)
    assert len(tasks_from_groups(X, Y, ids, exact_ids=True)) == 48
    tasks = cut(X, Y, [name.replace("CUST ", "cust") for name in ids])
    assert [task.group for task in tasks] == [f"cust{i}" for i in range(24)]
    assert_same([task.X_query for task in tasks], [task.X_query for task in cut(X)])


def test_tasks_of_a_table_behave_as_if_each_held_its_own_rows():
    table = pd.DataFrame(X.copy(), columns=list("abc"), index=np.arange(N_ROWS) + 5)
    tasks = cut(table)
    table.iloc[:] = 0.0
    for twin in (pickle.loads(pickle.dumps(tasks[1])), copy.copy(tasks[1]), replace(tasks[1])):
        assert twin.X_support.index.tolist() == list(range(6, 246, 24))
        np.testing.assert_array_equal(twin.X_query, X[241::24])
        assert (twin.group, twin.shuffled, twin.certifiable) == (1, False, True)
    assert len(pickle.dumps(tasks[2])) < X.nbytes / 5
    tasks[3].X_query["a"] = np.inf
    with pytest.raises(ValueError, match="Task 3: X contains NaN or infinity"):
        model().fit(tasks)
