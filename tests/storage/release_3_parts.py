"""Things other than plain models that users pickle, and what each answers.

Running this script on commit a710fce wrote release_3/parts.pickle. It is never written again.
"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.preprocessing import StandardScaler
from torch import nn
from toys import blob_tasks, line_pairs, number_pairs, quick

import skmeta
from skmeta import losses

PATH = Path(__file__).parent / "release_3" / "parts.pickle"
BLOBS = blob_tasks(12)
X, Y = line_pairs(1, rows=120)[0][0], np.arange(120) % 2


def fitted_with_scripted_module():
    torch.manual_seed(0)
    return quick(module=torch.jit.script(nn.Linear(4, 3))).fit(BLOBS[:8])


def predictions(model):
    return np.concatenate(model.predict_proba(BLOBS[8:]))


def rows(tasks):
    return np.concatenate([np.asarray(task.X_query, float) for task in tasks])


def constant(X_support, y_support, X_query):
    return np.zeros(len(X_query), int)


def certified_on(pairs):
    return lambda loss: float(skmeta.certify(constant, pairs, loss=loss))


def largest_error(y_true, y_pred):
    return np.abs(y_true - y_pred).max()


PARTS = {
    "scripted module": (fitted_with_scripted_module, predictions),
    "cost": (lambda: losses.Cost([[0, 3], [1, 0]]), certified_on(line_pairs(9))),
    "custom loss": (lambda: losses.Custom(largest_error, 0, 2), certified_on(line_pairs(9))),
    "tolerance": (lambda: losses.Tolerance(9), certified_on(number_pairs(9))),
    "squared error": (lambda: losses.SquaredError(30), certified_on(number_pairs(9))),
    "estimate": (
        lambda: skmeta.cross_val_estimate(quick(), BLOBS, cv=2),
        lambda estimate: list(str(estimate).encode()),
    ),
    "episodes": (
        lambda: skmeta.sample_tasks(X, Y, 3, n_ways=2, n_shots=2, novel="rows", random_state=0),
        rows,
    ),
    "tasks of a table": (
        lambda: skmeta.tasks_from_groups(pd.DataFrame(X), Y, np.arange(120) % 3, support_size=9),
        rows,
    ),
    "step": (
        lambda: skmeta.TaskTransformer(StandardScaler(), random_state=0).fit(BLOBS),
        lambda step: rows(step.transform(BLOBS)),
    ),
}


if __name__ == "__main__":
    import release_3_parts  # So that the pickle names this module, and not __main__.

    made = {name: make() for name, (make, _) in release_3_parts.PARTS.items()}
    stored = {name: (pickle.dumps(part), PARTS[name][1](part)) for name, part in made.items()}
    PATH.write_bytes(pickle.dumps(stored))
