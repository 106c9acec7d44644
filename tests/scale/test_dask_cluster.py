import os
from pathlib import Path

import joblib
import pytest
import torch
import worker
from sklearn.model_selection import GridSearchCV
from toys import assert_same, blob_tasks, quick

from skmeta import TaskKFold, certify, get_certificate

distributed = pytest.importorskip("distributed")
TASKS, TESTS = blob_tasks(24, noise=1.0), blob_tasks(30, noise=1.0, seed=1)


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client


def test_a_search_predictions_and_certificates_match_one_process(client):
    def results(n_jobs):
        grid = {"kl_weight": [0.1, 10.0]}
        search = GridSearchCV(quick(n_jobs=n_jobs), grid, cv=TaskKFold(2), n_jobs=n_jobs).fit(TASKS)
        numbers = [
            *search.cv_results_["mean_test_score"],
            get_certificate(search),
            certify(search, TESTS),
        ]
        return [numbers, *search.predict_proba(TESTS)]

    with joblib.parallel_config(backend="dask"), distributed.get_task_stream(client) as stream:
        found = results(2)
    assert len(stream.data) >= 6
    assert_same(found, results(1), atol=1e-5)


@pytest.mark.parametrize("name", ["regressor", *worker.TABLES])
def test_regressors_and_tables_match_one_process(client, name):
    with joblib.parallel_config(backend="dask"), distributed.get_task_stream(client) as stream:
        found = worker.results(name, n_jobs=2)
    assert len(stream.data) >= 2
    assert_same(found, worker.results(name), atol=1e-6)


def test_a_lost_worker_gives_the_right_certificate_or_an_error(client, tmp_path):
    flag, parent = str(tmp_path / "armed"), os.getpid()

    class Mortal(torch.nn.Linear):
        def forward(self, x):
            if os.getpid() != parent and os.path.exists(flag):
                os.remove(flag)
                os._exit(1)
            return super().forward(x)

    estimator = quick(module=Mortal(4, 4)).fit(TASKS)
    expected = certify(estimator, TESTS)
    Path(flag).touch()
    try:
        with joblib.parallel_config(backend="dask"):
            found = certify(estimator, TESTS, n_jobs=2)
    except (distributed.KilledWorker, distributed.CancelledError):
        found = None
    assert not Path(flag).exists()
    assert found is None or (found.n, found) == (30, pytest.approx(expected))
