"""A process group for Ray Train's workers on one machine, which opens no port to the network.

Ray Train's own meets through PyTorch's TCP store, which listens on every interface and asks for no password.
"""

import os
import sys
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.torch import TorchConfig
from torch import distributed

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


@dataclass
class LoopbackConfig(TorchConfig):
    store: str = ""
    """A new file, through which the workers meet."""

    @property
    def backend_cls(self) -> type:
        return _LoopbackBackend


class _LoopbackBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: LoopbackConfig) -> None:
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        world_size = len(worker_group)
        joining = [
            worker_group.execute_single_async(rank, _join, backend, backend_config.store, rank, world_size)
            for rank in range(world_size)
        ]
        ray.get(joining)


def _join(backend: str, store: str, rank: int, world_size: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    distributed.init_process_group(
        backend, store=distributed.FileStore(store, world_size), rank=rank, world_size=world_size
    )
