"""The weights file: safetensors, with the blueprint in its metadata. Loading one runs no code and needs no network."""

import json
from collections.abc import Mapping

import safetensors.torch
from pydantic import ValidationError
from safetensors import SafetensorError
from torch import Tensor

from yoloformer.errors import UserError
from yoloformer.model.files import WEIGHTS_NAME, weights_file
from yoloformer.model.network import Blueprint, YoloFormer
from yoloformer.storage import Location

FORMAT_VERSION = 1
HEADER_LENGTH_BYTES = 8


def serialize(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # safetensors refuses channels-last tensors
    return safetensors.torch.save({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, metadata)


def save_weights(file: Location, blueprint: Blueprint, tensors: Mapping[str, Tensor]) -> None:
    description = {"version": FORMAT_VERSION, "blueprint": blueprint.model_dump(mode="json")}
    file.write_bytes(serialize(tensors, {"yoloformer": json.dumps(description)}))


def read_weights(model: Location) -> tuple[Blueprint, dict[str, Tensor]]:
    file = weights_file(model)
    data = file.read_bytes()
    try:
        tensors = safetensors.torch.load(data)
        # The library reads metadata only from a local path.
        header_end = HEADER_LENGTH_BYTES + int.from_bytes(data[:HEADER_LENGTH_BYTES], "little")
        description = json.loads(json.loads(data[HEADER_LENGTH_BYTES:header_end])["__metadata__"]["yoloformer"])
        if description["version"] > FORMAT_VERSION:
            raise UserError(f"{file} was written by a newer yoloformer. Upgrade to read it.")
        return Blueprint.model_validate(description["blueprint"]), tensors
    except (SafetensorError, KeyError, ValidationError):
        raise UserError(f"{file} is damaged or is not a yoloformer model. Give the {WEIGHTS_NAME} of a run.") from None


def load_network(model: Location) -> YoloFormer:
    blueprint, tensors = read_weights(model)
    network = YoloFormer(blueprint)
    network.load_state_dict(tensors)
    return network.eval()
