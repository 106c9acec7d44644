"""The progress bar, and what it takes to run users' skorch callbacks once for each phase."""

import warnings
from copy import deepcopy
from typing import Any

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

from ..bounds import pac_bayes_budget
from ..bounds.kl import bisect_kl_inverse
from .objectives import NOMINAL_DELTA

_LONG_FIT = 5  # Seconds.
_COLUMNS = (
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
    """One bar for a phase, with the loss and the running bound."""

    bar_: Any = None
    is_shy = False

    def __init__(self, is_shy: bool = False) -> None:
        self.is_shy = is_shy  # Shows only in a long fit, and only to a terminal or a notebook.

    def on_epoch_begin(self, net: Any, dataset_train: Any = None, **_: Any) -> None:
        if self.bar_ is None:
            steps = len(dataset_train)
            done, total = steps * (len(net.history) - 1), steps * net.max_epochs
            options: Any = (
                {"delay": _LONG_FIT, "disable": None, "leave": False} if self.is_shy else {}
            )
            phase = net.criterion_.phase
            self.bar_ = tqdm(desc=phase, initial=done, total=total, unit="batch", **options)
            self.smooth_: list[float] = []

    def on_batch_end(self, net: Any, training: bool = False, **step: Any) -> None:
        if not training or self.bar_.disable:
            return
        if self.is_shy:  # It must not make a device wait.
            self.bar_.update()
            return
        latest = net.history[-1, "batches", -1, ("train_loss", "train_error")]
        self.smooth_ = [
            0.95 * a + 0.05 * b for a, b in zip(self.smooth_ or latest, latest, strict=True)
        ]
        if self.bar_.n % 20 == 0 or self.bar_.n + 1 == self.bar_.total:
            bound = running_bound(net, net.module_.gaussian.exact_kl(), self.smooth_[1])
            self.bar_.set_postfix_str(f"loss={self.smooth_[0]:.3f}, bound~{bound:.3f}", False)
        self.bar_.update()

    def on_train_end(self, net: Any, **_: Any) -> None:
        self.close()

    def close(self) -> None:
        if self.bar_ is not None:
            self.bar_.close()
        self.bar_ = None

    def __getstate__(self) -> dict[str, Any]:
        return {}


def running_bound(net: Any, kl: float, error: float) -> float:
    """Roughly the certificate if training stopped now. For display only."""
    budget = pac_bayes_budget(max(0.0, kl), max(1, net.criterion_.n_groups), NOMINAL_DELTA)
    return bisect_kl_inverse(min(1.0, max(0.0, error)), budget)


def watches_batches(callbacks: Any) -> bool:
    """Whether one of them may look at a batch's results before the epoch ends."""
    return any(
        type(callback).on_batch_end is not Callback.on_batch_end
        and getattr(callback, "step_every", None) != "epoch"
        and not getattr(callback, "is_shy", False)
        for callback in unnamed(callbacks)
    )


def unnamed(callbacks: Any) -> list[Any]:
    return [item[1] if isinstance(item, tuple | list) else item for item in callbacks or []]


def for_phase(callbacks: Any, phase: str, writes_files: bool) -> list[Any]:
    """Fresh copies, whose checkpoint files have the phase in their names."""
    copies = [_built(item) for item in deepcopy(list(callbacks or []))]
    found = [c.checkpoint if isinstance(c, LoadInitState) else c for c in unnamed(copies)]
    for checkpoint in {id(c): c for c in found}.values():
        if isinstance(checkpoint, Checkpoint | TrainEndCheckpoint):
            checkpoint.fn_prefix += f"{phase}_"
        if isinstance(checkpoint, TrainEndCheckpoint):
            checkpoint.initialize()  # `LoadInitState` needs this, also where nothing is written.
        if isinstance(checkpoint, Checkpoint) and not writes_files:
            checkpoint.save_model = _skip  # It must still read what another process writes.
    pairs = zip(copies, unnamed(copies), strict=True)
    return [item for item, c in pairs if writes_files or not isinstance(c, TrainEndCheckpoint)]


def _built(item: Any) -> Any:
    if isinstance(item, tuple | list):
        return item[0], _built(item[1])
    return item() if item in (Checkpoint, TrainEndCheckpoint) else item


def _skip(net: Any) -> None:
    pass


def check_callbacks(callbacks: Any) -> None:
    found = unnamed(callbacks)
    # A callback of the user's own may record more columns.
    all_stock = all(type(callback).__module__.startswith("skorch.") for callback in found)
    for callback in found:
        _refuse_param_mapper(callback if isinstance(callback, type) else type(callback))
        monitor = getattr(callback, "monitor", None)
        is_unknown = all_stock and isinstance(monitor, str) and monitor not in _COLUMNS
        if is_unknown or isinstance(callback, EpochScoring | BatchScoring):
            raise ValueError(
                f"{type(callback).__name__} needs scores of rows, but a batch holds tasks. "
                f"Callbacks can monitor {', '.join(_COLUMNS)}."
            )


def _refuse_param_mapper(kind: type) -> None:
    if issubclass(kind, ParamMapper):
        raise ValueError(
            f"{kind.__name__} would find none of the module's parameters, because they are trained "
            "as one flat vector. Change the module before passing it: initialise its weights, and "
            "freeze or unfreeze them with requires_grad_. adapt_params chooses which ones adapt."
        )


def needs_validation(callbacks: Any) -> bool:
    monitors = [
        getattr(c() if isinstance(c, type) else c, "monitor", None) for c in unnamed(callbacks)
    ]
    return any(isinstance(monitor, str) and monitor.startswith("valid") for monitor in monitors)


def stopped_early(net: Any) -> bool:
    """EarlyStopping raises KeyboardInterrupt too; this tells it from the user's Ctrl-C."""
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
    if stopper.best_epoch_ in best_weights:
        stopper.best_model_weights_ = best_weights[stopper.best_epoch_]
    elif 0 < stopper.best_epoch_ < n_epochs:
        warnings.warn(
            f"The checkpoint lacks the weights of epoch {stopper.best_epoch_}, so "
            f"EarlyStopping(load_best=True) takes those of epoch {n_epochs} in their place.",
            stacklevel=2,
        )


def _replay(net: Any) -> None:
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
