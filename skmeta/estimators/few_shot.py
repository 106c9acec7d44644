"""A meta-trained model as an ordinary classifier or regressor of one task's rows."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..adaptation.one_task import pack_support, predict_rows
from ..adaptation.predictor import Predictor
from ..bounds import Certificate, CertificateWarning
from ..bounds.base import check_count, check_delta
from ..bounds.evidence import Refusal
from ..data.containers import count_rows
from ..data.fingerprints import hash_rows
from ..data.labels import are_renumbered, check_known_labels, check_scored_labels, join_labels
from ..evidence.claims import with_frozen_weights
from ..fitting.document import Document, as_arrays, as_tensors, evidence_document, read_evidence
from ..fitting.fitted import Fitted
from ..learners.family import FamilyLearner
from ..networks.body import Weights
from ..one_task.certificate import one_task_evidence
from ..one_task.familiarity import Familiarity, features_of
from ..one_task.held_out_rows import HeldOutRows, RowCalibration
from ..one_task.labelled_rows import LabelledRows, check_held_out, check_informative
from ..one_task.multilabel import LabelHeads, is_multilabel, label_names, read_indicators
from ..one_task.sizes import size_mismatch
from ..steps.pipeline import row_step
from ..steps.transforming import RowStep, transform_rows
from ..tasks.packed import PackedTasks
from ..tasks.predictions import TaskPredictions, over_classes
from ..tasks.targets import Classes
from .base import fitted_attributes
from .release_1 import record_of_pickle, upgraded_evidence
from .sets import IntervalsMixin, SetsMixin
from .wrappers import unwrap_fitted

_LEAST_PROBABILITY = 1e-300
_CALL_CALIBRATE = (
    "For claims about this very model, call its calibrate(X, y) with labelled rows that it was not "
    "adapted to."
)
_FROM_EARLIER_RELEASE = (
    "This model was stored by an earlier release, which kept too little of its support for this. "
    "Adapt it again: model.fit(X_support, y_support)."
)
_MULTILABEL = Refusal("fit certified tasks with one label to a row.")


class BaseFewShot(BaseEstimator):
    _record: Any
    _device: Any
    _steps: list[Any]
    _weights: Weights  # What the task adds to the shared ones.
    _outputs: np.ndarray | None  # The labels of the adapted outputs.
    _evidence: Any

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
        draft = type(self)(self.estimator)  # A failure must leave this model whole.
        draft._record = source._record
        draft._device = source.device
        draft._steps = deepcopy([row_step(step) for step in found.steps])
        draft.__dict__.update(_input_attributes(draft._steps[0] if draft._steps else source))
        draft._learn(X, y, takes_renumbered)
        n_classes = 1 if draft._outputs is None else len(draft._outputs)
        draft._fitted.warn_if_uncertified(count_rows(X), n_classes)
        return self._become(draft)

    def _become(self, draft: "BaseFewShot") -> Self:
        for name in fitted_attributes(self):
            delattr(self, name)
        self.__dict__.update(vars(draft))
        return self

    def _learn(self, X: Any, y: Any, takes_renumbered: bool) -> None:
        y = self._fitted.blueprint.target.read(y, count_rows(X))
        support = self._pack(transform_rows(self._steps, X), y)
        self._outputs = None
        self._adapt_to(support, y, self._fitted.blueprint.target)

    def _pack(self, rows: Any, y: np.ndarray) -> PackedTasks:
        return pack_support(self._fitted.predictor, self._fitted.blueprint.row_format, rows, y)

    def _adapt_to(self, support: PackedTasks, y: np.ndarray, target: Any) -> None:
        predictor = self._predictor
        adapted = predictor.adapt_one(target.encode(support))
        self._weights = adapted.weights
        self._evidence = one_task_evidence(
            self._fitted, predictor, support, y, adapted, self._outputs
        )
        self.adaptation_: dict[str, Any] = {
            name: value[0].numpy() if value.ndim > 1 else value.item()
            for name, value in adapted.report.items()
            if name != "divergence"
        }
        if isinstance(learner := predictor.model.learner, FamilyLearner):
            self.adaptation_ |= learner.description()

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

    @property
    def _predictor(self) -> Predictor:
        return self._fitted.predictor.on(self._device)

    def _apply_rule(self, X: Any, rule_of: Any, n_candidates: int, elementary: bool) -> np.ndarray:
        check_is_fitted(self)
        measured = self._fitted.measured
        measured.check_calibrated_on_tasks()
        return rule_of(measured.calibration(n_candidates, elementary))(self._predict(X))

    def _read_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._fitted.read_rows(transform_rows(self._steps, X))

    def _predict(self, X: Any) -> Any:
        rows = self._read_rows(X)
        return predict_rows(self._predictor, self._weights, self._outputs, rows)


class FewShotClassifier(SetsMixin, ClassifierMixin, BaseFewShot):
    """A classifier whose `fit` adapts a meta-trained model to one task.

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
    estimator : fitted skmeta classifier, or a pipeline or search that ends in one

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
    """

    classes_: np.ndarray
    _labelled: LabelledRows | None = None  # Files hold none.
    # A model that an earlier release stored has none of these.
    _hashes: np.ndarray | None = None  # Of the labelled rows.
    _heads: LabelHeads | None = None  # If rows may have several labels.
    _held_out: HeldOutRows | None = None
    _familiarity: Familiarity | None = None  # Found when it is first needed.

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add labelled rows, of new classes too. The result is that of adapting to all at once.

        It voids any calibration. ``classes`` is ignored, since classes may come at any time.
        """
        if not hasattr(self, "_record"):
            return self.fit(X, y)
        earlier = self._labelled
        if earlier is None:
            raise ValueError(
                "This model was loaded without its labelled rows, which partial_fit needs. Call "
                "its fit with the earlier rows and the new ones together."
            )
        draft = type(self)(self.estimator)
        draft.__dict__.update(vars(self))
        labelled = earlier.followed_by(self._read_labelled(X, y, self._heads is not None))
        if self._heads is not None:
            draft._learn_labels(labelled)
        else:
            has_shared_head = self._fitted.shared_labels is not None
            draft._learn_classes(labelled, self._outputs if has_shared_head else None)
        return self._become(draft)

    def calibrate(self, X: Any, y: Any) -> Self:
        """Measure this model on labelled rows of its classes that it was not adapted to.

        Its predictions stay as they are. `certificate_`, `predict_set`, `can_answer` and `is_known`
        are then about new rows that are drawn as these were, so take them at random from real
        traffic. A few hundred serve, however many classes there are. Another call replaces this
        one. If you choose among several models by these rows, pass ``n_candidates`` to those
        methods.
        """
        check_is_fitted(self)
        if self._hashes is None:
            raise ValueError(_FROM_EARLIER_RELEASE)
        fitted = self._fitted
        has_many = self._heads is not None
        held = self._read_labelled(X, y, has_many)
        truth = held.y if has_many else self._mask_of(held.y)
        rows = fitted.read_rows(held.rows)
        packed = self._pack(held.rows, truth.argmax(1) if has_many else held.y)
        doubts = check_held_out(fitted, self._hashes, packed)
        held_out = HeldOutRows.of(self._probabilities(rows), truth, self._score(rows), has_many)
        self._evidence = with_frozen_weights(held_out.evidence(truth, doubts), fitted.predictor)
        self._held_out = held_out
        return self

    def certificate_(self, delta: float = 0.05, *, n_candidates: int = 1) -> Certificate:
        """Bound this model's error on new rows of its task.

        After `calibrate` the bound comes from those rows. Before, it comes from the support, which
        needs a `MetaAdaptClassifier`, or the MLAP or variational baseline. If you chose this model
        among several by how they did on the same rows, pass their number as ``n_candidates``.
        """
        check_is_fitted(self)
        check_delta(delta)
        check_count(1, n_candidates=n_candidates)
        try:
            return self._evidence.certificate(delta, n_candidates)
        except ValueError as refusal:
            raise ValueError(f"{refusal} {_CALL_CALIBRATE}") from None

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of shape (rows, classes), in the order of ``classes_``."""
        return self._probabilities(self._read_rows(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row. If multi-label, 0 or 1 for each row and label."""
        probabilities = self.predict_proba(X)
        if self._heads is not None:
            return (probabilities > 0.5).astype(np.int64)
        return self.classes_[probabilities.argmax(1)]

    def decision_function(self, X: Any) -> np.ndarray:
        """Log probabilities. Log odds instead for the second of two classes, or for each label."""
        if self._heads is not None:
            return self._from_features(self._heads.logits, self._read_rows(X))
        logs = np.log(self.predict_proba(X) + _LEAST_PROBABILITY)
        return logs[:, 1] - logs[:, 0] if len(self.classes_) == 2 else logs

    def score_samples(self, X: Any) -> np.ndarray:
        """How much each row looks like the labelled ones; lower is stranger.

        Among the network's features, that is the largest cosine to a class's mean; with fewer than
        128 features, minus the distance to the nearest mean.
        """
        return self._score(self._read_rows(X))

    def is_known(
        self, X: Any, alpha: float = 0.05, delta: float | None = None, *, n_candidates: int = 1
    ) -> np.ndarray:
        """A mask that is False for rows of none of the classes. It needs `calibrate`.

        A row of a known class is wrongly marked False with probability at most ``alpha``. Nothing
        is promised of how many strangers are caught, or of the error among rows marked True.
        ``delta`` and ``n_candidates`` are as in `predict_set`.
        """
        least = self._calibration(n_candidates).least_familiarity(alpha, delta)
        return self.score_samples(X) >= least

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on these rows. If multi-label, a row needs all its labels right."""
        check_is_fitted(self)
        if self._heads is None:
            check_scored_labels(y, self.classes_)
        else:
            y = read_indicators(y, count_rows(X), self.classes_)
        return float(super().score(X, y, sample_weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for name in ("_labelled", "_hashes", "_heads", "_held_out", "_familiarity"):
            state.pop(name, None)
        labelled = self._labelled and (self._labelled.rows, self._labelled.y)
        return state | {"_deployment": self._deployment() | {"labelled": labelled}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state.pop("_deployment", {})
        self._read_deployment(stored)
        if stored.get("labelled"):
            self._labelled = LabelledRows(*stored["labelled"])
        super().__setstate__(state)

    def _deployment(self) -> Document:
        """What files and pickles hold for calibration, strangers and several labels."""
        if self._hashes is None:
            return {}
        return {
            "hashes": self._hashes,
            "familiarity": asdict(self._found_familiarity()),
            "heads": self._heads and asdict(self._heads),
            "held_out": self._held_out and asdict(self._held_out),
        }

    def _read_deployment(self, stored: Document) -> None:
        if "hashes" in stored:
            self._hashes = stored["hashes"]
            self._familiarity = Familiarity(**stored["familiarity"])
            self._heads = stored["heads"] and LabelHeads(**stored["heads"])
            self._held_out = stored["held_out"] and HeldOutRows(**stored["held_out"])

    def _learn(self, X: Any, y: Any, takes_renumbered: bool) -> None:
        if is_multilabel(y):
            self.classes_ = label_names(y)
            self._learn_labels(self._read_labelled(X, y, has_many=True))
            return
        labelled = self._read_labelled(X, y, has_many=False)
        known = self._fitted.shared_labels
        if takes_renumbered and known is not None and are_renumbered(np.unique(labelled.y), known):
            known = np.arange(len(known))
        self._learn_classes(labelled, known)

    def _read_labelled(self, X: Any, y: Any, has_many: bool) -> LabelledRows:
        blueprint = self._fitted.blueprint
        if has_many:
            y = read_indicators(y, count_rows(X), self.classes_)
        else:
            y = blueprint.target.read(y, count_rows(X))
        rows = blueprint.row_format.numbers(transform_rows(self._steps, X))
        return LabelledRows(rows.copy(), y.copy())

    def _learn_classes(self, labelled: LabelledRows, known: np.ndarray | None) -> None:
        """``known`` are the labels of a shared head."""
        support = self._pack(labelled.rows, labelled.y)
        labels = support.labels[0]
        target: Any = self._fitted.blueprint.target
        if known is None:
            check_informative(support, labelled.y)
        else:
            _check_shared_labels(labels, known)
            target = target if known is target.labels else Classes(known)
        self._outputs = labels if known is None else known
        self.classes_ = labels if known is None else np.unique(join_labels([known, labels]))
        self._adapt_to(support, labelled.y, target)
        self._keep(labelled, heads=None)

    def _learn_labels(self, labelled: LabelledRows) -> None:
        rows = self._fitted.read_rows(labelled.rows)
        if not (has_row := labelled.y.any(0)).all():
            raise ValueError(
                f"No row has the labels {self.classes_[~has_row][:10].tolist()}. Give each label "
                "a row, or drop its column."
            )
        check_informative(self._pack(labelled.rows, labelled.y.argmax(1)), labelled.y)
        predictor = self._fitted.predictor
        self._weights = {}
        if predictor.common is None:  # Other tasks draw theirs. Any will do, as nothing is claimed.
            gaussian = predictor.model.gaussian
            self._weights = gaussian.named(gaussian.prior_mean.detach().clone())
        self._outputs = self.classes_
        self._evidence = _MULTILABEL
        self.adaptation_ = {}
        self._keep(labelled, LabelHeads.of(self._from_features(torch.clone, rows), labelled.y))

    def _keep(self, labelled: LabelledRows, heads: LabelHeads | None) -> None:
        self._labelled = labelled
        self._hashes = hash_rows(self._fitted.read_rows(labelled.rows))
        self._heads = heads
        self._held_out = self._familiarity = None

    def _mask_of(self, y: np.ndarray) -> np.ndarray:
        places = {label: place for place, label in enumerate(self.classes_.tolist())}
        if unknown := sorted(set(y.tolist()) - set(places), key=str):
            raise ValueError(
                f"The labels {unknown[:10]} are not among the model's {len(places)} classes, such "
                f"as {self.classes_[:3].tolist()}. Add them with partial_fit, or drop their rows."
            )
        return np.array([places[label] for label in y.tolist()])[:, None] == np.arange(len(places))

    def _predict(self, X: Any) -> Any:
        if self._heads is not None:
            raise ValueError("This takes one label to a row, and the model gives several.")
        return super()._predict(X)

    def _probabilities(self, rows: Any) -> np.ndarray:
        if self._heads is not None:
            return expit(self._from_features(self._heads.logits, rows))
        found: Any = predict_rows(self._predictor, self._weights, self._outputs, rows)
        return over_classes(found.probabilities, found.shared_labels, self.classes_)

    def _all_weights(self, predictor: Predictor) -> Weights:
        common = predictor.common
        shared = {} if common is None else predictor.model.gaussian.named(common)
        device = predictor.model.network.like.device
        return shared | {name: value.to(device) for name, value in self._weights.items()}

    def _from_features(self, function: Callable[[Any], torch.Tensor], rows: Any) -> np.ndarray:
        predictor = self._predictor
        parts = features_of(predictor.model.network, self._all_weights(predictor), rows)
        return np.concatenate([function(features).numpy() for _, features in parts])

    def _score(self, rows: Any) -> np.ndarray:
        return self._from_features(self._found_familiarity().of_features, rows)

    def _found_familiarity(self) -> Familiarity:
        if self._familiarity is None:
            if self._labelled is None:
                raise ValueError(_FROM_EARLIER_RELEASE)
            predictor = self._predictor
            rows, codes = self._labelled.by_class()
            self._familiarity = Familiarity.of(
                predictor.model.network,
                self._all_weights(predictor),
                self._fitted.read_rows(rows),
                codes,
            )
        return self._familiarity

    def _calibration(self, n_candidates: int) -> RowCalibration:
        check_is_fitted(self)
        if self._held_out is None:
            raise ValueError(f"This model is not calibrated. {_CALL_CALIBRATE}")
        for text in self._evidence.warnings:
            warnings.warn(text, CertificateWarning, stacklevel=3)
        return RowCalibration(self._held_out, len(self.classes_), n_candidates)

    def _apply_rule(self, X: Any, rule_of: Any, n_candidates: int, elementary: bool) -> np.ndarray:
        check_is_fitted(self)
        if self._held_out is not None or self._heads is not None:
            return rule_of(self._calibration(n_candidates))(self.predict_proba(X))
        rule = rule_of(self._calibration_of_fit(n_candidates, elementary))
        return rule(as_one_task(self.predict_proba(X), self.classes_))

    def _calibration_of_fit(self, n_candidates: int, elementary: bool) -> Any:
        check_count(1, n_candidates=n_candidates)
        measured = self._fitted.measured
        try:
            measured.check_calibrated_on_tasks()
            calibration = measured.calibration(n_candidates, elementary)
        except ValueError as refusal:
            raise ValueError(f"{refusal} {_CALL_CALIBRATE}") from None
        # A model that an earlier release stored knows only its classes.
        n_rows = measured.least_support if self._hashes is None else len(self._hashes)
        sizes = np.array([n_rows]), np.array([len(self.classes_)])
        if problem := size_mismatch(self._fitted, *sizes, is_one_task=True):
            raise ValueError(f"{problem} {_CALL_CALIBRATE}")
        return calibration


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


def as_one_task(probabilities: np.ndarray, classes: np.ndarray) -> TaskPredictions:
    return TaskPredictions(classes[probabilities.argmax(1)], None, classes, probabilities)


def _check_shared_labels(labels: np.ndarray, known: np.ndarray) -> None:
    remedy = "For new labels, fit with label_space='per_task'."
    if labels.dtype.kind in "iu" and labels[0] == 0 and labels[-1] < len(known):
        remedy += " A tool that renumbers y needs rows of every class."
    check_known_labels(labels.tolist(), known, remedy)


def _input_attributes(first_step: Any) -> dict[str, Any]:
    names = ["n_features_in_", "feature_names_in_"]
    if isinstance(first_step, RowStep):
        if not first_step.layout.is_numeric:  # MAPIE would try it on that many zeros.
            names.remove("n_features_in_")
        first_step = first_step.transformer
    return {name: getattr(first_step, name) for name in names if hasattr(first_step, name)}
