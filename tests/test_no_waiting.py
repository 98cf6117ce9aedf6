"""A whole step on fake tensors, which have no values, and raise when the host reads one or two devices meet."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import MagicMock, patch

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from trainers import TOTAL_STEPS, imaginary_workers, trainer_and_batches

from yoloformer.loading.shares import deal
from yoloformer.model.backbones.timm_cnn import TimmBackbone
from yoloformer.training import sync_norm
from yoloformer.training import trainer as trainer_module
from yoloformer.training.trainer import Requests, Trainer

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")

NOISY = {"model.size": "nano", "model.attention": "mb", "regularizer.shake_shake": True, "regularizer.dropblock": True}
CASES = {
    "finetune": ("finetune", 1, {}),
    "scratch, joined": ("scratch", 1, {"batch_size": 8, "norm_batch": 2}),
    "paper, shared": ("paper", 2, NOISY),
}


class BlockingCopies(TorchDispatchMode):
    """Fake tensors allow a copy between devices, which on CUDA waits for all earlier work unless it is told not to."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function is torch.ops.aten._fused_sgd_.default:  # it has no fake form
            assert len({t.device for t in tree_leaves((arguments, keywords)) if isinstance(t, torch.Tensor)}) == 1
            return None
        result = function(*arguments, **(keywords or {}))
        devices = {t.device.type for t in tree_leaves((arguments, result)) if isinstance(t, torch.Tensor) and t.ndim}
        assert len(devices) < 2 or (keywords or {}).get("non_blocking"), f"{function} waits for the device"
        return result


@contextmanager
def mixed_precision(device, dtype):
    """PyTorch's own switches itself off on a machine without a GPU."""
    torch.set_autocast_enabled(device.type, True)
    torch.set_autocast_dtype(device.type, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device.type, False)
        torch.clear_autocast_cache()


@contextmanager
def fake_step(dataset, device, recipe, workers, settings, precision="bfloat16"):
    """Yields a trainer, and a function that takes a step. Autograd needs a driver, so on CUDA backward is left out."""
    real, batches = trainer_and_batches(dataset, recipe, **settings)
    shares = deal(real.config, workers, joined_images=4)
    batch = replace(batches, share=shares[0])[0]
    network = real.ema.network.train()
    on_cuda = device != "cpu"
    with (
        imaginary_workers(workers) as group,
        FakeTensorMode(allow_non_fake_inputs=True),
        patch.object(network, "to", return_value=network),  # it cannot move parameters to a fake device
        patch.object(TimmBackbone, "freeze", lambda backbone, _: backbone.body.eval()),
        patch.object(trainer_module, "autocast", mixed_precision),
        patch.object(torch.Tensor, "backward") if on_cuda else nullcontext(),
        patch.object(torch.cuda, "current_stream", MagicMock()),
        torch.set_grad_enabled(not on_cuda),
        # Shared norms as a compiled run has them. In eager on CUDA they are PyTorch's, which do read on the host.
        patch.object(sync_norm, "torch", MagicMock(wraps=torch, **{"compiler.is_compiling.return_value": True})),
    ):
        for module in network.modules():
            for tensors, wrap in ((module._parameters, nn.Parameter), (module._buffers, torch.detach)):
                for name, t in [(name, t) for name, t in tensors.items() if t is not None]:
                    tensors[name] = wrap(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device))
        with BlockingCopies():
            trainer = Trainer(network, real.config, replace(group, device=torch.device(device)), shares, precision)
        trainer.parallel = MagicMock(side_effect=network)  # DDP is PyTorch's own, and needs real tensors

        def step():
            with BlockingCopies():
                trainer.step([batch] * trainer.share.passes, 50, TOTAL_STEPS, Requests(stop=True))

        yield trainer, step


@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_a_step_reads_nothing_on_the_host_and_stays_on_its_device(shapes, device, case):
    with fake_step(shapes, device, *CASES[case]) as (trainer, step):
        step()
        stem = trainer.network.parts()[0]
        with (
            stem.register_forward_pre_hook(lambda _, inputs: inputs[0].sum().item()),
            pytest.raises(DataDependentOutputException),
        ):
            step()
        if device != "cpu":
            with (
                stem.register_forward_pre_hook(lambda _, inputs: inputs[0] + torch.ones(1)),
                pytest.raises(RuntimeError, match="two devices"),
            ):
                step()


def test_nor_does_the_loss_scale_of_float16(shapes):
    with fake_step(shapes, "cpu", "scratch", 1, {}, "float16") as (trainer, step):
        step()
        assert trainer.scaler.is_enabled()
