"""Search over the two regulariser weights, and get a certificate that allows for the search."""

from sklearn.model_selection import GridSearchCV

from skmeta import PACBUSMetaClassifier, TaskKFold, get_certificate
from skmeta.datasets import make_circle_tasks
from skmeta.metrics import prefer_certified

tasks = make_circle_tasks(300, n_queries=30, random_state=0)
search = GridSearchCV(
    PACBUSMetaClassifier(max_epochs=5, random_state=0),
    {"kl_weight": [0.1, 1], "stability_weight": [0, 0.1]},
    cv=TaskKFold(2),
    refit=prefer_certified,
).fit(tasks)
accuracy = search.cv_results_["mean_test_score"][search.best_index_]
print(f"Chosen: {search.best_params_}, accuracy {accuracy:.1%}")
print(get_certificate(search, 0.05))
