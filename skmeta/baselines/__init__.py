"""The methods that the papers compare with, on the same machinery and with the same API."""

from .mlap import MLAPClassifier
from .mr_maml import MRMAMLClassifier
from .simple import (
    FLIBatchClassifier,
    MAMLClassifier,
    PrototypicalClassifier,
    VariationalClassifier,
)

__all__ = [
    "FLIBatchClassifier",
    "MAMLClassifier",
    "MLAPClassifier",
    "MRMAMLClassifier",
    "PrototypicalClassifier",
    "VariationalClassifier",
]
