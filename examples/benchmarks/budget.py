"""For one budget of Circles tasks: a PAC-Bayes fit against training on half and `certify`."""

from common import options, report

from skmeta import PACBUSMetaClassifier, certify
from skmeta.datasets import make_circle_tasks


def run(seed, quick, n_tasks, method):
    tasks = make_circle_tasks(20 if quick else n_tasks, random_state=seed)
    tests = make_circle_tasks(10 if quick else 3000, n_queries=100, random_state=1000 + seed)
    estimator = PACBUSMetaClassifier(base_learner="gd", prior_size=0.5, random_state=seed)
    estimator.set_params(max_epochs=1 if quick else "auto")
    if method == "train and certify":
        half = len(tasks) // 2
        estimator.set_params(kl_weight=float("inf"), prior_size=0.999).fit(tasks[:half])
        certificate = certify(estimator, tasks[half:])
    else:
        certificate = estimator.set_params(kl_weight=0.2).fit(tasks).certificate_()
    return {"error": 1 - estimator.score(tests), "certificate": certificate}


if __name__ == "__main__":
    args = options(__doc__)
    for n_tasks in (100, 1000, 10_000):
        for method in ("PAC-Bayes", "train and certify"):
            report(args, f"{n_tasks} tasks, {method}", run, args.quick, n_tasks, method)
