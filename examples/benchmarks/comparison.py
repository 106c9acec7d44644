"""Fitting and bounding the methods that Farid and Majumdar (2021) compare, all on one loss."""

from dataclasses import replace

from common import error_and_scaled_loss

from skmeta import Task
from skmeta.baselines import MLAPClassifier, MRMAMLClassifier


def measure(estimator, prior, certified, tests, delta):
    """Methods without a bound have no prior, so they train on both lists of tasks."""
    has_bound = "prior_size" in estimator.get_params()
    if has_bound:
        estimator.set_params(prior_size=len(prior) / (len(prior) + len(certified)))
    estimator.fit([replace(task, certifiable=False) for task in prior] + certified)
    error, loss = error_and_scaled_loss(estimator, tests)
    return {"error": error, "loss": loss} | (
        bounds(estimator, certified, delta) if has_bound else {}
    )


def bounds(estimator, certified, delta):
    """The method's own bound on the scaled loss, and skmeta's certificate on its error."""
    certificate = estimator.certificate_(delta)
    found = {"error certificate": certificate.error_bound}
    if isinstance(estimator, MLAPClassifier):
        certified = [Task(*(task.X_support, task.y_support) * 2) for task in certified]
    if isinstance(estimator, MLAPClassifier | MRMAMLClassifier):
        _, empirical = error_and_scaled_loss(estimator, certified)
        return found | {"bound": estimator.published_bound(delta, empirical=empirical)}
    return found | ({} if certificate.loss == "error" else {"bound": certificate})
