"""Every spelling of a period is that period, on the local clock."""

import io
from itertools import product
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from toy_tables import classifier, off_by, regressor, shops, twin

from skmeta import load, save
from skmeta.data.fields import Field
from skmeta.data.month_days import repeats_monthly
from skmeta.data.schema import RawTable, Schema
from skmeta.tables.base import table_model_of
from skmeta.tables.fit import certified_ids
from skmeta.tables.periods import Calendar

ZONES = ["Europe/London", "America/New_York", "America/Havana", "Australia/Sydney", "Asia/Kolkata"]


def table(times, shape=1.0, n_ids=6):
    rng = np.random.default_rng(0)
    ids, places = np.divmod(np.arange(n_ids * len(times)), len(times))
    truth = np.exp(rng.normal(5, 0.5, n_ids))[ids] * np.resize(shape, len(times))[places]
    X = pd.DataFrame({"id": ids, "time": times[places]})
    return X, truth, truth * np.exp(rng.normal(0, 0.05, len(X))), places


def number(form):
    return lambda dates: dates.dt.strftime(form).astype(int)


def text(form):
    return lambda dates: dates.dt.strftime(form)


def last_days(unit):
    return lambda dates: dates.dt.to_period(unit).dt.end_time.dt.floor("s")


def mid_month(dates):
    return dates + pd.Timedelta(days=14)


SPELLINGS = {
    "MS": [
        last_days("M"),
        mid_month,
        lambda dates: dates.dt.to_period("M"),
        *map(text, ["%b-%y", "%B %Y", "%Y-%m", "%m/%Y", "%YM%m"]),
        number("%Y%m"),
    ],
    "W-MON": [
        last_days("W"),
        lambda dates: dates.dt.to_period("W").astype(str),
        text("%G-W%V"),
        number("%G%V"),
    ],
    "QS": [last_days("Q"), lambda dates: dates.dt.to_period("Q").astype(str)],
    "D": [last_days("D"), text("%a %b %d %Y"), text("%d.%m.%Y"), number("%Y%m%d")],
}


@pytest.fixture(scope="module", params=list(SPELLINGS))
def dated(request):
    times = pd.date_range(end="2021-01-10", periods=40, freq=request.param)
    X, _, y, places = table(times, [1, 1.5, 0.7, 1.1])
    model = regressor(epochs=1, order="time").fit(X[places < 38], y[places < 38])
    return SPELLINGS[request.param], X, y, places, model


def test_a_fit_is_the_same_in_every_spelling(dated):
    spellings, X, y, places, model = dated
    for spelled in spellings:
        other = X.assign(time=spelled(X["time"]))
        fitted = regressor(epochs=1, order="time").fit(other[places < 38], y[places < 38])
        pd.testing.assert_frame_equal(fitted.backtest(), model.backtest())
        for rows in (other, X):
            np.testing.assert_array_equal(fitted.predict(rows), model.predict(X))


@settings(max_examples=15)
@given(data=st.data())
def test_later_rows_may_spell_their_periods_in_any_other_way(dated, data):
    spellings, X, y, places, model = dated
    as_dates = [each for each in spellings if each(X["time"]).dtype.kind != "i"]
    asked = X.assign(time=data.draw(st.sampled_from(as_dates))(X["time"]))
    as_names = st.sampled_from([each for each in as_dates if each is not mid_month])
    first, second = (X.assign(time=data.draw(as_names)(X["time"])) for _ in "12")
    expected = twin(model).update(X[places < 39], y[places < 39])
    corrected = twin(model).update(first[places < 39], 3 * y[places < 39])
    corrected.update(second[places < 39], y[places < 39])
    np.testing.assert_array_equal(corrected.predict_interval(asked), expected.predict_interval(X))
    pd.testing.assert_frame_equal(corrected.backtest(), expected.backtest())


def test_several_times_in_one_period_stay_apart():
    X, _, y, places = table(pd.date_range("2024-01-01", periods=42))
    model = regressor(epochs=0, period="week").fit(X, y)
    assert list(model.explain(X)["labelled_rows"]) == list(places)


def test_two_moments_within_a_whole_period_are_both_kept():
    X, _, y, places = table(pd.date_range("2024-01-01", periods=12))
    model = regressor(epochs=0).fit(X[places < 10], y[places < 10])
    for hours in (9, 17, 17):
        model.update(X[10:11].assign(time=X["time"] + pd.Timedelta(hours=hours)), [100])
    assert model.explain(X[11:12])["labelled_rows"].item() == 12

    X, _, y, _ = table(pd.date_range("2023-10-16", periods=6, freq="28D"))
    assert regressor(epochs=0).fit(X, y).period_ == 28 * 86400


def through_csv(X):
    return pd.read_csv(io.StringIO(X.to_csv(index=False)))


USUAL_CHANGES = [
    ("Europe/Berlin", "2024-10-27"),
    ("America/Chicago", "2024-11-03"),
    ("Asia/Jerusalem", "2024-10-27"),
    ("America/Santiago", "2024-04-07"),
]
ODD_CHANGES = [
    ("Australia/Lord_Howe", "2024-04-07"),
    ("Pacific/Chatham", "2024-04-07"),
    ("Antarctica/Troll", "2024-10-27"),
]


@pytest.mark.parametrize(
    ("change", "written", "n_fitted"),
    [
        *product(USUAL_CHANGES, [pd.DataFrame, through_csv], [90, 120]),
        *product(ODD_CHANGES, [pd.DataFrame], [90, 120]),
        *product(ODD_CHANGES, [through_csv], [120]),
    ],
)
def test_no_later_label_is_seen_in_a_span_that_comes_twice(change, written, n_fitted):
    zone, day = change
    X, _, y, places = table(pd.date_range(end=f"{day} 04:00", periods=120, freq="15min", tz=zone))
    X = written(X)
    model = regressor(epochs=0).fit(X[places < n_fitted], y[places < n_fitted])
    for start in range(n_fitted, 120, 3):
        model.update(X[places // 3 == start // 3], y[places // 3 == start // 3])
    assert model.period_ == 900 and list(model.explain(X)["labelled_rows"]) == list(places)


@settings(max_examples=12)
@given(st.sampled_from(ZONES), st.integers(0, 364), st.integers(1, 400))
def test_offsets_in_text_keep_their_order_and_their_hours_all_year(zone, start, n_days):
    first = pd.Timestamp("2023-01-01", tz="UTC") + pd.Timedelta(days=start)
    moments = pd.Series(pd.date_range(first, periods=48 * (n_days + 360), freq="30min"))
    local = moments.dt.tz_convert(zone)
    texts = local.astype(str)
    times = Field.of("time", texts[: 48 * n_days]).read(texts)
    assert (np.diff(times) > 0).all()
    clock = local.dt.tz_localize(None) - pd.Timestamp(0)
    np.testing.assert_array_equal(times // 3600, clock // pd.Timedelta(hours=1))


@settings(max_examples=30)
@given(st.sampled_from(sorted(available_timezones())), st.integers(1990, 2030))
@example("Antarctica/Casey", 2019)  # Back by three hours.
@example("Pacific/Kwajalein", 1969)  # Back by 23 hours.
@example("Australia/Lord_Howe", 2024)  # Back by half an hour.
def test_any_zone_keeps_the_order_of_moments_and_shows_each_time_at_its_first_coming(zone, year):
    quarters = pd.date_range(f"{year}", periods=96 * 366, freq="15min", tz="UTC")
    moments = quarters.union(quarters - pd.Timedelta("100ms")).tz_convert(ZoneInfo(zone))
    times = Field.of("time", moments.to_series()).read(moments.to_series(), True)
    assert (np.diff(times) > 0).all()
    clock = (moments.tz_localize(None) - pd.Timestamp(0)).total_seconds().to_numpy()
    np.testing.assert_allclose(times, np.maximum.accumulate(clock), rtol=0, atol=1)


def in_zones(X, zones):
    times = zip(X["time"], np.broadcast_to(zones, len(X)), strict=True)
    return X.assign(time=[str(time.tz_localize(zone)) for time, zone in times])


@pytest.mark.parametrize("zone", ["Europe/London", "Asia/Tokyo", "America/Los_Angeles"])
@pytest.mark.parametrize("hour", [0, 9])
@pytest.mark.parametrize("usual", [["Europe/Berlin"], ["Europe/Berlin", "America/Chicago"]])
def test_a_certified_id_in_another_zone_moves_no_forecast_of_a_new_id(usual, hour, zone):
    X, _, y, _ = table(MONTHS[:30] + pd.Timedelta(hours=hour), np.arange(12) + 5, n_ids=12)
    zones = np.resize(usual, 12)[X["id"]]
    is_moved = X["id"] == np.flatnonzero(certified_ids("auto", 12, seed=0))[0]
    new = in_zones(X.assign(id=X["id"] + 100), zones)
    forecasts = [
        regressor(epochs=1).fit(in_zones(X, each), y).update(new, y).predict(new)
        for each in (zones, np.where(is_moved, zone, zones))
    ]
    np.testing.assert_array_equal(*forecasts)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Los_Angeles"])
def test_the_fitted_ids_are_read_alike_whichever_of_them_are_certified(zone, tmp_path):
    X, _, y, places = table(pd.date_range("2024-01-10 06:00", "2024-04-05 06:00"), n_ids=12)
    is_moved = X["id"] == np.flatnonzero(certified_ids("auto", 12, seed=0))[0]
    X, is_past = in_zones(X, np.where(is_moved, zone, "Europe/Berlin")), places < 70
    model = regressor(epochs=1).fit(X[is_past], y[is_past]).update(X[~is_past], y[~is_past])
    assert list(model.explain(X)["labelled_rows"]) == list(places)
    uncertified = regressor(epochs=1).set_params(estimator__prior_size=1.0)
    uncertified.fit(X[is_past], y[is_past]).update(X[~is_past], y[~is_past])
    np.testing.assert_array_equal(model.predict(X), uncertified.predict(X))

    both = pd.concat([X, X[~is_moved].assign(id=X["id"] + 100)])
    model.update(both[len(X) :], y[~is_moved])
    assert list(model.explain(both)["labelled_rows"]) == [*places, *places[~is_moved]]
    save(model, tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").predict(both), model.predict(both))


def test_one_odd_row_leaves_the_other_times_names_for_their_months():
    X, _, y, places = table(MONTHS[:30])
    odd = X[:1].assign(time=mid_month(X["time"]))
    model = regressor(epochs=0).fit(pd.concat([X, odd]), np.append(y, 100))
    counts = model.explain(X.assign(time=last_days("M")(X["time"])))["labelled_rows"]
    assert list(counts) == list(places + ((X["id"] == 0) & (places > 0)))


def test_a_moment_in_utc_is_its_local_time_or_is_refused_if_that_is_unknown():
    hours = pd.date_range("2024-07-01", "2025-03-31", freq="h", tz="Europe/Athens").to_series()
    texts, in_utc = hours.astype(str), hours.dt.tz_convert("UTC").astype(str)
    field = Field.of("time", texts[:-100])
    np.testing.assert_array_equal(field.read(in_utc, True), field.read(texts, True))

    days = pd.date_range("2024-08-01", "2024-11-06", tz="Europe/Berlin")
    X, _, y, places = table(days)
    in_utc = X.assign(time=X["time"].dt.tz_convert("UTC"))
    model = regressor(epochs=0).fit(through_csv(X)[places < 60], y[places < 60])
    assert list(model.explain(in_utc[:61])["labelled_rows"]) == list(range(61))
    with pytest.raises(ValueError, match=r"'time' was in UTC\+2.*2024-10-27 23:00.*tz_convert"):
        model.update(in_utc, y)


@pytest.mark.parametrize(
    ("zone", "other", "change"),
    [
        ("Europe/London", "UTC", "2024-03-31"),
        ("UTC", "Europe/London", "2024-03-31"),
        ("Africa/Lagos", "UTC", "2024-10-27"),
        ("America/Denver", "America/Phoenix", "2024-03-10"),
        ("Europe/Berlin", "UTC", "2024-10-27"),
    ],
)
def test_an_id_keeps_its_clock_so_no_notation_shows_a_row_its_label(zone, other, change, tmp_path):
    start = pd.Timestamp(change, tz=zone) - pd.Timedelta(days=4)
    X, _, y, places = table(pd.date_range(start, periods=140, freq="h"), n_ids=3)
    own, converted = (X.assign(time=X["time"].dt.tz_convert(z).astype(str)) for z in (zone, other))
    model = regressor(epochs=0).fit(own[places < 80], y[places < 80])
    save(model.update(own[places >= 80], y[places >= 80]), tmp_path / "model")
    for each in (model, load(tmp_path / "model")):
        assert list(each.explain(converted)["labelled_rows"]) == list(places)
        np.testing.assert_array_equal(each.predict(converted), model.predict(own))
    assert not table_model_of(model.forget([0, 1, 2])).clocks_by_id


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.floats(0.1, 0.9))
def test_notations_may_mix_within_an_id_and_another_id_keeps_its_own_clock(seed, share):
    moments = pd.Series(pd.date_range("2024-03-29", periods=120, freq="h", tz="UTC"))
    utc, london = moments.astype(str), moments.dt.tz_convert("Europe/London").astype(str)
    mixed = london.mask(np.append(np.random.default_rng(seed).random(119) < share, False), utc)
    X = pd.DataFrame({"id": np.repeat([0, 1], 120), "time": [*mixed, *utc]})
    schema = Schema.of(RawTable.of(X[:24]), "id", "time")
    on_the_wall = pd.to_datetime(pd.concat([london, utc]).str[:19]) - pd.Timestamp(0)
    for needs_time in (True, False):  # As `update` reads, and as `fit` reads certified ids.
        times = schema.read(RawTable.of(X), needs_time).times
        np.testing.assert_array_equal(times, on_the_wall.dt.total_seconds())


@pytest.mark.parametrize("zone", ["UTC", "Africa/Johannesburg"])
def test_a_clock_that_never_changes_keeps_its_times(zone):
    times = pd.date_range("2024-10-01", "2024-11-10", freq="15min", tz=zone).to_series()
    read = Field.of("time", times.astype(str)[:500]).read(times.astype(str), True)
    assert set(np.diff(read)) == {900}


def test_days_in_several_zones_stay_their_days_when_summer_time_begins():
    days = pd.date_range("2024-03-01", "2024-04-03")
    X, _, y, places = table(days)
    zones = np.array(["Europe/London", "Europe/Berlin"])[X["id"] % 2]
    X["time"] = [str(day.tz_localize(zone)) for day, zone in zip(X["time"], zones, strict=True)]
    model = regressor(epochs=0).fit(X[places < 25], y[places < 25])
    record = model.update(X[places >= 25], y[places >= 25]).backtest()
    assert set(record["rows"]) == {6} and list(record["period"][-9:]) == list(days[-9:])


@pytest.mark.skipif(pd.__version__ < "3", reason="pandas 2 parses only the years 1677 to 2262")
@pytest.mark.parametrize("never", ["9999-12-31 23:59:59-05:00", "0001-01-01 00:00:00+00:00"])
def test_a_date_that_stands_for_never_may_have_an_offset(never):
    X, _, y, _ = table(MONTHS[:12])
    X["until"] = np.where(X["id"] == 0, never, "2024-05-01 00:00:00+00:00")
    assert np.isfinite(regressor(epochs=0).fit(X, y).predict(X)).all()


def test_certified_ids_have_no_say_in_how_the_model_for_new_ids_reads_time():
    X, _, y, places = table(MONTHS[:30], [1, 1.5, 0.7], n_ids=12)
    X["time"] = mid_month(X["time"])
    model = regressor(epochs=1).fit(X, y)
    certified = np.flatnonzero(certified_ids("auto", 12, seed=0))[0]
    # These rows show that the id's times are no names for months.
    extra = X[(X["id"] == certified) & (places >= 5)].assign(time=MONTHS[5:30])
    other = regressor(epochs=1).fit(pd.concat([X, extra]), np.append(y, np.full(25, 100)))
    new, y = X.assign(id=99)[:30], y[:30]
    for each in (model, other):
        each.update(new[:20], y[:20])
    np.testing.assert_array_equal(other.predict(new), model.predict(new))
    asked = X[X["id"] == certified].assign(time=MONTHS[5] + pd.Timedelta(days=20))[:1]
    assert [each.explain(asked)["labelled_rows"].item() for each in (model, other)] == [5, 7]


def test_numbers_that_are_no_periods_are_numbers_or_are_refused_with_the_remedy():
    weeks = np.r_[201940:201953, 202000:202010]  # A week 0 is not ISO's.
    X, _, y, _ = table(weeks)
    with pytest.raises(ValueError, match=r"'time' seems to hold a year and a week.*period=1"):
        regressor(order="time").fit(X, y)
    assert regressor(epochs=0, order="time", period=1).fit(X, y).schema_["time"] == "number"

    X, _, y, places = table(np.r_[202001:202014])
    model = regressor(epochs=0, order="time").fit(X[places < 12], y[places < 12])
    with pytest.raises(ValueError, match=r"'time' held dates written as YYYYMM.*period='week'"):
        model.predict(X[places == 12])
    model.set_params(period="week").fit(X[places < 12], y[places < 12])
    assert np.isfinite(model.predict_interval(X[places == 12])).all()


@pytest.mark.parametrize("written", [pd.DataFrame, through_csv])
@pytest.mark.parametrize("day", ["2024-10-27", "2024-10-28", "2024-03-31", "2024-04-01"])
def test_hours_follow_the_local_clock_when_it_changes(day, written):
    hours = pd.date_range(end=f"{day} 23:00", periods=24 * 16, freq="h", tz="Europe/Berlin")
    X, truth, y, _ = table(hours, np.where((hours.hour >= 8) & (hours.hour < 18), 3, 1), 3)
    is_past = (X["time"].dt.tz_localize(None) < day).to_numpy()
    X = written(X)
    model = regressor(horizon=24).fit(X[is_past], y[is_past])
    assert np.abs(model.predict(X[~is_past]) / truth[~is_past] - 1).max() < 0.1
    assert np.isfinite(model.predict_interval(X[~is_past])).all()


@pytest.mark.parametrize("written", [pd.DataFrame, through_csv])
@pytest.mark.parametrize("day", ["2024-10-27", "2024-03-31"])
def test_no_hour_is_lost_or_unbounded_when_the_clock_changes(day, written):
    hours = pd.date_range(end=f"{day} 05:00", periods=60, freq="h", tz="Europe/Berlin")
    X, _, y, places = table(hours)
    X = written(X)
    model = regressor(epochs=0).fit(X[places < 52], y[places < 52])
    for place in range(52, 59):
        assert np.isfinite(model.predict_interval(X[places == place])).all()
        model.update(X[places == place], y[places == place])
    assert set(model.explain(X[places == 59])["labelled_rows"]) == {59}


def test_days_keep_their_names_in_any_notation_of_the_zone():
    days = pd.date_range("2024-03-01", periods=20, tz="America/New_York")
    X, _, y, _ = table(days)
    forms = ["%Y-%m-%dT%H:%M:%S%z", "%a %b %d %Y %H:%M:%S GMT%z", "%d %b %Y %H:%M UTC%z"]
    for times in [X["time"], *(X["time"].dt.strftime(form) for form in forms)]:
        model = regressor(epochs=0).fit(X.assign(time=times), y)
        assert list(model.backtest()["period"]) == list(days.tz_localize(None)[-9:])
    in_utc = X.assign(time=X["time"].dt.tz_convert("UTC"))
    np.testing.assert_array_equal(model.predict(in_utc), model.predict(X))


DAYS, HOURS = (pd.date_range("2024-01-01", periods=n, freq=f) for n, f in ((84, "D"), (400, "h")))
MONTHS = pd.date_range("2015-01-01", periods=96, freq="MS")


@pytest.mark.parametrize(
    "times",
    [
        DAYS[DAYS.day_of_week != 6],
        DAYS[(DAYS.day_of_week != 6) | (DAYS == "2024-01-21")],
        DAYS[~DAYS.day_of_week.isin([0, 1])],
        HOURS[(HOURS.hour >= 9) & (HOURS.hour < 17)],
        MONTHS[MONTHS.month.isin([5, 6, 7, 8, 9])],
    ],
    ids=["sundays", "all sundays but one", "mondays and tuesdays", "nights", "winters"],
)
def test_the_period_after_a_regular_closure_is_the_next_one(times):
    X, _, y, places = table(times)
    n_fitted = len(times) - 10
    model = regressor(epochs=0).fit(X[places < n_fitted], y[places < n_fitted])
    for place in range(n_fitted, len(times)):
        assert np.isfinite(model.predict_interval(X[places == place])).all()
        model.update(X[places == place], y[places == place])
    assert list(model.backtest()["period"][-10:]) == list(times[-10:])


@given(st.sets(st.integers(0, 6), min_size=1), st.integers(-(10**4), 10**4))
def test_each_open_day_is_one_period(open_days, day):
    calendar = Calendar("day", 86400.0, 0.0, True, open_slots=tuple(sorted(open_days)))
    before, period = calendar.period_of(86400.0 * np.array([day - 1, day]))
    assert period - before == (day % 7 in open_days)
    assert calendar.start_of(period) <= 86400 * day < calendar.start_of(period + 1)


@pytest.mark.parametrize("rule", ["is_month_end", "is_month_start"])
def test_the_day_of_the_month_is_known(rule):
    days = pd.date_range("2023-04-01", "2024-04-30" if rule == "is_month_end" else "2024-05-01")
    X, truth, y, places = table(days, 1 + getattr(days, rule))
    is_last = places == len(days) - 1
    model = regressor().fit(X[~is_last], y[~is_last])
    assert off_by(model.predict(X[is_last]), truth[is_last]) < 0.06
    is_high = getattr(days, rule)[places]
    assert classifier().fit(X[~is_last], is_high[~is_last]).predict(X[is_last]).all()


def test_a_payday_is_learned_from_four_months():
    days = pd.date_range("2023-11-20", "2024-03-25")
    X, truth, y, places = table(days, 1 + 0.6 * (days.day == 25), n_ids=20)
    is_last = places == len(days) - 1
    model = regressor().fit(X[~is_last], y[~is_last])
    assert off_by(model.predict(X[is_last]), truth[is_last]) < 0.06


@pytest.mark.parametrize(("step", "n_times"), [("D", 100), ("D", 300), ("W", 30), ("W", 70)])
def test_shared_luck_is_seldom_taken_for_a_day_of_the_month_nor_hides_one(step, n_times):
    days = pd.date_range("2024-01-07", periods=n_times, freq=step)
    X, _, y, places = table(days)
    read = Schema.of(RawTable.of(X), "id", "time").read(RawTable.of(X))
    found = []
    for rng in map(np.random.default_rng, range(40)):
        is_offer = (rng.random(n_times) < 0.3)[places, None]
        logs = np.log(y)[:, None] + 0.03 * rng.standard_t(4, n_times)[places, None] + is_offer
        first_week = 0.15 * (days.day <= 7)[places, None]
        found.append([repeats_monthly(read, each, is_offer) for each in (logs, logs + first_week)])
    by_luck, if_real = np.mean(found, 0)
    assert by_luck <= 0.15 and if_real >= 0.9


@pytest.mark.parametrize("years", [1, 20])
@pytest.mark.parametrize("is_alone", [False, True])
def test_update_refuses_a_stray_year_as_fit_does(years, is_alone):
    X, _, y, month = shops(20, 37)
    model = regressor("shop", epochs=0).fit(X[month < 36], y[month < 36])
    record = model.backtest()
    X.loc[36, "month"] += pd.DateOffset(years=years)
    is_sent = X.index == 36 if is_alone else month == 36
    with pytest.raises(ValueError, match=f"1 more rows from {2023 + years}-01"):
        model.update(X[is_sent], y[is_sent])
    pd.testing.assert_frame_equal(model.backtest(), record)
    with pytest.raises(ValueError, match=f"1 more rows from {2023 + years}-01"):
        model.fit(X, y)


def test_rows_may_resume_after_a_pause():
    X, _, y, month = shops(20, 60)
    model = regressor("shop", epochs=0).fit(X[month < 24], y[month < 24])
    model.update(X[31:32], y[31:32]).update(X[month == 59], y[month == 59])
    assert list(model.backtest()["rows"][-2:]) == [1, 20]
    with pytest.raises(ValueError, match="and then leaps to 2042-01-01"):
        model.update(X[month == 0].assign(month=pd.Timestamp("2042-01-01")), y[month == 0])


@pytest.mark.parametrize(
    "dates",
    [
        pd.bdate_range("2021-01-01", periods=3),
        pd.date_range(end="2023-05-01", periods=6, freq="7D").append(
            pd.date_range("2023-05-02", periods=6)
        ),
    ],
    ids=["friday to tuesday", "weeks, then days"],
)
def test_the_backtest_has_the_tables_periods_though_the_earlier_rows_show_longer_ones(dates):
    X, _, y, _ = table(dates)
    record = regressor().fit(X, y).backtest()
    assert len(record) >= len(dates) // 3
    assert list(record["period"]) == list(dates[-len(record) :])
