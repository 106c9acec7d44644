"""Which loss a model's certificate is about, and what is measured beside it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..losses import AbsoluteError, ErrorRate, Loss
from ..tasks.predictions import NumberPredictions
from ..tasks.targets import Numbers, Target


@dataclass(frozen=True)
class DefaultLoss:
    """A loss, and for numbers two more that put its value in context."""

    target: Target
    cap: float | None = None  # Of a regressor's errors.

    def losses(self) -> list[Loss]:
        if not isinstance(self.target, Numbers):
            return [ErrorRate()]
        assert self.cap is not None
        return [
            AbsoluteError(self.cap),
            _IsCapped(self.cap),
            _ErrorOfConstant(self.cap, self.target.centre),
        ]

    def evidence_fields(self, measured: np.ndarray) -> dict[str, Any]:
        """Arguments of `Evidence`, from values of shape (passes, `losses`, tasks)."""
        if self.cap is None:
            return {"losses": measured[:, 0]}
        return {
            "losses": measured[:, 0] / self.cap,
            "loss": AbsoluteError.name,
            "cap": self.cap,
            "capped_share": float(measured[:, 1].mean()),
            "chance": float(measured[:, 2].mean()) / self.cap,
        }


@dataclass(frozen=True)
class _IsCapped(Loss):
    cap: float
    name = "share of capped errors"

    def _of_rows(self, predictions: NumberPredictions) -> np.ndarray:
        return np.abs(predictions.answers - predictions.truth) > self.cap


@dataclass(frozen=True)
class _ErrorOfConstant(AbsoluteError):
    constant: float

    def _of_rows(self, predictions: NumberPredictions) -> np.ndarray:
        answers = np.full_like(predictions.answers, self.constant)
        return super()._of_rows(replace(predictions, answers=answers))
