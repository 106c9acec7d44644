"""The object that users get: a number that knows what it bounds."""

from dataclasses import dataclass, fields
from html import escape
from typing import Any

from .kl import kl_shift_bound
from .wording import Form, sentence


class CertificateWarning(UserWarning):
    """An assumption behind a certificate looks broken."""


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Certificate(float):
    """An upper bound on a loss, so lower is better. It is a float that prints as a sentence.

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
        What follows the sentence, to make it precise.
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
    cap: float | None = None
    capped_share: float | None = None
    limits: tuple[float, float] | None = (0.0, 1.0)
    form: Form = "rate"
    remarks: tuple[str, ...] = ()

    def __new__(cls, value: float, **details: Any) -> "Certificate":
        certificate = super().__new__(cls, value)
        vars(certificate).update(details)
        return certificate

    def to_dict(self) -> dict[str, Any]:
        """The bound, as ``"value"``, and every attribute, in types that JSON can hold."""
        details = {field.name: getattr(self, field.name) for field in fields(self)}
        return {"value": float(self)} | {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in details.items()
        }

    def under_shift(self, *, kl: float) -> "Certificate":
        """The bound if the future differs from what was certified by at most ``kl`` nats.

        ``kl`` bounds KL(future ‖ certified) between the distributions of the samples. If no task
        becomes more than twice as likely, it is at most log 2. It holds for every ``kl`` at once.
        """
        if self.limits is None:
            raise ValueError(
                f"The loss {self.loss!r} is a ratio, which a small shift can move by any amount. "
                "Certify a mean, such as a skmeta.losses.Cost."
            )
        if "_unshifted" in vars(self):
            raise ValueError("Shifts do not add up. Call under_shift on the original certificate.")
        low, high = self.limits
        share = kl_shift_bound(min(1.0, max(0.0, (self - low) / (high - low))), kl)
        value = max(float(self), low + (high - low) * share)
        shift = f"drawn from any distribution within {kl:g} nats of the certified one,"
        changes = {
            "subject": f"{self.subject.removesuffix(',')}, {shift}",
            "complexity": self.complexity + (value - self),
            "kl_bound": high,
            "error_bound": value if self.loss == "error" else None,
            "method": f"{self.method}, under a shift",
            "assumptions": (*self.assumptions, f"But the future may differ by {kl:g} nats of KL."),
            "_unshifted": float(self),
        }
        return Certificate(value, **vars(self) | changes)

    def __str__(self) -> str:
        return "\n".join([sentence(self), *(f"Warning: {text}" for text in self.warnings)])

    def __repr__(self) -> str:
        return f"Certificate({float(self)!r}, delta={self.delta}, n={self.n}, loss={self.loss!r})"

    def _repr_html_(self) -> str:
        def cell(value: Any) -> str:
            if isinstance(value, list):
                return "<br>".join(map(cell, value)) or "none"
            return f"{value:.4g}" if isinstance(value, float) else escape(str(value))

        rows = "".join(
            f'<tr><th>{name}</th><td style="text-align:left">{cell(value)}</td></tr>'
            for name, value in self.to_dict().items()
            if name not in ("value", "subject")
        )
        return f"<table><caption>{escape(sentence(self))}</caption>{rows}</table>"
