"""`refit` trains again, and the record still shows what was said."""

import pickle

import numpy as np
import pandas as pd
import pytest
from operating import DAYS, IS_SLOW, X, Y, latest, run
from sklearn.exceptions import NotFittedError
from toy_tables import classifier, regressor, twin

import skmeta
from skmeta import Monitor
from skmeta.tables import refit


@pytest.fixture(scope="module")
def fitted():
    return regressor(horizon=2).fit(X[DAYS < 30], Y[DAYS < 30])


def test_a_typo_is_corrected_after_a_refit_too(fitted):
    typed, known = np.where(X.index == 30, 1e4, Y), DAYS <= 30
    model = twin(fitted).refit(X[known], typed[known]).update(X[30:31], Y[30:31])
    expected = twin(fitted).update(X[known], Y[known])
    pd.testing.assert_frame_equal(model.backtest(), expected.backtest(), rtol=1e-5)


def test_refit_predicts_as_fit_does_and_keeps_the_record(fitted):
    known = DAYS < 35
    updated = twin(fitted).update(X[known], Y[known])
    afresh = regressor(horizon=2).fit(X[known], Y[known])
    for start in (fitted, updated):  # Rows that update has not had are recorded first.
        model = twin(start).refit(X[known], Y[known])
        pd.testing.assert_frame_equal(model.backtest(), updated.backtest())
        np.testing.assert_array_equal(model.predict(X[DAYS == 35]), afresh.predict(X[DAYS == 35]))
        assert model.certificate_() == afresh.certificate_()
    widths = [
        np.ptp(each.predict_interval(X[DAYS == 35]), axis=1).mean() for each in (model, updated)
    ]
    assert widths[0] == pytest.approx(widths[1], rel=0.1)


def test_with_refits_and_late_labels_the_record_still_shows_what_was_said(fitted):
    model = twin(fitted)
    errors, _ = run(model, DAYS + 2 * IS_SLOW, range(30, 36), refits=True)
    record = latest(model, 6)[:-2]
    assert set(record["rows"]) == {30}
    assert record["loss"].mean() == pytest.approx(errors[:-2].mean(), rel=0.05)
    # Once labels are known to come late, the model that forecast them is kept to score them.
    np.testing.assert_allclose(record["loss"][2:], errors[2:-2], rtol=0.02)


def test_after_a_refit_the_old_model_scores_the_forecasts_that_it_made(fitted, tmp_path):
    model, errors = twin(fitted), []
    for day in range(30, 34):
        errors.append(np.abs(model.predict(X[day + 1 == DAYS]) - Y[day + 1 == DAYS]).mean())
        skmeta.save(model.refit(X[day >= DAYS], Y[day >= DAYS]), tmp_path / "model")
        model = skmeta.load(tmp_path / "model")
        assert len(model._model.earlier_eras) <= 3
    era = twin(model).forget("id0-3")._model.earlier_eras[0]
    assert "id0-3" not in era.for_fitted_ids.history.by_key
    model.update(X[DAYS == 34], Y[DAYS == 34])
    np.testing.assert_allclose(
        model.backtest().query("horizon == 2")["loss"][-4:], errors, rtol=1e-5
    )
    assert model.update(X[DAYS // 3 == 12], Y[DAYS // 3 == 12])._model.earlier_eras == []


def test_a_refit_with_weights_in_any_unit_weighs_its_rows_as_the_others(fitted):
    model = twin(fitted).refit(X[DAYS < 32], Y[DAYS < 32], np.full(32 * 30, 1000))
    assert {rows.weights.mean() for rows in model._model.record.by_period().values()} == {1}


def test_refit_records_each_of_several_equal_rows_once():
    twice = np.flatnonzero(DAYS < 14).repeat(2)
    rows, y, days = X.iloc[twice], Y[twice].round(), DAYS[twice]
    model = regressor(epochs=0).fit(rows[days < 12], y[days < 12])
    model.update(rows[days == 12][::2], y[days == 12][::2]).refit(rows, y)
    assert list(latest(model, 2)["rows"]) == [60, 60]
    model.update(X[DAYS == 14], Y[DAYS == 14] + 99).refit(X[DAYS < 15], Y[DAYS < 15])
    assert latest(model, 1)["rows"].item() == 30 and latest(model, 1)["loss"].item() < 9


def test_refit_does_not_record_a_row_again_for_its_revised_features(fitted):
    model = twin(fitted)
    run(model, DAYS, range(30, 33))
    before = model.backtest()
    revised = X.assign(x=X["x"] + 0.01)[DAYS < 33]
    pd.testing.assert_frame_equal(model.refit(revised, Y[DAYS < 33]).backtest(), before)
    further = pd.concat([revised, X[DAYS == 32][:4].assign(x=9.0)])
    model.refit(further, np.append(Y[DAYS < 33], Y[DAYS == 32][:4]))
    assert latest(model, 2)["rows"].tolist() == [30, 34]


def test_refit_refuses_the_new_rows_alone_but_takes_a_window(fitted):
    model = twin(fitted)
    with pytest.raises(ValueError, match=r"needs 15 days and has 1\..*call update"):
        model.refit(X[DAYS == 30], Y[DAYS == 30])
    window = (DAYS > 15) & (DAYS <= 30)
    errors, covered = run(model.refit(X[window], Y[window]), DAYS, range(31, 44))
    assert covered.mean() > 0.85 and errors.mean() < 1


def test_refit_takes_a_new_class_and_keeps_the_old_ones_places():
    labels = np.where(Y > 0, "up", "down").astype(object)
    model = classifier().fit(X[DAYS < 20], labels[DAYS < 20])
    labels[(DAYS >= 20) & IS_SLOW] = "aside"
    model.refit(X[DAYS < 22], labels[DAYS < 22])
    assert list(model.classes_) == ["aside", "down", "up"]
    assert latest(model, 2)["loss"].min() >= 12 / 30
    recorded = model._model.record.by_period()
    assert set(recorded[min(recorded)].classes) == {1, 2}


def test_a_failed_or_refused_refit_changes_nothing(fitted, monkeypatch):
    model = twin(fitted).update(X[DAYS == 30], Y[DAYS == 30])
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=r"ends at 2024-01-30.* has labels until 2024-01-31"):
        model.refit(X[DAYS < 30], Y[DAYS < 30])
    with pytest.raises(ValueError, match="horizon must stay"):
        twin(model).set_params(horizon=1).refit(X, Y)
    with pytest.raises(ValueError, match="are new"):
        model.refit(X.assign(more=1), Y)
    with pytest.raises(NotFittedError):
        regressor().refit(X, Y)
    monkeypatch.setattr(refit, "fit_table", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.refit(X, Y)
    assert pickle.dumps(model) == before


def test_a_monitor_goes_on_after_a_refit_but_not_after_a_fit(fitted, tmp_path):
    model = twin(fitted)
    monitor = Monitor(model).update(X[DAYS == 30], Y[DAYS == 30])
    level = monitor.level_
    model.refit(X[DAYS <= 30], Y[DAYS <= 30]).refit(X[DAYS <= 30], Y[DAYS <= 30])
    skmeta.save(monitor, tmp_path / "monitor")
    for each in (monitor, skmeta.load(tmp_path / "monitor")):
        each.update(X[DAYS == 31], Y[DAYS == 31])
        assert (each.n_tasks_, each.level_) == (2, level)
    model.fit(X[DAYS <= 30], Y[DAYS <= 30])
    with pytest.raises(ValueError, match="fitted again"):
        monitor.update(X[DAYS == 32], Y[DAYS == 32])


@pytest.mark.parametrize("make", [regressor, classifier])
def test_targets_that_are_revised_after_a_refit_are_corrected_on_record(make):
    final = Y > 0 if make is classifier else Y
    provisional = np.zeros(len(Y), bool) if make is classifier else Y + 5
    model, errors = make().fit(X[DAYS < 30], final[DAYS < 30]), []
    for day in range(30, 33):
        errors.append(np.abs(model.predict(X[day == DAYS]) - 1.0 * final[day == DAYS]).mean())
        model.refit(X[day >= DAYS], np.where(day > DAYS, final, provisional)[day >= DAYS])
    np.testing.assert_allclose(latest(model, 3)["loss"][:-1], errors[:-1], rtol=1e-5)


def test_rows_that_a_refit_left_out_are_not_recorded_again(fitted):
    model, known = twin(fitted), DAYS < 33
    run(model, DAYS, range(30, 33))
    before = model.backtest()
    model.refit(X[known & IS_SLOW], Y[known & IS_SLOW])
    pd.testing.assert_frame_equal(twin(model).update(X[known], Y[known]).backtest(), before)
    pd.testing.assert_frame_equal(model.refit(X[known], Y[known]).backtest(), before)


def test_a_late_row_that_equals_a_held_one_is_recorded_by_refit_as_by_update():
    rows, days = pd.concat([X, X]), np.tile(DAYS, 2)
    y = np.append(Y, Y + np.random.default_rng(0).normal(size=len(Y)))
    arrivals = days + (np.arange(len(y)) >= len(Y)) * (days >= 30)
    refitted = regressor().fit(rows[days < 30], y[days < 30])
    updated = twin(refitted)
    for day in (30, 31):
        updated.update(rows[arrivals == day], y[arrivals == day])
        for model in (refitted, updated):
            model.refit(rows[arrivals <= day], y[arrivals <= day])
    assert latest(refitted, 2)["rows"].tolist() == [60, 30]
    pd.testing.assert_frame_equal(refitted.backtest(), updated.backtest())


def test_a_refit_between_two_parts_of_a_day_does_not_flatter_the_second():
    model = regressor().fit(X[DAYS < 30], Y[DAYS < 30])
    said, first = model.predict(X[DAYS == 30]), (DAYS < 30) | ((DAYS == 30) & ~IS_SLOW)
    second = (DAYS == 30) & IS_SLOW
    model.refit(X[first], Y[first]).update(X[second], Y[second])
    assert latest(model, 1)["loss"].item() == pytest.approx(np.abs(said - Y[DAYS == 30]).mean())
