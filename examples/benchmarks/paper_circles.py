"""Circles as in Farid and Majumdar (2021): each method's loss and bound, and their grid.

The grid is also the tuning. Its tasks are draws of their own, so the final runs owe it nothing.
"""

from itertools import product

import numpy as np
from common import each_seed, is_a_bad_step, options, report, sized, tuned
from comparison import measure

from skmeta import PACBUSMetaClassifier
from skmeta.baselines import MAMLClassifier, MLAPClassifier, MRMAMLClassifier
from skmeta.datasets import make_circle_tasks

DELTA = 0.01
STEP_SIZES, STEP_COUNTS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10), (1, 3, 10)
# The class, what makes it the method, and one more setting to tune after the grid.
METHODS = {
    "MAML": (MAMLClassifier, {}, {"lr": [0.003, 0.01, 0.03]}),
    "MLAP": (MLAPClassifier, {}, {"kl_weight": [0.1, 1.0, 10.0]}),
    "MR-MAML": (MRMAMLClassifier, {}, {"kl_weight": [1e-4, 1e-3, 1e-2]}),
    "PAC-BUS": (PACBUSMetaClassifier, {"bound": "stability"}, {"kl_weight": [0.04, 0.2, 1.0]}),
}
# Tasks for the prior, the bound and the test, and epochs.
PAPER, SMALL, TINY = (500, 10_000, 1000, "auto"), (500, 1000, 500, 3), (4, 4, 4, 1)


def run(seed, args, kind, setting, is_final):
    *counts, epochs = sized(args, TINY, PAPER if is_final else SMALL, PAPER)
    if kind is MAMLClassifier and epochs == "auto":
        epochs = 3  # About as many steps as the others take in their two phases.
    rng = np.random.default_rng([seed, is_final])
    if args.full and is_final:  # With equal sizes and seeds, the grid would have seen the draw.
        seed += args.seeds
    estimator = kind(
        module_params={"hidden": (32, 32)},
        label_space="shared",
        max_epochs=epochs,
        device=args.device,
        random_state=seed,
        **setting,
    )
    return measure(estimator, *(make_circle_tasks(n, random_state=rng) for n in counts), DELTA)


def trial(seed, args, kind, setting):
    try:
        return run(seed, args, kind, setting, is_final=False)
    except ValueError as error:
        if not is_a_bad_step(error):
            raise
        return {"loss": np.inf, "bound": np.inf}


def goal(result):
    """As in the paper, a method with a bound is tuned for its bound."""
    return result.get("bound", result["loss"])


def grid(args, method):
    """Print the mean loss and bound of each cell, and return the best cell."""
    kind, fixed, _ = METHODS[method]
    sizes, counts = ((1, 10), (1,)) if args.quick else (STEP_SIZES, STEP_COUNTS)
    cells = {}
    for count, size in product(counts, sizes):
        setting = fixed | {"inner_steps": count, "inner_lr": size}
        name = f"Circles grid {method} {count} {size}"
        cells[count, size] = each_seed(args, name, trial, args, kind, setting)
    for figure in ("loss",) if method == "MAML" else ("loss", "bound"):
        print(f"{method}, {figure} at step sizes {sizes}")
        for count in counts:
            means = (np.mean([one[figure] for one in cells[count, size]]) for size in sizes)
            print(f"  {count:2} steps: " + " | ".join(f"{mean:.3f}" for mean in means))
    count, size = min(cells, key=lambda cell: np.mean([goal(one) for one in cells[cell]]))
    return fixed | {"inner_steps": count, "inner_lr": size}


def compare(args, method):
    kind, _, extra = METHODS[method]
    choices = {name: [value] for name, value in grid(args, method).items()} | extra
    best = tuned(args, f"Circles {method}", choices, lambda s: -goal(trial(0, args, kind, s)))
    report(args, f"Circles {method}", run, args, kind, best, True)
    if method == "MAML":
        first_order = best | {"first_order": True}
        report(args, "Circles MAML, first order", run, args, kind, first_order, True)
    if method == "PAC-BUS":
        report(args, "Circles PAC-BUS, query bound", run, args, kind, {}, True)


if __name__ == "__main__":
    args = options(__doc__, list(METHODS), full="10,500 tasks in every cell of the grid")
    for method in args.only:
        compare(args, method)
