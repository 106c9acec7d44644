import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.preprocessing import normalize
from toys import assert_same, blob_tasks, quick

from skmeta import PACBUSMetaClassifier, load, sample_tasks, save
from skmeta.fitting.objectives import perceptron_decay

IMAGES = np.random.default_rng(0).integers(256, size=(6, 12, 8, 8), dtype=np.uint8)
LABELS = np.arange(12) % 2


def image_tasks(X=IMAGES):
    return [(rows[:4], LABELS[:4], rows[4:], LABELS[4:]) for rows in X]


@pytest.mark.parametrize("adapt_params", ["head", "all"])
def test_square_grey_images_get_the_cnn_with_or_without_a_channel(adapt_params, tmp_path):
    settings = {"module_params": {"filters": 3, "jitter": 0.1}, "adapt_params": adapt_params}
    bare, with_channel = image_tasks(), image_tasks(IMAGES[:, :, None])
    first, second = (quick(max_epochs=1, **settings).fit(t) for t in (bare, with_channel))
    save(first, tmp_path / "model")
    assert_same(load(tmp_path / "model").predict_proba(bare), first.predict_proba(bare))
    # The order of training and its noise do not depend on the rows' shape.
    assert_same(first.predict_proba(bare), second.predict_proba(with_channel))


@pytest.mark.parametrize("filters", [(3, 5), np.array([3, 5]), [np.int64(3), 5]])
def test_the_cnn_takes_a_width_for_each_block(filters, tmp_path):
    estimator = quick(module_params={"filters": filters}, max_epochs=1).fit(image_tasks())
    save(estimator, tmp_path / "model")
    assert load(tmp_path / "model").net_.module_.network.width == 5 * 2 * 2


@pytest.mark.parametrize("value", [0, -1, True, None, 4.0, "4", range(2, 4), [4, 0], [[4]]])
def test_a_bad_width_is_refused_by_name(value):
    for name, tasks in (("hidden", blob_tasks(4)), ("filters", image_tasks())):
        with pytest.raises(ValueError, match=f"{name} must be a positive integer"):
            quick(module_params={name: value}).fit(tasks)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"filters": []}, "filters must be"),
        ({"jitter": -1}, "jitter must be"),
        ({"hidden": 4}, r"built-in CNN, whose module_params are \['filters', 'jitter'\]"),
    ],
)
def test_other_bad_module_params_are_refused(params, message):
    with pytest.raises(ValueError, match=message):
        quick(module_params=params).fit(image_tasks())


def test_the_whole_cnn_adapts_from_class_means_without_diverging():
    digits = load_digits()
    sizes = {"n_queries": 2, "novel": "rows", "holdout": 0, "random_state": 0}
    tasks = sample_tasks(digits.images, digits.target, 128, **sizes)
    estimator = PACBUSMetaClassifier(
        module_params={"filters": 16},
        adapt_params="all",
        batch_size=8,
        max_epochs=3,
        random_state=0,
    )
    assert estimator.fit(tasks).score(tasks) > 0.55  # Guessing gives 0.2.


def test_the_perceptron_is_shrunk_harder_on_embeddings_than_on_other_wide_rows():
    def total_decay(X):
        tasks = sample_tasks(X, np.arange(len(X)) % 10, 4, n_queries=2, holdout=0, random_state=0)
        model = quick(max_epochs=1).fit(tasks).net_.module_
        return perceptron_decay(model, n_rows=100, same_classes=False).sum()

    rows = np.random.default_rng(0).normal(size=(100, 128))
    assert total_decay(normalize(rows)) > 5 * total_decay(rows)
