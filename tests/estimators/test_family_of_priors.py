import pickle

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import normalize
from torch import nn
from toys import assert_same, blob_tasks, line_pairs, number_pairs, quick, ragged_tasks

import skmeta
from skmeta import MetaAdaptClassifier, MetaAdaptRegressor, PACBUSMetaClassifier, Task
from skmeta.fitting.hyper_prior import _minimise
from skmeta.learners.family import ridge_path
from skmeta.networks.batch import Support
from skmeta.plot import plot_kl_traces, plot_trust

pytestmark = pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")


def one_column_tasks(n_tasks, column, seed, rows=40):
    X = np.random.default_rng(seed).normal(size=(n_tasks, 2, rows, 6)).astype("float32")
    return [Task(a, a[:, column] > 0, b, b[:, column] > 0) for a, b in X]


class Bottleneck(nn.Module):
    """Its one feature can serve only one rule."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(6, 12)
        self.narrow = nn.Linear(12, 1)

    def forward(self, rows):
        return self.narrow(self.wide(rows).tanh())


@pytest.fixture(scope="module")
def fitted():
    estimator = quick(MetaAdaptClassifier, module=Bottleneck, max_epochs=15, lr=0.08)
    return estimator.fit(one_column_tasks(30, 0, seed=0))


def support_of(n_rows, n_padded):
    is_labelled = (torch.arange(n_rows + n_padded) < n_rows).double().view(1, -1, 1)
    return Support(None, None, None, None, None, is_labelled, is_labelled / n_rows, None)


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize(("n_rows", "width"), [(5, 9), (14, 3)])
def test_the_closed_form_equals_ridge_refitted_without_each_row(n_rows, width, centred):
    rng = np.random.default_rng(0)
    X, Y = 3 + 2 * rng.normal(size=(n_rows + 2, width)), rng.normal(size=(n_rows + 2, 2))
    heads, errors = ridge_path(
        torch.tensor(X)[None], torch.tensor(Y)[None], support_of(n_rows, 2), [0.3, 3], centred
    )
    X, Y = X[:n_rows], Y[:n_rows]
    Z = np.c_[(X - centred * X.mean(0)) / np.sqrt(X.var(0).sum()), np.full(n_rows, centred)]
    for head, error, penalty in zip(heads[0].numpy(), errors[0], [0.3, 3], strict=True):
        ridge = Ridge(penalty, fit_intercept=False)
        misses = [
            Y[i] - ridge.fit(np.delete(Z, i, 0), np.delete(Y, i, 0)).predict(Z[[i]])[0]
            for i in range(n_rows)
        ]
        np.testing.assert_allclose(error, np.square(misses).mean(0), rtol=2e-3)
        found = X @ head[:, :-1].T + head[:, -1]
        np.testing.assert_allclose(found, ridge.fit(Z, Y).predict(Z), atol=2e-3)


def test_a_task_with_another_rule_leaves_the_prior_and_does_as_well_as_learning_alone(fitted):
    tasks = one_column_tasks(10, 3, seed=1, rows=100)
    adapted = [fitted.adapt(task.X_support, task.y_support) for task in tasks]
    alone = []
    for task, model in zip(tasks, adapted, strict=True):
        used = ~model.adaptation_["scored"]
        rival = LogisticRegression().fit(task.X_support[used], task.y_support[used])
        alone.append(rival.score(task.X_query, task.y_query))
        assert model.adaptation_["has_left_prior"]
    assert fitted.score(tasks) > np.mean(alone) - 0.03
    standard = clone(fitted)
    standard.set_params(meta_steps=0).fit(one_column_tasks(30, 0, seed=0))
    assert standard.score(tasks) < 0.7
    assert "trust" not in standard.adapt(tasks[0].X_support, tasks[0].y_support).adaptation_


def test_an_ordinary_task_stays_with_the_prior(fitted):
    tasks = one_column_tasks(10, 0, seed=2)
    found = [fitted.adapt(task.X_support, task.y_support).adaptation_ for task in tasks]
    assert not any(one["has_left_prior"] for one in found)
    assert np.mean([one["trust"][one["is_learned"]].sum() for one in found]) > 0.8
    assert fitted.score(tasks) > 0.95


def test_trust_is_a_gibbs_posterior_over_named_priors(fitted):
    (task,) = one_column_tasks(1, 3, seed=3, rows=16)
    found = fitted.adapt(task.X_support, task.y_support).adaptation_
    assert {"learned prior", "input of narrow: wide", "raw input: wide"} < set(found["priors"])
    assert found["trust"].sum() == pytest.approx(1) == found["initial_trust"].sum()
    gains = np.log(found["trust"] / found["initial_trust"])
    assert np.corrcoef(gains, np.log(found["leave_one_out_errors"] + 0.01))[0, 1] < -0.9999


def test_customers_of_two_opposite_kinds_are_told_apart_from_three_rows():
    rule = np.array([3.0, -2.0, 0.0])

    def customers(count, seed):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(count, 23, 3))
        y = rng.random((count, 23)) < expit(rng.choice([-1, 1], (count, 1)) * (X @ rule))
        return [Task(a[:3], b[:3], a[3:], b[3:]) for a, b in zip(X, y, strict=True)]

    def oracle(task):
        kind = np.sign((2 * task.y_support - 1) @ task.X_support @ rule)
        return np.mean((kind * task.X_query @ rule > 0) == task.y_query)

    tests = customers(300, seed=1)
    estimator = quick(MetaAdaptClassifier, task_bound="calibrated", label_space="shared")
    assert estimator.fit(customers(300, 0)).score(tests) > np.mean([*map(oracle, tests)]) - 0.025


def test_a_regressor_leaves_the_prior_for_another_slope():
    estimator = quick(MetaAdaptRegressor, max_epochs=10).fit(number_pairs(30))
    X = np.random.default_rng(1).normal(size=(160, 3))
    y = 100 - 15 * X[:, 2]
    assert estimator.adapt(X[:60], y[:60]).score(X[60:], y[60:]) > 0.95


@pytest.mark.parametrize("params", [{}, {"adapt_params": "all"}, {"head_init": "cosine"}], ids=str)
def test_a_task_gets_the_same_answers_alone_in_a_ragged_batch_and_adapted(params):
    tasks = ragged_tasks()
    estimator = quick(MetaAdaptClassifier, label_space="per_task", **params).fit(blob_tasks(8))
    together = estimator.predict_proba(tasks)
    assert_same([estimator.predict_proba([task])[0] for task in tasks], together, 1e-4)
    adapted = [estimator.adapt(t.X_support, t.y_support).predict_proba(t.X_query) for t in tasks]
    assert_same(adapted, together, 1e-4)


def test_layers_that_see_rows_in_another_order_or_on_another_axis_get_no_prior():
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.backwards, self.sideways = (nn.Linear(n, n) for n in (3, 3, 1))

        def forward(self, rows):
            rows = self.backwards(self.plain(rows).flip(0)).flip(0)
            return self.sideways(rows.T[..., None])[..., 0].T

    *pairs, new = line_pairs(7)
    names = quick(MetaAdaptClassifier, module=Awkward).fit(pairs).adapt(*new).adaptation_["priors"]
    assert {name.split(":")[0] for name in names if "input of" in name} == {"input of plain"}


def test_the_certified_tasks_have_no_say_in_the_hyper_prior():
    def answers(seed):
        prior = [Task(X, y, certifiable=False) for X, y in line_pairs(10)]
        estimator = quick(MetaAdaptClassifier).fit(
            prior + [Task(*p) for p in line_pairs(8, seed=seed)]
        )
        return estimator.predict_proba(line_pairs(2, seed=9))

    assert_same(answers(1), answers(2))


def test_a_family_and_its_adapted_model_are_stored_whole(fitted, tmp_path):
    (task,) = one_column_tasks(1, 3, seed=4)
    adapted = fitted.adapt(task.X_support, task.y_support)
    skmeta.save(adapted, tmp_path / "model")
    for twin in (
        skmeta.load(tmp_path / "model", module=Bottleneck),
        pickle.loads(pickle.dumps(adapted)),
    ):
        np.testing.assert_equal(twin.adaptation_, adapted.adaptation_)
        assert_same(twin.predict_proba(task.X_query), adapted.predict_proba(task.X_query))
        assert_same(twin.estimator.predict_proba([task]), fitted.predict_proba([task]))


def test_the_plots_show_the_trust_and_still_the_traces(fitted):
    (task,) = one_column_tasks(1, 3, seed=4, rows=100)
    adapted = fitted.adapt(task.X_support, task.y_support)
    display = plot_trust(adapted)
    assert "has left" in display.ax_.get_title()
    assert sorted(bar.get_width() for bar in display.ax_.patches) == sorted(display.data_["trust"])
    raw = [name.startswith("raw input") for name in adapted.adaptation_["priors"]]
    assert display.data_["trust"][-1] == pytest.approx(adapted.adaptation_["trust"][raw].sum())
    assert len(plot_kl_traces(adapted).data_["loss"]) == 4
    *pairs, new = line_pairs(5)
    with pytest.raises(ValueError, match="priors='family'"):
        plot_trust(quick(MetaAdaptClassifier, priors="learned").fit(pairs).adapt(*new))


@pytest.mark.parametrize(
    "params", [{"task_bound": "pac-bayes"}, {"base_learner": "gibbs"}], ids=str
)
def test_a_bound_on_one_draw_never_gets_a_mixture(params):
    *pairs, new = line_pairs(5)
    assert "trust" not in quick(MetaAdaptClassifier, **params).fit(pairs).adapt(*new).adaptation_
    with pytest.raises(ValueError, match="one draw"):
        quick(MetaAdaptClassifier, priors="family", **params).fit(pairs)


def test_a_tuned_kl_weight_is_low_for_a_new_rule_and_high_for_noise():
    settings = {"priors": "learned", "tune_kl_weight": True, "kl_weight": 1.0, "inner_steps": 8}
    settings["task_bound"] = "split"
    estimator = quick(MetaAdaptClassifier, module=nn.Identity(), eval_size=0.5, **settings)
    estimator.fit(one_column_tasks(6, 0, seed=0))
    rng = np.random.default_rng(0)
    tasks = one_column_tasks(5, 3, seed=1)

    def chosen(labels):
        found = [estimator.adapt(t.X_support, labels(t.y_support)).adaptation_ for t in tasks]
        return np.median([one["kl_weight"] for one in found])

    assert chosen(np.asarray) <= 1 < chosen(rng.permutation)
    with pytest.raises(ValueError, match="rows to judge by"):
        estimator.set_params(eval_size=1).fit(tasks)


@pytest.mark.parametrize("kind", [PACBUSMetaClassifier, MetaAdaptClassifier])
def test_on_embeddings_a_class_with_one_row_is_found_as_by_the_cosine_centroid(kind):
    rng = np.random.default_rng(0)

    def task(shots):
        centres = rng.normal(size=(len(shots), 128))
        ys = np.repeat(range(len(shots)), shots), np.repeat(range(len(shots)), 10)
        Xs = [normalize(centres[y] + 1.5 * rng.normal(size=(len(y), 128))) for y in ys]
        return Task(Xs[0], ys[0], Xs[1], ys[1])

    def centroid(task):
        sums = np.eye(3)[task.y_support].T @ task.X_support
        return (task.X_query @ normalize(sums).T).argmax(1)

    estimator = quick(kind, label_space="per_task").fit([task([3] * 3) for _ in range(16)])
    tests = [task([1, 15, 15]) for _ in range(20)]
    ours, theirs = np.stack(estimator.predict(tests)), np.stack([*map(centroid, tests)])
    assert estimator.head_init_ == "cosine"
    assert np.mean(ours[:, :10] == 0) > np.mean(theirs[:, :10] == 0) - 0.03 > 0.85
    assert estimator.score(tests) > np.mean(theirs == tests[0].y_query) - 0.02


@pytest.mark.parametrize("cliff", [3.0, 30.0])
def test_a_search_that_runs_into_nan_ends_at_a_better_point_than_it_began(cliff):
    value = torch.zeros(1)

    def objective():  # It falls steadily, and past the cliff only its slope is defined.
        return -value.sum() + (0.0 if value < cliff else torch.nan)

    with torch.no_grad():
        _minimise(objective, [value], 15)
    assert 0 < value < cliff
