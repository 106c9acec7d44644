"""A model in use: labels that come in parts, late or wrong, ids that come and go, and refits."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError
from toy_tables import classifier, regressor, twin, walks

import skmeta
from skmeta import CertificateWarning, Monitor
from skmeta.tables import refit

X, Y, DAYS = walks(30, 44, step=1.0, noise=0.1)
IS_SLOW = np.arange(len(X)) < 12 * 44  # These ids report two days late.


@pytest.fixture(scope="module")
def fitted():
    return regressor(horizon=2).fit(X[DAYS < 30], Y[DAYS < 30])


def latest(model, n_days):
    return model.backtest().query("horizon == 1")[-n_days:]


def is_covered(intervals, truth):
    return (intervals[:, 0] <= truth) & (truth <= intervals[:, 1])


def run(model, arrivals, days, refits=False):
    """Predict each day, and then give the labels that come on it. Return what was said."""
    errors, covered = [], []
    for day in days:
        today, come = day == DAYS, (arrivals == day) & (DAYS >= 30)
        errors.append(np.abs(model.predict(X[today]) - Y[today]).mean())
        covered.append(is_covered(model.predict_interval(X[today]), Y[today]).mean())
        model.update(X[come], Y[come])
        if refits:
            known = (arrivals <= day) | (DAYS < 30)
            model.refit(X[known], Y[known])
    return np.array(errors), np.array(covered)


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
        assert len(model._model.earlier_eras) == 1
    (era,) = twin(model).forget("id0-3")._model.earlier_eras
    assert "id0-3" not in era.for_fitted_ids.history.by_key
    model.update(X[DAYS == 34], Y[DAYS == 34])
    np.testing.assert_allclose(
        model.backtest().query("horizon == 2")["loss"][-4:], errors, rtol=1e-5
    )
    assert model._model.earlier_eras == []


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


def test_a_refit_with_weights_in_any_unit_weighs_its_rows_as_the_others(fitted):
    model = twin(fitted).refit(X[DAYS < 32], Y[DAYS < 32], np.full(32 * 30, 1000))
    assert {rows.weights.mean() for rows in model._model.record.by_period().values()} == {1}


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
