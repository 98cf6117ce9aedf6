"""What the rest of the library asks of a detection head."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from yoloformer.config import LossConfig
from yoloformer.model.parameters import ParameterGroup
from yoloformer.model.spec import ModelSpec

Outputs = Any
"""A tuple of tensors that only the head which made it reads."""


class Targets(NamedTuple):
    """The ground truth of a batch, as one flat list."""

    boxes: Tensor
    """(boxes, 4): x0, y0, x1, y1 in the input's pixels."""
    labels: Tensor
    """(boxes,)"""
    images: Tensor
    """(boxes,): the position in the batch of each box's image."""
    ignored_regions: Tensor
    """(regions, 4): crowds, and what is left of objects that were mostly cut off."""
    ignored_images: Tensor
    """(regions,)"""


class LossSums(NamedTuple):
    """Sums for each image, so that a micro-batch's positives can be added up before anything is divided by them."""

    losses: Tensor
    """(images, losses): a weighted sum for each of the head's `loss_names`."""
    positives: Tensor
    """(images,): what the losses are divided by."""


class Head(nn.Module, ABC):
    """It owns its label assignment, its losses, its decoding and the transfer of its classes.

    No method of a training step may read a tensor's values on the host, or make a shape that depends on them.
    Constants that decoding needs are buffers of the head itself, which an export in half precision leaves in float32.
    """

    loss_names: ClassVar[tuple[str, ...]]

    def __init__(self, model: ModelSpec) -> None:
        super().__init__()
        self.strides = model.architecture.backbone.strides

    @classmethod
    def fitted(cls, model: ModelSpec, box_sizes: np.ndarray) -> ModelSpec:
        """`model` with whatever the head takes from the data. `box_sizes` is (boxes, 2), in the input's pixels."""
        return model

    @abstractmethod
    def forward(self, neck: list[Tensor], backbone: list[Tensor], drop: tuple[Tensor, ...] = ()) -> Outputs:
        """A map for each stride: the neck's, the backbone's, which are twice as wide, and DropBlock's masks."""

    @abstractmethod
    def decode(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """(images, candidates, 4) boxes in the input's pixels, and (images, candidates, classes) scores, before NMS."""

    @abstractmethod
    def loss(self, outputs: Outputs, targets: Targets, image_size: int, config: LossConfig) -> LossSums:
        """Every parameter must stay in the graph, even for a batch without boxes, or DDP would wait for it."""

    @abstractmethod
    def parameter_groups(self) -> list[ParameterGroup]:
        """Each of its parameters, once."""

    @abstractmethod
    def transfer(self, earlier: ModelSpec, tensors: Mapping[str, Tensor], sources: Sequence[int]) -> dict[str, Tensor]:
        """The state of an earlier head of this kind, made to fit this one.

        `sources` has the earlier index of each of our classes, or -1 for a new class, which keeps its present values.
        """
