"""Digests that are stored, and so must be the same under every version of Python."""

import pickle
from typing import Any

import numpy as np
from joblib.hashing import NumpyHasher


class _Hasher(NumpyHasher):
    def save(self, value: Any) -> None:
        if isinstance(value, np.dtype):  # joblib takes the default protocol, which 3.14 raises.
            self._hash.update(b"_HASHED_DTYPE" + pickle.dumps(value, protocol=4))
        else:
            super().save(value)


def stable_digest(value: Any) -> str:
    """What ``joblib.hash`` gives up to Python 3.13, which released models hold."""
    return _Hasher().hash(value)
