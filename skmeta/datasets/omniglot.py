"""Omniglot, by Lake, Salakhutdinov and Tenenbaum (2015)."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
from sklearn.utils import Bunch

from .files import AnyPath, File, fetch_files, open_files
from .images import read_images

# MD5 checksums from torchvision/datasets/omniglot.py.
_CHECKSUMS = {
    "images_background.zip": "68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation.zip": "6b91aef0f799c5bb55b94e3f2daec811",
}
_DRAWING = re.compile(r"(?:.*/)?([^/]+)/(character\d+)/\d+_(\d{1,4})\.png", re.IGNORECASE)


def fetch_omniglot(
    subset: str = "background",
    *,
    size: int | None = 28,
    data_home: AnyPath | None = None,
    download_if_missing: bool = True,
    base_url: str = "https://github.com/brendenlake/omniglot/raw/master/python",
) -> Bunch:
    """Load the Omniglot characters, downloading them once.

    Parameters
    ----------
    subset : {"background", "evaluation", "all"}
        The 964 background characters, the 659 of other alphabets, or both in that order.
    size : int or None
        As in `load_omniglot`.
    data_home : path-like, optional
        The archives are kept in its folder ``omniglot``. The default is the user's cache folder.
    download_if_missing : bool
        False raises an OSError instead of using the network.
    base_url : str
        Where ``images_background.zip`` and ``images_evaluation.zip`` are served.

    Returns
    -------
    Bunch
        As from `load_omniglot`.
    """
    if subset not in ("background", "evaluation", "all"):
        raise ValueError(f"subset must be 'background', 'evaluation' or 'all'; got {subset!r}.")
    checksums = {name: md5 for name, md5 in _CHECKSUMS.items() if subset == "all" or subset in name}
    paths = fetch_files("omniglot", checksums, base_url, data_home, download_if_missing)
    return load_omniglot(paths, size=size)


def load_omniglot(path: AnyPath | Sequence[AnyPath], *, size: int | None = 28) -> Bunch:
    """Load Omniglot characters from official archives or their unpacked folders.

    Parameters
    ----------
    path : path-like, or a list of them
        Holds ``<alphabet>/characterNN/<id>_<drawer>.png``, at any depth.
    size : int or None
        Pixels a side, after resizing with Lanczos. None keeps the original 105.

    Returns
    -------
    Bunch
        ``images``, uint8 of shape (n, size, size) with ink high; ``target``, positions in
        ``target_names`` such as "Greek/character01"; each image's ``alphabet`` and ``drawer``.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths:
        raise ValueError("path is an empty list. Pass at least one archive or folder.")
    drawings: dict[tuple[str, int], File] = {}
    with ExitStack() as stack:
        for source in paths:
            _add_drawings(drawings, stack.enter_context(open_files(source)), source)
        images = read_images(list(drawings.values()), size, grayscale=True)
    characters, drawers = zip(*drawings, strict=True)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(characters))}
    return Bunch(
        images=np.invert(images, out=images),
        target=np.array([numbers[name] for name in characters]),
        target_names=np.array(list(numbers)),
        alphabet=np.array([name.partition("/")[0] for name in characters]),
        drawer=np.array(drawers),
    )


def _add_drawings(
    drawings: dict[tuple[str, int], File], files: list[File], source: AnyPath
) -> None:
    """Add one source's drawings, each under its character's name and its drawer's number."""
    n_before = len(drawings)
    for file in files:
        match = _DRAWING.fullmatch(str(file.name))
        if match is None:
            continue
        alphabet, character, drawer = match.groups()
        key = f"{alphabet}/{character.lower()}", int(drawer)
        if key in drawings:  # A copy could end up in both the support and the queries.
            raise ValueError(
                f"{drawings[key]} and {file} are the same drawing. Load only one of them; the "
                "small sets are parts of images_background."
            )
        drawings[key] = file
    if len(drawings) == n_before:
        raise ValueError(
            f"{source} holds no <alphabet>/characterNN/<id>_<drawer>.png. Pass an archive such as "
            "images_background.zip itself, or the folder that it unpacks to."
        )
