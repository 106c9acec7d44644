"""Writing a file so that it appears whole or not at all."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory


def write_whole(path: Path, content: bytes) -> None:
    """Write the content to a temporary file, and then move that to ``path`` in one step.

    Errors name ``path``, never the temporary file. A kill may leave a hidden folder behind.
    """
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    try:
        with TemporaryDirectory(".partial", ".", path.parent) as folder:
            partial = Path(folder, "content")
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if path.is_file():
                shutil.copymode(path, partial)
            partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
