"""Models that only format 2 can hold, and how to ask each for its answers.

The files in format_2 were written by running this script. They are never written again.
"""

import json
import warnings
from pathlib import Path

import joblib
import numpy as np
from release_cases import BLOBS, NEW_BLOBS, SMALL, search, table_pipeline, table_tasks
from toys import line_pairs, number_pairs, quick

import skmeta
from skmeta import MetaAdaptClassifier, MetaAdaptRegressor, PACBUSMetaRegressor
from skmeta.datasets import make_orders

FOLDER = Path(__file__).parent / "format_2"
ORDERS, RETURNED = make_orders(16, random_state=0)
NUMBERS = number_pairs(12)
NEW_NUMBERS = number_pairs(2, seed=1)
NEW_PAIRS = line_pairs(2, seed=1)
BAYES = {"base_learner": "bayes", "max_epochs": 1, "batch_size": 4}


def grouped(kind, estimator, y):
    return kind("customer", estimator, order="date", random_state=0).fit(ORDERS, y)


def calibrated():
    estimator = quick(MetaAdaptClassifier, task_bound="calibrated", support_size=10, **SMALL)
    X, y = NEW_PAIRS[0]
    return estimator.fit(line_pairs(80)).adapt(X[:10], y[:10])


# Each name has how the model was made, and what it is asked about.
MODELS = {
    "grouped_classifier": (
        lambda: grouped(skmeta.GroupedClassifier, quick(**BAYES), RETURNED),
        ORDERS[::40],
    ),
    "grouped_regressor": (
        lambda: grouped(
            skmeta.GroupedRegressor,
            quick(PACBUSMetaRegressor, **BAYES),
            ORDERS["price"] * ~RETURNED,
        ),
        ORDERS[::40],
    ),
    "regressor": (lambda: quick(PACBUSMetaRegressor, **SMALL).fit(NUMBERS), NEW_NUMBERS),
    "adapted_regressor": (
        lambda: quick(MetaAdaptRegressor, **SMALL).fit(NUMBERS).adapt(*NEW_NUMBERS[0]),
        NEW_NUMBERS[1][0],
    ),
    "family": (lambda: quick(MetaAdaptClassifier, **SMALL).fit(BLOBS), NEW_BLOBS),
    "calibrated": (calibrated, NEW_PAIRS[1][0]),
    "stages": (lambda: quick(stages=3, **SMALL).fit(line_pairs(16)), NEW_PAIRS),
    "table_pipeline": (table_pipeline, table_tasks(1)[:2]),
    "search": (search, NEW_BLOBS),
    "monitor": (
        lambda: skmeta.Monitor(quick(**SMALL).fit(BLOBS)).update(NEW_BLOBS),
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
