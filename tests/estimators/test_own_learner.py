"""A user's `HeadLearner` works like a built-in one, and one that leaks is refused."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from toys import assert_same, blob_tasks, line_pairs, number_pairs, quick, ragged_tasks

import skmeta
from skmeta import PACBUSMetaRegressor
from skmeta.learners import HeadLearner, check_learner

TASKS = blob_tasks(16)
TESTS = blob_tasks(4, seed=1)


class Means(HeadLearner):
    def __init__(self, shrinkage=0.5):
        self.shrinkage = shrinkage

    def initial_parameters(self, n_features, n_outputs):
        return {"log_scale": 0.01 * torch.randn(1, 1)}

    def adapt(self, parameters, features, targets, mask):
        return {"means": targets.mT @ features / (targets.sum(1)[..., None] + self.shrinkage)}

    def predict(self, parameters, state, features):
        distances = (features[:, :, None] - state["means"][:, None]).square().sum(3)
        return -distances * parameters["log_scale"].exp()


class SupportMean(HeadLearner):
    def adapt(self, parameters, features, targets, mask):
        return {"mean": targets.sum(1, keepdim=True) / mask.sum(1, keepdim=True)}

    def predict(self, parameters, state, features):
        means = state["mean"] + 0 * features[..., :1]
        return means, torch.ones_like(means)


def test_it_answers_as_its_formula_does():
    identity = torch.nn.Identity()
    estimator = quick(base_learner=Means(), module=identity, label_space="per_task").fit(TASKS)
    task = TESTS[0]
    means = np.stack([task.X_support[task.y_support == c].sum(0) / 4.5 for c in range(3)])
    nearest = np.square(task.X_query[:, None] - means).sum(2).argmin(1)
    assert list(estimator.predict([task])[0]) == list(nearest)


def test_a_regressor_gets_standardised_targets_and_answers_in_the_users_units():
    estimator = quick(PACBUSMetaRegressor, base_learner=SupportMean()).fit(number_pairs(12))
    adapted = estimator.adapt(np.zeros((12, 3)), np.arange(12.0))
    assert adapted.predict(np.ones((2, 3))) == pytest.approx([5.5, 5.5], abs=1e-3)


@pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")
@pytest.mark.parametrize(
    "params", [{}, {"kl_weight": 0.2, "stability_weight": 0.1}, {"predictor": "gibbs"}], ids=str
)
def test_it_trains_is_certified_and_comes_back_from_a_file_or_a_pickle(params, tmp_path):
    state = torch.get_rng_state()
    estimator = quick(base_learner=Means(2.0), **params).fit(TASKS)
    assert torch.equal(state, torch.get_rng_state())
    assert estimator.score(TESTS) > 0.7 and estimator.certificate_().n == 8
    ragged = ragged_tasks()
    together = estimator.predict_proba(ragged)
    assert_same([estimator.predict_proba([task])[0] for task in ragged], together, atol=1e-4)

    path = tmp_path / "model"
    skmeta.save(estimator, path)
    for twin in (
        skmeta.load(path, base_learner=Means),
        skmeta.load(path, trusted=[f"{__name__}.Means"]),
        pickle.loads(pickle.dumps(estimator)),
    ):
        assert twin.base_learner.shrinkage == 2.0
        assert_same(twin.predict_proba(ragged), together)
        assert twin.certificate_() == estimator.certificate_()
    task = TESTS[0]
    skmeta.save(estimator.adapt(task.X_support, task.y_support), path)
    adapted = skmeta.load(path, base_learner=Means)
    assert_same(adapted.predict_proba(task.X_query), estimator.predict_proba([task])[0], atol=1e-4)


def test_load_needs_the_same_learner(tmp_path):
    path = tmp_path / "model"
    skmeta.save(quick(base_learner=Means()).fit(TASKS), path)
    with pytest.raises(ValueError, match=r"runs no code.*base_learner="):
        skmeta.load(path)
    with pytest.raises(ValueError, match="learner is not the one"):
        skmeta.load(path, base_learner=Means(9.0))


def test_a_search_sets_its_arguments_and_pays_for_them():
    grid = {"base_learner__shrinkage": [0.1, 1.0, 5.0]}
    search = GridSearchCV(quick(base_learner=Means()), grid, cv=2).fit(TASKS)
    assert len(set(search.cv_results_["mean_test_score"])) > 1
    assert skmeta.get_certificate(search).n_candidates == 3


def test_changing_it_after_fit_leaves_the_certified_predictor_alone():
    estimator = quick(base_learner=Means()).fit(TASKS)
    before = estimator.predict_proba(TESTS)
    assert_same(estimator.set_params(base_learner__shrinkage=50).predict_proba(TESTS), before)


class Faulty(Means):
    def __init__(self, fault):
        self.fault = fault
        self.shrinkage = 0.5

    def adapt(self, parameters, features, targets, mask):
        state = super().adapt(parameters, features, targets, mask)
        self.last = state["means"]
        if self.fault == "in place":
            features *= 2
        extra = {
            "between tasks": (features * mask).sum((0, 1)) / mask.sum(),
            "padded rows": features.mean(1, keepdim=True),
            "padded classes": 1 / targets.shape[2],
            "is random": torch.randn_like(state["means"]),
            "NaN": float("nan"),
        }
        return {"means": state["means"] + extra.get(self.fault, 0)}

    def predict(self, parameters, state, features):
        if self.fault == "between queries":
            features = features - features.mean(1, keepdim=True)
        if self.fault == "remembers":
            state = {"means": self.last}
        logits = super().predict(parameters, state, features)
        return {"shape": logits.mT, "no gradient": logits.detach()}.get(self.fault, logits)


@pytest.mark.parametrize(
    "fault",
    [
        "between tasks",
        "padded rows",
        "padded classes",
        "between queries",
        "is random",
        "remembers",
        "in place",
        "NaN",
        "shape",
        "no gradient",
    ],
)
def test_check_learner_names_each_fault(fault):
    with pytest.raises(ValueError, match=fault):
        check_learner(Faulty(fault))


def test_fit_refuses_a_learner_that_leaks_but_not_one_that_only_counts_shared_classes():
    with pytest.raises(ValueError, match="leaks between queries"):
        quick(base_learner=Faulty("between queries")).fit(TASKS)
    quick(base_learner=Faulty("padded classes"), label_space="shared").fit(line_pairs(8))
    with pytest.raises(ValueError, match=r"an instance of a skmeta\.learners\.HeadLearner"):
        quick(base_learner=Means).fit(TASKS)
