"""What meta-training minimises for each task. Certificates are computed afterwards, apart."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..nn.batch import PADDING, Batch, Support
from ..nn.body import Weights
from ..nn.learners.projected import ProjectedLearner
from ..nn.model import MetaModel

NOMINAL_DELTA = 0.05  # Training needs some delta; the certificate takes the user's.


@dataclass(frozen=True)
class Outcome:
    loss: Tensor  # (tasks,)
    measured: Tensor  # (tasks,): the loss in [0, 1] that the certificate will be about.
    support: Support


class TaskLoss:
    """The adapted weights' cross-entropy on the queries."""

    def __call__(self, model: MetaModel, weights: Weights, batch: Batch) -> Outcome:
        support, _, logits = model(weights, batch)
        return Outcome(*loss_and_error(logits, batch.query_labels), support)


class ScaledLoss(TaskLoss):
    """The scaled cross-entropy on support and queries together, as in the PAC-BUS theorem."""

    def __call__(self, model: MetaModel, weights: Weights, batch: Batch) -> Outcome:
        assert isinstance(model.learner, ProjectedLearner)
        support, adapted, logits = model(weights, batch)
        logits = torch.cat([model.network.logits(adapted.weights, support.inputs), logits], dim=1)
        entropy, _ = loss_and_error(logits, np.hstack([batch.support_labels, batch.query_labels]))
        loss = model.learner.scaled_loss(entropy)
        return Outcome(loss, loss.detach().clamp(0, 1), support)


@dataclass(frozen=True)
class MLAPLoss(TaskLoss):
    """A posterior's loss, plus its task's term in the bound of Amit and Meir (2018)."""

    kl_weight: float
    n_tasks: int
    on_queries: bool

    def __call__(self, model: MetaModel, weights: Weights, batch: Batch) -> Outcome:
        support, adapted, logits = model(weights, batch)
        loss, error = loss_and_error(logits, batch.query_labels)
        if not self.on_queries:
            loss = support.loss(model.network.logits(adapted.weights, support.inputs))
        nats = adapted.report["kl"] + (2 * self.n_tasks * support.sizes / NOMINAL_DELTA).log()
        complexity = (nats / (2 * (support.sizes - 1).clamp_min(1))).sqrt()
        return Outcome(loss + self.kl_weight * complexity, error, support)


def loss_and_error(logits: Tensor, labels: np.ndarray) -> tuple[Tensor, Tensor]:
    targets = torch.from_numpy(labels).to(logits.device)
    sizes = torch.from_numpy(np.maximum(1, (labels != PADDING).sum(1))).to(logits)
    # With classes last, a softmax over a few of them is several times slower.
    log_probabilities = logits.mT.contiguous().log_softmax(1)
    picked = log_probabilities.gather(1, targets.clamp_min(0).unsqueeze(1)).squeeze(1)
    with torch.no_grad():
        is_right = (log_probabilities.max(1).indices == targets).sum(1)
    return -(picked * (targets >= 0)).sum(1) / sizes, 1 - is_right / sizes


def square_root_term(kl: Tensor, n: int) -> Tensor:
    return ((kl + math.log(2 * math.sqrt(n) / NOMINAL_DELTA)) / (2 * n)).sqrt()
