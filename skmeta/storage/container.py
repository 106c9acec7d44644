"""A model's file, which is safetensors with a JSON document and a checksum in its metadata."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from .._files import write_whole
from .._version import __version__
from .tags import FORMAT

_MAX_HEADER_BYTES = 2**26  # A safetensors file gives its header's length in its first 8 bytes.


def write(path: Path, document: dict[str, Any]) -> None:
    """Write nested dicts, lists and arrays. The file appears whole, or not at all."""
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps(_encode(document, arrays), allow_nan=False)
    metadata = {
        "skmeta_format": str(FORMAT),
        "skmeta_version": __version__,
        "document": text,
        "sha256": _checksum(text, arrays),
    }
    content = safetensors.numpy.save(arrays, metadata)
    if int.from_bytes(content[:8], "little") > _MAX_HEADER_BYTES:
        raise ValueError("The model's labels and history exceed 64 MiB. Save it with joblib.")
    write_whole(path, content)


def read(path: Path, max_bytes: int) -> dict[str, Any]:
    """Return a file's document, after checking its size, its format and its checksum."""
    size = path.stat().st_size
    if size > max_bytes:
        raise ValueError(
            f"{path} has {size:,} bytes, more than max_bytes={max_bytes:,}. If you trust it, "
            "raise max_bytes."
        )
    if not path.is_file():
        raise ValueError(f"{path} is not a file. Pass the path that was given to skmeta.save.")
    with path.open("rb") as file:
        if int.from_bytes(file.read(8), "little") > min(size, _MAX_HEADER_BYTES):
            raise damaged(path, "its header is missing or too large")
    try:
        with safe_open(path, framework="np") as opened:
            metadata = opened.metadata() or {}
            _check_format(path, metadata)
            arrays = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError) as error:
        raise damaged(path, str(error)) from None
    text = metadata.get("document", "")
    if metadata.get("sha256") != _checksum(text, arrays):
        raise damaged(path, "its checksum does not match")
    try:
        return _decode(json.loads(text), arrays)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(path, f"its document cannot be read: {error!r}") from None


def can_hold(value: Any) -> bool:
    """Return whether a value is plain data that a file can hold."""
    try:
        json.dumps(_encode(value, {}))
    except TypeError:
        return False
    return True


def damaged(path: Path, reason: str) -> ValueError:
    """Return the error for a file that cannot be read."""
    return ValueError(
        f"{path} is cut off, corrupt, or not from skmeta.save ({reason}). Copy or save it again; "
        "open a pickle with joblib.load."
    )


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    version = metadata.get("skmeta_format", "")
    is_short_number = version.isascii() and version.isdigit() and len(version) < 9
    if not is_short_number or int(version) == 0:
        raise damaged(path, "it has no format version")
    if int(version) > FORMAT:
        raise ValueError(
            f"{path} has format {version}, from a newer skmeta; this version reads up to format "
            f"{FORMAT}. Upgrade skmeta."
        )


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}:{array.dtype.name}:{list(array.shape)}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Return JSON, in which a "$" key stands for what JSON lacks. Arrays go into ``arrays``."""
    if isinstance(value, np.ndarray):
        return _encode_array(value, arrays)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict) and all(map(_is_plain_key, value)):
        return {key: _encode(item, arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_encode(item, arrays) for item in value]
        return {"$tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"A {type(value).__name__} cannot be saved.")


def _encode_array(array: np.ndarray, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    if array.dtype.kind == "U":
        return {"$strings": array.tolist()}
    if array.dtype.kind == "O":
        return {"$objects": array.tolist()}
    if array.dtype.kind == "c":
        return {"$complex": _encode_array(np.stack([array.real, array.imag], axis=-1), arrays)}
    name = str(len(arrays))
    arrays[name] = np.array(array, order="C")
    return {"$array": name}


def _is_plain_key(key: Any) -> bool:
    return isinstance(key, str) and not key.startswith("$")


def _decode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Undo `_encode`."""
    match value:
        case {"$array": name}:
            return arrays[name]
        case {"$complex": {"$array": name}}:
            pairs = arrays[name]  # The last axis holds the real and the imaginary part.
            return pairs.view(np.result_type(pairs, np.complex64))[..., 0]
        case {"$strings": items}:
            # numpy pads each string to the longest, so a small file could fill the memory.
            if len(items) * max(map(len, items), default=0) > _MAX_HEADER_BYTES:
                raise ValueError("labels are too long")
            return np.array(items, dtype=str)
        case {"$objects": items}:
            return np.array(items, dtype=object)
        case {"$tuple": items}:
            return tuple(_decode(items, arrays))
        case {"$float": text}:
            return float(text)
        case dict():
            return {key: _decode(item, arrays) for key, item in value.items()}
        case list():
            return [_decode(item, arrays) for item in value]
    return value
