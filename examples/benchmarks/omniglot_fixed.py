"""Omniglot, 20-way, where each training character keeps one label and so invites memorising.

MAML, PAC-BUS(H) and MR-MAML(W) get the same network, tasks, steps and number of candidates. They
are tuned at one shot, on the split of omniglot_full.py. "Memorised" is the accuracy on training
tasks whose support has been given wrong labels.
"""

from dataclasses import replace

import numpy as np
import torch
from common import interval, options, report, sized, tuned
from omniglot import load
from omniglot_full import SPLITS
from torch import nn

from skmeta import PACBUSMetaClassifier
from skmeta.baselines import MAMLClassifier, MRMAMLClassifier
from skmeta.datasets import make_fixed_label_tasks

GRIDS = {
    "MAML": {"inner_lr": [0.5, 1, 2, 4]},
    "PAC-BUS(H)": {"inner_lr": [1, 2], "prior_std": [0.003, 0.01]},
    "MR-MAML(W)": {"inner_lr": [1, 2], "kl_weight": [1e-8, 1e-7]},
}
FULL_GRIDS = {"MAML": {"inner_lr": [0.5]}, "PAC-BUS(H)": {"inner_lr": [0.5], "prior_std": [0.003]}}
FULL_GRIDS["MR-MAML(W)"] = {"inner_lr": [0.5], "kl_weight": [1e-8, 1e-7]}


def network(filters):
    """A data-free prior has no tasks to take batch statistics from, hence the group norm."""
    layers = nn.Sequential()
    for n_in, n_out in zip((1, *filters), filters, strict=False):
        convolution = nn.Conv2d(n_in, n_out, 3, padding=1)
        layers.extend([convolution, nn.MaxPool2d(2), nn.GroupNorm(1, n_out), nn.ReLU()])
    return layers.to(memory_format=torch.channels_last)


def episodes(args, split, seed, shots, n_tasks, holdout):
    """Tasks to fit on, and tasks of new characters."""
    images, characters, _ = load()
    fit_end, score_end = (20, 40) if args.quick else SPLITS[split]

    def cut(rows, count, n_queries):
        sizes = {"n_shots": shots, "n_queries": n_queries, "holdout": holdout}
        X = images[rows] / np.float32(255)
        return make_fixed_label_tasks(X, characters[rows], count, **sizes, random_state=seed)

    is_new = (fit_end <= characters) & (characters < score_end)
    tasks = cut(characters < fit_end, n_tasks, sized(args, 1, 2, 4 if shots == 1 else 5))
    return tasks, cut(is_new, sized(args, 1, 200, 8000), 5)


def descend(seed, args, method, setting, shots, split):
    filters, n_steps, batch_size = sized(
        args, ((4,) * 4, 2, 1), ((16, 32, 64, 64), 1500, 1), ((64,) * 4, 100_000, 16)
    )
    tasks, tests = episodes(args, split, seed, shots, n_steps * batch_size, holdout=1)
    shared = setting | {
        "module_params": {"filters": filters},
        "adapt_params": sized(args, "head", "head", "all"),
        "label_space": "shared",
        "batch_size": batch_size,
        "max_epochs": 1,
        "lr": sized(args, 0.002, 0.002, 0.001),
        "device": args.device,
        "random_state": seed,
    }
    if method == "MAML":
        estimator = MAMLClassifier(network, **shared)
    elif method == "MR-MAML(W)":
        shared["adapt_params"] = sized(args, "head", "head", ["8", "10", "12", "14", "head"])
        estimator = MRMAMLClassifier(
            network, random_weights="encoder", prior_size=0, prior_std=0.003, **shared
        )
    else:
        published = {"kl_weight": 1e-3 if shots == 1 else 1e-4, "stability_weight": 10}
        estimator = PACBUSMetaClassifier(
            network, prior_size=0, stability_penalty="published", **published, **shared
        )
    estimator.fit(tasks)
    mislabelled = [replace(task, y_support=(task.y_support + 1) % 20) for task in tasks[:50]]
    return {"accuracy": estimator.score(tests), "memorised": estimator.score(mislabelled)}


def compare(args):
    best = {
        method: tuned(
            args,
            f"Fixed labels, {method}",
            grid,
            lambda s, m=method: descend(0, args, m, s, 1, "validation")["accuracy"],
        )
        for method, grid in (FULL_GRIDS if args.full else GRIDS).items()
    }
    for shots in (1,) if args.quick else (1, 5):
        maml, ours, _ = (
            report(args, f"Fixed labels {shots}-shot, {m}", descend, args, m, s, shots, "test")
            for m, s in best.items()
        )
        lead = [a["accuracy"] - b["accuracy"] for a, b in zip(ours, maml, strict=True)]
        print(f"Lead of PAC-BUS(H), on the same tasks: {interval(lead)}")


def from_class_means(seed, args):
    """With labels per task there is no head in which to memorise them."""
    tasks, tests = episodes(args, "test", seed, 1, sized(args, 2, 6000, 100_000), holdout=0)
    estimator = PACBUSMetaClassifier(
        module_params={"filters": (16, 32, 64, 128), "jitter": 0.08},
        base_learner="prototype",
        label_space="per_task",
        batch_size=1,
        max_epochs=1,
        device=args.device,
        random_state=seed,
    ).fit(tasks)
    _, five_shot = episodes(args, "test", seed, 5, 1, holdout=0)
    return {"1-shot": estimator.score(tests), "5-shot": estimator.score(five_shot)}


if __name__ == "__main__":
    full = "the whole network adapts, with 64 filters, over 100,000 batches of 16 tasks"
    args = options(__doc__, ["descent", "prototypes"], full=full)
    if "descent" in args.only:
        compare(args)
    if "prototypes" in args.only:
        report(args, "Fixed labels, prototypes", from_class_means, args)
