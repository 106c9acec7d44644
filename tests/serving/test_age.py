"""A model in use for a long time keeps its latest periods, and answers as if it had kept all."""

import numpy as np
import pandas as pd
import pytest
from toy_tables import regressor, twin, walks

import skmeta
from skmeta.tables import record

X, Y, DAYS = walks(10, 700, step=0.05)
Y = Y + np.random.default_rng(0).normal(size=len(Y)) * np.exp(DAYS / 300)  # The noise grows.


@pytest.fixture(scope="module")
def fitted():
    return regressor(epochs=1, horizon=2).fit(X[DAYS < 30], Y[DAYS < 30])


@pytest.fixture(autouse=True)
def short_record(monkeypatch):
    monkeypatch.setattr(record, "_KEPT_PERIODS", 100)
    monkeypatch.setattr(record, "_KEPT_HORIZONS", 1)


def operate(model, after_update=lambda model: model):
    """Update every 35 days, of which one id's labels lag. Return the model and its answers."""
    arrivals, answers = DAYS + 3 * (X["id"] == "id0-0").to_numpy(), []
    for start in range(30, 660, 35):
        coming = X[np.isin(DAYS, [start, start + 1])]
        answers += [model.predict_interval(coming), model.predict_quantiles(coming, [0.2, 0.8])]
        is_due = (start <= arrivals) & (arrivals < start + 35) & (DAYS >= 30)
        model = after_update(model.update(X[is_due], Y[is_due]))
    return model, np.array(answers)


def test_answers_stay_the_same_through_files_and_the_file_stops_growing(fitted, tmp_path):
    sizes = []

    def stored(model):
        skmeta.save(model, tmp_path / "model")
        sizes.append((tmp_path / "model").stat().st_size)
        return skmeta.load(tmp_path / "model")

    model, answers = operate(twin(fitted), stored)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(record, "_KEPT_PERIODS", 9999)
        whole, expected = operate(twin(fitted))
    np.testing.assert_allclose(answers, expected, rtol=1e-9)
    assert max(sizes[-3:]) < 1.01 * max(sizes[-6:-3])
    assert 100 <= model.backtest()["period"].nunique() <= 200
    pd.testing.assert_frame_equal(
        model.backtest()[-60:].reset_index(drop=True), whole.backtest()[-60:].reset_index(drop=True)
    )
    assert model.explain(X[-1:])["labelled_rows"].item() < 500


@pytest.mark.parametrize("alpha", [0.1, 0.3])
def test_a_model_that_only_updates_remembers_the_dropped_misses(fitted, alpha, tmp_path):
    def latest_lines():
        model = twin(fitted)
        if alpha != 0.1:  # Any other alpha must have been asked once, however long ago.
            model.predict_interval(X[np.isin(DAYS, [30, 31])], alpha)
        skmeta.save(model, tmp_path / "model")
        model = skmeta.load(tmp_path / "model")
        for start in range(30, 660, 210):
            is_due = (start <= DAYS) & (start + 210 > DAYS)
            model.update(X[is_due], Y[is_due])
        return model.backtest(alpha)[-200:].reset_index(drop=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(record, "_KEPT_PERIODS", 9999)
        expected = latest_lines()
    pd.testing.assert_frame_equal(latest_lines(), expected)


def test_dropped_rows_are_not_recorded_again_nor_taken_for_unseen(fitted):
    is_known = DAYS < 600
    model = twin(fitted).update(X[is_known], Y[is_known])
    before = model.backtest()
    with pytest.warns(skmeta.CertificateWarning, match="has learned from 100%"):
        model.report(X[DAYS < 30], Y[DAYS < 30])
    pd.testing.assert_frame_equal(model.update(X[DAYS == 40], Y[DAYS == 40]).backtest(), before)
    pd.testing.assert_frame_equal(model.refit(X[is_known], Y[is_known]).backtest(), before)
    assert not model._model.record.late_labels.by_id
