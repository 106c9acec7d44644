"""Tasks per second of `fit` on a GPU beside the CPU, for the workloads of speed.py."""

import torch
from common import options, timed
from speed import WORKLOADS


def speed_and_accuracy(workload, scope, device, n_batches, n_epochs):
    tasks = workload.tasks(n_batches * workload.batch_size)
    settings = {"prior_size": 1 - 1 / n_batches, "max_epochs": 1, "device": device}
    estimator = workload.estimator(workload.body, scope, **settings)
    estimator.fit(tasks)  # The first fit loads kernels.
    _, seconds = timed(estimator.set_params(max_epochs=n_epochs).fit, tasks)
    speed = n_epochs * (n_batches - 1) * workload.batch_size / seconds
    return f"{speed:,.0f} (accuracy {estimator.score(tasks):.3f})"


if __name__ == "__main__":
    args = options(__doc__)
    devices = {"cpu": f"CPU, {torch.get_num_threads()} threads"}
    if torch.cuda.is_available():
        devices["cuda"] = torch.cuda.get_device_name()
    print(f"| Workload | Adapts | {' | '.join(devices.values())} |")
    print("|---" * (2 + len(devices)) + "|")
    for name, workload in list(WORKLOADS.items())[: 1 if args.quick else None]:
        size = (2, 1) if args.quick else (5, workload.epochs)
        for scope in workload.scopes:
            cells = [speed_and_accuracy(workload, scope, device, *size) for device in devices]
            print(f"| {name} | {scope} | {' | '.join(cells)} |")
