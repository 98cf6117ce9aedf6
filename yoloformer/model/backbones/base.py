"""What the rest of the library asks of a backbone."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from yoloformer.model.parameters import ParameterGroup
from yoloformer.model.regularizers import Noise
from yoloformer.model.spec import BackboneSpec
from yoloformer.support.storage import Location


class Backbone(nn.Module, ABC):
    """Its `spec` states its strides, its widths and the image sizes that it takes."""

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.spec = spec

    @abstractmethod
    def forward(self, images: Tensor, noise: Noise) -> list[Tensor]:
        """From (images, 3, height, width) RGB values in [0, 1] to a channels-first feature map for each stride."""

    @abstractmethod
    def parts(self) -> list[nn.Module]:
        """Modules that hold all of its parameters, and that `forward` calls once each. They are compiled one by one."""

    @abstractmethod
    def parameter_groups(self) -> list[ParameterGroup]:
        """Each of its parameters, once."""

    def load_pretrained(self, file: Location | None) -> None:
        """Gives a new run the backbone's pretrained weights, if it has any: from `file`, or else by a download."""

    def freeze(self, max_stride: int) -> None:
        """Stops its pretrained layers up to that stride from learning, if it has any."""

    def adapt_to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Makes any change that speeds up training there, at that precision."""
