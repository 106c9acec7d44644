"""What the benchmarks share: options, resumable results, and summaries."""

import argparse
import json
import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import joblib
import numpy as np
from scipy import stats
from sklearn.model_selection import ParameterGrid

from skmeta import bounds

FIRST_SEED = 5000  # Settings are chosen on seeds below this, and results reported from it on.


def options(description, parts=(), n_seeds=3, full=None, default_parts=None):
    """``full`` says what ``--full`` runs, for a script that follows a paper."""
    parser = argparse.ArgumentParser(description=description)
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", action="store_true", help="a tiny run, only to check the script")
    if full:
        size.add_argument("--full", action="store_true", help=f"the paper's settings: {full}")
        parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=n_seeds)
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(__file__).parent / "results",
        help="finished runs are kept here and not repeated; empty it after changing the code",
    )
    if parts:
        parser.add_argument("--only", nargs="+", choices=parts, default=default_parts or parts)
    args = parser.parse_args()
    args.seeds = 1 if args.quick else args.seeds
    if full and args.full:
        args.results /= "full"
    return args


def seeds(args):
    return range(FIRST_SEED, FIRST_SEED + args.seeds)


def sized(args, quick, usual, full):
    return quick if args.quick else full if args.full else usual


def data_folder():
    if "SKMETA_DATA" not in os.environ:
        raise SystemExit("Set SKMETA_DATA to the data folder; docs/benchmarks.md lists its files.")
    return Path(os.environ["SKMETA_DATA"])


def remembered(args, name, compute):
    """The result of ``compute()``, from an earlier run if there was one."""
    if args.quick:
        return compute()
    path = args.results / ("".join(c if c.isalnum() or c in ".=-" else "_" for c in name) + ".json")
    if not path.exists():
        result = compute()
        args.results.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(json.dumps(result, default=float))
        path.with_suffix(".partial").replace(path)
    return json.loads(path.read_text())


def each_seed(args, name, run, *arguments):
    # A tuned setting may change between runs, and must not be served another's results.
    name += " " + joblib.hash(repr([value for value in arguments if isinstance(value, dict)]))[:8]
    return [
        remembered(args, f"{name} {seed}", lambda seed=seed: run(seed, *arguments))
        for seed in seeds(args)
    ]


def ranked(args, name, grid, validate):
    """The settings, highest ``validate(setting)`` first. Every method is tuned through this."""
    settings = list(ParameterGrid(grid))[: 1 if args.quick else None]
    scores = [remembered(args, f"{name} {s}", lambda s=s: validate(s)) for s in settings]
    ranking = [settings[place] for place in np.argsort(np.negative(scores), kind="stable")]
    spread = f"{min(scores):.3f} to {max(scores):.3f}"
    print(f"{name}: {ranking[0]}, of {len(settings)} that scored {spread}")
    return ranking


def tuned(args, name, grid, validate):
    return ranked(args, name, grid, validate)[0]


def is_a_bad_step(error):
    """Whether a fit was refused for a step that diverges, or that the stability theorem forbids."""
    return "inner_lr" in str(error)


def report(args, name, run, *arguments):
    """Print the mean of each figure of ``run(seed, *arguments)`` over the seeds."""
    runs = each_seed(args, name, run, *arguments)
    figures = (f"{key} {interval([run[key] for run in runs])}" for key in runs[0])
    print(f"{name}: " + "; ".join(figures), flush=True)
    return runs


def interval(values):
    """The mean, and the half-width of its 95% Student interval."""
    mean = np.mean(values)
    digits = 4 if abs(mean) < 2 else 1
    if len(values) < 2:
        return f"{mean:.{digits}f}"
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{mean:.{digits}f} ± {half:.{digits}f}"


def in_own_process(function, *arguments):
    """Call a function in a new process, so that its peak memory counts for no later call."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start


def per_task_accuracy(classifier, tasks):
    """The accuracy of an ordinary classifier, fitted anew on each support."""
    scores = []
    for task in tasks:
        X, y, queries = task.X_support, np.asarray(task.y_support), task.X_query
        if len(np.unique(y)) == 1:
            scores.append(np.mean(task.y_query == y[0]))
        else:
            classifier.fit(np.reshape(X, (len(X), -1)), y)
            scores.append(classifier.score(np.reshape(queries, (len(queries), -1)), task.y_query))
    return float(np.mean(scores))


def nearest_centroid_accuracy(tasks):
    scores = []
    for task in tasks:
        X, y, classes = task.X_support, task.y_support, np.unique(task.y_support)
        means = np.stack([X[y == name].mean(0) for name in classes])
        distances = np.linalg.norm(task.X_query[:, None] - means, axis=2)
        scores.append(np.mean(classes[distances.argmin(1)] == task.y_query))
    return float(np.mean(scores))


def against_nearest_centroid(estimator, tests, same_tests_as_features):
    accuracy, baseline = estimator.score(tests), nearest_centroid_accuracy(same_tests_as_features)
    return {
        "accuracy": accuracy,
        "nearest centroid": baseline,
        "lead": accuracy - baseline,
        "certificate": estimator.certificate_(),
    }


def error_and_scaled_loss(estimator, tasks, logit_norm=4.0):
    """For shared labels 0, 1, ... The loss is clipped, since only PAC-BUS keeps logits in range."""
    low, high = bounds.cross_entropy_range(len(estimator.classes_), logit_norm)
    results = []
    for p, task in zip(estimator.predict_proba(tasks), tasks, strict=True):
        entropy = -np.log(p[np.arange(len(p)), task.y_query] + 1e-300)
        scaled = np.clip((entropy - low) / (high - low), 0, 1)
        results.append((np.mean(p.argmax(1) != task.y_query), scaled.mean()))
    return np.mean(results, axis=0)


def coverage(pairs, delta):
    """From (bound, truth) pairs: the failures, and whether they are significantly above delta."""
    slack = np.array([float(bound) - truth for bound, truth in pairs])
    failures = int((slack < 0).sum())
    caught = bool(stats.binom.sf(failures - 1, len(slack), delta) < 0.001)
    text = f"{failures / len(slack):.1%}{' !' if caught else ''} ({slack.mean():.3f})"
    return {"failures": failures, "trials": len(slack), "caught": caught, "text": text}
