"""What a table's model costs in use: with many ids, at a great age, far ahead, with many classes.

Each figure is a ratio of CPU times in one run, of which the least of a few rounds counts.
"""

import copy
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import options, report
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

import skmeta
from skmeta import GroupedClassifier, GroupedRegressor, PACBUSMetaClassifier, PACBUSMetaRegressor
from skmeta.datasets import make_orders


def least_seconds(*calls, rounds=5):
    """The calls take turns."""
    times = np.zeros((rounds, len(calls)))
    for place in np.ndindex(times.shape):
        start = time.process_time()
        calls[place[1]]()
        times[place] = time.process_time() - start
    return times.min(0)


def brief(kind):
    return kind(max_epochs=1) if args.quick else None


def many_ids(seed):
    """Each id has up to 21 labelled rows, and ten are predicted."""
    table, y = make_orders(30 if args.quick else 13_000, random_state=seed)
    is_kept = (table.groupby("customer").cumcount() < 21).to_numpy()
    table, y = table[is_kept].drop(columns="date"), y[is_kept]
    model = GroupedClassifier("customer", brief(PACBUSMetaClassifier), random_state=seed)
    encoder = make_column_transformer(
        (OrdinalEncoder(), ["category"]), ("drop", ["customer"]), remainder="passthrough"
    )
    boosting = make_pipeline(encoder, HistGradientBoostingClassifier(early_stopping=False))
    model.fit(table, y)
    boosting.fit(table[:100_000], y[:100_000])

    is_long = table.groupby("customer")["customer"].transform("size") >= 10
    queries = table[is_long].groupby("customer").head(10).sort_values("customer")[:100_000]
    queries = queries.sample(frac=1, random_state=seed)
    first = least_seconds(*(partial(m.predict_proba, queries) for m in (model, boosting)), rounds=1)
    result = {f"first call on {len(queries):,} rows": first[0] / first[1]}
    for name, rows, rounds in (("later calls", queries, 3), ("one row", queries[:1], 20)):
        calls = (partial(m.predict_proba, rows) for m in (model, boosting))
        result[name] = np.divide(*least_seconds(*calls, rounds=rounds))
    return result


def days(n_ids, n_days, rng):
    dates = pd.date_range("1990-01-01", periods=n_days, freq="D")
    X = pd.DataFrame({"shop": np.tile(np.arange(n_ids), n_days), "day": dates.repeat(n_ids)})
    return X, np.tile(rng.uniform(50, 150, n_ids), n_days) * rng.normal(1, 0.05, len(X))


def forecaster(seed, **params):
    return GroupedRegressor("shop", brief(PACBUSMetaRegressor), random_state=seed, **params)


def megabytes(model):
    with tempfile.TemporaryDirectory() as folder:
        skmeta.save(model, Path(folder, "model"))
        return Path(folder, "model").stat().st_size / 1e6


def age(seed):
    """20 ids are fitted on 100 days, and then updated and asked every 100 days."""
    n_days = 300 if args.quick else 10_000
    X, y = days(20, n_days + 1, np.random.default_rng(seed))
    young = forecaster(seed).fit(X[:2000], y[:2000])
    old, sizes = copy.deepcopy(young), []
    for start in range(2000, 20 * n_days, 2000):
        old.predict_interval(X[start : start + 1])
        sizes.append(megabytes(old.update(X[start : start + 2000], y[start : start + 2000])))

    rows = {old: slice(-1, None), young: slice(2000, 2001)}
    intervals = least_seconds(*(partial(m.predict_interval, X[at]) for m, at in rows.items()))
    updates = least_seconds(*(partial(m.update, X[at], y[at]) for m, at in rows.items()))
    return {
        "interval, old over young": intervals[0] / intervals[1],
        "update, old over young": updates[0] / updates[1],
        "largest MB in the first 1,200 days": max(sizes[:11]),
        "largest MB": max(sizes),
    }


def horizon(seed):
    """20 ids of 800 days. Each round brings one more id's row of the next day."""
    n_days = 60 if args.quick else 800
    X, y = days(20, n_days + 1, np.random.default_rng(seed))

    def updating(horizon):
        model, places = forecaster(seed, horizon=horizon).fit(X[:-20], y[:-20]), iter(range(20))
        return lambda: model.update(X.iloc[at := [next(places) - 20]], y[at])

    far, near = least_seconds(updating(365), updating(1))
    return {"update at 365 over 1": far / near, "seconds at 365": far}


def classes(seed):
    """90 ids of 20 rows. A class has a centre, and each id has favourites."""
    rng, result = np.random.default_rng(seed), {}

    def fitting(n_classes, order):
        n_ids = 12 if args.quick else 90
        y = (rng.integers(n_classes, size=(n_ids, 1)) + rng.geometric(0.3, (n_ids, 20))) % n_classes
        y.flat[rng.permutation(y.size)[:n_classes]] = np.arange(n_classes)
        X = pd.DataFrame(rng.normal(size=(n_classes, 4))[y.ravel()] + rng.normal(size=(y.size, 4)))
        X = X.add_prefix("x").assign(id=np.arange(y.size) // 20, day=np.arange(y.size) % 20)
        model = GroupedClassifier("id", brief(PACBUSMetaClassifier), order=order, random_state=seed)
        return partial(model.fit, X, y.ravel())

    for name, order in (("without an order", None), ("with one", "day")):
        counts = (25, 3) if args.quick else (200, 20)
        many, few = least_seconds(*(fitting(count, order) for count in counts), rounds=1)
        result |= {f"200 over 20, {name}": many / few, f"seconds for 200, {name}": many}
    return result


if __name__ == "__main__":
    parts = {"ids": many_ids, "age": age, "horizon": horizon, "classes": classes}
    args = options(__doc__, list(parts))
    warnings.filterwarnings("ignore", "The classes .* occur only")
    for name in args.only:
        report(args, f"serving {name}", parts[name])
