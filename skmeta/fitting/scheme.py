"""The usual scheme of a fit: which groups train, and how the others are measured for the bound."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from .._sharing import cached_property
from ..evidence.claims import frozen_part, tasks_as_samples
from ..evidence.designs import Design, DrawPerTask
from ..evidence.evidence import CalibratedEvidence, CertifiedSamples, Evidence, Refusal
from ..evidence.of_losses import DefaultLoss, with_best_guess
from ..evidence.scoring import KeptOutcomes, PredictionSource, measure, measure_and_keep
from ..evidence.support_scale import SupportScale, WithDeviations
from ..evidence.thresholds import abstention_levels
from ..learners.runner import Runner
from ..networks.body import Weights
from ..networks.runtime import SeedUse, derive_seed
from ..tasks.packing import Purpose
from ..tasks.predictions import Predicted
from ..tasks.splitting import reserve_groups
from ..tasks.targets import Numbers
from . import auto
from .hyper_prior import has_learned_kinds, with_kinds_of
from .training_set import CheckedTasks, TrainingSet

_GROUPS_TO_LEARN_TARGETS = 50
_TASKS_FOR_LEVELS = 64
_MONTE_CARLO_DRAWS = 20_000
_MONTE_CARLO_PASSES = 20
NOTHING_KEPT = Refusal(
    "With predictor='gibbs' or bound='stability', fit keeps no predictions. Leave those out. For "
    "another loss, you can also pass held-out tasks to skmeta.certify."
)
_NO_BOUND_TASKS = Refusal(
    "No task was left for the bound: all were certifiable=False, or in one group. Pass more "
    "groups, lower prior_size, raise holdout in sample_tasks, or pass held-out tasks to "
    "skmeta.certify. Short of a certificate, there is skmeta.cross_val_estimate."
)
_ONE_DRAW_FOR_ALL = Refusal(
    "A task's support picks its draw, so all tasks without one share a draw, which this bound "
    "does not cover. Fit with predictor='draw'."
)


@dataclass(frozen=True, eq=False)
class Trained:
    """A finished predictor beside the tasks of its fit, ready to be measured."""

    runner: Runner
    design: Design  # How its weights relate to the bound's tasks.
    data: TrainingSet
    refusal: Refusal | None  # Why the fit's settings allow no certificate.

    def default_loss(self, known: Predicted | None = None) -> DefaultLoss:
        """Return the loss to certify. A regressor's cap follows its errors on the known tasks."""
        target = self.runner.predictor.model.target
        if not isinstance(target, Numbers):
            return DefaultLoss(target)
        chunks = self._predict_known(step=1) if known is None else [known]
        errors = np.concatenate([chunk.errors(chunk.y_true) for chunk in chunks])
        return DefaultLoss(target, auto.error_cap(errors, target.scale))

    def with_confidence_levels(
        self, kept: KeptOutcomes, predicted: Predicted | None = None
    ) -> KeptOutcomes:
        """Add the levels for abstention, which must owe nothing to the bound's tasks."""
        if predicted is not None:
            return replace(kept, confidence_levels=abstention_levels([predicted]))
        _, known = self._rehearsal
        step = 1 + len(known) // _TASKS_FOR_LEVELS
        chunks = self._predict_known(step) if len(known) else []
        if (scale := self.support_scale) is not None:
            sizes = self.data.summary.n_support[known[::step]]
            ends = np.cumsum([len(chunk.sizes) for chunk in chunks])
            chunks = list(map(scale.applied_to, chunks, np.split(sizes, ends[:-1])))
        return replace(kept, confidence_levels=abstention_levels(chunks))

    @cached_property
    def support_scale(self) -> SupportScale | None:
        """How a regressor's errors follow the size of the support, if it has no deviations."""
        runner, known = self._rehearsal
        n_support, model = self.data.summary.n_support[known], runner.predictor.model
        if (
            not isinstance(model.target, Numbers)
            or model.memory is not None
            or len(np.unique(n_support)) < 2
        ):
            return None
        chunks = self._predict_known(step=1)
        return SupportScale.learn(n_support, chunks) if chunks[0].deviations is None else None

    def bound_samples(self, *other_doubts: str) -> CertifiedSamples:
        """Describe the bound's tasks as its samples."""
        doubts = (*self._doubts_of_draws(), *other_doubts)
        samples = tasks_as_samples(self.data.summary, self.data.bound, self.design, doubts)
        return samples.with_proviso(frozen_part(self.runner.predictor.model))

    def passes(self) -> list[Runner]:
        """Return a runner for each pass over the bound's tasks.

        One is enough for fixed weights. With a draw per task, each pass draws anew for each group.
        """
        bound = self.data.bound
        if not isinstance(self.design, DrawPerTask):
            return [self.runner.on_tasks(bound)]
        groups = np.unique(self.data.summary.groups[bound], return_inverse=True)[1]
        n_passes = min(_MONTE_CARLO_PASSES, math.ceil(_MONTE_CARLO_DRAWS / len(groups)))
        rng = np.random.default_rng(derive_seed(self.runner.predictor.seed, SeedUse.MONTE_CARLO))
        seeds_of_groups = rng.integers(2**63, size=(n_passes, groups.max() + 1))
        return [self.runner.on_tasks(bound, seeds[groups]) for seeds in seeds_of_groups]

    def _predict_known(self, step: int) -> list[Predicted]:
        """Predict every so many of the rehearsal's tasks, without their own slots of a memory."""
        runner, known = self._rehearsal
        positions = known[::step]
        memory = runner.predictor.model.memory
        if memory is None:
            return runner.on_tasks(positions).predictions()
        chunks = []
        for places in memory.by_fold(positions):
            chunks += runner.on_tasks(positions[places]).predictions()
        return chunks

    @cached_property
    def _rehearsal(self) -> tuple[Runner, np.ndarray]:
        """A runner whose weights owe nothing to the bound's tasks, and known tasks to try it on.

        A family's kinds may know their tasks by heart. So any partner answers in its place, and
        else kinds are learned anew from most of the tasks, and tried on the others.
        """
        predictor, encoded = self.runner.predictor, self.runner.encoded
        model = predictor.model.network.partner or predictor.model
        predictor = replace(predictor, model=model).at_prior_mean()
        positions = self.data.sample_positions()
        if has_learned_kinds(model):
            teachers = encoded.take_to_train(np.setdiff1d(positions, positions[::4]))
            positions = positions[::4]
            predictor = replace(predictor, weights=with_kinds_of(model, teachers, encoded.stage))
        return replace(self.runner, predictor=predictor), positions

    def _doubts_of_draws(self) -> tuple[str, ...]:
        data = self.data
        counts = np.unique(data.summary.support_hashes[data.bound], return_counts=True)[1]
        # Equal supports share a draw, so their errors move together. That adds less spread than
        # sampling does while their ordered pairs number at most a quarter of the tasks.
        are_distinct = (counts * (counts - 1)).sum() <= len(data.bound) / 4
        if are_distinct or not isinstance(self.design, DrawPerTask):
            return ()
        return (
            "Many supports have equal features. With predictor='gibbs' those share one draw, while "
            "the certificate is about a new draw for each task. Use predictor='draw'.",
        )


@dataclass(frozen=True, eq=False)
class Measured:
    """What a fit measured, from which its certificates, sets and abstention are later made."""

    evidence: Evidence | Refusal  # About the default loss.
    error_cap: float | None = None  # For a regressor.
    kept: KeptOutcomes | Refusal = NOTHING_KEPT
    most_classes: int = 0  # Among the certified tasks; 0 if there are none.
    # In an adapted model's file, which leaves out a search: the candidates that it had.
    n_searched: int | Refusal = 1
    support_scale: SupportScale | None = None  # It gives the deviations that `kept` has.
    step_marks: list[dict[str, int]] | Refusal | None = None  # Of a pipeline's steps, if taken.
    # Each of these comes from one scheme only:
    row_weights: Weights | None = None  # After `fit(X, y)`: the adapted weights that predict rows.
    for_one_task: CalibratedEvidence | Refusal | None = None
    published_terms: dict[str, Any] | None = None  # The arguments of a baseline's own bound.

    @property
    def is_of_plain_rows(self) -> bool:
        """Whether this comes from ``fit(X, y)``, and not from a fit on tasks."""
        return self.row_weights is not None


class Scheme:
    """Some groups train the prior, and the error on the others' queries gives the bound.

    A subclass divides the groups in another way, or measures something else.
    """

    purpose: ClassVar[Purpose] = "score"  # What the tasks are read for.

    def divide(
        self,
        tasks: CheckedTasks,
        prior_size: float | str,
        needs_targets: bool,
        rng: np.random.Generator,
    ) -> TrainingSet:
        """Divide the groups without looking at their contents.

        ``needs_targets`` says that labels or a scale must be learned, even for a data-free prior.
        """
        summary = tasks.summary
        share = auto.prior_size(prior_size, summary.certifiable, bool(summary.novelties.any()))
        is_known = known_groups(summary.certifiable, share, needs_targets, rng)
        return TrainingSet.of_groups(tasks, is_known, trains_prior=prior_size != 0)

    def known_targets(self, data: TrainingSet) -> np.ndarray:
        """Return the targets that shared labels or a scale may be learned from."""
        return data.known_targets()

    def measure(self, trained: Trained) -> Measured:
        """Score the finished predictor on the bound's tasks."""
        data = trained.data
        default_loss = trained.default_loss()
        if refusal := trained.refusal or _refusal(trained):
            return Measured(refusal, default_loss.cap)
        evidence, kept = self.evidence(trained, default_loss)
        most_classes = int(data.summary.n_classes[data.bound].max())
        evidence, scale = with_best_guess(evidence, kept), trained.support_scale
        return Measured(evidence, default_loss.cap, kept, most_classes, support_scale=scale)

    def evidence(
        self, trained: Trained, default_loss: DefaultLoss
    ) -> tuple[Evidence, KeptOutcomes | Refusal]:
        """Return the evidence about the default loss, and what is kept of the rows."""
        samples = trained.bound_samples()
        if isinstance(trained.design, DrawPerTask):
            passes = [measure(runner, default_loss.measures()) for runner in trained.passes()]
            return default_loss.evidence(samples, np.stack(passes)), NOTHING_KEPT

        (runner,) = trained.passes()
        source: PredictionSource = runner
        if trained.support_scale is not None:
            n_support = trained.data.summary.n_support[trained.data.bound]
            source = WithDeviations(runner, trained.support_scale, n_support)
        measured, kept = measure_and_keep(
            source,
            default_loss.measures(),
            samples.groups,
            trained.data.summary.n_labels[trained.data.bound],
            seed=derive_seed(runner.predictor.seed, SeedUse.KEPT_ROWS),
            stopped=samples.design.stopped,
        )
        return default_loss.evidence(samples, measured[None]), trained.with_confidence_levels(kept)


class MarkedScheme(Scheme):
    """The tasks come divided: those marked ``certifiable=False`` train the prior, and no others."""

    def divide(
        self,
        tasks: CheckedTasks,
        prior_size: float | str,
        needs_targets: bool,
        rng: np.random.Generator,
    ) -> TrainingSet:
        return TrainingSet.of_groups(tasks, ~tasks.summary.certifiable, trains_prior=True)


def known_groups(
    certifiable: np.ndarray, share: float, needs_some: bool, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask of the groups to learn from. With ``needs_some``, a share of 0 takes a few."""
    is_known = reserve_groups(certifiable, share, rng)
    if needs_some and not is_known.any():
        n_groups = len(is_known)
        share = 1.0 if n_groups == 1 else min(0.1, _GROUPS_TO_LEARN_TARGETS / n_groups)
        is_known = reserve_groups(certifiable, share, rng)
    return is_known


def _refusal(trained: Trained) -> Refusal | None:
    """Return why these tasks allow no certificate, if they do not."""
    data = trained.data
    if len(data.bound) == 0:
        return _NO_BOUND_TASKS
    if isinstance(trained.design, DrawPerTask) and not data.summary.n_support[data.bound].any():
        return _ONE_DRAW_FOR_ALL
    return None
