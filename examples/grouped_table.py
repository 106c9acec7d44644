"""From a CSV with one row per order to a certified, saved model of each customer's returns."""

import tempfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from skmeta import (
    FewShotClassifier,
    PACBUSMetaClassifier,
    get_certificate,
    make_task_pipeline,
    tasks_from_groups,
)


def write_made_up_orders(path, n_customers=200):
    rng = np.random.default_rng(0)
    customer = np.repeat(np.arange(n_customers), rng.integers(15, 40, n_customers))
    price, channel = (
        rng.lognormal(3, 0.5, len(customer)),
        rng.choice(["web", "app", "shop"], len(customer)),
    )
    habit = rng.normal(0, 2, n_customers)[customer]
    odds = habit + 3 * (np.log(price) - 3) - 2 * (channel == "shop")
    returned = np.where(odds + rng.logistic(size=len(odds)) > 0, "returned", "kept")
    price[rng.random(len(price)) < 0.03] = np.nan
    orders = pd.DataFrame(
        {"customer": customer, "price": price, "channel": channel, "outcome": returned}
    )
    orders.to_csv(path, index=False)


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    write_made_up_orders(folder / "orders.csv")

    orders = pd.read_csv(folder / "orders.csv")
    X, y = orders[["price", "channel"]], orders["outcome"]
    tasks = tasks_from_groups(X, y, orders["customer"], support_size=10, random_state=0)
    pipeline = make_task_pipeline(
        make_column_transformer((SimpleImputer(), ["price"]), (OneHotEncoder(), ["channel"])),
        PACBUSMetaClassifier(max_epochs=40, random_state=0),
    ).fit(tasks[:160])
    print(f"Accuracy on 40 new customers: {pipeline.score(tasks[160:]):.1%}")
    print(get_certificate(pipeline, 0.05))
    joblib.dump(pipeline, folder / "model.joblib")

    newcomer = tasks[-1]
    classifier = FewShotClassifier(joblib.load(folder / "model.joblib"))
    classifier.fit(newcomer.X_support, newcomer.y_support)
    print(newcomer.X_query.assign(predicted=classifier.predict(newcomer.X_query)).head(3))
