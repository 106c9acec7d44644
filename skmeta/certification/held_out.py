"""`certify` and `compare`: certificates from tasks that the models have never seen."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.pipeline import make_pipeline

from ..bounds.base import check_count, check_delta
from ..bounds.certificate import Certificate
from ..estimators.wrappers import split_off_threshold, unwrap
from ..evidence.evidence import Evidence
from ..evidence.of_losses import Question, check_losses_are_exact, evidence_of_outcomes
from ..losses.classes import OneMinusPrecision
from ..tasks.splitting import check_support_size
from ..tasks.task import as_sequence
from .scoring import choose_loss, is_grouped, on_tasks
from .stand_ins import with_pairs_split


def certify(
    estimator: Any,
    tasks: Any,
    delta: float = 0.05,
    *,
    loss: Any = None,
    pos_label: Any = None,
    pooled: bool = False,
    n_candidates: int = 1,
    error_above: float | None = None,
    support_size: int | float | None = None,
    n_jobs: int | None = None,
    elementary: bool = False,
) -> Certificate:
    """Bound the expected loss on a new task, from held-out tasks.

    Parameters
    ----------
    estimator
        A fitted skmeta estimator, or a pipeline or search that ends in one, also inside a
        ``FixedThresholdClassifier``. Or any scikit-learn
        classifier or regressor, which is cloned and **refitted** on each task's support; to
        certify a fitted one as it is, wrap it in ``sklearn.frozen.FrozenEstimator``. Or a function
        ``(X_support, y_support, X_query) -> predictions``; where the loss needs probabilities, it
        gives a column for each of ``np.unique(y_support)``.
    tasks : list of tasks
        Independent of everything that made the estimator. Tasks or groups that it was fitted on
        are refused. Those marked ``certifiable=False`` are left out.
    loss, pos_label
        As in ``certificate_``, or a `skmeta.losses.Custom`. For a regressor that is not skmeta's,
        a tenth of the groups (at most 20) are spent on choosing the cap, unless some are marked
        ``certifiable=False`` or the loss names its own.
    delta, pooled, n_candidates, error_above, elementary
        As in ``certificate_``. Count every estimator that you certify on these tasks and then
        choose among.
    support_size : int, float or None
        How to split ``(X, y)`` pairs. The default is the estimator's own, or else half. A task
        that has queries keeps its own split.
    n_jobs : int or None
        Workers, through joblib. The default is the estimator's own.
    """
    check_delta(delta)
    check_count(1, n_candidates=n_candidates)
    evidence = held_out_evidence(
        estimator, tasks, Question(loss, pos_label, error_above, pooled), support_size, n_jobs
    )
    return evidence.certificate(delta, n_candidates, error_above, elementary=elementary)


def held_out_evidence(
    model: Any, tasks: Any, question: Question, support_size: Any = None, n_jobs: Any = None
) -> Evidence:
    """Score a model on held-out tasks, as the samples of a bound."""
    parts, threshold = split_off_threshold(model)
    if threshold is not None:
        model = make_pipeline(*parts.steps, parts.estimator)
    tasks = as_sequence(tasks)
    scorable = on_tasks(model, tasks, question.loss, support_size=support_size, n_jobs=n_jobs)
    loss, positions = choose_loss([scorable], question.loss, question.pos_label)
    if threshold is None and not question.pooled:
        return scorable.evidence(loss, positions)

    scores = scorable.score(loss, positions)
    check_losses_are_exact(scores.kept.is_whole, question.error_above)
    samples = replace(scorable.samples(positions, scores), groups=scores.kept.groups)
    return evidence_of_outcomes(samples, scores.kept, loss, replace(question, threshold=threshold))


def compare(
    model: Any,
    baseline: Any,
    tasks: Any,
    delta: float = 0.05,
    *,
    loss: Any = None,
    pos_label: Any = None,
    n_candidates: int = 1,
    support_size: int | float | None = None,
    n_jobs: int | None = None,
    elementary: bool = False,
) -> Certificate:
    """Bound the model's expected loss minus the baseline's. Below zero, it is provably better.

    Both are scored on the same rows, so a steady gain shows with fewer tasks than two separate
    certificates would need. Even so, a gain of 5 points takes 62 tasks at the least.

    Parameters
    ----------
    model, baseline
        Anything that `certify` takes. A scikit-learn model is refitted on each task's support,
        unless it is wrapped in ``sklearn.frozen.FrozenEstimator``.
    tasks : list of tasks
        Held out from both.
    delta, loss, pos_label, n_candidates, support_size, n_jobs, elementary
        As in `certify`. Precision cannot be compared, as it is not measured on the same rows.
    """
    check_delta(delta)
    check_count(1, n_candidates=n_candidates)
    check_support_size(support_size)
    support_size = support_size or _own_support_size(model) or _own_support_size(baseline)
    tasks = with_pairs_split(as_sequence(tasks), support_size)  # Once, so that both get one split.

    first = on_tasks(model, tasks, loss, n_jobs=n_jobs)
    second = on_tasks(baseline, tasks, loss, n_jobs=n_jobs, target=first.target)
    if first.target != second.target:
        raise TypeError(
            f"The model predicts {first.target} and the baseline {second.target}. Compare two "
            "classifiers, or two regressors."
        )
    if second.target == "classes":
        second.check_labels(second.labels())

    chosen, positions = choose_loss([first, second], loss, pos_label)
    if isinstance(chosen, OneMinusPrecision):
        raise ValueError(
            "Each model's precision is measured on the rows that it flags, so the two do not pair. "
            "Certify each, or compare a skmeta.losses.Cost."
        )
    gap = _difference(first.evidence(chosen, positions), second.evidence(chosen, positions))
    return gap.certificate(delta, n_candidates, elementary=elementary)


def _own_support_size(model: Any) -> Any:
    """Return how a task estimator splits pairs, or None."""
    return None if is_grouped(model) else getattr(unwrap(model).estimator, "support_size", None)


def _difference(model: Evidence, baseline: Evidence) -> Evidence:
    """Return the evidence about the model's loss minus the baseline's.

    The paired losses ``(1 + model - baseline) / 2`` lie in [0, 1], like any others.
    """
    if not np.array_equal(model.totals, baseline.totals):  # type: ignore[arg-type]
        raise ValueError("The two models have different classes, so their AUCs do not pair.")

    doubts = model.doubts.also(*baseline.doubts.warnings)
    if baseline.claim.is_about_error_rate and baseline.guess is not None:
        accuracy, accuracy_of_guess = 1 - baseline.losses.mean(), 1 - baseline.guess.loss
        if accuracy < 0.25 * accuracy_of_guess:
            doubts = doubts.also(
                "The baseline is far worse than guessing. Check that its labels mean what y's do."
            )

    totals = 1.0 if model.totals is None else model.totals
    return replace(
        model.with_claim(baseline=baseline.claim),
        losses=(totals + model.losses - baseline.losses) / 2,
        doubts=doubts,
        guess=None,
    )
