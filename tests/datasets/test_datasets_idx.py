import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from skmeta.datasets import read_idx


def header(*shape, code=0x08):
    return struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)


SIX = header(2, 3) + bytes(range(6))
PACKED = gzip.compress(SIX, mtime=0)


@pytest.mark.parametrize("name", ["plain", "named.gz"])
@pytest.mark.parametrize("content", [SIX, PACKED], ids=["plain", "gzip"])
def test_the_content_decides_whether_a_file_is_gzipped(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    array = read_idx(tmp_path / name)
    assert array.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert array.dtype == np.uint8 and array.flags.writeable


@pytest.mark.parametrize("code, kind", [(9, "b"), (11, "h"), (12, "i"), (13, "f"), (14, "d")])
def test_every_type_comes_back_in_native_byte_order(tmp_path, code, kind):
    (tmp_path / "a").write_bytes(header(2, code=code) + struct.pack(f">2{kind}", -3, 100))
    array = read_idx(tmp_path / "a")
    assert array.tolist() == [-3, 100] and array.dtype == np.dtype(kind)


BROKEN = {
    "empty": (b"", "cut off within its header"),
    "half a header": (SIX[:9], "cut off within its header"),
    "short": (SIX[:-1], "needs 6 bytes, but 5 follow"),
    "long": (SIX + b"!", "more data than its shape"),
    "web page": (b"<html>Not found</html>", "not an IDX file"),
    "short gzip": (PACKED[:-10], "cut off or corrupt"),
    "wrong checksum": (PACKED[:-8] + bytes(4) + PACKED[-4:], "cut off or corrupt"),
    "huge": (header(2**32 - 1, 2**32 - 1), "over the limit"),
    "huge but empty": (header(0, *[2**32 - 1] * 3), "over the limit"),
    "large claim": (header(2**30), "but 0 follow"),
    "long gzip": (gzip.compress(SIX + bytes(2**23)), "more data than its shape"),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_file_is_named_and_takes_little_memory(tmp_path, kind):
    content, message = BROKEN[kind]
    (tmp_path / "digits").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"digits .*{message}"):
            read_idx(tmp_path / "digits")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
