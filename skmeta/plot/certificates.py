"""Pictures of a certificate: its parts, and how it moves with delta and the number of tasks."""

from dataclasses import replace
from textwrap import fill
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..bounds import Certificate
from ..bounds.base import check_count
from ..bounds.wording import as_measured, as_percentage, is_rate, rounded_up
from ..certification.held_out import held_out_evidence
from ..certification.scoring import score, score_rows
from ..certification.selection import selected_evidence
from ..estimators.few_shot import BaseFewShot, adapted_of
from ..estimators.wrappers import is_ours
from ..evidence.evidence import CalibratedEvidence, Doubts, Evidence, required
from ..tasks.task import holds_tasks
from .canvas import BLUE, GREY, ORANGE, PINK, Display, as_percent, from_zero, literal, panel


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


def plot_certificate_vs_delta(
    fitted: Any,
    deltas: ArrayLike | None = None,
    *,
    tasks: Any = None,
    loss: Any = None,
    pos_label: Any = None,
    n_candidates: int = 1,
    label: str | None = None,
    ax: Any = None,
) -> Display:
    """Draw what more confidence costs: the certificate at each ``delta``.

    Parameters
    ----------
    fitted : skmeta estimator, a pipeline or search that ends in one, or an adapted model
        With ``tasks``, anything that `skmeta.certify` takes.
    deltas : array-like of floats in (0, 1), optional
        The default is 11 values from 1e-6 to 0.1.
    tasks : list of tasks, optional
        Held-out tasks to certify on, in place of the fitted certificate.
    loss, pos_label, n_candidates
        As in `skmeta.get_certificate`.
    label : str, optional
        Names the curve, for several on one ``ax``.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has the arrays ``"delta"`` and ``"certificate"``, and ``"empirical"``.
    """
    levels = np.unique(np.logspace(-6, -1, 11) if deltas is None else np.asarray(deltas, float))
    if len(levels) == 0:
        raise ValueError("deltas is empty. Pass at least one value between 0 and 1.")
    evidence, n_candidates = evidence_of(fitted, tasks, loss, pos_label, n_candidates)
    certificates = [evidence.certificate(delta, n_candidates) for delta in levels.tolist()]
    values, first = np.array(certificates), certificates[0]

    ax, name = panel(ax), "" if label is None else f"{literal(label)}: "
    (line,) = ax.plot(levels, values, marker=".", label=f"{name}certificate")
    measured = np.full(len(levels), first.empirical)
    what = literal(first.loss)
    ax.plot(levels, measured, ":", color=line.get_color(), label=f"{name}measured {what}")
    ax.set(xscale="log", xlabel="δ, the chance that the bound fails")
    label_bound_axis(ax.yaxis, first)
    from_zero(ax)
    ax.legend(loc="lower left", frameon=False)
    return Display(ax, {"delta": levels, "certificate": values, "empirical": first.empirical})


_MOST_SAMPLES = 10_000_000  # Each is held in memory.


def plot_certificate_vs_tasks(
    fitted: Any,
    n_tasks: ArrayLike | None = None,
    *,
    delta: float = 0.05,
    tasks: Any = None,
    loss: Any = None,
    pos_label: Any = None,
    n_candidates: int = 1,
    label: str | None = None,
    ax: Any = None,
) -> Display:
    """Project the certificate to other numbers of tasks. A projection is a plan, not a bound.

    It keeps the kind of bound, the divergence and the distribution of the measured losses, and
    changes only their number. A new fit would change the others too.

    Parameters
    ----------
    fitted : skmeta estimator, a pipeline or search that ends in one, or an adapted model
        With ``tasks``, anything that `skmeta.certify` takes.
    n_tasks : array-like of int, optional
        Counts of independent samples in the bound, as in ``Certificate.n``: tasks, groups or
        rows, without the prior's. The default runs from an eighth of the present count to 32 times
        it.
    tasks : list of tasks, optional
        Held-out tasks to certify on, in place of the fitted certificate.
    delta, loss, pos_label, n_candidates
        As in `skmeta.get_certificate`.
    label : str, optional
        Names the curve, for several on one ``ax``.
    ax : matplotlib Axes, optional

    Returns
    -------
    Display
        ``data_`` has the arrays ``"n_tasks"`` and ``"projection"``, and the real ``"certificate"``.
    """
    evidence, n_candidates = evidence_of(fitted, tasks, loss, pos_label, n_candidates)
    if not isinstance(evidence, Evidence):
        raise ValueError(
            "A calibrated bound does not follow the number of this task's rows by a formula, so it "
            "cannot be projected. Use plot_certificate, or task_bound='split'."
        )
    real = evidence.certificate(delta, n_candidates)
    counts = _counts(n_tasks, real.n)
    projection = np.array(
        [_resized(evidence, n).certificate(delta, real.n_candidates) for n in counts.tolist()]
    )
    unit = (
        "Rows"
        if evidence.design.per_row
        else "Groups"
        if real.n < len(evidence.groups)
        else "Tasks"
    )

    ax, name = panel(ax), "" if label is None else f"{literal(label)}: "
    (line,) = ax.plot(counts, projection, "--", label=f"{name}projection, not a bound")
    colour, measured = line.get_color(), np.full(len(counts), real.empirical)
    ax.plot(real.n, float(real), "o", color=colour, label=f"{name}certificate of this fit")
    ax.plot(counts, measured, ":", color=colour, label=f"{name}measured {literal(real.loss)}")
    ax.set(xscale="log", xlabel=f"{unit} in the bound")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    label_bound_axis(ax.yaxis, real)
    from_zero(ax)
    ax.legend(loc="lower left", frameon=False)
    return Display(ax, {"n_tasks": counts, "projection": projection, "certificate": real})


def _counts(n_tasks: ArrayLike | None, present: int) -> np.ndarray:
    if n_tasks is None:
        counts = np.unique(np.ceil(present * 2.0 ** np.arange(-3, 6)).astype(int))
        return counts[counts <= max(present, _MOST_SAMPLES)]
    counts = np.unique(n_tasks)
    for count in counts.tolist():
        check_count(1, n_tasks=count)
    if len(counts) == 0 or counts[-1] > _MOST_SAMPLES:
        raise ValueError(f"n_tasks must list at least one count, and none above {_MOST_SAMPLES:,}.")
    return counts


def _resized(evidence: Evidence, n: int) -> Evidence:
    """``n`` even quantiles of the samples: at a multiple of their number, exact copies."""
    samples = evidence.group_means(evidence.losses)
    ranks = (2 * np.arange(n) + 1) * samples.shape[1] // (2 * n)
    if evidence.totals is None:
        resized = replace(evidence, losses=samples[:, samples.mean(0).argsort()[ranks]])
    else:
        (totals,) = evidence.group_means(evidence.totals[None])
        chosen = np.lexsort((samples[0], totals))[ranks]
        resized = replace(evidence, losses=samples[:, chosen], totals=totals[chosen])
    return replace(resized, groups=np.arange(n), doubts=Doubts())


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
