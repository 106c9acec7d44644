"""Data sets of images: a folder of files for each class, Omniglot and mini-ImageNet."""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from io import BytesIO
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import Bunch

from .._warnings import warn
from .files import AnyPath, File, fetch_files, open_files, read_lines, require

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
# Pillow goes by content, and for some other formats it starts an external program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_MAX_PIXELS = 2**26
_MAX_BYTES = 2**33

# The MD5 checksums of Omniglot's archives, from torchvision/datasets/omniglot.py.
_CHECKSUMS = {
    "images_background.zip": "68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation.zip": "6b91aef0f799c5bb55b94e3f2daec811",
}
_OMNIGLOT_DRAWING = re.compile(r"(?:.*/)?([^/]+)/(character\d+)/\d+_(\d{1,4})\.png", re.IGNORECASE)


def load_image_folder(path: AnyPath, *, size: int | None = None, grayscale: bool = False) -> Bunch:
    """Load images whose class is the folder that holds them.

    Parameters
    ----------
    path : path-like
        A folder or zip archive. Nested folders give classes such as "birds/owl"; outer folders
        that all classes share are left out of the names.
    size : int, optional
        Resize to this many pixels a side, with Lanczos. Without it, all images need one shape.
    grayscale : bool
        Whether to drop colour.

    Returns
    -------
    Bunch
        ``images``, uint8 of shape (n, height, width, 3), or (n, height, width) in grayscale;
        ``target``, positions in the sorted ``target_names``; ``filenames``, relative to ``path``.
    """
    with open_files(path) as files:
        image_files, classes = _images_with_classes(list(filter(_is_image, files)), path)
        images = _read_images(image_files, size, grayscale)
    target_names, target = np.unique(classes, return_inverse=True)
    filenames = np.array([str(file.name) for file in image_files])
    return Bunch(images=images, target=target, target_names=target_names, filenames=filenames)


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
        images = _read_images(list(drawings.values()), size, grayscale=True)
    characters, drawers = zip(*drawings, strict=True)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(characters))}
    return Bunch(
        images=np.invert(images, out=images),
        target=np.array([numbers[name] for name in characters]),
        target_names=np.array(list(numbers)),
        alphabet=np.array([name.partition("/")[0] for name in characters]),
        drawer=np.array(drawers),
    )


def load_mini_imagenet(path: AnyPath, subset: str = "train", *, size: int | None = 84) -> Bunch:
    """Load one split of your own copy of mini-ImageNet.

    Parameters
    ----------
    path : path-like
        A folder or zip archive with ``train.csv``, ``val.csv`` and ``test.csv`` (columns
        ``filename,label``) beside a flat folder ``images``.
    subset : {"train", "val", "test"}
    size : int or None
        Pixels a side, after resizing with Lanczos. None keeps images that have one shape already.

    Returns
    -------
    Bunch
        ``images``, uint8 of shape (n, size, size, 3); ``target``, positions in the sorted
        ``target_names``; and ``filenames``. Rows are in the order of the split file.
    """
    if subset not in ("train", "val", "test"):
        raise ValueError(f"subset must be 'train', 'val' or 'test'; got {subset!r}.")
    with open_files(path) as files:
        tables = [file for file in files if file.name.name.lower() == f"{subset}.csv"]
        if len(tables) != 1:
            raise ValueError(
                f"{path} holds {len(tables)} files named {subset}.csv. Put exactly one beside the "
                "folder images."
            )
        image_files, labels = _listed_images(tables[0], files)
        images = _read_images(image_files, size, grayscale=False)
    target_names, target = np.unique(labels, return_inverse=True)
    filenames = np.array([str(file.name) for file in image_files])
    return Bunch(images=images, target=target, target_names=target_names, filenames=filenames)


def _images_with_classes(images: list[File], path: AnyPath) -> tuple[list[File], list[str]]:
    """Return the images that lie in a class folder, and the name of each one's class."""
    folders = {file.name.parent for file in images}
    outer = {parent for folder in folders for parent in folder.parents}
    innermost = [folder for folder in folders - outer if folder.parts]
    if not innermost:
        raise ValueError(
            f"{path} has no images in class folders. Arrange them as <class>/<image>, with one of "
            f"the endings {', '.join(_SUFFIXES)}."
        )
    shared = set.intersection(*(set(folder.parents) for folder in innermost))
    # A picture beside the class folders, such as a preview, belongs to no class.
    strays = [file.name for file in images if file.name.parent in shared]
    if strays:
        warn(
            f"Skipped {len(strays)} images in {path} that are in no class folder, such as "
            f"{strays[0]}. Move them into one to keep them."
        )
    top = max(shared, key=lambda folder: len(folder.parts))
    kept = [file for file in images if file.name.parent not in shared]
    return kept, [str(file.name.parent.relative_to(top)) for file in kept]


def _add_drawings(
    drawings: dict[tuple[str, int], File], files: list[File], source: AnyPath
) -> None:
    """Add one source's drawings, each under its character's name and its drawer's number."""
    n_before = len(drawings)
    for file in files:
        match = _OMNIGLOT_DRAWING.fullmatch(str(file.name))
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


def _listed_images(table: File, files: list[File]) -> tuple[list[File], list[str]]:
    """Return the images that a split file lists, in its order, and their labels."""
    # Names are looked up among the files found, so a row cannot lead out of the folder.
    folder = table.name.parent / "images"
    present = {str(file.name).lower(): file for file in files if _is_image(file)}
    labels: dict[str, str] = {}
    for location, filename, label in _read_split(table):
        key = f"{folder}/{filename}".lower()
        if key not in present:
            raise FileNotFoundError(
                f"{location} names {filename!r}, which is not an image in {table.root / folder}. "
                "Put it there, or remove the line."
            )
        if key in labels:
            raise ValueError(f"{location} names {filename!r} a second time. Remove the line.")
        labels[key] = label
    if not labels:
        raise ValueError(f"{table} lists no images. Expected lines of filename,label.")
    return [present[key] for key in labels], list(labels.values())


def _read_split(table: File) -> Iterator[tuple[str, str, str]]:
    """Yield the location, the file name and the label of each line of a split file."""
    columns = (0, 1)  # Those of the file name and the label, unless a header says otherwise.
    dialect = None
    for location, line in read_lines(BytesIO(table.read()), table):
        try:
            dialect = dialect or csv.Sniffer().sniff(line, ",;\t")
            cells = [cell.strip() for cell in next(csv.reader([line], dialect))]
        except csv.Error as error:
            raise ValueError(f"{location} is not CSV ({error}). Expected filename,label.") from None
        names = [cell.lower() for cell in cells]
        values = [cells[i] for i in columns if i < len(cells) and cells[i]]
        if "filename" in names and "label" in names:
            columns = names.index("filename"), names.index("label")
        elif len(values) == 2:
            yield location, values[0], values[1]
        elif any(cells) and names[0] != "sep=":  # Spreadsheets leave such lines.
            raise ValueError(
                f"{location} is {line[:60]!r}; expected filename,label. Correct or remove the line."
            )


def _is_image(file: File) -> bool:
    """Return whether the file's name ends like that of an image."""
    return file.name.suffix.lower() in _SUFFIXES


def _read_images(files: Sequence[File], size: int | None, grayscale: bool) -> np.ndarray:
    """Decode the files into uint8 of shape (n, height, width), with a last axis of 3 for colour."""
    if size is not None and not (isinstance(size, Integral) and 1 <= size <= _MAX_PIXELS**0.5):
        raise ValueError(f"size must be None or a side of 1 to 8192 pixels; got {size!r}.")
    first = _read_image(files[0], size, grayscale)
    if len(files) * first.size > _MAX_BYTES:
        raise ValueError(
            f"The {len(files):,} images in {files[0].root} would take more than {_MAX_BYTES:,} "
            f"bytes at shape {first.shape}. Pass a smaller size."
        )
    images = np.empty((len(files), *first.shape), np.uint8)
    for position, file in enumerate(files):
        image = _read_image(file, size, grayscale) if position else first
        if image.shape != first.shape:
            raise ValueError(
                f"{file} has shape {image.shape}, but {files[0]} has {first.shape}. Pass size to "
                "resize all images."
            )
        images[position] = image
    return images


def _read_image(file: File, size: int | None, grayscale: bool) -> np.ndarray:
    pillow = require("PIL.Image", "Pillow")
    content = file.read()
    try:
        with pillow.open(BytesIO(content), formats=_FORMATS) as stored:
            if stored.width * stored.height > _MAX_PIXELS:
                raise ValueError(f"it has more than {_MAX_PIXELS:,} pixels")
            image = _as_displayed(stored, pillow).convert("L" if grayscale else "RGB")
    except (OSError, ValueError, SyntaxError, EOFError, pillow.DecompressionBombError) as error:
        cause = "unknown format" if isinstance(error, pillow.UnidentifiedImageError) else error
        raise ValueError(
            f"{file} cannot be read as an image ({cause}). Replace or remove it."
        ) from None
    if size is not None:
        image = image.resize((size, size), pillow.Resampling.LANCZOS)
    return np.asarray(image)


def _as_displayed(image: Any, pillow: Any) -> Any:
    """Return the image upright, in 8 bits and on a white background.

    A plain `convert` would clip deep pixels, and expose transparent ones.
    """
    image = require("PIL.ImageOps", "Pillow").exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("its pixels are not integers of 8 or 16 bits")
        return pillow.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        return pillow.alpha_composite(white, image.convert("RGBA"))
    return image
