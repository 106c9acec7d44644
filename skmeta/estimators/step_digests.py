"""Telling whether fitted pipeline steps are still as they were.

Saved models hold these digests, so their value for the same steps may not change.
"""

from collections.abc import Collection, Iterator, Mapping, Set
from hashlib import blake2b
from inspect import isfunction, ismethod, signature
from itertools import islice
from typing import Any

import numpy as np
from scipy.sparse import issparse

from ..data.containers import to_numpy

_STOCK_PACKAGES = ("builtins", "numpy", "pandas", "scipy", "sklearn")
_CHANGE_NO_RESULT = {"batch_size", "copy", "device", "memory", "n_jobs", "verbose"}
_SAMPLE_SIZE = 256  # Of a large part, as each set of labels asks for a digest. A fit changes all.


def is_stock(value: Any) -> bool:
    """Return whether a step and all that it is made of run only scikit-learn's own code.

    Other code may have learned elsewhere, and may keep what it learned anywhere.
    """
    if isinstance(value, list | tuple):
        return all(map(is_stock, value))
    if ismethod(value) or not _is_of_stock_package(value):
        return False
    is_estimator = hasattr(value, "get_params") and not isinstance(value, type)
    return not is_estimator or is_stock([getattr(value, name) for name in _settings_of(value)])


def digest_of(steps: list[Any]) -> str:
    """Return a fingerprint of the steps' kinds, settings and learned values, also after a file."""
    return blake2b(_contents(steps).encode(), digest_size=8).hexdigest() if steps else ""


def _contents(value: Any) -> str:
    """Spell out plain data and estimators. Other objects, such as networks, give no text."""
    if isinstance(value, str | int | float | bytes | np.generic):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, list | tuple):
        return f"{len(value)}[{','.join(map(_contents, value[:: _stride(value)]))}]"
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    if hasattr(value, "get_params"):
        return f"{type(value).__name__}({','.join(_state_of(value))})"
    if issparse(value):
        return _contents([value.tocsr().data, value.tocsr().indices])
    if isinstance(value, Mapping):
        return _contents([len(value), *islice(value.items(), 0, None, _stride(value))])
    if isinstance(value, Set):
        return _contents(sorted(map(_contents, value)))
    if hasattr(value, "__array__"):
        array = to_numpy(value)
        if array.ndim == 0:
            return _contents(array.item())
        # Even steps could keep to one column of a matrix, and that may be constant.
        places = np.arange(min(array.size, _SAMPLE_SIZE)) * (2**31 - 1) % max(1, array.size)
        sample = array.flat[places]
        is_numeric = sample.dtype.kind in "biuf"
        return f"{array.shape}{sample.tobytes().hex() if is_numeric else _contents(list(sample))}"
    return ""


def _state_of(estimator: Any) -> Iterator[str]:
    """Yield what decides an estimator's results, and stays as it is while it predicts."""
    is_known = _is_of_stock_package(estimator)
    settings = _settings_of(estimator) if is_known else ()
    for name, part in sorted(vars(estimator).items()):
        if is_known:
            counts = name.endswith("_") or name in settings or isinstance(part, np.ndarray)
        else:  # Its dicts and lists may be caches.
            counts = name.endswith("_") and hasattr(part, "__array__")
        if (counts or hasattr(part, "get_params")) and (contents := _contents(part)):
            yield f"{name}={contents}"


def _is_of_stock_package(value: Any) -> bool:
    owner = value if isfunction(value) else type(value)
    return str(owner.__module__).partition(".")[0] in _STOCK_PACKAGES


def _settings_of(estimator: Any) -> Collection[str]:
    return signature(type(estimator)).parameters.keys() & vars(estimator).keys() - _CHANGE_NO_RESULT


def _stride(items: Collection[Any]) -> int:
    return 1 + len(items) // _SAMPLE_SIZE
