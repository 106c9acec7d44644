"""How groups are divided between training and the bound, and how the bound's are measured."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ..adaptation.running import Runner
from ..bounds.calibrated_evidence import CalibratedEvidence
from ..bounds.evidence import Evidence, Kind, Refusal
from ..data.row_format import RowFormat
from ..evidence.claims import task_evidence, with_frozen_weights
from ..evidence.kept import NOTHING_KEPT, KeptOutcomes, score_and_keep
from ..evidence.measuring import DefaultLoss
from ..evidence.other_losses import fitted_evidence, with_best_constant
from ..evidence.sets import Calibration, abstention_levels
from ..networks.body import Weights
from ..networks.runtime import SeedUse, derive_seed
from ..tasks.packing import Purpose
from ..tasks.predictions import NumberPredictions
from ..tasks.splitting import reserve_groups
from ..tasks.targets import Numbers
from . import auto
from .training_set import Reading, TrainingSet

_NAMING_GROUPS = 50
_TASKS_FOR_LEVELS = 64
_MONTE_CARLO_DRAWS = 20_000
_MONTE_CARLO_PASSES = 20
NO_BOUND_TASKS = Refusal(
    "No task was left for the bound: all were certifiable=False, or in one group. Pass more "
    "groups, lower prior_size, raise holdout in sample_tasks, or pass held-out tasks to "
    "skmeta.certify. Short of a certificate, there is skmeta.cross_val_estimate."
)


@dataclass(frozen=True, eq=False)
class Trained:
    """A finished predictor, with what it takes to certify it."""

    runner: Runner
    kind: Kind
    divergence: float  # The nats that its bound pays.
    data: TrainingSet
    refusal: Refusal | None
    _scored: dict[Any, tuple[np.ndarray, KeptOutcomes]] = field(default_factory=dict, init=False)

    def scored(self, default_loss: DefaultLoss) -> tuple[np.ndarray, KeptOutcomes]:
        """Of the bound's tasks, from one pass: the default losses, and a sample of the rows."""
        if default_loss.cap not in self._scored:
            summary = self.data.summary
            bound = self.data.bound
            self._scored[default_loss.cap] = score_and_keep(
                partial(self.runner.map, positions=bound, seeds=seeds_of_passes(self)[0]),
                default_loss.losses(),
                summary.groups[bound],
                summary.n_labels[bound],
                derive_seed(self.runner.predictor.seed, SeedUse.KEPT_ROWS),
                stopped="rows" in summary.novel(bound),
            )
        return self._scored[default_loss.cap]

    def with_levels(self, kept: KeptOutcomes) -> KeptOutcomes:
        """Levels of confidence for abstention must owe nothing to the bound's tasks."""
        known = self.data.sample_positions()
        known = known[:: 1 + len(known) // _TASKS_FOR_LEVELS]
        chunks = self.runner_at_prior().predictions(known) if len(known) else []
        return replace(kept, levels=abstention_levels(chunks))

    def runner_at_prior(self) -> Runner:
        """With the prior's mean for weights, which owes nothing to the bound's tasks."""
        predictor = self.runner.predictor
        mean = predictor.model.gaussian.prior_mean.detach()
        return replace(self.runner, predictor=replace(predictor, fixed=mean))


@dataclass(frozen=True, eq=False)
class Measured:
    evidence: Evidence | Refusal
    error_cap: float | None = None  # For a regressor.
    least_support: int = 0  # Among the certified tasks; 0 if there are none.
    most_classes: int = 0
    row_weights: Weights | None = None  # After `fit(X, y)`: adapted to its support.
    by_support: dict[int, "Measured"] = field(default_factory=dict)  # Tables of format 2.
    typical_support: int = 0  # The median among the certified tasks, if it is known.
    for_one_task: CalibratedEvidence | Refusal | None = None
    kept: KeptOutcomes | Refusal = NOTHING_KEPT

    def evidence_of(
        self, labels: np.ndarray | None, loss: Any, pos_label: Any, error_above: float | None = None
    ) -> Evidence | Refusal:
        """``labels`` are those of a shared head."""
        return fitted_evidence(self.evidence, self.kept, labels, loss, pos_label, error_above)

    def calibration(self, n_candidates: int, elementary: bool) -> Calibration:
        return Calibration.of(self.evidence, self.kept, n_candidates, elementary)

    def check_calibrated_on_tasks(self) -> None:
        if self.row_weights is not None:
            raise ValueError(
                "fit(X, y) calibrates for new rows of that one problem, not for other supports. "
                "Pass rows to the estimator itself, or fit it on tasks."
            )


class Scheme:
    """Some groups train the prior. The error on the others' queries gives the bound."""

    purpose: ClassVar[Purpose] = "score"

    def divide(
        self,
        reading: Reading,
        prior_size: float | str,
        needs_targets: bool,
        rng: np.random.Generator,
    ) -> TrainingSet:
        """Blind to the groups' contents. ``needs_targets``: labels or a scale must be learned."""
        summary = reading.summary
        known = reserve_groups(summary.certifiable, auto.prior_size(prior_size, summary), rng)
        if needs_targets and not known.any():  # So even a data-free prior costs a few groups.
            share = 1.0 if len(known) == 1 else min(0.1, _NAMING_GROUPS / len(known))
            known = reserve_groups(summary.certifiable, share, rng)
        return TrainingSet(
            **vars(reading),
            prior=summary.tasks_of(known & (prior_size != 0)),
            bound=summary.tasks_of(~known),
            known=summary.tasks_of(known),
            n_samples=int((~known).sum()),
        )

    def row_format(self, found: RowFormat) -> RowFormat:
        """What a scheme that made the rows itself knows of them."""
        return found

    def known_targets(self, data: TrainingSet) -> np.ndarray:
        return data.known_targets()

    def measure(self, trained: Trained) -> Measured:
        data = trained.data
        default_loss = default_loss_of(trained.runner_at_prior(), data.sample_positions())
        if refusal := trained.refusal or _refusal(trained):
            return Measured(refusal, default_loss.cap)
        kept = self.kept(trained, default_loss)
        evidence = with_best_constant(self.evidence(trained, default_loss), kept)
        return Measured(
            with_frozen_weights(evidence, trained.runner.predictor),
            default_loss.cap,
            least_support=int(data.summary.n_support[data.bound].min()),
            most_classes=int(data.summary.n_classes[data.bound].max()),
            typical_support=int(np.median(data.summary.n_support[data.bound])),
            kept=kept,
        )

    def kept(self, trained: Trained, default_loss: DefaultLoss) -> KeptOutcomes | Refusal:
        if trained.kind == "gibbs" or self.purpose != "score":
            return NOTHING_KEPT
        return trained.with_levels(trained.scored(default_loss)[1])

    def evidence(self, trained: Trained, default_loss: DefaultLoss) -> Evidence:
        data = trained.data
        measured = [trained.scored(default_loss)[0]]
        for seeds in seeds_of_passes(trained)[1:]:
            measured.append(trained.runner.losses(default_loss.losses(), data.bound, seeds))
        return task_evidence(
            trained.kind,
            data.summary,
            data.bound,
            warnings=doubts_about_draws(trained),
            divergence=trained.divergence,
            **default_loss.evidence_fields(np.stack(measured)),
        )


def _refusal(trained: Trained) -> Refusal | None:
    data = trained.data
    if len(data.bound) == 0:
        return NO_BOUND_TASKS
    if trained.kind == "gibbs" and not data.summary.n_support[data.bound].any():
        return Refusal(
            "A task's support picks its draw, so all tasks without one share a draw, which this "
            "bound does not cover. Fit with predictor='draw'."
        )
    return None


def default_loss_of(runner: Runner, known: np.ndarray) -> DefaultLoss:
    """For a regressor, its cap follows the errors on the tasks at ``known``."""
    target = runner.predictor.model.target
    if not isinstance(target, Numbers):
        return DefaultLoss(target)
    errors = []
    for chunk in runner.predictions(known):
        assert isinstance(chunk, NumberPredictions)
        errors.append(np.abs(chunk.answers - chunk.truth))
    return DefaultLoss(target, auto.error_cap(np.concatenate(errors), target.scale))


def seeds_of_passes(trained: Trained) -> list[Any]:
    """For each pass, the seed of each task's draw: a new one for every group, as in the bound."""
    data = trained.data
    if trained.kind != "gibbs":
        return [None]
    groups = np.unique(data.summary.groups[data.bound], return_inverse=True)[1]
    n_passes = min(_MONTE_CARLO_PASSES, math.ceil(_MONTE_CARLO_DRAWS / len(groups)))
    rng = np.random.default_rng(derive_seed(trained.runner.predictor.seed, SeedUse.MONTE_CARLO))
    return list(rng.integers(2**63, size=(n_passes, groups.max() + 1))[:, groups])


def doubts_about_draws(trained: Trained) -> tuple[str, ...]:
    data = trained.data
    counts = np.unique(data.summary.support_hashes[data.bound], return_counts=True)[1]
    # Tasks that share a draw move the error together. Allow that less spread than sampling has.
    are_distinct = (counts * (counts - 1)).sum() <= len(data.bound) / 4
    if are_distinct or trained.kind != "gibbs":
        return ()
    return (
        "Many supports have equal features. With predictor='gibbs' those share one draw, while the "
        "certificate is about a new draw for each task. Use predictor='draw'.",
    )
