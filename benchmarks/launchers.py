"""Seconds a step on two CPU workers under Ray Train, against the same loop under `torchrun`."""

import statistics
import sys
import time
from pathlib import Path

import torch

from benchmarks.common import python, sample, workspace, yoloformer
from yoloformer.config import Placement
from yoloformer.data.dataset import Dataset
from yoloformer.recipes import load_config
from yoloformer.storage import Location
from yoloformer.training import loop
from yoloformer.training.checkpoints import Checkpoints
from yoloformer.training.run import Job, Run
from yoloformer.training.start import first_checkpoint
from yoloformer.training.team import Team

SETTINGS = {"image_size": 256, "epochs": 3, "validation.every": 3}
PLACEMENT = {"workers": 2, "threads": 1, "device": "cpu", "compile": False, "mlflow": False}
ROUNDS, WARM_UP_ROWS = 2, 4


def work_under_torchrun(data: str, out: str) -> None:
    torch.distributed.init_process_group("gloo")
    team, run, dataset = Team.of_process_group(torch.device("cpu"), 1), Run(Location.of(out)), Dataset.open(data)
    config, placement, launch = load_config("scratch", SETTINGS), Placement(**PLACEMENT), None
    if team.leads:
        launch = run.claim(config, dataset, placement).id
        Checkpoints(run.location).save(first_checkpoint(config, dataset)[0])
    loop.train(Job(config, placement, dataset, run, team.agree(launch), time.time()), team)
    torch.distributed.destroy_process_group()


def step_seconds(out: Path) -> list[float]:
    run = Run(Location.of(out))
    return [run.config().batch_size / row["images_per_second"] for row in run.metrics() if "loss" in row][WARM_UP_ROWS:]


def main() -> None:
    seconds: dict[str, list[float]] = {"torchrun": [], "Ray Train": []}
    with workspace() as folder:
        yoloformer("prepare", sample("bccd"), "--out", data := folder / "data")
        flags = [f"--{name}={value}" for name, value in (SETTINGS | PLACEMENT).items()]
        for turn in range(ROUNDS):
            torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1")
            python(*torchrun, "-m", "benchmarks.launchers", data, folder / f"torchrun{turn}")
            yoloformer("train", data, "--out", folder / f"ray{turn}", "--recipe", "scratch", *flags)
            seconds["torchrun"] += step_seconds(folder / f"torchrun{turn}")
            seconds["Ray Train"] += step_seconds(folder / f"ray{turn}")
    for name, values in seconds.items():
        ratio = statistics.fmean(values) / statistics.fmean(seconds["torchrun"])
        print(
            f"{name:10} mean {statistics.fmean(values):.3f} s  median {statistics.median(values):.3f} s  {ratio:.3f}x"
        )


if __name__ == "__main__":
    work_under_torchrun(*sys.argv[1:]) if sys.argv[1:] else main()
