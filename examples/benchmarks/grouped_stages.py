"""stages=4 beside the plain split, on the first fold of the tables of grouped_tables.py."""

import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from common import data_folder, options, remembered, seeds
from grouped_peers import features
from grouped_tables import read_table

from skmeta import (
    CertificateWarning,
    GroupedClassifier,
    GroupedRegressor,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
)


def run(name, entry, stages, seed, quick):
    rows = read_table(name, entry, in_time=False)
    X = features(rows).assign(group=rows["group"])
    is_test = rows["fold"] == 0
    is_classes = entry["kind"] == "classification"
    estimator = (PACBUSMetaClassifier if is_classes else PACBUSMetaRegressor)(
        base_learner="bayes",
        kl_weight=np.inf,
        max_queries=16,
        max_epochs=1 if quick else "auto",
        stages=stages,
    )
    kind = GroupedClassifier if is_classes else GroupedRegressor
    model = kind("group", estimator, support_size=int(entry["k"]), random_state=seed)
    start = time.process_time()
    model.fit(X[~is_test], rows["y"][~is_test])
    seconds = time.process_time() - start
    with warnings.catch_warnings(record=True, category=CertificateWarning, action="always") as seen:
        certificate = model.certificate_()
    queries = is_test & ~rows["is_support"]
    model.update(X[is_test & rows["is_support"]], rows["y"][is_test & rows["is_support"]])
    report = model.report(X[queries], rows["y"][queries])
    return {
        "ids": rows["group"][~is_test].nunique(),
        "test loss": report["loss"].mean(),
        "certificate": certificate,
        "warnings": len(seen),
        "seconds": seconds,
    }


if __name__ == "__main__":
    args = options(__doc__, n_seeds=1)
    index = pd.read_csv(data_folder() / "tables" / "index.csv", index_col="name")
    index = index.loc[["catsup"]] if args.quick else index.sort_values("rows")
    for name, entry in index.iterrows():
        for stages in (1, 4):
            runs = [
                remembered(
                    args,
                    f"stages {name} {stages} {seed}",
                    partial(run, name, entry, stages, seed, args.quick),
                )
                for seed in seeds(args)
            ]
            means = pd.DataFrame(runs).mean()
            figures = "; ".join(f"{key} {value:.4g}" for key, value in means.items())
            print(f"{name}, stages={stages}: {figures}", flush=True)
