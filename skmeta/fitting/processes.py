"""Sharing each batch of tasks among the processes of a `torch.distributed` group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..networks.batch import Batch
from ..networks.runtime import gpu_of_this_process


@dataclass(frozen=True)
class Processes:
    """The processes of a `torch.distributed` group that share each batch of tasks.

    By default there is one, and nothing is sent.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Processes":
        """Return the process group that the user's script has started."""
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "distributed=True needs a process group. Start the script with torchrun, and call "
                "torch.distributed.init_process_group before fit."
            )
        return cls(dist.get_rank(), dist.get_world_size())

    def gather(self, value: Any) -> list[Any]:
        """Return every process's value, in the order of their ranks."""
        values = [value] * self.size
        if self.size > 1:
            # NCCL sends objects through the current GPU, which is at first the same for all.
            own_device = torch.cuda.device(gpu_of_this_process()) if _needs_gpu() else nullcontext()
            with own_device, _noticing_lost_workers():
                dist.all_gather_object(values, value)
        return values

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum of a tensor over the processes."""
        return _SumOverProcesses.apply(values) if self.size > 1 else values

    @contextmanager
    def share(self, batch: Batch, sync_norms: bool) -> Iterator[tuple[Batch, float]]:
        """Give this process's part of a batch, and that part's weight in the processes' sum."""
        if self.size == 1 or len(batch.tasks) < self.size:
            yield batch, 1 / self.size
            return
        with _SharedBatchStatistics() if sync_norms else nullcontext():
            yield batch.take(slice(self.rank, None, self.size)), 1.0


def _needs_gpu() -> bool:
    return dist.get_backend() in ("nccl", "cuda:nccl")


@contextmanager
def _noticing_lost_workers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            "Lost contact with another training process, so this fit gives no model and no "
            "certificate. Start all processes again; with a Checkpoint callback they can resume."
        ) from error


class _SumOverProcesses(torch.autograd.Function):
    """A differentiable sum of a tensor over all processes."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        if _needs_gpu() and not total.is_cuda:
            total = total.to(torch.device("cuda", gpu_of_this_process()))
        with _noticing_lost_workers():
            dist.all_reduce(total)
        return total.to(values.device)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Tensor:
        return _SumOverProcesses.apply(slope)


class _SharedBatchStatistics(TorchFunctionMode):
    """Batch norm over the rows of all processes. Torch's SyncBatchNorm does not run on CPUs."""

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.batch_norm and (kwargs or {}).get("training"):
            return _batch_norm(*args, **kwargs)
        return func(*args, **(kwargs or {}))


def _batch_norm(
    x: Tensor, running_mean: Tensor, running_var: Tensor, weight: Any, bias: Any, **options: Any
) -> Tensor:
    values = x.movedim(1, -1)
    flat = values.reshape(-1, x.shape[1])
    totals = _SumOverProcesses.apply(torch.cat([flat.sum(0), flat.new_tensor([len(flat)])]))
    count = totals[-1].detach()
    mean = totals[:-1] / count
    variance = _SumOverProcesses.apply((flat - mean).square().sum(0)) / count
    with torch.no_grad():
        running_mean.lerp_(mean, options["momentum"])
        running_var.lerp_(variance * count / (count - 1), options["momentum"])
    values = (values - mean) * (variance + options["eps"]).rsqrt()
    values = values if weight is None else values * weight
    return (values if bias is None else values + bias).movedim(-1, 1)
