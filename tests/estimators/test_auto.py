"""What "auto" picks, on the kinds of problem that it once got wrong."""

import numpy as np
import pytest
from sklearn.metrics import log_loss
from toys import blob_tasks, line_pairs, quick

from skmeta import Task
from skmeta.datasets import make_circle_tasks
from skmeta.estimators.base import fitted_of
from skmeta.fitting.auto import max_epochs_after_trial
from skmeta.metrics import task_scorer
from skmeta.networks.batch import Stage, cut_batches


def panels(n_tasks, seed):
    """Each task's rows share features that tell nothing, but by which it can be recognised."""
    rng = np.random.default_rng(seed)
    X = np.repeat(rng.normal(size=(n_tasks, 1, 8)), 8, axis=1)
    y = rng.normal(size=(n_tasks, 1)) + rng.normal(size=(n_tasks, 8)) > 0
    return [Task(a[:3], b[:3], a[3:], b[3:]) for a, b in zip(X, y, strict=True)]


def test_training_is_cut_short_where_it_would_learn_the_tasks_by_heart():
    settings = {"label_space": "shared", "batch_size": 32}
    auto = quick(max_epochs="auto", **settings).fit(panels(128, 0))
    long = quick(max_epochs=100, **settings).fit(panels(128, 0))
    scorer = task_scorer(log_loss, response_method="predict_proba")
    assert auto.max_epochs_["prior"] < 50
    assert scorer(auto, panels(100, 1)) < scorer(long, panels(100, 1))


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        (np.linspace(1, 0.5, 25), 100),
        (np.r_[1, 0.7, 0.5, np.linspace(0.5, 0.499, 6)], 18),
        (np.r_[1, 0.7, 0.5, np.linspace(0.6, 0.9, 6)], 6),
    ],
    ids=["still falling", "levelled off", "turned upward"],
)
def test_the_trial_run_sets_the_epochs(losses, expected):
    assert max_epochs_after_trial(100, 25, losses) == expected


@pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")
def test_one_labelled_row_moves_a_prediction_less_than_many():
    estimator = quick(label_space="shared", max_epochs=5).fit(line_pairs(32))
    row = [0.5, 0.0, 0.0]
    tasks = [Task([row] * n, [label] * n, [row]) for n in (1, 200) for label in (0, 1)]
    one_no, one_yes, many_no, many_yes = (p[0, 1] for p in estimator.predict_proba(tasks))
    assert 0 < one_yes - one_no < (many_yes - many_no) / 3


def test_few_circles_share_their_labels_and_arbitrary_classes_do_not():
    for seed in range(5):
        circles = make_circle_tasks(32, n_queries=50, random_state=seed)
        assert quick(max_epochs=0).fit(circles).label_space_ == "shared"
        assert quick(max_epochs=0).fit(blob_tasks(32, seed=seed)).label_space_ == "per_task"


def test_a_pair_is_cut_anew_at_every_step_of_training():
    pairs = line_pairs(4)
    packed = fitted_of(quick(max_epochs=0).fit(pairs)).packer("score").pack([Task(*pairs[0])], [0])
    batches = [next(cut_batches(packed, Stage.RAW, (1, 1), True, seed)) for seed in range(20)]
    assert len({frozenset(batch.support.index.flat) for batch in batches}) == 20


@pytest.mark.parametrize(
    ("params", "name"),
    [
        ({"kl_weight": 1.0, "prior_size": 1.0}, "kl_weight"),
        ({"kl_weight": np.inf, "stability_weight": 1.0}, "stability_weight"),
        ({"kl_weight": 1.0, "stability_weight": 1.0, "inner_steps": 0}, "stability_weight"),
    ],
)
def test_a_weight_that_can_have_no_effect_warns(params, name):
    with pytest.warns(UserWarning, match=f"^{name} has no effect"):
        quick(**params).fit(blob_tasks(8))
