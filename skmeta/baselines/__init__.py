"""The methods that the papers compare with, on the same machinery and with the same API."""

from .fli import FLIBatchClassifier
from .maml import MAMLClassifier
from .mlap import MLAPClassifier
from .mr_maml import MRMAMLClassifier
from .prototypical import PrototypicalClassifier
from .variational import VariationalClassifier

__all__ = [
    "FLIBatchClassifier",
    "MAMLClassifier",
    "MLAPClassifier",
    "MRMAMLClassifier",
    "PrototypicalClassifier",
    "VariationalClassifier",
]
