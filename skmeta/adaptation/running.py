"""Running a predictor over many tasks, in chunks and on several workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs

from ..networks.batch import Stage
from ..tasks.packed import PackedTasks
from ..tasks.predictions import Predictions
from .encoded_tasks import EncodedTasks
from .predictor import Predictor

# Takes a predictor, an encoded pack, its stage, and seeds for a draw per task or None.
Job = Callable[[Predictor, PackedTasks, Stage, Any], Any]


@dataclass(frozen=True, eq=False)
class Runner:
    predictor: Predictor
    encoded: EncodedTasks
    sizes: np.ndarray  # The rows of each of those tasks.
    n_classes: int  # The most that one has.
    n_jobs: int | None

    def predictions(self, positions: np.ndarray) -> list[Predictions]:
        return self.run(Predictor.predict, positions)

    def losses(
        self,
        losses: Sequence[Callable[[Predictions], np.ndarray]],
        positions: np.ndarray,
        seeds: np.ndarray | None = None,
    ) -> np.ndarray:
        """(losses, tasks). No more than a chunk of predictions is held at a time."""
        return np.hstack(self.run(partial(_losses, losses), positions, seeds))

    def map(
        self, job: Callable[..., Any], *notes: np.ndarray, positions: np.ndarray, seeds: Any = None
    ) -> list[Any]:
        """``job(predictions, *notes)`` for each chunk. A note has one entry for each task."""
        return self.run(partial(_on_predictions, job), positions, seeds, *notes)

    def run(
        self, job: Job, positions: np.ndarray, seeds: np.ndarray | None = None, *notes: np.ndarray
    ) -> list[Any]:
        """The job's result for each chunk of these tasks. If any chunk fails, so does the call."""
        n_workers = effective_n_jobs(self.n_jobs)
        n_outputs = self.predictor.model.network.n_outputs or self.n_classes
        chunks = self.encoded.chunks(self.sizes[positions], n_outputs, n_workers)

        def arguments(chunk: np.ndarray) -> tuple[Any, ...]:
            packed = self.encoded.take(positions[chunk])
            if n_workers > 1:
                packed = packed.compact()
            own_seeds = None if seeds is None else seeds[chunk]
            own_notes = (note[chunk] for note in notes)
            return self.predictor, packed, self.encoded.stage, own_seeds, *own_notes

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
    *notes: np.ndarray,
) -> Any:
    return job(predictor.predict(packed, stage, seeds), *notes)


def _losses(
    losses: Sequence[Callable[[Predictions], np.ndarray]], predictor: Predictor, *arguments: Any
) -> np.ndarray:
    predictions = predictor.predict(*arguments)
    return np.stack([loss(predictions) for loss in losses])
