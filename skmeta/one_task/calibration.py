"""Calibrating, on the bound's tasks, a certificate for one task that adapts to all its rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..adaptation.predictor import Predictor
from ..bounds.calibrated_evidence import CalibratedEvidence
from ..bounds.evidence import Evidence, Refusal
from ..evidence.claims import proviso_of
from ..fitting.scheme import Measured, Scheme, Trained
from ..learners.variational import is_worth_splitting
from ..networks.batch import Stage
from ..networks.runtime import SeedUse, autograd_enabled, derive_seed
from ..tasks.packed import PackedTasks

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
_DRAWN_ALIKE = (
    "This task was drawn as the certified ones were, with its support's size and classes."
)
_NOT_PICKED = "This task was not picked for how it looks, nor for its bound."
_ROWS_ALIKE = (
    "Given a task and its support, its queries and its future rows are independent and alike."
)


@dataclass(frozen=True)
class CalibratedScheme(Scheme):
    skips_split_tasks: bool = False  # They have a certificate of their own.

    def measure(self, trained: Trained) -> Measured:
        measured = super().measure(trained)
        for_one_task = calibrate(trained, measured.evidence, self.skips_split_tasks)
        return replace(measured, for_one_task=for_one_task)


def calibrate(
    trained: Trained, evidence: Evidence | Refusal, skips_split_tasks: bool
) -> CalibratedEvidence | Refusal:
    """``evidence`` is for the average task, and brings its assumptions and doubts."""
    if isinstance(evidence, Refusal):
        return evidence
    if trained.kind != "held-out":
        return _NOT_HELD_OUT
    if evidence.stopped:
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
    return CalibratedEvidence(
        totals.round() if evidence.cap is None else totals,
        summary.n_query[chosen],
        summary.n_support[chosen],
        np.concatenate(trained.runner.run(_difficulties, chosen)),
        chance=evidence.chance,
        cap=evidence.cap,
        assumptions=(_DRAWN_ALIKE, _NOT_PICKED, _ROWS_ALIKE, *evidence.assumptions),
        warnings=evidence.warnings,
        about=f"new rows of this task{proviso_of(evidence)}",
    )


def difficulty(report: dict[str, Tensor]) -> np.ndarray:
    """Of each task, from adapting to its support. Any rule is valid; a telling one is tighter."""
    if "trust" in report:
        misfit = (report["trust"] * report["leave_one_out_errors"]).sum(1) / 2
    else:
        misfit = report["loss"][:, -1] if "loss" in report else report["adapted_meta_loss"]
    return _LEAST_DIFFICULTY + misfit.cpu().double().numpy()


def for_task(
    calibration: CalibratedEvidence | Refusal | None,
    n_support: int,
    report: dict[str, Tensor],
    doubts: tuple[str, ...],
) -> CalibratedEvidence | Refusal:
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
    (own,) = difficulty(report)
    if report.get("has_left_prior", False) or own > calibration.difficulties.max():
        doubts += (
            "This task does not look like the held-out ones: it has left the learned prior, or is "
            "harder than all of them. Use task_bound='split', which holds for any task.",
        )
    return replace(calibration, difficulty=float(own), warnings=(*calibration.warnings, *doubts))


def _difficulties(
    predictor: Predictor, packed: PackedTasks, stage: Stage, seeds: Any
) -> np.ndarray:
    values = np.zeros(len(packed))
    with autograd_enabled(), torch.no_grad():
        for part in predictor.adapted_batches(packed, stage, seeds):
            values[part.batch.tasks] = difficulty(part.adapted.report)
    return values
