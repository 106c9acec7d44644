"""Training the ensemble of ``base_learner="bayes"``: its schedule, its objective and its net."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from torch import Tensor

from .._sharing import cached_property
from ..learners.bayes import LONGEST_TRAINED, PREFIX, BayesLearner
from ..learners.function_prior import SCALE_SPEED
from ..learners.model import MetaModel
from ..networks.batch import Batch, Support, cut_batches
from ..networks.memory import N_FOLDS
from ..networks.runtime import derive_seed
from ..tasks.packed import longest_supports, recut
from .callbacks import Progress
from .net import MetaNet, Schedule, Step
from .objectives import PriorObjective, TaskLoss, loss_and_error

STEPS_PER_EPOCH = 25
_VALIDATION_STEPS = 2
_VALIDATION_TASKS = 96
_LONG_EVERY = 5  # One step in so many has supports that are longer than usual.


@dataclass(frozen=True, eq=False, kw_only=True)
class FoldedSchedule(Schedule):
    """The steps that train an ensemble: tasks from every fold, each cut anew.

    The task at position ``i`` of a step comes from the fold ``i % len(folds)``.
    """

    folds: list[np.ndarray]  # Each fold's tasks, as indices into `positions`.
    varies_support: bool  # Whether supports are cut to random sizes.
    empty_share: float  # The share of the tasks whose supports are emptied.
    is_validation: bool = False

    def __len__(self) -> int:
        return _VALIDATION_STEPS if self.is_validation else STEPS_PER_EPOCH

    def steps(self, epoch: int, n_epochs: int) -> Iterator[Step]:
        if self.is_validation:
            return iter(self._validation_steps)
        rng = np.random.default_rng(derive_seed(self.seed, epoch))
        chosen = self._draw(self.batch_size, rng)
        return (self._step(tasks, i % _LONG_EVERY == 0, rng) for i, tasks in enumerate(chosen))

    @cached_property
    def _validation_steps(self) -> list[Step]:
        rng = np.random.default_rng(derive_seed(self.seed))
        return [self._step(tasks, False, rng) for tasks in self._draw(_VALIDATION_TASKS, rng)]

    def _draw(self, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        """Draw (steps, tasks). Each fold deals its tasks as evenly as their weights allow."""
        per_fold = math.ceil(batch_size / len(self.folds))
        count = per_fold * len(self)
        dealt = []
        for fold in map(rng.permutation, self.folds):
            ends = np.cumsum(self.weights[fold])
            points = (rng.permutation(count) + rng.random()) / count * ends[-1]
            dealt.append(fold[ends.searchsorted(points)])
        return np.stack(dealt, axis=1).reshape(len(self), -1)

    def _step(self, tasks: np.ndarray, is_long: bool, rng: np.random.Generator) -> Step:
        """Choose each task's support size, and cut the tasks anew."""
        packed = self.encoded.take_to_train(self.positions[tasks])
        sizes = packed.n_support
        if self.varies_support and is_long:
            stretched = (sizes * LONGEST_TRAINED ** rng.random(len(sizes))).astype(int)
            sizes = np.maximum(sizes, np.minimum(stretched, longest_supports(packed) - 1))
        elif self.varies_support:
            sizes = np.where(rng.random(len(sizes)) < 0.5, sizes, rng.integers(sizes + 1))
        if self.empty_share:
            sizes = np.where(rng.random(len(sizes)) < self.empty_share, 0, sizes)
        return Step(
            recut(packed, sizes, self.max_queries, rng),
            self.encoded.stage,
            weights=np.ones(len(tasks)),
            seed=int(rng.integers(2**62)),
            progress=0.0,  # The running average of the weights stands in for a falling rate.
            processes=self.processes,
            max_queries=None,
        )


def deal_folds(groups: np.ndarray, n_folds: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the indices of each fold's tasks. If groups are too few, some are in several."""
    numbers = np.unique(groups, return_inverse=True)[1]
    n_groups = numbers.max() + 1
    folds = rng.permutation(n_groups)[numbers] % n_folds
    return [np.flatnonzero(folds == fold % n_groups) for fold in range(n_folds)]


_AVERAGING = 0.1  # How far each step moves the running average of the weights.
_PATIENCE = 5  # A member stops after so many epochs without improving.
_DECAY = 0.1  # A layer's weight decay is this much for each of its inputs.
_POOLING = 0.5  # One fold's loss is noisy, so a member also heeds the others'.
_REFIT_RATE = 0.12
_SCALES = f"{PREFIX}scales"
# On classes that are easy to tell apart, scales would grow until single precision fails.
_LARGEST_SCALE = 100.0


class EnsembleObjective(PriorObjective):
    """The objective of an ensemble, whose member ``i`` learns from every fold but the ``i``-th.

    It also keeps the state of early stopping, in buffers, so that checkpoints hold it.
    """

    owners: Tensor  # The member that each coordinate belongs to.
    ceilings: Tensor  # The most that each coordinate may be.
    average: Tensor  # The running average of the flat weights.
    best: Tensor  # That average, with each member's coordinates as they were at its best epoch.
    best_losses: Tensor  # (members,)
    misses: Tensor  # (members,): the epochs since each one last improved.

    def __init__(self, model: MetaModel, n_groups: int, n_rows: int) -> None:
        learner = model.learner
        assert isinstance(learner, BayesLearner)
        gaussian = model.gaussian
        start = gaussian.prior_mean.detach()
        decay = torch.zeros_like(start)
        owners = torch.zeros_like(start, dtype=torch.int64)
        members = torch.arange(learner.n_members, device=start.device).view(-1, 1, 1)
        for name in gaussian.shapes:
            if name.startswith(PREFIX):
                gaussian.named(owners)[name].copy_(members)
            if name.startswith(PREFIX) and name.endswith(".weight"):
                fan_in = gaussian.shapes[name][1]
                gaussian.named(decay)[name].fill_(max(1.0, _DECAY * fan_in) / n_rows)
        super().__init__(TaskLoss(), n_groups, decay / learner.n_members)
        self.least_gain = learner.least_gain
        ceilings = torch.full_like(start, math.inf)
        gaussian.named(ceilings)[_SCALES].fill_(math.log(_LARGEST_SCALE) / SCALE_SPEED)
        self.register_buffer("ceilings", ceilings, persistent=False)
        self.register_buffer("owners", owners, persistent=False)
        self.register_buffer("average", start.clone())
        self.register_buffer("best", start.clone())
        self.register_buffer("best_losses", start.new_full((learner.n_members,), math.inf))
        self.register_buffer("misses", owners.new_zeros(learner.n_members))

    def forward(self, model: MetaModel, draws: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        losses, errors = _member_losses_and_errors(model, draws, batch)
        weights = (1 - self.is_held_out(batch, losses)) * N_FOLDS / (N_FOLDS - 1)
        return (losses * weights).mean(0), errors.mean(0)

    def is_held_out(self, batch: Batch, like: Tensor) -> Tensor:
        """Return (members, tasks): 1 where the task is in the member's own fold, and else 0."""
        folds = batch.tasks % N_FOLDS
        return torch.from_numpy(folds == np.arange(len(self.misses))[:, None]).to(like)

    def keep_improved(self, losses: Tensor) -> None:
        """Keep the average weights of the members that have improved and have not yet stopped."""
        losses = torch.lerp(losses, losses.mean(), _POOLING)
        is_better = (losses < self.best_losses) & (self.misses < _PATIENCE)
        has_gained = is_better & (losses < self.best_losses - self.least_gain)
        self.best = torch.where(is_better[self.owners], self.average, self.best)
        self.best_losses = torch.where(is_better, losses, self.best_losses)
        self.misses = torch.where(has_gained, 0, self.misses + 1)


def _member_losses_and_errors(
    model: MetaModel, draws: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    """Return the loss and the error, each of shape (members, tasks)."""
    network = model.network
    learner = model.learner
    assert isinstance(learner, BayesLearner)
    weights = model.gaussian.named(draws)
    inputs, queries = network.inputs(weights, batch, batch.support.index, batch.query.index)
    support = Support.of(batch, inputs, network.like)
    outputs = learner.train_members(network, weights, support, queries)
    return loss_and_error(network.likelihood, outputs, batch.query)


class EnsembleNet(MetaNet):
    """A net that ends with each member's running average of weights, as at its best epoch."""

    _validation_losses: tuple[Tensor, ...] = ()  # The members', from each of this epoch's steps.

    def get_default_callbacks(self) -> list[tuple[str, Any]]:
        callbacks = super().get_default_callbacks()
        return (
            callbacks
            if self.verbose
            else [*callbacks, ("progress", Progress(only_in_long_fits=True))]
        )

    def fit_loop(self, X: Any, y: None = None, epochs: int = 0, **fit_params: Any) -> NeuralNet:
        """Run epochs until there are none left, or every member has stopped."""
        for _ in range(epochs):
            if not (self.history and self.history[-1].get("is_finished")):
                super().fit_loop(X, y, epochs=1, **fit_params)
        return self

    def partial_fit(self, X: Any, y: None = None, classes: None = None, **_: Any) -> "MetaNet":
        """Train, take each member's best weights, and then refit the scales."""
        super().partial_fit(X)
        with torch.no_grad():
            self.module_.gaussian.prior_mean.copy_(self.criterion_.best)
        if self.history:
            self._refit_scales(X)
        return self

    def _refit_scales(self, schedule: Schedule) -> None:
        """Stretch each kind of scale to suit the folds that the members did not learn from.

        Training has sized them for its own residuals, and may stop before they have settled.
        """
        model = self.module_
        start = model.gaussian.prior_mean.detach()
        sizes = model.learner.scale_sizes(model.network).values()
        kinds = torch.block_diag(*(start.new_ones(size) for size in sizes)) / SCALE_SPEED
        # Each row of `directions` is the change of the flat weights that stretches one kind.
        directions = start.new_zeros(len(kinds), len(start))
        model.gaussian.named(directions)[_SCALES].copy_(kinds[:, None, None])
        stretches = start.new_zeros(1, len(kinds), requires_grad=True)
        optimizer = torch.optim.Adam([stretches], betas=(0.7, 0.99))

        def stretched() -> Tensor:
            return (start + stretches @ directions).minimum(self.criterion_.ceilings)

        n_steps = min(len(schedule), 5 * len(self.history))  # A brief fit stays brief.
        steps = islice(schedule.steps(self.max_epochs, self.max_epochs), n_steps)
        for number, step in enumerate(steps):
            optimizer.param_groups[0]["lr"] = _REFIT_RATE * (1 - number / n_steps)
            optimizer.zero_grad()
            loss = self._held_out_losses(stretched(), step).mean()
            (loss + 0.002 * stretches.square().sum()).backward()
            optimizer.step()
        start.copy_(stretched().detach()[0])

    def train_step(self, batch: Step, **fit_params: Any) -> dict[str, Any]:
        step = super().train_step(batch, **fit_params)
        weights = self.module_.gaussian.prior_mean.detach().clamp_(max=self.criterion_.ceilings)
        self.criterion_.average.lerp_(weights, _AVERAGING)
        return step

    @torch.no_grad()
    def validation_step(self, batch: Step, **_: Any) -> dict[str, Any]:
        losses = self._held_out_losses(self.criterion_.average.unsqueeze(0), batch)
        self._validation_losses += (losses,)
        return {"loss": losses.mean()}

    def _held_out_losses(self, weights: Tensor, step: Step) -> Tensor:
        """Return each member's loss on the step's tasks from its own fold."""
        model = self.module_
        objective = self.criterion_
        totals = torch.zeros_like(objective.best_losses)
        costs = model.costs(step.packed)
        for batch in cut_batches(step.packed, step.stage, costs, model.has_per_task_labels):
            losses, _ = _member_losses_and_errors(model, weights, batch)
            totals = totals + (losses * objective.is_held_out(batch, losses)).sum(1)
        return totals * N_FOLDS / len(step)

    def _summary(self) -> dict[str, Tensor]:
        objective = self.criterion_
        objective.keep_improved(torch.stack(self._validation_losses).mean(0))
        self._validation_losses = ()
        return super()._summary() | {"is_finished": (objective.misses >= _PATIENCE).all()}
