"""The rivals in grouped_tables.py: a linear model, LightGBM and GPBoost.

Each takes the training rows and the test rows, which have a column `is_support`. It returns its
outputs for the other test rows, with those supports and with none. Settings and the number of
trees are chosen on a quarter of the training groups, and then every group trains.
"""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

NOT_FEATURES = ["group", "y", "fold", "rank", "is_support"]
TREES = {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 20, "learning_rate": 0.1}
# Fits of numbers are many times quicker, so their search is wider.
SLOPES = {"gaussian": (0, 1, 4), "bernoulli_logit": (0, 3)}
BOOSTING = {
    "gaussian": [
        {"num_leaves": leaves, "learning_rate": 0.1, "line_search_step_length": searches}
        for leaves in (4, 16)
        for searches in (False, True)
    ],
    "bernoulli_logit": [{"num_leaves": 8, "learning_rate": 0.5}],
}


def features(rows):
    return rows.drop(columns=NOT_FEATURES, errors="ignore")


def targets(rows):
    """(rows, classes), one-hot; or (rows, 1) for numbers."""
    if rows["y"].dtype == "category":
        return pd.get_dummies(rows["y"]).to_numpy(float)
    return rows[["y"]].to_numpy()


def in_validation(rows):
    groups = np.random.default_rng(0).permutation(rows["group"].unique())
    return rows["group"].isin(groups[::4]).to_numpy()


def linear(train, test, in_time):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
        remainder=numbers,
    )
    queries = features(test[~test["is_support"]])
    if train["y"].dtype == "category":
        model = make_pipeline(encoder, LogisticRegression(max_iter=2000))
        outputs = model.fit(features(train), train["y"].cat.codes).predict_proba(queries)
    else:
        model = make_pipeline(encoder, RidgeCV(np.logspace(-2, 3, 6)))
        outputs = model.fit(features(train), train["y"]).predict(queries)
    return outputs, outputs


def lightgbm(train, test, in_time):
    """It is given the support's mean label. For an empty support, a second model is not."""
    queries = test[~test["is_support"]]
    if in_time:
        rows = train[~train["is_support"]]
        means = _support_means(train)
    else:
        rows = train
        means = _means_of_random_supports(train)
    informed = _tuned_lightgbm(_beside(rows, means), rows)
    outputs = informed.predict(_beside(queries, _support_means(test)))
    return outputs, _tuned_lightgbm(features(train), train).predict(features(queries))


def _support_means(rows):
    support = rows[rows["is_support"]]
    means = pd.DataFrame(targets(support)).groupby(support["group"].to_numpy()).mean()
    return means.loc[rows["group"][~rows["is_support"]]].to_numpy()


def _means_of_random_supports(rows):
    """Each row gets a support of its own among its group's other rows, so that all rows train."""
    rng = np.random.default_rng(0)
    values = targets(rows)
    means = np.empty_like(values)
    for places in rows.groupby("group").indices.values():
        keys = rng.random((len(places), len(places))) + np.eye(len(places))
        size = rows["is_support"].to_numpy()[places].sum()
        means[places] = values[places][keys.argsort(1)[:, :size]].mean(1)
    return means


def _beside(rows, means):
    return features(rows).assign(**{f"support_{j}": mean for j, mean in enumerate(means.T)})


def _tuned_lightgbm(X, rows):
    import lightgbm as lgb

    y = rows["y"]
    objective = {"objective": "l2"}
    if y.dtype == "category":
        objective = {"objective": "multiclass", "num_class": len(y.cat.categories)}
        y = y.cat.codes
    held = in_validation(rows)
    trials = []
    for leaves in (4, 16):
        settings = TREES | objective | {"num_leaves": leaves}
        model = lgb.train(
            settings,
            lgb.Dataset(X[~held], y[~held]),
            2000,
            valid_sets=[lgb.Dataset(X[held], y[held])],
            callbacks=[lgb.early_stopping(20, verbose=False)],
        )
        (loss,) = model.best_score["valid_0"].values()
        trials.append((loss, model.best_iteration, settings))
    _, rounds, settings = min(trials, key=lambda trial: trial[0])
    return lgb.train(settings, lgb.Dataset(X, y), rounds)


def gpboost(train, test, in_time):
    """Trees plus a random intercept, and random slopes if they help. Classes: one against all."""
    rows = pd.concat([train, test], ignore_index=True)
    is_test = np.arange(len(rows)) >= len(train)
    values = targets(rows)
    if values.shape[1] == 1:
        mean = values[~is_test].mean()
        scale = values[~is_test].std()
        model = _GPBoost(rows, (values[:, 0] - mean) / scale, is_test, "gaussian")
        return tuple(mean + scale * model.answers(*model.search()))
    columns = values.T[1:] if values.shape[1] == 2 else values.T
    models = [_GPBoost(rows, y, is_test, "bernoulli_logit") for y in columns]
    choice = models[columns[:, ~is_test].sum(1).argmax()].search()  # On the commonest class.
    outputs = np.stack([model.answers(*choice) for model in models], 2)
    if len(columns) == 1:
        outputs = np.concatenate([1 - outputs, outputs], 2)
    return tuple(outputs / outputs.sum(2, keepdims=True))


class _GPBoost:
    def __init__(self, rows, y, is_test, likelihood):
        self.rows = rows
        self.y = y
        self.is_test = is_test
        self.likelihood = likelihood
        self.groups = pd.factorize(rows["group"])[0]
        self.is_support = rows["is_support"].to_numpy()
        self.covariates = self._covariates()

    def _covariates(self):
        """The columns that go most with the target within groups, standardised."""
        table = pd.get_dummies(features(self.rows), drop_first=True).astype(float)
        known = ~self.is_test
        table = ((table - table[known].mean()) / table[known].std()).fillna(0).clip(-10, 10)
        within = (table - table.groupby(self.groups).transform("mean"))[known]
        within = within.loc[:, within.std() > 0.1]
        strength = within.corrwith(pd.Series(self.y)[known]).abs()
        return table[strength.nlargest(max(SLOPES[self.likelihood])).index].to_numpy()

    def search(self):
        held = np.zeros(len(self.y), bool)
        held[~self.is_test] = in_validation(self.rows[~self.is_test])
        trials = [
            self._trial(held, trees, n_slopes)
            for trees in BOOSTING[self.likelihood]
            for n_slopes in SLOPES[self.likelihood]
        ]
        return min(trials, key=lambda trial: trial[0])[1:]

    def answers(self, rounds, trees, n_slopes):
        n_slopes = min(n_slopes, self.covariates.shape[1])
        booster, effects = self._booster(~self.is_test, trees, n_slopes)
        for _ in range(rounds):
            booster.update()
        return np.stack(
            [self._predict(booster, effects, self.is_test, n_slopes, use) for use in (True, False)]
        )

    def _trial(self, held, trees, n_slopes):
        n_slopes = min(n_slopes, self.covariates.shape[1])
        booster, effects = self._booster(~self.is_test & ~held, trees, n_slopes)
        truth = self.y[held & ~self.is_support]
        best = (np.inf, 0)
        for rounds in range(10, 1001, 10):
            for _ in range(10):
                booster.update()
            outputs = self._predict(booster, effects, held, n_slopes, True)
            if self.likelihood == "gaussian":
                loss = np.mean((outputs - truth) ** 2)
            else:
                loss = -np.mean(np.log(np.where(truth == 1, outputs, 1 - outputs) + 1e-12))
            if loss < 0.999 * best[0]:
                best = (loss, rounds)
            elif rounds >= best[1] + 10:
                break
        return (*best, trees, n_slopes)

    def _effects(self, chosen, n_slopes):
        import gpboost as gpb

        slopes = {}
        if n_slopes:
            slopes["group_rand_coef_data"] = self.covariates[chosen, :n_slopes]
            slopes["ind_effect_group_rand_coef"] = [1] * n_slopes
        return gpb.GPModel(
            group_data=self.groups[chosen],
            likelihood=self.likelihood,
            matrix_inversion_method="cholesky",
            num_parallel_threads=1,
            **slopes,
        )

    def _booster(self, chosen, trees, n_slopes):
        import gpboost as gpb

        effects = self._effects(chosen, n_slopes)
        settings = TREES | trees
        data = gpb.Dataset(features(self.rows)[chosen], self.y[chosen], params=settings)
        return gpb.Booster(settings, data, gp_model=effects), effects

    def _predict(self, booster, effects, chosen, n_slopes, use_support):
        support = chosen & self.is_support
        queries = chosen & ~self.is_support
        fixed = np.zeros(len(self.y))
        fixed[chosen] = booster.predict(
            features(self.rows)[chosen], ignore_gp_model=True, pred_latent=True
        )
        unseen = 0 if use_support else self.groups.max() + 1
        return self._effects(support, n_slopes).predict(
            y=self.y[support],
            cov_pars=effects.get_cov_pars(format_pandas=False),
            offset=fixed[support],
            offset_pred=fixed[queries],
            group_data_pred=self.groups[queries] + unseen,
            group_rand_coef_data_pred=self.covariates[queries, :n_slopes] if n_slopes else None,
            predict_response=True,
        )["mu"]


PEERS = {"linear": linear, "LightGBM": lightgbm, "GPBoost": gpboost}
