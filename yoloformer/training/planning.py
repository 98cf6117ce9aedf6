"""Deciding a run's precision, whether to compile, and its number of steps."""

import shutil
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import torch

from yoloformer.config import Config
from yoloformer.data.loader import TrainingChunks
from yoloformer.data.sampler import steps_per_epoch
from yoloformer.errors import UserError
from yoloformer.training.run import Job, Plan
from yoloformer.training.team import Team
from yoloformer.training.trainer import Trainer
from yoloformer.training.validation import match_split

VALIDATIONS, MOST_EPOCHS_UNVALIDATED = 5, 10
# Compiling costs about 7 s on a CPU the first time and 2 s after, and minutes on a GPU.
PIXELS_WORTH_COMPILING = {"cpu": 1e8, "cuda": 2e10}
MINUTES_WORTH_COMPILING = {"cpu": 0.7, "cuda": 20}
SHARE_OF_MISH_WITH_A_BACKBONE = 0.4
WARM_UP_STEPS, LEAST_TIMED_STEPS, TIMED_SHARE, MOST_TIMED_SECONDS = 2, 3, 0.04, 20
TIMED_IMAGES = 16
CLOSING_SECONDS = 2


def planned_steps(config: Config, images: int) -> int:
    """The length of a run that is not given in minutes."""
    per_epoch = steps_per_epoch(images, config.batch_size)
    return per_epoch * (config.epochs or max(config.min_epochs, -(-config.min_steps // per_epoch)))


def validation_interval(config: Config, total_steps: int, per_epoch: int) -> int:
    """In steps."""
    epochs = config.validation.every or min(-(-total_steps // (per_epoch * VALIDATIONS)), MOST_EPOCHS_UNVALIDATED)
    return epochs * per_epoch


def choose_arithmetic(job: Job, team: Team, saved: Plan | None) -> tuple[str, bool]:
    """The precision, and whether to compile. A resumed run keeps both unless its device or a flag has changed."""
    device, placement = team.device.type, job.placement
    if saved and saved.device != device:
        saved = None
    precision: str = placement.precision
    if precision == "auto":
        precision = saved.precision if saved else quickest_precision(team.device)
    if precision == "float64" and device == "mps":
        raise UserError("--precision float64 does not run on MPS. Add --device cpu.")
    can_compile = precision != "float64" and device != "mps" and _has_compiler()
    if placement.compile and not can_compile:
        raise UserError("--compile needs a C++ compiler, a CPU or CUDA, and a precision other than float64.")
    if placement.compile is not None:
        return precision, placement.compile
    return precision, can_compile and (saved.compile if saved else _worth_compiling(job, team))


def quickest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():  # without the instructions it is far slower
        return "bfloat16"
    return "float32"


def _has_compiler() -> bool:
    """Compiling builds a Python extension, and a distribution's Python comes without the headers for that."""
    headers = Path(sysconfig.get_path("include")) / "Python.h"
    return sys.platform == "linux" and shutil.which("g++") is not None and headers.exists()


def _worth_compiling(job: Job, team: Team) -> bool:
    config, device = job.config, team.device.type
    share = SHARE_OF_MISH_WITH_A_BACKBONE if device == "cpu" and config.model.backbone else 1
    if config.minutes:
        return config.minutes * share >= MINUTES_WORTH_COMPILING[device]
    pixels = planned_steps(config, job.dataset.size("train")) * config.batch_size * config.image_size**2
    return pixels * share / team.size >= PIXELS_WORTH_COMPILING[device]


def steps_in_time(job: Job, team: Team, trainer: Trainer, loaders: int, rewind: Callable[[], None]) -> int:
    """How many steps fit into --minutes, by a short timing. `rewind` undoes its steps and saves a checkpoint."""
    config, dataset = job.config, job.dataset
    step_seconds = _time_steps(job, team, trainer, loaders)
    sample = min(TIMED_IMAGES * team.size, dataset.size("train"))
    _, image_seconds = (_seconds(lambda: match_split(trainer.average, dataset, "train", team, sample)) for _ in "12")
    checkpoint_seconds = _seconds(rewind)
    validated = config.validation.split
    validation_seconds = dataset.size(validated) * image_seconds / sample + checkpoint_seconds
    last_images = sum(dataset.size(split) for split in ("val", "test") if split != validated)
    budget = job.seconds_left - last_images * image_seconds / sample - CLOSING_SECONDS
    step_seconds *= 1 + checkpoint_seconds / (job.placement.checkpoint_minutes * 60)
    per_epoch = steps_per_epoch(dataset.size("train"), config.batch_size)
    unchecked = max(1, int(budget / step_seconds))
    validations = -(-unchecked // validation_interval(config, unchecked, per_epoch))
    return team.agree(max(1, int(budget / (step_seconds + validations * validation_seconds / unchecked))))


def _time_steps(job: Job, team: Team, trainer: Trainer, loaders: int) -> float:
    endless = 10**9  # keeps the learning rate near 0
    blocks = trainer.network.backbone.block_count
    chunks = TrainingChunks.of(job.config, job.dataset, endless, blocks, team.rank, team.size)
    allowed = min(TIMED_SHARE * 60 * (job.config.minutes or 0), MOST_TIMED_SECONDS)
    durations: list[float] = []
    last = time.perf_counter()
    for step, batch in enumerate(chunks.steps(0, loaders, pinned=team.device.type == "cuda")):
        timed = durations[WARM_UP_STEPS:]
        result = trainer.step(batch, step, endless, stop=len(timed) + 1 >= LEAST_TIMED_STEPS and sum(timed) > allowed)
        durations.append(time.perf_counter() - last)
        last += durations[-1]
        if result.stop:
            break
    return statistics.median(durations[WARM_UP_STEPS:])


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
