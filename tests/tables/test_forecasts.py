"""Forecasts in worlds whose truth is known: units, one-offs, ends, and whose history counts."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import poisson
from skorch.callbacks import Callback, EarlyStopping
from toy_tables import SEASON, classifier, off_by, regressor, shops, twin

from skmeta import GroupedRegressor, PACBUSMetaRegressor
from skmeta.tables import backtest
from skmeta.tables.forecasting.breaks import are_closed

# Units


@pytest.fixture(scope="module", params=["amounts", "signed"])
def world(request):
    X, truth, y, month = shops(sizes=np.geomspace(10, 1e5, 30))
    X["promotion"] = np.random.default_rng(1).random(len(X)) < 0.2
    y = y * (1 + 0.3 * X["promotion"].to_numpy())
    if request.param == "signed":
        y = y - truth / SEASON[month % 12]
    return X, y, month, regressor("shop", horizon=2).fit(X[month < 52], y[month < 52])


def answers(model, rows):
    return np.c_[model.predict(rows), model.predict_quantiles(rows, [0.5])]


@settings(max_examples=12)
@given(shop=st.integers(0, 29), power=st.floats(-9, 9))
def test_a_fitted_models_forecast_follows_one_ids_units_exactly(world, shop, power):
    X, y, month, model = world
    factors = np.where(X["shop"] == f"s{shop}", 10.0**power, 1)
    is_past = month < 52
    scaled = twin(model).update(X[is_past], (factors * y)[is_past])
    found = answers(scaled, X[~is_past]) / factors[~is_past, None]
    np.testing.assert_allclose(found, answers(model, X[~is_past]), rtol=1e-4)


@settings(max_examples=3)
@given(shop=st.integers(0, 29), factor=st.sampled_from([1e-4, 1e3, 1e6]))
def test_a_fit_follows_one_ids_units_and_hardly_moves_the_others(world, shop, factor):
    X, y, month, model = world
    factors = np.where(X["shop"] == f"s{shop}", factor, 1)
    is_past = month < 52
    scaled = regressor("shop", horizon=2).fit(X[is_past], (factors * y)[is_past])
    moved = scaled.predict(X[~is_past]) / factors[~is_past] - model.predict(X[~is_past])
    in_noise = np.abs(moved) / (0.05 * np.geomspace(10, 1e5, 30).repeat(2))
    assert in_noise.max() < 1 and in_noise.mean() < 0.25


def test_one_refund_years_ago_hardly_matters():
    X, truth, y, month = shops(sizes=np.geomspace(10, 1e5, 30))
    y[(X["shop"] == "s15") & (month == 7)] = -30
    model = regressor("shop").fit(X[month < 53], y[month < 53])
    errors = np.abs(model.predict(X[month == 53]) / truth[month == 53] - 1)
    assert model.target_ == "amount" and errors.mean() < 0.025 and errors.max() < 0.08


def test_a_steady_rise_with_rare_shocks_is_forecast_as_a_rise():
    rng = np.random.default_rng(0)
    truth = rng.uniform(40, 70, (60, 1)) + rng.uniform(0.1, 0.6, (60, 1)) * np.arange(40)
    y = truth + rng.normal(0, 0.05, truth.shape) - 15 * (rng.random(truth.shape) < 0.01)
    X = pd.DataFrame({"id": np.arange(60).repeat(40), "year": np.tile(np.arange(1980, 2020), 60)})
    is_last = X["year"] == 2019
    model = regressor(order="year").fit(X[~is_last], y.ravel()[~is_last])
    errors = np.abs(model.predict_quantiles(X[is_last], [0.5])[:, 0] - truth[:, -1])
    assert np.median(errors) < 0.06  # Last year's value is off by 0.35.


def test_the_median_of_counts_is_nearly_the_true_one():
    X, _, _, month = shops(60, 70)
    rng = np.random.default_rng(0)
    rates = np.exp(rng.normal(-1, 1.3, 60)).repeat(70)
    y, is_later = rng.poisson(rates), month >= 40
    model = regressor("shop", "auto").fit(X[~is_later], y[~is_later]).update(X, y)
    found, best = model.predict_quantiles(X[is_later], [0.5])[:, 0], poisson.median(rates[is_later])
    assert np.abs(found - y[is_later]).mean() < 1.05 * np.abs(best - y[is_later]).mean()
    assert model.predict(X[is_later]).sum() == pytest.approx(rates[is_later].sum(), rel=0.08)


def test_the_mean_and_the_median_of_a_skewed_target_are_both_learned():
    X, truth, y, month = shops(100, 50, noise=0.8, has_season=False)
    model = regressor("shop", "auto").fit(X[month < 44], y[month < 44]).update(X, y)
    means, medians = answers(model, X[month >= 44]).T / truth[month >= 44]
    assert means.mean() == pytest.approx(np.exp(0.8**2 / 2), rel=0.07)
    assert medians.mean() == pytest.approx(1, rel=0.12)


# One-offs and ends


@pytest.mark.parametrize("factor", [10, 0, -1])
def test_a_one_off_last_month_does_not_last(factor):
    X, truth, y, month = shops(has_season=False)
    y[(np.random.default_rng(0).random(len(y)) < 0.005) & (month < 50)] *= factor
    y[np.flatnonzero(month == 52)[:3]] *= factor
    model = regressor("shop").fit(X[month < 53], y[month < 53])
    assert off_by(model.predict(X[month == 53])[:3], truth[month == 53][:3]) < 0.15


@pytest.mark.parametrize(("factor", "n_months"), [(3, 2), (3, 4), (0.2, 4), (0, 4), (0, 9)])
def test_one_usual_month_shows_that_an_episode_is_over(factor, n_months):
    X, truth, y, month = shops()
    model = regressor("shop").fit(X[month < 43], y[month < 43])
    y[52 - n_months : 52] *= factor
    assert off_by(model.update(X, y).predict(X[53:54]), truth[53]) < 0.25


def test_intervals_follow_each_series_own_noise():
    X, truth, _, month = shops(8, 60)
    noise = np.resize([0.02, 0.2], 8).repeat(60)
    y = truth * np.exp(noise * np.random.default_rng(0).normal(size=len(X)))
    model = regressor("shop").fit(X[month < 59], y[month < 59])
    widths = np.ptp(model.predict_interval(X[month == 59]), axis=1) / truth[month == 59]
    assert 5 < widths[1::2].mean() / widths[::2].mean() < 15


@pytest.mark.parametrize("months_back", [1, 5, 19, 49])
def test_a_mistyped_value_does_not_spoil_its_series(months_back):
    X, truth, y, month = shops()
    y[53 - months_back] = 1e9
    model = regressor("shop").fit(X[month < 53], y[month < 53])
    assert off_by(model.predict(X[53:54]), truth[53]) < 0.15


@pytest.mark.parametrize("factor", [3, 0.2, 1000])
def test_a_new_level_is_believed_after_two_months(factor):
    X, truth, y, month = shops()
    is_moved = (X["shop"] == "s0").to_numpy() & (month >= 51)
    model = regressor("shop").fit(X[month < 51], y[month < 51]).update(X, y * factor**is_moved)
    is_asked = is_moved & (month == 53)
    share_of_jump = (model.predict(X[is_asked]) / truth[is_asked] - 1) / (factor - 1)
    assert share_of_jump == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("n_closed", [1, 30])
@pytest.mark.parametrize("n_months", [1, 3])
def test_a_closure_does_not_come_back_on_its_anniversary(n_closed, n_months):
    X, truth, y, month = shops()
    is_closed = np.arange(len(X)) < 54 * n_closed
    y[is_closed & (month >= 39) & (month < 39 + n_months)] = 0
    model = regressor("shop", horizon=3).fit(X[month < 51], y[month < 51])
    is_asked = is_closed & (month >= 51)
    assert off_by(model.predict(X[is_asked]), truth[is_asked]) < 0.08


def test_a_shop_that_has_closed_is_forecast_as_zero_for_good():
    X, truth, y, month = shops(n_months=160)
    is_closed = (X["shop"] == "s0").to_numpy() & (month >= 48)
    model = regressor("shop").fit(X[month < 48], y[month < 48]).update(X, y * ~is_closed)
    is_asked = is_closed & (month >= 51)
    assert (model.predict(X[is_asked]) < 0.02 * truth[is_asked]).all()
    assert (model.predict_interval(X[is_asked])[:, 0] == 0).all()


def test_a_shop_that_closes_each_winter_opens_again():
    X, truth, y, month = shops(n_months=52)
    is_shut = (X["shop"] == "s0").to_numpy() & np.isin(month % 12, [10, 11, 0, 1, 2])
    model = regressor("shop").fit(X[month < 51], (y * ~is_shut)[month < 51])
    assert off_by(model.predict(X[51:52]), truth[51]) < 0.2
    assert model.predict(X[49:50]) < 0.15 * truth[49]


@pytest.mark.parametrize(("launch", "target"), [(13, "auto"), (18, "count"), (24, "count")])
def test_counts_that_start_with_zeros_are_forecast_at_their_rate(launch, target):
    X, _, _, month = shops(12, 25)
    y = np.random.default_rng(0).poisson(4, len(X)) * (month >= launch)
    model = regressor("shop", target=target).fit(X[month < 24], y[month < 24])
    assert model.predict(X[month == 24]).mean() == pytest.approx(4 * (launch < 24), abs=1)


@pytest.mark.parametrize("zeros", [range(37), range(32, 38), range(25, 36)])
def test_a_shop_that_has_just_opened_or_reopened_is_forecast_at_its_level(zeros):
    X, truth, y, month = shops(28, 40)
    is_own = X["shop"].isin(["s3", "s7"]).to_numpy()
    y[is_own & np.isin(month, zeros)] = 0
    model, is_asked = regressor("shop").fit(X[month < 39], y[month < 39]), is_own & (month == 39)
    low, high = model.predict_interval(X[is_asked]).T
    assert off_by(model.predict(X[is_asked]), truth[is_asked]) < 0.1
    assert (low < truth[is_asked]).all() and (truth[is_asked] < high).all()


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 9)), min_size=1, max_size=4))
def test_a_closure_is_a_long_run_of_zeros_between_a_full_season_and_a_later_amount(runs):
    y, expected = [], []
    for n_open, n_zeros in runs:
        y += [1] * n_open
        is_closure = n_zeros > 4 and len(y) >= 14 and all(y[-14:])
        expected += [False] * n_open + [is_closure] * n_zeros
        y += [0] * n_zeros
    assert list(are_closed(np.array([[*y, 1]]), season=14)[0]) == [*expected, False]
    assert not are_closed(np.array([[*y, 0]]), season=14)[0, -1]


# Whose history


@pytest.mark.parametrize("kind", ["with zeros", "signed"])
def test_a_giant_shop_leaves_the_forecast_of_a_short_history_alone(kind):
    X, truth, y, month = shops(28, 40)
    y = y - truth.mean() if kind == "signed" else y * ~(X["shop"].isin(["s1", "s2"]) & (month > 20))
    is_past = (month < 39) & ((X["shop"] != "s9") | (month == 38))
    asked = X[(month == 39) & (X["shop"] == "s9")]
    usual, beside_giant = (
        regressor("shop").fit(X[is_past], each[is_past]).predict(asked)[0]
        for each in (y, y * np.where(X["shop"] == "s0", 1e4, 1))
    )
    assert abs(beside_giant - usual) < 0.2 * truth[asked.index[0]]


def test_a_new_line_is_forecast_from_that_line_in_other_shops_and_its_own_shops_size():
    X, truth, y, month = shops(20, 30, has_season=False)
    X = pd.concat([X.assign(line=name) for name in ("food", "toys", "cards")], ignore_index=True)
    truth, y = (np.outer([20, 4, 1], each).ravel() for each in (truth, y))
    is_new = (X["shop"] + X["line"]).isin(["s0food", "s1food", "s2toys", "s3cards", "s4cards"])
    is_last = np.tile(month == 29, 3)
    model = regressor("shop").fit(X[~is_last & ~is_new], y[~is_last & ~is_new])
    ratios = model.predict(X[is_last & is_new]) / truth[is_last & is_new]
    assert np.abs(np.log(ratios)).max() < np.log(2)


@pytest.mark.parametrize(
    "columns",
    [
        lambda series: {"line": np.array(["food", "drink", "gifts"])[series % 3]},
        lambda series: {"product": 1000 + series},
        lambda series: {"size": series % 2, "colour": np.array(list("rgb"))[series // 2 % 3]},
        lambda series: {"pack": np.array([0.25, 0.5, np.nan])[series % 3]},
    ],
    ids=["names", "each shop's own numbers", "two columns", "fractions and a gap"],
)
def test_each_line_of_a_shop_is_forecast_from_its_own_rows(columns):
    X, truth, y, month = shops(36)
    series = np.arange(len(X)) // 54
    named = columns(series)
    X = X.assign(shop=series // (3 * len(named)), rain=month * series % 7 < 2, **named)
    model = regressor("shop").fit(X[month < 52], y[month < 52])
    model.update(X[month == 52], y[month == 52])
    rows = X[month == 53]
    forecast = model.predict(rows)
    assert off_by(forecast, truth[month == 53]) < 0.025
    np.testing.assert_allclose(model.predict(rows[4:5]), forecast[4])
    assert model.backtest()["naive_loss"].mean() < 2 * model.backtest()["loss"].mean()


def test_lines_are_named_by_text_before_a_cost_also_if_one_shop_alone_has_them():
    X, truth, y, month = shops(90, 30)
    series = np.arange(len(X)) // 30
    line = np.where(series < 3, series, 0)
    X = X.assign(shop=series - line, cost=5 + line, line=np.array(["food", "NA", "gifts"])[line])
    model = regressor("shop").fit(X[month < 29], y[month < 29])
    rows = X[month == 29][:3]
    later = rows.assign(cost=rows["cost"] + 1, line=["Food", None, "gifts"])
    assert off_by(model.predict(later), truth[month == 29][:3]) < 0.06
    of_new_line = model.predict(rows[:1].assign(line="toys"))
    assert truth[month == 29][:3].min() < of_new_line < truth[month == 29][:3].max()


@pytest.fixture(scope="module")
def ragged():
    X, _, y, month = shops(12, 260)
    rng = np.random.default_rng(0)
    X["price"] = rng.uniform(1, 2, len(X))
    y = y / X["price"].to_numpy()
    is_kept = rng.random(len(X)) < np.linspace(0.3, 1, 12).repeat(260)
    model = regressor("shop").fit(X[is_kept & (month < 60)], y[is_kept & (month < 60)])
    X.loc[(month >= 60) & (X.index >= 8 * 260), "price"] = np.nan
    return X, model.update(X[is_kept], y[is_kept])


@pytest.mark.filterwarnings("ignore:The columns")
@settings(max_examples=25)
@given(st.lists(st.integers(0, 12 * 260 - 1), min_size=1, max_size=4))
def test_a_row_is_answered_alone_as_among_others(ragged, places):
    X, model = ragged
    np.testing.assert_allclose(model.predict(X.iloc[places]), model.predict(X)[places], rtol=1e-6)


def test_each_line_of_classes_is_forecast_from_its_own_rows():
    X, _, _, month = shops(60, 20)
    series = np.arange(len(X)) // 20
    X = X.assign(shop=series // 3, line=series % 3)
    truth = np.random.default_rng(0).random(60)[series] < 0.5
    model = classifier("shop").fit(X[month < 19], truth[month < 19])
    assert model.score(X[month == 19], truth[month == 19]) == 1


def test_a_new_shop_gets_the_season_of_its_format():
    rng = np.random.default_rng(0)
    X, _, y, month = shops(96, 60, noise=0.1, has_season=False)
    town, kind = np.divmod(np.arange(len(X)) // 60, 6)
    X = X.drop(columns="shop").assign(town=town, format=kind)
    pattern = rng.normal(0, 0.3, (6, 12))[kind, month % 12]
    logs, y = np.log(y), y * np.exp(pattern)
    is_old, is_new = (town < 13) & (month < 48), (town >= 13) & (month >= 48)
    model = regressor(["town", "format"]).fit(X[is_old], y[is_old]).update(X[is_new], y[is_new])
    so_far = logs[is_new].reshape(-1, 12).cumsum(1)[:, :-1] / np.arange(1, 12)
    is_asked = is_new & (month > 48)
    knowing_the_season = np.exp(so_far.ravel() + pattern[is_asked])
    assert off_by(model.predict(X[is_asked]), y[is_asked]) < 1.2 * off_by(
        knowing_the_season, y[is_asked]
    )


def test_the_parts_of_a_forgotten_id_leave_no_name():
    X, _, y, _ = shops(12, 12)
    X = X.assign(shop=np.where(X.index < 72, "Aberdeen", "Bath"), till=X.index // 12 % 6)
    model = regressor(["shop", "till"], epochs=0).fit(X, y)
    assert b"aberdeen" in pickle.dumps(model).lower()
    model.forget([("Aberdeen", till) for till in range(6)])
    assert b"aberdeen" not in pickle.dumps(model).lower()


@pytest.mark.parametrize("n_gaps", [0, 2])
def test_a_column_that_turns_blank_keeps_its_latest_value_and_says_so(n_gaps):
    X, truth, y, month = shops(has_season=False)
    rng = np.random.default_rng(0)
    discount = np.where(rng.random(len(X)) < 0.2, 0.8, 1)
    X["price"] = rng.uniform(5, 15, 30).repeat(54) * discount
    X["shelf"] = rng.choice(["top", "low"], len(X))
    X.loc[np.arange(n_gaps), "price"] = np.nan
    y, truth = y / discount**2, truth / discount**2
    model = regressor("shop").fit(X[month < 52], y[month < 52])
    rows, before = X[month == 52], X[month == 51]
    with pytest.warns(UserWarning, match=r"\['price', 'shelf'\] had hardly any gaps in fit"):
        forecast = model.predict(rows.assign(price=np.nan, shelf=None))
    kept = rows.assign(price=before["price"].to_numpy(), shelf=before["shelf"].to_numpy())
    np.testing.assert_allclose(forecast, model.predict(kept))
    with pytest.warns(UserWarning, match="'price'"):
        model.update(rows.assign(price=np.nan), y[month == 52])
    assert off_by(model.predict(X[month == 53]), truth[month == 53]) < 0.06


def test_intervals_and_sets_allow_for_what_a_blank_column_may_have_held():
    X, _, y, month = shops(100, 40, has_season=False)
    X["promotion"] = 1.0 * (np.random.default_rng(0).random(len(X)) < 0.4)
    X["noise"] = np.random.default_rng(1).normal(size=len(X))
    y, is_high, is_last = y * (1 + X["promotion"]), X["promotion"] > 0, month == 39
    rows, blank = X[is_last], X[is_last].assign(promotion=np.nan)
    numbers = regressor("shop").fit(X[~is_last], y[~is_last])
    classes = classifier("shop").fit(X[~is_last], is_high[~is_last])
    with pytest.warns(UserWarning, match="had hardly any gaps"):
        low, high = numbers.predict_interval(blank).T
        sets, probabilities = classes.predict_set(blank), classes.predict_proba(blank)
        of_idle_column = numbers.predict_interval(rows.assign(noise=np.nan))
    assert np.isfinite(high).all() and np.mean((low <= y[is_last]) & (y[is_last] <= high)) >= 0.9
    assert sets[np.arange(100), 1 * is_high[is_last]].mean() >= 0.85
    assert probabilities.max(1).mean() < 0.85 and np.allclose(probabilities.sum(1), 1)
    assert np.diff(of_idle_column).mean() < 1.25 * np.diff(numbers.predict_interval(rows)).mean()


@pytest.mark.filterwarnings("ignore:The columns")
def test_intervals_stay_wide_while_a_column_stays_blank_and_for_an_id_without_rows():
    X, _, y, month = shops(60, 44, sizes=np.full(60, 100), has_season=False)
    X["promotion"] = 1.0 * (np.random.default_rng(0).random(len(X)) < 0.4)
    y, blank = y * (1 + X["promotion"].to_numpy()), X.assign(promotion=np.nan)
    model = regressor("shop").fit(X[month < 30], y[month < 30])
    low, high = model.predict_interval(blank[month == 29].assign(shop="new")).T
    assert np.mean((low <= y[month == 29]) & (y[month == 29] <= high)) >= 0.85
    for now in range(30, 44):
        low, high = model.predict_interval(blank[month == now]).T
        assert np.mean((low <= y[month == now]) & (y[month == now] <= high)) >= 0.78
        model.update(blank[month == now], y[month == now])


@pytest.mark.filterwarnings("ignore:The columns")
@pytest.mark.parametrize("name", ["new", None])
def test_a_line_that_is_not_known_may_be_like_any_of_its_ids(name):
    X, _, y, month = shops(20, 30, has_season=False)
    X = pd.concat([X.assign(line="tea"), X.assign(line="cake")], ignore_index=True)
    y, is_last = np.append(y, 2 * y), np.tile(month == 29, 2)
    model = regressor("shop").fit(X[~is_last], y[~is_last])
    low, high = model.predict_interval(X[is_last].assign(line=name)).T
    assert np.mean((low <= y[is_last]) & (y[is_last] <= high)) >= 0.9
    assert np.median(np.diff(model.predict_interval(X[is_last]))[:, 0] / y[is_last]) < 0.3


def test_the_sets_of_a_sure_classifier_hold_its_answer():
    X, _, _, month = shops(60, 37)
    rng = np.random.default_rng(0)
    X["promotion"] = rng.random(len(X)) < 0.3
    y = 1 * (rng.random(len(X)) < 0.05 + 0.9 * X["promotion"].to_numpy())
    model, rows = classifier("shop", epochs=10).fit(X[month < 36], y[month < 36]), X[month == 36]
    sets = model.predict_set(rows)
    assert sets[np.arange(60), model.predict(rows)].all()
    covered = model.update(rows, y[month == 36]).backtest()["covered"].iloc[-1]
    assert covered == pytest.approx(sets[np.arange(60), y[month == 36]].mean()) and covered > 0.85


def test_equal_rows_are_all_recorded_however_the_backtest_is_cut(monkeypatch):
    monkeypatch.setattr(backtest, "_ROWS_PER_PASS", 7)
    X, _, y, _ = shops(4, 12)
    model = regressor("shop", epochs=0).fit(pd.concat([X, X]), np.append(y, 1.1 * y))
    assert set(model.backtest()["rows"]) == {8}


def test_a_series_that_ignores_a_promotion_is_not_given_one():
    X, truth, y, month = shops(has_season=False)
    X["promotion"] = (np.random.default_rng(0).random(len(X)) < 0.25) | (month == 53)
    lift = 1 + 0.5 * (X["promotion"].to_numpy() & (np.arange(len(X)) >= 3 * 54))
    model = regressor("shop").fit(X[month < 53], (y * lift)[month < 53])
    errors = model.predict(X[month == 53]) / (truth * lift)[month == 53] - 1
    assert np.abs(errors).max() < 0.1


# The yardstick, and training


@pytest.mark.parametrize(
    ("pattern", "name", "lag"),
    [("season", "the mean of earlier seasons", 12), ("walk", "the latest value", 1)],
)
def test_the_backtest_is_read_against_the_best_simple_rule(pattern, name, lag):
    X, _, y, month = shops(n_months=60)
    if pattern == "walk":
        y = np.random.default_rng(0).normal(size=(30, 60)).cumsum(1).ravel()
    model = regressor("shop").fit(X, y)
    plain = np.abs(y - np.roll(y, lag))[month >= 48].mean()
    assert model.naive_ == name
    assert 0.7 * plain < model.backtest()["naive_loss"][-12:].mean() < 1.01 * plain


def test_early_stopping_ends_the_training_and_ctrl_c_ends_the_fit():
    class Interrupt(Callback):
        def on_epoch_end(self, net, **_):
            raise KeyboardInterrupt

    def fitted(callback):
        X, _, y, _ = shops(12, 12)
        return GroupedRegressor("shop", PACBUSMetaRegressor(callbacks=[callback])).fit(X, y)

    model = fitted(EarlyStopping(patience=1, threshold=0.99))
    assert len(model._model.for_fitted_ids.predictor.forecaster.perceptron.history) == 2
    with pytest.raises(KeyboardInterrupt):
        fitted(Interrupt())
