"""A `ModelSpec` as weights files, checkpoints and exports store it. Reading one needs no PyTorch."""

import json
from typing import Any

from yoloformer.config import ATTENTIONS, ModelConfig
from yoloformer.model.files import WEIGHTS_NAME, weights_file
from yoloformer.model.sizes import Presets, Size
from yoloformer.model.spec import ModelSpec
from yoloformer.support.documents import require_known_version
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location

FORMAT_VERSION = 2
METADATA_KEY = "yoloformer"
SPEC_KEY = "blueprint"
HEADER_LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit

VERSION_1 = Presets(
    sizes={
        "nano": Size((64, 128, 256), (1, 1, 1, 1), 1, 3, True),
        "small": Size((128, 256, 512), (1, 2, 2, 1), 1, 5, True),
        "medium": Size((192, 384, 768), (2, 4, 4, 2), 1, 5, True),
        "paper": Size((256, 512, 1024), (1, 2, 8, 8, 4), 0, 5, False),
    },
    gates={
        "mh": {"heads": 4},
        "mb": {"branches": 3},
        "mhmb": {"heads": 4, "branches": 3, "spatial_branches": 3},
    },
    centre_scales={"darknet": (1.2, 1.1, 1.05), "wide": (2.0, 2.0, 2.0)},
)
"""What the names meant in version 1, which stored no architecture. It must never change."""


def spec_document(spec: ModelSpec) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, SPEC_KEY: spec.model_dump(mode="json")}


def spec_in(document: dict[str, Any], file: Location) -> ModelSpec:
    """The spec in a document of any version up to ours. A damaged one raises ValueError, KeyError or TypeError."""
    require_known_version(document["version"], FORMAT_VERSION, file)
    fields = document[SPEC_KEY]
    _require_attention(fields["model"]["attention"], file)
    if document["version"] == 1:
        fields = fields | {"architecture": VERSION_1.architecture(ModelConfig.model_validate(fields["model"]))}
    spec = ModelSpec.model_validate(fields)
    if attention := spec.architecture.backbone.attention:
        _require_attention(attention.name, file)
    return spec


def _require_attention(name: str, file: Location) -> None:
    if name not in ATTENTIONS:
        raise UserError(f"{file} needs the added attention {name!r}. Put its file in yoloformer/model/variants.")


def spec_to_metadata(spec: ModelSpec, **more: object) -> str:
    """What a weights file or an export carries under `METADATA_KEY`."""
    return json.dumps(spec_document(spec) | more)


def spec_from_metadata(metadata: str, file: Location) -> ModelSpec:
    try:
        return spec_in(json.loads(metadata), file)
    except (ValueError, KeyError, TypeError):
        raise not_a_model(file) from None


def spec_in_header(start: bytes, file: Location) -> ModelSpec:
    """From a safetensors file's first bytes. The library reads metadata only from a local path."""
    try:
        header = json.loads(start[HEADER_LENGTH_BYTES : _header_end(start)])
        return spec_from_metadata(header["__metadata__"][METADATA_KEY], file)
    except (ValueError, KeyError, TypeError):
        raise not_a_model(file) from None


def read_spec(model: Location) -> ModelSpec:
    """Of a run or a weights file, without reading its tensors."""
    file = weights_file(model)
    with file.filesystem.open_input_file(file.path) as stream:
        end = _header_end(stream.read(HEADER_LENGTH_BYTES))
        return spec_in_header(stream.read_at(min(end, stream.size()), 0), file)


def _header_end(start: bytes) -> int:
    return HEADER_LENGTH_BYTES + min(int.from_bytes(start[:HEADER_LENGTH_BYTES], "little"), MAX_HEADER_BYTES)


def not_a_model(file: Location) -> UserError:
    return UserError(f"{file} is damaged or is not a yoloformer model. Give a run's {WEIGHTS_NAME}, or an export.")
