"""How often the certificate of a real `fit` fails, on problems whose true risk is known exactly.

Broken variants, whose names start with "broken", show that the study can catch a wrong bound.
"""

import itertools
import warnings
from functools import partial

import numpy as np
from common import coverage, options, remembered
from torch import nn

from skmeta import (
    CertificateWarning,
    MetaAdaptClassifier,
    PACBUSMetaClassifier,
    Task,
    bounds,
    certify,
    sample_tasks,
)

DELTA = 0.05

# The enumerable problem: a task is one of three kinds, a row one of three points, and a support
# has 2 or 3 rows. The risk is then a finite sum over all supports.
POINTS = np.eye(3, dtype="float32")
CHANCE_OF_1 = np.array([[0.05, 0.1, 0.9], [0.1, 0.9, 0.95], [0.9, 0.5, 0.1]])
KIND_ODDS = np.array([0.5, 0.4, 0.1])
SUPPORTS = [
    np.array(rows).T for m in (2, 3) for rows in itertools.product(np.ndindex(3, 2), repeat=m)
]


def enumerable_tasks(rng, n, per_group=1, queries=True):
    tasks = []
    for group, kind in enumerate(rng.choice(3, n, p=KIND_ODDS)):
        for _ in range(per_group if kind == 0 else 1):  # Groups of one kind own more tasks.
            m, x = rng.integers(2, 4), rng.integers(3, size=rng.integers(4, 12))
            y = (rng.random(len(x)) < CHANCE_OF_1[kind, x]).astype(int)
            rest = (POINTS[x[m:]], y[m:]) if queries else ()
            tasks.append(
                Task(
                    POINTS[x[:m]],
                    y[:m],
                    *rest,
                    group=(rng.integers(2**62), group) if per_group == 1 else group,
                )
            )
    return tasks


def enumerable_risk(estimator):
    probabilities = estimator.predict_proba([Task(POINTS[x], y, POINTS) for x, y in SUPPORTS])
    low, high = bounds.cross_entropy_range(2, 4.0)
    odds, risk = np.stack([1 - CHANCE_OF_1, CHANCE_OF_1], axis=2) / 3, 0.0  # Kind, point, label.
    for (x, y), p in zip(SUPPORTS, probabilities, strict=True):
        losses = np.ones((3, 2))  # A label that the head lacks is lost.
        if getattr(estimator, "bound", "") == "stability":
            losses[:, estimator.classes_] = (-np.log(p) - low) / (high - low)
        else:
            losses[np.arange(3), estimator.classes_[p.argmax(1)]] = 0
        risk += (KIND_ODDS * odds[:, x, y].prod(1) / 2) @ (odds * losses).sum((1, 2))
    return risk


def small(kind=PACBUSMetaClassifier, **params):
    return kind(
        **{
            "module": nn.Identity(),
            "label_space": "shared",
            "inner_steps": 1,
            "max_epochs": 3,
            "batch_size": 5000,
            "lr": 0.3,
        }
        | params
    )


def enumerable(rng, n, per_group=1, held_out=False, **params):
    queries = params.get("bound") != "stability"
    estimator = small(random_state=rng, prior_size=min(0.4, 20 / n), **params)
    estimator.fit(enumerable_tasks(rng, 10 if held_out else n, per_group, queries))
    certificate = (
        certify(estimator, enumerable_tasks(rng, n)) if held_out else estimator.certificate_()
    )
    return certificate, enumerable_risk(estimator)


def memorising(rng, n, drop_kl=False, **params):
    """Labels are coin flips, so the risk is at least 0.5, and the posterior can memorise them."""
    X, y = rng.normal(size=(n, 4, 200)), rng.integers(2, size=(n, 4))
    tasks = [Task(a[:2], [0, 1], a[2:], b[2:]) for a, b in zip(X, y, strict=True)]
    estimator = small(
        random_state=rng,
        kl_weight=0,
        prior_size=0,
        prior_std=0.1,
        inner_lr=1e-3,
        lr=0.03,
        max_epochs=6,
        **params,
    )
    certificate = estimator.fit(tasks).certificate_()
    if drop_kl:
        return bounds.pac_bayes_kl_bound(certificate.empirical, 0, certificate.n, DELTA), 0.5
    return certificate, 0.5


def pool_cut(rng, n, novel):
    """A pool of noise, which can be memorised. New rows and new classes err half the time."""
    n_classes, size = {"classes": (4 * n, 3), "rows": (2, 4 * n), "episodes": (2, 10)}[novel]
    X, y = rng.normal(size=(n_classes * size, 40)), np.arange(n_classes * size) % n_classes
    tasks = sample_tasks(X, y, 4 * n, n_ways=2, n_queries=2, novel=novel, random_state=rng)
    if novel == "episodes":  # As if the user had cut them, and read the result as about new rows.
        tasks = [Task(t.X_support, t.y_support, t.X_query, t.y_query) for t in tasks]
    label_space = "per_task" if novel == "classes" else "shared"
    return small(
        random_state=rng,
        module=nn.Linear,
        module_params={"in_features": 40, "out_features": 8},
        label_space=label_space,
        lr=0.1,
        max_epochs=6,
    ).fit(tasks).certificate_(), 0.5


def plain_rows(rng, n):
    X, y = rng.normal(size=(2 * n, 40)), rng.integers(2, size=2 * n)
    return small(random_state=rng, prior_size=0.5, kl_weight=0, prior_std=0.5).fit(
        X, y
    ).certificate_(), 0.5


# For each name, the trial, and the numbers of tasks (or groups, blocks or rows) to run it with.
STUDIES = {
    "held-out prior, ragged": (partial(enumerable, kl_weight=np.inf), (10, 50, 1000)),
    "one draw, ragged": (partial(enumerable, kl_weight=0.2, prior_std=0.3), (10, 50, 1000)),
    "one draw, one epoch": (partial(enumerable, kl_weight=0.2, max_epochs=1), (5000,)),
    "Gaussian head": (
        partial(enumerable, base_learner="bayes", batch_size=4, max_epochs=1, lr=0.03),
        (10, 50),
    ),
    "grouped": (partial(enumerable, per_group=4), (10, 50)),
    "stability, no queries": (partial(enumerable, bound="stability"), (10, 50)),
    "MetaAdapt": (
        partial(enumerable, kind=MetaAdaptClassifier, meta_steps=1, prior_std=0.1),
        (10, 50),
    ),
    "certify": (partial(enumerable, held_out=True, predictor="mean"), (10, 50)),
    "one draw, memorising": (memorising, (10, 50)),
    "draw per task, memorising": (partial(memorising, predictor="gibbs"), (10, 50)),
    "pool, new classes": (partial(pool_cut, novel="classes"), (10, 50)),
    "pool, new rows": (partial(pool_cut, novel="rows"), (10, 50)),
    "plain rows": (plain_rows, (10, 50)),
    "broken: KL dropped": (partial(memorising, drop_kl=True), (50,)),
    "broken: episodes as tasks": (partial(pool_cut, novel="episodes"), (50,)),
}


def study(name, n, trials):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CertificateWarning)  # Flagged or not, a failure counts.
        pairs = [STUDIES[name][0](np.random.default_rng([n, trial]), n) for trial in range(trials)]
    return coverage(pairs, DELTA)


if __name__ == "__main__":
    args = options(__doc__)
    for name, (_, sizes) in STUDIES.items():
        for n in (8,) if args.quick else sizes:
            cell = remembered(
                args, f"fit {name} {n}", partial(study, name, n, 1 if args.quick else 200)
            )
            print(f"{name}, n = {n}: {cell['text']}", flush=True)
