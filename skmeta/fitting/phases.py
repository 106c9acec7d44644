"""Training a built model: first its prior, then its posterior."""

import math
from dataclasses import dataclass, replace

import joblib
import numpy as np

from ..adaptation.feed import Feed
from ..adaptation.model import MetaModel
from ..adaptation.predictor import DivergenceError
from ..learners.family import FamilyLearner
from ..networks.runtime import Stream, derive_seed
from ..tasks.splitting import reserve_groups
from ..training.callbacks import needs_validation
from ..training.distributed import Team
from ..training.ensemble import EnsembleObjective
from ..training.episodes import FoldedSchedule, deal_folds
from ..training.hyper_prior import learn_hyper_prior
from ..training.net import MetaNet, Schedule
from ..training.objectives import PosteriorObjective, PriorObjective, perceptron_decay
from ..training.origin import Origin, digest
from . import auto
from .nets import make_net, prior_objective
from .pilot import validation_losses
from .plan import Plan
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
        if isinstance(self.model.learner, FamilyLearner) and len(data.prior):
            tasks = self.feed.take_to_train(data.sample_positions())
            seed = derive_seed(self.seed, Stream.LEARNER, 1)
            learn_hyper_prior(self.model, tasks, self.feed.stage, seed)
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
        task_loss = self.plan.task_loss.for_tasks(len(data.census.groups))
        n_rows = max(1, data.n_prior_rows())
        decay = None
        if self.plan.network.module is None and len(data.prior):
            decay = perceptron_decay(self.model, n_rows, data.has_same_classes())
        return prior_objective(task_loss, self.model, data.n_samples, n_rows, decay)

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
        if isinstance(objective, EnsembleObjective) and len(positions):
            schedule = self._folded_schedule(positions, seed, objective.n_folds)
            n_epochs = auto.max_epochs_of_ensemble(training.max_epochs, self.data.n_prior_rows())
        else:
            is_watched = needs_validation(training.callbacks) and len(positions) > 0
            schedule = self._schedule(positions, seed, None)
            if is_watched:
                schedule = self._schedule_with_validation(positions, seed)
            n_epochs = auto.max_epochs(training.max_epochs, objective.phase, len(schedule))
            if objective.phase == "prior" and not is_watched:
                given = training.max_epochs
                n_epochs = auto.max_epochs_of_images(given, n_epochs, self.data, self.model)
                n_epochs = self._epochs_that_pay(objective, seed, n_epochs)
        net = make_net(training, self.model, objective, n_epochs, is_first=self.team.rank == 0)
        net.origin = origin
        if len(positions) and len(self.model.gaussian):
            net.partial_fit(schedule)
        return net

    def _epochs_that_pay(self, objective: PriorObjective, seed: int, n_epochs: int) -> int:
        training = self.plan.training
        n_trial = auto.pilot_epochs(training.max_epochs, n_epochs, self.data, self.model)
        if n_trial == 0:
            return n_epochs
        schedule = self._schedule_with_validation(self.data.prior, seed)
        losses = validation_losses(training, self.model, objective, schedule, n_trial)
        return auto.max_epochs_after_pilot(n_epochs, n_trial, losses)

    def _schedule_with_validation(self, positions: np.ndarray, seed: int) -> Schedule:
        groups = np.unique(self.data.census.groups[positions], return_inverse=True)[1]
        everyone = np.ones(groups.max() + 1, bool)
        aside = reserve_groups(everyone, _VALIDATION_SHARE, np.random.default_rng(seed))[groups]
        validation = self._schedule(positions[aside] if aside.any() else positions, seed, None)
        return self._schedule(positions[~aside], seed, validation)

    def _folded_schedule(self, positions: np.ndarray, seed: int, n_folds: int) -> Schedule:
        groups = self.data.census.groups[positions]
        schedule = FoldedSchedule(
            **vars(self._schedule(positions, seed, None)),
            folds=deal_folds(groups, n_folds, np.random.default_rng(seed)),
            varies_support=not self.model.has_per_task_labels,
            empty_share=self.model.network.likelihood.empty_share,
        )
        return replace(schedule, validation=replace(schedule, is_validation=True))

    def _schedule(self, positions: np.ndarray, seed: int, validation: Schedule | None) -> Schedule:
        groups = self.data.census.groups[positions]
        weights = 1 / np.bincount(groups)[groups]
        weights *= len(weights) / (weights.sum() or 1)
        training = self.plan.training
        sizes = training.batch_size, training.max_queries
        return Schedule(self.feed, positions, weights, *sizes, seed, self.team, validation)
