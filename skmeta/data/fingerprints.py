"""Fingerprints of rows, labels and groups that are the same in every process.

Saved models hold such fingerprints, and pairs are split by them, so these functions must not
change.
"""

import pickle
import re
import unicodedata
from collections.abc import Hashable, Iterable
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


class _Hasher(NumpyHasher):
    def save(self, value: Any) -> None:
        if isinstance(value, np.dtype):  # joblib takes the default protocol, which 3.14 raises.
            self._hash.update(b"_HASHED_DTYPE" + pickle.dumps(value, protocol=4))
        else:
            super().save(value)


def stable_digest(value: Any) -> str:
    """What ``joblib.hash`` gives up to Python 3.13, which released models hold."""
    return _Hasher().hash(value)


_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,100})(\.0*)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:|$)")
_BLANKS = re.compile(r"[\s\u200b\ufeff]+")
# Between digits a space tells "1 23" from "12 3".
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")


def canonical_id(name: Any) -> Hashable:
    """The same key for ids that differ only in letter case, spaces, type, or unit of time.

    Text, numbers and times give a string, and a tuple of them a tuple of strings. Any other id is
    its own key. Saved models hold these keys, so they must not change.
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
    """The same key for ids that differ only in outer spaces, in type (7, 7.0, "7") or in unit."""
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
    """What a model keeps of an id, to know it again."""
    return hash_name(canonical_id(name))


def possible_fingerprints(name: Any) -> set[int]:
    """`id_fingerprint`, and those that the first release kept: of the id as it was written."""
    key = canonical_id(name)
    found = {hash_name(key), hash_name(name)}
    if isinstance(key, str) and _WHOLE_NUMBER.fullmatch(key):
        found.add(hash_name(int(key)))
    return found


def _text_key(text: str) -> str:
    text = _BLANKS.sub(" ", unicodedata.normalize("NFKC", text)).strip()
    if number := _WHOLE_NUMBER.fullmatch(text):
        return str(int(number[1]))
    if _ISO_DATE.match(text):
        with suppress(ValueError, OverflowError):
            return _moment_key(datetime.fromisoformat(text))
    return _IDLE_SPACE.sub("", text.casefold())


def _moment_key(moment: Any) -> str:
    """A moment without a zone is taken to be in UTC, as numpy does."""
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
