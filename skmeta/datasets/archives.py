"""The members of a zip or tar.gz archive, within limits on how far it may expand."""

import gzip
import io
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

_MAX_ARCHIVE_BYTES = 2**34
_MAX_TAR_BYTES = 2**31  # A tar.gz cannot be read out of order, so it is expanded in memory.
# Real images and text shrink far less than this. Small archives are harmless at any ratio.
_MAX_EXPANSION = 100
_HARMLESS_BYTES = 2**27
_GZIP_MARK = b"\x1f\x8b"


class Member(NamedTuple):
    name: str
    size: int
    read: Callable[[], bytes]  # Raises `UnreadableMember`.


class UnreadableMember(Exception):
    """Its message goes on from the member's name."""


@contextmanager
def open_archive(path: Path) -> Iterator[list[Member]]:
    """The members that are not folders."""
    with path.open("rb") as stream:
        is_gzip = stream.read(2) == _GZIP_MARK
    if is_gzip:
        yield _tar_members(path)
        return
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        raise _not_an_archive(path) from None
    with archive:
        infos = archive.infolist()
        _check_expansion(path, sum(info.file_size for info in infos), _MAX_ARCHIVE_BYTES)
        yield [
            Member(info.filename, info.file_size, partial(_read_from_zip, archive, info))
            for info in infos
            if not info.filename.endswith(("/", "\\"))
        ]


def _not_an_archive(path: Path) -> ValueError:
    return ValueError(
        f"{path} is neither a folder nor a complete zip or tar.gz archive. Get it again, or "
        "unpack it and pass the folder."
    )


def _check_expansion(path: Path, size: int, most: int) -> None:
    limit = min(most, max(_HARMLESS_BYTES, _MAX_EXPANSION * path.stat().st_size))
    if size > limit:
        raise ValueError(
            f"{path} expands to at least {size:,} bytes; the limit for an archive of its kind and "
            f"size is {limit:,}. If you trust it, unpack it and pass the folder."
        )


def _read_from_zip(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    # With other methods, zipfile expands a chunk in full before it looks at the stated size.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnreadableMember("is not compressed by deflate. Unpack it and pass the folder.")
    try:
        with archive.open(info) as stream:
            return stream.read(info.file_size + 1)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise UnreadableMember(
            f"cannot be unpacked ({error}). Get the archive again, or unpack it yourself and pass "
            "the folder."
        ) from None


def _tar_members(path: Path) -> list[Member]:
    try:
        # Measuring first keeps memory flat for an archive that is refused, and checks its sum.
        with gzip.open(path) as stream:
            while stream.read(2**20):
                _check_expansion(path, stream.tell(), _MAX_TAR_BYTES)
            size = stream.tell()
            stream.seek(0)
            content = stream.read(size)
        archive = tarfile.TarFile(fileobj=io.BytesIO(content))
        infos = [info for info in archive if not info.isdir()]
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError):
        raise _not_an_archive(path) from None
    return [Member(info.name, info.size, partial(_read_from_tar, archive, info)) for info in infos]


def _read_from_tar(archive: tarfile.TarFile, info: tarfile.TarInfo) -> bytes:
    # Links and sparse files could make a small archive give any number of bytes.
    stream = archive.extractfile(info) if info.isfile() and not info.issparse() else None
    if stream is None:
        raise UnreadableMember(
            "is a link or another special file. Unpack the archive and pass the folder."
        )
    return stream.read()
