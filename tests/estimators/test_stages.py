"""Stages: who trains, who scores and who answers; and the estimate for a model without a bound."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.preprocessing import StandardScaler
from skorch.callbacks import Checkpoint, LoadInitState
from torch import nn
from toys import assert_same, blob_tasks, line_pairs, noise_tasks, number_pairs, quick

import skmeta
from skmeta import Task, bounds

TASKS = blob_tasks(18, noise=1.0)
NEW = blob_tasks(12, noise=1.0, seed=1)
NORMED = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh())


def alone(estimator, stage):
    """A copy in which one stage answers every task."""
    twin = pickle.loads(pickle.dumps(estimator))
    predictor = twin._fitted.predictor
    predictor.fixed = predictor.fixed[stage]
    return twin


def error(estimator, task):
    return np.mean(estimator.predict([task])[0] != task.y_query)


@pytest.mark.parametrize("module", [None, NORMED], ids=["perceptron", "batch norm"])
def test_a_task_is_scored_by_the_last_stage_that_it_did_not_train(module):
    tasks = [replace(task, certifiable=i >= 4) for i, task in enumerate(TASKS[:10])]
    estimator = quick(module=module, stages=3, lr=0.1).fit(tasks)
    stages = [alone(estimator, stage) for stage in range(3)]
    losses = estimator._fitted.evidence.losses[0]
    scored = []
    for place in range(4, 10):
        other = replace(tasks[place], X_query=tasks[place].X_query + 1)
        changed = clone(estimator).fit([*tasks[:place], other, *tasks[place + 1 :]])
        is_same = [
            np.array_equal(*(m.predict_proba(NEW[:1])[0] for m in (model, alone(changed, stage))))
            for stage, model in enumerate(stages)
        ]
        assert is_same == sorted(is_same, reverse=True)
        scored.append(sum(is_same) - 1)
        assert losses[place - 4] == pytest.approx(error(stages[scored[-1]], tasks[place]))
    assert sorted(scored) == [0, 0, 1, 1, 2, 2]
    assert estimator.certificate_() == pytest.approx(bounds.weighted_betting_bound(losses, 0.05))


def test_new_tasks_go_to_the_stages_in_the_shares_that_scored_them():
    estimator = quick(stages=2, prior_size=0.5).fit(TASKS[:6])
    tasks = blob_tasks(600, queries=1, seed=2)
    answers = np.stack(estimator.predict_proba(tasks))
    gaps = [abs(np.stack(alone(estimator, s).predict_proba(tasks)) - answers) for s in range(2)]
    gaps = np.max(gaps, axis=(2, 3))
    assert gaps.min(0).max() < 1e-5
    assert np.mean(gaps.argmin(0) == 0) == pytest.approx(2 / 3, abs=0.06)


@pytest.mark.parametrize("kind", [skmeta.PACBUSMetaClassifier, skmeta.MetaAdaptClassifier])
def test_every_way_to_ask_gets_the_same_stage(kind, tmp_path):
    estimator = quick(kind, stages=3).fit(TASKS)
    expected = estimator.predict_proba(NEW)
    assert (estimator.certificate_().n, estimator.prior_size_) == (12, 1 / 3)
    assert_same(estimator.predict_proba(NEW[::-1])[::-1], expected, atol=1e-5)
    adapted = [estimator.adapt(task.X_support, task.y_support) for task in NEW]
    answers = [model.predict_proba(t.X_query) for model, t in zip(adapted, NEW, strict=True)]
    assert_same(answers, expected, atol=1e-5)
    assert skmeta.certify(estimator, NEW).empirical == pytest.approx(1 - estimator.score(NEW))
    skmeta.save(estimator, tmp_path / "model")
    for twin in (skmeta.load(tmp_path / "model"), pickle.loads(pickle.dumps(estimator))):
        assert_same(twin.predict_proba(NEW), expected, atol=1e-6)
        assert twin.certificate_().to_dict() == estimator.certificate_().to_dict()


def test_a_regressor_in_a_pipeline_keeps_the_steps_tasks_out_of_the_bound():
    def certificate(stages):
        estimator = quick(skmeta.PACBUSMetaRegressor, stages=stages, prior_size=0.01)
        pipeline = skmeta.make_task_pipeline(StandardScaler(), estimator)
        return skmeta.get_certificate(pipeline.fit(number_pairs(20)))

    staged = certificate(2)
    assert staged.n == certificate(1).n < 19 and staged.method == "stages, weighted bets"


def test_each_stage_resumes_from_its_own_checkpoint(tmp_path):
    checkpoint = Checkpoint(monitor=None, dirname=str(tmp_path))
    estimator = quick(stages=2, callbacks=[checkpoint, LoadInitState(checkpoint)])
    expected = quick(stages=2).fit(TASKS).predict_proba(NEW)
    for _ in range(2):
        assert_same(estimator.fit(TASKS).predict_proba(NEW), expected)


def test_supports_that_recur_are_flagged():
    tasks = [replace(task, X_support=TASKS[0].X_support) for task in TASKS]
    with pytest.warns(skmeta.CertificateWarning) as caught:
        quick(stages=2).fit(tasks).certificate_()
    assert any("go to one stage" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    "params",
    [
        {"kl_weight": 1.0},
        {"predictor": "gibbs"},
        {"prior_size": 0},
        {"bound": "stability"},
        {"stages": 13},
        {"stages": 0},
    ],
)
def test_settings_that_stages_do_not_cover_are_refused(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        quick(**{"stages": 2} | params).fit(TASKS)


def test_plain_rows_and_blocks_of_rows_are_refused():
    X, y = line_pairs(1, rows=200)[0]
    with pytest.raises(ValueError, match="Stages"):
        quick(stages=2).fit(X, y)
    with pytest.raises(ValueError, match="fixed in advance"):
        quick(stages=2).fit(skmeta.sample_tasks(X, y, 40, n_ways=2, n_queries=2, novel="rows"))


def test_a_table_pays_for_sizes_at_which_the_stages_were_scored_unevenly():
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(45), np.tile([6, 6, 14], 15))
    X = np.column_stack([ids, rng.normal(size=len(ids))])
    estimator = quick(stages=3, max_epochs=10, lr=0.1)
    model = skmeta.GroupedClassifier(0, estimator, support_size=3).fit(X, X[:, 1] > 0)
    even, uneven = (model._measured(size).evidence for size in (3, 10))
    assert (even.overweight, len(even.groups)) == (1, 30)
    assert 1 < uneven.overweight <= len(uneven.groups) / 3
    bets = bounds.weighted_betting_bound(uneven.losses[0], 0.05)
    assert model.certificate_(support_size=10) == pytest.approx(min(1, uneven.overweight * bets))
    with pytest.raises(ValueError, match="same stage"):
        model.certificate_(support_size=0)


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
    model = skmeta.GroupedClassifier("customer", quick(prior_size=1), support_size=1)
    estimate = skmeta.cross_val_estimate(model, orders, returned, cv=2, loss="brier")
    assert 0 < estimate.mean < estimate.upper < 1 and estimate.n > 20


def test_the_estimate_refuses_what_it_cannot_fold():
    with pytest.raises(ValueError, match="cv=5"):
        skmeta.cross_val_estimate(quick(), [Task(*pair) for pair in line_pairs(3)])
    with pytest.raises(TypeError, match="task estimator with tasks"):
        skmeta.cross_val_estimate(quick(), *line_pairs(1)[0])
