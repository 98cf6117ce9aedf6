"""Keeping a run's best weights, and saving them and its checkpoints while it goes on."""

import time
from collections.abc import Mapping

from torch import Tensor

from yoloformer.evaluation.voc import VocScores
from yoloformer.model.files import WEIGHTS_NAME
from yoloformer.model.weights import save_weights
from yoloformer.support.devices import HostCopy
from yoloformer.training.checkpoints import Checkpoint, Checkpoints
from yoloformer.training.lease import RunLease
from yoloformer.training.run import Job
from yoloformer.training.trainer import Trainer


class Checkpointer:
    """Training stands still only for a copy of the tensors, and on CUDA the host does not wait even for that."""

    def __init__(self, job: Job, lease: RunLease, trainer: Trainer, resumed: Checkpoint) -> None:
        self.job = job
        self.lease = lease
        self.trainer = trainer
        self.progress = resumed.progress
        best = resumed.state.get("average" if self.progress.best_step == self.progress.step else "best")
        self.best: HostCopy[Mapping[str, Tensor]] | None = HostCopy(best) if best else None
        self._saved_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        is_time = time.monotonic() - self._saved_at >= 60 * self.job.placement.checkpoint_minutes
        return is_time and self.lease.is_main and not self.lease.is_saving

    def keep_if_best(self, scores: VocScores) -> None:
        progress = self.progress
        if progress.best_scores is None or scores.voc >= progress.best_scores["voc"]:
            progress.best_step = progress.step
            progress.best_scores = scores.as_json()
            self.best = HostCopy(self.trainer.ema.network.state_dict())

    def save_checkpoint(self) -> None:
        self._saved_at = time.monotonic()
        if not self.lease.is_main:
            return
        spec, progress, live = self.trainer.checkpoint(self.progress)
        is_best = progress.best_step == progress.step
        copies = {group: HostCopy(tensors) for group, tensors in live.items() if not (is_best and group == "average")}
        if self.best:
            copies["average" if is_best else "best"] = self.best

        def write() -> None:
            state = {group: copy.wait() for group, copy in copies.items()}
            Checkpoints(self.job.run.location).save(Checkpoint(spec, progress, state))

        self.lease.write("checkpoint", write, large=True)
        if is_best:
            self.save_model()

    def save_model(self) -> None:
        """The best weights so far, or the latest if nothing has been validated."""
        weights = self.best or HostCopy(self.trainer.ema.network.state_dict())
        file = self.job.run.location / WEIGHTS_NAME
        spec = self.trainer.network.spec
        self.lease.write("model", lambda: save_weights(file, spec, weights.wait()), large=True)
