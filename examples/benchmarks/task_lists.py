"""Four real lists of tasks, and fifteen tables cut into lists: the defaults beside plain rivals.

Every third task of a list is tested, and its first rows are its support. The loss is the root of
the mean over tasks of the squared error; for classes, that of the probability.
"""

import resource
import time
from functools import cache, partial
from operator import itemgetter

import grouped_tables
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import (
    FIRST_SEED,
    data_folder,
    each_seed,
    in_own_process,
    interval,
    options,
    remembered,
    seeds,
)
from grouped_peers import features
from list_rivals import PLAIN, TUNED, loss

from skmeta import (
    MetaAdaptClassifier,
    MetaAdaptRegressor,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
    Task,
    plot,
)

ESTIMATORS = {
    "PAC-BUS": {True: PACBUSMetaClassifier, False: PACBUSMetaRegressor},
    "MetaAdapt": {True: MetaAdaptClassifier, False: MetaAdaptRegressor},
}
KL_WEIGHTS = (0.1, 0.01, 0.001)
SEARCHED = {
    "PAC-BUS": [("kl_weight", weight) for weight in KL_WEIGHTS],
    "MetaAdapt": [("kl_weight", 0.01), ("kl_weight", 0.001), ("hyper_kl_weight", 0.005)],
}


@cache
def read_list(name):
    """The training pairs, the test tasks, the support's size, and whether targets are classes."""
    entry = pd.read_csv(data_folder() / "tasks" / "index.csv", index_col="name").loc[name]
    arrays = np.load(data_folder() / "tasks" / f"{name}.npz")
    rows, row, task, y = (arrays[key] for key in ("rows", "row", "task", "y"))
    pairs = [(rows[row[task == number]], y[task == number]) for number in np.unique(task)]
    k = int(entry["shots"])
    tests = [Task(X[:k], y[:k], X[k:], y[k:]) for X, y in pairs[::3]]
    return [pair for i, pair in enumerate(pairs) if i % 3], tests, k, entry["kind"] == "classes"


def run_rival(name, rival):
    pairs, tests, _, _ = read_list(name)
    return loss((PLAIN | TUNED)[rival](pairs, tests), tests)


def rival_losses(args, name, rivals):
    return pd.Series(
        {r: remembered(args, f"rival {name} {r}", partial(run_rival, name, r)) for r in rivals}
    )


def plain_losses(args, name):
    """The plain rivals' losses in our runs, and in any that came with the data."""
    losses = rival_losses(args, name, PLAIN)
    recorded = data_folder() / "tasks" / "peers.csv"
    if recorded.exists():
        others = pd.read_csv(recorded, index_col="name").loc[name, [*PLAIN, "process_alone"]]
        losses = pd.concat([losses, others.add_suffix(", recorded")])
    return losses


def show_rivals(args, names):
    for name in names:
        losses = pd.concat([plain_losses(args, name), rival_losses(args, name, TUNED)])
        print(f"{name}: " + "; ".join(f"{rival} {value:.4f}" for rival, value in losses.items()))
    print(flush=True)


def loss_of(estimator, tests, is_classes):
    if is_classes:
        return loss([p[:, 1] for p in estimator.predict_proba(tests)], tests)
    return loss(estimator.predict(tests), tests)


def run(seed, name, method, params):
    pairs, tests, k, is_classes = read_list(name)
    estimator = ESTIMATORS[method][is_classes](support_size=k, random_state=seed, **params)
    start = time.process_time()
    estimator.fit(pairs)
    result = {"seconds": time.process_time() - start}
    result["loss"] = loss_of(estimator, tests, is_classes)
    if params.get("prior_size") != 1:
        result["certificate"] = float(estimator.certificate_())
        cap = 1 if is_classes else estimator.certificate_().claim.loss.cap
        answers = zip(estimator.predict(tests), tests, strict=True)
        errors = [np.minimum(np.abs(1.0 * a - t.y_query), cap).mean() for a, t in answers]
        result["certified loss"] = float(np.mean(errors))
    return result


def runs(args, name, method, **params):
    params |= {"max_epochs": 2} if args.quick else {}
    return pd.DataFrame(each_seed(args, f"list {name} {method}", run, name, method, params))


def compare(args, names, method):
    plain = pd.Series({name: plain_losses(args, name).min() for name in names})
    tuned = pd.Series({name: rival_losses(args, name, TUNED).min() for name in names})
    for label, params in (("defaults", {}), ("prior_size=1", {"prior_size": 1})):
        losses = pd.DataFrame()
        for name in names:
            results = runs(args, name, method, **params)
            losses[name] = results["loss"]
            figures = "; ".join(f"{key} {interval(values)}" for key, values in results.items())
            ratio = interval(losses[name] / plain[name])
            print(f"{method}, {label}, {name}: ratio {ratio}; {figures}")
        for kind, best in (("plain", plain), ("all", np.minimum(plain, tuned))):
            ratios = losses / best
            mean = interval(np.exp(np.log(ratios).mean(axis=1)))
            each = ", ".join(f"{ratio:.3f}" for ratio in ratios.mean())
            print(f"{method}, {label}, over the best of {kind} rivals: {each}; together {mean}")
        print(flush=True)


def weights(args, names, method):
    for name in names:
        half, whole = runs(args, name, method), runs(args, name, method, prior_size=1)
        gain = half["loss"].mean() - whole["loss"].mean()
        for key, value in SEARCHED[method][-1:] if args.quick else SEARCHED[method]:
            results = runs(args, name, method, **{key: value})
            share = (half["loss"].mean() - results["loss"].mean()) / gain
            print(
                f"{method}, {name}, {key}={value}: loss {interval(results['loss'])}; certificate "
                f"{interval(results['certificate'])} over {interval(results['certified loss'])}; "
                f"{share:.0%} of the gain of prior_size=1",
                flush=True,
            )
    print()


def cost(seed, name, method, copies, params):
    """CPU seconds and peak memory of a fit on so many copies of a list, each slightly changed."""
    pairs, _, k, is_classes = read_list(name)
    rng = np.random.default_rng(seed)
    if copies > 1:  # Every copy reads the columns in an order of its own, as another family would.
        orders = [rng.permutation(pairs[0][0].shape[1]) for _ in range(copies)]
        pairs = [(X[:, order], y) for order in orders for X, y in pairs]
    estimator = ESTIMATORS[method][is_classes](support_size=k, random_state=seed, **params)
    start = time.process_time()
    estimator.fit(pairs)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"tasks": len(pairs), "seconds": time.process_time() - start, "peak MB": peak}


def costs_of_seed(seed):
    """Each fit's cost. The short ones take turns, twice, since the machine's speed drifts."""
    once = {"PAC-BUS, gd": ("PAC-BUS", 1, {"base_learner": "gd"})}
    once |= {f"{method}, defaults": (method, 1, {}) for method in ESTIMATORS}
    ten_times = {f"{method}, ten times": (method, 10, {}) for method in ESTIMATORS}
    results = {}
    for label, arguments in [*once.items(), *once.items(), *ten_times.items()]:
        results.setdefault(label, []).append(in_own_process(cost, seed, "potency", *arguments))
    return {label: min(runs, key=itemgetter("seconds")) for label, runs in results.items()}


def costs(args):
    by_seed, seconds = each_seed(args, "costs", costs_of_seed), {}
    for label in by_seed[0]:
        results = pd.DataFrame([of_seed[label] for of_seed in by_seed])
        figures = "; ".join(f"{key} {interval(values)}" for key, values in results.items())
        print(f"potency, {label}: {figures}")
        seconds[label] = results["seconds"]
    for method in ESTIMATORS:
        once, ten_times = seconds[f"{method}, defaults"], seconds[f"{method}, ten times"]
        print(f"{method}: time of the defaults over gd's {interval(once / seconds['PAC-BUS, gd'])}")
        print(f"{method}: time for ten times the tasks {interval(ten_times / once)}")
    print(flush=True)


def on_table(seed, name, entry, method, quick):
    """Each seed tests on another fold of the ids. Every method gets the raw frames."""
    rows = grouped_tables.read_table(name, entry, in_time=False)
    train, test = rows[rows["fold"] != seed % 3], rows[rows["fold"] == seed % 3]
    k, is_classes = int(entry["k"]), entry["kind"] == "classification"
    test = test.sort_values("group", kind="stable")
    queries = test[~test["is_support"]]
    if method == "Grouped":
        (answers, _), _ = grouped_tables.ours(train, test, False, k, seed, quick)
        return grouped_tables.losses(answers, queries)
    pairs = [(features(rows), rows["y"]) for _, rows in train.groupby("group") if len(rows) > k]
    estimator = ESTIMATORS[method][is_classes](support_size=k, random_state=seed)
    estimator.set_params(max_epochs=1 if quick else "auto").fit(pairs)
    supports = dict(list(test[test["is_support"]].groupby("group")))
    tasks = [
        Task(features(supports[group]), supports[group]["y"], features(rows))
        for group, rows in queries.groupby("group")
    ]
    answers = estimator.predict_proba(tasks) if is_classes else estimator.predict(tasks)
    return grouped_tables.losses(np.concatenate(answers), queries)


def tables(args, methods):
    index = pd.read_csv(data_folder() / "tables" / "index.csv", index_col="name")
    results = []
    for name, entry in (index.loc[["dietox"]] if args.quick else index).iterrows():
        for method in methods:
            runs = each_seed(
                args, f"table {name} {method}", on_table, name, entry, method, args.quick
            )
            for seed, figures in zip(seeds(args), runs, strict=True):
                results.append({"table": name, "method": method, "seed": seed} | figures)
    for metric in sorted({"error", "rmse"} & set().union(*results)):
        by_seed = pd.DataFrame(results).pivot(
            index=["table", "seed"], columns="method", values=metric
        )
        by_seed = by_seed.dropna()
        print(f"\n{metric}\n{by_seed.groupby('table').mean().round(4).to_string()}")
        for method in methods[1:]:
            ours, grouped = by_seed[method], by_seed["Grouped"]
            gaps = 100 * (ours - grouped if metric == "error" else ours / grouped - 1)
            unit = "points" if metric == "error" else "%"
            print(f"{method} less Grouped: {interval(gaps.groupby('seed').mean())} {unit}")


def pictures(args):
    """Draw the trade that ``kl_weight`` makes on potency, and what a tested target draws on."""
    figure, ax = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    points = {"inf, the default": runs(args, "potency", "PAC-BUS").mean()}
    points |= {w: runs(args, "potency", "PAC-BUS", kl_weight=w).mean() for w in KL_WEIGHTS}
    ax.plot(*zip(*((p["certificate"], p["loss"]) for p in points.values()), strict=True), "o-")
    for weight, point in points.items():
        place = point["certificate"], point["loss"]
        ax.annotate(f"kl_weight={weight}", place, (6, 6), textcoords="offset points")
    whole = runs(args, "potency", "PAC-BUS", prior_size=1)["loss"].mean()
    ax.axhline(whole, color="0.4", linestyle="--", label="prior_size=1, with no certificate")
    ax.set(xlabel="Certified absolute error", ylabel="RMSE on new targets", xlim=(0.7, 1.8))
    ax.margins(y=0.15)
    ax.legend(frameon=False)

    pairs, (task, *_), k, _ = read_list("potency")
    estimator = PACBUSMetaRegressor(support_size=k, random_state=FIRST_SEED).fit(pairs)
    related = plot.plot_related_tasks(estimator.adapt(task.X_support, task.y_support))
    args.results.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.results / "weights.png", dpi=100)
    related.figure_.savefig(args.results / "related.png", dpi=100)


if __name__ == "__main__":
    args = options(__doc__, ["rivals", *ESTIMATORS, "weights", "costs", "tables", "pictures"])
    names = ["tuning"] if args.quick else ["potency", "toxicity", "tuning", "exams"]
    if "costs" in args.only and not args.quick:  # First, as a child inherits this process's peak.
        costs(args)
    if "rivals" in args.only:
        show_rivals(args, names)
    for method in ESTIMATORS:
        if method in args.only:
            compare(args, names, method)
    if "weights" in args.only:
        for method in ESTIMATORS:
            weights(args, names, method)
    if "tables" in args.only:
        tables(args, ["Grouped", *ESTIMATORS])
    if "pictures" in args.only and not args.quick:
        pictures(args)
