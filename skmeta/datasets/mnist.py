"""MNIST, by LeCun, Cortes and Burges, and the IDX format in which it is published."""

import gzip
import math
import os
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from sklearn.utils import Bunch

from .files import AnyPath, fetch_files

# The MD5 checksums that torchvision uses. Those of the test files match the real files.
_CHECKSUMS = {
    "train": {
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    },
    "test": {
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    },
}


def fetch_mnist(
    subset: str = "train",
    *,
    data_home: AnyPath | None = None,
    download_if_missing: bool = True,
    base_url: str = "https://ossci-datasets.s3.amazonaws.com/mnist",
) -> Bunch:
    """Load the MNIST digits, downloading them once.

    Parameters
    ----------
    subset : {"train", "test"}
        The 60,000 training images or the 10,000 test images.
    data_home : path-like, optional
        The files are kept in its folder ``mnist``. The default is the user's cache folder.
    download_if_missing : bool
        False raises an OSError instead of using the network.
    base_url : str
        Where the four original ``.gz`` files are served.

    Returns
    -------
    Bunch
        ``images``, uint8 of shape (n, 28, 28) with ink high, and ``target``, the digits.
    """
    if subset not in _CHECKSUMS:
        raise ValueError(f"subset must be 'train' or 'test'; got {subset!r}.")
    paths = fetch_files("mnist", _CHECKSUMS[subset], base_url, data_home, download_if_missing)
    images, labels = map(read_idx, paths)
    return Bunch(images=images, target=labels.astype(np.int64))


_MAX_IDX_BYTES = 2**31
_MAX_DIMENSIONS = 32
_CHUNK_BYTES = 2**20
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: str | os.PathLike[str]) -> np.ndarray:
    """Read an IDX file of at most 2 GiB.

    Parameters
    ----------
    path : path-like
        A plain or gzipped file. Its content decides which, since browsers unpack without renaming.

    Returns
    -------
    ndarray
        It has the shape and type that the file states, in native byte order.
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
    if math.prod(max(length, 1) for length in shape) * dtype.itemsize > _MAX_IDX_BYTES:
        raise ValueError(
            f"{path} states shape {shape}, which is over the limit of {_MAX_IDX_BYTES:,} bytes. If "
            "that shape is right, split the file; otherwise it is corrupt, so get it again."
        )
    # Memory follows the bytes that really arrive, not the header's claim.
    data = bytearray()
    while len(data) < size:
        chunk = stream.read(min(_CHUNK_BYTES, size - len(data)))
        if not chunk:
            break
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
    """Return the dtype and the shape that an IDX file states."""
    magic = stream.read(4)
    if len(magic) == 4:
        zeros, code, n_dimensions = struct.unpack(">HBB", magic)
        if zeros or code not in _IDX_DTYPES or not 1 <= n_dimensions <= _MAX_DIMENSIONS:
            raise ValueError(
                f"{path} is not an IDX file: it starts with {magic!r}. Pass a file such as "
                "t10k-images-idx3-ubyte.gz; a failed download may have saved a web page instead."
            )
        lengths = stream.read(4 * n_dimensions)
        if len(lengths) == 4 * n_dimensions:
            return np.dtype(_IDX_DTYPES[code]), struct.unpack(f">{n_dimensions}I", lengths)
    raise ValueError(f"{path} is cut off within its header. Get it again.")
