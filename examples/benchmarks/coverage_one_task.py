"""How often the certificate of one given task fails, against its exact error.

A task is two Gaussian classes. The adapted classifier is linear, so its error has a closed form.
"""

import warnings
from functools import partial
from itertools import product

import numpy as np
from common import coverage, options, remembered
from scipy.stats import norm
from torch import nn

from skmeta import CertificateWarning, MetaAdaptClassifier, Task

DELTA, WIDTH = 0.05, 4


def sample(rng, centres, shots):
    y = np.tile([0, 1], shots)
    return centres[y] + rng.normal(size=(len(y), WIDTH)), y


def new_centres(rng, signal):
    offset = signal * (np.eye(WIDTH)[0] + 0.4 * rng.normal(size=WIDTH))
    return np.stack([-offset, offset])


def exact_error(classifier, centres):
    log_odds = np.log(classifier.predict_proba(np.vstack([np.zeros(WIDTH), np.eye(WIDTH)]))) @ [
        -1,
        1,
    ]
    bias, slope = log_odds[0], log_odds[1:] - log_odds[0]
    return float(norm.cdf((centres @ slope + bias) * [1, -1] / np.linalg.norm(slope)).mean())


def fit(**params):
    rng = np.random.default_rng(0)
    tasks = [
        Task(*sample(rng, c, 2), *sample(rng, c, 10))
        for c in (new_centres(rng, 1.2) for _ in range(64))
    ]
    settings = {"meta_steps": 2, "inner_steps": 1, "max_epochs": 15, "lr": 0.05, "random_state": 0}
    return MetaAdaptClassifier(nn.Identity(), label_space="shared", **settings | params).fit(tasks)


def study(estimator, shots, signal, trials):
    rng, pairs = np.random.default_rng([1, shots]), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CertificateWarning)
        for _ in range(trials):
            centres = new_centres(rng, signal)
            classifier = estimator.adapt(*sample(rng, centres, shots))
            pairs.append((classifier.certificate_(DELTA), exact_error(classifier, centres)))
    return coverage(pairs, DELTA) | {"least": min(bound for bound, _ in pairs)}


if __name__ == "__main__":
    args = options(__doc__)
    cells = [(2, 1.2), (25, 1.2), (25, 0.0)]  # Shots, and the signal: 0 makes the labels noise.
    print("| Failures (mean slack) | 2 shots | 25 shots | 25 shots of noise | Best on noise |")
    for learner, bound, hyper_prior in product(
        ("variational", "gibbs"), ("split", "pac-bayes"), ("learned", "zero", "adaptive")
    ):
        name, epochs = f"{learner}, {bound}, {hyper_prior}", 1 if args.quick else 15
        estimator = fit(
            base_learner=learner, task_bound=bound, hyper_prior=hyper_prior, max_epochs=epochs
        )
        trials = [2 if args.quick else 1000 if signal else 300 for _, signal in cells]
        results = [
            remembered(args, f"one task {name} {cell}", partial(study, estimator, *cell, count))
            for cell, count in zip(cells, trials, strict=True)
        ]
        print(
            f"| {name} |",
            " | ".join(r["text"] for r in results),
            f"| {results[-1]['least']:.2f} |",
            flush=True,
        )
