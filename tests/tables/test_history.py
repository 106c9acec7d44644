"""What a grouped model keeps of each id, and which of it a row is predicted from."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import cross_validate
from toy_tables import classifier, regressor, twin, walks

import skmeta
from skmeta import GroupedRegressor, PACBUSMetaRegressor

X, Y, DAYS = walks()
NEW, NEW_Y, NEW_DAYS = walks(4, 12, seed=1)


@pytest.fixture(scope="module", params=["forecaster", "bayes"])
def fitted(request):
    learner = "auto" if request.param == "forecaster" else "bayes"
    estimator = PACBUSMetaRegressor(base_learner=learner, max_epochs=1)
    return GroupedRegressor("id", estimator, random_state=0).fit(X, Y)


@pytest.fixture
def model(fitted):
    return twin(fitted)


@given(st.integers(0, 999), st.booleans())
def test_no_label_at_or_after_a_rows_time_moves_its_prediction(fitted, seed, is_known):
    rng = np.random.default_rng(seed)
    days = 30 + rng.integers(8, size=20)  # Many are tied.
    rows = NEW[:20].assign(
        id=X["id"][0] if is_known else "new", day=X["day"][0] + pd.to_timedelta(days, "D")
    )
    y = rng.normal(size=20)
    day = rng.choice(days)
    earlier_only = twin(fitted).update(rows, np.where(days < day, y, np.nan))
    spoiled = twin(fitted).update(rows, np.where(days < day, y, 100 * y))
    asked = rows[days == day]
    np.testing.assert_allclose(spoiled.predict(asked), earlier_only.predict(asked), atol=1e-9)
    if day < days.max():
        later = rows[days > day]
        assert np.abs(spoiled.predict(later) - earlier_only.predict(later)).max() > 1e-3


def test_a_row_sent_again_replaces_the_earlier_one_and_its_twins_in_one_call_do_not(model):
    clean = twin(model).update(NEW, NEW_Y).predict(NEW)
    model.update(NEW, 100 * NEW_Y).update(NEW[::-1], NEW_Y[::-1]).update(NEW[:3], NEW_Y[:3])
    np.testing.assert_allclose(model.predict(NEW), clean, atol=1e-9)
    model.update(pd.concat([NEW[:1]] * 3).assign(id="twins"), [1, 2, 3])
    model.update(NEW[:1].assign(id="twins", x=9.0), [4])
    assert model.explain(NEW[1:2].assign(id="twins"))["labelled_rows"].item() == 4


def test_threads_lose_no_update(model):
    rows = NEW.assign(id=X["id"][0], day=X["day"].max() + pd.to_timedelta(1 + NEW.index % 5, "D"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: model.update(rows[i : i + 1], NEW_Y[i : i + 1]), range(len(rows))))
    assert model.report(rows[:1], NEW_Y[:1])["labelled_rows"][0] == 20 + len(rows)
    assert model.backtest()["rows"][-5:].sum() == len(rows)


@pytest.mark.parametrize(("one", "other"), [("aB3", "Ab3"), ("007", 7), ("Ann Alee", "Anna Lee")])
def test_ids_that_look_alike_are_refused(model, one, other):
    model.update(NEW[:3].assign(id=one), NEW_Y[:3])
    for call in (lambda: model.predict(NEW.assign(id=other)), lambda: model.forget(other)):
        with pytest.raises(ValueError, match=f"'{one}' and '{other}' differ only .*exact_ids=True"):
            call()
    assert model.forget(one).explain(NEW[5:6].assign(id=other))["labelled_rows"].item() == 0


def test_exact_ids_keeps_them_apart_and_type_and_outer_spaces_never_count():
    model = regressor(epochs=0, exact_ids=True).fit(X, Y)
    model.update(NEW[:3].assign(id="007"), NEW_Y[:3]).update(NEW[:2].assign(id=7), NEW_Y[:2])
    ids = pd.Series(["007", " 007 ", 7, 7.0, "7", "7.0", "07"], dtype=object)
    rows = pd.concat([NEW[5:6]] * 7, ignore_index=True).assign(id=ids)
    assert list(model.explain(rows)["labelled_rows"]) == [3, 3, 2, 2, 2, 2, 0]
    assert list(model.forget(7).explain(rows)["labelled_rows"]) == [3, 3, 0, 0, 0, 0, 0]


def test_a_report_gives_ids_as_the_table_has_them(model):
    rows = NEW.assign(id=pd.date_range("2024-01-01", periods=4, tz="Asia/Tokyo").repeat(12))
    assert set(model.report(rows, NEW_Y)["id"]) == set(rows["id"])


@pytest.mark.parametrize("order", ["day", None])
def test_nothing_of_a_forgotten_id_stays_and_the_certificate_rises_little(order, tmp_path):
    rows = X.assign(email=X["id"] + "@example.org", salary=X["id"].factorize()[0] * 1000.37 + 5e4)
    y = 50_000 + 1000 * Y
    is_past = DAYS < 18
    model = regressor(epochs=1, order=order).fit(rows[is_past], y[is_past])
    model.update(rows[~is_past], y[~is_past])
    before = [model.certificate_(loss=loss) for loss in (None, "squared_error")]
    new = NEW.assign(email="", salary=5e4)[NEW_DAYS == 0]
    interval = model.predict_interval(new, 0.2)
    tasks = model.make_tasks(rows[:400], y[:400])
    gone = rows["id"][:400].unique()
    skmeta.save(model.forget(gone), tmp_path / "model")
    for content in (pickle.dumps(model), (tmp_path / "model").read_bytes()):
        assert y[-1].tobytes() in content and rows["id"].iloc[-1].encode() in content
        assert not any(
            value.tobytes() in content for value in [*y[:400], *rows["salary"].to_numpy()[:400]]
        )
        assert not any(
            f"{name}{end}".encode() in content for name in gone[10:] for end in ("", "@")
        )
    for power, (loss, bound) in enumerate(zip((None, "squared_error"), before, strict=True), 1):
        assert bound < model.certificate_(loss=loss) < 1.25**power * bound
    widening = np.diff(model.predict_interval(new, 0.2)) / np.diff(interval)
    assert (widening >= 1).all() and (widening < 1.25**2).all()
    assert "an id that it has since forgotten" in str(skmeta.certify(model, tasks))


def test_forgetting_cannot_improve_a_claim_about_a_class():
    model = classifier(epochs=1).fit(X, Y > 0)
    before = model.certificate_(loss="1-recall"), model.certificate_()
    model.forget(X["id"][:200])
    assert model.certificate_(loss="1-recall") > before[0] and model.certificate_() == before[1]


def test_estimator_changes_what_it_names_and_refuses_what_does_nothing():
    model = GroupedRegressor("id", order=None, random_state=0)
    model.set_params(estimator__prior_size=0.8, estimator__max_epochs=0).fit(X, Y)
    inner = model.estimator_
    assert (inner.base_learner, inner.kl_weight, inner.max_queries) == ("bayes", np.inf, 16)
    assert model.certificate_().n == 6
    idle = {"support_size": 5, "inner_steps": 3, "inner_lr": 0.1, "first_order": True}
    for name, value in idle.items():
        with pytest.raises(ValueError, match=f"estimator's {name}={value} would have no effect"):
            GroupedRegressor("id", PACBUSMetaRegressor(**{name: value}), order=None).fit(X, Y)
    with pytest.raises(ValueError, match=r"batch_size=4 would have no effect\. With an order"):
        GroupedRegressor("id", PACBUSMetaRegressor(batch_size=4)).fit(X, Y)
    with pytest.raises(ValueError, match="horizon and period need an order"):
        GroupedRegressor("id", order=None, horizon=3).fit(X, Y)


@pytest.mark.parametrize("order", ["day", None])
def test_weights_undo_a_thinning_of_the_negatives(order):
    rows = walks(60, 20)[0]
    y = np.random.default_rng(0).random(len(rows)) < 0.5  # A tenth of the negatives were kept.
    model = classifier(epochs=6, order=order).fit(rows, y, sample_weight=np.where(y, 1, 10))
    assert model.predict_proba(NEW)[:, 1].mean() == pytest.approx(1 / 11, abs=0.04)
    certificate = model.certificate_()
    assert "with rows weighted" in str(certificate) and certificate.empirical < 0.2


def test_weights_are_routed():
    with sklearn.config_context(enable_metadata_routing=True):
        model = (
            regressor(epochs=0)
            .set_fit_request(sample_weight=True)
            .set_score_request(sample_weight=False)
        )
        weights = {"sample_weight": (DAYS < 10).astype(float)}
        fitted = cross_validate(model, X, Y, cv=2, params=weights, return_estimator=True)[
            "estimator"
        ][0]
    assert fitted.report(X[-1:], Y[-1:])["labelled_rows"][0] == 10
