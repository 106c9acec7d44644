import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from toys import blob_tasks, line_pairs, number_pairs, quick

import skmeta
from skmeta import (
    CertificateWarning,
    GroupedClassifier,
    GroupedRegressor,
    MetaAdaptClassifier,
    MetaAdaptRegressor,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
    Task,
    sample_tasks,
)
from skmeta.bounds import wording
from skmeta.plot import plot_certificate_vs_tasks


def calibrated(kind=MetaAdaptClassifier, **params):
    return quick(kind, task_bound="calibrated", inner_steps=1, **params)


def cut(pairs, size=10):
    return [Task(X[:size], y[:size], X[size:], y[size:]) for X, y in pairs]


PRIOR = [replace(task, certifiable=False) for task in cut(line_pairs(60, rows=60))]
HELD = cut(line_pairs(59, rows=110, seed=1))
(NEW,) = cut(line_pairs(1, seed=2))


@pytest.fixture(scope="module")
def fitted():
    return calibrated(max_epochs=5, lr=0.05).fit(PRIOR + HELD)


def difficulty(adapted):
    found = adapted.adaptation_
    return 0.05 + found["trust"] @ found["leave_one_out_errors"] / 2


def test_the_bound_follows_from_what_adapt_and_score_give_on_the_held_out_tasks(fitted):
    ratios = []
    for task in HELD:
        adapted = fitted.adapt(task.X_support, task.y_support)
        ratios.append((1.01 - adapted.score(task.X_query, task.y_query)) / difficulty(adapted))
    adapted = fitted.adapt(NEW.X_support, NEW.y_support)
    assert not adapted.adaptation_["scored"].any()
    for delta, rank in ((0.05, 1), (0.1, 3)):
        expected = difficulty(adapted) * np.sort(ratios)[-rank]
        assert adapted.certificate_(delta) == pytest.approx(expected, rel=1e-4)
    assert adapted.certificate_(0.1, n_candidates=2) == adapted.certificate_(0.05) < 1
    assert "95% over tasks like this one" in str(adapted.certificate_())
    assert "the 59 held-out ones" in adapted.certificate_().remarks[0]


@pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")
@pytest.mark.parametrize(
    ("kind", "make", "params"),
    [
        (MetaAdaptClassifier, line_pairs, {"priors": "learned"}),
        (MetaAdaptClassifier, line_pairs, {"base_learner": "gibbs", "n_particles": 32}),
        (MetaAdaptRegressor, number_pairs, {}),
    ],
)
def test_it_covers_the_true_loss_of_new_tasks(kind, make, params):
    estimator = calibrated(kind, **params).fit(cut(make(100, rows=60)))
    failures = 0
    for task in cut(make(20, rows=500, seed=1)):
        adapted = estimator.adapt(task.X_support, task.y_support)
        bound = adapted.certificate_(0.2)
        errors = np.abs(adapted.predict(task.X_query) - task.y_query)
        failures += np.minimum(errors, bound.cap or 1).mean() > bound
    assert stats.binom.sf(failures - 1, 20, 0.2) > 0.05


def test_no_refusal_depends_on_the_words_of_a_certificate(monkeypatch):
    monkeypatch.setattr(wording, "subject", lambda claim: "something, on labeled rows")
    monkeypatch.setattr(wording, "rows_covered", lambda claim: "labeled rows")
    estimator = calibrated().fit(cut(line_pairs(100, rows=60)))
    assert "something" in estimator.certificate_().subject
    smaller = estimator.adapt(NEW.X_support[:8], NEW.y_support[:8])
    with pytest.raises(ValueError, match="has 8 rows, but the bound was calibrated on"):
        smaller.certificate_()
    with pytest.raises(ValueError, match="has 8 labelled rows, but fit calibrated on 10"):
        smaller.predict_set(NEW.X_query)


def test_what_it_does_not_cover_is_refused_or_flagged(fitted):
    X, y = NEW.X_support, NEW.y_support
    with pytest.raises(ValueError, match="needs 199 certified groups, but fit had 59"):
        fitted.adapt(X, y).certificate_(0.01)
    with pytest.raises(
        ValueError, match="has 8 rows, but the bound was calibrated on supports of 10"
    ):
        fitted.adapt(X[:8], y[:8]).certificate_()
    with pytest.raises(ValueError, match="cannot be projected"):
        plot_certificate_vs_tasks(fitted.adapt(X, y))
    with pytest.raises(ValueError, match="saw these rows"):
        fitted.adapt(HELD[0].X_support, HELD[0].y_support).certificate_()
    with pytest.warns(CertificateWarning, match="does not look like the held-out ones"):
        fitted.adapt(X, np.argsort(np.argsort(X[:, 0])) % 2).certificate_()
    with pytest.raises(ValueError, match="trains nothing on the certified tasks"):
        calibrated(prior_std=0.1).fit(HELD)


def test_a_group_counts_once():
    held = [replace(task, group=number // 2) for number, task in enumerate(HELD)]
    adapted = calibrated().fit(PRIOR + held).adapt(NEW.X_support, NEW.y_support)
    with pytest.raises(ValueError, match="fit had 30"):
        adapted.certificate_()


def test_blocks_dealt_until_a_class_runs_out_are_refused():
    pool, new = blob_tasks(2, shots=100)
    tasks = sample_tasks(pool.X_support, pool.y_support, 40, n_ways=2, n_shots=2, novel="rows")
    with pytest.raises(ValueError, match="fixed in advance"):
        calibrated().fit(tasks).adapt(new.X_support[:4], [0, 1, 0, 1]).certificate_()


def test_it_survives_saving_and_pickling(fitted, tmp_path):
    adapted = fitted.adapt(NEW.X_support, NEW.y_support)
    skmeta.save(adapted, tmp_path / "model")
    for twin in (skmeta.load(tmp_path / "model"), pickle.loads(pickle.dumps(adapted))):
        assert twin.certificate_().to_dict() == adapted.certificate_().to_dict()
        again = twin.estimator.adapt(NEW.X_support, NEW.y_support)
        assert again.certificate_() == adapted.certificate_()


@pytest.mark.parametrize("is_numeric", [False, True])
def test_a_report_bounds_all_but_a_share_of_its_ids(is_numeric):
    rng = np.random.default_rng(0)
    noise = rng.uniform(0.05, 1.5, 150)

    def rows(count):
        ids = np.repeat(np.arange(150), count)
        x = rng.normal(size=len(ids))
        y = x + noise[ids] * rng.normal(size=len(ids))
        return np.c_[ids, x], y if is_numeric else y > 0

    inner = quick(
        PACBUSMetaRegressor if is_numeric else PACBUSMetaClassifier,
        max_epochs=4,
        lr=0.1,
        base_learner="gd",
    )
    model = (GroupedRegressor if is_numeric else GroupedClassifier)(0, inner).fit(*rows(14))
    later = rows(30)
    report = model.report(*later, delta=0.2)
    X, y = rows(200)
    errors = np.minimum(np.abs(model.predict(X) - 1.0 * y), model.certificate_().cap or 1)
    true = errors.reshape(150, -1).mean(1)[next(iter(report.values())).astype(int)]
    assert np.mean(true > report["bound"]) <= 0.2
    assert np.median(report["bound"] / true) < 2.5
    assert np.corrcoef(true, report["bound"])[0, 1] > 0.4
    assert np.isnan(model.report(*later, delta=0.013)["bound"]).all()
