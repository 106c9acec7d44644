"""Time and peak memory of one epoch of `fit` and the certificate, as the tasks grow in number.

Each size runs in a fresh process. The tasks are made on demand, as if read from disk, or are
episodes of one pool.
"""

import resource
import sys
from functools import partial

import numpy as np
from common import in_own_process, options, remembered, timed

from skmeta import PACBUSMetaClassifier, Task, sample_tasks


class LazyTasks:
    """Tasks of 10 + 50 rows and 64 features: 15 kB each, 1.5 GB for 100,000."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, position):
        rng = np.random.default_rng(range(self.count)[position])
        X = rng.random((60, 64), dtype=np.float32)
        y = (X[:, 0] > rng.uniform(0.3, 0.7)).astype(int)
        return Task(X[:10], y[:10], X[10:], y[10:])


def episodes(count):
    rng = np.random.default_rng(0)
    y = np.arange(20_000) % 1000
    X = rng.normal(size=(1000, 8))[y] + 0.5 * rng.normal(size=(len(y), 8))
    return sample_tasks(X, y, count, n_queries=3, random_state=0)


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(make, count):
    def run(count):
        estimator = PACBUSMetaClassifier(
            base_learner="gd", kl_weight=0.2, max_epochs=1, batch_size=128, random_state=0
        )
        return estimator.fit(make(count)).certificate_()

    run(20)  # Loads the libraries.
    before = peak_megabytes()
    certificate, seconds = timed(run, count)
    return {
        "seconds": seconds,
        "libraries": before,
        "peak": peak_megabytes(),
        "certificate": float(certificate),
    }


CASES = {"lazy": (LazyTasks, (1000, 10_000, 100_000)), "episodes": (episodes, (100_000, 1_000_000))}

if __name__ == "__main__":
    args = options(__doc__, list(CASES))
    for name in args.only:
        make, counts = CASES[name]
        for count in (200,) if args.quick else counts:
            run = measure if args.quick else partial(in_own_process, measure)
            found = remembered(args, f"scale {name} {count}", partial(run, make, count))
            print(
                f"{name}, {count:,} tasks: {found['seconds']:.1f} s, peak {found['peak']:.0f} MB "
                f"({found['libraries']:.0f} MB before the fit), "
                f"error certificate {found['certificate']:.3f}",
                flush=True,
            )
