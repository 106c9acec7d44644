"""Decoding image files into one array, and loading a folder of them for each class."""

from collections.abc import Sequence
from io import BytesIO
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import Bunch

from .._warnings import warn
from .files import AnyPath, File, open_files, require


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
        image_files, classes = _images_with_classes(list(filter(is_image, files)), path)
        images = read_images(image_files, size, grayscale)
    target_names, target = np.unique(classes, return_inverse=True)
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
            f"the endings {', '.join(SUFFIXES)}."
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


SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
# Pillow goes by content, and for some other formats it starts an external program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_MAX_PIXELS = 2**26
_MAX_BYTES = 2**33


def is_image(file: File) -> bool:
    """Return whether the file's name ends like that of an image."""
    return file.name.suffix.lower() in SUFFIXES


def read_images(files: Sequence[File], size: int | None, grayscale: bool) -> np.ndarray:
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
