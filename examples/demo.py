"""Meta-train on two problems, and print the accuracy on new tasks beside its certificate."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from skmeta import PACBUSMetaClassifier, sample_tasks
from skmeta.datasets import make_circle_tasks


def logistic_accuracy(task):
    if len(set(task.y_support)) == 1:
        return np.mean(task.y_query == task.y_support[0])
    model = LogisticRegression().fit(task.X_support, task.y_support)
    return model.score(task.X_query, task.y_query)


def show(title, tasks, new_tasks):
    print(f"\n{title}", flush=True)
    estimator = PACBUSMetaClassifier(verbose=1, random_state=0).fit(tasks)
    baseline = np.mean([logistic_accuracy(task) for task in new_tasks])
    accuracy = estimator.score(new_tasks)
    print(f"  Logistic regression per task: accuracy {baseline:.1%}")
    print(f"  skmeta: accuracy {accuracy:.1%} (error {1 - accuracy:.1%})")
    print(f"  {estimator.certificate_(0.05)}", flush=True)


X, y = load_digits(return_X_y=True)
X, X_new, y, y_new = train_test_split(X, y, test_size=0.25, stratify=y, random_state=0)
show(
    "Digits: tell five handwritten digits apart, from one example of each",
    sample_tasks(X, y, 2000, novel="rows", random_state=0),
    sample_tasks(X_new, y_new, 500, novel="rows", holdout=0, random_state=1),
)
show(
    "Circles: is a point outside this task's circle? Ten labelled points",
    make_circle_tasks(10_500, random_state=0),
    make_circle_tasks(1000, random_state=1),
)
