"""The skorch net that runs a phase of meta-training, and the schedule of its steps."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from skorch.callbacks import EpochTimer, GradientNormClipping, LRScheduler, PassthroughScoring
from torch import Tensor, nn

from ..learners.predictor import DivergenceError
from ..learners.runner import EncodedTasks
from ..networks.batch import Stage, cut_batches
from ..networks.runtime import derive_seed
from ..tasks.packed import PackedTasks
from .callbacks import Progress, replay_history, running_bound, stopped_early, watches_batches
from .checkpoints import Origin, digest, load_checkpoint, saving_whole
from .processes import Processes
from .replays import Replays

_ABSURD_LOSS = 1e4


@dataclass(frozen=True, eq=False)
class Step:
    """The tasks of one optimizer step."""

    packed: PackedTasks
    stage: Stage
    weights: np.ndarray  # How much each task counts.
    seed: int
    progress: float  # How much of the whole phase has passed, from 0 to 1.
    processes: Processes
    max_queries: int | None
    replays: Replays | None = None

    def __len__(self) -> int:
        return len(self.packed)


@dataclass(frozen=True, eq=False)
class Schedule:
    """The tasks of each step of a phase. An epoch depends only on its number, so it resumes."""

    encoded: EncodedTasks
    positions: np.ndarray  # Where the phase's tasks are in `encoded`.
    weights: np.ndarray  # How much each of those tasks counts, so that groups count alike.
    batch_size: int
    max_queries: int | None
    seed: int
    processes: Processes
    validation: "Schedule | None" = None
    replays: Replays | None = None

    def __len__(self) -> int:
        return math.ceil(len(self.positions) / self.batch_size)

    def steps(self, epoch: int, n_epochs: int) -> Iterator[Step]:
        """Yield the steps of one epoch, which together hold every task once."""
        rng = np.random.default_rng(derive_seed(self.seed, epoch))
        order = rng.permutation(len(self.positions))
        for number, chosen in enumerate(np.array_split(order, len(self))):
            packed = self.encoded.take_to_train(self.positions[chosen])
            seed = int(rng.integers(2**62))
            progress = (epoch + number / len(self)) / n_epochs
            yield Step(
                packed,
                self.encoded.stage,
                self.weights[chosen],
                seed,
                progress,
                self.processes,
                self.max_queries,
                self.replays,
            )


@dataclass(frozen=True)
class _Loader:
    """Stands in for skorch's data loader, and gives the steps of the net's present epoch."""

    net: NeuralNet
    schedule: Schedule
    training: bool

    def __iter__(self) -> Iterator[Step]:
        epoch = len(self.net.history) - 1 if self.training else 0
        return self.schedule.steps(epoch, self.net.max_epochs)


class MetaNet(NeuralNet):
    """The skorch net whose loop, history and callbacks run one phase of meta-training.

    ``module_`` is a `MetaModel`, ``criterion_`` an objective, and the data a `Schedule`.

    The learning rate falls along a cosine, unless a callback schedules it.
    """

    # The defaults are never changed in place. They also serve nets that older versions pickled.
    origin: Origin = {}  # noqa: RUF012
    _best_weights: dict[int, Any] = {}  # noqa: RUF012
    # Results that are still on the device, each after its record in the history and its name.
    _unread_results: tuple[tuple[dict[str, Any], str, Tensor], ...] = ()

    @property
    def base_lr(self) -> float:
        """The learning rate before any schedule lowers it."""
        return self.get_params_for("optimizer").get("lr", self.lr)

    def get_default_callbacks(self) -> list[tuple[str, Any]]:
        callbacks = [
            ("epoch_timer", EpochTimer()),
            ("train_loss", PassthroughScoring("train_loss", on_train=True)),
            ("valid_loss", PassthroughScoring("valid_loss")),
        ]
        if self.verbose:
            callbacks.append(("progress", Progress()))
        return callbacks

    def get_all_learnable_params(self) -> Iterator[tuple[str, nn.Parameter]]:
        yield from self.criterion_.trained(self.module_).items()

    def get_split_datasets(self, X: Schedule, y: None = None, **_: Any) -> tuple[Any, Any]:
        return X, X.validation

    def get_iterator(self, dataset: Schedule, training: bool = False) -> _Loader:
        return _Loader(self, dataset, training)

    def partial_fit(self, X: Schedule, y: None = None, classes: None = None, **_: Any) -> "MetaNet":
        """Train as skorch does, but resume a loaded checkpoint, and do not swallow Ctrl-C."""
        with ExitStack() as stack:
            if self.callbacks:  # Only the user's callbacks can write or read checkpoints.
                self.origin = self.origin | self._origin_of_training(X)
                stack.enter_context(saving_whole(self))
            self.notify("on_train_begin", X=X, y=y)
            self._run_remaining_epochs(X)
            X.processes.gather(None)  # The first process may still be writing a checkpoint.
            self.notify("on_train_end", X=X, y=y)
        self._best_weights = {}
        self.optimizer_.zero_grad()
        return self

    def _run_remaining_epochs(self, schedule: Schedule) -> None:
        try:
            if self.history:
                replay_history(self, self._best_weights)
            if schedule.processes.size == 1:
                replays = Replays.of(self.module_, self.criterion_, schedule.encoded.stage)
                schedule = replace(schedule, replays=replays)
            self.fit_loop(schedule, epochs=self.max_epochs - len(self.history))
        except KeyboardInterrupt:
            if not stopped_early(self):
                raise
        finally:
            progress = dict(self.callbacks_).get("progress")
            if progress is not None:
                progress.close()

    def _origin_of_training(self, schedule: Schedule) -> Origin:
        """Return what a checkpoint must share with this net's optimizer and callbacks."""
        shaping = [
            c for _, c in self.callbacks_ if isinstance(c, LRScheduler | GradientNormClipping)
        ]
        return {
            "optimizer": digest(type(self.optimizer_)),
            "optimizer_params": digest(self.get_params_for("optimizer")),
            "callbacks that schedule or clip": digest(shaping),
            "callbacks that set tasks aside": digest(schedule.validation is None),
        }

    def load_params(self, *args: Any, checkpoint: Any = None, **kwargs: Any) -> None:
        """Load as skorch does, but insist that a checkpoint is whole, and from this very fit."""
        names_files = bool(args) or any(key.startswith("f_") for key in kwargs)
        if checkpoint is None or checkpoint.f_history is None or names_files:
            super().load_params(*args, checkpoint=checkpoint, **kwargs)
        else:
            self._best_weights = load_checkpoint(checkpoint, self)

    def run_single_epoch(
        self, iterator: Any, training: bool, prefix: str, step_fn: Any, **fit_params: Any
    ) -> None:
        """Run an epoch as skorch does, but read a device's results only when somebody looks."""
        if iterator is None:
            return
        is_watched = self.module_.network.like.is_cpu or watches_batches(self.callbacks_)
        count = 0
        for batch in iterator:
            count += 1
            self.notify("on_batch_begin", batch=batch, training=training)
            step = step_fn(batch, **fit_params)
            record = self.history[-1]["batches"][-1]
            record[f"{prefix}_batch_size"] = len(batch)
            for name, value in step.items():
                self._unread_results += ((record, f"{prefix}_{name}", value),)
            if is_watched:
                self._read_results()
            self.notify("on_batch_end", batch=batch, training=training, **step)
        self.history.record(f"{prefix}_batch_count", count)

    def on_epoch_end(self, net: NeuralNet, **_: Any) -> None:
        epoch = self.history[-1]
        self._unread_results += tuple(
            (epoch, name, value) for name, value in self._summary().items()
        )
        self._read_results()
        error = float(np.mean([b["train_error"] for b in epoch["batches"] if "train_error" in b]))
        self.history.record("train_error", error)
        self.history.record("running_bound", running_bound(self, epoch["kl"], error))

    def _summary(self) -> dict[str, Tensor]:
        """Return what the history should say of the epoch that has just run."""
        return {"kl": self.module_.gaussian.kl().detach()}

    def _read_results(self) -> None:
        """Move the unread results into the history, in one transfer, and raise if they diverge."""
        unread = self._unread_results
        self._unread_results = ()
        values = torch.stack([value.to(self.module_.network.like) for *_, value in unread]).tolist()
        for (record, name, _), value in zip(unread, values, strict=True):
            record[name] = value
        for record, name, _ in unread:
            if name != "train_health":
                continue
            health = record.pop(name)  # It is no column of the history.
            if math.isnan(health) or health >= _ABSURD_LOSS:
                raise DivergenceError(
                    f"Training diverged in epoch {len(self.history)} "
                    f"(loss {record['train_loss']:.3g})."
                )

    def train_step(self, batch: Step, **fit_params: Any) -> dict[str, Any]:
        if not any(isinstance(callback, LRScheduler) for _, callback in self.callbacks_):
            for group in self.optimizer_.param_groups:
                group["lr"] = self.base_lr * (1 + math.cos(math.pi * batch.progress)) / 2
        return super().train_step(batch, **fit_params)

    def train_step_single(self, batch: Step, **_: Any) -> dict[str, Any]:
        """Put the gradient of one step's objective into the trained parameters."""
        model = self.module_
        objective = self.criterion_
        draws = objective.draws(model, batch.seed)
        # Cutting the graph here lets each part of a large batch be freed before the next.
        leaf = draws.detach().requires_grad_()
        is_prior = objective.phase == "prior"
        with model.network.body.in_training(batch.seed) if is_prior else nullcontext():
            totals = self._totals(leaf, batch, learn=True)
        slope = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad

        summed = batch.processes.sum(torch.cat([totals, slope.flatten()]))  # In one message.
        loss, error, slope = summed[0], summed[1], summed[2:]
        penalty = objective.penalty(model)
        # The product carries the tasks' slope back across the cut.
        with torch.autograd.set_multithreading_enabled(False):  # Waking a GPU's thread costs more.
            (penalty + (draws.flatten() * slope).sum()).backward()
        health = loss + 0 * slope.abs().sum()  # The loss, or NaN if the slope is not finite.
        return {"loss": loss + penalty.detach(), "error": error, "health": health}

    def validation_step(self, batch: Step, **_: Any) -> dict[str, Any]:
        with torch.no_grad():
            draws = self.criterion_.draws(self.module_, batch.seed)
            totals = batch.processes.sum(self._totals(draws, batch, learn=False))
            return {"loss": totals[0] + self.criterion_.penalty(self.module_)}

    def _totals(self, draws: Tensor, step: Step, learn: bool) -> Tensor:
        """Return this process's part of the step's mean objective and mean measured loss.

        With ``learn``, the objective's gradient is also added up in ``draws``.
        """
        model = self.module_
        totals = draws.new_zeros(2)
        costs = model.costs(step.packed)
        batches = cut_batches(
            step.packed, step.stage, costs, model.has_per_task_labels, step.seed, step.max_queries
        )
        replays = step.replays if learn else None
        for whole in batches:
            replayed = replays and replays.run(draws, whole, step.weights[whole.tasks] / len(step))
            if replayed:
                means, slope = replayed
                totals += means
                draws.grad = slope.clone() if draws.grad is None else draws.grad + slope
                continue
            with step.processes.share(whole, model.network.body.updates_norms) as (batch, share):
                results = torch.stack(self.criterion_(model, draws, batch))
            weights = torch.from_numpy(step.weights[batch.tasks] * share / len(step)).to(draws)
            means = results.to(draws) @ weights
            if learn and means.requires_grad:
                means[0].backward()
            totals += means.detach()
        return totals

    def move_to_cpu(self) -> None:
        """Move everything to the CPU, so that a pickled model opens without a GPU."""
        self.module_.cpu()
        self.criterion_.cpu()
        # Loading a state moves it to the device of the parameters.
        self.optimizer_.load_state_dict(self.optimizer_.state_dict())
        self.device = "cpu"
