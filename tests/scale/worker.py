"""Run by `torchrun` in two processes. The cases are also fitted in one, for comparison."""

import os
import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist
from skorch.callbacks import Callback, EarlyStopping
from torch import nn

sys.path.append(str(Path(__file__).parents[1]))
from toys import blob_tasks, line_pairs, number_pairs, quick, ragged_tasks

from skmeta import (
    GroupedClassifier,
    GroupedRegressor,
    MetaAdaptClassifier,
    PACBUSMetaClassifier,
    PACBUSMetaRegressor,
)
from skmeta.datasets import make_orders


def network():
    return nn.Sequential(nn.LazyLinear(6, bias=False), nn.BatchNorm1d(6), nn.Tanh()).double()


CASES = {
    "batch norm, ragged": (
        {"kl_weight": 0.5, "stability_weight": 0.1},
        blob_tasks(15) + ragged_tasks(),
    ),
    "whole network, pairs": (
        {"adapt_params": "all", "callbacks": [EarlyStopping()]},
        line_pairs(19),
    ),
    "meta-adaptation": ({"kind": MetaAdaptClassifier, "prior_std": 0.01}, blob_tasks(13)),
    "regressor": ({"kind": PACBUSMetaRegressor}, number_pairs(13)),
}
TABLES = ("table of classes", "table of numbers")
NAMES = (*CASES, *TABLES, "memory")


def results(name, **params):
    if name in TABLES:
        return table_results(name == "table of numbers", **params)
    if name == "memory":
        tasks = line_pairs(12)
        estimator = quick(base_learner=name, label_space="shared", max_epochs=1, **params)
    else:
        settings, tasks = CASES[name]
        estimator = quick(module=network, batch_size=3, **settings, **params)
    estimator.fit(tasks)
    predict = getattr(estimator, "predict_proba", estimator.predict)
    return np.append(predict(tasks[:1])[0], estimator.certificate_())


def table_results(is_numeric, **params):
    orders, returned = make_orders(16, random_state=0)
    params |= {"base_learner": "bayes", "max_epochs": 1, "batch_size": 8, "random_state": 0}
    if is_numeric:
        model = GroupedRegressor("customer", PACBUSMetaRegressor(**params))
        answers = model.fit(orders, 1.0 * returned).predict(orders[:20])
    else:
        model = GroupedClassifier("customer", PACBUSMetaClassifier(**params))
        answers = model.fit(orders, returned).predict_proba(orders[:20])
    return np.append(answers, model.certificate_())


class Vanish(Callback):
    def on_epoch_end(self, net, **_):
        if dist.get_rank() == 1:
            os._exit(0)


def failure(estimator, tasks):
    try:
        estimator.fit(tasks)
    except (RuntimeError, ValueError) as error:
        return f"{hasattr(estimator, 'net_')}: {error}"
    return "no error"


if __name__ == "__main__":
    dist.init_process_group("gloo")
    path, rank = Path(sys.argv[1]), dist.get_rank()
    np.savez(path / f"{rank}.npz", **{name: results(name, distributed=True) for name in NAMES})
    messages = [
        failure(quick(distributed=True), blob_tasks(8, seed=rank)),
        failure(quick(distributed=True, callbacks=[Vanish()]), blob_tasks(8)),
    ]
    (path / "failures.txt").write_text("\n".join(messages))
    os._exit(0)  # The group is broken, so there is nothing to shut down in order.
