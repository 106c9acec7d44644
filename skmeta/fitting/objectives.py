"""What meta-training minimises: each task's loss, and the objective of each phase.

The objectives are skorch criteria. Certificates are computed afterwards, apart from all this.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from ..learners.base import Adapted
from ..learners.model import MetaModel
from ..learners.projected import ProjectedLearner
from ..networks.batch import PADDING, Batch, PaddedRows, Support, targets_of
from ..networks.body import PREFIX, Weights
from ..networks.likelihoods import Likelihood, Outputs
from ..networks.modules import MLP
from ..networks.network import HEAD
from ..networks.runtime import training_noise

NOMINAL_DELTA = 0.05  # Training needs some delta; the certificate takes the user's.
_STABILITY_DRAWS = 3  # The stability penalty takes the largest constants over so many draws.


@dataclass(frozen=True)
class TaskLossResult:
    """A batch's losses, with the supports and the adapted weights that gave them."""

    loss: Tensor  # (tasks,)
    measured: Tensor  # (tasks,): a loss in [0, 1], like the one that will be certified.
    support: Support
    adapted: Adapted


class TaskLoss:
    """A task's loss in meta-training: the likelihood's loss on the queries, after adapting."""

    def for_tasks(self, n_tasks: int) -> "TaskLoss":
        """Return this loss as it is in a fit on so many tasks."""
        return self

    def __call__(self, model: MetaModel, weights: Weights, batch: Batch) -> TaskLossResult:
        support, adapted, outputs = model(weights, batch)
        loss, error = loss_and_error(model.network.likelihood, outputs, batch.query)
        return TaskLossResult(loss, error, support, adapted)


class ScaledLoss(TaskLoss):
    """The scaled cross-entropy on support and queries together, as in the PAC-BUS theorem."""

    def __call__(self, model: MetaModel, weights: Weights, batch: Batch) -> TaskLossResult:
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
        return TaskLossResult(loss, loss.detach().clamp(0, 1), support, adapted)


@dataclass(frozen=True)
class MLAPLoss(TaskLoss):
    """A posterior's loss, plus its task's term in the bound of Amit and Meir (2018)."""

    kl_weight: float
    on_queries: bool
    n_tasks: int = 1

    def for_tasks(self, n_tasks: int) -> "MLAPLoss":
        return replace(self, n_tasks=n_tasks)

    def __call__(self, model: MetaModel, weights: Weights, batch: Batch) -> TaskLossResult:
        result = super().__call__(model, weights, batch)
        network = model.network
        support = result.support
        loss = result.loss
        if not self.on_queries:
            outputs = model.learner.predict(network, result.adapted.weights, support.inputs)
            loss = support.loss(network.likelihood, outputs.values)
        confidence = (2 * self.n_tasks * support.sizes / NOMINAL_DELTA).log()
        nats = result.adapted.report["kl"] + confidence
        complexity = (nats / (2 * (support.sizes - 1).clamp_min(1))).sqrt()
        return replace(result, loss=loss + self.kl_weight * complexity)


def loss_and_error(
    likelihood: Likelihood, outputs: Outputs, rows: PaddedRows
) -> tuple[Tensor, Tensor]:
    """Return each task's mean loss and mean error. The outputs may have more leading axes."""
    # With classes last, a softmax over a few of them is several times slower.
    values = outputs.values.mT.contiguous()
    variance = None if outputs.variance is None else outputs.variance.mT
    labels = torch.as_tensor(rows.labels).to(values.device)
    targets = targets_of(rows, labels, values.shape[-2], values).mT
    is_real = labels != PADDING
    sizes = is_real.sum(1).clamp_min(1)
    losses = likelihood.losses(values, targets, -2, variance) * (labels >= 0)
    errors = likelihood.errors(values.detach(), targets, -2) * is_real
    if rows.weights is not None:
        losses = losses * torch.as_tensor(rows.weights).to(losses)
    return losses.sum(-1) / sizes, errors.sum(-1) / sizes


def square_root_term(kl: Tensor, n: int) -> Tensor:
    """Return the PAC-Bayes bound's square-root term for this KL and ``n`` samples."""
    return ((kl + math.log(2 * math.sqrt(n) / NOMINAL_DELTA)) / (2 * n)).sqrt()


def perceptron_decay(
    model: MetaModel, n_rows: int, same_classes: bool, is_one_task: bool = False
) -> Tensor | None:
    """Return each weight's decay, or None if the module is not the built-in perceptron.

    The decay shrinks it towards a linear model, the more the fewer rows there are.
    """
    module = model.network.body.module
    n_classes = model.network.n_outputs
    if not isinstance(module, MLP):
        return None
    if same_classes:  # Future tasks have these very classes, so learning them is no overfitting.
        strength = 0.7
    elif n_classes:  # The rows of one task are all independent, and so each teaches more.
        strength = min(20 / max(1, n_classes - 1), 3 if is_one_task else math.inf)
    elif module.reads_embeddings and model.network.by_cosine:
        strength = 200  # What a few dozen classes can add to embeddings is mostly noise.
    else:
        strength = 20 if module.is_wide else 5
    decay = torch.zeros_like(model.gaussian.prior_mean)
    for name, decay_of_weight in model.gaussian.named(decay).items():
        if name.startswith("module.layers.") and name.endswith(".weight"):
            decay_of_weight.fill_(strength)
        elif name == HEAD:
            decay_of_weight[..., len(module.log_gain) : -1] = strength
        elif name == "module.log_gain" and module.is_wide:
            decay_of_weight.fill_(200)
    # The scaled loss of the stability bound is about a tenth of the cross-entropy.
    return decay / n_rows * (0.1 if model.network.unit_inputs else 1)


class PriorObjective(nn.Module):
    """The objective that trains the prior's mean. ``decay`` weighs each coordinate's square."""

    phase = "prior"
    decay: Tensor | None

    def __init__(self, task_loss: TaskLoss, n_groups: int, decay: Tensor | None = None) -> None:
        super().__init__()
        self.task_loss = task_loss
        self.n_groups = n_groups
        self.register_buffer("decay", decay, persistent=False)

    def trained(self, model: MetaModel) -> dict[str, nn.Parameter]:
        """Return the parameters that this phase's optimizer moves."""
        return {"prior_mean": model.gaussian.prior_mean}

    def draws(self, model: MetaModel, seed: int) -> Tensor:
        """Return the flat weights (draws, size) under which one step's tasks are run."""
        return model.gaussian.prior_mean.unsqueeze(0)

    def forward(self, model: MetaModel, draws: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each task's objective, and its measured loss."""
        result = self.task_loss(model, model.gaussian.named(draws), batch)
        return result.loss, result.measured

    def penalty(self, model: MetaModel) -> Tensor:
        """Return the part of the objective that depends on no task."""
        if self.decay is None:
            return model.network.like
        return (self.decay * model.gaussian.prior_mean.square()).sum() / 2


class PosteriorObjective(PriorObjective):
    """The objective that trains the posterior: the tasks' loss, a KL term and a stability term."""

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
        self.kl_weight = kl_weight
        self.stability_weight = stability_weight
        self.published = published  # Whether the stability term is that of the PAC-BUS paper.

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
        result = self.task_loss(model, weights[0], batch)
        penalty = stability_penalty(model, weights, batch, result, self.published)
        return result.loss + self.stability_weight * penalty, result.measured

    def penalty(self, model: MetaModel) -> Tensor:
        return self.kl_weight * square_root_term(model.gaussian.kl(), max(1, self.n_groups))


class LinearKLObjective(PosteriorObjective):
    """An objective that pays ``kl_weight`` for each nat, as MR-MAML does (Yin et al. 2020)."""

    def penalty(self, model: MetaModel) -> Tensor:
        return self.kl_weight * model.gaussian.kl()


def stability_penalty(
    model: MetaModel, draws: list[Weights], batch: Batch, result: TaskLossResult, published: bool
) -> Tensor:
    """Return, for each task, a penalty on how much one support row can sway its weights.

    This is a heuristic, not a bound. Its constants are the largest over the draws, and
    ``result`` was computed under the first draw.
    """
    network = model.network
    support = result.support
    head_inputs = network.head_inputs(network.features(draws[0], support.inputs))
    length = model.learner.step_length(draws[0], head_inputs, support)
    if length is None:
        return _measured_sway(model, draws[0], result).log1p()
    length = length.flatten()
    if published:
        lipschitz, smoothness = _largest_layer_constants(draws, network.like)
        step = length / (model.learner.inner_steps or 1)
        return published_penalty(lipschitz, smoothness, step, support.sizes)
    if network.body_adapts:
        lipschitz, _ = _largest_layer_constants(draws, network.like)
    else:
        others = [network.inputs(weights, batch, batch.support.index)[0] for weights in draws[1:]]
        inputs = torch.stack([head_inputs, *map(network.head_inputs, others)])
        lipschitz = math.sqrt(2) * (inputs.norm(dim=3) * support.is_labelled[..., 0]).amax((0, 2))
    return (2 * lipschitz**2 * length / support.sizes).log1p()


def _measured_sway(model: MetaModel, weights: Weights, result: TaskLossResult) -> Tensor:
    """Return how far the outputs on the support move when its first row is left out."""
    network = model.network
    learner = model.learner
    support = result.support
    kept = np.ones(support.labels.shape, bool)
    kept[:, 0] = (support.labels >= 0).sum(1) < 2  # Not every learner takes an empty support.
    without = learner.adapt(network, weights, support.only(kept), train=True)
    before = learner.predict(network, result.adapted.weights, support.inputs).values
    after = learner.predict(network, without.weights, support.inputs).values
    moves = (before - after) * (support.masked(torch.zeros_like(before)) == 0)
    return (support.mean(moves.square().sum(2, keepdim=True)).flatten() + 1e-12).sqrt()


def published_penalty(lipschitz: Tensor, smoothness: Tensor, step: Tensor, m: Tensor) -> Tensor:
    """Return the stability of one step of non-convex SGD on ``m`` rows.

    This is the penalty of PAC-BUS(H) in Farid and Majumdar (2021).
    """
    a = (smoothness * step).clamp_min(1e-6)
    base = (2 * lipschitz**2 * step).clamp_min(1e-12)
    return (1 + 1 / a) / (m - 1).clamp_min(1) * base ** (1 / (a + 1))


def _largest_layer_constants(draws: list[Weights], like: Tensor) -> Tensor:
    return torch.stack([_layer_constants(weights, like) for weights in draws]).amax(0)


def _layer_constants(weights: Weights, like: Tensor) -> Tensor:
    """Estimate the network's Lipschitz and smoothness constants from its layers' norms.

    The first is the product of the norms. The second is that times the sum of partial products.
    """
    norms = []
    for name, value in weights.items():
        if name == HEAD:
            norms.append(layer_norm(value[0, :, :-1]))
        elif name.startswith(PREFIX) and value.ndim > 2:
            norms.append(layer_norm(value[0]))
    products = torch.stack([torch.ones_like(like), *norms]).cumprod(0)
    partial_products = products[1:] if norms else products
    return torch.stack([products[-1], products[-1] * partial_products.sum()])


def layer_norm(weight: Tensor) -> Tensor:
    """Return the spectral norm of a dense layer, or an upper bound on that of a convolution."""
    # A convolution applies the flattened kernel to patches, and a pixel lies in at most as many
    # patches as the kernel has places.
    return torch.linalg.matrix_norm(weight.flatten(1), ord=2) * math.sqrt(weight[0, 0].numel())
