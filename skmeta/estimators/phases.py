"""Training a built model: first its prior, then its posterior."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import joblib
import numpy as np

from ..nn.feed import Feed
from ..nn.model import MetaModel
from ..nn.network import HEAD
from ..nn.runtime import Stream, derive_seed
from ..tasks.splitting import reserve_groups
from ..training.callbacks import for_phase, needs_validation
from ..training.distributed import Team
from ..training.net import MetaNet, Schedule
from ..training.objectives import PriorObjective, perceptron_decay
from .training_set import TrainingSet

if TYPE_CHECKING:
    from .base import BaseMetaClassifier

_POSTERIOR_SAMPLES = 1000  # Below this, PAC-Bayes costs a trained prior more than it wins.
_VALIDATION_SHARE = 0.2
# For max_epochs="auto": the optimizer steps to aim for, and the most epochs.
_BUDGETS = {"prior": (1200, 100), "posterior": (400, 20)}
_MAY_CHANGE_ON_RESUMING = ("callbacks", "device", "verbose", "n_jobs", "distributed", "max_epochs")


@dataclass(frozen=True)
class Phases:
    recipe: "BaseMetaClassifier"
    model: MetaModel
    feed: Feed
    data: TrainingSet
    seed: int
    team: Team

    def train(self, n_samples: int) -> dict[str, MetaNet]:
        """The net of each phase that ran. ``n_samples`` is the size of the bound's sample."""
        recipe, data, has_prior = self.recipe, self.data, len(self.data.prior) > 0
        self.model.signature.fill_(self._signature())
        task_loss, decay = recipe._task_loss(len(data.census.groups)), None
        if recipe.module is None and has_prior:
            decay = perceptron_decay(self.model, data.n_prior_rows(), data.has_same_classes())
        prior = PriorObjective(task_loss, n_samples, decay)
        nets = {"prior": self._run(prior, data.prior, Stream.PRIOR)}
        self._set_prior_width(has_prior)

        # The count of row blocks is random, so the kind of bound must not follow it.
        is_large = n_samples >= _POSTERIOR_SAMPLES and "rows" not in data.census.novel(data.bound)
        pays = is_large or not has_prior or recipe.prior_std != "auto"
        posterior = recipe._posterior_objective(task_loss, n_samples, pays)
        positions = data.bound if has_prior or len(data.bound) else data.known
        if posterior is not None and recipe.prior_std != 0 and len(positions):
            nets["posterior"] = self._run(posterior, positions, Stream.POSTERIOR)
        return nets

    def _signature(self) -> int:
        """Tells this fit's checkpoints, and its fellow processes, from those of any other."""
        settings = {
            name: value
            for name, value in self.recipe.get_params(deep=False).items()
            if name not in _MAY_CHANGE_ON_RESUMING and isinstance(value, str | int | float | None)
        }
        data = self.data
        facts = (repr(settings), self.seed, data.census.fingerprints, data.prior, data.bound)
        signature = int(joblib.hash(facts)[:15], 16) + 1
        if len(set(self.team.gather(signature))) > 1:
            raise ValueError(
                "With distributed=True, every process needs the same tasks and settings."
            )
        return signature

    def _set_prior_width(self, has_prior: bool) -> None:
        gaussian, width = self.model.gaussian, self.recipe.prior_std
        if isinstance(width, str):
            gaussian.prior_std.copy_(gaussian.typical_sizes() * (0.03 if has_prior else 0.3))
            if not has_prior and HEAD in gaussian.shapes:  # It starts at zero.
                gaussian.named(gaussian.prior_std)[HEAD].fill_(0.3)
        else:
            gaussian.prior_std.fill_(width)
        if not has_prior:  # The posterior has all the way to go, so it takes full steps.
            gaussian.shift_unit.copy_(1 / gaussian.prior_std.mean().nan_to_num(1).clamp_min(1e-6))

    def _run(self, objective: PriorObjective, positions: np.ndarray, stream: Stream) -> MetaNet:
        seed, validation = derive_seed(self.seed, stream), None
        if needs_validation(self.recipe.callbacks) and len(positions):
            groups = np.unique(self.data.census.groups[positions], return_inverse=True)[1]
            everyone, rng = np.ones(groups.max() + 1, bool), np.random.default_rng(seed)
            aside = reserve_groups(everyone, _VALIDATION_SHARE, rng)[groups]
            validation = self._schedule(positions[aside] if aside.any() else positions, seed, None)
            positions = positions[~aside]
        schedule, n_epochs = self._schedule(positions, seed, validation), self.recipe.max_epochs
        if isinstance(n_epochs, str):
            budget, most = _BUDGETS[objective.phase]
            n_epochs = min(most, math.ceil(budget / max(1, len(schedule))))
        net = make_net(self.recipe, self.model, objective, n_epochs, is_first=self.team.rank == 0)
        if len(positions) and len(self.model.gaussian):
            net.partial_fit(schedule)
        return net

    def _schedule(self, positions: np.ndarray, seed: int, validation: Schedule | None) -> Schedule:
        groups, recipe = self.data.census.groups[positions], self.recipe
        weights = 1 / np.bincount(groups)[groups]
        weights *= len(weights) / (weights.sum() or 1)
        sizes = recipe.batch_size, recipe.max_queries
        return Schedule(self.feed, positions, weights, *sizes, seed, self.team, validation)


def make_net(
    recipe: "BaseMetaClassifier",
    model: MetaModel,
    objective: PriorObjective,
    n_epochs: int,
    is_first: bool = True,
) -> MetaNet:
    """Of several processes, only the first shows progress and writes files."""
    options = {f"optimizer__{key}": value for key, value in (recipe.optimizer_params or {}).items()}
    return MetaNet(
        model,
        objective,
        optimizer=recipe.optimizer,
        lr=recipe.lr,
        max_epochs=n_epochs,
        batch_size=recipe.batch_size,
        train_split=None,
        callbacks=for_phase(recipe.callbacks, objective.phase, writes_files=is_first),
        verbose=recipe.verbose if is_first else 0,
        device=str(model.network.like.device),
        **options,
    ).initialize()
