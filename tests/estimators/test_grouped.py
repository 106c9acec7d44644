"""A flat table in, a flat table out."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from toys import assert_same, quick

import skmeta
from skmeta import (
    GroupedClassifier,
    GroupedRegressor,
    MetaAdaptClassifier,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
)
from skmeta.data import encoding as table_encoding
from skmeta.datasets import make_orders
from skmeta.fitting import ensemble
from skmeta.tables import history
from skmeta.tables.fit import certified_ids

ORDERS, RETURNED = make_orders(40, random_state=0)
NEW, NEW_RETURNED = make_orders(12, random_state=1)
SPENT = np.log(ORDERS["price"]) + 2 * RETURNED


def brief(kind=PACBUSMetaClassifier, **params):
    return kind(
        **{"base_learner": "bayes", "max_epochs": 1, "max_queries": 8, "batch_size": 8} | params
    )


def classifier(group="customer", estimator=None, **params):
    return GroupedClassifier(group, estimator or brief(), **{"random_state": 0} | params)


@pytest.fixture(scope="module", autouse=True)
def short_epochs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ensemble, "STEPS_PER_EPOCH", 4)
        patch.setattr(ensemble, "_VALIDATION_TASKS", 8)
        yield


@pytest.fixture(scope="module")
def original():
    return classifier(order="date").fit(ORDERS, RETURNED)


@pytest.fixture
def model(original):
    return pickle.loads(pickle.dumps(original))


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [
        GroupedClassifier(0, brief(lr=0.1, max_epochs=2), random_state=0),
        GroupedRegressor(0, brief(PACBUSMetaRegressor, lr=0.1, max_epochs=2), random_state=0),
    ],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "Repeated rows are sampled otherwise."
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_a_row_depends_on_its_ids_labelled_rows_and_on_nothing_else_in_the_call(model):
    rows = pd.concat([ORDERS[-5:], NEW[-5:]]).sample(frac=1, random_state=0)
    together = model.predict_proba(rows)
    assert_same([model.predict_proba(rows[i : i + 1])[0] for i in range(10)], together, 1e-9)
    assert list(model.predict(rows)) == list(model.classes_[together.argmax(1)])
    target = NEW["customer"].iloc[-1]
    model.update(NEW[NEW["customer"] == target], NEW_RETURNED[NEW["customer"] == target])
    has_moved = np.abs(model.predict_proba(rows) - together).max(1) > 1e-9
    assert list(has_moved) == list(rows["customer"] == target)


def test_updates_in_any_order_give_the_same_model_and_forget_undoes_them(model, original):
    twin = pickle.loads(pickle.dumps(model))
    model.update(NEW, NEW_RETURNED)
    twin.update(NEW[100:], NEW_RETURNED[100:]).update(NEW[:100][::-1], NEW_RETURNED[:100][::-1])
    assert_same(twin.predict_proba(NEW), model.predict_proba(NEW))
    assert model.certificate_() == original.certificate_()
    assert model.score(NEW, NEW_RETURNED) > original.score(NEW, NEW_RETURNED)
    model.forget(" " + NEW["customer"]).forget("nobody")
    assert_same(model.predict_proba(NEW), original.predict_proba(NEW))


@pytest.mark.parametrize(
    "estimator",
    [None, brief(), brief(kl_weight=1.0), quick(base_learner="gd"), quick(MetaAdaptClassifier)],
    ids=["forecaster", "bayes", "posterior", "gd", "meta-adapt"],
)
def test_each_certificate_measures_what_update_and_predict_do(estimator):
    orders = ORDERS.assign(date=np.arange(len(ORDERS)))
    model = GroupedClassifier("customer", estimator, order="date", random_state=0)
    model.fit(orders, RETURNED)
    assert model.support_sizes_[:4] == [0, 1, 3, 10] and model.support_size_ == 10
    place = orders.groupby("customer").cumcount()
    scored = orders["customer"].isin(held_ids(0)) & place.between(3, 9)
    certificate = model.certificate_(support_size=3)
    # Forgotten, the certified ids are new ones again.
    model.forget(orders["customer"]).update(orders, np.where(place < 3, RETURNED, None))
    without_more_labels = 1 - model.score(orders[scored], RETURNED[scored])
    row_by_row = 1 - model.update(orders, RETURNED).score(orders[scored], RETURNED[scored])
    assert certificate.n == 20
    assert certificate.empirical == pytest.approx(max(without_more_labels, row_by_row))
    assert "a new customer with 3 to 9 earlier labelled rows" in str(certificate)
    with pytest.raises(ValueError, match=r"one of \[0, 1, 3, 10"):
        model.certificate_(support_size=4)


def held_ids(seed):
    return np.unique(ORDERS["customer"])[certified_ids("auto", 40, seed)]


def test_nothing_is_learned_from_the_certified_ids(original):
    held = held_ids(0)
    is_held = ORDERS["customer"].isin(held)
    spoiled = ORDERS.assign(
        price=ORDERS["price"].mask(is_held, 7 * ORDERS["price"]),
        category=ORDERS["category"].mask(is_held, "other"),
    )
    twin = clone(original).fit(spoiled, RETURNED ^ is_held)
    assert_same(twin.predict_proba(NEW), original.predict_proba(NEW))
    assert twin.certificate_() != original.certificate_()


def test_certify_takes_its_tasks_and_refuses_ids_of_the_fit(model):
    tasks = model.make_tasks(NEW, NEW_RETURNED, support_size=5)
    assert all(task.X_support["date"].max() <= task.X_query["date"].min() for task in tasks)
    certificate = skmeta.certify(model, tasks)
    for task in tasks:
        model.update(task.X_support, task.y_support)
    errors = [1 - model.score(task.X_query, task.y_query) for task in tasks]
    assert certificate.empirical == pytest.approx(np.mean(errors))
    assert skmeta.certify(model, tasks) == certificate
    respelled = ORDERS.assign(customer=" " + ORDERS["customer"])
    with pytest.raises(ValueError, match="not held out"):
        skmeta.certify(model, model.make_tasks(respelled, RETURNED))


LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.from_pandas, "pyarrow": pa.Table.from_pandas}


@settings(max_examples=4)
@given(st.sampled_from(list(LIBRARIES)), st.integers(0, 99), st.permutations(list(ORDERS.columns)))
def test_the_library_and_the_order_of_rows_and_columns_change_nothing(
    original, library, seed, columns
):
    convert = LIBRARIES[library]
    order = np.random.default_rng(seed).permutation(len(ORDERS))
    table = convert(ORDERS.iloc[order][columns].reset_index(drop=True))
    twin = clone(original).fit(table, RETURNED[order])
    assert twin.certificate_() == original.certificate_()
    assert_same(twin.predict_proba(convert(ORDERS[:50])), original.predict_proba(ORDERS[:50]))
    assert type(twin.report(convert(NEW), NEW_RETURNED)) is type(table)


def test_a_table_read_back_from_a_csv_file_gives_the_same_model(original, tmp_path):
    ORDERS.to_csv(tmp_path / "orders.csv", index=False)
    for types in (None, {"price": str}):
        twin = clone(original).fit(pd.read_csv(tmp_path / "orders.csv", dtype=types), RETURNED)
        assert_same(twin.predict_proba(NEW), original.predict_proba(NEW), atol=1e-6)


def test_rows_without_a_target_are_left_out(original):
    y = pd.Series([*RETURNED, *[None] * len(NEW)], dtype="boolean")
    twin = clone(original).fit(pd.concat([ORDERS, NEW]), y)
    assert_same(twin.predict_proba(NEW), original.predict_proba(NEW))


def test_gaps_and_levels_never_seen_get_an_answer(original):
    rows = NEW[:3].assign(category=["kites", None, ""], price=[np.nan, 1e300, 5.0], is_gift=None)
    assert_same(original.predict_proba(rows).sum(1), np.ones(3), atol=1e-9)


def test_a_column_of_many_levels_is_learned_and_one_of_unique_codes_does_no_harm():
    rng = np.random.default_rng(0)
    shop = rng.integers(80, size=3000)
    table = pd.DataFrame({"id": np.arange(3000) % 100, "shop": [f"s{i}" for i in shop]})
    table["receipt"] = [f"r{i}" for i in range(3000)]
    y = rng.normal(size=80)[shop] + 0.1 * rng.normal(size=3000)
    estimator = brief(PACBUSMetaRegressor, max_epochs=20, lr=0.05)
    is_new = table["id"] >= 80
    model = GroupedRegressor("id", estimator, random_state=0).fit(table[~is_new], y[~is_new])
    assert model.score(table[is_new], y[is_new]) > 0.9


def test_class_weights_tilt_the_probabilities_and_the_certificate_follows(original):
    weighted = clone(original).set_params(class_weight={True: 9}).fit(ORDERS, RETURNED)
    tilted = original.predict_proba(NEW) * [1, 9]
    assert_same(weighted.predict_proba(NEW), tilted / tilted.sum(1, keepdims=True), atol=1e-9)
    assert weighted.certificate_().empirical > original.certificate_().empirical


def test_the_report_has_a_row_for_each_id_with_the_worst_first(model):
    model.update(NEW[:40], NEW_RETURNED[:40])
    later = NEW[40:].assign(wrong=model.predict(NEW[40:]) != NEW_RETURNED[40:])
    report = model.report(NEW[40:], NEW_RETURNED[40:]).set_index("customer")
    by_id = later.groupby("customer")["wrong"].agg(["size", "mean"]).loc[report.index]
    assert_same(report[["scored_rows", "loss"]].to_numpy(), by_id.to_numpy(), atol=1e-12)
    labelled = NEW["customer"][:40].value_counts().reindex(report.index, fill_value=0)
    assert list(report["labelled_rows"]) == list(labelled)
    assert report["loss"].is_monotonic_decreasing


def test_models_come_back_whole_from_a_file(tmp_path):
    table = ORDERS.assign(shop=np.arange(len(ORDERS)) % 2)
    regressor = GroupedRegressor(["customer", "shop"], brief(PACBUSMetaRegressor)).fit(table, SPENT)
    labels = np.array(["kept", "returned"])[RETURNED.astype(int)]
    weighted = classifier(class_weight={"kept": 2}).fit(table, labels)
    for model, y in ((regressor, SPENT), (weighted, labels)):
        skmeta.save(model, tmp_path / "model")
        loaded = skmeta.load(tmp_path / "model")
        assert repr(loaded) == repr(model)
        for size in model.support_sizes_:
            found, expected = (m.certificate_(support_size=size) for m in (loaded, model))
            assert found.to_dict() == expected.to_dict()
        answers = [m.update(table[:9], y[:9]).predict(table) for m in (loaded, model)]
        assert list(answers[0]) == list(answers[1])


def test_it_works_in_stock_pipelines_searches_and_cross_validation():
    pipeline = make_pipeline(FunctionTransformer(lambda X: X.drop(columns="date")), classifier())
    grid = {"groupedclassifier__estimator__lr": [0.003, 0.03]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(ORDERS, RETURNED)
    assert skmeta.get_certificate(search).n_candidates == 2
    folds = {"cv": GroupKFold(2), "groups": ORDERS["customer"], "method": "predict_proba"}
    assert cross_val_predict(classifier(), ORDERS, RETURNED, **folds).shape == (len(ORDERS), 2)
    scaler = make_column_transformer(
        (StandardScaler(), ["price"]), remainder="passthrough", verbose_feature_names_out=False
    )
    leaky = make_pipeline(scaler.set_output(transform="pandas"), classifier()).fit(ORDERS, RETURNED)
    with pytest.raises(ValueError, match="learned from the certified data"):
        skmeta.get_certificate(leaky)
    with pytest.raises(ValueError, match="cannot pass through the steps"):
        skmeta.certify(leaky, leaky[-1].make_tasks(NEW, NEW_RETURNED))


def test_claims_that_would_be_about_another_predictor_are_refused():
    y = RETURNED.astype(int)
    model = classifier(estimator=brief(predictor="gibbs")).fit(ORDERS, y)
    with pytest.raises(ValueError, match="share a draw"):
        model.certificate_(support_size=0)


def test_real_tables_whose_rows_repeat_by_nature_raise_no_doubt(data_folder):
    for name in ("catsup", "verbagg"):
        table = pd.read_csv(data_folder / "tables" / f"{name}.csv.gz").drop(
            columns=["fold", "rank"]
        )
        y = table.pop("y")
        model = classifier("group", brief(max_epochs=0)).fit(table, y)
        assert not any("rows" in text for text in model.certificate_().warnings)


BAD_FITS = {
    "Did you mean 'customer'": ({"group": "Custmer"}, ORDERS, RETURNED),
    "call reset_index": ({}, ORDERS.set_index("customer"), RETURNED),
    "add it to X as a column": ({"group": ORDERS["customer"]}, ORDERS, RETURNED),
    "Row 3 has no": ({}, ORDERS.assign(customer=ORDERS["customer"].drop(3)), RETURNED),
    "'price' holds infinity in row 0": ({}, ORDERS.assign(price=np.inf), RETURNED),
    "'price' holds numbers, but also": (
        {},
        ORDERS.assign(price=ORDERS["price"].map("{:.2f} €".format)),
        RETURNED,
    ),
    "gap in 'delivery_days'": ({"order": "delivery_days"}, ORDERS, RETURNED),
    "Lower support_size": ({"support_size": 50}, ORDERS, RETURNED),
    "support_size must be": ({"support_size": 0.5}, ORDERS, RETURNED),
    "use a regressor": ({}, ORDERS, SPENT),
    "the limit is 200": ({}, ORDERS, np.arange(len(ORDERS))),
    "entries for": ({}, ORDERS, RETURNED[1:]),
    "Every target in y is missing": ({}, ORDERS, np.full(len(ORDERS), np.nan)),
    "class_weight names": ({"class_weight": {"yes": 2}}, ORDERS, RETURNED),
    "estimator must be": ({"estimator": PACBUSMetaRegressor()}, ORDERS, RETURNED),
}


@pytest.mark.parametrize("message", BAD_FITS)
def test_a_bad_fit_names_the_cause_and_leaves_the_model_whole(message, model, original):
    params, X, y = BAD_FITS[message]
    with pytest.raises(ValueError, match=message):
        model.set_params(**params).fit(X, y)
    assert_same(model.predict_proba(ORDERS[:9]), original.predict_proba(ORDERS[:9]))


def test_a_bad_update_names_the_cause_and_adds_nothing(model, original):
    for message, X, y in (
        (r"\['price'\] are missing", NEW.drop(columns="price"), NEW_RETURNED),
        (r"\['coupon'\] are new", NEW.assign(coupon=1), NEW_RETURNED),
        (r"labels \[2\] are not among", NEW, np.append(NEW_RETURNED[:-1], 2)),
        ("infinity", NEW.assign(price=[*NEW["price"][:-1], -np.inf]), NEW_RETURNED),
    ):
        with pytest.raises(ValueError, match=message):
            model.update(X, y)
    assert_same(model.predict_proba(NEW), original.predict_proba(NEW))
    with pytest.raises(NotFittedError):
        classifier().update(NEW, NEW_RETURNED)


def test_one_id_gets_answers_but_no_certificate_and_a_constant_target_is_predicted():
    model = classifier().fit(ORDERS.assign(customer="only"), RETURNED)
    assert model.predict_proba(NEW).shape == (len(NEW), 2)
    with pytest.raises(ValueError, match="one group"):
        model.certificate_()
    assert set(classifier().fit(ORDERS, ["kept"] * len(ORDERS)).predict(NEW)) == {"kept"}
    regressor = GroupedRegressor("customer", brief(PACBUSMetaRegressor), random_state=0)
    assert regressor.fit(ORDERS, [3.5] * len(ORDERS)).predict(NEW) == pytest.approx(3.5, abs=1e-6)


def test_limits(model, monkeypatch):
    monkeypatch.setattr(history, "MAX_ROWS_PER_ID", 20)
    one = NEW.assign(customer="busy", date=NEW["date"][0] + pd.to_timedelta(NEW.index, "D"))
    with pytest.warns(UserWarning, match="more than 20 labelled rows. Each keeps its latest"):
        whole = model.update(one, NEW_RETURNED).predict_proba(one[-3:])
    latest = model.forget("busy").update(one[-20:], NEW_RETURNED[-20:]).predict_proba(one[-3:])
    assert_same(whole, latest)
    monkeypatch.setattr(table_encoding, "MAX_VALUES", 100)
    with pytest.raises(ValueError, match="limit of 100 values"):
        model.predict(NEW)
