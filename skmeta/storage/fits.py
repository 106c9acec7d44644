"""Building a `Fitted` again from a `StoredFit`, given its plan and its module."""

from typing import Any

from skorch.history import History
from torch import nn

from ..fitting.building import assemble
from ..fitting.fitted import Fitted
from ..fitting.net import MetaNet
from ..fitting.phases import trainer_of
from ..fitting.plan import Plan
from ..learners.model import MetaModel
from ..learners.predictor import Predictor
from ..networks.body import PREFIX, Body
from .legacy import StagedPredictor
from .stand_ins import StoredFit, as_tensors


class WrongModelError(ValueError):
    """The stored data are fine, but the code that was given for them is another, or is missing."""


def mark_trainable(module: nn.Module, stored: StoredFit) -> None:
    """Freeze the module's parameters as they were frozen in the fit."""
    for name, parameter in module.named_parameters():
        parameter.requires_grad = PREFIX + name in stored.trainable


def restore_fitted(
    stored: StoredFit, plan: Plan, module: nn.Module, body: Body, width: int
) -> Fitted:
    """Put a fit together. ``body`` runs ``module``, whose weights are replaced by the stored."""
    model = assemble(plan, stored.blueprint, body, width)
    try:
        model.load_state_dict(as_tensors(stored.state))
    except RuntimeError as error:
        raise WrongModelError(
            f"The module or learner is not the one that the model was fitted with. {error}"
        ) from None
    nets = {phase: _net(plan, model, phase, epochs) for phase, epochs in stored.histories.items()}
    predictor = _predictor(model, stored)
    return Fitted(
        plan,
        stored.blueprint,
        module,
        predictor,
        stored.measured,
        stored.seen,
        nets,
        stored.choices,
    )


def _predictor(model: MetaModel, stored: StoredFit) -> Predictor:
    weights, shares = stored.weights, tuple(stored.stage_shares)
    if weights is not None and weights.shape[:-1] != ((len(shares),) if shares else ()):
        raise ValueError("the stages do not match their weights")
    if weights is None or not shares:
        return Predictor(model, weights, stored.seed)
    return StagedPredictor(model, None, stored.seed, stage_weights=weights, shares=shares)


def _net(plan: Plan, model: MetaModel, phase: str, epochs: list[Any]) -> MetaNet:
    """Return the skorch net of one phase, for its history. It is not trained again."""
    trainer = trainer_of(model)
    objective = trainer.prior_objective(plan.task_loss, model)
    if phase == "posterior":
        objective = plan.posterior.objective(plan.task_loss, 1, 0.0)
    net = trainer.make_net(plan.training, model, objective, len(epochs))
    net.history = History([{"batches": []} | epoch for epoch in epochs])
    return net
