"""What a base learner sees of a batch."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..likelihoods import Likelihood, Outputs
from .batch import PADDING, Batch, Rows

_MASKED_LOGIT = -1e30


def targets_of(rows: Rows, labels: Tensor, n_outputs: int, like: Tensor) -> Tensor:
    """(tasks, rows, outputs): one-hot or a number, and zero for padding and unknown labels.

    ``labels`` are those of the rows, on the device, so that they travel there only once.
    """
    if rows.numbers is not None:
        return torch.from_numpy(rows.numbers[..., None]).to(like)
    return (labels[..., None] == torch.arange(n_outputs, device=like.device)).to(like)


@dataclass(frozen=True, eq=False)
class Support:
    inputs: Tensor  # (tasks, rows, ...): features, or encoded rows if the body adapts.
    targets: Tensor  # (tasks, rows, outputs)
    class_mask: Tensor | None  # (tasks, 1, outputs): added to logits, to hide padded classes.
    seeds: np.ndarray
    labels: np.ndarray
    is_labelled: Tensor  # (tasks, rows, 1): 1 where there is a target.
    row_weights: Tensor  # (tasks, rows, 1): 1 / size where there is a target.
    sizes: Tensor  # (tasks,)
    sample_weights: Tensor | None = None  # (tasks, rows, 1): the user's.

    @classmethod
    def of(cls, batch: Batch, inputs: Tensor, like: Tensor) -> "Support":
        n_outputs = int(batch.n_classes.max())
        is_padded = np.arange(n_outputs) >= batch.n_classes[:, None, None]
        mask = torch.from_numpy(is_padded).to(like) * _MASKED_LOGIT if is_padded.any() else None
        labels = torch.from_numpy(batch.support.labels).to(like.device)
        targets = targets_of(batch.support, labels, n_outputs, like)
        counts = _count_rows(labels, like)
        given = batch.support.weights
        weights = None if given is None else torch.from_numpy(given[..., None]).to(like)
        return cls(inputs, targets, mask, batch.seeds, batch.support.labels, *counts, weights)

    def only(self, kept: np.ndarray) -> "Support":
        """The same tasks with all other rows turned into padding."""
        labels = np.where(kept, self.labels, PADDING)
        on_device = torch.from_numpy(labels).to(self.targets.device)
        is_labelled, row_weights, sizes = _count_rows(on_device, self.targets)
        return replace(
            self,
            targets=self.targets * is_labelled,
            labels=labels,
            is_labelled=is_labelled,
            row_weights=row_weights,
            sizes=sizes,
        )

    def detached(self) -> "Support":
        return replace(self, inputs=self.inputs.detach())

    def masked(self, logits: Tensor) -> Tensor:
        return logits if self.class_mask is None else logits + self.class_mask

    def masked_outputs(self, outputs: Outputs) -> Outputs:
        return replace(outputs, values=self.masked(outputs.values))

    def mean(self, values: Tensor) -> Tensor:
        """The mean over each task's labelled rows, keeping that axis."""
        total = self.row_weights.sum(1, keepdim=True).clamp_min(1e-12)
        return (values * self.row_weights).sum(1, keepdim=True) / total

    def loss(self, likelihood: Likelihood, outputs: Tensor) -> Tensor:
        """Each task's mean loss."""
        losses = likelihood.losses(self.masked(outputs).mT.contiguous(), self.targets.mT, dim=1)
        return (losses * self.row_weights.squeeze(2)).sum(1)


def _count_rows(labels: Tensor, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    is_labelled = (labels[..., None] >= 0).to(like)
    sizes = (labels != PADDING).sum(1).to(like)
    return is_labelled, is_labelled / sizes.clamp_min(1)[:, None, None], sizes
