"""The IDX format, in which MNIST and its relatives are published."""

import gzip
import math
import os
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np

_MAX_BYTES = 2**31
_MAX_DIMENSIONS = 32
_CHUNK = 2**20
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: str | os.PathLike[str]) -> np.ndarray:
    """Read an IDX file of at most 2 GiB.

    Parameters
    ----------
    path : path-like
        A plain or gzipped file. Its content decides which, since browsers unpack without renaming.

    Returns
    -------
    ndarray
        Of the shape and type that the file states, in native byte order.
    """
    path = Path(path).expanduser()
    with path.open("rb") as file:
        if file.peek(2)[:2] != b"\x1f\x8b":
            return _read_array(file, path)
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _read_array(unpacked, path)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is cut off or corrupt ({error}). Get it again.") from None


def _read_array(stream: BufferedIOBase, path: Path) -> np.ndarray:
    dtype, shape = _read_header(stream, path)
    size = math.prod(shape) * dtype.itemsize
    if math.prod(max(length, 1) for length in shape) * dtype.itemsize > _MAX_BYTES:
        raise ValueError(
            f"{path} states shape {shape}, which is over the limit of {_MAX_BYTES:,} bytes. If "
            "that shape is right, split the file; otherwise it is corrupt, so get it again."
        )
    # Memory follows the bytes that really arrive, not the header's claim.
    data = bytearray()
    while len(data) < size and (chunk := stream.read(min(_CHUNK, size - len(data)))):
        data += chunk
    if len(data) < size:
        raise ValueError(
            f"{path} is cut off: shape {shape} needs {size:,} bytes, but {len(data):,} follow the "
            "header. Get it again."
        )
    if stream.read(1):  # Reading to the end also makes gzip verify its checksum.
        raise ValueError(f"{path} holds more data than its shape {shape} allows. Get it again.")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read_header(stream: BufferedIOBase, path: Path) -> tuple[np.dtype, tuple[int, ...]]:
    magic = stream.read(4)
    if len(magic) == 4:
        zeros, code, n_dimensions = struct.unpack(">HBB", magic)
        if zeros or code not in _TYPES or not 1 <= n_dimensions <= _MAX_DIMENSIONS:
            raise ValueError(
                f"{path} is not an IDX file: it starts with {magic!r}. Pass a file such as "
                "t10k-images-idx3-ubyte.gz; a failed download may have saved a web page instead."
            )
        lengths = stream.read(4 * n_dimensions)
        if len(lengths) == 4 * n_dimensions:
            return np.dtype(_TYPES[code]), struct.unpack(f">{n_dimensions}I", lengths)
    raise ValueError(f"{path} is cut off within its header. Get it again.")
