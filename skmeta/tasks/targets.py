"""What is predicted: how ``y`` is read, learned from, encoded for a network and decoded again."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._warnings import warn
from ..data.labels import number_labels, read_labels, read_numbers, warn_of_spellings
from .packed import PackedTasks
from .predictions import Predicted

MAX_SHARED_CLASSES = 10_000
_MOST_DEVIATIONS_IN_TRAINING = 20
_ONE_LABEL = np.zeros(1, np.int64)


@dataclass(frozen=True, eq=False)
class Classes:
    """A target of class labels, which either all tasks share or each task has for itself."""

    labels: np.ndarray | None = None  # Those of a shared head; None if labels are per task.
    weights: np.ndarray | None = None  # Of those labels. Probabilities are multiplied by them.

    @property
    def n_outputs(self) -> int | None:
        """The outputs of a shared head, or None if each task has its own."""
        return None if self.labels is None else len(self.labels)

    def read(self, y: Any, n_rows: int, name: str = "y") -> np.ndarray:
        """Check the user's ``y``, and return it as an array."""
        return read_labels(y, n_rows, name)

    def learned_from(self, y: np.ndarray) -> "Classes":
        """Return the target with a shared head for these labels, unless it has one."""
        if self.labels is not None:
            return self
        labels = np.unique(y)
        if len(labels) > MAX_SHARED_CLASSES:
            raise ValueError(
                f"A shared head takes at most {MAX_SHARED_CLASSES:,} labels; the tasks have "
                f"{len(labels):,}. Use label_space='per_task'."
            )
        warn_of_spellings(labels)
        return Classes(labels)

    def pack(
        self, ys: list[np.ndarray], n_support: np.ndarray, sizes: np.ndarray
    ) -> dict[str, Any]:
        """Return the fields of `PackedTasks` that hold these tasks' targets."""
        labels, n_classes, codes = zip(*map(number_labels, ys, n_support), strict=True)
        return {
            "labels": list(labels),
            "n_classes": np.array(n_classes),
            "codes": _end_to_end(codes, sizes, -1, np.int32),
        }

    def encode(self, packed: PackedTasks) -> PackedTasks:
        """Number each task's labels as the head's outputs. Those that the head lacks come after."""
        if self.labels is None:
            return packed
        outputs = {label: place for place, label in enumerate(self.labels.tolist())}
        places: list[int] = []
        labels = []
        for task_labels in packed.labels:
            names = task_labels.tolist()
            unknown = [name for name in names if name not in outputs]
            spare = {name: place for place, name in enumerate(unknown, start=len(outputs))}
            places += [spare[name] if name in spare else outputs[name] for name in names]
            labels.append(_followed_by(self.labels, unknown))
        places.append(-1)  # A last task without labels points here.

        codes = np.array(places, np.int32)[packed.label_slots()]
        codes[packed.codes < 0] = -1
        n_classes = np.full(len(packed), len(outputs))
        return replace(packed, codes=codes, labels=labels, n_classes=n_classes)

    def for_training(self, packed: PackedTasks) -> PackedTasks:
        """Return encoded tasks as training should see them."""
        return packed

    def decode(
        self, packed: PackedTasks, values: np.ndarray, variance: np.ndarray | None
    ) -> Predicted:
        """Return the predictions for encoded tasks, given their queries' probabilities."""
        truth = packed.codes[packed.query_entries()]
        return Predicted(
            packed.n_query,
            self.weighted(values),
            truth=None if (truth < 0).any() else truth,
            labels=packed.labels,
            has_shared_labels=self.labels is not None,
        )

    def weighted(self, probabilities: np.ndarray) -> np.ndarray:
        """Multiply probabilities by the classes' weights, and normalise them again."""
        if self.weights is None:
            return probabilities
        weighted = (probabilities + 1e-300) * self.weights
        return weighted / weighted.sum(1, keepdims=True)


@dataclass(frozen=True)
class Numbers:
    """A numeric target, which networks see standardised. Its methods mirror those of `Classes`."""

    centre: float = 0.0
    scale: float = 1.0
    floor: float | None = None  # No answer is below it.

    @property
    def n_outputs(self) -> int:
        """The outputs of the head."""
        return 1

    def read(self, y: Any, n_rows: int, name: str = "y") -> np.ndarray:
        """Check the user's ``y``, and return it as an array."""
        return read_numbers(y, n_rows, name)

    @classmethod
    def standardising(cls, y: np.ndarray) -> "Numbers":
        """Return the target that standardises these values, ignoring the most extreme."""
        clipped = np.clip(y, *np.quantile(y, [0.01, 0.99]))
        centre = float(clipped.mean())
        for spread in (float(clipped.std()), float(y.std())):
            if spread > 1e-12 * abs(centre):  # More than rounding.
                return cls(centre, spread)
        return cls(centre, 1.0)

    def learned_from(self, y: np.ndarray) -> "Numbers":
        """Return the target that standardises these values, and warn of outliers."""
        learned = replace(Numbers.standardising(y), floor=self.floor)
        outliers = y[np.abs(y - learned.centre) > _MOST_DEVIATIONS_IN_TRAINING * learned.scale]
        if len(outliers):
            warn(
                f"Some targets, such as {outliers[0]:g}, lie far from the others, which are about "
                f"{learned.centre:.3g} ± {learned.scale:.3g}. Training caps them, but a task with "
                "one among its labelled rows will be predicted badly. If they stand for gaps, drop "
                "them; if they are real, try the target's logarithm."
            )
        return learned

    def pack(
        self, ys: list[np.ndarray], n_support: np.ndarray, sizes: np.ndarray
    ) -> dict[str, Any]:
        """Return the fields of `PackedTasks` that hold these tasks' targets."""
        numbers = _end_to_end(ys, sizes, np.nan, np.float64)
        return {
            "labels": [_ONE_LABEL] * len(ys),
            "n_classes": np.ones(len(ys), np.int64),
            "codes": np.where(np.isnan(numbers), -1, 0).astype(np.int32),
            "numbers": numbers,
        }

    def encode(self, packed: PackedTasks) -> PackedTasks:
        """Return the tasks with their numbers as networks see them."""
        assert packed.numbers is not None
        return replace(packed, numbers=(packed.numbers - self._zero) / self._unit)

    def for_training(self, packed: PackedTasks) -> PackedTasks:
        """Cap the most extreme numbers, since one of them could outweigh all other rows."""
        assert packed.numbers is not None
        limit = _MOST_DEVIATIONS_IN_TRAINING
        return replace(packed, numbers=packed.numbers.clip(-limit, limit))

    def decode(
        self, packed: PackedTasks, values: np.ndarray, variance: np.ndarray | None
    ) -> Predicted:
        """Return the predictions for encoded tasks, given their queries' encoded means."""
        assert packed.numbers is not None
        truth = self._zero + self._unit * packed.numbers[packed.query_entries()]
        known_truth = None if np.isnan(truth).any() else truth
        return replace(self.in_units(values, variance), sizes=packed.n_query, truth=known_truth)

    def in_units(self, values: np.ndarray, variance: np.ndarray | None) -> Predicted:
        """Turn encoded means and variances, of shape (rows, 1), into the target's own units."""
        means = self._zero + self._unit * values[:, 0]
        if self.floor is not None:
            means = np.maximum(means, self.floor)
        deviations = None if variance is None else self._unit * np.sqrt(variance[:, 0])
        return Predicted.of_rows(means, None, deviations)

    @property
    def _zero(self) -> float:
        """The number that is encoded as 0."""
        return self.centre

    @property
    def _unit(self) -> float:
        """The difference that is encoded as 1."""
        return self.scale


@dataclass(frozen=True)
class Amounts(Numbers):
    """Counts and other numbers that are never negative. They are encoded in units of their mean."""

    centre: float = 1.0
    floor: float | None = 0.0
    # In those units: the size of the Poisson events that would give the observed share of zeros.
    event_size: float = 1.0

    def learned_from(self, y: np.ndarray) -> "Amounts":
        _check_not_negative(y)
        share_of_zeros = (np.count_nonzero(y == 0) + 0.5) / (len(y) + 1)
        return Amounts(
            centre=float(y.mean()) or 1.0,
            scale=Numbers.standardising(y).scale,
            event_size=float(-1 / np.log(share_of_zeros)),
        )

    def encode(self, packed: PackedTasks) -> PackedTasks:
        assert packed.numbers is not None
        _check_not_negative(packed.numbers)
        return super().encode(packed)

    def for_training(self, packed: PackedTasks) -> PackedTasks:
        return packed  # A cap would lose part of the total.

    @property
    def _zero(self) -> float:
        return 0.0

    @property
    def _unit(self) -> float:
        return self.centre


Target = Classes | Numbers


def _check_not_negative(y: np.ndarray) -> None:
    if (y < 0).any():
        raise ValueError(
            f"The targets are modelled as counts or amounts, but one is {np.nanmin(y):g}. Correct "
            "it, or model them as numbers."
        )


def _end_to_end(parts: Any, sizes: np.ndarray, unread: float, dtype: type) -> np.ndarray:
    """Lay out one run of entries for each size. A part fills its run's start, and is padded."""
    entries = np.full(sizes.sum(), unread, dtype)
    for part, start in zip(parts, np.cumsum(sizes) - sizes, strict=True):
        entries[start : start + len(part)] = part
    return entries


def _followed_by(labels: np.ndarray, others: list[Any]) -> np.ndarray:
    """Append labels, without turning numbers into text."""
    if not others:
        return labels
    joined = [*labels.tolist(), *others]
    is_mixed = len({isinstance(label, str) for label in joined}) > 1
    return np.array(joined, dtype=object if is_mixed else None)
