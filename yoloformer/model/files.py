"""Finding a model's file. This needs no PyTorch, so a wrong path is refused at once."""

from yoloformer.errors import UserError
from yoloformer.storage import Location

WEIGHTS_NAME = "model.safetensors"


def weights_file(model: Location) -> Location:
    """The weights of a run, or `model` itself if it is a file."""
    file = model if model.is_file() else model / WEIGHTS_NAME
    if not file.is_file():
        raise UserError(f"There is no model at {model}. Give a .safetensors file, or the --out folder of `train`.")
    return file
