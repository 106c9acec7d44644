"""These run on CUDA, or with ``-p simulated_device`` on a simulated device, or not at all."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import toy_tables
from skorch.callbacks import Callback, Checkpoint, EarlyStopping, LoadInitState
from torch import nn
from toys import ESTIMATORS, assert_same, blob_tasks, line_pairs, number_pairs, quick

import skmeta
from skmeta import MetaAdaptClassifier, MetaAdaptRegressor, PACBUSMetaRegressor, baselines
from skmeta.learners import HeadLearner
from skmeta.networks import runtime
from skmeta.networks.batch import Support
from skmeta.networks.network import GaussianWeights

IS_SIMULATED = "simulated_device" in sys.modules
DEVICE = "sim" if IS_SIMULATED else "cuda"
pytestmark = [
    pytest.mark.skipif(
        not (IS_SIMULATED or torch.cuda.is_available()), reason="needs a GPU or the simulation"
    ),
    pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning"),
]
needs_simulation = pytest.mark.skipif(not IS_SIMULATED, reason="needs the simulation")
IN_FLOAT32 = 2e-5  # How far answers may differ with a built-in network. Others here use float64.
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


class Votes(HeadLearner):
    def initial_parameters(self, n_features, n_outputs):
        return {"gain": torch.ones(1, 1)}

    def adapt(self, parameters, features, targets, mask):
        return {"sums": features.mT @ targets}

    def predict(self, parameters, state, features):
        return 0.1 * parameters["gain"] * features @ state["sums"]


def answers(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


def assert_same_on_both(make, tasks, atol=1e-6):
    cpu = make(device="cpu").fit(tasks)
    other = make(device=DEVICE).fit(tasks)
    assert_same(answers(other, tasks), answers(cpu, tasks), atol)
    X, y = tasks[0]
    assert_same(answers(other.adapt(X, y), X), answers(cpu.adapt(X, y), X), atol)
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
        {"base_learner": Votes()},
        {"base_learner": "bayes", "label_space": "per_task", "kl_weight": 1.0, "max_epochs": 1},
        {"bound": "stability", "predictor": "gibbs"},
        {"bound": "stability", "adapt_params": "all"},
        {"module": normalised, "adapt_params": "all"},
        {"module": frozen_start, "callbacks": [EarlyStopping(load_best=True)]},
        {"kind": MetaAdaptClassifier},
        {"kind": MetaAdaptClassifier, "task_bound": "pac-bayes", "prior_std": 0.01},
        {"kind": MetaAdaptClassifier, "base_learner": "gibbs"},
    ],
    ids=lambda params: " ".join(str(getattr(v, "__name__", v))[:12] for v in params.values()),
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
    # By torch's default, convolutions train in TF32, which moves these probabilities by 0.01.
    with runtime.full_precision(torch.device(DEVICE)):
        assert_same_on_both(lambda device: quick(device=device, **settings), tasks, IN_FLOAT32)


def test_a_memory_gives_the_result_of_the_cpu():
    settings = {"base_learner": "memory", "kl_weight": 1.0, "stability_weight": 0.1}
    assert_same_on_both(
        lambda device: quick(device=device, max_epochs=1, **settings), PAIRS, IN_FLOAT32
    )


@pytest.mark.parametrize(
    "params",
    [
        {"prior_std": 0.01, "adapt_params": "all"},
        {"base_learner": "ridge"},
        {"kind": MetaAdaptRegressor},
    ],
    ids=["gd", "ridge", "meta-adaptation"],
)
def test_a_regressor_gives_the_result_of_the_cpu(params):
    settings = {"kind": PACBUSMetaRegressor, "module": linear} | params
    assert_same_on_both(lambda device: quick(device=device, **settings), number_pairs(8))


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        (skmeta.PACBUSMetaClassifier, {}),
        (skmeta.PACBUSMetaClassifier, {"base_learner": "gd"}),
        (MetaAdaptClassifier, {}),
        (MetaAdaptClassifier, {"priors": "learned"}),
    ],
)
def test_sparse_rows_get_the_same_noise_on_a_device(kind, params):
    rng = np.random.default_rng(0)
    pairs = [(1.0 * (rng.random((20, 128)) < 0.1), y) for _, y in line_pairs(8, rows=20)]
    settings = {"label_space": "shared", "max_epochs": 0, "random_state": 0} | params
    assert_same_on_both(lambda device: kind(device=device, **settings), pairs, atol=1e-3)


@pytest.mark.parametrize(
    ("grouped", "kind", "pairs"),
    [
        (skmeta.GroupedClassifier, skmeta.PACBUSMetaClassifier, PAIRS),
        (skmeta.GroupedRegressor, PACBUSMetaRegressor, number_pairs(8)),
    ],
    ids=["classifier", "regressor"],
)
def test_a_flat_table_gives_the_result_of_the_cpu(grouped, kind, pairs):
    table = np.vstack([np.insert(X[:8], 0, id_, axis=1) for id_, (X, _) in enumerate(pairs)])
    y = np.concatenate([y[:8] for _, y in pairs])
    known_and_new = np.vstack([table[:9], table[:2] + np.array([99, 0, 0, 0])])

    def fit(device):
        estimator = kind(max_epochs=1, device=device)
        return grouped(0, estimator, random_state=0).fit(table, y)

    cpu, other = fit("cpu"), fit(DEVICE)
    assert_same(answers(other, known_and_new), answers(cpu, known_and_new), atol=5e-3)
    assert other.certificate_() == pytest.approx(cpu.certificate_(), abs=5e-3)
    pickle.dumps(other)


@pytest.mark.parametrize("make", [toy_tables.regressor, toy_tables.classifier])
def test_a_forecaster_gives_the_result_of_the_cpu(make):
    X, y, days = toy_tables.walks(12, 8)
    y = y if make is toy_tables.regressor else y > 0
    cpu, other = (
        make(epochs=1).set_params(estimator__device=device).fit(X[days < 7], y[days < 7])
        for device in ("cpu", DEVICE)
    )
    assert_same(answers(other, X[days == 7]), answers(cpu, X[days == 7]), atol=5e-3)
    pickle.dumps(other)


def test_plain_rows_give_the_result_of_the_cpu():
    X, y = line_pairs(1, rows=80)[0]
    cpu, other = (quick(module=linear, device=device).fit(X, y) for device in ("cpu", DEVICE))
    assert_same(other.predict_proba(X), cpu.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("name", baselines.__all__)
def test_each_baseline_gives_the_result_of_the_cpu(name):
    def fit(device):
        estimator = getattr(baselines, name)(linear, max_epochs=1, random_state=0, device=device)
        if "inner_steps" in estimator.get_params():
            estimator.set_params(inner_steps=2)
        return estimator.fit(PAIRS).predict_proba(PAIRS)

    assert_same(fit(DEVICE), fit("cpu"), atol=1e-6)


def test_dropout_on_a_device_follows_the_seed():
    def fit(share):
        estimator = quick(module=lambda: nn.Sequential(linear(), nn.Dropout(share)), device=DEVICE)
        return np.stack(estimator.fit(PAIRS).predict_proba(PAIRS))

    dropped = fit(0.5)
    assert np.abs(dropped - fit(0.5)).max() < 1e-9 < np.abs(dropped - fit(0)).max()


def test_large_training_noise_is_standard_normal_and_follows_its_seed():
    like = torch.zeros((), device=DEVICE)
    noise, again, other = (runtime.training_noise(s, 2, 2**16, like=like).cpu() for s in (1, 1, 2))
    assert torch.equal(noise, again) and not torch.equal(noise, other)
    assert (float(noise.mean()), float(noise.std())) == pytest.approx((0, 1), abs=0.02)


def test_a_recurrent_layer_runs_after_the_caller_has_set_a_precision():
    convolutions = torch.backends.cudnn.conv
    usual = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    try:
        quick(module=recurrent, device=DEVICE, max_epochs=1).fit(TOKENS)
        assert torch.backends.cudnn.enabled and convolutions.fp32_precision == "ieee"
    finally:
        convolutions.fp32_precision = usual


def test_a_frozen_encoder_gets_large_images_in_batches():
    sizes = []
    encoder = nn.Sequential(nn.AvgPool2d(224), nn.Flatten(), nn.Linear(3, 2)).requires_grad_(False)
    encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    images = np.random.default_rng(0).integers(256, size=(4, 8, 3, 224, 224), dtype="uint8")
    tasks = [(X, np.arange(8) % 2) for X in images]
    quick(module=encoder, device=DEVICE, max_epochs=0, label_space="per_task").fit(tasks)
    assert max(sizes) == 32


@needs_simulation
@pytest.mark.parametrize(
    ("params", "to_device"),
    [
        ({}, 4),  # The rows, the labels of support and of queries, and the tasks' weights.
        ({"adapt_params": "all", "inner_steps": 4}, 4),
        ({"prior_std": 0.01}, 5),  # And a little noise.
        ({"prior_std": 0.01, "module": lambda: nn.Linear(3, 2**15)}, 4),
    ],
    ids=["head", "all", "posterior", "large posterior"],
)
def test_a_step_makes_few_transfers(params, to_device, simulation):
    steps = []

    class CountTransfers(Callback):
        def on_batch_begin(self, net, **_):
            simulation.clear()

        def on_batch_end(self, net, **_):
            steps.append((simulation["to device"], simulation["to host"]))

    quick(device=DEVICE, callbacks=[CountTransfers()], **params).fit(PAIRS)
    assert steps[-1] == (to_device, 1)


LEARNERS = {
    "gd": {},
    "posterior": {"prior_std": 0.01},
    "bayes": {"base_learner": "bayes", "label_space": "shared"},
    "memory": {"base_learner": "memory", "label_space": "shared"},
    "memory, numbers": {"kind": PACBUSMetaRegressor, "base_learner": "memory"},
    "bayes, per task": {"base_learner": "bayes", "label_space": "per_task"},
    "bayes, numbers": {"kind": PACBUSMetaRegressor, "base_learner": "bayes"},
}


@needs_simulation
@pytest.mark.parametrize("name", LEARNERS)
def test_the_host_reads_once_an_epoch_and_once_a_chunk(name, simulation):
    reads = []

    class CountReads(Callback):
        def on_epoch_begin(self, net, **_):
            reads.append(simulation["to host"])

    estimator = quick(device=DEVICE, batch_size=2, callbacks=[CountReads()], **LEARNERS[name])
    estimator.fit(PAIRS)
    assert reads[1] - reads[0] == reads[-1] - reads[-2] == 1
    large = [] if name == "bayes, per task" else line_pairs(1, rows=400)
    tasks = [*line_pairs(3, rows=6), *large, *line_pairs(2, rows=60)]
    estimator.predict(tasks)  # This copies the model to the device.
    simulation.clear()
    estimator.predict(tasks)
    assert simulation["to host"] == 1


def test_a_diverged_fit_is_noticed_though_its_steps_are_not_read():
    with pytest.raises(ValueError, match="diverged in epoch 1"):
        quick(device=DEVICE, inner_lr=1e12, adapt_params="all").fit(PAIRS)


def test_answers_and_certified_losses_never_use_tf32():
    precisions = []

    class Noting(nn.Linear):
        def forward(self, x):
            precisions.append(torch.backends.cudnn.conv.fp32_precision)
            return super().forward(x)

    usual = torch.backends.cudnn.conv.fp32_precision
    estimator = quick(module=Noting(3, 2), device=DEVICE).fit(PAIRS)
    assert usual in precisions and precisions[-1] == "ieee" != usual
    precisions.clear()
    estimator.predict(PAIRS)
    assert set(precisions) == {"ieee"} and torch.backends.cudnn.conv.fp32_precision == usual


@needs_simulation
def test_a_device_without_float64_is_refused_for_a_learner_that_needs_it(monkeypatch):
    estimator = quick(base_learner="ridge", device=DEVICE).fit(PAIRS)
    empty = torch.empty

    def as_on_mps(*shape, dtype=None, device="cpu"):
        if dtype == torch.float64 and torch.device(device).type == DEVICE:
            raise TypeError("The MPS framework doesn't support float64.")
        return empty(*shape, dtype=dtype, device=device)

    monkeypatch.setattr(torch, "empty", as_on_mps)
    with pytest.warns(UserWarning, match="run on the CPU"):
        estimator.predict(PAIRS)
    with pytest.raises(ValueError, match="float64, which sim lacks"):
        estimator.fit(PAIRS)


class ForgetsTheDevice(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.ones(self.out_features)


def test_a_planted_constant_on_the_host_is_caught():
    with pytest.raises(RuntimeError, match="same device"):
        quick(module=ForgetsTheDevice(3, 2), device=DEVICE).fit(PAIRS)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "message"),
    [
        (Support, "masked", lambda _, logits: logits + torch.zeros(logits.shape), "same device"),
        (
            GaussianWeights,
            "kl",
            lambda self: torch.tensor(self.shift.detach().numpy().sum()),
            r"\.cpu\(\)",
        ),
        (runtime, "normal", lambda seed, *shape, like: torch.zeros(shape), "same device"),
    ],
    ids=["mask on the host", "array from the device", "noise on the host"],
)
def test_a_fault_planted_in_the_package_is_caught(owner, name, fault, message, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    estimator = quick(module=linear, prior_std=0.01).fit(PAIRS)  # A CPU does not notice it.
    with pytest.raises((RuntimeError, TypeError), match=message):
        estimator.set_params(device=DEVICE).fit(PAIRS)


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
        "import pathlib, pickle, skmeta, torch\n"
        "torch.utils.rename_privateuse1_backend('sim')  # The name, without the device.\n"
        "for path in pathlib.Path().iterdir():\n"
        "    is_pickle = path.suffix == '.pickle'\n"
        "    model = pickle.loads(path.read_bytes()) if is_pickle else skmeta.load(path)\n"
        "    print(len(model.predict([([[0.0] * 4] * 24, [0, 1] * 12)])[0]))"
    )
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=hidden)
    assert printed.split() == [b"24"] * 2 * len(ESTIMATORS)
