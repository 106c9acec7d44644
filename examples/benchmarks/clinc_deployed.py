"""CLINC150 intents on all-MiniLM-L6-v2, as a classifier is deployed: many unseen intents at once.

100 intents train, with the defaults, and settings were chosen among those. 40 others are deployed,
and the last 10 are strangers. The part "setfit" needs the package setfit, and takes minutes.
"""

import sys
import tempfile
import time
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from clinc import load
from common import FIRST_SEED, data_folder, options, remembered, report
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import normalize

from skmeta import MetaAdaptClassifier, PACBUSMetaClassifier, sample_tasks

sys.path.append(str(Path(__file__).parents[1]))
STRENGTHS = (1, 10, 100)  # Logistic regression is reported at each.


@cache
def fitted(kind, seed, n_intents=100):
    X, y, order = load(args.results, args.quick)
    seen = np.isin(y, order[:n_intents])
    tasks = sample_tasks(X[seen], y[seen], 4 if args.quick else 200, random_state=seed)
    return kind(max_epochs=1 if args.quick else "auto", random_state=seed).fit(tasks)


def deal(intents, shots, rng):
    """Row numbers: a support, and all other rows of these intents in random order."""
    y = load(args.results, args.quick)[1]
    piles = [rng.permutation(np.flatnonzero(y == intent)) for intent in intents]
    parts = list(map(np.split, piles, np.broadcast_to(shots, len(piles))[:, None]))
    support, others = map(np.concatenate, zip(*parts, strict=True))
    return support, rng.permutation(others)


def cosines(X_support, y_support, X):
    means = [X_support[y_support == name].mean(0) for name in np.unique(y_support)]
    return normalize(X) @ normalize(means).T


def means_of_draws(measure, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame([measure(rng) for _ in range(1 if args.quick else 10)]).mean().to_dict()


def accuracy(seed, shots):
    X, y, order = load(args.results, args.quick)

    def measure(rng):
        support, tests = deal(order[100:140], shots, rng)
        labelled, scored = (X[support], y[support]), (X[tests], y[tests])
        nearest = np.unique(y[support])[cosines(*labelled, X[tests]).argmax(1)]
        result = {"centre": np.mean(nearest == y[tests])}
        for C in STRENGTHS:
            result[f"logistic {C}"] = LogisticRegression(C=C).fit(*labelled).score(*scored)
        for kind in (PACBUSMetaClassifier, MetaAdaptClassifier):
            result[kind.__name__] = fitted(kind, seed).adapt(*labelled).score(*scored)
        return result

    result = means_of_draws(measure, seed)
    best = max(value for name, value in result.items() if not name.endswith("Classifier"))
    leads = {
        f"lead of {n}": 100 * (v - best) for n, v in result.items() if n.endswith("Classifier")
    }
    return result | leads


def calibrated(seed):
    """Five shots, and 500 calibration rows."""
    X, y, order = load(args.results, args.quick)
    strangers = X[np.isin(y, order[140:])]

    def measure(rng):
        support, others = deal(order[100:140], 5, rng)
        held, tests = others[:500], others[500:]
        model = fitted(PACBUSMetaClassifier, seed).adapt(X[support], y[support])
        model.calibrate(X[held], y[held])
        is_wrong = model.predict(X[tests]) != y[tests]
        is_answered = model.can_answer(X[tests], 0.03)
        result = {
            "error": is_wrong.mean(),
            "certificate": model.certificate_(),
            "gap": model.certificate_() - is_wrong.mean(),
            "answered at 3%": is_answered.mean(),
            "wrong among them": is_wrong[is_answered].sum() / max(1, is_answered.sum()),
            "known kept": model.is_known(X[tests]).mean(),
            "strangers caught": 1 - model.is_known(strangers).mean(),
        }
        scores = {
            "score_samples": model.score_samples,
            "cosine": lambda rows: cosines(X[support], y[support], rows).max(1),
            "probability": lambda rows: model.predict_proba(rows).max(1),
        }
        for name, score in scores.items():
            least = np.quantile(score(X[tests]), 0.05)
            result[f"caught at exactly 95%, {name}"] = np.mean(score(strangers) < least)
        return result

    return means_of_draws(measure, seed)


def sets(seed):
    """80 unseen intents with 1 to 10 shots each, so only 70 train."""
    X, y, order = load(args.results, args.quick)

    def measure(rng):
        support, others = deal(order[70:], rng.integers(1, 11, 80), rng)
        held, tests = others[:500], others[500:3500]
        model = fitted(PACBUSMetaClassifier, seed, 70).adapt(X[support], y[support])
        model.calibrate(X[held], y[held])
        truth = y[tests, None] == model.classes_
        result = {"accuracy": model.score(X[tests], y[tests])}
        for alpha in (0.2, 0.05):
            found = model.predict_set(X[tests], alpha)
            result[f"covered at {alpha}"] = found[truth].mean()
            result[f"size at {alpha}"] = found.sum(1).mean()
        return result

    return means_of_draws(measure, seed)


def several_labels(seed):
    """A row is the mean embedding of one to three sentences, of 20 unseen intents."""
    X, y, order = load(args.results, args.quick)
    rng = np.random.default_rng(seed)
    piles = np.array([rng.permutation(np.flatnonzero(y == name)) for name in order[100:120]])

    def mixtures(count, pile_part):
        tags = np.argsort(rng.random((count, 20)), 1) < rng.integers(1, 4, (count, 1))
        tags[np.arange(20), np.arange(20)] = True
        rows = [X[piles[own, rng.choice(pile_part, own.sum())]].sum(0) for own in tags]
        return normalize(rows), tags.astype(int)

    X_test, tags = mixtures(1000, np.arange(75, 150))
    result = {}
    for count in (60, 400):
        labelled = mixtures(count, np.arange(75))
        models = {"ours": fitted(PACBUSMetaClassifier, seed).adapt(*labelled)}
        for C in STRENGTHS:
            rival = OneVsRestClassifier(LogisticRegression(C=C, class_weight="balanced"))
            models[f"logistic {C}"] = rival.fit(*labelled)
        for name, model in models.items():
            result[f"F1 at {count}, {name}"] = f1_score(
                tags, model.predict(X_test), average="micro"
            )
    return result


def beside_setfit():
    """One draw of five shots. Both times start from raw sentences, with the encoder loaded."""
    from datasets import Dataset
    from pretrained import SentenceEncoder
    from setfit import SetFitModel, Trainer, TrainingArguments

    X, y, order = load(args.results, quick=False)
    texts = pd.read_csv(data_folder() / "clinc150.csv")["text"].to_numpy(str)
    support, tests = deal(order[100:140], 5, np.random.default_rng(FIRST_SEED))
    encode, estimator = SentenceEncoder(), fitted(PACBUSMetaClassifier, FIRST_SEED)
    start = time.process_time()
    ours = estimator.adapt(encode(texts[support]), y[support])
    result = {"our seconds": time.process_time() - start, "ours": ours.score(X[tests], y[tests])}
    model = SetFitModel.from_pretrained(encode.name)
    rows = Dataset.from_dict({"text": texts[support].tolist(), "label": y[support].tolist()})
    with tempfile.TemporaryDirectory() as folder:
        # The paper's 20 pairs of each kind for a row; the package's default takes every pair.
        settings = TrainingArguments(
            folder, num_iterations=20, save_strategy="no", report_to="none"
        )
        start = time.process_time()
        Trainer(model, settings, train_dataset=rows).train()
        result["SetFit's seconds"] = time.process_time() - start
    tuned, X_test = (model.encode(texts[part].tolist()) for part in (support, tests))
    for C in STRENGTHS:  # Its own head has the first.
        head = LogisticRegression(C=C).fit(tuned, y[support])
        result[f"SetFit, C = {C}"] = head.score(X_test, y[tests])
    return result


if __name__ == "__main__":
    parts = ["accuracy", "calibrated", "sets", "labels"]
    args = options(__doc__, [*parts, "setfit"], default_parts=parts)
    with warnings.catch_warnings(action="ignore"):  # Of sizes, and of classes with one row.
        for shots in (1,) if args.quick else (1, 2, 5, 10):
            if "accuracy" in args.only:
                report(args, f"40 intents, {shots}-shot", accuracy, shots)
        for name, run in {"calibrated": calibrated, "sets": sets, "labels": several_labels}.items():
            if name in args.only:
                report(args, f"CLINC150 {name}", run)
        if "setfit" in args.only:
            print("Beside SetFit:", remembered(args, "SetFit", beside_setfit))
