"""Prediction on Ray Data: a pool of model actors reads the inputs, and the results are written as Parquet."""

import pickle
import re
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa
import ray.data
from pyarrow import compute, parquet

from pipelines import capacity, cluster
from pipelines.ray_data import quiet_ray_data
from yoloformer.config import Placement
from yoloformer.errors import UserError
from yoloformer.inference.inputs import FileInput, Input, detect_inputs, require_a_frame
from yoloformer.storage import Location

DETECTION = pa.struct([("label", pa.string()), ("score", pa.float64()), ("box", pa.list_(pa.float64()))])
SCHEMA = pa.schema(
    [
        ("image", pa.string()),
        ("frame", pa.int64()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("detections", pa.list_(DETECTION)),
        ("error", pa.string()),
    ]
)
IMAGES_PER_TASK, ROWS_PER_BLOCK = 128, 1024
CPUS_PER_ACTOR = {False: 1, True: 4}  # by whether it has a GPU. On CPUs, many narrow actors beat a few wide ones.
PART_NAME = re.compile(r"part-\d{5,}\.parquet")


@dataclass(frozen=True)
class Scorer:
    model: Location
    device: str
    image_size: int | None
    confidence: float

    def load(self, device: str) -> Any:
        from yoloformer.inference.detector import Detector

        return Detector.load(self.model, device, self.image_size)

    def usable_device(self) -> str:
        """What to ask the cluster for. A damaged model gets one message here, and not a traceback from each actor."""
        from yoloformer.inference.backends import can_use_cuda

        if can_use_cuda(self.model):
            self.load("cpu")  # the driver's own node often has no GPU
            return self.device
        self.load(self.device)
        return "cpu"


class ModelActor:
    def __init__(self, scorer: Scorer, gpu: bool) -> None:
        self.detector, self.confidence = scorer.load("cuda" if gpu else "cpu"), scorer.confidence

    def __call__(self, batch: dict[str, Any]) -> Iterator[pa.Table]:
        errors: list[dict[str, Any]] = []
        inputs = (one for packed in batch["inputs"] for one in pickle.loads(packed))
        found = detect_inputs(
            self.detector, inputs, self.confidence, lambda one, why: errors.append({"image": one.name, "error": why})
        )
        while rows := [frame.line(detections) for frame, detections in islice(found, ROWS_PER_BLOCK)]:
            yield pa.Table.from_pylist(rows, SCHEMA)
        if errors:
            yield pa.Table.from_pylist(errors, SCHEMA)


def predict_on_ray(
    scorer: Scorer, inputs: list[Input], out: Location, workers: int | None
) -> tuple[Location, int, Counter[str], dict[str, str]]:
    """Earlier results stay until the new ones are whole."""
    results, staging = out / "detections", out / f".detections-{uuid.uuid4().hex}"
    if results.is_file() or any(not PART_NAME.fullmatch(entry.base_name) for entry in results.entries()):
        raise UserError(f"{results} is not from `predict`, and would be replaced. Give another --out.")
    device = scorer.usable_device()
    with cluster.connected(least_cpus=workers or 1):
        gpu = capacity.worker_request(Placement.model_validate({"device": device})).gpu
        request = capacity.Request((workers or 1,) * 2, CPUS_PER_ACTOR[gpu], gpu)
        capacity.require_room(request)
        (staging / "probe").write_bytes(b"")
        first = inputs[0].file if isinstance(inputs[0], FileInput) else inputs[0].dataset.location
        cluster.require_visible([scorer.model, first, staging / "probe"], request.nodes())
        (staging / "probe").remove()
        tasks = [{"inputs": pickle.dumps(group)} for group in _grouped(inputs)]
        actors = min(workers or request.room_on(capacity.possible_nodes()), len(tasks))
        quiet_ray_data()
        scored = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
            ModelActor,
            fn_constructor_args=(scorer, gpu),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=actors, initial_size=actors),
            num_cpus=request.cpus,
            num_gpus=int(gpu),
        )
        scored.write_parquet(staging.path, filesystem=staging.filesystem, ray_remote_args={"num_cpus": 0})
    frames, counts, skipped = _tally(staging)
    if frames:
        results.remove()
        for number, entry in enumerate(staging.entries()):
            (staging / entry.base_name).move_to(results / f"part-{number:05d}.parquet")
    staging.remove()  # not after a failed move, when it holds the only results left
    require_a_frame(frames, skipped)
    return results, frames, counts, skipped


def _grouped(inputs: list[Input]) -> Iterator[list[Input]]:
    """A video or a shard is a task of its own."""
    pictures: list[Input] = [one for one in inputs if isinstance(one, FileInput) and not one.is_video]
    yield from ([one] for one in inputs if not isinstance(one, FileInput) or one.is_video)
    yield from (pictures[start : start + IMAGES_PER_TASK] for start in range(0, len(pictures), IMAGES_PER_TASK))


def _tally(results: Location) -> tuple[int, Counter[str], dict[str, str]]:
    frames, counts, skipped = 0, Counter[str](), dict[str, str]()
    for entry in results.entries():
        table = parquet.read_table(entry.path, filesystem=results.filesystem)
        frames += table["error"].null_count
        labels = compute.struct_field(compute.list_flatten(table["detections"]), "label").value_counts()
        counts.update({item["values"]: item["counts"] for item in labels.to_pylist()})
        skipped |= {row["image"]: row["error"] for row in table.filter(table["error"].is_valid()).to_pylist()}
    return frames, counts, skipped
