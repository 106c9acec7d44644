"""The learner of a model that has had no earlier tasks: a linear one on the columns as they are."""

from typing import Any

import numpy as np
import torch

from ..networks.batch import PADDING, Support
from ..networks.body import Weights
from ..networks.likelihoods import Categorical
from ..networks.network import HEAD, Network
from .base import Adapted, Learner
from .linear_heads import fit_linear

SCALES = "learner.scales"  # The factors that put the columns on one footing.


class LinearLearner(Learner):
    """Fits logistic or ridge regression to each support, on top of any shared head."""

    takes_stored_rows = True
    needs_float64 = False  # It solves on the CPU.

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        heads = network.shared_head(weights, support).cpu().double().numpy().copy()
        scales = np.zeros((len(heads), network.width))
        are_classes = isinstance(network.likelihood, Categorical)
        rows: Any
        for task, rows in enumerate(support.inputs):
            labels = support.labels[task][support.labels[task] != PADDING]
            n_outputs = network.n_outputs or labels.max() + 1
            targets = support.targets[task, : len(labels), :n_outputs].cpu().double().numpy()
            head, is_labelled = heads[task, :n_outputs], labels >= 0
            rows, targets = rows[is_labelled], targets[is_labelled]
            starts = rows @ head[:, :-1].T + head[:, -1] if head.any() else None
            if len(targets):
                fit = fit_linear(rows, targets, are_classes, starts)
                head += fit.head
                scales[task] = fit.scales
        found = {HEAD: heads, SCALES: scales}
        return Adapted(
            weights | {k: torch.from_numpy(v).to(network.like) for k, v in found.items()}
        )
