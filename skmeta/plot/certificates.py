"""Pictures of a certificate: its parts, and how it moves with delta and the number of tasks."""

from dataclasses import replace
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..bounds import Certificate
from ..bounds.base import check_count
from ..bounds.wording import as_measured, as_percentage, figure, is_rate, rounded_up
from ..certification.held_out import held_out_evidence
from ..certification.scoring import score, score_rows
from ..certification.selection import selected_evidence
from ..estimators.few_shot import BaseFewShot, adapted_of
from ..estimators.wrappers import is_ours
from ..evidence.evidence import CalibratedEvidence, Doubts, Evidence
from ..evidence.of_losses import Question
from ..tasks.task import holds_tasks
from .canvas import (
    BLUE,
    GREY,
    ORANGE,
    PINK,
    Display,
    escaped,
    get_ax,
    label_prefix,
    start_y_at_zero,
    use_percent_ticks,
)

_BAR_HEIGHT = 0.6
_MOST_SAMPLES = 10_000_000  # Of a projection, which holds each sample in memory.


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
        has_fitted_certificate = isinstance(fitted, BaseFewShot) or is_ours(fitted)
        held_out = None if has_fitted_certificate else X
        evidence, n_candidates = _evidence_of(fitted, held_out, loss, pos_label, n_candidates)
        certificate = evidence.certificate(delta, n_candidates)
        if has_fitted_certificate and X is not None:
            test_error = _test_loss(fitted, X, y, loss, pos_label)
    bars = _bars(certificate, test_error)
    title_lines = [fill(line, 72) for line in str(certificate).splitlines()]

    ax = get_ax(ax, (6.4, 1.1 + 0.5 * len(bars) + 0.25 * len(title_lines)))
    _draw_bars(ax, certificate, bars)
    ax.set_title(escaped("\n".join(title_lines)), loc="left", fontsize="small")
    return Display(ax, {"certificate": certificate, "test_error": test_error})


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
    if deltas is None:
        deltas = np.logspace(-6, -1, 11)
    deltas = np.unique(np.asarray(deltas, float))
    if len(deltas) == 0:
        raise ValueError("deltas is empty. Pass at least one value between 0 and 1.")
    evidence, n_candidates = _evidence_of(fitted, tasks, loss, pos_label, n_candidates)
    certificates = [evidence.certificate(delta, n_candidates) for delta in deltas.tolist()]
    bounds = np.array(certificates)

    ax = get_ax(ax)
    prefix = label_prefix(label)
    (line,) = ax.plot(deltas, bounds, marker=".", label=f"{prefix}certificate")
    ax.set(xscale="log", xlabel="δ, the chance that the bound fails")
    _finish_curve(ax, deltas, certificates[0], line.get_color(), prefix)
    data = {"delta": deltas, "certificate": bounds, "empirical": certificates[0].empirical}
    return Display(ax, data)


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
    evidence, n_candidates = _evidence_of(fitted, tasks, loss, pos_label, n_candidates)
    if not isinstance(evidence, Evidence):
        raise ValueError(
            "A calibrated bound does not follow the number of this task's rows by a formula, so it "
            "cannot be projected. Use plot_certificate, or task_bound='split'."
        )
    certificate = evidence.certificate(delta, n_candidates)
    counts = _sample_counts(n_tasks, certificate.n)
    projected = (_resized(evidence, n) for n in counts.tolist())
    projection = np.array([each.certificate(delta, certificate.n_candidates) for each in projected])

    ax = get_ax(ax)
    prefix = label_prefix(label)
    (line,) = ax.plot(counts, projection, "--", label=f"{prefix}projection, not a bound")
    colour = line.get_color()
    point = certificate.n, float(certificate)
    ax.plot(*point, "o", color=colour, label=f"{prefix}certificate of this fit")
    ax.set(xscale="log", xlabel=f"{_name_of_samples(evidence)} in the bound")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    _finish_curve(ax, counts, certificate, colour, prefix)
    return Display(ax, {"n_tasks": counts, "projection": projection, "certificate": certificate})


def _evidence_of(
    fitted: Any, tasks: Any, loss: Any, pos_label: Any, n_candidates: int
) -> tuple[Evidence | CalibratedEvidence, int]:
    """Return the evidence, and the number of candidates to pay for.

    The evidence is from held-out ``tasks`` if there are any, and else from the fit.
    """
    check_count(1, n_candidates=n_candidates)
    if tasks is not None:
        return held_out_evidence(fitted, tasks, Question(loss, pos_label)), n_candidates
    if isinstance(fitted, BaseFewShot):
        if loss is not None:
            raise ValueError("One task's certificate is about its default loss. Leave out loss=.")
        return adapted_of(fitted).evidence(n_candidates)
    if not is_ours(fitted):
        raise TypeError(
            f"This needs a fitted skmeta estimator; got {type(fitted).__name__}. Any other model "
            "has a certificate only from held-out tasks: pass those too."
        )
    evidence, n_searched = selected_evidence(fitted, Question(loss, pos_label))
    return evidence, n_candidates * n_searched


def _test_loss(fitted: Any, X: Any, y: Any, loss: Any, pos_label: Any) -> float:
    if isinstance(fitted, BaseFewShot) or not holds_tasks(X):
        return score_rows(fitted, X, y, loss, pos_label).mean
    return score(fitted, X, loss, pos_label).mean


class _Bar(NamedTuple):
    name: str
    length: float
    caption: str  # Stands at the bar's end.


def _bars(certificate: Certificate, test_error: float | None) -> list[_Bar]:
    """Return the certificate's bar, and then those to compare it with."""
    form = certificate.form
    is_scaled = certificate.claim.loss.scaling is not None
    name = "Certificate\n(scaled loss)" if is_scaled else "Certificate"
    if form == "complement":  # The sentence speaks of the score, so the picture does too.
        at_least = figure(certificate.claim, certificate)
        bars = [_Bar(name, 1 - certificate.empirical, f"≥ {at_least}")]
        if test_error is not None:
            score_name, value = certificate.claim.loss.score_name, 1 - test_error
            bars.append(_Bar(f"Test {score_name}", value, as_measured(value, form)))
        return bars
    bars = [_Bar(name, float(certificate), f"≤ {rounded_up(certificate, form)}")]
    error_bound = certificate.error_bound
    if is_scaled and error_bound is not None:
        # A scaled loss does not compare with the test error, but this does.
        bars.append(_Bar("Implied error bound", error_bound, f"≤ {as_percentage(error_bound)}"))
    if test_error is not None:
        name = "Test error" if is_scaled else f"Test {escaped(certificate.loss)}"
        bars.append(_Bar(name, test_error, as_measured(test_error, form)))
    return bars


def _draw_bars(ax: Any, certificate: Certificate, bars: list[_Bar]) -> None:
    _draw_terms(ax, certificate)
    for position, bar in enumerate(bars):
        if position > 0:
            ax.barh(position, bar.length, _BAR_HEIGHT, color=GREY)
        end = bar.length, position
        ax.annotate(bar.caption, end, (4, 0), textcoords="offset points", va="center")
    ax.set_yticks(range(len(bars)), [bar.name for bar in bars])
    ends = [0, certificate.empirical * (certificate.form != "complement")] + [
        bar.length for bar in bars
    ]
    low, high = np.nanmin(ends), np.nanmax(ends)
    ax.set_xlim(low, high + 0.2 * (high - low))
    ax.set_ylim(len(bars) + 0.2, -0.5)  # The empty band under the last bar holds the legend.
    if is_rate(certificate.form):
        use_percent_ticks(ax.xaxis)
        ax.set_xticks([tick for tick in ax.get_xticks() if low <= tick <= min(1, ax.get_xlim()[1])])
    ax.legend(loc="lower left", ncols=3, frameon=False, fontsize="small", columnspacing=1)


def _draw_terms(ax: Any, certificate: Certificate) -> None:
    """Draw the first bar: the terms that add up to the certificate, end to end."""
    is_scaled = certificate.claim.loss.scaling is not None
    loss_name = "loss" if is_scaled else escaped(certificate.loss)
    terms = [
        (f"Measured {loss_name}", certificate.empirical, BLUE),
        ("Margin", certificate.complexity, ORANGE),
    ]
    if certificate.form == "complement":
        terms[0] = (f"Certified {certificate.claim.loss.score_name}", 1 - certificate, BLUE)
    if is_scaled:
        terms.append(("Stability", certificate.stability, PINK))
    start = 0.0
    for name, length, colour in terms:
        label = f"{name} {as_measured(length, certificate.form)}"
        if name.startswith("Certified"):  # Its figure stands at the bar's end, rounded down.
            label = name
        ax.barh(0, length, _BAR_HEIGHT, start, color=colour, label=label)
        start += length


def _finish_curve(
    ax: Any, x: np.ndarray, certificate: Certificate, colour: Any, prefix: str
) -> None:
    """Add the measured loss under a curve of bounds, and then the y axis and the legend."""
    measured = np.full(len(x), certificate.empirical)
    ax.plot(x, measured, ":", color=colour, label=f"{prefix}measured {escaped(certificate.loss)}")
    ax.set_ylabel(escaped(f"Bound on the {certificate.loss}"))
    if is_rate(certificate.form):
        use_percent_ticks(ax.yaxis)
    start_y_at_zero(ax)
    ax.legend(loc="lower left", frameon=False)


def _sample_counts(n_tasks: ArrayLike | None, present: int) -> np.ndarray:
    """Return the sorted counts to project to: those given, or some around the present one."""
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
    """Return the evidence with ``n`` samples, which are evenly spaced quantiles of the real ones.

    If ``n`` is a multiple of their number, each real sample is copied equally often.
    """
    samples = evidence.group_means(evidence.losses)
    ranks = (2 * np.arange(n) + 1) * samples.shape[1] // (2 * n)
    if evidence.totals is None:
        chosen = samples.mean(0).argsort()[ranks]
        totals = None
    else:
        all_totals = evidence.group_means(evidence.totals)
        chosen = np.lexsort((samples[0], all_totals))[ranks]
        totals = all_totals[chosen]
    return replace(
        evidence,
        losses=samples[:, chosen],
        totals=totals,
        groups=np.arange(n),
        doubts=Doubts(),
        other_scenarios=tuple(_resized(scenario, n) for scenario in evidence.other_scenarios),
    )


def _name_of_samples(evidence: Evidence) -> str:
    if evidence.design.per_row:
        return "Rows"
    return "Groups" if evidence.n < len(evidence.groups) else "Tasks"
