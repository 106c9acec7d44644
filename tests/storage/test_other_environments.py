"""Stored models under other versions of Python and scikit-learn, and in other tools' hands."""

import pickle
import sys
from functools import partial

import numpy as np
import pytest
import sklearn
import skops.io
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler
from toys import blob_tasks, quick

import skmeta
from skmeta.data.fingerprints import stable_digest

TASKS = blob_tasks(8)


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_digest_is_the_released_one_whatever_pickles_default(protocol, monkeypatch):
    monkeypatch.setattr(pickle, "dumps", partial(pickle.dumps, protocol=protocol))
    assert (
        stable_digest(("tasks", np.arange(5, dtype=np.uint64)))
        == "741b5c841c100b23ce3d72eb39123f62"
    )


def test_an_intact_file_whose_step_is_gone_is_not_called_corrupt(tmp_path, monkeypatch):
    skmeta.save(skmeta.make_task_pipeline(StandardScaler(), quick()).fit(TASKS), tmp_path / "model")
    skmeta.load(tmp_path / "model")
    monkeypatch.delattr(sys.modules[StandardScaler.__module__], "StandardScaler")
    with pytest.raises(ValueError, match=r"is intact.*StandardScaler.*scikit-learn \d"):
        skmeta.load(tmp_path / "model")


def test_a_request_for_metadata_survives_a_file(tmp_path):
    with sklearn.config_context(enable_metadata_routing=True):
        model = quick().set_score_request(sample_weight="importance")
    skmeta.save(GridSearchCV(model, {"lr": [0.01]}, cv=2).fit(TASKS), tmp_path / "search")
    search = skmeta.load(tmp_path / "search")
    for loaded in search.estimator, search.best_estimator_:
        assert loaded.get_metadata_routing().score.requests == {"sample_weight": "importance"}


def test_skops_is_told_of_our_own_safe_format():
    with pytest.raises(TypeError, match=r"Use skmeta\.save"):
        skops.io.dumps(quick().fit(TASKS))
