"""CLINC150 intents on all-MiniLM-L6-v2 features, 5-way: the defaults, and ridge regression."""

import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from common import data_folder, nearest_centroid_accuracy, options, report
from torch import nn

from skmeta import PACBUSMetaClassifier, sample_tasks


@cache
def load(results, quick):
    """Features and intents, and the intents in the order that splits them."""
    table, path = pd.read_csv(data_folder() / "clinc150.csv"), results / "clinc150.npy"
    y = table["intent"].to_numpy(str)
    order = np.random.default_rng(0).permutation(np.unique(y))
    if quick:  # Checks the script without the download.
        return np.random.default_rng(0).normal(size=(len(y), 8)), y, order
    if not path.exists():
        sys.path.append(str(Path(__file__).parents[1]))
        from pretrained import SentenceEncoder

        results.mkdir(parents=True, exist_ok=True)
        np.save(path, SentenceEncoder()(table["text"]))
    return np.load(path), y, order


def run(seed, args, shots, params):
    X, y, order = load(args.results, args.quick)
    seen, count = np.isin(y, order[:120]), 12 if args.quick else 1200
    tasks = sample_tasks(X[seen], y[seen], count, n_shots=shots, holdout=2 / 3, random_state=seed)
    tests = sample_tasks(X[~seen], y[~seen], count, n_shots=shots, holdout=0, random_state=seed)
    estimator = PACBUSMetaClassifier(max_epochs=5, random_state=seed, **params).fit(tasks)
    accuracy, baseline = estimator.score(tests), nearest_centroid_accuracy(tests)
    return {
        "accuracy": accuracy,
        "nearest centroid": baseline,
        "lead": accuracy - baseline,
        "certificate": estimator.certificate_(),
    }


if __name__ == "__main__":
    args = options(__doc__)
    for shots in (1, 5):
        report(args, f"CLINC150 {shots}-shot", run, args, shots, {})
    # Chosen among four settings by cross-validation on 40 of the intents to fit.
    ridge = {"module": nn.Identity(), "base_learner": "ridge"}
    report(args, "CLINC150 5-shot, ridge", run, args, 5, ridge)
