"""Checked downloads into a cache."""

import sys
from collections.abc import Mapping
from pathlib import Path

from .files import AnyPath
from .optional import require


def fetch_files(
    dataset: str,
    checksums: Mapping[str, str],
    base_url: str,
    data_home: AnyPath | None,
    download_if_missing: bool,
) -> list[Path]:
    """The paths of the named files, each present and with its MD5 checksum."""
    pooch = require("pooch", "pooch")
    folder = Path(pooch.os_cache("skmeta") if data_home is None else data_home).expanduser()
    folder = folder.absolute() / dataset
    urls = {
        name: f"{base_url.rstrip('/')}/{name}"
        for name, md5 in checksums.items()
        if not ((folder / name).is_file() and pooch.file_hash(str(folder / name), "md5") == md5)
    }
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
