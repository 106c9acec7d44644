"""One view of the files in a folder or an archive. Nothing is ever unpacked to disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from .archives import Member, UnreadableMember, open_archive

AnyPath = str | os.PathLike[str]

_MAX_FILE_BYTES = 2**27


@dataclass(frozen=True)
class File:
    name: PurePosixPath  # Within the folder or archive.
    root: Path
    member: Member | None = None

    def __str__(self) -> str:
        return str(self.root / self.name)

    def read(self) -> bytes:
        path = self.root / self.name
        size = self.member.size if self.member else path.stat().st_size
        if size > _MAX_FILE_BYTES:
            raise ValueError(
                f"{self} has {size:,} bytes; the limit is {_MAX_FILE_BYTES:,}. Shrink or remove it."
            )
        try:
            return self.member.read() if self.member else path.read_bytes()
        except UnreadableMember as problem:
            raise ValueError(f"{self} {problem}") from None


@contextmanager
def open_files(path: AnyPath) -> Iterator[list[File]]:
    """The visible files at any depth, in the same order for an archive and its unpacked copy."""
    root = Path(path).expanduser()
    if root.is_dir():
        yield [File(name, root) for name in sorted(_walk(root, PurePosixPath(), set()))]
        return
    if not root.exists():
        raise FileNotFoundError(f"{root} does not exist. Pass a folder, a zip or a tar.gz.")
    with open_archive(root) as members:
        yield _visible(members, root)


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


def _visible(members: list[Member], root: Path) -> list[File]:
    files = {}
    for member in members:
        spelled = member.name.replace("\\", "/")  # Some Windows programs write backslashes.
        name = PurePosixPath(spelled.lstrip("/"))
        if not any(map(_is_clutter, name.parts)):
            files[name] = File(name, root, member)
    return [files[name] for name in sorted(files)]
