"""What the second release stored opens, and answers as it did."""

import json

import joblib
import numpy as np
import pytest
import release_2_cases as cases
from release_cases import needs_newer_libraries

import skmeta

EXPECTED = json.loads((cases.FOLDER / "expected.json").read_text())


def assert_answers(model, name):
    found = cases.answers(model, cases.MODELS[name][1])
    np.testing.assert_allclose(found, EXPECTED[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=needs_newer_libraries) if "pipeline" in name else name
        for name in cases.MODELS
    ],
)
def test_a_file_answers_as_it_did(name):
    assert_answers(skmeta.load(cases.FOLDER / f"{name}.safetensors"), name)


@needs_newer_libraries
@pytest.mark.parametrize("name", cases.MODELS)
def test_a_pickle_answers_as_it_did(name):
    assert_answers(joblib.load(cases.FOLDER / f"{name}.joblib"), name)
