"""An exported classifier answers in onnxruntime as it does in Python."""

import json
import sys

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from torch import nn
from toys import blob_tasks, line_pairs, number_pairs, quick

import skmeta
from skmeta import FewShotClassifier, MetaAdaptClassifier, Task, export_onnx
from skmeta.learners import HeadLearner

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")


class OwnModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 3)
        self.mix = nn.Linear(12, 5)

    def forward(self, tokens):
        return self.mix(self.embed(tokens).reshape(len(tokens), -1)).tanh()


class OwnLearner(HeadLearner):
    def adapt(self, parameters, features, targets, mask):
        return {"sums": targets.mT @ features}

    def predict(self, parameters, state, features):
        return features @ state["sums"].mT / 10


def mapped(tasks, change):
    return [Task(change(t.X_support), t.y_support, change(t.X_query), t.y_query) for t in tasks]


def served(classifier, X, tmp_path, **options):
    export_onnx(classifier, tmp_path / "model.onnx", **options)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, {"X": X}), strict=True))
    np.testing.assert_allclose(outputs["probabilities"], classifier.predict_proba(X), atol=1e-4)
    np.testing.assert_allclose(outputs["score"], classifier.score_samples(X), atol=1e-4)
    np.testing.assert_array_equal(outputs["label"], classifier.predict(X))
    return outputs, session.get_modelmeta().custom_metadata_map


BLOBS = blob_tasks(7)
LINES = [Task(X[:12], y[:12], X[12:], y[12:]) for X, y in line_pairs(7)]
TOKENS = mapped(BLOBS, lambda X: (2 * X + 4).clip(0, 8).astype(np.int64))
IMAGES = mapped(blob_tasks(5, width=192), lambda X: X.reshape(-1, 8, 8, 3))
SETS = mapped(blob_tasks(5, width=1500), lambda X: (X > 2).astype("float32"))
CASES = {
    "all layers, a draw per task": (
        {"adapt_params": "all", "predictor": "gibbs"},
        BLOBS,
    ),
    "ridge": ({"base_learner": "ridge"}, BLOBS),
    "prototypes, images": (
        {"base_learner": "prototype", "module_params": {"filters": 4}},
        IMAGES,
    ),
    "bayes": ({"base_learner": "bayes", "max_epochs": 0}, LINES),
    "memory": ({"base_learner": "memory", "label_space": "shared"}, LINES),
    "memory of sets": ({"base_learner": "memory", "label_space": "shared"}, SETS),
    "memory in a family": (
        {"kind": MetaAdaptClassifier, "label_space": "shared"},
        LINES + mapped(LINES, lambda X: 2 * X),
    ),
    "stability": ({"bound": "stability"}, LINES),
    "family": ({"kind": MetaAdaptClassifier}, BLOBS),
    "particles": ({"kind": MetaAdaptClassifier, "base_learner": "gibbs"}, BLOBS),
    "own module and learner": ({"module": OwnModule, "base_learner": OwnLearner()}, TOKENS),
}


@pytest.mark.parametrize("name", CASES)
def test_every_learner_answers_as_in_python(name, tmp_path):
    params, (*tasks, new) = CASES[name]
    estimator = quick(**{"max_epochs": 1} | params).fit(tasks)
    outputs, _ = served(estimator.adapt(new.X_support, new.y_support), new.X_query, tmp_path)
    assert set(outputs) == {"label", "probabilities", "score"}


def test_silu_is_written_without_the_sigmoid_that_older_runtimes_cannot_fuse(tmp_path):
    estimator = quick(base_learner="bayes", max_epochs=0).fit(LINES)
    export_onnx(estimator.adapt(LINES[0].X_support, LINES[0].y_support), tmp_path / "model.onnx")
    assert b"Sigmoid" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_a_calibrated_model_brings_its_sets_strangers_and_certificate(is_multilabel, tmp_path):
    (new,) = blob_tasks(1, ways=5, queries=60, width=130, noise=2.5, seed=1)
    names = np.eye(5) + np.eye(5, k=3) if is_multilabel else np.array(list("edcba"))
    estimator = quick(max_epochs=1).fit(blob_tasks(4, width=130))
    classifier = estimator.adapt(new.X_support, names[new.y_support])
    classifier.calibrate(new.X_query[:200], names[new.y_query[:200]])
    skmeta.save(classifier, tmp_path / "model.safetensors")
    classifier = skmeta.load(tmp_path / "model.safetensors")
    X = new.X_query[200:]
    outputs, metadata = served(classifier, X, tmp_path, alpha=0.2, known_alpha=0.3)
    np.testing.assert_array_equal(outputs["set"], classifier.predict_set(X, 0.2))
    np.testing.assert_array_equal(outputs["is_known"], classifier.is_known(X, 0.3))
    assert 0 < outputs["is_known"].mean() < 1 and 0 < outputs["set"].mean() < 1
    assert json.loads(metadata["classes"]) == classifier.classes_.tolist()
    assert metadata["certificate"] == str(classifier.certificate_())
    assert b"skmeta/" not in (tmp_path / "model.onnx").read_bytes()


class ChangesWhenExported(nn.Module):
    def forward(self, rows):
        return -rows if torch.compiler.is_exporting() else rows


def test_a_graph_that_answers_otherwise_is_not_written(tmp_path):
    classifier = quick(module=ChangesWhenExported()).fit(BLOBS)
    classifier = classifier.adapt(BLOBS[0].X_support, BLOBS[0].y_support)
    with pytest.raises(ValueError, match="differ from the model's"):
        export_onnx(classifier, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_exported_is_refused_with_a_remedy(tmp_path, monkeypatch):
    pipeline = skmeta.make_task_pipeline(StandardScaler(), quick()).fit(BLOBS)
    support = BLOBS[0].X_support, BLOBS[0].y_support
    with pytest.raises(TypeError, match=r"estimator\.adapt"):
        export_onnx(pipeline[-1], tmp_path / "model.onnx")
    with pytest.raises(ValueError, match=r"pipeline\[-1\]\.adapt"):
        export_onnx(FewShotClassifier(pipeline).fit(*support), tmp_path / "model.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"\[onnx\]"):
        export_onnx(pipeline[-1].adapt(*support), tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("labels", "refused"),
    [(list("abc"), ""), ([0, 1, 2], -1), ([-1, 0, 1], -2), (np.eye(3, dtype=int), [-1, -1, -1])],
)
def test_it_takes_its_own_rows_and_none_and_labels_no_gap(labels, refused, tmp_path, capfd):
    (task,) = blob_tasks(1, queries=20)
    X, y = task.X_query.astype(np.float64), np.array(labels)[task.y_query]
    classifier = FewShotClassifier().fit(X[:30], y[:30]).calibrate(X[30:], y[30:])
    outputs, _ = served(classifier, X, tmp_path)
    assert capfd.readouterr() == ("", "")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    shapes = [each.shape for each in session.run(None, {"X": X[:0]})]
    assert shapes == [each[:0].shape for each in outputs.values()]

    X[:3, 0] = np.nan, np.inf, 1e300
    label, probabilities, _, sets, is_known = session.run(None, {"X": X[:4]})
    assert label[:3].tolist() == 3 * [refused] and np.all(label[3] == outputs["label"][3])
    assert np.isnan(probabilities[:3]).all() and not sets[:3].any() and not is_known[:3].any()


@pytest.mark.parametrize("learner", [None, "bayes"])
def test_a_regressor_brings_its_intervals_in_the_type_asked_for(learner, tmp_path):
    *tasks, (X, y) = number_pairs(6, rows=60)
    estimator = learner and quick(skmeta.PACBUSMetaRegressor, base_learner=learner).fit(tasks)
    model = skmeta.FewShotRegressor(estimator).fit(X[:20].astype(float), y[:20])
    export_onnx(
        model.calibrate(X[20:], y[20:]), tmp_path / "model.onnx", alpha=0.2, dtype="float32"
    )
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": X})
    expected = (
        model.predict(X),
        model.predict_interval(X, 0.2),
        model.score_samples(X),
        model.is_known(X),
    )
    for own, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, wanted, atol=1e-3)
