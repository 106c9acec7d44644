"""Users' networks, with all the things that networks do."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from torch import nn
from toys import ESTIMATORS, assert_same, blob_tasks, quick

from skmeta import Task, sample_tasks
from skmeta.estimators.base import fitted_of

each_estimator = pytest.mark.parametrize("kind", ESTIMATORS)
each_scope = pytest.mark.parametrize("adapt_params", ["head", "all"])
TASKS, TESTS = blob_tasks(24), blob_tasks(6, queries=10, seed=1)


def state(module):
    return copy.deepcopy(module.state_dict())


def model_of(estimator):
    return fitted_of(estimator).predictor.model


@each_estimator
@each_scope
@pytest.mark.parametrize("tracks", [True, False])
def test_batch_norm_answers_a_row_alike_alone_sorted_or_among_others(kind, adapt_params, tracks):
    def module():
        return nn.Sequential(
            nn.Linear(4, 16), nn.BatchNorm1d(16, track_running_stats=tracks), nn.ReLU()
        )

    def far(tasks):  # Off centre, so that unfitted statistics would show.
        return [
            replace(t, X_support=9 * t.X_support + 50, X_query=9 * t.X_query + 50) for t in tasks
        ]

    estimator = quick(
        kind, module=module, adapt_params=adapt_params, max_epochs=10, batch_size=4
    ).fit(far(TASKS))
    before, task = state(model_of(estimator)), far(TESTS)[0]
    order = np.argsort(task.y_query)
    whole, ordered, alone = estimator.predict_proba(
        [task, *(replace(task, X_query=task.X_query[rows]) for rows in (order, [0]))]
    )
    assert_same([whole[order], whole[:1]], [ordered, alone], atol=1e-4)
    assert estimator.score(far(blob_tasks(60, seed=1))) > 0.9
    torch.testing.assert_close(state(model_of(estimator)), before, rtol=0, atol=0)
    assert before["network.body.module.1.running_mean"].abs().max() > 5


@each_estimator
def test_dropout_trains_privately_and_predictions_repeat(kind):
    def fit(p):
        return quick(kind, module=lambda: nn.Sequential(nn.Linear(4, 16), nn.Dropout(p))).fit(TASKS)

    before = torch.get_rng_state()
    estimator = fit(0.5)
    assert_same(estimator.predict_proba(TESTS), fit(0.5).predict_proba(TESTS))
    assert_same(estimator.predict_proba(TESTS), estimator.predict_proba(TESTS))
    assert not np.allclose(estimator.predict_proba(TESTS)[0], fit(0.0).predict_proba(TESTS)[0])
    assert torch.equal(torch.get_rng_state(), before)


class Quirky(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.first, self.second, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(2, 2)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(self.frozen(x)).tanh())


@each_estimator
@each_scope
def test_frozen_unused_and_tied_parameters_need_no_flag(kind, adapt_params):
    module = Quirky()
    estimator = quick(kind, module=module, adapt_params=adapt_params, prior_std=0.01).fit(TASKS)
    model = model_of(estimator)
    trained = [name for name in model.gaussian.shapes if name.startswith("module.")]
    assert trained == [
        f"module.{n}"
        for n in ("first.weight", "first.bias", "second.bias", "unused.weight", "unused.bias")
    ]
    assert torch.equal(model.network.body.module.frozen.weight, module.frozen.weight)
    weights = model.gaussian.named(fitted_of(estimator).predictor.weights)
    twin = copy.deepcopy(module)
    twin.first.weight.data, twin.first.bias.data, twin.second.bias.data = (
        weights[n][0] for n in trained[:3]
    )
    rows = torch.from_numpy(TESTS[0].X_query)
    torch.testing.assert_close(model.network.body.shared(weights, rows), twin(rows))


class Tokens(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.mixer = mixer
        self.embed = nn.EmbeddingBag(12, 4) if mixer == "bag" else nn.Embedding(12, 4)
        self.lstm = nn.LSTM(4, 4, batch_first=True) if mixer == "lstm" else None
        self.attend = (
            nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
            if mixer == "attention"
            else None
        )

    def forward(self, tokens):
        assert tokens.dtype == torch.int64
        x = self.embed(tokens)
        if self.mixer == "branch":  # Control flow on values, which vmap cannot run.
            return x.mean(1) if tokens.min() >= 0 else x.sum(1)
        return (
            x if self.mixer == "bag" else (self.lstm(x)[0] if self.lstm else self.attend(x)).mean(1)
        )


def token_tasks(n_tasks):
    rng, y = np.random.default_rng(0), np.arange(8) % 2
    return [
        Task(
            *[part for _ in range(2) for part in (rng.integers(6, size=(8, 3)) + 6 * y[:, None], y)]
        )
        for _ in range(n_tasks)
    ]


@each_estimator
@each_scope
@pytest.mark.parametrize("mixer", ["lstm", "attention", "bag", "branch"])
def test_token_models_get_integers_and_learn(kind, adapt_params, mixer):
    estimator = quick(
        kind,
        module=Tokens,
        module_params={"mixer": mixer},
        adapt_params=adapt_params,
        max_epochs=8,
        lr=0.1,
    )
    try:
        estimator.fit(token_tasks(6))
    except ValueError as error:
        assert mixer == "bag" and "first_order=True" in str(error)
        estimator.set_params(first_order=True).fit(token_tasks(6))
    assert estimator.score(token_tasks(10)[6:]) > 0.8


@each_estimator
def test_a_pattern_that_matches_nothing_lists_the_names(kind):
    with pytest.raises(ValueError, match=r"'frist\*' matches no.*'first.weight'.*'head'"):
        quick(kind, module=Quirky, adapt_params=["frist*"]).fit(TASKS)


class Fragile(nn.Linear):
    fuse = None

    def forward(self, x):
        if Fragile.fuse is not None and (fuse := Fragile.fuse - 1) < 0:
            raise ZeroDivisionError("mine")
        Fragile.fuse = Fragile.fuse and fuse
        return super().forward(x)


@each_estimator
@each_scope
@pytest.mark.parametrize("calls", [0, 9])
def test_an_exception_in_forward_arrives_unchanged_and_the_model_stays_whole(
    kind, adapt_params, calls, monkeypatch
):
    estimator = quick(kind, module=Fragile(4, 4), adapt_params=adapt_params, max_epochs=6).fit(
        TASKS
    )
    expected, certificate = estimator.predict_proba(TESTS), estimator.certificate_()
    monkeypatch.setattr(Fragile, "fuse", calls)
    for call in (estimator.fit, estimator.predict):
        with pytest.raises(ZeroDivisionError, match=r"^mine$"):
            call(TESTS)
    monkeypatch.setattr(Fragile, "fuse", None)
    assert_same(estimator.predict_proba(TESTS), expected)
    assert estimator.certificate_() == certificate


@each_estimator
@each_scope
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_changes_nothing(kind, adapt_params, mode):
    def run():
        estimator, task = quick(kind, adapt_params=adapt_params).fit(TASKS), TESTS[0]
        adapted = estimator.adapt(torch.tensor(task.X_support), task.y_support)
        return [*estimator.predict_proba(TESTS), adapted.predict_proba(task.X_query)]

    with mode():
        inside = run()
    assert_same(inside, run())


class Counting(nn.Linear):
    rows = 0

    def forward(self, x):
        Counting.rows += len(x)
        return super().forward(x)


@each_estimator
@each_scope
def test_many_adaptation_steps_hold_no_more_tensors_than_few(kind, adapt_params):
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)
            counts.append(len(alive))

    peaks = []
    for steps in (3, 40):
        estimator = quick(kind, max_epochs=0, inner_steps=steps, adapt_params=adapt_params).fit(
            TASKS[:4]
        )
        alive, counts = weakref.WeakSet(), [0]
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            estimator.predict(TESTS)
        peaks.append(max(counts))
    assert peaks[0] == peaks[1]


@each_estimator
def test_a_pretrained_instance_keeps_its_weights_and_is_not_changed(kind):
    module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).train()
    before = state(module)
    search = GridSearchCV(clone(quick(kind, module=module)), {"max_epochs": [0]}, cv=2).fit(TASKS)
    gaussian = model_of(search.best_estimator_).gaussian
    assert torch.equal(
        gaussian.named(gaussian.prior_mean)["module.0.weight"][0], before["0.weight"]
    )
    quick(kind, module=module).fit(TASKS)
    torch.testing.assert_close(state(module), before, rtol=0, atol=0)
    assert module.training and all(p.requires_grad and p.grad is None for p in module.parameters())
    with pytest.raises(ValueError, match="module is an instance"):
        quick(kind, module=module).set_params(module__bias=False).fit(TASKS)


@each_estimator
@pytest.mark.parametrize(
    "params", [{"inner_lr": 1e12, "adapt_params": "all"}, {"inner_lr": 1e12}, {"lr": 1e9}], ids=str
)
def test_a_step_size_that_diverges_raises_with_a_hint(kind, params):
    estimator = quick(kind, max_epochs=4, **params)
    with pytest.raises(ValueError, match="Lower inner_lr or lr"):
        estimator.fit(blob_tasks(24, noise=2.0))
    assert not hasattr(estimator, "net_")


@each_estimator
def test_fits_in_threads_give_one_model_and_leave_global_state_alone(kind):
    def fit(_):
        return quick(kind, module=Quirky, prior_std=0.01).fit(TASKS)

    def global_state():
        return torch.get_rng_state().tolist(), str(np.random.get_state()), torch.get_num_threads()  # noqa: NPY002

    before = global_state()
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(fit, range(9)))
        shared = list(pool.map(lambda _: models[0].predict_proba(TESTS), range(6)))
    for probabilities in [*shared, *(model.predict_proba(TESTS) for model in models)]:
        assert_same(probabilities, shared[0])
    quick(kind, random_state=None).fit(TASKS)
    assert global_state() == before


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Centring, "alone than among others"),
        (Noisy, "random even in eval"),
        (nn.LSTM(4, 4), "one tensor"),
    ],
)
def test_modules_that_would_void_the_certificate_are_refused(module, message):
    with pytest.raises(ValueError, match=message):
        quick(module=module).fit(TASKS)


def test_lazy_layers_are_sized_and_seeded():
    fits = [quick(module=nn.LazyLinear(5)).fit(TASKS).predict_proba(TESTS) for _ in range(2)]
    assert_same(*fits)


@each_estimator
@pytest.mark.parametrize("then_trainable", [False, True])
def test_a_frozen_network_sees_each_row_once(kind, then_trainable, monkeypatch):
    X, y = np.random.default_rng(0).normal(size=(400, 4)), np.arange(400) % 20
    module = nn.Sequential(
        Counting(4, 4).requires_grad_(False), *[nn.Linear(4, 4)] * then_trainable
    )
    monkeypatch.setattr(Counting, "rows", 0)
    quick(kind, module=module, prior_std=0.01).fit(sample_tasks(X, y, 60, random_state=0))
    assert 300 < Counting.rows < 400 + 128  # The surplus is for trying the module out.


def test_a_module_gets_images_in_the_layout_that_it_runs_on():
    images, y = (
        np.random.default_rng(0).integers(256, size=(6, 8, 6, 6, 3), dtype="uint8"),
        np.arange(8) % 2,
    )
    estimator = quick(module=nn.Conv2d(3, 2, 3), label_space="per_task", lr=1e-4)
    last, first = (
        [(X, y) for X in images],
        [(X.transpose(0, 3, 1, 2).astype(float), y) for X in images],
    )
    assert_same(
        clone(estimator).fit(last).predict_proba(last),
        estimator.fit(first).predict_proba(last),
        1e-5,
    )


def test_a_stack_with_unusual_shapes_gives_the_features_of_its_module():
    class Twice(nn.Module):
        def forward(self, x):
            return torch.stack([x, x], dim=1)

    layers = nn.Sequential(nn.Linear(4, 4), Twice(), nn.BatchNorm1d(2), nn.Flatten())
    estimator = quick(module=layers, max_epochs=1).fit(blob_tasks(8))
    body = model_of(estimator).network.body
    rows, weights = torch.randn(5, 4), {n: w[None] for n, w in body.initial_weights().items()}
    torch.testing.assert_close(body.shared(weights, rows), body.module(rows))
