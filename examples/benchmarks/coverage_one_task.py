"""How often the certificate of one given task fails, against its exact error.

A task is two Gaussian classes. Under one prior the adapted classifier is linear, so its error has a
closed form. A family's is measured on 4,000 new rows.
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


def new_centres(rng, signal, axis=0):
    offset = signal * (np.eye(WIDTH)[axis] + 0.4 * rng.normal(size=WIDTH))
    return np.stack([-offset, offset])


def exact_error(classifier, centres):
    log_odds = np.log(classifier.predict_proba(np.vstack([np.zeros(WIDTH), np.eye(WIDTH)]))) @ [
        -1,
        1,
    ]
    bias, slope = log_odds[0], log_odds[1:] - log_odds[0]
    return float(norm.cdf((centres @ slope + bias) * [1, -1] / np.linalg.norm(slope)).mean())


def fit(shots=2, n_tasks=64, n_queries=10, **params):
    rng = np.random.default_rng(0)
    tasks = [
        Task(*sample(rng, c, shots), *sample(rng, c, n_queries))
        for c in (new_centres(rng, 1.2) for _ in range(n_tasks))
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


def study_family(estimator, shots, signal, axis, trials):
    rng = np.random.default_rng([2, shots])
    pairs, flagged = [], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CertificateWarning)
        for _ in range(trials):
            centres = new_centres(rng, signal, axis)
            classifier = estimator.adapt(*sample(rng, centres, shots))
            bound = classifier.certificate_(DELTA)
            pairs.append((bound, 1 - classifier.score(*sample(rng, centres, 2000))))
            flagged.append(any("does not look like" in text for text in bound.warnings))
    silent = [
        bound < truth and not flag for (bound, truth), flag in zip(pairs, flagged, strict=True)
    ]
    least = min(bound for bound, _ in pairs)
    return coverage(pairs, DELTA) | {"least": least, "silent": np.mean(silent)}


def print_family(args):
    cells = {"ordinary": (1.2, 0), "shifted": (1.2, 1), "noise": (0.0, 0)}
    settings = {
        "split": {"task_bound": "split"},
        "split, tuned KL weight": {"task_bound": "split", "tune_kl_weight": True},
        "calibrated": {"task_bound": "calibrated", "n_tasks": 80 if args.quick else 400},
    }
    print(
        "| Failures (mean slack), and those with no warning |",
        " | ".join(cells),
        "| Best on noise |",
    )
    for name, params in settings.items():
        estimator = fit(10, n_queries=50, max_epochs=1 if args.quick else 5, **params)
        trials = 1 if args.quick else 200
        results = [
            remembered(args, f"family {name} {c}", partial(study_family, estimator, 10, *v, trials))
            for c, v in cells.items()
        ]
        texts = [f"{result['text']}, {result['silent']:.1%}" for result in results]
        print(f"| {name} |", " | ".join(texts), f"| {results[-1]['least']:.2f} |", flush=True)


def print_one_prior(args):
    cells = [(2, 1.2), (25, 1.2), (25, 0.0)]  # Shots, and the signal: 0 makes the labels noise.
    print("| Failures (mean slack) | 2 shots | 25 shots | 25 shots of noise | Best on noise |")
    for learner, bound, hyper_prior in product(
        ("variational", "gibbs"), ("split", "pac-bayes"), ("learned", "zero", "adaptive")
    ):
        name, epochs = f"{learner}, {bound}, {hyper_prior}", 1 if args.quick else 15
        estimator = fit(
            priors="learned",
            base_learner=learner,
            task_bound=bound,
            hyper_prior=hyper_prior,
            max_epochs=epochs,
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


if __name__ == "__main__":
    args = options(__doc__, ["one-prior", "family"])
    if "one-prior" in args.only:
        print_one_prior(args)
    if "family" in args.only:
        print_family(args)
