"""Unseen CLINC150 intents as TF-IDF rows, and as their 256 leading directions, against the nearest
cosine centroid. Settings were chosen on the first 40 intents; 80 others train, and 30 test.
"""

import warnings
from functools import cache

import numpy as np
import pandas as pd
from common import data_folder, options, report
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from skmeta import CertificateWarning, MetaAdaptClassifier, PACBUSMetaClassifier, Task, sample_tasks

SHOTS = {"1-shot": [1] * 5, "5-shot": [5] * 5, "1 beside 15": [1, 15, 15, 15, 15]}
ESTIMATORS = {
    "PAC-BUS": (PACBUSMetaClassifier, {}),
    "meta-adaptation": (MetaAdaptClassifier, {"task_bound": "calibrated"}),
    "meta-adaptation, split": (MetaAdaptClassifier, {}),
}


@cache
def load(quick):
    table = pd.read_csv(data_folder() / "clinc150.csv")[:: 5 if quick else 1]
    y = table["intent"].to_numpy(str)
    words = TfidfVectorizer(min_df=10, max_features=128 if quick else None).fit_transform(
        table["text"]
    )
    rows = {"TF-IDF": words.astype(np.float32).toarray()}
    if not quick:
        rows["LSA"] = normalize(TruncatedSVD(256, n_iter=3, random_state=0).fit_transform(words))
    return rows, y, np.random.default_rng(0).permutation(np.unique(y))


def new_task(X, piles, shots, rng):
    labels = np.arange(len(shots))
    chosen = zip(rng.permutation(len(piles)), shots, strict=False)
    hands = [rng.choice(piles[intent], 10 + count, replace=False) for intent, count in chosen]
    support = np.concatenate([hand[10:] for hand in hands])
    queries = np.concatenate([hand[:10] for hand in hands])
    return Task(X[support], labels.repeat(shots), X[queries], labels.repeat(10))


def cosine_centroid(task):
    sums = np.eye(5)[task.y_support].T @ task.X_support
    return (task.X_query @ normalize(sums).T).argmax(1)


def run(seed, quick, form, name):
    rows, y, order = load(quick)
    X = rows[form]
    known = np.isin(y, order[40:120])
    sizes = {"n_tasks": 4 if quick else 200, "n_shots": 5, "n_queries": 5, "holdout": 0.2}
    kind, params = ESTIMATORS[name]
    estimator = kind(max_epochs=1 if quick else 3, random_state=seed, **params)
    estimator.fit(sample_tasks(X[known], y[known], **sizes, random_state=seed))
    piles = [np.flatnonzero(y == intent) for intent in order[120:]]
    rng = np.random.default_rng(seed)
    result = {}
    for case, shots in SHOTS.items():
        tests = [new_task(X, piles, shots, rng) for _ in range(1 if quick else 100)]
        with warnings.catch_warnings(action="ignore", category=CertificateWarning):  # Of sizes.
            answers = {"ours": estimator.predict(tests), "centroid": map(cosine_centroid, tests)}
        for who, labels in answers.items():
            is_right = np.stack(list(labels)) == tests[0].y_query
            result[f"{case}, {who}"] = is_right.mean()
            if len(set(shots)) > 1:
                result[f"its recall, {who}"] = is_right[:, :10].mean()
    return result


if __name__ == "__main__":
    args = options(__doc__)
    for form in load(args.quick)[0]:
        for name in ESTIMATORS:
            report(args, f"CLINC150 {form}, {name}", run, args.quick, form, name)
