"""What a run records as it goes: metrics, the best weights and checkpoints. Only the leading worker writes."""

import time
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from yoloformer.data.sampler import steps_per_epoch
from yoloformer.evaluation.voc import VocScores
from yoloformer.model.files import WEIGHTS_NAME
from yoloformer.model.loss import LOSS_NAMES
from yoloformer.model.weights import save_weights
from yoloformer.training.checkpoints import Checkpoint, Checkpoints
from yoloformer.training.optimizers import rate_factor
from yoloformer.training.run import Heartbeat, Job, Plan
from yoloformer.training.team import Team
from yoloformer.training.trainer import StepResult, Trainer

ROWS_PER_RUN, MOST_STEPS_PER_ROW = 50, 200
HEARTBEAT_SECONDS = {True: 1, False: 5}  # by whether the run is on a local disk
STEPS_BEFORE_SCALING_UP = 1000


class Journal:
    def __init__(self, job: Job, team: Team, trainer: Trainer, plan: Plan, resumed: Checkpoint) -> None:
        self.job, self.team, self.trainer, self.plan = job, team, trainer, plan
        self.progress = resumed.progress
        self.steps_per_epoch = steps_per_epoch(job.dataset.size("train"), job.config.batch_size)
        self.steps_per_row = min(-(-plan.total_steps // ROWS_PER_RUN), MOST_STEPS_PER_ROW)
        self.best: Mapping[str, Tensor] | None = resumed.state.get("best")
        if self.progress.best_step == self.progress.step:
            self.best = resumed.state["average"]
        self.stop_requested = False
        self._saved_at = self._ticked_at = time.monotonic()
        self._beat_at = -float("inf")
        self._write_metrics()

    @property
    def loss_scale(self) -> float:
        return self.progress.loss_scale if self.plan.precision == "float16" else 1

    def record_step(self, result: StepResult, waited: float) -> None:
        progress, seconds = self.progress, self._tick()
        progress.step += 1
        sums = {"steps": 1.0, "seconds": seconds, "waited": waited}
        if result.finite:
            progress.skipped_in_a_row = 0
            if progress.step % STEPS_BEFORE_SCALING_UP == 0 and self.plan.precision == "float16":
                progress.loss_scale *= 2
            sums |= dict(zip(LOSS_NAMES, result.losses, strict=True), finite=1, gradient_norm=result.gradient_norm)
        else:
            progress.skipped += 1
            progress.skipped_in_a_row += 1
            progress.loss_scale /= 2
        for name, value in sums.items():
            progress.window[name] = progress.window.get(name, 0) + value
        if progress.step % self.steps_per_row == 0 or progress.step == self.plan.total_steps:
            self._add_row(self._window_means())
            progress.window = {}

    def record_scores(self, split: str, scores: VocScores) -> None:
        self._tick()
        by_class = {f"{split}/AP50/{name}": s.voc for name, s in scores.classes.items() if s.voc is not None}
        self._add_row({f"{split}/mAP50": scores.voc, f"{split}/mAP50_11point": scores.voc07} | by_class)

    def keep_if_best(self, scores: VocScores) -> None:
        progress = self.progress
        if progress.best_scores is None or scores.voc >= progress.best_scores["voc"]:
            progress.best_step, progress.best_scores = progress.step, scores.as_json()
            self.best = {name: t.to("cpu", copy=True) for name, t in self.trainer.average.state_dict().items()}

    @property
    def checkpoint_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self.job.placement.checkpoint_minutes

    def save_checkpoint(self) -> None:
        if self.may_write():
            state = self.trainer.state()
            if self.best and self.progress.best_step != self.progress.step:
                state["best"] = self.best
            Checkpoints(self.job.run.location).save(Checkpoint(self.trainer.network.blueprint, self.progress, state))
            if self.progress.best_step == self.progress.step:
                self.save_model()
        self._tick()
        self._saved_at = time.monotonic()

    def save_model(self) -> None:
        """The best weights so far, or the latest if nothing has been validated."""
        if self.may_write():
            tensors = self.best or self.trainer.average.state_dict()
            save_weights(self.job.run.location / WEIGHTS_NAME, self.trainer.network.blueprint, tensors)

    def beat(self) -> None:
        """Now and then tells the driver where the run is, and learns whether to stop."""
        if time.monotonic() - self._beat_at < HEARTBEAT_SECONDS[self.job.run.location.is_local]:
            return
        self._beat_at = time.monotonic()
        if self.may_write():
            heartbeat = Heartbeat(
                launch=self.job.launch,
                step=self.progress.step,
                steps_per_epoch=self.steps_per_epoch,
                workers=self.team.size,
                **self.plan.model_dump(),
            )
            self.job.run.write(heartbeat)

    def may_write(self) -> bool:
        """False on all but the leader, and on the leader too once a newer launch has claimed the run."""
        if not self.team.leads:
            return False
        launch = self.job.run.owned_by(self.job.launch)
        self.stop_requested |= launch is None or launch.stop
        return launch is not None

    def _tick(self) -> float:
        seconds = time.monotonic() - self._ticked_at
        self._ticked_at += seconds
        self.progress.seconds += seconds
        return seconds

    def _window_means(self) -> dict[str, float]:
        window, config = self.progress.window, self.job.config
        row = {
            "lr": config.optimizer.lr
            * rate_factor(self.progress.step - 1, self.plan.total_steps, config.optimizer.warmup),
            "images_per_second": config.batch_size * window["steps"] / window["seconds"],
            "data_wait_seconds": window["waited"] / window["steps"],
            "skipped_steps": self.progress.skipped,
        }
        if finite := window.get("finite"):
            losses = {f"loss/{name}": window[name] / finite for name in LOSS_NAMES}
            row |= {"loss": sum(losses.values()), **losses, "gradient_norm": window["gradient_norm"] / finite}
        return row

    def _add_row(self, values: Mapping[str, Any]) -> None:
        progress = self.progress
        position = {"step": progress.step, "epoch": progress.step / self.steps_per_epoch, "seconds": progress.seconds}
        progress.rows.append({**position, "time": time.time(), **values})
        self._write_metrics()

    def _write_metrics(self) -> None:
        if self.may_write():
            self.job.run.write_metrics(self.progress.rows)
