"""The rivals on real lists of tasks. Each answers test tasks, given the training pairs."""

from functools import partial

import numpy as np
from lightgbm import LGBMRegressor
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge

from skmeta import Task


def loss(answers, tests):
    squares = [np.mean((a - t.y_query) ** 2) for a, t in zip(answers, tests, strict=True)]
    return float(np.sqrt(np.mean(squares)))


def pooled(pairs):
    return np.vstack([X for X, _ in pairs]), np.hstack([y for _, y in pairs])


def with_mean_residual(predict, tests, shrinking):
    """Add each support's mean residual, as if it had so many more rows with a residual of 0."""
    return [
        predict(t.X_query)
        + (t.y_support - predict(t.X_support)).sum() / (len(t.y_support) + shrinking)
        for t in tests
    ]


def support_mean(pairs, tests):
    return [t.y_support.mean() for t in tests]


def forest_alone(pairs, tests):
    forest = RandomForestRegressor(max_features=0.3, random_state=0)
    return [forest.fit(t.X_support, t.y_support).predict(t.X_query) for t in tests]


def lightgbm_pooled(pairs, tests):
    model = LGBMRegressor(n_estimators=200, learning_rate=0.05, verbose=-1, n_jobs=1)
    return with_mean_residual(model.fit(*pooled(pairs)).booster_.predict, tests, 3)


def ridge_pooled(pairs, tests):
    """Yield the answers under each setting."""
    X, y = pooled(pairs)
    for alpha in (1, 10, 100, 1000):
        predict = Ridge(alpha).fit(X.astype(float), y).predict
        for shrinking in (0, 1, 3, 6, 10, 20):
            yield with_mean_residual(predict, tests, shrinking)


def forest_for_each_task(pairs, tests):
    """Yield each setting's answers, by a process with the mean and covariance of the forests."""
    blocks = [np.vstack([t.X_support, t.X_query]) for t in tests]
    rows = np.vstack(blocks).astype(np.float32)
    forest = ExtraTreesRegressor(30, max_features=min(512, rows.shape[1]), random_state=0)
    said = np.array([forest.fit(X, y).predict(rows) for X, y in pairs])
    by_task = np.split(said, np.cumsum([len(block) for block in blocks])[:-1], axis=1)
    variance = np.hstack([y for _, y in pairs]).var()

    def answer(said, task, noise, intercept):
        k, mean = len(task.y_support), said.mean(0)
        covariances = (said - mean).T @ (said - mean)[:, :k] / len(said) + intercept * variance
        of_support = covariances[:k] + noise * variance * np.eye(k)
        return mean[k:] + covariances[k:] @ np.linalg.solve(of_support, task.y_support - mean[:k])

    for noise in (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3):
        for intercept in (0, 0.1, 1):
            yield [answer(*each, noise, intercept) for each in zip(by_task, tests, strict=True)]


def tuned(rival, pairs, tests):
    """Choose the rival's setting by three folds of the training tasks, and then train on all."""
    k = len(tests[0].y_support)
    squares = 0
    for fold in range(3):
        held_out = [Task(X[:k], y[:k], X[k:], y[k:]) for X, y in pairs[fold::3]]
        others = [pair for i, pair in enumerate(pairs) if i % 3 != fold]
        squares += np.square([loss(answers, held_out) for answers in rival(others, held_out)])
    return list(rival(pairs, tests))[np.argmin(squares)]


PLAIN = {rival.__name__: rival for rival in (support_mean, forest_alone, lightgbm_pooled)}
TUNED = {rival.__name__: partial(tuned, rival) for rival in (ridge_pooled, forest_for_each_task)}
