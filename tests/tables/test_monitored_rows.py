"""A table's rows must count in a sentence and in a monitor as they do in its certificate."""

import numpy as np
import pandas as pd
import pytest
from toy_tables import classifier, twin

from skmeta import Monitor


def leaving(seed, chance=0.15, n_ids=1000):
    """Each id's last row is its only positive."""
    rng = np.random.default_rng(seed)
    lengths = rng.geometric(chance, n_ids)
    ids = np.arange(n_ids).repeat(lengths)
    X = pd.DataFrame({"id": ids + 10_000 * seed, "x": rng.normal(size=len(ids))})
    X["t"] = X.groupby("id").cumcount()
    return X, (X["t"] == lengths[ids] - 1).to_numpy()


@pytest.fixture(scope="module")
def churn():
    return classifier(order="t", epochs=1).fit(*leaving(0))


@pytest.mark.parametrize("periods_per_update", [3, 100])
@pytest.mark.parametrize(("chance", "has_drifted"), [(0.15, False), (0.4, True)])
def test_a_monitor_counts_rows_alike_if_the_level_does(
    churn, periods_per_update, chance, has_drifted
):
    model, (X, y) = twin(churn), leaving(1, chance, n_ids=500)
    monitor = Monitor(model, about="new_id")
    for _, batch in X[X["t"] < 15].groupby(X["t"] // periods_per_update):
        monitor.update(batch, y[batch.index])
        model.update(batch, y[batch.index])
    assert (monitor.alarm_ is not None) == has_drifted


def test_only_a_loss_that_pools_rows_says_so(churn):
    assert "rows counting alike" in str(churn.certificate_(support_size=3))
    for loss in ("1-recall", "balanced_error", "1-auc"):
        assert "counting alike" not in str(churn.certificate_(support_size=3, loss=loss))


def test_a_monitor_of_periods_needs_a_level_above_zero(churn):
    with pytest.raises(ValueError, match="level must lie above 0"):
        Monitor(churn, about="next_period", level=-1)


def test_ids_that_come_one_by_one_count_by_their_rows_too(churn):
    X, y = leaving(1, n_ids=200)
    monitor = Monitor(churn, about="new_id")
    for _, rows in X.groupby("id"):
        monitor.update(rows, y[rows.index])
    assert monitor.alarm_ is None


def test_a_monitor_weighs_rows_as_the_fit_did():
    def with_light_coin_flips(seed):
        rng = np.random.default_rng(seed)
        ids = np.arange(200).repeat(10)
        X = pd.DataFrame({"id": ids + 1000 * seed, "x": rng.normal(size=len(ids))})
        X["is_hard"] = rng.random(len(X)) < 0.5
        y = np.where(X["is_hard"], rng.random(len(X)) < 0.5, X["x"] > 0)
        return X, y, np.where(X["is_hard"], 1, 30)

    model = classifier(support_size=0, epochs=10).fit(*with_light_coin_flips(0))
    X, y, weights = with_light_coin_flips(1)
    with pytest.raises(ValueError, match="about a weighted loss"):
        Monitor(model).update(X, y)
    assert Monitor(model).update(X, y, 31 - weights).alarm_ is not None

    monitor = Monitor(model).update(X, y, weights)
    rows = pd.DataFrame({"lost": weights * (model.predict(X) != y), "all": weights})
    by_id = rows.groupby(X["id"]).sum()
    assert monitor.alarm_ is None and "with rows weighted" in str(monitor.certificate_())
    assert monitor.certificate_().empirical == pytest.approx((by_id["lost"] / by_id["all"]).mean())
