"""The tables' promises over a year of operation, as people run a model, in simulated worlds.

Ids come and go. A third of them report two months late, and are the noisier ones. Each month's
labels come in three calls, one in fifty is mistyped and then corrected, and December is busy. The
model is refitted every month, except in one world. In all but the steady one, the noise grows by 6%
a month, and later ids start further apart. A cell is the share of rows that were missed or of
claims that failed, with its standard error. Those named "broken" break one rule on purpose.
"""

import copy
import warnings
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
from common import options, remembered, seeds
from scipy.special import expit

from skmeta import (
    CertificateWarning,
    GroupedClassifier,
    GroupedRegressor,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
)
from skmeta.bounds.tracking import tracked_rank
from skmeta.tables.arrivals import Clock
from skmeta.tables.base import table_model_of

ALPHA = DELTA = 0.1
N_PAST, N_MONTHS, LIFE = 24, 36, 18
MONTHS = pd.date_range("2020-01-01", periods=N_MONTHS, freq="MS")
COLUMNS = ["id", "month", "x"]
DELTAS = (0.3, 0.25, 0.2, 0.125, 0.1)


def shops(world, rng, n_ids=110):
    """A table with the further columns ``t``, ``y``, ``typed`` and the ``delay`` of a label."""
    t = np.arange(N_MONTHS)
    growth = (1.0 if world == "steady" else 1.06) ** np.maximum(t - N_PAST + 1, 0)
    is_late = rng.random((n_ids, 1)) < 1 / 3
    noise = growth * np.where(is_late, 1.5, 1)
    level = 3 * rng.normal(size=(n_ids, 1)) + (noise * rng.normal(size=(n_ids, N_MONTHS))).cumsum(1)
    level = level + 0.3 * growth * rng.normal(size=N_MONTHS)  # A shock to all ids.
    starts = rng.integers(-LIFE + 1, N_MONTHS, (n_ids, 1))
    if world == "steady":  # A walk that began before its id would spread the later ids' first rows.
        level += 3 * rng.normal(size=(n_ids, 1)) - np.take_along_axis(level, starts.clip(0), 1)
    n_rows = ((starts <= t) & (t < starts + LIFE)) * np.where(t % 12 == 11, 3, 1)
    ids, t = (places.ravel().repeat(n_rows.ravel()) for places in np.indices(n_rows.shape))

    x = rng.normal(size=len(t))
    y = 100 + level[ids, t] + x + 0.5 * noise[ids, t] * rng.normal(size=len(t))
    typed = np.where((rng.random(len(t)) < 0.02) & (t >= N_PAST), 10 * y, y)
    if world == "classes":  # The column says less and less.
        y = rng.random(len(t)) < expit(3 * x / growth[t] ** 2 + 0.2 * level[ids, t] - 1)
        typed = y ^ ((rng.random(len(t)) < 0.02) & (t >= N_PAST))
    delay = 2 * is_late[ids, 0] * (t >= N_PAST)
    table = {"id": ids, "month": MONTHS[t], "x": x, "t": t, "y": y, "typed": typed, "delay": delay}
    return pd.DataFrame(table)


def deliver(model, table, month, rng):
    """Give the model the labels that come in this month: in three calls, and then mended."""
    come = table[table["t"] + table["delay"] == month]
    calls = np.where(come["delay"] > 0, 0, rng.integers(1, 3, len(come)))  # The late ones first.
    for _, part in come.groupby(calls):
        model.update(part[COLUMNS], part["typed"])
    if len(mistyped := come[come["typed"] != come["y"]]):
        model.update(mistyped[COLUMNS], mistyped["y"])


def missed(model, rows):
    X, y = rows[COLUMNS], rows["y"].to_numpy()
    if isinstance(model, GroupedClassifier):
        return ~model.predict_set(X, ALPHA)[np.arange(len(y)), y.astype(int)]
    low, high = model.predict_interval(X, ALPHA).T
    return (y < low) | (y > high)


def without_record(model):
    """The model with no tracker, so that new ids rest on the certified ones alone."""
    twin = copy.copy(model)
    twin._model = replace(table_model_of(model), record=None)
    return twin


def month_of(model, rows):
    """Counts of what failed in one month, each beside how many could have."""
    X, y = rows[COLUMNS], rows["y"].to_numpy()
    loss = np.abs(model.predict(X) - 1.0 * y).mean()
    is_missed = missed(model, rows)
    is_new = ~table_model_of(model).is_fitted_id(table_model_of(model).read(X).ids)
    losses = table_model_of(model).record.losses(1, None).of_model
    bounds = [model.certificate_(delta, about="next_period") for delta in DELTAS]
    counts = {
        "all rows": (is_missed.sum(), len(rows)),
        "new ids": (is_missed[is_new].sum(), is_new.sum()),
        "next period": (loss > bounds[-1], 1),
        "smaller delta, lower bound": ((np.diff(bounds) < 0).any(), 1),
        "broken 4: each delta apart": (
            (np.diff([tracked_rank(losses, delta) for delta in DELTAS]) < 0).any(),
            1,
        ),
        "broken 5: a bound from 3 months": (loss > losses[-3:].max(), 1),
    }
    if is_new.any():
        untracked = missed(without_record(model), rows[is_new])
        counts["broken 1: new ids untracked"] = (untracked.sum(), is_new.sum())
    if isinstance(model, GroupedRegressor):
        (total,) = model.predict_total(X, alpha=ALPHA).itertuples()
        low, high = model.predict_interval(X, ALPHA).T
        apart = np.sqrt(np.sum((high - low) ** 2)) / 2
        counts["totals"] = (not total.low <= y.sum() <= total.high, 1)
        counts["broken: totals of independent rows"] = (abs(y.sum() - total.total) > apart, 1)
    return counts, loss


def on_time():
    """Score every label as if it had come in its own month."""
    return mock.patch.object(Clock, "arrivals", lambda _, periods, forecast_at: periods)


def a_year(world, seed):
    rng = np.random.default_rng(seed)
    table = shops(world, rng)
    kind, estimator = GroupedRegressor, PACBUSMetaRegressor(max_epochs=3)
    if world == "classes":
        kind, estimator = GroupedClassifier, PACBUSMetaClassifier(max_epochs=3)
    past = table[table["t"] < N_PAST]
    model = kind("id", estimator, order="month", random_state=seed).fit(past[COLUMNS], past["y"])
    careless = copy.deepcopy(model) if world == "no refits" else None

    sums, real_losses = {}, []
    for month in range(N_PAST, N_MONTHS):
        rows = table[table["t"] == month]
        counts, loss = month_of(model, rows)
        real_losses.append(loss)
        if month >= N_MONTHS - 3:
            counts |= {f"{name}, last quarter": counts[name] for name in ("all rows", "new ids")}
        if careless is not None:
            bound = careless.certificate_(DELTA, about="next_period")
            counts["broken 2: late as on time, next period"] = (loss > bound, 1)
            counts["broken 2: late as on time, all rows"] = (
                missed(careless, rows).sum(),
                len(rows),
            )
        for name, pair in counts.items():
            sums[name] = np.add(sums.get(name, 0), pair)
        for each in (model, careless)[: 1 + (careless is not None)]:
            with on_time() if each is careless else nullcontext():
                deliver(each, table, month, np.random.default_rng([seed, month]))
        if world != "no refits" and month + 1 < N_MONTHS:
            known = table[table["t"] + table["delay"] <= month]
            model.refit(known[COLUMNS], known["y"])

    # The last two months still lack their late labels.
    shown = model.backtest()["loss"].to_numpy()[-12:-2].sum()
    sums["backtest's loss over the real one"] = np.array([shown, sum(real_losses[:-2])])
    return {name: pair.tolist() for name, pair in sums.items()}


def without_an_order(seed, n_ids=150):
    """A few large ids and many small, noisier ones. New ids then get 0 to 60 labels."""
    rng = np.random.default_rng(seed)
    sizes = np.where(np.arange(2 * n_ids) % 10 == 0, 150, rng.integers(2, 7, 2 * n_ids))
    levels, noise = 2 * rng.normal(size=2 * n_ids), np.where(sizes > 100, 1, 2)

    def draw(ids, counts):
        ids = np.repeat(ids, counts)
        x = rng.normal(size=len(ids))
        y = 50 + levels[ids] + x + noise[ids] * rng.normal(size=len(ids))
        return pd.DataFrame({"id": ids, "x": x}), y

    def in_half_widths(X, y):
        low, high = model.predict_interval(X, ALPHA).T
        return np.abs(2 * y - low - high) / (high - low)

    fitted, new = np.split(np.arange(2 * n_ids), 2)
    model = GroupedRegressor("id", PACBUSMetaRegressor(max_epochs=3), order=None, random_state=seed)
    model.fit(*draw(fitted, sizes[fitted]))
    by_id = in_half_widths(*draw(fitted, 10))
    by_rows = np.quantile(in_half_widths(*draw(fitted, sizes[fitted])), 1 - ALPHA)
    model.update(*draw(fitted, 20)).update(*draw(new, rng.choice([0, 2, 7, 60], n_ids)))
    shares = {
        "all rows": by_id > 1,
        "all rows, after update": in_half_widths(*draw(fitted, 10)) > 1,
        "new ids": in_half_widths(*draw(new, 10)) > 1,
        "broken 3: rows counting alike": by_id > by_rows,
    }
    return {name: [int(each.sum()), len(each)] for name, each in shares.items()}


def share_and_error(pairs):
    """The ratio of the sums over fits, and its standard error."""
    parts, wholes = np.array(pairs, float).T
    share = parts.sum() / wholes.sum()
    return f"{share:.3f} ± {np.sqrt(np.sum((parts - share * wholes) ** 2)) / wholes.sum():.3f}"


WORLDS = ("no refits", "no order", "steady", "drift", "classes")

if __name__ == "__main__":
    args = options(__doc__, WORLDS, n_seeds=100)
    table = {}
    for world in args.only[: 2 if args.quick else None]:
        trial = without_an_order if world == "no order" else lambda seed: a_year(world, seed)  # noqa: B023
        with warnings.catch_warnings(action="ignore", category=CertificateWarning):
            trials = [
                remembered(args, f"operation {world} {seed}", lambda: trial(seed))  # noqa: B023
                for seed in seeds(args)
            ]
        names = {name for each in trials for name in each}
        table[world] = {
            name: share_and_error([each[name] for each in trials if name in each]) for name in names
        }
    print(f"Each claim may fail, or miss, {DELTA:.0%} of the time. {args.seeds} fits a world.")
    print(pd.DataFrame(table).sort_index().fillna("").to_string())
