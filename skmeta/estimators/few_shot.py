"""A meta-trained model as an ordinary classifier or regressor of one task's rows."""

from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..adaptation.one_task import pack_support, predict_rows
from ..bounds import Certificate
from ..data.labels import are_renumbered, check_known_labels, check_scored_labels, join_labels
from ..data.rows import count_rows
from ..fitting.document import as_arrays, as_tensors, evidence_document, read_evidence
from ..fitting.fitted import Fitted
from ..learners.family import FamilyLearner
from ..one_task.certificate import one_task_evidence
from ..steps.pipeline import row_step
from ..steps.transforming import RowStep, transform_rows
from ..tasks.predictions import over_classes
from ..tasks.targets import Classes
from .base import fitted_attributes
from .release_1 import record_of_pickle, upgraded_evidence
from .sets import IntervalsMixin, SetsMixin
from .wrappers import unwrap_fitted


class BaseFewShot(BaseEstimator):
    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any) -> Self:
        """Adapt to the labelled rows, all of which are the task's support."""
        return self._adapt(X, y, takes_renumbered=True)

    def _adapt(self, X: Any, y: Any, takes_renumbered: bool = False) -> Self:
        found = unwrap_fitted(self.estimator, type(self).__name__)
        source = found.estimator
        if found.grouped is not None:
            raise TypeError("A grouped model adapts by itself. Give its update the labelled rows.")
        if is_classifier(source) != is_classifier(self):
            raise TypeError(
                f"{type(self).__name__} cannot adapt a {type(source).__name__}. Call its adapt."
            )
        steps = [row_step(step) for step in found.steps]
        fitted = source._fitted
        predictor = fitted.predictor.on(source.device)
        target = fitted.blueprint.target
        y = target.read(y, count_rows(X))
        known = fitted.shared_labels
        if takes_renumbered and known is not None and are_renumbered(np.unique(y), known):
            known = np.arange(len(known))
            target = Classes(known)
        support = pack_support(predictor, fitted.blueprint.row_format, transform_rows(steps, X), y)
        fitted.warn_if_uncertified(len(y), int(support.n_classes[0]))
        outputs, attributes = self._name_outputs(known, support.labels[0])
        adapted = predictor.adapt_one(target.encode(support))
        evidence = one_task_evidence(fitted, predictor, support, y, adapted, outputs)
        attributes["adaptation_"] = {
            name: value[0].numpy() if value.ndim > 1 else value.item()
            for name, value in adapted.report.items()
            if name != "divergence"
        }
        if isinstance(learner := predictor.model.learner, FamilyLearner):
            attributes["adaptation_"] |= learner.description()
        attributes |= _input_attributes(steps[0]) if steps else _input_attributes(source)

        for name in fitted_attributes(self):
            delattr(self, name)
        self.__dict__.update(attributes)
        self._record = source._record
        self._device = source.device
        self._steps = deepcopy(steps)
        self._weights = adapted.weights
        self._outputs = outputs
        self._evidence = evidence
        return self

    def certificate_(self, delta: float = 0.05, *, n_candidates: int = 1) -> Certificate:
        """Bound this model's error on new rows of its task, from its support alone.

        Needs a `MetaAdaptClassifier` or `MetaAdaptRegressor`, or the MLAP or variational baseline.
        If you chose this model among several by how they did on these rows, pass their number as
        ``n_candidates``.
        """
        check_is_fitted(self)
        return self._evidence.certificate(delta, n_candidates)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Only ``estimator``: its own parameters cannot change without meta-training again."""
        return {"estimator": self.estimator}

    def set_params(self, **params: Any) -> Self:
        """Replace ``estimator``."""
        if nested := [name for name in params if name.startswith("estimator__")]:
            raise ValueError(
                f"{nested} would have no effect on a meta-trained model. Search over the task "
                "estimator instead."
            )
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        twin = type(self)(self.estimator)
        if hasattr(self, "_metadata_request"):
            twin._metadata_request = deepcopy(self._metadata_request)
        return twin

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "_record" in state:
            state["_weights"] = as_arrays(self._weights)
            state["_evidence"] = evidence_document(self._evidence)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_fitted" in state:
            state["_record"] = record_of_pickle(state.pop("_fitted"))
            state["_weights"] = as_arrays(state["_weights"])
            state["_evidence"] = upgraded_evidence(state["_evidence"])
        if "_record" in state:
            state["_weights"] = as_tensors(state["_weights"])
            state["_evidence"] = read_evidence(state["_evidence"])
        super().__setstate__(state)

    @property
    def _fitted(self) -> Fitted:
        return self._record.fitted

    def _name_outputs(
        self, known: np.ndarray | None, labels: np.ndarray
    ) -> tuple[np.ndarray | None, dict[str, Any]]:
        """The labels of the adapted outputs, and the attributes that follow from them."""
        return None, {}

    def _apply_rule(self, X: Any, rule_of: Any, n_candidates: int, elementary: bool) -> np.ndarray:
        check_is_fitted(self)
        measured = self._fitted.measured
        measured.check_calibrated_on_tasks()
        rule = rule_of(measured.calibration(n_candidates, elementary))
        predictions = self._predict(X)
        if self._outputs is not None:
            spread = over_classes(predictions.probabilities, self._outputs, self.classes_)
            predictions = replace(predictions, probabilities=spread)
        return rule(predictions)

    def _predict(self, X: Any) -> Any:
        check_is_fitted(self)
        rows = self._fitted.read_rows(transform_rows(self._steps, X))
        predictor = self._fitted.predictor.on(self._device)
        return predict_rows(predictor, self._weights, self._outputs, rows)


class FewShotClassifier(SetsMixin, ClassifierMixin, BaseFewShot):
    """A classifier whose `fit` adapts a meta-trained model to one task.

    It works wherever scikit-learn takes a classifier, and its clones keep the meta-training. A
    refit of ``estimator`` leaves it as it is. It holds the task's weights; with
    ``base_learner="bayes"``, those include up to 128 of the support's rows.

    Tools such as ``VotingClassifier`` renumber labels. So if the estimator has k shared labels and
    ``y`` holds exactly 0 to k - 1, these stand for them in sorted order. ``adapt`` never does that.

    Parameters
    ----------
    estimator : fitted skmeta classifier, or a pipeline or search that ends in one

    Attributes
    ----------
    classes_ : ndarray
        The support's labels, and with a shared label space those of the head too.
    adaptation_ : dict
        The course of a `MetaAdaptClassifier`'s adaptation. The variational learner gives
        ``"loss"``, ``"kl_to_learned"`` and ``"kl_to_zero"``, with one value per step. The Gibbs
        learner gives ``"adapted_meta_loss"``, ``"standard_meta_loss"``, ``"hyper_kl"``, ``"kl"``,
        ``"tau"`` and ``"gamma"``. Both give ``"scored"``, a mask of the rows in the certificate.
        A family of priors adds ``"has_left_prior"``, and for each of its ``"priors"`` the
        ``"initial_trust"``, ``"trust"``, ``"leave_one_out_errors"`` and ``"is_learned"``.
    """

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of shape (rows, classes), in the order of ``classes_``."""
        predictions = self._predict(X)
        return over_classes(predictions.probabilities, predictions.shared_labels, self.classes_)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on these rows. Labels in another type or spelling are named."""
        check_is_fitted(self)
        check_scored_labels(y, self.classes_)
        return float(super().score(X, y, sample_weight))

    def _name_outputs(
        self, known: np.ndarray | None, labels: np.ndarray
    ) -> tuple[np.ndarray, dict[str, Any]]:
        if known is None:
            return labels, {"classes_": labels}
        remedy = "For new labels, fit with label_space='per_task'."
        if labels.dtype.kind in "iu" and labels[0] == 0 and labels[-1] < len(known):
            remedy += " A tool that renumbers y needs rows of every class."
        check_known_labels(labels.tolist(), known, remedy)
        return known, {"classes_": np.unique(join_labels([known, labels]))}


class FewShotRegressor(IntervalsMixin, RegressorMixin, BaseFewShot):
    """A regressor whose `fit` adapts a meta-trained model to one task, as `FewShotClassifier`.

    Parameters
    ----------
    estimator : fitted skmeta regressor, or a pipeline or search that ends in one

    Attributes
    ----------
    adaptation_ : dict
        The course of a `MetaAdaptRegressor`'s adaptation.
    """

    def predict(self, X: Any) -> np.ndarray:
        """The number predicted for each row."""
        return self._predict(X).answers


def _input_attributes(first_step: Any) -> dict[str, Any]:
    names = ["n_features_in_", "feature_names_in_"]
    if isinstance(first_step, RowStep):
        if not first_step.layout.is_numeric:  # MAPIE would try it on that many zeros.
            names.remove("n_features_in_")
        first_step = first_step.transformer
    return {name: getattr(first_step, name) for name in names if hasattr(first_step, name)}
