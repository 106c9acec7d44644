"""A few small perceptrons that train in one pass, each stopped on a fold of its own."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from torch import Tensor, nn
from torch.nn.functional import silu

from ...fitting.callbacks import stopped_early, watches_batches
from ...networks.runtime import resolve_device
from .job import ForecastJob

_N_MEMBERS = 4
_HIDDEN = 48
_STEPS_PER_EPOCH = 25
_PATIENCE = 4
_AVERAGING = 0.05  # How far each step moves the running average of the weights.
_DECAY = 0.1
_REAL_GAIN = 0.999  # Only a loss below this multiple of the best one buys more epochs.
_MOST_HELD_ROWS = 2048

# Given the members' outputs and the targets, this returns losses of shape (members, rows).
Losses = Callable[..., Tensor]


class PerceptronEnsemble(nn.Module):
    """Small perceptrons, each with a gain for every input, two hidden layers and a linear path.

    A member's weights are one row of one tensor, which an optimizer steps several times as fast.
    """

    def __init__(self, n_inputs: int, n_outputs: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.n_inputs = n_inputs
        self.n_outputs = n_outputs
        # The rows, columns and starting size of each matrix, in the order that they are stored.
        matrices = {
            "log_gains": (n_inputs, 1, 0.0),
            "first": (n_inputs, _HIDDEN, 0.6),
            "first_bias": (1, _HIDDEN, 0.3),
            "second": (_HIDDEN, _HIDDEN, 1.0),
            "second_bias": (1, _HIDDEN, 0.1),
            "last": (_HIDDEN, n_outputs, 0.0),
            "last_bias": (1, n_outputs, 0.0),
            "line": (n_inputs, n_outputs, 0.0),
        }.values()
        self._shapes = [(n_rows, n_columns) for n_rows, n_columns, _ in matrices]
        sizes = np.concatenate([np.full(m * n, size / math.sqrt(m)) for m, n, size in matrices])
        drawn = sizes * rng.normal(size=(_N_MEMBERS, len(sizes)))
        self.weights = nn.Parameter(torch.tensor(drawn, dtype=torch.float32))

    def forward(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Map (members, rows, inputs) to (members, rows, outputs), under any given weights."""
        if weights is None:
            weights = self.weights
        pieces = weights.split([math.prod(shape) for shape in self._shapes], 1)
        log_gains, first, first_bias, second, second_bias, last, last_bias, line = (
            piece.unflatten(1, shape) for piece, shape in zip(pieces, self._shapes, strict=True)
        )
        gains = (3 * log_gains).exp()
        hidden = silu(torch.baddbmm(first_bias, rows, gains * first))
        hidden = silu(torch.baddbmm(second_bias, hidden, second))
        return torch.baddbmm(last_bias, hidden, last) + rows @ (0.3 * gains * line)


@dataclass(frozen=True, eq=False)
class Perceptron:
    """The trained perceptrons of a forecaster, with the scaling of their inputs."""

    members: PerceptronEnsemble
    centres: np.ndarray
    scales: np.ndarray  # Infinite for a feature that is ignored.
    has_gaps: np.ndarray  # The positions of the features that get a flag for being absent.
    history: list[dict[str, float]]  # Each epoch's losses.
    step_size: float = 1.0  # The unit of the members' outputs, in some stored models.

    @classmethod
    def fit(
        cls,
        job: ForecastJob,
        features: np.ndarray,
        folds: np.ndarray,
        losses: Losses,
        targets: tuple[np.ndarray, ...],
        n_outputs: int,
        most_epochs: int,
        is_ignored: np.ndarray | np.bool_ = np.False_,
    ) -> "Perceptron":
        """Train perceptrons on the features, without those marked as ignored."""
        sample = features[:: 1 + len(features) // 20_000]
        is_gap = np.isnan(sample)
        present = np.ma.array(sample, mask=is_gap)
        deviations = present.std(0).filled(0)
        has_gaps = _features_to_flag(is_gap)
        perceptron = cls(
            members=PerceptronEnsemble(sample.shape[1] + len(has_gaps), n_outputs, job.rng),
            centres=present.mean(0).filled(0),
            scales=np.where((deviations > 1e-5) & ~is_ignored, deviations, np.inf),
            has_gaps=has_gaps,
            history=[],
        )
        batches = _Batches((perceptron._inputs(features), *targets), folds, job.rng)
        perceptron._train(batches, losses, job, most_epochs)
        return perceptron

    def _train(
        self, batches: "_Batches", losses: Losses, job: ForecastJob, most_epochs: int
    ) -> None:
        training = job.training
        options = {f"optimizer__{name}": value for name, value in training.optimizer_params.items()}
        net = _MembersNet(
            self.members,
            _MeanLoss(losses),
            optimizer=training.optimizer,
            lr=0.6 * training.lr,
            max_epochs=most_epochs if training.max_epochs == "auto" else training.max_epochs,
            callbacks=training.callbacks,
            device=resolve_device(job.device),
            verbose=training.verbose,
            **options,
        )
        net.fit(batches)
        self.members.cpu().double()
        for epoch in net.history:
            self.history.append({key: epoch[key] for key in ("epoch", "train_loss", "valid_loss")})

    @torch.no_grad()
    def steps(self, features: np.ndarray) -> np.ndarray:
        """Return the steps (members, rows, outputs) to add to the starting values."""
        rows = torch.from_numpy(self._inputs(features)).double()
        return self.step_size * self.members(rows.expand(_N_MEMBERS, -1, -1)).numpy()

    def _inputs(self, features: np.ndarray) -> np.ndarray:
        """Standardise the features, soften large values, and add the flags for absent ones."""
        scaled = np.nan_to_num((features - self.centres) / self.scales).astype(np.float32)
        softened = scaled / np.sqrt(1 + np.square(scaled.clip(-1e4, 1e4) / 4))
        return np.hstack([softened.clip(-4, 4), np.isnan(features[:, self.has_gaps])])


def _features_to_flag(is_gap: np.ndarray) -> np.ndarray:
    """Return one feature for each set of features that are absent together."""
    _, representatives = np.unique(np.packbits(is_gap, axis=0), axis=1, return_index=True)
    return representatives[is_gap[:, representatives].any(0)]


class _Batches:
    """Deals examples so that member ``i`` is judged on fold ``i``, and trains on the others.

    A batch holds the features and the targets, each with the leading axes (members, rows).
    """

    def __init__(
        self, columns: tuple[np.ndarray, ...], folds: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._columns = [torch.from_numpy(column.astype(np.float32)) for column in columns]
        self._rng = rng
        all_rows = np.arange(len(folds))
        self._training_rows = []
        held_out = []
        for member in range(_N_MEMBERS):
            in_fold = folds == member
            # In a tiny table, all rows stand in for a side that would be empty.
            self._training_rows.append(all_rows if in_fold.all() else all_rows[~in_fold])
            held_out.append(rng.permutation(all_rows[in_fold] if in_fold.any() else all_rows))
        n_held_out = min(_MOST_HELD_ROWS, max(map(len, held_out)))
        self._held_out_rows = np.stack([np.resize(rows, n_held_out) for rows in held_out])
        self._batch_size = int(np.clip(len(folds) // 60, 64, 256))

    def training(self) -> Iterator[list[Tensor]]:
        """Yield one epoch's batches, drawn with replacement."""
        shape = (_STEPS_PER_EPOCH, self._batch_size)
        drawn = [rows[self._rng.integers(len(rows), size=shape)] for rows in self._training_rows]
        columns = self._take(np.stack(drawn, axis=1))
        for step in range(_STEPS_PER_EPOCH):
            yield [column[step] for column in columns]

    def validation(self) -> Iterator[list[Tensor]]:
        """Yield one batch, of each member's own fold."""
        yield self._take(self._held_out_rows)

    def _take(self, rows: np.ndarray) -> list[Tensor]:
        index = torch.from_numpy(rows.ravel())
        return [column.index_select(0, index).unflatten(0, rows.shape) for column in self._columns]


class _MeanLoss(nn.Module):
    """Each member's mean loss, as the module that skorch wants."""

    def __init__(self, losses: Losses) -> None:
        super().__init__()
        self.losses = losses

    def forward(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        return self.losses(outputs, *targets).mean(1)


class _MembersNet(NeuralNet):
    """A net that ends with each member's running average of weights, as at its best epoch."""

    def get_split_datasets(self, X: _Batches, y: None = None, **_: Any) -> tuple[Any, Any]:
        return X, X

    def get_iterator(self, dataset: _Batches, training: bool = False) -> Any:
        return _Reiterable(dataset.training if training else dataset.validation)

    def partial_fit(self, X: _Batches, y: None = None, classes: None = None, **_: Any) -> Any:
        """Train until every member has stopped improving. Unlike skorch, let Ctrl-C through."""
        self._average = self.module_.weights.detach().clone()
        best_weights = self._average.clone()
        best_losses = self._held_out_losses(next(X.validation()))
        misses = torch.zeros_like(best_losses)
        self.notify("on_train_begin", X=X, y=y)
        is_stopped = False
        while len(self.history) < self.max_epochs and misses.min() < _PATIENCE and not is_stopped:
            is_stopped = self._run_epoch(X)
            is_better = (self._latest_losses < best_losses) & (misses < _PATIENCE)
            best_weights = torch.where(is_better[:, None], self._average, best_weights)
            misses = torch.where(
                is_better & (self._latest_losses < _REAL_GAIN * best_losses), 0, misses + 1
            )
            best_losses = torch.where(is_better, self._latest_losses, best_losses)
        self.module_.weights.data.copy_(best_weights)
        self.module_.zero_grad()
        self.notify("on_train_end", X=X, y=y)
        return self

    def _run_epoch(self, batches: _Batches) -> bool:
        """Return whether EarlyStopping ended the training, which it does by an interrupt."""
        try:
            self.fit_loop(batches, epochs=1)
        except KeyboardInterrupt:
            if not stopped_early(self):
                raise
            return True
        return False

    def run_single_epoch(
        self, iterator: Any, training: bool, prefix: str, step_fn: Any, **fit_params: Any
    ) -> None:
        """Run an epoch. Unless a callback looks at each batch, wait for a device only once."""
        if watches_batches(self.callbacks_):
            super().run_single_epoch(iterator, training, prefix, step_fn, **fit_params)
        else:
            losses = [step_fn(batch)["loss"].detach() for batch in iterator]
            self.history.record(f"{prefix}_loss", torch.stack(losses).mean().item())

    def train_step_single(self, batch: list[Tensor], **_: Any) -> dict[str, Any]:
        rows, *targets = (column.to(self.device) for column in batch)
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
        self._latest_losses = self._held_out_losses(batch)
        return {"loss": self._latest_losses.mean()}

    @torch.no_grad()
    def _held_out_losses(self, batch: list[Tensor]) -> Tensor:
        rows, *targets = (column.to(self.device) for column in batch)
        losses = self.criterion_(self.module_(rows, self._average), *targets)
        return torch.lerp(losses, losses.mean(), 0.5)  # One fold's loss is noisy.


@dataclass(frozen=True)
class _Reiterable:
    """Starts the batches anew for each epoch, as skorch asks for an iterator only once."""

    batches: Any

    def __iter__(self) -> Iterator[list[Tensor]]:
        return self.batches()
