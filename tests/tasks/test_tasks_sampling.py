"""Cutting tasks from a pool or a table. Column 0 of a pool is the row's number."""

import pickle
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.stats import chisquare
from sklearn.preprocessing import StandardScaler
from toys import ESTIMATORS, quick

from skmeta import (
    GroupedClassifier,
    certify,
    get_certificate,
    make_task_pipeline,
    sample_tasks,
    tasks_from_groups,
)

both = pytest.mark.parametrize("kind", ESTIMATORS)
SMALL = {"n_ways": 2, "n_shots": 2, "n_queries": 3, "random_state": 0}


def pool(sizes, width=5, seed=0):
    y = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).normal(size=(len(y), width))
    return np.column_stack([np.arange(len(y)), noise]), y


def rows_of(task):
    return np.concatenate([task.X_support[:, 0], task.X_query[:, 0]]).astype(int)


def assert_blocks_share_nothing(tasks, unit_of_row):
    owners = defaultdict(set)
    for task in tasks:
        assert task.certifiable == (task.group is not None)
        for unit in unit_of_row[rows_of(task)]:
            owners[unit].add(task.group)
    assert {len(groups) for groups in owners.values()} == {1}


@given(
    novel=st.sampled_from(["classes", "rows"]),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3)),
    holdout=st.sampled_from([0, 0.3, 0.5, 1]),
    seed=st.integers(0, 99),
)
def test_episodes_have_the_shape_asked_for_and_blocks_are_disjoint(novel, sizes, holdout, seed):
    (X, y), (ways, shots, queries) = pool([14] * 12), sizes
    shape = {"n_ways": ways, "n_shots": shots, "n_queries": queries}
    tasks = sample_tasks(X, y, 20, **shape, novel=novel, holdout=holdout, random_state=seed)
    assert (len(tasks), sum(task.certifiable for task in tasks)) == (20, round(20 * holdout))
    assert_blocks_share_nothing(tasks, y if novel == "classes" else np.arange(len(y)))
    for task in tasks:
        rows, classes = rows_of(task), np.unique(task.y_support)
        per_class = 1 if novel == "rows" and task.certifiable else queries
        assert len(set(rows)) == len(rows) == ways * (shots + per_class)
        assert y[rows].tolist() == [*task.y_support, *task.y_query]
        assert sorted(task.y_support) == np.repeat(classes, shots).tolist()
        assert sorted(task.y_query) == np.repeat(classes, per_class).tolist()


def test_every_row_of_a_sorted_pool_is_as_likely_to_be_drawn():
    X, y = pool([8] * 4)
    tasks = sample_tasks(X, y, 400, **SMALL, holdout=0)
    shots = np.concatenate([task.X_support[:, 0] for task in tasks]).astype(int)
    assert chisquare(np.bincount(shots, minlength=32)).pvalue > 0.001


def test_tied_rows_never_straddle_blocks():
    X, y = pool([120] * 3)
    patients = np.random.default_rng(0).integers(90, size=360)
    tasks = sample_tasks(X, y, 40, **SMALL, novel="rows", groups=patients)
    assert_blocks_share_nothing(tasks, patients)


def test_tied_classes_never_straddle_blocks_nor_meet_in_an_episode():
    X, y = pool([6] * 32)
    tasks = sample_tasks(X, y, 60, **SMALL, groups=y // 4)
    assert_blocks_share_nothing(tasks, y // 4)
    assert all(len(set(task.y_support // 4)) == 2 for task in tasks)


def test_row_blocks_hold_a_rare_class_as_often_as_any_other():
    X, y = pool([12, 300, 300, 300])
    counts = np.zeros(4)
    for seed in range(60):
        tasks = sample_tasks(X, y, 50, **SMALL | {"random_state": seed}, novel="rows", holdout=1)
        for task in {task.group: task for task in tasks}.values():
            counts[task.y_query] += 1
    np.testing.assert_allclose(counts / counts.sum(), 0.25, atol=0.03)


def test_episodes_copy_no_rows_and_are_repeatable():
    X, y = pool([20] * 10, width=200)
    tasks = sample_tasks(X, y, 1000, **SMALL)
    stored = pickle.dumps(tasks)
    assert len(stored) < 1.5 * X.nbytes
    for others in (pickle.loads(stored), sample_tasks(X, y, 1000, **SMALL)):
        for a, b in zip(tasks[:20], others, strict=False):
            assert (rows_of(a).tolist(), a.group) == (rows_of(b).tolist(), b.group)


@pytest.mark.parametrize(
    "holder", [pd.DataFrame, sparse.coo_matrix, torch.tensor, np.ndarray.tolist, np.float32]
)
def test_a_pool_gives_the_same_blocks_whatever_holds_it(holder):
    X, y = pool([6] * 8)
    plain, other = (sample_tasks(rows, y, 6, **SMALL) for rows in (X, holder(X)))
    for a, b in zip(plain, other, strict=True):
        rows = b.X_query.toarray() if sparse.issparse(b.X_query) else b.X_query
        np.testing.assert_allclose(rows, a.X_query, rtol=1e-6)
        assert a.group == b.group


@both
@pytest.mark.parametrize("novel", ["classes", "rows"])
def test_the_sample_size_survives_slicing_pickling_and_pipelines(kind, novel):
    tasks = sample_tasks(*pool([12] * 16), 60, **SMALL, novel=novel)[:45]
    n_blocks = len({task.group for task in tasks if task.certifiable})
    est = quick(kind, max_epochs=0)
    assert est.fit(tasks).certificate_().n == n_blocks < 30
    assert f"unseen {novel}" in str(est.certificate_())
    assert est.fit([pickle.loads(pickle.dumps(t)) for t in tasks]).certificate_().n == n_blocks
    assert get_certificate(make_task_pipeline(StandardScaler(), est).fit(tasks)).n == n_blocks


@both
def test_new_episodes_certify_only_their_pool(kind):
    tasks = sample_tasks(*pool([8] * 6), 40, **SMALL, novel="episodes")
    certificate = quick(kind, max_epochs=0).fit(tasks).certificate_()
    assert certificate.n == 20
    assert "this same pool" in str(certificate)


@both
@pytest.mark.parametrize("novel", ["classes", "rows"])
def test_overlap_from_two_calls_on_one_pool_is_refused(kind, novel):
    X, y = pool([12] * 16)
    first = sample_tasks(X, y, 20, **SMALL, novel=novel)
    request = SMALL | {"random_state": 1, "novel": novel, "holdout": 1}
    second = sample_tasks(X.astype("float32"), y, 20, **request)
    est = quick(kind, max_epochs=0)
    with pytest.raises(ValueError, match="several calls of sample_tasks"):
        est.fit(first + second)
    for model in (est, make_task_pipeline(StandardScaler(), quick(kind, max_epochs=0))):
        with pytest.raises(ValueError, match="not held out"):
            certify(model.fit(first), second)
    X, y = pool([12] * 16, seed=1)
    assert certify(est, sample_tasks(X, y + 16, 20, **request)).n >= 8


@pytest.mark.parametrize("novel", ["classes", "rows", "episodes"])
def test_a_small_class_is_skipped_with_its_name_and_count(novel):
    X, y = pool([3, 20, 20, 20])
    names = np.array(["rare", "a", "b", "c"])[y]
    with pytest.warns(UserWarning, match="'rare' has 3 rows, needs 8"):
        tasks = sample_tasks(X, names, 20, **SMALL | {"n_shots": 5}, novel=novel, holdout=0)
    assert {name for task in tasks for name in task.y_support} == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_ways": 7}, "6 usable classes .* n_ways=7"),
        ({"n_ways": 4}, "holdout=0.5 leaves 3 usable"),
        ({"n_shots": 9}, "All classes are too small: 0 has 8 rows, needs 12"),
        ({"n_queries": 0}, "n_queries must be an integer"),
        ({"novel": "tasks"}, "novel must be"),
        ({"holdout": 2}, "holdout must be"),
        ({"groups": [1, 2]}, "2 entries for 48 rows"),
        ({"random_state": -1}, "random_state must be"),
    ],
)
def test_a_request_that_the_pool_cannot_meet_is_explained(changes, message):
    with pytest.raises(ValueError, match=message):
        sample_tasks(*pool([8] * 6), 10, **SMALL | changes)


def test_a_table_without_rows_is_refused():
    with pytest.raises(ValueError, match="X has no rows"):
        sample_tasks(np.empty((0, 2)), [], 10)
    with pytest.raises(ValueError, match="X has no rows"):
        tasks_from_groups(np.empty((0, 2)), [], [])


IDS = np.random.default_rng(0).permutation(np.repeat(["ann", "bo", "cy"], [6, 11, 200]))
TABLE, LABELS = pool([100, 117])


@pytest.mark.parametrize(("support_size", "sizes"), [(4, [4, 4, 4]), (0.5, [3, 5, 100])])
def test_each_of_interleaved_groups_becomes_one_task(support_size, sizes):
    tasks = tasks_from_groups(TABLE, LABELS, IDS, support_size=support_size, random_state=0)
    assert [task.group for task in tasks] == list(dict.fromkeys(IDS))
    assert sorted(len(task.y_support) for task in tasks) == sizes
    for task in tasks:
        assert sorted(rows_of(task)) == np.flatnonzero(task.group == IDS).tolist()
        assert LABELS[rows_of(task)].tolist() == [*task.y_support, *task.y_query]


def test_groups_of_a_frame_are_cut_by_position_not_by_index():
    table = pd.DataFrame({"row": TABLE[:, 0], "y": LABELS, "id": IDS}, index=np.arange(217)[::-1])
    for task in tasks_from_groups(table[["row"]], table.y, table.id.astype("category")):
        assert task.X_query is None
        assert task.X_support.row.tolist() == np.flatnonzero(task.group == IDS).tolist()


def test_without_shuffling_the_first_rows_are_the_support():
    for task in tasks_from_groups(TABLE, LABELS, IDS, support_size=4, shuffle=False):
        assert rows_of(task).tolist() == np.flatnonzero(task.group == IDS).tolist()
    with pytest.raises(ValueError, match="give support_size"):
        tasks_from_groups(TABLE, LABELS, IDS, shuffle=False)


def test_a_group_smaller_than_the_support_is_skipped_by_name():
    with pytest.warns(UserWarning, match="'ann' has 6 rows, needs 11"):
        tasks = tasks_from_groups(TABLE, LABELS, IDS, support_size=10)
    assert {task.group for task in tasks} == {"bo", "cy"}


@pytest.mark.parametrize(
    "ids",
    [
        ["a", "a", None, "a"],
        ["a", "a", "", " "],
        [("a", 1), ("a", None), ("a", np.nan), ("a", 1)],
        np.array([1, 1, np.nan, 1]),
        pd.Series([1, 1, None, 1], dtype="Int64"),
        pd.Series(["a", "a", None, "a"], dtype="string"),
        pd.to_datetime(["2020", "2020", None, "2020"]),
    ],
)
def test_a_missing_group_id_is_refused(ids):
    with pytest.raises(ValueError, match="Row 2 has no group id"):
        tasks_from_groups(TABLE[:4], LABELS[:4], ids)


@pytest.mark.parametrize("region", [[], [np.zeros(4)]])
def test_group_ids_that_became_equal_as_floats_are_refused(region):
    customers = 2**53 + np.array([3, 3, 5, 5])
    assert len(tasks_from_groups(TABLE[:4], LABELS[:4], customers)) == 2
    with pytest.raises(ValueError, match="lost its last digits"):
        tasks_from_groups(TABLE[:4], LABELS[:4], np.column_stack([*region, customers * 1.0]))


def test_ids_that_became_equal_as_float32_are_refused_in_tasks_and_tables():
    customers = (2**24 + np.array([3, 3, 5, 5])).astype(np.float32)
    assert len(tasks_from_groups(TABLE[:4], LABELS[:4], customers[:1] // [2, 2, 4, 4])) == 2
    with pytest.raises(ValueError, match="lost its last digits"):
        tasks_from_groups(TABLE[:4], LABELS[:4], customers)
    with pytest.raises(ValueError, match="lost its last digits"):
        GroupedClassifier(0).fit(customers[:, None], LABELS[:4])


def test_group_ids_in_a_list_of_tensors_are_compared_by_value():
    ids = list(torch.tensor([3, 3, 5, 5]))
    assert [task.group for task in tasks_from_groups(TABLE[:4], LABELS[:4], ids)] == [3, 5]
