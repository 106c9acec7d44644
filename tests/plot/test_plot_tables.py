"""Plots of calibration, and of grouped models."""

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from toys import assert_same, by_descent

from skmeta import GroupedClassifier, GroupedRegressor, PACBUSMetaRegressor, certify, plot
from skmeta.datasets import make_orders

mpl.use("Agg")
ORDERS, RETURNED = make_orders(20, random_state=0)
NEW, NEW_RETURNED = make_orders(10, random_state=1)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def model():
    return GroupedClassifier("customer", by_descent(), order=None, support_size=3).fit(
        ORDERS, RETURNED
    )


def test_a_well_specified_model_follows_the_diagonal_and_a_flipped_one_does_not():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 1))
    y = 2 * X[:, 0] + rng.logistic(size=len(X))
    classifier = LogisticRegression().fit(X, y > 0)
    for fitted, truth, atol in ((classifier, y > 0, 0.03), (LinearRegression().fit(X, y), y, 0.1)):
        data = plot.plot_calibration(fitted, X, truth, n_bins=5).data_
        assert list(data["rows"]) == [4000] * 5
        assert_same(data["observed"], data["predicted"], atol=atol)
    flipped = plot.plot_calibration(classifier, X, y <= 0, n_bins=5).data_
    assert_same(flipped["observed"], 1 - flipped["predicted"], atol=0.03)


def test_error_against_support_shows_each_certificate_and_the_test_error(model):
    data = plot.plot_error_vs_support(model, NEW, NEW_RETURNED).data_
    assert list(data["certificate"]) == [
        model.certificate_(support_size=size) for size in model.support_sizes_
    ]
    assert data["test_error"][0] == pytest.approx(1 - model.score(NEW, NEW_RETURNED))
    assert data["test_error"][2] == pytest.approx(
        certify(model, model.make_tasks(NEW, NEW_RETURNED)).empirical
    )


def test_the_worst_ids_are_those_of_the_report_and_their_names_stay_text():
    regressor = GroupedRegressor("customer", by_descent(PACBUSMetaRegressor)).fit(
        ORDERS, 1.0 * RETURNED
    )
    table = NEW.assign(customer="$\\nosuch$ " + NEW["customer"])
    display = plot.plot_worst_ids(regressor, table, NEW_RETURNED, n_ids=4)
    display.figure_.canvas.draw()
    report = regressor.report(table, NEW_RETURNED)
    assert display.data_["ids"] == list(report["customer"][:4])
    assert display.data_["mean"] == pytest.approx(report["loss"].mean())


@pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")
def test_more_ids_lower_the_projection_under_every_way_that_labels_may_come():
    in_time = GroupedClassifier("customer", by_descent(), support_size=3).fit(ORDERS, RETURNED)
    data = plot.plot_certificate_vs_tasks(in_time, [10, 100, 1000, 10_000]).data_
    assert (np.diff(data["projection"]) < 0).all()
