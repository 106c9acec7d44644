"""The skorch net, and the prior's objective, that suit a model."""

from torch import Tensor

from ..adaptation.model import MetaModel
from ..learners.bayes import BayesLearner
from ..training.callbacks import for_phase
from ..training.ensemble import EnsembleNet, EnsembleObjective
from ..training.losses import TaskLoss
from ..training.net import MetaNet
from ..training.objectives import PriorObjective
from .plan import TrainingPlan


def prior_objective(
    task_loss: TaskLoss, model: MetaModel, n_samples: int, n_rows: int, decay: Tensor | None = None
) -> PriorObjective:
    if isinstance(model.learner, BayesLearner):
        return EnsembleObjective(model, n_samples, n_rows)
    return PriorObjective(task_loss, n_samples, decay)


def make_net(
    training: TrainingPlan,
    model: MetaModel,
    objective: PriorObjective,
    n_epochs: int,
    is_first: bool = True,
) -> MetaNet:
    """Of several processes, only the first shows progress and writes files."""
    options = {f"optimizer__{key}": value for key, value in training.optimizer_params.items()}
    kind = EnsembleNet if isinstance(objective, EnsembleObjective) else MetaNet
    return kind(
        model,
        objective,
        optimizer=training.optimizer,
        lr=training.lr,
        max_epochs=n_epochs,
        batch_size=training.batch_size,
        train_split=None,
        callbacks=for_phase(training.callbacks, objective.phase, writes_files=is_first),
        verbose=training.verbose if is_first else 0,
        device=str(model.network.like.device),
        **options,
    ).initialize()
