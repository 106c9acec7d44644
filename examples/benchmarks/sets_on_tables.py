"""Prediction sets and intervals at 90% on fifteen real tables, and abstention at 10% error.

The grouped estimators train for five epochs, since coverage does not need a good model, on two
folds of ids, and are tested on the third. Each fold has its own seed. A test id gets k labelled
rows, none, or k - 1, which is often not among the certified support sizes. Figures are means over
ids, and then over folds.
"""

import math
import warnings
from functools import partial

import pandas as pd
from common import FIRST_SEED, data_folder, interval, options, remembered

from skmeta import (
    CertificateWarning,
    GroupedClassifier,
    GroupedRegressor,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
)

KINDS = {
    "classification": (GroupedClassifier, PACBUSMetaClassifier),
    "regression": (GroupedRegressor, PACBUSMetaRegressor),
}


def mean_over_ids(values, rows):
    return pd.Series(values).groupby(rows["group"].to_numpy()).mean().mean()


def coverage_and_size(model, X, y):
    if isinstance(model, GroupedClassifier):
        sets = model.predict_set(X)
        covered = (sets & (y.to_numpy()[:, None] == model.classes_)).any(1)
        return mean_over_ids(covered, X), mean_over_ids(sets.sum(1), X)
    low, high = model.predict_interval(X).T
    covered = (low <= y.to_numpy()) & (y.to_numpy() <= high)
    return mean_over_ids(covered, X), mean_over_ids(high - low, X) / y.std()


def run_fold(entry, fold, quick):
    path = data_folder() / "tables" / f"{entry.name}.csv.gz"
    rows = pd.read_csv(path, keep_default_na=False, na_values=[""])
    X, y = rows.drop(columns=["y", "fold", "rank"]), rows["y"]
    kind, learner = KINDS[entry.kind]
    epochs = 1 if quick else 5
    estimator = learner(base_learner="bayes", kl_weight=math.inf, max_queries=16, max_epochs=epochs)
    is_test = rows["fold"] == fold
    model = kind("group", estimator, support_size=entry.k, random_state=FIRST_SEED + fold)
    model.fit(X[~is_test], y[~is_test])
    scored = is_test & (rows["rank"] >= entry.k)
    result = {"ids": model.certificate_().n}
    for name, size in (("none", 0), ("k - 1", entry.k - 1), ("k", entry.k)):
        labelled = is_test & (rows["rank"] < size)
        if size == entry.k:
            model.forget(list(rows["group"][is_test].unique()))
        if size:
            model.update(X[labelled], y[labelled])
        result[name], result["size"] = coverage_and_size(model, X[scored], y[scored])
    if kind is GroupedClassifier:
        is_answered = model.can_answer(X[scored], 0.1)
        is_wrong = model.predict(X[scored]) != y[scored].to_numpy()
        result["answered"] = mean_over_ids(is_answered, X[scored])
        result["wrong"] = mean_over_ids(is_answered & is_wrong, X[scored])
    return result


if __name__ == "__main__":
    args = options(__doc__)
    index = pd.read_csv(data_folder() / "tables" / "index.csv")
    tables = {}
    with warnings.catch_warnings(action="ignore", category=CertificateWarning):
        for entry in (
            index[index["name"] == "train"].itertuples() if args.quick else index.itertuples()
        ):
            run = partial(run_fold, entry, quick=args.quick)
            folds = [
                remembered(args, f"sets {entry.name} fold {fold}", partial(run, fold))
                for fold in range(args.seeds)
            ]
            tables[entry.name] = pd.DataFrame(folds).mean()
    table = pd.DataFrame(tables).T
    table["wrong"] /= table["answered"]
    print(table.round(3).to_string())
    for name in ("k", "k - 1", "none"):
        print(f"Coverage with {name} labelled: {interval(table[name])}")
