"""The weights file: safetensors, with the `ModelSpec` in its metadata. Loading it runs no code and fetches nothing."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from yoloformer.model.files import weights_file
from yoloformer.model.metadata import METADATA_KEY, not_a_model, spec_in_header, spec_to_metadata
from yoloformer.model.network import YoloFormer
from yoloformer.model.spec import ModelSpec
from yoloformer.support.storage import Location


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """To a file, since safetensors holds Python's lock, and so stops training, for as long as it makes bytes."""
    # safetensors refuses channels-last tensors
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        safetensors.torch.save_file(dense, path, metadata)
    except SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path.parent)) from None
        raise


def save_weights(file: Location, spec: ModelSpec, tensors: Mapping[str, Tensor]) -> None:
    with file.staged() as path:
        save_tensors(path, tensors, {METADATA_KEY: spec_to_metadata(spec)})


def read_weights(model: Location) -> tuple[ModelSpec, dict[str, Tensor]]:
    file = weights_file(model)
    data = file.read_bytes()
    spec = spec_in_header(data, file)
    try:
        return spec, safetensors.torch.load(data)
    except SafetensorError:
        raise not_a_model(file) from None


def load_network(model: Location) -> YoloFormer:
    spec, tensors = read_weights(model)
    try:
        with torch.random.fork_rng(devices=[]):  # its first weights must not move the user's generator
            network = YoloFormer(spec)
        network.load_state_dict(tensors)
    except (RuntimeError, ValueError):  # its description does not hold together, or its tensors do not fit it
        raise not_a_model(weights_file(model)) from None
    return network.eval()
