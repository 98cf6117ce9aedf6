"""One step on one worker: its optimizers, its EMA, its loss scale and its norms."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from trainers import ALONE, TOTAL_STEPS, assert_near, gradients_of, state_of, take_step, trainer_and_batches

from yoloformer.recipes import load_config
from yoloformer.training import trainer as trainer_module
from yoloformer.training.checkpoints import Progress
from yoloformer.training.ema import EMA
from yoloformer.training.ghost_norm import GhostBatchNorm
from yoloformer.training.muon import Muon, orthogonalized
from yoloformer.training.optimizers import lr_schedule
from yoloformer.training.sync_norm import SyncBatchNorm

SGD = {"optimizer.name": "sgd", "optimizer.clip_norm": None}


def test_the_papers_schedule():
    rates = np.array([lr_schedule(step, 2250, load_config("paper").optimizer.warmup) for step in range(2250)])
    np.testing.assert_allclose(rates[[0, 100, 200, 1225, 2249]], [0, 0.5, 1, 0.5, 0], atol=0.005)


@pytest.mark.parametrize("shape", [(2, 16, 72), (2, 64, 8)])
def test_muon_evens_out_singular_values(shape):
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalized(torch.randn(shape) * torch.linspace(0.2, 5, shape[2])))
    assert values.min() > 0.6 and values.max() < 1.25


def test_muon_steps_as_pytorchs_does_on_the_flattened_kernels():
    torch.manual_seed(0)
    shapes = [(8, 4, 3, 3), (8, 4, 3, 3), (32, 8, 1, 1)]
    starts = [torch.randn(shape).contiguous(memory_format=torch.channels_last) for shape in shapes]
    kernels = [nn.Parameter(t.clone()) for t in starts]
    matrices = [nn.Parameter(t.flatten(1).clone()) for t in starts]
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    ours = Muon(kernels, dtype=torch.float32, **settings)
    theirs = torch.optim.Muon(matrices, **settings)
    for _ in range(4):
        for kernel, matrix in zip(kernels, matrices, strict=True):
            kernel.grad = torch.randn_like(kernel)
            matrix.grad = kernel.grad.flatten(1).clone()
        ours.step()
        theirs.step()
    for start, kernel, matrix in zip(starts, kernels, matrices, strict=True):
        # PyTorch's is always in bfloat16.
        assert (kernel.flatten(1) - matrix).norm() < 0.03 * (matrix - start.flatten(1)).norm()
        torch.testing.assert_close(ours.state[kernel]["momentum"].flatten(1), theirs.state[matrix]["momentum_buffer"])


@pytest.mark.parametrize(("share", "step", "window"), [(0.05, 90, 5), (0.5, 18, 3), (0.5, 0, 1), (0, 90, 1)])
def test_the_ema_moves_weights_and_statistics_by_one_over_its_window(share, step, window):
    network = nn.BatchNorm2d(3)
    ema = EMA(network, share)
    nn.init.constant_(network.weight, 7)
    network.running_mean += 30
    ema.update(step, 100, torch.tensor(True))
    assert ema.network.weight.tolist() == pytest.approx([1 + 6 / window] * 3)
    assert ema.network.running_mean.tolist() == pytest.approx([30 / window] * 3)


def test_l2_touches_kernels_only(shapes):
    moved = []
    for l2 in (0, 0.5):
        trainer, batches = trainer_and_batches(shapes, **SGD, **{"regularizer.l2": l2})
        take_step(trainer, batches, 50)
        moved.append(dict(trainer.network.named_parameters()))
    for name, value in moved[0].items():
        assert torch.equal(value, moved[1][name]) == (value.ndim < 4), name


def test_a_long_gradient_is_clipped_and_reported_as_it_was(shapes):
    trainers = [trainer_and_batches(shapes, **{"optimizer.clip_norm": limit}) for limit in (None, 0.5)]
    (norm,) = {take_step(*pair, 50).gradient_norm for pair in trainers}
    free, clipped = (gradients_of(trainer) for trainer, _ in trainers)
    assert norm > 1
    assert_near(clipped, {name: gradient * 0.5 / norm for name, gradient in free.items()}, 1e-5)


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_step_that_is_not_finite_changes_nothing(shapes, optimizer, earlier_steps):
    trainer, batches = trainer_and_batches(shapes, norm_batch=2, **{"optimizer.name": optimizer})
    for _ in range(earlier_steps):
        take_step(trainer, batches, 50)
    before = state_of(trainer)
    with trainer.network.backbone.stem.register_forward_hook(lambda *arguments: arguments[2] * torch.inf):
        assert not take_step(trainer, batches, 51).finite
    torch.testing.assert_close(state_of(trainer), before, rtol=0, atol=0)
    assert take_step(trainer, batches, 52).finite
    assert all(tensor.isfinite().all() for tensor in state_of(trainer).values())


def test_the_loss_scale_leaves_the_gradient_alone_falls_on_overflow_rises_later_and_is_saved(shapes, monkeypatch):
    monkeypatch.setattr(trainer_module, "STEPS_BEFORE_SCALING_UP", 2)
    monkeypatch.setattr(trainer_module, "autocast", lambda *_: torch.autocast("cpu", enabled=False))  # scaling alone
    plain, scaled = (trainer_and_batches(shapes, precision=name, **SGD) for name in ("float32", "float16"))
    trainer = scaled[0]
    seen = []
    trainer.network.head.output[0].bias.register_hook(seen.append)
    assert take_step(*scaled, 50) == take_step(*plain, 50)
    assert_near(state_of(trainer), state_of(plain[0]), 1e-6)
    torch.testing.assert_close(seen[0], 2**12 * plain[0].network.head.output[0].bias.grad)

    def scale():
        return trainer.checkpoint(Progress()).progress.loss_scale

    with trainer.network.head.output[0].bias.register_hook(lambda gradient: gradient + torch.inf):
        assert not take_step(*scaled, 51).finite and scale() == 2**11
    assert take_step(*scaled, 52).finite and scale() == 2**11
    trainer.load(copy.deepcopy(trainer.checkpoint(Progress())))
    assert take_step(*scaled, 53).finite and scale() == 2**12


def test_running_statistics_take_one_update_from_the_mean_of_the_micro_batches(shapes):
    trainer, batches = trainer_and_batches(shapes, batch_size=6, norm_batch=2)
    norm = trainer.network.backbone.stem.norm
    inputs = []
    norm.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].detach()))
    trainer.step([batches[number] for number in range(3)], 0, TOTAL_STEPS)
    torch.testing.assert_close(norm.running_mean, 0.1 * sum(x.mean((0, 2, 3)) for x in inputs) / 3)
    torch.testing.assert_close(norm.running_var, 0.9 + 0.1 * sum(x.var((0, 2, 3)) for x in inputs) / 3)


@pytest.mark.parametrize(
    ("adopt", "after"),
    [
        (lambda norm: SyncBatchNorm(norm, ALONE, 4), nn.Identity()),
        (lambda norm: SyncBatchNorm(norm, ALONE, 4, with_mish=True), nn.Mish()),
        (lambda norm: GhostBatchNorm(norm, 2), nn.Identity()),
    ],
    ids=["sync", "fused", "ghost"],
)
def test_under_eval_our_norms_use_their_statistics_and_keep_them(adopt, after):
    stock = nn.BatchNorm2d(3)
    x = 5 + torch.randn(4, 3, 6, 6)
    stock(x)
    ours = adopt(copy.deepcopy(stock)).eval()
    torch.testing.assert_close(ours(x), after(stock.eval()(x)))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_the_stock_sync_norm_that_cuda_uses_in_eager_holds_the_same_tensors():
    ours = SyncBatchNorm(nn.BatchNorm2d(3), ALONE, 4)
    stock = nn.BatchNorm2d(3)
    x = 5 + torch.randn(4, 3, 6, 6)
    for norm, forward in ((ours, ours.stock_forward), (stock, stock)):
        norm.load_state_dict(norm.state_dict() | {"weight": torch.arange(3.0)})
        forward(x).pow(4).sum().backward()
    torch.testing.assert_close((ours.state_dict(), ours.weight.grad), (stock.state_dict(), stock.weight.grad))
