"""Writing a file so that it appears whole or not at all, and a kill leaves nothing beside it."""

import os
import sys
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl


def write_whole(path: Path, content: bytes) -> None:
    """Errors name ``path``, never the temporary file."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    stem = f".{zlib.crc32(os.fsencode(path.name)):08x}"
    partial = path.with_name(f"{stem}.{uuid.uuid4().hex}.partial")
    try:
        _remove_abandoned(path.parent, f"{stem}.*.partial")
        _write_and_rename(partial, path, content)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _write_and_rename(partial: Path, path: Path, content: bytes) -> None:
    unnamed = _open_unnamed(path.parent)
    with unnamed or partial.open("xb") as file:
        with suppress(OSError):  # Some network file systems have no locks.
            _lock(file)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        if unnamed:
            # A descriptor makes Python call `linkat`, which can follow the link in /proc.
            os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
        if path.is_file():
            partial.chmod(path.stat().st_mode)
        if sys.platform == "win32":  # It cannot rename an open file.
            file.close()
        partial.replace(path)


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """A file that vanishes with its process, where the system has such files."""
    if not (hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir()):
        return None
    try:
        return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":  # There, an open file cannot be removed anyway.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path, pattern: str) -> None:
    """What killed writers of the same file left. A living writer holds its lock."""
    for partial in folder.glob(pattern):
        with suppress(OSError):
            with partial.open("r+b") as file:
                _lock(file)
            partial.unlink()
