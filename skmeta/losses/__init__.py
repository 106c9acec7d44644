"""Losses to pass as ``loss=`` to ``certificate_``, `skmeta.certify` and their kin.

The others go by name. For classes: ``"error"``, ``"balanced_error"``, ``"brier"``, ``"1-recall"``,
``"1-precision"`` and ``"1-auc"``. For numbers: ``"absolute_error"`` and ``"squared_error"``.
"""

from ._base import Loss as Loss
from ._classes import Cost
from ._classes import ErrorRate as ErrorRate
from ._custom import Custom
from ._numbers import AbsoluteError, SquaredError, Tolerance

__all__ = ["AbsoluteError", "Cost", "Custom", "SquaredError", "Tolerance"]
