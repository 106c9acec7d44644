"""`calibrate` tells rows that were reused from rows that recur in real traffic."""

import numpy as np
import pytest
from toys import blob_tasks, quick

RNG = np.random.default_rng(0)
POOL, LABELS = RNG.normal(size=(3000, 4)), np.arange(3000) % 3


@pytest.fixture(scope="module")
def model():
    return quick().fit(blob_tasks(8))


@pytest.mark.filterwarnings("ignore:The fitted certificate does not cover")
@pytest.mark.parametrize(
    ("n_support", "calibration"), [(200, range(30)), (30, range(500)), (30, range(15, 99))]
)
def test_reused_rows_are_refused(model, n_support, calibration):
    adapted = model.adapt(POOL[:n_support], LABELS[:n_support])
    with pytest.raises(ValueError, match="cannot calibrate it"):
        adapted.calibrate(POOL[calibration], LABELS[calibration])


@pytest.mark.parametrize("power", [0.8, 1.2, 2.0])
def test_popular_rows_that_recur_are_taken_without_a_word(model, power):
    rng, shares = np.random.default_rng(1), np.arange(1, 3001) ** -power
    for _ in range(10):
        support, traffic = (rng.choice(3000, size, p=shares / shares.sum()) for size in (60, 500))
        adapted = model.adapt(POOL[support], LABELS[support])
        assert adapted.calibrate(POOL[traffic], LABELS[traffic]).certificate_().n == 500


def test_a_set_of_nothing_but_copies_is_doubted(model):
    rows = np.arange(100, 200).repeat(4)
    with pytest.warns(UserWarning, match="have copies"):
        model.adapt(POOL[:12], LABELS[:12]).calibrate(POOL[rows], LABELS[rows]).certificate_()
