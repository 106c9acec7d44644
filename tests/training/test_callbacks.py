import gc

import numpy as np
import pytest
import skorch
import torch
from sklearn.base import clone
from skorch.callbacks import (
    Callback,
    Checkpoint,
    EarlyStopping,
    EpochScoring,
    GradientNormClipping,
    LoadInitState,
    LRScheduler,
)
from toys import ESTIMATORS, assert_same, blob_tasks, quick

TASKS = blob_tasks(20, noise=1.0)
pytestmark = pytest.mark.parametrize("kind", ESTIMATORS)


def two_phases(kind, **params):
    return quick(kind, **{"prior_std": 0.01, "batch_size": 4} | params)


class Interrupt(Callback):
    """Ctrl-C in the middle of an epoch."""

    at = None

    def on_batch_end(self, net, **_):
        if Interrupt.at == (net.criterion_.phase, len(net.history)):
            raise KeyboardInterrupt


def test_each_phase_is_a_skorch_net_with_its_history(kind):
    estimator = two_phases(kind, max_epochs=3).fit(TASKS)
    for net in (estimator.prior_net_, estimator.net_):
        assert isinstance(net, skorch.NeuralNet) and net.history[:, "epoch"] == [1, 2, 3]
        assert {"train_loss", "train_error", "kl", "running_bound"} <= set(net.history[-1])
    assert estimator.prior_net_.history[-1, "kl"] == 0 < estimator.net_.history[-1, "kl"]


def test_verbose_shows_the_loss_and_the_running_bound(kind, capsys):
    two_phases(kind).fit(TASKS)
    assert capsys.readouterr() == ("", "")
    two_phases(kind, verbose=1).fit(TASKS)
    shown = capsys.readouterr().err
    assert all(word in shown for word in ("prior", "posterior", "loss=", "bound~", "100%"))


def test_early_stopping_ends_each_phase_and_keeps_the_bound_whole(kind):
    stopper = EarlyStopping(patience=2, threshold=0.9, load_best=True)
    estimator = clone(two_phases(kind, max_epochs=50, callbacks=[stopper])).fit(TASKS)
    assert len(estimator.prior_net_.history) == len(estimator.net_.history) == 3
    assert estimator.certificate_().n == 10 and stopper.misses_ == 0


def test_ctrl_c_reaches_the_caller_and_the_earlier_model_stays(kind, monkeypatch):
    estimator = two_phases(kind, callbacks=[EarlyStopping(), Interrupt()]).fit(TASKS)
    expected = estimator.predict_proba(TASKS)
    monkeypatch.setattr(Interrupt, "at", ("posterior", 2))
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(blob_tasks(20, seed=1))
    assert_same(estimator.predict_proba(TASKS), expected)


def test_a_scheduler_replaces_the_cosine_and_is_set_by_nested_name(kind):
    schedule = ("schedule", LRScheduler("StepLR", step_size=1, gamma=0.5))
    estimator = two_phases(kind, max_epochs=3, callbacks=[schedule])
    estimator.set_params(callbacks__schedule__gamma=0.1, optimizer__lr=0.02).fit(TASKS)
    for net in (estimator.prior_net_, estimator.net_):
        assert net.history[:, "event_lr"] == pytest.approx([0.02, 0.002, 0.0002])
    assert schedule[1].gamma == 0.5


def test_gradient_clipping_limits_the_step(kind):
    def weights(epochs):
        clipping = [GradientNormClipping(1e-3)]
        estimator = quick(
            kind, optimizer=torch.optim.SGD, lr=1.0, max_epochs=epochs, callbacks=clipping
        )
        if "priors" in estimator.get_params():  # A family's weights are learned after the epochs.
            estimator.set_params(priors="learned")
        return estimator.fit(TASKS).net_.module_.gaussian.prior_mean.detach()

    assert float((weights(1) - weights(0)).norm()) == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize("at", [("prior", 4), ("posterior", 3)], ids=str)
@pytest.mark.parametrize(
    "others",
    [
        [],
        [LRScheduler("StepLR", step_size=2, gamma=0.5), EarlyStopping(patience=3, threshold=0.5)],
        [LRScheduler("ExponentialLR", gamma=0.9, step_every="batch")],
    ],
    ids=["cosine", "stopping", "by batch"],
)
def test_an_interrupted_fit_resumes_to_the_same_model(kind, at, others, tmp_path, monkeypatch):
    expected = two_phases(kind, max_epochs=5, callbacks=others).fit(TASKS)
    checkpoint = Checkpoint(monitor=None, dirname=tmp_path)
    callbacks = [*others, checkpoint, LoadInitState(checkpoint), Interrupt()]
    estimator = two_phases(kind, max_epochs=5, callbacks=callbacks)
    monkeypatch.setattr(Interrupt, "at", at)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(TASKS)
    monkeypatch.setattr(Interrupt, "at", ("prior", 1))  # Starting afresh would trip this.
    resumed = clone(estimator).fit(TASKS)
    assert_same(resumed.predict_proba(TASKS), expected.predict_proba(TASKS))
    assert resumed.certificate_() == expected.certificate_()
    assert np.allclose(
        resumed.net_.history[:, "train_loss"], expected.net_.history[:, "train_loss"]
    )


def test_a_checkpoint_of_another_fit_is_refused(kind, tmp_path):
    checkpoint = Checkpoint(monitor=None, dirname=tmp_path)
    estimator = two_phases(
        kind, label_space="per_task", callbacks=[checkpoint, LoadInitState(checkpoint)]
    ).fit(TASKS)
    with pytest.raises(ValueError, match="checkpoint is from a fit with other tasks"):
        estimator.fit(TASKS[::-1])


class TensorCount(Callback):
    def on_epoch_end(self, net, **_):
        net.history.record(
            "tensors", sum(type(thing) is torch.Tensor for thing in gc.get_objects())
        )


def test_tensors_do_not_pile_up_over_epochs(kind):
    gc.collect()
    estimator = two_phases(kind, adapt_params="all", max_epochs=4, callbacks=[TensorCount()]).fit(
        TASKS
    )
    for net in (estimator.prior_net_, estimator.net_):
        assert net.history[-1, "tensors"] <= net.history[0, "tensors"]


@pytest.mark.parametrize("callback", [EpochScoring("accuracy"), EarlyStopping(monitor="valid_acc")])
def test_callbacks_that_need_row_scores_are_refused_with_the_columns(kind, callback):
    with pytest.raises(ValueError, match=r"can monitor .*valid_loss"):
        quick(kind, callbacks=[callback]).fit(TASKS)
