"""These run on CUDA, or with ``-p simulated_device`` on a simulated device, or not at all."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from skorch.callbacks import Callback, Checkpoint, EarlyStopping, LoadInitState
from torch import nn
from toys import ESTIMATORS, assert_same, blob_tasks, line_pairs, quick

import skmeta
from skmeta import MetaAdaptClassifier, baselines

IS_SIMULATED = "simulated_device" in sys.modules
DEVICE = "sim" if IS_SIMULATED else "cuda"
pytestmark = [
    pytest.mark.skipif(
        not (IS_SIMULATED or torch.cuda.is_available()), reason="needs a GPU or the simulation"
    ),
    pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning"),
]
needs_simulation = pytest.mark.skipif(not IS_SIMULATED, reason="needs the simulation")
PAIRS = line_pairs(8)
IMAGES = [(X.repeat(22, 1)[:, :64].reshape(-1, 1, 8, 8), y) for X, y in line_pairs(4, rows=12)]
TOKENS = [((X > 0).astype(int), y) for X, y in PAIRS]


def linear():
    return nn.Sequential(nn.Linear(3, 8)).double()


def normalised():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.LayerNorm(8)).double()


def frozen_start():
    return nn.Sequential(nn.Linear(3, 8).requires_grad_(False), nn.Linear(8, 4)).double()


class Sequence(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.embed = nn.Embedding(2, 4).double()
        self.mixer = mixer.double()

    def forward(self, tokens):
        mixed = self.mixer(self.embed(tokens))
        return (mixed[0] if isinstance(mixed, tuple) else mixed).mean(1)


def recurrent():
    return Sequence(nn.RNN(4, 4, batch_first=True))


def attending():
    return Sequence(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True))


def assert_same_on_both(make, tasks, atol=1e-6):
    cpu = make(device="cpu").fit(tasks)
    other = make(device=DEVICE).fit(tasks)
    assert_same(other.predict_proba(tasks), cpu.predict_proba(tasks), atol)
    X, y = tasks[0]
    assert_same(other.adapt(X, y).predict_proba(X), cpu.adapt(X, y).predict_proba(X), atol)
    assert other.certificate_() == pytest.approx(cpu.certificate_(), abs=atol)
    pickle.dumps(other)


@pytest.mark.parametrize(
    "params",
    [
        {"kl_weight": 1.0, "stability_weight": 0.1},
        {"adapt_params": "all", "label_space": "per_task"},
        {"adapt_params": "all", "first_order": True},
        {"base_learner": "ridge"},
        {"base_learner": "prototype"},
        {"bound": "stability", "predictor": "gibbs"},
        {"bound": "stability", "adapt_params": "all"},
        {"module": normalised, "adapt_params": "all"},
        {"module": frozen_start, "callbacks": [EarlyStopping(load_best=True)]},
        {"kind": MetaAdaptClassifier},
        {"kind": MetaAdaptClassifier, "task_bound": "pac-bayes", "prior_std": 0.01},
        {"kind": MetaAdaptClassifier, "base_learner": "gibbs"},
    ],
    ids=lambda params: " ".join(f"{getattr(v, '__name__', v)}"[:20] for v in params.values()),
)
def test_a_device_gives_the_result_of_the_cpu(params):
    assert_same_on_both(lambda device: quick(device=device, **{"module": linear} | params), PAIRS)


@pytest.mark.parametrize(
    ("module", "tasks"),
    [(None, PAIRS), (None, IMAGES), (recurrent, TOKENS), (attending, TOKENS)],
    ids=["perceptron", "convolutions", "recurrent", "attention"],
)
def test_each_kind_of_network_adapts_on_a_device_as_on_the_cpu(module, tasks):
    settings = {"module": module, "adapt_params": "all", "max_epochs": 1, "lr": 1e-4}
    assert_same_on_both(lambda device: quick(device=device, **settings), tasks, atol=5e-3)


@pytest.mark.parametrize("name", baselines.__all__)
def test_each_baseline_gives_the_result_of_the_cpu(name):
    def answers(device):
        estimator = getattr(baselines, name)(linear, max_epochs=1, random_state=0, device=device)
        return estimator.fit(PAIRS).predict_proba(PAIRS)

    assert_same(answers(DEVICE), answers("cpu"), atol=1e-6)


def test_dropout_on_a_device_follows_the_seed():
    def answers(share):
        estimator = quick(module=lambda: nn.Sequential(linear(), nn.Dropout(share)), device=DEVICE)
        return np.stack(estimator.fit(PAIRS).predict_proba(PAIRS))

    assert (
        np.abs(answers(0.5) - answers(0.5)).max() < 1e-9 < np.abs(answers(0.5) - answers(0)).max()
    )


@pytest.mark.parametrize("devices", [(DEVICE, "cpu"), ("cpu", DEVICE)], ids=str)
def test_a_checkpoint_resumes_on_another_device(devices, tmp_path):
    class Interrupt(Callback):
        def on_epoch_end(self, net, **_):
            raise KeyboardInterrupt

    keep = Checkpoint(monitor=None, dirname=str(tmp_path))
    estimator = quick(module=linear, callbacks=[keep, Interrupt()], device=devices[0])
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(PAIRS)
    estimator.set_params(callbacks=[keep, LoadInitState(keep)], device=devices[1]).fit(PAIRS)
    expected = quick(module=linear).fit(PAIRS).predict_proba(PAIRS)
    assert_same(estimator.predict_proba(PAIRS), expected, atol=1e-6)


def test_models_fitted_on_a_device_open_in_a_process_without_one(tmp_path):
    for number, kind in enumerate(ESTIMATORS):
        estimator = quick(kind, device=DEVICE).fit(blob_tasks(8))
        estimator.predict(blob_tasks(1))
        skmeta.save(estimator, tmp_path / f"{number}.safetensors")
        (tmp_path / f"{number}.pickle").write_bytes(pickle.dumps(estimator))
    code = (
        "import pathlib, pickle, skmeta\n"
        "for path in pathlib.Path().iterdir():\n"
        "    is_pickle = path.suffix == '.pickle'\n"
        "    model = pickle.loads(path.read_bytes()) if is_pickle else skmeta.load(path)\n"
        "    print(len(model.predict([([[0.0] * 4] * 24, [0, 1] * 12)])[0]))"
    )
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=hidden)
    assert printed.split() == [b"24"] * 2 * len(ESTIMATORS)
