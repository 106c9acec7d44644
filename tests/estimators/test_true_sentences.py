"""Ordinary calls whose certificate would read too low: each is made true, or warned of."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from toys import blob_tasks, line_pairs, quick

from skmeta import (
    CertificateWarning,
    MetaAdaptClassifier,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
    Task,
    TaskKFold,
    TaskTransformer,
    certify,
    get_certificate,
    make_task_pipeline,
    sample_tasks,
    tasks_from_groups,
)
from skmeta.data.fingerprints import hash_name
from skmeta.estimators.base import fitted_of

both = pytest.mark.parametrize("kind", [PACBUSMetaClassifier, PACBUSMetaRegressor])


def untrained(kind=PACBUSMetaClassifier, **params):
    return quick(kind, max_epochs=0, module_params={"hidden": 2}, **params)


def pool(n_classes, seed, size=12):
    y = np.repeat(np.arange(n_classes), size)
    return np.random.default_rng(seed).normal(size=(len(y), 4)), y


def test_a_share_of_bad_tasks_says_on_how_many_rows_they_were_measured():
    estimator = untrained().fit(blob_tasks(12))
    assert "over 12 query rows" in str(estimator.certificate_(error_above=0.1))
    X, y = pool(4, 0, size=40)
    for n_queries in (1, 5):
        sizes = {"n_ways": 2, "n_queries": n_queries, "random_state": 0}
        estimator.fit(sample_tasks(X, y, 60, novel="rows", **sizes))
        certificate = estimator.certificate_()
        assert certificate.empirical < certificate < 1 and certificate.n >= 5
        if n_queries == 1:
            assert "over 2 query rows" in str(estimator.certificate_(error_above=0.1))
    with pytest.warns(CertificateWarning, match="one query of each class"):
        estimator.certificate_(error_above=0.1)


def episodes(seed, holdout, name=lambda y: y, centres=0):
    X, y = pool(8, seed)
    X = X + np.random.default_rng(100 + centres).normal(size=(8, 4))[y]
    return sample_tasks(X, name(y), 24, n_ways=2, n_queries=3, holdout=holdout, random_state=0)


def test_classes_that_fit_saw_are_not_called_unseen():
    estimator = untrained().fit(episodes(0, 0))
    for name in (lambda y: y, lambda y: y.astype(str)):
        with pytest.warns(CertificateWarning, match="8 of the certified classes.*also occur"):
            assert "unseen" not in certify(estimator, episodes(1, 1, name)).subject
    assert "(unseen classes)" in certify(estimator, episodes(1, 1, lambda y: y + 8)).subject


def test_classes_of_the_priors_pool_are_not_called_unseen():
    with pytest.warns(CertificateWarning, match="8 of the certified classes.*also occur"):
        certificate = untrained().fit(episodes(0, 0) + episodes(1, 1)).certificate_()
    assert "unseen" not in certificate.subject


def test_other_classes_may_have_the_same_numbers_but_not_the_same_names():
    train, others = episodes(0, 0), episodes(1, 1, centres=1)
    for certificate in (
        certify(untrained().fit(train), others),
        untrained().fit(train + others).certificate_(),
    ):
        assert "(unseen classes, if those that share a number" in certificate.subject
    names = np.array(list("abcdefgh")).__getitem__
    with pytest.warns(CertificateWarning, match=r"such as \['a', 'b', 'c'\]"):
        certify(untrained().fit(episodes(0, 0, names)), episodes(1, 1, names, centres=1))


def pairs(draw_rows, draw_targets, copies):
    rng = np.random.default_rng(0)
    drawn = [(draw_rows(rng), draw_targets(rng)) for _ in range(30)]
    return [(np.repeat(X, copies, axis=0), np.repeat(y, copies)) for X, y in drawn]


def measured(rng):
    return rng.normal(size=(12, 3))


def surveyed(rng):
    return rng.integers(3, size=(12, 2))


def coins(rng):
    return rng.integers(2, size=12)


@pytest.mark.parametrize(
    ("kind", "rows", "targets", "copies"),
    [
        (PACBUSMetaClassifier, measured, coins, [4] * 3 + [1] * 9),
        (PACBUSMetaClassifier, surveyed, coins, 2),
        (PACBUSMetaRegressor, measured, coins, [4] * 3 + [1] * 9),
        (PACBUSMetaRegressor, surveyed, lambda rng: rng.normal(size=12), [4] * 3 + [1] * 9),
    ],
)
def test_rows_repeated_within_a_task_are_warned_of_unless_chance_explains_them(
    kind, rows, targets, copies
):
    assert untrained(kind).fit(pairs(rows, targets, 1)).certificate_().n == 15
    with pytest.warns(CertificateWarning, match="copies of a labelled row of their own task"):
        untrained(kind).fit(pairs(rows, targets, copies)).certificate_()


@both
def test_a_mean_over_support_sizes_says_so_and_small_supports_are_warned_of(kind):
    tasks = [line_pairs(1, rows=n, seed=n)[0] for n in range(10, 130, 4)]
    estimator = untrained(kind).fit(tasks)
    assert "averaged over" in estimator.certificate_().subject
    assert np.isfinite(estimator.score(tasks))
    with pytest.warns(CertificateWarning, match="10 support rows, against .* typical"):
        estimator.score(line_pairs(5, rows=20))


def test_classes_that_a_one_task_certificate_never_scores_are_named():
    estimator = quick(MetaAdaptClassifier, max_epochs=0, task_bound="split").fit(
        blob_tasks(6, ways=7)
    )
    X, y = pool(3, 5)
    assert estimator.adapt(X, y).certificate_().n == 18
    y[:4] = [10, 11, 12, 13]
    with pytest.warns(CertificateWarning, match="4 classes, with 11% of the labelled rows"):
        certificate = estimator.adapt(X, y).certificate_()
    assert "3 of its 7 classes" in certificate.subject


def named(ids, seed=0):
    return [Task(*pair, group=name) for pair, name in zip(line_pairs(len(ids), seed=seed), ids)]  # noqa: B905


@both
def test_the_spellings_of_an_id_are_one_sample(kind):
    tasks = named([spell.format(i) for i in range(8) for spell in ("c{}", "C{}", " c {}")])
    assert untrained(kind).fit(tasks).certificate_().n == 4
    for _, test in TaskKFold(4).split(tasks):
        assert len({position // 3 for position in test}) == 2


DAYS = pd.date_range("2024-01-01", periods=4)


@both
@pytest.mark.parametrize(
    ("seen", "later"),
    [
        ([1, 2, 3, 4], ["1", "2"]),
        (["ann", "bob", "cy", "di"], ["Ann ", "BOB"]),
        (DAYS.as_unit("ns"), DAYS[:2].as_unit("s")),
    ],
)
def test_a_seen_group_is_known_in_another_spelling(kind, seen, later):
    def table(ids, seed):
        X, y = pool(2, seed, size=10 * len(ids))
        return tasks_from_groups(X, y, np.tile(ids, 20))

    with pytest.raises(ValueError, match="2 of their groups were seen in fit, such as"):
        certify(untrained(kind).fit(table(seen, 0)), table(later, 1))
    step = TaskTransformer(StandardScaler(), fit_size=1).fit(table(seen, 0))
    assert not any(task.certifiable for task in step.transform(table(later, 1)))


def test_ids_that_the_first_release_kept_as_written_are_still_known():
    seen = fitted_of(untrained().fit(named([0, 1]))).seen
    seen = replace(seen, group_names=np.array([hash_name(7), hash_name("Ann")], np.uint64))
    assert seen.seen_ids([7, "7", "Ann", 8, "Bob"]) == [7, "7", "Ann"]


def questionnaire(**params):
    answers = np.random.default_rng(0).integers(2, size=40 * 24)
    return tasks_from_groups(np.tile(np.eye(24), (40, 1)), answers, np.arange(960) // 24, **params)


@both
def test_people_who_answer_the_same_questions_get_different_supports(kind):
    estimator, tasks = untrained(kind, support_size=8).fit(questionnaire()), questionnaire()
    assert estimator.certificate_().n == 20
    twins = [replace(tasks[0], group=name) for name in ("a", "b", "A ")]
    method = "predict_proba" if kind is PACBUSMetaClassifier else "predict"
    first, other, again = getattr(pickle.loads(pickle.dumps(estimator)), method)(twins)
    assert np.allclose(first, again) and not np.allclose(first, other)
    with pytest.warns(CertificateWarning, match="same features, and were split alike"):
        untrained(kind).fit([(t.X_support, t.y_support) for t in tasks]).certificate_()


def test_a_foreign_model_is_certified_on_different_supports():
    supports = set()

    class Spy(DummyClassifier):
        def fit(self, X, y):
            supports.add(frozenset(X.argmax(1)))
            return super().fit(X, y)

    certify(Spy(), questionnaire(), support_size=8)
    assert len(supports) == 40


def test_the_sentence_says_how_the_labelled_rows_were_chosen():
    fixed = certify(DummyClassifier(), questionnaire(support_size=8, shuffle=False))
    assert "the same 8 labelled rows as these" in fixed.subject
    shuffled = certify(DummyClassifier(), questionnaire(support_size=8, random_state=0))
    assert "8 labelled rows picked at random" in shuffled.subject


PROVISO = "learned from none of the certified"


@pytest.mark.parametrize("tree", [DecisionTreeClassifier, DecisionTreeRegressor])
def test_a_frozen_model_that_knows_the_answers_is_warned_of(tree):
    X, y = pool(2, 0, size=100)
    tasks = tasks_from_groups(X, y, np.arange(200) % 20, support_size=2, random_state=0)
    with pytest.warns(CertificateWarning, match="may have been fitted on these very rows"):
        assert PROVISO in str(certify(FrozenEstimator(tree().fit(X, y)), tasks))
    assert PROVISO in str(certify(FrozenEstimator(tree().fit(*pool(2, 1))), tasks))


def test_the_sentence_states_what_it_assumes_of_parts_that_were_fitted_elsewhere():
    tasks, scaler = blob_tasks(6), FrozenEstimator(StandardScaler().fit(pool(2, 0)[0]))
    encoder = torch.nn.Linear(4, 3).requires_grad_(False)
    pipeline = make_task_pipeline(scaler, untrained()).fit(tasks)
    for certificate in (
        get_certificate(pipeline),
        certify(pipeline, blob_tasks(3, seed=1)),
        certify(make_pipeline(scaler, LogisticRegression()), tasks),
        quick(module=encoder, max_epochs=0).fit(tasks).certificate_(),
    ):
        assert PROVISO in str(certificate)
    for model in (DummyClassifier(), DummyRegressor()):
        assert PROVISO not in str(certify(model, tasks))


def test_the_shared_tables_raise_no_doubt(data_folder):
    for entry in pd.read_csv(data_folder / "tables" / "index.csv").itertuples():
        path = data_folder / "tables" / f"{entry.name}.csv.gz"
        table = pd.read_csv(path, keep_default_na=False, na_values=[""])
        table = table[(table["rank"] < 30) & (pd.factorize(table["group"])[0] < 40)]
        X = pd.get_dummies(table.drop(columns=["group", "y", "fold", "rank"]), dtype=float)
        kind = PACBUSMetaClassifier if entry.kind == "classification" else PACBUSMetaRegressor
        tasks = tasks_from_groups(X.fillna(0), table["y"], table["group"])
        notes = untrained(kind).fit(tasks).certificate_().warnings
        assert all("no better than" in note for note in notes), entry.name
