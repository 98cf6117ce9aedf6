"""A run's progress, and the rows of its `metrics.jsonl`."""

import math
import time
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

from yoloformer.evaluation.voc import VocScores
from yoloformer.loading.sampler import steps_per_epoch
from yoloformer.training.checkpoints import Progress
from yoloformer.training.lease import RunLease
from yoloformer.training.optimizers import lr_schedule
from yoloformer.training.run import Job
from yoloformer.training.trainer import PendingStep, StepResult

ROWS_PER_RUN = 50
MAX_STEPS_PER_ROW = 200


class MetricLogger:
    """Counts a step only when its result is read, which can be after the next one has been launched."""

    def __init__(
        self, job: Job, lease: RunLease, progress: Progress, total_steps: int, loss_names: tuple[str, ...]
    ) -> None:
        self.loss_names = loss_names
        self.job = job
        self.lease = lease
        self.progress = progress
        self.total_steps = total_steps
        self.steps_per_epoch = steps_per_epoch(job.dataset.size("train"), job.config.batch_size)
        self.steps_per_row = min(math.ceil(total_steps / ROWS_PER_RUN), MAX_STEPS_PER_ROW)
        self.unread: deque[tuple[PendingStep, dict[str, float]]] = deque()
        self._ticked_at = time.monotonic()
        self._write()

    def add_step(self, pending: PendingStep, waited: float) -> None:
        """`waited` is the seconds for which it waited for its data."""
        self.unread.append((pending, {"steps": 1.0, "seconds": self.tick(), "waited": waited}))

    def read_oldest_step(self) -> StepResult:
        progress = self.progress
        (pending, sums) = self.unread.popleft()
        result = pending.result()
        sums["seconds"] += self.tick()
        progress.step += 1
        if result.finite:
            progress.skipped_in_a_row = 0
            sums |= dict(result.losses, finite=1, gradient_norm=result.gradient_norm)
        else:
            progress.skipped += 1
            progress.skipped_in_a_row += 1
        for name, value in sums.items():
            progress.window[name] = progress.window.get(name, 0) + value
        if progress.step % self.steps_per_row == 0 or progress.step == self.total_steps:
            self._add_row(self._window_means())
            progress.window = {}
        return result

    def add_scores(self, split: str, scores: VocScores) -> None:
        self.tick()
        by_class = {f"{split}/AP50/{name}": s.voc for name, s in scores.classes.items() if s.voc is not None}
        self._add_row({f"{split}/mAP50": scores.voc, f"{split}/mAP50_11point": scores.voc07} | by_class)

    def tick(self) -> float:
        """Adds the seconds since the last tick to the run's, and returns them."""
        seconds = time.monotonic() - self._ticked_at
        self._ticked_at += seconds
        self.progress.seconds += seconds
        return seconds

    def _window_means(self) -> dict[str, float]:
        window = self.progress.window
        config = self.job.config
        row = {
            "lr": config.optimizer.lr * lr_schedule(self.progress.step - 1, self.total_steps, config.optimizer.warmup),
            "images_per_second": config.batch_size * window["steps"] / window["seconds"],
            "data_wait_seconds": window["waited"] / window["steps"],
            "skipped_steps": self.progress.skipped,
        }
        if finite := window.get("finite"):
            losses = {f"loss/{name}": window[name] / finite for name in self.loss_names}
            row |= {"loss": sum(losses.values()), **losses, "gradient_norm": window["gradient_norm"] / finite}
        return row

    def _add_row(self, values: Mapping[str, Any]) -> None:
        progress = self.progress
        position = {"step": progress.step, "epoch": progress.step / self.steps_per_epoch, "seconds": progress.seconds}
        progress.rows.append({**position, "time": time.time(), **values})
        self._write()

    def _write(self) -> None:
        self.lease.write("metrics", partial(self.job.run.write_metrics, list(self.progress.rows)))
