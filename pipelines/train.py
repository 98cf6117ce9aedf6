"""The driver of a run: it checks, claims and starts the run, places its workers, and follows them."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from pipelines.placement import on_a_cluster
from pipelines.progress import following
from pipelines.tracker import Tracker, tracking_uri
from yoloformer.config import Config, Placement
from yoloformer.cores import available_cores
from yoloformer.data.dataset import Dataset
from yoloformer.errors import without_credentials
from yoloformer.storage import Location, require_lasting
from yoloformer.terminal import say, short
from yoloformer.training import requirements
from yoloformer.training.run import Job, Plan, Result, Run


def check(config: Config, placement: Placement, out: Location) -> None:
    """Whatever can be refused without the dataset."""
    require_lasting(out, "--out")
    requirements.check_settings(config, placement)
    Run(out).require_same(config)
    if not Run(out).config_file.exists():
        requirements.check_starting_weights(config)
    if placement.mlflow:
        tracking_uri(out)


def train(
    dataset: Dataset,
    out: Location,
    config: Config,
    placement: Placement,
    started: float | None = None,
    plan: Plan | None = None,
    stop: threading.Event | None = None,
) -> Result:
    """Starts or resumes the run at `out`, or does nothing if it is done.

    `--minutes` counts from `started`, unless `plan` is another run's timing. Setting `stop` acts as Ctrl-C does.
    """
    started, run, stop = started or time.time(), Run(out), stop or threading.Event()
    check(config, placement, out)
    requirements.check_dataset(config, dataset)
    dataset.check_shards()
    run.require_same(config, dataset, placement.workers[1])
    if (result := run.read(Result)) and result.status in ("finished", "diverged"):
        say(f"{short(out)} has already {result.status}.")
        return result
    requirements.check_settings(run.resolve(config, dataset, placement.workers[1]), placement)
    with ExitStack() as stack:
        tracker = Tracker(run, tracking_uri(out)) if placement.mlflow else None
        if tracker:
            stack.callback(tracker.close)
        work = _engine(placement, stack)
        from yoloformer.training.start import begin_run  # PyTorch takes seconds to import, so mistakes come first

        job, first_step = begin_run(run, config, dataset, placement, started)
        if plan and run.read(Plan) is None:
            run.write(plan)
        if tracker:
            tracker.start()
            if config.minutes:
                tracker.wait_until_quiet()
        try:
            with _stopping(job, stop), following(job, first_step):
                work(job, stop)
        except Exception as error:
            if run.owned_by(job.launch):
                run.write(Result(status="failed", launch=job.launch, message=without_credentials(str(error))))
            raise
    if not run.owned_by(job.launch):
        return Result(status="interrupted", launch=job.launch, message=f"A newer launch has taken over {short(out)}.")
    return run.read(Result) or Result(status="interrupted", launch=job.launch)


def _engine(placement: Placement, stack: ExitStack) -> Callable[[Job, threading.Event], None]:
    """Refuses a device or a number of workers that is not to be had."""
    if placement.engine == "ray" or (placement.engine == "auto" and (placement.workers[1] > 1 or on_a_cluster())):
        from pipelines import capacity, cluster, ray_train

        stack.enter_context(cluster.connected(least_cpus=placement.least_cpus))
        request = capacity.worker_request(placement)
        capacity.require_room(request)
        return lambda job, stop: ray_train.train_on_ray(job, request, stop)
    from yoloformer.devices import find_device, require_trainable
    from yoloformer.training import loop
    from yoloformer.training.distributed import ProcessGroup

    require_trainable(device := find_device(placement.device))
    group = ProcessGroup(device, placement.threads or available_cores())
    return lambda job, stop: loop.train(job, group, stop.is_set)


@contextmanager
def _stopping(job: Job, stop: threading.Event) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM asks the workers to save and stop. A second one does not wait for them."""
    ended = threading.Event()

    def handle(number: int, frame: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    def tell_the_workers() -> None:
        while not ended.wait(0.2):
            with suppress(OSError):
                if stop.is_set():
                    job.run.tell_workers(job.launch, stop=True)
                    return

    messenger = threading.Thread(target=tell_the_workers, daemon=True)
    messenger.start()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        ended.set()
        messenger.join()
