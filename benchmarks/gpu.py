"""All that needs a GPU, within eight minutes and without Ray, MLflow or a network. It reads `bccd` and `voc-sample`.

Each part runs in a process of its own, and is ended at its limit. `--rehearse` runs them small on the CPU.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.common import medians_in_turns, sample, show_speeds, workspace, yoloformer
from benchmarks.step import box_by_box_trainer, with_stock_layers
from tests.box_by_box import box_by_box
from yoloformer.cores import available_cores
from yoloformer.data.dataset import Dataset
from yoloformer.data.loader import TrainingChunks
from yoloformer.inference.backends import TorchBackend, torch_backend
from yoloformer.model.network import YoloFormer
from yoloformer.recipes import load_config
from yoloformer.training.loop import usual_loaders
from yoloformer.training.planning import quickest_precision
from yoloformer.training.start import first_checkpoint
from yoloformer.training.team import Team
from yoloformer.training.trainer import Trainer

ALL_SECONDS = 460
SECONDS = {"latency": 40, "accuracy": 70, "tests": 150, "steps": ALL_SECONDS}  # compiling gets whatever is left
ENDLESS = 10**6  # keeps the learning rate near 0


class Parts:
    def __init__(self, folder: Path, rehearsing: bool) -> None:
        self.folder, self.rehearsing = folder, rehearsing
        self.device = torch.device("cpu" if rehearsing else "cuda")
        self.settings = {"model.size": "nano", "image_size": 64, "batch_size": 4} if rehearsing else {"batch_size": 32}
        self.dataset = Dataset.open(folder / "data")
        torch.backends.cudnn.benchmark = True

    def latency(self) -> None:
        """One image at the paper's size, from the host's pixels to boxes on the host, without NMS."""

        def network(attention: str) -> YoloFormer:
            config = load_config("paper", self.settings | {"model.attention": attention})
            return YoloFormer(first_checkpoint(config, self.dataset)[0].blueprint).to(self.device).eval()

        backends = {
            "YOLOv4, eager": TorchBackend(with_stock_layers(network("none"))),
            "sh, box by box, eager": TorchBackend(with_stock_layers(box_by_box(network("sh")))),
            "sh, as Detector runs it": torch_backend(network("sh")),
        }
        side = backends["YOLOv4, eager"].blueprint.image_size
        canvas = torch.randint(256, (1, side, side, 3), dtype=torch.uint8).numpy()
        calls = {name: lambda _, backend=backend: backend(canvas)[0].cpu() for name, backend in backends.items()}
        show_speeds(medians_in_turns(calls, 50, warm_up=5))

    def accuracy(self) -> None:
        length = ("--epochs", 1, "--image-size", 64) if self.rehearsing else ("--epochs", 20, "--image-size", 320)
        flags = ("--recipe", "scratch", *length, "--device", self.device, "--engine", "local", "--mlflow", "false")
        run = yoloformer("train", sample("bccd"), "--out", self.folder / "run", *flags)
        print(f"{run.output}in {run.seconds:.0f} s")

    def tests(self) -> None:
        chosen = "fast_path and cpu-bfloat16" if self.rehearsing else "cuda"
        files = ("tests/test_training.py", "tests/test_inference.py")
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", chosen, *files], check=True)

    def steps(self) -> None:
        """`paper` `sh`. A step ends by waiting for the GPU, so it needs no other synchronization."""
        config, team = load_config("paper", self.settings), Team(self.device, available_cores())
        first, precision = first_checkpoint(config, self.dataset)[0], quickest_precision(self.device)
        plain, ours = (make(first.blueprint, config, team, precision) for make in (box_by_box_trainer, Trainer))
        chunks, loaders = TrainingChunks.of(config, self.dataset, ENDLESS, 0), usual_loaders(team)
        resident, batches = [chunks[0].to(self.device)], chunks.steps(0, loaders, pinned=not self.rehearsing)
        next(batches)  # starts the loaders
        for mode in ("eager", "compiled"):
            print(f"batch {config.batch_size} at {config.image_size} px, {precision}, ours {mode}", flush=True)
            if mode == "compiled":
                ours.compile()
            steps = {
                "box by box, eager": lambda step: plain.step(resident, step, ENDLESS),
                "ours": lambda step: ours.step(resident, step, ENDLESS),
            }
            seconds = medians_in_turns(steps, 15, warm_up=3)
            show_speeds(seconds)
            # Not in turns, which would give the loaders time; and the mean, once their queues have drained.
            for step in range(2 * loaders):
                ours.step(next(batches), step, ENDLESS)
            start, count = time.perf_counter(), 4 * max(1, loaders)
            for step in range(count):
                ours.step(next(batches), step, ENDLESS)
            real = (time.perf_counter() - start) / count
            print(
                f"real data through {loaders} loaders: {config.batch_size / real:.0f} images/s, "
                f"{seconds['ours'] / real:.0%} of a batch that is already there",
                flush=True,
            )


def passes(command: list[object], seconds: float) -> bool:
    with subprocess.Popen(list(map(str, command)), start_new_session=True) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"ended at its limit of {seconds:.0f} s", flush=True)
            return False
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    deadline, parser = time.monotonic() + ALL_SECONDS, argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part:
        getattr(Parts(Path(arguments.part[1]), arguments.rehearse), arguments.part[0])()
        return
    if not arguments.rehearse and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device. --rehearse runs the same code small on the CPU.")
    print("A rehearsal, whose figures mean nothing" if arguments.rehearse else torch.cuda.get_device_name())
    failed = []
    with workspace() as folder:
        yoloformer("prepare", sample("voc-sample"), "--out", folder / "data", "--engine", "local")
        for part, seconds in SECONDS.items():
            print(f"\n== {part}", flush=True)
            command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--part", part, folder]
            if not passes(command, min(seconds, deadline - time.monotonic())):
                failed.append(part)
    sys.exit(f"Failed or cut short: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
