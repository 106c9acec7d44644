"""The two phases of training a built model: first its prior, and then its posterior."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from skorch.callbacks import EarlyStopping, LRScheduler
from torch import Tensor
from torch.optim.lr_scheduler import ConstantLR

from .._warnings import warn
from ..data.fingerprints import stable_digest
from ..learners.model import MetaModel
from ..learners.predictor import DivergenceError
from ..learners.remembering_prior import STEADINESS
from ..learners.runner import EncodedTasks
from ..networks.memory import N_FOLDS
from ..networks.runtime import SeedUse, derive_seed, full_precision
from ..tasks.predictions import task_weights
from ..tasks.splitting import reserve_groups
from . import auto
from .callbacks import for_phase, needs_validation
from .checkpoints import Origin, digest
from .ensemble import EnsembleNet, EnsembleObjective, FoldedSchedule, deal_folds
from .hyper_prior import learn_hyper_prior
from .net import MetaNet, Schedule
from .objectives import PosteriorObjective, PriorObjective, TaskLoss, perceptron_decay
from .plan import Plan, TrainingPlan
from .processes import Processes
from .remembering import Remembering
from .row_scheme import RowScheme
from .training_set import TrainingSet

# A trial run ends when it gains less than this share in so many epochs, and so many steps.
_LEAST_GAIN = 0.01
_PATIENT_EPOCHS = 6
_PATIENT_STEPS = 48
_NARROWING_WITH_MEMORY = 1 / 3
_WIDTH_OF_STEADINESS = 0.3
_VALIDATION_SHARE = 0.2
_MAY_CHANGE_ON_RESUMING = ("callbacks", "device", "verbose", "n_jobs", "distributed", "max_epochs")


@dataclass(frozen=True)
class Trainer:
    """A Trainer runs both phases, by gradient descent on the loss after adapting.

    A subclass trains the prior in another way. `trainer_of` gives the one that a model needs.
    """

    plan: Plan
    model: MetaModel
    encoded: EncodedTasks
    data: TrainingSet
    seed: int
    processes: Processes

    prior_net: ClassVar[type[MetaNet]] = MetaNet

    @staticmethod
    def prior_objective(
        task_loss: TaskLoss,
        model: MetaModel,
        n_samples: int = 1,
        n_rows: int = 1,
        decay: Tensor | None = None,
    ) -> PriorObjective:
        """Return what the prior's phase minimises. The defaults serve a net that will not train."""
        return PriorObjective(task_loss, n_samples, decay)

    @classmethod
    def make_net(
        cls,
        training: TrainingPlan,
        model: MetaModel,
        objective: PriorObjective,
        n_epochs: int,
        is_first: bool = True,
    ) -> MetaNet:
        """Return the initialised skorch net for the objective's phase.

        ``is_first`` says that this is the first process, the only one to show progress and write
        files.
        """
        options = {f"optimizer__{key}": value for key, value in training.optimizer_params.items()}
        net_class = cls.prior_net if objective.phase == "prior" else MetaNet
        return net_class(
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

    def train(self) -> dict[str, MetaNet]:
        """Train the model in place, and return the net of each phase that ran."""
        data = self.data
        self.model.signature.fill_(self._signature())
        origin = self._origin() if self.plan.training.callbacks else {}
        nets = {"prior": self.train_prior(origin)}
        self._set_prior_width()
        posterior = self._posterior_objective()
        positions = data.bound
        if len(data.prior) == 0 and len(data.bound) == 0:  # No task would train anything.
            positions = data.known
        if posterior is not None and len(positions):
            nets["posterior"] = self._run_phase(posterior, positions, SeedUse.POSTERIOR, origin)
        self._warn_of_unused_settings("posterior" in nets)
        if not torch.cat(list(self.model.gaussian.parameters())).isfinite().all():
            raise DivergenceError("Training diverged: some weights are not finite.")
        return nets

    def train_prior(self, origin: Origin) -> MetaNet:
        """Run the prior's phase. ``origin`` is what a checkpoint must share with this fit."""
        return self._run_phase(self._prior_objective(), self.data.prior, SeedUse.PRIOR, origin)

    def _warn_of_unused_settings(self, has_posterior: bool) -> None:
        """Warn if ``kl_weight`` or ``stability_weight`` was set, but had no effect.

        Both act on the posterior alone, so a search over them may compare equal fits.
        """
        asked = self.plan.posterior
        cause = self._why_posterior_is_unused(has_posterior)
        has_kl_weight = "kl_weight" in self.plan.settings
        if cause and has_kl_weight and asked.kl_weight not in ("auto", math.inf):
            warn(f"kl_weight has no effect on the weights in this fit, as {cause}.")
        if cause is None and self.model.learner.inner_steps == 0:
            cause = "inner_steps=0 takes no step that it could steady. Raise inner_steps"
        if cause and asked.stability_weight > 0:
            warn(f"stability_weight has no effect in this fit, as {cause}.")

    def _why_posterior_is_unused(self, has_posterior: bool) -> str | None:
        """Return why no posterior was learned and what to do about it, or None if one was."""
        if not len(self.model.gaussian):
            return "the model has no weights to learn. Unfreeze some, or use another base_learner"
        if self.plan.posterior.kl_weight == math.inf:
            return "kl_weight=inf keeps the prior's mean. Give kl_weight a finite value"
        if self.plan.prior_std == 0:
            return "prior_std=0 leaves the posterior no room. Raise prior_std"
        if not has_posterior:
            return "no task is left to train the posterior. Lower prior_size"
        return None

    def _signature(self) -> int:
        """Return a number that identifies this fit, and check that all processes have the same.

        It tells this fit's checkpoints from those of any other.
        """
        settings = {
            name: value
            for name, value in self.plan.settings.items()
            if name not in _MAY_CHANGE_ON_RESUMING and isinstance(value, str | int | float | None)
        }
        data = self.data
        facts = (repr(settings), self.seed, data.summary.fingerprints, data.prior, data.bound)
        signature = int(stable_digest(facts)[:15], 16) + 1
        if len(set(self.processes.gather(signature))) > 1:
            raise ValueError(
                "With distributed=True, every process needs the same tasks and settings."
            )
        return signature

    def _origin(self) -> Origin:
        """Return, by name, digests of all that a checkpoint must share with this fit.

        This covers more than the signature, which takes in only the settings that are scalars.
        """
        origin: Origin = {
            name: digest(value)
            for name, value in self.plan.settings.items()
            if name not in _MAY_CHANGE_ON_RESUMING
        }
        origin["random_state"] = digest(self.seed)
        origin["tasks"] = digest(self.data.summary.fingerprints)
        # An edited `forward` shows in no setting and no weight.
        weights = self.model.gaussian.named(self.model.gaussian.prior_mean)
        first_task = self.encoded.take(np.zeros(1, int))
        features = self.model.advance(first_task, self.encoded.stage, weights).rows
        column_weights = np.linspace(1, 2, features.shape[1])
        origin["the module's features"] = float(np.mean(np.abs(features) * column_weights))
        return origin

    def _prior_objective(self) -> PriorObjective:
        data = self.data
        task_loss = self.plan.task_loss.for_tasks(len(data.summary.groups))
        n_rows = max(1, data.n_prior_rows())
        decay = None
        if self.plan.network.module is None and len(data.prior):
            is_one_task = isinstance(self.plan.scheme, RowScheme)
            decay = perceptron_decay(self.model, n_rows, data.has_same_classes(), is_one_task)
        return self.prior_objective(task_loss, self.model, data.n_samples, n_rows, decay)

    def _set_prior_width(self) -> None:
        gaussian = self.model.gaussian
        has_prior = len(self.data.prior) > 0
        gaussian.prior_std.copy_(auto.prior_std(self.plan.prior_std, gaussian, has_prior))
        if not has_prior:  # The posterior has all the way to go, so it takes full steps.
            gaussian.shift_unit.copy_(1 / gaussian.prior_std.mean().nan_to_num(1).clamp_min(1e-6))

    def _posterior_objective(self) -> PosteriorObjective | None:
        """Return what the posterior minimises, or None to certify the prior's mean as held out."""
        plan = self.plan
        posterior = plan.posterior
        is_asked_for = (
            plan.prior_std != "auto"
            or posterior.stability_weight > 0
            or posterior.predictor != "draw"
        )
        usual = posterior.usual_kl_weight
        kl_weight = auto.kl_weight(posterior.kl_weight, usual, self.data, self.model, is_asked_for)
        if kl_weight == math.inf or plan.prior_std == 0:
            return None
        return posterior.objective(
            plan.task_loss.for_tasks(len(self.data.summary.groups)),
            self.data.n_samples,
            kl_weight,
            posterior.stability_weight,
            posterior.published_penalty,
        )

    def _run_phase(
        self, objective: PriorObjective, positions: np.ndarray, use: SeedUse, origin: Origin
    ) -> MetaNet:
        """Run one phase on the tasks at these positions, and return its net."""
        seed = derive_seed(self.seed, use)
        schedule, n_epochs = self._schedule_and_epochs(objective, positions, seed)
        is_first = self.processes.rank == 0
        net = self.make_net(self.plan.training, self.model, objective, n_epochs, is_first)
        net.origin = origin
        if len(positions) and len(self.model.gaussian):
            net.partial_fit(schedule)
        return net

    def _schedule_and_epochs(
        self, objective: PriorObjective, positions: np.ndarray, seed: int
    ) -> tuple[Schedule, int]:
        """Return the order in which a phase takes its tasks, and how many epochs it runs."""
        given = self.plan.training.max_epochs
        if needs_validation(self.plan.training.callbacks) and len(positions):
            schedule = self._schedule_with_validation(positions, seed)
            return schedule, auto.max_epochs(given, objective.phase, len(schedule))
        schedule = self._schedule(positions, seed, None)
        n_epochs = auto.max_epochs(given, objective.phase, len(schedule))
        if objective.phase == "prior":
            n_epochs = auto.max_epochs_of_wide_rows(given, n_epochs, self.data, self.model)
            n_epochs = self._epochs_after_trial_run(objective, seed, n_epochs)
        return schedule, n_epochs

    def _epochs_after_trial_run(self, objective: PriorObjective, seed: int, n_epochs: int) -> int:
        """Return ``n_epochs``, or fewer if a trial run shows that they would not all help.

        The trial trains a copy of the model at a constant rate, on most of the prior's tasks.
        """
        training = self.plan.training
        n_trial = auto.trial_epochs(training.max_epochs, n_epochs, self.data, self.model)
        if n_trial == 0:
            return n_epochs
        schedule = self._schedule_with_validation(self.data.prior, seed)
        patience = max(_PATIENT_EPOCHS, math.ceil(_PATIENT_STEPS / len(schedule)))
        stopping = EarlyStopping(patience=patience, threshold=_LEAST_GAIN)
        callbacks = [stopping, LRScheduler(ConstantLR, factor=1.0)]
        quiet = replace(training, callbacks=callbacks, verbose=0)
        net = self.make_net(quiet, deepcopy(self.model), objective, n_trial).partial_fit(schedule)
        losses = np.array(net.history[:, "valid_loss"])
        return auto.max_epochs_after_trial(n_epochs, n_trial, losses)

    def _schedule_with_validation(self, positions: np.ndarray, seed: int) -> Schedule:
        """Return a schedule that sets some of the groups aside for validation."""
        groups = np.unique(self.data.summary.groups[positions], return_inverse=True)[1]
        all_groups = np.ones(groups.max() + 1, bool)
        rng = np.random.default_rng(seed)
        is_aside = reserve_groups(all_groups, _VALIDATION_SHARE, rng)[groups]
        validation = self._schedule(
            positions[is_aside] if is_aside.any() else positions, seed, None
        )
        return self._schedule(positions[~is_aside], seed, validation)

    def _schedule(self, positions: np.ndarray, seed: int, validation: Schedule | None) -> Schedule:
        """Return a schedule in which every group counts alike, and the tasks' weights average 1."""
        weights = task_weights(self.data.summary.groups[positions])
        weights *= len(weights) / (weights.sum() or 1)
        return Schedule(
            self.encoded,
            positions,
            weights,
            self.plan.training.batch_size,
            self.plan.training.max_queries,
            seed,
            self.processes,
            validation,
        )


class EnsembleTrainer(Trainer):
    """This trainer fits the Gaussian head's members, each without a fold of the prior's groups."""

    prior_net = EnsembleNet

    @staticmethod
    def prior_objective(
        task_loss: TaskLoss,
        model: MetaModel,
        n_samples: int = 1,
        n_rows: int = 1,
        decay: Tensor | None = None,
    ) -> PriorObjective:
        """Return the ensemble's own objective, which uses neither ``task_loss`` nor ``decay``."""
        return EnsembleObjective(model, n_samples, n_rows)

    def _schedule_and_epochs(
        self, objective: PriorObjective, positions: np.ndarray, seed: int
    ) -> tuple[Schedule, int]:
        if not (isinstance(objective, EnsembleObjective) and len(positions)):
            return super()._schedule_and_epochs(objective, positions, seed)
        schedule = self._folded_schedule(positions, seed)
        n_rows = self.data.n_prior_rows()
        n_epochs = auto.max_epochs_of_ensemble(
            self.plan.training.max_epochs, n_rows, self.model.memory
        )
        return replace(schedule, validation=replace(schedule, is_validation=True)), n_epochs

    def _folded_schedule(self, positions: np.ndarray, seed: int) -> FoldedSchedule:
        groups = self.data.summary.groups[positions]
        folds = deal_folds(groups, N_FOLDS, np.random.default_rng(seed))
        return self._with_folds(self._schedule(positions, seed, None), folds)

    def _with_folds(self, schedule: Schedule, folds: list[np.ndarray]) -> FoldedSchedule:
        return FoldedSchedule(
            **vars(schedule),
            folds=folds,
            varies_support=not self.model.has_per_task_labels,
            empty_share=self.model.network.likelihood.empty_share,
        )


class MemoryTrainer(EnsembleTrainer):
    """This trainer fills the memory, and then fits the members to the readings that it gives."""

    def _folded_schedule(self, positions: np.ndarray, seed: int) -> FoldedSchedule:
        memory_seed = derive_seed(self.seed, SeedUse.MEMORY, 1)
        remembering = Remembering(self.model, self.encoded, self.data, memory_seed)
        with full_precision(self.model.network.like.device):
            remembering.fill()
            positions, readings = remembering.training_tasks()
        schedule = self._schedule(positions, seed, None)
        schedule = replace(schedule, encoded=readings, positions=np.arange(len(positions)))
        return self._with_folds(schedule, remembering.folds(positions))

    def _set_prior_width(self) -> None:
        """Keep a draw close to the trained weights, but give the steadiness room to move.

        The prior is the same under any ``stability_weight``. Only the posterior's freedom differs.
        """
        super()._set_prior_width()
        gaussian = self.model.gaussian
        if self.plan.prior_std == "auto":
            gaussian.prior_std.mul_(_NARROWING_WITH_MEMORY)
            gaussian.named(gaussian.prior_std)[STEADINESS].fill_(_WIDTH_OF_STEADINESS)
            gaussian.named(gaussian.log_scale.detach())[STEADINESS].fill_(-1.5)
        if not self.plan.posterior.stability_weight:
            gaussian.named(gaussian.shift_unit)[STEADINESS].zero_()


class FamilyTrainer(Trainer):
    """This trainer fits the prior, and then learns how likely each of a family of priors is."""

    def train_prior(self, origin: Origin) -> MetaNet:
        partner = self.model.network.partner
        if partner is not None:
            encoded = EncodedTasks(self.data.store, partner)
            plan = self.plan.for_partner()
            trainer = MemoryTrainer(plan, partner, encoded, self.data, self.seed, self.processes)
            trainer.train_prior(origin={})
        data = self.data
        data = replace(data, prior=self._supported(data.prior), known=self._supported(data.known))
        net = Trainer.train_prior(replace(self, data=data), origin)
        if len(data.prior):
            tasks = self.encoded.take_to_train(data.sample_positions())
            seed = derive_seed(self.seed, SeedUse.LEARNER, 1)
            learn_hyper_prior(self.model, tasks, self.encoded.stage, seed)
        return net

    def _run_phase(
        self, objective: PriorObjective, positions: np.ndarray, use: SeedUse, origin: Origin
    ) -> MetaNet:
        return super()._run_phase(objective, self._supported(positions), use, origin)

    def _supported(self, positions: np.ndarray) -> np.ndarray:
        """Leave out the tasks with an empty support, which only a partner can learn from."""
        return positions[self.data.summary.n_support[positions] > 0]


def trainer_of(model: MetaModel) -> type[Trainer]:
    """Return the class of trainer that the model's learner asks for."""
    trainers = {
        "descent": Trainer,
        "ensemble": EnsembleTrainer,
        "memory": MemoryTrainer,
        "family": FamilyTrainer,
    }
    return trainers[model.learner.trained_by]
