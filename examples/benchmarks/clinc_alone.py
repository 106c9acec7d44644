"""CLINC150 intents on all-MiniLM-L6-v2, for a user who has one labelled set and no earlier tasks.

40 intents are known, and ten others are strangers. Settings were chosen on the other 100.
"""

import warnings

import numpy as np
import pandas as pd
from clinc import load
from common import options, report
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import normalize

from skmeta import FewShotClassifier, PACBUSMetaClassifier, sample_tasks
from skmeta.fitting.row_scheme import RowScheme
from skmeta.networks.runtime import SeedUse, derive_seed


def logistic(X, y, scoring="neg_log_loss"):
    """Logistic regression, tuned by cross-validation among the classes that every fold can have."""
    places = np.arange(len(y))
    is_spare = np.isin(y, [name for name in np.unique(y) if np.sum(y == name) > 1])
    folds = StratifiedKFold(5).split(X[is_spare], y[is_spare])
    cv = [(np.delete(places, places[is_spare][out]), places[is_spare][out]) for _, out in folds]

    def score(model, X, y):
        if scoring == "accuracy":
            return np.mean(model.predict(X) == y)
        return -log_loss(y, model.predict_proba(X), labels=model.classes_)

    strengths = np.logspace(-1, 5, 3 if args.quick else 13)
    return LogisticRegressionCV(Cs=strengths, cv=cv, scoring=score, max_iter=500).fit(X, y)


def accuracy_of(model, X, y):
    return 100 * np.mean(model.predict(X) == y)


def caught(score, known, strangers):
    return 100 * np.mean(score(strangers) < np.quantile(score(known), 0.05))


def one_draw(rng, shots, after_episodes):
    X, y, order = load(args.results, args.quick)
    piles = [rng.permutation(np.flatnonzero(y == intent)) for intent in order[100:140]]
    own, tests = (np.concatenate(part) for part in np.split(np.array(piles), [shots], axis=1))
    labelled, scored, strangers = (X[own], y[own]), (X[tests], y[tests]), X[np.isin(y, order[140:])]

    ours, rival = FewShotClassifier().fit(*labelled), logistic(*labelled)
    result = {
        "FewShotClassifier": accuracy_of(ours, *scored),
        "logistic": accuracy_of(rival, *scored),
        "logistic tuned for hits": accuracy_of(logistic(*labelled, "accuracy"), *scored),
        "log-loss": log_loss(y[tests], ours.predict_proba(X[tests])),
        "logistic's log-loss": log_loss(y[tests], rival.predict_proba(X[tests])),
    }

    plain = PACBUSMetaClassifier(random_state=int(rng.integers(2**31))).fit(*labelled)
    trained = own[rows_that_trained(plain, len(own))]
    accuracy = accuracy_of(plain, *scored)
    result |= {
        "fit(X, y)": accuracy,
        "logistic on its rows": accuracy_of(logistic(X[trained], y[trained]), *scored),
        "its overconfidence": 100 * plain.predict_proba(X[tests]).max(1).mean() - accuracy,
    }

    means = normalize([X[own][y[own] == name].mean(0) for name in np.unique(y[own])])
    scores = {
        "score_samples": ours.score_samples,
        "score_samples after episodes": after_episodes.adapt(*labelled).score_samples,
        "nearest mean": lambda rows: (rows @ means.T).max(1),
        "nearest row": lambda rows: (rows @ X[own].T).max(1),
        "our probability": lambda rows: ours.predict_proba(rows).max(1),
        "logistic's probability": lambda rows: rival.predict_proba(rows).max(1),
    }
    return result | {f"caught by {n}": caught(s, X[tests], strangers) for n, s in scores.items()}


def rows_that_trained(estimator, n_rows):
    seed = derive_seed(estimator.random_state, SeedUse.SPLIT)
    zeros = np.zeros((n_rows, 1))
    return RowScheme.of(zeros, zeros[:, 0], "auto", None, np.random.default_rng(seed)).prior_rows


def run(seed, shots):
    X, y, order = load(args.results, args.quick)
    earlier = np.isin(y, order[:100])
    tasks = sample_tasks(
        X[earlier], y[earlier], 4 if args.quick else 200, holdout=0, random_state=seed
    )
    model = PACBUSMetaClassifier(max_epochs=1 if args.quick else "auto", random_state=seed).fit(
        tasks
    )
    rng = np.random.default_rng(seed)
    draws = [one_draw(rng, shots, model) for _ in range(1 if args.quick else 4)]
    return pd.DataFrame(draws).mean().to_dict()


if __name__ == "__main__":
    args = options(__doc__)
    with warnings.catch_warnings(action="ignore"):  # Of sizes, and of classes with few rows.
        for shots in (8,) if args.quick else (5, 40):
            report(args, f"No earlier tasks, {shots} rows an intent", run, shots)
