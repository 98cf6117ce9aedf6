"""Comparing a fast path with eager PyTorch on one batch: each stage's outputs, gradients and running statistics."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from yoloformer.loading.loader import Batch
from yoloformer.support.torch_internals import foreach_zero_, tree_map_only
from yoloformer.training.trainer import Trainer

MIN_ROUNDING = 2**-11  # a GPU's float32 convolutions round their inputs this much
ALLOWED_NOISES = 3
ALLOWED_SHARE = 0.02


class Mismatch(Exception):
    pass


class Proof:
    """Two right results differ by rounding, which a deep network in bfloat16 magnifies until a wrong sign would pass.

    So the network is cut between its stages: each gets the inputs that it got in eager, and a fixed random gradient.
    What rounding remains is measured, by running eager again with the weights moved by one rounding error. For each
    tensor, a fast path may differ from eager by a few times as much as that run does. The weights are left changed.
    """

    def __init__(self, trainer: Trainer, batch: Batch) -> None:
        self.trainer = trainer
        self.batch = batch.to(trainer.group.device)
        generator = torch.Generator().manual_seed(0)

        def noise(like: Tensor) -> Tensor:
            return torch.randn(like.shape, generator=generator).to(like)

        self.state = {name: tensor.clone() for name, tensor in trainer.network.state_dict().items()}
        rounded = dict(self.state)
        rounding = max(torch.finfo(trainer.dtype).eps / 2, MIN_ROUNDING)
        for name, parameter in trainer.network.named_parameters():
            if not parameter.any():  # a branch that starts at zero would hide a fault in it
                self.state[name] = 0.2 * noise(parameter) / parameter[0].numel() ** 0.5
            rounded[name] = self.state[name] * (1 + rounding * noise(parameter))
        self.expected: dict[str, Tensor] = {}
        self.expected = self._run(self.state, self.batch)
        noisy = self._run(rounded, self.batch)
        self.allowed = {
            name: ALLOWED_NOISES * _length(noisy[name] - tensor) + ALLOWED_SHARE * _length(tensor)
            for name, tensor in self.expected.items()
        }

    def check(self, warm_up_passes: int = 0) -> None:
        """Raises `Mismatch` unless the network, as it now runs, gives what it gave at first."""
        for _ in range(warm_up_passes):  # on other pixels, so that a graph that replays its old input is found out
            self._run(self.state, self.batch._replace(images=255 - self.batch.images), forced=False)
        for name, tensor in self._run(self.state, self.batch).items():
            difference = _length(tensor - self.expected[name])
            if not difference <= self.allowed[name]:
                raise Mismatch(f"{name} differs by {difference / _length(self.expected[name]):.0%}")

    def _run(self, state: dict[str, Tensor], batch: Batch, forced: bool = True) -> dict[str, Tensor]:
        network = self.trainer.network
        generator = torch.Generator(self.trainer.group.device).manual_seed(0)
        names = {module: name for name, module in network.named_modules()}
        results: dict[str, Tensor] = {}

        def cut(stage: nn.Module, inputs: Any, outputs: Any) -> Any:
            numbers = itertools.count()

            def cut_one(output: Tensor) -> Tensor:
                name = f"output {next(numbers)} of {names[stage]}"
                results[name] = output.detach().clone()
                value = self.expected.get(name, results[name]) if forced else results[name]
                return _Cut.apply(output, value, generator, results, f"the gradient of {name}")

            return tree_map_only(Tensor, cut_one, outputs)

        network.load_state_dict(state)
        foreach_zero_(self.trainer.gradients())
        hooks = [stage.register_forward_hook(cut) for stage in network.parts()]
        try:
            torch.stack([part.sum() for part in self.trainer.forward(batch)]).sum().backward()
        finally:
            for hook in hooks:
                hook.remove()
        tensors = {f"the gradient of {name}": p.grad for name, p in network.named_parameters() if p.grad is not None}
        tensors |= {name: buffer for name, buffer in network.named_buffers() if buffer.is_floating_point()}
        return results | {name: tensor.clone() for name, tensor in tensors.items()}


class _Cut(torch.autograd.Function):
    """Passes on `value` in place of a stage's output. It keeps the gradient that comes back, and returns noise."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, value: Tensor, generator: torch.Generator, results: dict[str, Tensor], name: str
    ) -> Tensor:
        ctx.pull = torch.randn(output.shape, generator=generator, device=output.device) * output.numel() ** -0.5
        ctx.results = results
        ctx.name = name
        return torch.empty_like(output).copy_(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.results[ctx.name] = gradient.clone()
        return torch.empty_like(gradient).copy_(ctx.pull), None, None, None, None


def _length(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
