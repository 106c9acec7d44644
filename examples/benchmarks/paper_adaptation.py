"""Meta-adaptation against Bayesian variational inference (Friedman and Meir 2023), on CIFAR-FS.

A linear head adapts on frozen DINOv2 features, 5-way. Of the 100 classes, 64 are for meta-training,
16 for tuning, and 20 for the results.
"""

from functools import cache, partial

import numpy as np
import torch
from cifar import RememberingEncoder, load
from common import interval, nearest_centroid_accuracy, options, report, seeds, sized, tuned
from torch import nn

from skmeta import MetaAdaptClassifier, sample_tasks
from skmeta.baselines import VariationalClassifier

GRID = {"inner_lr": [0.1, 0.5, 2.5, 12.5]}
# What predicts, and where the head starts. With labels per task, a "learned" head is zero.
RECIPES = {
    "draw-from-means": ("draw", "prototype"),
    "draw-from-zero": ("draw", "learned"),
    "mean-from-means": ("mean", "prototype"),
    "mean-from-zero": ("mean", "learned"),
}


def methods(args, recipe):
    """All adapt to every support row, and take as many steps."""
    rounds, n_draws = sized(args, (1, 1), (3, 3), (200, 10))
    predictor, head_init = RECIPES[recipe]
    shared = {"head_init": head_init, "n_draws": n_draws}
    if predictor == "draw":
        ours = partial(MetaAdaptClassifier, task_bound="pac-bayes", **shared)
        standard = partial(VariationalClassifier, **shared)
    else:  # A split predicts with the posterior's mean. This one rounds down to no rows.
        whole = {"task_bound": "split", "holdout_size": 0.01}
        ours = partial(MetaAdaptClassifier, priors="learned", **whole, **shared)
        standard = partial(ours, meta_steps=0)
    standard = partial(standard, inner_steps=5 * (rounds + 1))
    return {
        "Bayesian VI": partial(standard, kl_weight=1.0),
        "standard meta-testing": partial(standard, kl_weight=0.05),
        "meta-adaptation": partial(ours, meta_steps=rounds),
    }


@cache
def features(results, quick):
    images, y, split = load()
    path = results / "cifar_fs.npy"
    if path.exists() and not quick:
        return np.load(path), y, split
    X = RememberingEncoder(quick)(torch.from_numpy(images).float()).numpy()
    if not quick:
        results.mkdir(parents=True, exist_ok=True)
        np.save(path, X)
    return X, y, split


def episodes(args, part, count, shots, seed):
    X, y, split = features(args.results, args.quick)
    rows = split == part
    if args.quick:
        count = 6 if part == "test" else 2
    return sample_tasks(X[rows], y[rows], count, n_shots=shots, holdout=0, random_state=seed)


def run(seed, args, method, setting, shots, part):
    estimator = method(
        nn.Identity(), max_epochs=1, lr=0.05, device=args.device, random_state=seed, **setting
    )
    estimator.fit(episodes(args, "train", sized(args, 2, 1600, 20_000), shots, seed))
    return {"accuracy": estimator.score(episodes(args, part, 300, shots, seed))}


def compare(args, recipe, shots):
    accuracies = {}
    for label, method in methods(args, recipe).items():
        name = f"CIFAR-FS {shots}-shot, {recipe}, {label}"
        best = tuned(
            args, name, GRID, lambda s, m=method: run(0, args, m, s, shots, "val")["accuracy"]
        )
        runs = report(args, name, run, args, method, best, shots, "test")
        accuracies[label] = np.array([one["accuracy"] for one in runs])
    ours = accuracies.pop("meta-adaptation")
    for label, theirs in accuracies.items():
        print(f"Lead of meta-adaptation over {label}, on the same tasks: {interval(ours - theirs)}")


if __name__ == "__main__":
    full = "1,000 steps of meta-adaptation, 10 draws a step, and 20,000 tasks"
    args = options(__doc__, list(RECIPES), full=full)
    for shots in (5,) if args.quick else (5, 20):
        tests = [episodes(args, "test", 300, shots, seed) for seed in seeds(args)]
        print(f"Nearest centroid: {interval([nearest_centroid_accuracy(one) for one in tests])}")
        for recipe in args.only:
            compare(args, recipe, shots)
