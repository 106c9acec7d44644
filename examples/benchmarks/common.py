"""What the benchmarks share: options, resumable results, and summaries."""

import argparse
import json
import os
import time
from pathlib import Path

import numpy as np
from scipy import stats


def options(description, parts=(), seeds=3):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a tiny run, only to check the script")
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(__file__).parent / "results",
        help="finished runs are kept here and not repeated; empty it after changing the code",
    )
    if parts:
        parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    args.seeds = 1 if args.quick else args.seeds
    return args


def data_folder():
    if "SKMETA_DATA" not in os.environ:
        raise SystemExit("Set SKMETA_DATA to the data folder; docs/benchmarks.md lists its files.")
    return Path(os.environ["SKMETA_DATA"])


def remembered(args, name, compute):
    """The result of ``compute()``, from an earlier run if there was one."""
    if args.quick:
        return compute()
    path = args.results / ("".join(c if c.isalnum() or c in ".=" else "_" for c in name) + ".json")
    if not path.exists():
        result = compute()
        args.results.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(json.dumps(result, default=float))
        path.with_suffix(".partial").replace(path)
    return json.loads(path.read_text())


def report(args, name, run, *arguments):
    """Print the mean of each figure of ``run(seed, *arguments)`` over the seeds."""
    runs = [
        remembered(args, f"{name} {seed}", lambda seed=seed: run(seed, *arguments))
        for seed in range(args.seeds)
    ]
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


def coverage(pairs, delta):
    """From (bound, truth) pairs: the failures, and whether they are significantly above delta."""
    slack = np.array([float(bound) - truth for bound, truth in pairs])
    failures = int((slack < 0).sum())
    caught = bool(stats.binom.sf(failures - 1, len(slack), delta) < 0.001)
    text = f"{failures / len(slack):.1%}{' !' if caught else ''} ({slack.mean():.3f})"
    return {"failures": failures, "trials": len(slack), "caught": caught, "text": text}
