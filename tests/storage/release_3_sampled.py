"""Tables whose fit scored only a sample of the certified rows, as the third release stored them.

The files were written by running this script on that release, commit a710fce.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import skmeta

FOLDER = Path(__file__).parent / "release_3"
EXPECTED = FOLDER / "sampled.json"
IDS = np.arange(40).repeat(90)
X = pd.DataFrame({"id": IDS, "t": np.tile(np.arange(90), 40), "x": np.arange(len(IDS)) % 7})
Y = (X["x"] > 3).to_numpy()
NEW = X[:90].assign(id=-1)


def write():
    expected = {}
    for name, weights in {"sampled": None, "sampled_weighted": 1 + X["x"]}.items():
        estimator = skmeta.PACBUSMetaClassifier(
            base_learner="ridge", max_epochs=1, module_params={"hidden": 4}
        )
        model = skmeta.GroupedClassifier("id", estimator, order="t", random_state=0)
        skmeta.save(model.fit(X, Y, weights), FOLDER / f"{name}.safetensors")
        expected[name] = [float(model.certificate_(support_size=size)) for size in (10, 30)]
    EXPECTED.write_text(json.dumps(expected))


if __name__ == "__main__":
    write()
