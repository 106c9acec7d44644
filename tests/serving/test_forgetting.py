"""After `forget`, no number anywhere in a file gives one of the id's values back."""

import json
import re
from itertools import product

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from toy_tables import classifier, regressor
from toys import by_descent

import skmeta
from skmeta.bounds.tracking import Scored, Tracker
from skmeta.evidence.scoring import rounded_up

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RNG = np.random.default_rng(0)
SHOP, MONTH = np.divmod(np.arange(24 * 30), 30)
INCOMES = RNG.normal(50_000, 9000, 24)
INCOMES[:2] = 187_341.37, 1234.56
X = pd.DataFrame({"id": SHOP, "month": MONTH, "income": INCOMES[SHOP], "x": RNG.normal(size=720)})
X["offer"] = np.where(SHOP == 0, 3.7123, RNG.random(720) * (SHOP % 2))
Y = INCOMES[SHOP] / 100 * (1 + X["offer"].to_numpy()) + RNG.normal(0, 50, 720)
GONE = [*range(8), 23]  # Some trained, some were certified, and the last came after fit.
MODELS = {
    "forecaster": lambda: regressor(epochs=1, order="month", horizon=2),
    "learner in time": lambda: skmeta.GroupedRegressor(
        "id", by_descent(skmeta.PACBUSMetaRegressor), order="month", random_state=0
    ),
    "no order": lambda: regressor(epochs=1, order=None),
    "classes": lambda: classifier(epochs=1, order="month"),
}


def contents(model, path):
    """The file's floats, and every number in its text, the trees' too."""
    skmeta.save(model, path)
    with safetensors.safe_open(path, "np") as file:
        text = file.metadata()["document"]
    arrays = [a.ravel() for a in safetensors.numpy.load_file(path).values() if a.dtype.kind == "f"]
    written = np.array(re.findall(r"-?\d+\.\d+(?:e[+-]?\d+)?", text), float)
    numbers = np.concatenate([written, *arrays])
    return numbers[np.isfinite(numbers)], json.loads(text)


def n_found(secrets, numbers):
    """How many of the secrets a number equals, but for the rounding of a float32."""
    sizes, secrets = np.sort(np.abs(numbers)), np.abs(secrets)
    return int(
        np.sum(sizes.searchsorted(secrets * (1 - 1e-7)) < sizes.searchsorted(secrets * (1 + 1e-7)))
    )


@pytest.mark.parametrize("kind", MODELS)
def test_no_value_error_or_midpoint_stays(kind, tmp_path):
    y = Y > 700 if kind == "classes" else Y
    is_fitted, is_gone = (SHOP < 23) & (MONTH < 28), np.isin(SHOP, GONE)
    is_later = MONTH >= 28
    model = MODELS[kind]().fit(X[is_fitted], y[is_fitted]).update(X[is_later], y[is_later])
    inner = model._model

    secrets = {"features": np.append(INCOMES[GONE], 3.7123)}
    encoded = []
    for id_model in (inner.for_fitted_ids, inner.for_new_ids):
        for part in id_model.encoder.parts:
            if part.column == "income" and hasattr(part, "centre"):
                values = ((INCOMES - part.centre) / part.scale).astype("f").astype(float)
                encoded += [values[GONE], ((values[GONE, None] + values) / 2).ravel()]
            if part.column == "offer" and hasattr(part, "centre"):
                encoded.append([(3.7123 - part.centre) / part.scale])
    secrets["encoded"] = np.concatenate(encoded)
    if kind != "classes":
        secrets["targets"] = y[is_gone]
        # What anybody can predict for an id without labels, were it new.
        blind = model.predict(X[is_gone].assign(id=-1 - SHOP[is_gone]))
        errors = y[is_gone] - blind
        secrets["errors"] = np.append(errors, errors / inner.certificates.at(0).cap)
        if inner.naive is not None:
            steps = np.diff(y[is_gone])
            secrets["simple errors"] = np.append(y[is_gone] - inner.naive.overall, steps)

    before, _ = contents(model, tmp_path / "model")
    after, document = contents(model.forget(GONE), tmp_path / "model")
    assert n_found(secrets["encoded"], before) >= len(GONE)
    if "simple errors" in secrets:
        assert n_found(secrets["errors"], before) and n_found(secrets["simple errors"], before)
    # Among so many numbers, a few match by chance, as they do for values that nobody had.
    for name, values in secrets.items():
        by_chance = max(n_found(values * (1 + 1e-4 * k), after) for k in range(1, 30))
        assert n_found(values, after) <= by_chance, name
    assert not re.search(r"feature_infos=[^\\]*\d", json.dumps(document))


def test_the_next_periods_bound_does_not_fall_when_the_hard_ids_are_forgotten():
    model = regressor(epochs=1, order="month").fit(X, Y)
    bound, losses = model.certificate_(about="next_period"), model.backtest()["loss"]
    model.forget(list(range(0, 24, 2)))
    assert bound <= model.certificate_(about="next_period") < 1.25 * bound
    assert (model.backtest()["loss"] / losses).between(1, 1.25).all()


@given(st.floats(-1e30, 1e30, allow_subnormal=False))
def test_rounding_adds_less_than_a_quarter_and_only_once(error):
    rounded = rounded_up(np.array(error))
    assert abs(error) <= abs(rounded) <= 1.25 * abs(error) and np.sign(rounded) == np.sign(error)
    assert rounded_up(rounded) == rounded and (np.frexp(rounded)[0] * 8).is_integer()


@pytest.mark.parametrize("order", [None, "month"])
def test_no_quantile_of_a_skewed_target_moves_inward_and_a_file_agrees(order, tmp_path):
    y = X["x"].to_numpy() + 0.15 * RNG.normal(size=720) + 5 * (RNG.random(720) < 0.15) - 3
    model = regressor(epochs=1, order=order).fit(X[["id", "month", "x"]], y)
    rows = pd.DataFrame({"id": [23, 99, 99], "month": [30, 30, 5], "x": 0.0})
    levels = np.array([0.2, 0.3, 0.4, 0.5, 0.6, 0.7])
    before = model.predict_quantiles(rows, levels)
    skmeta.save(model.forget(list(range(20))), tmp_path / "model")
    after = model.predict_quantiles(rows, levels)
    np.testing.assert_allclose(
        skmeta.load(tmp_path / "model").predict_quantiles(rows, levels), after
    )
    outward = (after - before) * np.where(levels >= 0.5, 1, -1)
    # A tracker settles where its misses are right, so only the certified ids' move one way alone.
    assert outward[2 if order else slice(None)].min() > -1e-6 and outward.min() > -0.1


def test_forgetting_the_hard_ids_neither_shrinks_sets_by_class_nor_changes_who_leads():
    y = np.where(SHOP < 6, RNG.random(720) < 0.5, X["x"] > 0)
    model = classifier(epochs=3, order="month").fit(X, y)
    rows = X[(SHOP >= 6) & (MONTH == 0)].assign(month=30)
    sizes, naive = (
        model.predict_set(rows, 0.05, by_class=True).sum(),
        model.backtest()["naive_loss"],
    )
    model.forget(list(range(6)))
    assert model.predict_set(rows, 0.05, by_class=True).sum() >= sizes > len(rows)
    assert model.backtest()["naive_loss"].mean() == pytest.approx(naive.mean(), rel=0.07)


def test_forgotten_near_misses_do_not_shrink_the_sets_of_a_rare_class():
    rng = np.random.default_rng(0)
    ids, months = np.divmod(np.arange(200 * 16), 16)
    rows = pd.DataFrame({"id": ids, "month": months, "x": rng.normal(size=len(ids))})
    chances = np.column_stack([np.ones((len(ids), 2)), 0.1 * np.exp(rows["x"])])
    chances /= chances.sum(1, keepdims=True)
    y = (rng.random((len(ids), 1)) > chances.cumsum(1)).sum(1)
    model = classifier(epochs=1, order="month").fit(rows[months < 6], y[months < 6])
    model.update(rows[months >= 6], y[months >= 6]).forget(list(range(100)))
    sets = model.predict_set(rows[ids >= 100].assign(month=16), 0.2, by_class=True)
    assert 0.75 < np.average(sets[:, 2], weights=chances[ids >= 100, 2]) < 0.97


@given(st.lists(st.integers(0, 9), min_size=10, max_size=10), st.sampled_from([0.2, 0.35, 0.5]))
def test_unsure_rows_set_the_threshold_that_the_worst_choice_of_them_needs(scores, alpha):
    scores, is_unsure = 1.0 + np.array(scores), np.arange(10) >= 5

    def threshold(kept, unsure=False):
        tracker, count = Tracker(alpha, 1), len(scores[kept])
        tracker.step(0, [Scored(scores[kept], np.ones(count), np.zeros(count, int), unsure)])
        return tracker.threshold(1)

    choices = [np.r_[[True] * 5, choice] for choice in product([False, True], repeat=5)]
    assert threshold(slice(None), is_unsure) == max(map(threshold, choices))


def test_forgetting_the_new_ids_that_went_wrong_does_not_resume_answers():
    rng = np.random.default_rng(0)

    def table(ids, months):
        rows = pd.DataFrame({"id": np.repeat(ids, len(months)), "month": np.tile(months, len(ids))})
        rows["x"] = rng.normal(size=len(rows))
        return rows, 1 * (rng.logistic(size=len(rows)) < 4 * rows["x"].to_numpy())

    model = skmeta.GroupedClassifier("id", order="month", random_state=0)
    model.fit(*table(np.arange(600), np.arange(12)))
    rows, later = table(np.arange(1000, 5000), [12])[0], table(np.arange(5000, 5100), [13])[0]
    is_marked, doubts = model.can_answer(rows, 0.1), 1 - model.predict_proba(rows).max(1)
    is_near = is_marked & (rounded_up(doubts) > doubts[~is_marked].min())
    assert is_near.sum() > 10
    model.update(rows[is_near], 1 - model.predict(rows[is_near]))
    assert not model.can_answer(later, 0.1).any()
    assert not model.forget(rows["id"][is_near].tolist()).can_answer(later, 0.1).any()
