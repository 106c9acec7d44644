"""The progress bar, and what it takes to run users' skorch callbacks once for each phase."""

from copy import deepcopy
from typing import Any

import numpy as np
from skorch.callbacks import (
    BatchScoring,
    Callback,
    Checkpoint,
    EarlyStopping,
    EpochScoring,
    LoadInitState,
    LRScheduler,
    ParamMapper,
    PassthroughScoring,
    TrainEndCheckpoint,
)
from tqdm.auto import tqdm

from .._warnings import warn
from ..bounds import pac_bayes_budget
from ..bounds.kl import bisect_kl_inverse
from .objectives import NOMINAL_DELTA

_LONG_FIT_SECONDS = 5
_HISTORY_COLUMNS = (
    "train_loss",
    "train_loss_best",
    "valid_loss",
    "valid_loss_best",
    "train_error",
    "kl",
    "running_bound",
    "dur",
    "epoch",
)


class Progress(Callback):
    """One progress bar for a phase, with the loss and the running bound.

    With ``only_in_long_fits`` it is a bare bar, which appears after a few seconds, and only in a
    terminal or a notebook.
    """

    bar_: Any = None
    only_in_long_fits = False

    def __init__(self, only_in_long_fits: bool = False) -> None:
        self.only_in_long_fits = only_in_long_fits

    def on_epoch_begin(self, net: Any, dataset_train: Any = None, **_: Any) -> None:
        if self.bar_ is not None:
            return
        options: dict[str, Any] = {}
        if self.only_in_long_fits:
            options = {"delay": _LONG_FIT_SECONDS, "disable": None, "leave": False}
        steps_per_epoch = len(dataset_train)
        self.bar_ = tqdm(
            desc=net.criterion_.phase,
            initial=steps_per_epoch * (len(net.history) - 1),
            total=steps_per_epoch * net.max_epochs,
            unit="batch",
            **options,
        )
        self.smoothed_: np.ndarray | None = None  # The running means of the loss and the error.

    def on_batch_end(self, net: Any, training: bool = False, **step: Any) -> None:
        if not training or self.bar_.disable:
            return
        if not self.only_in_long_fits:  # Reading the results would make a device wait.
            self._show_results(net)
        self.bar_.update()

    def _show_results(self, net: Any) -> None:
        latest = np.array(net.history[-1, "batches", -1, ("train_loss", "train_error")])
        previous = latest if self.smoothed_ is None else self.smoothed_
        self.smoothed_ = 0.95 * previous + 0.05 * latest
        if self.bar_.n % 20 == 0 or self.bar_.n + 1 == self.bar_.total:
            loss, error = self.smoothed_.tolist()
            bound = running_bound(net, net.module_.gaussian.exact_kl(), error)
            self.bar_.set_postfix_str(f"loss={loss:.3f}, bound~{bound:.3f}", refresh=False)

    def on_train_end(self, net: Any, **_: Any) -> None:
        self.close()

    def close(self) -> None:
        """Close the bar, if one is open."""
        if self.bar_ is not None:
            self.bar_.close()
        self.bar_ = None

    def __getstate__(self) -> dict[str, Any]:
        return {}  # A bar cannot be pickled.


def running_bound(net: Any, kl: float, error: float) -> float:
    """Return roughly what the certificate would be if training stopped now, for display only."""
    budget = pac_bayes_budget(max(0.0, kl), max(1, net.criterion_.n_groups), NOMINAL_DELTA)
    return bisect_kl_inverse(min(1.0, max(0.0, error)), budget)


def watches_batches(callbacks: Any) -> bool:
    """Return whether any of the callbacks may look at a batch's results before the epoch ends."""
    return any(_watches_batches(callback) for callback in _without_names(callbacks))


def _watches_batches(callback: Any) -> bool:
    if isinstance(callback, Progress):
        return not callback.only_in_long_fits
    if getattr(callback, "step_every", None) == "epoch":  # A scheduler that ignores batches.
        return False
    return type(callback).on_batch_end is not Callback.on_batch_end


def _without_names(callbacks: Any) -> list[Any]:
    """Return the callbacks themselves, as skorch also takes pairs of a name and a callback."""
    return [item[1] if isinstance(item, tuple | list) else item for item in callbacks or []]


def for_phase(callbacks: Any, phase: str, writes_files: bool) -> list[Any]:
    """Return fresh copies of the user's callbacks, whose checkpoint files name the phase."""
    copies = [_with_checkpoint_built(item) for item in deepcopy(list(callbacks or []))]
    # `LoadInitState` may hold a checkpoint that is also in the list, and must be changed once.
    distinct = {}
    for callback in _without_names(copies):
        if isinstance(callback, LoadInitState):
            callback = callback.checkpoint
        distinct[id(callback)] = callback
    for callback in distinct.values():
        if isinstance(callback, Checkpoint | TrainEndCheckpoint):
            callback.fn_prefix += f"{phase}_"
        if isinstance(callback, TrainEndCheckpoint):
            callback.initialize()  # `LoadInitState` needs this, also where nothing is written.
        if isinstance(callback, Checkpoint) and not writes_files:
            callback.save_model = _write_nothing  # It must still read what another process writes.
    if writes_files:
        return copies
    pairs = zip(copies, _without_names(copies), strict=True)
    return [item for item, callback in pairs if not isinstance(callback, TrainEndCheckpoint)]


def _with_checkpoint_built(item: Any) -> Any:
    """Turn a checkpoint that was given as a class into an instance, so that it can be changed."""
    if isinstance(item, tuple | list):
        return item[0], _with_checkpoint_built(item[1])
    return item() if item in (Checkpoint, TrainEndCheckpoint) else item


def _write_nothing(net: Any) -> None:
    pass


def check_callbacks(callbacks: Any) -> None:
    """Refuse callbacks that cannot work here, such as those that score rows."""
    callbacks = _without_names(callbacks)
    # A callback of the user's own may record more columns.
    all_stock = all(type(callback).__module__.startswith("skorch.") for callback in callbacks)
    for callback in callbacks:
        _refuse_param_mapper(callback if isinstance(callback, type) else type(callback))
        monitor = getattr(callback, "monitor", None)
        is_unknown = all_stock and isinstance(monitor, str) and monitor not in _HISTORY_COLUMNS
        if is_unknown or isinstance(callback, EpochScoring | BatchScoring):
            raise ValueError(
                f"{type(callback).__name__} needs scores of rows, but a batch holds tasks. "
                f"Callbacks can monitor {', '.join(_HISTORY_COLUMNS)}."
            )


def _refuse_param_mapper(kind: type) -> None:
    if issubclass(kind, ParamMapper):
        raise ValueError(
            f"{kind.__name__} would find none of the module's parameters, because they are trained "
            "as one flat vector. Change the module before passing it: initialise its weights, and "
            "freeze or unfreeze them with requires_grad_. adapt_params chooses which ones adapt."
        )


def needs_validation(callbacks: Any) -> bool:
    """Return whether any of the callbacks monitors a validation score."""
    for callback in _without_names(callbacks):
        instance = callback() if isinstance(callback, type) else callback
        monitor = getattr(instance, "monitor", None)
        if isinstance(monitor, str) and monitor.startswith("valid"):
            return True
    return False


def stopped_early(net: Any) -> bool:
    """Return whether a KeyboardInterrupt came from EarlyStopping, and not from the user."""
    return any(isinstance(c, EarlyStopping) and c.misses_ >= c.patience for _, c in net.callbacks_)


def replay_history(net: Any, best_weights: dict[int, Any]) -> None:
    """Bring schedules and stopping rules, which checkpoints leave out, up to a loaded history."""
    try:
        _replay(net)
    finally:  # A stopping rule may end the replay.
        for _, callback in net.callbacks_:
            if isinstance(callback, EarlyStopping) and callback.load_best:
                _restore_best(callback, best_weights, len(net.history))


def _restore_best(stopper: EarlyStopping, best_weights: dict[int, Any], n_epochs: int) -> None:
    """Give a stopping rule the weights of its best epoch back, or warn that they are lost."""
    if stopper.best_epoch_ in best_weights:
        stopper.best_model_weights_ = best_weights[stopper.best_epoch_]
    elif 0 < stopper.best_epoch_ < n_epochs:
        warn(
            f"The checkpoint lacks the weights of epoch {stopper.best_epoch_}, so "
            f"EarlyStopping(load_best=True) takes those of epoch {n_epochs} in their place."
        )


def _replay(net: Any) -> None:
    """Restart the callbacks that keep state, and show them the past epochs one by one."""
    past = list(net.history)
    net.history.clear()
    for group in net.optimizer_.param_groups:
        group["lr"] = group.pop("initial_lr", net.base_lr)
    kinds = (PassthroughScoring, LRScheduler, EarlyStopping)
    stateful = [callback for _, callback in net.callbacks_ if isinstance(callback, kinds)]
    for callback in stateful:
        callback.initialize().on_train_begin(net)
    net.optimizer_._opt_called = True  # Or schedulers would warn that they stepped first.
    for epoch in past:
        net.history.append(epoch)
        for callback in stateful:
            if isinstance(callback, LRScheduler):
                for _ in range(epoch["train_batch_count"]):
                    callback.on_batch_end(net, training=True)
            callback.on_epoch_end(net)
