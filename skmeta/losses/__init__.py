"""Losses to pass as ``loss=`` to ``certificate_``, `skmeta.certify` and their kin.

The others go by name. For classes: ``"error"``, ``"balanced_error"``, ``"brier"``, ``"1-recall"``,
``"1-precision"`` and ``"1-auc"``. For numbers: ``"absolute_error"`` and ``"squared_error"``.
"""

from .base import Custom
from .classes import Cost
from .numbers import AbsoluteError, SquaredError, Tolerance

__all__ = ["AbsoluteError", "Cost", "Custom", "SquaredError", "Tolerance"]
