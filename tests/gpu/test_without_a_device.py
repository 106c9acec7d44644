"""What can be tested about GPUs on a machine that has none."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from toys import assert_same, blob_tasks, quick

import skmeta
from skmeta.fitting.processes import Processes
from skmeta.networks.runtime import resolve_device

HERE = Path(__file__).parent


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
    or torch.cuda.is_available(),
    reason="needs a torch that takes backends written in Python, and no GPU",
)
def test_the_device_tests_pass_on_a_simulated_device():
    paths = os.pathsep.join([str(HERE), *sys.path])
    tests = str(HERE / "test_on_a_device.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "simulated_device", tests]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


@pytest.mark.parametrize("device", ["cuda", "mps", "xpu"])
def test_without_the_device_fitting_refuses_and_predicting_falls_back(device, tmp_path):
    if getattr(torch, device).is_available():
        pytest.skip(f"needs a machine without {device}")
    tasks = blob_tasks(8)
    with pytest.raises(ValueError, match=f"GPU, but there is no {device}"):
        quick(device=device).fit(tasks)
    estimator = quick().fit(tasks)
    expected = estimator.predict_proba(tasks)
    skmeta.save(estimator.set_params(device=device), tmp_path / "model")
    with pytest.warns(UserWarning, match="run on the CPU"):
        assert_same(skmeta.load(tmp_path / "model").predict_proba(tasks), expected)


@pytest.fixture
def third_of_four_ranks(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)


@pytest.mark.usefixtures("third_of_four_ranks")
def test_each_rank_takes_its_own_gpu_unless_the_caller_chose_one(monkeypatch):
    assert resolve_device("cuda") == resolve_device("auto") == torch.device("cuda", 2)
    assert resolve_device("cuda:0") == torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert resolve_device("cuda") == torch.device("cuda", 3)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # Each rank sees only its own.
    assert resolve_device("cuda") == torch.device("cuda", 0)


@pytest.mark.usefixtures("third_of_four_ranks")
def test_under_nccl_values_on_the_cpu_travel_through_the_ranks_gpu(monkeypatch):
    places = []

    class NoteMoves(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is not torch.Tensor.to:
                return func(*args, **(kwargs or {}))
            places.append(str(args[1]))
            return args[0]

    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    monkeypatch.setattr(dist, "all_reduce", lambda values: places.append("summed"))
    monkeypatch.setattr(dist, "all_gather_object", lambda *_: places.append("gathered"))
    monkeypatch.setattr(torch.cuda, "device", lambda index: nullcontext(places.append(index)))
    with NoteMoves():
        Processes(2, 4).sum(torch.ones(2))
    Processes(2, 4).gather("seed")
    assert places == ["cuda:2", "summed", "cpu", 2, "gathered"]
