"""A step that learned from the certified data is seen through any wrapper, and only then."""

import numpy as np
import pytest
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from toy_tables import regressor
from toys import quick

from skmeta import PACBUSMetaRegressor

RNG = np.random.default_rng(0)
X = np.column_stack([np.tile([-1.0, 1.0], 80), RNG.normal(size=160)])
Y = RNG.normal(size=160)
MODELS = {
    "table": regressor(0, epochs=0, order=None),
    "rows": quick(PACBUSMetaRegressor, max_epochs=0),
}
WRAPPERS = {
    "none": (lambda model: model, lambda last: last),
    "target": (TransformedTargetRegressor, lambda last: last.regressor_),
    "vote": (lambda model: VotingRegressor([("own", model)]), lambda last: last.estimators_[0]),
    "outputs": (MultiOutputRegressor, lambda last: last.estimators_[0]),
    "search": (lambda model: GridSearchCV(model, {}, cv=2), lambda last: last.best_estimator_),
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", WRAPPERS)
def test_the_model_inside_refuses_after_a_step_that_learned(kind, name):
    wrap, inner = WRAPPERS[name]
    y = Y[:, None] if name == "outputs" else Y
    model = inner(make_pipeline(StandardScaler(), wrap(MODELS[kind])).fit(X, y)[-1])
    for ask in (model.certificate_, lambda: model.predict_interval(X)):
        with pytest.raises(ValueError, match="StandardScaler learned from the certified data"):
            ask()


def test_a_transformer_of_the_targets_learns_too():
    wrapped = TransformedTargetRegressor(MODELS["rows"], transformer=StandardScaler()).fit(X, Y)
    with pytest.raises(ValueError, match="StandardScaler learned"):
        wrapped.regressor_.certificate_()


def test_without_such_a_step_there_is_no_word_of_one():
    frozen = FrozenEstimator(StandardScaler().fit(RNG.normal(size=(9, 2))))
    for model in (MODELS["rows"].fit(X, Y), make_pipeline(frozen, MODELS["rows"]).fit(X, Y)[-1]):
        assert "void" not in str(model.certificate_().summary())
