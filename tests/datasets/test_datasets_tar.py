import gzip
import io
import tarfile
import tracemalloc

import pytest

from skmeta.datasets import files as _files
from skmeta.datasets import load_mini_wiki

FILES = {
    "./wiki/raw/10.csv": b"2\tten\n",
    "./wiki/raw/9.csv": b"0\tnine  words\n1\tshort\n3\ta longer text\n",
    "./wiki/raw/._9.csv": b"\0junk",
    "./wiki/bal/train/1/0.csv": b"1\tbalanced\n",
}


def as_tar(tmp_path, files=FILES, special=()):
    path = tmp_path / "miniwikipedia.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
        for name, kind in special:
            info = tarfile.TarInfo(name)
            info.type = kind
            info.linkname = "9.csv"
            archive.addfile(info)
    return path


def test_the_published_kind_of_archive_is_read_and_nothing_is_written(tmp_path):
    (tmp_path / "inner").mkdir()
    files = FILES | {"../raw/1.csv": b"1\toutside\n"}
    data = load_mini_wiki(as_tar(tmp_path / "inner", files, [("wiki/raw/3", tarfile.DIRTYPE)]))
    assert data.filenames.tolist() == ["wiki/raw/9.csv", "wiki/raw/10.csv"]
    assert data.tasks[0].X_support == ["nine words", "short", "a longer text"]
    assert data.tasks[1].y_support.tolist() == [2]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["inner", "miniwikipedia.tar.gz"]


def test_texts_below_the_least_length_are_left_out_with_their_labels(tmp_path):
    path = as_tar(tmp_path, {"0.csv": FILES["./wiki/raw/9.csv"]})
    assert load_mini_wiki(path, min_characters=10).tasks[0].y_support.tolist() == [0, 3]
    assert load_mini_wiki(path, min_characters=11).tasks[0].X_support == ["a longer text"]
    with pytest.raises(ValueError, match=r"0\.csv has 13 characters, but min_characters is 14"):
        load_mini_wiki(path, min_characters=14)
    with pytest.raises(ValueError, match="min_characters"):
        load_mini_wiki(path, min_characters=-1)


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_a_link_is_neither_followed_nor_silently_dropped(tmp_path, kind):
    with pytest.raises(ValueError, match=r"1\.csv is a link"):
        load_mini_wiki(as_tar(tmp_path, special=[("wiki/raw/1.csv", kind)]))


def test_an_archive_that_expands_too_far_is_refused_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "_HARMLESS_BYTES", 2**24)
    path = as_tar(tmp_path, {"0.csv": bytes(2**25)})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="expands to"):
            load_mini_wiki(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_a_member_has_the_limit_of_any_file(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "_MAX_FILE_BYTES", 20)
    with pytest.raises(ValueError, match=r"9\.csv has 38 bytes; the limit is 20"):
        load_mini_wiki(as_tar(tmp_path))


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-20],
        lambda content: content[:-8] + bytes(4) + content[-4:],
        lambda content: gzip.compress(gzip.decompress(content)[:520]),
        lambda content: gzip.compress(b"0\tnot a tar\n"),
    ],
    ids=["cut short", "wrong checksum", "cut before compression", "plain gzip"],
)
def test_a_damaged_archive_is_named(tmp_path, damage):
    path = as_tar(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"nor a complete zip or tar\.gz"):
        load_mini_wiki(path)
