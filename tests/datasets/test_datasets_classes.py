import pickle
from collections import Counter

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

from skmeta import certify, sample_tasks
from skmeta.datasets import add_rotated_classes, make_fixed_label_tasks

Y = np.repeat(np.arange(12), 20)
X = np.column_stack([Y, np.arange(len(Y)) / 1000])


def test_each_quarter_turn_is_a_new_class_in_the_group_of_its_original():
    data = add_rotated_classes([[[1, 2], [3, 4]], [[0, 0], [0, 0]]], ["b", "a"])
    turns = [[1, 2, 3, 4], [2, 4, 1, 3], [4, 3, 2, 1], [3, 1, 4, 2]]
    assert data.images[::2].reshape(4, 4).tolist() == turns
    assert data.target.tolist() == [4, 0, 5, 1, 6, 2, 7, 3]
    assert data.groups.tolist() == ["b", "a"] * 4


@pytest.mark.parametrize("axis", [1, 3])
def test_channels_are_not_turned(axis):
    grey = np.arange(50).reshape(2, 5, 5)
    turned = add_rotated_classes(grey, [0, 1]).images
    data = add_rotated_classes(np.stack([grey, -grey], axis), [0, 1])
    assert np.array_equal(data.images, np.stack([turned, -turned], axis))


@pytest.mark.parametrize("shape", [(2, 784), (2, 5, 6)])
def test_only_square_images_are_turned(shape):
    with pytest.raises(ValueError, match="only square images"):
        add_rotated_classes(np.zeros(shape), [0, 1])


def test_the_turns_of_a_character_stay_in_one_block():
    data = add_rotated_classes(np.random.default_rng(0).random((len(Y), 2, 2)), Y)
    tasks = sample_tasks(data.images, data.target, 60, n_ways=2, groups=data.groups, random_state=0)
    homes = {(label // 4, task.group) for task in tasks for label in task.y_support}
    assert len(homes) == len(dict(homes)) == 12


def test_a_class_keeps_its_label_and_an_episode_has_one_class_of_each_label():
    tasks = make_fixed_label_tasks(X, Y, 100, n_ways=4, n_shots=2, n_queries=3, random_state=0)
    pairs = set()
    for task in pickle.loads(pickle.dumps(tasks)):
        assert sorted(task.y_support) == [0, 0, 1, 1, 2, 2, 3, 3] and len(task.y_query) == 12
        rows = np.concatenate([task.X_support, task.X_query])
        own = set(zip(rows[:, 0], [*task.y_support, *task.y_query], strict=True))
        assert len(own) == 4 and len(set(rows[:, 1])) == 20
        pairs |= own
    assert len(dict(pairs)) == 12
    assert Counter(label for _, label in pairs) == {0: 3, 1: 3, 2: 3, 3: 3}
    assert sum(task.certifiable for task in tasks) == 50


def test_a_certificate_of_fixed_label_tasks_is_about_their_pool_alone():
    tasks = make_fixed_label_tasks(X, Y, 30, n_ways=4, holdout=1, random_state=0)
    episodes = sample_tasks(X, Y, 30, n_ways=4, novel="episodes", holdout=1, random_state=0)
    fixed, usual = (certify(KNeighborsClassifier(1), some) for some in (tasks, episodes))
    assert "pool" in str(fixed) and (fixed.n, fixed.assumptions) == (30, usual.assumptions)


def test_small_classes_take_no_label_from_the_others():
    with pytest.warns(UserWarning, match="Skipped 1 classes"):
        (task,) = make_fixed_label_tasks(X[:-10], Y[:-10], 1, n_ways=11, random_state=0)
    assert sorted(task.y_support) == sorted(task.X_support[:, 0]) == list(range(11))
    with pytest.raises(ValueError, match="12 classes of at least 16 rows, but n_ways=20"):
        make_fixed_label_tasks(X, Y, 1)
