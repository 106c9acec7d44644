"""One way to ask any model for what its certificate rests on, and to label an axis with it."""

from typing import Any

from ..bounds import Certificate
from ..bounds.base import check_count
from ..bounds.wording import is_rate
from ..certification.held_out import held_out_evidence
from ..certification.selection import selected_evidence
from ..estimators.few_shot import BaseFewShot, adapted_of
from ..estimators.wrappers import is_ours
from ..evidence.evidence import CalibratedEvidence, Evidence, required
from .canvas import as_percent, literal


def evidence_of(
    fitted: Any, tasks: Any, loss: Any, pos_label: Any, n_candidates: int
) -> tuple[Evidence | CalibratedEvidence, int]:
    """From held-out tasks if there are any, else from the fit; and the candidates to pay for."""
    check_count(1, n_candidates=n_candidates)
    if tasks is not None:
        return held_out_evidence(fitted, tasks, loss, pos_label), n_candidates
    if isinstance(fitted, BaseFewShot):
        if loss is not None:
            raise ValueError("One task's certificate is about its default loss. Leave out loss=.")
        return required(adapted_of(fitted).adaptation.evidence), n_candidates
    if not is_ours(fitted):
        raise TypeError(
            f"This needs a fitted skmeta estimator; got {type(fitted).__name__}. Any other model "
            "has a certificate only from held-out tasks: pass those too."
        )
    evidence, n_searched = selected_evidence(fitted, loss, pos_label)
    return evidence, n_candidates * n_searched


def label_bound_axis(axis: Any, certificate: Certificate) -> None:
    axis.set_label_text(literal(f"Bound on the {certificate.loss}"))
    if is_rate(certificate.form):
        as_percent(axis)
