import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from safetensors import safe_open
from sklearn.exceptions import NotFittedError
from sklearn.preprocessing import StandardScaler
from torch import nn
from toys import assert_same, blob_tasks, line_pairs, quick

from skmeta import MetaAdaptClassifier, certify, load, make_task_pipeline, save
from skmeta.storage import container as _container

PAIRS = [(X, np.array(["no", "yes"])[y]) for X, y in line_pairs(16)]
TRAIN, TESTS = PAIRS[:12], PAIRS[12:]
SETTINGS = [
    {"kl_weight": np.inf, "module_params": {"hidden": (5, 3)}},
    {"kl_weight": 0.5, "adapt_params": "all", "label_space": "per_task"},
    {"bound": "stability", "adapt_params": "all", "predictor": "gibbs", "support_size": 12},
    {
        "module": nn.Sequential(
            nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 4), nn.BatchNorm1d(4)
        ).double()
    },
    {"module": nn.Linear, "module_params": {"in_features": 3, "out_features": 2}},
    {"kind": MetaAdaptClassifier, "task_bound": "pac-bayes", "adapt_params": "all"},
    {
        "kind": MetaAdaptClassifier,
        "base_learner": "gibbs",
        "task_bound": "split",
        "random_state": None,
    },
]


class Custom(nn.Module):
    def __init__(self, width=4, squash=False):
        super().__init__()
        self.layer, self.squash = nn.Linear(3, width), squash

    def forward(self, x):
        return self.layer(x).tanh() if self.squash else self.layer(x)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    save(quick(module_params={"hidden": 4}).fit(TRAIN), path)
    return path


@pytest.mark.parametrize("params", SETTINGS, ids=lambda params: ",".join(params))
def test_estimators_and_adapted_classifiers_come_back_whole_and_hold_no_rows(params, tmp_path):
    estimator, path, (X, y) = quick(**params).fit(TRAIN), tmp_path / "model", TESTS[0]
    save(estimator, path)
    loaded = load(path)
    assert_same(loaded.predict_proba(TESTS), estimator.predict_proba(TESTS))
    assert loaded.certificate_(0.1).to_dict() == estimator.certificate_(0.1).to_dict()
    assert repr(loaded) == repr(estimator)
    assert loaded.net_.history[:, "train_loss"] == estimator.net_.history[:, "train_loss"]
    assert loaded.net_.criterion_.phase == estimator.net_.criterion_.phase
    assert (loaded.net_ is loaded.prior_net_) == (estimator.net_ is estimator.prior_net_)
    with pytest.raises(ValueError, match="not held out"):
        certify(loaded, TRAIN)
    assert not any(row.tobytes() in path.read_bytes() for rows, _ in TRAIN for row in rows)
    assert loaded.fit(TRAIN).certificate_().n == estimator.certificate_().n

    adapted = estimator.adapt(X, y)
    save(adapted, path)
    assert_same(load(path).predict_proba(TESTS[1][0]), adapted.predict_proba(TESTS[1][0]))
    assert list(load(path).predict(X)) == list(adapted.predict(X))
    assert not any(row.tobytes() in path.read_bytes() for row in X)
    if "kind" in params:
        assert load(path).certificate_().to_dict() == adapted.certificate_().to_dict()


def test_a_model_of_plain_rows_needs_no_rows_either(tmp_path):
    X, y = pd.DataFrame(TRAIN[0][0], columns=["a", "b", "c"]), TRAIN[0][1].astype(object)
    estimator = quick().fit(X, y)
    save(estimator, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_same(loaded.predict_proba(X), estimator.predict_proba(X))
    assert list(loaded.feature_names_in_) == ["a", "b", "c"] and loaded.classes_.dtype == object


def test_a_fresh_process_gives_the_same_predictions_and_certificate(saved):
    code = (
        "import json, sys, skmeta; model = skmeta.load(sys.argv[1])\n"
        "answer = model.predict_proba([json.load(sys.stdin)])[0]\n"
        "print(json.dumps([answer.tolist(), model.certificate_()]))"
    )
    task = json.dumps([part.tolist() for part in TESTS[0]])
    printed = subprocess.check_output([sys.executable, "-c", code, saved], input=task, text=True)
    probabilities, certificate = json.loads(printed)
    original = quick(module_params={"hidden": 4}).fit(TRAIN)
    assert_same(probabilities, original.predict_proba(TESTS[:1])[0], atol=1e-6)
    assert certificate == original.certificate_()


def test_a_custom_module_is_passed_in_or_trusted_and_must_be_the_same(tmp_path):
    estimator, path = (
        quick(module=Custom, module_params={"width": 5}).fit(TRAIN),
        tmp_path / "model",
    )
    save(estimator, path)
    name = f"{Custom.__module__}.Custom"
    with pytest.raises(ValueError, match=f"runs no code.*trusted=\\['{name}'\\]"):
        load(path)
    for loaded in (
        load(path, module=Custom),
        load(path, module=Custom(5)),
        load(path, trusted=[name]),
    ):
        assert_same(loaded.predict_proba(TESTS), estimator.predict_proba(TESTS))
    for other in (Custom(6), Custom(5, squash=True)):
        with pytest.raises(ValueError, match="not the one that the model was fitted with"):
            load(path, module=other)


def test_a_failed_save_leaves_the_earlier_file_whole(saved, tmp_path, monkeypatch):
    path = tmp_path / "model"
    path.write_bytes(b"earlier")

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    other = StandardScaler()
    for model, error in ((load(saved), OSError), (quick(), NotFittedError), (other, TypeError)):
        with pytest.raises(error):
            save(model, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"


def test_cut_off_and_corrupt_files_are_refused(saved, tmp_path):
    content, path, rng = saved.read_bytes(), tmp_path / "model", np.random.default_rng(0)
    start = content.index(b"estimator")
    flipped = [
        content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :]
        for i in (0, 7, start, *rng.integers(len(content) - 500, len(content), 20))
    ]
    cut = [content[:size] for size in (0, 5, 100, len(content) // 2, len(content) - 1)]
    foreign = [pickle.dumps({"a": 1}), safetensors.numpy.save({"a": np.zeros(2)}), content + b"\n"]
    for bad in [*flipped, *cut, *foreign]:
        path.write_bytes(bad)
        with pytest.raises(ValueError, match=r"cut off, corrupt, or not from skmeta\.save"):
            load(path)


def test_oversized_and_newer_files_are_refused(saved, tmp_path):
    with pytest.raises(ValueError, match="max_bytes=100"):
        load(saved, max_bytes=100)
    with safe_open(saved, "np") as file:
        metadata = file.metadata() | {"skmeta_format": "5"}
    safetensors.numpy.save_file(safetensors.numpy.load_file(saved), tmp_path / "newer", metadata)
    with pytest.raises(ValueError, match=r"format 5.*Upgrade"):
        load(tmp_path / "newer")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["fit_params"].update(module_params={"hidden": [10**4, 10**4]}), "larger than"),
        (
            lambda d: d.update(module={"name": "os.system", "is_instance": False, "layers": None}),
            "runs no code",
        ),
        (lambda d: d["fit"].pop("measured"), "corrupt"),
        (lambda d: d["fit"].update(seed="one"), "corrupt"),
        (lambda d: d["fit"].update({"@type": "os.system"}), "corrupt"),
    ],
)
def test_a_file_with_a_valid_checksum_still_cannot_run_code_or_exhaust_memory(
    saved, tmp_path, change, message
):
    document = _container.read(saved, 2**30)
    change(document["model"])
    _container.write(tmp_path / "edited", document)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "edited")


def test_loading_leaves_the_global_generator_alone(saved):
    before = torch.get_rng_state()
    load(saved)
    assert torch.equal(torch.get_rng_state(), before)


def test_joblib_holds_a_whole_pipeline(tmp_path):
    pipeline = make_task_pipeline(StandardScaler(), quick()).fit(blob_tasks(10))
    joblib.dump(pipeline, tmp_path / "pipeline")
    tests = blob_tasks(2, seed=1)
    assert_same(
        joblib.load(tmp_path / "pipeline").predict_proba(tests), pipeline.predict_proba(tests)
    )


def test_a_pickle_names_none_of_our_internal_classes():
    for model in (quick(kl_weight=1.0, verbose=1).fit(TRAIN), quick().fit(TRAIN).adapt(*TESTS[0])):
        named = set(re.findall(rb"skmeta\.[\w.]+\n\w+", pickle.dumps(model, protocol=2)))
        assert {name.split()[1] for name in named} <= {
            b"PACBUSMetaClassifier",
            b"FewShotClassifier",
            b"restore",
        }
        assert b"skmeta.storage.pickles\nrestore" in named


def test_a_pickle_leaves_the_private_attributes_of_a_subclass_as_they_are():
    model = quick()
    model._scale = torch.nn.Parameter(torch.ones(1))
    assert pickle.loads(pickle.dumps(model))._scale.requires_grad


FIXTURES = Path(__file__).parent / "format_1"


@pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")
@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.safetensors")), ids=lambda path: path.stem)
def test_files_of_format_1_give_the_results_that_they_gave_when_saved(path):
    expected, model = json.loads(path.with_suffix(".json").read_text()), load(path)
    assert_same(model.predict_proba(expected["input"]), expected["probabilities"], atol=1e-4)
    for method, key in (("certificate_", "certificate"), ("published_bound", "published")):
        if key in expected:
            assert getattr(model, method)(0.05) == pytest.approx(expected[key], abs=1e-9)
