"""The time to predict, adapt and certify: batched against one task at a time, taking turns."""

from functools import partial

import numpy as np
from common import options, remembered, timed

from skmeta import MetaAdaptClassifier, PACBUSMetaClassifier
from skmeta.datasets import make_circle_tasks


def measure(kind, params, quick, rounds):
    tasks = make_circle_tasks(64 if quick else 1000, n_queries=15, random_state=0)
    tests = make_circle_tasks(20 if quick else 200, n_queries=15, random_state=1)
    estimator = kind(max_epochs=1, random_state=0, **params).fit(tasks)
    estimator.certificate_()  # The first one imports CVXPY.

    def one_by_one():
        return [estimator.adapt(t.X_support, t.y_support).predict(t.X_query) for t in tests]

    calls = {
        "predict": partial(estimator.predict, tests),
        "one by one": one_by_one,
        "adapt": partial(estimator.adapt, tests[0].X_support, tests[0].y_support),
    }
    times = [
        {name: timed(call)[1] for name, call in calls.items()}
        | {"certificate": timed(estimator.certificate_, 0.05 / (2 + turn))[1]}
        for turn in range(rounds)
    ]
    medians = {name: 1000 * float(np.median([row[name] for row in times])) for name in times[0]}
    agreement = np.mean(np.stack(estimator.predict(tests)) == np.stack(one_by_one()))
    return medians, agreement, estimator.score(tests)


CASES = {
    "PAC-BUS, memory": (PACBUSMetaClassifier, {}),
    "PAC-BUS, descent": (PACBUSMetaClassifier, {"base_learner": "gd"}),
    "MetaAdapt, memory": (MetaAdaptClassifier, {}),
    "MetaAdapt, no memory": (MetaAdaptClassifier, {"module_params": {"hidden": (64, 64)}}),
}

if __name__ == "__main__":
    args = options(__doc__)
    for label, case in CASES.items():
        found, agreement, accuracy = remembered(
            args, f"inference {label}", partial(measure, *case, args.quick, args.seeds)
        )
        times = ", ".join(f"{name} {value:.0f} ms" for name, value in found.items())
        gain = found["one by one"] / found["predict"]
        print(f"{label}: {times}; batching is {gain:.0f} times as fast")
        print(f"{label}: agreement {agreement:.3f}, accuracy {accuracy:.3f}")
