"""The forms that tasks may take, and the errors for those that are faulty."""

import pickle
from collections.abc import Sequence
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from toys import ESTIMATORS, assert_same, blob_tasks, line_pairs, quick, ragged_tasks

from skmeta import CertificateWarning, Task

TRAIN, TEST = blob_tasks(12), blob_tasks(3, seed=1)
PAIRS = line_pairs(8)
FIRST = TRAIN[0]


@pytest.fixture(scope="module", params=ESTIMATORS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def fitted(kind):
    return small(kind).fit(TRAIN)


@pytest.fixture(scope="module")
def fitted_on_pairs(kind):
    return small(kind).fit(PAIRS)


def small(kind, **params):
    return quick(kind, max_epochs=1, **params)


def fields(task):
    return task.X_support, task.y_support, task.X_query, task.y_query


def converted(tasks, rows=lambda X: X, labels=lambda y: y):
    return [Task(rows(a), labels(b), rows(c), labels(d)) for a, b, c, d in map(fields, tasks)]


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def frame(X):
    return pd.DataFrame(X, columns=list("abcd"))


class Lazy(Sequence):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, position):
        return self.items[position]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        return iter(self.items)


SAME_TASKS = {
    "tuples": lambda tasks: [fields(task) for task in tasks],
    "lists": lambda tasks: [list(fields(task)) for task in tasks],
    "a tuple of tuples": lambda tasks: tuple(map(fields, tasks)),
    "object array": lambda tasks: np.array(tasks, dtype=object),
    "series": lambda tasks: pd.Series(tasks, index=range(50, 50 + len(tasks))),
    "dict values": lambda tasks: dict(enumerate(tasks)).values(),
    "generator": lambda tasks: (task for task in tasks),
    "lazy": Lazy,
    "dataset of tasks": lambda tasks: Subset(tasks, range(len(tasks))),
    "stream": Stream,
    "loader": lambda tasks: DataLoader([fields(task) for task in tasks], batch_size=None),
    "float64": lambda tasks: converted(tasks, np.float64, np.int32),
    "tensors": lambda tasks: converted(
        tasks, lambda X: torch.tensor(X, requires_grad=True), torch.tensor
    ),
    "nested lists": lambda tasks: converted(tasks, np.ndarray.tolist, np.ndarray.tolist),
    "read-only": lambda tasks: converted(tasks, read_only, read_only),
    "fortran": lambda tasks: converted(tasks, np.asfortranarray, np.float64),
    "column labels": lambda tasks: converted(tasks, labels=lambda y: y[:, None]),
    "frames": lambda tasks: converted(tasks, frame, pd.Series),
    "sparse": lambda tasks: converted(tasks, sparse.coo_array),
}


@pytest.mark.parametrize("form", SAME_TASKS.values(), ids=SAME_TASKS)
def test_every_form_of_the_same_tasks_gives_the_same_model(kind, fitted, form):
    other = small(kind).fit(form(TRAIN))
    assert_same(other.predict_proba(form(TEST)), fitted.predict_proba(TEST), 1e-5)
    assert other.score(form(TEST)) == fitted.score(TEST)


SAME_PAIRS = {
    "task": Task,
    "lists": lambda X, y: [X.tolist(), y.tolist()],
    "booleans": lambda X, y: (X, y.astype(bool)),
    "dataset": lambda X, y: TensorDataset(torch.tensor(X, requires_grad=True), torch.tensor(y)),
    "stream": lambda X, y: Stream(zip(X, y, strict=True)),
}


@pytest.mark.parametrize("form", SAME_PAIRS.values(), ids=SAME_PAIRS)
def test_every_form_of_the_same_pairs_gives_the_same_model(kind, fitted_on_pairs, form):
    pairs = [form(*pair) for pair in PAIRS]
    expected = fitted_on_pairs.predict_proba(PAIRS)
    assert_same(small(kind).fit(pairs).predict_proba(pairs), expected, 1e-5)


def test_images_give_one_result_in_any_type_and_channel_order(kind):
    rng, y = np.random.default_rng(0), np.arange(4) % 2
    images = rng.integers(256, size=(4, 2, 4, 3, 6, 6), dtype=np.uint8)
    tasks = [Task(a, y, b, y) for a, b in images]
    clean = converted(tasks, np.float32)
    expected = small(kind).fit(clean).predict_proba(clean)
    for rows in (np.uint8, np.float16, lambda X: X.transpose(0, 2, 3, 1)):
        other = converted(tasks, rows)
        assert_same(small(kind).fit(other).predict_proba(other), expected, 1e-4)


def test_tasks_of_different_types_can_share_a_call(fitted):
    whole = converted(TEST, lambda X: np.round(3 * X))
    forms = np.int64, sparse.csr_matrix, np.float16
    mixed = [converted([task], form)[0] for task, form in zip(whole, forms, strict=True)]
    assert_same(fitted.predict_proba(mixed), fitted.predict_proba(whole), 1e-5)
    assert_same(fitted.predict_proba(mixed[::2]), fitted.predict_proba(whole[::2]), 1e-5)


def poisoned(X, value):
    X = X.astype(float)
    X[-1, -1] = value
    return X


FAULTS = {
    "NaN": ({"X_support": poisoned(FIRST.X_support, np.nan)}, "NaN or infinity.*imputer"),
    "inf": ({"X_query": poisoned(FIRST.X_query, np.inf)}, "NaN or infinity"),
    "overflow": ({"X_query": poisoned(FIRST.X_query, 1e300)}, "too large"),
    "sparse NaN": ({"X_query": sparse.csr_array(poisoned(FIRST.X_query, np.nan))}, "NaN"),
    "empty": ({"X_support": np.empty((0, 4)), "y_support": []}, "support is empty"),
    "empty lists": ({"X_support": [], "y_support": []}, "support is empty"),
    "lengths": ({"y_support": FIRST.y_support[1:]}, r"shape \(11,\), but there are 12 rows"),
    "features": ({"X_query": FIRST.X_query[:, :3]}, "3 features, but 4 are expected"),
    "continuous": ({"y_query": FIRST.y_query + 0.5}, "y_query is continuous"),
    "one-hot": ({"y_support": np.eye(3)[FIRST.y_support]}, "one label per row"),
    "no labels": ({"y_support": None}, "y_support is missing"),
    "no query labels": ({"y_query": None}, "y_query is missing"),
    "no queries": ({"X_query": None}, "y_query but no X_query"),
    "missing label": ({"y_query": ["a"] * 11 + [None]}, "NoneType and str"),
    "label types": ({"y_query": ["a"] * 12}, "strings and others are numbers"),
    "ragged rows": ({"X_query": [[1, 2, 3, 4]] * 11 + [[1]]}, "differ in length"),
    "text": ({"X_query": ["hello"] * 12}, "text.*make_task_pipeline"),
    "text column": ({"X_query": frame(FIRST.X_query).assign(c="x")}, r"Columns \['c'\] hold text"),
}


@pytest.mark.parametrize(("changes", "cause"), FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("position", [0, 5])
def test_a_faulty_task_is_named_with_its_cause(kind, changes, cause, position):
    tasks = [fields(task) for task in TRAIN]
    tasks[position] = fields(replace(FIRST, **changes))
    with pytest.raises(ValueError, match=f"Task {position}: .*{cause}"):
        small(kind).fit(tasks)


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([], "no tasks"),
        (FIRST, r"single task. Pass \[task\]"),
        (PAIRS[0], "single task"),
        ({"a": FIRST}, "got a dict"),
        ([FIRST, "task"], "Task 1 is a str"),
        ([(*fields(FIRST), "group")], "Task 0 is a tuple of length 5"),
        ([(np.arange(6.0), np.arange(6) % 2)], r"reshape\(-1, 1\)"),
        *[
            ([FIRST, replace(FIRST, group=group)], "Task 1: its group is")
            for group in (np.nan, pd.NA, [1], (1, [2]), torch.ones(2))
        ],
    ],
)
def test_what_is_no_list_of_tasks_is_explained(kind, tasks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small(kind).fit(tasks)


@pytest.mark.parametrize(
    "labels",
    [
        lambda y: np.array([99, 7, 42])[y],
        lambda y: np.array(["zebra", "apple", "mango"])[y],
        lambda y: pd.Series(pd.Categorical.from_codes(y, ["zebra", "apple", "mango", "unused"])),
    ],
)
@pytest.mark.parametrize("label_space", ["shared", "per_task"])
def test_answers_come_in_the_users_own_labels(kind, labels, label_space):
    est = small(kind, label_space=label_space, head_init="prototype")
    est.fit(converted(TRAIN, labels=labels))
    task = converted(blob_tasks(1, noise=0.01, seed=1), labels=labels)[0]
    classes = est.classes_ if label_space == "shared" else np.unique(task.y_support)
    answers = est.predict([task])[0]
    assert answers.tolist() == list(task.y_query)
    assert answers.tolist() == classes[est.predict_proba([task])[0].argmax(1)].tolist()
    adapted = est.adapt(task.X_support, task.y_support)
    assert adapted.predict(task.X_query).tolist() == answers.tolist()


def test_columns_are_aligned_by_name(kind):
    est = small(kind).fit(converted(TRAIN, frame))
    backwards = converted(TEST, lambda X: frame(X).iloc[:, ::-1])
    assert_same(est.predict_proba(backwards), est.predict_proba(converted(TEST, frame)))
    with pytest.raises(ValueError, match=r"Task 0: Columns \['d'\] are missing and \['e'\]"):
        est.predict(converted(TEST, lambda X: frame(X).rename(columns={"d": "e"})))


def test_ragged_tasks_get_the_same_answers_together_as_alone(fitted):
    tasks = ragged_tasks()
    with pytest.warns(CertificateWarning, match="does not cover"):
        together = fitted.predict_proba(tasks)
        alone = [fitted.predict_proba([task])[0] for task in tasks]
    assert_same(together, alone, 1e-4)
    assert [p.shape for p in together] == [(len(t.y_query), len(set(t.y_support))) for t in tasks]


def test_a_label_that_the_support_lacks_counts_as_an_error(fitted):
    task = replace(FIRST, y_support=np.full(12, 2))
    assert fitted.predict([task])[0].tolist() == [2] * 12
    assert fitted.score([task]) == pytest.approx(1 / 3)


def test_predict_never_reads_the_query_labels(fitted):
    expected = fitted.predict_proba(TEST)
    assert_same(fitted.predict_proba([fields(task)[:3] for task in TEST]), expected)
    assert_same(fitted.predict_proba([replace(task, y_query="?") for task in TEST]), expected)


@pytest.mark.parametrize("shape", [(2,), (4,), (2, 1), (2, 3, 3)])
def test_nested_lists_of_rows_are_a_matrix_not_pairs(kind, shape):
    X, y = np.random.default_rng(0).normal(size=(12, *shape)), np.arange(12) % 2
    assert quick(kind, max_epochs=0).fit(X.tolist(), y).predict(X.tolist()).shape == (12,)


def test_a_task_is_frozen_and_holds_its_data_unconverted():
    X = frame(FIRST.X_support)
    task = Task(X, FIRST.y_support, group="a")
    assert task.X_support is X
    assert task != replace(task)
    assert repr(pickle.loads(pickle.dumps(task))) == (
        "Task(support=(12, 4), query=None, group='a', certifiable=True)"
    )
    with pytest.raises(FrozenInstanceError):
        task.group = "b"
