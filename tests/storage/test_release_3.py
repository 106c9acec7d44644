"""What the third release stored opens, and gives the same numbers and refusals."""

import gzip
import json
import pickle
from copy import deepcopy

import joblib
import numpy as np
import pytest
import release_3_cases as cases
import release_3_parts as parts
import release_3_sampled as sampled
import release_3_sparse as sparse
from release_cases import needs_newer_libraries

import skmeta
from skmeta.estimators.base import fitted_of
from skmeta.evidence.of_losses import Question
from skmeta.storage import container, from_format_3
from skmeta.storage.stand_ins import part_from_stand_in
from skmeta.storage.tags import CODEC

EXPECTED = json.loads(gzip.decompress((cases.FOLDER / "expected.json.gz").read_bytes()))
HOLD_STOCK_STEPS = ("task_pipeline", "search", "table_pipeline", "table_behind_a_scaler")
FILES = [
    pytest.param(name, marks=needs_newer_libraries) if name in HOLD_STOCK_STEPS else name
    for name in cases.MODELS
    if name not in cases.ONLY_PICKLED
]
# Of a certificate. They are made from its claim, whose wording may change.
WORDS = {"text", "subject", "remarks", "assumptions"}


def assert_close(found, expected, place):
    if isinstance(expected, dict):
        assert sorted(found) == sorted(expected), (place, found)
        for key in expected.keys() - WORDS:
            assert_close(found[key], expected[key], f"{place}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), (place, found)
        for found_part, expected_part in zip(found, expected, strict=True):
            assert_close(found_part, expected_part, place)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-4, nan_ok=True), place
    elif "This is no better than" in str(expected):  # Its figure may now be a percentage.
        (words, _, now), (same, _, then) = (text[:-1].rpartition(" ") for text in (found, expected))
        figure = float(now[:-1]) / 100 if now.endswith("%") else float(now)
        assert words == same and figure == pytest.approx(float(then), abs=1.1e-3), place
    elif place.endswith("/warnings") and isinstance(expected, str):  # It may add a remedy.
        assert found.startswith(expected), place
    else:
        assert found == expected, place


def assert_answers(model, name):
    questions = cases.MODELS[name][1]
    found, expected = cases.answers(model, questions), deepcopy(EXPECTED[name])
    if "table" in name:
        allow_for_the_present_rules(found, expected)
    if name == "task_monitor":  # Its alarm was a remark, and is a warning.
        (warning,) = found["certificate after more"]["answer"]["warnings"]
        assert warning in expected["certificate after more"]["answer"]["remarks"]
        expected["certificate after more"]["answer"]["warnings"] = [warning]
    assert_close(found, expected, name)


def allow_for_the_present_rules(found, expected):
    """A stored table's thresholds follow today's rules, and are only close to what they were."""
    for question in found.keys() & {"sets", "sets by class", "intervals", "quantiles", "answered"}:
        now, then = found.pop(question), expected.pop(question)
        assert now.keys() == then.keys()
        if "answer" in now:
            now, then = (np.array(each["answer"], float) for each in (now, then))
            is_finite = np.isfinite(then)
            assert np.isfinite(now[is_finite]).all()
            assert np.abs(now[is_finite]).mean() == pytest.approx(
                np.abs(then[is_finite]).mean(), rel=0.05
            )

    def both(question):
        return [each.get(question, {}).get("answer", {}) for each in (found, expected)]

    now, then = both("forgotten")
    if "squared error" in str(then):  # A forgotten id's errors are now rounded up.
        assert then["value"] * (1 - 1e-6) <= now["value"] < 1.25**2 * then["value"]
        del found["forgotten"], expected["forgotten"]
    both("report")[0].pop("capped_loss", None)
    now, then = (np.array(each.pop("covered", [0]), float) for each in both("backtest"))
    assert np.nanmean(now) == pytest.approx(np.nanmean(then), abs=0.03)
    now, then = both("next period")
    room = 0.25 * then.get("value", 0)
    for figure in now.keys() & {"value", "complexity", "error_bound"}:
        if now[figure] is not None:  # The same losses, but tracked at another rate.
            assert now.pop(figure) == pytest.approx(then.pop(figure), abs=room)


@pytest.mark.parametrize("name", FILES)
def test_a_file_answers_as_it_did_also_when_stored_again(name, tmp_path):
    model = skmeta.load(cases.FOLDER / f"{name}.safetensors")
    skmeta.save(pickle.loads(pickle.dumps(model)), tmp_path / "model")
    assert_answers(model, name)
    assert_answers(skmeta.load(tmp_path / "model"), name)


def test_a_regressor_keeps_the_unlimited_steps_that_it_was_certified_with(tmp_path):
    model = skmeta.load(cases.FOLDER / "regressor.safetensors")
    skmeta.save(model, tmp_path / "model")
    for each in (model, skmeta.load(tmp_path / "model")):
        assert fitted_of(each).predictor.model.learner.limits_steps is False


@pytest.mark.parametrize(("name", "expected"), json.loads(sparse.EXPECTED.read_text()).items())
def test_a_model_of_sparse_rows_stays_without_noise_as_it_was_certified(name, expected, tmp_path):
    model = skmeta.load(cases.FOLDER / f"{name}.safetensors")
    skmeta.save(model, tmp_path / "model")
    for each in (model, skmeta.load(tmp_path / "model")):
        assert_close(sparse.answers(each), expected, name)


@needs_newer_libraries
@pytest.mark.parametrize("name", cases.MODELS)
def test_a_pickle_answers_as_it_did(name):
    assert_answers(joblib.load(cases.FOLDER / f"{name}.joblib"), name)


@needs_newer_libraries
@pytest.mark.parametrize("name", cases.STORED_ANEW)
def test_a_model_of_an_earlier_release_answers_as_it_did_on_the_third(name):
    assert_answers(cases.STORED_ANEW[name][0](), name)


@needs_newer_libraries
@pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("name", parts.PARTS)
def test_other_things_that_were_pickled_work_as_they_did(name):
    content, expected = pickle.loads(parts.PATH.read_bytes())[name]
    np.testing.assert_allclose(parts.PARTS[name][1](pickle.loads(content)), expected, atol=1e-5)


@needs_newer_libraries
def test_a_table_of_format_2_was_sampled_fairly_and_keeps_its_certificates():
    document = container.read(cases.FOLDER / "anew_table_without_order.safetensors", 2**31)
    for certificate in document["grouped"]["model"]["rungs"]:
        certificate["uses"][0]["kept"]["is_whole"] = False
    migrated = from_format_3._support_certificate(certificate)
    evidence = CODEC.decode(migrated, part_from_stand_in).evidence(None, Question(error_above=0.5))
    assert evidence.certificate(0.1, error_above=0.5).claim.level == 0.5


def test_a_sampled_table_gives_only_what_its_sample_was_fair_to():
    expected = json.loads(sampled.EXPECTED.read_text())
    plain, weighted = (
        pickle.loads(pickle.dumps(skmeta.load(cases.FOLDER / f"{name}.safetensors")))
        for name in expected
    )
    # Only the ids' rows from the 31st on were too many.
    assert [plain.certificate_(support_size=s) for s in (10, 30)] == pytest.approx(
        expected["sampled"]
    )
    assert weighted.certificate_(support_size=10) == pytest.approx(expected["sampled_weighted"][0])
    assert plain.certificate_(support_size=10, loss="1-recall") <= 1
    with pytest.raises(ValueError, match="ignored their classes"):
        plain.certificate_(support_size=30, loss="1-recall")
    with pytest.raises(ValueError, match="ignored their weights"):
        weighted.certificate_(support_size=30)

    for model, by_class, cause in ((plain, True, "classes"), (weighted, False, "weights")):
        model.update(sampled.NEW[:40], sampled.Y[:40])
        with pytest.warns(skmeta.CertificateWarning, match=f"ignored their {cause}"):
            model.predict_set(sampled.NEW[40:41], 0.5, by_class=by_class)
