"""Circles, at delta = 0.01: the defaults, the stability bound and the Gibbs predictor."""

from common import error_and_scaled_loss, options, report, timed

from skmeta import PACBUSMetaClassifier
from skmeta.datasets import make_circle_tasks

DELTA = 0.01


def run(seed, quick, n_tasks, n_support, n_queries, params):
    sizes = {"n_support": n_support}
    tasks = make_circle_tasks(
        40 if quick else n_tasks, **sizes, n_queries=n_queries, random_state=seed
    )
    tests = make_circle_tasks(20 if quick else 5000, **sizes, random_state=1000 + seed)
    estimator = PACBUSMetaClassifier(random_state=seed, max_epochs=2 if quick else "auto", **params)
    _, fitting = timed(estimator.fit, tasks)
    certificate, solving = timed(estimator.certificate_, DELTA)
    result = {"error": 1 - estimator.score(tests), "certificate": certificate}
    if estimator.bound == "stability":
        result |= {
            "test loss": error_and_scaled_loss(estimator, tests)[1],
            "stability term": certificate.stability,
            "error bound": certificate.error_bound,
        }
    training = sum(sum(net.history[:, "dur"]) for net in {estimator.prior_net_, estimator.net_})
    return result | {"training seconds": training, "other seconds": fitting + solving - training}


CASES = {
    "default": (10_500, 10, 250, {}),
    "thousand": (2000, 10, 250, {}),
    "stability": (10_500, 10, 250, {"bound": "stability"}),
    "gibbs": (10_500, 10, 250, {"bound": "stability", "predictor": "gibbs"}),
    "no-queries": (10_500, 50, 0, {"bound": "stability"}),
}

if __name__ == "__main__":
    args = options(__doc__, list(CASES))
    for name in args.only:
        report(args, f"Circles {name}", run, args.quick, *CASES[name])
