"""How much of a sparse support can be read back from an adapted model, and what hiding it costs.

The reader has the model's sums of rows: its heads on the columns, and any class means. It is also
told each row's weight in each sum, and how common each column is, which favours it. For every
column it weighs all subsets of the rows that could have had it. The models are PAC-BUS with its
memory, and with gradient descent.
"""

import warnings
from itertools import product
from unittest import mock

import numpy as np
import pandas as pd
from common import data_folder, each_seed, interval, options
from scipy.spatial.distance import cdist
from scipy.special import logit, softmax
from sklearn.feature_extraction.text import CountVectorizer
from task_lists import ESTIMATORS, loss_of, read_list

from skmeta import CertificateWarning, Task
from skmeta.estimators.base import fitted_of
from skmeta.estimators.few_shot import adapted_of
from skmeta.learners import blurring
from skmeta.networks.body import PREFIX

SIZES = (1, 2, 8)


def sentences():
    """Like `read_list`, for CLINC150. Each task tells two intents from two others of a domain."""
    table, rng = pd.read_csv(data_folder() / "clinc150.csv"), np.random.default_rng(0)
    words = CountVectorizer(binary=True, max_features=1500, dtype=np.float32)
    X = words.fit_transform(table["text"]).toarray()
    pairs = []
    for domain in rng.choice(table["domain"].unique(), 180):
        intents = rng.choice(table["intent"][table["domain"] == domain].unique(), 4, replace=False)
        rows = rng.choice(np.flatnonzero(table["intent"].isin(intents)), 60, replace=False)
        pairs.append((X[rows], 1 * table["intent"].isin(intents[:2]).to_numpy()[rows]))
    tests = [Task(X[:16], y[:16], X[16:], y[16:]) for X, y in pairs[120:]]
    return pairs[:120], tests, 16, True


def without_noise():
    return mock.patch.object(blurring, "_STRENGTH", 0.0)


def kept_sums(estimator, X, y):
    """Every sum of rows that the adapted model's file holds, as (sums, columns)."""
    kept = adapted_of(estimator.adapt(X, y)).adaptation_to_save()
    if "head" in kept.weights:
        heads = (kept.weights["head"] - shared_weights(estimator)["head"])[0]
    else:
        heads = kept.weights["state.head.columns"][0, :, :, 0]
    sums = [heads.double().numpy(), *([] if kept.familiarity is None else [kept.familiarity.means])]
    return np.vstack([each[:, : X.shape[1]] for each in sums])


def shared_weights(estimator):
    return fitted_of(estimator).predictor.all_weights({})


def origin_and_units(estimator, width):
    """How the model's features follow from the columns, up to a factor for each row."""
    network = fitted_of(estimator).predictor.model.network
    if network.memory is not None:
        return np.zeros(width), np.ones(width)
    scaler = network.body.module.standardize
    gains = shared_weights(estimator)[PREFIX + "log_gain"][0]
    return scaler.mean.double().numpy(), (scaler.scale / gains.exp()).double().numpy()


def shares_found(sums, exact, X, commonness, origin, units):
    """For each row, the share of its columns among as many that the reader thinks likeliest."""
    has = X != 0
    weights = exact @ np.linalg.pinv((has - origin) / units)
    noise = np.maximum((sums - exact).std(1), 1e-5 * np.abs(exact).max(1) + 1e-30)
    subsets = np.array(list(product((0, 1), repeat=len(X))))
    in_columns = sums * units + weights.sum(1, keepdims=True) * origin
    misfits = cdist(in_columns.T / noise, subsets @ weights.T / noise, "sqeuclidean")
    misfits /= 2 * units[:, None] ** 2
    chances = softmax(logit(commonness)[:, None] * subsets.sum(1) - misfits, axis=1) @ subsets
    return [share_of(row, guess) for row, guess in zip(has, chances.T, strict=True) if row.any()]


def share_of(row, guess):
    return row[np.argsort(-guess)[: row.sum()]].mean()


def run(seed, name, learner, quick):
    pairs, tests, k, is_classes = sentences() if name == "sentences" else read_list(name)
    estimator = ESTIMATORS["PAC-BUS"][is_classes](support_size=k, random_state=seed)
    estimator.set_params(base_learner=learner)
    estimator.set_params(**{"label_space": "shared"} if is_classes else {})
    estimator.set_params(max_epochs=1 if quick else "auto").fit(pairs[: 20 if quick else None])
    commonness = np.vstack([X != 0 for X, _ in pairs]).mean(0).clip(1e-4, 0.99)
    known = commonness, *origin_and_units(estimator, len(commonness))

    with without_noise():
        exact_loss = loss_of(estimator, tests, is_classes)
    found = {"default": [], "no noise": []}
    rows = []
    for task, size in product(tests[: 3 if quick else 40], SIZES):
        X, y = task.X_support[:size], task.y_support[:size]
        with warnings.catch_warnings(action="ignore", category=CertificateWarning):  # Of sizes.
            sums = kept_sums(estimator, X, y)
            with without_noise():
                exact = kept_sums(estimator, X, y)
        found["default"] += shares_found(sums, exact, X, *known)
        found["no noise"] += shares_found(exact, exact, X, *known)
        rows += [row for row in X != 0 if row.any()]
    result = {"cost in %": 100 * (loss_of(estimator, tests, is_classes) / exact_loss - 1)}
    result["blind"] = np.mean([share_of(row, commonness) for row in rows])
    for label, shares in found.items():
        result |= {f"{label}: found": np.mean(shares), label: np.mean(np.equal(shares, 1))}
    return result


if __name__ == "__main__":
    args = options(__doc__)
    lists = ("potency",) if args.quick else ("potency", "toxicity", "sentences")
    for learner, data in product(("memory", "gd"), lists):
        name = f"{data}, {learner}"
        runs = pd.DataFrame(each_seed(args, f"reading back {name}", run, data, learner, args.quick))
        print(f"{name}: cost in % {interval(runs['cost in %'])}; blind {interval(runs['blind'])}")
        for label in ("no noise", "default"):
            columns, whole = interval(runs[f"{label}: found"]), interval(runs[label])
            print(f"{name}, {label}: columns {columns}; rows found whole {whole}", flush=True)
