"""mini-ImageNet, in the layout of Ravi and Larochelle (2017)."""

import csv
from collections.abc import Iterator
from io import BytesIO

import numpy as np
from sklearn.utils import Bunch

from .files import AnyPath, File, open_files, read_lines
from .images import is_image, read_images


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
        images = read_images(image_files, size, grayscale=False)
    target_names, target = np.unique(labels, return_inverse=True)
    filenames = np.array([str(file.name) for file in image_files])
    return Bunch(images=images, target=target, target_names=target_names, filenames=filenames)


def _listed_images(table: File, files: list[File]) -> tuple[list[File], list[str]]:
    """Return the images that a split file lists, in its order, and their labels."""
    # Names are looked up among the files found, so a row cannot lead out of the folder.
    folder = table.name.parent / "images"
    present = {str(file.name).lower(): file for file in files if is_image(file)}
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
