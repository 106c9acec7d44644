"""What is predicted: how ``y`` is read, learned, encoded and decoded."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.labels import number_labels, read_labels, read_numbers, warn_of_spellings
from .packed import PackedTasks
from .predictions import ClassPredictions, NumberPredictions

MAX_SHARED_CLASSES = 10_000
_FARTHEST_TRAINED = 20  # Of a number from the centre, in deviations.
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

    def for_training(self, packed: PackedTasks) -> PackedTasks:
        return packed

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
    floor: float | None = None  # No answer is below it.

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
        learned = replace(Numbers.standardising(y), floor=self.floor)
        far = y[np.abs(y - learned.centre) > _FARTHEST_TRAINED * learned.scale]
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
        return replace(packed, numbers=(packed.numbers - self._zero) / self._unit)

    def for_training(self, packed: PackedTasks) -> PackedTasks:
        """With the most extreme numbers capped, since one of them could outweigh all other rows."""
        assert packed.numbers is not None
        return replace(packed, numbers=packed.numbers.clip(-_FARTHEST_TRAINED, _FARTHEST_TRAINED))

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
        answers = self._zero + self._unit * values[:, 0]
        return NumberPredictions(
            sizes,
            answers=answers if self.floor is None else np.maximum(answers, self.floor),
            truth=self._zero + self._unit * truth,
            deviations=None if variance is None else self._unit * np.sqrt(variance[:, 0]),
        )

    @property
    def _zero(self) -> float:
        return self.centre

    @property
    def _unit(self) -> float:
        return self.scale


@dataclass(frozen=True)
class Amounts(Numbers):
    """Counts and other numbers that are never negative. They are encoded in units of their mean."""

    centre: float = 1.0
    floor: float | None = 0.0
    event_size: float = 1.0  # In those units, if Poisson events gave this share of zeros.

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
TARGETS: dict[str, type[Target]] = {"classes": Classes, "numbers": Numbers, "amounts": Amounts}


def _check_not_negative(y: np.ndarray) -> None:
    if (y < 0).any():
        raise ValueError(
            f"The targets are modelled as counts or amounts, but one is {np.nanmin(y):g}. Correct "
            "it, or model them as numbers."
        )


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
