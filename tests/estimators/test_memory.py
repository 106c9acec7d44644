"""The prior that remembers earlier tasks: what it gains, what it keeps, and what it never sees."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import sparse
from scipy.special import logit
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from torch import nn
from toys import assert_same, blob_tasks, line_pairs, number_pairs, quick

import skmeta
from skmeta import (
    GroupedRegressor,
    MetaAdaptClassifier,
    MetaAdaptRegressor,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
    Task,
)
from skmeta.estimators.base import fitted_of
from skmeta.fitting import remembering
from skmeta.networks.random_features import MinHashes, Waves
from skmeta.plot import plot_adaptation, plot_related_tasks

N_FAMILIES = 4
WIDTH = 160
_WORLD = np.random.default_rng(0)
IS_USUAL_COLUMN = _WORLD.random((N_FAMILIES, WIDTH)) < 0.15
RULES = _WORLD.normal(size=(N_FAMILIES, WIDTH)) * IS_USUAL_COLUMN


def families(n_tasks, seed=0, shots=4, queries=40):
    """Task i is of family i % 4. Each family has columns and a rule of its own."""
    rng = np.random.default_rng(seed)
    tasks = []
    for family in np.arange(n_tasks) % N_FAMILIES:
        X = 1.0 * (rng.random((shots + queries, WIDTH)) < 0.02 + 0.4 * IS_USUAL_COLUMN[family])
        y = (X - 0.4) @ RULES[family] + 0.3 * rng.normal(size=len(X))
        tasks.append(Task(X[:shots], y[:shots], X[shots:], y[shots:]))
    return tasks


def with_classes(tasks, edges=(0,)):
    return [
        replace(t, y_support=np.digitize(t.y_support, edges), y_query=np.digitize(t.y_query, edges))
        for t in tasks
    ]


def brief(kind=PACBUSMetaRegressor, **params):
    return kind(**{"max_epochs": 1, "batch_size": 8, "random_state": 0} | params)


def memory_of(estimator):
    return fitted_of(estimator).predictor.model.memory


SETS, NEW_SETS = families(32), families(8, seed=1)
HALVED = [replace(task, certifiable=i >= 16) for i, task in enumerate(SETS)]
NUMBERS = [Task(X[:6], y[:6], X[6:], y[6:]) for X, y in number_pairs(20)]
CASES = {
    "sets, numbers": (PACBUSMetaRegressor, SETS[:16], NEW_SETS),
    "sets, two classes": (PACBUSMetaClassifier, with_classes(SETS[:16]), with_classes(NEW_SETS)),
    "table, numbers": (PACBUSMetaRegressor, NUMBERS[:14], NUMBERS[14:]),
    "table, three classes": (
        PACBUSMetaClassifier,
        with_classes(NUMBERS[:14], (95, 105)),
        with_classes(NUMBERS[14:], (95, 105)),
    ),
    "partner, numbers": (MetaAdaptRegressor, NUMBERS[:14], NUMBERS[14:]),
    "partner, sets": (MetaAdaptClassifier, with_classes(SETS[:16]), with_classes(NEW_SETS)),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    kind, tasks, new = CASES[request.param]
    params = {"label_space": "shared"} if "Classifier" in kind.__name__ else {}
    estimator = brief(kind, **params).fit(tasks)
    assert memory_of(estimator) is not None
    return estimator, new


def answers(estimator, X):
    return getattr(estimator, "predict_proba", estimator.predict)(X)


def test_waves_give_the_exponential_kernel_near_and_far():
    torch.manual_seed(0)
    distances = torch.tensor([0, 0.01, 0.03, 0.1, 0.3, 1, 3], dtype=torch.float64)
    features = Waves(3, 20_000, 0.01)(distances[:, None] * torch.tensor([0.6, 0, 0.8]))
    expected = (-(distances**2 + 0.01**2).sqrt()).exp()
    found = features @ features[0]
    np.testing.assert_allclose(found[0] - found, expected[0] - expected, rtol=0.05, atol=1e-6)


@pytest.mark.parametrize("width", [200, 3000])
def test_min_hashes_give_the_squared_tanimoto_similarity(width):
    torch.manual_seed(0)
    rows = torch.zeros(5, width)
    for row, start in zip(rows, (0, 5, 10, 20, 40), strict=True):
        row[width - 80 + start :][:40] = 1 + torch.rand(40)
    products = []
    for _ in range(30):
        places, values = MinHashes()(rows)
        features = torch.zeros(5, MinHashes.width).scatter(1, places, values)
        products.append(features @ features[0])
    expected = torch.tensor([1, 35 / 45, 30 / 50, 20 / 60, 0]) ** 2
    np.testing.assert_allclose(torch.stack(products).mean(0), expected, atol=0.025)


@pytest.fixture(scope="module")
def on_families():
    return brief(max_epochs=4).fit(HALVED)


def test_it_beats_learning_alone_where_earlier_tasks_know_the_rule(on_families):
    def error(predictions):
        return np.mean([(p - t.y_query) ** 2 for p, t in zip(predictions, NEW_SETS, strict=True)])

    forest = RandomForestRegressor(30, random_state=0)
    alone = [forest.fit(t.X_support, t.y_support).predict(t.X_query) for t in NEW_SETS]
    assert on_families.base_learner_ == "memory"
    assert error(on_families.predict(NEW_SETS)) < 0.4 * error(alone)


def test_related_tasks_are_those_of_the_same_family_and_none_is_certified(on_families):
    for family, task in enumerate(NEW_SETS[:N_FAMILIES]):
        related = on_families.related_tasks(task.X_support, task.y_support)
        assert list(related) == ["task", "weight"] and set(related["task"]) == set(range(16))
        assert related["weight"].is_monotonic_decreasing and 0 < related["weight"].sum() < 1
        assert (related["task"][:4] % N_FAMILIES == family).all()
        assert related["weight"][3] > 1.5 * related["weight"][4]


def test_the_picture_shows_the_most_related_tasks_under_their_names(on_families):
    model = on_families.adapt(NEW_SETS[0].X_support, NEW_SETS[0].y_support)
    names = [f"${position}$" for position in range(len(SETS))]
    ax = Figure().subplots()
    plot_related_tasks(model, names=names, n_tasks=3, ax=ax)
    top = model.related_tasks().head(3)
    assert [bar.get_width() for bar in ax.patches] == top["weight"].tolist()
    assert [text.get_text() for text in ax.get_yticklabels()] == [rf"\${i}\$" for i in top["task"]]
    with pytest.raises(ValueError, match="names has 3 entries, but fit got 32"):
        plot_related_tasks(model, names=names[:3])


@pytest.mark.parametrize("kind", [PACBUSMetaClassifier, PACBUSMetaRegressor])
def test_the_picture_before_adapting_is_the_answer_to_an_empty_support(kind):
    width = 2 if kind is PACBUSMetaClassifier else 1
    *pairs, (X, y) = line_pairs(25, width=width)
    estimator = brief(kind).fit(pairs)
    axes = Figure().subplots(1, 2)
    display = plot_adaptation(estimator, Task(X[:12], y[:12], X[12:], y[12:]), ax=axes)
    with pytest.warns(skmeta.CertificateWarning, match="does not cover"):
        (answer,) = estimator.predict([Task(X[:0], y[:0], X[12:])])
    assert display.data_["error_before"] == pytest.approx(np.abs(answer - y[12:]).mean(), abs=1e-5)


def test_the_tasks_of_a_group_share_one_slot_and_its_weight():
    tasks = [replace(task, group=i // 2) for i, task in enumerate(SETS[:16])]
    estimator = brief().fit(tasks)
    related = estimator.related_tasks(NEW_SETS[0].X_support, NEW_SETS[0].y_support)
    assert memory_of(estimator).n_slots == 4 and len(related) == 8
    assert (related.groupby(related["task"] // 2)["weight"].nunique() == 1).all()


@pytest.mark.parametrize("kind", [PACBUSMetaRegressor, MetaAdaptRegressor])
def test_nothing_is_learned_from_the_certified_tasks(kind):
    prior = [replace(task, certifiable=False) for task in SETS[:8]]
    dense = [replace(t, X_query=t.X_query + 1, y_query=9 * t.y_query) for t in families(8, seed=2)]
    first, second = (brief(kind).fit(prior + rest) for rest in (SETS[8:16], dense))
    assert_same(first.predict(NEW_SETS), second.predict(NEW_SETS))
    assert first.certificate_().cap == second.certificate_().cap


def test_a_task_never_trains_on_its_own_slot_nor_on_that_of_its_group(monkeypatch):
    seen = []
    training_tasks = remembering.Remembering.training_tasks

    def noting(self):
        seen.append(training_tasks(self))
        return seen[-1]

    monkeypatch.setattr(remembering.Remembering, "training_tasks", noting)
    memory = memory_of(brief().fit([replace(t, group=i // 2) for i, t in enumerate(SETS)]))
    ((positions, encoded),) = seen
    for place, position in enumerate(positions):
        packed = encoded.take(np.array([place]))
        _, said, coverage = memory.parts(torch.from_numpy(packed.rows[packed.index]))
        is_silent = ~((said != 0) | (coverage != 0)).any(0)[0]
        assert is_silent.nonzero().tolist() == [[memory.slot_of_task[position]]]


@pytest.mark.parametrize("kind", [PACBUSMetaRegressor, MetaAdaptRegressor])
def test_the_cap_follows_errors_on_new_tasks_and_not_on_remembered_ones(kind):
    estimator = brief(kind, max_epochs=3).fit(HALVED)

    def cap_of(tasks):
        errors = np.hstack(estimator.predict(tasks)) - np.hstack([t.y_query for t in tasks])
        return 1.5 * np.quantile(np.abs(errors), 0.95)

    cap = estimator.certificate_().cap
    assert cap > 1.3 * cap_of(SETS[:16]) and cap == pytest.approx(cap_of(SETS[16:]), rel=0.25)


def test_a_family_that_knows_its_tasks_by_heart_does_not_shrink_the_cap():
    rng = np.random.default_rng(0)
    noise = [(1.0 * (rng.random((30, 300)) < 0.1), rng.normal(size=30)) for _ in range(12)]
    assert brief(MetaAdaptRegressor).fit(noise).certificate_().capped_share < 0.1


def test_a_task_gets_the_same_answers_alone_in_a_ragged_batch_and_from_adapt(case):
    estimator, new = case
    ragged = [
        Task(t.X_support[:size], t.y_support[:size], t.X_query[: 3 + size], t.y_query[: 3 + size])
        for size, t in zip((4, 0, 1, 3), new, strict=False)
    ]
    with pytest.warns(skmeta.CertificateWarning, match="does not cover"):
        together = answers(estimator, ragged)
        alone = [answers(estimator, [task])[0] for task in ragged]
        adapted = [
            answers(estimator.adapt(t.X_support, t.y_support), t.X_query) for t in ragged[::2]
        ]
    assert_same(together, alone, atol=2e-3)
    assert_same(together[::2], adapted, atol=2e-3)
    with pytest.raises(ValueError, match="needs a labelled row"):
        estimator.adapt(ragged[1].X_support, ragged[1].y_support)


def test_sparse_rows_give_the_answers_of_dense_ones(case):
    estimator, new = case
    rows = [
        (sparse.csr_matrix(t.X_support), t.y_support, sparse.csr_matrix(t.X_query)) for t in new
    ]
    assert_same(answers(estimator, rows), answers(estimator, new), atol=1e-5)


def test_a_file_and_a_pickle_bring_the_memory_back(case, tmp_path):
    estimator, new = case
    support = new[0].X_support, new[0].y_support
    skmeta.save(estimator, tmp_path / "model")
    for twin in (skmeta.load(tmp_path / "model"), pickle.loads(pickle.dumps(estimator))):
        assert_same(answers(twin, new), answers(estimator, new))
        assert twin.certificate_() == estimator.certificate_()
        assert twin.related_tasks(*support).equals(estimator.related_tasks(*support))


def test_a_file_that_claims_a_larger_memory_than_it_holds_is_refused(tmp_path):
    estimator = brief().fit(SETS[:8])
    object.__setattr__(fitted_of(estimator).blueprint.memory, "n_slots", 10**8)
    skmeta.save(estimator, tmp_path / "model")
    with pytest.raises(ValueError, match="larger than the weights"):
        skmeta.load(tmp_path / "model")


def test_an_adapted_model_has_no_array_that_grows_with_its_support(case, tmp_path):
    estimator, (task, *_) = case
    shapes = []
    for size in (7, 13):
        model = estimator.adapt(task.X_query[:size], task.y_query[:size])
        shapes.append({k: v.shape for k, v in model._adapted.adaptation.weights.items()})
    assert shapes[0] == shapes[1]
    skmeta.save(model, tmp_path / "model")
    twin = skmeta.load(tmp_path / "model")
    np.testing.assert_array_equal(answers(twin, task.X_query), answers(model, task.X_query))
    assert twin.related_tasks().equals(model.related_tasks())


@pytest.mark.parametrize("name", ["sets, numbers", "table, numbers", "table, three classes"])
def test_the_folded_heads_answer_as_the_kernel_that_was_trained(name, monkeypatch):
    kind, tasks, new = CASES[name]
    estimator = brief(kind).fit(tasks) if kind is PACBUSMetaRegressor else None
    estimator = estimator or brief(kind, label_space="shared").fit(tasks)
    by_heads = np.stack(answers(estimator, new))
    learner = type(fitted_of(estimator).predictor.model.learner)
    adapt = learner.adapt
    monkeypatch.setattr(learner, "adapt", lambda *a, train: adapt(*a, train=True))
    gaps = by_heads - np.stack(answers(estimator, new))
    assert 0 < np.abs(gaps).mean() < 0.02 * by_heads.std()


def test_a_support_of_thousands_of_rows_is_used():
    rng = np.random.default_rng(0)

    def wave(n_support):
        X = rng.uniform(-1, 1, (n_support + 50, 2))
        y = np.sin(3 * X[:, 0] + rng.uniform(0, 6)) + 0.5 * rng.normal(size=len(X))
        return Task(X[:n_support], y[:n_support], X[n_support:], y[n_support:])

    estimator = brief().fit([wave(2000) for _ in range(8)])
    new = [wave(2000) for _ in range(4)]
    errors = np.hstack(estimator.predict(new)) - np.hstack([task.y_query for task in new])
    assert errors.std() < 0.56  # The noise alone gives 0.5.


def test_past_its_limits_it_keeps_the_largest_groups_and_samples_rows(monkeypatch):
    monkeypatch.setattr(remembering, "_MOST_SLOTS_IF_WIDE", 4)
    monkeypatch.setattr(remembering, "_MOST_TRAINING_VALUES", 100_000)
    estimator = brief(prior_size=1).fit(SETS[:12] + families(4, seed=3, queries=300))
    related = estimator.related_tasks(NEW_SETS[0].X_support, NEW_SETS[0].y_support)
    assert sorted(related["task"]) == [12, 13, 14, 15] and estimator.score(NEW_SETS) > 0.3


def test_very_wide_sparse_rows_are_folded():
    def widened(X):
        rows = sparse.csr_matrix(X)
        return sparse.csr_matrix((rows.data, 311 * rows.indices, rows.indptr), (len(X), 50_000))

    tasks, new = (
        [replace(t, X_support=widened(t.X_support), X_query=widened(t.X_query)) for t in some]
        for some in (SETS[:16], NEW_SETS)
    )
    estimator = brief().fit(tasks)
    assert memory_of(estimator).n_columns == 4096 and estimator.score(new) > 0.2


@pytest.mark.parametrize(
    "params",
    [
        {"module": nn.Linear(3, 2)},
        {"module_params": {"hidden": 8}},
        {"adapt_params": "all"},
        {"inner_lr": 0.1},
        {"inner_steps": 3},
        {"first_order": True},
        {"head_init": "prototype"},
        {"bound": "stability"},
        {"label_space": "per_task"},
        {"prior_size": 0},
    ],
    ids=lambda params: next(iter(params)),
)
def test_a_setting_of_descent_still_means_descent(params):
    estimator = brief(PACBUSMetaClassifier, **params).fit(line_pairs(12))
    assert estimator.base_learner_ == "gd" and memory_of(estimator) is None
    with pytest.raises(ValueError, match="remembers no earlier tasks"):
        estimator.related_tasks(*line_pairs(1)[0])


def test_auto_takes_descent_for_episodes_plain_rows_and_very_few_tasks():
    X, y = line_pairs(1, rows=200)[0]
    episodes = skmeta.sample_tasks(X, y, 20, n_ways=2, novel="rows", random_state=0)
    for data in ((episodes,), (X, y), (line_pairs(5),)):
        assert brief(PACBUSMetaClassifier).fit(*data).base_learner_ == "gd"
    assert quick(base_learner="ridge").fit(line_pairs(5)).base_learner_ == "ridge"


def test_asking_for_a_memory_that_cannot_be_names_the_cause():
    images = [(X.reshape(-1, 8, 8), y) for X, y in line_pairs(4, width=64)]
    for data, params, cause in [
        ((blob_tasks(8),), {"label_space": "per_task"}, "same in all tasks"),
        ((images,), {}, "flat rows"),
        ((line_pairs(8),), {"prior_size": 0}, "tasks to remember"),
        ((line_pairs(8),), {"module": nn.Identity()}, "takes no module"),
        (line_pairs(1)[0], {}, r"fit\(X, y\) has one"),
    ]:
        with pytest.raises(ValueError, match=cause):
            brief(PACBUSMetaClassifier, base_learner="memory", **params).fit(*data)


def test_a_table_gets_no_memory_since_forget_could_not_reach_it():
    orders, returned = skmeta.datasets.make_orders(24, random_state=0)
    table = orders.drop(columns="date"), 1.0 * returned
    with pytest.raises(ValueError, match="forget could not"):
        GroupedRegressor("customer", brief(base_learner="memory")).fit(*table)
    grouped = GroupedRegressor("customer", brief(MetaAdaptRegressor)).fit(*table)
    assert memory_of(grouped.estimator_) is None


@pytest.mark.parametrize("kind", [PACBUSMetaRegressor, MetaAdaptRegressor])
def test_fit_takes_empty_supports_only_if_it_has_a_memory(kind):
    tasks = [
        Task(t.X_support[: i % 3], t.y_support[: i % 3], t.X_query, t.y_query)
        for i, t in enumerate(NUMBERS)
    ]
    assert np.isfinite(brief(kind).fit(tasks).certificate_())
    with pytest.raises(ValueError, match="Task 0: its support is empty"):
        brief(kind).fit(tasks[:4])


def test_a_lower_kl_weight_trains_on_more_tasks_and_pays_for_that_choice():
    found = {}
    for weight in (np.inf, 1.0, 0.1, 0.01, 0):
        estimator = quick(kl_weight=weight, max_epochs=0).fit(line_pairs(32))
        found[weight] = estimator.certificate_().n, estimator.certificate_().divergence
    assert [n for n, _ in found.values()] == [16, 16, 8, 4, 2]
    # Without training the posterior is the prior, so all that is paid is the split's chance.
    chances = np.exp([-divergence for _, divergence in found.values()])
    assert chances[0] == 1 and chances[1:].sum() == pytest.approx(1)
    fixed = quick(kl_weight=0, prior_size=0.5, max_epochs=0).fit(line_pairs(32)).certificate_()
    assert (fixed.n, fixed.divergence) == (16, 0)


def test_meta_adaptation_moves_the_split_below_its_default_weight_and_a_search_pays():
    tasks = line_pairs(32)
    estimator = brief(MetaAdaptClassifier, max_epochs=0)
    found = [
        estimator.set_params(kl_weight=weight).fit(tasks).certificate_()
        for weight in (1.0, 0.05, 0.03, 0.01, 0.001)
    ]
    assert [c.n for c in found] == [16, 16, 8, 4, 2] and not any(c.divergence for c in found)
    assert estimator.set_params(priors="learned").fit(tasks).certificate_().n == 16

    estimator.set_params(priors="auto")
    search = GridSearchCV(estimator, {"kl_weight": [0.05, 0.03]}, cv=2).fit(tasks)
    assert skmeta.get_certificate(search) == search.best_estimator_.certificate_(n_candidates=2)


def test_the_hyper_kl_weight_says_how_fast_trust_leaves_the_memory():
    task = NUMBERS[-1]

    def change_of_log_odds(weight):
        estimator = brief(MetaAdaptRegressor, hyper_kl_weight=weight, max_epochs=0)
        estimator.fit(NUMBERS[:14])
        report = estimator.adapt(task.X_query[:12], task.y_query[:12])._adapted.adaptation.report
        assert report["priors"][0] == "memory"
        return logit(report["trust"][0]) - logit(report["initial_trust"][0])

    free, usual, held, fixed = (abs(change_of_log_odds(w)) for w in (0, 0.05, 0.5, 1e6))
    assert free > 100 and usual > 5 * held > 0.1 and fixed < 1e-3


def test_scales_do_not_run_off_on_classes_that_are_easy_to_tell_apart():
    rng = np.random.default_rng(0)

    def pair():
        """Each task tells two topics apart, and each topic has ten words of its own."""
        y = rng.integers(2, size=30)
        is_of_topic = np.arange(WIDTH) // 10 == rng.choice(16, 2, replace=False)[y, None]
        return 1.0 * (rng.random((30, WIDTH)) < 0.03 + 0.3 * is_of_topic), y

    estimator = PACBUSMetaClassifier(label_space="shared", support_size=10, random_state=0)
    estimator.set_params(batch_size=8).fit([pair() for _ in range(24)])
    assert 50 < max(np.max(scale) for scale in estimator.scales_.values()) <= 100.001
    assert estimator.score([pair() for _ in range(20)]) > 0.85


@given(st.floats(0, 1e6), st.floats(0, 1e6))
def test_the_share_that_trains_never_rises_with_the_kl_weight(first, second):
    low, high = sorted([first, second])
    split = skmeta.fitting.auto.split_of_kl_weight
    assert 1 > split(low)[0] >= split(high)[0] >= 0.5


def test_the_stability_weight_steadies_the_memory():
    tasks = [Task(X[:6], y[:6], X[6:], y[6:]) for X, y in line_pairs(40)]
    flipped = [replace(task, y_support=task.y_support ^ (np.arange(6) == 0)) for task in tasks]

    def sway(weight):
        estimator = brief(PACBUSMetaClassifier, kl_weight=0.2, stability_weight=weight)
        estimator.set_params(max_epochs=6, batch_size=4).fit(tasks)
        return np.abs(np.stack(answers(estimator, flipped) - answers(estimator, tasks))).mean()

    assert sway(5) < 0.7 * sway(0)


def test_a_stock_pipeline_on_tasks_names_the_remedy():
    for tasks in (line_pairs(8), blob_tasks(8)):
        for steps in ([StandardScaler()], ["passthrough", make_pipeline(StandardScaler())]):
            with pytest.raises(TypeError, match=r"StandardScaler expects rows.*make_task_pipeline"):
                make_pipeline(*steps, quick()).fit(tasks)
    search = GridSearchCV(make_pipeline(StandardScaler(), quick()), {}, cv=2)
    with pytest.raises(ValueError, match="make_task_pipeline"):
        search.fit(line_pairs(8))
    texts = (f"word{i % 7} kind{i % 2}" for i in range(40))
    make_pipeline(TfidfVectorizer(), quick()).fit(texts, np.arange(40) % 2)
    make_pipeline(FunctionTransformer(list), quick()).fit(line_pairs(8))
    make_pipeline(StandardScaler(), quick()).fit(*line_pairs(1, rows=60)[0])


def test_beside_a_memory_the_network_trains_briefly_on_wide_rows():
    estimator = MetaAdaptRegressor(random_state=0).fit(SETS[:8])
    assert memory_of(estimator) is not None and estimator.max_epochs_["prior"] <= 12
