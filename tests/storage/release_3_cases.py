"""What users of the third release stored, and the questions that each stored model is asked.

The files in release_3 were written by running this script on that release, commit a710fce. They are
never written again.
"""

import gzip
import json
import warnings
from copy import deepcopy
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import release_2_cases as older
from release_cases import SMALL, search, sequential, table_pipeline, table_tasks
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from toys import blob_tasks, line_pairs, number_pairs, quick

import skmeta
from skmeta import (
    GroupedClassifier,
    GroupedRegressor,
    MetaAdaptClassifier,
    MetaAdaptRegressor,
    Monitor,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
    baselines,
    losses,
)
from skmeta.datasets import make_orders, make_sales

FOLDER = Path(__file__).parent / "release_3"
BRIEF = SMALL | {"max_epochs": 1, "random_state": 0}

BLOBS, NEW_BLOBS = blob_tasks(90), blob_tasks(3, seed=1)
PAIRS, NEW_PAIRS = line_pairs(90), line_pairs(3, seed=1)
NUMBERS, NEW_NUMBERS = number_pairs(90), number_pairs(3, seed=1)
UNEVEN = [(X[: 12 + 2 * (i % 6)], y[: 12 + 2 * (i % 6)]) for i, (X, y) in enumerate(PAIRS)]
SMALL_TASK = blob_tasks(1, queries=60, seed=2)[0]
LARGE_TASK = blob_tasks(1, shots=60, seed=3)[0]


def _orders(n_customers, seed):
    X, returned = make_orders(n_customers, random_state=seed)
    is_early = (X.groupby("customer").cumcount() < 14).to_numpy()
    X = X.assign(customer=[f"{name}-{seed}" for name in X["customer"]])
    return X[is_early].reset_index(drop=True), np.asarray(returned)[is_early]


ORDERS, RETURNED = _orders(44, 0)
NEW_ORDERS, NEW_RETURNED = _orders(4, 1)
PAID = ORDERS["price"].to_numpy() * ~RETURNED
NEW_PAID = NEW_ORDERS["price"].to_numpy() * ~NEW_RETURNED
_SALES, _UNITS = make_sales(26, 34, random_state=0)
_MONTH = _SALES["month"].factorize()[0]
_IS_NEW_SHOP = _SALES["shop"].isin(["shop 25", "shop 26"]).to_numpy()


def sales(first, end, of_new_shops=False):
    rows = (first <= _MONTH) & (end > _MONTH) & (of_new_shops == _IS_NEW_SHOP)
    return _SALES[rows].reset_index(drop=True), _UNITS[rows]


def _pool(novel):
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(60 if novel == "classes" else 4), 8 if novel == "classes" else 90)
    X = (rng.normal(size=(60, 4))[y] + 0.3 * rng.normal(size=(len(y), 4))).astype("float32")
    sizes = {"n_ways": 3, "n_shots": 4, "n_queries": 4}
    return skmeta.sample_tasks(X, y, 40, novel=novel, random_state=0, **sizes)


def _adapted(task, **params):
    estimator = quick(MetaAdaptClassifier, **SMALL | params).fit(BLOBS)
    return estimator.adapt(task.X_support, task.y_support)


def _multilabel():
    indicators = np.eye(3, dtype=int)[SMALL_TASK.y_query] | (SMALL_TASK.X_query[:, :1] > 1.5)
    X = SMALL_TASK.X_query
    classifier = quick(**SMALL).fit(BLOBS).adapt(X[:60], indicators[:60])
    return classifier.calibrate(X[60:], indicators[60:])


def _returns(order="date", estimator=None, **params):
    estimator = estimator or PACBUSMetaClassifier(max_epochs=2)
    model = GroupedClassifier("customer", estimator, order=order, random_state=0, **params)
    return model.fit(ORDERS, RETURNED).update(NEW_ORDERS[:20], NEW_RETURNED[:20])


def _payments(order, **params):
    estimator = PACBUSMetaRegressor(max_epochs=1, **params)
    model = GroupedRegressor("customer", estimator, order=order, random_state=0)
    weights = 1 + np.arange(len(PAID)) % 2
    return model.fit(ORDERS, PAID, weights).update(NEW_ORDERS[:20], NEW_PAID[:20])


def _forecaster(**params):
    model = GroupedRegressor("shop", PACBUSMetaRegressor(max_epochs=2), random_state=0, **params)
    return model.fit(*sales(0, 28)).update(*sales(28, 30)).update(*sales(0, 12, True))


def _with_text():
    words = np.random.default_rng(0).choice(list("abcdefghij"), (len(ORDERS), 4))
    notes = [" ".join(2 * letter for letter in row) for row in words]
    model = GroupedClassifier("customer", PACBUSMetaClassifier(max_epochs=1), random_state=0)
    return model.fit(ORDERS.assign(note=notes), words[:, 0] < "d")


def _behind_a_scaler():
    X = np.column_stack([ORDERS["customer"].factorize()[0], ORDERS["price"].fillna(0)])
    estimator = PACBUSMetaClassifier(base_learner="ridge", max_epochs=1, **SMALL)
    model = GroupedClassifier(0, estimator, random_state=0)
    return make_pipeline(StandardScaler(), model).fit(X, RETURNED)


def of_tasks(new, is_classifier=True):
    """The questions for a task estimator, or for a pipeline or search that ends in one."""
    certificate = skmeta.get_certificate
    first = new[0]
    support = first if isinstance(first, tuple) else (first.X_support, first.y_support)
    questions = {
        "certificate": certificate,
        "strict": lambda m: certificate(m, 0.01, n_candidates=3, elementary=True),
        "bad tasks": lambda m: certificate(m, error_above=0.5),
        "shifted": lambda m: certificate(m).under_shift(kl=0.01),
        "held out": lambda m: skmeta.certify(m, new),
        "score": lambda m: m.score(new),
        "published": lambda m: m.published_bound() if hasattr(m, "published_bound") else None,
    }
    if not is_classifier:
        return questions | {
            "predict": lambda m: m.predict(new),
            "squared": lambda m: certificate(m, loss="squared_error"),
            "tolerance": lambda m: certificate(m, loss=losses.Tolerance(5)),
            "intervals": lambda m: skmeta.predict_interval(m, new, 0.2),
            "sure intervals": lambda m: skmeta.predict_interval(m, new, 0.3, 0.2),
            "answered": lambda m: skmeta.can_answer(m, new, 0.4, 0.2, tolerance=10),
        }
    return questions | {
        "predict": lambda m: m.predict_proba(new),
        "brier": lambda m: certificate(m, loss="brier"),
        "recall": lambda m: certificate(m, loss="1-recall", pos_label=support[1][0]),
        "sets": lambda m: skmeta.predict_set(m, new, 0.2),
        "sets by class": lambda m: skmeta.predict_set(m, new, 0.3, 0.2, by_class=True),
        "sets of another size": lambda m: skmeta.predict_set(
            m, [skmeta.Task(support[0][:5], support[1][:5], support[0])]
        ),
        "answered": lambda m: skmeta.can_answer(m, new, 0.4, 0.2),
        "compared": lambda m: skmeta.compare(m, LogisticRegression(), new),
    }


def of_classifier(X):
    return {
        "predict": lambda m: m.predict_proba(X),
        "certificate": lambda m: m.certificate_(0.1),
        "sets": lambda m: m.predict_set(X, 0.2),
        "sets by class": lambda m: m.predict_set(X, 0.3, 0.2, by_class=True),
        "answered": lambda m: m.can_answer(X, 0.3, 0.2),
    }


def of_adapted(X):
    return of_classifier(X) | {
        "scores": lambda m: m.score_samples(X),
        "known": lambda m: m.is_known(X, 0.2),
    }


def of_regressor(X):
    return {
        "predict": lambda m: m.predict(X),
        "certificate": lambda m: m.certificate_(0.1),
        "intervals": lambda m: m.predict_interval(X, 0.2),
        "answered": lambda m: m.can_answer(X, 0.4, 0.2, tolerance=20),
    }


def of_table(X, y, new, is_classifier):
    """``X`` has rows of fitted ids, with their targets ``y``. ``new`` is a table of others."""
    both = pd.concat([X, new[0]], ignore_index=True)
    questions = of_classifier(both) if is_classifier else of_regressor(both)
    if not is_classifier:
        questions["quantiles"] = lambda m: m.predict_quantiles(both, [0.25, 0.5, 0.8])
    other_loss = "1-auc" if is_classifier else "squared_error"

    def forgotten(model):
        return deepcopy(model).forget(list(X.iloc[:6][model.group].unique()))

    return questions | {
        "each size": lambda m: [m.certificate_(support_size=size) for size in m.support_sizes_],
        "other loss": lambda m: m.certificate_(loss=other_loss),
        "bad ids": lambda m: m.certificate_(error_above=0.5),
        "next period": lambda m: m.certificate_(0.2, about="next_period"),
        "backtest": lambda m: m.backtest(0.2),
        "explained": lambda m: m.explain(both),
        "report": lambda m: m.report(X, y, delta=0.2),
        "held out": lambda m: skmeta.certify(m, m.make_tasks(*new, support_size=3)),
        "updated": lambda m: deepcopy(m).update(X, y).update(*new).explain(both),
        "forgotten": lambda m: forgotten(m).certificate_(loss=other_loss),
        "schema": lambda m: m.schema_,
    }


def of_monitor(*more):
    def state(monitor):
        return [repr(monitor), monitor.level_, monitor.alarm_, monitor.n_tasks_]

    return {
        "state": state,
        "certificate": lambda m: m.certificate_(),
        "state after more": lambda m: state(deepcopy(m).update(*more)),
        "certificate after more": lambda m: deepcopy(m).update(*more).certificate_(),
    }


_LATER = ORDERS[::25].assign(date=ORDERS["date"].max() + pd.Timedelta(days=1))
OF_BLOBS, OF_PAIRS = of_tasks(NEW_BLOBS), of_tasks(NEW_PAIRS)
OF_NUMBERS = of_tasks(NEW_NUMBERS, is_classifier=False)
OF_RETURNS = of_table(_LATER, RETURNED[::25], (NEW_ORDERS, NEW_RETURNED), True)
OF_PAYMENTS = of_table(_LATER, PAID[::25], (NEW_ORDERS, NEW_PAID), False)
OF_SALES = of_table(*sales(30, 33), sales(8, 22, True), False)
_QUERIES = SMALL_TASK.X_query[:9]

# Each name has how the model was made, and what it is asked.
MODELS = {
    "pacbus": (lambda: quick(**SMALL).fit(BLOBS), OF_BLOBS),
    "posterior": (lambda: quick(kl_weight=0.5, **SMALL).fit(UNEVEN), OF_PAIRS),
    "gibbs": (lambda: quick(predictor="gibbs", **SMALL).fit(PAIRS[:16]), OF_PAIRS),
    "stability": (lambda: quick(bound="stability", **SMALL).fit(PAIRS), OF_PAIRS),
    "gaussian_head": (lambda: quick(base_learner="bayes", max_epochs=1).fit(PAIRS), OF_PAIRS),
    "frozen_layers": (lambda: quick(module=sequential()).fit(BLOBS), OF_BLOBS),
    "new_classes": (lambda: quick(**SMALL).fit(_pool("classes")), OF_BLOBS),
    "new_rows": (lambda: quick(**SMALL).fit(_pool("rows")), OF_BLOBS),
    "regressor": (lambda: quick(PACBUSMetaRegressor, **SMALL).fit(NUMBERS), OF_NUMBERS),
    "meta_adapt": (lambda: quick(MetaAdaptClassifier, **SMALL).fit(BLOBS), OF_BLOBS),
    "meta_adapt_regressor": (lambda: quick(MetaAdaptRegressor, **SMALL).fit(NUMBERS), OF_NUMBERS),
    "maml": (lambda: baselines.MAMLClassifier(**BRIEF).fit(BLOBS[:16]), OF_BLOBS),
    "fli": (lambda: baselines.FLIBatchClassifier(**BRIEF).fit(PAIRS[:16]), OF_PAIRS),
    "mlap": (lambda: baselines.MLAPClassifier(**BRIEF).fit(BLOBS[:16]), OF_BLOBS),
    "mr_maml": (lambda: baselines.MRMAMLClassifier(**BRIEF).fit(BLOBS[:16]), OF_BLOBS),
    "prototypical": (lambda: baselines.PrototypicalClassifier(**BRIEF).fit(BLOBS[:16]), OF_BLOBS),
    "variational": (lambda: baselines.VariationalClassifier(**BRIEF).fit(BLOBS[:16]), OF_BLOBS),
    "task_pipeline": (table_pipeline, of_tasks(table_tasks(1)[:3])),
    "search": (search, OF_BLOBS),
    "plain_rows": (
        lambda: quick(**SMALL).fit(SMALL_TASK.X_query, SMALL_TASK.y_query),
        of_classifier(SMALL_TASK.X_support),
    ),
    "plain_numbers": (
        lambda: quick(PACBUSMetaRegressor, **SMALL).fit(*number_pairs(1, rows=120)[0]),
        of_regressor(NEW_NUMBERS[0][0]),
    ),
    "adapted_small": (lambda: _adapted(SMALL_TASK), of_adapted(_QUERIES)),
    "adapted_large": (lambda: _adapted(LARGE_TASK), of_adapted(_QUERIES)),
    "adapted_draw": (lambda: _adapted(SMALL_TASK, task_bound="pac-bayes"), of_adapted(_QUERIES)),
    "adapted_regressor": (
        lambda: (
            quick(MetaAdaptRegressor, **SMALL)
            .fit(NUMBERS)
            .adapt(*(part[:12] for part in NEW_NUMBERS[0]))
        ),
        of_regressor(NEW_NUMBERS[0][0][12:]),
    ),
    "calibrated": (
        lambda: _adapted(SMALL_TASK).calibrate(SMALL_TASK.X_query, SMALL_TASK.y_query),
        of_adapted(_QUERIES),
    ),
    "multilabel": (_multilabel, of_adapted(_QUERIES)),
    "table_forecast_classes": (lambda: _returns(class_weight="balanced"), OF_RETURNS),
    "table_forecast_amounts": (lambda: _forecaster(horizon=2), OF_SALES),
    "table_forecast_numbers": (lambda: _forecaster(target="number").forget("shop 9"), OF_SALES),
    "table_without_order": (lambda: _returns(None, PACBUSMetaClassifier(max_epochs=1)), OF_RETURNS),
    "table_amounts_without_order": (lambda: _payments(None), OF_PAYMENTS),
    "table_posterior": (
        lambda: _payments("date", base_learner="ridge", kl_weight=1.0, **SMALL),
        OF_PAYMENTS,
    ),
    "table_with_text": (_with_text, of_classifier(_LATER.assign(note="aa bb jj"))),
    "table_pipeline": (
        lambda: make_pipeline(FunctionTransformer(), _forecaster()).fit(*sales(0, 28)),
        {"predict": lambda m: m.predict(sales(28, 29)[0]), "certificate": skmeta.get_certificate},
    ),
    "table_behind_a_scaler": (_behind_a_scaler, {"certificate": lambda m: m[-1].certificate_()}),
    "task_monitor": (
        lambda: Monitor(quick(**SMALL).fit(BLOBS)).update(NEW_BLOBS),
        of_monitor(blob_tasks(40, noise=3, seed=4)),
    ),
    "ratio_monitor": (
        lambda: Monitor(quick(**SMALL).fit(PAIRS), loss="1-recall").update(NEW_PAIRS),
        of_monitor(line_pairs(5, seed=4)),
    ),
    "id_monitor": (
        lambda: Monitor(_returns()).update(NEW_ORDERS[20:40], NEW_RETURNED[20:40]),
        of_monitor(NEW_ORDERS[40:], NEW_RETURNED[40:]),
    ),
    "period_monitor": (
        lambda: Monitor(_forecaster(), 0.2).update(*sales(30, 31)),
        of_monitor(*sales(31, 34)),
    ),
    "certificate": (
        lambda: quick(**SMALL).fit(BLOBS).certificate_(loss="brier"),
        {"itself": lambda c: c, "shifted": lambda c: c.under_shift(kl=0.1)},
    ),
}
ONLY_PICKLED = ("certificate",)


def _of_older_table(y, is_classifier):
    new = older.NEW_ORDERS, older.NEW_RETURNED if is_classifier else older.NEW_ORDERS["price"]
    respelled = older.LATER[4:].assign(customer=older.LATER["customer"].str.upper())
    return of_table(older.LATER[4:], np.asarray(y)[::30][4:], new, is_classifier) | {
        "respelled": lambda m: m.explain(respelled),
        "sent again": lambda m: deepcopy(m).update(older.ORDERS[:9], y[:9]).explain(older.LATER),
    }


def _opened(path):
    opener = joblib.load if path.endswith(".joblib") else skmeta.load
    return lambda: opener(FOLDER.parent / path)


# Models of earlier releases, which this one opened and stored anew.
STORED_ANEW = {
    "anew_posterior": (_opened("release_1/pacbus.joblib"), OF_PAIRS),
    "anew_stability": (_opened("release_1/stability.joblib"), OF_PAIRS),
    "anew_adapted": (_opened("release_1/adapted.joblib"), of_adapted(_QUERIES)),
    "anew_stages": (_opened("format_2/stages.safetensors"), OF_PAIRS),
    "anew_calibrated": (_opened("format_2/calibrated.safetensors"), of_adapted(NEW_PAIRS[0][0])),
    "anew_table": (
        _opened("release_2/grouped_classifier.safetensors"),
        _of_older_table(older.RETURNED, True),
    ),
    "anew_table_stages": (
        _opened("release_2/grouped_stages.safetensors"),
        _of_older_table(older.RETURNED, True),
    ),
    "anew_table_without_order": (
        _opened("release_2/grouped_regressor_without_order.safetensors"),
        _of_older_table(older.KEPT, False),
    ),
    "anew_monitor": (_opened("release_2/task_monitor.safetensors"), of_monitor(BLOBS[20:25])),
}
MODELS |= STORED_ANEW


def as_json(value):
    if isinstance(value, skmeta.Certificate):
        return value.to_dict() | {"text": str(value)}
    if isinstance(value, pd.DataFrame):
        return {name: as_json(value[name].to_numpy()) for name in value}
    if isinstance(value, np.ndarray) and value.dtype.kind == "M":
        return value.astype("M8[s]").astype(str).tolist()
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [as_json(part) for part in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def answers(model, questions):
    """Ask each question, and give the answer or the refusal with any warnings of its own."""
    found = {}
    for name, ask in questions.items():
        with warnings.catch_warnings(record=True, action="ignore") as caught:
            warnings.simplefilter("always", skmeta.CertificateWarning)
            try:
                found[name] = {"answer": as_json(ask(model))}
            except ValueError as refusal:
                found[name] = {"refusal": str(refusal)}
        found[name]["warnings"] = sorted({str(warning.message) for warning in caught})
    return found


def write():
    FOLDER.mkdir()
    expected = {}
    for name, (make, questions) in MODELS.items():
        model = make()
        joblib.dump(model, FOLDER / f"{name}.joblib", compress=9)
        if name not in ONLY_PICKLED:
            skmeta.save(model, FOLDER / f"{name}.safetensors")
        expected[name] = answers(model, questions)
    (FOLDER / "expected.json.gz").write_bytes(gzip.compress(json.dumps(expected).encode()))


if __name__ == "__main__":
    write()
