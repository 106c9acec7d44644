"""Tests on published files, in the folder that the environment variable SKMETA_DATA names."""

import os
import zipfile
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest

from skmeta.datasets import fetch_mnist, load_mini_imagenet, load_omniglot

Image = pytest.importorskip("PIL.Image")


def real(name):
    if not os.environ.get("SKMETA_DATA"):
        pytest.skip("Set SKMETA_DATA to a folder of real data.")
    path = Path(os.environ["SKMETA_DATA"], name)
    if not path.exists():
        pytest.skip(f"{path} is missing.")
    return path


def test_the_real_mnist_test_set_passes_its_checksums():
    pytest.importorskip("pooch")
    data = fetch_mnist("test", data_home=real("mnist").parent, download_if_missing=False)
    assert data.images.shape == (10000, 28, 28) and data.target[:5].tolist() == [7, 2, 1, 0, 4]
    assert data.images.mean() / 255 == pytest.approx(0.1325, abs=1e-4)


def test_an_official_omniglot_archive_agrees_with_the_reference_in_every_pixel():
    data = load_omniglot(real("images_background_small1.zip"))
    with np.load(real("omniglot.npz")) as reference:
        names = reference["character_names"][reference["character"]]
        rows = {key: row for row, key in enumerate(zip(names, reference["drawer"], strict=True))}
        own = [rows[key] for key in zip(data.target_names[data.target], data.drawer, strict=True)]
        assert len(own) == 2720 and np.array_equal(data.images, reference["images"][own])


def test_the_official_validation_split_of_mini_imagenet_has_16_classes_of_600(tmp_path):
    split, picture = real("mini_imagenet_splits/val.csv"), BytesIO()
    Image.new("RGB", (1, 1)).save(picture, "BMP")
    with zipfile.ZipFile(tmp_path / "mini.zip", "w") as archive:
        archive.write(split, "val.csv")
        for line in split.read_text().split()[1:]:
            archive.writestr(f"images/{line.split(',')[0]}", picture.getvalue())
    data = load_mini_imagenet(tmp_path / "mini.zip", "val", size=None)
    assert np.bincount(data.target).tolist() == [600] * 16 and data.target_names[0] == "n01855672"
