"""Later rows of known ids: the forecast, the record, and the guarantees that come from it."""

import pickle

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_tables import classifier, regressor, rmse, twin, walks

import skmeta
from skmeta import CertificateWarning, Monitor, plot
from skmeta.bounds.tracking import Scored, Tracker, next_loss_bound, tracked_rank
from skmeta.datasets import make_sales
from skmeta.tables.periods import UNITS, Calendar

SALES, UNITS_SOLD = make_sales(40, 60, random_state=0)
MONTH = np.arange(len(SALES)) // 40


@pytest.fixture(scope="module")
def fitted():
    return regressor("shop", epochs=12, horizon=3).fit(SALES[MONTH < 48], UNITS_SOLD[MONTH < 48])


@pytest.fixture(scope="module")
def year(fitted):
    """The model after a year of predicting and then updating, and what it said each month."""
    model, said = twin(fitted), []
    for month in range(48, 60):
        rows = SALES[month == MONTH]
        said.append(
            np.c_[
                model.predict(rows),
                model.predict_interval(rows),
                model.predict_quantiles(rows, [0.9, 0.5]),
            ]
        )
        model.update(rows, UNITS_SOLD[month == MONTH])
    return model, np.concatenate(said).T, UNITS_SOLD[MONTH >= 48]


def test_the_forecast_beats_a_moving_mean_and_its_total_is_right(year):
    model, (predicted, *_), truth = year
    record = model.backtest().query("horizon == 1")[-12:]
    assert model.target_ == "amount" and model.period_ == "month"
    assert record["loss"].mean() < 0.65 * record["naive_loss"].mean()
    assert predicted.sum() == pytest.approx(truth.sum(), rel=0.03)


def test_intervals_and_quantiles_cover_large_and_small_shops(year):
    _, (predicted, low, high, ninth, median), truth = year
    is_covered = (low <= truth) & (truth <= high)
    is_large = predicted > np.median(predicted)
    assert 0.86 < is_covered.mean() < 0.95 and low.min() >= 0
    assert min(is_covered[is_large].mean(), is_covered[~is_large].mean()) > 0.83
    assert np.median((high - low)[is_large]) > 2 * np.median((high - low)[~is_large])
    assert np.mean(truth <= ninth) == pytest.approx(0.9, abs=0.04)
    assert np.mean(truth <= median) == pytest.approx(0.5, abs=0.07)


def test_the_record_holds_what_was_said_however_the_rows_were_sent(year, fitted):
    model, (predicted, low, high, *_), truth = year
    record = model.backtest().query("horizon == 1")[-12:]
    np.testing.assert_allclose(record["loss"], np.abs(predicted - truth).reshape(12, 40).mean(1))
    np.testing.assert_allclose(
        record["covered"], ((low <= truth) & (truth <= high)).reshape(12, 40).mean(1)
    )
    assert list(record["period"]) == list(SALES["month"].unique()[48:])
    later = SALES[MONTH >= 48]
    at_once = twin(fitted).update(later, 3 * truth).update(later, truth)
    pd.testing.assert_frame_equal(at_once.backtest(), model.backtest())


def test_the_backtest_of_fit_owes_nothing_to_a_period_or_those_after_it():
    X, y, days = walks(20, 24)
    first, second = (
        regressor(epochs=2).fit(X, y + spoil * (days >= 20)).backtest() for spoil in (0, 9)
    )
    is_before = first["period"] < "2024-01-21"
    assert 3 < is_before.sum() < len(first)
    pd.testing.assert_frame_equal(first[is_before], second[is_before])


def test_intervals_widen_with_the_horizon_and_end_at_it(fitted):
    X, y, days = walks(60, 43, step=1.0, noise=0.1)
    model = regressor(horizon=3).fit(X[days < 40], y[days < 40])
    near, far = (np.ptp(model.predict_interval(X[days == day]), axis=1).mean() for day in (40, 42))
    assert far / near == pytest.approx(np.sqrt(3), rel=0.15)  # As a random walk spreads.
    with pytest.warns(CertificateWarning, match="more than 3 months after the latest label"):
        assert np.isinf(fitted.predict_interval(SALES[MONTH == 51])[:, 1]).all()
    assert np.isfinite(fitted.predict(SALES[MONTH == 59])).all()
    with pytest.raises(ValueError, match="has no delta"):
        fitted.predict_interval(SALES[MONTH == 48], 0.1, 0.05)


def test_the_next_periods_bound_is_a_recorded_loss_or_says_how_many_it_needs(fitted):
    losses = fitted.backtest().query("horizon == 1")["loss"].to_numpy()
    certificate = fitted.certificate_(0.1, about="next_period")
    assert certificate == next_loss_bound(losses, 0.1) >= np.quantile(losses, 0.9)
    assert "absolute error over the next month is at most" in str(certificate)
    assert str(certificate).endswith("if that month is like the last 24, with about 40 rows.")
    assert skmeta.get_certificate(fitted, 0.1, about="next_period") == certificate
    with pytest.raises(ValueError, match="needs 99 recorded months, and the record has 31"):
        fitted.certificate_(0.01, about="next_period")
    with pytest.raises(ValueError, match="needs 27 recorded months"):
        fitted.certificate_(0.1, about="next_period", horizon=3)


def test_too_few_periods_are_refused_with_the_number_needed():
    X, y, days = walks(30, 3)
    model = regressor(epochs=1).fit(X[days < 2], y[days < 2])
    with pytest.raises(ValueError, match="Fit on at least 3 days"):
        model.predict_interval(X[days == 2])
    model.update(X[days == 2], y[days == 2])
    tomorrow = X[days == 2].assign(day=pd.Timestamp("2024-01-04"))
    assert np.isfinite(model.predict_interval(tomorrow)).all()


def test_explain_adds_up_and_its_common_part_is_a_new_ids_answer(fitted):
    rows = SALES[MONTH == 48]
    parts = fitted.explain(rows)
    np.testing.assert_allclose(parts["common"] + parts["own"], fitted.predict(rows))
    np.testing.assert_allclose(parts["common"], fitted.predict(rows.assign(shop="new")))
    assert set(parts["labelled_rows"]) == {48} and parts.index.equals(rows.index)


def test_it_comes_back_whole_from_a_file_and_a_pickle(year, tmp_path):
    model = year[0]
    skmeta.save(model, tmp_path / "model")
    rows = SALES[MONTH == 59].assign(month=pd.Timestamp("2024-01-01"))
    for loaded in (skmeta.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(loaded.predict_interval(rows), model.predict_interval(rows))
        pd.testing.assert_frame_equal(loaded.backtest(), model.backtest())
        assert loaded.certificate_().to_dict() == model.certificate_().to_dict()


def test_a_monitor_of_periods_is_silent_until_the_losses_jump(fitted, tmp_path):
    def watched(noise):
        model = twin(fitted)
        monitor = Monitor(model, horizon=100)
        for month in range(48, 60):
            rows, y = SALES[month == MONTH], UNITS_SOLD[month == MONTH] * (1 + noise * (month % 2))
            monitor.update(rows[:10], y[:10]).update(rows[10:], y[10:])
            model.update(rows, y)
        return monitor

    calm, shaken = watched(0), watched(2)
    assert (calm.n_tasks_, calm.alarm_) == (12, None) and 3 <= shaken.alarm_ <= 8
    skmeta.save(shaken, tmp_path / "monitor")
    assert repr(skmeta.load(tmp_path / "monitor")) == repr(shaken)
    assert len(plot.plot_monitor(shaken).data_["recent"]) == 12


def test_the_pictures_show_the_models_own_numbers(fitted):
    matplotlib.use("Agg")
    rows = SALES[(MONTH >= 48) & (MONTH < 51)]
    data = plot.plot_id(fitted, "shop 2", rows).data_
    np.testing.assert_allclose(data["forecast"], fitted.predict(rows[1::40]))
    assert list(data["past"]) == list(UNITS_SOLD[1 : 48 * 40 : 40])
    assert list(plot.plot_backtest(fitted, horizon=2).data_["loss"]) == list(
        fitted.backtest().query("horizon == 2")["loss"]
    )
    matplotlib.pyplot.close("all")


def test_sets_for_known_ids_cover_each_class():
    X, y, days = walks(80, 30, step=0.1, noise=1.5)
    is_rare = y > np.quantile(y, 0.93)
    model = classifier().fit(X[days < 20], is_rare[days < 20])
    sets = []
    for day in range(20, 30):
        sets.append([model.predict_set(X[days == day], by_class=each) for each in (False, True)])
        model.update(X[days == day], is_rare[days == day])
    plain, by_class = np.concatenate(sets, axis=1)
    truth = is_rare[np.argsort(days, kind="stable")][-800:]
    assert plain[np.arange(800), truth.astype(int)].mean() > 0.87
    assert (
        plain[truth, 1].mean()
        < 0.6
        < 0.82
        < min(by_class[truth, 1].mean(), by_class[~truth, 0].mean())
    )


def test_a_target_that_is_mostly_zero_gets_its_total_and_beats_a_constant():
    X, _, days = walks(150, 40)
    truth = 50 * np.exp(X["x"].to_numpy() - 0.5)
    y = 1000.0 * np.random.default_rng(0).poisson(truth / 1000)
    predicted = regressor(epochs=10).fit(X[days < 36], y[days < 36]).predict(X[days >= 36])
    assert predicted.min() >= 0 and predicted.mean() == pytest.approx(truth.mean(), rel=0.25)
    assert rmse(predicted, truth[days >= 36]) < 0.8 * truth.std()


def test_the_forecast_of_a_random_walk_is_near_the_best_possible():
    X, y, days = walks(60, 30, step=0.5, noise=0.3)
    model = regressor(epochs=10).fit(X[days < 24], y[days < 24]).update(X, y)
    steady = (0.25 + np.sqrt(0.25**2 + 4 * 0.25 * 0.09)) / 2 + 0.09  # The Kalman filter's variance.
    assert rmse(model.predict(X[days >= 24]), y[days >= 24]) < 1.08 * np.sqrt(steady)


@pytest.mark.parametrize(
    ("times", "period"),
    [
        (pd.date_range("2020-01-31", periods=12, freq="ME"), "month"),
        (pd.period_range("2020Q1", periods=12, freq="Q"), "quarter"),
        (pd.bdate_range("2024-01-01", periods=15), "business day"),
        (pd.date_range("2024-01-01", periods=12, freq="15min"), 900),
        (2000 + np.arange(12) / 12, pytest.approx(1 / 12)),
    ],
    ids=["months", "quarters", "business days", "quarter hours", "fractions of years"],
)
def test_each_time_of_a_regular_table_is_a_period(times, period):
    X, y, days = walks(8, len(times))
    model = regressor(epochs=0, order="day").fit(X.assign(day=times[days]), y)
    assert model.period_ == period and set(model.backtest()["rows"]) == {8}


@given(st.sampled_from(UNITS), st.floats(-2e9, 4e9).map(round), st.sampled_from([0, 9 * 3600]))
def test_a_time_lies_between_the_starts_of_its_period_and_the_next(unit, time, offset):
    length = {"second": 1, "minute": 60, "hour": 3600, "week": 604800}.get(unit, 86400)
    calendar = Calendar(unit, length, -offset, True, offset)
    period = calendar.period_of(np.array([float(time)]))
    assert calendar.start_of(period) <= time < calendar.start_of(period + 1)


def scored(scores, period):
    return Scored(np.asarray(scores, float), np.ones(len(scores)), np.full(len(scores), period))


def test_a_threshold_owes_nothing_to_periods_within_its_horizon():
    tracker = Tracker(0.1, horizon=3)
    for period in range(6):
        tracker.step(period, [scored(np.full(20, 10.0 - period), period)])
    assert [tracker.threshold(period) for period in (2, 3, 7, 8)] == [np.inf, 10, 6, 5]


def test_the_tracker_takes_the_published_steps():
    tracker = Tracker(0.1, 1, start=scored(np.ones(10_000), 0))
    for period, missed in enumerate([3, 0, 1, 5]):
        tracker.step(period, [scored(9.0 * (np.arange(10) < missed), period)])
    thetas = np.log([tracker.threshold(period) for period in range(1, 5)])
    assert thetas == pytest.approx([0.2, 0.1, 0.1, 0.5])
    assert tracked_rank(np.arange(19.0, 0, -1), 0.1) == 18


@given(st.integers(0, 999), st.integers(1, 4), st.integers(0, 3))
def test_the_share_of_rows_missed_obeys_its_bound_under_any_drift(seed, horizon, delay):
    """Busy periods are the noisier ones, and the larger half of each period's scores come late."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice([12, 12, 12, 120], 200)
    scales = np.exp(rng.normal(0.03, 0.3, 200).cumsum()) * np.where(sizes > 12, 2, 1)
    halves = [
        np.split(np.sort(s * rng.exponential(size=n)), 2)
        for s, n in zip(scales, sizes, strict=True)
    ]
    tracker, came, issued, missed = Tracker(0.1, horizon), [], [], []
    for period in range(200):
        issued.append(tracker.threshold(period))
        parts = [(halves[p][half], p) for half, p in enumerate((period, period - delay)) if p >= 0]
        missed += [scores > issued[p] for scores, p in parts if issued[p] < np.inf]
        came.append(
            Scored(*map(np.concatenate, zip(*(scored(*part)[:3] for part in parts), strict=True)))
        )
        tracker.step(period, came[-24:])
    missed = np.concatenate(missed)
    excess = tracker.steps[-1].excess / len(missed)
    assert missed.mean() <= 0.1 + excess + 1e-12
    assert excess < 0.2


@given(st.integers(0, 999))
def test_a_smaller_delta_never_gives_a_lower_bound(seed):
    rng = np.random.default_rng(seed)
    losses = rng.gamma(10, size=45) * np.exp(rng.normal(0, 0.1, 45).cumsum())
    n_reserves = int(rng.integers(45))
    bounds = [
        next_loss_bound(losses, delta, n_reserves) for delta in np.sort(rng.uniform(0.01, 0.9, 8))
    ]
    assert bounds == sorted(bounds, reverse=True)


def test_the_next_loss_is_seldom_above_its_bound_also_when_losses_grow():
    rng = np.random.default_rng(0)
    for growth, most in ((0.0, 0.11), (0.02, 0.17)):
        losses = rng.gamma(10, size=(600, 80)) * np.exp(growth * np.arange(80))
        assert np.mean([own[-1] > next_loss_bound(own[:-1], 0.1) for own in losses]) < most
    untracked = np.sort(losses[:, -40:-1])[:, 35]
    assert np.mean(losses[:, -1] > untracked) > 0.25
