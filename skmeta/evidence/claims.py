"""What a certificate is about, and what it assumes, in words."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ..adaptation.predictor import Predictor
from ..bounds.evidence import Evidence, Kind, Refusal
from ..independence.doubts import class_doubts, independence_doubts, level_doubts, reused_classes
from ..independence.seen import SeenData
from ..independence.summary import TaskSummary, repeated_share
from ..tasks.predictions import Predictions, group_mean
from .measuring import DefaultLoss

Stated = TypeVar("Stated", bound=Evidence | Refusal)
EARLIER_STEPS = (
    "This certificate is void if an earlier step, such as a scaler or feature selection, learned "
    "from these rows. skmeta.get_certificate(pipeline) checks that."
)
_SUBJECTS = {
    "classes": "a new task with {} (unseen classes)",
    "rows": "a new task with {} (same classes, unseen rows)",
    "episodes": "a new episode with {} from this same pool",
}
_SAMPLING = {
    "classes": "The pool's classes and future ones are drawn independently from one population.",
    "rows": "Within each class, the pool's rows and future ones are independent and alike.",
    "episodes": "Future episodes are cut from this same pool; nothing is said of other rows.",
}
NO_LEAK = "Nothing that made the features or the starting network learned from these samples."


def task_evidence(
    kind: Kind,
    summary: TaskSummary,
    positions: np.ndarray,
    *,
    assumptions: tuple[str, ...] = (),
    warnings: tuple[str, ...] = (),
    seen: SeenData | None = None,
    **details: Any,
) -> Evidence:
    """Evidence about the tasks at ``positions``. ``details`` hold at least their ``losses``.

    ``seen`` is what the model's fit saw, if these tasks came later.
    """
    groups = np.unique(summary.groups[positions], return_inverse=True)[1]
    novel, doubts = summary.novel(positions), independence_doubts(summary, positions)
    if len(novel) > 1:
        doubts.append(
            "The certified tasks were sampled in different ways. Certify each kind apart."
        )
    novelty = "episodes" if "episodes" in novel else next(iter(novel)) if len(novel) == 1 else None
    is_grouped = groups.max() + 1 < len(groups)
    unit = "groups" if is_grouped else "tasks"
    subject = "a task of a new group (each group counting once)" if is_grouped else "a new task"
    subject += " with {}"
    sampling = f"These {unit} and future ones are drawn independently from one distribution."
    subject = _SUBJECTS.get(novelty or "", subject)
    if doubts_of_classes := class_doubts(summary, positions, seen):
        subject = "a new task with {} (of classes that may have been seen)"
    elif reused_classes(summary, positions, seen).labels:
        subject = "a new task with {} (unseen classes, if those that share a number are others)"
    guessing = 1 - 1 / np.maximum(2, summary.n_labels[positions])
    details.setdefault("chance", group_mean(guessing, groups))
    return Evidence(
        kind,
        groups=groups,
        about=subject.format(_supports(summary, positions)),
        queries=_counted(summary.n_query[positions], "query row"),
        level_warnings=level_doubts(summary, positions),
        assumptions=(
            _SAMPLING.get(novelty or "", sampling),
            "A future task's support is sized and chosen as theirs were.",
            NO_LEAK,
            *assumptions,
        ),
        warnings=(*doubts, *doubts_of_classes, *warnings),
        stopped="rows" in novel,
        **details,
    )


def _supports(summary: TaskSummary, positions: np.ndarray) -> str:
    sizes = summary.n_support[positions]
    rows = _counted(sizes, "labelled row")
    if summary.have_one_support(positions):
        return f"the same {rows} as these"
    if summary.is_shuffled[positions].all() and sizes.any():
        rows += " picked at random"
    if sizes.min() < sizes.max():
        rows += f" (averaged over the sizes in these tasks, typically {int(np.median(sizes))})"
    return rows


def _counted(counts: np.ndarray, noun: str) -> str:
    if counts.min() < counts.max():
        return f"{counts.min()} to {counts.max()} {noun}s"
    return f"1 {noun}" if counts[0] == 1 else f"{counts[0]} {noun}s"


def with_proviso(evidence: Stated, part: str) -> Stated:
    """Have the sentence say what it assumes of a ``part`` that was fitted out of our sight."""
    if not isinstance(evidence, Evidence):
        return evidence
    proviso = f"provided that {part} learned from none of the certified data"
    return replace(evidence, about=f"{evidence.about.removesuffix(',')}, {proviso},")


def proviso_of(evidence: Evidence) -> str:
    """What `with_proviso` added, if anything."""
    return "".join(evidence.about.partition(", provided that ")[1:])


def with_frozen_weights(evidence: Stated, predictor: Predictor) -> Stated:
    """Frozen weights were trained elsewhere, or there would be no point in keeping them."""
    body = predictor.model.network.body
    if sum(1 for _ in body.parameters()) == len(body.names):
        return evidence
    return with_proviso(evidence, "the frozen network")


def row_evidence(
    kind: Kind,
    predictions: Predictions,
    default_loss: DefaultLoss,
    *,
    assumptions: tuple[str, ...],
    n_classes: int,
    **details: Any,
) -> Evidence:
    """Evidence from predictions in which each row is a sample."""
    measured = np.stack([loss(predictions) for loss in default_loss.losses()])
    guessing: dict[str, Any] = {"chance": 1 - 1 / max(2, n_classes)}
    return Evidence(
        kind,
        groups=np.arange(len(predictions.sizes)),
        assumptions=(*assumptions, NO_LEAK),
        per_row=True,
        **guessing | default_loss.evidence_fields(measured[None]) | details,
    )


def repeated_rows(hashes: np.ndarray, distinctive: bool) -> tuple[str, ...]:
    _, places, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    share = repeated_share(places, counts[places] > 1)
    if not distinctive or share <= 0.01:
        return ()
    return (
        f"{share:.0%} of the rows have copies, so they do not look independent. Remove "
        "the copies; do not oversample before fitting.",
    )
