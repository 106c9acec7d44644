"""What is predicted, classes or numbers: how ``y`` is read, learned, encoded and decoded."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.labels import number_labels, read_labels, read_numbers, warn_of_spellings
from .packed import PackedTasks
from .predictions import ClassPredictions, NumberPredictions

MAX_SHARED_CLASSES = 10_000
FARTHEST_TRAINED = 20  # Of a number from the centre, in deviations.
_ONE_LABEL = np.zeros(1, np.int64)


@dataclass(frozen=True, eq=False)
class Classes:
    labels: np.ndarray | None = None  # Those of a shared head; None if labels are per task.
    weights: np.ndarray | None = None  # Of those labels. Probabilities are multiplied by them.

    @property
    def n_outputs(self) -> int | None:
        return None if self.labels is None else len(self.labels)

    def read(self, y: Any, n_rows: int, name: str = "y") -> np.ndarray:
        return read_labels(y, n_rows, name)

    def learned_from(self, y: np.ndarray) -> "Classes":
        """A shared head for these labels."""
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
        """The fields of `PackedTasks` that hold these targets."""
        labels, n_classes, codes = zip(*map(number_labels, ys, n_support), strict=True)
        return {
            "labels": list(labels),
            "n_classes": np.array(n_classes),
            "codes": _end_to_end(codes, sizes, -1, np.int32),
        }

    def encode(self, packed: PackedTasks) -> PackedTasks:
        """Number each task's labels as the head's outputs. Those that it lacks come after."""
        if self.labels is None:
            return packed
        outputs = {name: place for place, name in enumerate(self.labels.tolist())}
        places: list[int] = []
        labels = []
        for own in packed.labels:
            names = own.tolist()
            unknown = [name for name in names if name not in outputs]
            spare = {name: place for place, name in enumerate(unknown, start=len(outputs))}
            places += [spare[name] if name in spare else outputs[name] for name in names]
            labels.append(_followed_by(self.labels, unknown))
        places.append(-1)  # A last task without labels points here.
        codes = np.array(places, np.int32)[packed.label_slots()]
        codes[packed.codes < 0] = -1
        n_classes = np.full(len(packed), len(outputs))
        return replace(packed, codes=codes, labels=labels, n_classes=n_classes)

    def decode(
        self, packed: PackedTasks, values: np.ndarray, variance: np.ndarray | None
    ) -> ClassPredictions:
        """The predictions for an encoded pack, from the probabilities of its queries."""
        truth = packed.codes[packed.query_entries()]
        return ClassPredictions(
            packed.n_query, self.weighted(values), truth, packed.labels, self.labels
        )

    def weighted(self, probabilities: np.ndarray) -> np.ndarray:
        if self.weights is None:
            return probabilities
        weighted = (probabilities + 1e-300) * self.weights
        return weighted / weighted.sum(1, keepdims=True)


@dataclass(frozen=True)
class Numbers:
    centre: float = 0.0
    scale: float = 1.0

    @property
    def n_outputs(self) -> int:
        return 1

    def read(self, y: Any, n_rows: int, name: str = "y") -> np.ndarray:
        return read_numbers(y, n_rows, name)

    @classmethod
    def standardising(cls, y: np.ndarray) -> "Numbers":
        """For these values, of which the most extreme have no say."""
        tamed = np.clip(y, *np.quantile(y, [0.01, 0.99]))
        centre = float(tamed.mean())
        rounding = 1e-12 * abs(centre)
        spreads = (float(tamed.std()), float(y.std()))
        return cls(centre, next((s for s in spreads if s > rounding), 1.0))

    def learned_from(self, y: np.ndarray) -> "Numbers":
        learned = Numbers.standardising(y)
        far = y[np.abs(y - learned.centre) > FARTHEST_TRAINED * learned.scale]
        if len(far):
            warnings.warn(
                f"Some targets, such as {far[0]:g}, lie far from the others, which are about "
                f"{learned.centre:.3g} ± {learned.scale:.3g}. Training caps them, but a task with "
                "one among its labelled rows will be predicted badly. If they stand for gaps, drop "
                "them; if they are real, try the target's logarithm.",
                stacklevel=2,
            )
        return learned

    def pack(
        self, ys: list[np.ndarray], n_support: np.ndarray, sizes: np.ndarray
    ) -> dict[str, Any]:
        """The fields of `PackedTasks` that hold these targets."""
        numbers = _end_to_end(ys, sizes, np.nan, np.float64)
        return {
            "labels": [_ONE_LABEL] * len(ys),
            "n_classes": np.ones(len(ys), np.int64),
            "codes": -np.isnan(numbers).astype(np.int32),
            "numbers": numbers,
        }

    def encode(self, packed: PackedTasks) -> PackedTasks:
        assert packed.numbers is not None
        return replace(packed, numbers=(packed.numbers - self.centre) / self.scale)

    def decode(
        self, packed: PackedTasks, values: np.ndarray, variance: np.ndarray | None
    ) -> NumberPredictions:
        """The predictions for an encoded pack, from the standardised means of its queries."""
        assert packed.numbers is not None
        return self.in_units(
            packed.n_query, values, variance, packed.numbers[packed.query_entries()]
        )

    def in_units(
        self, sizes: np.ndarray, values: np.ndarray, variance: np.ndarray | None, truth: np.ndarray
    ) -> NumberPredictions:
        return NumberPredictions(
            sizes,
            answers=self.centre + self.scale * values[:, 0],
            truth=self.centre + self.scale * truth,
            deviations=None if variance is None else self.scale * np.sqrt(variance[:, 0]),
        )


Target = Classes | Numbers


def _end_to_end(parts: Any, sizes: np.ndarray, unread: float, dtype: type) -> np.ndarray:
    """Each part fills the start of a run of entries."""
    entries = np.full(sizes.sum(), unread, dtype)
    for part, start in zip(parts, np.cumsum(sizes) - sizes, strict=True):
        entries[start : start + len(part)] = part
    return entries


def _followed_by(labels: np.ndarray, others: list[Any]) -> np.ndarray:
    if not others:
        return labels
    joined = [*labels.tolist(), *others]
    is_mixed = len({isinstance(name, str) for name in joined}) > 1
    return np.array(joined, dtype=object if is_mixed else None)
