"""The evidence about any loss, from that about the same tasks' default loss."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..bounds.evidence import Evidence, Refusal
from ..losses import AbsoluteError, ErrorRate, Loss
from ..losses.names import resolve_loss
from ..losses.numbers import Capped
from .claims import Stated
from .kept import KeptOutcomes


def fitted_evidence(
    evidence: Evidence | Refusal,
    kept: KeptOutcomes | Refusal,
    labels: np.ndarray | None,
    loss: Any,
    pos_label: Any,
    error_above: float | None = None,
) -> Evidence | Refusal:
    """From what a fit kept. ``labels`` are those of a shared head."""
    if isinstance(evidence, Refusal) or (loss is None and pos_label is None):
        return evidence

    def known_labels() -> list[Any]:
        if labels is not None:
            return labels.tolist()
        if isinstance(kept, Refusal):
            raise ValueError(kept.reason)
        return kept.outcomes.labels or []

    cap = evidence.cap
    target = "classes" if cap is None else "numbers"
    chosen = resolve_loss(loss, pos_label, target, known_labels, cap)
    if chosen == (AbsoluteError(cap) if cap else ErrorRate()) and not evidence.loss_scale:
        return evidence
    if isinstance(kept, Refusal):
        return kept
    losses, totals = chosen(kept.outcomes), chosen._totals(kept.outcomes)
    if refusal := _refusal(evidence, kept, chosen, error_above):
        return refusal
    about_kept = replace(evidence, groups=kept.groups)
    if kept.is_erased is not None and chosen._needs_classes:
        losses = np.where(kept.is_erased, chosen.limits[1], losses)
        totals = np.where(kept.is_erased, 1.0, totals)
        remark = "Forgotten ids count as the worst case, as their classes are no longer known."
        about_kept = replace(about_kept, remarks=(*about_kept.remarks, remark))
    return about_loss(about_kept, chosen, losses, totals, kept)


def about_loss(
    evidence: Evidence, loss: Loss, losses: np.ndarray, totals: np.ndarray, kept: KeptOutcomes
) -> Evidence:
    """``losses`` and ``totals`` are of each of the evidence's tasks, in the loss's own units."""
    is_pooled = kept.fullness is not None and loss._pools_rows
    fullness: Any = kept.fullness if is_pooled else 1.0
    if isinstance(loss, ErrorRate):
        changed = replace(evidence, losses=fullness * losses[None], totals=kept.fullness)
        return with_best_constant(changed, kept)
    low, high = loss.limits
    remark = "" if is_pooled and loss.is_ratio else loss._remark
    if loss.is_ratio and not totals.any():
        remark = "It is undefined on every one of these tasks, so nothing is known of it."
    return replace(
        evidence,
        losses=fullness * np.clip((losses[None] - low) / (high - low), 0, 1),
        totals=fullness * totals if loss.is_ratio or is_pooled else None,
        loss=loss.name,
        limits=loss.limits,
        form=loss.form,
        phrase=loss._subject,
        remarks=(remark, *evidence.remarks) if remark else evidence.remarks,
        cap=high if isinstance(loss, Capped) else None,
        capped_share=_capped_share(loss, kept),
        **_guess(loss, kept),
    )


def with_best_constant(evidence: Stated, kept: KeptOutcomes | Refusal) -> Stated:
    """The commonest class or the median may be harder to beat than chance or the mean."""
    if isinstance(kept, Refusal) or not isinstance(evidence, Evidence):
        return evidence
    guess = _guess(AbsoluteError(evidence.cap) if evidence.cap else ErrorRate(), kept)
    return replace(evidence, **guess) if guess["chance"] < evidence.chance - 1e-9 else evidence


def _guess(loss: Loss, kept: KeptOutcomes) -> dict[str, Any]:
    shares = kept.row_shares
    if kept.fullness is not None and loss._pools_rows:
        shares = shares * kept.fullness[kept.outcomes.task_of_row]
    if kept.is_erased is not None:
        shares = shares * ~kept.is_erased[kept.outcomes.task_of_row]
    guess = loss._guess(kept.outcomes, shares / shares.sum()) if shares.any() else None
    if guess is None:
        return {"chance": np.inf, "guess": ""}
    low, high = loss.limits
    return {"chance": max(0.0, float(guess.loss - low) / (high - low)), "guess": guess.rule}


def _capped_share(loss: Loss, kept: KeptOutcomes) -> float | None:
    if not isinstance(loss, Capped):
        return None
    errors = np.abs(kept.outcomes.answers - kept.outcomes.truth)
    return float(kept.group_means(errors > loss.cap).mean())


def _refusal(
    evidence: Evidence, kept: KeptOutcomes, loss: Loss, error_above: float | None
) -> Refusal | None:
    if evidence.per_row and not loss.is_mean_of_rows:
        return Refusal(
            f"The loss {loss.name!r} is measured within tasks, and fit(X, y) has only rows. Use "
            "'1-recall' for each class, or 'brier'."
        )
    if evidence.kind == "stages" and loss.is_ratio:
        return Refusal(
            f"The loss {loss.name!r} is a ratio, and stages cover only means. Fit it again, "
            "or pass held-out tasks to skmeta.certify."
        )
    if error_above is not None and not kept.is_whole:
        return Refusal(
            "error_above needs each task's exact loss, and fit kept only a sample of the rows. "
            "Leave out loss=, or pass held-out tasks to skmeta.certify."
        )
    return None
