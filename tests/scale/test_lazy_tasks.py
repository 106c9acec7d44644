import weakref

import numpy as np
import pytest
from toys import ESTIMATORS, assert_same, blob_tasks, quick

from skmeta import Task, certify, sample_tasks
from skmeta.datasets import make_circle_tasks
from skmeta.learners import predictor, runner
from skmeta.tasks import packing


class Lazy:
    """Makes each task anew, and notes how many are ever alive at once."""

    def __init__(self, count, seed=0):
        self.count, self.seed, self.reads, self.most, self.alive = (
            count,
            seed,
            0,
            0,
            weakref.WeakSet(),
        )

    def __len__(self):
        return self.count

    def __getitem__(self, position):
        task = blob_tasks(1, noise=1.0, seed=[self.seed, range(self.count)[position]])[0]
        self.alive.add(task)
        self.reads, self.most = self.reads + 1, max(self.most, len(self.alive))
        return task


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(packing, "_KEPT_BYTES_IF_LAZY", 0)
    monkeypatch.setattr(packing, "_CHUNK_TASKS", 16)
    monkeypatch.setattr(runner, "_CHUNK_VALUES", 2**10)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_lazy_tasks_give_the_same_model_and_are_never_all_in_memory(kind, little_memory):
    lazy, tests = Lazy(120), Lazy(100, seed=1)
    params = {"prior_size": 0.2, "prior_std": 0.01}
    found, expected = quick(kind, **params).fit(lazy), quick(kind, **params).fit(list(Lazy(120)))
    assert_same(found.predict_proba(tests), expected.predict_proba(list(Lazy(100, seed=1))), 1e-5)
    assert found.certificate_() == pytest.approx(expected.certificate_())
    assert certify(found, tests) == pytest.approx(certify(expected, list(Lazy(100, seed=1))))
    assert lazy.most <= 40 and tests.most <= 40


def test_tasks_that_fit_in_memory_are_read_once():
    lazy = Lazy(50)
    quick(max_epochs=5, kl_weight=1.0).fit(lazy)
    assert lazy.reads < 50 + 20  # The surplus is a glance at a few, to choose how to read them.


def test_episodes_dealt_again_on_demand_give_the_same_model(monkeypatch):
    X, y = np.random.default_rng(0).normal(size=(800, 4)), np.arange(800) % 40
    episodes = sample_tasks(X, y, 60, random_state=0)
    expected = quick().fit(episodes).certificate_()
    monkeypatch.setattr(packing, "_KEPT_ENTRIES", 0)
    assert quick().fit(episodes).certificate_() == pytest.approx(expected)


def test_queries_are_predicted_in_chunks(monkeypatch):
    estimator, task = quick().fit(blob_tasks(8)), blob_tasks(1, queries=100, seed=1)[0]
    expected, sizes = estimator.predict_proba([task]), []
    monkeypatch.setattr(predictor, "_ROWS_PER_PASS", 32)
    layer = estimator.net_.module_.network.body.module.standardize
    layer.register_forward_hook(lambda _, rows, __: sizes.append(len(rows[0])))
    assert_same(estimator.predict_proba([task]), expected, atol=1e-6)
    assert max(sizes) == 32


def test_sizes_past_the_limits_are_refused_before_they_are_allocated():
    def view(*shape):
        return np.broadcast_to(np.float32(0), shape)

    for call, message in [
        (lambda: quick().fit([(view(4, 2**27), [0, 1, 0, 1])]), "values"),
        (
            lambda: quick().fit([Task(view(2, 2**20), [0, 1], view(10**6, 2**20), view(10**6))]),
            "Task 0: .*split it",
        ),
        (lambda: quick(module_params={"hidden": [10**6, 10**6]}).fit(blob_tasks(2)), "weights"),
        (lambda: sample_tasks(view(9, 1), [0] * 9, 10**9), "n_tasks"),
        (lambda: make_circle_tasks(10**9), "rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
