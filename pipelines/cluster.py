"""Joining a Ray cluster or starting one on this machine, and checking that work can be placed on it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import pipelines
from pipelines.placement import on_a_cluster
from pipelines.ray_internals import starting_on_loopback
from yoloformer.support.cores import available_cores
from yoloformer.support.errors import UserError
from yoloformer.support.process_state import log_level
from yoloformer.support.storage import Location

# Ray puts the user's folder first on its workers' import path, where `pipelines` may be something else.
ray.cloudpickle.register_pickle_by_value(pipelines)

LOOK_SECONDS = 180
NODE_WAS_LOST = (ray.exceptions.NodeDiedError, ray.exceptions.WorkerCrashedError, ray.exceptions.TaskUnschedulableError)


@contextmanager
def connected(min_cpus: int = 1) -> Iterator[None]:
    """Ray's CPUs are only bookkeeping, so a local cluster claims `min_cpus` even if the machine has fewer."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(log_level("ray", logging.ERROR))
        if on_a_cluster():
            ray.init(logging_level=logging.ERROR, log_to_driver=False)
        else:
            stack.enter_context(starting_on_loopback())
            ray.init(
                address="local",
                num_cpus=max(available_cores(), min_cpus),
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        stack.callback(ray.shutdown)
        yield


def is_on_loopback() -> bool:
    """Whether the cluster is one node that no other machine can reach."""
    return [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]


def working_nodes(resource: str = "CPU") -> list[dict]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)]


def require_visible(files: Sequence[Location], nodes: list[dict]) -> None:
    """Refuses a file that one of `nodes` cannot see."""
    look = ray.remote(num_cpus=0, max_retries=0)(_first_unreachable)
    asked = [
        look.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(files)
        for node in nodes
    ]
    for node, answer in zip(nodes, asked, strict=True):
        try:
            problem = ray.get(answer, timeout=LOOK_SECONDS)
        except ray.exceptions.GetTimeoutError:
            problem = f"{files[0]} within {LOOK_SECONDS} s"
        except ray.exceptions.RayTaskError as error:
            problem = f"{files[0]} ({error.cause})"
        except ray.exceptions.RuntimeEnvSetupError as error:
            problem = f"the job's environment ({str(error).strip().splitlines()[-1]})"
        except NODE_WAS_LOST:  # it will get no work
            continue
        if problem:
            raise UserError(
                f"The node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}) cannot reach {problem}. "
                "Use a folder that every node mounts, or an object store for which every node has credentials."
            )


def _first_unreachable(files: Sequence[Location]) -> str | None:
    for file in files:
        try:
            if not file.exists():
                return str(file)
        except OSError as error:
            return f"{file} ({error})"
    return None
