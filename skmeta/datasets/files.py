"""Getting at a data set's files: downloading them, and reading them from a folder or archive.

Nothing is ever unpacked to disk.
"""

import gzip
import io
import os
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import IO, Any

AnyPath = str | os.PathLike[str]

_MAX_LINE = 2**22
_MAX_FILE_BYTES = 2**27
_MAX_ZIP_BYTES = 2**34
_MAX_TAR_BYTES = 2**31  # A tar.gz cannot be read out of order, so it is expanded in memory.
# Real images and text shrink far less than this. Small archives are harmless at any ratio.
_MAX_EXPANSION = 100
_HARMLESS_BYTES = 2**27
_ERRORS_OF_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)


@dataclass(frozen=True)
class File:
    """One file in a folder or an archive."""

    name: PurePosixPath  # Within the folder or archive.
    root: Path  # The folder or archive itself.
    size: int
    open: Callable[[], Any]

    def __str__(self) -> str:
        return str(self.root / self.name)

    def read(self) -> bytes:
        """Return the file's content, unless it is too large or cannot be unpacked."""
        if self.size > _MAX_FILE_BYTES:
            raise ValueError(
                f"{self} has {self.size:,} bytes; the limit is {_MAX_FILE_BYTES:,}. Shrink or "
                "remove it."
            )
        try:
            with self.open() as stream:
                return stream.read(self.size + 1)
        except (*_ERRORS_OF_DAMAGE, RuntimeError) as error:
            raise ValueError(
                f"{self} cannot be unpacked ({error}). Get the archive again, or unpack it "
                "yourself and pass the folder."
            ) from None


@contextmanager
def open_files(path: AnyPath) -> Iterator[list[File]]:
    """Give the visible files at any depth, in one order for an archive and its unpacked copy."""
    root = Path(path).expanduser()
    if not root.exists():
        raise FileNotFoundError(f"{root} does not exist. Pass a folder, a zip or a tar.gz.")
    if root.is_dir():
        names = sorted(_walk(root, PurePosixPath(), set()))
        yield [File(n, root, _size(root / n), partial(open, root / n, "rb")) for n in names]
        return
    try:
        archive = zipfile.ZipFile(root) if zipfile.is_zipfile(root) else _expanded_tar(root)
        members = _archive_members(archive, root)
    except (*_ERRORS_OF_DAMAGE, NotImplementedError, UnicodeDecodeError):
        raise ValueError(
            f"{root} is neither a folder nor a complete zip or tar.gz archive. Get it again, or "
            "unpack it and pass the folder."
        ) from None
    with archive:
        files = {}
        for stored_name, size, opener in members:
            # Windows may write backslashes.
            name = PurePosixPath(stored_name.replace("\\", "/").lstrip("/"))
            if not any(map(_is_clutter, name.parts)):
                files[name] = File(name, root, size, opener)
        yield [files[name] for name in sorted(files)]


def read_lines(stream: IO[bytes], name: object) -> Iterator[tuple[str, str]]:
    """Yield each line that is not blank, stripped, after its location for error messages."""
    label = str(name)
    with io.TextIOWrapper(stream, "utf-8-sig") as text:
        try:
            # Each read is bounded, so that one endless line cannot fill the memory.
            lines = iter(partial(text.readline, _MAX_LINE + 1), "")
            for number, line in enumerate(lines, start=1):
                if len(line) > _MAX_LINE or "\0" in line:
                    raise UnicodeError
                line = line.strip(" \t\n")  # Other Unicode spaces may be words.
                if line:
                    yield f"{label}, line {number}", line
        except UnicodeError:
            raise ValueError(
                f"{name} is not UTF-8 text in lines of up to {_MAX_LINE:,} characters. Save it as "
                "UTF-8; if it is an archive, unpack it."
            ) from None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0  # A broken link fails when it is read.


def _is_clutter(name: str) -> bool:
    """Return whether a name is that of a hidden file, a backup or a system's own folder."""
    return name.startswith((".", "~$")) or name.endswith("~") or name == "__MACOSX"


def _walk(folder: Path, prefix: PurePosixPath, ancestors: set[Path]) -> Iterator[PurePosixPath]:
    """Yield the names of the files under a folder, following links but never in a circle."""
    real = folder.resolve()
    if real in ancestors:  # A link that leads back up.
        return
    for entry in folder.iterdir():
        if _is_clutter(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(entry, prefix / entry.name, ancestors | {real})
        elif entry.is_file() or not entry.exists():
            yield prefix / entry.name


def _expanded_tar(path: Path) -> tarfile.TarFile:
    # Measuring first keeps memory flat for an archive that is refused, and checks its sum.
    with gzip.open(path) as stream:
        while stream.read(2**20):
            _check_expansion(path, stream.tell(), _MAX_TAR_BYTES)
    return tarfile.TarFile(fileobj=io.BytesIO(gzip.decompress(path.read_bytes())))


def _archive_members(
    archive: zipfile.ZipFile | tarfile.TarFile, path: Path
) -> list[tuple[str, int, Any]]:
    """Return each file's name, its size, and a function that opens it."""
    if isinstance(archive, tarfile.TarFile):
        entries = [entry for entry in archive if not entry.isdir()]
        return [
            (entry.name, entry.size, partial(_open_in_tar, archive, entry)) for entry in entries
        ]
    infos = [info for info in archive.infolist() if not info.filename.endswith(("/", "\\"))]
    _check_expansion(path, sum(info.file_size for info in infos), _MAX_ZIP_BYTES)
    return [(info.filename, info.file_size, partial(_open_in_zip, archive, info)) for info in infos]


def _open_in_tar(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> Any:
    # Links and sparse files could make a small archive give any number of bytes.
    if not entry.isfile() or entry.issparse():
        raise tarfile.TarError(f"{entry.name} is a link or another special file")
    return archive.extractfile(entry)


def _open_in_zip(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Any:
    # With other methods, zipfile expands a chunk in full before it looks at the stated size.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile("it is not compressed by deflate")
    return archive.open(info)


def _check_expansion(path: Path, size: int, most: int) -> None:
    """Refuse an archive that expands to more than ``most`` bytes, or suspiciously far."""
    limit = min(most, max(_HARMLESS_BYTES, _MAX_EXPANSION * path.stat().st_size))
    if size > limit:
        raise ValueError(
            f"{path} expands to at least {size:,} bytes; the limit for an archive of its kind and "
            f"size is {limit:,}. If you trust it, unpack it and pass the folder."
        )


def fetch_files(
    dataset: str,
    checksums: Mapping[str, str],
    base_url: str,
    data_home: AnyPath | None,
    download_if_missing: bool,
) -> list[Path]:
    """Return the paths of the named files, after downloading any that lack their MD5 checksum."""
    pooch = require("pooch", "pooch")
    folder = Path(pooch.os_cache("skmeta") if data_home is None else data_home).expanduser()
    folder = folder.absolute() / dataset
    urls = {}  # Those that are still to be downloaded.
    for name, md5 in checksums.items():
        path = folder / name
        if not (path.is_file() and pooch.file_hash(str(path), "md5") == md5):
            urls[name] = f"{base_url.rstrip('/')}/{name}"
    for name in list(urls):
        state = "has the wrong checksum" if (folder / name).exists() else "is missing"
        remedy = f"Save {' and '.join(urls.values())} unchanged in {folder}, and try again."
        if not download_if_missing:
            raise OSError(f"{folder / name} {state}, and download_if_missing is False. {remedy}")
        try:
            checksum = f"md5:{checksums[name]}"
            pooch.retrieve(urls.pop(name), checksum, name, folder, progressbar=sys.stderr.isatty())
        except (OSError, ValueError) as error:  # pooch reports a wrong checksum as a ValueError.
            raise OSError(
                f"{folder / name} {state}, and could not be downloaded. {remedy} Or pass a mirror "
                f"as base_url. The cause: {error}"
            ) from error
    return [folder / name for name in checksums]


def require(module: str, package: str) -> ModuleType:
    """Import a module that only the loaders need, or say how to install its package."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This loader needs {package}. In the skmeta folder, run: pip install ".[datasets]"'
        ) from error
