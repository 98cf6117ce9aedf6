"""What pretraining and attention are worth when both sides get the same time. Name cases to run only those."""

import json
import sys
from functools import partial
from pathlib import Path

from benchmarks.common import sample, scores, workspace, yoloformer
from tests.files import write

ATTENTION = "recipe: scratch\nseeds: 3\ngrid: { model.attention: [none, sh] }\n"


def finetune_against_scratch(source: str, folder: Path) -> None:
    """`finetune` has no flags, and `scratch` gets the time that it took."""
    yoloformer("prepare", sample(source), "--out", folder / "data")
    flags: tuple[object, ...] = ()
    for recipe in ("finetune", "scratch"):
        seconds = yoloformer("train", folder / "data", "--out", folder / recipe, *flags).seconds
        flags = ("--recipe", "scratch", "--minutes", seconds / 60)
        for split in ("val", "test"):
            figures = scores(folder / "data", "--model", folder / recipe, split=split)
            print(f"{source} {recipe:8} {seconds:4.0f} s  {split:4} {figures}", flush=True)


def attention_against_none(source: str, size: int, minutes: float, folder: Path) -> None:
    yoloformer("prepare", sample(source), "--out", folder / "data", "--image-size", size)
    flags = ("--image-size", size, "--minutes", minutes, "--threads", 1, "--compile", "--validation.every", 100)
    sweep = write(folder / "attention.yaml", ATTENTION)
    print(yoloformer("sweep", sweep, folder / "data", "--out", folder / "sweep", *flags).output)
    for plan in sorted(folder.glob("sweep/trials/*/plan.json")):
        print(plan.parent.name, json.loads(plan.read_text())["total_steps"], "steps", flush=True)


CASES = {
    "finetune-bccd": partial(finetune_against_scratch, "bccd"),
    "finetune-cones": partial(finetune_against_scratch, "cones-yolo"),
    "finetune-voc": partial(finetune_against_scratch, "voc-sample"),
    "attention": partial(attention_against_none, "voc2007-256", 128, 1.5),
}


def main() -> None:
    with workspace() as folder:
        for name in sys.argv[1:] or CASES:
            CASES[name](folder / name)


if __name__ == "__main__":
    main()
