"""Everything that is meta-learned, with the rule that adapts it to a task."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..tasks.packing import PackedTasks
from .batch import UNKNOWN, Batch, Stage, Support, rows_as_tensor
from .body import Weights
from .gaussian import GaussianWeights
from .learners.base import Adapted, Learner
from .network import HEAD, Network

_VALUES_PER_PASS = 2**18  # Of input. Small passes keep a network's activations in cache.


class MetaModel(nn.Module):
    signature: Tensor

    def __init__(
        self, network: Network, learner: Learner, classes: np.ndarray | None, feature_norm: float
    ) -> None:
        super().__init__()
        self.network, self.learner, self.classes = network, learner, classes
        initial = network.body.initial_weights()
        if classes is not None:
            initial[HEAD] = torch.zeros(len(classes), network.width + 1)
        initial |= learner.initial_weights(network, feature_norm)
        self.gaussian = GaussianWeights(initial, network.body.dtype)
        self.register_buffer("signature", torch.zeros((), dtype=torch.int64))

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        # Weights from another fit may have seen this fit's bound tasks.
        if int(self.signature) not in (0, int(state_dict.get("signature", 0))):
            raise ValueError(
                "This checkpoint is from a fit with other tasks, settings or random_state, and "
                "would void the certificate. Give each fit its own folder and a fixed random_state."
            )
        return super().load_state_dict(state_dict, *args, **kwargs)

    def forward(self, weights: Weights, batch: Batch) -> tuple[Support, Adapted, Tensor]:
        """Adapt to a batch's supports and give its queries' logits, differentiably."""
        network = self.network
        if network.body_adapts and network.body.updates_norms:
            self._refresh_norms(weights, batch)
        inputs, queries = network.inputs(weights, batch, batch.support_index, batch.query_index)
        support = Support.of(batch, inputs, network.like)
        adapted = self.learner.adapt(network, weights, support, train=True)
        if queries.shape[1] == 0:
            return support, adapted, support.targets[:, :0]
        return support, adapted, support.masked(network.logits(adapted.weights, queries))

    @torch.no_grad()
    def _refresh_norms(self, weights: Weights, batch: Batch) -> None:
        # Tasks with their own weights use running statistics, so a shared pass keeps those fresh.
        (rows,) = self.network.inputs(weights, batch, batch.support_index)
        self.network.body.shared(weights, rows.flatten(0, 1))

    def costs(self, packed: PackedTasks, own_weights: bool = False) -> tuple[int, int]:
        """Roughly how many values a batch holds for each row, and for each task."""
        network, copies = self.network, self.learner.copies
        width, n_classes = int(np.prod(packed.rows.shape[1:])), int(packed.n_classes.max())
        per_row = width * (8 if packed.rows.ndim > 2 else 1) + 2 * network.width
        per_task = n_classes * (network.width + 1)
        if network.body_adapts or own_weights:
            return copies * (per_row + n_classes), copies * (per_task + len(self.gaussian))
        return per_row + copies * n_classes, copies * per_task

    def relabel(self, packed: PackedTasks) -> PackedTasks:
        """Turn each task's label codes into outputs of the head."""
        if self.classes is None:
            return packed
        outputs = {name: place for place, name in enumerate(self.classes.tolist())}
        names = [name for labels in packed.labels for name in labels.tolist()]
        codes = np.array([outputs.get(name, UNKNOWN) for name in names], np.int32)
        codes = np.where(packed.codes < 0, UNKNOWN, codes[packed.label_slots()])
        return replace(packed, codes=codes, n_classes=np.full(len(packed), len(outputs)))

    @torch.no_grad()
    def advance(self, packed: PackedTasks, stage: Stage, weights: Weights | None) -> PackedTasks:
        """Send each row once through the frozen layers, and with ``weights`` through the body."""
        packed, body = packed.compact(), self.network.body
        n_rows, results = packed.rows.shape[0], []
        step = max(1, min(4096, _VALUES_PER_PASS // int(np.prod(packed.rows.shape[1:]))))
        step = min(step, 256) if stage == Stage.RAW and body.has_encoder else step
        for start in range(0, n_rows, step):
            index = np.arange(start, min(start + step, n_rows))
            values = rows_as_tensor(packed.rows, index, self.network.like.device)
            values = body.encode(values) if stage == Stage.RAW else values
            results.append((values if weights is None else body.shared(weights, values)).cpu())
        return replace(packed, rows=torch.cat(results).numpy())
