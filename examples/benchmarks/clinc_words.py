"""Unseen CLINC150 intents as rows of words, 5-way, with the defaults: 100 intents train, 30 test.

Settings were chosen on the first 40 intents. The TF-IDF vocabulary is that of all sentences.
"""

import time
import warnings
from functools import cache

import numpy as np
import pandas as pd
from common import data_folder, options, report
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from skmeta import CertificateWarning, MetaAdaptClassifier, PACBUSMetaClassifier, Task, sample_tasks

SHOTS = {f"{count}-shot": [count] * 5 for count in (1, 2, 5, 10)} | {"1 beside 15": [1] + [15] * 4}
VECTORIZERS = {
    "TF-IDF": TfidfVectorizer(min_df=10),
    "letters": HashingVectorizer(analyzer="char_wb", ngram_range=(3, 5), n_features=4096),
}


@cache
def load(quick, form):
    table = pd.read_csv(data_folder() / "clinc150.csv")[:: 5 if quick else 1]
    X = VECTORIZERS[form].fit_transform(table["text"]).astype(np.float32)
    y = table["intent"].to_numpy(str)
    return X[:, :128] if quick else X, y, np.random.default_rng(0).permutation(np.unique(y))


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


def logistic(task):
    model = LogisticRegression(C=10, class_weight="balanced")
    return model.fit(task.X_support.toarray(), task.y_support).predict(task.X_query.toarray())


def run(seed, quick, form, kinds):
    X, y, order = load(quick, form)
    known = np.isin(y, order[20:120])
    sizes = {"n_tasks": 4 if quick else 200, "n_shots": 5, "n_queries": 5, "holdout": 0.2}
    tasks = sample_tasks(X[known], y[known], **sizes, random_state=seed)
    methods = {
        "centroid": lambda tests: [cosine_centroid(task) for task in tests],
        "logistic": lambda tests: [logistic(task) for task in tests],
    }
    result = {}
    for kind in kinds:
        start = time.process_time()
        estimator = kind(max_epochs=1 if quick else "auto", random_state=seed).fit(tasks)
        methods[kind.__name__] = estimator.predict
        result[f"CPU seconds, {kind.__name__}"] = time.process_time() - start
    piles = [np.flatnonzero(y == intent) for intent in order[120:]]
    rng = np.random.default_rng(seed)
    for case, shots in SHOTS.items():
        tests = [new_task(X, piles, shots, rng) for _ in range(1 if quick else 100)]
        for who, predict in methods.items():
            with warnings.catch_warnings(action="ignore", category=CertificateWarning):  # Of sizes.
                is_right = np.stack(list(predict(tests))) == tests[0].y_query
            result[f"{case}, {who}"] = is_right.mean()
            if len(set(shots)) > 1:
                result[f"its recall, {who}"] = is_right[:, :10].mean()
    return result


if __name__ == "__main__":
    args = options(__doc__)
    both = PACBUSMetaClassifier, MetaAdaptClassifier
    report(args, "CLINC150 TF-IDF", run, args.quick, "TF-IDF", both)
    report(args, "CLINC150 letters", run, args.quick, "letters", both[:1])
