"""Choosing a device, readying it, and reading from it without waiting."""

from typing import Generic, TypeVar

import torch
from torch import Tensor

from yoloformer.support.errors import UserError
from yoloformer.support.torch_internals import cpu_has_bfloat16, tree_leaves, tree_map_only

T = TypeVar("T")

# Before it, MPS gets batch norm's gradient wrong for channels-last, and its optimizers cannot skip a step.
FIRST_TORCH_TO_TRAIN_ON_MPS = "2.14"


def find_device(choice: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device = torch.device(next(name for name in present if present[name]) if choice == "auto" else choice)
    if not present[device.type] or (device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()):
        raise UserError(f"--device {choice}: PyTorch finds no such device on this machine. Use --device auto.")
    require_kernels(device)
    return device


def require_kernels(device: torch.device) -> None:
    """PyTorch lists a GPU that its build is too new or too old for, and fails only when a kernel is launched."""
    if device.type != "cuda":
        return
    try:
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        major, minor = torch.cuda.get_device_capability(device)
        raise UserError(
            f"This build of PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} "
            f"(sm_{major}{minor}), only for {' '.join(torch.cuda.get_arch_list())}. "
            "Install a build for another version of CUDA, or use --device cpu."
        ) from None


def require_trainable(device: torch.device) -> None:
    require_kernels(device)
    if device.type == "mps" and torch.__version__ < FIRST_TORCH_TO_TRAIN_ON_MPS:
        raise UserError(
            f"PyTorch {torch.__version__} computes wrong gradients for this network on MPS. "
            f"Upgrade to {FIRST_TORCH_TO_TRAIN_ON_MPS} or later, or use --device cpu."
        )


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and cpu_has_bfloat16()


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision, if `dtype` is narrower than float32."""
    is_mixed = dtype.itemsize < torch.float32.itemsize
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed)


class HostCopy(Generic[T]):
    """A copy in the host's memory of a tensor, or of nested mappings of them, as they are when their turn comes.

    On CUDA the copy is only queued behind the work so far, and whoever calls `wait`, on any thread, waits for it.
    """

    def __init__(self, tensors: T) -> None:
        self._copy: T = tree_map_only(Tensor, lambda t: t.to("cpu", copy=True, non_blocking=t.is_cuda), tensors)
        gpu = next((tensor.device for tensor in tree_leaves(tensors) if tensor.is_cuda), None)
        self._copied = torch.cuda.current_stream(gpu).record_event() if gpu else None

    def wait(self) -> T:
        if self._copied:
            self._copied.synchronize()
        return self._copy
