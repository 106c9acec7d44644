"""Modules that copying, pickling or swapping weights gets wrong unless it takes care."""

import copy
import functools
import pickle
import warnings

import numpy as np
import pytest
import torch
from sklearn.base import clone
from skorch.callbacks import Freezer, Initializer, Unfreezer
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from toys import assert_same, blob_tasks, quick

import skmeta
from skmeta.estimators.base import fitted_of

TASKS = blob_tasks(8)
each_scope = pytest.mark.parametrize("adapt_params", ["head", "all"])
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning"),
    pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning"),
]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 6)
        self.second = nn.Linear(6, 6)

    def forward(self, x):
        return self.second(self.second(self.first(x).tanh()).tanh())


class Aliased(Plain):
    def __init__(self):
        super().__init__()
        self.again = self.second

    def forward(self, x):
        return self.again(self.second(self.first(x).tanh()).tanh())


class Indirect(Plain):
    """Reaches its first layer through whatever ``link`` makes of the module."""

    def __init__(self, link):
        super().__init__()
        self.run = link(self)

    def forward(self, x):
        return self.second(self.second(self.run(x).tanh()).tanh())


class Switched(Plain):
    """As the models of transformers do it."""

    def __init__(self):
        super().__init__()
        self.gradient_checkpointing = True
        self.first.register_forward_hook(lambda layer, x, output: output.requires_grad_(True))

    def forward(self, x):
        if self.gradient_checkpointing and self.training:
            return checkpoint(super().forward, x, use_reentrant=False)
        return super().forward(x)


class OddBuffers(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("order", torch.arange(4))
        self.register_buffer("kept", torch.ones(4, dtype=torch.bool))
        self.register_buffer("turn", torch.full((4,), 1j))
        self.register_buffer("half_one", torch.ones(4, dtype=torch.bfloat16))

    def forward(self, x):
        return super().forward((x[:, self.order] * self.turn).imag * self.kept * self.half_one)


class Tapped(Plain):
    """Takes its features from a hook, as feature extractors do."""

    def __init__(self):
        super().__init__()
        self.taps = taps = {}
        self.second.register_forward_hook(lambda layer, x, output: taps.update(last=output))

    def forward(self, x):
        super().forward(x)
        return self.taps.pop("last")


def changed(change):
    def build():
        module = Plain()
        change(module)
        return module

    return build


def compile_forward(module):
    module.forward = torch.compile(module.forward)


def script_a_layer(module):
    module.first = torch.jit.script(module.first)


def prune_a_column(module):
    prune.custom_from_mask(module.first, "weight", torch.arange(4).expand(6, 4) > 0)


def hide_a_column():
    return Indirect(lambda net: lambda x: net.first(x * (torch.arange(4) > 0)))


# Each awkward module, beside its plain equivalent.
PAIRS = {
    "two names": (Aliased, Plain),
    "closure": (lambda: Indirect(lambda net: lambda x: net.first(x)), Plain),
    "default argument": (lambda: Indirect(lambda net: lambda x, f=net.first: f(x)), Plain),
    "bound method": (lambda: Indirect(lambda net: net.first.forward), Plain),
    "partial": (lambda: Indirect(lambda net: functools.partial(net.first)), Plain),
    "hook": (Tapped, Plain),
    "compiled": (lambda: torch.compile(Plain()), Plain),
    "compiled forward": (changed(compile_forward), Plain),
    "compiled in place": (changed(nn.Module.compile), Plain),
    "DataParallel": (lambda: nn.DataParallel(Plain()), Plain),
    "scripted": (lambda: torch.jit.script(Plain()), Plain),
    "scripted layer": (changed(script_a_layer), Plain),
    "traced": (lambda: torch.jit.trace(Plain(), torch.zeros(2, 4)), Plain),
    "checkpointing switch": (Switched, Plain),
    "buffers": (OddBuffers, Plain),
    "pruned": (changed(prune_a_column), hide_a_column),
    "weight_norm": (
        changed(lambda net: nn.utils.weight_norm(net.first)),
        changed(lambda net: parametrizations.weight_norm(net.first)),
    ),
}


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


def fitted(module, **params):
    return quick(module=module, lr=0.05, **params).fit(TASKS)


def answers(estimator):
    return estimator.predict_proba(TASKS[:2])


@each_scope
@pytest.mark.parametrize("name", PAIRS)
def test_an_awkward_module_trains_like_its_plain_equivalent(name, adapt_params):
    awkward, plain = (seeded(build) for build in PAIRS[name])
    before = copy.deepcopy(awkward.state_dict())
    estimator = fitted(awkward, adapt_params=adapt_params)
    expected = answers(fitted(plain, adapt_params=adapt_params))
    torch.testing.assert_close(awkward.state_dict(), before, rtol=0, atol=0)
    assert all(part.training for part in awkward.modules())
    for parameter in awkward.parameters():  # The model no longer depends on the caller's module.
        nn.init.zeros_(parameter)
    assert_same(answers(estimator), expected, atol=1e-4)


@pytest.mark.parametrize(
    "build",
    [*(awkward for awkward, _ in PAIRS.values()), PAIRS["weight_norm"][1]],
    ids=[*PAIRS, "parametrized"],
)
def test_a_fitted_model_can_be_pickled_copied_cloned_and_saved(build, tmp_path):
    estimator = fitted(seeded(build), adapt_params="all")
    expected = answers(estimator)
    skmeta.save(estimator, tmp_path / "model")
    unpickled = pickle.loads(pickle.dumps(estimator))
    for twin in (
        unpickled,
        pickle.loads(pickle.dumps(unpickled)),
        copy.deepcopy(estimator),
        copy.copy(estimator),
        clone(unpickled).fit(TASKS),
        clone(estimator).fit(TASKS),
        skmeta.load(tmp_path / "model", module=seeded(build)),
    ):
        assert_same(answers(twin), expected, atol=1e-6)


@each_scope
@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_keeps_its_layer_at_norm_one(normalise, adapt_params):
    module = seeded(lambda: normalise(nn.Linear(4, 3, bias=False)))
    estimator = fitted(module, adapt_params=adapt_params, max_epochs=10)
    predictor = fitted_of(pickle.loads(pickle.dumps(estimator))).predictor
    weights = predictor.model.gaussian.named(predictor.weights)
    matrix = predictor.model.network.body.shared(weights, torch.eye(4))
    assert float(torch.linalg.matrix_norm(matrix, 2)) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("tracks", [True, False])
def test_lazy_norms_train_like_sized_ones(tracks):
    def fit(norm):
        return fitted(nn.Sequential(seeded(lambda: nn.Linear(4, 6)), norm))

    lazy = nn.LazyBatchNorm1d(track_running_stats=tracks)
    assert_same(answers(fit(lazy)), answers(fit(nn.BatchNorm1d(6))), atol=1e-6)
    assert isinstance(lazy.weight, nn.UninitializedParameter)


class Forgetful(Plain):
    scale = 1

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "scale"}

    def forward(self, x):
        return self.scale * super().forward(x)


def forgetful():
    module = Forgetful()
    module.scale = 2
    return module


def checkpointed(reentrant):
    def link(net):
        return lambda x: checkpoint(net.first, x, use_reentrant=reentrant)

    return lambda: Indirect(link)


def with_listed_weight(net):
    net.listed = [net.first.weight]
    return lambda x: x @ net.listed[0].T


OUTSIDE = nn.Linear(4, 6)
REFUSED = {
    "reentrant": (checkpointed(True), "gradient checkpointing"),
    "not reentrant": (checkpointed(False), "gradient checkpointing"),
    "global": (lambda: Indirect(lambda net: lambda x: OUTSIDE(x)), "closure, a global"),
    "list": (lambda: Indirect(with_listed_weight), "reads 'first.weight' through a reference"),
    "forgetful": (forgetful, "A copy of the module gives other features"),
    "scripted dropout": (
        lambda: torch.jit.script(nn.Sequential(Plain(), nn.Dropout())),
        "TorchScript in 'module' has dropout",
    ),
    "complex": (
        changed(lambda net: net.register_parameter("z", nn.Parameter(torch.ones(1) * 1j))),
        "'z' is complex",
    ),
    "unused lazy layer": (
        changed(lambda net: net.add_module("spare", nn.LazyLinear(2))),
        r"never calls the lazy layers of \['spare.weight'",
    ),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", REFUSED)
def test_a_module_that_would_train_wrongly_is_refused_by_name(name):
    build, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        fitted(build(), max_epochs=0)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_in_a_frozen_start_is_harmless(reentrant):
    def fit(build):
        module = seeded(build)
        module.first.requires_grad_(False)
        return answers(fitted(module))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        assert_same(fit(checkpointed(reentrant)), fit(Plain), atol=1e-6)


class Detached(Plain):
    def forward(self, x):
        return super().forward(x).detach()


def test_a_module_that_cuts_its_gradients_gets_a_warning():
    with pytest.warns(UserWarning, match="No gradient reaches"):
        fitted(Detached())


@pytest.mark.parametrize(
    "callback",
    [Freezer("first.*"), Unfreezer("first.*"), ("start", Initializer("*", fn=nn.init.zeros_))],
    ids=["Freezer", "Unfreezer", "Initializer"],
)
def test_callbacks_that_look_for_the_modules_parameters_are_refused(callback):
    with pytest.raises(ValueError, match=r"would find none of the module's.*requires_grad_"):
        fitted(Plain(), callbacks=[callback])


class Saved:
    alive = peak = 0

    def __init__(self, tensor):
        self.tensor = tensor.detach()
        Saved.alive += 1
        Saved.peak = max(Saved.peak, Saved.alive)

    def __del__(self):
        Saved.alive -= 1


@each_scope
@pytest.mark.parametrize("inner_lr", ["auto", 0.1])
@pytest.mark.parametrize("shots", [1, 4])
def test_first_order_memory_does_not_grow_with_the_steps(adapt_params, inner_lr, shots):
    def peak(steps):
        Saved.peak = start = Saved.alive
        settings = {"adapt_params": adapt_params, "inner_lr": inner_lr, "inner_steps": steps}
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            estimator = quick(module=Plain, first_order=True, max_epochs=1, **settings)
            estimator.fit(blob_tasks(4, shots=shots))
        return Saved.peak - start

    assert peak(12) == peak(3) > 0


def test_attention_gets_the_kernel_that_has_a_second_derivative_on_every_device():
    class Attending(Plain):
        def forward(self, x):
            tokens = super().forward(x).view(-1, 3, 2)  # In three axes, a CPU needs no help.
            return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1)

    estimator = fitted(Attending, adapt_params="all")
    assert fitted_of(estimator).predictor.model.network.body.plain_kernels
    assert np.isfinite(np.stack(answers(estimator))).all()
