"""Stored files and pickles of format 2 open, and answer as they did."""

import json

import format_2_cases as cases
import joblib
import numpy as np
import pytest
from release_cases import needs_newer_libraries

import skmeta
from skmeta.tables.base import table_model_of

EXPECTED = json.loads((cases.FOLDER / "expected.json").read_text())
HOLD_STOCK_STEPS = ("table_pipeline", "search")


def assert_answers(model, name):
    if name.startswith("grouped"):
        # These were asked about their own rows, and then used later labels too. To compare the
        # stored weights and rows with those answers, every label is dated back.
        for rows in table_model_of(model).for_fitted_ids.history.by_key.values():
            rows.times[:] = -np.inf
    found = cases.answers(model, cases.MODELS[name][1])
    np.testing.assert_allclose(found, EXPECTED[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=needs_newer_libraries) if name in HOLD_STOCK_STEPS else name
        for name in cases.MODELS
    ],
)
def test_a_file_answers_as_it_did(name):
    assert_answers(skmeta.load(cases.FOLDER / f"{name}.safetensors"), name)


@needs_newer_libraries
@pytest.mark.parametrize("name", cases.MODELS)
def test_a_pickle_answers_as_it_did(name):
    assert_answers(joblib.load(cases.FOLDER / f"{name}.joblib"), name)
