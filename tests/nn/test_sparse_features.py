"""Many wide, sparse rows are never made dense, and get the answers of dense ones."""

import numpy as np
import pytest
from scipy import sparse
from toys import quick

from skmeta import PACBUSMetaClassifier, PACBUSMetaRegressor, Task, baselines
from skmeta.networks import network

WIDTH = 130


def rows(n_rows, seed):
    rng = np.random.default_rng(seed)
    y = np.arange(n_rows) % 3
    X = rng.random((n_rows, WIDTH)) * (rng.random((n_rows, WIDTH)) < 0.05)
    X[np.arange(n_rows), y] += 1
    X[:, -1] = np.where(rng.random(n_rows) < 0.05, 9999, rng.normal(size=n_rows))
    X[-1] = 0
    return sparse.csr_matrix(X), y


TASKS = [Task(*rows(9, seed), *rows(9, 50 + seed)) for seed in range(8)]
ESTIMATORS = {
    "shared": quick(label_space="shared"),
    "from class means": quick(label_space="per_task"),
    "fixed step, no layers": quick(inner_lr=0.01, module_params={"hidden": []}),
    "ridge": quick(base_learner="ridge"),
    "prototype": quick(base_learner="prototype"),
    "a draw per task": quick(PACBUSMetaClassifier, predictor="gibbs", prior_std=0.01),
    "numbers": quick(PACBUSMetaRegressor),
    "variational": baselines.MLAPClassifier(adapt_params="head", max_epochs=1, random_state=0),
}


@pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")
@pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)
def test_sparse_rows_stay_sparse_and_get_the_dense_answers(estimator, monkeypatch):
    estimator.fit(TASKS)
    queries = rows(40, 99)[0]
    for X, y in (rows(70, 98), rows(210, 97)):  # Fewer rows than features, and more.
        dense = estimator.adapt(X.toarray(), y)
        method = "predict_proba" if hasattr(dense, "classes_") else "predict"
        expected = getattr(dense, method)(queries.toarray())
        with monkeypatch.context() as patch:
            patch.setattr(network, "_MOST_DENSE_VALUES", 0)
            patch.delattr(network, "rows_as_tensor")
            found = getattr(estimator.adapt(X, y), method)(queries)
        np.testing.assert_allclose(found, expected, atol=1e-4)
