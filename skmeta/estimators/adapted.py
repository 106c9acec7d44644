"""A model that has been adapted to one task: what it holds, and how it predicts."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from .._sharing import cached_property
from ..bounds.base import check_count
from ..data.containers import stack_rows
from ..data.labels import join_labels
from ..evidence.evidence import CalibratedEvidence, Evidence, Refusal, required
from ..evidence.thresholds import Thresholds
from ..networks.body import Weights
from ..tasks.predictions import Predicted
from .familiarity import Familiarity
from .front_steps import FrontSteps
from .held_out_rows import HeldOutNumbers, HeldOutRows, RowThresholds
from .multilabel import LabelHeads
from .sources import Source
from .step_marks import Marks

CALL_CALIBRATE = (
    "For claims about this very model, call its calibrate(X, y) with labelled rows that it was not "
    "adapted to."
)
_HASHES_WERE_NOT_SAVED = Refusal(
    "This model was saved without the fingerprints of its labelled rows, which calibrate needs. "
    "They would give sparse rows away. Calibrate before saving, or call its fit with those rows."
)
SUPPORT_WAS_NOT_KEPT = Refusal(
    "This stored model kept nothing of its labelled rows. Call its fit with those rows."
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

    def by_class(self, are_classes: bool) -> tuple[Any, np.ndarray]:
        """Return each row once for each of its labels, and the numbers of those labels.

        Rows that have no label at all form one more class, and numbers form one in all.
        """
        if not are_classes:
            return self.rows, np.zeros(len(self.y), int)
        if self.y.ndim == 1:
            return self.rows, np.unique(self.y, return_inverse=True)[1]
        positions, classes = np.nonzero(np.column_stack([self.y, ~self.y.any(1)]))
        return self.rows[positions], classes


@dataclass(frozen=True, eq=False)
class Adaptation:
    """What adapting to one task gave. Files hold it, so it has none of the labelled rows."""

    weights: Weights  # What the task adds to the shared ones.
    evidence: Evidence | CalibratedEvidence | Refusal
    report: dict[str, Any]  # The course of adapting, for the user.
    # For classes:
    outputs: np.ndarray | None = None  # The labels of the adapted outputs.
    classes: np.ndarray | None = None  # Those, and any others of the support.
    heads: LabelHeads | None = None  # If rows may have several labels.
    # For any target:
    support_hashes: np.ndarray | Refusal | None = None  # Of the labelled rows.
    familiarity: Familiarity | Refusal | None = None  # None until it is first needed.
    held_out: HeldOutRows | HeldOutNumbers | None = None  # After `calibrate`.
    n_support: int | None = None  # None if a stored model did not keep it.
    is_double: bool = False  # The labelled rows came as float64.
    # The candidates of any search that chose the fit, or why the fit's tasks prove nothing.
    n_searched: int | Refusal = 1
    front: FrontSteps | None = None  # If a stock pipeline's steps learned from the labelled rows.
    step_marks: list[Marks] = field(default_factory=list)  # Of the steps that `held_out` passed.


@dataclass(frozen=True, eq=False)
class AdaptedModel:
    """An adaptation beside its source. Its methods take rows from the source's `read_rows`."""

    source: Source
    adaptation: Adaptation
    labelled: LabelledRows | None = None  # The support, unless it came from a file.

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
        return self.source.from_features(
            self.adaptation.weights, lambda f, _: heads.logits(f), rows
        )

    def familiarity_of(self, rows: Any) -> np.ndarray:
        """Return how much each row looks like the labelled ones."""
        familiarity = required(self.whole_adaptation.familiarity or SUPPORT_WAS_NOT_KEPT)
        probabilities = self.predict(rows).values if familiarity.usual_lead else None

        def score(features: Tensor, places: np.ndarray) -> Tensor:
            own = None if probabilities is None else torch.from_numpy(probabilities[places])
            return familiarity.score(features, own)

        return self.source.from_features(self.adaptation.weights, score, rows)

    @cached_property
    def whole_adaptation(self) -> Adaptation:
        """The adaptation with its familiarity, which takes a pass over the labelled rows."""
        adaptation = self.adaptation
        if adaptation.familiarity is not None or self.labelled is None:
            return adaptation
        are_classes = adaptation.classes is not None
        rows, codes = self.labelled.by_class(are_classes)
        rows = self.source.fitted.read_rows(rows)
        own = self.predict(rows).values if are_classes and not self.is_multilabel else None
        familiarity = Familiarity.of(self.source.predictor, adaptation.weights, rows, codes, own)
        return replace(adaptation, familiarity=familiarity)

    def adaptation_to_save(self) -> Adaptation:
        """Return the whole adaptation, less any hashes that would undo the noise on its heads."""
        if not self.source.fitted.predictor.model.network.blurs:
            return self.whole_adaptation
        front = self.adaptation.front
        front = front and replace(front, row_hashes=front.row_hashes[:0])
        return replace(self.whole_adaptation, support_hashes=_HASHES_WERE_NOT_SAVED, front=front)

    def after_search(self, n_searched: int | Refusal) -> "AdaptedModel":
        """Return this model, knowing how many fits its source was chosen among."""
        return replace(self, adaptation=replace(self.adaptation, n_searched=n_searched))

    def behind(self, front: FrontSteps | None) -> "AdaptedModel":
        """Return this model, which has only `calibrate` for evidence if steps in front learned."""
        if front is None:
            return self
        adaptation = replace(self.adaptation, front=front, evidence=front.refusal)
        return replace(self, adaptation=adaptation)

    def as_calibrated(self, predicted: Predicted) -> Predicted:
        """Return predictions with the deviations that `thresholds` are in."""
        if self.adaptation.held_out is not None:
            return predicted
        return self.source.fitted.as_calibrated(predicted, self.adaptation.n_support)

    def evidence(self, n_candidates: int) -> tuple[Evidence | CalibratedEvidence, int]:
        """Return the evidence about this task, and how many candidates it must pay for."""
        check_count(1, n_candidates=n_candidates)
        evidence = required(self.adaptation.evidence)
        if isinstance(evidence, CalibratedEvidence):  # It rests on tasks that a search has scored.
            n_candidates *= required(self.adaptation.n_searched)
        return evidence, n_candidates

    def row_thresholds(self, n_candidates: int) -> RowThresholds:
        """Return the thresholds from this model's own calibration rows."""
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
            if adaptation.front is not None:
                required(adaptation.front.refusal)
            fitted.check_calibrated_on_tasks()
            thresholds = fitted.thresholds(
                n_candidates * required(adaptation.n_searched), elementary
            )
        except ValueError as refusal:
            raise ValueError(f"{refusal} {CALL_CALIBRATE}") from None

        n_support = np.array([] if adaptation.n_support is None else [adaptation.n_support])
        n_classes = np.array([1 if classes is None else len(classes)])
        if problem := fitted.size_mismatch(n_support, n_classes, is_one_task=True):
            raise ValueError(f"{problem} {CALL_CALIBRATE}")
        return thresholds
