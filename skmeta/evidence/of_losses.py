"""Turning scores into `Evidence`: for a model's default loss, and for any other."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..bounds.claim import NewId
from ..losses.base import Guess, Loss
from ..losses.classes import ErrorRate
from ..losses.names import resolve_loss
from ..losses.numbers import AbsoluteError, Capped
from ..tasks.predictions import Predicted
from ..tasks.targets import Numbers, Target
from .evidence import CertifiedSamples, Evidence, Refusal, required
from .fixed_threshold import Threshold
from .pooled import pooled_evidence
from .scoring import KeptOutcomes, Measure, Scores


@dataclass(frozen=True)
class DefaultLoss:
    """The loss that a fit measures on every row: the error rate, or the capped absolute error."""

    target: Target
    cap: float | None = None  # Of a regressor's errors.

    def measures(self) -> list[Measure]:
        """Return the loss, and for numbers two more measures that put its value in context."""
        if self.cap is None:
            return [ErrorRate()]
        return [AbsoluteError(self.cap), self._share_capped, self._error_of_mean]

    def evidence(self, samples: CertifiedSamples, measured: np.ndarray) -> Evidence:
        """Return the evidence in values of the `measures`, of shape (passes, measures, tasks)."""
        if self.cap is None:
            return samples.with_losses(measured[:, 0])
        return samples.with_claim(loss=AbsoluteError(self.cap).claimed).with_losses(
            measured[:, 0] / self.cap,
            capped_share=float(measured[:, 1].mean()),
            guess=Guess("always answering the mean", float(measured[:, 2].mean())),
        )

    def _share_capped(self, predicted: Predicted) -> np.ndarray:
        return predicted.task_means(predicted.errors(predicted.y_true) > self.cap)

    def _error_of_mean(self, predicted: Predicted) -> np.ndarray:
        assert isinstance(self.target, Numbers) and self.cap is not None
        constant = np.full_like(predicted.values, self.target.centre)
        return AbsoluteError(self.cap)(replace(predicted, values=constant))


def default_loss_for(cap: float | None) -> Loss:
    """Return the default loss of a model whose errors have this cap; a classifier's have none."""
    return ErrorRate() if cap is None else AbsoluteError(cap)


def evidence_of_scores(samples: CertifiedSamples, scores: Scores) -> Evidence:
    """Return the evidence that the scores of these samples give about their loss."""
    loss, kept = scores.loss, scores.kept
    low, high = loss.limits
    losses = np.clip((scores.losses - low) / (high - low), 0, 1)
    totals = scores.totals if loss.is_ratio else None
    claimed = loss.claimed

    if kept.pooling_weights is not None and loss.pools_rows:
        # Rows count alike, so the claim is about a ratio: the tasks' losses over their sizes.
        losses, totals = kept.pooling_weights * losses, kept.pooling_weights * scores.totals
        claimed = replace(claimed, is_ratio=True, remark="" if loss.is_ratio else claimed.remark)
    elif isinstance(scope := samples.claim.scope, NewId):  # This loss counts each id once.
        samples = samples.with_claim(scope=replace(scope, pooled_up_to=None))
    if loss.is_ratio and not scores.totals.any():
        samples = replace(samples, claim=samples.claim.with_caveat("undefined"))

    evidence = samples.with_claim(loss=claimed).with_losses(
        losses[None], totals=totals, capped_share=_capped_share(loss, kept)
    )
    if claimed.is_error_rate:
        return with_best_guess(evidence, kept)
    return replace(evidence, guess=_best_guess(loss, kept))


@dataclass(frozen=True)
class Question:
    """What the user asks a certificate about, in the arguments of ``certificate_``."""

    loss: Any = None
    pos_label: Any = None
    error_above: float | None = None
    pooled: bool = False
    threshold: Threshold | None = None  # Of a FixedThresholdClassifier around the model.


def evidence_of_kept(
    evidence: Evidence | Refusal,
    kept: KeptOutcomes | Refusal,
    labels: np.ndarray | None,
    question: Question,
) -> Evidence:
    """Return a fit's evidence about the loss that the user names, or raise its refusal.

    ``evidence`` is about the default loss, and any other is scored on the rows that were ``kept``.
    ``labels`` are those of a shared head.
    """
    evidence = required(evidence)
    is_plain = not question.pooled and question.threshold is None
    if is_plain and question.loss is None and question.pos_label is None:
        return evidence

    def known_labels() -> list[Any]:
        if labels is not None:
            return labels.tolist()
        return required(kept).outcomes.labels or []

    cap = evidence.claim.loss.cap
    target = "classes" if cap is None else "numbers"
    chosen = resolve_loss(question.loss, question.pos_label, target, known_labels, cap)
    if is_plain and chosen == default_loss_for(cap) and not evidence.claim.loss.scaling:
        return evidence

    kept = required(kept)
    check_losses_are_exact(kept.is_whole, question.error_above)
    samples = CertifiedSamples(
        claim=evidence.claim, design=evidence.design, groups=kept.groups, doubts=evidence.doubts
    )
    return evidence_of_outcomes(samples, kept, chosen, question)


def evidence_of_outcomes(
    samples: CertifiedSamples, kept: KeptOutcomes, loss: Loss, question: Question
) -> Evidence:
    """Score kept rows by this loss, and return the evidence that they give."""
    if question.threshold is not None:
        kept = replace(kept, outcomes=question.threshold.applied_to(kept.outcomes))
        samples = samples.with_claim(threshold=str(question.threshold))
    is_unknown = kept.is_erased
    if not (loss.needs_classes or question.threshold or question.pooled):
        is_unknown = None
    if is_unknown is not None:
        samples = replace(samples, claim=samples.claim.with_caveat("forgotten ids"))
    if question.pooled and not (samples.design.per_row and loss.is_mean_of_rows):
        return pooled_evidence(samples, kept, loss, is_unknown)

    scores = Scores.of_kept(loss, kept)
    samples.design.check_covers(loss)
    if is_unknown is not None:
        losses = np.where(is_unknown, loss.limits[1], scores.losses)
        scores = replace(scores, losses=losses, totals=np.where(is_unknown, 1.0, scores.totals))
    return evidence_of_scores(samples, scores)


def check_losses_are_exact(are_exact: bool, error_above: float | None) -> None:
    """Refuse to count the tasks above a level by losses that were measured on a sample of rows."""
    if error_above is not None and not are_exact:
        raise ValueError(
            "error_above needs each task's exact loss, and fit has this loss only for a sample of "
            "the rows. Pass held-out tasks to skmeta.certify."
        )


def with_best_guess(evidence: Evidence, kept: KeptOutcomes | Refusal) -> Evidence:
    """Compare the default loss with the commonest class or the median, if harder to beat."""
    if isinstance(kept, Refusal):
        return evidence
    best = _best_guess(default_loss_for(evidence.claim.loss.cap), kept)
    tolerance = 1e-9 * evidence.claim.limits[1]
    if best is None or (evidence.guess and best.loss >= evidence.guess.loss - tolerance):
        return evidence
    return replace(evidence, guess=best)


def _best_guess(loss: Loss, kept: KeptOutcomes) -> Guess | None:
    """Return the best rule without a model, on the kept rows whose targets are still known."""
    shares = kept.row_shares
    task_of_row = kept.outcomes.task_of_row
    if kept.pooling_weights is not None and loss.pools_rows:
        shares = shares * kept.pooling_weights[task_of_row]
    if kept.is_erased is not None:
        shares = np.where(kept.is_erased[task_of_row], 0.0, shares)
    guess = loss.best_guess(kept.outcomes, shares / shares.sum()) if shares.any() else None
    if guess is None:
        return None
    return Guess(guess.rule, max(loss.limits[0], float(guess.loss)))


def _capped_share(loss: Loss, kept: KeptOutcomes) -> float | None:
    if not isinstance(loss, Capped):
        return None
    errors = np.abs(kept.outcomes.answers - kept.outcomes.truth)
    return float(kept.group_means(errors > loss.cap).mean())
