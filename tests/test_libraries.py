"""Where we keep our own in place of a library's, the library's is the oracle. GIoU's is in test_loss.py."""

import copy

import pytest
import torch
from timm.optim import Muon as TimmMuon
from timm.utils import ModelEmaV3
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from trainers import take_step, trainer_and_batches

from yoloformer.training.ema import EMA
from yoloformer.training.muon import NEWTON_SCHULZ, Muon


def test_the_ema_is_timms():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).double()
    ours = EMA(network, share=0.05)
    theirs = ModelEmaV3(network, decay=1 - 1 / 5)
    for step in range(90, 95):
        network(torch.randn(2, 3, 5, 5, dtype=torch.float64))
        nn.init.normal_(network[0].weight)
        ours.update(step, 100, torch.tensor(True))
        theirs.update(network)
    theirs.module[1].num_batches_tracked.zero_()
    torch.testing.assert_close(ours.network.state_dict(), theirs.module.state_dict())


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (32, 8, 1, 1)])
def test_muon_is_timms(shape):
    torch.manual_seed(0)
    start = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    kernels = [nn.Parameter(start.clone()), nn.Parameter(start.contiguous().clone())]
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    ours = Muon(kernels[:1], dtype=torch.float32, **settings)
    theirs = TimmMuon(kernels[1:], nesterov=True, ns_coefficients=NEWTON_SCHULZ, adjust_lr_fn="original", **settings)
    for _ in range(4):
        gradient = torch.randn(shape)
        for kernel, optimizer in zip(kernels, (ours, theirs), strict=True):
            kernel.grad = torch.empty_like(kernel).copy_(gradient)
            optimizer.step()
    assert (kernels[0] - kernels[1]).norm() < 0.03 * (kernels[1] - start).norm()  # timm's is always in bfloat16


def test_the_optimizers_state_is_pytorchs(shapes):
    trainer, batches = trainer_and_batches(shapes)
    take_step(trainer, batches, 50)
    ours = copy.deepcopy(trainer.optimizers.state())
    by_parameter = get_optimizer_state_dict(trainer.network, trainer.optimizers.parts)["state"]
    theirs = {f"{name}/{slot}": value for name, slots in by_parameter.items() for slot, value in slots.items()}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
