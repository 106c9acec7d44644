"""Classifiers on sparse rows, which the third release certified and stored without any noise.

The files were written by running this script on that release, commit a710fce.
"""

import json
from pathlib import Path

import numpy as np

import skmeta

FOLDER = Path(__file__).parent / "release_3"
EXPECTED = FOLDER / "sparse.json"
X = 1.0 * (np.random.default_rng(0).random((13, 20, 256)) < 0.05)
Y = np.arange(20) % 2


def answers(estimator):
    return estimator.adapt(X[0, :6], Y[:6]).predict_proba(X[0, 6:])[:, 1].tolist()


def write():
    expected = {}
    for kind in (skmeta.PACBUSMetaClassifier, skmeta.MetaAdaptClassifier):
        estimator = kind(support_size=6, label_space="shared", max_epochs=1, random_state=0)
        estimator.set_params(module_params={"hidden": []}).fit([(rows, Y) for rows in X[1:]])
        name = f"sparse_{kind.__name__}"
        skmeta.save(estimator, FOLDER / f"{name}.safetensors")
        expected[name] = answers(estimator)
    EXPECTED.write_text(json.dumps(expected))


if __name__ == "__main__":
    write()
