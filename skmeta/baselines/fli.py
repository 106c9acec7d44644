"""Follow the last iterate."""

from dataclasses import dataclass, replace

import torch

from ..adaptation.model import MetaModel
from ..estimators.params import fixed
from ..fitting.plan import Plan
from ..networks.batch import Batch
from ..networks.body import Weights
from ..training.objectives import TaskLoss, TaskLossResult, loss_and_error
from .maml import MAMLClassifier


class _DistanceToLastIterate(TaskLoss):
    def __call__(self, model: MetaModel, weights: Weights, batch: Batch) -> TaskLossResult:
        with torch.no_grad():
            support, adapted, outputs = model(weights, batch)
        squares = [
            (start - adapted.weights[name].detach()).flatten(1).square().sum(1)
            for name, start in weights.items()
        ]
        distance = sum(squares, torch.zeros_like(support.sizes)) / 2
        _, error = loss_and_error(model.network.likelihood, outputs, batch.query)
        return TaskLossResult(distance, error, support, adapted)


@dataclass(eq=False, repr=False, kw_only=True)
class FLIBatchClassifier(MAMLClassifier):
    """Move the start towards where descent on each support ends (Khodak et al. 2019).

    Like Reptile, it never differentiates through adaptation, and does not learn from queries. The
    whole network adapts; the parameters are otherwise those of `MAMLClassifier`.
    """

    adapt_params: str | list[str] = fixed("all")
    first_order: bool = fixed(True)

    def _plan(self) -> Plan:
        return replace(super()._plan(), task_loss=_DistanceToLastIterate())
