"""A step that is replayed as a CUDA graph must train exactly as one that is run."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from skorch.callbacks import Callback
from torch import nn
from toys import blob_tasks, line_pairs, number_pairs, quick

from skmeta import PACBUSMetaRegressor
from skmeta.fitting import replays
from skmeta.fitting.replays import Replays
from skmeta.tasks.task import TracedTask

pytestmark = pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")
HAS_CUDA = torch.cuda.is_available()
PAIRS = line_pairs(24)
RNG = np.random.default_rng(0)
IMAGES = [(RNG.normal(size=(12, 1, 8, 8)), y) for _, y in line_pairs(24, rows=12)]
WEIGHTED = [
    TracedTask(X[:8], y[:8], X[8:], y[8:], weights=RNG.uniform(1, 2, len(y))) for X, y in PAIRS
]


def layers(*more, width=3):
    return lambda: nn.Sequential(nn.Linear(width, 8), *more).double()


def convolutions():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.MaxPool2d(2)).double()


def frozen_start():
    return nn.Sequential(nn.Linear(3, 8).requires_grad_(False), nn.Linear(8, 4)).double()


class OwnLayer(nn.Tanh):
    pass


@pytest.fixture
def replayed(monkeypatch):
    """Lists the steps that were replayed. Without CUDA, each is run anew on the graph's tensors."""
    steps = []
    replay = replays._Graph.replay
    monkeypatch.setattr(replays._Graph, "replay", lambda *args: steps.append(1) or replay(*args))
    if HAS_CUDA:
        return steps

    def run_and_capture(graph, model, objective):
        class Rerun:
            def replay(self):
                graph._results = graph._step(model, objective)

        graph._graph = Rerun()
        return graph._step(model, objective)

    def of(model, objective, stage):
        is_allowed = replays.repeats_itself(model, objective, stage)
        return Replays(model, objective) if is_allowed else None

    monkeypatch.setattr(Replays, "of", of)
    monkeypatch.setattr(replays._Graph, "run_and_capture", run_and_capture)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    return steps


def trained(tasks, **params):
    settings = {"module": layers(), "base_learner": "gd", "batch_size": 5, "max_epochs": 4}
    net = quick(device="auto", **settings | params).fit(tasks).net_
    return torch.cat([value.flatten().double() for value in net.module_.state_dict().values()])


def assert_trains_as_without_graphs(tasks, monkeypatch, atol=1e-7, **params):
    with_graphs = trained(tasks, **params)
    monkeypatch.setattr(Replays, "of", lambda *_: None)
    torch.testing.assert_close(with_graphs, trained(tasks, **params), rtol=0, atol=atol)


CASES = {
    "head": (PAIRS, {}),
    "all": (PAIRS, {"adapt_params": "all"}),
    "first order": (PAIRS, {"adapt_params": "all", "first_order": True}),
    "first order, head": (PAIRS, {"first_order": True, "inner_lr": 0.1}),
    "posterior": (PAIRS, {"kl_weight": 1.0}),
    "numbers": (number_pairs(24), {"kind": PACBUSMetaRegressor}),
    "own classes": (blob_tasks(24), {"module": layers(width=4), "adapt_params": "all"}),
    "weights": (WEIGHTED, {}),
    "norms": (PAIRS, {"module": layers(nn.BatchNorm1d(8), nn.Tanh(), nn.LayerNorm(8))}),
    "layer norm, all": (PAIRS, {"module": layers(nn.LayerNorm(8)), "adapt_params": "all"}),
    "frozen start": (PAIRS, {"module": frozen_start}),
    "convolutions": (IMAGES, {"module": convolutions, "adapt_params": "all"}),
    "many queries": (line_pairs(24, rows=1200), {"max_queries": None}),
    "built-in perceptron": (PAIRS, {"module": None, "adapt_params": "all", "atol": 1e-3}),
    "built-in CNN": (IMAGES, {"module": None, "lr": 1e-5, "atol": 1e-3}),
    "wide rows": (blob_tasks(24, width=128), {"module": None, "lr": 1e-5, "atol": 1e-3}),
}


@pytest.mark.parametrize("name", CASES)
def test_replayed_steps_train_as_steps_that_are_run(name, replayed, monkeypatch):
    tasks, params = CASES[name]
    assert_trains_as_without_graphs(tasks, monkeypatch, **params)
    assert len(replayed) >= 5


@pytest.mark.parametrize(
    ("tasks", "params"),
    [
        (PAIRS, {"module": layers(nn.Dropout())}),
        (PAIRS, {"module": layers(OwnLayer())}),
        (PAIRS, {"module": layers(nn.BatchNorm1d(8, momentum=None))}),
        (PAIRS, {"module": None, "module_params": {"jitter": 0.1}}),
        (PAIRS, {"base_learner": "ridge"}),
        ([(X[: 8 + n], y[: 8 + n]) for n, (X, y) in enumerate(line_pairs(24, rows=40))], {}),
    ],
    ids=["dropout", "own layer", "counted batches", "jitter", "closed form", "uneven tasks"],
)
def test_a_step_whose_work_may_change_is_not_replayed(tasks, params, replayed):
    trained(tasks, **params)
    assert not replayed


def test_a_buffer_that_a_callback_replaces_is_read_anew(replayed, monkeypatch):
    class Recentre(Callback):
        def on_epoch_end(self, net, **_):
            if len(net.history) == 4:
                scaler = net.module_.network.body.module.standardize
                scaler.mean = scaler.mean + 1

    settings = {"module": None, "callbacks": [Recentre()], "max_epochs": 8}
    assert_trains_as_without_graphs(PAIRS, monkeypatch, atol=1e-3, **settings)
    assert replayed


@pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU")
def test_fits_in_several_threads_capture_side_by_side(replayed):
    alone = trained(PAIRS, adapt_params="all")
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: trained(PAIRS, adapt_params="all"), range(12)):
            torch.testing.assert_close(found, alone, rtol=0, atol=1e-7)
    assert replayed
