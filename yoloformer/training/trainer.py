"""One optimizer step, and all the tensors that it changes. The host launches it and goes on."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from yoloformer.config import ResolvedConfig
from yoloformer.loading.loader import Batch
from yoloformer.loading.shares import Share
from yoloformer.model.heads.base import Outputs
from yoloformer.model.network import YoloFormer
from yoloformer.support.devices import HostCopy, autocast
from yoloformer.support.torch_internals import GROWTH_TRACKER, foreach_zero_
from yoloformer.training.checkpoints import Checkpoint, Progress
from yoloformer.training.distributed import ProcessGroup, data_parallel
from yoloformer.training.ema import EMA
from yoloformer.training.ghost_norm import GhostBatchNorm
from yoloformer.training.norm import RunningStatistics, replace_norms
from yoloformer.training.optimizers import Optimizers
from yoloformer.training.sync_norm import SyncBatchNorm

STEPS_BEFORE_SCALING_UP = 1000


class Requests(NamedTuple):
    """What one worker wants of all. They travel with a step, so that all learn of them at the same point."""

    stop: bool = False
    save: bool = False


class StepResult(NamedTuple):
    losses: dict[str, float]
    """Under the head's names."""
    gradient_norm: float
    finite: bool
    """If not, the step changed nothing."""
    requests: Requests
    """Of any worker."""

    @property
    def culprit(self) -> str:
        """What was not finite."""
        values = {f"{name} loss": loss for name, loss in self.losses.items()}
        values["gradient"] = self.gradient_norm
        return next((name for name, value in values.items() if not math.isfinite(value)), "variance of a layer")


class PendingStep:
    """A step that the device may still be working on."""

    def __init__(self, loss_names: tuple[str, ...], values: Tensor) -> None:
        self._loss_names = loss_names
        self._values = HostCopy(values)

    def result(self) -> StepResult:
        """Waits for this step, and not for those that were queued after it."""
        *losses, stop, save, gradient_norm, finite = self._values.wait().tolist()
        named = dict(zip(self._loss_names, losses, strict=True))
        return StepResult(named, gradient_norm, finite > 0, Requests(stop > 0, save > 0))


class Trainer:
    """Takes over `network`. `shares` holds every worker's, by rank."""

    def __init__(
        self, network: YoloFormer, config: ResolvedConfig, group: ProcessGroup, shares: Sequence[Share], precision: str
    ) -> None:
        self.config = config
        self.group = group
        self.share = shares[group.rank]
        self.dtype: torch.dtype = getattr(torch, precision)
        weights_dtype = torch.promote_types(self.dtype, torch.float32)
        self.network = network.to(group.device, weights_dtype)
        self.ema = EMA(network, config.optimizer.average)
        network.backbone.freeze(config.optimizer.frozen_stride)
        network.backbone.adapt_to(group.device, self.dtype)

        self.norm_group = group.subgroup([share.ranks for share in shares])
        if self.share.is_shared:
            replace_norms(network, partial(SyncBatchNorm, group=self.norm_group, images=config.norm_batch))
        elif self.share.per_pass > 1:
            replace_norms(network, partial(GhostBatchNorm, micro_batches=self.share.per_pass))
        self.statistics = RunningStatistics(network)

        # Gradients stay where they are, since DDP's buckets hold them and a CUDA graph would overwrite its own.
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter)
        self.optimizers = Optimizers(network, config, self.dtype if precision == "bfloat16" else weights_dtype)
        self.scaler = self._scaler(Progress())
        self.parallel: DistributedDataParallel | None = None

        # All that workers exchange besides gradients: one all-reduce, which backward hides too.
        sizes = [len(network.head.loss_names), len(Requests._fields), self.statistics.size]
        self._totals = self.parameters[0].new_zeros(sum(sizes))
        self._losses, self._requests, self._running = self._totals.split(sizes)

    def connect(self, batch: Batch) -> None:
        """Starts averaging gradients over the workers. Call it before the first step, and load a checkpoint after."""
        if self.group.is_distributed:
            self.parallel = data_parallel(self.network)
            # DDP's buckets change after its first pass. A step in that pass would be summed in another order, and a
            # resumed run would then differ from an unbroken one.
            torch.stack([part.sum() for part in self.forward(batch.to(self.group.device))]).sum().backward()

    def step(
        self,
        batches: Sequence[Batch],
        step: int,
        total_steps: int,
        requests: Requests = Requests(),  # noqa: B008
    ) -> PendingStep:
        """Changes nothing, on any worker, if the loss or the gradient is not finite."""
        assert self.parallel or not self.group.is_distributed, "call connect first"
        self._accumulate_gradients(batches, requests)
        self.scaler.unscale_(self.optimizers)  # type: ignore[arg-type]
        norm = nn.utils.get_total_norm(self.gradients())
        finite = (norm + self._totals.sum()).isfinite()
        if limit := self.config.optimizer.clip_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, limit, norm)
        self.optimizers.step(step, total_steps, finite)
        self.scaler.update()
        self.statistics.end_step(self._running, finite)
        self.ema.update(step, total_steps, finite)
        values = torch.cat([self._losses, self._requests, norm.view(1), finite.view(1)])
        return PendingStep(self.network.head.loss_names, values)

    def forward(self, batch: Batch) -> Outputs:
        with autocast(self.group.device, self.dtype):
            return (self.parallel or self.network)(batch.images, batch.noise)

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def _accumulate_gradients(self, batches: Sequence[Batch], requests: Requests) -> None:
        """Leaves the step's gradient in the parameters, and its totals in `_totals`, on every worker."""
        foreach_zero_([*self.gradients(), self._totals])
        for slot, is_requested in zip(self._requests, requests, strict=True):
            slot.fill_(is_requested)
        self.statistics.begin_step()
        for batch in batches[:-1]:
            with self._without_all_reduce():
                self._loss(batch).backward()
            self.statistics.undo_pass()
        loss = self._loss(batches[-1])
        reducing = self.group.start_all_reduce(self._totals)
        loss.backward()
        if reducing:
            reducing.wait()

    def _loss(self, batch: Batch) -> Tensor:
        """A pass's part of the step's loss, scaled for backward. It adds to `_totals`."""
        batch = batch.to(self.group.device)
        share = self.share
        config = self.config
        sums = self.network.head.loss(self.forward(batch), batch.targets, config.image_size, config.loss)
        # By micro-batch, since each is divided by its own positives.
        losses = sums.losses.unflatten(0, (share.per_pass, -1)).sum(1)
        positives = sums.positives.unflatten(0, (share.per_pass, -1)).sum(1)
        positives = self.norm_group.all_reduce(positives).clamp(min=1)
        losses = (losses / positives.unsqueeze(1)).sum(0) / config.micro_batches
        self._losses += losses.detach()
        self.statistics.add_pass(self._running, share.per_pass / (config.micro_batches * len(share.ranks)))
        return self.scaler.scale(losses.sum() * self.group.world_size)  # DDP divides by the number of workers

    def _without_all_reduce(self) -> AbstractContextManager[None]:
        return self.parallel.no_sync() if self.parallel else nullcontext()

    def _scaler(self, progress: Progress) -> torch.amp.GradScaler:
        scaler = torch.amp.GradScaler(
            self.group.device.type, growth_interval=STEPS_BEFORE_SCALING_UP, enabled=self.dtype == torch.float16
        )
        saved = {"scale": progress.loss_scale, GROWTH_TRACKER: progress.steps_at_loss_scale}
        scaler.load_state_dict(scaler.state_dict() | saved)
        return scaler

    def checkpoint(self, progress: Progress) -> Checkpoint:
        """Its tensors are the trainer's own, which the next step changes."""
        progress = progress.model_copy(deep=True)
        if scaling := self.scaler.state_dict():
            progress.loss_scale = scaling["scale"]
            progress.steps_at_loss_scale = scaling[GROWTH_TRACKER]
        network = self.network.state_dict()
        for name in network:
            if name.endswith("num_batches_tracked"):  # nothing reads it, and it would count this worker's passes
                network[name].zero_()
        state: dict[str, Mapping[str, Tensor]] = {
            "network": network,
            "average": self.ema.network.state_dict(),
            "optimizer": self.optimizers.state(),
        }
        return Checkpoint(self.network.spec, progress, state)

    def load(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        self.network.load_state_dict(state["network"])
        self.ema.network.load_state_dict(state.get("average") or state["network"])
        self.optimizers.load_state(state.get("optimizer", {}))
        self.scaler = self._scaler(checkpoint.progress)
