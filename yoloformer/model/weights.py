"""The weights file: safetensors, with the blueprint in its metadata. Loading one runs no code and needs no network."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from yoloformer.config import ATTENTIONS
from yoloformer.documents import require_known_version
from yoloformer.errors import UserError
from yoloformer.model.files import WEIGHTS_NAME, weights_file
from yoloformer.model.network import Blueprint, YoloFormer
from yoloformer.storage import Location

FORMAT_VERSION = 1
METADATA_KEY = "yoloformer"
HEADER_LENGTH_BYTES = 8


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


def describe(blueprint: Blueprint, **more: object) -> str:
    """What a weights file or an export carries under `METADATA_KEY`."""
    return json.dumps({"version": FORMAT_VERSION, "blueprint": blueprint.model_dump(mode="json"), **more})


def described(description: str, file: Location) -> Blueprint:
    try:
        document = json.loads(description)
        require_known_version(document["version"], FORMAT_VERSION, file)
        if (attention := document["blueprint"]["model"]["attention"]) not in ATTENTIONS:
            raise UserError(
                f"{file} needs the added attention {attention!r}. Put its file in yoloformer/model/variants."
            )
        return Blueprint.model_validate(document["blueprint"])
    except (ValueError, KeyError, TypeError):
        raise not_a_model(file) from None


def not_a_model(file: Location) -> UserError:
    return UserError(f"{file} is damaged or is not a yoloformer model. Give a run's {WEIGHTS_NAME}, or an export.")


def save_weights(file: Location, blueprint: Blueprint, tensors: Mapping[str, Tensor]) -> None:
    with file.staged() as path:
        save_tensors(path, tensors, {METADATA_KEY: describe(blueprint)})


def read_weights(model: Location) -> tuple[Blueprint, dict[str, Tensor]]:
    file = weights_file(model)
    data = file.read_bytes()
    try:
        tensors = safetensors.torch.load(data)
        # The library reads metadata only from a local path.
        header_end = HEADER_LENGTH_BYTES + int.from_bytes(data[:HEADER_LENGTH_BYTES], "little")
        return described(json.loads(data[HEADER_LENGTH_BYTES:header_end])["__metadata__"][METADATA_KEY], file), tensors
    except (SafetensorError, KeyError):
        raise not_a_model(file) from None


def load_network(model: Location) -> YoloFormer:
    blueprint, tensors = read_weights(model)
    network = YoloFormer(blueprint)
    try:
        network.load_state_dict(tensors)
    except RuntimeError:  # its tensors do not fit its description
        raise not_a_model(weights_file(model)) from None
    return network.eval()
