"""Small problems and quick estimators for the tests."""

import numpy as np

from skmeta import MetaAdaptClassifier, MetaAdaptRegressor, PACBUSMetaClassifier, Task

ESTIMATORS = [PACBUSMetaClassifier, MetaAdaptClassifier]


def quick(kind=PACBUSMetaClassifier, **params):
    small = {"max_epochs": 2, "inner_steps": 2, "random_state": 0}
    if kind in (MetaAdaptClassifier, MetaAdaptRegressor):
        small |= {"meta_steps": 1, "n_posteriors": 2, "n_draws": 2}
    return kind(**small | params)


def by_descent(kind=PACBUSMetaClassifier, **params):
    """For a grouped estimator, which would otherwise choose the learner."""
    return quick(kind, **{"base_learner": "gd"} | params)


def blob_tasks(n_tasks, ways=3, shots=4, queries=4, width=4, noise=0.3, seed=0):
    """Each task has classes of its own: Gaussian blobs around random centres."""
    rng = np.random.default_rng(seed)
    tasks = []
    for _ in range(n_tasks):
        centres, parts = rng.normal(size=(ways, width)), []
        for count in (shots, queries):
            y = np.tile(np.arange(ways), count)
            parts += [(centres[y] + noise * rng.normal(size=(len(y), width))).astype("float32"), y]
        tasks.append(Task(*parts))
    return tasks


def ragged_tasks(seed=0):
    shapes = [(2, 1, 3), (5, 3, 1), (3, 7, 9), (1, 2, 2), (4, 2, 5), (3, 4, 4)]
    return [blob_tasks(1, *shape, seed=seed + 100 + i)[0] for i, shape in enumerate(shapes)]


def line_pairs(n_tasks, rows=24, width=3, seed=0):
    """(X, y) pairs with shared labels: the side of a line that shifts a little with the task."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_tasks, rows, width)).astype("float32")
    y = (X[:, :, 0] > 0.5 * rng.normal(size=(n_tasks, 1))).astype(int)
    return list(zip(X, y, strict=True))


def number_pairs(n_tasks, rows=24, seed=0):
    """(X, y) pairs on a line with noise of 2, whose height varies by 10 with the task."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_tasks, rows, 3)).astype("float32")
    heights = 100 + 10 * rng.normal(size=(n_tasks, 1))
    y = heights + 10 * X[:, :, 0] + 2 * rng.normal(size=(n_tasks, rows))
    return list(zip(X, y, strict=True))


def noise_tasks(n_tasks, rows=8, width=6, seed=0):
    """Labels are fair coins, so every predictor errs exactly half the time."""
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(n_tasks, 2, rows, width)), rng.integers(2, size=(n_tasks, 2, rows))
    return [Task(a[0], b[0], a[1], b[1]) for a, b in zip(X, y, strict=True)]


def assert_same(first, second, atol=0.0):
    assert len(first) == len(second)
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=atol)
