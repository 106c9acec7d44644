"""MetaAdaptClassifier on 5-way MNIST: its accuracy and certificates, and what meta-adaptation adds.

Meta-training uses training images; all test tasks are cut from the test images.
"""

import time
import warnings
from copy import deepcopy
from dataclasses import replace
from functools import cache

import joblib
import numpy as np
from common import FIRST_SEED, data_folder, each_seed, interval, options, remembered, report
from scipy import stats
from sklearn.linear_model import LogisticRegression
from torch import nn

from skmeta import CertificateWarning, MetaAdaptClassifier, Task
from skmeta.datasets import make_permuted_label_tasks, make_shuffled_pixel_tasks, read_idx
from skmeta.estimators.base import fitted_of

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


def kept(name, train):
    """A fit takes far longer than a rule of adaptation, so it is kept beside the results."""
    if args.quick:
        return train()
    path = args.results / f"{name}.joblib"
    if not path.exists():
        args.results.mkdir(parents=True, exist_ok=True)
        joblib.dump(train(), path)
    return joblib.load(path)


def training_tasks(maker, seed, quick, holdout=0.1):
    sizes = {"n_tasks": 20 if quick else 2000, "n_shots": 2, "n_queries": 3}
    return MAKERS[maker](*images("train"), **sizes, holdout=holdout, random_state=seed)


def new_estimator(seed, **params):
    settings = {"label_space": "per_task", "batch_size": 4, "max_epochs": 1, "random_state": seed}
    return MetaAdaptClassifier(module_params={"jitter": 0.05}, **settings, **params)


def fit(maker, seed, quick, task_bound):
    estimator = new_estimator(seed, task_bound=task_bound)
    tasks = training_tasks(maker, seed, quick)
    return kept(f"{maker} {task_bound} {seed}", lambda: estimator.fit(tasks))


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
        priors="learned",
        adapt_params="all",
        label_space="shared",
        head_init="learned",
        meta_loss="support",
        inner_lr=2.0,
        task_bound="split",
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
    model = fitted_of(twin).predictor.model
    model.learner = replace(getattr(model.learner, "recipe", model.learner), **changes)
    return twin


def standard(estimator):
    """Standard meta-testing, with as many loss evaluations as the paper's recipe takes."""
    steps = estimator.inner_steps * (1 + estimator.meta_steps * estimator.n_posteriors)
    return adapting_with(estimator, meta_steps=0, steps=steps)


def new_tasks(maker, X, count, shots, seed):
    return MAKERS[maker](X, images("test")[1], count, n_shots=shots, holdout=0, random_state=seed)


def run(seed, quick, maker):
    estimator, result = fit(maker, seed, quick, "split"), {}
    for shots in (5,) if quick else (5, 20, 50):
        tests = new_tasks(maker, images("test")[0], 3 if quick else 60, shots, seed)
        adapted = [estimator.adapt(task.X_support, task.y_support) for task in tests]
        result |= {
            f"{shots}-shot accuracy": np.mean(
                [a.score(t.X_query, t.y_query) for a, t in zip(adapted, tests, strict=True)]
            ),
            f"{shots}-shot certificate": np.median([a.certificate_() for a in adapted]),
        }
    return result


SHIFTS = {
    "same": lambda X: X,
    "turned": lambda X: np.rot90(X, axes=(2, 3)),
    "inverted": lambda X: 255 - X,
    "scrambled": lambda X: (
        np.random.default_rng(0).permutation(X.reshape(-1, 784), 1).reshape(X.shape)
    ),
}


def logistic_accuracy(task):
    X, queries = (part.reshape(len(part), -1) / 255 for part in (task.X_support, task.X_query))
    return LogisticRegression(tol=1e-3).fit(X, task.y_support).score(queries, task.y_query)


def on_shifted_tasks(measure, seed, quick):
    return {
        f"{shift} | {shots}": measure(
            new_tasks("permuted", change(images("test")[0]), 2 if quick else 20, shots, seed)
        )
        for shift, change in list(SHIFTS.items())[-1 if quick else 0 :]
        for shots in ((2,) if quick else (2, 5, 20, 50))
    }


def compare(seed, quick):
    """Each task's accuracy under each rule."""
    estimator = fit("permuted", seed, quick, "auto")
    rules = {"standard": standard(estimator), "paper's recipe": adapting_with(estimator)}

    def measure(tests):
        result = {name: accuracies(rule, tests) for name, rule in rules.items()}
        result |= {"default": [], "logistic": [], "left": []}
        for task in tests:
            adapted = estimator.adapt(task.X_support, task.y_support)
            result["default"].append(adapted.score(task.X_query, task.y_query))
            result["left"].append(adapted.adaptation_["has_left_prior"])
            result["logistic"].append(logistic_accuracy(task))
        return result

    return on_shifted_tasks(measure, seed, quick)


def compare_plain(quick):
    estimator = fit_plain(FIRST_SEED, quick)
    rules = {"standard": standard(estimator)}
    for name in ("learned", "zero", "adaptive"):
        rules[name] = adapting_with(estimator, hyper_prior=name)
    return on_shifted_tasks(
        lambda tests: {name: accuracies(rule, tests) for name, rule in rules.items()},
        FIRST_SEED,
        quick,
    )


def print_comparison(runs, tested):
    """The ``tested`` rules also get their gain over standard meta-testing, and Wilcoxon's p."""
    print("| Digits | Shots |", " | ".join(next(iter(runs[0].values()))), "|")
    for cell in runs[0]:
        scores = {name: np.concatenate([run[cell][name] for run in runs]) for name in runs[0][cell]}
        texts = {name: interval(values) for name, values in scores.items()}
        for name in tested:
            gains = scores[name] - scores["standard"]
            p_value = stats.wilcoxon(gains).pvalue if gains.any() else 1
            texts[name] += f" ({interval(gains)}, p = {p_value:.2g})"
        print(f"| {cell} |", " | ".join(texts.values()), "|")


def calibrated(seed, quick, shots):
    """Forty tasks of test images that share no row calibrate; others come from the rows left."""
    X, y = images("test")
    rng = np.random.default_rng(seed)
    piles = [list(rng.permutation(np.flatnonzero(y == digit))) for digit in range(10)]
    n_queries = 2 if quick else min(20, 30 - shots)

    def task(draw, n_queries):
        rows = np.array([draw(piles[d], shots + n_queries) for d in rng.permutation(10)[:5]])
        labels = np.broadcast_to(np.arange(5)[:, None], rows.shape)
        parts = [(X[rows[:, s].ravel()], labels[:, s].ravel()) for s in np.s_[:shots, shots:]]
        return Task(*parts[0], *parts[1])

    held = [task(lambda pile, n: [pile.pop() for _ in range(n)], n_queries) for _ in range(40)]
    tasks = training_tasks("permuted", seed, quick, holdout=0)
    estimator = new_estimator(seed, task_bound="calibrated", prior_size=0.01)
    kept_estimator = kept(f"calibrated {shots} {seed}", lambda: estimator.fit(tasks + held))
    bounds, errors = [], []
    for _ in range(2 if quick else 60):
        new = task(lambda pile, n: rng.choice(pile, n, replace=False), 40)
        adapted = kept_estimator.adapt(new.X_support, new.y_support)
        with warnings.catch_warnings(action="ignore", category=CertificateWarning):
            bounds.append(float(adapted.certificate_()))  # Flagged tasks count too.
        errors.append(1 - adapted.score(new.X_query, new.y_query))
    failures = np.mean(np.greater(errors, bounds))
    return {
        "error": np.mean(errors),
        "median bound": np.median(bounds),
        "below the error": failures,
    }


def default_fit(seed, quick):
    tasks = make_permuted_label_tasks(
        *images("train"), 2 if quick else 400, n_shots=5, n_queries=5, holdout=0, random_state=seed
    )
    pairs = [Task(t.X_support, t.y_support, t.X_query, t.y_query) for t in tasks]
    start = time.process_time()
    estimator = MetaAdaptClassifier(max_epochs=1 if quick else "auto", random_state=seed).fit(pairs)
    result = {"CPU seconds": time.process_time() - start}
    for shift, change in list(SHIFTS.items())[-1 if quick else 0 :]:
        for shots in (5,) if quick else (5, 20, 50):
            tests = new_tasks(
                "permuted", change(images("test")[0]), 2 if quick else 20, shots, seed
            )
            result[f"{shift} {shots}"] = estimator.score(tests)
    return result


if __name__ == "__main__":
    args = options(__doc__, [*MAKERS, "shifts", "calibrated", "default", "plain"])
    for maker in (name for name in MAKERS if name in args.only):
        report(args, f"MNIST {maker}", run, args.quick, maker)
    if "shifts" in args.only:
        runs = each_seed(args, "MNIST shifts", compare, args.quick)
        print_comparison(runs, ["default", "paper's recipe"])
    if "calibrated" in args.only:
        for shots in (5,) if args.quick else (5, 20):
            report(args, f"MNIST calibrated {shots}-shot", calibrated, args.quick, shots)
    if "default" in args.only:
        report(args, "MNIST default fit", default_fit, args.quick)
    if "plain" in args.only:
        print("The plain recipe, on a small perceptron (first seed only):")
        plain = remembered(args, "MNIST plain", lambda: compare_plain(args.quick))
        print_comparison([plain], ["learned", "zero", "adaptive"])
