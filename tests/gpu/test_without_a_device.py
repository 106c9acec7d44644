"""These run wherever CUDA is, and are skipped elsewhere."""

import os
import pickle
import subprocess
import sys

import pytest
import torch
from toys import ESTIMATORS, assert_same, blob_tasks, line_pairs, quick

import skmeta
from skmeta import MetaAdaptClassifier

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_none = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@needs_gpu
@pytest.mark.parametrize(
    "params",
    [
        {"kl_weight": 1.0, "stability_weight": 0.1},
        {"adapt_params": "all"},
        {"base_learner": "ridge"},
        {"bound": "stability", "predictor": "gibbs"},
        {"kind": MetaAdaptClassifier, "task_bound": "pac-bayes", "prior_std": 0.01},
        {"kind": MetaAdaptClassifier, "base_learner": "gibbs"},
    ],
    ids=str,
)
def test_a_gpu_gives_the_result_of_the_cpu(params):
    module, tasks = torch.nn.Linear(3, 8).double(), line_pairs(20)
    cpu, gpu = (quick(module=module, device=d, **params).fit(tasks) for d in ("cpu", "cuda"))
    assert_same(cpu.predict_proba(tasks), gpu.predict_proba(tasks), atol=1e-6)
    assert gpu.certificate_() == pytest.approx(cpu.certificate_(), abs=1e-6)


@needs_gpu
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_a_model_fitted_on_a_gpu_loads_without_one(kind, tmp_path):
    estimator = quick(kind, device="cuda").fit(blob_tasks(8))
    estimator.predict(blob_tasks(1))
    skmeta.save(estimator, tmp_path / "safe")
    (tmp_path / "pickle").write_bytes(pickle.dumps(estimator))
    code = (
        "import pickle, skmeta\n"
        "for model in skmeta.load('safe'), pickle.load(open('pickle', 'rb')):\n"
        "    print(len(model.predict([([[0.0] * 4] * 24, [0, 1] * 12)])[0]))"
    )
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=hidden)
    assert printed.split() == [b"24", b"24"]


@needs_none
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_without_a_gpu_fitting_refuses_and_predicting_falls_back(kind, tmp_path):
    tasks = blob_tasks(8)
    with pytest.raises(ValueError, match="GPU"):
        quick(kind, device="cuda").fit(tasks)
    estimator = quick(kind, device="auto").fit(tasks)
    expected = estimator.predict_proba(tasks)
    skmeta.save(estimator.set_params(device="cuda"), tmp_path / "model")
    with pytest.warns(UserWarning, match="run on the CPU"):
        assert_same(skmeta.load(tmp_path / "model").predict_proba(tasks), expected)
