"""Interrupts, threads and forks, for each kind of model."""

import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from toy_tables import regressor, walks
from toys import blob_tasks, line_pairs, quick

import skmeta
from skmeta import FewShotClassifier, Monitor
from skmeta._sharing import lock_of
from skmeta.networks.runtime import torch_settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*fork:DeprecationWarning")
X, Y, DAYS = walks(12, 16)
(TASK,) = blob_tasks(1, ways=4, queries=30, seed=1)
ROWS, LABELS = TASK.X_query, TASK.y_query
FIRST = TASK.X_support[TASK.y_support > 0], TASK.y_support[TASK.y_support > 0]


@cache
def stored(kind):
    return pickle.dumps(
        {
            "forecaster": lambda: regressor(epochs=1, horizon=2).fit(X[DAYS < 14], Y[DAYS < 14]),
            "table": lambda: regressor(epochs=1, order=None).fit(X[DAYS < 14], Y[DAYS < 14]),
            "adapted": lambda: quick().fit(blob_tasks(8)).adapt(*FIRST),
            "alone": lambda: FewShotClassifier().fit(*FIRST),
            "tasks": lambda: quick().fit(blob_tasks(8)),
            "monitor": lambda: Monitor(fresh("forecaster"), level=0.1, about="next_period"),
        }[kind]()
    )


def fresh(kind):
    return pickle.loads(stored(kind))


def state(model):
    if isinstance(model, Monitor):
        return repr(model)
    if isinstance(model, FewShotClassifier):
        return model.predict_proba(ROWS).tobytes(), model.classes_.tolist()
    if not hasattr(model, "update"):
        return model.score([TASK]), model.n_features_in_
    record = None if model.order_ is None else model.backtest().to_csv()
    return model.predict_interval(X[DAYS == 15], 0.5).tobytes(), record


def update(model):
    model.update(X[DAYS == 14], Y[DAYS == 14] + 3)


CHANGES = [
    ("forecaster", update),
    ("forecaster", lambda model: model.forget("id0-3")),
    ("forecaster", lambda model: model.backtest()),
    ("table", update),
    ("table", lambda model: model.forget("id0-3")),
    ("adapted", lambda model: model.partial_fit(ROWS[:4], LABELS[:4])),
    ("adapted", lambda model: model.fit(ROWS, LABELS)),
    ("alone", lambda model: model.partial_fit(ROWS[:4], LABELS[:4])),
    ("tasks", lambda model: model.fit(blob_tasks(2, seed=5))),
    ("monitor", update),
]


def watching(change, model, at_call):
    """Make the change, and call ``at_call(number)`` before each of our own functions."""
    count = 0

    def watch(frame, event, _):
        nonlocal count
        if event == "call" and "skmeta" in frame.f_globals.get("__name__", ""):
            count += 1
            at_call(count)

    sys.setprofile(watch)
    try:
        change(model)
    finally:
        sys.setprofile(None)
    return count


def moments(count):
    return sorted({*np.linspace(1, count, 7).astype(int), *range(max(1, count - 5), count)})


@pytest.mark.parametrize(("kind", "change"), CHANGES)
def test_a_change_is_seen_whole_or_not_at_all_whenever_it_is_interrupted(kind, change):
    changed = fresh(kind)
    count = watching(change, changed, lambda _: None)
    allowed = state(fresh(kind)), state(changed)
    for moment in moments(count):
        model, seen = fresh(kind), []

        def interrupt(number, moment=moment, model=model, seen=seen):
            if number == moment:
                seen.append(dict(vars(model)))  # As another thread would find it.
                raise KeyboardInterrupt

        # In a thread of its own, whose settings of torch may be left as they fall.
        outcome = ThreadPoolExecutor(1).submit(watching, change, model, interrupt).exception()
        assert state(model) in allowed, moment
        if isinstance(outcome, KeyboardInterrupt):
            model.__dict__ = seen[0]
            assert state(model) in allowed, moment


@pytest.mark.parametrize("kind", ["adapted", "alone"])
def test_a_prediction_is_of_one_model_whenever_classes_are_added(kind):
    rows, labels = ROWS[LABELS > 0], LABELS[LABELS > 0]
    count = watching(lambda model: model.predict(rows), fresh(kind), lambda _: None)
    for moment in moments(count):
        model, answers = fresh(kind), []

        def teach(number, moment=moment, model=model):
            if number == moment:
                model.partial_fit(ROWS[LABELS == 0], LABELS[LABELS == 0])

        watching(lambda m, answers=answers: answers.append(m.predict(rows)), model, teach)
        assert np.mean(answers[0] == labels) > 0.8


def test_no_change_is_lost_among_threads():
    model = fresh("alone")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda new: model.partial_fit(ROWS[:1] + new, [new]), range(10, 18)))
    assert model.classes_.tolist() == [1, 2, 3, *range(10, 18)]


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system does not fork.")
@pytest.mark.parametrize("kind", ["forecaster", "table", "adapted", "alone"])
def test_a_forked_worker_serves_while_the_parent_is_in_a_change(kind, two_threads, tmp_path):
    model, is_held, is_done = fresh(kind), threading.Event(), threading.Event()
    torch.ones(2**20).exp()  # This starts OpenMP's threads.

    def hold():
        with lock_of(model):
            is_held.set()
            is_done.wait()

    threading.Thread(target=hold).start()
    is_held.wait()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        code = 1
        try:
            with torch_settings(is_small=False):
                torch.ones(2**20).exp() @ torch.ones(2**20, 4)
            next(change for name, change in CHANGES if name == kind)(model)
            state(model)
            skmeta.save(model, tmp_path / "model")
            code = 0
        finally:
            os._exit(code)
    is_done.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def test_a_thread_that_starts_during_our_work_has_the_users_count(two_threads):
    with torch_settings():
        assert torch.get_num_threads() == 1
        assert ThreadPoolExecutor(1).submit(torch.get_num_threads).result() == 2
    assert torch.get_num_threads() == 2


class Unguarded(TorchFunctionMode):
    """Notes our lines that compute with torch on several threads."""

    def __init__(self):
        super().__init__()
        self.places = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_view = func.__name__ in ("detach", "__getitem__", "view", "__get__")
        if isinstance(result, torch.Tensor) and result.numel() and not is_view:
            frame = sys._getframe(1)
            if torch.get_num_threads() > 1:
                self.places.add(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        return result


def test_every_call_on_a_small_model_computes_on_one_thread(two_threads, tmp_path):
    pairs = line_pairs(9)
    sets = [((np.tile(rows, 50) > 1.5).astype("f"), y) for rows, y in pairs]
    with Unguarded() as unguarded:
        for tasks in (pairs, sets):
            (rows, y), held = tasks[-2:]
            several = np.column_stack([y, 1 - y])
            for kind in (skmeta.PACBUSMetaClassifier, skmeta.MetaAdaptClassifier):
                estimator = quick(kind, max_epochs=1).fit(tasks[:-2])
                estimator.score([held])
                skmeta.certify(estimator, tasks[-2:])
                estimator.adapt(rows, several).score_samples(rows)
                model = estimator.adapt(rows, y).calibrate(*held)
                model.is_known(rows, 0.5)
                skmeta.save(pickle.loads(pickle.dumps(model)), tmp_path / "model")
                skmeta.load(tmp_path / "model")
        for kind, change in CHANGES:
            change(model := fresh(kind))
            state(model)
            skmeta.save(model, tmp_path / "model")
            skmeta.load(tmp_path / "model")
    assert not unguarded.places
