"""Digits, 5-way 1-shot, with the defaults. Test tasks come from a held-out quarter of the rows."""

from common import options, per_task_accuracy, report, timed
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from skmeta import PACBUSMetaClassifier, sample_tasks


def run(seed, quick):
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.25, stratify=y, random_state=seed)
    tasks = sample_tasks(X, y, 20 if quick else 2000, novel="rows", random_state=seed)
    tests = sample_tasks(
        X_test, y_test, 10 if quick else 1000, novel="rows", holdout=0, random_state=seed
    )
    estimator, seconds = timed(PACBUSMetaClassifier(random_state=seed).fit, tasks)
    return {
        "accuracy": estimator.score(tests),
        # Three sets of defaults have been scored on these rows.
        "certificate": estimator.certificate_(n_candidates=3),
        "logistic regression": per_task_accuracy(LogisticRegression(), tests[:200]),
        "fit seconds": seconds,
    }


if __name__ == "__main__":
    args = options(__doc__)
    report(args, "Digits", run, args.quick)
