"""Choosing a device, and readying it."""

import ctypes
import logging
import platform

import torch

from yoloformer.errors import UserError

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4  # from glibc's malloc.h

logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it remarks on the absence of CUDA


def keep_freed_memory() -> None:
    """glibc would hand each large tensor back to the system, and the next CPU step would fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TOP_PAD, 2**27)  # off the main thread, as under Ray, only this keeps a heap
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def find_device(choice: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if choice == "auto":
        return torch.device(next(name for name, is_present in present.items() if is_present))
    device = torch.device(choice)
    if not present[device.type]:
        raise UserError(f"--device {choice}: PyTorch finds no such device on this machine. Use --device auto.")
    return device
