"""Choosing a device."""

import torch

from yoloformer.errors import UserError


def find_device(choice: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if choice == "auto":
        return torch.device(next(name for name, is_present in present.items() if is_present))
    device = torch.device(choice)
    if not present[device.type]:
        raise UserError(f"--device {choice}: PyTorch finds no such device on this machine. Use --device auto.")
    return device
