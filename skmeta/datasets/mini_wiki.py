"""Mini-Wiki, as laid out by Khodak, Balcan and Talwalkar (2019), and word vectors for it."""

import re
from collections.abc import Iterable, Mapping
from io import BytesIO
from itertools import chain, compress
from numbers import Integral
from pathlib import Path

import numpy as np
from sklearn.utils import Bunch, check_scalar

from .._warnings import warn
from ..tasks.task import Task
from .files import AnyPath, File, open_files, read_lines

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
        task_files = _task_files(files, path)
        texts, labels = zip(*(_read_task(file, min_characters) for file in task_files), strict=True)
    rows = texts if word_vectors is None else _embed(texts, word_vectors)
    tasks = [Task(X, y) for X, y in zip(rows, labels, strict=True)]
    return Bunch(tasks=tasks, filenames=np.array([str(file.name) for file in task_files]))


def _task_files(files: list[File], path: AnyPath) -> list[File]:
    """Return the files that hold tasks, in the order of their numbers."""
    numbered = [file for file in files if re.fullmatch(r"\d+(\.\w+)?", file.name.name)]
    in_raw_folder = [file for file in numbered if file.name.parent.name.lower() == "raw"]
    if in_raw_folder:
        numbered = in_raw_folder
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
        number = int(file.name.stem)
        if number in tasks:
            raise ValueError(
                f"{tasks[number]} and {file} have the same task number. Remove one of them."
            )
        tasks[number] = file
    return [tasks[number] for number in sorted(tasks)]


def _read_task(file: File, min_characters: int) -> tuple[list[str], np.ndarray]:
    """Return a task's texts that are long enough, and their labels."""
    texts, labels = [], []
    for location, line in read_lines(BytesIO(file.read()), file):
        match = _LINE.fullmatch(line)
        if match is None:
            raise ValueError(
                f"{location} is {line[:60]!r}; expected an integer label, a tab and the text. "
                "Correct or remove the line."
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
    """Turn each task's texts into the means of their words' vectors."""
    vectors = _read_word_vectors(path, (text for task in texts for text in task))
    rows = [_mean_vectors(task, vectors) for task in texts]
    n_blank = sum(int((~X.any(axis=1)).sum()) for X in rows)
    if n_blank:
        warn(
            f"{n_blank} of {sum(map(len, rows))} texts have no word that is in {path}, and became "
            "zeros. Vectors with a larger vocabulary may cover them."
        )
    return rows


_GAP = re.compile("[ \t]+")  # Unlike str.split, this keeps words that hold other Unicode spaces.
_VECTOR_FORMAT = (
    "Each line needs a word and then its numbers, with decimal points, separated by spaces."
)


def _read_word_vectors(path: AnyPath, texts: Iterable[str]) -> dict[str, np.ndarray]:
    """Read the vectors that these texts can use, from a file in the text format of GloVe.

    Other lines are not parsed, as files have millions of them.
    """
    path = Path(path).expanduser()
    wanted = {word for text in texts for word in f"{text} {text.lower()}".split()}
    vectors: dict[str, np.ndarray] = {}
    with path.open("rb") as stream:
        lines = read_lines(stream, path)
        first = next(lines, None)
        if first and re.fullmatch(r"\d+[ \t]+\d+", first[1]):  # word2vec and fastText state sizes.
            first = next(lines, None)
        if first is None:
            raise ValueError(f"{path} holds no vectors. {_VECTOR_FORMAT}")
        location, line = first
        width = len(_GAP.split(line)) - 1
        _parse_vector(location, line, width)  # This refuses a file in another format.
        for location, line in chain([first], lines):
            word = _GAP.split(line, maxsplit=1)[0]
            if word in wanted and word not in vectors:
                word, vector = _parse_vector(location, line, width)
                vectors[word] = vector
        _parse_vector(location, line, width)  # A download that broke off ends in half a line.
    if wanted.isdisjoint(vectors):
        raise ValueError(f"{path} has none of the texts' words. Use vectors of their language.")
    return vectors


def _mean_vectors(texts: list[str], vectors: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return each text's mean over its known words, or zeros. Lower case is tried too."""
    means = np.zeros((len(texts), len(next(iter(vectors.values())))), np.float32)
    for mean, text in zip(means, texts, strict=True):
        words = [word if word in vectors else word.lower() for word in text.split()]
        known = [vectors[word] for word in words if word in vectors]
        if known:
            mean[:] = np.mean(known, axis=0)
    return means


def _parse_vector(location: str, line: str, width: int) -> tuple[str, np.ndarray]:
    """Return the word on a line, and its vector of ``width`` numbers."""
    fields = _GAP.split(line)
    n_words = len(fields) - width
    words = fields[:n_words]
    numbers = fields[n_words:]
    # An entry may be several words, as in "at home 0.1 0.2", but a number there is one too many.
    if width == 0 or len(fields) <= width or (len(words) > 1 and _is_number(words[-1])):
        expected = f"the first line has {width}" if width else "a vector needs at least one"
        raise ValueError(
            f"{location} has {len(fields) - 1} numbers, but {expected}. {_VECTOR_FORMAT}"
        )
    for number in numbers:
        if not _is_number(number):
            raise ValueError(
                f"{location} holds {number[:30]!r}, not a finite number. {_VECTOR_FORMAT}"
            )
    return " ".join(words), np.array(numbers, np.float32)


def _is_number(text: str) -> bool:
    try:
        return abs(float(text)) < 3e38  # Finite as a float32 too.
    except ValueError:
        return False
