"""Fingerprints of rows, labels and groups that are the same in every process.

Saved models hold such fingerprints, and pairs are split by them, so these functions must not
change.
"""

from collections.abc import Hashable, Iterable
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import numpy as np
from scipy.sparse import issparse

_VALUES_PER_PASS = 2**18


def mix(values: np.ndarray) -> np.ndarray:
    """Scramble 64-bit integers with the SplitMix64 finaliser (Steele, Lea and Flood 2014)."""
    values = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def hash_rows(rows: Any) -> np.ndarray:
    """One number per row, the same whether it is sparse or dense, integer or float."""
    if issparse(rows):
        terms = _bits(rows.data) * (mix(rows.indices) | np.uint64(1))
        totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)])
        return mix(totals[rows.indptr[1:]] - totals[rows.indptr[:-1]])
    width = int(np.prod(rows.shape[1:]))
    weights, step = mix(np.arange(width)) | np.uint64(1), max(1, _VALUES_PER_PASS // width)
    sums = np.empty(len(rows), np.uint64)
    for start in range(0, len(rows), step):
        sums[start : start + step] = _bits(rows[start : start + step]).reshape(-1, width) @ weights
    return mix(sums)


def _bits(values: np.ndarray) -> np.ndarray:
    # Adding zero turns -0.0 into 0.0. Round numbers have only high bits, so fold those down.
    bits = (values.astype(np.float32) + np.float32(0)).view(np.uint32)
    return (bits ^ (bits >> np.uint32(16))).astype(np.uint64)


@lru_cache(maxsize=2**14)
def hash_name(name: Any) -> int:
    """A label's or group's fingerprint. Values that compare equal, as 1 and 1.0 do, share one."""
    return int.from_bytes(blake2b(repr(_plain(name)).encode(), digest_size=8).digest(), "little")


def hash_names(names: Iterable[Hashable]) -> np.ndarray:
    return np.array([hash_name(name) for name in names], np.uint64)


def _plain(name: Any) -> Any:
    if isinstance(name, tuple):
        return tuple(map(_plain, name))
    name = name.item() if isinstance(name, np.generic) else name
    return int(name) if isinstance(name, bool | float) and float(name).is_integer() else name


def segment_sums(hashes: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A fingerprint of each run of hashes that ignores their order."""
    totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes)])
    return totals[starts + sizes] - totals[starts]
