"""Everything that is meta-learned, with the rule that adapts it to a task."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..networks.batch import Batch, Stage, Support, rows_as_tensor
from ..networks.body import Weights
from ..networks.likelihoods import Outputs
from ..networks.memory import Memory
from ..networks.network import HEAD, GaussianWeights, Network
from ..networks.runtime import rows_per_pass_factor
from ..tasks.packed import PackedTasks
from ..tasks.targets import Target
from .base import Adapted, Learner

_SMALL_WORK = 2**27  # Multiplications, which take a core a few milliseconds.
_VALUES_PER_PASS = 2**18  # Of input. Small passes keep a network's activations in cache.


class MetaModel(nn.Module):
    """A network, the learner that adapts it, and a Gaussian over all weights that are trained."""

    signature: Tensor  # Of the fit that trains it, so that no other fit's checkpoint is loaded.

    def __init__(
        self, network: Network, learner: Learner, target: Target, feature_norm: float
    ) -> None:
        super().__init__()
        self.network = network
        self.learner = learner
        network.may_keep_sparse = learner.takes_sparse_features
        self.target = target
        initial = network.body.initial_weights()
        if network.n_outputs is not None and learner.has_linear_head:
            initial[HEAD] = torch.zeros(network.n_outputs, network.width + 1)
        initial |= learner.initial_weights(network, feature_norm)
        self.gaussian = GaussianWeights(initial, network.body.dtype, learner.shift_units)
        self.register_buffer("signature", torch.zeros((), dtype=torch.int64))

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        # Weights from another fit may have seen this fit's bound tasks.
        if int(self.signature) not in (0, int(state_dict.get("signature", 0))):
            raise ValueError(
                "This checkpoint is from a fit with other tasks, settings or random_state, and "
                "would void the certificate. Give each fit its own folder and a fixed random_state."
            )
        return super().load_state_dict(state_dict, *args, **kwargs)

    @property
    def has_per_task_labels(self) -> bool:
        """Whether each task has classes of its own, so that there is no shared head."""
        return self.network.n_outputs is None

    @property
    def takes_empty_support(self) -> bool:
        """Whether it predicts for a task that has no labelled row."""
        can_learn_from_none = self.learner.takes_empty_support or self.memory is not None
        return can_learn_from_none and not self.has_per_task_labels

    @property
    def memory(self) -> Memory | None:
        """The memory of earlier tasks, whether it is this model's own or its partner's."""
        network = self.network
        return network.memory if network.partner is None else network.partner.memory

    def forward(self, weights: Weights, batch: Batch) -> tuple[Support, Adapted, Outputs]:
        """Adapt to a batch's supports and give its queries' outputs, differentiably."""
        network = self.network
        if network.body_adapts and network.body.updates_norms:
            self._refresh_norms(weights, batch)
        inputs, queries = network.inputs(weights, batch, batch.support.index, batch.query.index)
        support = Support.of(batch, inputs, network.like)
        adapted = self.learner.adapt(network, weights, support, train=True)
        if queries.shape[1] == 0:
            return support, adapted, Outputs(support.targets[:, :0])
        outputs = self.learner.predict(network, adapted.weights, queries)
        return support, adapted, support.masked_outputs(outputs)

    @torch.no_grad()
    def _refresh_norms(self, weights: Weights, batch: Batch) -> None:
        # Tasks with their own weights use running statistics, so a shared pass keeps those fresh.
        (rows,) = self.network.inputs(weights, batch, batch.support.index)
        self.network.body.shared(weights, rows.flatten(0, 1))

    def is_small_work(self, row_shape: tuple[int, ...], n_rows: int) -> bool:
        """Return whether a pass over so many rows ends too soon for several threads to help."""
        body = self.network.body
        n_weights = len(self.gaussian) + sum(p.numel() for p in body.encoder.parameters())
        n_weights += sum(p.numel() for p in body.module.parameters() if not p.requires_grad)
        # Images and sequences use each weight many times.
        is_flat = len(row_shape) == 1 and not body.form.integers
        return is_flat and n_weights * n_rows < _SMALL_WORK

    def costs(self, packed: PackedTasks, own_weights: bool = False) -> tuple[int, int]:
        """Return roughly how many values a batch holds for each row, and for each task.

        ``own_weights`` says that each task starts from weights of its own.
        """
        network = self.network
        copies = self.learner.copies
        width = int(np.prod(packed.rows.shape[1:]))
        n_classes = int(packed.n_classes.max())
        per_row = width * (8 if packed.rows.ndim > 2 else 1) + 2 * network.width
        per_row += self.learner.values_per_row
        per_task = n_classes * (network.width + 1)
        if network.body_adapts or own_weights:
            return copies * (per_row + n_classes), copies * (per_task + len(self.gaussian))
        return per_row + copies * n_classes, copies * per_task

    @torch.no_grad()
    def advance(self, packed: PackedTasks, stage: Stage, weights: Weights | None) -> PackedTasks:
        """Send each row once through the frozen layers, and with ``weights`` through the body."""
        packed = packed.compact()
        body = self.network.body
        n_rows = packed.rows.shape[0]
        values_per_pass = _VALUES_PER_PASS * rows_per_pass_factor(self.network.like.device)
        step = max(1, min(4096, values_per_pass // int(np.prod(packed.rows.shape[1:]))))
        if stage == Stage.RAW and body.has_encoder:
            step = min(step, 256)

        results = []
        for start in range(0, n_rows, step):
            index = np.arange(start, min(start + step, n_rows))
            values = rows_as_tensor(packed.rows, index, self.network.like.device)
            values = body.encode(values) if stage == Stage.RAW else values
            results.append(values if weights is None else body.shared(weights, values))
        return replace(packed, rows=torch.cat(results).cpu().numpy())
