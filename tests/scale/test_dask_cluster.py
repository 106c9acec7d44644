import os
from pathlib import Path

import joblib
import numpy as np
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
    *scores, fitted_certificate, new_certificate = found[0]
    assert min(scores) > 0.5  # Guessing scores a third.
    assert 0.2 < fitted_certificate < 0.6 and 0.2 < new_certificate < 0.6


@pytest.mark.parametrize("name", ["regressor", *worker.TABLES])
def test_regressors_and_tables_match_one_process(client, name):
    with joblib.parallel_config(backend="dask"), distributed.get_task_stream(client) as stream:
        found = worker.results(name, n_jobs=2)
    assert len(stream.data) >= 2
    assert_same(found, worker.results(name), atol=1e-6)
    *answers, certificate = found
    assert np.ptp(answers) > 0.1 and certificate > 0.1  # Constants would match too.


def test_a_lost_worker_costs_at_most_one_retry_and_never_changes_the_certificate(client, tmp_path):
    flag, parent = str(tmp_path / "armed"), os.getpid()

    class Mortal(torch.nn.Linear):
        def forward(self, x):
            if os.getpid() != parent and os.path.exists(flag):
                os.remove(flag)
                os._exit(1)
            return super().forward(x)

    estimator = quick(module=Mortal(4, 4)).fit(TASKS)
    expected = certify(estimator, TESTS)
    assert 0.2 < expected.empirical < expected < 0.6  # Guessing errs two times in three.

    def certify_on_the_cluster():
        with joblib.parallel_config(backend="dask"):
            return certify(estimator, TESTS, n_jobs=2)

    Path(flag).touch()
    try:
        found = certify_on_the_cluster()
    except (distributed.KilledWorker, distributed.CancelledError):  # Its inputs went with it.
        client.wait_for_workers(2, timeout=120)
        found = certify_on_the_cluster()
    assert not Path(flag).exists()
    assert found.n == 30
    assert (found.empirical, found) == pytest.approx((expected.empirical, expected))
