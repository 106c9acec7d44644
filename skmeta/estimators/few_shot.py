"""`FewShotClassifier`: a meta-trained model as an ordinary classifier of one task's rows."""

import warnings
from copy import deepcopy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..bounds import Certificate
from ..bounds._evidence import Evidence
from ..nn.learners.base import Adapted
from ..tasks.labels import join_labels, read_labels
from ..tasks.packing import PackedTasks, Packer
from ..tasks.pipeline import TaskTransformer, transform_rows
from ..tasks.repeats import rows_are_distinctive
from ..tasks.rows import count_rows
from ..tasks.task import Task
from .claims import repeated_rows, row_evidence
from .fitted import Fitted, over_classes
from .wrappers import unwrap_fitted


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """A classifier whose `fit` adapts a meta-trained model to one task.

    It works wherever scikit-learn takes a classifier, and its clones keep the meta-training. Once
    fitted it holds the task's weights, not its rows, and refitting ``estimator`` leaves it as is.

    Parameters
    ----------
    estimator : fitted skmeta estimator, or a pipeline or search that ends in one

    Attributes
    ----------
    classes_ : ndarray
        The support's labels, and with a shared label space those of the head too.
    adaptation_ : dict
        The course of a `MetaAdaptClassifier`'s adaptation. The variational learner gives
        ``"loss"``, ``"kl_to_learned"`` and ``"kl_to_zero"``, with one value per step. The Gibbs
        learner gives ``"adapted_meta_loss"``, ``"standard_meta_loss"``, ``"hyper_kl"``, ``"kl"``,
        ``"tau"`` and ``"gamma"``. Both give ``"scored"``, a mask of the rows in the certificate.
    """

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any) -> Self:
        """Adapt to the labelled rows, all of which are the task's support."""
        found = unwrap_fitted(self.estimator, "FewShotClassifier")
        steps = [s.transformer_ if isinstance(s, TaskTransformer) else s for s in found.steps]
        fitted, device = found.estimator._fitted, found.estimator.device
        y = read_labels(y, count_rows(X))
        task = Task(transform_rows(steps, X), y)
        packed = Packer(fitted.blueprint.row_format, None, "support").pack([task], [0])
        fitted.warn_if_uncertified(len(y), int(packed.n_classes[0]))
        outputs, classes = _outputs_and_classes(fitted, packed.labels[0])
        predictor = fitted.predictor.on(device)
        adapted = predictor.adapt_one(predictor.model.relabel(packed))
        evidence: Evidence | str = _NO_TASK_CERTIFICATE
        if "scored" in adapted.report:
            answers = predictor.probabilities_of_rows(adapted.weights, packed.rows).argmax(1)
            evidence = _task_evidence(fitted, packed, adapted, y, outputs[answers])

        self._fitted, self._device, self._steps = fitted, device, deepcopy(steps)
        self._weights, self._outputs, self._evidence = adapted.weights, outputs, evidence
        self.classes_ = classes
        self.adaptation_ = {
            name: value[0].numpy() if value.ndim > 1 else value.item()
            for name, value in adapted.report.items()
            if name != "divergence"
        }
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(self, name):
                delattr(self, name)
            if hasattr(source := (steps or [found.estimator])[0], name):
                setattr(self, name, getattr(source, name))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of shape (rows, classes), in the order of ``classes_``."""
        check_is_fitted(self, "classes_")
        rows = self._fitted.read_rows(transform_rows(self._steps, X))
        values = self._fitted.predictor.on(self._device).probabilities_of_rows(self._weights, rows)
        return over_classes(values, self._outputs, self.classes_)[1]

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def certificate_(self, delta: float = 0.05, *, n_candidates: int = 1) -> Certificate:
        """Bound this classifier's error on new rows of its task, from its support alone.

        Needs a `MetaAdaptClassifier`, or the MLAP or variational baseline. If you chose this
        classifier among several by how they did on these rows, pass their number as
        ``n_candidates``.
        """
        check_is_fitted(self, "classes_")
        if isinstance(self._evidence, str):
            raise ValueError(self._evidence)
        return self._evidence.certificate(delta, n_candidates)

    def __sklearn_clone__(self) -> "FewShotClassifier":
        twin = type(self)(self.estimator)
        if hasattr(self, "_metadata_request"):
            twin._metadata_request = deepcopy(self._metadata_request)
        return twin

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Only ``estimator``: its own parameters cannot change without meta-training again."""
        return {"estimator": self.estimator}

    def set_params(self, **params: Any) -> Self:
        """Replace ``estimator``."""
        if nested := [name for name in params if name.startswith("estimator__")]:
            raise ValueError(
                f"{nested} would have no effect on a meta-trained model. Search over the task "
                "estimator instead."
            )
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags


_NO_TASK_CERTIFICATE = (
    "Only MetaAdaptClassifier and the baselines built on it certify one given task. For the "
    "average new task, pass the estimator that this was adapted from to certify or get_certificate."
)


def _outputs_and_classes(fitted: Fitted, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels of the head's outputs, and all the labels that the classifier knows of."""
    outputs = fitted.blueprint.classes
    if outputs is None:
        return labels, labels
    if unknown := sorted(set(labels.tolist()) - set(outputs.tolist())):
        problem = (
            f"The labels {unknown[:10]} are not among the shared labels {outputs[:10].tolist()}"
        )
        if len(unknown) == len(labels):
            raise ValueError(f"{problem}. For new labels, fit with label_space='per_task'.")
        warnings.warn(f"{problem}, and will never be predicted.", stacklevel=3)
    return outputs, np.unique(join_labels([outputs, labels]))


def _task_evidence(
    fitted: Fitted, packed: PackedTasks, adapted: Adapted, y: np.ndarray, answers: np.ndarray
) -> Evidence | str:
    scored = adapted.report["scored"][0].numpy()
    if fitted.seen.saw_support(packed):
        return (
            "The estimator saw these rows in fit, so they cannot certify it. Adapt to a task that "
            "was left out of meta-training."
        )
    if not scored.any():
        return (
            "No class has a row to spare for the certificate. Give at least two rows of a class, "
            "raise holdout_size, or fit with task_bound='pac-bayes'."
        )
    names, counts = np.unique(y[scored], return_counts=True)
    mix = ", ".join(f"{name!r}: {n}" for name, n in zip(names.tolist(), counts, strict=True))
    doubts = [*fitted.seen.doubts(packed.hashes)]
    doubts += repeated_rows(packed.hashes, fitted.seen.distinctive and rows_are_distinctive(packed))
    return row_evidence(
        "draw" if "divergence" in adapted.report else "held-out rows",
        (answers != y)[scored],
        len(names),
        f"new rows of this task, under the class mix of its {scored.sum()} scored rows,",
        (
            "Within each class, the support's rows and future ones are independent and alike.",
            f"Future rows have the class mix of the scored ones ({mix}).",
        ),
        tuple(doubts),
        float(adapted.report.get("divergence", 0.0)),
    )
