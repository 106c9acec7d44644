"""A model in use: labels that come in parts, late or wrong, and ids that come and go."""

import pickle
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from operating import DAYS, IS_SLOW, X, Y, is_covered, latest, run
from toy_tables import classifier, regressor, twin, walks

import skmeta
from skmeta import CertificateWarning
from skmeta.storage.stand_ins import StoredRecord
from skmeta.tables.record import PeriodRecord


@pytest.fixture(scope="module")
def fitted():
    return regressor(horizon=2).fit(X[DAYS < 30], Y[DAYS < 30])


@settings(max_examples=4, deadline=None)
@given(seed=st.integers(0, 99))
def test_the_record_shows_what_was_said_however_late_each_label_came(fitted, seed):
    delays = np.random.default_rng(seed).choice([0, 0, 1, 3], len(X))
    model = twin(fitted)
    errors, covered = run(model, DAYS + delays, range(30, 40))
    record = latest(model, 10)[:-3]  # The last days still lack labels.
    np.testing.assert_allclose(record["loss"], errors[:-3], rtol=1e-5)
    np.testing.assert_allclose(record["covered"], covered[:-3])


def test_late_labels_survive_a_file_and_are_forgotten_with_their_id(fitted, tmp_path):
    model, arrivals = twin(fitted), DAYS + 2 * IS_SLOW
    run(model, arrivals, range(30, 35))
    skmeta.save(model, tmp_path / "model")
    loaded = skmeta.load(tmp_path / "model")
    for each in (model, loaded):
        run(each, arrivals, range(35, 38))
    pd.testing.assert_frame_equal(loaded.backtest(), model.backtest())
    late = model._model.record.late_labels
    assert len(late.by_id) == 12
    assert len(model.forget("id0-3")._model.record.late_labels.by_id) == 11


def test_the_bound_is_not_lowered_by_periods_that_still_lack_their_hard_rows(fitted):
    model, arrivals = twin(fitted), DAYS + 2 * IS_SLOW
    y = Y + 20 * IS_SLOW * (DAYS >= 34) * np.random.default_rng(0).normal(size=len(Y))
    for day in range(30, 37):
        model.update(X[(arrivals == day) & (DAYS >= 30)], y[(arrivals == day) & (DAYS >= 30)])
    record = model._model.record
    assert (
        record.losses(1, None).of_model[-1] < 2 < record.losses_as_they_came(1, None).of_model[-1]
    )


@settings(max_examples=4, deadline=None)
@given(seed=st.integers(0, 99))
def test_a_backlog_is_the_same_in_one_call_or_split_by_ids(fitted, seed):
    backlog = (DAYS >= 30) & (DAYS < 36)
    is_first = np.random.default_rng(seed).random(30).repeat(44) < 0.5
    whole, split = twin(fitted).update(X[backlog], Y[backlog]), twin(fitted)
    for part in (backlog & is_first, backlog & ~is_first):
        split.update(X[part], Y[part])
    pd.testing.assert_frame_equal(split.backtest(), whole.backtest())


def test_the_past_that_a_new_id_brings_along_is_not_late(fitted):
    new, y, _ = walks(30, 36, seed=1, step=1.0, noise=0.1)
    model = twin(fitted)
    run(model, DAYS, range(30, 36))
    before = latest(model, 5)["loss"].mean()
    assert latest(model.update(new, y), 5)["loss"].mean() < 1.3 * before
    assert set(latest(model, 5)["rows"]) == {60}


def test_a_repeat_is_a_correction_only_if_fit_had_none_or_the_user_says_so(fitted):
    row, y = X[DAYS == 30][:1], Y[DAYS == 30][:1]

    def held(model, **options):
        model = twin(model).update(row, y).update(row, y + 1, **options)
        tomorrow = X[DAYS == 31][:1]
        n_labels = model.explain(tomorrow)["labelled_rows"].item()
        return n_labels - model.explain(row)["labelled_rows"].item(), latest(model, 1)[
            "rows"
        ].item()

    twice = np.flatnonzero(DAYS < 30).repeat(2)
    with_twins = regressor(epochs=0).fit(X.iloc[twice], Y[twice] + np.arange(len(twice)) % 2)
    with_twins = pickle.loads(pickle.dumps(with_twins))
    assert held(fitted) == held(with_twins, replace=True) == (1, 1)
    assert held(with_twins) == held(fitted, replace=False) == (2, 2)
    with pytest.raises(ValueError, match="replace must be"):
        fitted.update(row, y, replace="yes")


def test_without_an_order_a_repeat_corrects_only_if_asked():
    model = regressor(epochs=0, order=None).fit(X[DAYS < 8], Y[DAYS < 8])
    for replace, count in ((None, 9), (True, 8)):
        changed = twin(model).update(X[:1], Y[:1] + 1, replace=replace)
        assert changed.explain(X[:1])["labelled_rows"].item() == count


def test_a_corrected_typo_leaves_no_trace_even_in_the_forecasts_made_from_it(fitted):
    clean, mended = twin(fitted), twin(fitted)
    typed = np.where(X.index == 31, 1e4, Y)
    for day in range(30, 36):
        clean.update(X[day == DAYS], Y[day == DAYS])
        mended.update(X[day == DAYS], typed[day == DAYS])
    assert mended.certificate_(about="next_period") > 100
    mended.update(X[31:32], Y[31:32])
    pd.testing.assert_frame_equal(mended.backtest(), clean.backtest(), rtol=1e-5)
    assert mended.certificate_(0.1, about="next_period") == pytest.approx(
        clean.certificate_(0.1, about="next_period")
    )


@pytest.mark.parametrize("make", [regressor, classifier])
def test_where_targets_are_always_revised_the_record_keeps_what_was_said(make):
    provisional, final = Y + 2 * np.random.default_rng(0).normal(size=len(Y)), Y
    if make is classifier:
        provisional, final = (final > 0) ^ (X["x"] > 0).to_numpy(), final > 0
    model, errors = make().fit(X[DAYS < 30], final[DAYS < 30]), []
    for day in range(30, 36):
        today, yesterday = day == DAYS, day - 1 == DAYS
        errors.append(np.abs(model.predict(X[today]) - 1.0 * final[today]).mean())
        model.update(X[today], provisional[today]).update(X[yesterday], final[yesterday])
    np.testing.assert_allclose(latest(model, 6)["loss"][:-1], errors[:-1], rtol=1e-5)


def test_corrections_in_fitted_periods_are_the_same_in_one_call_or_two(fitted):
    rows, y = X.iloc[[22, 27]], Y[[22, 27]] + 300
    together, apart = twin(fitted).update(rows, y), twin(fitted).update(rows[:1], y[:1])
    pd.testing.assert_frame_equal(together.backtest(), apart.update(rows[1:], y[1:]).backtest())
    assert (together.backtest().query("horizon == 1")["loss"] > 9).sum() == 2


def test_the_sets_of_new_ids_are_replayed_as_they_were_issued():
    def table(seed):
        rows, y, days = walks(80, 24, seed, step=0.05, noise=0.6)
        return rows, np.digitize(y, [-1.5, 0, 1.5]), days

    rows, y, days = table(0)
    model = classifier().fit(rows[days < 14], y[days < 14])
    (rows, y, days), covered = table(1), []
    for day in range(14, 24):
        sets = model.predict_set(rows[days == day])
        covered.append(sets[np.arange(80), y[days == day]].mean())
        model.update(rows[days == day], y[days == day])
    np.testing.assert_allclose(latest(model, 10)["covered"], covered, atol=0.03)


def test_new_ids_on_later_dates_are_covered_under_drift_from_the_first_day(fitted):
    new, y, days = walks(60, 60, seed=1, step=1.0, noise=0.1)
    y = y + 0.3 * (days - 29).clip(0) * np.random.default_rng(0).normal(size=len(y))
    model, covered = twin(fitted), []
    for day in range(30, 60):
        today = days == day
        intervals = model.predict_interval(new[today])
        assert np.isfinite(intervals).all()
        covered.append(is_covered(intervals, y[today]).mean())
        model.update(new[today], y[today])
    assert np.mean(covered) > 0.85
    np.testing.assert_allclose(latest(model, 30)["covered"], covered)


def test_with_a_delta_or_past_the_horizon_a_new_id_gets_no_less_than_was_certified(fitted):
    new, y, days = walks(10, 60, seed=1)
    model = twin(fitted).update(new[days < 12], y[days < 12])
    tracked, sure = (model.predict_interval(new[days == 30], 0.3, delta) for delta in (None, 0.2))
    assert (np.ptp(sure, axis=1) >= np.ptp(tracked, axis=1)).all() and np.isfinite(sure).all()
    assert np.isfinite(model.predict_interval(new[days == 59], 0.3)).all()


def test_can_answer_stops_once_the_record_contradicts_it():
    rows, y, days = walks(300, 8, step=0.01, noise=0.1)
    model = classifier().fit(rows, y > 0)
    new, y, days = walks(100, 10, seed=1, step=0.01, noise=0.1)
    model.update(new[days < 8], y[days < 8] > 0)
    assert model.can_answer(new[days == 8], 0.2).mean() > 0.5
    model.update(new[days == 8], y[days == 8] < 0)
    with pytest.warns(CertificateWarning, match="None is marked until you refit"):
        assert not model.can_answer(new[days == 9], 0.2).any()


def test_the_day_after_a_holiday_has_an_interval_if_the_table_had_such_holidays(fitted):
    is_open = (DAYS < 30) & (DAYS != 17)
    model = regressor().fit(X[is_open], Y[is_open])
    after = model.predict_interval(X[DAYS == 31])
    assert np.isfinite(after).all() and is_covered(after, Y[DAYS == 31]).mean() > 0.8
    with pytest.warns(CertificateWarning, match="more than 1 day after"):
        model.predict_interval(X[DAYS == 32])


@pytest.mark.parametrize(
    ("n_days", "horizon", "reach"),
    [(21, 1, 1), (40, 1, 1), (41, 2, 2), (61, 3, 3), (21, 3, 1), (36, 12, 1), (45, 6, 2)],
)
def test_the_default_delta_has_a_bound_once_the_table_has_the_periods(n_days, horizon, reach):
    rows, y, _ = walks(8, n_days)
    model = regressor(epochs=0, horizon=horizon).fit(rows, y)
    for ahead in range(1, reach + 1):
        assert model.certificate_(about="next_period", horizon=ahead).n >= 19
    assert len(model.backtest().query("horizon == 1")) <= n_days // 2  # The reserve is not shown.


def test_the_bound_rises_as_delta_falls_and_as_the_horizon_grows(fitted):
    model = twin(fitted)
    for day in range(30, 44):
        model.update(X[day == DAYS], Y[day == DAYS] * 1.05 ** (day - 30))
        deltas = np.geomspace(0.9, 0.15, 12)
        bounds = [
            [model.certificate_(d, about="next_period", horizon=h) for d in deltas] for h in (1, 2)
        ]
        assert (np.diff(bounds, axis=0) >= 0).all() and (np.diff(bounds, axis=1) >= 0).all()


def test_the_backtest_has_the_brier_score_of_what_was_said(tmp_path):
    model = classifier().fit(X[DAYS < 30], Y[DAYS < 30] > 0)
    rows, truth = X[DAYS == 30], Y[DAYS == 30] > 0
    expected = np.mean((model.predict_proba(rows)[:, 1] - truth) ** 2)
    assert model.update(rows, truth).backtest(loss="brier")["loss"].iloc[-1] == pytest.approx(
        expected
    )
    assert "Brier score" in str(model.certificate_(0.2, about="next_period", loss="brier"))

    skmeta.save(model, tmp_path / "model")
    for alpha in (0.1, 0.6):
        sets = skmeta.load(tmp_path / "model").predict_set(X[DAYS == 31], alpha)
        np.testing.assert_array_equal(sets, model.predict_set(X[DAYS == 31], alpha))
        assert sets.any(1).all()


def test_without_an_order_intervals_follow_update_and_cover_the_small_ids():
    rng = np.random.default_rng(0)
    sizes = np.where(np.arange(300) < 20, 150, 3)
    levels, noise = 2 * rng.normal(size=300), np.where(sizes > 100, 0.5, 2)

    def draw(counts, shift=0):
        ids = np.repeat(np.arange(300), counts)
        y = shift + levels[ids] + noise[ids] * rng.normal(size=len(ids))
        return pd.DataFrame({"id": ids, "x": rng.normal(size=len(ids))}), y

    model = regressor(order=None).fit(*draw(sizes))
    rows, y = draw(10)
    before = model.predict_interval(rows)
    assert 0.86 < is_covered(before, y).mean() < 0.96
    after = model.update(*draw(30, shift=5)).predict_interval(rows)
    assert np.median(after.mean(1) - before.mean(1)) > 3
    # No held-out row was predicted from so many labels, so none vouches for a narrower interval.
    assert np.min(np.diff(after) / np.diff(before)) > 0.99


@pytest.mark.parametrize("is_stored", [False, True])
def test_late_labels_are_late_also_if_they_are_sent_before_todays(fitted, is_stored, tmp_path):
    model, errors = twin(fitted), []
    for day in range(30, 36):
        errors.append(np.abs(model.predict(X[day == DAYS]) - Y[day == DAYS]).mean())
        if is_stored:
            skmeta.save(model, tmp_path / "model")
            model = skmeta.load(tmp_path / "model")
        for part in (IS_SLOW & (day - 1 == DAYS), ~IS_SLOW & (day == DAYS)):
            model.update(X[part], Y[part])
    np.testing.assert_allclose(latest(model, 6)["loss"][:-1], errors[:-1], rtol=1e-5)
    assert len(model.forget("id0-3")._model.record.forecast_at) == 29


def test_an_id_that_is_forecast_as_soon_as_its_label_comes_makes_no_other_late(fitted):
    model = twin(fitted)
    for day in (30, 31):
        for is_own in (IS_SLOW, ~IS_SLOW):
            model.update(X[is_own & (day == DAYS)], Y[is_own & (day == DAYS)])
            model.predict(X[is_own & (day + 1 == DAYS)])
    both = (DAYS >= 30) & (DAYS < 32)
    pd.testing.assert_frame_equal(
        model.backtest(), twin(fitted).update(X[both], Y[both]).backtest()
    )


def test_a_new_ids_first_labels_are_late_if_they_come_together(fitted):
    new, y, _ = walks(30, 44, seed=1, step=1.0, noise=0.1)
    model, waiting = twin(fitted), (DAYS >= 30) & (DAYS < 34)
    errors = run(model, DAYS, range(30, 34))[0]
    errors += np.abs(model.predict(new[waiting]) - y[waiting]).reshape(30, 4).mean(0)
    model.update(new[waiting], y[waiting])
    np.testing.assert_allclose(latest(model, 4)["loss"], errors / 2, rtol=1e-5)


def test_a_new_ids_first_label_is_late_also_if_it_is_sent_before_todays(fitted):
    new, y, _ = walks(30, 44, seed=1, step=1.0, noise=0.1)
    model = twin(fitted).update(X[DAYS == 30], Y[DAYS == 30])
    said = np.append(model.predict(X[DAYS == 31]), model.predict(new[DAYS == 31]))
    for rows, truth, day in ((new, y, 30), (X, Y, 31), (new, y, 31)):
        model.update(rows[day == DAYS], truth[day == DAYS])
    errors = np.abs(said - np.append(Y[DAYS == 31], y[DAYS == 31]))
    assert latest(model, 1)["loss"].item() == pytest.approx(errors.mean())


def test_a_file_keeps_every_part_of_the_record():
    stored = {part.name for part in fields(StoredRecord)}
    assert stored - {"trackers"} == {part.name for part in fields(PeriodRecord) if part.init}
