"""Fifteen real tables with an id column: the grouped estimators beside LightGBM and GPBoost.

For each of three folds of ids, every method trains on the other two. A test id's rows of rank
below the table's k are labelled, and its other rows are scored. The part "earliest" labels its k
earliest rows instead, and in "earliest_75" skmeta then trains on three quarters of the ids.
Figures are means over ids, and then over folds and seeds.
"""

import time

import numpy as np
import pandas as pd
from common import data_folder, interval, options, remembered, seeds
from grouped_peers import PEERS, features, targets

from skmeta import GroupedClassifier, GroupedRegressor, PACBUSMetaClassifier, PACBUSMetaRegressor

OURS = "skmeta"


def read_table(name, entry, in_time):
    path = data_folder() / "tables" / f"{name}.csv.gz"
    rows = pd.read_csv(path, keep_default_na=False, na_values=[""])
    texts = rows.select_dtypes(exclude=["number", "bool"]).columns
    rows = rows.astype(dict.fromkeys(texts, "category")).astype({"group": str})
    if entry["kind"] == "classification":
        rows["y"] = rows["y"].astype("category")
    if in_time:  # Every method gets this column.
        rows["position"] = rows.groupby("group").cumcount()
    rows["is_support"] = rows["position" if in_time else "rank"] < entry["k"]
    return rows


def ours(train, test, in_time, k, seed, quick, prior_size="auto"):
    def table(rows):
        return features(rows).assign(group=rows["group"])

    is_classes = train["y"].dtype == "category"
    inner = PACBUSMetaClassifier if is_classes else PACBUSMetaRegressor
    estimator = inner(base_learner="bayes", max_epochs=1) if quick else inner(prior_size=prior_size)
    kind = GroupedClassifier if is_classes else GroupedRegressor
    order = "position" if in_time else None
    model = kind("group", estimator, order=order, support_size=k, random_state=seed)
    model.fit(table(train), train["y"])
    predict = model.predict_proba if is_classes else model.predict
    support = test[test["is_support"]]
    queries = table(test[~test["is_support"]])
    unlabelled = predict(queries)
    model.update(table(support), support["y"])
    return (predict(queries), unlabelled), model


def losses(outputs, queries):
    def by_id(values):
        return pd.Series(values).groupby(queries["group"].to_numpy()).mean()

    truth = targets(queries)
    if truth.shape[1] == 1:
        return {"rmse": np.sqrt(by_id((outputs - truth[:, 0]) ** 2)).mean()}
    return {
        "error": by_id(outputs.argmax(1) != truth.argmax(1)).mean(),
        "logloss": by_id(-np.log(np.maximum((outputs * truth).sum(1), 1e-12))).mean(),
    }


def run_fold(rows, entry, method, in_time, fold, seed, quick, prior_size):
    train = rows[rows["fold"] != fold].reset_index(drop=True)
    test = rows[rows["fold"] == fold].reset_index(drop=True)
    start = time.process_time()
    extras = {}
    if method == OURS:
        outputs, model = ours(train, test, in_time, int(entry["k"]), seed, quick, prior_size)
        extras["certificate"] = model.certificate_(0.05)
    else:
        outputs = PEERS[method](train, test, in_time)
    extras["seconds"] = time.process_time() - start
    queries = test[~test["is_support"]]
    unlabelled = {f"empty {key}": value for key, value in losses(outputs[1], queries).items()}
    return losses(outputs[0], queries) | unlabelled | extras


def run_part(args, index, in_time, prior_size="auto"):
    """One row for each table, method and seed. The peers are not random, and run once."""
    methods = [OURS, "linear"] if args.quick else [OURS, *PEERS]
    results = []
    for name, entry in index.iterrows():
        rows = read_table(name, entry, in_time)
        for method in methods:
            for seed in seeds(args) if method == OURS else [0]:
                for fold in range(1 if args.quick else 3):
                    arguments = (rows, entry, method, in_time, fold, seed, args.quick, prior_size)
                    key = f"grouped {name} {method} {in_time} {fold} {seed}"
                    key += f" {prior_size}" if method == OURS else ""
                    figures = remembered(args, key, lambda a=arguments: run_fold(*a))
                    results.append({"table": name, "method": method, "seed": seed} | figures)
    return pd.DataFrame(results).groupby(["table", "method", "seed"], sort=False).mean()


def show(results, recorded):
    """``recorded`` are other runs of the peers on this split; the best of all is the rival."""
    own = results.xs(OURS, level="method")
    for metric in ("error", "logloss", "rmse", "empty error", "empty logloss", "empty rmse"):
        if metric not in results:
            continue
        table = results[metric].dropna().groupby(["table", "method"]).mean().unstack()
        if metric in recorded.index.get_level_values("metric"):
            table["recorded peers"] = recorded.xs(metric, level="metric").min(axis=1)
        best = table.drop(columns=OURS).min(axis=1)
        by_seed = own[metric].dropna().unstack("seed")
        is_points = metric.endswith("error")
        gaps = 100 * (by_seed.sub(best, axis=0) if is_points else by_seed.div(best, axis=0) - 1)
        table["gap"] = gaps.mean(axis=1).round(1)
        if metric == "error":
            table["certificate"] = own["certificate"].groupby("table").mean()
        print(f"\n{metric}\n{table.round(4).to_string()}")
        print(
            f"Mean gap to the best peer: {interval(gaps.mean())} {'points' if is_points else '%'}"
        )
    slack = (own["certificate"] - own["error"]).groupby("seed").mean()
    print(f"\nMean certificate minus test error: {interval(slack)}")
    print(
        f"CPU seconds a fold:\n{results['seconds'].groupby('method').mean().round(1).to_string()}"
    )


if __name__ == "__main__":
    args = options(__doc__, ["random", "earliest", "earliest_75"])
    folder = data_folder() / "tables"
    index = pd.read_csv(folder / "index.csv", index_col="name")
    index = index.loc[["catsup"]] if args.quick else index
    recorded = pd.DataFrame(columns=["name", "metric"]).set_index(["name", "metric"])
    if (folder / "peers.csv").exists():
        recorded = pd.read_csv(folder / "peers.csv", index_col=["name", "metric"])
        recorded = recorded[["pooled", "mixed_model", "gpboost", "lightgbm"]]
    if "random" in args.only:
        print("Supports picked at random")
        show(run_part(args, index, in_time=False), recorded)
    if "earliest" in args.only:
        print("\nThe earliest rows as support")
        show(run_part(args, index[index["ordered_in_time"]], in_time=True), recorded[:0])
    if "earliest_75" in args.only and not args.quick:
        print("\nThe earliest rows as support, with prior_size=0.75")
        show(run_part(args, index[index["ordered_in_time"]], True, 0.75), recorded[:0])
