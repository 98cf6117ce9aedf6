"""Where each attention block opens its gate."""

import cv2
import numpy as np
from torch import Tensor

from yoloformer.inference.backends import Backend, TorchBackend
from yoloformer.inference.letterbox import letterbox
from yoloformer.model.attention import SelfAttention
from yoloformer.support.errors import UserError

COLOR_SHARE = 0.6
CLIPPED_PERCENT = 1


def attention_blocks(backend: Backend) -> list[SelfAttention]:
    modules = backend.network.modules() if isinstance(backend, TorchBackend) else ()
    if not (blocks := [module for module in modules if isinstance(module, SelfAttention)]):
        raise UserError("Attention maps need the run or weights file of an sh, mh, mb or mhmb model.")
    return blocks


def attention_maps(backend: Backend, pixels: np.ndarray, size: int, only: int | None = None) -> list[np.ndarray]:
    """sigmoid(query * key), averaged over channels, at the size of `pixels`. `only` picks a block, from 1."""
    canvas, fit = letterbox(pixels, size)
    maps = []

    def keep(layer: object, inputs: object, attention: Tensor) -> None:
        on_canvas = cv2.resize(attention[0].mean(0).float().cpu().numpy(), (size, size))
        inside = on_canvas[fit.top : fit.top + fit.fitted_height, fit.left : fit.left + fit.fitted_width]
        maps.append(cv2.resize(inside, (fit.width, fit.height)))

    blocks = attention_blocks(backend)
    hooks = [block.weigh.register_forward_hook(keep) for block in ([blocks[only - 1]] if only else blocks)]
    try:
        assert isinstance(backend, TorchBackend)
        TorchBackend(backend.network)(canvas[None])  # a replay on CUDA would call no hook
    finally:
        for hook in hooks:
            hook.remove()
    return maps


def overlay(pixels: np.ndarray, attention: np.ndarray) -> np.ndarray:
    """From blue where the map is lowest to red where it is highest, over the image in grey."""
    low, high = np.percentile(attention, [CLIPPED_PERCENT, 100 - CLIPPED_PERCENT])
    levels = (255 * (attention - low) / max(high - low, 1e-6)).clip(0, 255).astype(np.uint8)
    colors = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
    grey = cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return cv2.addWeighted(colors, COLOR_SHARE, grey, 1 - COLOR_SHARE, 0)
