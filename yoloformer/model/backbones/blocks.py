"""The block that backbones repeat: YOLOv4's residual block, or the transformer block that replaces it."""

from torch import Tensor, nn

from yoloformer.model.attention import AttentionMaker, TransformerBlock
from yoloformer.model.layers import ConvNormAct


class ResidualBlock(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.body = nn.Sequential(ConvNormAct(width, inner, 1), ConvNormAct(inner, width, 3))

    def forward(self, x: Tensor, shake_weights: Tensor | None = None) -> Tensor:
        return x + self.body(x)


def make_block(width: int, inner: int, attention: AttentionMaker | None) -> nn.Module:
    return TransformerBlock(width, attention) if attention else ResidualBlock(width, inner)


def per_block(noise: Tensor | None, blocks: int) -> list[Tensor | None]:
    """Each block's part of (images, blocks, ...) noise."""
    return [None] * blocks if noise is None else list(noise.unbind(1))
