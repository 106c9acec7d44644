"""One view of the files in a folder or a zip archive. Nothing is ever unpacked to disk."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

AnyPath = str | os.PathLike[str]

_MAX_FILE_BYTES = 2**27
_MAX_ARCHIVE_BYTES = 2**34
# Real images and text shrink far less than this. Small archives are harmless at any ratio.
_MAX_EXPANSION, _HARMLESS_BYTES = 100, 2**27


@dataclass(frozen=True)
class File:
    name: PurePosixPath  # Within the folder or archive.
    root: Path
    member: tuple[zipfile.ZipFile, zipfile.ZipInfo] | None = None

    def __str__(self) -> str:
        return str(self.root / self.name)

    def read(self) -> bytes:
        path = self.root / self.name
        size = self.member[1].file_size if self.member else path.stat().st_size
        if size > _MAX_FILE_BYTES:
            raise ValueError(
                f"{self} has {size:,} bytes; the limit is {_MAX_FILE_BYTES:,}. Shrink or remove it."
            )
        return self._unpack(*self.member) if self.member else path.read_bytes()

    def _unpack(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
        # With other methods, zipfile expands a chunk in full before it looks at the stated size.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{self} is not compressed by deflate. Unpack it and pass the folder.")
        try:
            with archive.open(info) as stream:
                return stream.read(info.file_size + 1)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            raise ValueError(
                f"{self} cannot be unpacked ({error}). Get the archive again, or unpack it "
                "yourself and pass the folder."
            ) from None


@contextmanager
def open_files(path: AnyPath) -> Iterator[list[File]]:
    """The visible files at any depth, in the same order for an archive and its unpacked copy."""
    root = Path(path).expanduser()
    if root.is_dir():
        yield [File(name, root) for name in sorted(_walk(root, PurePosixPath(), set()))]
        return
    if not root.exists():
        raise FileNotFoundError(f"{root} does not exist. Pass a folder or a zip archive.")
    try:
        archive = zipfile.ZipFile(root)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        raise ValueError(
            f"{root} is neither a folder nor a complete zip archive. Get it again, or unpack it "
            "and pass the folder."
        ) from None
    with archive:
        yield _members(archive, root)


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.endswith("~") or name == "__MACOSX"


def _walk(folder: Path, prefix: PurePosixPath, above: set[Path]) -> Iterator[PurePosixPath]:
    real = folder.resolve()
    if real in above:  # A link that leads back up.
        return
    for entry in folder.iterdir():
        if _is_clutter(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(entry, prefix / entry.name, above | {real})
        elif entry.is_file() or not entry.exists():  # A broken link should fail when it is read.
            yield prefix / entry.name


def _members(archive: zipfile.ZipFile, root: Path) -> list[File]:
    size = sum(info.file_size for info in archive.infolist())
    limit = min(_MAX_ARCHIVE_BYTES, max(_HARMLESS_BYTES, _MAX_EXPANSION * root.stat().st_size))
    if size > limit:
        raise ValueError(
            f"{root} expands to {size:,} bytes; the limit for an archive of its size is "
            f"{limit:,}. If you trust it, unpack it and pass the folder."
        )
    files = {}
    for info in archive.infolist():
        spelled = info.filename.replace("\\", "/")  # Some Windows programs write backslashes.
        name = PurePosixPath(spelled.lstrip("/"))
        if not spelled.endswith("/") and not any(map(_is_clutter, name.parts)):
            files[name] = File(name, root, (archive, info))
    return [files[name] for name in sorted(files)]
