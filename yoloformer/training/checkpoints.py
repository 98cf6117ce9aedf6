"""Checkpoints. Each has a folder of its own and its marker is written last, since object stores cannot rename."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from yoloformer.model.metadata import spec_document, spec_in
from yoloformer.model.spec import ModelSpec
from yoloformer.model.weights import save_tensors
from yoloformer.support.storage import Location, checksum

TENSORS = "state.safetensors"
MARKER = "state.json"
KEPT = 3

State = Mapping[str, Mapping[str, Tensor]]


class Progress(BaseModel):
    """Everything but tensors that a run carries from one step to the next."""

    step: int = 0
    """Steps done."""
    seconds: float = 0
    loss_scale: float = 2.0**12
    """Used under float16 only."""
    steps_at_loss_scale: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    window: dict[str, float] = {}
    """Sums since the last row of metrics."""
    rows: list[dict[str, Any]] = []
    best_step: int | None = None
    best_scores: dict[str, Any] | None = None


class Checkpoint(NamedTuple):
    spec: ModelSpec
    progress: Progress
    state: State
    """`network`; after step 0 also `average` (the EMA) and `optimizer`; and `best` if an earlier step scored better."""


class Checkpoints:
    def __init__(self, run: Location) -> None:
        self.folder = run / "checkpoints"

    def steps(self) -> list[int]:
        """Newest first, whole or not."""
        numbers = (entry.base_name.removeprefix("step-") for entry in self.folder.entries())
        return sorted((int(number) for number in numbers if number.isdecimal()), reverse=True)

    def save(self, checkpoint: Checkpoint) -> None:
        spec, progress, state = checkpoint
        with (self._folder_of(progress.step) / TENSORS).staged() as path:
            save_tensors(path, {f"{group}:{name}": t for group, part in state.items() for name, t in part.items()})
            with pa.memory_map(str(path)) as file:
                digest = checksum(file.read_buffer())
        marker = spec_document(spec) | {"checksum": digest, "progress": progress.model_dump()}
        (self._folder_of(progress.step) / MARKER).write_bytes(json.dumps(marker).encode())
        earlier = [step for step in self.steps() if step <= progress.step]
        whole = [step for step in earlier if (self._folder_of(step) / MARKER).is_file()]
        for step in set(earlier) - {*whole[:KEPT], progress.best_step}:
            self._folder_of(step).remove()

    def load(self, step: int) -> Checkpoint | None:
        """None if it is torn or damaged."""
        try:
            marker = json.loads((self._folder_of(step) / MARKER).read_bytes())
            spec = spec_in(marker, self._folder_of(step))
            data = (self._folder_of(step) / TENSORS).read_bytes()
            if checksum(data) != marker["checksum"]:
                return None
            progress = Progress(**marker["progress"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        state: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in safetensors.torch.load(data).items():
            group, _, name = key.partition(":")
            state[group][name] = tensor
        return Checkpoint(spec, progress, dict(state))

    def latest(self) -> Checkpoint | None:
        return next(filter(None, map(self.load, self.steps())), None)

    def _folder_of(self, step: int) -> Location:
        return self.folder / f"step-{step:08d}"
