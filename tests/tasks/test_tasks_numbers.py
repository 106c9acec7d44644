from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.feature_selection import SelectKBest, f_regression

from skmeta import PACBUSMetaClassifier, TaskTransformer, sample_tasks, tasks_from_groups
from skmeta.data.labels import read_numbers

X = np.random.default_rng(0).normal(size=(200, 3))
IDS = np.arange(200) % 10


def test_numeric_targets_pass_through_tables_and_pipelines():
    tasks = tasks_from_groups(X, X[:, 2] + X[:, 0] / 9, IDS, support_size=5, shuffle=False)
    first = TaskTransformer(SelectKBest(f_regression, k=1)).fit_transform(tasks)[0]
    np.testing.assert_array_equal(first.X_support[:, 0], X[:50:10, 2])
    np.testing.assert_array_equal(first.y_support, X[:50:10, 2] + X[:50:10, 0] / 9)


def test_whatever_needs_classes_refuses_numeric_targets():
    with pytest.raises(ValueError, match="Task 0: y is continuous"):
        PACBUSMetaClassifier().fit(tasks_from_groups(X, X[:, 0], IDS))
    with pytest.raises(ValueError, match="continuous"):
        sample_tasks(X, X[:, 0], 5)


@pytest.mark.parametrize(
    "y",
    [[1, 2.5], [[1], [2.5]], [1, Decimal("2.5")], torch.tensor([1, 2.5]), pd.array([1, 2.5])],
)
def test_numbers_are_read_as_float64(y):
    np.testing.assert_array_equal(read_numbers(y, 2), np.array([1, 2.5]), strict=True)


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (["1", "2"], "text"),
        ([1, np.inf], "infinity"),
        ([1, None], "NoneType"),
        (np.ma.masked_equal([1, 9], 9), "masked"),
        ([1j, 2], "complex"),
        (np.ones((2, 2)), "shape"),
    ],
)
def test_what_is_no_number_is_refused_by_name(y, cause):
    with pytest.raises(ValueError, match=f"price .*{cause}"):
        read_numbers(y, 2, "price")
