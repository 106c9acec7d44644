"""Tasks per second of `fit` on a GPU, beside the CPU and two steps written by hand.

The workloads are those of speed.py. The time of `fit` includes checking and packing the tasks, and
measuring the certificate's losses. The hand-written steps run on one batch that is already on the
device. The captured one batches all tasks, and replays the whole step, with Adam, as a CUDA graph.
"""

import numpy as np
import torch
from common import options, timed
from rivals import hand_batched, lean_loop
from speed import WORKLOADS, stacked

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
N_BATCHES = 33  # One is certified.


def speed_and_accuracy(workload, scope, tasks, device, n_epochs):
    n_trained = len(tasks) - workload.batch_size
    settings = {"prior_size": n_trained / len(tasks), "max_epochs": 1, "device": device}
    estimator = workload.estimator(workload.body, scope, **settings)
    estimator.fit(tasks[: 2 * workload.batch_size] if device == "cpu" else tasks)  # Loads kernels.
    _, seconds = timed(estimator.set_params(max_epochs=n_epochs).fit, tasks)
    return n_epochs * n_trained / seconds, estimator.score(tasks[n_trained:])


def step_by_hand(rival, workload, scope, tasks):
    body, head = (part.to(DEVICE) for part in workload.model(torch.float32))
    batch = [values.to(DEVICE) for values in stacked(tasks[: workload.batch_size])]
    parameters = [*body.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(parameters, 1e-3, fused=True, capturable=DEVICE == "cuda")

    def step():
        optimizer.zero_grad()
        rival(body, head, scope, workload.steps, batch).backward()
        optimizer.step()

    return step


def captured(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda: (step, graph.replay())  # Holding `step` keeps the graph's tensors alive.


def steps_per_second(step, count):
    def run(count):
        for _ in range(count):
            step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    run(1)
    return count / timed(run, count)[1]


def one_round(workload, scope, tasks, quick):
    speed, accuracy = speed_and_accuracy(workload, scope, tasks, DEVICE, 1 if quick else 20)
    loop = step_by_hand(lean_loop, workload, scope, tasks)
    batched = step_by_hand(hand_batched, workload, scope, tasks)
    limit = captured(batched) if DEVICE == "cuda" else batched
    return (
        speed,
        accuracy,
        speed_and_accuracy(workload, scope, tasks, "cpu", 1 if quick else 2)[0],
        workload.batch_size * steps_per_second(loop, 1 if quick else 3),
        workload.batch_size * steps_per_second(limit, 1 if quick else 200),
    )


if __name__ == "__main__":
    args = options(__doc__, list(WORKLOADS), n_seeds=3)
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "No GPU"
    print(f"{card}; torch {torch.__version__}; {torch.get_num_threads()} CPU threads.")
    print(f"Medians of {args.seeds} rounds.\n")
    print("| Workload | Adapts | `fit` | Times the CPU | Times a lean loop | Of a captured step |")
    print("|---" * 6 + "|")
    for name in args.only[: 1 if args.quick else None]:
        workload = WORKLOADS[name]
        tasks = workload.tasks((2 if args.quick else N_BATCHES) * workload.batch_size)
        for scope in workload.scopes:
            rounds = [one_round(workload, scope, tasks, args.quick) for _ in range(args.seeds)]
            speed, accuracy, cpu, loop, limit = np.median(rounds, axis=0)
            print(
                f"| {name} | {scope} | {speed:,.0f} (accuracy {accuracy:.3f}) | {speed / cpu:.1f} "
                f"| {speed / loop:.0f} | {speed / limit:.0%} |",
                flush=True,
            )
