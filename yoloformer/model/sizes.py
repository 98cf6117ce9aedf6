"""From the names in a model's settings to the numbers of its architecture."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from yoloformer.config import ModelConfig
from yoloformer.model.spec import Architecture, AttentionSpec, CSPDarknetSpec, PANetSpec, TimmSpec, YoloHeadSpec


class Size(NamedTuple):
    widths: tuple[int, int, int]
    blocks: tuple[int, ...]
    plain_stages: int
    merge_layers: int
    decoupled_head: bool


@dataclass(frozen=True)
class Presets:
    sizes: Mapping[str, Size]
    gates: Mapping[str, Mapping[str, int]]
    """For each built-in attention variant, its fields of `AttentionSpec`."""
    centre_scales: Mapping[str, tuple[float, float, float]]
    """For each decoding."""

    def architecture(self, config: ModelConfig) -> Architecture:
        size = self.sizes[config.size]
        attention = self.attention(config)
        backbone: CSPDarknetSpec | TimmSpec
        if config.backbone:
            backbone = TimmSpec(name=config.backbone, widths=size.widths, attention=attention)
        else:
            backbone = CSPDarknetSpec(
                widths=size.widths, blocks=size.blocks, plain_stages=size.plain_stages, attention=attention
            )
        return Architecture(
            backbone=backbone,
            neck=PANetSpec(merge_layers=size.merge_layers, upsample=config.upsample),
            head=YoloHeadSpec(decoupled=size.decoupled_head, centre_scales=self.centre_scales[config.decoding]),
        )

    def attention(self, config: ModelConfig) -> AttentionSpec | None:
        if config.attention == "none":
            return None
        gates = self.gates.get(config.attention, {})
        return AttentionSpec(name=config.attention, gate_ratio=config.gate_ratio, **gates)

    def changed(self, stored: Architecture, before: ModelConfig, now: ModelConfig) -> Architecture:
        """`stored`, which was made from `before`, with only those fields replaced that `now` asks otherwise of."""
        unchanged = self.architecture(before)
        parts = {}
        for name, part in self.architecture(now):
            changes = {field: value for field, value in part if value != getattr(getattr(unchanged, name), field)}
            parts[name] = getattr(stored, name).model_copy(update=changes)
        return Architecture(**parts)


PRESETS = Presets(
    sizes={
        "nano": Size((64, 128, 256), (1, 1, 1, 1), plain_stages=1, merge_layers=3, decoupled_head=True),
        "small": Size((128, 256, 512), (1, 2, 2, 1), plain_stages=1, merge_layers=5, decoupled_head=True),
        "medium": Size((192, 384, 768), (2, 4, 4, 2), plain_stages=1, merge_layers=5, decoupled_head=True),
        "paper": Size((256, 512, 1024), (1, 2, 8, 8, 4), plain_stages=0, merge_layers=5, decoupled_head=False),
    },
    gates={
        "sh": {"heads": 1, "branches": 1, "spatial_branches": 1},
        "mh": {"heads": 4, "branches": 1, "spatial_branches": 1},
        "mb": {"heads": 1, "branches": 3, "spatial_branches": 1},
        "mhmb": {"heads": 4, "branches": 3, "spatial_branches": 3},
    },
    centre_scales={"darknet": (1.2, 1.1, 1.05), "wide": (2.0, 2.0, 2.0)},
)
"""For new models. Editing it changes no stored one."""
