"""The estimate for a model without a bound."""

import pytest
from toys import line_pairs, noise_tasks, quick

import skmeta
from skmeta import Task, bounds


def test_the_estimate_is_the_bound_on_losses_of_models_that_did_not_see_them():
    tasks = noise_tasks(20, width=60)
    estimator = quick(prior_size=1, max_epochs=15, label_space="shared", lr=0.05)
    estimate = skmeta.cross_val_estimate(estimator, tasks, cv=2)
    assert estimator.fit(tasks).score(tasks) > 0.75
    assert estimate.mean == pytest.approx(0.5, abs=0.12) and estimate.n == 20
    assert bounds.dirichlet_bound([estimate.mean] * 20, 0.05) < estimate.upper < 0.8
    assert not isinstance(estimate, float) and "not a certificate" in str(estimate)
    with pytest.raises(ValueError, match="cross_val_estimate"):
        estimator.certificate_()


def test_the_estimate_takes_a_table_and_another_loss():
    orders, returned = skmeta.datasets.make_orders(24, random_state=0)
    model = skmeta.GroupedClassifier(
        "customer", quick(base_learner="gd", prior_size=1), support_size=1
    )
    estimate = skmeta.cross_val_estimate(model, orders, returned, cv=2, loss="brier")
    assert 0 < estimate.mean < estimate.upper < 1 and estimate.n > 20


def test_the_estimate_refuses_what_it_cannot_fold():
    with pytest.raises(ValueError, match="cv=5"):
        skmeta.cross_val_estimate(quick(), [Task(*pair) for pair in line_pairs(3)])
    with pytest.raises(TypeError, match="task estimator with tasks"):
        skmeta.cross_val_estimate(quick(), *line_pairs(1)[0])
