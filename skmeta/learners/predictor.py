"""The finished predictor. Predictions and the losses in every bound come from one code path."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .._warnings import warn
from ..data.containers import count_rows
from ..data.fingerprints import hash_rows
from ..data.row_format import RowFormat
from ..networks.batch import (
    PADDING,
    VALUES_PER_BATCH,
    Batch,
    PaddedRows,
    Stage,
    Support,
    cut_batches,
)
from ..networks.body import Weights
from ..networks.likelihoods import Outputs
from ..networks.runtime import (
    derive_seed,
    is_available,
    normal,
    resolve_device,
    rows_per_pass_factor,
    to_host,
    torch_settings,
)
from ..tasks.packed import PackedTasks
from ..tasks.packing import Packer
from ..tasks.predictions import Predicted
from ..tasks.targets import Numbers
from ..tasks.task import Task
from .base import Adapted
from .blurring import with_blurred_head
from .model import MetaModel

_ROWS_PER_PASS = 2**13


@dataclass(frozen=True, eq=False)
class AdaptedBatch:
    """A batch of tasks, and the result of adapting to their supports."""

    batch: Batch
    weights: Weights  # Before adapting.
    support: Support
    adapted: Adapted


@dataclass(eq=False)
class Predictor:
    """A trained model with the weights that it predicts from."""

    model: MetaModel
    weights: Tensor | None  # Flat, and the same for every task. With None, each task draws its own.
    seed: int
    _copies: dict[torch.device, Any] = field(default_factory=dict, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copies": {}}  # So that a worker needs no GPU to open it.

    def at_prior_mean(self) -> "Predictor":
        """Return the predictor with the prior's mean, which owes nothing to the bound's tasks."""
        return Predictor(self.model, self.model.gaussian.prior_mean.detach(), self.seed)

    def on(self, device: Any) -> Self:
        """Return this predictor on a device. A copy is made once, and then kept."""
        if not is_available(device, self.model.learner.needs_float64):
            warn(f"No suitable GPU is available as {device}, so predictions run on the CPU.")
            return self
        device = resolve_device(device)
        if device == self.model.network.like.device:
            return self
        if device not in self._copies:
            with torch_settings():
                weights = None if self.weights is None else self.weights.to(device)
                model = deepcopy(self.model).to(device)
                self._copies[device] = replace(self, model=model, weights=weights)
        return self._copies[device]

    def predict(self, packed: PackedTasks, stage: Stage, seeds: Any = None) -> Predicted:
        """Adapt to each encoded task and predict its queries. ``seeds`` fix each task's draw."""
        first_rows = np.cumsum(packed.n_query) - packed.n_query
        parts = []
        with self.answering(packed.rows, len(packed.index)):
            for part in self.adapted_batches(packed, stage, seeds):
                index = part.batch.query.index
                places = first_rows[part.batch.tasks, None] + np.arange(index.shape[1])
                places[index == PADDING] = PADDING
                for columns, outputs in self.query_outputs(part):
                    parts.append((places[:, columns], outputs))
            answers = self._answers(parts, int(packed.n_query.sum()), int(packed.n_classes.max()))
        return self.model.target.decode(packed, *answers)

    def pack_support(self, row_format: RowFormat, X: Any, y: Any) -> PackedTasks:
        """Check and pack one task, all of whose rows are its support."""
        if self.model.takes_empty_support and count_rows(X) == 0:
            raise ValueError(
                "A model for one task needs a labelled row. Without any, pass the estimator's "
                "predict a Task whose support is empty."
            )
        return Packer(row_format, None, "support", self.model.target).pack([Task(X, y)], [0])

    def adapt_one(self, packed: PackedTasks) -> Adapted:
        """Adapt to one encoded task, and return on the CPU what it adds to the shared weights."""
        with self.answering(packed.rows, len(packed.index)):
            (part,) = self.adapted_batches(packed, Stage.RAW)
            shared = {} if self.weights is None else part.weights
            changed = {
                name: value.cpu().contiguous().clone()
                for name, value in part.adapted.weights.items()
                if value is not shared.get(name)
            }
            report = {name: value.cpu() for name, value in part.adapted.report.items()}
            return Adapted(changed, report)

    def all_weights(self, adapted: Weights) -> Weights:
        """Return the shared weights together with those from `adapt_one`, on this device."""
        shared = {} if self.weights is None else self.model.gaussian.named(self.weights)
        device = self.model.network.like.device
        return shared | {name: value.to(device) for name, value in adapted.items()}

    def predict_rows(self, adapted: Weights, labels: np.ndarray | None, rows: Any) -> Predicted:
        """Predict rows under weights from `adapt_one`. ``labels`` name a classifier's outputs."""
        # A matrix product rounds a row by its place, so their order must not be the caller's.
        order = np.argsort(hash_rows(rows))
        if rows.ndim == 2:  # It also rounds a tile's leftover rows otherwise, so leave none.
            order = np.pad(order, (0, -len(order) % 16), mode="edge")
        index = order[None]
        queries = PaddedRows(index, index)
        one = np.zeros(1, int)
        batch = Batch(rows, Stage.RAW, one, queries, queries, one, one)
        with self.answering(rows, rows.shape[0]):
            weights = self.all_weights(adapted)
            outputs = self._outputs(batch, weights, weights)
            parts = [(index[:, columns], part) for columns, part in outputs]
            values, variance = self._answers(parts, rows.shape[0], parts[0][1].values.shape[2])

        target = self.model.target
        if isinstance(target, Numbers):
            return target.in_units(values, variance)
        return Predicted.of_rows(target.weighted(values), labels)

    def adapted_batches(
        self, packed: PackedTasks, stage: Stage, seeds: Any = None
    ) -> Iterator[AdaptedBatch]:
        """Adapt to the tasks, a batch at a time. Call this under `answering`."""
        model = self.model
        network = model.network
        shared = None if self.weights is None else model.gaussian.named(self.weights)
        rows_recur = len(packed.index) > 2 * min(packed.rows.shape[0], _count_distinct(packed))
        as_rows = model.learner.reads_rows
        needs_rows = network.body_adapts or as_rows or network.blurs
        if shared is not None and rows_recur and not needs_rows:
            packed = model.advance(packed, stage, shared)
            stage = Stage.FEATURES
        costs = model.costs(packed, own_weights=shared is None)
        batches = cut_batches(packed, stage, costs, model.has_per_task_labels)
        for batch, is_empty in _apart_by_emptiness(batches):
            weights = self._draws(batch, seeds) if shared is None else shared
            inputs: Any
            if model.learner.takes_stored_rows:
                inputs = [batch.rows[index[index != PADDING]] for index in batch.support.index]
            else:
                (inputs,) = network.inputs(weights, batch, batch.support.index, as_rows=as_rows)
            support = Support.of(batch, inputs, network.like)
            if is_empty:
                adapted = model.learner.without_support(network, weights, support)
            else:
                adapted = model.learner.adapt(network, weights, support, train=False)
            if network.blurs:
                adapted = with_blurred_head(weights, adapted, support, batch)
            yield AdaptedBatch(batch, weights, support, adapted)

    def query_outputs(self, part: AdaptedBatch) -> Iterator[tuple[slice, Outputs]]:
        """Yield the outputs for a batch's queries, a few of its columns at a time."""
        for columns, outputs in self._outputs(part.batch, part.weights, part.adapted.weights):
            yield columns, part.support.masked_outputs(outputs)

    def support_outputs(self, part: AdaptedBatch) -> Outputs:
        """Return the outputs for the very rows that a batch was adapted to."""
        model = self.model
        outputs = model.learner.predict(model.network, part.adapted.weights, part.support.inputs)
        _check_finite(outputs.values)
        return part.support.masked_outputs(outputs)

    def _draws(self, batch: Batch, seeds: Any) -> Weights:
        """Draw weights from the posterior for each task of a batch."""
        gaussian = self.model.gaussian
        if seeds is None:  # By the support's fingerprint, so that predicting is repeatable.
            chosen = [derive_seed(self.seed, fingerprint) for fingerprint in batch.seeds]
        else:
            chosen = seeds[batch.tasks].tolist()
        like = torch.empty(0, dtype=gaussian.shift.dtype)
        noise = torch.stack([normal(seed, len(gaussian), like=like) for seed in chosen])
        return gaussian.named(gaussian.draw(noise.to(gaussian.shift.device)))

    def _outputs(
        self, batch: Batch, weights: Weights, adapted: Weights
    ) -> Iterator[tuple[slice, Outputs]]:
        network = self.model.network
        n_tasks, n_queries = batch.query.index.shape
        width = int(np.prod(batch.rows.shape[1:])) * (32 if batch.rows.ndim > 2 else 1)
        rows_per_pass = min(_ROWS_PER_PASS, VALUES_PER_BATCH // (width + network.width))
        step = max(16, rows_per_pass * rows_per_pass_factor(network.like.device) // n_tasks)
        for start in range(0, n_queries, step):
            columns = slice(start, start + step)
            index = batch.query.index[:, columns]
            (inputs,) = network.inputs(weights, batch, index, as_rows=self.model.learner.reads_rows)
            yield columns, self.model.learner.predict(network, adapted, inputs)

    @contextmanager
    def answering(self, rows: Any, n_rows: int) -> Iterator[None]:
        """Set torch's gradients, threads and precision for predicting, and restore them after."""
        is_small = self.model.is_small_work(rows.shape[1:], min(n_rows, _ROWS_PER_PASS))
        with torch_settings(self.model.network.like.device, is_small), torch.no_grad():
            yield

    def _answers(
        self, parts: list[tuple[np.ndarray, Outputs]], n_rows: int, n_outputs: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Gather padded outputs into means and any variances, each of shape (rows, outputs).

        Each part comes with the row that each of its outputs is for.
        """
        tensors = [t for _, part in parts for t in (part.values, part.variance) if t is not None]
        on_host = iter(to_host(tensors))  # All at once, since each read waits for the device.
        means = np.zeros((n_rows, n_outputs))
        variances = np.zeros_like(means) if len(tensors) > len(parts) else None
        for places, _ in parts:
            is_real = places != PADDING
            values = next(on_host)
            _check_finite(values)
            padded = self.model.network.likelihood.means(values.double(), dim=2).numpy()
            means[places[is_real], : padded.shape[2]] = padded[is_real]
            if variances is not None:
                variances[places[is_real]] = next(on_host).numpy()[is_real]
        return means, variances


class DivergenceError(ValueError):
    """Training or adapting gave numbers that are not finite."""

    def __init__(self, what: str, hint: str = "Lower inner_lr or lr, or scale the rows.") -> None:
        super().__init__(what, hint)

    def __str__(self) -> str:
        return " ".join(self.args)


def _check_finite(outputs: Tensor) -> None:
    if not outputs.isfinite().all():
        raise DivergenceError("Adapting to a task gave outputs that are not finite.")


def _apart_by_emptiness(batches: Iterator[Batch]) -> Iterator[tuple[Batch, bool]]:
    """Yield batches in which all supports are empty or none is, and which of the two holds."""
    for batch in batches:
        is_empty = batch.support.index[:, 0] == PADDING
        if is_empty.any() and not is_empty.all():
            yield batch.take(is_empty), True
            yield batch.take(~is_empty), False
        else:
            yield batch, bool(is_empty[0])


def _count_distinct(packed: PackedTasks) -> int:
    return int(np.count_nonzero(np.bincount(packed.index - packed.index.min())))
