"""Prepares every sample folder with no flags, and checks its counts against a tally that shares no code with it."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.common import sample, workspace, yoloformer


def boxes_per_image(folder: Path) -> dict[str, int]:
    """The boxes of each labelled image, keyed by its annotation and then its stem."""
    pictures = Counter(file.stem for file in folder.rglob("*.jpg"))
    tally = {}
    for file in folder.rglob("*.xml"):
        tally[str(file)] = (file.stem, len(ElementTree.parse(file).findall("object/bndbox")))
    for file in folder.rglob("*.json"):
        document = json.loads(file.read_text())
        counts = Counter(annotation["image_id"] for annotation in document["annotations"])
        tally |= {f"{file}{i['id']}": (Path(i["file_name"]).stem, counts[i["id"]]) for i in document["images"]}
    for file in folder.rglob("*.txt"):
        tally[str(file)] = (file.stem, sum(bool(line.strip()) for line in file.read_text().splitlines()))
    return {f"{key}/{stem}": boxes for key, (stem, boxes) in tally.items() if stem in pictures}


def main() -> None:
    folders = [sample(name) for name in ("bccd", "voc-sample", "voc2007-256", "coco-sample", "cones-yolo")]
    folders += sorted(path for path in sample("layouts").glob("*/*") if path.is_dir())
    agreed = True
    with workspace() as work:
        for number, folder in enumerate(folders):
            tally = boxes_per_image(folder)
            name = folder.relative_to(sample())
            try:
                yoloformer("prepare", folder, "--out", work / f"{number}")
            except subprocess.CalledProcessError:
                print(f"{name}: refused; the tally finds {len(tally)} labelled images", flush=True)
                agreed &= not tally
                continue
            summary = json.loads(yoloformer("inspect", work / f"{number}", "--json").output)
            splits = [summary["splits"][split] for split in ("train", "val", "test")]
            findings = {cause: finding["count"] for cause, finding in summary["findings"].items()}
            for cause, from_train in (("leaked", True), ("split_repeats_train", False)):
                for file in summary["findings"].get(cause, {}).get("files", []):
                    namesakes = [key for key in tally if key.endswith(f"/{Path(file).stem}")]
                    del tally[next(key for key in namesakes if ("train" in key) == from_train)]
            ours = sum(s["images"] for s in splits), sum(s["boxes"] for s in splits) + findings.get("empty_box", 0)
            agreed &= ours == (len(tally), sum(tally.values()))
            counts = ", ".join(f"{split['images']}/{split['boxes']}" for split in splits)
            print(f"{name}: images/boxes {counts}; tally {len(tally)}/{sum(tally.values())}; {findings}", flush=True)
    sys.exit(0 if agreed else "The counts disagree.")


if __name__ == "__main__":
    main()
