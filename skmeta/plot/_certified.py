"""One way to ask an estimator, pipeline, search or adapted classifier for its certificate."""

from typing import Any

from ..bounds import Certificate
from ..certification.selection import get_certificate
from ..estimators.few_shot import BaseFewShot


def certificate_of(fitted: Any, delta: float, n_candidates: int) -> Certificate:
    if isinstance(fitted, BaseFewShot):
        return fitted.certificate_(delta, n_candidates=n_candidates)
    return get_certificate(fitted, delta, n_candidates=n_candidates)


def axis_label(certificate: Certificate) -> str:
    return f"Bound on the {certificate.loss}"
