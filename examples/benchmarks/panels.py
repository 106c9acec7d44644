"""Later rows of known ids, on real panels, beside a moving mean and LightGBM.

Every method is fitted on step 0. Each further step is predicted, and then its targets are revealed;
nothing is refitted. The part "six" predicts six periods ahead. The part "validation" plays the same
game inside step 0, and is the one to choose settings on. "timeless" has two tables without time.
"further" is "next" on seven more panels, which are not to tune on. "chronos" and "further_chronos"
add Chronos-2 as a peer, and need `pip install chronos-forecasting`.
"has bound" says whether the fit bounds the next period at the default delta.
If the data come with peers.csv, the best of its recorded runs is a peer too.
"""

import time
import warnings

import numpy as np
import pandas as pd
from common import data_folder, interval, options, remembered, seeds
from panel_peers import PEERS, loss, targets

from skmeta import CertificateWarning, GroupedClassifier, GroupedRegressor

DELTA = ALPHA = 0.1
IN_TIME = ("housing", "tourism", "salaries", "schools", "birds", "corn", "tuna", "headaches")
FURTHER = ("crime", "output", "hepatitis", "flights", "wages", "stations", "hotels")


def read_panel(name, is_validation):
    path = data_folder() / "panels" / f"{name}.csv.gz"
    rows = pd.read_csv(path, keep_default_na=False, na_values=[""])
    if "time" not in rows:
        return rows
    if not pd.api.types.is_numeric_dtype(rows["time"]):
        rows["time"] = pd.to_datetime(rows["time"])
    if is_validation:
        n_scored = (rows["step"] > 0).sum()
        rows = rows[rows["step"] == 0]
        ranks = rows["time"].rank(method="dense").astype(int)
        last = np.sort(ranks)[-min(2 * n_scored, len(rows) // 5)]
        rows = rows.assign(step=np.maximum(0, ranks - last + 1))
    return rows.sort_values(["step", "time"], kind="stable", ignore_index=True)


def next_bound(model, **options):
    """The bound on the loss at the model's horizon, or None if the record has too few periods."""
    try:
        return model.certificate_(about="next_period", horizon=model.horizon, **options)
    except ValueError as refusal:
        if "needs" not in str(refusal):
            raise
        return None


def ours(rows, horizon, seed):
    X, y, step = rows.drop(columns=["y", "step"]), rows["y"], rows["step"].to_numpy()
    truth = targets(rows).to_numpy()
    are_classes = truth.shape[1] > 1
    kind = GroupedClassifier if are_classes else GroupedRegressor
    model = kind("group", order="time" if "time" in X else None, horizon=horizon, random_state=seed)
    is_fitted = step == 0
    if horizon > 1:  # The first scored period must lie that far ahead too.
        step = rows["time"].rank(method="dense").to_numpy(int)
        step = step - step[is_fitted].max() + horizon - 1
    start = time.process_time()
    model.fit(X[step <= 0], y[step <= 0])
    figures = {"seconds": time.process_time() - start}
    if "time" in X:
        figures["periods"] = X["time"][step <= 0].nunique()
        figures["has bound"] = next_bound(model) is not None
    predicted, covered, broken = [], [], []
    for number in np.unique(step[~is_fitted]):
        own = step == number
        if are_classes:
            predicted.append(model.predict_proba(X[own]))
            covered.append((model.predict_set(X[own], ALPHA) * truth[own]).any(1))
            error = np.mean(predicted[-1].argmax(1) != truth[own].argmax(1))
        else:
            predicted.append(model.predict(X[own])[:, None])
            low, high = model.predict_interval(X[own], ALPHA).T
            covered.append((low <= y[own]) & (y[own] <= high))
            error = np.abs(predicted[-1] - truth[own]).mean()
        if "time" in X and (bound := next_bound(model, delta=DELTA)) is not None:
            broken.append(error > bound)
        revealed = step == number - horizon + 1
        model.update(X[revealed], y[revealed])
    predicted, covered = np.concatenate(predicted), np.concatenate(covered)
    fifths = pd.Series(predicted.max(1)).rank(method="first", pct=True).mul(5 - 1e-9).astype(int)
    return figures | {
        "loss": loss(predicted, truth[~is_fitted]),
        "covered": covered.mean(),
        "worst fifth": np.nan if are_classes else pd.Series(covered).groupby(fifths).mean().min(),
        "bounds": len(broken),
        "broken": int(np.sum(broken)),
    }


def peer(rows, name, method, horizon):
    truth = targets(rows).to_numpy()[rows["step"] > 0]
    if horizon > 1:  # As for ours, the periods just before the first scored one are not fitted.
        ranks = rows["time"].rank(method="dense")
        rows = rows.assign(step=ranks > ranks[rows["step"] == 0].max() - horizon + 1)
    start = time.process_time()
    predicted = PEERS[method](rows, name, horizon)[-len(truth) :]
    return {"loss": loss(predicted, truth), "seconds": time.process_time() - start}


def run_part(args, part, names, recorded):
    horizon = 6 if part == "six" else 1
    game = "next" if part in ("further", "chronos", "further_chronos") else part
    lines = []
    for name in names:
        rows = read_panel(name, part == "validation")
        rivals = {}
        has_chronos = "chronos" in part and pd.api.types.is_numeric_dtype(rows["y"])
        for method in list(PEERS)[: 2 + has_chronos] if "time" in rows else ():
            key = f"panel {game} {name} {method}"
            rivals[method] = remembered(args, key, lambda: peer(rows, name, method, horizon))  # noqa: B023
        losses = {method: figures["loss"] for method, figures in rivals.items()}
        if game in ("next", "timeless") and name in recorded.index:
            losses["recorded"] = recorded.loc[name].min()
        for seed in seeds(args):
            key = f"panel {game} {name} skmeta {seed}"
            own = remembered(args, key, lambda: ours(rows, horizon, seed))  # noqa: B023
            seconds = rivals.get("LightGBM", {}).get("seconds", np.nan)
            ratio = own["loss"] / min(losses.values(), default=np.nan)
            lines.append({"panel": name, "seed": seed, "ratio": ratio} | losses | own)
            lines[-1]["LightGBM s"] = seconds
    table = pd.DataFrame(lines)
    means = table.drop(columns="seed").groupby("panel", sort=False).mean()
    print(f"\n{part}\n{means.round(3).to_string()}")
    ratios = np.exp(np.log(table["ratio"]).groupby(table["seed"]).mean())
    print(f"Geometric mean of the ratio to the best peer: {interval(ratios)}")
    if table["bounds"].any():
        print(
            f"Periods that broke their bound: {table['broken'].sum() / table['bounds'].sum():.3f}"
        )
    if part != "timeless":
        print(f"CPU time over LightGBM's: {means['seconds'].sum() / means['LightGBM s'].sum():.1f}")


if __name__ == "__main__":
    parts = ["next", "six", "timeless", "further", "chronos", "further_chronos", "validation"]
    args = options(__doc__, parts, default_parts=parts[:4])
    path = data_folder() / "panels" / "peers.csv"
    recorded = pd.read_csv(path, index_col="name") if path.exists() else pd.DataFrame()
    panels = dict.fromkeys(parts, IN_TIME) | {"further": FURTHER, "further_chronos": FURTHER}
    panels |= {"six": ["housing", "tourism"], "timeless": ["lectures", "chemistry"]}
    with warnings.catch_warnings(action="ignore", category=CertificateWarning):
        for part in args.only[: 1 if args.quick else None]:
            run_part(args, part, ["headaches"] if args.quick else panels[part], recorded)
