"""The workers of one run, as seen from one of them."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """With one worker, every method returns at once and no process group is needed."""

    device: torch.device
    cores: int
    rank: int = 0
    size: int = 1

    @classmethod
    def of_process_group(cls, device: torch.device, cores: int) -> "Team":
        return cls(device, cores, distributed.get_rank(), distributed.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every worker's value, by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def agree(self, value: T) -> T:
        """The leader's value."""
        return self.gather(value)[0]
