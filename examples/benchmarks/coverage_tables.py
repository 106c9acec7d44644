"""Each claim of the grouped estimators, through fit, predict and update, in simulated worlds.

"new" follows new ids row by row. The truth is their mean expected loss, from each row's true
probability. "known" follows the ids of fit period by period. A cell is the share of claims that
failed or of rows that were missed. Those named "broken" are wrong on purpose.
"""

import warnings

import numpy as np
import pandas as pd
from common import FIRST_SEED, options, remembered
from scipy.special import expit

from skmeta import (
    CertificateWarning,
    GroupedClassifier,
    GroupedRegressor,
    Monitor,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
    bounds,
)

DELTA = ALPHA = 0.1
LIFE = 12
NEW_WORLDS = ("sizes", "hard start", "tied dates", "shocks", "rare class", "ending event")
KNOWN_WORLDS = ("steady", "shocks", "growing noise")


def customers(world, rng, n_ids, shocks, first_id=0):
    """A table with the further columns ``y`` and ``chance``, which is the probability of y."""
    step = np.tile(np.arange(LIFE), (n_ids, 1))
    x, own = rng.normal(size=(n_ids, LIFE)), rng.normal(size=(n_ids, 1))
    log_odds = 2 * x + own
    lengths = np.full((n_ids, 1), LIFE)
    if world == "sizes":  # The ids that stay are the easy ones.
        lengths = rng.choice([2, 5, LIFE], (n_ids, 1))
        log_odds = log_odds * lengths / 6
    elif world == "hard start":
        log_odds = 0.5 * x + 4 * np.sign(own)
    elif world == "tied dates":  # Rows of one date share a mood that later ones must not see.
        step = step // 3
        log_odds = x + 3 * rng.normal(size=(n_ids, LIFE // 3)).repeat(3, axis=1)
    elif world == "shocks":
        log_odds = log_odds + shocks
    elif world in ("rare class", "ending event"):
        log_odds = log_odds - (5 if world == "rare class" else 3)
    y = rng.random(x.shape) < expit(log_odds)
    if world == "ending event":
        lengths = np.where(y.any(1), y.argmax(1) + 1, LIFE)[:, None]
    columns = {"id": first_id + np.arange(n_ids)[:, None] + 0 * step, "day": step, "x": x}
    columns |= {"y": y, "chance": expit(log_odds)}
    return pd.DataFrame({name: v[np.arange(LIFE) < lengths] for name, v in columns.items()})


def as_it_happens(model, rows):
    """With each row's answers, made before the labels of its day were given."""
    days = []
    for _, day in rows.groupby("day"):
        X, y = day[["id", "day", "x"]], day["y"].to_numpy()
        answers, places = model.predict(X), (np.arange(len(y)), y.astype(int))
        outcomes = {
            "answer": answers,
            "risk": np.where(answers, 1 - day["chance"], day["chance"]),
            "missed": ~model.predict_set(X, ALPHA)[places],
            "missed by class": ~model.predict_set(X, ALPHA, by_class=True)[places],
            "is_answered": model.can_answer(X, 0.2, DELTA),
        }
        days.append(day.assign(**outcomes))
        model.update(X, y)
    rows = pd.concat(days)
    return rows.assign(labelled=rows.groupby("id")["day"].rank(method="min") - 1)


def new_ids(world, seed, n_new=1000):
    rng = np.random.default_rng(seed)
    shocks = rng.normal(size=LIFE)
    table = customers(world, rng, 300, shocks)
    estimator = PACBUSMetaClassifier(max_epochs=3)
    model = GroupedClassifier("id", estimator, order="day", support_size=3, random_state=seed)
    model.fit(table[["id", "day", "x"]], table["y"])
    rows = as_it_happens(model, customers(world, rng, n_new, shocks, first_id=10**6))
    sizes = np.array(model.support_sizes_)
    rungs = sizes[sizes.searchsorted(rows["labelled"], "right") - 1]
    figures = []
    for size, own in rows.groupby(rungs):
        certificate = model.certificate_(DELTA, support_size=size)
        is_pooled = "counting alike" in str(certificate)
        weights = 1 / own.groupby("id")["id"].transform("size") ** (not is_pooled)
        rare = own[own["y"]]
        answered = own["is_answered"] * weights
        figures.append(
            {
                "certificate": certificate < np.average(own["risk"], weights=weights),
                "sets": np.average(own["missed"], weights=weights),
                "sets by class": rare.groupby("id")["missed by class"].mean().mean(),
                "can_answer": answered @ own["risk"] > 0.2 * answered.sum(),
                "broken: plain sets, by class": rare.groupby("id")["missed"].mean().mean(),
            }
        )
    figures = pd.DataFrame(figures).astype(float).mean().to_dict()

    first = rows[rows["labelled"] == 0]
    figures["broken: 3 labels for none"] = model.certificate_(DELTA) < first["risk"].mean()
    report = model.report(rows[["id", "day", "x"]], rows["y"], delta=DELTA).set_index("id")
    figures["report"] = (rows.groupby("id")["risk"].mean() > report["bound"].sort_index()).mean()
    return {name: float(value) for name, value in figures.items()}


def known_ids(world, seed, n_periods=60):
    """Forty shops that differ a hundredfold in size; the first thirty periods are fitted."""
    rng = np.random.default_rng(seed)
    periods = np.arange(n_periods)[:, None]
    noise = 0.15 * rng.normal(size=(n_periods, 40))
    if world == "shocks":
        noise = noise + 0.15 * rng.normal(size=(n_periods, 1))
    elif world == "growing noise":
        noise = noise * 1.02**periods
    y = np.exp(rng.normal(4, 1.2, 40) + noise).ravel()
    X = pd.DataFrame({"id": np.tile(np.arange(40), n_periods), "period": periods.repeat(40)})
    model = GroupedRegressor("id", PACBUSMetaRegressor(max_epochs=3), order="period")
    is_fitted = X["period"] < 30
    model.set_params(random_state=seed).fit(X[is_fitted], y[is_fitted])
    monitor = Monitor(model, delta=DELTA, horizon=30)
    record = model.backtest()
    # As if the record's rows were independent draws, whose errors are at most ten times the mean.
    scaled = bounds.held_out_bound(0.1, int(record["rows"].sum()), DELTA)
    from_rows = 10 * record["loss"].mean() * scaled
    figures, width = [], None
    for _, rows in X[~is_fitted].groupby("period"):
        truth = y[rows.index]
        errors = np.abs(model.predict(rows) - truth)
        low, high = model.predict_interval(rows, ALPHA).T
        is_missed, is_large = (truth < low) | (truth > high), high >= np.quantile(high, 0.8)
        width = width or np.quantile(errors, 1 - ALPHA)
        figures.append(
            {
                "intervals": is_missed.mean(),
                "largest fifth": is_missed[is_large].mean(),
                "0.9 quantile": np.mean(truth > model.predict_quantiles(rows, [0.9])[:, 0]),
                "next period": errors.mean() > model.certificate_(DELTA, about="next_period"),
                "broken: one width, largest fifth": np.mean(errors[is_large] > width),
                "broken: rows as samples": errors.mean() > from_rows,
            }
        )
        monitor.update(rows, truth)
        model.update(rows, truth)
    figures = pd.DataFrame(figures).astype(float).mean().to_dict()
    return figures | {"alarm": float(monitor.alarm_ is not None)}


if __name__ == "__main__":
    args = options(__doc__, ["new", "known"], n_seeds=20)
    studies = {"new": (new_ids, NEW_WORLDS), "known": (known_ids, KNOWN_WORLDS)}
    print(f"Each claim may fail, or miss, {DELTA:.0%} of the time.")
    for part in args.only:
        trial, worlds = studies[part]
        table = {}
        for world in worlds[: 1 if args.quick else None]:
            with warnings.catch_warnings(action="ignore", category=CertificateWarning):
                trials = [
                    remembered(args, f"{part} ids {world} {seed}", lambda: trial(world, seed))  # noqa: B023
                    for seed in range(FIRST_SEED, FIRST_SEED + args.seeds)
                ]
            table[world] = pd.DataFrame(trials).mean()
        print(
            f"\n{part} ids, {args.seeds} fits a world\n{pd.DataFrame(table).round(3).to_string()}"
        )
