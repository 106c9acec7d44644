"""What users of the first release pickled, and how to ask each pickle for its answers.

The files in release_1 were written by running this script on that release, commit 7f3aa3d. They
are never written again.
"""

import json
import shutil
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.fixes import parse_version
from skorch.callbacks import Callback, Checkpoint, EarlyStopping, LoadInitState
from torch import nn
from toys import blob_tasks, line_pairs, quick

import skmeta
from skmeta import MetaAdaptClassifier, baselines
from skmeta.metrics import certificate_scorer, task_scorer

FOLDER = Path(__file__).parent / "release_1"
SMALL = {"module_params": {"hidden": 4}}
BRIEF = SMALL | {"max_epochs": 1, "random_state": 0}
BLOBS = blob_tasks(16)
NEW_BLOBS = blob_tasks(3, seed=1)
PAIRS = line_pairs(16)
NEW_PAIRS = line_pairs(3, seed=1)
ONE_TASK = blob_tasks(1, shots=8, seed=2)[0]
needs_newer_libraries = pytest.mark.skipif(
    parse_version(sklearn.__version__) < parse_version("1.9") or torch.__version__ < "2.13",
    reason="Pickles do not open on older libraries than those that wrote them.",
)


class Encoder(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.layer = nn.Linear(4, width)

    def forward(self, rows):
        return self.layer(rows).tanh()


def table_tasks(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"price": rng.normal(size=240), "channel": rng.choice(["a", "b"], 240)})
    y = np.where(table["price"] + rng.normal(size=240) > 0, "returned", "kept")
    table.loc[::17, "price"] = np.nan
    ids = np.arange(240) % 12 + 100 * seed
    return skmeta.tasks_from_groups(table, y, ids, support_size=8, random_state=0)


def image_tasks(seed):
    tasks = blob_tasks(6, width=64, seed=seed)
    return [(task.X_support.reshape(-1, 8, 8), task.y_support) for task in tasks]


def table_pipeline():
    columns = make_column_transformer((SimpleImputer(), ["price"]), (OneHotEncoder(), ["channel"]))
    return skmeta.make_task_pipeline(columns, quick(**SMALL)).fit(table_tasks(0))


def search():
    scoring = {"accuracy": task_scorer(accuracy_score), "bound": certificate_scorer()}
    grid = {"kl_weight": [0.1, 1.0], "inner_steps": [1, 2]}
    folds = skmeta.TaskKFold(2)
    return GridSearchCV(quick(**SMALL), grid, cv=folds, scoring=scoring, refit="bound").fit(BLOBS)


def episodes():
    y = np.repeat(np.arange(20), 6)
    X = np.random.default_rng(0).normal(size=(20, 4))[y] + np.sin(np.arange(480)).reshape(-1, 4)
    return skmeta.sample_tasks(X, y, 12, n_ways=2, n_queries=3, random_state=0)


def sequential():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3), nn.Tanh())


def adapted():
    return quick(MetaAdaptClassifier, **SMALL).fit(BLOBS).adapt(*_support(ONE_TASK))


def _support(task):
    return task.X_support, task.y_support


# Each name has how the model was made, and what it is asked about.
MODELS = {
    "pacbus": (
        lambda: quick(kl_weight=0.5, verbose=1, callbacks=[EarlyStopping()], **SMALL).fit(PAIRS),
        NEW_PAIRS,
    ),
    "stability": (lambda: quick(bound="stability", adapt_params="all").fit(PAIRS), NEW_PAIRS),
    "own_module": (lambda: quick(module=Encoder, base_learner="ridge").fit(BLOBS), NEW_BLOBS),
    "sequential": (lambda: quick(module=sequential(), adapt_params="all").fit(BLOBS), NEW_BLOBS),
    "images": (lambda: quick(module_params={"filters": 2}).fit(image_tasks(0)), image_tasks(1)),
    "plain_rows": (lambda: quick(**SMALL).fit(*PAIRS[0]), PAIRS[1][0]),
    "meta_adapt": (lambda: quick(MetaAdaptClassifier, **SMALL).fit(BLOBS), NEW_BLOBS),
    "particles": (
        lambda: quick(MetaAdaptClassifier, base_learner="gibbs", **SMALL).fit(BLOBS),
        NEW_BLOBS,
    ),
    "maml": (lambda: baselines.MAMLClassifier(**BRIEF).fit(BLOBS), NEW_BLOBS),
    "fli": (lambda: baselines.FLIBatchClassifier(**BRIEF).fit(PAIRS), NEW_PAIRS),
    "mlap": (lambda: baselines.MLAPClassifier(**BRIEF).fit(BLOBS), NEW_BLOBS),
    "mr_maml": (lambda: baselines.MRMAMLClassifier(**BRIEF).fit(BLOBS), NEW_BLOBS),
    "prototypical": (lambda: baselines.PrototypicalClassifier(**BRIEF).fit(BLOBS), NEW_BLOBS),
    "table_pipeline": (table_pipeline, table_tasks(1)[:3]),
    "search": (search, NEW_BLOBS),
    "adapted": (adapted, ONE_TASK.X_query),
    "adapted_pipeline": (
        lambda: skmeta.FewShotClassifier(table_pipeline()).fit(*_support(table_tasks(1)[0])),
        table_tasks(1)[0].X_query,
    ),
}


def answers(model, X):
    found = {"probabilities": [part.tolist() for part in model.predict_proba(X)]}
    try:
        is_adapted = isinstance(model, skmeta.FewShotClassifier)
        certificate = model.certificate_() if is_adapted else skmeta.get_certificate(model)
        found["certificate"] = certificate.to_dict()
    except ValueError:
        found["certificate"] = None
    if hasattr(model, "published_bound"):
        found["published"] = model.published_bound()
    return found


def episode_contents(tasks):
    parts = ("X_support", "y_support", "X_query", "y_query")
    return [[getattr(task, name).tolist() for name in parts] + [task.certifiable] for task in tasks]


class StopInEpoch(Callback):
    def __init__(self, phase, epoch):
        self.phase = phase
        self.epoch = epoch

    def on_batch_end(self, net, **_):
        if (net.criterion_.phase, len(net.history)) == (self.phase, self.epoch):
            raise KeyboardInterrupt


def checkpointed(folder, *callbacks):
    checkpoint = Checkpoint(monitor=None, dirname=str(folder))
    callbacks = [checkpoint, LoadInitState(checkpoint), *callbacks]
    settings = {"label_space": "shared", "kl_weight": 0.5, "batch_size": 4, "max_epochs": 4}
    return quick(callbacks=callbacks, **settings, **SMALL)


def write():
    FOLDER.mkdir()
    expected = {}
    for name, (make, X) in MODELS.items():
        model = make()
        joblib.dump(model, FOLDER / f"{name}.joblib", compress=9)
        expected[name] = answers(model, X)
    joblib.dump(episodes(), FOLDER / "episodes.joblib", compress=9)
    expected["episodes"] = episode_contents(episodes())
    joblib.dump(quick(kl_weight=2.0), FOLDER / "unfitted.joblib", compress=9)
    joblib.dump(adapted().certificate_(), FOLDER / "certificate.joblib", compress=9)
    expected["checkpoint"] = answers(checkpointed(FOLDER / "unbroken").fit(PAIRS), NEW_PAIRS)
    shutil.rmtree(FOLDER / "unbroken")
    try:
        checkpointed(FOLDER / "checkpoint", StopInEpoch("posterior", 3)).fit(PAIRS)
    except KeyboardInterrupt:
        (FOLDER / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    import release_cases  # So that the pickles name this module, not __main__.

    release_cases.write()
