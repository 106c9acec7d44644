"""The two phases of meta-training, as skorch criteria."""

import torch
from torch import Tensor, nn

from ..adaptation.model import MetaModel
from ..networks.batch import Batch
from ..networks.modules import MLP
from ..networks.network import HEAD
from ..networks.runtime import training_noise
from .losses import TaskLoss, square_root_term
from .stability import stability_penalty

_STABILITY_DRAWS = 3


def perceptron_decay(model: MetaModel, n_rows: int, same_classes: bool) -> Tensor | None:
    """Shrinks the built-in perceptron towards a linear model, the more the fewer rows there are."""
    module = model.network.body.module
    n_classes = model.network.n_outputs
    if not isinstance(module, MLP):
        return None
    if same_classes:  # Future tasks have these very classes, so learning them is no overfitting.
        strength = 0.7
    elif n_classes:
        strength = 20 / max(1, n_classes - 1)
    elif module.reads_embeddings and model.network.by_cosine:
        strength = 200  # What it adds to those from a few dozen classes is mostly noise.
    else:
        strength = 20 if module.is_wide else 5
    decay = torch.zeros_like(model.gaussian.prior_mean)
    for name, part in model.gaussian.named(decay).items():
        if name.startswith("module.layers.") and name.endswith(".weight"):
            part.fill_(strength)
        elif name == HEAD:
            part[..., len(module.log_gain) : -1] = strength
        elif name == "module.log_gain" and module.is_wide:
            part.fill_(200)
    # The scaled loss of the stability bound is about a tenth of the cross-entropy.
    return decay / n_rows * (0.1 if model.network.unit_inputs else 1)


class PriorObjective(nn.Module):
    """Trains the prior's mean. ``decay`` holds the weight of each coordinate's square."""

    phase = "prior"
    decay: Tensor | None

    def __init__(self, task_loss: TaskLoss, n_groups: int, decay: Tensor | None = None) -> None:
        super().__init__()
        self.task_loss, self.n_groups = task_loss, n_groups
        self.register_buffer("decay", decay, persistent=False)

    def trained(self, model: MetaModel) -> dict[str, nn.Parameter]:
        return {"prior_mean": model.gaussian.prior_mean}

    def draws(self, model: MetaModel, seed: int) -> Tensor:
        """Flat weights, of shape (draws, size)."""
        return model.gaussian.prior_mean.unsqueeze(0)

    def forward(self, model: MetaModel, draws: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each task's objective, and its measured loss."""
        outcome = self.task_loss(model, model.gaussian.named(draws), batch)
        return outcome.loss, outcome.measured

    def penalty(self, model: MetaModel) -> Tensor:
        if self.decay is None:
            return model.network.like
        return (self.decay * model.gaussian.prior_mean.square()).sum() / 2


class PosteriorObjective(PriorObjective):
    """Trains the posterior on the bound's tasks: their loss, the KL term and the stability term."""

    phase = "posterior"

    def __init__(
        self,
        task_loss: TaskLoss,
        n_groups: int,
        kl_weight: float,
        stability_weight: float = 0.0,
        published: bool = False,
    ) -> None:
        super().__init__(task_loss, n_groups)
        self.kl_weight, self.stability_weight = kl_weight, stability_weight
        self.published = published

    def trained(self, model: MetaModel) -> dict[str, nn.Parameter]:
        return {"shift": model.gaussian.shift, "log_scale": model.gaussian.log_scale}

    def draws(self, model: MetaModel, seed: int) -> Tensor:
        count = _STABILITY_DRAWS if self.stability_weight else 1
        return model.gaussian.draw(
            training_noise(seed, count, len(model.gaussian), like=model.network.like)
        )

    def forward(self, model: MetaModel, draws: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if not self.stability_weight:
            return super().forward(model, draws, batch)
        weights = [model.gaussian.named(draw) for draw in torch.unbind(draws)]
        outcome = self.task_loss(model, weights[0], batch)
        penalty = stability_penalty(model, weights, batch, outcome, self.published)
        return outcome.loss + self.stability_weight * penalty, outcome.measured

    def penalty(self, model: MetaModel) -> Tensor:
        return self.kl_weight * square_root_term(model.gaussian.kl(), max(1, self.n_groups))


class LinearKLObjective(PosteriorObjective):
    """Pays ``kl_weight`` for each nat, as MR-MAML does (Yin et al. 2020)."""

    def penalty(self, model: MetaModel) -> Tensor:
        return self.kl_weight * model.gaussian.kl()
