import pickle
from collections import Counter

import numpy as np
import pytest
from scipy import sparse

from skmeta import sample_tasks
from skmeta.datasets import make_permuted_label_tasks, make_shuffled_pixel_tasks

Y = np.repeat(np.arange(10), 60)


def numbered(*shape):
    """Images in which every entry tells its image and its position."""
    return np.arange(len(Y) * np.prod(shape)).reshape(len(Y), *shape)


def rows_of(task):
    return np.concatenate([task.X_support, task.X_query])


def labels_of(task):
    return np.concatenate([task.y_support, task.y_query])


@pytest.mark.parametrize("novel", ["rows", "classes", "episodes"])
@pytest.mark.parametrize("make", [make_permuted_label_tasks, make_shuffled_pixel_tasks])
def test_tasks_keep_the_blocks_and_marks_of_their_episodes(make, novel):
    X = numbered(12, 12)
    tasks = pickle.loads(pickle.dumps(make(X, Y, 20, novel=novel, random_state=3)))
    episodes = sample_tasks(X, Y, 20, n_shots=5, novel=novel, random_state=3)
    assert sum(task.certifiable for task in tasks) == 10
    for task, episode in zip(tasks, episodes, strict=True):
        assert (task.group, task.origin) == (episode.group, episode.origin)
        assert task.certifiable == episode.certifiable
        assert np.array_equal(rows_of(task) // 144, rows_of(episode) // 144)


def test_a_class_has_one_new_label_in_support_and_queries_of_a_text_pool():
    texts = [f"{label} {row}" for row, label in enumerate(Y)]
    for task in make_permuted_label_tasks(texts, [f"c{c}" for c in Y], 10, random_state=0):
        pairs = set(zip([text[0] for text in rows_of(task)], labels_of(task), strict=True))
        assert sorted(label for _, label in pairs) == [0, 1, 2, 3, 4]


def test_all_numberings_are_equally_likely():
    tasks = make_permuted_label_tasks(
        Y[:180, None], Y[:180], 600, n_ways=3, n_shots=1, holdout=0, random_state=0
    )
    counts = Counter(tuple(task.y_support[task.X_support[:, 0].argsort()]) for task in tasks)
    assert len(counts) == 6 and min(counts.values()) > 70


@pytest.mark.parametrize("shape", [(144,), (12, 12), (1, 12, 12), (12, 12, 1)])
def test_each_task_moves_its_own_pixels_alike_in_all_of_its_rows(shape):
    X, orders = numbered(*shape), set()
    for task in make_shuffled_pixel_tasks(X, Y, 10, n_pixels=30, random_state=0):
        assert task.X_query.shape[1:] == shape
        images, positions = np.divmod(rows_of(task).reshape(-1, 144), 144)
        assert (positions == positions[0]).all() and sorted(positions[0]) == list(range(144))
        assert 24 <= (positions[0] != np.arange(144)).sum() <= 30
        assert np.array_equal(labels_of(task), Y[images[:, 0]])
        orders.add(tuple(positions[0]))
    assert len(orders) == 10 and np.array_equal(X, numbered(*shape))


@pytest.mark.parametrize("axis", [1, 3])
def test_the_channels_of_a_pixel_move_together(axis):
    grey = numbered(12, 12)
    (task,) = make_shuffled_pixel_tasks(np.stack([grey, -grey, grey], axis), Y, 1, random_state=0)
    (grey_task,) = make_shuffled_pixel_tasks(grey, Y, 1, random_state=0)
    moved = grey_task.X_support
    assert np.array_equal(task.X_support, np.stack([moved, -moved, moved], axis))


def test_the_shuffles_do_not_depend_on_the_data():
    def orders(n_rows):
        tasks = make_shuffled_pixel_tasks(numbered(144)[:n_rows], Y[:n_rows], 5, random_state=1)
        return [(task.X_support[0] % 144).tolist() for task in tasks]

    assert orders(600) == orders(420)


def test_impossible_shuffles_are_explained():
    with pytest.raises(ValueError, match=r"from 0 to 64, .* got 100"):
        make_shuffled_pixel_tasks(numbered(8, 8), Y, 1)
    with pytest.raises(ValueError, match="toarray"):
        make_shuffled_pixel_tasks(sparse.csr_matrix(numbered(144)), Y, 1)
