"""What a certificate is made of, beside the test error."""

from textwrap import fill
from typing import Any

import numpy as np

from ..bounds import Certificate
from ..bounds.wording import (
    as_measured,
    as_percentage,
    is_rate,
    rounded_up,
)
from ..certification.scoring import score, score_rows
from ..estimators.few_shot import BaseFewShot
from ..estimators.wrappers import is_ours
from ..tasks.task import holds_tasks
from .canvas import BLUE, GREY, ORANGE, PINK, as_percent, literal, panel
from .certified import evidence_of
from .display import Display


def plot_certificate(
    fitted: Any,
    X: Any = None,
    y: Any = None,
    *,
    delta: float = 0.05,
    loss: Any = None,
    pos_label: Any = None,
    n_candidates: int = 1,
    ax: Any = None,
) -> Display:
    """Draw a certificate as the sum of its parts, beside the error on test data.

    Parameters
    ----------
    fitted : skmeta estimator, a pipeline or search that ends in one, or an adapted model
        Or any other model that `skmeta.certify` takes, which is then certified on ``X``.
        Or a finished `skmeta.Certificate`, as from `skmeta.certify`, which is drawn as it is.
    X, y : optional
        Test tasks; or test rows and their labels, if ``fitted`` predicts rows.
    delta, loss, pos_label, n_candidates
        As in `skmeta.get_certificate`.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has ``"certificate"`` and ``"test_error"``, which is None without ``X``.
    """
    test_error = None
    if isinstance(fitted, Certificate):
        if X is not None or loss is not None or n_candidates != 1:
            raise ValueError("A Certificate is drawn as it is. Leave out X, loss and n_candidates.")
        certificate = fitted
    else:
        has_own = isinstance(fitted, BaseFewShot) or is_ours(fitted)
        held_out = None if has_own else X
        evidence, n_candidates = evidence_of(fitted, held_out, loss, pos_label, n_candidates)
        certificate = evidence.certificate(delta, n_candidates)
        if has_own and X is not None:
            test_error = _test_loss(fitted, X, y, loss, pos_label)
    form = certificate.form
    is_scaled = certificate.claim.loss.scaling is not None
    what = literal(certificate.loss)
    parts = [
        (f"Measured {'loss' if is_scaled else what}", certificate.empirical, BLUE),
        ("Complexity", certificate.complexity, ORANGE),
        *([("Stability", certificate.stability, PINK)] if is_scaled else []),
    ]
    heading = "Certificate\n(scaled loss)" if is_scaled else "Certificate"
    rows = [(heading, float(certificate), f"≤ {rounded_up(certificate, form)}")]
    if is_scaled and (implied := certificate.error_bound) is not None:
        # A scaled loss does not compare with the test error, but this does.
        rows.append(("Implied error bound", implied, f"≤ {as_percentage(implied)}"))
    if test_error is not None:
        rows.append(
            (f"Test {'error' if is_scaled else what}", test_error, as_measured(test_error, form))
        )
    title = [fill(line, 72) for line in str(certificate).splitlines()]

    ax = panel(ax, (6.4, 1.1 + 0.5 * len(rows) + 0.25 * len(title)))
    left = 0.0
    for name, width, colour in parts:
        ax.barh(0, width, 0.6, left, color=colour, label=f"{name} {as_measured(width, form)}")
        left += width
    for place, (_, value, text) in enumerate(rows):
        if place:
            ax.barh(place, value, 0.6, color=GREY)
        ax.annotate(text, (value, place), (4, 0), textcoords="offset points", va="center")
    ax.set_yticks(range(len(rows)), [name for name, *_ in rows])
    # The empty band under the last bar holds the legend.
    ends = [0, certificate.empirical, *(value for _, value, _ in rows)]
    ax.set(xlim=(np.nanmin(ends), np.nanmax(ends) + 0.2 * (np.nanmax(ends) - np.nanmin(ends))))
    ax.set(ylim=(len(rows) + 0.2, -0.5))
    if is_rate(form):
        as_percent(ax.xaxis)
    ax.legend(loc="lower left", ncols=3, frameon=False, fontsize="small", columnspacing=1)
    ax.set_title(literal("\n".join(title)), loc="left", fontsize="small")
    return Display(ax, {"certificate": certificate, "test_error": test_error})


def _test_loss(fitted: Any, X: Any, y: Any, loss: Any, pos_label: Any) -> float:
    if isinstance(fitted, BaseFewShot) or not holds_tasks(X):
        return score_rows(fitted, X, y, loss, pos_label).mean
    return score(fitted, X, loss, pos_label).mean
