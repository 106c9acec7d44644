"""Each loss against scikit-learn's metric on the answers of `predict`."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics
from toys import blob_tasks, line_pairs, number_pairs, quick

import skmeta
from skmeta import PACBUSMetaRegressor, Task, bounds, certify, get_certificate
from skmeta.estimators.base import fitted_of
from skmeta.evidence import scoring
from skmeta.losses import AbsoluteError, Cost, Custom, Tolerance
from skmeta.losses.names import resolve_loss
from skmeta.tasks.predictions import Predicted, outcomes_of

NAMES = np.array(["churn", "stay"])
COSTS = np.array([[-1, 5], [2, 0]])
OPTIONS = {
    "balanced_error": {},
    "brier": {},
    "1-recall": {"pos_label": "churn"},
    "1-precision": {"pos_label": "churn"},
    "1-auc": {},
    "cost": {"loss": Cost(COSTS)},
}


def split(pairs, n_free, name=lambda y: y):
    """Ragged, so that some queries have one class. The first ``n_free`` train."""
    return [
        Task(
            X[:8],
            name(y[:8]),
            X[8 : 10 + i % 14],
            name(y[8 : 10 + i % 14]),
            certifiable=i >= n_free,
        )
        for i, (X, y) in enumerate(pairs)
    ]


TASKS = split(line_pairs(80), 40, NAMES.take)
NUMBERS = split(number_pairs(80), 40)


@pytest.fixture(scope="module")
def classifier():
    return quick().fit(TASKS)


@pytest.fixture(scope="module")
def regressor():
    return quick(PACBUSMetaRegressor).fit(NUMBERS)


def by_scikit_learn(name, truth, answers, probabilities):
    """A task's loss, and what it counts for."""
    is_churn = truth == "churn"
    if name == "balanced_error":
        return 1 - metrics.recall_score(truth, answers, labels=np.unique(truth), average="macro"), 1
    if name == "brier":
        return np.mean((probabilities[:, 0] - is_churn) ** 2), 1
    if name == "1-recall":
        return np.mean(answers[is_churn] != "churn") if is_churn.any() else 0, is_churn.any()
    if name == "1-precision":
        return np.mean((answers == "churn") & ~is_churn), np.mean(answers == "churn")
    if name == "1-auc":
        has_both = len(set(truth)) == 2
        return 1 - metrics.roc_auc_score(is_churn, probabilities[:, 0]) if has_both else 0, has_both
    return (metrics.confusion_matrix(truth, answers, labels=NAMES) * COSTS).sum() / len(truth), 1


def measured(name, model, tasks):
    outputs = zip(tasks, model.predict(tasks), model.predict_proba(tasks), strict=True)
    return np.array([by_scikit_learn(name, t.y_query, a, p) for t, a, p in outputs], float).T


@pytest.mark.parametrize("name", OPTIONS)
def test_a_certificate_bounds_the_loss_of_predict(name, classifier):
    options = {"loss": name} | OPTIONS[name]
    new = split(line_pairs(30, seed=1), 0, NAMES.take)
    fitted = classifier.certificate_(**options)
    assert fitted == get_certificate(classifier, **options)
    for certificate, tasks in ((fitted, TASKS[40:]), (certify(classifier, new, **options), new)):
        losses, totals = measured(name, classifier, tasks)
        assert certificate.empirical == pytest.approx(losses.sum() / totals.sum(), abs=1e-6)
        # Independently of the package: the quantile of a ratio with Dirichlet weights.
        low, high = (-1, 5) if name == "cost" else (0, 1)
        weights = np.random.default_rng(0).exponential(size=(40_000, len(tasks) + 1))
        ratios = weights @ np.append(losses, high) / (weights @ np.append(totals, 1))
        assert certificate == pytest.approx(np.quantile(ratios, 0.95), abs=0.004 * (high - low))


def test_a_regressors_losses_are_in_its_units(regressor):
    tasks = NUMBERS[40:]
    errors = [abs(p - t.y_query) for p, t in zip(regressor.predict(tasks), tasks, strict=True)]
    cap = regressor.certificate_().cap
    for loss, high, of_rows in (
        ("squared_error", cap**2, lambda e: np.minimum(e, cap) ** 2),
        (AbsoluteError(3), 3, lambda e: np.minimum(e, 3)),
        (Tolerance(4), 1, lambda e: e > 4),
    ):
        losses = np.array([of_rows(e).mean() for e in errors]) / high
        expected = high * bounds.dirichlet_bound(np.minimum(losses, 1), 0.05)
        assert regressor.certificate_(loss=loss) == pytest.approx(expected, rel=1e-5)
    capped = np.mean([np.mean(e > 3) for e in errors])
    assert regressor.certificate_(loss=AbsoluteError(3)).capped_share == pytest.approx(capped)
    assert regressor.certificate_(loss="absolute_error") == regressor.certificate_()


def test_a_sentence_rounds_against_the_model(classifier):
    recall = classifier.certificate_(loss="1-recall", pos_label="churn")
    least = np.floor(1000 * (1 - recall)) / 10
    assert "the expected recall of 'churn' on a new task with 8 labelled rows" in str(recall)
    assert f"is at least {least}%." in str(recall)
    assert "%" not in str(classifier.certificate_(loss=Cost(COSTS))).removeprefix(
        "With probability 95%"
    )


def test_a_certificate_no_better_than_the_commonest_answer_says_so():
    rng = np.random.default_rng(0)
    tasks = [
        (rng.normal(size=(20, 2)), np.where(rng.random(20) < 0.15, "yes", "no")) for _ in range(80)
    ]
    model = quick().fit(tasks)
    assert model.certificate_() < 0.5
    assert "no better than always giving the commonest answer, 'no'" in str(model.certificate_())
    assert "always answering 'yes'" in str(model.certificate_(loss=Cost([[0, 1], [50, 0]])))
    assert "ranking at random, whose AUC is 50.0%" in str(model.certificate_(loss="1-auc"))


@pytest.mark.parametrize("name", OPTIONS)
def test_a_sample_of_the_rows_has_the_expected_loss_of_them_all(name):
    rng = np.random.default_rng(1)
    truth = (np.arange(40) >= 3).astype(int)  # A plain sample would often lose the rare class.
    churn = np.round(rng.beta(4 - 2 * truth, 2 + truth), 1)
    copies = 3000
    tiled = np.tile(np.c_[churn, 1 - churn], (copies, 1)), np.tile(truth, copies)
    whole = outcomes_of(Predicted(np.full(copies, 40), *tiled, labels=[NAMES] * copies))
    thin = whole.thinned(np.full(copies, 4), rng.integers(2**63, size=copies, dtype=np.uint64))
    options = {"loss": name, "pos_label": None} | OPTIONS[name]
    loss = resolve_loss(*options.values(), "classes", NAMES.tolist, None)
    assert thin.sizes.max() == 4
    for part in (loss, loss.totals):
        sampled = part(thin)
        assert abs(sampled.mean() - part(whole)[0]) <= 4 * sampled.std() / copies**0.5 + 1e-9


def test_what_is_kept_is_bounded_and_the_default_certificate_stays_exact(monkeypatch):
    tasks = [replace(task, group=i // 10) for i, task in enumerate(blob_tasks(240))]
    whole = quick(max_epochs=0).fit(tasks)
    monkeypatch.setattr(scoring, "MOST_ROWS", 120)
    monkeypatch.setattr(scoring, "MOST_GROUPS", 10)
    thin = quick(max_epochs=0).fit(tasks)
    assert len(fitted_of(thin).measured.kept.outcomes.truth) == 120
    assert thin.certificate_() == whole.certificate_()
    assert (thin.certificate_(loss="brier").n, whole.certificate_(loss="brier").n) == (10, 12)
    # No group of 12 is above 0.99, so the bound is that of 12 coins that all fell one way.
    none_above = whole.certificate_(loss="brier", error_above=0.99)
    assert none_above == pytest.approx(1 - 0.05 ** (1 / 12), abs=1e-6)
    with pytest.raises(ValueError, match="only for a sample of the rows"):
        thin.certificate_(loss="brier", error_above=0.2)


def test_files_and_pickles_keep_it_and_format_1_is_refused(classifier, tmp_path):
    skmeta.save(classifier, tmp_path / "model")
    for twin in (skmeta.load(tmp_path / "model"), pickle.loads(pickle.dumps(classifier))):
        for name, options in OPTIONS.items():
            options = {"loss": name} | options
            assert str(twin.certificate_(**options)) == str(classifier.certificate_(**options))
        for method in ("predict_set", "can_answer"):
            masks = (getattr(model, method)(TASKS[:5], 0.3) for model in (twin, classifier))
            assert np.array_equal(*map(np.concatenate, masks))
    old = skmeta.load(Path(__file__).parents[1] / "storage" / "format_1" / "draw.safetensors")
    assert old.certificate_(loss="error") == old.certificate_()
    for ask in (lambda: old.certificate_(loss="brier"), lambda: old.predict_set(TASKS)):
        with pytest.raises(ValueError, match=r"format 1.*Fit it again"):
            ask()


@pytest.mark.filterwarnings("ignore:This certificate is void if")
def test_on_plain_rows_recall_is_the_binomial_limit_among_positives():
    X, y = line_pairs(1, rows=300)[0]
    model = quick(kl_weight=np.inf).fit(X, y)
    rows = fitted_of(model).measured.kept.outcomes
    is_positive = rows.truth == rows.place_of(1)
    missed = int((rows.answers != rows.truth)[is_positive].sum())
    expected = bounds.binomial_bound(missed, is_positive.sum(), 0.05)
    assert model.certificate_(loss="1-recall") == pytest.approx(expected)
    with pytest.raises(ValueError, match="measured within tasks"):
        model.certificate_(loss="balanced_error")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "recall"}, "loss must be one of"),
        ({"loss": metrics.f1_score}, "Custom"),
        ({"loss": "squared_error"}, "is for numbers"),
        ({"loss": "1-recall"}, r"pos_label, from \['churn', 'stay'\]"),
        ({"loss": "1-recall", "pos_label": "Churn"}, "got 'Churn'"),
        ({"pos_label": "churn"}, "pos_label names the class"),
        ({"loss": Cost(np.eye(3))}, "for 3 classes"),
        ({"loss": Cost(COSTS, labels=[0, 1])}, "None of the cost's labels"),
        ({"loss": Custom(metrics.zero_one_loss, 0, 1)}, "skmeta.certify"),
        ({"loss": "1-auc", "error_above": 0.2}, "undefined on some"),
    ],
)
def test_a_wrong_loss_is_refused_with_the_remedy(options, message, classifier):
    with pytest.raises(ValueError, match=message):
        classifier.certificate_(**options)


def test_a_shift_loosens_a_bound_by_its_kl(classifier, regressor):
    for certificate in (classifier.certificate_(loss=Cost(COSTS)), regressor.certificate_()):
        low, high = certificate.limits
        shifted = certificate.under_shift(kl=0.1)
        shares = ((value - low) / (high - low) for value in (shifted, certificate))
        assert bounds.binary_kl(*shares) == pytest.approx(0.1)
        assert shifted > certificate == certificate.under_shift(kl=0)
        assert shifted == pytest.approx(shifted.empirical + shifted.complexity)
        assert "within 0.1 nats" in str(pickle.loads(pickle.dumps(shifted)))
    with pytest.raises(ValueError, match="do not add up"):
        shifted.under_shift(kl=0.1)
    with pytest.raises(ValueError, match="is a ratio"):
        classifier.certificate_(loss="1-auc").under_shift(kl=0.1)


def test_a_function_that_is_called_error_is_not_taken_for_the_error_rate():
    def error(y_true, y_pred):
        return 0.0

    tasks = line_pairs(40)
    model = quick(max_epochs=0).fit(tasks[:10])
    assert certify(model, tasks[10:]).error_bound > 0
    assert certify(model, tasks[10:], loss=Custom(error, 0, 1)).error_bound is None
