"""An ordinary classifier or regressor of one task's rows, with or without meta-training."""

from abc import ABC, abstractmethod
from copy import deepcopy
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._pickling import Versioned
from .._sharing import lock_of
from ..bounds.base import check_count, check_delta
from ..bounds.certificate import Certificate
from ..data.containers import count_rows
from ..data.labels import check_scored_labels
from ..evidence.evidence import Refusal
from ..evidence.thresholds import ThresholdRule
from ..learners.remembering import RELEVANCE
from ..tasks.steps import row_step
from ..tasks.targets import Classes, Numbers
from .adapted import CALL_CALIBRATE, AdaptedModel
from .adapting import adapt_again, adapt_to_classes, adapt_to_numbers, calibrated
from .base import BaseMetaEstimator, fitted_attributes, record_of, replace_fit
from .front_steps import FrontSteps
from .multilabel import read_indicators
from .related import related_tasks
from .searches import count_candidates
from .sets import IntervalsMixin, SetsMixin
from .sources import MetaTrained, Source, Untrained
from .wrappers import Unwrapped, unwrap, unwrap_fitted

FewShot = TypeVar("FewShot", bound="BaseFewShot")
_LEAST_PROBABILITY = 1e-300


class BaseFewShot(Versioned, BaseEstimator, ABC):
    """scikit-learn's interface to an `AdaptedModel`, which a change replaces whole."""

    _adapted: AdaptedModel

    def __init__(self, estimator: Any = None) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any) -> Self:
        """Adapt to the labelled rows, all of which are the task's support."""
        front = FrontSteps.around()
        if self.estimator is not None:
            return self._start_with(self._adapt(self._source(), X, y).behind(front), count_rows(X))
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        source = Untrained.of(X, Classes() if is_classifier(self) else Numbers())
        attributes: dict[str, Any] = {"n_features_in_": source.row_format.shape[0]}
        if source.row_format.columns:
            attributes["feature_names_in_"] = np.array(source.row_format.columns, dtype=object)
        return adopt_adapted(self, self._adapt(source, X, y).behind(front), attributes)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add labelled rows, of new classes too. The result is that of adapting to all at once.

        It voids any calibration. ``classes`` is ignored, since classes may come at any time.
        """
        with lock_of(self):
            if not hasattr(self, "_adapted"):
                return self.fit(X, y)
            old, new = self._adapted.adaptation, adapt_again(self._adapted, X, y)
            return adopt_adapted(self, new.after_search(old.n_searched).behind(old.front))

    def calibrate(self, X: Any, y: Any) -> Self:
        """Measure this model on labelled rows of its task that it was not adapted to.

        Its predictions stay as they are. Its certificate, sets, intervals, `can_answer` and
        `is_known` are then about new rows that are drawn as these were, so take them at random from
        real traffic. A few hundred serve, however many classes there are. Another call replaces
        this one. If you choose among several models by these rows, pass ``n_candidates`` to those
        methods.
        """
        calibrate_last(unwrap(self), X, y)
        return self

    def certificate_(self, delta: float = 0.05, *, n_candidates: int = 1) -> Certificate:
        """Bound this model's error on new rows of its task.

        After `calibrate` the bound comes from those rows. Before, it comes from the support, which
        needs a ``MetaAdapt`` estimator, or the MLAP or variational baseline. If you chose this
        model among several by how they did on the same rows, pass their number as ``n_candidates``.
        """
        check_is_fitted(self)
        check_delta(delta)
        check_count(1, n_candidates=n_candidates)
        try:
            evidence, n_candidates = adapted_of(self).evidence(n_candidates)
            return evidence.certificate(delta, n_candidates)
        except ValueError as refusal:
            raise ValueError(f"{refusal} {CALL_CALIBRATE}") from None

    def score_samples(self, X: Any) -> np.ndarray:
        """Return how much each row looks like the labelled ones; lower is stranger.

        That is minus its distance from the nearest small cluster of labelled rows, among the
        network's features. With three classes or more, a clear lead of one class adds to it.
        """
        adapted = adapted_of(self)
        return adapted.familiarity_of(adapted.source.read_rows(X))

    def is_known(
        self, X: Any, alpha: float = 0.05, delta: float | None = None, *, n_candidates: int = 1
    ) -> np.ndarray:
        """Return a mask that is False for rows unlike the labelled ones. It needs `calibrate`.

        A row like the calibration rows is marked False with probability at most ``alpha``. Nothing
        is promised of how many strangers are caught, or of the error among rows marked True.
        ``delta`` and ``n_candidates`` are as in `predict_set`.
        """
        adapted = adapted_of(self)
        least = adapted.row_thresholds(n_candidates).least_familiarity(alpha, delta)
        return adapted.familiarity_of(adapted.source.read_rows(X)) >= least

    def related_tasks(self) -> pd.DataFrame:
        """Return the earlier tasks that this model draws on, as the estimator's method does."""
        adapted = adapted_of(self)
        return related_tasks(adapted.source.fitted, adapted.adaptation.report.get(RELEVANCE))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return only ``estimator``, whose parameters cannot change without meta-training again."""
        return {"estimator": self.estimator}

    def set_params(self, **params: Any) -> Self:
        """Replace ``estimator``."""
        nested = [name for name in params if name.startswith("estimator__")]
        if nested:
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
        tags.input_tags.sparse, tags.input_tags.three_d_array = True, self.estimator is not None
        return tags

    @abstractmethod
    def _adapt(self, source: Source, X: Any, y: Any) -> AdaptedModel: ...

    def _apply_thresholds(
        self, X: Any, rule: ThresholdRule, n_candidates: int, elementary: bool, abstains: bool
    ) -> np.ndarray:
        adapted = adapted_of(self)
        thresholds = adapted.thresholds(n_candidates, elementary)
        predicted = adapted.predict(adapted.source.read_rows(X))
        return rule(thresholds, adapted.as_calibrated(predicted))

    def _source(self) -> MetaTrained:
        """Return what ``estimator`` has meta-learned, after checking that it suits this class."""
        estimator = unwrap_fitted(self.estimator, type(self).__name__).estimator
        if not isinstance(estimator, BaseMetaEstimator):
            raise TypeError("A grouped model adapts by itself. Give its update the labelled rows.")
        if is_classifier(estimator) != is_classifier(self):
            raise TypeError(
                f"{type(self).__name__} cannot adapt a {type(estimator).__name__}. Call its adapt."
            )
        return meta_trained(self.estimator)

    def _start_with(self, adapted: AdaptedModel, n_rows: int) -> Self:
        """Become a model that has just been adapted to so many rows."""
        outputs = adapted.adaptation.outputs
        adapted.source.fitted.warn_if_uncertified(n_rows, 1 if outputs is None else len(outputs))
        parts = unwrap_fitted(self.estimator, type(self).__name__)
        adapted = adapted.after_search(_searched_candidates(parts))
        assert isinstance(adapted.source, MetaTrained)
        return adopt_adapted(self, adapted, _input_attributes(adapted.source, parts.estimator))


class FewShotClassifier(SetsMixin, ClassifierMixin, BaseFewShot):
    """A classifier of one task, which can be calibrated, certified and exported.

    Its `fit` adapts a meta-trained ``estimator``. Without one, it is logistic regression whose
    penalty, scaling and confidence are chosen by cross-validation.

    It works wherever scikit-learn takes a classifier, and its clones keep the meta-training. A
    refit of ``estimator`` leaves it as it is. It holds the task's weights and, for `partial_fit`,
    its labelled rows; `skmeta.save` leaves those out. With ``base_learner="bayes"``, the weights
    themselves include up to 128 of them.

    A 2-D ``y`` of 0 and 1 is multi-label, with a column for each label. Each label is then
    fitted by ridge regression on the network's features, whatever the base learner.

    After `calibrate`, its certificate, sets and abstention are about this very model, and it has
    `is_known`. Before, sets and abstention are those that the estimator's ``fit`` calibrated, and
    are refused for a support of other sizes.

    Tools such as ``VotingClassifier`` renumber labels. So if the estimator has k shared labels and
    ``y`` holds exactly 0 to k - 1, these stand for them in sorted order. ``adapt`` never does that.

    Parameters
    ----------
    estimator : fitted skmeta classifier, or a pipeline or search that ends in one, optional

    Attributes
    ----------
    classes_ : ndarray
        The support's labels, and with a shared label space those of the head too. For a 2-D ``y``,
        the names or numbers of its columns.
    adaptation_ : dict
        The course of a `MetaAdaptClassifier`'s adaptation. The variational learner gives
        ``"loss"``, ``"kl_to_learned"`` and ``"kl_to_zero"``, with one value per step. The Gibbs
        learner gives ``"adapted_meta_loss"``, ``"standard_meta_loss"``, ``"hyper_kl"``, ``"kl"``,
        ``"tau"`` and ``"gamma"``. Both give ``"scored"``, a mask of the rows in the certificate.
        A family of priors adds ``"has_left_prior"``, and for each of its ``"priors"`` the
        ``"initial_trust"``, ``"trust"``, ``"leave_one_out_errors"`` and ``"is_learned"``.
        A memory adds the ``"relevance"`` behind `related_tasks`.
    """

    classes_: np.ndarray

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities of shape (rows, classes), in the order of ``classes_``."""
        adapted = adapted_of(self)
        return adapted.predict(adapted.source.read_rows(X)).values

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's most probable label. If multi-label, 0 or 1 for each row and label."""
        adapted = adapted_of(self)
        predicted = adapted.predict(adapted.source.read_rows(X))
        if adapted.is_multilabel:
            return (predicted.values > 0.5).astype(np.int64)
        return predicted.classes[predicted.values.argmax(1)]

    def decision_function(self, X: Any) -> np.ndarray:
        """Return log probabilities; or log odds for the second of two classes, or of each label."""
        adapted = adapted_of(self)
        rows = adapted.source.read_rows(X)
        if adapted.is_multilabel:
            return adapted.label_logits(rows)
        logs = np.log(adapted.predict(rows).values + _LEAST_PROBABILITY)
        return logs[:, 1] - logs[:, 0] if logs.shape[1] == 2 else logs

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on these rows. If multi-label, a row needs all its labels right."""
        if adapted_of(self).is_multilabel:
            y = read_indicators(y, count_rows(X), self.classes_)
        else:
            check_scored_labels(y, self.classes_)
        return float(super().score(X, y, sample_weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _adapt(self, source: Source, X: Any, y: Any) -> AdaptedModel:
        return adapt_to_classes(source, X, y, may_be_renumbered=True)


class FewShotRegressor(IntervalsMixin, RegressorMixin, BaseFewShot):
    """A regressor of one task, as `FewShotClassifier`. Without an estimator it is ridge regression.

    Its certificate caps each error at the estimator's cap, or without one at three standard
    deviations of the labelled targets.

    Parameters
    ----------
    estimator : fitted skmeta regressor, or a pipeline or search that ends in one, optional

    Attributes
    ----------
    adaptation_ : dict
        The course of a `MetaAdaptRegressor`'s adaptation.
    """

    def predict(self, X: Any) -> np.ndarray:
        """Return the number predicted for each row."""
        adapted = adapted_of(self)
        return adapted.predict(adapted.source.read_rows(X)).values

    def _adapt(self, source: Source, X: Any, y: Any) -> AdaptedModel:
        return adapt_to_numbers(source, X, y)


# An estimator's own methods are for users. Other parts of skmeta use these functions.


def adapt_classifier(estimator: BaseMetaEstimator, X: Any, y: Any) -> FewShotClassifier:
    """Return a classifier for these rows. Unlike its `fit`, this takes labels only as they are."""
    classifier = FewShotClassifier(estimator)
    adapted = adapt_to_classes(classifier._source(), X, y, may_be_renumbered=False)
    return classifier._start_with(adapted, count_rows(X))


def calibrate_last(parts: Unwrapped, X: Any, y: Any) -> None:
    """Calibrate the model of one task that these parts end in, on rows that pass their steps."""
    with lock_of(parts.estimator):
        adopt_adapted(parts.estimator, calibrated(adapted_of(parts.estimator), X, y, parts))


def meta_trained(model: Any) -> MetaTrained:
    """Return what a fitted task estimator, or a pipeline or search around one, has learned."""
    parts = unwrap_fitted(model, "adapt")
    steps = deepcopy([row_step(step) for step in parts.steps])
    return MetaTrained(record_of(parts.estimator), parts.estimator.device, steps)


def adapted_of(model: BaseFewShot) -> AdaptedModel:
    """Return the adapted model inside, or raise NotFittedError."""
    check_is_fitted(model)
    return model._adapted


def adopt_adapted(
    model: FewShot, adapted: AdaptedModel, of_columns: dict[str, Any] | None = None
) -> FewShot:
    """Put this adapted model inside, with the attributes that describe it, and return ``model``.

    ``of_columns`` are attributes such as ``n_features_in_``. By default they stay.
    """
    attributes = fitted_attributes(model) if of_columns is None else dict(of_columns)
    attributes |= {"_adapted": adapted, "adaptation_": adapted.adaptation.report}
    if adapted.adaptation.classes is not None:
        attributes["classes_"] = adapted.adaptation.classes
    replace_fit(model, attributes)
    return model


def ends_in_one_task(model: Any) -> bool:
    """Return whether the model is a model of one task, or a pipeline or search that ends in one."""
    return isinstance(unwrap(model).estimator, BaseFewShot)


def source_estimator(model: BaseFewShot) -> Any:
    """Return what stands for the model on other tasks: its estimator, or else a blank twin."""
    return type(model)() if model.estimator is None else model.estimator


def _searched_candidates(parts: Unwrapped) -> int | Refusal:
    """Count a search's candidates, or say why the fit's tasks prove nothing. It still predicts."""
    try:
        return count_candidates(parts)
    except ValueError as refusal:
        return Refusal(str(refusal))


def _input_attributes(source: MetaTrained, estimator: BaseMetaEstimator) -> dict[str, Any]:
    """Return what the first step that sees the rows knows of their columns."""
    names = ["n_features_in_", "feature_names_in_"]
    first = estimator
    if source.steps:
        first = source.steps[0].transformer
        if not source.steps[0].layout.is_numeric:  # MAPIE would try it on that many zeros.
            names.remove("n_features_in_")
    return {name: getattr(first, name) for name in names if hasattr(first, name)}
