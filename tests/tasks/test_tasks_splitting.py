"""The split of a pair, the label space, and folds."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from toys import ESTIMATORS, assert_same, blob_tasks, line_pairs, quick

from skmeta import Task, TaskKFold
from skmeta.data.row_format import RowFormat
from skmeta.tasks.packing import Packer

both = pytest.mark.parametrize("kind", ESTIMATORS)


def pack(tasks, support_size=None, purpose="score"):
    packer = Packer(RowFormat.of(tasks[0].X_support), support_size, purpose)
    return packer.pack(tasks, range(len(tasks)))


def supports(pairs, support_size, purpose="score"):
    """Each pair's support, as places among its own rows."""
    packed = pack([Task(*pair) for pair in pairs], support_size, purpose)
    offsets = np.cumsum([0, *(len(y) for _, y in pairs[:-1])])
    spans = zip(packed.starts, packed.n_support, offsets, strict=True)
    return [(packed.index[start : start + n] - offset).tolist() for start, n, offset in spans]


def test_the_split_of_a_pair_is_blind_to_its_labels_and_its_place():
    pairs = line_pairs(6)
    expected = supports(pairs, 5)
    assert supports([(X, np.arange(len(y))) for X, y in pairs], 5) == expected
    assert supports(pairs[::-1], 5) == expected[::-1]
    assert supports(pairs, 5, "predict") == expected
    assert len(set(map(tuple, expected))) == 6


def test_every_support_of_a_sorted_pair_is_equally_likely():
    rows = np.random.default_rng(0).normal(size=(1500, 6, 1))
    drawn = supports([(np.sort(X, axis=0), np.arange(6) // 3) for X in rows], 2)
    counts = np.unique(np.sort(drawn), axis=0, return_counts=True)[1]
    assert len(counts) == 15
    assert chisquare(counts).pvalue > 0.001


@both
def test_predict_labels_all_rows_of_a_pair_and_score_only_its_queries(kind):
    pairs = line_pairs(6)
    est = quick(kind, max_epochs=0, support_size=9).fit(pairs)
    answers = est.predict(pairs)
    accuracies = [
        np.delete(labels == y, support).mean()
        for labels, (_, y), support in zip(answers, pairs, supports(pairs, 9), strict=True)
    ]
    assert est.score(pairs) == pytest.approx(np.mean(accuracies))
    assert_same(est.predict_proba(pairs[::-1])[::-1], est.predict_proba(pairs), 1e-5)


@both
def test_a_pair_too_small_for_the_support_is_named(kind):
    with pytest.raises(ValueError, match=r"Task 3: .* at least 11 rows, and it has 5"):
        quick(kind, support_size=10).fit(line_pairs(3) + line_pairs(1, rows=5))


@given(n_rows=st.integers(2, 60), share=st.floats(0.01, 0.99), seed=st.integers(0, 99))
def test_a_split_by_share_parts_the_rows_and_leaves_neither_side_empty(n_rows, share, seed):
    X = np.random.default_rng(seed).integers(2, size=(n_rows, 2))
    packed = pack([Task(X, np.zeros(n_rows))], share)
    assert sorted(packed.index) == list(range(n_rows))
    assert min(packed.n_support[0], packed.n_query[0]) >= 1
    assert abs(packed.n_support[0] - share * n_rows) <= 1


@st.composite
def task_lists(draw):
    names = draw(
        st.sampled_from(
            [st.integers(-(2**62), 2**62), st.booleans(), st.text("abZ é", max_size=3)]
        ).flatmap(lambda label: st.lists(label, min_size=1, max_size=5, unique=True))
    )
    holder = draw(st.sampled_from([list, tuple, np.array, lambda y: np.array(y, dtype=object)]))
    labels = st.lists(st.sampled_from(names), min_size=1, max_size=7).map(holder)
    shape = draw(st.sampled_from([(1,), (2,), (3, 2), (1, 5, 5)]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    return [
        Task(rng.normal(size=(len(a), *shape)), a, rng.normal(size=(len(b), *shape)), b)
        for a, b in draw(st.lists(st.tuples(labels, labels), min_size=1, max_size=4))
    ]


@given(task_lists())
def test_packing_keeps_every_row_with_its_label(tasks):
    packed = pack(tasks)
    for i, task in enumerate(tasks):
        one = packed.take(np.array([i]))
        rows = np.concatenate([task.X_support, task.X_query]).astype("float32")
        np.testing.assert_array_equal(one.rows[one.index], rows)
        assert one.labels[0][one.codes].tolist() == [*task.y_support, *task.y_query]
        assert one.labels[0][: one.n_classes[0]].tolist() == sorted(set(task.y_support))


@both
@settings(max_examples=15)
@given(tasks=task_lists())
@pytest.mark.filterwarnings("ignore:The fitted certificate does not cover")
def test_tasks_of_any_shape_and_label_type_get_consistent_answers(kind, tasks):
    est = quick(kind, max_epochs=0, inner_steps=1, label_space="per_task").fit(tasks)
    answers = est.predict(tasks)
    for task, labels in zip(tasks, answers, strict=True):
        assert set(labels.tolist()) <= set(task.y_support)
    hits = [np.mean(a == np.array(t.y_query)) for a, t in zip(answers, tasks, strict=True)]
    assert est.score(tasks) == pytest.approx(np.mean(hits))


def permuted(pairs):
    flips = np.random.default_rng(0).integers(2, size=len(pairs))
    return [(X, y ^ flip) for (X, y), flip in zip(pairs, flips, strict=True)]


def few_of_many_classes():
    rng, tasks = np.random.default_rng(0), []
    for task in blob_tasks(40):
        names = rng.choice(30, 3, replace=False)
        tasks.append(replace(task, y_support=names[task.y_support], y_query=names[task.y_query]))
    return tasks


@both
@pytest.mark.parametrize(
    ("tasks", "params", "expected"),
    [
        (line_pairs(30, rows=60), {}, "shared"),
        (line_pairs(30), {"support_size": 1}, "shared"),
        (permuted(line_pairs(30, rows=60)), {}, "per_task"),
        (blob_tasks(30), {}, "per_task"),
        (few_of_many_classes(), {}, "per_task"),
        (line_pairs(30), {"prior_size": 0}, "per_task"),
    ],
)
def test_auto_finds_the_label_space(kind, tasks, params, expected):
    assert quick(kind, max_epochs=0, **params).fit(tasks).label_space_ == expected


@both
def test_shared_labels_can_be_predicted_though_the_support_lacks_them(kind):
    est = quick(kind, label_space="shared", support_size=4, lr=0.05).fit(line_pairs(64))
    task = Task(np.eye(3)[[0] * 4], [1] * 4, [[-4, 0, 0], [4, 0, 0], [4, 0, 0]], [0, 1, 7])
    assert est.predict([task])[0].tolist() == [0, 1, 1]
    with pytest.warns(UserWarning, match=r"labels \[7\] are not among"):
        assert est.score([task]) == pytest.approx(2 / 3)


def grouped(groups, **marks):
    return [Task([[0.0]], [0], group=group, **marks) for group in groups]


@given(
    groups=st.lists(st.sampled_from([None, 0, 1, "a", "b", ("a", 1)]), max_size=25),
    n_splits=st.integers(2, 4),
    shuffle=st.booleans(),
)
def test_folds_test_each_task_once_and_keep_groups_together(groups, n_splits, shuffle):
    groups = groups + [None] * n_splits
    cv = TaskKFold(n_splits, shuffle=shuffle, random_state=0)
    folds = list(cv.split(grouped(groups)))
    assert len(folds) == cv.get_n_splits()
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(len(groups)))
    for (train, test), (_, again) in zip(folds, cv.split(grouped(groups)), strict=True):
        assert test.tolist() == again.tolist() != []
        assert sorted([*train, *test]) == list(range(len(groups)))
        assert {groups[i] for i in train} & {groups[i] for i in test} <= {None}


def test_folds_share_out_the_certifiable_groups_evenly():
    tasks = [grouped([None], certifiable=i % 3 == 0)[0] for i in range(18)]
    for _, test in TaskKFold(3).split(tasks):
        assert (len(test), sum(tasks[i].certifiable for i in test)) == (6, 2)


@pytest.mark.parametrize("name", [torch.tensor, np.int32, lambda i: ("a", torch.tensor(i))])
def test_group_ids_are_compared_by_value(name):
    folds = TaskKFold(2).split(grouped(map(name, [0, 0, 1, 1])))
    assert [test.tolist() for _, test in folds] == [[0, 1], [2, 3]]


def test_folds_that_cannot_be_made_are_refused():
    with pytest.raises(ValueError, match="at least 2"):
        TaskKFold(1)
    with pytest.raises(ValueError, match="but the tasks have 2"):
        list(TaskKFold(3).split(grouped("aabb")))
    with pytest.raises(ValueError, match="reads groups from the tasks"):
        list(TaskKFold(2).split(grouped("aabb"), groups=[0, 0, 1, 1]))
