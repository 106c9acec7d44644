import shutil
import struct
import sys
import tracemalloc
import zipfile
from io import BytesIO

import numpy as np
import pytest

from skmeta.datasets import images as _images
from skmeta.datasets import load_image_folder, load_mini_imagenet, load_omniglot

Image = pytest.importorskip("PIL.Image")


def encoded(image, kind="PNG", **options):
    stream = BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def plain(grey, size=(6, 6)):
    return encoded(Image.new("L", size, grey))


def as_folder(tmp_path, files):
    for name, content in files.items():
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_bytes(content)
    return tmp_path / "set"


def as_zip(tmp_path, files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(tmp_path / "set.zip", "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return tmp_path / "set.zip"


both_forms = pytest.mark.parametrize("store", [as_folder, as_zip])
CLUTTER = dict.fromkeys(
    [".DS_Store", "__MACOSX/pets/cat/a.png", "pets/cat/._a.png", "pets/cat/Thumbs.db"], b"junk"
)


@both_forms
def test_folders_become_classes_whatever_clutter_lies_around(tmp_path, store):
    files = {"pets/dog/x.PNG": plain(30), "pets/cat/b.png": plain(20), "pets/cat/a.png": plain(10)}
    data = load_image_folder(store(tmp_path, files | CLUTTER))
    assert data.images.shape == (3, 6, 6, 3) and data.images.dtype == np.uint8
    assert data.images[:, 0, 0, 0].tolist() == [10, 20, 30]
    assert data.target_names[data.target].tolist() == ["cat", "cat", "dog"]
    assert data.filenames[2] == "pets/dog/x.PNG"


def test_nested_folders_keep_their_path_and_a_loose_image_is_skipped(tmp_path):
    files = {"all/birds/owl/1.png": plain(1), "all/fish/1.png": plain(2), "all/cover.png": plain(3)}
    with pytest.warns(UserWarning, match=r"Skipped 1 .* all/cover\.png"):
        data = load_image_folder(as_folder(tmp_path, files))
    assert data.target_names.tolist() == ["birds/owl", "fish"]


def test_a_link_is_followed_unless_it_leads_back_up(tmp_path):
    folder = as_folder(tmp_path, {"a/1.png": plain(1), "b/1.png": plain(2)})
    shutil.move(folder / "b", tmp_path / "elsewhere")
    try:
        (folder / "b").symlink_to(tmp_path / "elsewhere")
        (folder / "a" / "up").symlink_to(folder)
    except OSError:
        pytest.skip("This system allows no links.")
    assert load_image_folder(folder).filenames.tolist() == ["a/1.png", "b/1.png"]


def test_images_of_different_shapes_need_a_size(tmp_path):
    folder = as_folder(tmp_path, {"a/1.png": plain(5), "a/2.png": plain(9, (8, 4))})
    with pytest.raises(ValueError, match=r"2\.png has shape \(4, 8, 3\).*Pass size"):
        load_image_folder(folder)
    images = load_image_folder(folder, size=2, grayscale=True).images
    assert images.tolist() == [[[5, 5], [5, 5]], [[9, 9], [9, 9]]]


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # Stored upside down.
    files = {
        "a/clear.png": encoded(Image.new("RGBA", (2, 1), (0, 0, 0, 0))),
        "a/deep.png": encoded(Image.fromarray(np.array([[2560, 65535]], np.uint16))),
        "a/turned.png": encoded(Image.fromarray(np.array([[1, 2]], np.uint8)), exif=exif),
    }
    images = load_image_folder(as_folder(tmp_path, files), grayscale=True).images
    assert images[:, 0].tolist() == [[255, 255], [10, 255], [2, 1]]


@pytest.mark.parametrize("content", [b"", b"<html>", plain(1)[:45]], ids=["empty", "page", "cut"])
def test_a_broken_image_is_named(tmp_path, content):
    with pytest.raises(ValueError, match=r"bad\.png cannot be read as an image"):
        load_image_folder(as_zip(tmp_path, {"a/bad.png": content}))


@pytest.mark.parametrize(
    "limit, message", [("_MAX_PIXELS", "more than 35 pixels"), ("_MAX_BYTES", "smaller size")]
)
def test_too_many_pixels_are_refused(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(_images, limit, 35)
    with pytest.raises(ValueError, match=message):
        load_image_folder(as_zip(tmp_path, {"a/1.png": plain(1)}))


def test_an_archive_writes_nothing_whatever_its_members_are_called(tmp_path):
    (tmp_path / "inner").mkdir()
    files = {"../out/1.png": plain(1), "/a/1.png": plain(2), "b\\1.png": plain(3)}
    data = load_image_folder(as_zip(tmp_path / "inner", files))
    assert data.filenames.tolist() == ["a/1.png", "b/1.png"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["inner", "set.zip"]


@pytest.mark.parametrize("stated, message", [(2**31, "expands to"), (10, "cannot be unpacked")])
def test_an_archive_cannot_expand_beyond_the_limit_or_its_stated_size(tmp_path, stated, message):
    path = as_zip(tmp_path, {"a/1.png": bytes(2**24)})
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, stated)
    path.write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load_image_folder(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_unusable_paths_are_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        load_image_folder(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="no images in class folders"):
        load_image_folder(as_folder(tmp_path, {"1.png": plain(1)}))
    path = as_zip(tmp_path, {"a/1.png": plain(1)}, zipfile.ZIP_BZIP2)
    with pytest.raises(ValueError, match="not compressed by deflate"):
        load_image_folder(path)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(ValueError, match="nor a complete zip"):
        load_image_folder(path)


def test_without_pillow_the_error_names_the_extra(tmp_path, monkeypatch):
    folder = as_folder(tmp_path, {"a/1.png": plain(1)})
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[datasets\]"'):
        load_image_folder(folder)


DRAWINGS = {
    "images/Greek/character02/0002_01.png": plain(0),
    "images/Greek/character01/0001_20.PNG": plain(200),
    "images/Greek/character01/0001_03.png": plain(255),
    "__MACOSX/images/Greek/character01/0001_04.png": b"junk",
}


@both_forms
def test_omniglot_has_ink_high_and_knows_alphabets_and_drawers(tmp_path, store):
    data = load_omniglot(store(tmp_path, DRAWINGS))
    assert data.images.shape == (3, 28, 28) and data.images[:, 9, 9].tolist() == [0, 55, 255]
    assert data.target.tolist() == [0, 0, 1] and data.drawer.tolist() == [3, 20, 1]
    assert data.target_names.tolist() == ["Greek/character01", "Greek/character02"]
    assert data.alphabet.tolist() == ["Greek"] * 3


def test_omniglot_refuses_a_drawing_twice_and_a_folder_without_any(tmp_path):
    archive = as_zip(tmp_path, DRAWINGS)
    with pytest.raises(ValueError, match=r"images_background\.zip itself"):
        load_omniglot(tmp_path)
    with pytest.raises(ValueError, match="are the same drawing"):
        load_omniglot([archive, as_folder(tmp_path, DRAWINGS)])


PHOTOS = {"mini/images/a.jpg": plain(10), "mini/images/b.JPG": plain(20)}
SPLIT = "filename,label\nb.jpg,n02\na.jpg,n01\n"
SAVED_SPLITS = {
    "clean": SPLIT.encode(),
    "windows": ("\ufeff" + SPLIT + "\n").replace("\n", "\r\n").encode(),
    "tabs": SPLIT.replace(",", "\t").encode(),
    "spreadsheet": b'sep=;\n"Label";"Filename";\n"n02";"b.jpg";\n;;\nn01 ; a.jpg;',
    "no header": b"b.jpg,n02\ra.jpg,n01",
}


@both_forms
@pytest.mark.parametrize("form", SAVED_SPLITS)
def test_mini_imagenet_follows_its_split_file_however_that_was_saved(tmp_path, store, form):
    path = store(tmp_path, PHOTOS | {"mini/VAL.CSV": SAVED_SPLITS[form]})
    data = load_mini_imagenet(path, "val")
    assert data.images.shape == (2, 84, 84, 3) and data.images[:, 0, 0, 0].tolist() == [20, 10]
    assert data.target.tolist() == [1, 0] and data.target_names.tolist() == ["n01", "n02"]


@pytest.mark.parametrize(
    "line, error, message",
    [
        ("c.jpg,n03", FileNotFoundError, "names 'c.jpg', which is not an image in"),
        ("../outside.jpg,n03", FileNotFoundError, "names '../outside.jpg'"),
        ("a.jpg,n03", ValueError, "names 'a.jpg' a second time"),
        ("a.jpg,", ValueError, "is 'a.jpg,'; expected filename,label"),
    ],
)
def test_a_wrong_line_of_a_split_file_is_named(tmp_path, line, error, message):
    files = PHOTOS | {"mini/train.csv": (SPLIT + line).encode(), "mini/outside.jpg": plain(1)}
    with pytest.raises(error, match=f"train.csv, line 4 {message}"):
        load_mini_imagenet(as_folder(tmp_path, files))


def test_a_missing_split_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"0 files named test\.csv"):
        load_mini_imagenet(as_folder(tmp_path, PHOTOS), "test")
