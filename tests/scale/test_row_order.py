"""Fetching a few rows costs no more than those rows, however the array lies in memory."""

import tracemalloc

import numpy as np
import pytest
import torch

from skmeta.networks.batch import rows_as_tensor

ROWS = np.random.default_rng(0).random((4000, 8, 8, 3), dtype=np.float32)
LAYOUTS = {
    "by row": ROWS.reshape(4000, -1),
    "by column": np.asfortranarray(ROWS.reshape(4000, -1)),
    "channels moved": ROWS.transpose(0, 3, 1, 2),
}


@pytest.mark.parametrize("rows", LAYOUTS.values(), ids=LAYOUTS)
def test_a_few_rows_are_fetched_without_a_copy_of_all(rows):
    index = np.array([7, 3999, 7])
    tracemalloc.start()
    try:
        found = rows_as_tensor(rows, index, torch.device("cpu"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(found, rows[index])
    assert found.is_contiguous() and peak < rows.nbytes / 50
