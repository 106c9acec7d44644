"""How often the certificate of a default `fit` fails, on lists whose tasks a memory could learn.

Tasks come in four families, each with columns and a rule of its own, so a memory pays. A fifth of
the labels are flipped, and a memory that had seen a certified task would know which. The broken
variant has such a memory. The true error is taken over 200 new tasks, with the flips averaged out.
"""

import warnings
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
from common import coverage, options, remembered

from skmeta import CertificateWarning, MetaAdaptClassifier, PACBUSMetaClassifier, Task
from skmeta.fitting import building, phases

DELTA = 0.05
N_TASKS = 60
FLIPPED = 0.2
_WORLD = np.random.default_rng(0)
IS_USUAL_COLUMN = _WORLD.random((4, 128)) < 0.2
RULES = _WORLD.normal(size=(4, 128)) * IS_USUAL_COLUMN


def draw_tasks(rng, count, flipped_queries):
    tasks = []
    for family in rng.integers(4, size=count):
        X = rng.random((44, 128)) < np.where(IS_USUAL_COLUMN[family], 0.4, 0.03)
        is_flipped = rng.random(44) < np.repeat([FLIPPED, flipped_queries], [4, 40])
        y = 1 * (((X - 0.4) @ RULES[family] > 0) ^ is_flipped)
        tasks.append(Task(X[:4], y[:4], X[4:], y[4:]))
    return tasks


def trial(rng, kind=PACBUSMetaClassifier, **params):
    estimator = kind(random_state=rng, **params).fit(draw_tasks(rng, N_TASKS, FLIPPED))
    estimator.related_tasks(np.zeros((1, 128)), [0])  # This raises if it has no memory.
    error_without_flips = 1 - estimator.score(draw_tasks(rng, 200, 0))
    return estimator.certificate_(DELTA), FLIPPED + (1 - 2 * FLIPPED) * error_without_flips


def with_memory_of_all(rng):
    """Fill the memory from every task, and else fit as usual."""

    def with_all(data):
        return replace(data, prior=np.arange(N_TASKS))

    shape, remembering = building.memory_shape, phases.Remembering

    class Leaking(remembering):
        def fill(self):
            remembering(self.model, self.encoded, with_all(self.data), self.seed).fill()

    with (
        mock.patch.object(building, "memory_shape", lambda data, *a: shape(with_all(data), *a)),
        mock.patch.object(phases, "Remembering", Leaking),
    ):
        return trial(rng)


# For each name, the trial and how often it runs.
STUDIES = {
    "defaults": (trial, 100),
    "kl_weight=0.01": (partial(trial, kl_weight=0.01), 40),
    "MetaAdapt": (partial(trial, kind=MetaAdaptClassifier), 30),
    "broken: the memory saw the certified tasks": (with_memory_of_all, 15),
}


def one(name, number):
    with warnings.catch_warnings(action="ignore", category=CertificateWarning):
        bound, truth = STUDIES[name][0](np.random.default_rng([N_TASKS, number]))
    return float(bound), truth


if __name__ == "__main__":
    args = options(__doc__)
    for name, (_, n_trials) in STUDIES.items():
        pairs = [
            remembered(args, f"memory {name} {number}", partial(one, name, number))
            for number in range(1 if args.quick else n_trials)
        ]
        print(f"{name}, {len(pairs)} fits: {coverage(pairs, DELTA)['text']}", flush=True)
