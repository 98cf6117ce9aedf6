"""Checking a run before it starts, and giving it its first checkpoint. Workers then only ever resume."""

import re
import tempfile
from pathlib import Path

import numpy as np
import torch

from yoloformer.config import Config, Placement
from yoloformer.data.classes import match_classes
from yoloformer.data.dataset import Dataset
from yoloformer.errors import UserError, first_few
from yoloformer.model import darknet
from yoloformer.model.anchors import darknet_anchors, kmeans_anchors
from yoloformer.model.backbone import TimmBackbone
from yoloformer.model.head import ANCHORS_PER_CELL
from yoloformer.model.network import Blueprint, YoloFormer
from yoloformer.model.weights import read_weights
from yoloformer.storage import Location
from yoloformer.terminal import say, short
from yoloformer.training.checkpoints import Checkpoint, Checkpoints, Progress
from yoloformer.training.run import Job, Run

BOX_AND_OBJECTNESS = 5


def begin_run(
    run: Run, config: Config, dataset: Dataset, placement: Placement, started: float | None = None
) -> tuple[Job, int]:
    """Claims the run, and makes sure that it has a checkpoint. Returns that checkpoint's step too."""
    checkpoints = Checkpoints(run.location)
    if not run.never_stepped and (latest := checkpoints.latest()):
        say(f"Resuming {short(run.location)} from step {latest.progress.step:,}.")
        return run.claim(config, dataset, placement, started), latest.progress.step
    if any(checkpoints.steps()):
        raise UserError(f"Every checkpoint in {checkpoints.folder} is damaged. Restore one, or choose another --out.")
    first, notes = first_checkpoint(config, dataset)  # before the claim: a failed download leaves no folder behind
    for note in notes:
        say(note)
    job = run.claim(config, dataset, placement, started)
    checkpoints.save(first)
    return job, 0


def first_checkpoint(config: Config, dataset: Dataset) -> tuple[Checkpoint, list[str]]:
    """Step 0, and a note on what was loaded into it."""
    anchors = darknet_anchors(config.image_size)
    if config.model.anchors == "kmeans":
        anchors = kmeans_anchors(dataset.box_sizes() * config.image_size, config.image_size)
    blueprint = Blueprint(
        model=config.model.model_copy(update={"backbone_weights": None}),  # a path on this machine is no one's business
        classes=dataset.manifest.classes,
        anchors=anchors.tolist(),
        image_size=config.image_size,
        shake_shake=config.regularizer.shake_shake,
        nms_iou=config.validation.nms_iou,
        most_boxes=dataset.manifest.most_boxes,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        network = YoloFormer(blueprint)
    notes = []
    if config.init:
        notes.append(_load_earlier_weights(network, Location.of(config.init)))
    elif isinstance(network.backbone, TimmBackbone):
        _load_imagenet_weights(network.backbone, config.model.backbone_weights)
    return Checkpoint(blueprint, Progress(), {"network": network.state_dict()}), notes


def _load_imagenet_weights(backbone: TimmBackbone, weights: str | None) -> None:
    file = Location.of(weights) if weights else None
    if file is None or file.is_local:
        backbone.load_imagenet_weights(file.path if file else None)
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / file.name
        copy.write_bytes(file.read_bytes())
        backbone.load_imagenet_weights(str(copy))


def _load_earlier_weights(network: YoloFormer, model: Location) -> str:
    """Everything but the outputs of new classes, which keep their first values."""
    earlier, tensors = (darknet.read_darknet if model.name.endswith(darknet.SUFFIX) else read_weights)(model)
    own = {name: tensor for name, tensor in network.state_dict().items() if tensor.is_floating_point()}
    classes = network.blueprint.classes
    sources = np.array(match_classes(classes, earlier.classes))
    known = np.flatnonzero(sources >= 0)
    layer, first = ("head.class_output.", 0) if network.head.decoupled else ("head.output.", BOX_AND_OBJECTNESS)
    to_rows, from_rows = (np.concatenate([np.arange(first), first + rows]) for rows in (known, sources[known]))
    for name in (name for name in own.keys() & tensors.keys() if name.startswith(layer)):
        merged, old = (tensor.unflatten(0, (ANCHORS_PER_CELL, -1)) for tensor in (own[name].clone(), tensors[name]))
        if merged.shape[2:] == old.shape[2:]:
            merged[:, to_rows] = old[:, from_rows].to(merged.dtype)
            tensors[name] = merged.flatten(0, 1)
    fitting = {name: tensor for name, tensor in tensors.items() if name in own and tensor.shape == own[name].shape}
    theirs, ours = earlier.model, network.blueprint.model
    if (theirs.size, theirs.backbone) != (ours.size, ours.backbone):
        raise UserError(
            f"--init {model} is another network. Add --model.size {theirs.size} "
            f"--model.backbone {theirs.backbone or 'none'} --model.attention {theirs.attention}."
        )
    network.load_state_dict(fitting, strict=False)
    fresh = dict.fromkeys(re.sub(r"\.blocks\..*", "", name) for name in own if name not in fitting)
    return (
        f"Loaded {len(fitting)} of {len(own)} tensors from {model}, "
        f"with the outputs of {len(known)} of the {len(classes)} classes."
    ) + (f" The blocks of {first_few(fresh)} start anew, in whole or in part." if fresh else "")
