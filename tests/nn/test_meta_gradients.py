"""Batched adaptation, against finite differences and against a plain loop over tasks."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call
from toys import assert_same, blob_tasks, quick, ragged_tasks

from skmeta import MetaAdaptClassifier, Task
from skmeta.estimators.base import fitted_of
from skmeta.fitting.objectives import TaskLoss
from skmeta.networks.batch import Stage, cut_batches
from skmeta.tasks.packing import Packer

pytestmark = pytest.mark.filterwarnings("ignore:The fitted certificate does not cover")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(x.view(-1, 2, 2))[0][:, -1]


def sequence(*layers):
    return lambda: nn.Sequential(*(layer() for layer in layers))


def image():
    return nn.Unflatten(1, (1, 2, 2))


MODULES = {
    "dense": sequence(lambda: nn.Linear(4, 5), nn.Tanh, lambda: nn.Linear(5, 3, bias=False)),
    "wide": sequence(lambda: nn.Linear(4, 24), nn.Tanh),  # More features than support rows.
    "layer norm": sequence(lambda: nn.Linear(4, 5), lambda: nn.LayerNorm(5), nn.Tanh),
    "batch norm": sequence(lambda: nn.Linear(4, 5), lambda: nn.BatchNorm1d(5), nn.Tanh),
    "convolution": sequence(
        image, lambda: nn.Conv2d(1, 4, 3, padding=1), lambda: nn.GroupNorm(2, 4), nn.Tanh
    ),
    "attention": sequence(
        lambda: nn.Unflatten(1, (1, 4)),
        lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.0, "gelu", batch_first=True),
    ),
    "lstm": Recurrent,
}


def built(factory, tasks, **params):
    """An untrained float64 model with weights that are nowhere special, and its loss."""
    settings = {"max_epochs": 0, "inner_lr": 0.3, "label_space": "shared"} | params
    estimator = quick(module=lambda: factory().double(), **settings).fit(blob_tasks(4, ways=5))
    fitted = fitted_of(estimator)
    model = fitted.predictor.model
    noise = np.random.default_rng(0).normal(size=len(model.gaussian))
    flat = (model.gaussian.prior_mean.detach() + 0.1 * torch.from_numpy(noise)).requires_grad_()
    packed = model.target.encode(
        Packer(fitted.blueprint.row_format, None, "score").pack(tasks, range(len(tasks)))
    )
    (batch,) = cut_batches(packed, Stage.RAW, (1, 1), model.has_per_task_labels)
    return model, flat, lambda flat: TaskLoss()(model, model.gaussian.named(flat), batch).loss.sum()


def gradient(loss, flat):
    return torch.autograd.grad(loss(flat), flat)[0]


def assert_matches_finite_differences(loss, flat):
    slope = gradient(loss, flat)
    for direction in torch.from_numpy(np.random.default_rng(1).normal(size=(2, len(flat)))):
        numeric = (loss(flat + 1e-6 * direction) - loss(flat - 1e-6 * direction)).item() / 2e-6
        assert float(slope @ direction) == pytest.approx(numeric, rel=1e-6, abs=1e-8)


@pytest.mark.parametrize("name", MODULES)
def test_second_order_matches_finite_differences_and_differs_from_first_order(name):
    _, flat, loss = built(MODULES[name], ragged_tasks(), adapt_params="all")
    assert_matches_finite_differences(loss, flat)
    _, _, first = built(MODULES[name], ragged_tasks(), adapt_params="all", first_order=True)
    assert first(flat).item() == pytest.approx(loss(flat).item())
    assert (gradient(first, flat) - gradient(loss, flat)).norm() > 0.01 * gradient(
        loss, flat
    ).norm()


@pytest.mark.parametrize("label_space", ["shared", "per_task"])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"inner_lr": "auto"},
        {"inner_lr": "auto", "adapt_params": "all", "head_init": "prototype"},
        {"adapt_params": ["0.*"]},
        {"base_learner": "ridge"},
        {"base_learner": "prototype"},
    ],
    ids=str,
)
def test_every_base_learner_matches_finite_differences(params, label_space):
    _, flat, loss = built(MODULES["dense"], ragged_tasks(), label_space=label_space, **params)
    assert_matches_finite_differences(loss, flat)


def looped_loss(module, weights, tasks, adapted, first_order):
    def entropy(weights, X, y):
        own = {n.removeprefix("module."): w for n, w in weights.items() if n != "head"}
        features = functional_call(module, own, torch.from_numpy(X).double()).flatten(1)
        logits = features @ weights["head"][:, :-1].T + weights["head"][:, -1]
        return nn.functional.cross_entropy(logits, torch.from_numpy(y))

    total = 0
    for task in tasks:
        own = dict(weights)
        for _ in range(2):
            loss = entropy(own, task.X_support, task.y_support)
            slopes = torch.autograd.grad(
                loss, [own[n] for n in adapted], create_graph=not first_order
            )
            own |= {n: own[n] - 0.3 * slope for n, slope in zip(adapted, slopes, strict=True)}
        total = total + entropy(own, task.X_query, task.y_query)
    return total


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("adapt_params", ["head", "all", ["0.*", "head"]], ids=str)
@pytest.mark.parametrize("name", ["dense", "batch norm", "wide"])
def test_a_ragged_batch_gives_the_gradient_of_a_plain_loop(name, adapt_params, first_order):
    tasks = ragged_tasks()
    model, flat, loss = built(
        MODULES[name], tasks, adapt_params=adapt_params, first_order=first_order
    )
    weights = {name: value[0] for name, value in model.gaussian.named(flat).items()}
    expected = looped_loss(
        model.network.body.module, weights, tasks, model.network.adapted, first_order
    )
    torch.testing.assert_close(loss(flat), expected)
    torch.testing.assert_close(gradient(loss, flat), torch.autograd.grad(expected, flat)[0])


@pytest.mark.parametrize("label_space", ["shared", "per_task"])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"adapt_params": "all"},
        {"base_learner": "ridge"},
        {"base_learner": "prototype"},
        {"predictor": "gibbs"},
        {"predictor": "gibbs", "adapt_params": "all"},
        {"kind": MetaAdaptClassifier},
        {"kind": MetaAdaptClassifier, "task_bound": "pac-bayes", "adapt_params": "all"},
        {"kind": MetaAdaptClassifier, "base_learner": "gibbs", "n_particles": 32},
        {"kind": MetaAdaptClassifier, "base_learner": "gibbs", "task_bound": "pac-bayes"},
    ],
    ids=str,
)
def test_ragged_tasks_get_the_same_answers_together_alone_and_adapted(params, label_space):
    estimator = quick(module=lambda: MODULES["dense"]().double(), label_space=label_space, **params)
    estimator.fit(blob_tasks(8, ways=5))
    tasks = ragged_tasks()
    together = estimator.predict_proba(tasks)
    assert_same(together, [estimator.predict_proba([task])[0] for task in tasks], atol=1e-9)
    adapted = [estimator.adapt(t.X_support, t.y_support).predict_proba(t.X_query) for t in tasks]
    assert_same(together, adapted, atol=1e-9)


def test_ridge_and_prototypes_match_their_closed_forms():
    task = blob_tasks(1, shots=3, noise=1.0, seed=5)[0]
    X, y, queries = task.X_support.astype(float), task.y_support, task.X_query

    def probabilities(base_learner):
        estimator = quick(
            module=nn.Identity(), max_epochs=0, label_space="per_task", base_learner=base_learner
        )
        return estimator.fit(blob_tasks(4)).predict_proba([task])[0]

    def softmax(logits):
        return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)

    means = np.stack([X[y == label].mean(0) for label in range(3)])
    distances = ((queries[:, None] - means) ** 2).sum(2) / X.var(0).sum()
    np.testing.assert_allclose(probabilities("prototype"), softmax(-4 * distances), atol=1e-5)
    A, B = np.c_[X, np.ones(len(X))], np.c_[queries, np.ones(len(queries))]
    gram = A.T @ A + 0.501 * (A**2).sum(1).mean() * np.eye(5)
    solution = np.linalg.solve(gram, A.T @ (np.eye(3)[y] - 1 / 3))
    np.testing.assert_allclose(probabilities("ridge"), softmax(6 * B @ solution), atol=1e-5)


def test_one_huge_task_does_not_pad_the_small_ones():
    X, y = np.zeros((100_000, 4), "float32"), np.arange(100_000) % 2
    tasks = [*blob_tasks(300), Task(X[:10], y[:10], X, y)]
    fitted = fitted_of(quick(max_epochs=0).fit(tasks[:4]))
    packed = Packer(fitted.blueprint.row_format, None, "score").pack(tasks, range(len(tasks)))
    batches = list(cut_batches(packed, Stage.RAW, (1, 1), True))
    assert sum(b.support.index.size + b.query.index.size for b in batches) < 2.1 * len(packed.index)
    assert sorted(np.concatenate([batch.tasks for batch in batches])) == list(range(301))


STACKS = {
    "dense": MODULES["dense"],
    "batch norm": MODULES["batch norm"],
    "rows of tokens": sequence(
        lambda: nn.Unflatten(1, (2, 2)), lambda: nn.Linear(2, 3), lambda: nn.BatchNorm1d(2), nn.GELU
    ),
    "convolutions": sequence(
        image,
        lambda: nn.Conv2d(1, 4, 3, padding=2, bias=False),
        lambda: nn.BatchNorm2d(4),
        lambda: nn.MaxPool2d(2),
        lambda: nn.GroupNorm(2, 4, affine=False),
        lambda: nn.Conv2d(4, 4, 2, padding=1, stride=2, groups=2),
        nn.Flatten,
        lambda: nn.Linear(16, 3),
    ),
}


@pytest.mark.parametrize("adapt_params", ["head", "all", ["*.bias"]], ids=str)
@pytest.mark.parametrize("name", STACKS)
def test_the_fast_path_the_vmapped_one_and_the_loop_agree(name, adapt_params):
    model, flat, loss = built(STACKS[name], ragged_tasks(), adapt_params=adapt_params, max_epochs=1)
    body = model.network.body
    assert body.stack is not None
    fast = loss(flat), gradient(loss, flat)
    for body.stack, body.loop in ((None, False), (None, True)):
        torch.testing.assert_close((loss(flat), gradient(loss, flat)), fast)
