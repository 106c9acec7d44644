"""`predict_total`: sums of coming rows, with intervals that allow for errors that cancel."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from toy_tables import regressor, walks

from skmeta import CertificateWarning

X, OWN, DAYS = walks(40, 100, step=0.01, noise=1.0)
X["region"] = np.where(np.arange(len(X)) < 1000, "north", "south")
SHOCKS = np.random.default_rng(1).normal(size=100)[DAYS]


@pytest.fixture(scope="module")
def fitted():
    return regressor(horizon=2).fit(X[DAYS < 50], OWN[DAYS < 50])


@pytest.mark.parametrize("shock", [0, 0.5])
def test_a_total_is_covered_and_about_as_wide_as_the_truth_needs(shock):
    y = OWN + shock * SHOCKS
    model = regressor().fit(X[DAYS < 50], y[DAYS < 50])
    said = []
    for day in range(50, 100):
        said.append(model.predict_total(X[day == DAYS]).assign(truth=y[day == DAYS].sum()))
        model.update(X[day == DAYS], y[day == DAYS])
    said = pd.concat(said)
    assert said["truth"].between(said["low"], said["high"]).mean() >= 0.84
    needed = 2 * 1.645 * np.sqrt(40 + (40 * shock) ** 2)
    widths = (said["high"] - said["low"]).to_numpy() / needed  # Summed intervals: up to 6.3.
    # A short record gives its largest error, and a longer one a quantile.
    assert 0.8 < np.median(widths) < 2 and 0.8 < np.median(widths[-10:]) < 1.4


def test_totals_add_up_the_forecasts_by_any_columns(fitted):
    rows = X[(DAYS >= 50) & (DAYS < 52)]
    for by in ("region", ["day", "region"], "id"):
        expected = rows.assign(total=fitted.predict(rows)).groupby(by, sort=False)["total"].sum()
        found = fitted.predict_total(rows, by)
        pd.testing.assert_series_equal(found.set_index(by)["total"], expected)
        assert (found["low"] < found["total"]).all() and np.isfinite(found["high"]).all()
    assert list(fitted.predict_total(rows)) == ["total", "low", "high"]


def test_a_total_is_the_same_alone_by_a_further_column_and_in_any_frame(fitted):
    rows = X[DAYS == 50]
    expected = fitted.predict_total(rows, "region").drop(columns="region").to_numpy()
    np.testing.assert_allclose(fitted.predict_total(rows[:10]), expected[:1])
    with_gaps = rows.assign(team=rows["region"].where(rows["region"] == "north"))
    np.testing.assert_allclose(fitted.predict_total(with_gaps, "team").iloc[:, 1:], expected)
    from_polars = fitted.predict_total(pl.from_pandas(rows), "region")
    np.testing.assert_allclose(from_polars.drop("region").to_numpy(), expected)


def test_new_ids_widen_a_total_by_their_own_errors(fitted):
    rows = X[DAYS == 50]
    old, new = (fitted.predict_total(each) for each in (rows, rows.assign(id=rows["id"] + "+")))
    assert np.ptp(new[["low", "high"]].to_numpy()) > 1.3 * np.ptp(old[["low", "high"]].to_numpy())


def test_a_total_without_enough_record_or_past_the_horizon_is_unbounded(fitted):
    with pytest.warns(CertificateWarning, match="needs 198 recorded days"):
        assert np.isinf(fitted.predict_total(X[DAYS == 51], alpha=0.01)["high"]).all()
    with pytest.warns(CertificateWarning, match="more than 2 days after"):
        found = fitted.predict_total(X[(DAYS == 50) | (DAYS == 52)], "day")
    assert list(np.isinf(found["high"])) == [False, True] and np.isfinite(found["total"]).all()


def test_slips_are_named(fitted):
    rows = X[DAYS == 50]
    with pytest.raises(ValueError, match="Did you mean 'region'"):
        fitted.predict_total(rows, "regoin")
    with pytest.raises(ValueError, match="column 'total' of its own"):
        fitted.predict_total(rows.assign(total=1), "total")
    with pytest.raises(ValueError, match="strictly between"):
        fitted.predict_total(rows, alpha=90)
    with pytest.raises(ValueError, match="no record of periods"):
        regressor(epochs=0, order=None).fit(X[DAYS < 5], OWN[DAYS < 5]).predict_total(rows)


def test_a_total_of_one_row_in_nine_of_each_id_is_covered_too():
    rng = np.random.default_rng(0)
    shop, day, product = (each.ravel() for each in np.indices((10, 60, 9)))
    rows = pd.DataFrame({"id": shop, "day": day, "product": np.array(list("abcdefghi"))[product]})
    y = 10 + shop + rng.normal(size=len(rows)) + 0.5 * rng.normal(size=(60, 9))[day, product]
    model, said = regressor(order="day").fit(rows[day < 40], y[day < 40]), []
    for today in (day == each for each in range(40, 60)):
        truth = np.bincount(product[today], y[today])
        said.append(model.predict_total(rows[today], "product").assign(truth=truth))
        model.update(rows[today], y[today])
    said = pd.concat(said)
    assert said["truth"].between(said["low"], said["high"]).mean() > 0.85


def test_totals_of_ids_that_are_on_record_as_new_ones_are_covered():
    rng = np.random.default_rng(0)
    day, shop = (each.ravel() for each in np.indices((70, 100)))
    rows = pd.DataFrame({"id": shop, "day": day})
    y = 100 + 3 * rng.normal(size=100)[shop] + rng.normal(size=len(rows))
    first, later = (day < 24) & (shop < 60), (day >= 24) & (day < 60)
    model, covered = regressor(order="day").fit(rows[first], y[first]), []
    model.update(rows[later], y[later])
    for today in (day == each for each in range(60, 70)):
        said = model.predict_total(rows[today], "id")
        covered.append((said["low"] <= y[today]) & (y[today] <= said["high"]))
        model.update(rows[today], y[today])
    assert 0.87 < np.array(covered)[:, 60:].mean() < 0.97
