"""The grouped estimators on a mixed model with known truth: accuracy, coverage, size and speed.

Each id has its own intercept and its own slope on the first of three columns.
"""

import resource
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from common import coverage, in_own_process, options, remembered, report
from scipy.special import expit, softmax

from skmeta import GroupedClassifier, GroupedRegressor, PACBUSMetaClassifier, PACBUSMetaRegressor
from skmeta.datasets import make_orders, make_sales

SLOPES = np.array([1.0, -0.7, 0.0])
SPREADS = np.array([1.2, 0.8])  # Of the ids' intercepts and slopes.
COLUMNS = ["a", "b", "c"]


def simulate(rng, n_ids, n_rows, first_id=0):
    """The table, each row's place within its id, and its true log-odds."""
    X = rng.normal(size=(n_ids, n_rows, 3))
    effects = SPREADS * rng.normal(size=(n_ids, 1, 2))
    log_odds = X @ SLOPES + effects[..., 0] + effects[..., 1] * X[..., 0]
    table = pd.DataFrame(X.reshape(-1, 3), columns=COLUMNS)
    table["id"] = first_id + np.repeat(np.arange(n_ids), n_rows)
    return table, np.tile(np.arange(n_rows), n_ids), log_odds.ravel()


def coins(rng, log_odds):
    return rng.random(len(log_odds)) < expit(log_odds)


def bayes_probabilities(support, y, queries):
    """The exact posterior predictive, by summing over a grid of the two effects."""
    axis = np.linspace(-4, 4, 41)
    grid = np.stack(np.meshgrid(axis, axis), axis=2).reshape(-1, 2)

    def log_odds(X):
        return (X @ SLOPES)[:, None] + np.column_stack([np.ones(len(X)), X[:, 0]]) @ (
            grid * SPREADS
        ).T

    signs = np.where(y, 1, -1)[:, None]
    log_weights = -np.logaddexp(0, -signs * log_odds(support)).sum(0) - (grid**2).sum(1) / 2
    return expit(log_odds(queries)) @ softmax(log_weights)


def log_loss(probabilities, log_odds):
    truth = expit(log_odds)
    return -np.mean(truth * np.log(probabilities) + (1 - truth) * np.log1p(-probabilities))


def brief(kind, epochs=1):
    return kind(base_learner="bayes", max_epochs=epochs, max_queries=8, batch_size=4)


def against_bayes(seed, quick):
    rng = np.random.default_rng(seed)
    table, _, log_odds = simulate(rng, 20 if quick else 600, 30)
    estimator = brief(PACBUSMetaClassifier) if quick else None
    model = GroupedClassifier("id", estimator, random_state=seed).fit(table, coins(rng, log_odds))
    result = {}
    for size in (0, 1, 10) if quick else (0, 1, 10, 200, 10_000):
        n_ids = 5 if quick or size > 200 else 200
        table, place, log_odds = simulate(rng, n_ids, size + 100, first_id=10**6 * (size + 1))
        y = coins(rng, log_odds)
        is_query = place >= size
        model.update(table, np.where(is_query, None, y))
        own = log_loss(model.predict_proba(table[is_query])[:, 1], log_odds[is_query])
        by_id = zip(
            table[COLUMNS].to_numpy().reshape(n_ids, -1, 3), y.reshape(n_ids, -1), strict=True
        )
        best = [bayes_probabilities(X[:size], labels[:size], X[size:]) for X, labels in by_id]
        excess = own / log_loss(np.concatenate(best), log_odds[is_query]) - 1
        result[f"% above Bayes at {size} rows"] = 100 * excess
    return result


def coverage_trial(seed, is_numeric, n_ids):
    """For each support size: the certificate, and the risk on 400 new ids."""
    rng = np.random.default_rng([seed, n_ids])

    def targets(log_odds):
        return log_odds + rng.standard_t(4, len(log_odds)) if is_numeric else coins(rng, log_odds)

    table, _, log_odds = simulate(rng, n_ids, 8)
    kind = GroupedRegressor if is_numeric else GroupedClassifier
    estimator = brief(PACBUSMetaRegressor if is_numeric else PACBUSMetaClassifier)
    model = kind("id", estimator, support_size=3, random_state=seed).fit(table, targets(log_odds))
    table, place, log_odds = simulate(rng, 400, 8, first_id=10**6)
    y = targets(log_odds)
    is_query = place >= 3
    pairs = []
    for size in (0, 3):
        model.update(table, np.where(place < size, y, None))
        answers = model.predict(table[is_query])
        certificate = model.certificate_(0.05, support_size=size)
        if is_numeric:
            risk = np.minimum(np.abs(answers - y[is_query]), certificate.cap).mean()
        else:
            risk = expit(np.where(answers, -1, 1) * log_odds[is_query]).mean()
        pairs.append((float(certificate), risk))
    return pairs


def show_coverage(args):
    for is_numeric in (False, True):
        for n_ids in (20,) if args.quick else (20, 200):
            name = f"{'regressor' if is_numeric else 'classifier'}, {n_ids} ids"
            trials = [
                remembered(args, f"{name} {i}", lambda a=(i, is_numeric, n_ids): coverage_trial(*a))
                for i in range(1 if args.quick else 50)
            ]
            for size, pairs in zip((0, 3), zip(*trials, strict=True), strict=True):
                print(f"{name}, {size} rows: fails (slack) {coverage(pairs, 0.05)['text']}")


def cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def size_and_speed(seed, quick):
    result = {}
    estimator = brief(PACBUSMetaClassifier) if quick else None
    for n_ids in (30,) if quick else (5000, 50_000):
        table, y = make_orders(n_ids, random_state=seed)
        is_kept = (table.groupby("customer").cumcount() < 21).to_numpy()
        table, y = table[is_kept].drop(columns="date"), y[is_kept]
        model = GroupedClassifier("customer", estimator, random_state=seed)
        seconds = cpu_seconds(lambda m, *data: m.fit(*data).certificate_(), model, table, y)
        result[f"CPU seconds for {round(len(y), -4):,} rows"] = seconds
    result["peak GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return result


def size_in_time(seed, quick):
    """A million rows."""
    n_shops, n_months = (20, 12) if quick else (10_000, 100)
    sales, units = make_sales(n_shops, n_months + 1, random_state=seed)
    estimator = PACBUSMetaRegressor(max_epochs=1) if quick else None
    model = GroupedRegressor("shop", estimator, order="month", random_state=seed)
    result = {"CPU seconds to fit": cpu_seconds(model.fit, sales[:-n_shops], units[:-n_shops])}
    result["peak GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return result


def cost_of_horizon(seed, quick):
    """The fits take turns, and the faster of two rounds counts."""
    sales, units = make_sales(*((10, 30) if quick else (200, 120)), random_state=seed)
    estimator = PACBUSMetaRegressor(max_epochs=1) if quick else None
    models = [GroupedRegressor("shop", estimator, horizon=h, random_state=seed) for h in (1, 24)]
    near, far = np.min([[cpu_seconds(m.fit, sales, units) for m in models] for _ in range(2)], 0)
    return {"CPU seconds at horizon 1": near, "at 24, over that": far / near}


if __name__ == "__main__":
    args = options(__doc__, ["bayes", "coverage", "time", "horizon", "size"])
    warnings.filterwarnings("ignore", "The classes .* occur only")
    # These two come first, as a child inherits this process's peak memory.
    for part, name, run in (
        ("time", "grouped size in time", size_in_time),
        ("size", "grouped size and speed", size_and_speed),
    ):
        if part in args.only:
            report(args, name, run if args.quick else partial(in_own_process, run), args.quick)
    if "bayes" in args.only:
        report(args, "grouped against Bayes", against_bayes, args.quick)
    if "coverage" in args.only:
        show_coverage(args)
    if "horizon" in args.only:
        report(args, "grouped horizon", cost_of_horizon, args.quick)
