"""A certificate's small table: the figures behind its sentence, and what it assumes."""

from dataclasses import dataclass
from html import escape
from textwrap import fill

from . import small_print, wording
from .claim import Bound, CalibratedRow, Claim, NewId, NewRow, NewTask, NextPeriod, ThisTask

_WIDTH = 100


@dataclass(frozen=True, repr=False)
class Summary:
    """A Summary holds a certificate's ``sentence``, and ``lines``: a list of texts by heading."""

    sentence: str
    lines: dict[str, list[str]]

    def __repr__(self) -> str:
        indent = max(map(len, self.lines)) + 2
        rows = [
            fill(
                text,
                _WIDTH,
                initial_indent=f"{name * (number == 0):{indent}}",
                subsequent_indent=" " * indent,
            )
            for name, texts in self.lines.items()
            for number, text in enumerate(texts)
        ]
        return "\n".join([fill(self.sentence, _WIDTH), "", *rows])

    def _repr_html_(self) -> str:
        left = 'style="text-align:left;vertical-align:top"'
        cells = {name: "<br>".join(map(escape, texts)) for name, texts in self.lines.items()}
        rows = "".join(
            f"<tr><th {left}>{escape(name)}</th><td {left}>{cell}</td></tr>"
            for name, cell in cells.items()
        )
        # The class keeps a notebook from reading a user's dollar signs as mathematics.
        caption = f"<caption {left}>{escape(self.sentence)}</caption>"
        return f'<table class="tex2jax_ignore mathjax_ignore">{caption}{rows}</table>'


def summary_of(claim: Claim, bound: Bound, warnings: tuple[str, ...]) -> Summary:
    """Return the summary of a claim and its bound."""
    lines = {name: [text] for name, text in _figures(claim, bound).items()} | {
        "Warnings": list(warnings),
        "In detail": list(small_print.remarks(claim)),
        "It assumes": list(small_print.assumptions(claim)),
    }
    return Summary(
        wording.sentence(claim, bound), {k: texts for k, texts in lines.items() if texts}
    )


def _figures(claim: Claim, bound: Bound) -> dict[str, str]:
    name, measured = wording.as_worded(claim, bound.measured)
    form = "number" if claim.loss.scaling else claim.form
    margin = wording.as_measured(bound.value - bound.measured, form)
    figures = {
        f"Measured {name}": measured,
        "Margin": margin.replace("%", " points"),
        "Samples": f"{bound.n:,} {_name_of_samples(claim)}",
        "Method": bound.method,
    }
    has_kl_value = not claim.loss.is_ratio and bound.kl_value < claim.limits[1]
    if has_kl_value and claim.form not in wording.GAPS:
        figures["Plain kl-inverse"] = f"{wording.figure(claim, bound.kl_value)}, solved with CVXPY"
    if bound.divergence:
        figures["Divergence"] = f"{bound.divergence:.3g} nats"
    if bound.capped_share is not None:
        figures["Cap"] = f"It cut {bound.capped_share:.1%} of the measured errors."
    if claim.loss.scaling and bound.error_bound is not None:
        figures["Error"] = (
            f"So the expected error is at most {wording.as_percentage(bound.error_bound)}."
        )
    if claim.n_candidates > 1:
        figures["Choice"] = f"This allows for a choice among {claim.n_candidates} candidates."
    return figures


def _name_of_samples(claim: Claim) -> str:
    match claim.scope:
        case NewId():
            return "ids"
        case NextPeriod(unit):
            return f"{unit}s"
        case NewRow() | CalibratedRow() | ThisTask():
            return "rows"
        case NewTask(is_grouped=False):
            return "tasks"
    return "groups"
