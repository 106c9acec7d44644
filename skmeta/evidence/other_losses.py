"""The evidence about any loss, from that about the same tasks' default loss."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..bounds.evidence import Evidence, Refusal
from ..losses import AbsoluteError, ErrorRate, Loss
from ..losses.names import resolve_loss
from ..losses.numbers import Capped
from .claims import Stated
from .kept import Kept


def fitted_evidence(
    evidence: Evidence | Refusal,
    kept: Kept | Refusal,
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
    losses = chosen(kept.outcomes)
    if refusal := _refusal(evidence, kept, chosen, error_above):
        return refusal
    about_kept = replace(evidence, groups=kept.groups)
    return about_loss(about_kept, chosen, losses, chosen._totals(kept.outcomes), kept)


def about_loss(
    evidence: Evidence, loss: Loss, losses: np.ndarray, totals: np.ndarray, kept: Kept
) -> Evidence:
    """``losses`` and ``totals`` are of each of the evidence's tasks, in the loss's own units."""
    if isinstance(loss, ErrorRate):
        return with_commonest_answer(replace(evidence, losses=losses[None]), kept)
    low, high = loss.limits
    remark = loss._remark
    if loss.is_ratio and not totals.any():
        remark = "It is undefined on every one of these tasks, so nothing is known of it."
    return replace(
        evidence,
        losses=np.clip((losses[None] - low) / (high - low), 0, 1),
        totals=totals if loss.is_ratio else None,
        loss=loss.name,
        limits=loss.limits,
        form=loss.form,
        phrase=loss._subject,
        remarks=(remark, *evidence.remarks) if remark else evidence.remarks,
        cap=high if isinstance(loss, Capped) else None,
        capped_share=_capped_share(loss, kept),
        **_guess(loss, kept),
    )


def with_commonest_answer(evidence: Stated, kept: Kept | Refusal) -> Stated:
    """With unbalanced classes, that is harder to beat than guessing at random."""
    if isinstance(kept, Refusal) or not isinstance(evidence, Evidence) or evidence.cap:
        return evidence
    guess = _guess(ErrorRate(), kept)
    return replace(evidence, **guess) if guess["chance"] < evidence.chance - 1e-9 else evidence


def _guess(loss: Loss, kept: Kept) -> dict[str, Any]:
    guess = loss._guess(kept.outcomes, kept.row_shares / (kept.groups.max() + 1))
    if guess is None:
        return {"chance": np.inf, "guess": ""}
    low, high = loss.limits
    return {"chance": max(0.0, float(guess.loss - low) / (high - low)), "guess": guess.rule}


def _capped_share(loss: Loss, kept: Kept) -> float | None:
    if not isinstance(loss, Capped):
        return None
    errors = np.abs(kept.outcomes.answers - kept.outcomes.truth)
    return float(kept.group_means(errors > loss.cap).mean())


def _refusal(
    evidence: Evidence, kept: Kept, loss: Loss, error_above: float | None
) -> Refusal | None:
    if evidence.per_row and not loss.is_mean_of_rows:
        return Refusal(
            f"The loss {loss.name!r} is measured within tasks, and fit(X, y) has only rows. Use "
            "'1-recall' for each class, or 'brier'."
        )
    if evidence.kind == "stages" and loss.is_ratio:
        return Refusal(
            f"The loss {loss.name!r} is a ratio, and stages cover only means. Fit with stages=1, "
            "or pass held-out tasks to skmeta.certify."
        )
    if error_above is not None and not kept.is_whole:
        return Refusal(
            "error_above needs each task's exact loss, and fit kept only a sample of the rows. "
            "Leave out loss=, or pass held-out tasks to skmeta.certify."
        )
    return None
