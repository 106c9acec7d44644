"""Search over the two regulariser weights, and get a certificate that allows for the search."""

from sklearn.model_selection import GridSearchCV

from skmeta import PACBUSMetaClassifier, TaskKFold, get_certificate
from skmeta.datasets import make_circle_tasks

tasks = make_circle_tasks(300, n_queries=30, random_state=0)
search = GridSearchCV(
    PACBUSMetaClassifier(max_epochs=5, random_state=0),
    {"kl_weight": [0.1, 1], "stability_weight": [0, 0.1]},
    cv=TaskKFold(2),
).fit(tasks)
print(f"Best: {search.best_params_}, accuracy {search.best_score_:.1%}")
print(get_certificate(search, 0.05))
