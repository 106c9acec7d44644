"""Any images, sorted into one folder per class."""

import warnings

import numpy as np
from sklearn.utils import Bunch

from .files import AnyPath, File, open_files
from .images import SUFFIXES, is_image, read_images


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
        found, classes = _classify(list(filter(is_image, files)), path)
        images = read_images(found, size, grayscale)
    target_names, target = np.unique(classes, return_inverse=True)
    filenames = np.array([str(file.name) for file in found])
    return Bunch(images=images, target=target, target_names=target_names, filenames=filenames)


def _classify(images: list[File], path: AnyPath) -> tuple[list[File], list[str]]:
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
    if strays := [file.name for file in images if file.name.parent in shared]:
        warnings.warn(
            f"Skipped {len(strays)} images in {path} that are in no class folder, such as "
            f"{strays[0]}. Move them into one to keep them.",
            stacklevel=3,
        )
    top = max(shared, key=lambda folder: len(folder.parts))
    kept = [file for file in images if file.name.parent not in shared]
    return kept, [str(file.name.parent.relative_to(top)) for file in kept]
