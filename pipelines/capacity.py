"""What each training worker asks of the cluster, and whether the cluster has it or can grow to it."""

from dataclasses import dataclass

import ray

from pipelines.cluster import working_nodes
from yoloformer.config import Placement
from yoloformer.errors import UserError

Resources = dict[str, float]

MOST_CPUS_PER_GPU = 16


@dataclass(frozen=True)
class Request:
    workers: tuple[int, int]
    cpus: int
    gpu: bool

    @property
    def resources(self) -> Resources:
        return {"CPU": self.cpus, "GPU": 1} if self.gpu else {"CPU": self.cpus}

    def __str__(self) -> str:
        return f"{self.cpus} CPU{'s' * (self.cpus > 1)}" + (" and a GPU" if self.gpu else "")

    def nodes(self) -> list[dict]:
        """Those that could hold a worker now."""
        return [node for node in working_nodes() if self.room_on([node["Resources"]])]

    def room_on(self, nodes: list[Resources]) -> int:
        return sum(int(min(node.get(name, 0) // need for name, need in self.resources.items())) for node in nodes)


def present_nodes() -> list[Resources]:
    return [node["Resources"] for node in working_nodes()]


def possible_nodes() -> list[Resources]:
    """The cluster at the largest that its autoscaler may make it."""
    config = ray._private.state.state.get_cluster_config()  # Ray has no public way to ask
    groups = config.node_group_configs if config else []
    unlimited = 1024
    grown = [
        dict(group.resources) for group in groups for _ in range(group.max_count if group.max_count >= 0 else unlimited)
    ]
    return grown or present_nodes()


def worker_request(placement: Placement, nodes: list[Resources] | None = None) -> Request:
    """Judged by the whole cluster, since the node that runs the driver often has no GPU."""
    nodes = nodes or possible_nodes()
    gpu_nodes = [node for node in nodes if node.get("GPU")]
    if placement.device == "cuda" and not gpu_nodes:
        raise UserError("--device cuda: the Ray cluster has no GPU, and cannot add one. Use --device cpu.")
    if gpu_nodes and placement.device != "cpu":
        share = min(int(node.get("CPU", 0) // node["GPU"]) for node in gpu_nodes)
        return Request(placement.workers, placement.threads or max(1, min(share, MOST_CPUS_PER_GPU)), gpu=True)
    largest = max((int(node.get("CPU", 0)) for node in nodes), default=1)
    shares = [Request(placement.workers, cpus, gpu=False) for cpus in range(largest, 0, -1)]
    widest = next((request.cpus for request in shares if request.room_on(nodes) >= placement.workers[1]), 1)
    return Request(placement.workers, placement.threads or widest, gpu=False)


def require_room(request: Request) -> None:
    """Refuses a request that would wait for ever."""
    if (room := request.room_on(possible_nodes())) < request.workers[0]:
        raise UserError(
            f"The Ray cluster can hold {room} workers of {request}, and --workers asks for {request.workers[0]}. "
            "Lower --workers or --threads, or add nodes and run the same command again."
        )
