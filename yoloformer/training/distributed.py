"""The process group of a run's workers, and the all-reduce of their gradients."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")

GRADIENT_BUCKETS = 6


@dataclass(frozen=True)
class ProcessGroup:
    """Workers, as seen from one of them. For one worker every method returns at once, and PyTorch needs no group."""

    device: torch.device
    cores: int
    rank: int = 0
    world_size: int = 1
    handle: Any = field(default=None, compare=False)
    """PyTorch's group, or None for its default one."""

    @classmethod
    def default(cls, device: torch.device, cores: int) -> Self:
        return cls(device, cores, distributed.get_rank(), distributed.get_world_size())

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums in place."""
        if self.is_distributed:
            distributed.all_reduce(tensor, group=self.handle)
        return tensor

    def start_all_reduce(self, tensor: Tensor) -> distributed.Work | None:
        """`tensor` holds the sum once the result has been waited for. On CUDA, only the stream waits."""
        return distributed.all_reduce(tensor, group=self.handle, async_op=True) if self.is_distributed else None

    def all_gather(self, value: T) -> list[T]:
        """Every worker's value, by rank."""
        if not self.is_distributed:
            return [value]
        values: list[Any] = [None] * self.world_size
        distributed.all_gather_object(values, value, group=self.handle)
        return values

    def broadcast(self, value: T) -> T:
        """The main worker's value."""
        return self.all_gather(value)[0]

    def subgroup(self, ranks_by_worker: Sequence[range]) -> Self:
        """This worker's, from every worker's ranks. All of them must call it."""
        distinct = [ranks for ranks in dict.fromkeys(ranks_by_worker) if len(ranks) > 1]
        handles = {ranks: distributed.new_group(list(ranks)) for ranks in distinct}
        own = ranks_by_worker[self.rank]
        return replace(self, rank=own.index(self.rank), world_size=len(own), handle=handles.get(own))


def data_parallel(network: nn.Module) -> DistributedDataParallel:
    """Stock DDP, which averages each bucket of gradients while backward goes on to the next.

    It fills one bucket in its first pass, and sorts the gradients into `GRADIENT_BUCKETS` before its second.
    """
    size = sum(parameter.nbytes for parameter in network.parameters() if parameter.requires_grad)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.11 lacks the argument's new name
        parallel = DistributedDataParallel(
            network,
            broadcast_buffers=False,
            init_sync=False,  # every worker has loaded the same checkpoint
            bucket_cap_mb=(size // GRADIENT_BUCKETS + 1) / 2**20,
            gradient_as_bucket_view=True,
        )
    parallel.register_comm_hook(distributed.get_world_size(), _average_bucket)
    return parallel


def _average_bucket(world_size: int, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:
    """Divides a bucket at once, where DDP would launch a kernel for each gradient."""
    gradients = bucket.buffer().div_(world_size)

    def when_summed(future: torch.futures.Future) -> Tensor:
        future.value()  # raises if the all-reduce failed
        return gradients

    return distributed.all_reduce(gradients, async_op=True).get_future().then(when_summed)
