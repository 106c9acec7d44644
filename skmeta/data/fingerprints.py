"""Keys and hashes by which rows, labels and ids are recognised, in any process and at any time.

Saved models hold these values, and (X, y) pairs are split by them, so no function here may change
its result.
"""

import pickle
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from hashlib import blake2b
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
from joblib.hashing import NumpyHasher
from scipy.sparse import issparse

_VALUES_PER_PASS = 2**18


def mix(values: np.ndarray) -> np.ndarray:
    """Scramble 64-bit integers with the SplitMix64 finaliser (Steele, Lea and Flood 2014)."""
    values = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def hash_rows(rows: Any) -> np.ndarray:
    """Return one uint64 for each row, the same whether it is sparse or dense, integer or float."""
    if issparse(rows):
        terms = _float_bits(rows.data) * (mix(rows.indices) | np.uint64(1))
        totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)])
        return mix(totals[rows.indptr[1:]] - totals[rows.indptr[:-1]])
    width = int(np.prod(rows.shape[1:]))
    weights = mix(np.arange(width)) | np.uint64(1)
    step = max(1, _VALUES_PER_PASS // width)
    sums = np.empty(len(rows), np.uint64)
    for start in range(0, len(rows), step):
        sums[start : start + step] = (
            _float_bits(rows[start : start + step]).reshape(-1, width) @ weights
        )
    return mix(sums)


def _float_bits(values: np.ndarray) -> np.ndarray:
    """Return the bits of each value as a float32."""
    # Adding zero turns -0.0 into 0.0. Round numbers have only high bits, so fold those down.
    bits = (values.astype(np.float32) + np.float32(0)).view(np.uint32)
    return (bits ^ (bits >> np.uint32(16))).astype(np.uint64)


@lru_cache(maxsize=2**14)
def hash_name(name: Any) -> int:
    """Return the hash of a label or group. Values that compare equal, as 1 and 1.0, share one."""
    return int.from_bytes(
        blake2b(repr(_as_python_value(name)).encode(), digest_size=8).digest(), "little"
    )


def hash_names(names: Iterable[Hashable]) -> np.ndarray:
    """Return the `hash_name` of each name, as a uint64 array."""
    return np.array([hash_name(name) for name in names], np.uint64)


def _as_python_value(name: Any) -> Any:
    """Turn numpy's scalars into Python's, and whole floats and booleans into integers."""
    if isinstance(name, tuple):
        return tuple(map(_as_python_value, name))
    name = name.item() if isinstance(name, np.generic) else name
    return int(name) if isinstance(name, bool | float) and float(name).is_integer() else name


def segment_sums(hashes: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the sum of each run of hashes, which is a fingerprint that ignores their order."""
    totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes)])
    return totals[starts + sizes] - totals[starts]


class _FixedProtocolHasher(NumpyHasher):
    """This is joblib's hasher, but it always pickles a dtype with protocol 4."""

    def save(self, value: Any) -> None:
        if isinstance(value, np.dtype):  # joblib takes the default protocol, which 3.14 raises.
            self._hash.update(b"_HASHED_DTYPE" + pickle.dumps(value, protocol=4))
        else:
            super().save(value)


def stable_digest(value: Any) -> str:
    """Return what ``joblib.hash`` gives up to Python 3.13, under any version of Python."""
    return _FixedProtocolHasher().hash(value)


_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,100})(\.0*)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:|$)")
_BLANKS = re.compile(r"[\s\u200b\ufeff]+")
# Spaces that mean nothing. One between digits tells "1 23" from "12 3", and stays.
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")


def canonical_id(name: Any) -> Hashable:
    """Return one key for all ids that differ only in letter case, spaces, type or unit of time.

    Text, numbers and times give a string, and a tuple of them a tuple of strings. Any other id is
    its own key.
    """
    if hasattr(name, "detach"):  # Tensors hash by identity.
        name = name.tolist()
    if isinstance(name, tuple):
        keys = tuple(map(canonical_id, name))
        return keys[0] if len(keys) == 1 else keys
    if isinstance(name, bytes):
        name = name.decode(errors="backslashreplace")
    if isinstance(name, str | UUID):
        return _text_key(str(name))
    if isinstance(name, date | np.datetime64):
        return _moment_key(name)
    if isinstance(name, timedelta | np.timedelta64):
        return _duration_key(name)
    if isinstance(name, int | np.integer | np.bool_):
        return str(int(name))
    if isinstance(name, float | np.floating | Decimal):
        return str(int(name)) if float(name).is_integer() else str(name).lower()
    return name


def exact_id(name: Any) -> Hashable:
    """Return one key for ids that differ only in outer spaces, type (7, 7.0, "7") or unit."""
    if isinstance(name, tuple):
        keys = tuple(map(exact_id, name))
        return keys[0] if len(keys) == 1 else keys
    if isinstance(name, bytes):
        name = name.decode(errors="backslashreplace")
    if not isinstance(name, str | pd.Period):
        return canonical_id(name)
    text = unicodedata.normalize("NFC", str(name)).strip("\u200b\ufeff").strip()
    if _ISO_DATE.match(text):
        return _text_key(text)
    number = _WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else text


def id_fingerprint(name: Any) -> int:
    """Return the hash that a model keeps of an id, to recognise it later in any spelling."""
    return hash_name(canonical_id(name))


def possible_fingerprints(name: Any) -> set[int]:
    """Return every hash under which a stored model may hold this id.

    Besides `id_fingerprint`, a model may hold the hash of the id as it was written, or as a number.
    """
    key = canonical_id(name)
    fingerprints = {hash_name(key), hash_name(name)}
    if isinstance(key, str) and _WHOLE_NUMBER.fullmatch(key):
        fingerprints.add(hash_name(int(key)))
    return fingerprints


def first_lookalikes(names: Iterable[Any], key: Callable[[Any], Any]) -> tuple[Any, Any] | None:
    """Return the first two names that differ although their ``key`` is the same, or None."""
    first_by_key: dict[Any, Any] = {}
    for name in names:
        first = first_by_key.setdefault(key(name), name)
        if first != name:
            return first, name
    return None


def _text_key(text: str) -> str:
    """Return the key of the number or date that a text spells, or else the tidied text."""
    text = _BLANKS.sub(" ", unicodedata.normalize("NFKC", text)).strip()
    number = _WHOLE_NUMBER.fullmatch(text)
    if number:
        return str(int(number[1]))
    if _ISO_DATE.match(text):
        with suppress(ValueError, OverflowError):
            return _moment_key(datetime.fromisoformat(text))
    return _IDLE_SPACE.sub("", text.casefold())


def _moment_key(moment: Any) -> str:
    """Return a date as ISO text in UTC. One without a zone is taken to be in UTC already."""
    if hasattr(moment, "to_datetime64"):  # Keeps the nanoseconds of pandas.
        moment = moment.to_datetime64()
    elif getattr(moment, "tzinfo", None):
        moment = moment.astimezone(UTC).replace(tzinfo=None)
    return str(np.datetime_as_string(np.datetime64(moment), unit="auto"))


def _duration_key(duration: Any) -> str:
    if hasattr(duration, "to_timedelta64"):
        duration = duration.to_timedelta64()
    duration = np.timedelta64(duration)
    if np.datetime_data(duration.dtype)[0] in ("Y", "M"):  # These have no length in seconds.
        return str(duration.astype("timedelta64[M]"))
    return f"{duration / np.timedelta64(1, 's')} seconds"


def looked_up(wanted: np.ndarray, keys: np.ndarray, values: np.ndarray, default: Any) -> np.ndarray:
    """Return the value of each wanted key, or the default for one that is not among the keys."""
    if len(keys) == 0:
        return np.broadcast_to(default, wanted.shape)
    order = np.argsort(keys)
    places = order[keys.searchsorted(wanted, sorter=order).clip(max=len(keys) - 1)]
    return np.where(keys[places] == wanted, values[places], default)
