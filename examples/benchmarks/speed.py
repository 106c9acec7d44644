"""Tasks per second of second-order meta-training: the public `fit` against other implementations.

All are first checked, in float64, to compute the same meta-gradient. They then take turns in one
process. The time of `fit` includes checking and packing the tasks, both phases of training, and
measuring the certificate's losses.
"""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from common import options, remembered, timed
from rivals import INNER_LR, RIVALS
from torch import nn

from skmeta import PACBUSMetaClassifier, Task


def mlp(*widths):
    return nn.Sequential(
        *(layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU()))
    )


def cnn():
    blocks = [(nn.Conv2d(c, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for c in (1, 32, 32, 32)]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten())


@dataclass
class Workload:
    body: nn.Module
    row_shape: tuple
    n_classes: int
    n_support: int
    n_queries: int
    steps: int
    batch_size: int
    scopes: tuple = ("all", "head")
    n_tasks: int = 2048
    epochs: int = 8

    def tasks(self, count, dtype=np.float32):
        """Each task has its own centre for each class, so only a model that adapts is accurate."""
        rng, m = np.random.default_rng(0), self.n_support
        y = np.arange(m + self.n_queries) % self.n_classes
        noise = rng.normal(size=(count, len(y), *self.row_shape))
        centres = rng.normal(size=(count, self.n_classes, *self.row_shape))
        rows = (0.5 * noise + centres[:, y]).astype(dtype)
        return [Task(X[:m], y[:m], X[m:], y[m:]) for X in rows]

    def estimator(self, body, scope, **params):
        return PACBUSMetaClassifier(
            body,
            adapt_params=scope,
            inner_steps=self.steps,
            inner_lr=INNER_LR,
            label_space="shared",
            batch_size=self.batch_size,
            max_queries=None,
            random_state=0,
            **params,
        )

    def model(self, dtype):
        body = deepcopy(self.body).to(dtype)
        head = nn.Linear(
            body(torch.zeros(1, *self.row_shape, dtype=dtype)).shape[1], self.n_classes, dtype=dtype
        )
        for parameter in head.parameters():
            nn.init.zeros_(parameter)  # As skmeta's.
        return body, head


torch.manual_seed(0)
WORKLOADS = {
    "circles": Workload(mlp(2, 50, 50), (2,), 2, 10, 250, 5, 32, n_tasks=512),
    "mlp": Workload(mlp(64, 64, 64), (64,), 5, 5, 15, 5, 32),
    "linear": Workload(nn.Sequential(), (50,), 4, 20, 20, 5, 32, ("all",)),
    "cnn": Workload(cnn(), (1, 28, 28), 5, 5, 5, 1, 8, n_tasks=64),
}


def stacked(tasks):
    fields = ("X_support", "y_support", "X_query", "y_query")
    return [torch.from_numpy(np.stack([getattr(task, name) for task in tasks])) for name in fields]


def check_gradients(workload, scope, rivals):
    tasks = [replace(task, certifiable=False) for task in workload.tasks(3, np.float64)]
    body, head = workload.model(torch.float64)
    body.register_buffer("precision", torch.zeros((), dtype=torch.float64))  # For an empty body.
    # One step of plain descent with a rate of 1 leaves the start minus the gradient.
    estimator = workload.estimator(
        body, scope, optimizer=torch.optim.SGD, lr=1.0, max_epochs=1
    ).fit(tasks)
    after = estimator.prior_net_.module_.gaussian.prior_mean.detach()
    start = torch.cat(
        [
            *(p.flatten() for p in body.parameters()),
            torch.zeros(head.weight.numel() + len(head.bias)),
        ]
    )
    for rival in rivals.values():
        parameters = [*body.parameters(), *head.parameters()]
        *slopes, matrix, bias = torch.autograd.grad(
            rival(body, head, scope, workload.steps, stacked(tasks)), parameters
        )
        slope = torch.cat([s.flatten() for s in (*slopes, torch.column_stack([matrix, bias]))])
        torch.testing.assert_close(start - after, slope, rtol=1e-8, atol=1e-11)


def rival_speed(rival, workload, scope, batch, seconds):
    body, head = workload.model(torch.float32)
    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], 1e-3)

    def step():
        optimizer.zero_grad()
        rival(body, head, scope, workload.steps, batch).backward()
        optimizer.step()

    times = [timed(step)[1]]
    while sum(times) < seconds:
        times.append(timed(step)[1])
    return workload.batch_size / np.mean(times[1:] or times)


def measure(workload, scope, rounds, quick):
    rivals = {name: RIVALS[name] for name in ("lean loop", "limit")} if quick else RIVALS
    check_gradients(workload, scope, rivals)
    tasks = workload.tasks(2 * workload.batch_size if quick else workload.n_tasks)
    epochs = 1 if quick else workload.epochs
    estimator = workload.estimator(workload.body, scope, kl_weight=1.0, lr=1e-3, max_epochs=epochs)
    batch = stacked(tasks[: workload.batch_size])
    speeds = {name: [] for name in ("skmeta", *rivals)}
    for _ in range(rounds):
        speeds["skmeta"].append(len(tasks) * epochs / timed(estimator.fit, tasks)[1])
        for name, rival in rivals.items():
            speeds[name].append(rival_speed(rival, workload, scope, batch, 0 if quick else 0.5))
    medians = {name: float(np.median(values)) for name, values in speeds.items()}
    return medians, estimator.score(tasks[: workload.batch_size])


if __name__ == "__main__":
    args = options(__doc__, list(WORKLOADS), n_seeds=3)
    print(f"Tasks per second on {torch.get_num_threads()} threads: medians of {args.seeds} rounds.")
    for name in args.only:
        for scope in WORKLOADS[name].scopes:
            found, accuracy = remembered(
                args,
                f"speed {name} {scope} {torch.get_num_threads()}",
                partial(measure, WORKLOADS[name], scope, args.seeds, args.quick),
            )
            best = max(value for rival, value in found.items() if rival not in ("skmeta", "limit"))
            print(
                f"{name}, {scope}: "
                + ", ".join(f"{rival} {value:.0f}" for rival, value in found.items())
                + f"; {found['skmeta'] / best:.1f} times the best rival, "
                f"{found['skmeta'] / found['limit']:.0%} of the limit; accuracy {accuracy:.3f}",
                flush=True,
            )
