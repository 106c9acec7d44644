"""CPU seconds that the Gaussian head takes to train, and to answer many small tasks."""

import time

import numpy as np
from common import options

from skmeta import PACBUSMetaClassifier, PACBUSMetaRegressor, Task

# The edges that cut a number into classes.
TARGETS = {"2 classes": [0], "4 classes": [-1, 0, 1], "numbers": None}


def make_tasks(n_tasks, n_queries, edges, rng):
    """Each has 10 labelled rows of 12 columns, and a level and a slope of its own."""
    X = rng.normal(size=(n_tasks, 10 + n_queries, 12)).astype("float32")
    level, slope = rng.normal(size=(2, n_tasks, 1))
    y = level + (1 + slope / 2) * X[..., 0] + np.sin(2 * X[..., 1]) + rng.normal(size=X.shape[:2])
    y = y if edges is None else np.digitize(y, edges)
    return [Task(a[:10], b[:10], a[10:], b[10:]) for a, b in zip(X, y, strict=True)]


def least_seconds(rounds, call, *arguments):
    times = []
    for _ in range(rounds):
        start = time.process_time()
        call(*arguments)
        times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    args = options(__doc__)
    rng = np.random.default_rng(0)
    n_epochs, n_trained, n_asked = (1, 32, 100) if args.quick else (6, 400, 10_000)
    for name, edges in TARGETS.items():
        estimator = PACBUSMetaClassifier(label_space="shared") if edges else PACBUSMetaRegressor()
        estimator.set_params(base_learner="bayes", max_epochs=n_epochs, max_queries=16)
        estimator.set_params(random_state=0)
        fit = least_seconds(args.seeds, estimator.fit, make_tasks(n_trained, 50, edges, rng))
        asked = make_tasks(n_asked, 10, edges, rng)
        predict = least_seconds(args.seeds, estimator.predict, asked)
        mistakes = np.stack(estimator.predict(asked)) - [task.y_query for task in asked]
        error = np.mean(mistakes != 0) if edges else np.abs(mistakes).mean()
        print(f"{name}: fit {fit:.1f} s, predict {predict:.1f} s, error {error:.3f}", flush=True)
