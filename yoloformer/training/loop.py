"""The one training loop. Every worker calls `train`, in the user's process or under any launcher."""

import math
import time
from collections.abc import Callable
from typing import Any

import cv2
import torch

from yoloformer.data.loader import TrainingChunks
from yoloformer.devices import keep_freed_memory
from yoloformer.errors import UserError
from yoloformer.evaluation.match_file import save_matches, split_digest
from yoloformer.evaluation.voc import score_matches
from yoloformer.model.loss import LOSS_NAMES
from yoloformer.training import planning
from yoloformer.training.checkpoints import Checkpoint, Checkpoints
from yoloformer.training.journal import Journal
from yoloformer.training.run import Job, Plan, Result
from yoloformer.training.team import Team
from yoloformer.training.trainer import StepResult, Trainer
from yoloformer.training.validation import match_split

MOST_SKIPS_IN_A_ROW = 20  # enough for float16's loss scale to come down from any start
MOST_LOADERS = 16
CORES_PER_CPU_LOADER = 8
OUT_OF_MEMORY = ("out of memory", "can't allocate memory")


def train(job: Job, team: Team, should_stop: Callable[[], bool] = lambda: False) -> None:
    """Continues the run from its latest checkpoint, and leaves the outcome in its `result.json`."""
    try:
        loaders = _share_cores(job, team)
        journal = _resume(job, team, loaders)
        outcome = _run_steps(journal, loaders, should_stop) or _finish(journal)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or any(text in str(error) for text in OUT_OF_MEMORY):
            raise _out_of_memory(job, team) from None
        raise
    if journal.may_write():
        progress = journal.progress
        job.run.write(Result(launch=job.launch, step=progress.step, seconds=progress.seconds, **outcome))


def _run_steps(journal: Journal, loaders: int, should_stop: Callable[[], bool]) -> dict[str, Any] | None:
    """The outcome, if the run ends before its last step."""
    job, team, trainer, progress = journal.job, journal.team, journal.trainer, journal.progress
    total, split = journal.plan.total_steps, job.config.validation.split
    validation_interval = planning.validation_interval(job.config, total, journal.steps_per_epoch)
    blocks = trainer.network.backbone.block_count
    chunks = TrainingChunks.of(job.config, job.dataset, total, blocks, team.rank, team.size)
    batches = chunks.steps(progress.step, loaders, pinned=team.device.type == "cuda")
    while progress.step < total:
        journal.beat()
        asked_at = time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - asked_at
        result = trainer.step(batch, progress.step, total, journal.loss_scale, should_stop() or journal.stop_requested)
        journal.record_step(result, waited)
        if progress.skipped_in_a_row >= (MOST_SKIPS_IN_A_ROW if progress.step < total else 2):
            return {"status": "diverged", "message": _divergence(journal, result)}
        at_milestone = progress.step % validation_interval == 0 or progress.step == total
        if at_milestone and job.dataset.size(split):
            scores = score_matches(match_split(trainer.average, job.dataset, split, team), job.dataset.manifest.classes)
            journal.record_scores(split, scores)
            journal.keep_if_best(scores)
        if at_milestone or result.stop or journal.checkpoint_is_due:
            journal.save_checkpoint()
        if result.stop and progress.step < total:
            return {"status": "interrupted"}
    return None


def _finish(journal: Journal) -> dict[str, Any]:
    """Saves the chosen weights, and scores them on the split that had no say in the choice."""
    job, progress, network = journal.job, journal.progress, journal.trainer.average
    journal.save_model()
    chosen_on = None
    scores: dict[str, Any] = {}
    if journal.best:
        network.load_state_dict(journal.best)
        chosen_on = job.config.validation.split
        scores[chosen_on] = progress.best_scores
    held_out = [split for split in ("val", "test") if job.dataset.size(split)]
    for split in held_out:
        is_reported = split == held_out[-1]
        if is_reported or split not in scores:
            matches = match_split(network, job.dataset, split, journal.team)
            if is_reported and journal.may_write():
                save_matches(job.run.location, matches)
        if split not in scores:
            final = score_matches(matches, job.dataset.manifest.classes)
            journal.record_scores(split, final)
            scores[split] = final.as_json()
    data = {split: split_digest(job.dataset.manifest, split) for split in held_out}
    return {
        "status": "finished",
        "best_step": progress.best_step,
        "chosen_on": chosen_on,
        "scores": {
            split: scores[split] | {"data": data[split], "notes": job.dataset.manifest.near_copy_notes(split)}
            for split in held_out
        },
    }


def _resume(job: Job, team: Team, loaders: int) -> Journal:
    checkpoint, plan = _agreed_checkpoint(job, team), team.agree(job.run.read(Plan))
    precision, compiled = team.agree(planning.choose_arithmetic(job, team, plan))
    trainer = Trainer(checkpoint.blueprint, job.config, team, precision)
    trainer.load_state(checkpoint.state)
    if compiled:
        trainer.compile()

    def rewind() -> None:
        trainer.load_state(checkpoint.state)
        if team.leads:
            Checkpoints(job.run.location).save(checkpoint._replace(state=trainer.state()))

    if plan:
        total = plan.total_steps
    elif job.config.minutes:
        total = planning.steps_in_time(job, team, trainer, loaders, rewind)
    else:
        total = planning.planned_steps(job.config, job.dataset.size("train"))
    plan = Plan(total_steps=total, device=team.device.type, precision=precision, compile=compiled)
    journal = Journal(job, team, trainer, plan, checkpoint)
    if journal.may_write():
        job.run.write(plan)
    return journal


def _agreed_checkpoint(job: Job, team: Team) -> Checkpoint:
    checkpoints = Checkpoints(job.run.location)
    checkpoint = checkpoints.latest() if team.leads else None
    step = team.agree(checkpoint.progress.step if checkpoint else None)
    if step is not None and not team.leads:
        checkpoint = checkpoints.load(step)
    if checkpoint is None:
        raise UserError(f"Worker {team.rank} cannot read {checkpoints.folder}. Put --out where every node can.")
    return checkpoint


def usual_loaders(team: Team) -> int:
    return team.cores // CORES_PER_CPU_LOADER if team.device.type == "cpu" else min(team.cores - 1, MOST_LOADERS)


def _share_cores(job: Job, team: Team) -> int:
    """Sets PyTorch's threads, and returns the number of loader processes."""
    loaders = usual_loaders(team) if job.placement.loaders is None else job.placement.loaders
    torch.set_num_threads(max(1, team.cores - loaders))
    cv2.setNumThreads(0)  # its threads would only contend with PyTorch's
    if team.device.type == "cpu":
        keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    return loaders


def _divergence(journal: Journal, result: StepResult) -> str:
    progress = journal.progress
    values = zip(
        (*(f"{name} loss" for name in LOSS_NAMES), "gradient"), (*result.losses, result.gradient_norm), strict=True
    )
    culprit = next(name for name, value in values if not math.isfinite(value))
    rates = (
        "--optimizer.lr and --optimizer.muon-lr" if journal.job.config.optimizer.name == "muon" else "--optimizer.lr"
    )
    return (
        f"Training diverged: the {culprit} has not been finite since step "
        f"{progress.step - progress.skipped_in_a_row + 1}. Lower {rates}, and train into a new --out."
    )


def _out_of_memory(job: Job, team: Team) -> UserError:
    chunk = job.config.chunk_size
    smaller = [size for size in range(max(2, team.size), chunk // 2 + 1) if job.config.batch_size % size == 0]
    remedy = f"Set --norm-batch {smaller[-1]}, which keeps the batch size" if smaller else "Lower --image-size"
    return UserError(
        f"Out of memory on {team.device}, with {-(-chunk // team.size)} images of {job.config.image_size} px at once. "
        f"{remedy}, or add --workers."
    )
