"""YOLOv4's head: at each cell, a box, an objectness and class scores for each of three anchors."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from yoloformer.config import LossConfig
from yoloformer.model.heads.base import Head, LossSums, Targets
from yoloformer.model.heads.yolo.anchors import darknet_anchors, kmeans_anchors
from yoloformer.model.heads.yolo.loss import LOSS_NAMES, yolo_loss
from yoloformer.model.heads.yolo.predictions import ANCHORS_PER_CELL, AnchorGrid, Predictions
from yoloformer.model.layers import ConvNormLeaky
from yoloformer.model.parameters import ParameterGroup, Role, parameter_groups
from yoloformer.model.spec import ModelSpec

# An anchor's outputs: the centre's shift, the log of the size over the anchor's, the objectness, and any classes.
LOG_SCALE = slice(2, 4)
OBJECTNESS = 4
FIRST_CLASS = 5
OBJECTNESS_PRIOR = -4.5
MAX_LOG_SCALE = 8.0  # keeps exp() and the areas made from it finite


class YoloHead(Head):
    loss_names = LOSS_NAMES
    anchors: Tensor

    def __init__(self, model: ModelSpec) -> None:
        super().__init__(model)
        self.centre_scales = model.architecture.head.centre_scales
        self.decoupled = model.architecture.head.decoupled
        self.register_buffer("anchors", self._anchors_of(model), persistent=False)
        widths = model.architecture.backbone.widths
        box_prior = [0.0] * OBJECTNESS + [OBJECTNESS_PRIOR]
        class_prior = [-math.log(max(len(model.classes) - 1, 1))] * len(model.classes)
        if self.decoupled:
            self.hidden, self.output = _branch(widths, box_prior)
            self.class_hidden, self.class_output = _branch(widths, class_prior)
        else:
            self.hidden, self.output = _branch(widths, box_prior + class_prior)

    @classmethod
    def fitted(cls, model: ModelSpec, box_sizes: np.ndarray) -> ModelSpec:
        if model.model.anchors == "kmeans":
            anchors = kmeans_anchors(box_sizes, model.image_size)
        else:
            anchors = darknet_anchors(model.image_size)
        return model.model_copy(update={"anchors": list(map(tuple, anchors.tolist()))})

    def forward(self, neck: list[Tensor], backbone: list[Tensor], drop: tuple[Tensor, ...] = ()) -> Predictions:
        def run(hidden: nn.ModuleList, output: nn.ModuleList, level: int) -> Tensor:
            """(images, rows, columns, anchors of a cell, outputs)"""
            x = hidden[level](neck[level])
            if self.decoupled:
                x = x + backbone[level]
            if drop:
                x = x * drop[level].to(x.dtype)
            x = output[level](x)
            return x.permute(0, 2, 3, 1).unflatten(3, (ANCHORS_PER_CELL, -1)).to(self.anchors.dtype)

        boxes = []
        objectness = []
        classes = []
        for level in range(len(self.strides)):
            raw = run(self.hidden, self.output, level)
            boxes.append(self._boxes(raw[..., :OBJECTNESS], level))
            objectness.append(raw[..., OBJECTNESS])
            if self.decoupled:
                classes.append(run(self.class_hidden, self.class_output, level))
            else:
                classes.append(raw[..., FIRST_CLASS:])
        return Predictions(_over_levels(boxes), _over_levels(objectness), _over_levels(classes))

    def decode(self, outputs: Predictions) -> tuple[Tensor, Tensor]:
        return outputs.boxes, outputs.objectness.sigmoid().unsqueeze(2) * outputs.classes.sigmoid()

    def loss(self, outputs: Predictions, targets: Targets, image_size: int, config: LossConfig) -> LossSums:
        return yolo_loss(outputs, targets, AnchorGrid(self.anchors, self.strides, image_size), config)

    def parameter_groups(self) -> list[ParameterGroup]:
        outputs = [self.output, self.class_output] if self.decoupled else [self.output]
        return parameter_groups(self, Role.BOUNDARY, outputs)

    def transfer(self, earlier: ModelSpec, tensors: Mapping[str, Tensor], sources: Sequence[int]) -> dict[str, Tensor]:
        """Under other anchors, the biases make up for the change, so that every box stays as it was."""
        transferred = dict(tensors)
        layers = "class_output." if self.decoupled else "output."
        first_class = 0 if self.decoupled else FIRST_CLASS
        for name, fresh in self.state_dict().items():
            if name.startswith(layers):
                merged = fresh.clone().unflatten(0, (ANCHORS_PER_CELL, -1))
                learned = tensors[name].unflatten(0, (ANCHORS_PER_CELL, -1))
                merged[:, :first_class] = learned[:, :first_class]
                for label, source in enumerate(sources):
                    if source >= 0:
                        merged[:, first_class + label] = learned[:, first_class + source]
                transferred[name] = merged.flatten(0, 1)
        for level, log_ratio in enumerate((self._anchors_of(earlier) / self.anchors).log()):
            bias = transferred[f"output.{level}.bias"].clone()
            bias.view(ANCHORS_PER_CELL, -1)[:, LOG_SCALE] += log_ratio
            transferred[f"output.{level}.bias"] = bias
        return transferred

    def _anchors_of(self, model: ModelSpec) -> Tensor:
        return torch.tensor(model.anchors).view(len(self.strides), ANCHORS_PER_CELL, 2)

    def _boxes(self, offsets: Tensor, level: int) -> Tensor:
        """From (images, rows, columns, anchors of a cell, 4) outputs to x0, y0, x1, y1."""
        rows = torch.arange(offsets.shape[1], device=offsets.device)
        columns = torch.arange(offsets.shape[2], device=offsets.device)
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).unsqueeze(2)
        shift, log_scale = offsets.chunk(2, -1)
        centre = ((shift.sigmoid() - 0.5) * self.centre_scales[level] + 0.5 + cells) * self.strides[level]
        half = log_scale.clamp(max=MAX_LOG_SCALE).exp() * (self.anchors[level] / 2)
        return torch.cat([centre - half, centre + half], -1)


def _over_levels(maps: list[Tensor]) -> Tensor:
    return torch.cat([x.flatten(1, 3) for x in maps], 1)


def _branch(widths: Sequence[int], prior: list[float]) -> tuple[nn.ModuleList, nn.ModuleList]:
    """Each stride's hidden and output layer. `prior` is what every anchor predicts at first."""
    outputs = [nn.Conv2d(width, ANCHORS_PER_CELL * len(prior), 1) for width in widths]
    for layer in outputs:
        nn.init.normal_(layer.weight, std=0.01)
        layer.bias = nn.Parameter(torch.tensor(prior * ANCHORS_PER_CELL))
    hidden = [ConvNormLeaky(width // 2, width, 3) for width in widths]
    return nn.ModuleList(hidden), nn.ModuleList(outputs)
