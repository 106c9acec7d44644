"""A few small perceptrons that train in one pass, each stopped on a fold of its own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from torch import Tensor, nn
from torch.nn.functional import silu

from ..networks.runtime import resolve_device
from ..training.callbacks import watches_batches
from .history_reader import Examples
from .links import Link

_N_MEMBERS = 4
_HIDDEN = 48
_STEPS_PER_EPOCH = 25
_PATIENCE = 4
_AVERAGING = 0.05
_DECAY = 0.1
_ENOUGH = 0.999
_MOST_HELD_ROWS = 2048
_MOST_EPOCHS = 32


@dataclass(frozen=True, kw_only=True)
class Training:
    """The settings of a task estimator that the perceptrons heed."""

    max_epochs: int | str
    lr: float
    optimizer: Any
    optimizer_params: dict[str, Any]
    callbacks: list[Any]
    device: Any
    verbose: int


class Members(nn.Module):
    """Each has a learned gain for every input, two hidden layers, and a linear path.

    A member's weights are one row of one tensor, which an optimizer steps several times as fast.
    """

    def __init__(self, n_inputs: int, n_outputs: int, rng: np.random.Generator) -> None:
        super().__init__()
        # The rows, columns and starting size of each part.
        parts = [
            (n_inputs, 1, 0.0),
            (n_inputs, _HIDDEN, 0.6),
            (1, _HIDDEN, 0.3),
            (_HIDDEN, _HIDDEN, 1.0),
            (1, _HIDDEN, 0.1),
            (_HIDDEN, n_outputs, 0.0),
            (1, n_outputs, 0.0),
            (n_inputs, n_outputs, 0.0),
        ]
        self._shapes = [(n_rows, n_columns) for n_rows, n_columns, _ in parts]
        sizes = np.concatenate([np.full(m * n, size / math.sqrt(m)) for m, n, size in parts])
        drawn = sizes * rng.normal(size=(_N_MEMBERS, len(sizes)))
        self.weights = nn.Parameter(torch.tensor(drawn, dtype=torch.float32))

    def forward(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """From (members, rows, inputs) to (members, rows, outputs)."""
        flat = (self.weights if weights is None else weights).split(
            [m * n for m, n in self._shapes], 1
        )
        log_gains, first, first_bias, second, second_bias, last, last_bias, line = (
            part.unflatten(1, shape) for part, shape in zip(flat, self._shapes, strict=True)
        )
        gains = (3 * log_gains).exp()
        hidden = silu(torch.baddbmm(first_bias, rows, gains * first))
        hidden = silu(torch.baddbmm(second_bias, hidden, second))
        return torch.baddbmm(last_bias, hidden, last) + rows @ (0.3 * gains * line)


@dataclass(frozen=True, eq=False)
class Perceptron:
    members: Members
    centres: np.ndarray
    scales: np.ndarray
    has_gaps: np.ndarray  # The features that get a flag for being absent.
    step_size: float
    history: list[dict[str, float]]

    @classmethod
    def fit(
        cls,
        examples: Examples,
        is_ignored: np.ndarray,
        link: Link,
        training: Training,
        rng: np.random.Generator,
    ) -> "Perceptron":
        sample = examples.features[:: 1 + len(examples.labels) // 20_000]
        is_gap = np.isnan(sample)
        present = np.ma.array(sample, mask=is_gap)
        # Features that are absent together share one flag.
        has_gaps = np.unique(np.packbits(is_gap, axis=0), axis=1, return_index=True)[1]
        has_gaps = has_gaps[is_gap.any(0)[has_gaps]]
        deviations = present.std(0).filled(0)
        perceptron = cls(
            Members(sample.shape[1] + len(has_gaps), link.n_outputs, rng),
            present.mean(0).filled(0),
            np.where((deviations > 1e-5) & ~is_ignored, deviations, np.inf),
            has_gaps,
            link.step_size(examples.labels, examples.starts),
            [],
        )
        batches = _Batches(examples._replace(features=perceptron._inputs(examples.features)), rng)
        net = _MembersNet(
            perceptron.members,
            _StepLoss(link, perceptron.step_size),
            optimizer=training.optimizer,
            lr=0.6 * training.lr,
            max_epochs=_MOST_EPOCHS if training.max_epochs == "auto" else training.max_epochs,
            callbacks=training.callbacks,
            device=resolve_device(training.device),
            verbose=training.verbose,
            **{f"optimizer__{name}": value for name, value in training.optimizer_params.items()},
        )
        net.fit(batches)
        perceptron.members.cpu().double()
        losses = ("epoch", "train_loss", "valid_loss")
        perceptron.history.extend({name: epoch[name] for name in losses} for epoch in net.history)
        return perceptron

    @torch.no_grad()
    def steps(self, features: np.ndarray) -> np.ndarray:
        """(members, rows, outputs)."""
        rows = torch.from_numpy(self._inputs(features)).double()
        return self.step_size * self.members(rows.expand(_N_MEMBERS, -1, -1)).numpy()

    def _inputs(self, features: np.ndarray) -> np.ndarray:
        scaled = np.nan_to_num((features - self.centres) / self.scales).astype(np.float32)
        softened = scaled / np.sqrt(1 + np.square(scaled.clip(-1e4, 1e4) / 4))
        return np.hstack([softened.clip(-4, 4), np.isnan(features[:, self.has_gaps])])


class _Batches:
    """Member ``i`` learns from every fold but the ``i``-th, and is judged on that."""

    def __init__(self, examples: Examples, rng: np.random.Generator) -> None:
        weights = examples.weights / examples.weights.mean()
        columns = (examples.features, examples.starts, examples.labels, weights)
        self._columns = [torch.from_numpy(column.astype(np.float32)) for column in columns]
        self._rng = rng
        everything = np.arange(len(weights))
        masks = [examples.folds == member for member in range(_N_MEMBERS)]
        self._own = [everything if mask.all() else everything[~mask] for mask in masks]
        held = [rng.permutation(everything[mask] if mask.any() else everything) for mask in masks]
        n_held = min(_MOST_HELD_ROWS, max(map(len, held)))
        self._held = np.stack([np.resize(rows, n_held) for rows in held])
        self._size = int(np.clip(len(weights) // 60, 64, 256))

    def training(self) -> Iterator[list[Tensor]]:
        shape = (_STEPS_PER_EPOCH, self._size)
        rows = [own[self._rng.integers(len(own), size=shape)] for own in self._own]
        yield from map(list, zip(*self._take(np.stack(rows, axis=1)), strict=True))

    def validation(self) -> Iterator[list[Tensor]]:
        yield self._take(self._held)

    def _take(self, rows: np.ndarray) -> list[Tensor]:
        index = torch.from_numpy(rows.ravel())
        return [column.index_select(0, index).unflatten(0, rows.shape) for column in self._columns]


class _StepLoss(nn.Module):
    def __init__(self, link: Link, step_size: float) -> None:
        super().__init__()
        self.link, self.step_size = link, step_size

    def forward(self, steps: Tensor, starts: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """One for each member, of about the same size whatever the target's."""
        losses = self.link.losses(starts + self.step_size * steps, labels)
        return (losses * weights).mean(1) / self.step_size**2


class _MembersNet(NeuralNet):
    """Ends with each member's running average of weights, as it was at its best epoch."""

    def get_split_datasets(self, X: _Batches, y: None = None, **_: Any) -> tuple[Any, Any]:
        return X, X

    def get_iterator(self, dataset: _Batches, training: bool = False) -> Any:
        return _Epochs(dataset.training if training else dataset.validation)

    def partial_fit(self, X: _Batches, y: None = None, classes: None = None, **_: Any) -> Any:
        """Unlike skorch's, it lets Ctrl-C through."""
        self._average = self.module_.weights.detach().clone()
        best = self._average.clone()
        least = self._held_losses(next(X.validation()))
        misses = torch.zeros_like(least)
        self.notify("on_train_begin", X=X, y=y)
        while len(self.history) < self.max_epochs and misses.min() < _PATIENCE:
            self.fit_loop(X, epochs=1)
            is_better = (self._latest < least) & (misses < _PATIENCE)
            best = torch.where(is_better[:, None], self._average, best)
            # A gain that is next to nothing does not buy more epochs.
            misses = torch.where(is_better & (self._latest < _ENOUGH * least), 0, misses + 1)
            least = torch.where(is_better, self._latest, least)
        self.module_.weights.data.copy_(best)
        self.module_.zero_grad()
        self.notify("on_train_end", X=X, y=y)
        return self

    def run_single_epoch(
        self, iterator: Any, training: bool, prefix: str, step_fn: Any, **fit_params: Any
    ) -> None:
        """Unless a callback looks at each batch, a device is waited for only at the end."""
        if watches_batches(self.callbacks_):
            super().run_single_epoch(iterator, training, prefix, step_fn, **fit_params)
        else:
            losses = [step_fn(batch)["loss"].detach() for batch in iterator]
            self.history.record(f"{prefix}_loss", torch.stack(losses).mean().item())

    def train_step_single(self, batch: list[Tensor], **_: Any) -> dict[str, Any]:
        rows, *targets = (part.to(self.device) for part in batch)
        loss = self.criterion_(self.module_(rows), *targets).mean()
        loss.backward()
        return {"loss": loss}

    def train_step(self, batch: list[Tensor], **fit_params: Any) -> dict[str, Any]:
        step = super().train_step(batch, **fit_params)
        weights = self.module_.weights.data
        weights.mul_(1 - _DECAY * self.lr)
        self._average.lerp_(weights, _AVERAGING)
        return step

    def validation_step(self, batch: list[Tensor], **_: Any) -> dict[str, Any]:
        self._latest = self._held_losses(batch)
        return {"loss": self._latest.mean()}

    @torch.no_grad()
    def _held_losses(self, batch: list[Tensor]) -> Tensor:
        rows, *targets = (part.to(self.device) for part in batch)
        losses = self.criterion_(self.module_(rows, self._average), *targets)
        return torch.lerp(losses, losses.mean(), 0.5)  # One fold's loss is noisy.


@dataclass(frozen=True)
class _Epochs:
    """skorch asks for an iterator once, and runs through it in every epoch."""

    batches: Any

    def __iter__(self) -> Iterator[list[Tensor]]:
        return self.batches()
