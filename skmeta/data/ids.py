"""Keys for ids: an exact one, and one for all the ways in which an id may be written."""

import re
import unicodedata
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from .hashing import hash_name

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


def ambiguous_ids(first: Any, second: Any) -> ValueError:
    return ValueError(
        f"The ids {first!r} and {second!r} differ only in letter case, spaces or leading zeros. If "
        "they are one id, spell it one way. If they are two, pass exact_ids=True."
    )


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
