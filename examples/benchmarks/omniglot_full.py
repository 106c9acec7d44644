"""Omniglot, 5- and 20-way, 1- and 5-shot: fit on the first 1,200 characters, test on the other 423.

One fit serves all four problems. Settings were chosen by fitting on the first 1,028 characters and
scoring on the next 172, as `--only validation` does. The certificates are about new, turned
characters of the test alphabets.
"""

import torch
from common import options, report, sized, timed
from omniglot import load
from torch import nn

from skmeta import PACBUSMetaClassifier, certify, sample_tasks
from skmeta.datasets import add_rotated_classes

# Where the characters to fit on end, and where those to score on do.
SPLITS = {"validation": (1028, 1200), "test": (1200, 1623)}


class Strokes(nn.Module):
    """Four convolutions. Training warps each image; prediction joins the features of its turns."""

    joins_turns = True

    def __init__(self, filters, jitter=0.08):
        super().__init__()
        self.jitter, self.layers = jitter, nn.Sequential()
        for n_in, n_out in zip((1, *filters), filters, strict=False):
            convolution = nn.Conv2d(n_in, n_out, 3, padding=1, bias=False)
            self.layers.extend([convolution, nn.MaxPool2d(2), nn.BatchNorm2d(n_out), nn.ReLU(True)])

    def forward(self, images):
        images = images / 255
        if self.training:
            noise = 2 * torch.rand(len(images), 2, 3, device=images.device) - 1
            warp = torch.eye(2, 3).to(noise) + 2 * self.jitter * noise
            grid = nn.functional.affine_grid(warp, images.shape, align_corners=False)
            images = nn.functional.grid_sample(images, grid, align_corners=False)
        if self.training or not self.joins_turns:
            return self.features(images).repeat(1, 4)  # Keeps the width, and the nearest class.
        return torch.cat([self.features(images.rot90(turns, (2, 3))) for turns in range(4)], 1)

    def features(self, images):
        channels_last = images.reshape(-1, *images.shape[2:], 1).permute(0, 3, 1, 2)
        return self.layers(channels_last).flatten(1)


def run(seed, args, split):
    images, characters, _ = load()
    fit_end, score_end = (60, 80) if args.quick else SPLITS[split]
    filters, n_episodes, n_queries = sized(
        args, ((16,) * 4, 16, 1), ((24, 48, 96, 192), 18_000, 1), ((64,) * 4, 100_000, 5)
    )

    def episodes(start, end, count, **request):
        rows = (start <= characters) & (characters < end)
        pool = add_rotated_classes(images[rows], characters[rows])
        labels = pool.target + 4 * start  # Each pool numbers its classes from 0.
        return sample_tasks(
            pool.images, labels, count, groups=pool.groups, random_state=seed, **request
        )

    estimator = PACBUSMetaClassifier(
        Strokes,
        module_params={"filters": filters},
        base_learner="prototype",
        batch_size=1,
        max_epochs=1,
        max_queries=None,
        optimizer=torch.optim.AdamW,
        optimizer_params={"weight_decay": 0.05},
        device=args.device,
        random_state=seed,
    )
    tasks = episodes(0, fit_end, n_episodes, n_ways=60, n_queries=n_queries, holdout=0)
    results = {"fit seconds": timed(estimator.fit, tasks)[1]}
    for ways, shots in ((5, 1), (5, 5), (20, 1), (20, 5)):
        name, count = f"{ways}-way {shots}-shot", (20 if args.quick else 8400) // ways
        sizes = {"n_ways": ways, "n_shots": shots, "n_queries": 5}
        tests = episodes(fit_end, score_end, count, holdout=0, **sizes)
        results[name] = estimator.score(tests)
        if split == "test":
            blocks = episodes(fit_end, score_end, max(1, count // 4), holdout=1, **sizes)
            results[f"{name} certificate"] = certify(estimator, blocks)
        Strokes.joins_turns = False
        results[f"{name}, one turn"] = estimator.score(tests)
        Strokes.joins_turns = True
    return results


if __name__ == "__main__":
    full = "64 filters a layer, and 100,000 episodes with five queries per class"
    args = options(__doc__, list(SPLITS), full=full, default_parts=["test"])
    for split in args.only:
        report(args, f"Omniglot full, {split}", run, args, split)
