"""Customers of two opposite kinds, with three labelled rows, against an oracle that knows both."""

import numpy as np
from common import options, report
from scipy.special import expit

from skmeta import MetaAdaptClassifier, Task

RULE = np.array([2.5, -2.0, 1.5, 0.0, 0.0, 0.0])


def customers(count, rng):
    X = rng.normal(size=(count, 23, len(RULE)))
    y = rng.random((count, 23)) < expit(rng.choice([-1, 1], (count, 1)) * (X @ RULE))
    return [Task(a[:3], b[:3], a[3:], b[3:]) for a, b in zip(X, y, strict=True)]


def oracle_accuracy(task):
    """The Bayes rule: the likelier kind's."""
    kind = np.sign((2 * task.y_support - 1) @ task.X_support @ RULE)
    return np.mean((kind * task.X_query @ RULE > 0) == task.y_query)


def run(seed, quick, params):
    rng = np.random.default_rng([1, seed])
    tasks = customers(4 if quick else 400, rng)
    tests = customers(2 if quick else 1000, rng)
    estimator = MetaAdaptClassifier(max_epochs=1 if quick else 10, random_state=seed, **params)
    accuracy = estimator.fit(tasks).score(tests)
    oracle = np.mean([oracle_accuracy(task) for task in tests])
    return {"accuracy": accuracy, "oracle": oracle, "gap": oracle - accuracy}


if __name__ == "__main__":
    args = options(__doc__)
    for params in ({}, {"task_bound": "split"}, {"priors": "learned"})[: 1 if args.quick else 3]:
        report(args, f"Two kinds {params}", run, args.quick, params)
