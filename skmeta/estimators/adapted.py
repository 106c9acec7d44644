"""The rows that a classifier was adapted to, and what it refuses of them and of later ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit
from torch import Tensor

from .._warnings import warn
from ..bounds.base import check_count
from ..data.containers import stack_rows
from ..data.fingerprints import hash_rows
from ..data.labels import join_labels
from ..evidence.claims import doubts_of_copied_rows
from ..evidence.evidence import CalibratedEvidence, Evidence, Refusal, required
from ..evidence.thresholds import Thresholds
from ..fitting.fitted import FIT_ON_THAT_SIZE, Fitted
from ..learners.predictor import Predictor
from ..networks.body import Weights
from ..networks.modules import WIDE
from ..tasks.packed import PackedTasks
from ..tasks.predictions import Predicted
from ..tasks.summary import repeated_share, rows_are_distinctive
from ..tasks.transforming import RowStep, transform_rows
from .base import FitRecord
from .familiarity import Familiarity, features_of
from .held_out_rows import HeldOutRows, RowThresholds
from .multilabel import LabelHeads

_NOTABLE_SHARE = 0.02
_NEW_WORDS = (
    "If they are texts, the vectoriser knows none of their words: use a sentence encoder, or "
    "HashingVectorizer(analyzer='char_wb', ngram_range=(3, 5), n_features=4096)."
)


@dataclass(frozen=True, eq=False)
class LabelledRows:
    """Rows as numbers, with one label or several for each."""

    rows: Any  # After any steps of a pipeline.
    y: np.ndarray  # Labels, or a mask of shape (rows, labels).

    def followed_by(self, more: "LabelledRows") -> "LabelledRows":
        """Return these rows and then the others."""
        y = join_labels([self.y, more.y]) if self.y.ndim == 1 else np.vstack([self.y, more.y])
        return LabelledRows(stack_rows([self.rows, more.rows]), y)

    def by_class(self) -> tuple[Any, np.ndarray]:
        """Return each row once for each of its labels, and the numbers of those labels.

        Rows that have no label at all form one more class.
        """
        if self.y.ndim == 1:
            return self.rows, np.unique(self.y, return_inverse=True)[1]
        positions, classes = np.nonzero(np.column_stack([self.y, ~self.y.any(1)]))
        return self.rows[positions], classes


def check_informative(support: PackedTasks, y: np.ndarray) -> None:
    """Raise if the rows cannot tell their classes apart, and warn of classes with empty rows."""
    if (y == y[0]).all():
        return
    if len(np.unique(support.hashes)) == 1:
        raise ValueError(
            f"All {len(y)} labelled rows have the same features, so nothing tells their classes "
            f"apart. {_NEW_WORDS}"
        )
    if y.ndim == 1 and support.rows.ndim == 2 and support.rows.shape[1] >= WIDE:
        is_empty = support.hashes == hash_rows(np.zeros((1, 1)))
        blank = np.setdiff1d(y, y[~is_empty])
        if len(blank):
            warn(
                f"Every row of {len(blank)} classes, such as {blank[:3].tolist()}, is all zeros. "
                + _NEW_WORDS
            )


def check_held_out(fitted: Fitted, support: np.ndarray, held_out: PackedTasks) -> tuple[str, ...]:
    """Refuse calibration rows that the model has seen, and return any lesser doubts.

    ``support`` holds the hashes of the rows that it was adapted to.
    """
    hashes = held_out.hashes
    is_distinctive = fitted.seen.distinctive or rows_are_distinctive(held_out)
    share = repeated_share(hashes, np.isin(hashes, support))
    share_of_support = repeated_share(support, np.isin(support, hashes))
    is_reused = share > 5 * _NOTABLE_SHARE or share_of_support > 0.5
    if (is_distinctive and is_reused) or np.array_equal(np.sort(hashes), np.sort(support)):
        raise ValueError(
            f"The model was adapted to {np.isin(hashes, support).sum()} of these rows, so they "
            "cannot calibrate it. Split the labelled rows, adapt to one part, and calibrate on the "
            "other."
        )
    if fitted.seen.distinctive and fitted.seen.saw_support(held_out):
        raise ValueError(
            "The estimator saw these rows in fit, so they cannot calibrate it. Use rows that were "
            "left out of meta-training."
        )
    doubts = (*fitted.seen.doubts(hashes), *doubts_of_copied_rows(hashes, is_distinctive))
    if is_distinctive and share > _NOTABLE_SHARE:
        doubts += (
            f"{share:.0%} of the calibration rows are copies of rows that the model was adapted "
            "to. Drop them, unless future rows will repeat those as often.",
        )
    return doubts


CALL_CALIBRATE = (
    "For claims about this very model, call its calibrate(X, y) with labelled rows that it was not "
    "adapted to."
)


@dataclass(frozen=True, eq=False)
class MetaTrained:
    """What a model is adapted from: a fit, its device, and any steps in front of it."""

    record: FitRecord
    device: Any
    steps: list[RowStep]

    @property
    def fitted(self) -> Fitted:
        """The result of meta-training."""
        return self.record.fitted

    @property
    def predictor(self) -> Predictor:
        """The fit's predictor, on the device."""
        return self.fitted.predictor.on(self.device)

    def read_rows(self, X: Any) -> Any:
        """Pass the user's rows through the steps, and return them as the network takes them."""
        return self.fitted.read_rows(transform_rows(self.steps, X))

    def pack(self, rows: Any, y: np.ndarray) -> PackedTasks:
        """Pack rows that have passed the steps as the support of one task."""
        return self.fitted.predictor.pack_support(self.fitted.blueprint.row_format, rows, y)

    def from_features(
        self, weights: Weights, function: Callable[[Tensor], Tensor], rows: Any
    ) -> np.ndarray:
        """Apply a function to the network's features of the rows, under a task's weights."""
        predictor = self.predictor
        parts = features_of(predictor.model.network, predictor.all_weights(weights), rows)
        return np.concatenate([function(features).numpy() for _, features in parts])


@dataclass(frozen=True, eq=False)
class Adaptation:
    """What adapting to one task gave. Files hold it, so it has none of the labelled rows."""

    weights: Weights  # What the task adds to the shared ones.
    evidence: Evidence | CalibratedEvidence | Refusal
    report: dict[str, Any]  # The course of adapting, for the user.
    # For classes:
    outputs: np.ndarray | None = None  # The labels of the adapted outputs.
    classes: np.ndarray | None = (
        None  # Those, and any others of the support, as the user sees them.
    )
    support_hashes: np.ndarray | Refusal | None = None  # Of the labelled rows.
    familiarity: Familiarity | Refusal | None = None  # None until it is first needed.
    heads: LabelHeads | None = None  # If rows may have several labels.
    held_out: HeldOutRows | None = None  # After `calibrate`.
    n_support: int | None = None  # For any target. None if a stored model did not keep it.


@dataclass(frozen=True, eq=False)
class AdaptedModel:
    """An adaptation beside its source. Its methods take rows from the source's `read_rows`."""

    source: MetaTrained
    adaptation: Adaptation
    labelled: LabelledRows | None = None  # A classifier's support, unless it came from a file.

    @property
    def is_multilabel(self) -> bool:
        """Whether a row may have several labels."""
        return self.adaptation.heads is not None

    def check_has_one_label(self) -> None:
        """Raise if the model is multi-label."""
        if self.is_multilabel:
            raise ValueError("This takes one label to a row, and the model gives several.")

    def predict(self, rows: Any) -> Predicted:
        """Predict the rows. A classifier's probabilities are over all of its classes."""
        adaptation = self.adaptation
        if self.is_multilabel:
            probabilities = expit(self.label_logits(rows))
            return replace(Predicted.of_rows(probabilities, adaptation.classes), is_multilabel=True)
        predicted = self.source.predictor.predict_rows(adaptation.weights, adaptation.outputs, rows)
        return predicted if adaptation.classes is None else predicted.over(adaptation.classes)

    def label_logits(self, rows: Any) -> np.ndarray:
        """Return a multi-label model's log odds, of shape (rows, labels)."""
        heads = self.adaptation.heads
        assert heads is not None
        return self.source.from_features(self.adaptation.weights, heads.logits, rows)

    def familiarity_of(self, rows: Any) -> np.ndarray:
        """Return how much each row looks like the labelled ones."""
        familiarity = required(self.whole_adaptation.familiarity)
        assert familiarity is not None
        return self.source.from_features(self.adaptation.weights, familiarity.of_features, rows)

    @cached_property
    def whole_adaptation(self) -> Adaptation:
        """The adaptation with its familiarity, which takes a pass over the labelled rows."""
        if self.adaptation.familiarity is not None or self.labelled is None:
            return self.adaptation
        predictor = self.source.predictor
        rows, codes = self.labelled.by_class()
        familiarity = Familiarity.of(
            predictor.model.network,
            predictor.all_weights(self.adaptation.weights),
            self.source.fitted.read_rows(rows),
            codes,
        )
        return replace(self.adaptation, familiarity=familiarity)

    def row_thresholds(self, n_candidates: int) -> RowThresholds:
        """Return the thresholds from this classifier's own calibration rows."""
        if self.adaptation.held_out is None:
            raise ValueError(f"This model is not calibrated. {CALL_CALIBRATE}")
        required(self.adaptation.evidence).doubts.warn()
        return RowThresholds(self.adaptation.held_out, n_candidates)

    def thresholds(self, n_candidates: int, elementary: bool) -> Thresholds:
        """Return this model's own thresholds, or else the fit's if they hold for it."""
        adaptation = self.adaptation
        if adaptation.held_out is not None or self.is_multilabel:
            return self.row_thresholds(n_candidates)

        check_count(1, n_candidates=n_candidates)
        fitted, classes = self.source.fitted, adaptation.classes
        try:
            fitted.check_calibrated_on_tasks()
            thresholds = fitted.thresholds(n_candidates, elementary)
        except ValueError as refusal:
            if classes is None:  # A regressor has no `calibrate` to point to.
                raise
            raise ValueError(f"{refusal} {CALL_CALIBRATE}") from None

        n_support = np.array([] if adaptation.n_support is None else [adaptation.n_support])
        n_classes = np.array([1 if classes is None else len(classes)])
        if problem := fitted.size_mismatch(n_support, n_classes, is_one_task=True):
            raise ValueError(f"{problem} {FIT_ON_THAT_SIZE if classes is None else CALL_CALIBRATE}")
        return thresholds
