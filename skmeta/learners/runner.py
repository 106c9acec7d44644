"""Running a model over many tasks, in chunks of bounded size and on several workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs

from ..networks.batch import Stage, rows_as_tensor
from ..networks.runtime import torch_settings
from ..tasks.packed import PackedTasks
from ..tasks.packing import TaskStore
from ..tasks.predictions import Predicted
from .model import MetaModel
from .predictor import Predictor

_KEPT_VALUES = 2**29
_CHUNK_ENTRIES = 2**19
_CHUNK_VALUES = 2**22
_CHUNK_OUTPUTS = 2**23


class EncodedTasks:
    """Tasks ready for one model: labels numbered for its head, rows through its frozen layers."""

    def __init__(self, store: TaskStore, model: MetaModel) -> None:
        self._store = store
        self._model = model
        self.stage = Stage.RAW
        self._packed = None if store.packed is None else model.target.encode(store.packed)
        if self._packed is None or not model.network.body.has_encoder:
            return
        is_small = model.is_small_work(self._packed.rows.shape[1:], len(self._packed.index))
        with torch_settings(model.network.like.device, is_small):
            if _can_keep_encoded_rows(model, self._packed):
                self._packed = model.advance(self._packed, Stage.RAW, None)
                self.stage = Stage.ENCODED

    @classmethod
    def holding(cls, packed: PackedTasks, stage: Stage, model: MetaModel) -> "EncodedTasks":
        """Return tasks that are encoded already, and whose rows have reached this stage."""
        encoded = object.__new__(cls)
        encoded._model = model
        encoded._packed = packed
        encoded.stage = stage
        return encoded

    def take(self, positions: np.ndarray) -> PackedTasks:
        """Return the tasks at these positions."""
        if self._packed is not None:
            return self._packed.take(positions)
        return self._model.target.encode(self._store.take(positions))

    def take_to_train(self, positions: np.ndarray) -> PackedTasks:
        """Return the tasks at these positions, with their targets as training should see them."""
        return self._model.target.for_training(self.take(positions))

    def chunks(self, sizes: np.ndarray, n_outputs: int, n_workers: int) -> Iterator[np.ndarray]:
        """Yield runs of places in ``sizes`` whose tasks are small enough to predict at once."""
        most_rows = min(_CHUNK_ENTRIES, max(1, _CHUNK_OUTPUTS // max(1, n_outputs)))
        if self._packed is None:
            most_rows = max(1, min(most_rows, 2**16, _CHUNK_VALUES // self._store.copied_width))
        rows_per_worker = -(-int(sizes.sum()) // n_workers)
        chunk_of_task = (np.cumsum(sizes) - sizes) // min(most_rows, rows_per_worker)
        yield from np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(chunk_of_task)) + 1)


def _can_keep_encoded_rows(model: MetaModel, packed: PackedTasks) -> bool:
    """Return whether the frozen layers' outputs for all rows fit in memory."""
    body = model.network.body
    first_row = rows_as_tensor(packed.rows, np.zeros(1, int), model.network.like.device)
    n_rows = min(packed.rows.shape[0], len(packed.index))
    return n_rows * body.encode(first_row).numel() <= _KEPT_VALUES


@dataclass(frozen=True, eq=False)
class Runner:
    """A predictor beside the tasks that it is to predict."""

    predictor: Predictor
    encoded: EncodedTasks
    sizes: np.ndarray  # The rows of each of the encoded tasks.
    n_classes: int  # The most that one has.
    n_jobs: int | None
    positions: np.ndarray | None = None  # Of the tasks to run on; None for all.
    seeds: np.ndarray | None = None  # Of those tasks' draws, if each gets its own weights.

    def on_tasks(self, positions: np.ndarray, seeds: np.ndarray | None = None) -> "Runner":
        """Return a runner for just these tasks."""
        return replace(self, positions=positions, seeds=seeds)

    def predictions(self) -> list[Predicted]:
        """Return the predictions for each chunk of the tasks."""
        return self.run(Predictor.predict)

    def map(self, job: Callable[..., Any], *per_task: np.ndarray) -> list[Any]:
        """Return ``job(predicted, *parts)`` for each chunk, with its parts of the arrays."""
        return self.run(partial(_on_predictions, job), *per_task)

    def run(self, job: Callable[..., Any], *per_task: np.ndarray) -> list[Any]:
        """Return ``job(predictor, packed, stage, seeds, *parts)`` for each chunk of the tasks.

        If any chunk fails, so does the call.
        """
        positions = np.arange(len(self.sizes)) if self.positions is None else self.positions
        n_workers = effective_n_jobs(self.n_jobs)
        n_outputs = self.predictor.model.network.n_outputs or self.n_classes
        chunks = self.encoded.chunks(self.sizes[positions], n_outputs, n_workers)

        def arguments(chunk: np.ndarray) -> tuple[Any, ...]:
            packed = self.encoded.take(positions[chunk])
            if n_workers > 1:
                packed = packed.compact()
            seeds = None if self.seeds is None else self.seeds[chunk]
            parts = [values[chunk] for values in per_task]
            return self.predictor, packed, self.encoded.stage, seeds, *parts

        if n_workers == 1:
            return [job(*arguments(chunk)) for chunk in chunks]
        # Memory-mapped arguments would reach the workers read-only.
        parallel = Parallel(n_jobs=self.n_jobs, max_nbytes=None)
        return parallel(delayed(job)(*arguments(chunk)) for chunk in chunks)


def _on_predictions(
    job: Callable[..., Any],
    predictor: Predictor,
    packed: PackedTasks,
    stage: Stage,
    seeds: Any,
    *parts: np.ndarray,
) -> Any:
    return job(predictor.predict(packed, stage, seeds), *parts)
