"""Replaying small training steps on a GPU as CUDA graphs.

Such a step is hundreds of tiny kernels, and launching them takes far longer than running them. A
graph launches all at once, but repeats every decision that Python made while it was captured. So
it serves only steps whose work follows from their shapes.
"""

import math
import threading
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from torch import Tensor, nn

from ..learners.gd import GradientLearner
from ..learners.model import MetaModel
from ..networks.batch import PADDING, Batch, PaddedRows, Stage, rows_as_tensor
from ..networks.modules import CNN, MLP, Standardize
from ..networks.stacks import MODELESS, is_customized
from .objectives import PriorObjective, TaskLoss

_MOST_VALUES = 2**20  # In a batch's rows. A larger step keeps the GPU busy without a graph.
_MOST_GRAPHS = 4  # Each keeps the memory of a whole step.
_STEPS_BEFORE_CAPTURE = 2  # A shape that comes so seldom would not repay its capture.
_PLAIN_LAYERS = (*MODELESS, nn.Sequential, nn.LayerNorm, Standardize)
_CAPTURE_LOCK = threading.Lock()  # torch allows one capture at a time in a process.


class Replays:
    """The CUDA graphs of one phase of training, one for each shape of batch that keeps coming."""

    def __init__(self, model: MetaModel, objective: PriorObjective) -> None:
        self._model = model
        self._objective = objective
        self._counts: Counter[tuple] = Counter()
        self._graphs: dict[tuple, _Graph] = {}

    @classmethod
    def of(cls, model: MetaModel, objective: PriorObjective, stage: Stage) -> "Replays | None":
        """Return an empty set of graphs, or None unless this phase's steps can be replayed."""
        is_cuda = model.network.like.device.type == "cuda"
        return (
            cls(model, objective) if is_cuda and repeats_itself(model, objective, stage) else None
        )

    def run(self, draws: Tensor, batch: Batch, weights: np.ndarray) -> tuple[Tensor, Tensor] | None:
        """Return the weighted objective and measured loss, and the objective's slope in ``draws``.

        The next call overwrites both. None means that this batch has no graph.
        """
        if not _is_small_and_even(batch):
            return None
        # A callback that loads a state may replace a buffer, and a graph would read the old one.
        buffers = list(self._model.network.buffers())
        arrays = (*_arrays(batch.support), *_arrays(batch.query))
        shapes = [None if array is None else array.shape for array in arrays]
        key = (int(batch.n_classes[0]), *shapes, *map(id, buffers))
        if key in self._graphs:
            return self._graphs[key].replay(draws, batch, weights)
        self._counts[key] += 1
        if self._counts[key] <= _STEPS_BEFORE_CAPTURE or len(self._graphs) == _MOST_GRAPHS:
            return None
        graph = self._graphs[key] = _Graph(draws, batch, weights, buffers)
        return graph.run_and_capture(self._model, self._objective)


def repeats_itself(model: MetaModel, objective: PriorObjective, stage: Stage) -> bool:
    """Return whether every step runs the same kernels, with no noise and no look at a value."""
    body = model.network.body
    layers = (body if stage == Stage.RAW else body.module).modules()
    return (
        type(model.learner) is GradientLearner
        and type(getattr(objective, "task_loss", None)) is TaskLoss
        and not getattr(objective, "stability_weight", 0)
        and all(_is_plain(layer) for layer in layers if layer is not body)
    )


def _is_plain(layer: nn.Module) -> bool:
    if is_customized(layer):
        return False
    if type(layer) in (MLP, CNN):
        return not layer.jitter
    if type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d):
        return layer.momentum is not None  # Without one, Python reads its count of batches.
    return type(layer) in _PLAIN_LAYERS


def _is_small_and_even(batch: Batch) -> bool:
    """Return whether the batch is small, and its tasks have equally many rows and classes."""
    indices = (batch.support.index, batch.query.index)
    n_values = sum(index.size for index in indices) * math.prod(batch.rows.shape[1:])
    return (
        n_values <= _MOST_VALUES
        and not issparse(batch.rows)
        and all(index.size and (index != PADDING).all() for index in indices)
        and bool((batch.n_classes == batch.n_classes[0]).all())
    )


def _arrays(rows: PaddedRows) -> tuple[np.ndarray | None, ...]:
    return rows.labels, rows.numbers, rows.weights


def _on_host(batch: Batch, weights: np.ndarray) -> list[Tensor | None]:
    """Return all that differs between two batches of one shape."""
    index = np.concatenate([batch.support.index.ravel(), batch.query.index.ravel()])
    arrays = (weights, *_arrays(batch.support), *_arrays(batch.query))
    tensors = [None if array is None else torch.from_numpy(array) for array in arrays]
    return [rows_as_tensor(batch.rows, index, torch.device("cpu")), *tensors]


class _Graph:
    """One captured step, with the tensors that it reads and writes."""

    def __init__(
        self, draws: Tensor, batch: Batch, weights: np.ndarray, buffers: list[Tensor]
    ) -> None:
        self._buffers = buffers  # While they live, no other tensor gets their ids.
        self._draws = draws.detach().clone().requires_grad_()
        self._inputs: list[Any] = [
            None if values is None else values.to(draws.device)
            for values in _on_host(batch, weights)
        ]
        rows, self._weights, *fields = self._inputs
        places = np.split(np.arange(len(rows)), [batch.support.index.size])
        self._batch = replace(
            batch,
            rows=rows,
            support=PaddedRows(places[0].reshape(batch.support.index.shape), *fields[:3]),
            query=PaddedRows(places[1].reshape(batch.query.index.shape), *fields[3:]),
        )

    def run_and_capture(self, model: MetaModel, objective: PriorObjective) -> tuple[Tensor, Tensor]:
        """Run the first batch, which warms the kernels up, and then capture without running."""
        device = self._draws.device
        self._graph = torch.cuda.CUDAGraph()
        usual, own = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        own.wait_stream(usual)
        with _CAPTURE_LOCK, torch.cuda.stream(own):
            results = self._step(model, objective)
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._results = self._step(model, objective)
            finally:
                self._graph.capture_end()
        usual.wait_stream(own)
        for result in results:
            result.record_stream(usual)
        return results

    def replay(self, draws: Tensor, batch: Batch, weights: np.ndarray) -> tuple[Tensor, Tensor]:
        """Run the step on another batch of the same shape, without waiting for the GPU."""
        self._draws.detach().copy_(draws.detach())
        for place, values in zip(self._inputs, _on_host(batch, weights), strict=True):
            if values is not None:
                place.copy_(values.pin_memory(), non_blocking=True)
        self._graph.replay()
        return self._results

    def _step(self, model: MetaModel, objective: PriorObjective) -> tuple[Tensor, Tensor]:
        results = torch.stack(objective(model, self._draws, self._batch))
        means = results.to(self._draws) @ self._weights.to(self._draws)
        return means.detach(), torch.autograd.grad(means[0], self._draws)[0]
