"""Training a built model: first its prior, then its posterior."""

import math
from dataclasses import dataclass

import joblib
import numpy as np

from ..nn.feed import Feed
from ..nn.model import MetaModel
from ..nn.predictor import DivergenceError
from ..nn.runtime import Stream, derive_seed
from ..tasks.splitting import reserve_groups
from ..training.callbacks import for_phase, needs_validation
from ..training.distributed import Team
from ..training.net import MetaNet, Schedule
from ..training.objectives import PosteriorObjective, PriorObjective, perceptron_decay
from ..training.origin import Origin, digest
from . import auto
from .plan import Plan, TrainingPlan
from .training_set import TrainingSet

_VALIDATION_SHARE = 0.2
_MAY_CHANGE_ON_RESUMING = ("callbacks", "device", "verbose", "n_jobs", "distributed", "max_epochs")


@dataclass(frozen=True)
class Phases:
    plan: Plan
    model: MetaModel
    feed: Feed
    data: TrainingSet
    seed: int
    team: Team

    def train(self) -> dict[str, MetaNet]:
        """The net of each phase that ran."""
        data = self.data
        self.model.signature.fill_(self._signature())
        origin = self._origin() if self.plan.training.callbacks else {}
        nets = {"prior": self._run(self._prior_objective(), data.prior, Stream.PRIOR, origin)}
        self._set_prior_width()
        posterior = self._posterior_objective()
        positions = data.bound if len(data.prior) or len(data.bound) else data.known
        if posterior is not None and len(positions):
            nets["posterior"] = self._run(posterior, positions, Stream.POSTERIOR, origin)
        if not all(bool(p.isfinite().all()) for p in self.model.gaussian.parameters()):
            raise DivergenceError("Training diverged: some weights are not finite.")
        return nets

    def _signature(self) -> int:
        """Tells this fit's checkpoints, and its fellow processes, from those of any other."""
        settings = {
            name: value
            for name, value in self.plan.settings.items()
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

    def _origin(self) -> Origin:
        """What a checkpoint must share with this fit, by name. The signature holds only scalars."""
        origin: Origin = {
            name: digest(value)
            for name, value in self.plan.settings.items()
            if name not in _MAY_CHANGE_ON_RESUMING
        }
        origin["random_state"] = digest(self.seed)
        origin["tasks"] = digest(self.data.census.fingerprints)
        # An edited `forward` shows in no setting and no weight.
        weights = self.model.gaussian.named(self.model.gaussian.prior_mean)
        first_task = self.feed.take(np.zeros(1, int))
        features = self.model.advance(first_task, self.feed.stage, weights).rows
        column_weights = np.linspace(1, 2, features.shape[1])
        origin["the module's features"] = float(np.mean(np.abs(features) * column_weights))
        return origin

    def _prior_objective(self) -> PriorObjective:
        data = self.data
        decay = None
        if self.plan.network.module is None and len(data.prior):
            decay = perceptron_decay(self.model, data.n_prior_rows(), data.has_same_classes())
        task_loss = self.plan.task_loss.for_tasks(len(data.census.groups))
        return PriorObjective(task_loss, data.n_samples, decay)

    def _set_prior_width(self) -> None:
        gaussian = self.model.gaussian
        has_prior = len(self.data.prior) > 0
        gaussian.prior_std.copy_(auto.prior_std(self.plan.prior_std, gaussian, has_prior))
        if not has_prior:  # The posterior has all the way to go, so it takes full steps.
            gaussian.shift_unit.copy_(1 / gaussian.prior_std.mean().nan_to_num(1).clamp_min(1e-6))

    def _posterior_objective(self) -> PosteriorObjective | None:
        """None keeps the prior's mean, which is then certified as held out."""
        plan = self.plan
        posterior = plan.posterior
        is_asked_for = (
            plan.prior_std != "auto"
            or posterior.stability_weight > 0
            or posterior.predictor != "draw"
        )
        usual = posterior.usual_kl_weight
        kl_weight = auto.kl_weight(posterior.kl_weight, usual, self.data, is_asked_for)
        if kl_weight == math.inf or plan.prior_std == 0:
            return None
        return posterior.objective(
            plan.task_loss.for_tasks(len(self.data.census.groups)),
            self.data.n_samples,
            kl_weight,
            posterior.stability_weight,
            posterior.published_penalty,
        )

    def _run(
        self, objective: PriorObjective, positions: np.ndarray, stream: Stream, origin: Origin
    ) -> MetaNet:
        training = self.plan.training
        seed = derive_seed(self.seed, stream)
        validation = None
        if needs_validation(training.callbacks) and len(positions):
            groups = np.unique(self.data.census.groups[positions], return_inverse=True)[1]
            everyone = np.ones(groups.max() + 1, bool)
            aside = reserve_groups(everyone, _VALIDATION_SHARE, np.random.default_rng(seed))[groups]
            validation = self._schedule(positions[aside] if aside.any() else positions, seed, None)
            positions = positions[~aside]
        schedule = self._schedule(positions, seed, validation)
        n_epochs = auto.max_epochs(training.max_epochs, objective.phase, len(schedule))
        net = make_net(training, self.model, objective, n_epochs, is_first=self.team.rank == 0)
        net.origin = origin
        if len(positions) and len(self.model.gaussian):
            net.partial_fit(schedule)
        return net

    def _schedule(self, positions: np.ndarray, seed: int, validation: Schedule | None) -> Schedule:
        groups = self.data.census.groups[positions]
        weights = 1 / np.bincount(groups)[groups]
        weights *= len(weights) / (weights.sum() or 1)
        training = self.plan.training
        sizes = training.batch_size, training.max_queries
        return Schedule(self.feed, positions, weights, *sizes, seed, self.team, validation)


def make_net(
    training: TrainingPlan,
    model: MetaModel,
    objective: PriorObjective,
    n_epochs: int,
    is_first: bool = True,
) -> MetaNet:
    """Of several processes, only the first shows progress and writes files."""
    options = {f"optimizer__{key}": value for key, value in training.optimizer_params.items()}
    return MetaNet(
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
