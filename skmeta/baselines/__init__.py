"""The methods that the papers compare with, on the same machinery and with the same API."""

from ._fli import FLIBatchClassifier
from ._maml import MAMLClassifier
from ._mlap import MLAPClassifier
from ._mr_maml import MRMAMLClassifier
from ._prototypical import PrototypicalClassifier
from ._variational import VariationalClassifier

__all__ = [
    "FLIBatchClassifier",
    "MAMLClassifier",
    "MLAPClassifier",
    "MRMAMLClassifier",
    "PrototypicalClassifier",
    "VariationalClassifier",
]
