"""What the first release pickled or checkpointed opens, and answers as it did."""

import json
import pickle
import shutil

import joblib
import pytest
import release_cases as cases
from sklearn.base import clone
from toys import assert_same, quick

import skmeta

EXPECTED = json.loads((cases.FOLDER / "expected.json").read_text())
pytestmark = [
    pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning"),
    cases.needs_newer_libraries,
]


def opened(name):
    return joblib.load(cases.FOLDER / f"{name}.joblib")


def assert_answers(model, X, expected):
    found = cases.answers(model, X)
    assert_same(found["probabilities"], expected["probabilities"], atol=1e-4)
    assert found.get("published") == pytest.approx(expected.get("published"))
    assert (found["certificate"] is None) == (expected["certificate"] is None)
    for key in ("value", "empirical", "n", "n_candidates", "divergence", "method"):
        if expected["certificate"]:
            assert found["certificate"][key] == pytest.approx(expected["certificate"][key])


@pytest.mark.parametrize("name", cases.MODELS)
def test_a_pickle_answers_as_it_did_also_when_pickled_again(name):
    model = opened(name)
    X = cases.MODELS[name][1]
    assert_answers(model, X, EXPECTED[name])
    assert_answers(pickle.loads(pickle.dumps(model)), X, EXPECTED[name])


@pytest.mark.parametrize("name", ["pacbus", "sequential", "plain_rows", "mlap", "adapted"])
def test_a_pickle_can_move_to_the_safe_format(name, tmp_path):
    skmeta.save(opened(name), tmp_path / "model")
    assert_answers(skmeta.load(tmp_path / "model"), cases.MODELS[name][1], EXPECTED[name])


def test_a_pickled_estimator_keeps_its_history_and_what_it_saw_and_can_be_refitted():
    estimator = opened("pacbus")
    assert estimator.net_.history[:, "epoch"] == estimator.prior_net_.history[:, "epoch"] == [1, 2]
    assert estimator.net_.history[0, "batches", 0, "train_loss"] > 0
    assert list(estimator.classes_) == [0, 1] and estimator.label_space_ == "shared"
    with pytest.raises(ValueError, match="not held out"):
        skmeta.certify(estimator, cases.PAIRS)
    assert clone(estimator).fit(cases.PAIRS).certificate_().n == estimator.certificate_().n
    assert opened("unfitted").fit(cases.PAIRS).certificate_().divergence != 0


def test_a_pickled_search_still_scores():
    assert opened("search").scorer_["accuracy"](opened("search"), cases.NEW_BLOBS) > 0.7


def test_pickled_episodes_keep_their_rows_and_blocks():
    tasks = opened("episodes")
    assert cases.episode_contents(tasks) == EXPECTED["episodes"]
    assert quick().fit(tasks).certificate_().n == 5


def test_a_pickled_certificate_prints_and_lists_its_parts():
    certificate = opened("certificate")
    assert str(certificate).startswith("With probability 95%")
    assert certificate.to_dict().items() >= EXPECTED["adapted"]["certificate"].items()


def test_an_interrupted_checkpoint_resumes_to_the_unbroken_model(tmp_path):
    folder = shutil.copytree(cases.FOLDER / "checkpoint", tmp_path / "checkpoint")
    # Starting afresh would trip the callback.
    resumed = cases.checkpointed(folder, cases.StopInEpoch("prior", 1)).fit(cases.PAIRS)
    found = cases.answers(resumed, cases.NEW_PAIRS)
    assert_same(found["probabilities"], EXPECTED["checkpoint"]["probabilities"], atol=1e-4)
