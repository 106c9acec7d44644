"""Labels that come late, early or never, and periods in which all ids move together."""

import numpy as np
import pandas as pd
import pytest
from toy_tables import regressor, twin, walks

import skmeta
from skmeta import CertificateWarning, Monitor

X, Y, DAYS = walks(40, 40, step=1.0, noise=0.1)
Y = Y - Y.min()


@pytest.fixture(scope="module")
def fitted():
    return regressor(horizon=2).fit(X[DAYS < 30], Y[DAYS < 30])


def covered(intervals, truth):
    return np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1]))


def test_a_misdated_label_makes_no_other_label_late(fitted):
    clean, stray = twin(fitted), twin(fitted)
    stray.update(X[DAYS == 31][:1].assign(id="other", day=pd.Timestamp("2024-07-31")), [5.0])
    stray.update(X[DAYS == 31][1:2].assign(day=pd.Timestamp("2024-07-31")), [5.0])
    with pytest.warns(CertificateWarning, match="more than 2 days after"):
        assert np.isinf(stray.predict_interval(X[DAYS == 32])[:, 1]).all()
    for day in range(30, 35):
        rows = X[day == DAYS]
        np.testing.assert_allclose(stray.predict_interval(rows), clean.predict_interval(rows))
        for model in (clean, stray):
            model.update(rows, Y[day == DAYS])


def test_after_one_early_label_the_other_ids_are_still_covered(fitted):
    model, shares = twin(fitted), []
    for day in range(30, 39):
        early = twin(model).update(X[day == DAYS][:1], Y[day == DAYS][:1])
        shares.append(covered(early.predict_interval(X[day + 1 == DAYS]), Y[day + 1 == DAYS]))
        model.update(X[day == DAYS], Y[day == DAYS])
    assert np.mean(shares) > 0.85


def test_labels_of_new_ids_shorten_no_fitted_ids_horizon(fitted):
    new, y, days = walks(40, 40, seed=1)
    model = twin(fitted).update(new[days == 38], y[days == 38])
    with pytest.warns(CertificateWarning, match="more than 2 days after"):
        assert np.isinf(model.predict_interval(X[DAYS == 39])[:, 1]).all()


def test_fit_refuses_a_stray_row_far_past_the_tables_end():
    with pytest.raises(ValueError, match="1 more rows from 2042-01-01"):
        regressor(epochs=0).fit(X.assign(day=X["day"].mask(X.index == 7, "2042-01-01")), Y)


def test_when_ids_leave_the_bound_names_the_size_that_it_is_for(fitted):
    few = (DAYS >= 30) & (np.arange(len(X)) < 400)
    model = twin(fitted)
    assert "with about 40 rows" in str(model.certificate_(0.2, about="next_period"))
    model.update(X[few], Y[few]).update(X[few].assign(day=X["day"] + pd.Timedelta(days=10)), Y[few])
    assert "with about 10 rows" in str(model.certificate_(0.2, about="next_period"))


def test_intervals_go_below_zero_once_targets_have(fitted, tmp_path):
    model = twin(fitted)
    for day in range(30, 39):
        model.update(X[day == DAYS], Y[day == DAYS] - np.median(Y))
    skmeta.save(model, tmp_path / "model")
    intervals = skmeta.load(tmp_path / "model").predict_interval(X[DAYS == 39])
    assert covered(intervals, Y[DAYS == 39] - np.median(Y)) > 0.75


def test_a_monitor_is_the_same_whenever_and_however_the_rows_reach_it(fitted):
    later, y, days = X[DAYS >= 30], 9 * Y[DAYS >= 30], DAYS[DAYS >= 30]
    first, second = twin(fitted), twin(fitted)
    daily, late = Monitor(first, horizon=20), Monitor(second, horizon=20)
    for day in range(30, 40):
        daily.update(later[days == day], y[days == day])
        first.update(later[days == day], y[days == day])
    second.update(later, y)
    assert repr(late.update(later, y)) == repr(daily) and daily.alarm_
    assert repr(Monitor(twin(fitted), horizon=20).update(later, y)) == repr(daily)
    with pytest.raises(ValueError, match="alarm sounded"):
        daily.certificate_()
    with pytest.raises(ValueError, match="seen in fit"):
        Monitor(fitted).update(X[DAYS == 29], Y[DAYS == 29])


def test_a_report_has_no_bound_on_rows_that_trained_the_model(fitted):
    assert fitted.report(X[DAYS >= 30], Y[DAYS >= 30])["bound"].notna().all()
    with pytest.warns(CertificateWarning, match="has learned from 100%"):
        assert fitted.report(X[DAYS < 30], Y[DAYS < 30])["bound"].isna().all()


def test_typical_slips_are_named(fitted):
    with pytest.warns(UserWarning, match=r"no rows of the ids \['di0-1'\]"):
        twin(fitted).forget(["di0-1", "id0-1"])
    table = X.assign(y=Y)
    with pytest.raises(ValueError, match="'y' is also a column"):
        regressor().fit(table, table["y"])
    with pytest.raises(ValueError, match=r"X\.pop\('y'\)"):
        regressor().fit(table, "y")


def test_new_ids_on_later_dates_are_covered_if_all_ids_move_together():
    rows, y, days = walks(120, 40, step=0.01)
    y = y + np.random.default_rng(0).normal(size=40)[days]
    is_new = np.arange(len(y)) >= 60 * 40
    model = regressor().fit(rows[~is_new & (days < 12)], y[~is_new & (days < 12)])
    assert np.isfinite(model.predict_interval(rows[is_new & (days == 12)])).all()
    shares = []
    for day in range(12, 39):
        today, tomorrow = is_new & (days == day), is_new & (days == day + 1)
        model.update(rows[today], y[today])
        intervals = model.predict_interval(rows[tomorrow])
        shares.append(covered(intervals, y[tomorrow]))
    assert np.isfinite(intervals).all() and 0.85 < np.mean(shares) < 0.98


def test_a_new_ids_later_rows_are_covered_also_if_its_labels_stop(tmp_path):
    def lines(seed):
        rows, _, days = walks(200, 16, seed)
        return rows, np.random.default_rng(seed).normal(size=200).repeat(16) * days, days

    skmeta.save(regressor(epochs=2).fit(*lines(0)[:2]), tmp_path / "model")
    new, y, days = lines(1)
    model = skmeta.load(tmp_path / "model").update(new[days < 1], y[days < 1])
    intervals, later = model.predict_interval(new[days >= 1]), days[days >= 1]
    assert 0.86 < covered(intervals, y[days >= 1]) < 0.96
    assert covered(intervals[later < 3], y[(days >= 1) & (days < 3)]) > 0.86
