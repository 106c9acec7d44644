"""The one place where a claim becomes a sentence."""

import math
from decimal import ROUND_CEILING, Decimal, localcontext
from typing import Any, Literal

# How a bound reads. A "complement" is one minus a score, and a "gap" is to a baseline.
Form = Literal["rate", "number", "complement", "rate gap", "number gap"]
SCALED_LOSS = "scaled cross-entropy"


def sentence(claim: Any, estimated_by: str = "") -> str:
    """``claim`` is a `Certificate`. With ``estimated_by``, it is only an estimate by that."""
    if estimated_by:
        opening = f"By {estimated_by}, {_statement(claim, 'is probably')}."
        parts = [opening, "This is approximate, and not a certificate."]
    else:
        with localcontext(prec=400):  # Enough that no delta is rounded to certainty.
            confidence = format((100 - 100 * Decimal(repr(claim.delta))).normalize(), "f")
        parts = [f"With probability {confidence}%, {_statement(claim, 'is')}."]
    if claim.capped_share is not None:
        parts.append(f"The cap cut {claim.capped_share:.1%} of the measured errors.")
    if claim.loss == SCALED_LOSS and claim.error_bound is not None:
        parts.append(f"So the expected error is at most {as_percentage(claim.error_bound)}.")
    if claim.n_candidates > 1:
        parts.append(f"This allows for a choice among {claim.n_candidates} candidates.")
    parts += claim.remarks
    has_kl_bound = claim.limits is not None and claim.kl_bound < claim.limits[1]
    if has_kl_bound and not estimated_by and not claim.form.endswith("gap"):
        parts.append(f"(The plain kl-inverse gives {_figure(claim, claim.kl_bound)}.)")
    return " ".join(parts)


def _statement(claim: Any, verb: str) -> str:
    if not claim.form.endswith("gap"):
        side = "least" if claim.form == "complement" else "most"
        return f"{claim.subject} {verb} at {side} {_figure(claim, claim)}"
    size = rounded_up(claim, claim.form).removeprefix("-").replace("%", " points")
    subject = claim.subject.removesuffix(",")
    if claim < 0:
        return f"the model beats the baseline by at least {size} in {subject}"
    return f"the model trails the baseline by at most {size}, if at all, in {subject}"


def _figure(claim: Any, bound: float) -> str:
    """Rounded to the safe side."""
    if claim.form == "complement":
        return f"{1 - _round_up(bound, 3):.1%}"
    if claim.loss == SCALED_LOSS:
        return f"{_round_up(bound, 4):.4f}"
    return rounded_up(bound, claim.form)


def as_text(claim: Any) -> str:
    """The bound on the loss, rounded up."""
    return as_percentage(claim) if claim.form == "complement" else _figure(claim, claim)


def is_rate(form: Form) -> bool:
    return not form.startswith("number")


def rounded_up(value: float, form: Form) -> str:
    if is_rate(form):
        return as_percentage(value)
    with localcontext(prec=3, rounding=ROUND_CEILING):
        return f"{float(+Decimal(repr(float(value)))):g}"


def as_measured(value: float, form: Form) -> str:
    return f"{value:.1%}" if is_rate(form) else f"{float(f'{value:.3g}'):g}"


def as_percentage(value: float) -> str:
    return f"{_round_up(value, 3):.1%}"


def _round_up(value: float, digits: int) -> float:
    return math.ceil(Decimal(repr(float(value))) * 10**digits) / 10**digits
