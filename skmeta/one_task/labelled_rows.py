"""The rows that a classifier was adapted to, and what it refuses of them and of later ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._warnings import warn
from ..data.containers import stack_rows
from ..data.fingerprints import hash_rows
from ..data.labels import join_labels
from ..evidence.claims import doubts_of_copied_rows
from ..fitting.fitted import Fitted
from ..independence.summary import repeated_share, rows_are_distinctive
from ..networks.modules import WIDE
from ..tasks.packed import PackedTasks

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
