"""Word vectors in the text format of GloVe, and texts as their means."""

import re
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

import numpy as np

from .files import AnyPath, read_lines

_GAP = re.compile("[ \t]+")  # Unlike str.split, this keeps words that hold other Unicode spaces.
_FORMAT = "Each line needs a word and then its numbers, with decimal points, separated by spaces."


def read_word_vectors(path: AnyPath, texts: Iterable[str]) -> dict[str, np.ndarray]:
    """The vectors that these texts can use. Other lines are passed over: files have millions."""
    path = Path(path).expanduser()
    wanted = {word for text in texts for word in f"{text} {text.lower()}".split()}
    vectors: dict[str, np.ndarray] = {}
    with path.open("rb") as stream:
        lines = read_lines(stream, path)
        first = next(lines, None)
        if first and re.fullmatch(r"\d+[ \t]+\d+", first[1]):  # word2vec and fastText state sizes.
            first = next(lines, None)
        if first is None:
            raise ValueError(f"{path} holds no vectors. {_FORMAT}")
        width = len(_GAP.split(first[1])) - 1
        _parse(*first, width)
        for place, line in chain([first], lines):
            word = _GAP.split(line, maxsplit=1)[0]
            if word in wanted and word not in vectors:
                word, vector = _parse(place, line, width)
                vectors[word] = vector
        _parse(place, line, width)  # A download that broke off ends in half a line.
    if wanted.isdisjoint(vectors):
        raise ValueError(f"{path} has none of the texts' words. Use vectors of their language.")
    return vectors


def mean_vectors(texts: list[str], vectors: Mapping[str, np.ndarray]) -> np.ndarray:
    """Each text's mean over its known words, or zeros. A word is also tried in lower case."""
    means = np.zeros((len(texts), len(next(iter(vectors.values())))), np.float32)
    for mean, text in zip(means, texts, strict=True):
        words = [word if word in vectors else word.lower() for word in text.split()]
        if known := [vectors[word] for word in words if word in vectors]:
            mean[:] = np.mean(known, axis=0)
    return means


def _parse(place: str, line: str, width: int) -> tuple[str, np.ndarray]:
    fields = _GAP.split(line)
    words, numbers = fields[: len(fields) - width], fields[len(fields) - width :]
    # An entry may be several words, as in "at home 0.1 0.2", but a number there is one too many.
    if width == 0 or len(fields) <= width or (len(words) > 1 and _is_number(words[-1])):
        expected = f"the first line has {width}" if width else "a vector needs at least one"
        raise ValueError(f"{place} has {len(fields) - 1} numbers, but {expected}. {_FORMAT}")
    for number in numbers:
        if not _is_number(number):
            raise ValueError(f"{place} holds {number[:30]!r}, not a finite number. {_FORMAT}")
    return " ".join(words), np.array(numbers, np.float32)


def _is_number(text: str) -> bool:
    try:
        return abs(float(text)) < 3e38  # Finite as a float32 too.
    except ValueError:
        return False
