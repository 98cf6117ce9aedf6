"""Every private name of PyTorch that the library uses. tests/test_internals.py checks each, and the list."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils import _pytree

# One kernel launch for a whole list of tensors.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_sub = torch._foreach_sub
foreach_zero_ = torch._foreach_zero_

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

GROWTH_TRACKER = "_growth_tracker"
"""The key, in GradScaler's state, of the number of steps since its scale last changed."""


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def step_unless(optimizer: torch.optim.Optimizer, found_inf: Tensor) -> None:
    """A fused optimizer's step, which the device skips if `found_inf` is 1. GradScaler does it this way."""
    optimizer.found_inf = found_inf  # type: ignore[attr-defined]
    optimizer.step()


@contextmanager
def compiling_stages() -> Iterator[None]:
    """Within it, a stage is not cut up for DDP, and its backward pass is compiled along with its forward pass."""
    with (
        torch._dynamo.config.patch(optimize_ddp=False),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield


def is_compiler_failure(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)
