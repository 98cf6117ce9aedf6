"""The main job on real images: `ray job submit` on two local nodes, compiled, with the batch left to its default."""

import time
from contextlib import ExitStack

from benchmarks.common import sample, scores, workspace
from tests.servers import Cluster

FLAGS = ("--recipe", "scratch", "--image-size", 320, "--epochs", 16, "--workers", 2, "--compile")


def main() -> None:
    with workspace() as folder, ExitStack() as stack:
        cluster = Cluster(stack, {})
        began = time.monotonic()
        job = cluster.yoloformer("train", sample("bccd"), "--out", folder / "run", *FLAGS)
        code = job.wait()
        print(job.log.read_text(), f"exit code {code} after {time.monotonic() - began:.0f} s", sep="")
        print(scores(folder / "run/dataset", "--model", folder / "run"))


if __name__ == "__main__":
    main()
