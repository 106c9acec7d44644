"""What a model of one task starts from: a fit on earlier tasks, or nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils import check_array
from torch import Tensor

from .._sharing import cached_property
from ..data.containers import count_rows, is_table
from ..data.row_format import MAX_ROW_SIZE, RowFormat, TextError, first_non_finite_row
from ..fitting.fitted import Fitted
from ..fitting.untrained import untrained_fit
from ..learners.predictor import Predictor
from ..networks.body import Weights
from ..tasks.packed import PackedTasks
from ..tasks.packing import refine_format
from ..tasks.targets import Numbers, Target
from ..tasks.task import Task
from ..tasks.transforming import RowStep, transform_rows
from .base import FitRecord
from .familiarity import map_features


class Source(ABC):
    """A Source reads the user's rows, and has the predictor that adapts to them."""

    @property
    @abstractmethod
    def fitted(self) -> Fitted:
        """What was learned before the task came."""

    @property
    def predictor(self) -> Predictor:
        """The fit's predictor."""
        return self.fitted.predictor

    def for_targets(self, y: np.ndarray) -> "Source":
        """Return the source from which to adapt to these targets."""
        return self

    def transform(self, X: Any) -> Any:
        """Pass the user's rows through whatever comes before the fit."""
        return X

    def read_rows(self, X: Any) -> Any:
        """Return the user's rows as the network takes them."""
        return self.fitted.read_rows(self.transform(X))

    def pack(self, rows: Any, y: np.ndarray) -> PackedTasks:
        """Pack rows that have passed `transform` as the support of one task."""
        return self.fitted.predictor.pack_support(self.fitted.blueprint.row_format, rows, y)

    def from_features(
        self, weights: Weights, function: Callable[[Tensor, np.ndarray], Tensor], rows: Any
    ) -> np.ndarray:
        """Apply a function to the rows' features under a task's weights, and to their positions."""
        return np.concatenate(list(map_features(self.predictor, weights, rows, function)))


@dataclass(frozen=True, eq=False)
class MetaTrained(Source):
    """A fit on earlier tasks, with its device and any steps in front of it."""

    record: FitRecord
    device: Any
    steps: list[RowStep]

    @property
    def fitted(self) -> Fitted:
        return self.record.fitted

    @property
    def predictor(self) -> Predictor:
        return self.fitted.predictor.on(self.device)

    def transform(self, X: Any) -> Any:
        frames = self.fitted.blueprint.frames
        X = transform_rows(self.steps, X)
        return X if frames is None else frames.encode(X)


@dataclass(frozen=True, eq=False)
class Untrained(Source):
    """No earlier tasks: only the format of the rows, and the scale of a numeric target."""

    row_format: RowFormat
    target: Target

    def __post_init__(self) -> None:
        if len(self.row_format.shape) != 1 or not 0 < self.row_format.shape[0] <= MAX_ROW_SIZE:
            raise ValueError(
                f"Rows have shape {self.row_format.shape}, and without an estimator they must be "
                "flat. Embed or flatten them."
            )

    @classmethod
    def of(cls, X: Any, target: Target) -> "Untrained":
        """Return the source that reads rows like these."""
        X = _checked(X)
        # Two tasks, as one alone could not be given offsets: it would be certified.
        tasks = [Task(X, np.zeros(count_rows(X), int))] * 2
        return cls(refine_format(RowFormat.of(X), tasks, centres=True), target)

    @property
    def fitted(self) -> Fitted:
        return self._fitted

    @cached_property
    def _fitted(self) -> Fitted:
        return untrained_fit(self.row_format, self.target)

    def transform(self, X: Any) -> Any:
        X, (width,) = _checked(X), self.row_format.shape
        if not is_table(X) and X.ndim == 2 and X.shape[1] != width:
            kind = "Regressor" if isinstance(self.target, Numbers) else "Classifier"
            raise ValueError(
                f"X has {X.shape[1]} features, but FewShot{kind} is expecting {width} features as "
                "input."
            )
        return X

    def for_targets(self, y: np.ndarray) -> "Untrained":
        is_numeric = isinstance(self.target, Numbers)
        return replace(self, target=Numbers.standardising(y)) if is_numeric else self


def _checked(X: Any) -> Any:
    """Return a table as it is and other rows as an array, or refuse them as scikit-learn would."""
    try:
        numbers = RowFormat.of(X).numbers(X)
    except TextError:
        raise ValueError(
            "X holds text. Turn it into numbers first: sentences with a sentence encoder or a "
            "TfidfVectorizer, and categories with a OneHotEncoder."
        ) from None
    except ValueError:
        numbers = X = check_array(X, accept_sparse="csr", allow_nd=True)
    if count_rows(X) == 0:
        raise ValueError("X has no rows. Pass at least one.")
    if (row := first_non_finite_row(numbers)) is not None:
        raise ValueError(f"Row {row} of X contains NaN or infinity. Drop it, or impute its gaps.")
    return X if is_table(X) or hasattr(X, "ndim") else np.asarray(X)
