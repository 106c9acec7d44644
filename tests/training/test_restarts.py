"""A fit that was killed resumes to the unbroken one, or says what is wrong with its checkpoint."""

import errno
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from skorch.callbacks import (
    Callback,
    Checkpoint,
    EarlyStopping,
    GradientNormClipping,
    LoadInitState,
    LRScheduler,
    TrainEndCheckpoint,
)
from torch import nn
from toys import assert_same, blob_tasks, quick

import skmeta
from skmeta import _files as whole_files
from skmeta.fitting import checkpoints

TASKS = blob_tasks(12, noise=1.0)


class Net(nn.Module):
    activation = staticmethod(torch.tanh)

    def __init__(self, dropout=0.2):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(dropout))

    def forward(self, x):
        return self.activation(self.layers(x))


class CountEpochs(Callback):
    count = 0

    def on_epoch_begin(self, net, **_):
        CountEpochs.count += 1


def fit(folder, before=(), after=(), checkpoint=None, **params):
    keep = Checkpoint(dirname=str(folder), **{"monitor": None} | (checkpoint or {}))
    callbacks = [*before, keep, LoadInitState(keep), *after, CountEpochs()]
    settings = {"module": Net, "prior_std": 0.05, "batch_size": 4, "max_epochs": 3, "lr": 0.2}
    CountEpochs.count = 0
    return quick(callbacks=callbacks, **settings | params).fit(TASKS)


def assert_same_model(found, expected):
    assert_same(found.predict_proba(TASKS), expected.predict_proba(TASKS))
    assert found.certificate_() == expected.certificate_()
    for net in ("prior_net_", "net_"):
        losses = [getattr(each, net).history[:, "train_loss"] for each in (found, expected)]
        assert losses[0] == losses[1]


def folders_left_by_kills(folder, settings):
    """The fit, and each state that its folder is in between two lines of the code that writes."""
    states = {}

    def look(frame, event, _):
        if frame.f_code.co_filename not in (checkpoints.__file__, whole_files.__file__):
            return None
        states[tuple((path.name, path.read_bytes()) for path in sorted(folder.glob("[!.]*")))] = (
            None
        )
        return look

    tracer = sys.gettrace()
    sys.settrace(look)
    try:
        return fit(folder, **settings), list(states)
    finally:
        sys.settrace(tracer)


STOPPER = EarlyStopping(patience=2, threshold=0.3, load_best=True)
SETTINGS = {
    "cosine": {},
    "stopping after": {"after": [STOPPER], "max_epochs": 5},
    "stopping before": {"before": [STOPPER, LRScheduler("StepLR", step_size=1)], "max_epochs": 5},
    "best epoch": {"checkpoint": {"monitor": "valid_loss_best", "load_best": True}},
    "bayes": {"base_learner": "bayes", "max_epochs": 2},
    "memory": {"base_learner": "memory", "max_epochs": 2, "module": None, "label_space": "shared"},
    "file per epoch": {"checkpoint": {"f_params": "params_{last_epoch[epoch]}.pt"}},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_fit_killed_at_any_point_resumes_to_the_unbroken_one(name, tmp_path):
    expected, states = folders_left_by_kills(tmp_path / "whole", SETTINGS[name])
    assert len(states) > 20
    epochs_run = set()
    n_kills = 30 if name == "cosine" else 7
    for number in np.random.default_rng(0).choice(len(states), n_kills, replace=False):
        folder = tmp_path / str(number)
        folder.mkdir()
        for file, content in states[number]:
            (folder / file).write_bytes(content)
        assert_same_model(fit(folder, **SETTINGS[name]), expected)
        epochs_run.add(CountEpochs.count)
        assert not list(folder.glob("*.next"))
    assert len(epochs_run) >= 3  # They did resume, and from several epochs.


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    fit(folder)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "checkpoint")


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    "file", ["prior_params.pt", "prior_history.json", "posterior_optimizer.pt"]
)
@pytest.mark.parametrize("damage", [Path.unlink, halve, lambda path: path.write_bytes(b"")])
def test_a_missing_or_damaged_file_is_named(folder, file, damage):
    damage(folder / file)
    with pytest.raises(ValueError, match=f"checkpoint file .*{file} is (missing|damaged)"):
        fit(folder)


def test_a_file_from_another_phase_is_refused(folder):
    shutil.copy(folder / "posterior_params.pt", folder / "prior_params.pt")
    with pytest.raises(ValueError, match=r"prior_params\.pt is damaged, or from another epoch"):
        fit(folder)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"optimizer": torch.optim.AdamW}, "optimizer"),
        ({"optimizer_params": {"betas": (0.5, 0.9)}}, "optimizer_params"),
        ({"module_params": {"dropout": 0.5}}, "module_params"),
        ({"module": lambda: nn.Linear(4, 6)}, "module"),
        ({"adapt_params": ["layers.0", "head"]}, "adapt_params"),
        ({"lr": 0.1}, "lr"),
        ({"random_state": 1}, "random_state"),
        ({"before": [GradientNormClipping(0.1)]}, "callbacks that schedule or clip"),
        ({"before": [EarlyStopping()]}, "callbacks that set tasks aside"),
    ],
)
def test_a_checkpoint_from_other_settings_is_refused_with_their_names(folder, change, named):
    with pytest.raises(ValueError, match=f"checkpoint is from a fit with other .*in: .*{named}"):
        fit(folder, **change)


def test_an_edited_forward_or_other_starting_weights_are_refused(folder, tmp_path, monkeypatch):
    fit(tmp_path, module=Net())
    with pytest.raises(ValueError, match=r"checkpoint is from a fit with other .*module"):
        fit(tmp_path, module=Net())
    monkeypatch.setattr(Net, "activation", staticmethod(torch.relu))
    with pytest.raises(ValueError, match=r"checkpoint is from a fit with other .*module"):
        fit(folder)


def test_settings_that_change_no_answer_may_change(folder, capsys):
    fit(folder, verbose=1, n_jobs=1, device="auto")
    assert CountEpochs.count == 0


def test_another_number_of_epochs_resumes_with_a_warning(tmp_path):
    fit(tmp_path, prior_std=0)
    with pytest.warns(UserWarning, match="written with max_epochs=3"):
        longer = fit(tmp_path, prior_std=0, max_epochs=5)
    assert (CountEpochs.count, len(longer.net_.history)) == (2, 5)


def test_a_checkpoint_at_the_end_of_training_spares_the_next_fit_its_epochs(tmp_path):
    keep = TrainEndCheckpoint(dirname=str(tmp_path))
    estimator = quick(prior_std=0.05, callbacks=[keep, LoadInitState(keep), CountEpochs()])
    expected = estimator.fit(TASKS).predict_proba(TASKS)
    CountEpochs.count = 0
    assert_same(estimator.fit(TASKS).predict_proba(TASKS), expected)
    assert CountEpochs.count == 0


def fill_the_disk(monkeypatch, n_writes_left):
    sync, left = os.fsync, iter(range(n_writes_left))

    def failing(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)


def test_a_failed_write_is_heard_and_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    expected = fit(tmp_path / "whole")
    fill_the_disk(monkeypatch, 5)
    with pytest.raises(OSError, match=r"(?s)No space left.*prior_.*checkpoint could not be"):
        fit(tmp_path)
    monkeypatch.undo()
    assert_same_model(fit(tmp_path), expected)
    assert CountEpochs.count == 5


def test_a_failed_save_names_the_callers_path(tmp_path, monkeypatch):
    estimator = quick().fit(TASKS)
    fill_the_disk(monkeypatch, 0)
    with pytest.raises(OSError, match="No space left") as caught:
        skmeta.save(estimator, tmp_path / "model")
    assert caught.value.filename == str(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_write_leaves_the_earlier_file_whole(tmp_path):
    path = tmp_path / "model"
    whole_files.write_whole(path, b"old")
    if (child := os.fork()) == 0:
        try:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            whole_files.write_whole(path, b"new")
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert path.read_bytes() == b"old"
    whole_files.write_whole(path, b"newer")
    assert path.read_bytes() == b"newer"
