"""`certify`: a certificate from tasks that the model has never seen."""

from dataclasses import replace
from typing import Any

from ..bounds import Certificate
from ..bounds.base import check_count, check_delta
from ..bounds.evidence import Evidence
from ..estimators.few_shot import BaseFewShot
from ..estimators.wrappers import unwrap, unwrap_fitted
from ..tasks.splitting import check_support_size
from ..tasks.task import as_sequence
from .foreign import ForeignTrial, target_of
from .own import OwnTrial, is_own
from .tables import TableTrial
from .trial import Trial, choose_loss


def certify(
    estimator: Any,
    tasks: Any,
    delta: float = 0.05,
    *,
    loss: Any = None,
    pos_label: Any = None,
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
        A fitted skmeta estimator, or a pipeline or search that ends in one. Or any scikit-learn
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
    delta, n_candidates, error_above, elementary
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
    evidence = held_out_evidence(estimator, tasks, loss, pos_label, support_size, n_jobs)
    return evidence.certificate(delta, n_candidates, error_above, elementary=elementary)


def held_out_evidence(
    model: Any, tasks: Any, loss: Any, pos_label: Any, support_size: Any = None, n_jobs: Any = None
) -> Evidence:
    trial = trial_of(model, as_sequence(tasks), loss, support_size=support_size, n_jobs=n_jobs)
    return trial.evidence(*choose_loss([trial], loss, pos_label))


def trial_of(
    model: Any,
    tasks: Any,
    loss: Any,
    *,
    support_size: Any = None,
    n_jobs: Any = None,
    takes_known_groups: bool = False,
    takes_all: bool = False,
    target: str | None = None,
) -> Trial:
    """``target`` is what a plain function is taken to predict. ``takes_all`` ignores the marks."""
    check_support_size(support_size)
    if isinstance(model, BaseFewShot):
        model = model.estimator
    if unwrap(model).grouped is not None:
        found = unwrap_fitted(model, "certify")
        trial: Trial = TableTrial.of_tasks(found, tasks, support_size, takes_known_groups)
    elif is_own(model):
        trial = OwnTrial.of(model, tasks, support_size, n_jobs, takes_known_groups)
    else:
        target = target_of(model, tasks, loss, target)
        trial = ForeignTrial.of(model, tasks, support_size, n_jobs, target, takes_known_groups)
    return replace(trial, is_certifiable=trial.is_certifiable | takes_all)
