"""Finding the sample data, naming the machine, and measuring a command."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from yoloformer.support.cores import available_cores


def sample(name: str = "") -> Path:
    if not os.environ.get("YOLOFORMER_TEST_DATA"):
        sys.exit("Set YOLOFORMER_TEST_DATA to a folder of the public samples; see docs/development.md.")
    return Path(os.environ["YOLOFORMER_TEST_DATA"]).resolve() / name


def machine() -> str:
    with suppress(OSError, IndexError):
        info = Path("/proc/cpuinfo").read_text()
        extensions = [flag for flag in ("avx2", "avx512f", "avx512_bf16") if flag in info]
        return f"{re.findall(r'model name.*: (.*)', info)[0]}, {available_cores()} cores, {' '.join(extensions)}"
    return f"{platform.processor()}, {available_cores()} cores"


@contextmanager
def workspace() -> Iterator[Path]:
    """A new folder, with empty caches of shards and compiled kernels. YOLOFORMER_BENCHMARK_OUT names one to keep."""
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = os.environ.get("YOLOFORMER_BENCHMARK_OUT", temporary)
        os.environ |= {"YOLOFORMER_CACHE": f"{temporary}/shards", "TORCHINDUCTOR_CACHE_DIR": f"{temporary}/kernels"}
        yield Path(folder)


@dataclass
class Measured:
    seconds: float
    megabytes: float
    """Peak anonymous memory of the process itself, less its children."""
    output: str


def python(*arguments: object) -> Measured:
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        peak = 0
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=output)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        output.seek(0)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args, output.read())
        return Measured(seconds, peak / 1e6, output.read())


def medians_in_turns(contenders: dict[str, Callable[[int], object]], rounds: int, warm_up: int = 1) -> dict[str, float]:
    """Seconds a call, in turns so that all meet the same machine. Each call gets the number of its round."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(warm_up + rounds):
        for name, work in contenders.items():
            start = time.perf_counter()
            work(turn)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[warm_up:]) for name, values in seconds.items()}


def show_speeds(seconds: dict[str, float]) -> None:
    """Against the first."""
    for name, median in seconds.items():
        print(f"{name:40} {median * 1000:7.1f} ms  {next(iter(seconds.values())) / median:.2f}x", flush=True)


def yoloformer(*arguments: object) -> Measured:
    return python("-m", "yoloformer", *arguments)


class Scores(NamedTuple):
    voc: float
    """Area mAP50."""
    coco: float

    def __str__(self) -> str:
        return f"mAP50 {self.voc:.4f}  mAP50:95 {self.coco:.4f}"


def scores(dataset: object, *scored: object, split: str = "test") -> Scores:
    report = json.loads(yoloformer("eval", dataset, *scored, "--split", split, "--json").output)
    return Scores(report["voc"], report["coco"]["AP"])
