"""What meta-training minimises for each task. Certificates are computed afterwards, apart."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..adaptation.model import MetaModel
from ..learners.base import Adapted
from ..learners.projected import ProjectedLearner
from ..likelihoods import Likelihood, Outputs
from ..networks.batch import PADDING, Batch, Rows
from ..networks.body import Weights
from ..networks.support import Support, targets_of

NOMINAL_DELTA = 0.05  # Training needs some delta; the certificate takes the user's.


@dataclass(frozen=True)
class Outcome:
    loss: Tensor  # (tasks,)
    measured: Tensor  # (tasks,): a loss in [0, 1], like the one that will be certified.
    support: Support
    adapted: Adapted


class TaskLoss:
    """The likelihood's loss on the queries, after adapting."""

    def for_tasks(self, n_tasks: int) -> "TaskLoss":
        """This loss in a fit on so many tasks."""
        return self

    def __call__(self, model: MetaModel, weights: Weights, batch: Batch) -> Outcome:
        support, adapted, outputs = model(weights, batch)
        loss, error = loss_and_error(model.network.likelihood, outputs, batch.query)
        return Outcome(loss, error, support, adapted)


class ScaledLoss(TaskLoss):
    """The scaled cross-entropy on support and queries together, as in the PAC-BUS theorem."""

    def __call__(self, model: MetaModel, weights: Weights, batch: Batch) -> Outcome:
        assert isinstance(model.learner, ProjectedLearner)
        network = model.network
        support, adapted, outputs = model(weights, batch)
        on_support = support.loss(
            network.likelihood, network.outputs(adapted.weights, support.inputs)
        )
        on_queries, _ = loss_and_error(network.likelihood, outputs, batch.query)
        n_queries = torch.from_numpy((batch.query.labels != PADDING).sum(1)).to(on_queries)
        entropy = torch.lerp(on_support, on_queries, n_queries / (n_queries + support.sizes))
        loss = model.learner.scaled_loss(entropy)
        return Outcome(loss, loss.detach().clamp(0, 1), support, adapted)


@dataclass(frozen=True)
class MLAPLoss(TaskLoss):
    """A posterior's loss, plus its task's term in the bound of Amit and Meir (2018)."""

    kl_weight: float
    on_queries: bool
    n_tasks: int = 1

    def for_tasks(self, n_tasks: int) -> "MLAPLoss":
        return replace(self, n_tasks=n_tasks)

    def __call__(self, model: MetaModel, weights: Weights, batch: Batch) -> Outcome:
        outcome = super().__call__(model, weights, batch)
        network = model.network
        support = outcome.support
        loss = outcome.loss
        if not self.on_queries:
            outputs = model.learner.predict(network, outcome.adapted.weights, support.inputs)
            loss = support.loss(network.likelihood, outputs.values)
        confidence = (2 * self.n_tasks * support.sizes / NOMINAL_DELTA).log()
        nats = outcome.adapted.report["kl"] + confidence
        complexity = (nats / (2 * (support.sizes - 1).clamp_min(1))).sqrt()
        return replace(outcome, loss=loss + self.kl_weight * complexity)


def loss_and_error(likelihood: Likelihood, outputs: Outputs, rows: Rows) -> tuple[Tensor, Tensor]:
    """Each task's mean loss and mean error on these rows. Outputs may have more leading axes."""
    # With classes last, a softmax over a few of them is several times slower.
    values = outputs.values.mT.contiguous()
    variance = None if outputs.variance is None else outputs.variance.mT
    labels = torch.from_numpy(rows.labels).to(values.device)
    targets = targets_of(rows, labels, values.shape[-2], values).mT
    is_real = labels != PADDING
    sizes = is_real.sum(1).clamp_min(1)
    losses = likelihood.losses(values, targets, -2, variance) * (labels >= 0)
    errors = likelihood.errors(values.detach(), targets, -2) * is_real
    if rows.weights is not None:
        losses = losses * torch.from_numpy(rows.weights).to(losses)
    return losses.sum(-1) / sizes, errors.sum(-1) / sizes


def square_root_term(kl: Tensor, n: int) -> Tensor:
    return ((kl + math.log(2 * math.sqrt(n) / NOMINAL_DELTA)) / (2 * n)).sqrt()
