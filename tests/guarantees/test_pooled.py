"""Certificates over the rows of all groups together, and at a threshold fixed in advance."""

import numpy as np
import pytest
from scipy.special import ndtr
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import precision_score, recall_score, roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from toy_tables import classifier, twin, walks
from toys import line_pairs, quick

import skmeta
from skmeta.bounds.claim import Claim, NewTask
from skmeta.evidence.designs import HeldOut
from skmeta.evidence.evidence import CertifiedSamples
from skmeta.evidence.pooled import _most_meetings, pooled_evidence
from skmeta.evidence.scoring import KeptOutcomes
from skmeta.losses.classes import OneMinusAUC, OneMinusPrecision, OneMinusRecall
from skmeta.tasks.predictions import Predicted, outcomes_of

X, Y, DAYS = walks(300, 6, noise=2.0)
IS_HIGH = Y > 2


def evidence_of(scores, truth, sizes, loss):
    probabilities = np.column_stack([1 - ndtr(scores), ndtr(scores)])
    rows = outcomes_of(Predicted.of_rows(probabilities, np.arange(2)).as_tasks(sizes, truth))
    groups = np.arange(len(sizes))
    samples = CertifiedSamples(claim=Claim(NewTask()), design=HeldOut(), groups=groups)
    return pooled_evidence(samples, KeptOutcomes(rows, groups, True), loss, None)


def clusters(rng, n_groups, rate):
    """Groups of 1 or 6 rows that share a shift. In the large ones, the classes lie closer."""
    sizes = rng.choice([1, 6], n_groups)
    groups = np.repeat(np.arange(n_groups), sizes)
    truth = (rng.random(n_groups) < rate)[groups] ^ (rng.random(len(groups)) < 0.05)
    shifts = np.where(sizes == 1, 3.0, 1.0)[groups] * (truth - 0.5)
    return shifts + rng.normal(size=n_groups)[groups], truth.astype(int), sizes


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize(
    ("loss", "metric"),
    [
        (OneMinusAUC(), roc_auc_score),
        (OneMinusRecall(1), lambda truth, scores: recall_score(truth, scores > 0)),
        (OneMinusPrecision(1), lambda truth, scores: precision_score(truth, scores > 0)),
    ],
    ids=["auc", "recall", "precision"],
)
def test_a_pooled_bound_seldom_fails_where_the_measured_value_often_does(
    loss, metric, rate, monkeypatch
):
    monkeypatch.setattr(skmeta.evidence.pooled, "_N_PAIRINGS", (8, 32))
    rng = np.random.default_rng(0)
    scores, truth, _ = clusters(rng, 100_000, rate)
    true_loss = 1 - metric(truth, scores)
    found = [evidence_of(*clusters(rng, 200, rate), loss).certificate(0.2) for _ in range(60)]
    assert np.mean([each < true_loss for each in found]) <= 0.25
    assert np.mean([each.empirical < true_loss for each in found]) > 0.3
    assert np.mean([each.empirical for each in found]) == pytest.approx(true_loss, abs=0.03)
    assert np.median(found) < true_loss + 0.2


@pytest.mark.parametrize("caps", [(4, 4, 4), (6, 2, 6), (5, 3, 4), (1, 1, 1), (9, 2, 3)])
def test_no_two_groups_meet_more_often_than_is_allowed_for(caps):
    most, *of_classes = caps
    mixes = [mix for mix in np.ndindex(*np.add(of_classes, 1)) if sum(mix) <= most]
    assert _most_meetings(*caps) == max(p * m + q * n for p, n in mixes for q, m in mixes)


def test_tied_scores_count_half():
    truth = np.arange(400) % 2
    certificate = evidence_of(np.zeros(400), truth, np.full(100, 4), OneMinusAUC()).certificate(
        0.05
    )
    assert certificate.empirical == pytest.approx(0.5) and "ranking at random" in str(certificate)


@pytest.fixture(scope="module")
def model():
    return classifier().fit(X, IS_HIGH)


@pytest.fixture(scope="module")
def new_rows(model):
    rows, y, _ = walks(1500, 6, seed=1, noise=2.0)
    return rows, y > 2, twin(model).update(rows, y > 2).predict_proba(rows)[:, 1]


def test_a_tables_pooled_auc_is_about_all_rows_of_new_ids(model, new_rows):
    _, truth, risks = new_rows
    certificate = model.certificate_(loss="1-auc", pooled=True)
    assert 1 - certificate.empirical == pytest.approx(roc_auc_score(truth, risks), abs=0.05)
    assert 0.6 < 1 - certificate < roc_auc_score(truth, risks)
    assert "the AUC over the pooled rows of new ids" in str(certificate)
    assert "within a new id" in str(model.certificate_(loss="1-auc"))
    assert "after 3 to 5 labels" in str(model.certificate_(pooled=True, support_size=3))
    assert skmeta.get_certificate(model, loss="1-auc", pooled=True) == certificate


@pytest.mark.parametrize("loss", ["1-auc", "1-recall", "1-precision", "error"])
def test_forgetting_ids_never_lowers_a_pooled_bound(model, loss):
    forgotten = twin(model).forget(list(X["id"].unique()[:20]))
    assert forgotten.certificate_(loss=loss, pooled=True) > model.certificate_(
        loss=loss, pooled=True
    )


@pytest.mark.parametrize(("threshold", "pos_label"), [(0.15, None), (0.85, False)])
def test_a_fixed_threshold_is_certified_as_it_answers(model, new_rows, threshold, pos_label):
    _, truth, risks = new_rows
    wrapped = FixedThresholdClassifier(
        FrozenEstimator(model), threshold=threshold, pos_label=pos_label
    )
    for loss, metric in (("1-recall", recall_score), ("1-precision", precision_score)):
        certificate = skmeta.get_certificate(wrapped, loss=loss, pooled=True)
        assert 1 - certificate.empirical == pytest.approx(metric(truth, risks > 0.15), abs=0.06)
        assert f"answers {pos_label is None} from a probability of {threshold}" in str(certificate)
    plain = model.certificate_(loss="1-recall", pooled=True)
    assert skmeta.get_certificate(wrapped, loss="1-recall", pooled=True) < plain - 0.15


def test_certify_scores_the_very_answers_of_a_threshold(model):
    rows, y, days = walks(40, 6, seed=2, noise=2.0)
    truth, updated = y > 2, twin(model).update(rows[days < 3], y[days < 3] > 2)
    wrapped = FixedThresholdClassifier(FrozenEstimator(updated), threshold=0.15).fit(rows, truth)
    certificate = skmeta.certify(wrapped, model.make_tasks(rows, truth, support_size=3))
    assert certificate.empirical == pytest.approx(
        np.mean((wrapped.predict(rows) != truth)[days >= 3])
    )


def test_a_threshold_on_plain_rows_is_fitted_through_its_wrapper():
    rows, y = line_pairs(1, rows=600)[0]
    wrapped = FixedThresholdClassifier(quick(), threshold=0.0).fit(rows, y)
    assert skmeta.get_certificate(wrapped, loss="1-recall").empirical == 0
    assert 0 < skmeta.get_certificate(wrapped, loss="1-auc", pooled=True) < 1


def test_what_a_threshold_or_pooling_cannot_certify_is_refused(model):
    wrapped = FixedThresholdClassifier(FrozenEstimator(model), threshold=0.2)
    with pytest.raises(ValueError, match="model's own answers"):
        skmeta.get_certificate(wrapped, about="next_period")
    with pytest.raises(ValueError, match="on the certified data too"):
        skmeta.get_certificate(TunedThresholdClassifierCV(model))
    with pytest.raises(TypeError, match="Pass the model inside it"):
        skmeta.compare(
            wrapped, model, model.make_tasks(*walks(9, 6, 3)[:1], np.arange(54) % 2 == 0)
        )
    with pytest.raises(ValueError, match="within a task"):
        model.certificate_(loss="balanced_error", pooled=True)


def test_the_sentence_states_a_cap_that_only_the_rare_class_has():
    truth = (np.arange(2000) % 20 == 0).astype(int)
    for loss, words in (
        (OneMinusRecall(1), "3 rows of that class"),
        (OneMinusAUC(), "20 rows, 3 of them positive"),
    ):
        certificate = evidence_of(truth - 0.5, truth, np.full(100, 20), loss).certificate(0.05)
        assert f"(each counting for at most {words})" in str(certificate)
