"""How often other losses, sets, abstention, `compare` and `Monitor` fail through a real `fit`.

A task is of one of three kinds, a row is one of three points, and a support has two rows. So each
truth is a finite sum. Small tasks are the hard ones, which a claim over pooled rows would miss.
"""

import itertools
import warnings
from functools import partial

import numpy as np
from common import options, remembered
from coverage_claims import ALPHA, DELTA, judged
from scipy.special import rel_entr
from torch import nn

from skmeta import Monitor, PACBUSMetaClassifier, PACBUSMetaRegressor, Task, compare
from skmeta.losses import Cost, Tolerance

POINTS = np.eye(3, dtype="float32")
CHANCE_OF_1 = np.array([[0.02, 0.1, 0.97], [0.03, 0.7, 0.95], [0.5, 0.5, 0.3]])
ODDS = np.array([0.5, 0.35, 0.15])
SHIFTED_ODDS = np.array([0.2, 0.2, 0.6])
N_QUERIES = np.array([12, 6, 2])
SUPPORTS = [np.array(rows).T for rows in itertools.product(np.ndindex(3, 2), repeat=2)]
ROWS = np.stack([1 - CHANCE_OF_1, CHANCE_OF_1], axis=2) / 3  # Kind, point, label.
SUPPORT_ODDS = np.stack([ROWS[:, x, y].prod(1) for x, y in SUPPORTS], axis=1)  # Kind, support.
COSTS = np.array([[0, 1], [4, -1]])
NUMBERS = 10.0 * np.arange(2) + np.arange(3)[:, None]  # A regressor's target, by point and label.
MAX_ERROR = 0.2
MISSES = ("sets, rows missed", "intervals, rows missed")


def draw_tasks(rng, n, targets):
    tasks = []
    for kind in rng.choice(3, n, p=ODDS):
        x = rng.integers(3, size=2 + N_QUERIES[kind])
        y = targets[x, 1 * (rng.random(len(x)) < CHANCE_OF_1[kind, x])]
        tasks.append(Task(POINTS[x[:2]], y[:2], POINTS[x[2:]], y[2:], group=rng.integers(2**62)))
    return tasks


def mean(values, odds=ODDS):
    """Over a new task's row, of values by support, point and label."""
    values = np.broadcast_to(values, (len(SUPPORTS), 3, 2))
    return np.einsum("k,ks,kxy,sxy->", odds, SUPPORT_ODDS, ROWS, values)


def task_losses(is_wrong, scores):
    """Balanced error, 1 - recall and 1 - AUC, which depend on the classes that a task has."""
    shares = ROWS.sum(1)
    given_class = ROWS / shares[:, None]
    missed = np.einsum("ks,kxy,sxy->ky", SUPPORT_ODDS, given_class, is_wrong)
    only = shares ** N_QUERIES[:, None]
    both = 1 - only.sum(1)
    misranked = (1 + np.sign(scores[:, :, None] - scores[:, None])) / 2
    pairs = np.einsum("ks,ka,kb,sab->k", SUPPORT_ODDS, *given_class.transpose(2, 0, 1), misranked)
    return {
        "balanced_error": ODDS @ (both * missed.mean(1) + (only * missed).sum(1)),
        "1-recall": np.average(missed[:, 1], weights=ODDS * (1 - only[:, 0])),
        "1-auc": np.average(pairs, weights=ODDS * both),
    }


def classifier_failures(model, every_task):
    probabilities = np.stack(model.predict_proba(every_task))
    answers = probabilities.argmax(2)[..., None]
    is_wrong = answers != np.arange(2)
    truths = task_losses(is_wrong, probabilities[..., 1]) | {
        "brier": mean((1 - probabilities) ** 2),
        "1-precision": mean(is_wrong * answers) / mean(answers) if answers.any() else 0,
    }
    failures = {loss: model.certificate_(loss=loss) < truth for loss, truth in truths.items()}
    answered = np.stack(model.can_answer(every_task, MAX_ERROR))[..., None]
    shifted = model.certificate_().under_shift(kl=rel_entr(SHIFTED_ODDS, ODDS).sum())
    return failures | {
        "cost": model.certificate_(loss=Cost(COSTS)) < mean(COSTS[np.arange(2), answers]),
        "under a shift": shifted < mean(is_wrong, SHIFTED_ODDS),
        "sets, rows missed": mean(~np.stack(model.predict_set(every_task))),
        "sets, with delta": mean(~np.stack(model.predict_set(every_task, delta=DELTA))) > ALPHA,
        "abstention": mean(is_wrong * answered) > MAX_ERROR * mean(answered),
    }


def regressor_failures(model, every_task):
    errors = np.abs(np.stack(model.predict(every_task))[..., None] - NUMBERS)
    capped = np.minimum(errors, model.certificate_().cap)

    def missed(delta):
        ends = np.stack(model.predict_interval(every_task, delta=delta))
        return mean((ends[..., :1] > NUMBERS) | (ends[..., 1:] < NUMBERS))

    return {
        "absolute_error": model.certificate_() < mean(capped),
        "squared_error": model.certificate_(loss="squared_error") < mean(capped**2),
        "tolerance": model.certificate_(loss=Tolerance(3)) < mean(errors > 3),
        "intervals, rows missed": missed(None),
        "intervals, with delta": missed(DELTA) > ALPHA,
    }


def by_point(X, y, queries):
    return 1 * (queries[:, 2] > 0)


def later_failures(model, every_task, new_tasks):
    risk = mean(np.stack(model.predict(every_task))[..., None] != np.arange(2))
    baseline_risk = mean(by_point(None, None, POINTS)[:, None] != np.arange(2))
    monitor = Monitor(model, horizon=len(new_tasks))
    step = len(new_tasks) // 2
    looks = [monitor.update(new_tasks[i : i + step]).certificate_() for i in (0, step)]
    try:
        gap = compare(model, by_point, new_tasks)
    except ValueError as refusal:  # Tasks this small can equal those of fit by chance.
        if "not held out" not in str(refusal):
            raise
        gap = np.inf
    return {
        "compare": gap < risk - baseline_risk,
        "compare refused": gap == np.inf,
        "monitor, any look": min(looks) < risk,
        "false alarm": monitor.alarm_ is not None,
    }


def one_fit(design, n, seed):
    """``n`` groups are certified, and 20 more train the prior."""
    rng = np.random.default_rng([seed, n])
    is_regressor = design == "regressor"
    targets = NUMBERS if is_regressor else np.tile([0, 1], (3, 1))
    model = (PACBUSMetaRegressor if is_regressor else PACBUSMetaClassifier)(
        nn.Identity(),
        **({} if is_regressor else {"label_space": "shared"}),
        kl_weight=0.2 if design == "posterior" else np.inf,
        prior_size=20 / (n + 20),
        inner_steps=1,
        max_epochs=2,
        batch_size=64,
        lr=0.3,
        random_state=seed,
    ).fit(draw_tasks(rng, n + 20, targets))
    every_task = [Task(POINTS[x], targets[x, y], POINTS) for x, y in SUPPORTS]
    if is_regressor:
        return regressor_failures(model, every_task)
    failures = classifier_failures(model, every_task)
    if design == "classifier" and n <= 100:
        failures |= later_failures(model, every_task, draw_tasks(rng, n, targets))
    return failures


def fits(design, n, seeds):
    with warnings.catch_warnings(action="ignore"):  # Few groups give whole sets, and say so.
        return [one_fit(design, n, seed) for seed in seeds]


CELLS = {
    "classifier 10": ("classifier", 10),
    "classifier 100": ("classifier", 100),
    "posterior 100": ("posterior", 100),
    "regressor 10": ("regressor", 10),
    "regressor 100": ("regressor", 100),
    "classifier 1000": ("classifier", 1000),
}

if __name__ == "__main__":
    args = options(__doc__, list(CELLS))
    batches = (
        [range(1)] if args.quick else [range(start, start + 20) for start in range(0, 200, 20)]
    )
    for cell in args.only:
        design, n = CELLS[cell]
        runs = []
        for seeds in batches:
            name = f"claims through fit {cell} {seeds[0]}"
            runs += remembered(args, name, partial(fits, design, 10 if args.quick else n, seeds))
        for claim in runs[0]:
            verdict = judged([run[claim] for run in runs], ALPHA if claim in MISSES else DELTA)
            print(f"{cell}, {claim}: {verdict['text']}", flush=True)
