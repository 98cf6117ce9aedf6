"""Two one-core workers with 16 images each, against two unrelated one-core runs at the same time. It needs root."""

import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import distributed

from benchmarks.common import sample, workspace, yoloformer
from benchmarks.delay import Host, two_hosts
from yoloformer.config import Placement
from yoloformer.dataset.reader import Dataset
from yoloformer.recipes import load_config
from yoloformer.support.storage import Location
from yoloformer.training import loop
from yoloformer.training.distributed import ProcessGroup
from yoloformer.training.run import Run
from yoloformer.training.start import begin_run

STEPS_BY_IMAGE_SIZE = {128: 54, 256: 27}
PLACEMENT = {"threads": 1, "device": "cpu", "compile": True, "mlflow": False}
ROUNDS = 2
EDGE_STEPS = 4
DELAY_SECONDS = 0.001


def settings(image_size: int, workers: int) -> dict[str, int]:
    epochs = STEPS_BY_IMAGE_SIZE[image_size] * workers // 18  # BCCD has 17 or 18 batches of 16
    return {"image_size": image_size, "batch_size": 16 * workers, "epochs": epochs, "validation.every": epochs}


def work(data: str, out: str, image_size: str) -> None:
    """One rank, as `torchrun` would start it."""
    distributed.init_process_group("gloo")
    group = ProcessGroup.default(torch.device("cpu"), 1)
    job = None
    if group.is_main:
        config = load_config("scratch", settings(int(image_size), group.world_size))
        job, _ = begin_run(Run(Location.of(out)), config, Dataset.open(data), Placement(**PLACEMENT))
    loop.train(group.broadcast(job), group)
    began = time.perf_counter()
    for _ in range(100):
        group.all_reduce(torch.zeros(1))
    if group.is_main:
        print(f"  a small all-reduce takes {(time.perf_counter() - began) * 10:.1f} ms", flush=True)
    distributed.destroy_process_group()


def together(commands: Sequence[Sequence[object]]) -> None:
    processes = [subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) for command in commands]
    for process in processes:
        output, _ = process.communicate()
        if process.returncode:
            sys.exit(output)
        print(*(line for line in output.splitlines(keepends=True) if "all-reduce" in line), end="")


def train_command(data: Path, out: Path, image_size: int, workers: int) -> list[object]:
    flags = [f"--{name}={value}" for name, value in (settings(image_size, workers) | PLACEMENT).items()]
    return [
        sys.executable,
        "-m",
        "yoloformer",
        "train",
        data,
        "--out",
        out,
        "--recipe=scratch",
        *flags,
        f"--workers={workers}",
    ]


def rank_commands(data: Path, out: Path, image_size: int, hosts: list[Host]) -> list[list[object]]:
    shared = ["env", "WORLD_SIZE=2", f"MASTER_ADDR={hosts[0].address}", "MASTER_PORT=29500"]
    program = [sys.executable, "-m", "benchmarks.scaling", data, out, image_size]
    return [
        [*host.prefix, *shared, f"RANK={rank}", f"GLOO_SOCKET_IFNAME={host.name}", *program]
        for rank, host in enumerate(hosts)
    ]


def images_per_second(out: Path) -> float:
    """Less the first and last steps, when an unrelated run may have had the machine to itself."""
    rows = [row for row in Run(Location.of(out)).metrics() if "loss" in row]
    steady = [row for row in rows if EDGE_STEPS < row["step"] <= rows[-1]["step"] - EDGE_STEPS]
    return statistics.harmonic_mean(row["images_per_second"] for row in steady)


def main() -> None:
    with workspace() as folder, two_hosts(DELAY_SECONDS) as hosts:
        yoloformer("prepare", sample("bccd"), "--out", data := folder / "data")
        for size in STEPS_BY_IMAGE_SIZE:
            speeds = defaultdict(list)
            for turn in range(ROUNDS):
                first, second, on_ray, delayed = (
                    folder / f"{size}-{turn}-{name}" for name in ("first", "second", "ray", "far")
                )
                together([train_command(data, on_ray, size, 2)])  # first, since it fills the cache of kernels
                together([train_command(data, out, size, 1) for out in (first, second)])
                together(rank_commands(data, delayed, size, hosts))
                speeds["two unrelated runs"].append(images_per_second(first) + images_per_second(second))
                speeds["two workers on Ray Train"].append(images_per_second(on_ray))
                speeds["two workers, 1 ms apart"].append(images_per_second(delayed))
            for name, values in speeds.items():
                share = statistics.fmean(values) / statistics.fmean(speeds["two unrelated runs"])
                print(f"{size} px  {name:26}", *(f"{value:6.1f}" for value in values), f"images/s  {share:.0%}")


if __name__ == "__main__":
    if "RANK" in os.environ:
        work(*sys.argv[1:])
    else:
        main()
