"""The Mini-Wiki protocol of Farid and Majumdar (2021), on CLINC150: 4-way, with a linear model.

The prior's tasks come from 40 intents, the certified ones from 80, and the test tasks from the last
30. Tuning sees only the first 40. A bound is about new episodes of the 80, so those are scored too.
"""

import numpy as np
from clinc import load
from common import is_a_bad_step, options, ranked, report, sized
from comparison import measure
from torch import nn

from skmeta import PACBUSMetaClassifier
from skmeta.baselines import FLIBatchClassifier, MAMLClassifier, MLAPClassifier, MRMAMLClassifier
from skmeta.datasets import make_permuted_label_tasks

DELTA = 0.01
# Each has six candidates, in the range where its kind of step does best.
DESCENT = {"inner_lr": [3, 10, 30], "inner_steps": [1, 5]}
METHODS = {
    "MAML": (MAMLClassifier, DESCENT),
    "FLI-Batch": (FLIBatchClassifier, DESCENT),
    "MR-MAML": (MRMAMLClassifier, DESCENT),
    "MLAP": (
        MLAPClassifier,
        {"inner_lr": [3, 10, 30], "inner_steps": [5], "kl_weight": [1e-3, 0.03]},
    ),
    "PAC-BUS": (
        PACBUSMetaClassifier,
        {"bound": ["stability"], "inner_lr": [0.25, 1, 4], "inner_steps": [1, 5]},
    ),
    "PAC-BUS, query bound": (PACBUSMetaClassifier, {"head_init": ["learned"]} | DESCENT),
}


def episodes(args, intents, count, shots, n_queries, rng):
    X, y, order = load(args.results, args.quick)
    rows = np.isin(y, order[intents])
    sizes = {"n_ways": 4, "n_shots": shots, "n_queries": n_queries}
    count = 4 if args.quick else count
    return make_permuted_label_tasks(
        X[rows], y[rows], count, **sizes, novel="episodes", holdout=1, random_state=rng
    )


def linear(args, kind, setting, seed):
    epochs = sized(args, 1, 5, 100)
    shared = {"label_space": "shared", "max_epochs": epochs, "device": args.device}
    return kind(nn.Identity(), **shared, **setting, random_state=seed)


def validate(args, kind, setting, shots):
    """Tuned for accuracy, which is what the paper's table gives."""
    rng = np.random.default_rng(0)
    parts = (slice(0, 10), 100), (slice(10, 25), 200), (slice(25, 40), 200)
    tasks = [episodes(args, intents, count, shots, 15, rng) for intents, count in parts]
    return 1 - measure(linear(args, kind, setting, 0), *tasks, DELTA)["error"]


def run(seed, args, kind, setting, shots):
    rng = np.random.default_rng([seed, shots])
    parts = (
        (slice(0, 40), 100),
        (slice(40, 120), 1000),
        (slice(40, 120), 200),
        (slice(120, 150), 200),
    )
    *tasks, new = (episodes(args, *part, shots, 62, rng) for part in parts)
    estimator = linear(args, kind, setting, seed)
    results = measure(estimator, *tasks, DELTA)
    return {"accuracy on new intents": estimator.score(new)} | results


def report_best(args, method, shots):
    """A step that won on the small fits may diverge on a large one. The next best then runs."""
    kind, grid = METHODS[method]
    name = f"Mini-Wiki protocol, {method}, {shots}-shot"
    for setting in ranked(args, name, grid, lambda s: validate(args, kind, s, shots)):
        try:
            return report(args, name, run, args, kind, setting, shots)
        except ValueError as error:
            if not is_a_bad_step(error):
                raise
            print(f"{name}: {setting} diverged")
    raise SystemExit(f"{name}: every setting diverged.")


if __name__ == "__main__":
    args = options(__doc__, list(METHODS), full="train for 100 epochs, not 5")
    for method in args.only:
        for shots in (1,) if args.quick else (1, 3, 5):
            report_best(args, method, shots)
