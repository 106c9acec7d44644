"""MetaAdaptClassifier on 5-way MNIST: its accuracy and certificates, and what meta-adaptation adds.

Meta-training uses training images; all test tasks are cut from the test images.
"""

from copy import deepcopy
from dataclasses import replace
from functools import cache

import numpy as np
from common import data_folder, interval, options, per_task_accuracy, remembered, report
from scipy import stats
from sklearn.linear_model import LogisticRegression
from torch import nn

from skmeta import MetaAdaptClassifier
from skmeta.datasets import make_permuted_label_tasks, make_shuffled_pixel_tasks, read_idx

MAKERS = {"permuted": make_permuted_label_tasks, "shuffled": make_shuffled_pixel_tasks}


@cache
def images(split):
    folder = data_folder() / "mnist"
    if split == "train":
        data = np.load(folder / "mnist_train_5k.npz")
        X, y = data["images"], data["labels"]
    else:
        X, y = (
            read_idx(folder / f"t10k-{name}-ubyte.gz") for name in ("images-idx3", "labels-idx1")
        )
    return X.reshape(-1, 1, 28, 28), y


def fit(maker, seed, quick):
    tasks = MAKERS[maker](
        *images("train"),
        20 if quick else 2000,
        n_shots=2,
        n_queries=3,
        holdout=0.1,
        random_state=seed,
    )
    return MetaAdaptClassifier(
        module_params={"jitter": 0.05},
        label_space="per_task",
        batch_size=4,
        max_epochs=1,
        random_state=seed,
    ).fit(tasks)


def fit_plain(seed, quick):
    """The paper's recipe: MLAP on support rows, with the whole network adapting from its prior."""
    tasks = make_permuted_label_tasks(
        *images("train"), 8 if quick else 400, n_shots=20, n_queries=1, holdout=0, random_state=seed
    )
    module = nn.Sequential(
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.LayerNorm(196, elementwise_affine=False),
        nn.LazyLinear(16),
        nn.ELU(),
    )
    return MetaAdaptClassifier(
        module,
        adapt_params="all",
        label_space="shared",
        head_init="learned",
        meta_loss="support",
        inner_lr=2.0,
        holdout_size=0.01,
        batch_size=8,
        max_epochs=1 if quick else 6,
        random_state=seed,
    ).fit(tasks)


def accuracies(estimator, tasks):
    return [
        np.mean(y == task.y_query) for y, task in zip(estimator.predict(tasks), tasks, strict=True)
    ]


def adapting_with(estimator, **changes):
    """The same meta-training with another rule of adaptation.

    Refitting would give the same prior, as meta-training ignores these settings; this reaches
    inside only to save that time. The fitted certificate does not cover the result.
    """
    twin = deepcopy(estimator)
    model = twin._fitted.predictor.model
    model.learner = replace(model.learner, **changes)
    return twin


def run(seed, quick, maker):
    estimator, result = fit(maker, seed, quick), {}
    for shots in (5,) if quick else (5, 20, 50):
        tests = MAKERS[maker](
            *images("test"), 3 if quick else 60, n_shots=shots, holdout=0, random_state=seed
        )
        adapted = [estimator.adapt(task.X_support, task.y_support) for task in tests]
        result |= {
            f"{shots}-shot accuracy": np.mean(
                [a.score(t.X_query, t.y_query) for a, t in zip(adapted, tests, strict=True)]
            ),
            f"{shots}-shot certificate": np.median([a.certificate_() for a in adapted]),
            f"{shots}-shot meta_steps=0": adapting_with(estimator, meta_steps=0).score(tests),
            f"{shots}-shot logistic": per_task_accuracy(LogisticRegression(tol=1e-2), tests[:20]),
        }
    if maker == "permuted":
        remembered(args, f"comparison {seed}", lambda: compare(estimator, seed, quick))
    return result


SHIFTS = {
    "same": lambda X: X,
    "rotated": lambda X: np.rot90(X, axes=(2, 3)),
    "inverted": lambda X: 255 - X,
}


def compare(estimator, seed, quick):
    """Each task's accuracy under each rule. All rules take the same number of loss evaluations."""
    steps = estimator.inner_steps * (1 + estimator.meta_steps * estimator.n_posteriors)
    rules = {"standard": adapting_with(estimator, meta_steps=0, steps=steps)}
    rules |= {
        name: adapting_with(estimator, hyper_prior=name) for name in ("learned", "zero", "adaptive")
    }
    (X, y), result = images("test"), {}
    for shift, change in SHIFTS.items():
        for shots in (2,) if quick else (2, 5, 20, 50):
            tests = make_permuted_label_tasks(
                change(X), y, 3 if quick else 20, n_shots=shots, holdout=0, random_state=seed
            )
            result[f"{shift} | {shots}"] = {
                name: accuracies(rule, tests) for name, rule in rules.items()
            }
    return result


def print_comparison(runs):
    print("| Digits | Shots | Standard | Learned | Zero | Adaptive | (gains, with Wilcoxon's p)")
    for cell in runs[0]:
        scores = {name: np.concatenate([run[cell][name] for run in runs]) for name in runs[0][cell]}
        standard = scores.pop("standard")
        gains = [values - standard for values in scores.values()]
        texts = [
            f"{interval(g)} (p = {stats.wilcoxon(g).pvalue if g.any() else 1:.2g})" for g in gains
        ]
        print(f"| {cell} | {interval(standard)} |", " | ".join(texts), "|")


if __name__ == "__main__":
    args = options(__doc__, [*MAKERS, "plain"])
    if "plain" in args.only:
        print("The plain recipe, on a small perceptron (first seed only):")
        plain = remembered(
            args, "plain 0", lambda: compare(fit_plain(0, args.quick), 0, args.quick)
        )
        print_comparison([plain])
    for maker in (name for name in MAKERS if name in args.only):
        report(args, f"MNIST {maker}", run, args.quick, maker)
    if "permuted" in args.only:
        print_comparison(
            [
                remembered(
                    args,
                    f"comparison {s}",
                    lambda s=s: compare(fit("permuted", s, args.quick), s, args.quick),
                )
                for s in range(args.seeds)
            ]
        )
