"""CLINC150 intents on all-MiniLM-L6-v2 features, 5-way, with the certificate of the fit."""

import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from common import against_nearest_centroid, data_folder, options, report

from skmeta import PACBUSMetaClassifier, sample_tasks


def stand_in_features(y):
    """Unit vectors scattered around a centre for each intent, to run without the download."""
    rng = np.random.default_rng(0)
    intents, codes = np.unique(y, return_inverse=True)
    X = rng.normal(size=(len(intents), 16))[codes] + 0.7 * rng.normal(size=(len(y), 16))
    return X / np.linalg.norm(X, axis=1, keepdims=True)


@cache
def load(results, quick):
    """Features and intents, and the intents in the order that splits them."""
    table, path = pd.read_csv(data_folder() / "clinc150.csv"), results / "clinc150.npy"
    y = table["intent"].to_numpy(str)
    order = np.random.default_rng(0).permutation(np.unique(y))
    if quick:
        return stand_in_features(y), y, order
    if not path.exists():
        sys.path.append(str(Path(__file__).parents[1]))
        from pretrained import SentenceEncoder

        results.mkdir(parents=True, exist_ok=True)
        np.save(path, SentenceEncoder()(table["text"]))
    return np.load(path), y, order


def run(seed, args, shots):
    X, y, order = load(args.results, args.quick)

    def episodes(intents, count, holdout):
        rows, count = np.isin(y, intents), count // 100 if args.quick else count
        return sample_tasks(
            X[rows], y[rows], count, n_shots=shots, holdout=holdout, random_state=seed
        )

    # Settings were chosen on the first 40 intents, so those may only train the prior.
    tasks = episodes(order[:40], 400, holdout=0) + episodes(order[40:120], 800, holdout=1)
    tests = episodes(order[120:], 1200, holdout=0)
    estimator = PACBUSMetaClassifier(random_state=seed).fit(tasks)
    return against_nearest_centroid(estimator, tests, tests)


if __name__ == "__main__":
    args = options(__doc__)
    for shots in (1, 5):
        report(args, f"CLINC150 {shots}-shot", run, args, shots)
