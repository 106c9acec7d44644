"""Lines of a text file, however an editor saved it."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

_MAX_LINE = 2**22
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # Undecodable bytes arrive as these surrogates.


def read_lines(stream: BinaryIO, name: object) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, stripped, after its place in words for error messages."""
    is_wide = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    stream.seek(0)
    encoding, errors = ("utf-16", "replace") if is_wide else ("utf-8", "surrogateescape")
    label = str(name)
    with io.TextIOWrapper(stream, encoding, errors) as text:
        for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE + 1), ""), start=1):
            place = f"{label}, line {number}"
            if ("\0" in line or not line.isascii()) and _NOT_TEXT.search(line):
                raise ValueError(
                    f"{place} is not UTF-8 text. Save the file as UTF-8; if it is an archive, "
                    "unpack it."
                )
            if len(line) > _MAX_LINE:
                raise ValueError(f"{place} has over {_MAX_LINE:,} characters. Check the file.")
            # Joined files have byte-order marks in the middle. Other Unicode spaces may be words.
            if line := line.strip("\ufeff \t\n\x1a"):
                yield place, line
