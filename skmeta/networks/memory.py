"""The memory of earlier tasks: two heads for each, and never a row.

Each *slot* of the memory stands for one group of tasks. One head gives that group's *answer* for a
row, less its mean target, which is its *level*. The other gives its *coverage*: near 1 at rows like
its own, and near 0 far from them. A row's *reading* is the row, followed by every slot's answers
and then by every slot's coverage.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .modules import WIDE
from .random_features import MinHashes, Waves

N_FOLDS = 4  # Slots are dealt into folds in turn, so that some can be hidden together.
_ROWS_PER_PASS = 512  # Their features then stay in the cache.
_N_WAVES = 256
_SMOOTHING = 0.2
_LINEAR_PART = 0.3  # Of the heads' features, beside the waves.
_N_LOCAL_WAVES = 256
_LOCAL_SMOOTHING = 0.01  # As in the Gaussian head's exponential kernel.


@dataclass(frozen=True)
class MemoryShape:
    """A MemoryShape says how large a fit's memory is, and how it compares rows."""

    n_slots: int
    n_tasks: int  # In the list that `fit` got, whether they are remembered or not.
    reads_sets: bool  # Rows are compared by which columns are nonzero, and else by distance.

    def least_size(self, n_columns: int) -> int:
        """Return how many numbers such a memory holds at least."""
        of_waves = 0 if self.reads_sets else n_columns
        return 2 * _N_WAVES * (self.n_slots + of_waves) + self.n_tasks


class Reading(NamedTuple):
    """The parts of some rows' readings."""

    columns: Tensor  # (..., columns)
    answers: Tensor  # (..., latents, slots)
    coverage: Tensor  # (..., 1, slots)


class Memory(nn.Module):
    """Frozen heads on random features of scaled rows. `fitting.remembering` fills them in."""

    heads: Tensor  # (features, answers and then coverages)
    levels: Tensor  # (latents, slots)
    # The mean and deviation of each of the `statements`, about other tasks' rows.
    usual: Tensor
    slot_of_task: Tensor  # -1 for a task that is not remembered.

    def __init__(self, shape: MemoryShape, n_columns: int, n_latents: int) -> None:
        super().__init__()
        self.n_slots = shape.n_slots
        self.reads_sets = shape.reads_sets
        self.n_columns = n_columns
        self.n_latents = n_latents
        self.n_statements = 3 * n_latents + 2
        self.random = MinHashes() if shape.reads_sets else Waves(n_columns, _N_WAVES, _SMOOTHING)
        # For a new task's own wiggles, which wide rows are too far apart to show.
        self.local_waves = None
        if n_columns < WIDE:
            self.local_waves = Waves(n_columns, _N_LOCAL_WAVES, _LOCAL_SMOOTHING)
        n_features = self.random.width + (0 if shape.reads_sets else n_columns)
        self.register_buffer("heads", torch.zeros(n_features, (n_latents + 1) * shape.n_slots))
        self.register_buffer("levels", torch.zeros(n_latents, shape.n_slots))
        self.register_buffer("usual", torch.ones(2, self.n_statements))
        self.register_buffer("slot_of_task", torch.full((shape.n_tasks,), -1))
        self._hidden_fold: int | None = None

    @property
    def reading_width(self) -> int:
        """The number of values in a row's reading."""
        return self.n_columns + self.heads.shape[1]

    def features(self, columns: Tensor) -> Tensor:
        """Return the features (rows, features) that the heads multiply."""
        if isinstance(self.random, Waves):
            scaled = columns / math.sqrt(self.n_columns)
            return torch.cat([self.random(scaled), _LINEAR_PART * scaled], dim=1)
        places, values = self.random(columns)
        return values.new_zeros(len(columns), len(self.heads)).scatter_(1, places, values)

    def read(self, rows: Tensor) -> Tensor:
        """Return the readings of scaled rows. Rows that are readings already stay as they are."""
        if rows.shape[-1] == self.reading_width:
            return rows
        columns = rows.reshape(-1, self.n_columns)
        parts = columns.split(_ROWS_PER_PASS)
        # An ONNX graph, which takes one row at a time, has no fast product for a bag of places.
        if isinstance(self.random, Waves) or len(columns) == 1:
            outputs = torch.cat([self.features(part) @ self.heads for part in parts])
        else:
            outputs = torch.cat([self._from_bags(part) for part in parts])
        outputs = outputs.view(*rows.shape[:-1], self.heads.shape[1])
        readings = torch.cat([rows, outputs], dim=-1)
        if self._hidden_fold is not None:
            self.silence(readings, self.slots() % N_FOLDS == self._hidden_fold)
        return readings

    def _from_bags(self, columns: Tensor) -> Tensor:
        places, values = self.random(columns)
        return nn.functional.embedding_bag(
            places, self.heads, per_sample_weights=values, mode="sum"
        )

    def parts(self, readings: Tensor) -> Reading:
        """Return views of the parts of readings."""
        columns, outputs = readings.split([self.n_columns, self.heads.shape[1]], dim=-1)
        outputs = outputs.unflatten(-1, (self.n_latents + 1, self.n_slots))
        return Reading(columns, *outputs.split([self.n_latents, 1], dim=-2))

    def statements(self, reading: Reading) -> Tensor:
        """Return what each slot says of each row, as (..., statements, slots).

        The answers come first, and the coverage last. A silent slot says only zeros.
        """
        _, answers, coverage = reading
        levels = self.levels - self.levels.mean(1, keepdim=True)
        products = [answers * coverage, levels * coverage, coverage * coverage]
        return torch.cat([answers, *products, coverage], dim=-2)

    def slots(self) -> Tensor:
        """Return the number of each slot, on the memory's device."""
        return torch.arange(self.n_slots, device=self.heads.device)

    def silence(self, readings: Tensor, is_silent: Tensor) -> None:
        """Zero, in place, what some slots say. The mask has shape (slots,) or (rows, slots)."""
        outputs = readings[..., self.n_columns :].unflatten(-1, (-1, self.n_slots))
        outputs.masked_fill_(is_silent.unsqueeze(-2), 0)

    def by_fold(self, positions: np.ndarray) -> Iterator[np.ndarray]:
        """Yield places in ``positions`` of the fit's tasks, each time with their slots hidden.

        So the memory answers the tasks that it remembers as it would answer new ones.
        """
        slots = self.slot_of_task.cpu().numpy()[positions]
        folds = np.where(slots < 0, positions, slots) % N_FOLDS
        for fold in np.unique(folds).tolist():
            with self._hiding(fold):
                yield np.flatnonzero(folds == fold)

    @contextmanager
    def _hiding(self, fold: int) -> Iterator[None]:
        self._hidden_fold = fold
        try:
            yield
        finally:
            self._hidden_fold = None
