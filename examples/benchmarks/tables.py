"""Two small real tables: 10 support rows per person, in five folds over people."""

import numpy as np
import pandas as pd
from common import data_folder, options, per_task_accuracy, report
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from skmeta import MetaAdaptClassifier, PACBUSMetaClassifier, TaskKFold, tasks_from_groups

COLUMNS = {
    "verbagg": ["Anger", "Gender", "btype", "situ", "mode"],
    "train_choice": ["d_price", "d_time", "d_change", "d_comfort"],
}


def pooled_accuracy(train, test):
    X = np.vstack([X for task in train for X in (task.X_support, task.X_query)])
    y = np.hstack([y for task in train for y in (task.y_support, task.y_query)])
    scaler = StandardScaler().fit(X)
    model = LogisticRegression().fit(scaler.transform(X), y)
    return np.mean([model.score(scaler.transform(task.X_query), task.y_query) for task in test])


def run(seed, quick, name):
    table = pd.read_csv(data_folder() / f"{name}.csv")
    table = table[table.groupby("id")["y"].transform("size") >= 12]
    X = pd.get_dummies(table[COLUMNS[name]]).to_numpy(float)
    tasks = tasks_from_groups(X, table["y"], table["id"], support_size=10, random_state=seed)
    folds = []
    for inside, outside in TaskKFold(2 if quick else 5, shuffle=True, random_state=seed).split(
        tasks
    ):
        train, test = [tasks[i] for i in inside], [tasks[i] for i in outside]
        fold = {}
        for label, kind in {
            "PACBUS": PACBUSMetaClassifier,
            "MetaAdapt": MetaAdaptClassifier,
        }.items():
            estimator = kind(random_state=seed, max_epochs=1 if quick else "auto").fit(train)
            fold[f"{label} accuracy"] = estimator.score(test)
            fold[f"{label} certificate"] = estimator.certificate_()
        fold["pooled"] = pooled_accuracy(train, test)
        fold["per person"] = per_task_accuracy(LogisticRegression(max_iter=1000), test)
        folds.append(fold)
    return {key: np.mean([fold[key] for fold in folds]) for key in folds[0]}


if __name__ == "__main__":
    args = options(__doc__, list(COLUMNS))
    for name in args.only:
        report(args, name, run, args.quick, name)
