"""Search over the two regulariser weights, and get a certificate that allows for the search.

Usage: python examples/search.py [PICTURE.png]
"""

import sys

from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV

from skmeta import PACBUSMetaClassifier, TaskKFold, get_certificate, plot
from skmeta.datasets import make_circle_tasks
from skmeta.metrics import certificate_scorer, prefer_certified, task_scorer

tasks = make_circle_tasks(200, n_queries=20, random_state=0)
# A lower kl_weight trains on more of the tasks, and leaves fewer for the certificate.
search = GridSearchCV(
    PACBUSMetaClassifier(max_epochs=3, random_state=0),
    {"kl_weight": [1, 0.01], "stability_weight": [0, 0.3]},
    cv=TaskKFold(2),
    scoring={"accuracy": task_scorer(accuracy_score), "certificate": certificate_scorer()},
    refit=prefer_certified,
).fit(tasks)
columns = ("params", "mean_test_accuracy", "mean_test_certificate")
for params, accuracy, bound in zip(*map(search.cv_results_.get, columns), strict=True):
    print(f"{params}: accuracy {accuracy:.1%}, certificate {-bound:.1%}")
print(f"Chosen: {search.best_params_}")
print(get_certificate(search, 0.05))
if sys.argv[-1].endswith(".png"):
    plot.plot_search(search).figure_.savefig(sys.argv[-1], dpi=130)
