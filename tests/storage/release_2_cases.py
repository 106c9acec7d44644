"""What users of the second release stored, and how to ask each model for its answers.

The files in release_2 were written by running this script on that release, commit 3dff500. They are
never written again.
"""

import json
import warnings
from pathlib import Path

import joblib
import numpy as np
from release_cases import BLOBS, NEW_BLOBS, SMALL
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from toys import number_pairs, quick

import skmeta
from skmeta import (
    GroupedClassifier,
    GroupedRegressor,
    MetaAdaptClassifier,
    MetaAdaptRegressor,
    PACBUSMetaRegressor,
)
from skmeta.datasets import make_orders

FOLDER = Path(__file__).parent / "release_2"
FIRST = NEW_BLOBS[0]
NUMBERS = number_pairs(12)
NEW_NUMBERS = number_pairs(2, seed=1)
BAYES = {"base_learner": "bayes", "kl_weight": np.inf, "max_epochs": 1, "batch_size": 4}


def orders(n_customers, seed):
    """With ids in the spellings that this release folded, and booleans as text."""
    X, returned = make_orders(n_customers, random_state=seed)
    numbers = X["customer"].factorize()[0] + 100 * seed
    names = [f"{number:04d}" if number % 2 else f"Ann Lee {number}" for number in numbers]
    return X.assign(customer=names, is_gift=np.where(X["is_gift"], "true", "false")), returned


ORDERS, RETURNED = orders(24, 0)
NEW_ORDERS, NEW_RETURNED = orders(4, 1)
KEPT = ORDERS["price"] * ~RETURNED
LATER = ORDERS[::30].assign(date=ORDERS["date"][::30] + np.timedelta64(400, "D"))
LATER.loc[LATER.index[:4], "customer"] = NEW_ORDERS["customer"].unique()


def classifier(order="date", **settings):
    model = GroupedClassifier("customer", quick(**BAYES | settings), order=order, random_state=0)
    return model.fit(ORDERS, RETURNED).update(NEW_ORDERS[:40], NEW_RETURNED[:40])


def regressor(order):
    estimator = quick(PACBUSMetaRegressor, **BAYES)
    return GroupedRegressor("customer", estimator, order=order, random_state=0).fit(ORDERS, KEPT)


def grouped_pipeline():
    model = GroupedClassifier("customer", quick(**BAYES), order="date", random_state=0)
    return make_pipeline(FunctionTransformer(), model).fit(ORDERS, RETURNED)


# Each name has how the model was made, and what it is asked about.
MODELS = {
    "pacbus_classifier": (lambda: quick(**SMALL).fit(BLOBS), NEW_BLOBS),
    "pacbus_regressor": (lambda: quick(PACBUSMetaRegressor, **SMALL).fit(NUMBERS), NEW_NUMBERS),
    "meta_adapt_classifier": (lambda: quick(MetaAdaptClassifier, **SMALL).fit(BLOBS), NEW_BLOBS),
    "meta_adapt_regressor": (lambda: quick(MetaAdaptRegressor, **SMALL).fit(NUMBERS), NEW_NUMBERS),
    "few_shot_classifier": (
        lambda: (
            quick(MetaAdaptClassifier, **SMALL).fit(BLOBS).adapt(FIRST.X_support, FIRST.y_support)
        ),
        FIRST.X_query,
    ),
    "grouped_classifier": (classifier, LATER),
    "grouped_classifier_without_order": (lambda: classifier(None), ORDERS[::30]),
    "grouped_stages": (lambda: classifier(stages=2), LATER),
    "grouped_regressor": (lambda: regressor("date"), LATER),
    "grouped_regressor_without_order": (lambda: regressor(None), ORDERS[::30]),
    "grouped_pipeline": (grouped_pipeline, LATER),
    "task_pipeline": (
        lambda: skmeta.make_task_pipeline(StandardScaler(), quick(**SMALL)).fit(BLOBS),
        NEW_BLOBS,
    ),
    "task_monitor": (lambda: skmeta.Monitor(quick(**SMALL).fit(BLOBS)).update(NEW_BLOBS), None),
    "grouped_monitor": (
        lambda: skmeta.Monitor(classifier()).update(NEW_ORDERS[40:], NEW_RETURNED[40:]),
        None,
    ),
}


def answers(model, X):
    found = []
    if X is not None:
        predict = model.predict_proba if hasattr(model, "predict_proba") else model.predict
        found = [np.ravel(part) for part in predict(X)]
    with warnings.catch_warnings(action="ignore", category=skmeta.CertificateWarning):
        is_direct = hasattr(model, "certificate_")
        certificate = model.certificate_() if is_direct else skmeta.get_certificate(model)
    return np.concatenate([*found, [certificate, certificate.empirical, certificate.n]]).tolist()


def write():
    FOLDER.mkdir()
    expected = {}
    for name, (make, X) in MODELS.items():
        model = make()
        skmeta.save(model, FOLDER / f"{name}.safetensors")
        joblib.dump(model, FOLDER / f"{name}.joblib", compress=9)
        expected[name] = answers(model, X)
    (FOLDER / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write()
