"""A long id is scored on a sample of its rows, which must not flatter any certificate."""

import numpy as np
import pandas as pd
import pytest
from toy_tables import classifier, regressor

from skmeta import GroupedClassifier, PACBUSMetaClassifier, certify
from skmeta.tables import certifying
from skmeta.tables.row_samples import sampled_weights


@pytest.mark.parametrize("seed", range(5))
def test_a_sample_keeps_each_total_and_on_average_each_weight(seed):
    rng = np.random.default_rng(seed)
    strata = rng.permutation(np.repeat(np.arange(4), [1, 3, 8, 20]))
    weights, quotas = rng.lognormal(0, 1.5, len(strata)), rng.integers(1, 6, 4)
    draws = np.array([sampled_weights(strata, weights, quotas, rng) for _ in range(3000)])

    totals = np.bincount(strata, weights)
    for drawn in draws[:50]:
        np.testing.assert_allclose(np.bincount(strata, drawn), totals)
        assert (np.bincount(strata, drawn > 0) <= quotas).all()
    most_deviation = np.sqrt(weights * (totals / quotas)[strata] / len(draws))
    assert (np.abs(draws.mean(0) - weights) < 5 * most_deviation).all()


@pytest.fixture
def few_rows(monkeypatch):
    """Each of 150 certified ids may keep 2 rows."""
    monkeypatch.setattr(certifying, "MOST_ROWS", 300)


def rows(first_id, n_ids=300, n_rows=40):
    rng = np.random.default_rng(first_id)
    ids = np.arange(n_ids).repeat(n_rows)
    return pd.DataFrame({"id": first_id + ids, "x": rng.normal(size=len(ids))}), ids, rng


def rare_positives(first_id):
    """Half of the ids have one positive, which no feature shows. In the others, x shows them."""
    X, ids, rng = rows(first_id)
    is_the_one = np.arange(len(ids)) % 40 == rng.integers(40, size=300)[ids]
    return X, np.where(ids % 2, is_the_one, X["x"] > 0)


def test_an_id_with_one_positive_counts_in_recall_and_auc(few_rows):
    estimator = PACBUSMetaClassifier(base_learner="ridge", max_epochs=3)
    model = GroupedClassifier("id", estimator, random_state=0).fit(*rare_positives(0))
    new = model.make_tasks(*rare_positives(1000))
    for loss in ("1-recall", "balanced_error", "1-auc"):
        on_all_rows = certify(model, new, loss=loss).empirical
        assert model.certificate_(loss=loss).empirical == pytest.approx(on_all_rows, abs=0.1)

    with pytest.raises(ValueError, match="only for a sample of the rows"):
        model.certificate_(error_above=0.1)


def test_heavy_rows_count_by_their_weight(few_rows):
    def with_hard_rows(first_id):
        X, _, rng = rows(first_id)
        X["is_hard"] = rng.random(len(X)) < 0.1
        y = np.where(X["is_hard"], rng.random(len(X)) < 0.5, X["x"] > 0)
        return X, y, np.where(X["is_hard"], 30, 1)

    model = classifier(support_size=0, epochs=10).fit(*with_hard_rows(0))
    true_error = 1 - model.score(*with_hard_rows(1000))
    assert model.certificate_().empirical == pytest.approx(true_error, abs=0.08)


@pytest.mark.parametrize("lowest", [0.99, 0.49, 0.2, 0.4])
def test_a_quantile_is_not_rounded_past_targets_that_tie_with_it(lowest):
    X, _, rng = rows(0, n_rows=4)
    X["x"] = X["x"] > 0
    model = regressor(epochs=1).fit(X, rng.choice([lowest, 4.99, 9.99], len(X)))
    low, high = model.predict_quantiles(X.assign(id=-1 - X["id"]), [0.05, 0.95]).T
    assert (low <= lowest).all() and (high >= 9.99).all()


def test_a_far_row_is_marked_whatever_other_ids_come_with_it():
    X, ids, _ = rows(0, n_rows=30)
    X["t"] = X.groupby("id").cumcount()
    model = classifier(order="t").fit(X, X["x"] > 0)
    new = X[ids < 2].assign(id=-1 - ids[ids < 2])
    is_labelled = new["t"] < np.where(new["id"] == -1, 3, 5)
    model.update(new[is_labelled], new["x"][is_labelled] > 0)

    asked = new[~is_labelled]
    is_first = (asked["id"] == -1).to_numpy()
    alone = model.can_answer(asked[is_first], 0.3)
    together = model.can_answer(asked, 0.3)
    assert alone[7:].any() and np.array_equal(together[is_first], alone)
    assert together[-1] == model.can_answer(asked[-1:], 0.3)
