"""MNIST, by LeCun, Cortes and Burges."""

import numpy as np
from sklearn.utils import Bunch

from .download import fetch_files
from .files import AnyPath
from .idx import read_idx

# The MD5 checksums that torchvision uses. Those of the test files match the real files.
_CHECKSUMS = {
    "train": {
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    },
    "test": {
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    },
}


def fetch_mnist(
    subset: str = "train",
    *,
    data_home: AnyPath | None = None,
    download_if_missing: bool = True,
    base_url: str = "https://ossci-datasets.s3.amazonaws.com/mnist",
) -> Bunch:
    """Load the MNIST digits, downloading them once.

    Parameters
    ----------
    subset : {"train", "test"}
        The 60,000 training images or the 10,000 test images.
    data_home : path-like, optional
        The files are kept in its folder ``mnist``. The default is the user's cache folder.
    download_if_missing : bool
        False raises an OSError instead of using the network.
    base_url : str
        Where the four original ``.gz`` files are served.

    Returns
    -------
    Bunch
        ``images``, uint8 of shape (n, 28, 28) with ink high, and ``target``, the digits.
    """
    if subset not in _CHECKSUMS:
        raise ValueError(f"subset must be 'train' or 'test'; got {subset!r}.")
    paths = fetch_files("mnist", _CHECKSUMS[subset], base_url, data_home, download_if_missing)
    images, labels = map(read_idx, paths)
    return Bunch(images=images, target=labels.astype(np.int64))
