"""Placing the training loop's workers with Ray Train, and starting them again when one is lost."""

import errno
import logging
import tempfile
import threading
import uuid
from multiprocessing.pool import ThreadPool

import ray
import ray.train
from ray.train.torch import TorchTrainer, get_device
from ray.train.v2.api.config import ScalingConfig

from pipelines import cluster
from pipelines.capacity import Request, possible_nodes, require_room
from yoloformer.cores import available_cores
from yoloformer.data.manifest import FILE_NAME as MANIFEST
from yoloformer.errors import UserError
from yoloformer.terminal import say
from yoloformer.training import loop
from yoloformer.training.checkpoints import Checkpoints
from yoloformer.training.run import Job, Launch
from yoloformer.training.team import Team

RETRIES_WITHOUT_PROGRESS = 3
RESIZE_CHECK_SECONDS = 10
REPLACEMENT_SECONDS = 15 * 60


def train_on_ray(job: Job, request: Request, stop: threading.Event) -> None:
    """Ray's own retries are off, since they cannot tell a lost node from a failure that would only repeat."""
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    checkpoints = Checkpoints(job.run.location)
    retries, saved = 0, checkpoints.steps()[:1]
    cluster.require_visible([job.dataset.location / MANIFEST, job.run.config_file], request.nodes())
    while _wait_for_room(request, stop):
        try:
            with ThreadPool(1) as pool:  # on the main thread, Ray Train would take over Ctrl-C and save nothing
                pool.apply(_fit, (job, request))
            return
        except ray.train.TrainingFailedError as error:
            failures = list(getattr(error, "worker_failures", {}).values())
            if mistake := next((failure for failure in failures if isinstance(failure, UserError)), None):
                raise mistake from None
            retries, saved = (retries + 1 if checkpoints.steps()[:1] == saved else 1), checkpoints.steps()[:1]
            launch = job.run.read(Launch)
            if launch is None or launch.id != job.launch or stop.is_set():
                return
            if retries > RETRIES_WITHOUT_PROGRESS:
                raise
            cause = str(failures[0] if failures else error).strip().splitlines()[-1]
            say(f"A worker was lost ({cause}). Resuming from the last checkpoint.")


def _wait_for_room(request: Request, stop: threading.Event) -> bool:
    """A lost node may be replaced, even where no autoscaler promises it. False if told to stop meanwhile."""
    for second in range(REPLACEMENT_SECONDS):
        if request.room_on(possible_nodes()) >= request.workers[0]:
            return True
        if second % 60 == 0:
            say(f"Waiting up to {(REPLACEMENT_SECONDS - second) // 60} minutes for a node to replace the lost one.")
        if stop.wait(1):
            return False
    require_room(request)
    return True


def _fit(job: Job, request: Request) -> None:
    fewest, most = request.workers
    scaling = ScalingConfig(
        num_workers=fewest if fewest == most else (fewest, most),
        use_gpu=request.gpu,
        resources_per_worker=request.resources,
        placement_strategy="PACK",
        elastic_resize_monitor_interval_s=RESIZE_CHECK_SECONDS,
    )
    # Ray would silently resume a run of the same name. The checkpoints are the library's, so it gets a new one.
    name = f"yoloformer-{uuid.uuid4().hex[:8]}"
    with tempfile.TemporaryDirectory() as unused_storage:
        TorchTrainer(
            lambda: _work(job, request),
            scaling_config=scaling,
            run_config=ray.train.RunConfig(name=name, storage_path=unused_storage),
        ).fit()


def _work(job: Job, request: Request) -> None:
    neighbours = ray.train.get_context().get_local_world_size()
    cores = job.placement.threads or max(1, min(request.cpus, available_cores() // neighbours))
    try:
        loop.train(job, Team.of_process_group(get_device(), cores))
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise UserError(f"{error}. Free some space, and run the same command again.") from None
        raise
