"""Omniglot, 5-way 1-shot: fit on the background alphabets, test on the evaluation alphabets."""

import numpy as np
from common import data_folder, options, report, timed

from skmeta import PACBUSMetaClassifier, certify, sample_tasks


def load():
    data = np.load(data_folder() / "omniglot.npz")
    return (
        data["images"][:, None],
        data["character"].astype(int),
        data["is_evaluation"].astype(bool),
    )


def with_rotations(images, characters):
    """Each turn is a class. An upright character is labelled ``4 * character``, in every pool."""
    turns = [np.rot90(images, turn, axes=(2, 3)) for turn in range(4)]
    return np.concatenate(turns), np.concatenate([4 * characters + turn for turn in range(4)])


def run(seed, quick):
    images, characters, is_test = load()
    background = np.random.default_rng(seed).permutation(np.unique(characters[~is_test]))
    for_bound, for_prior = (
        np.isin(characters, background[:400]),
        np.isin(characters, background[400:]),
    )
    # The prior may train on any episodes. Wide ones teach more per image than 5-way ones.
    tasks = sample_tasks(
        *with_rotations(images[for_prior], characters[for_prior]),
        10 if quick else 4500,
        n_ways=40,
        n_queries=1,
        holdout=0,
        random_state=seed,
    )
    tasks += sample_tasks(
        images[for_bound],
        4 * characters[for_bound],
        10 if quick else 1600,
        holdout=1,
        random_state=seed,
    )
    estimator = PACBUSMetaClassifier(
        module_params={"jitter": 0.08},
        base_learner="prototype",
        batch_size=1,
        max_epochs=1,
        random_state=seed,
    )
    _, seconds = timed(estimator.fit, tasks)
    pool, count = (images[is_test], 4 * characters[is_test]), 10 if quick else 2620
    return {
        "accuracy": estimator.score(sample_tasks(*pool, count, holdout=0, random_state=seed)),
        "fitted certificate": estimator.certificate_(),
        "certify": certify(estimator, sample_tasks(*pool, count, holdout=1, random_state=seed)),
        "fit seconds": seconds,
    }


if __name__ == "__main__":
    args = options(__doc__)
    report(args, "Omniglot 5-way 1-shot", run, args.quick)
