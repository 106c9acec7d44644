"""A subset of CIFAR-FS, 5-way, with a frozen DINOv2 passed as the module."""

import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch
from common import against_nearest_centroid, data_folder, options, report
from torch import nn

from skmeta import PACBUSMetaClassifier, sample_tasks

FEATURES = {}


@cache
def encoder(quick):
    if quick:  # Checks the script without the download.
        return nn.Sequential(nn.AvgPool2d(8), nn.Flatten())
    sys.path.append(str(Path(__file__).parents[1]))
    from pretrained import ImageEncoder

    return ImageEncoder().eval()


class RememberingEncoder(nn.Module):
    """Lets all the fits of this script share one pass of the pretrained network over each image."""

    def __init__(self, quick):
        super().__init__()
        self.quick = quick

    @torch.no_grad()
    def forward(self, images):
        keys = [hash(image.numpy().tobytes()) for image in images]
        new = list({key: i for i, key in enumerate(keys) if key not in FEATURES}.values())
        for start in range(0, len(new), 64):
            chosen = new[start : start + 64]
            FEATURES.update(
                zip((keys[i] for i in chosen), encoder(self.quick)(images[chosen]), strict=True)
            )
        return torch.stack([FEATURES[key] for key in keys])


def load():
    """Images, labels, and for each whether its class is for "train", "val" or "test"."""
    data = np.load(data_folder() / "cifar_fs_60.npz")
    images = np.ascontiguousarray(data["images"].transpose(0, 3, 1, 2))
    return images, data["labels"], data["class_split"][data["labels"]]


def run(seed, quick, shots):
    images, y, split = load()
    is_test = split == "test"
    module, sizes = RememberingEncoder(quick), {"n_shots": shots, "random_state": seed}
    tasks = sample_tasks(images[~is_test], y[~is_test], 4 if quick else 200, holdout=0.75, **sizes)
    estimator = PACBUSMetaClassifier(module, max_epochs=1 if quick else 20, random_state=seed).fit(
        tasks
    )
    features = module(torch.from_numpy(images[is_test]).float()).numpy()
    tests, same_tests = (
        sample_tasks(X, y[is_test], 4 if quick else 500, holdout=0, **sizes)
        for X in (images[is_test], features)
    )
    return against_nearest_centroid(estimator, tests, same_tests)


if __name__ == "__main__":
    args = options(__doc__)
    for shots in (5, 20):
        report(args, f"CIFAR-FS {shots}-shot", run, args.quick, shots)
