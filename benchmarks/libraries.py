"""Our EMA, Muon, optimizer state and GIoU against the libraries', for `nano`: time, and kernel launches."""

import copy
from collections.abc import Callable

import torch
from timm.optim import Muon as TimmMuon
from timm.utils import ModelEmaV3
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torchvision.ops import generalized_box_iou_loss

from benchmarks.common import medians_in_turns, sample, workspace
from tests.counting import Counter
from tests.trainers import take_step, trainer_and_batches
from yoloformer import prepare
from yoloformer.model.heads.iou import generalized_iou

ROUNDS = 20
BOXES = 2000


def compare(name: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    seconds = medians_in_turns({"ours": lambda _: ours(), "theirs": lambda _: theirs()}, ROUNDS)
    cells = []
    for whose, work in (("ours", ours), ("theirs", theirs)):
        with Counter() as counter:
            work()
        cells.append(f"{whose} {seconds[whose] * 1000:7.2f} ms, {sum(op.launches for op in counter.ops):5,} ops")
    print(f"{name:16}", *cells, sep="   ", flush=True)


def main() -> None:
    with workspace() as folder:
        trainer, batches = trainer_and_batches(prepare(sample("voc-sample"), out=folder / "data"))
        take_step(trainer, batches, 50)
    network = trainer.network
    finite = torch.tensor(True)
    timm_ema = ModelEmaV3(network, decay=0.8)
    compare("EMA", lambda: trainer.ema.update(90, 100, finite), lambda: timm_ema.update(network))

    muon = trainer.optimizers.parts[-1]
    kernels = [
        copy.deepcopy(kernel.detach().contiguous()).requires_grad_() for kernel in muon.param_groups[0]["params"]
    ]
    for kernel in kernels:
        kernel.grad = torch.randn_like(kernel)
    compare("Muon", muon.step, TimmMuon(kernels, nesterov=True).step)

    parts = trainer.optimizers.parts
    compare("optimizer state", trainer.optimizers.state, lambda: get_optimizer_state_dict(network, parts))

    corners = torch.rand(2, BOXES, 2)
    predicted, true = torch.cat([corners, corners + 0.5], 2).requires_grad_()
    compare(
        "GIoU loss",
        lambda: (1 - generalized_iou(predicted, true)).sum().backward(),
        lambda: generalized_box_iou_loss(predicted, true, "sum").backward(),
    )


if __name__ == "__main__":
    main()
