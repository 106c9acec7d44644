"""The scheme that also calibrates a certificate for one given task, which adapts to all its rows.

Each held-out task gets a difficulty from its support alone. How their errors compare with their
difficulties then bounds the error of a task like them.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..bounds.claim import Claim, TaskLikeOthers
from ..evidence.designs import HeldOut
from ..evidence.evidence import CalibratedEvidence, Doubts, Evidence, Refusal
from ..learners.predictor import Predictor
from ..learners.remembering import RELEVANCE
from ..learners.variational import is_worth_splitting
from ..networks.batch import Stage
from ..networks.runtime import SeedUse, derive_seed
from ..tasks.packed import PackedTasks
from .scheme import Measured, Scheme, Trained

_LEAST_DIFFICULTY = 0.05
_MOST_TASKS = 2000  # More would cost a pass each, and hardly tighten the bound.
_ALL_WERE_SPLIT = Refusal(
    "This support is too small to split, and no certified task had one as small. Fit on tasks with "
    "supports like this one, or use task_bound='split'."
)
_NOT_HELD_OUT = Refusal(
    "A calibrated bound needs tasks that no part of the model was trained on. Fit on tasks, with "
    "the default prior_size and prior_std, or use task_bound='split'."
)
_STOPPED = Refusal(
    "A calibrated bound needs a number of tasks that was fixed in advance, but blocks of rows are "
    "dealt until a class runs out. Cut tasks that share no rows yourself, or use "
    "task_bound='split'."
)


@dataclass(frozen=True)
class CalibratedScheme(Scheme):
    """Measures as the usual scheme does, and then each held-out task's difficulty."""

    skips_split_tasks: bool = False  # Supports large enough to split certify themselves.

    def measure(self, trained: Trained) -> Measured:
        measured = super().measure(trained)
        for_one_task = _calibrate(trained, measured.evidence, self.skips_split_tasks)
        return replace(measured, for_one_task=for_one_task)


def _calibrate(
    trained: Trained, evidence: Evidence | Refusal, skips_split_tasks: bool
) -> CalibratedEvidence | Refusal:
    """Calibrate on one task of each certified group. ``evidence`` is about the average task."""
    if isinstance(evidence, Refusal):
        return evidence
    if not isinstance(trained.design, HeldOut):
        return _NOT_HELD_OUT
    if evidence.design.stopped:
        return _STOPPED
    summary = trained.data.summary
    rng = np.random.default_rng(derive_seed(trained.runner.predictor.seed, SeedUse.MONTE_CARLO))
    shuffled = rng.permutation(trained.data.bound)
    chosen = np.sort(shuffled[np.unique(summary.groups[shuffled], return_index=True)[1]])
    if skips_split_tasks:
        chosen = chosen[~is_worth_splitting(summary.n_support[chosen], summary.n_classes[chosen])]
        chosen = np.sort(rng.permutation(chosen)[:_MOST_TASKS])
    if len(chosen) == 0:
        return _ALL_WERE_SPLIT
    losses = np.zeros(len(summary.groups))
    losses[trained.data.bound] = evidence.losses[0]
    totals = losses[chosen] * summary.n_query[chosen]
    average = evidence.claim
    return CalibratedEvidence(
        claim=Claim(TaskLikeOthers(average, len(chosen)), average.loss, provisos=average.provisos),
        doubts=Doubts(evidence.doubts.warnings),
        guess=evidence.guess,
        n_errors=totals.round() if average.loss.is_error_rate else totals,
        n_queries=summary.n_query[chosen],
        n_support=summary.n_support[chosen],
        difficulties=np.concatenate(trained.runner.on_tasks(chosen).run(_difficulties)),
    )


def difficulty(report: dict[str, Tensor]) -> np.ndarray:
    """Return how badly each task's support was fitted, from the report of adapting to it.

    Any rule is valid here. A more telling one gives a tighter bound.
    """
    if "trust" in report:
        misfit = (report["trust"] * report["leave_one_out_errors"]).sum(1) / 2
    elif RELEVANCE in report:  # A memory had no support to fit.
        misfit = torch.ones(len(report[RELEVANCE]))
    else:
        misfit = report["loss"][:, -1] if "loss" in report else report["adapted_meta_loss"]
    return _LEAST_DIFFICULTY + misfit.cpu().double().numpy()


def evidence_for_task(
    calibration: CalibratedEvidence | Refusal | None,
    n_support: int,
    report: dict[str, Tensor],
    doubts: tuple[str, ...],
) -> CalibratedEvidence | Refusal:
    """Apply a fit's calibration to one new task, given the report of adapting to it."""
    if not isinstance(calibration, CalibratedEvidence):
        return calibration or _NOT_HELD_OUT
    least = int(calibration.n_support.min())
    most = int(calibration.n_support.max())
    if not least <= n_support <= most:
        sizes = f"{least}" if least == most else f"{least} to {most}"
        return Refusal(
            f"This support has {n_support} rows, but the bound was calibrated on supports of "
            f"{sizes}. Fit on tasks with supports like this one, or use task_bound='split'."
        )
    (task_difficulty,) = difficulty(report)
    if report.get("has_left_prior", False) or task_difficulty > calibration.difficulties.max():
        doubts += (
            "This task does not look like the held-out ones: it has left the learned prior, or is "
            "harder than all of them. Use task_bound='split', which holds for any task.",
        )
    return replace(
        calibration, difficulty=float(task_difficulty), doubts=calibration.doubts.also(*doubts)
    )


def _difficulties(
    predictor: Predictor, packed: PackedTasks, stage: Stage, seeds: Any
) -> np.ndarray:
    values = np.zeros(len(packed))
    with predictor.answering(packed.rows, len(packed.index)):
        for part in predictor.adapted_batches(packed, stage, seeds):
            values[part.batch.tasks] = difficulty(part.adapted.report)
    return values
