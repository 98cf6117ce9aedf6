"""Transfer learning: starting a run from the weights of the model that `--init` names."""

import re
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from yoloformer.config import differences, flatten
from yoloformer.dataset.classes import match_classes
from yoloformer.model.darknet import read_darknet
from yoloformer.model.files import is_darknet
from yoloformer.model.metadata import not_a_model
from yoloformer.model.network import YoloFormer
from yoloformer.model.sizes import PRESETS
from yoloformer.model.spec import ModelSpec
from yoloformer.model.weights import read_weights
from yoloformer.support.errors import UserError, first_few
from yoloformer.support.storage import Location

HEAD = "head."


@dataclass(frozen=True)
class EarlierModel:
    location: Location
    spec: ModelSpec
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, model: Location) -> Self:
        spec, tensors = read_darknet(model) if is_darknet(model) else read_weights(model)
        return cls(model, spec, tensors)

    def adapt(self, spec: ModelSpec) -> ModelSpec:
        """A new model's spec, with this one's architecture and anchors wherever their settings agree."""
        theirs = self.spec.model
        ours = spec.model
        if (theirs.size, theirs.backbone) != (ours.size, ours.backbone):
            raise UserError(
                f"--init {self.location} is another network, of which next to nothing would fit. Drop --model.size and "
                f"--model.backbone, or set them to its own: {theirs.size} and {theirs.backbone or 'none'}."
            )
        architecture = PRESETS.changed(self.spec.architecture, theirs, ours)
        anchors = self.spec.anchors if theirs.anchors == ours.anchors else spec.anchors
        return spec.model_copy(update={"architecture": architecture, "anchors": anchors})

    def load_into(self, network: YoloFormer) -> list[str]:
        """Loads every tensor that fits. Classes are matched by name. Returns notes on what was loaded, and what not."""
        sources = match_classes(network.spec.classes, self.spec.classes)
        head = {name.removeprefix(HEAD): tensor for name, tensor in self.tensors.items() if name.startswith(HEAD)}
        try:
            head = network.head.transfer(self.spec, head, sources)
        except (KeyError, IndexError, RuntimeError):  # its tensors do not fit its own description
            raise not_a_model(self.location) from None
        tensors = self.tensors | {HEAD + name: tensor for name, tensor in head.items()}
        own = {name: tensor for name, tensor in network.state_dict().items() if tensor.is_floating_point()}
        fitting = {name: tensor for name, tensor in tensors.items() if name in own and tensor.shape == own[name].shape}
        network.load_state_dict(fitting, strict=False)

        known = sum(source >= 0 for source in sources)
        notes = [
            f"Loaded {len(fitting)} of {len(own)} tensors from {self.location}, "
            f"with the outputs of {known} of the {len(sources)} classes."
        ]
        if changes := differences(_settings(self.spec), _settings(network.spec)):
            notes.append(f"The model differs from that one: {'; '.join(changes)}.")
        if fresh := dict.fromkeys(re.sub(r"\.blocks\..*", "", name) for name in own if name not in fitting):
            notes.append(f"The blocks of {first_few(fresh)} start anew, in whole or in part.")
        return notes


def _settings(spec: ModelSpec) -> dict[str, object]:
    return flatten({"model": spec.model.model_dump(), "regularizer": {"shake_shake": spec.shake_shake}})
