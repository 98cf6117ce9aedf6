"""Placing the training loop's workers with Ray Train, and starting them again when one is lost or more will fit."""

import errno
import logging
import tempfile
import textwrap
import threading
import uuid
from contextlib import suppress
from multiprocessing.pool import AsyncResult, ThreadPool

import ray
import ray.train
from ray.train.torch import TorchTrainer, get_device

from pipelines import cluster
from pipelines.capacity import Request
from pipelines.loopback import LoopbackConfig
from pipelines.reservations import reserving, wait_for_reservations
from yoloformer.dataset.manifest import FILE_NAME as MANIFEST
from yoloformer.support.cores import available_cores
from yoloformer.support.errors import UserError
from yoloformer.support.process_state import log_level
from yoloformer.support.terminal import say
from yoloformer.training import loop
from yoloformer.training.checkpoints import Checkpoints
from yoloformer.training.distributed import ProcessGroup
from yoloformer.training.run import Heartbeat, Job, Result

RETRIES_WITHOUT_PROGRESS = 3
GROWTH_CHECK_SECONDS = 5


@log_level("ray.train", logging.ERROR)
def train_on_ray(job: Job, request: Request, stop: threading.Event) -> None:
    """Ray's own retries are off, since they cannot tell a lost node from a failure that would only repeat."""
    checkpoints = Checkpoints(job.run.location)
    retries = 0
    saved = checkpoints.steps()[:1]
    while workers := wait_for_reservations(request, stop):
        cluster.require_visible([job.dataset.location / MANIFEST, job.run.config_file], request.nodes())
        try:
            with ThreadPool(1) as pool:  # on the main thread, Ray Train would take over Ctrl-C and save nothing
                fitting = pool.apply_async(_fit, (job, request, workers))
                growing = workers < request.workers[1] and _stop_once_more_fit(job, request, workers, fitting)
                fitting.get()
            if not growing or ((result := job.run.read(Result)) and result.status != "interrupted"):
                return
        except ray.train.TrainingFailedError as error:
            if stop.is_set() or not job.run.owned_by(job.launch):
                return
            failures = list(getattr(error, "worker_failures", {}).values())
            if mistake := next((failure for failure in failures if isinstance(failure, UserError)), None):
                raise mistake from None
            newest = checkpoints.steps()[:1]
            retries = retries + 1 if newest == saved else 1
            saved = newest
            if retries > RETRIES_WITHOUT_PROGRESS:
                raise next((failure for failure in failures if isinstance(failure, OSError)), error) from None
            cause = textwrap.shorten(str(failures[0] if failures else error).strip().splitlines()[-1], 140)
            say(f"A worker was lost ({cause}). Resuming from the last checkpoint.")
        if stop.is_set() or not job.run.owned_by(job.launch):
            return
        job.run.tell_workers(job.launch, stop=False)
        job.run.remove(Result)
        job.run.remove(Heartbeat)


def _stop_once_more_fit(job: Job, request: Request, workers: int, fitting: AsyncResult) -> bool:
    """Returns when the workers have ended, with whether they were told to save and make way for more."""
    # Any sooner, and these reservations could take the workers' own places.
    while not fitting.ready() and not _has_begun(job):
        fitting.wait(1)
    with reserving(request, [1] * (request.workers[1] - workers)) as granted:
        seen = 0
        while not fitting.ready():
            before = seen
            seen = granted()
            if seen and seen == before:  # nodes often come several at a time
                with suppress(OSError):  # the store is away, and the next round asks again
                    job.run.tell_workers(job.launch, stop=True)
                    fitting.wait()
                    return True
            fitting.wait(GROWTH_CHECK_SECONDS)
    return False


def _has_begun(job: Job) -> bool:
    with suppress(OSError):
        return (beat := job.run.read(Heartbeat)) is not None and beat.launch == job.launch
    return False


def _fit(job: Job, request: Request, workers: int) -> None:
    scaling = ray.train.ScalingConfig(
        num_workers=workers, use_gpu=request.gpu, resources_per_worker=request.resources, placement_strategy="PACK"
    )
    # Ray would silently resume a run of the same name. The checkpoints are the library's, so it gets a new one.
    name = f"yoloformer-{uuid.uuid4().hex[:8]}"
    with tempfile.TemporaryDirectory() as folder:
        TorchTrainer(
            lambda: _work(job, request),
            torch_config=LoopbackConfig(store=f"{folder}/store") if cluster.is_on_loopback() else None,
            scaling_config=scaling,
            run_config=ray.train.RunConfig(name=name, storage_path=folder),
        ).fit()


def _work(job: Job, request: Request) -> None:
    neighbours = ray.train.get_context().get_local_world_size()
    cores = job.placement.threads or max(1, min(request.cpus, available_cores() // neighbours))
    try:
        loop.train(job, ProcessGroup.default(get_device(), cores))
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise UserError(f"{error}. Free some space, and run the same command again.") from None
        raise
