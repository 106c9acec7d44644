"""Mini-Wiki, in the layout of Khodak, Balcan and Talwalkar (2019)."""

import re
import warnings
from io import BytesIO
from itertools import compress
from numbers import Integral

import numpy as np
from sklearn.utils import Bunch, check_scalar

from ..tasks.task import Task
from .files import AnyPath, File, open_files, read_lines
from .word_vectors import mean_vectors, read_word_vectors

# Editors turn tabs into spaces, and table tools write 1.0 or quote both fields. Quotes around the
# text alone are kept, since they may be tokens.
_LINE = re.compile(r'(?P<quote>"?)(?P<label>-?\d{1,18})(?:\.0+)?\1\s++\1(?P<text>.+)\1')


def load_mini_wiki(
    path: AnyPath, *, word_vectors: AnyPath | None = None, min_characters: int = 0
) -> Bunch:
    """Load text tasks, one to a file, from your own copy of Mini-Wiki.

    Its authors publish it as ``data/miniwikipedia.tar.gz`` in https://github.com/mkhodak/FMRL.

    Parameters
    ----------
    path : path-like
        A folder, zip or tar.gz of files ``<number>.<ext>``, or one that has them in a folder
        ``raw``. A line is an integer label, a tab, and words separated by spaces.
    word_vectors : path-like, optional
        A text file such as ``glove.6B.50d.txt``. Each text becomes the mean of the vectors of its
        known words. Without it, the tasks hold the texts.
    min_characters : int, default=0
        Leave out shorter texts, counting one space between words. Farid and Majumdar (2021) use
        120.

    Returns
    -------
    Bunch
        ``tasks``, a list of Task without queries, and their ``filenames``, in numerical order.
    """
    check_scalar(min_characters, "min_characters", Integral, min_val=0)
    with open_files(path) as files:
        found = _task_files(files, path)
        texts, labels = zip(*(_read_task(file, min_characters) for file in found), strict=True)
    rows = texts if word_vectors is None else _embed(texts, word_vectors)
    tasks = [Task(X, y) for X, y in zip(rows, labels, strict=True)]
    return Bunch(tasks=tasks, filenames=np.array([str(file.name) for file in found]))


def _task_files(files: list[File], path: AnyPath) -> list[File]:
    numbered = [file for file in files if re.fullmatch(r"\d+(\.\w+)?", file.name.name)]
    numbered = [file for file in numbered if file.name.parent.name.lower() == "raw"] or numbered
    folders = sorted({str(file.name.parent) for file in numbered})
    if not folders:
        raise ValueError(f"{path} holds no task files. Name them by number, as in raw/0.txt.")
    if len(folders) > 1:
        raise ValueError(
            f"{path} has task files in {len(folders)} folders, such as {folders[0]} and "
            f"{folders[1]}. Pass one of them."
        )
    tasks: dict[int, File] = {}
    for file in numbered:
        if (other := tasks.setdefault(int(file.name.stem), file)) is not file:
            raise ValueError(f"{other} and {file} have the same task number. Remove one of them.")
    return [tasks[number] for number in sorted(tasks)]


def _read_task(file: File, min_characters: int) -> tuple[list[str], np.ndarray]:
    texts, labels = [], []
    for place, line in read_lines(BytesIO(file.read()), file):
        match = _LINE.fullmatch(line)
        if match is None:
            raise ValueError(
                f"{place} is {line[:60]!r}; expected an integer label, a tab and the text. Correct "
                "or remove the line."
            )
        labels.append(int(match["label"]))
        text = match["text"].replace('""', '"') if match["quote"] else match["text"]
        texts.append(" ".join(text.split()))
    if not texts:
        raise ValueError(f"{file} is empty. Remove it, or get it again.")
    is_kept = [len(text) >= min_characters for text in texts]
    if not any(is_kept):
        raise ValueError(
            f"The longest text in {file} has {max(map(len, texts))} characters, but "
            f"min_characters is {min_characters}. Lower it, or remove the file."
        )
    return list(compress(texts, is_kept)), np.array(labels)[is_kept]


def _embed(texts: tuple[list[str], ...], path: AnyPath) -> list[np.ndarray]:
    vectors = read_word_vectors(path, (text for task in texts for text in task))
    rows = [mean_vectors(task, vectors) for task in texts]
    if n_blank := sum(int((~X.any(axis=1)).sum()) for X in rows):
        warnings.warn(
            f"{n_blank} of {sum(map(len, rows))} texts have no word that is in {path}, and became "
            "zeros. Vectors with a larger vocabulary may cover them.",
            stacklevel=3,
        )
    return rows
