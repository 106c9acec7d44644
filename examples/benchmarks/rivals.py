"""Second-order MAML written four other ways. Each returns a batch's mean query loss.

A batch is ``(X_support, y_support, X_query, y_query)``, each with a leading task axis.
"""

import torch
from torch import nn
from torch.nn import functional as F

INNER_LR = 0.1


def fixed_and_adapted(body, head, scope):
    return (body, head) if scope == "head" else (nn.Identity(), nn.Sequential(*body, head))


def apply(layers, weights, x):
    """One task through a stack of layers, with their weights taken from a list."""
    weights = iter(weights)
    for layer in layers:
        if isinstance(layer, nn.Linear):
            x = F.linear(x, next(weights), next(weights))
        elif isinstance(layer, nn.ReLU):
            x = x.relu()
        elif isinstance(layer, nn.Conv2d):
            x = F.conv2d(x, next(weights), next(weights), padding=1)
        else:
            x = layer(x)
    return x


def weights_of(layers):
    return [weight for layer in layers for weight in layer.parameters()]


def descend(loss_at, weights, steps):
    for _ in range(steps):
        slopes = torch.autograd.grad(loss_at(weights), weights, create_graph=True)
        weights = [torch.add(w, s, alpha=-INNER_LR) for w, s in zip(weights, slopes, strict=True)]
    return weights


def each_task(task_loss):
    def batch_loss(body, head, scope, steps, batch):
        fixed, adapted = fixed_and_adapted(body, head, scope)
        losses = [
            task_loss(adapted, steps, fixed(X), y, fixed(queries), truth)
            for X, y, queries, truth in zip(*batch, strict=True)
        ]
        return torch.stack(losses).mean()

    return batch_loss


def lean_loop(body, head, scope, steps, batch):
    """Plain tensors and no module calls. A fixed body sees each task's rows once, together."""
    fixed, adapted = (list(body), [head]) if scope == "head" else ([], [*body, head])
    fixed_weights, start = weights_of(fixed), weights_of(adapted)

    def task_loss(X, y, queries, truth):
        if fixed:
            features = apply(fixed, fixed_weights, torch.cat([X, queries]))
            X, queries = features.split([len(y), len(truth)])
        weights = descend(lambda w: F.cross_entropy(apply(adapted, w, X), y), start, steps)
        return F.cross_entropy(apply(adapted, weights, queries), truth)

    return torch.stack([task_loss(*task) for task in zip(*batch, strict=True)]).mean()


@each_task
def with_higher(model, steps, X, y, queries, truth):
    import higher

    sgd = torch.optim.SGD(model.parameters(), INNER_LR)
    with higher.innerloop_ctx(model, sgd, copy_initial_weights=False) as (twin, optimizer):
        for _ in range(steps):
            optimizer.step(F.cross_entropy(twin(X), y))
        return F.cross_entropy(twin(queries), truth)


@each_task
def with_torchopt(model, steps, X, y, queries, truth):
    import torchopt

    start, optimizer = torchopt.extract_state_dict(model), torchopt.MetaSGD(model, INNER_LR)
    for _ in range(steps):
        optimizer.step(F.cross_entropy(model(X), y))
    loss = F.cross_entropy(model(queries), truth)
    torchopt.recover_state_dict(model, start)
    return loss


def apply_batched(layers, weights, x):
    """All tasks at once: `bmm` for dense layers, and one grouped convolution for the others."""
    weights, n_tasks = iter(weights), len(x)
    if x.ndim == 5:
        x = x.transpose(0, 1).flatten(1, 2).contiguous(memory_format=torch.channels_last)
    for layer in layers:
        if isinstance(layer, nn.Linear):
            matrix, bias = next(weights), next(weights)
            x = torch.baddbmm(bias.unsqueeze(1), x, matrix.mT)
        elif isinstance(layer, nn.Conv2d):
            x = F.conv2d(
                x, next(weights).flatten(0, 1), next(weights).flatten(), padding=1, groups=n_tasks
            )
        elif isinstance(layer, nn.Flatten):
            x = x.reshape(len(x), n_tasks, -1).transpose(0, 1)
        else:
            x = layer(x)
    return x


def hand_batched(body, head, scope, steps, batch):
    X, y, queries, truth = batch
    layers = [head] if scope == "head" else [*body, head]
    if scope == "head":
        rows = torch.cat([X, queries], dim=1)
        X, queries = (
            body(rows.flatten(0, 1))
            .unflatten(0, rows.shape[:2])
            .split([y.shape[1], truth.shape[1]], 1)
        )

    def loss_at(weights, rows=X, labels=y):
        return len(rows) * F.cross_entropy(apply_batched(layers, weights, rows).mT, labels)

    start = [p.expand(len(X), *p.shape) for p in weights_of(layers)]
    return loss_at(descend(loss_at, start, steps), queries, truth) / len(X)


RIVALS = {
    "lean loop": lean_loop,
    "higher": with_higher,
    "torchopt": with_torchopt,
    "limit": hand_batched,
}
