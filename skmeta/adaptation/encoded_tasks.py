"""Tasks ready for one model: labels numbered for its head, rows through its frozen layers."""

from collections.abc import Iterator

import numpy as np

from ..networks.batch import Stage, rows_as_tensor
from ..networks.runtime import full_precision
from ..tasks.packed import PackedTasks
from ..tasks.packing import TaskStore
from .model import MetaModel

_KEPT_VALUES = 2**29
_CHUNK_ENTRIES = 2**19
_CHUNK_VALUES = 2**22
_CHUNK_OUTPUTS = 2**23


class EncodedTasks:
    def __init__(self, store: TaskStore, model: MetaModel) -> None:
        self._store = store
        self._model = model
        self.stage = Stage.RAW
        self._packed = None if store.packed is None else model.target.encode(store.packed)
        if self._packed is not None and model.network.body.has_encoder:
            first = rows_as_tensor(self._packed.rows, np.zeros(1, int), model.network.like.device)
            n_rows = min(self._packed.rows.shape[0], len(self._packed.index))
            if n_rows * model.network.body.encode(first).numel() <= _KEPT_VALUES:
                with full_precision(model.network.like.device):
                    self._packed = model.advance(self._packed, Stage.RAW, None)
                self.stage = Stage.ENCODED

    def take(self, positions: np.ndarray) -> PackedTasks:
        if self._packed is not None:
            return self._packed.take(positions)
        return self._model.target.encode(self._store.take(positions))

    def take_to_train(self, positions: np.ndarray) -> PackedTasks:
        return self._model.target.for_training(self.take(positions))

    def chunks(self, sizes: np.ndarray, n_classes: int, at_least: int) -> Iterator[np.ndarray]:
        """Runs of places in ``sizes`` whose tasks are small enough to take and predict at once."""
        limit = min(_CHUNK_ENTRIES, max(1, _CHUNK_OUTPUTS // max(1, n_classes)))
        if self._packed is None:
            limit = max(1, min(limit, 2**16, _CHUNK_VALUES // self._store.copied_width))
        limit = min(limit, -(-int(sizes.sum()) // at_least))
        numbers = (np.cumsum(sizes) - sizes) // limit
        yield from np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(numbers)) + 1)
