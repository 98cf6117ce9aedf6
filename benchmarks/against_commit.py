"""This tree against an earlier commit: whether each recipe trains to the same bits, and how fast, in turns."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import safetensors.numpy

from benchmarks.common import sample, workspace, yoloformer
from tests.history import ROOT, check_out

RECIPES = {
    "finetune": ("--epochs", 2),
    "scratch": ("--epochs", 2, "--compile"),
    "paper": ("--epochs", 1, "--model.size", "nano", "--batch-size", 16),
}
SHARED_FLAGS = ("--image-size", 128, "--threads", 1, "--device", "cpu", "--mlflow", "false")


def train(code: Path, data: Path, out: Path, recipe: str) -> float:
    """Images a second."""
    arguments = ("train", data, "--out", out, "--recipe", recipe, *RECIPES[recipe], *SHARED_FLAGS)
    command = [sys.executable, "-m", "yoloformer", *map(str, arguments)]
    subprocess.run(command, cwd=code, check=True, stdout=subprocess.DEVNULL)
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return statistics.median(row["images_per_second"] for row in rows if "loss" in row)


def tensors_of(run: Path) -> dict[str, bytes]:
    """The saved weights, and the last checkpoint with its EMA and its optimizers' state."""
    files = (run / "model.safetensors", max(run.glob("checkpoints/*/state.safetensors")))
    return {name: array.tobytes() for file in files for name, array in safetensors.numpy.load_file(file).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with workspace() as folder:
        trees = {"before": check_out(arguments.commit, folder / "code"), "now": ROOT}
        yoloformer("prepare", sample("bccd"), "--out", folder / "data", "--image-size", 128)
        for recipe in RECIPES:
            speeds: dict[str, list[float]] = {name: [] for name in trees}
            for turn in range(arguments.rounds):
                for name, code in trees.items():
                    speeds[name].append(train(code, folder / "data", folder / f"{recipe}-{name}-{turn}", recipe))
            before = tensors_of(folder / f"{recipe}-before-0")
            now = tensors_of(folder / f"{recipe}-now-0")
            differing = sum(before.get(name) != now.get(name) for name in before | now)
            rates = ", ".join(f"{name} {statistics.median(values):.1f}" for name, values in speeds.items())
            print(f"{recipe:9} {differing} of {len(before)} tensors differ; images a second: {rates}", flush=True)


if __name__ == "__main__":
    main()
