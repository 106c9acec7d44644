"""What the estimators share: parameters, and the scikit-learn methods."""

from abc import ABC, abstractmethod
from copy import copy, deepcopy
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from ..bounds import Certificate
from ..bounds._evidence import Evidence
from ..nn.body import Body
from ..nn.default_module import default_module
from ..nn.learners.base import Learner
from ..nn.model import MetaModel
from ..nn.network import Network
from ..nn.probing import choose_task_strategy, own_module
from ..nn.runtime import PrivateRandomness, Stream, derive_seed, own_autograd
from ..tasks.packing import Purpose
from ..tasks.rows import to_numpy
from ..tasks.task import holds_tasks
from ..training.callbacks import check_callbacks
from ..training.losses import TaskLoss
from ..training.objectives import PosteriorObjective
from .claims import task_evidence
from .fitted import Blueprint, Fitted, group_mean, over_classes
from .fitting import Fit, Trained
from .params import COMMON_RULES, Rule, check_params

if TYPE_CHECKING:
    from .few_shot import FewShotClassifier

_ROW_CHECKS: dict[str, Any] = {"accept_sparse": "csr", "allow_nd": True}


@dataclass(eq=False, repr=False)
class BaseMetaClassifier(ClassifierMixin, BaseEstimator, ABC):
    """Validates and orchestrates. A subclass supplies a base learner and its objectives."""

    module: Any = None
    _: KW_ONLY
    module_params: dict[str, Any] | None = None
    adapt_params: str | list[str] = "head"
    inner_steps: int = 5
    inner_lr: float | str = "auto"
    head_init: str = "auto"
    label_space: str = "auto"
    support_size: int | float | None = None
    prior_size: float | str = "auto"
    prior_std: float | str = "auto"
    max_epochs: int | str = "auto"
    batch_size: int = 16
    max_queries: int | None = 64
    lr: float = 0.01
    optimizer: Any = torch.optim.Adam
    optimizer_params: dict[str, Any] | None = None
    callbacks: list[Any] | None = None
    device: Any = "cpu"
    verbose: int = 0
    n_jobs: int | None = None
    distributed: bool = False
    random_state: Any = None

    _rules: ClassVar[dict[str, Rule]] = COMMON_RULES

    def fit(self, X: Any, y: Any = None) -> Self:
        """Meta-train on the tasks ``X``, and keep the losses that `certificate_` needs.

        Parameters
        ----------
        X : list of tasks, or array-like of rows
            A task is a `Task`, a tuple in the order of its fields, an ``(X, y)`` pair or a torch
            Dataset. The list may be any sequence, also one that loads tasks on demand.
        y : array-like, optional
            The labels, if ``X`` holds rows. The estimator is then an ordinary classifier.
            With tasks, which hold their own labels, it is ignored.
        """
        recipe = self._unfitted_copy()
        check_params(recipe)
        check_callbacks(recipe.callbacks)
        recipe._check_settings(on_rows=not holds_tasks(X))
        result = recipe._unfitted_copy()
        with own_autograd():
            run = Fit(recipe)
            if holds_tasks(X):
                result._adopt(run.on_tasks(X))
            else:
                X, y = result._validate_rows(X, y, ensure_min_samples=2)
                check_classification_targets(y)
                result._adopt(run.on_rows(X, y))
                result.classes_ = np.unique(y)
        result.prior_net_ = run.nets["prior"]
        result.net_ = run.nets.get("posterior", result.prior_net_)
        for name in [name for name in vars(self) if _is_fitted_attribute(name)]:
            delattr(self, name)
        for name in filter(_is_fitted_attribute, vars(result)):
            setattr(self, name, getattr(result, name))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Adapt to each task's support, and label its queries; for a pair, all of its rows.

        Returns a 1-D object array with one array of labels per task. After ``fit(X, y)``, ``X``
        may be rows, and the result is their labels.
        """
        check_is_fitted(self)
        if not holds_tasks(X):
            best = self._row_probabilities(X).argmax(1)
            return self.classes_[best]
        answers, _ = self._fitted.answers(X, "predict", self.device, self.n_jobs)
        return _object_array([answer.labels for answer in answers])

    def predict_proba(self, X: Any) -> np.ndarray:
        """As `predict`, with an array of shape (rows, classes) for each task.

        The columns are ``classes_`` if labels are shared, else ``np.unique(task.y_support)``.
        """
        check_is_fitted(self)
        if not holds_tasks(X):
            return self._row_probabilities(X)
        answers, _ = self._fitted.answers(X, "predict", self.device, self.n_jobs)
        if self.label_space_ == "shared":
            spread = (over_classes(a.probabilities, a.classes, self.classes_) for a in answers)
            return _object_array([probabilities for _, probabilities in spread])
        return _object_array([answer.probabilities for answer in answers])

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean accuracy on the tasks' queries, with each group counting once."""
        check_is_fitted(self)
        if not holds_tasks(X):
            return float(super().score(X, y, sample_weight))
        errors, groups = self._fitted.errors(X, self.device, self.n_jobs)
        return 1 - group_mean(errors, groups, sample_weight)

    def adapt(self, X: Any, y: Any) -> "FewShotClassifier":
        """An ordinary classifier for one task, adapted to its labelled rows."""
        from .few_shot import FewShotClassifier

        return FewShotClassifier(self).fit(X, y)

    def certificate_(
        self, delta: float = 0.05, *, n_candidates: int = 1, error_above: float | None = None
    ) -> Certificate:
        """Bound the expected error on a new task, from the losses kept at `fit`.

        Parameters
        ----------
        delta : float in (0, 1)
            The chance that the bound may fail.
        n_candidates : int
            How many fits, listed in advance, this one was chosen among. `get_certificate` counts
            them for a search.
        error_above : float in [0, 1], optional
            Bound the share of tasks whose measured error exceeds this level instead.
        """
        check_is_fitted(self)
        if isinstance(self._fitted.evidence, str):
            raise ValueError(self._fitted.evidence)
        return self._fitted.evidence.certificate(delta, n_candidates, error_above)

    def set_params(self, **params: Any) -> Self:
        """Set parameters, also as ``module__x``, ``optimizer__x`` and ``callbacks__name__x``."""
        prefixes = ("module__", "optimizer__", "callbacks__")
        super().set_params(**{k: v for k, v in params.items() if not k.startswith(prefixes)})
        for key, value in params.items():
            owner, _, name = key.partition("__")
            if key.startswith("callbacks__"):
                self.callbacks = _with_callback_param(self.callbacks, name, value)
            elif key.startswith(prefixes):
                setattr(
                    self,
                    f"{owner}_params",
                    (getattr(self, f"{owner}_params") or {}) | {name: value},
                )
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters; with ``deep``, also ``module__x`` and ``optimizer__x``."""
        params = super().get_params(deep)
        for owner in ("module", "optimizer"):
            if deep and isinstance(nested := params[f"{owner}_params"], dict):
                params |= {f"{owner}__{name}": value for name, value in nested.items()}
        return params

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def _unfitted_copy(self) -> Self:
        twin = copy(self)
        for name, value in vars(self).items():
            if _is_fitted_attribute(name):
                delattr(twin, name)
            elif isinstance(value, dict | list):
                setattr(twin, name, copy(value))
        return twin

    def _adopt(self, fitted: Fitted) -> None:
        self._fitted = fitted
        classes, row_format = fitted.blueprint.classes, fitted.blueprint.row_format
        self.label_space_ = "per_task" if classes is None else "shared"
        if classes is not None:
            self.classes_ = classes
        if not hasattr(self, "n_features_in_"):
            self.n_features_in_ = row_format.shape[0]
            if row_format.columns:
                self.feature_names_in_ = np.array(row_format.columns, dtype=object)

    def _validate_rows(self, X: Any, y: Any, **checks: Any) -> Any:
        if y is None and isinstance(X, list) and len(X) == 2 and np.ndim(X[0]) > np.ndim(X[1]):
            raise ValueError("This looks like a single task. Pass a list of them: [(X, y), ...].")
        if y is None and isinstance(X, list) and isinstance(X[0], tuple):
            raise ValueError(
                "These look like (X, y) pairs whose X is 1-D. Give each X one row per example; "
                "for a single feature, use X.reshape(-1, 1)."
            )
        if isinstance(X, list) and isinstance(y, list) and y and np.size(y[0]) > 1:
            raise ValueError("y holds arrays of labels. For tasks, pass list(zip(X, y)) alone.")
        X, y = (to_numpy(v) if isinstance(v, Tensor) else v for v in (X, y))
        return validate_data(self, X, y, **_ROW_CHECKS, **checks)

    def _row_probabilities(self, X: Any) -> np.ndarray:
        fitted = self._fitted
        if fitted.row_weights is None:
            raise ValueError(
                "This estimator was fitted on tasks, so it needs a support to predict from. Pass a "
                "list of tasks, or call adapt(X_support, y_support).predict(X)."
            )
        rows = fitted.read_rows(self._validate_rows(X, "no_validation", reset=False))
        values = fitted.predictor.on(self.device).probabilities_of_rows(fitted.row_weights, rows)
        assert fitted.blueprint.classes is not None
        return over_classes(values, fitted.blueprint.classes, self.classes_)[1]

    # The steps of `Fit` that depend on the estimator.

    @abstractmethod
    def _learner(self, network: Network, blueprint: Blueprint) -> Learner: ...

    @abstractmethod
    def _posterior_objective(
        self, task_loss: TaskLoss, n_samples: int, pays: bool
    ) -> PosteriorObjective | None:
        """None keeps the prior's mean, and certifies it as held out. ``pays`` is the default."""

    def _task_loss(self, n_tasks: int) -> TaskLoss:
        return TaskLoss()

    def _check_settings(self, on_rows: bool) -> None:
        """Refuse combinations of parameters that cannot work."""

    def _refusal(self) -> str | None:
        """Why these settings have no certificate."""
        return None

    @property
    def _purpose(self) -> Purpose:
        return "score"

    @property
    def _predictor(self) -> str:
        return "draw"

    @property
    def _derivative_order(self) -> int:
        return 1

    @property
    def _bounds_weights(self) -> bool:
        return False

    def _labels_are_shared(self) -> bool | None:
        return {"shared": True, "per_task": False}.get(self.label_space)

    def _starts_from_prototypes(self, network: Network) -> bool:
        return (
            network.n_classes is None if self.head_init == "auto" else self.head_init == "prototype"
        )

    def _free_params(self, params: dict[str, Any]) -> set[str]:
        """Of these settings, those that act on the posterior alone, so choosing them is free."""
        return set()

    def _user_module(self, seed: int) -> nn.Module | None:
        if self.module is None:
            return None
        return own_module(self.module, self.module_params or {}, derive_seed(seed, Stream.INIT))

    def _default_module(self, shape: tuple[int, ...], seed: int) -> nn.Module:
        smooth = self._bounds_weights and self.adapt_params not in ("head", ["head"])
        with PrivateRandomness(derive_seed(seed, Stream.INIT)):
            return default_module(shape, smooth, self.module_params or {}).eval()

    def _assemble(
        self, body: Body, width: int, blueprint: Blueprint, probe: Tensor, feature_norm: float
    ) -> MetaModel:
        classes = blueprint.classes
        n_classes = None if classes is None else len(classes)
        network = Network(body, width, n_classes, self.adapt_params, self._bounds_weights)
        learner = self._learner(network, blueprint)
        if body.names and (network.body_adapts or self._predictor == "gibbs"):
            choose_task_strategy(body, probe, self._derivative_order if network.body_adapts else 0)
        return MetaModel(network, learner, classes, feature_norm)

    def _evidence(self, trained: Trained) -> Evidence:
        losses, data = trained.measure("errors", self.n_jobs), trained.data
        return task_evidence(
            trained.kind, losses, data.census, data.bound, divergence=trained.divergence
        )


def _is_fitted_attribute(name: str) -> bool:
    return name == "_fitted" or (name.endswith("_") and not name.startswith("__"))


def _object_array(values: list[np.ndarray]) -> np.ndarray:
    return np.fromiter(values, dtype=object, count=len(values))


def _with_callback_param(callbacks: Any, key: str, value: Any) -> list[Any]:
    copies, (name, _, param) = deepcopy(list(callbacks or [])), key.partition("__")
    named: dict[str, Any] = dict(
        (item[0], item[1]) if isinstance(item, tuple | list) else (type(item).__name__, item)
        for item in copies
    )
    if name not in named or not param:
        raise ValueError(
            f"Cannot set callbacks__{key}: use callbacks__<name>__<parameter>, with a name from "
            f"{list(named)}."
        )
    named[name].set_params(**{param: value})
    return copies
