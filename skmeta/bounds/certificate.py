"""The object that users get: a number that knows what it bounds."""

from dataclasses import dataclass, fields, replace
from typing import Any

from .._pickling import Versioned
from . import small_print, wording
from .claim import Bound, Claim, Form, NextPeriod
from .kl import kl_shift_bound
from .summary import Summary, summary_of


class CertificateWarning(UserWarning):
    """An assumption behind a certificate looks broken."""


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Certificate(Versioned, float):
    """An upper bound on a loss, so lower is better. It is a float that prints as a sentence.

    `summary` gives the rest.

    Attributes
    ----------
    subject : str
        What is bounded.
    delta : float
        The bound fails with at most this probability.
    empirical, complexity, stability : float
        The parts that add up to the bound: the measured loss, the price of having a finite sample
        and of learning from it, and the price of scoring support rows.
    n : int
        Independent samples behind the bound.
    n_candidates : int
        How many fits the bound allows you to have chosen among.
    loss, method : str
        The loss, and the inequality used.
    divergence : float
        Nats paid for moving from the prior; 0 for held-out samples.
    kl_bound : float
        What the plain kl-inverse, solved with CVXPY, gives. It is for comparison only, and is the
        top of the loss's range where that inequality does not apply.
    error_bound : float or None
        The bound on the error rate that follows; None for a share of bad tasks, and for a
        regressor.
    cap, capped_share : float or None
        For a loss in the target's units: the most that one row counts, and the share of the
        measured errors that were larger.
    limits : (float, float) or None
        The least and the most that a task's loss can be; None for a ratio, such as recall.
    form : str
        How the sentence words the bound: as a "rate", a "number", the "complement" of a score, or
        a "rate gap" or "number gap" to a baseline.
    remarks : tuple of str
        What makes the sentence precise.
    assumptions, warnings : tuple of str
        What must hold, and what looks wrong.
    """

    subject: str
    delta: float
    empirical: float
    complexity: float
    stability: float
    n: int
    n_candidates: int
    loss: str
    method: str
    divergence: float
    kl_bound: float
    error_bound: float | None
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    cap: float | None
    capped_share: float | None
    limits: tuple[float, float] | None
    form: Form
    remarks: tuple[str, ...]
    # The attributes above are made from these two by `make_certificate`, for users to read.
    claim: Claim
    bound: Bound

    def __new__(cls, value: float, **details: Any) -> "Certificate":
        if details and "claim" not in details:  # Unpickling gives the details afterwards.
            raise TypeError(
                "A Certificate cannot be built from its words. To get one back, store it with "
                "pickle, or store its model."
            )
        certificate = super().__new__(cls, value)
        vars(certificate).update(details)
        return certificate

    def summary(self) -> Summary:
        """Return the sentence with a small table: the figures behind it, and what it assumes.

        It prints as text, and a notebook shows it as HTML.
        """
        return summary_of(self.claim, self.bound, self.warnings)

    def to_dict(self) -> dict[str, Any]:
        """Return the bound, as ``"value"``, and every attribute, in types that JSON can hold."""
        details: dict[str, Any] = {"value": float(self)}
        for field in fields(self):
            if field.name not in ("claim", "bound"):
                value = getattr(self, field.name)
                details[field.name] = list(value) if isinstance(value, tuple) else value
        return details

    def under_shift(self, *, kl: float) -> "Certificate":
        """Return the bound for a future that differs from the certified one by ``kl`` nats or less.

        ``kl`` bounds KL(future ‖ certified) between the distributions of the samples. If no task
        becomes more than twice as likely, it is at most log 2. It holds for every ``kl`` at once.
        """
        if self.limits is None:
            raise ValueError(
                f"The loss {self.loss!r} is a ratio, which a small shift can move by any amount. "
                "Certify a mean, such as a skmeta.losses.Cost."
            )
        if self.claim.shift is not None:
            raise ValueError("Shifts do not add up. Call under_shift on the original certificate.")

        low, high = self.limits
        share = min(1.0, max(0.0, (self - low) / (high - low)))
        value = max(float(self), self.claim.in_units(kl_shift_bound(share, kl)))
        shifted = replace(
            self.bound,
            value=value,
            complexity=self.complexity + (value - self),
            kl_value=high,
            error_bound=value if self.claim.is_about_error_rate else None,
            method=f"{self.method}, under a shift",
        )
        return make_certificate(replace(self.claim, shift=float(kl)), shifted, self.warnings)

    def __str__(self) -> str:
        warnings = [f"Warning: {text}" for text in self.warnings]
        return "\n".join([wording.sentence(self.claim, self.bound), *warnings])

    def __repr__(self) -> str:
        return f"Certificate({float(self)!r}, delta={self.delta}, n={self.n}, loss={self.loss!r})"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def make_certificate(claim: Claim, bound: Bound, warnings: tuple[str, ...] = ()) -> Certificate:
    """Join a claim and its bound into a certificate. Every certificate is made here."""
    is_mean_of_samples = not (claim.loss.is_ratio or isinstance(claim.scope, NextPeriod))
    return Certificate(
        bound.value,
        subject=wording.subject(claim),
        delta=bound.delta,
        empirical=bound.measured,
        complexity=bound.complexity,
        stability=bound.stability,
        n=bound.n,
        n_candidates=claim.n_candidates,
        loss=wording.loss_name(claim),
        method=bound.method,
        divergence=bound.divergence,
        kl_bound=bound.kl_value,
        error_bound=bound.error_bound,
        assumptions=small_print.assumptions(claim),
        warnings=tuple(dict.fromkeys(warnings + small_print.notices(claim))),
        cap=claim.loss.cap if claim.level is None else None,
        capped_share=bound.capped_share,
        limits=claim.limits if is_mean_of_samples else None,
        form=claim.form,
        remarks=small_print.remarks(claim),
        claim=claim,
        bound=bound,
    )
