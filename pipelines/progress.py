"""Showing a run's progress by reading its folder, which works the same wherever its workers are."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from yoloformer.terminal import console, progress_bar, say
from yoloformer.training.run import Heartbeat, Job

PLAIN_LINE_SECONDS = 15
SILENCE_SECONDS = 60


class Follower:
    def __init__(self, job: Job, first_step: int) -> None:
        self.job, self.bar = job, progress_bar()
        self.task = self.bar.add_task("Starting", total=None)
        self.scored_until = first_step
        self.first: tuple[float, Heartbeat] | None = None
        self.last_step = -1
        self.printed_at = self.moved_at = time.monotonic()

    def update(self) -> None:
        beat, rows = self.job.run.read(Heartbeat), self.job.run.metrics()
        if beat is None or beat.launch != self.job.launch:
            self._mention_silence("Waiting for the workers to be placed, to cache the dataset and to compile.")
            return
        if self.first is None or self.first[1].workers != beat.workers:
            self.first = time.monotonic(), beat
            workers = f"{beat.workers} {beat.device} worker" + "s" * (beat.workers > 1)
            epochs = beat.total_steps / beat.steps_per_epoch
            steps = f"{beat.total_steps:,} steps of {self.job.config.batch_size} images ({epochs:.4g} epochs)"
            say(f"Training {steps} on {workers}, in {beat.precision}{', compiled' * beat.compile}.")
            for note in beat.notes:
                say(f"Note: {note}")
        key = f"{self.job.config.validation.split}/mAP50"
        for row in rows:
            if key in row and row["step"] > self.scored_until:
                self.scored_until = row["step"]
                say(f"epoch {row['epoch']:.4g}  {key.replace('/', ' ')} {row[key]:.4f}")
        if beat.step == self.last_step:
            self._mention_silence(f"Still at step {beat.step:,}: validating, or waiting for workers or the store.")
            return
        self.last_step, self.moved_at = beat.step, time.monotonic()
        text = f"epoch {beat.step / beat.steps_per_epoch:.1f}  step {beat.step:,}/{beat.total_steps:,}"
        if latest := next((row for row in reversed(rows) if "loss" in row), None):
            text += f"  loss {latest['loss']:.3f}  {latest['images_per_second']:.1f} images/s"
        if self.bar.tasks[0].total is None:  # steps of an earlier launch say nothing of the speed
            self.bar.reset(self.task, total=beat.total_steps, completed=beat.step)
        self.bar.update(self.task, description=text, completed=beat.step)
        since, done = time.monotonic() - self.first[0], beat.step - self.first[1].step
        if not console.is_terminal and done > 0 and time.monotonic() - self.printed_at >= PLAIN_LINE_SECONDS:
            self.printed_at = time.monotonic()
            say(f"{text}  {timedelta(seconds=round((beat.total_steps - beat.step) * since / done))} left")

    def _mention_silence(self, text: str) -> None:
        if time.monotonic() - self.moved_at >= SILENCE_SECONDS:
            self.moved_at = time.monotonic()
            say(text)


@contextmanager
def following(job: Job, first_step: int) -> Iterator[None]:
    follower, ended = Follower(job, first_step), threading.Event()

    def follow() -> None:
        last_look = False
        while not last_look:
            last_look = ended.wait(1 if job.run.location.is_local else 3)
            with suppress(OSError):  # a store that is away for a moment costs only a line of progress
                follower.update()

    thread = threading.Thread(target=follow, daemon=True)
    with follower.bar:
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
