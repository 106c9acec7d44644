"""A table's claims are about the rows that users predict, and say what they leave out."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from toy_tables import classifier, regressor, walks

import skmeta
from skmeta.tables.fit import certified_ids

pytestmark = pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")


def table(n_ids, seed=0, n_rows=10, slope=4.0, offset=0.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n_ids * n_rows)
    X = pd.DataFrame({"id": 10**6 * seed + np.arange(len(x)) // n_rows, "x": x})
    return X, (rng.logistic(size=len(x)) < slope * x + offset).astype(int)


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "benchmarks")
    return pytest.importorskip("coverage_tables")


@pytest.mark.parametrize(
    ("world", "broken"),
    [
        ("hard start", "broken: 3 labels for none"),
        ("ending event", "broken: plain sets, by class"),
        ("tied dates", None),
    ],
)
def test_claims_hold_row_by_row_where_a_broken_variant_fails(study, world, broken):
    failed = study.new_ids(world, seed=0, n_new=500)
    assert failed["certificate"] <= 0.25 and failed["can_answer"] <= 0.25  # Of four sizes, one.
    assert 0.02 < failed["sets"] < 0.13 and failed["sets by class"] < 0.15
    assert failed["report"] < 0.1
    assert broken is None or failed[broken] > 0.3


def test_tracked_claims_hold_under_drift_where_fixed_ones_fail(study):
    failed = study.known_ids("growing noise", seed=0)
    assert failed["intervals"] < 0.13 and failed["largest fifth"] < 0.17
    assert failed["next period"] <= 0.2 < failed["broken: rows as samples"]
    assert failed["broken: one width, largest fifth"] > 0.3


def test_a_sentence_names_its_rows_and_what_it_leaves_out():
    X, y, _ = walks(40, 8)
    model = regressor(["site", "id"], epochs=1).fit(X.assign(site=np.arange(320) // 80), y)
    sentence = str(model.certificate_(support_size=1))
    assert "a new combination of site and id with 1 to 2 earlier labelled rows" in sentence
    assert "on dates like the table's" in sentence and len(sentence.split()) < 45
    assert "neither the ids of the fitted table" in model.certificate_().remarks[0]
    assert re.search(r"is at most [\d.]+\.$", sentence, re.MULTILINE)  # In the target's units.


def test_a_constant_model_is_not_praised_for_its_balanced_error():
    X, y = table(200, slope=0, offset=-3.5)
    certificate = classifier(epochs=1).fit(X, y).certificate_(loss="balanced_error")
    assert certificate > 0.48 or "no better than" in str(certificate)


def test_an_estimate_of_recall_is_a_lower_limit():
    X, y = table(60)
    estimate = skmeta.cross_val_estimate(classifier(epochs=1), X, y, loss="1-recall", cv=2)
    least = float(re.search(r"recall .* at least ([\d.]+)%", str(estimate))[1])
    assert least == pytest.approx(100 * (1 - estimate.upper), abs=0.11) and 60 < least < 90


def test_a_class_of_one_id_is_predicted_for_that_id_even_if_it_certifies():
    X, y = table(20, n_rows=20)
    certified = certified_ids("auto", 20, 0)
    lone = sorted(range(20), key=str)[certified.argmax()]
    with pytest.warns(UserWarning, match="never be predicted for a new id"):
        model = classifier(epochs=2).fit(X, np.where(X["id"] == lone, 2, y))
    assert model.predict_proba(X[X["id"] == lone])[:, 2].mean() > 0.5


def test_compare_refuses_a_baseline_whose_classes_are_numbered_otherwise():
    X, y = table(30)
    model = classifier(epochs=1).fit(X, y + 1)
    columns = make_column_transformer(("passthrough", ["x"]))
    baseline = FrozenEstimator(make_pipeline(columns, LogisticRegression()).fit(X, y))
    new, truth = table(30, seed=1)
    with pytest.raises(ValueError, match=r"labels|classes"):
        skmeta.compare(model, baseline, model.make_tasks(new, truth + 1))


def test_a_shared_calendar_is_no_shared_pool():
    X, y, days = walks(30, 40)
    assert "this pool only" not in str(regressor(epochs=0).fit(X[["id", "day"]], y).certificate_())
    rng = np.random.default_rng(0)
    a, b, c, target = rng.normal(size=(3, 40, 4))[rng.integers(3, size=len(y)), days].T
    copies = regressor(epochs=0).fit(X[["id", "day"]].assign(a=a, b=b, c=c), target)
    assert "this pool only" in str(copies.certificate_())


def test_a_report_caps_each_id_as_its_own_certificate_does():
    X, y, _ = walks(60, 8, step=0.01)
    model = regressor(order=None).fit(X, y)
    new, truth, days = walks(50, 8, seed=1, step=0.01)
    for size in (0, 3):
        report = model.update(new, np.where(days < size, truth, np.nan)).report(
            new[days >= 3], truth[days >= 3]
        )
        assert set(report["cap"]) == {model.certificate_(support_size=size).cap}
    assert model.certificate_(support_size=0).cap > 2 * model.certificate_(support_size=3).cap


def test_no_call_gets_round_a_step_that_learned_from_the_certified_ids():
    X, y = table(30)
    select = make_column_transformer(
        (SelectKBest(k=1), ["x"]), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline = make_pipeline(select.set_output(transform="pandas"), classifier(epochs=0)).fit(X, y)
    calls = [
        lambda: skmeta.predict_set(pipeline, X),
        lambda: skmeta.can_answer(pipeline, X),
        lambda: pipeline[-1].predict_set(pipeline[:-1].transform(X)),
        pipeline[-1].certificate_,
    ]
    for call in calls:
        with pytest.raises(ValueError, match="step"):
            call()


def test_sets_and_intervals_pass_through_a_pipeline_and_pay_for_a_search():
    X, y, _ = walks(120, 4)
    new = walks(5, 4, seed=1)[0]
    pipeline = make_pipeline(FunctionTransformer(), regressor(epochs=0, order=None)).fit(X, y)
    plain = skmeta.predict_interval(pipeline, new, 0.3)
    np.testing.assert_array_equal(plain, pipeline[-1].predict_interval(new, 0.3))
    with pytest.raises(TypeError, match="a classifier has sets"):
        skmeta.predict_set(pipeline, new)
    search = GridSearchCV(pipeline[-1], {"estimator__lr": [0.01, 0.02]}, cv=GroupKFold(2))
    paid = skmeta.predict_interval(search.fit(X, y, groups=X["id"]), new, 0.3)
    np.testing.assert_array_equal(
        paid, search.best_estimator_.predict_interval(new, 0.3, n_candidates=2)
    )
    assert (np.ptp(paid, axis=1) > np.ptp(plain, axis=1)).all()


def test_frozen_steps_are_a_condition_of_every_certificate_and_take_no_tasks():
    X, y = skmeta.datasets.make_sales(12, 30, random_state=0)
    step = FrozenEstimator(FunctionTransformer().fit(X))
    pipeline = make_pipeline(step, regressor("shop", epochs=1)).fit(X, y)
    for about in ("new_id", "next_period"):
        certificate = skmeta.get_certificate(pipeline, 0.4, about=about)
        assert "provided that the frozen steps" in certificate.subject
    with pytest.raises(ValueError, match="Tasks cannot pass"):
        skmeta.predict_interval(pipeline, pipeline[-1].make_tasks(X, y))
