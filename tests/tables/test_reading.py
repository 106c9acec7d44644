"""A table gives the same predictions however it is written, or an error that names the column."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_tables import classifier, regressor, rmse, twin, walks

import skmeta
from skmeta.data.fields import Field


def read(values, **options):
    column = pd.Series(values, **options)
    return Field.of("c", column).read(column)


def seconds(*moments):
    return [np.nan if m is None else pd.Timestamp(m).timestamp() for m in moments]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["12", "?", "7", " 3 ", "n/a"], [12, np.nan, 7, 3, np.nan]),
        (["1,5", "2,25", "1.000,5"], [1.5, 2.25, 1000.5]),
        (["1,234.5", "12", "2,000,000"], [1234.5, 12, 2e6]),
        (["1 234", "1'500", "−3", "1E3"], [1234, 1500, -3, 1000]),
        (["0,125", "1,500"], [0.125, 1.5]),
        (["TRUE", "false", "Yes", "no", ""], [1, 0, 1, 0, np.nan]),
        (["13:30", "1:05 pm", "2 days 00:00:01"], [48600, 47100, 172801]),
        (["01/31/2024", "2/1/2024", "-"], seconds("2024-01-31", "2024-02-01", None)),
        (["31.01.2024", "01.02.2024 13:30"], seconds("2024-01-31", "2024-02-01 13:30")),
        (["1/31/24 1:30 PM", "2/1/24"], seconds("2024-01-31 13:30", "2024-02-01")),
        (["2024/01/02", "2024-02-01T10:00:00"], seconds("2024-01-02", "2024-02-01 10:00")),
        (
            ["31 Jan 2024", "February 1, 2024", "2-Mar-24"],
            seconds("2024-01-31", "2024-02-01", "2024-03-02"),
        ),
        (
            ["2023-01", "Feb 2023", "03/2023", "2023M04"],
            seconds(*(f"2023-0{m}-01" for m in range(1, 5))),
        ),
        (["2023Q2", "Q3 2023", "2024-W02"], seconds("2023-04-01", "2023-07-01", "2024-01-08")),
        (["2024-01-01T00:00+01:00", "2024-07-01 00:00+02:00"], seconds("2024-01-01", "2024-07-01")),
        (["2024-01-01T09:00+09:00", "2024-07-01 02:00+02:00"], seconds("2024-01-01", "2024-07-01")),
        (
            ["Sat Jan 13 2024 08:30:00 GMT-0500 (Eastern Standard Time)"],
            seconds("2024-01-13 08:30"),
        ),
        (["Sat Jan 13 08:30:00 2024", "14jan2024"], seconds("2024-01-13 08:30", "2024-01-14")),
        (["Tuesday, 2nd April 2024 at 3pm"], seconds("2024-04-02 15:00")),
        (["12:05 am", "12:05 pm"], [300, 43500]),
        (["1/31/2024 12:05 AM", "Sept. 3, 2024"], seconds("2024-01-31 00:05", "2024-09-03")),
        (["Nov-23", "Dec-23", "Jan-24"], seconds("2023-11-01", "2023-12-01", "2024-01-01")),
    ],
)
def test_text_is_read_as_the_numbers_or_times_that_it_spells(texts, expected):
    np.testing.assert_allclose(read(texts), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["01/02/2024", "03/04/2024"], "'01/02/2024', whose day may come first or second"),
        (["13/02/2024", "02/13/2024"], "dates, but also"),
        (["1,234", "2,500"], "'1,234', whose comma may mark decimals or thousands"),
        ([*map(str, range(20)), "twelve"], "numbers, but also 'twelve'"),
        (["$5", "$6.50"], r"numbers, but also '\$5'"),
        (["Jan-23", "Jan-24", "Jan-25"], "dates, but also 'jan-23'"),
        (["15 Januar 2024", "15 Februar 2024"], "dates, but also '15 januar 2024'"),
        (["2024-01-01 10:00 EST"], "dates, but also"),
        (["2024-01-01 25:00"], "dates, but also"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00"], "with a zone, such as .* and without"),
    ],
)
def test_what_can_be_read_in_two_ways_or_none_is_refused_by_name(texts, message):
    with pytest.raises(ValueError, match=f"Column 'c' holds .*{message}"):
        read(texts)


@pytest.mark.parametrize(
    "texts",
    [
        ["May", "June"],
        ["1st", "2nd"],
        ["a1", "7"],
        ["yes"] * 9 + ["maybe"],
        ["Market 1", "Market 2"],
        ["Decile 10", "Junior 2024"],
        pd.Categorical(["1.2.3", "2.10.0"]),
        pd.Categorical(["1.10.12", "2.11.13"]),
        pd.Categorical(["March 1", "April 2"]),
    ],
)
def test_other_text_is_levels(texts):
    assert Field.of("c", pd.Series(texts)).kind == "level"


def test_the_spelling_of_fit_settles_a_later_doubt():
    later = pd.Series(["01/02/2024"])
    assert Field.of("c", pd.Series(["31/01/2024"])).read(later) == seconds("2024-02-01")
    assert Field.of("c", pd.Series(["01/31/2024"])).read(later) == seconds("2024-01-02")
    assert Field.of("c", pd.Series(["1,5"])).read(pd.Series(["1.234"])) == [1234]


def mixed_table(seed):
    X, y, days = walks(24, 16, seed)
    rng = np.random.default_rng(seed)
    X["day"] = X["day"] + pd.to_timedelta(days, "D")
    X["colour"] = pd.Categorical(rng.choice(np.array(["red", "Dark Blue", None]), len(X)))
    X["member"] = rng.random(len(X)) < 0.5
    X["count"] = pd.array(
        np.where(rng.random(len(X)) < 0.1, None, rng.integers(9, size=len(X))), "Int64"
    )
    return X, y + 2 * X["member"].to_numpy() + X["colour"].isna().to_numpy()


TABLE, Y = mixed_table(0)


@pytest.fixture(scope="module")
def model():
    return regressor().fit(TABLE, Y)


def through_csv(X, reader=pd.read_csv, **options):
    return reader(io.StringIO(X.to_csv(index=False, **options)))


def through_parquet(X):
    return pd.read_parquet(io.BytesIO(X.to_parquet()))


def as_text(**options):
    return lambda text: pd.read_csv(text, dtype=str, keep_default_na=False, **options)


FORMS = {
    "polars": pl.from_pandas,
    "pyarrow": pa.Table.from_pandas,
    "arrow types": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda X: X.astype(object),
    "csv": through_csv,
    "csv in polars": lambda X: through_csv(X, pl.read_csv),
    "csv as text": lambda X: through_csv(X, as_text(), na_rep="NA"),
    "german csv": lambda X: through_csv(
        X, as_text(sep=";"), sep=";", decimal=",", date_format="%d.%m.%Y"
    ),
    "american csv": lambda X: through_csv(X, date_format="%m/%d/%Y"),
    "json": lambda X: pd.read_json(io.StringIO(X.to_json(orient="records", date_format="iso"))),
    "parquet": through_parquet,
    "shouting": lambda X: X.assign(
        colour=X["colour"].str.upper(), member=X["member"].map({True: "YES", False: "NO"})
    ),
    "periods": lambda X: X.assign(day=X["day"].dt.to_period("D")),
}


def test_the_schema_shows_each_columns_kind(model):
    kinds = ["id", "time", "number", "level", "number", "number"]
    assert model.schema_ == dict(zip(TABLE.columns, kinds, strict=True))
    assert model.order_ == "day"


@settings(max_examples=60)
@given(
    st.sampled_from(list(FORMS)),
    st.integers(0, 99),
    st.permutations(list(TABLE.columns)),
    st.integers(1, 60),
)
def test_any_form_and_order_gives_the_same_predictions_or_names_the_column(
    model, form, seed, columns, n_rows
):
    rows = TABLE.sample(n_rows, random_state=seed).reset_index(drop=True)
    try:
        found = model.predict(FORMS[form](rows[columns]))
    except ValueError as error:  # A few rows may leave a spelling open.
        assert n_rows < 20 and ("Column 'day'" in str(error) or "Column 'x'" in str(error))
    else:
        np.testing.assert_allclose(found, model.predict(rows), atol=1e-9)


@pytest.mark.parametrize("form", ["polars", "pyarrow", "german csv", "json"])
def test_any_form_and_order_gives_the_same_fit(model, form):
    order = np.random.default_rng(0).permutation(len(TABLE))
    table = FORMS[form](TABLE.iloc[order, ::-1].reset_index(drop=True))
    other = regressor().fit(table, Y[order])
    np.testing.assert_allclose(other.predict(TABLE), model.predict(TABLE), atol=1e-9)
    assert other.certificate_() == model.certificate_()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"day": TABLE["day"].astype("int64")}, "'day' held dates in fit, and now holds numbers"),
        ({"day": TABLE["day"].dt.tz_localize("Asia/Tokyo")}, "'day' had no zone in fit"),
        ({"x": TABLE["day"]}, "'x' held numbers in fit, and now holds dates"),
        ({"x": TABLE["colour"]}, "'x' holds numbers, but also"),
        ({"colour": TABLE["colour"].cat.codes}, "'colour' held text in fit, and now holds numbers"),
        ({"day": pd.NaT}, "gap in 'day'"),
        ({"id": 2.0**60}, "'id' holds the id"),
    ],
)
def test_a_column_that_comes_back_as_something_else_is_refused(model, changes, message):
    with pytest.raises(ValueError, match=message):
        model.predict(TABLE.assign(**changes))


def test_a_zone_may_change_but_not_vanish():
    X = TABLE.assign(day=TABLE["day"].dt.tz_localize("Asia/Tokyo"))
    model = regressor(epochs=1).fit(X, Y)
    assert model.schema_["day"] == "time in Asia/Tokyo"
    assert str(model.backtest()["period"].max())[:10] == "2024-01-31"
    for same in (X.assign(day=X["day"].dt.tz_convert("UTC")), through_csv(X), pl.from_pandas(X)):
        np.testing.assert_allclose(model.predict(same), model.predict(X), atol=1e-9)
    with pytest.raises(ValueError, match="'day' had the zone Asia/Tokyo in fit"):
        model.predict(TABLE)


def test_the_order_is_the_one_column_of_time_that_varies_within_ids():
    X = TABLE.assign(born=pd.Timestamp("2000-01-01") + pd.to_timedelta(TABLE.index // 16, "D"))
    assert regressor(epochs=0).fit(X, Y).order_ == "day"
    with pytest.raises(ValueError, match=r"\['day', 'paid'\] all hold times"):
        regressor().fit(X.assign(paid=X["day"]), Y)
    with pytest.raises(ValueError, match="order='colour' holds"):
        regressor(order="colour").fit(X, Y)


def test_an_ordered_categorical_serves_as_the_order():
    stages = [f"stage {letter}" for letter in "zyxwvutsrqponmlk"]
    ranked = pd.Categorical.from_codes(np.arange(len(TABLE)) % 16, stages, ordered=True)
    X = TABLE.drop(columns="day").assign(stage=ranked)
    model = regressor(epochs=1, order="stage").fit(X, Y)
    assert list(model.explain(X[:16].astype({"stage": str}))["labelled_rows"]) == list(range(16))
    with pytest.raises(ValueError, match="'stage' holds 'stage a', which has no place"):
        model.predict(X[:1].assign(stage="stage a"))


def test_targets_are_read_like_columns_and_matched_to_their_rows(model):
    new, y = mixed_table(1)
    as_written = pd.Series([f"{value:.17f}".replace(".", ",") for value in y]).mask(
        new.index == 3, "?"
    )
    clean = twin(model).update(new.drop(3), np.delete(y, 3))
    np.testing.assert_allclose(twin(model).update(new, as_written).predict(new), clean.predict(new))
    with pytest.raises(ValueError, match="index labels of X in another order"):
        model.update(new.sort_values("x"), pd.Series(y))


def test_labels_may_come_back_in_another_spelling_but_not_in_two():
    labels = pa.array(
        np.where(TABLE.index == 5, None, np.where(Y > 0, "true", "false"))
    ).dictionary_encode()
    model = classifier(epochs=1).fit(TABLE, labels)
    assert list(model.classes_) == ["false", "true"]
    assert model.explain(TABLE[15:16])["labelled_rows"].item() == 14  # Of 15 before it.
    assert model.score(TABLE, Y > 0) == model.score(TABLE, np.where(Y > 0, "TRUE", "FALSE")) > 0.7
    with pytest.raises(ValueError, match="'Yes' and 'yes' in y differ only"):
        classifier().fit(TABLE, np.resize(["Yes", "yes", "no"], len(Y)))


def test_a_lazy_table_is_refused_with_its_remedy():
    with pytest.raises(ValueError, match=r"lazy table .*collect"):
        regressor().fit(pl.from_pandas(TABLE).lazy(), Y)


def fitted_error(X, truth, is_past):
    y = truth + 0.3 * np.random.default_rng(0).normal(size=len(X))
    model = regressor(epochs=12, order="day").fit(X[is_past], y[is_past])
    return model, rmse(model.predict(X[~is_past]), truth[~is_past])


def test_a_dates_phase_in_the_week_is_a_feature():
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(120, size=1500), "D")
    X = pd.DataFrame({"id": np.arange(1500) // 3, "day": days.strftime("%m/%d/%Y")})
    assert fitted_error(X, 3.0 * (days.day_of_week >= 5), days < "2024-04-01")[1] < 0.4


def test_a_number_that_is_a_code_is_learned_by_its_exact_value():
    X, _, days = walks(150, 20)
    rng = np.random.default_rng(0)
    X["x"] = rng.integers(250, size=len(X))
    assert fitted_error(X, rng.normal(size=250)[X["x"]], days < 18)[1] < 0.4


def test_the_words_of_free_text_are_features():
    X, _, days = walks(60, 20)
    rng = np.random.default_rng(0)
    words = rng.choice([f"word{number}" for number in range(40)], (len(X), 6))
    X["note"] = [" ".join(row) for row in words]
    model, error = fitted_error(X, 3.0 * (words == "word0").any(1), days < 16)
    assert model.schema_["note"] == "free text" and error < 0.5


def test_task_estimators_see_nulls_periods_and_lost_zones_too():
    X = pd.DataFrame({"at": TABLE["day"].dt.tz_localize("Asia/Tokyo"), "x": TABLE["x"]})
    ids = pa.array(np.where(TABLE.index == 5, None, TABLE["id"])).dictionary_encode()
    with pytest.raises(ValueError, match="Row 5 has no group id"):
        skmeta.tasks_from_groups(X, Y, ids)

    def tasks(table):
        return skmeta.tasks_from_groups(table, Y, TABLE["id"], support_size=4, random_state=0)

    estimator = skmeta.PACBUSMetaRegressor(max_epochs=1, random_state=0)
    naive = X.assign(at=TABLE["day"])
    with pytest.raises(ValueError, match="'at' had the zone Asia/Tokyo in fit"):
        estimator.fit(tasks(X)).predict(tasks(naive))
    in_periods = naive.assign(at=TABLE["day"].dt.to_period("D"))
    assert estimator.fit(tasks(naive)).score(tasks(naive)) == estimator.score(tasks(in_periods))
